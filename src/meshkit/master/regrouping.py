"""What steps() adds to an attempt: failure notices for all members, and the step and the newcomers of each view.

- The first failure in a view is sent to every member at once, which also ends their waits in subgroups.
- Each member then asks for the next view with a Regrouping. `views` decides when there can be one, and calls
  `settle_members`, `drop_repeat_offender`, `plan` and `begin_view`, in that order.
- The view carries the furthest step that any member has reached, so a commit that one rank has seen counts for all.
"""

from __future__ import annotations

import collections
import math
from typing import TYPE_CHECKING

from meshkit.master import wording
from meshkit.master.effects import LogEvent
from meshkit.master.job import Hang
from meshkit.master.member import DIED, RECONNECT_GRACE, Loss, Member
from meshkit.master.spares import Completion, Spares
from meshkit.master.stalls import Stall
from meshkit.protocol import LOSSES, WHOLE_JOB, RankSet, pack_ranks
from meshkit.settings import MAX_WORLD_SIZE
from meshkit.text import format_duration, name_ranks
from meshkit.v1 import master_pb2 as pb

if TYPE_CHECKING:
    from meshkit.master.attempt import Attempt

# A step that fails this often, with no member lost, costs a member.
_MOST_TRIES = 3
# The most newcomers in one view, whose message lists them.
_MOST_NEWCOMERS = 64
_CHANGES_SHOWN = 5
_MISSED_ADMISSION = Loss(pb.Departure.DIED, "is gone: it has missed its admission")


