"""An attempt whose views are fenced, and whose members may come and go under steps().

The fence (see `lineage`) is needed where the master can move, and under steps(). In other jobs this adds nothing to
`Attempt` but to keep track of the last view.

A master that cannot move, and knows the job's history, needs no quorum. If it gives up a rank that may still live, the
view is *contested*: a restarted master could go on with that rank. So the view's ranks pause while they have no master.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import Any

from meshkit.core.view import View, first_view
from meshkit.master import takeover, wording
from meshkit.master.attempt import Attempt
from meshkit.master.departures import Departures, Exit
from meshkit.master.effects import Note, PortState, WatchPort
from meshkit.master.lineage import Lineage, follows
from meshkit.master.member import DIED, RECONNECT_GRACE, RETIRED, Member
from meshkit.master.spares import Ending, Spares, check_alike
from meshkit.master.stalls import Stall
from meshkit.protocol import GONE, MOVES_ON, WHOLE_JOB, RankSet, pack_ranks
from meshkit.settings import MAX_WORLD_SIZE
from meshkit.text import name_ranks
from meshkit.v1 import master_pb2 as pb

# A step that fails this often, with no member lost, costs a member.
_MOST_TRIES = 3
# In one view, whose message lists them.
_MOST_NEWCOMERS = 64
_CHANGES_SHOWN = 5
_LEFT_OUT = "was gone or silent when the others regrouped"


class ElasticAttempt(Attempt):
    def __init__(
        self, *arguments: Any, founding: pb.Hello, is_own: bool, random_bytes: Callable[[int], bytes], **keywords: Any
    ) -> None:
        """`founding` describes the job, as a resuming rank's hello does. `is_own` if this master has formed it."""
        super().__init__(*arguments, **keywords)
        self.epoch, self.secret = founding.resume.epoch, founding.resume.secret
        self.several_hosts = founding.resume.several_hosts
        self.is_movable = founding.embedded and self.several_hosts
        self.lineage = Lineage(first_view(self.launch_size), is_own)
        self.is_elastic = False
        # It cannot reach a quorum, and must let its ranks look for another master.
        self.is_deposed = False
        self.spares = Spares(self._send)
        # Set once a member has finished, unless the others then go on in a new view.
        self.ending: Ending | None = None
        self.changes: collections.deque[str] = collections.deque(maxlen=_CHANGES_SHOWN)
        self._random_bytes, self._knows_history = random_bytes, is_own
        # The first failure in the view. All members are told, so that none waits for a rank that has turned away.
        self._alarm: pb.Departure | None = None
        self._spares_told = 0
        self._short_since = math.inf
        if self.is_movable:
            self._raise_fence()

    @property
    def is_fenced(self) -> bool:
        return self.is_elastic or self.is_movable

    @property
    def in_view(self) -> list[Member]:
        return [self.members[rank] for rank in RankSet(self.lineage.view.survivors)]

    @property
    def takes_spares(self) -> bool:
        return self.is_elastic and not all(member.departure for member in self.in_view)

    @property
    def may_recover(self) -> bool:
        return self.is_elastic and bool(self._attending())

    def failures(self) -> list[Exit]:
        return [item for item in super().failures() if item.departure.cause != MOVES_ON]

    # ---- Events ----

    def enlist(self, spare: Member) -> None:
        """Raises ValueError for a process that could never be admitted."""
        if self.is_movable:
            raise ValueError(
                "its job is running on several hosts, where newcomers need a standalone master. "
                "Start `meshkit-master`, and set MESHKIT_MASTER for the whole job"
            )
        if model := next((member.hello for member in self.in_view if member.hello.pid), None):
            check_alike(spare.hello, model)
        self.spares.add(spare, self.several_hosts)

    def dismiss_spares(self) -> None:
        kinds = [member.departure.kind for member in self.in_view if member.departure]
        self.spares.dismiss(self.job, has_finished=pb.Departure.FINISHED in kinds)

    def begin_steps(self) -> None:
        if not self.is_elastic:
            self.is_elastic = True
            self._raise_fence()

    def hear_of_last_view(self, view: pb.NextView, now: float) -> bool:
        """Takes over a later view than its own. Returns False if that could not be reconciled with its ranks."""
        if not self.lineage.is_behind(view):
            return True
        if self.is_fenced and self.connected and view.group != self.lineage.view.id:
            return False
        if not self.launch_size <= view.frontier <= MAX_WORLD_SIZE or any(
            not RankSet(ranks).fits(view.frontier) for ranks in (view.survivors, view.lost, *view.earlier)
        ):
            raise ValueError("it names a rank outside the job")
        self.lineage.view = view
        if self.is_fenced:
            self._next_views[view.group] = view
            self._enter(view, now)
            self._raise_fence()
        return True

    def is_stale(self, rank: int, known: pb.NextView) -> bool:
        return self.is_fenced and not follows(rank, known, self.lineage.view)

    def register(self, member: Member, now: float) -> None:
        super().register(member, now)
        if not self._absent and not any(other.departure for other in self.in_view):
            self._knows_history = True  # no member knows of a later view
        if self.is_fenced:
            self._watch_port(member)

    def catch_up(self, member: Member) -> None:
        """For a member that has just been greeted."""
        if self._alarm:
            self._send(member, pb.ToRank(departure=self._alarm))
        if self._spares_told:
            self._send(member, pb.ToRank(spares=self._spares_told))

    def receive(self, member: Member, message: pb.FromRank, now: float) -> None:
        if member in self.spares:
            self.spares.receive(member, message)
        elif message.HasField("stepping"):
            self.begin_steps()
        else:
            super().receive(member, message, now)

    def dropped(self, member: Member, now: float) -> None:
        if member in self.spares:
            self.spares.remove(member)
        else:
            super().dropped(member, now)

    def is_watching(self, rank: int, port: int) -> bool:
        return rank < len(self.members) and self.members[rank].peer_info.port == port

    def port_closed(self, rank: int, port: int) -> None:
        if self.is_watching(rank, port):
            self.members[rank].has_ended = True

    def tick(self, now: float) -> None:
        if self.is_elastic:
            for member in [member for member in self._absent.values() if member.has_ended]:
                self._lose(member, DIED, now)
            for newcomer in self.lineage.view.newcomers:
                if self.spares.includes(newcomer):
                    self._lose(self.members[newcomer.rank], f"{GONE}: it has missed its admission", now)
            self._tell_of_spares()
        super().tick(now)

    # ---- Watching the members ----

    def _raise_fence(self) -> None:
        for member in self.in_view:
            if member.connection is not None:
                self._watch_port(member)
            elif not member.hello.pid:
                member.next_port_probe = self._started_at + RECONNECT_GRACE

    def _watch_port(self, member: Member) -> None:
        if member.source in member.peer_info.addresses and not member.peer_info.behind_proxy:
            self._effects.append(WatchPort(self.key, member.rank, member.source, member.peer_info.port))

    def _has_ended(self, rank: int) -> bool:
        """To a master that can move, a refused port is no proof: a firewall may have cut the job in two."""
        member, view = self.members[rank], self.lineage.view
        if member.has_ended or rank in RankSet(view.ended) or self.departures.has_closed(view.id, rank):
            return True
        departure = member.departure
        return departure is not None and (
            departure.kind != pb.Departure.LOST or (departure.cause.startswith(GONE) and not self.is_movable)
        )

    def _attending(self) -> set[int]:
        return {member.rank for member in self.in_view if member.connection is not None and not member.departure}

    def _give_up_on(self, member: Member, now: float) -> None:
        # Also one that has come here, if its stream broke before the greeting.
        may_be_searching = self.is_movable and not member.caught_up and member.port_state in (None, PortState.OPEN)
        if may_be_searching and now < self._started_at + self.liveness + 2 * takeover.PATIENCE:
            return  # it may be waiting at another master, which will get no majority
        if self.is_elastic and self.is_movable and self.lineage.shortfall(self._attending(), self._has_ended, True):
            self.is_deposed = True
        else:
            super()._give_up_on(member, now)

    def _believes_loss(self, departure: pb.Departure, member: Member) -> bool:
        """The fence keeps views apart, so the word of a rank that was cut off need not cost a sound one."""
        is_about_now = departure.group in (WHOLE_JOB, self.lineage.view.id)
        return not self.is_fenced or (member.connection is None and is_about_now)

    def _record(self, item: Exit, now: float) -> None:
        super()._record(item, now)
        departure, view = item.departure, self.lineage.view
        concerns_view = departure.group in (WHOLE_JOB, view.id) and departure.rank in RankSet(view.survivors)
        if self.is_elastic and concerns_view and not self._alarm and departure.kind != pb.Departure.FINISHED:
            self._alarm = departure
            self._tell_all(pb.ToRank(departure=departure))
        has_finished = departure.kind == pb.Departure.FINISHED and departure.group == WHOLE_JOB
        if self.is_elastic and concerns_view and has_finished and not self.ending:
            newcomers = frozenset((m.hello.host_id, m.hello.pid) for m in self.in_view if m.rank >= self.launch_size)
            self.ending = Ending(self._started_at, now, newcomers)

    def _tell_of_spares(self) -> None:
        if self._spares_told != len(self.spares.ready):
            self._spares_told = len(self.spares.ready)
            self._tell_all(pb.ToRank(spares=self._spares_told))

    def _tell_all(self, message: pb.ToRank) -> None:
        for member in self.in_view:
            if not member.departure:
                self._send(member, message)

    # ---- Views ----

    def _hear_of_view(self, view: pb.NextView, now: float) -> None:
        self.hear_of_last_view(view, now)
        if not (view.id and self.is_fenced):
            super()._hear_of_view(view, now)
        elif view.id != self.lineage.view.id and view.number >= self.lineage.view.number:
            raise ValueError("it is in another view than the job")  # it comes back, and says so in its hello

    def _make_view(self, stall: Stall, now: float) -> pb.NextView | None:
        last, waits = self.lineage.view, [waiter.wait for waiter in stall.waiters.values()]
        if stall.wait.group != last.id:
            is_allowed = not self.is_movable or self._has_quorum(stall, self._attending(), True, now)
            return super()._make_view(stall, now) if is_allowed else None
        is_elastic = all(wait.HasField("regrouping") for wait in waits)
        is_confirmed = any(wait.is_confirmed for wait in waits)
        if is_elastic and not self._thin_out(stall, now):
            return None
        if self.is_fenced and not self._has_quorum(stall, set(stall.waiters), is_confirmed, now):
            return None
        view = super()._make_view(stall, now)
        assert view is not None
        view.id = View.of(last).next(RankSet(view.survivors)).id
        if is_elastic and not self._plan_steps(view, stall, now):
            return None
        dropped = [member for member in self.in_view if member.rank not in stall.waiters]
        may_live = self.is_fenced and not all(self._has_ended(member.rank) for member in dropped)
        view.is_contested = last.is_contested or (may_live and not self.is_movable)
        newcomers = self.spares.take(len(view.newcomers))
        self._note_change(view, dropped, newcomers)
        self.lineage.advance(view, self._has_ended, is_confirmed)
        self._knows_history, self._short_since = True, math.inf
        self._enter(view, now)
        self._welcome(newcomers, now)
        return view

    def _has_quorum(self, stall: Stall, going_on: set[int], is_confirmed: bool, now: float) -> bool:
        """If there can be none, the ranks that ask are told so."""
        if self._knows_history and not self.is_movable:
            return True
        if members := self.lineage.shortfall(going_on, self._has_ended, is_confirmed):
            self._short_since = min(self._short_since, now)
            if now >= self._short_since + RECONNECT_GRACE:  # the proof of a death may be on its way
                self._stop(stall, wording.no_quorum([rank for rank in members if rank in going_on], len(members)), now)
            return False
        # The dead may have admitted newcomers before this master's time. Those must come, or notice that it is gone.
        leans_on_deaths = self.lineage.shortfall(going_on, lambda rank: False, is_confirmed) is not None
        settling = self.liveness if self.several_hosts else RECONNECT_GRACE
        return self.is_movable or not leans_on_deaths or now >= self._started_at + settling

    def _stop(self, stall: Stall, reason: str, now: float) -> None:
        for waiter in list(stall.waiters.values()):
            self._lose(waiter.member, f"has stopped, since {reason}", now, reason)

    def _retries(self, stall: Stall) -> int:
        last, requests = self.lineage.view, [waiter.wait.regrouping for waiter in stall.waiters.values()]
        if stall.others() or not any(request.failed for request in requests):
            return 0
        return 1 + last.retries * (_latest_step(requests) == (last.step if last.HasField("step") else None))

    def _thin_out(self, stall: Stall, now: float) -> bool:
        """Gives up a member if all of them together keep failing. Returns whether any is left."""
        if self._retries(stall) < _MOST_TRIES:
            return True
        failures = [item.departure for item in sorted(self.departures.failures(), key=lambda item: item.at)]
        broken = [departure for departure in failures if departure.kind == pb.Departure.DISCONNECTED] or failures[:1]
        blame = collections.Counter(rank for ranks in {tuple(sorted(d.blamed)) for d in broken} for rank in ranks)
        _, _, rank = max(
            (blame[rank], not waiter.wait.regrouping.HasField("step"), rank) for rank, waiter in stall.waiters.items()
        )
        reason = f", and last of all {wording.describe_departure(broken[0], self.members)}" if broken else ""
        self._lose(self.members[rank], f"was part of a failure {_MOST_TRIES} times in one step{reason}", now)
        return bool(stall.waiters)

    def _plan_steps(self, view: pb.NextView, stall: Stall, now: float) -> bool:
        """Adds the step and the newcomers. Returns False while there can be no view."""
        requests = [waiter.wait.regrouping for waiter in stall.waiters.values()]
        step, last, ready = _latest_step(requests), self.lineage.view, self.spares.ready
        if step is None and not any(request.can_found for request in requests):
            self._stop(stall, "every rank that held the job's state has been lost. Start again from a checkpoint", now)
            return False
        failures = (item.departure for item in self.departures.failures())
        view.mismatch = next(
            (d.cause for d in failures if d.kind == pb.Departure.DEADLOCKED and d.group == last.id), ""
        )
        room = min(request.at_most for request in requests) - len(requests)
        if step is not None and any(m.departure and m.departure.next_step == step + 1 for m in self.in_view):
            # It has committed and left. The others may leave the loop there too, before a newcomer had the state.
            step, room = step + 1, 0
        count = 0 if view.mismatch else max(0, min(len(ready), room, MAX_WORLD_SIZE - last.frontier))
        if len(requests) + count < min(request.at_least for request in requests) and not view.mismatch:
            return False
        for rank, spare in enumerate(ready[: min(count, _MOST_NEWCOMERS)], last.frontier):
            view.newcomers.append(spare.peer_info)
            view.newcomers[-1].rank = rank
        view.survivors.CopyFrom(pack_ranks([*stall.waiters, *(newcomer.rank for newcomer in view.newcomers)]))
        # Two masters may give one id to different newcomers. Their views must never be taken for each other.
        view.id = int.from_bytes(self._random_bytes(8), "little") or 1
        view.is_elastic, view.retries = True, self._retries(stall)
        if step is not None:
            view.step = step
        return True

    def _enter(self, view: pb.NextView, now: float) -> None:
        members, lost = RankSet(view.survivors), RankSet(view.lost)
        for rank in range(len(self.members), view.frontier):
            self.members.append(Member(rank) if rank in members or rank in lost else RETIRED)
            if rank in members:
                self._absent[rank] = self.members[rank]
        for member in self.listed:
            is_out = view.is_elastic and member.rank not in members
            if member.rank in lost or (is_out and member.connection is not None):
                self._lose(member, _LEFT_OUT, now)
            if is_out and member.rank not in lost:
                self.members[member.rank] = RETIRED
                self._absent.pop(member.rank, None)
        self._alarm, self._regrouped_at, self.scene, self.ending = None, now, None, None
        if view.is_elastic:  # its ranks have closed all their groups
            self.departures, self._next_views = Departures(len(members)), {view.group: view}
            for member in self.in_view:
                if member.departure:
                    self.departures.add(Exit(now, member.departure))

    def _welcome(self, newcomers: list[Member], now: float) -> None:
        view = self.lineage.view
        for member, peer_info in zip(newcomers, view.newcomers, strict=True):
            member.rank, member.peer_info = peer_info.rank, peer_info
            self.register(member, now)
        self._tell_of_spares()
        for member in newcomers:
            formed = pb.Formed(attempt=self.key, number=self.number, secret=self.secret, rank=member.rank, view=view)
            formed.max_message_size = member.hello.max_message_size
            formed.peers.extend(self._roster())
            self._send(member, pb.ToRank(formed=formed))

    def _hand_out(self, view: pb.NextView, member: Member, wait: pb.Wait) -> None:
        message = pb.ToRank(next_view=view)
        if wait.regrouping.lacks_peers:
            message.next_view.peers.extend(self._roster())
        self._send(member, message)

    def _roster(self) -> list[pb.PeerInfo]:
        return [member.peer_info for member in self.in_view if member.hello.pid]

    def _note_change(self, view: pb.NextView, dropped: list[Member], newcomers: list[Member]) -> None:
        if not view.is_elastic:
            return
        events = [wording.describe_leaving(member) for member in dropped[:_CHANGES_SHOWN]]
        if len(dropped) > _CHANGES_SHOWN:
            events.append(f"{len(dropped) - _CHANGES_SHOWN} more have left")
        if newcomers:
            process = f" ({newcomers[0].process})" if len(newcomers) == 1 else ""
            events.append(f"{name_ranks(info.rank for info in view.newcomers)}{process} came in")
        when = f"at step {view.step:,}" if view.HasField("step") else "at the start"
        what = "; ".join(events) or ("a call failed, and no rank was lost" if view.retries else "the same ranks")
        self.changes.appendleft(f"view {self.lineage.view.number + 1}, {when}: {what}")
        self._effects.append(Note("view_changed", self.job, self.changes[0]))


def _latest_step(requests: list[pb.Regrouping]) -> int | None:
    return max((request.step for request in requests if request.HasField("step")), default=None)
