"""The views of one attempt: it makes the next one when the ranks ask, and takes over those of earlier masters.

- A group has one next view. It is fixed once every live member has asked for it, and after a restart of the master only
  once each has repeated the views that it knows.
- Where the master can move, and under steps(), the ranks that go on need a quorum (see `view_history`).
- A master that cannot move, and knows the job's history, needs none. If it gives up a rank that may still live, the
  view is *contested*: a restarted master could go on with that rank. So the view's ranks pause while they have no
  master.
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
    """Makes and remembers the next views of an attempt's groups."""

    def __init__(self, attempt: Attempt, is_own: bool, random_bytes: Callable[[int], bytes]) -> None:
        self._attempt = attempt
        self._random_bytes = random_bytes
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

    def has_recovered_from(self, failure: TimedDeparture) -> bool:
        """Whether the ranks have regrouped since a failure."""
        return failure.at <= self._regrouped_at or failure.departure.group in self._next

    def is_stale(self, rank: int, known: pb.NextView) -> bool:
        """Whether the job has gone on without a rank whose last view is `known`."""
        return self._attempt.uses_quorum and not follows(rank, known, self.last)

    def lacks_quorum(self) -> bool:
        """Whether the active members are too few to carry the job on."""
        return self._history.shortfall(self._attempt.active_ranks, self._has_ended, True) is not None

    # ---- Views of earlier masters ----

    def on_all_present(self) -> None:
        """Notes that no member is absent. If none has left either, nobody can know of a later view."""
        if not any(member.departure for member in self._attempt.in_view):
            self._knows_history = True

    def adopt(self, view: pb.NextView, now: float) -> bool:
        """Takes over a view that is later than its own.

        Returns False if the ranks that are here do not fit that view.
        """
        attempt = self._attempt
        if not self._history.is_behind(view):
            return True
        if attempt.uses_quorum and attempt.connected and view.group != self.last.id:
            return False
        fits = all(RankSet(ranks).fits(view.next_member_id) for ranks in (view.survivors, view.lost, *view.earlier))
        if not (fits and attempt.launch_size <= view.next_member_id <= MAX_WORLD_SIZE):
            raise ValueError("it names a rank outside the job")
        self._history.view = view
        if attempt.uses_quorum:
            self._next[view.group] = view
            self._enter(view, now)
            attempt.watch_ports()
        return True

    def on_repeated_view(self, view: pb.NextView, now: float) -> None:
        """Takes in a view of any group, which a rank repeats after it has registered again."""
        attempt = self._attempt
        self.adopt(view, now)
        if view.id and attempt.uses_quorum:
            if view.id != self.last.id and view.number >= self.last.number:
                raise ValueError("it is in another view than the job")  # it comes back, and says so in its hello
            return
        attempt.check_ranks(view.survivors, view.lost)
        # A view was replaced only if all who knew it were given up, so the later one has fewer survivors.
        known = self._next.get(view.group, view)
        self._next[view.group] = min(known, view, key=lambda each: len(RankSet(each.survivors)))
        for rank in RankSet(view.lost):
            attempt.lose(attempt.members[rank], LEFT_OUT, now)
        self._note_recovery(now)

    # ---- The next view ----

    def change(self, stall: Stall, now: float) -> bool:
        """Sends a group's next view to the ranks that wait for it. Returns False if there can be none yet."""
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
            self._note_recovery(now)
        for waiter in list(stall.waiters.values()):
            attempt.stalls.release(stall, waiter.member.rank)
            message = pb.ToRank(next_view=self._next[group])
            if waiter.wait.regrouping.lacks_peers:
                message.next_view.peers.extend(self.roster())
            attempt.send(waiter.member, message)
        return True

    def roster(self) -> list[pb.PeerInfo]:
        """Returns the addresses of the last view's members."""
        return [member.peer_info for member in self._attempt.in_view if member.has_registered]

    def stop(self, stall: Stall, reason: str, now: float) -> None:
        """Tells the ranks that ask for a view that there will be none."""
        for waiter in list(stall.waiters.values()):
            self._attempt.lose(waiter.member, Loss(pb.Departure.STOPPED, f"has stopped, since {reason}"), now, reason)

    def _make_for_subgroup(self, stall: Stall, now: float) -> pb.NextView | None:
        if self._attempt.is_movable and not self._has_quorum(stall, self._attempt.active_ranks, True, now):
            return None
        return self._view_of_waiters(stall)

    def _make_for_job(self, stall: Stall, now: float) -> pb.NextView | None:
        """Returns the successor of the last view, once every live member has asked. None if there can be none yet."""
        attempt, last = self._attempt, self.last
        waits = [waiter.wait for waiter in stall.waiters.values()]
        # A shrink() after the loop makes a plain view.
        elastic = attempt.elastic if all(wait.HasField("regrouping") for wait in waits) else None
        is_confirmed = any(wait.is_confirmed for wait in waits)
        if elastic and not elastic.drop_repeat_offender(stall, now):
            return None
        if attempt.uses_quorum and not self._has_quorum(stall, set(stall.waiters), is_confirmed, now):
            return None
        view = self._view_of_waiters(stall)
        view.id = View.of(last).next(RankSet(view.survivors)).id
        dropped = [member for member in attempt.in_view if member.rank not in stall.waiters]
        if elastic:
            if not elastic.plan(view, stall, now):
                return None
            # Two masters may give one id to different newcomers. Their views must never be taken for each other.
            view.id = int.from_bytes(self._random_bytes(8), "little") or 1
        may_live = attempt.uses_quorum and not all(self._has_ended(member.rank) for member in dropped)
        view.is_contested = last.is_contested or (may_live and not attempt.is_movable)
        self._history.advance(view, self._has_ended, is_confirmed)
        self._knows_history = True
        self._short_since = math.inf
        self._enter(view, now)
        if elastic:
            elastic.begin_view(view, dropped, now)
        return view

    def _view_of_waiters(self, stall: Stall) -> pb.NextView:
        departures = {rank: self._attempt.members[rank].departure for rank in stall.others()}
        lost = [rank for rank, departure in departures.items() if departure and departure.kind in LOSSES]
        return pb.NextView(group=stall.wait.group, survivors=pack_ranks(stall.waiters), lost=pack_ranks(lost))

    def _note_recovery(self, now: float) -> None:
        self._regrouped_at = now
        self._attempt.snapshot = None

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
                self.stop(
                    stall,
                    wording.describe_missing_quorum([rank for rank in members if rank in going_on], len(members)),
                    now,
                )
            return False
        # The dead may have admitted newcomers before this master's time. Those must come, or notice that it is gone.
        leans_on_deaths = self._history.shortfall(going_on, lambda rank: False, is_confirmed) is not None
        settling = attempt.liveness if attempt.several_hosts else RECONNECT_GRACE
        return attempt.is_movable or not leans_on_deaths or now >= attempt.started_at + settling

    def _enter(self, view: pb.NextView, now: float) -> None:
        """Brings the attempt's members into line with a view: adds its newcomers, and gives up those that it leaves
        out.
        """
        attempt = self._attempt
        members, lost = RankSet(view.survivors), RankSet(view.lost)
        for rank in range(len(attempt.members), view.next_member_id):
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
        self._note_recovery(now)
        if attempt.elastic:
            attempt.elastic.forget_last_view()
        if view.is_elastic:  # its ranks have closed all their groups
            attempt.departures = Departures(len(members))
            self._next = {view.group: view}
            for member in attempt.in_view:
                if member.departure:
                    attempt.departures.add(TimedDeparture(now, member.departure))