class ElasticState:
    """The state of an attempt that runs under steps()."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.spares = Spares(attempt)
        # Set once a member has finished, unless the others then go on in a new view.
        self.completion: Completion | None = None
        # The last changes of view, for people, the newest first.
        self.changes: collections.deque[str] = collections.deque(maxlen=_CHANGES_SHOWN)
        # The first failure in the view. All members are told, so that none waits for a rank that has turned away.
        self._failure_notice: pb.Departure | None = None
        # The number of spares that the members were last told.
        self._spares_told = 0
        # The ranks that have raised since the job last got further, the earliest first.
        self._raised: list[tuple[Member, pb.Departure]] = []
        # The step at which the members have asked for the next view, while there can be none.
        self._held_at: int | None = None

    # ---- Events ----

    def catch_up(self, member: Member) -> None:
        """Tells a member that has registered again what it may have missed."""
        if self._failure_notice:
            self._attempt.send(member, pb.ToRank(departure=self._failure_notice))
        if self._spares_told:
            self._attempt.send(member, pb.ToRank(spares=self._spares_told))

    def on_departure(self, departure: pb.Departure, now: float) -> None:
        attempt, view = self._attempt, self._attempt.views.last
        if departure.group not in (WHOLE_JOB, view.id) or departure.rank not in RankSet(view.survivors):
            return
        if departure.kind != pb.Departure.FINISHED:
            # Each loss is told, since a launcher may have to end that process.
            if not self._failure_notice or (departure.group == WHOLE_JOB and departure.kind in LOSSES):
                self._failure_notice = self._failure_notice or departure
                attempt.tell_all(pb.ToRank(departure=departure))
        elif departure.group == WHOLE_JOB and not self.completion:
            self.completion = Completion.of(attempt, now)

    def on_goodbye(self, member: Member, departure: pb.Departure, now: float) -> None:
        """Notes a script that has ended with an exception of its own, also one that had left the loop before."""
        if departure.kind != pb.Departure.FAILED or departure.secondary:
            return
        self._attempt.note_loss(member, departure, now)
        if len(self._raised) < _CHANGES_SHOWN:
            self._raised.append((member, departure))

    def root_cause(self) -> Hang | None:
        """Returns the exception that began the job's end, if the job has made no step since."""
        attempt = self._attempt
        waits = attempt.snapshot.waits.values() if attempt.snapshot else ()
        steps = [wait.regrouping.step for wait in waits if wait.HasField("regrouping")]
        steps += [m.departure.next_step for m in attempt.in_view if m.departure and m.departure.kind not in LOSSES]
        if self._held_at is not None:
            steps.append(self._held_at)
        if not self._raised or not steps or max(steps) > attempt.views.last.step:
            return None
        member, departure = self._raised[0]
        return Hang(wording.describe_failure(member, departure), [member.rank])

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

    def settle_members(self, stall: Stall, now: float) -> None:
        """Lets go of the members that leave the loop while others go on, and gives up those that do not come."""
        attempt = self._attempt
        requests = {rank: waiter.wait.regrouping for rank, waiter in stall.waiters.items()}
        # By loop: the furthest position of a rank that goes on. One that is behind may yet leave at the same step.
        going_on: dict[int, tuple[int, int]] = {}
        for request in requests.values():
            if request.HasField("step") and not request.is_leaving:
                going_on[request.loop] = max(going_on.get(request.loop, (0, 0)), (request.step, request.tasks))
        for rank, request in requests.items():
            if request.is_leaving and going_on.get(request.loop, (-1, 0)) >= (request.step, request.tasks):
                self._let_go(attempt.members[rank], request, stall, now)
        for rank, seconds in self._overdue(stall, now).items():
            member = attempt.members[rank]
            limit = f"the timeout of {format_duration(seconds)}" if seconds else "a timeout"
            cause = f"did not come within {limit} ({wording.describe_member(member)})"
            attempt.lose(member, Loss(pb.Departure.STOPPED, cause), now)

    def _let_go(self, member: Member, request: pb.Regrouping, stall: Stall, now: float) -> None:
        """Takes a member that leaves the loop out of the job. It is sent a view without members."""
        attempt = self._attempt
        completion = self.completion
        attempt.send(member, pb.ToRank(next_view=pb.NextView(group=stall.wait.group)))
        attempt.depart(pb.Departure(rank=member.rank, cause="has left the loop", next_step=request.step), now)
        self.completion = completion  # the job has not begun to finish

    def _overdue(self, stall: Stall, now: float) -> dict[int, float]:
        """Returns the connected members that are late in asking for the view, each with the calls' timeout or 0."""
        attempt = self._attempt
        awaited = [rank for rank in stall.others() if attempt.members[rank].is_active]
        if not awaited or not all(waiter.wait.HasField("regrouping") for waiter in stall.waiters.values()):
            return {}
        timeout = max(request.timeout for request in _requests(stall))
        # Those that a call has waited for in vain have had their time. They may be just about to come, though.
        failures = (item.departure for item in attempt.departures.failures())
        named = {
            rank for departure in failures if departure.kind == pb.Departure.TIMED_OUT for rank in departure.blamed
        }
        asked_at = min(max(waiter.since, waiter.member.registered_at) for waiter in stall.waiters.values())
        waits = {rank: RECONNECT_GRACE + (0 if rank in named else timeout or math.inf) for rank in awaited}
        return {
            rank: timeout
            for rank, wait in waits.items()
            if now >= max(asked_at, attempt.members[rank].registered_at) + wait
        }

    def drop_repeat_offender(self, stall: Stall, now: float) -> bool:
        """Gives up the member most often blamed, if the same members keep failing. Returns whether any is left."""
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
        """Adds the step and the newcomers to the next view. Returns False while there can be no view."""
        attempt, requests = self._attempt, _requests(stall)
        last = attempt.views.last
        step, tasks = self._furthest_position(requests)
        self._held_at = step
        # A rank that was lost or has left the loop may explain a mismatch. If it is a bug, it will come again.
        if stall.others():
            view.mismatch = self._describe_skipped_loop(stall)
        else:
            view.mismatch = next((request.mismatch for request in requests if request.mismatch), "")
        newcomers = self._choose_newcomers(stall, step, bool(view.mismatch), now)
        if newcomers is None:
            return False
        self.spares.choose(newcomers)
        for rank, spare in enumerate(newcomers, last.next_member_id):
            view.newcomers.append(spare.peer_info)
            view.newcomers[-1].rank = rank
        view.survivors.CopyFrom(pack_ranks([*stall.waiters, *(newcomer.rank for newcomer in view.newcomers)]))
        view.is_elastic = True
        view.retries = self._retries(stall)
        if step is not None:
            view.step, view.tasks = step, tasks
        if view.step != last.step:
            self._raised = [
                (member, departure) for member, departure in self._raised if departure.next_step >= view.step
            ]
        return True

    def _describe_skipped_loop(self, stall: Stall) -> str:
        """Returns the error for a script that has ended after fewer loops than the others', or "" if none has.

        Loops pair by their order. So if that rank has skipped one, its later trainings were mixed with other ones.
        """
        begun = max(request.loop for request in _requests(stall)) + 1
        for rank in stall.others():
            member = self._attempt.members[rank]
            goodbye = member.departure
            if goodbye and goodbye.kind == pb.Departure.FINISHED and 0 < goodbye.loops < begun:
                return (
                    f"rank {rank} ({member.process}) has ended its script after loop {goodbye.loops} of steps(), and "
                    f"others have begun loop {begun}. If it has skipped a loop, the results since then mix different "
                    "trainings. Every rank must run the same loops: look for a `continue` or an `if` around steps()"
                )
        return ""

    def _furthest_position(self, requests: list[pb.Regrouping]) -> tuple[int | None, int]:
        """Returns the furthest step that a member has reached, and the tasks finished since.

        The step is None if no member has the job's state yet.
        """
        step = _latest_step(requests)
        if step is not None and any(m.departure and m.departure.next_step == step + 1 for m in self._attempt.in_view):
            return step + 1, 0  # a member has committed, and then left
        return step, max((request.tasks for request in requests if request.step == step), default=0)

    def _choose_newcomers(self, stall: Stall, step: int | None, has_mismatch: bool, now: float) -> list[Member] | None:
        """Returns the spares to admit, or None if the view must wait for more, or can never be."""
        attempt, requests = self._attempt, _requests(stall)
        vacancies = min(request.at_most for request in requests) - len(requests)
        # The members that this view gives a commit may leave the loop on it, and a newcomer would go on alone.
        if has_mismatch or any(request.HasField("step") and request.step != step for request in requests):
            vacancies = 0
        ready = sorted(self.spares.ready, key=lambda spare: not _is_founder(spare))
        members = [waiter.member for waiter in stall.waiters.values()]
        if step is None and not any(map(_is_founder, [*members, *ready])):
            vacancies -= 1  # one is kept for rank 0's replacement, which may be needed
        vacancies = max(vacancies, 0)
        chosen = ready[: min(vacancies, _MOST_NEWCOMERS, MAX_WORLD_SIZE - attempt.views.last.next_member_id)]
        if any(request.needs_founder for request in requests):
            if attempt.is_movable or not (attempt.is_named or attempt.launch):
                reason = "no rank has the job's state, and this job takes in no replacement for its rank 0"
                attempt.views.stop(stall, reason, now)
                return None
            chosen = [spare for spare in ready if _is_founder(spare)][:1]
            if not chosen:
                return None
        min_size = min(request.at_least for request in requests)
        if len(requests) + min(len(ready), vacancies) < min_size and not has_mismatch:
            return None
        return chosen

    def forget_last_view(self) -> None:
        self._failure_notice = self.completion = self._held_at = None

    def begin_view(self, view: pb.NextView, dropped: list[Member], now: float) -> None:
        """Admits the newcomers of a view that has just been made."""
        attempt = self._attempt
        newcomers = self.spares.take()
        for member, peer_info in zip(newcomers, view.newcomers, strict=True):
            member.rank, member.peer_info = peer_info.rank, peer_info
            attempt.register(member, now)
            attempt.forget_loss()
        self._note_change(view, dropped, newcomers)
        self._tell_of_spares()
        for member in newcomers:
            formed = attempt.welcome(member, member.hello.max_message_size, attempt.views.roster())
            formed.view.CopyFrom(view)
            attempt.send(member, pb.ToRank(formed=formed))

    def _retries(self, stall: Stall) -> int:
        """Returns how often in a row the step has failed with no member lost."""
        last, requests = self._attempt.views.last, _requests(stall)
        if stall.others() or not any(request.failed for request in requests):
            return 0
        last_step = last.step if last.HasField("step") else None
        return last.retries + 1 if _latest_step(requests) == last_step else 1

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
        self._attempt.effects.append(LogEvent("view_changed", self._attempt.job, self.changes[0]))


def _is_founder(member: Member) -> bool:
    """Whether a process is rank 0 or its replacement, whose state is the job's first."""
    return member.hello.slot.rank == 0


def _requests(stall: Stall) -> list[pb.Regrouping]:
    return [waiter.wait.regrouping for waiter in stall.waiters.values()]


def _latest_step(requests: list[pb.Regrouping]) -> int | None:
    return max((request.step for request in requests if request.HasField("step")), default=None)
