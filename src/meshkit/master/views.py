"""The views of one attempt: it makes the next one when the ranks ask, and takes over those of earlier masters.

The fence (see `lineage`) is needed where the master can move, and under steps(). A master that cannot move, and knows
the job's history, needs no quorum. If it gives up a rank that may still live, the view is *contested*: a restarted
master could go on with that rank. So the view's ranks pause while they have no master.

Invariant: a group has one next view.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from meshkit.core.view import View, first_view
from meshkit.master import wording
from meshkit.master.departures import Departures, TimedDeparture
from meshkit.master.member import LEFT_OUT, RECONNECT_GRACE, RETIRED, Loss, Member
from meshkit.master.stalls import Stall
from meshkit.master.view_history import ViewHistory, follows
from meshkit.protocol import LOSSES, RankSet, pack_ranks
from meshkit.settings import MAX_WORLD_SIZE
from meshkit.v1 import master_pb2 as pb

if TYPE_CHECKING:
    from meshkit.master.attempt import Attempt


class Views:
    def __init__(self, attempt: Attempt, is_own: bool, random_bytes: Callable[[int], bytes]) -> None:
        self._attempt, self._random_bytes = attempt, random_bytes
        self._history = ViewHistory(first_view(attempt.launch_size), is_own)
        # No member can know of a later view than this master does.
        self._knows_history = is_own
        self._next: dict[int, pb.NextView] = {}  # by group
        self._regrouped_at = -math.inf
        # Since when the ranks that ask for a view have had no quorum.
        self._short_since = math.inf

    @property
    def last(self) -> pb.NextView:
        """The last view of the job's own group."""
        return self._history.view

    def has_got_over(self, failure: TimedDeparture) -> bool:
        """Whether the ranks have regrouped since a failure."""
        return failure.at <= self._regrouped_at or failure.departure.group in self._next

    def is_stale(self, rank: int, known: pb.NextView) -> bool:
        """Whether the job has gone on without a rank whose last view is `known`."""
        return self._attempt.is_fenced and not follows(rank, known, self.last)

    def lacks_quorum(self) -> bool:
        return self._history.shortfall(self._attempt.active_ranks, self._has_ended, True) is not None

    # ---- Views of earlier masters ----

    def on_all_present(self) -> None:
        if not any(member.departure for member in self._attempt.in_view):
            self._knows_history = True

    def adopt(self, view: pb.NextView, now: float) -> bool:
        """Takes over a later view than its own. Returns False if that could not be reconciled with its ranks."""
        attempt = self._attempt
        if not self._history.is_behind(view):
            return True
        if attempt.is_fenced and attempt.connected and view.group != self.last.id:
            return False
        if not attempt.launch_size <= view.frontier <= MAX_WORLD_SIZE or any(
            not RankSet(ranks).fits(view.frontier) for ranks in (view.survivors, view.lost, *view.earlier)
        ):
            raise ValueError("it names a rank outside the job")
        self._history.view = view
        if attempt.is_fenced:
            self._next[view.group] = view
            self._enter(view, now)
            attempt.watch_ports()
        return True

    def hear_of(self, view: pb.NextView, now: float) -> None:
        """Takes in a view of any group, which a rank repeats after it has registered again."""
        attempt = self._attempt
        self.adopt(view, now)
        if view.id and attempt.is_fenced:
            if view.id != self.last.id and view.number >= self.last.number:
                raise ValueError("it is in another view than the job")  # it comes back, and says so in its hello
            return
        attempt.check_ranks(view.survivors, view.lost)
        # A view was replaced only if all who knew it were given up, so the later one has fewer survivors.
        known = self._next.get(view.group, view)
        self._next[view.group] = min(known, view, key=lambda each: len(RankSet(each.survivors)))
        for rank in RankSet(view.lost):
            attempt.lose(attempt.members[rank], LEFT_OUT, now)
        self._regrouped_at, attempt.snapshot = now, None

    # ---- The next view ----

    def change(self, stall: Stall, now: float) -> bool:
        """Hands out the group's next view, and returns True, once no member can still bring one from another master."""
        attempt, group = self._attempt, stall.wait.group
        members = attempt.members
        if attempt.elastic and group == self.last.id:
            attempt.elastic.settle_members(stall, now)
        if not all(members[rank].caught_up or members[rank].departure for rank in stall.parties):
            return False
        if group not in self._next:
            if not all(members[r].departure or attempt.departures.has_closed(group, r) for r in stall.others()):
                return False
            view = self._make_for_job(stall, now) if group == self.last.id else self._make_for_subgroup(stall, now)
            if view is None:
                return False
            self._next[group] = view
            self._regrouped_at, attempt.snapshot = now, None
        for waiter in list(stall.waiters.values()):
            attempt.stalls.release(stall, waiter.member.rank)
            message = pb.ToRank(next_view=self._next[group])
            if waiter.wait.regrouping.lacks_peers:
                message.next_view.peers.extend(self.roster())
            attempt.send(waiter.member, message)
        return True

    def roster(self) -> list[pb.PeerInfo]:
        return [member.peer_info for member in self._attempt.in_view if member.hello.pid]

    def stop(self, stall: Stall, reason: str, now: float) -> None:
        """Tells the ranks that ask for a view that there will be none."""
        for waiter in list(stall.waiters.values()):
            self._attempt.lose(waiter.member, Loss(pb.Departure.STOPPED, f"has stopped, since {reason}"), now, reason)

    def _make_for_subgroup(self, stall: Stall, now: float) -> pb.NextView | None:
        if self._attempt.is_movable and not self._has_quorum(stall, self._attempt.active_ranks, True, now):
            return None
        return self._of_waiters(stall)

    def _make_for_job(self, stall: Stall, now: float) -> pb.NextView | None:
        """The successor of the last view, for when every live member has asked. None if there can be none yet."""
        attempt, last = self._attempt, self.last
        waits = [waiter.wait for waiter in stall.waiters.values()]
        # A shrink() behind the loop makes a plain view.
        elastic = attempt.elastic if all(wait.HasField("regrouping") for wait in waits) else None
        is_confirmed = any(wait.is_confirmed for wait in waits)
        if elastic and not elastic.thin_out(stall, now):
            return None
        if attempt.is_fenced and not self._has_quorum(stall, set(stall.waiters), is_confirmed, now):
            return None
        view = self._of_waiters(stall)
        view.id = View.of(last).next(RankSet(view.survivors)).id
        dropped = [member for member in attempt.in_view if member.rank not in stall.waiters]
        if elastic:
            if not elastic.plan(view, stall, now):
                return None
            # Two masters may give one id to different newcomers. Their views must never be taken for each other.
            view.id = int.from_bytes(self._random_bytes(8), "little") or 1
        may_live = attempt.is_fenced and not all(self._has_ended(member.rank) for member in dropped)
        view.is_contested = last.is_contested or (may_live and not attempt.is_movable)
        self._history.advance(view, self._has_ended, is_confirmed)
        self._knows_history, self._short_since = True, math.inf
        self._enter(view, now)
        if elastic:
            elastic.begin_view(view, dropped, now)
        return view

    def _of_waiters(self, stall: Stall) -> pb.NextView:
        departures = {rank: self._attempt.members[rank].departure for rank in stall.others()}
        lost = [rank for rank, departure in departures.items() if departure and departure.kind in LOSSES]
        return pb.NextView(group=stall.wait.group, survivors=pack_ranks(stall.waiters), lost=pack_ranks(lost))

    def _has_ended(self, rank: int) -> bool:
        """Whether a rank cannot be going on elsewhere."""
        attempt, view = self._attempt, self.last
        member = attempt.members[rank]
        if member.has_ended or rank in RankSet(view.ended) or attempt.departures.has_closed(view.id, rank):
            return True
        if member.departure is None:
            return False
        if member.departure.kind == pb.Departure.DIED:
            return not attempt.is_movable  # there a refused port is no proof: a firewall may have cut the job in two
        return member.departure.kind not in LOSSES

    def _has_quorum(self, stall: Stall, going_on: set[int], is_confirmed: bool, now: float) -> bool:
        """Whether those ranks may go on. If they never can, the ranks that ask are told so."""
        attempt = self._attempt
        if self._knows_history and not attempt.is_movable:
            return True
        if members := self._history.shortfall(going_on, self._has_ended, is_confirmed):
            self._short_since = min(self._short_since, now)
            if now >= self._short_since + RECONNECT_GRACE:  # the proof of a death may be on its way
                self.stop(stall, wording.no_quorum([rank for rank in members if rank in going_on], len(members)), now)
            return False
        # The dead may have admitted newcomers before this master's time. Those must come, or notice that it is gone.
        leans_on_deaths = self._history.shortfall(going_on, lambda rank: False, is_confirmed) is not None
        settling = attempt.liveness if attempt.several_hosts else RECONNECT_GRACE
        return attempt.is_movable or not leans_on_deaths or now >= attempt.started_at + settling

    def _enter(self, view: pb.NextView, now: float) -> None:
        attempt, members, lost = self._attempt, RankSet(view.survivors), RankSet(view.lost)
        for rank in range(len(attempt.members), view.frontier):
            attempt.members.append(Member(rank) if rank in members or rank in lost else RETIRED)
            if rank in members:
                attempt.absent[rank] = attempt.members[rank]
        for member in attempt.listed:
            is_out = view.is_elastic and member.rank not in members
            if member.rank in lost or (is_out and member.connection is not None):
                attempt.lose(member, LEFT_OUT, now)
            if is_out and member.rank not in lost:
                attempt.members[member.rank] = RETIRED
                attempt.absent.pop(member.rank, None)
        self._regrouped_at, attempt.snapshot = now, None
        if attempt.elastic:
            attempt.elastic.forget_last_view()
        if view.is_elastic:  # its ranks have closed all their groups
            attempt.departures, self._next = Departures(len(members)), {view.group: view}
            for member in attempt.in_view:
                if member.departure:
                    attempt.departures.add(TimedDeparture(now, member.departure))
