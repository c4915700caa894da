"""What steps() adds to an attempt: news of failures for all members, and the step and the newcomers of each view."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING

from meshkit.master import wording
from meshkit.master.effects import Note
from meshkit.master.member import DIED, Loss, Member
from meshkit.master.spares import Ending, Spares
from meshkit.master.stalls import Stall
from meshkit.protocol import WHOLE_JOB, RankSet, pack_ranks
from meshkit.settings import MAX_WORLD_SIZE
from meshkit.text import name_ranks
from meshkit.v1 import master_pb2 as pb

if TYPE_CHECKING:
    from meshkit.master.attempt import Attempt

# A step that fails this often, with no member lost, costs a member.
_MOST_TRIES = 3
# In one view, whose message lists them.
_MOST_NEWCOMERS = 64
_CHANGES_SHOWN = 5
_MISSED_ADMISSION = Loss(pb.Departure.DIED, "is gone: it has missed its admission")


class Elastic:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.spares = Spares(attempt)
        # Set once a member has finished, unless the others then go on in a new view.
        self.ending: Ending | None = None
        # For people, the newest first.
        self.changes: collections.deque[str] = collections.deque(maxlen=_CHANGES_SHOWN)
        # The first failure in the view. All members are told, so that none waits for a rank that has turned away.
        self._alarm: pb.Departure | None = None
        self._spares_told = 0

    # ---- Events ----

    def catch_up(self, member: Member) -> None:
        """Tells a member that has registered again what it may have missed."""
        if self._alarm:
            self._attempt.send(member, pb.ToRank(departure=self._alarm))
        if self._spares_told:
            self._attempt.send(member, pb.ToRank(spares=self._spares_told))

    def on_departure(self, departure: pb.Departure, now: float) -> None:
        attempt, view = self._attempt, self._attempt.views.last
        if departure.group not in (WHOLE_JOB, view.id) or departure.rank not in RankSet(view.survivors):
            return
        if departure.kind != pb.Departure.FINISHED:
            if not self._alarm:
                self._alarm = departure
                attempt.tell_all(pb.ToRank(departure=departure))
        elif departure.group == WHOLE_JOB and not self.ending:
            self.ending = Ending.of(attempt, now)

    def tick(self, now: float) -> None:
        attempt = self._attempt
        for member in [member for member in attempt.absent.values() if member.has_ended]:
            attempt.lose(member, DIED, now)
        for newcomer in attempt.views.last.newcomers:
            if self.spares.includes(newcomer):
                attempt.lose(attempt.members[newcomer.rank], _MISSED_ADMISSION, now)
        self.spares.tick(now)
        self._tell_of_spares()

    # ---- A change of view, in order ----

    def thin_out(self, stall: Stall, now: float) -> bool:
        """Gives up a member if all of them together keep failing. Returns whether any is left."""
        attempt = self._attempt
        if self._retries(stall) < _MOST_TRIES:
            return True
        failures = [item.departure for item in sorted(attempt.departures.failures(), key=lambda item: item.at)]
        broken = [departure for departure in failures if departure.kind == pb.Departure.DISCONNECTED] or failures[:1]
        blame = collections.Counter(rank for ranks in {tuple(sorted(d.blamed)) for d in broken} for rank in ranks)
        _, _, rank = max(
            (blame[rank], not waiter.wait.regrouping.HasField("step"), rank) for rank, waiter in stall.waiters.items()
        )
        cause = f"was part of a failure {_MOST_TRIES} times in one step"
        if broken:
            cause += f", and last of all {wording.describe_departure(broken[0], attempt.members)}"
        attempt.lose(attempt.members[rank], Loss(pb.Departure.STOPPED, cause), now)
        return bool(stall.waiters)

    def plan(self, view: pb.NextView, stall: Stall, now: float) -> bool:
        """Adds the step and the newcomers to the next view. Returns False while there can be none."""
        attempt, requests = self._attempt, _requests(stall)
        step, last, ready = _latest_step(requests), attempt.views.last, self.spares.ready
        if step is None and not any(request.can_found for request in requests):
            reason = "every rank that held the job's state has been lost. Start again from a checkpoint"
            attempt.views.stop(stall, reason, now)
            return False
        failures = (item.departure for item in attempt.departures.failures())
        view.mismatch = next(
            (d.cause for d in failures if d.kind == pb.Departure.DEADLOCKED and d.group == last.id), ""
        )
        room = min(request.at_most for request in requests) - len(requests)
        if step is not None and any(m.departure and m.departure.next_step == step + 1 for m in attempt.in_view):
            # It has committed and left. The others may leave the loop there too, before a newcomer had the state.
            step, room = step + 1, 0
        count = 0 if view.mismatch else max(0, min(len(ready), room, MAX_WORLD_SIZE - last.frontier))
        if len(requests) + count < min(request.at_least for request in requests) and not view.mismatch:
            return False
        for rank, spare in enumerate(ready[: min(count, _MOST_NEWCOMERS)], last.frontier):
            view.newcomers.append(spare.peer_info)
            view.newcomers[-1].rank = rank
        view.survivors.CopyFrom(pack_ranks([*stall.waiters, *(newcomer.rank for newcomer in view.newcomers)]))
        view.is_elastic, view.retries = True, self._retries(stall)
        if step is not None:
            view.step = step
        return True

    def forget_last_view(self) -> None:
        self._alarm = self.ending = None

    def begin_view(self, view: pb.NextView, dropped: list[Member], now: float) -> None:
        """Admits the newcomers of a view that has just been made."""
        attempt, newcomers = self._attempt, self.spares.take(len(view.newcomers))
        for member, peer_info in zip(newcomers, view.newcomers, strict=True):
            member.rank, member.peer_info = peer_info.rank, peer_info
            attempt.register(member, now)
        self._note_change(view, dropped, newcomers)
        self._tell_of_spares()
        for member in newcomers:
            formed = attempt.welcome(member, member.hello.max_message_size, attempt.views.roster())
            formed.view.CopyFrom(view)
            attempt.send(member, pb.ToRank(formed=formed))

    def _retries(self, stall: Stall) -> int:
        """How often in a row the step has failed with no member lost."""
        last, requests = self._attempt.views.last, _requests(stall)
        if stall.others() or not any(request.failed for request in requests):
            return 0
        return 1 + last.retries * (_latest_step(requests) == (last.step if last.HasField("step") else None))

    def _tell_of_spares(self) -> None:
        if self._spares_told != len(self.spares.ready):
            self._spares_told = len(self.spares.ready)
            self._attempt.tell_all(pb.ToRank(spares=self._spares_told))

    def _note_change(self, view: pb.NextView, dropped: list[Member], newcomers: list[Member]) -> None:
        events = [wording.describe_leaving(member) for member in dropped[:_CHANGES_SHOWN]]
        if len(dropped) > _CHANGES_SHOWN:
            events.append(f"{len(dropped) - _CHANGES_SHOWN} more have left")
        if newcomers:
            process = f" ({newcomers[0].process})" if len(newcomers) == 1 else ""
            events.append(f"{name_ranks(member.rank for member in newcomers)}{process} came in")
        when = f"at step {view.step:,}" if view.HasField("step") else "at the start"
        what = "; ".join(events) or ("a call failed, and no rank was lost" if view.retries else "the same ranks")
        self.changes.appendleft(f"view {view.number}, {when}: {what}")
        self._attempt.effects.append(Note("view_changed", self._attempt.job, self.changes[0]))


def _requests(stall: Stall) -> list[pb.Regrouping]:
    return [waiter.wait.regrouping for waiter in stall.waiters.values()]


def _latest_step(requests: list[pb.Regrouping]) -> int | None:
    return max((request.step for request in requests if request.HasField("step")), default=None)
