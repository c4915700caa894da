"""What a rank of a formed job knows of its members and its master. It does no I/O.

A departure is the news that a rank will make no more calls, in one group or in the whole job. The rules:

- This is all the state that a job has. On each new stream the rank repeats its views and departures, and from those a
  restarted master learns what the one before it knew.
- When one of its groups closes or breaks, the rank reports a departure from that group. If another rank has caused the
  break, the departure repeats that cause, so that nobody blames the ranks that merely followed.
- Without a master, failures spread from neighbour to neighbour. Each rank passes on the first that it hears of in a
  group, so the cost is bounded.
- A goodbye carries the counts of completed calls and any uncaught exception. So it fails only later calls, and a slower
  rank can still finish the calls that the leaver has completed.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Mapping

from meshkit import protocol
from meshkit.client.actions import Action, Gossip, SendToMaster
from meshkit.client.lease import Lease
from meshkit.core.view import View
from meshkit.errors import MeshError, PeerLostError
from meshkit.protocol import LOSSES, MOST_SEQUENCES, WHOLE_JOB, RankSet
from meshkit.text import describe_ending
from meshkit.v1 import master_pb2 as pb


class Membership:
    """One rank's knowledge. The client's event loop writes it, except where a comment says otherwise."""

    def __init__(self, actions: list[Action], now: float) -> None:
        # Its id as a member, which for the first members is their rank in the whole job.
        self.rank = -1
        # Since when there is no master, and why.
        self.disconnected_since: float | None = now
        self.outage_reason = ""
        # Set if the job has given this rank up.
        self.expelled: MeshError | None = None
        # The departures that this rank has heard of, in that order, so that first causes come first.
        self.departures: list[pb.Departure] = []
        # By group, the view that follows it.
        self.next_views: dict[int, pb.NextView] = {}
        # The last view of the job's own group.
        self.view = pb.NextView()
        self.master_is_embedded = self.master_can_move = False
        # Set if the job commits steps only under a lease.
        self.lease: Lease | None = None
        # The number of spares that wait to be admitted.
        self.spares = 0
        # The script's thread writes the next six. How many loops of steps() have begun; whether one runs now; and
        # whether a loss now would only make it repeat a step.
        self.loops = 0
        self.is_looping = False
        self.is_in_step = False
        self.first_loop = pb.Loop()
        self.step: int | None = None
        # The step after its last commit. A rank that breaks out of the loop may be the only one to know of that commit.
        self.next_step = 0
        self._own_departures: collections.deque[pb.Departure] = collections.deque(maxlen=64)
        self._actions = actions

    @property
    def has_looped(self) -> bool:
        return self.loops > 0

    @property
    def living(self) -> list[int]:
        """The members of the last view that are not known to have left."""
        known = [*self.departures, *self._own_departures.copy()]
        left = {d.rank for d in known if d.group == WHOLE_JOB}
        left.update(rank for d in known if d.kind in LOSSES for rank in d.blamed)
        return [rank for rank in RankSet(self.view.survivors) if rank not in left or rank == self.rank]

    @property
    def must_regroup(self) -> bool:
        """Whether the rank must not commit in this view, since another master may go on with ranks that it lacks."""
        return self.disconnected_since is not None and self.view.is_contested

    @property
    def failure_notice(self) -> pb.Departure | None:
        """A failure that dooms the current step, and so ends all waits in it, in whatever group."""
        if not self.is_in_step:
            return None
        failures = (departure for departure in self.departures if departure.kind != pb.Departure.FINISHED)
        return next(filter(self._concerns_view, failures), None)

    def advice(self) -> str:
        """Returns a hint to add to the error for a loss, or ""."""
        is_unguarded = self.is_looping and not self.is_in_step
        return ". To outlive a loss, make this call in `with step:`, or through step.retry()" if is_unguarded else ""

    def _concerns_view(self, departure: pb.Departure) -> bool:
        return departure.group in (WHOLE_JOB, self.view.id) and departure.rank in RankSet(self.view.survivors)

    def neighbours(self, launch_size: int) -> list[int]:
        """Returns the members that this rank gossips with: those at distances 1, 2, 4, ... on either side."""
        members = list(RankSet(self.view.survivors)) if self.view.is_elastic else range(launch_size)
        rank, size = members.index(self.rank), len(members)
        ahead = protocol.neighbours(rank, size)
        behind = [(2 * rank - peer) % size for peer in ahead]
        return [members[peer] for peer in [*ahead, *behind]]

    # ---- Events ----

    def connected(self) -> None:
        """Repeats all that this rank knows to a master that has just greeted it."""
        self.disconnected_since = None
        if self.has_looped:
            self._tell_master(pb.FromRank(loop_started=self.first_loop))
        # Views go first: a master that heard only that this rank has closed the group could make another.
        for view in self.next_views.values():
            self._tell_master(pb.FromRank(next_view=view))
        for departure in [*self.departures, *self._own_departures]:
            self._tell_master(pb.FromRank(departure=departure))

    def ask_for_lease(self, now: float) -> None:
        """Asks for a lease, if the rank needs one. `now` is on the clock for leases."""
        if self.lease and self.has_looped:
            self._tell_master(pb.FromRank(lease=pb.Lease(asked_at=now)))

    def disconnected(self, reason: str, now: float) -> None:
        self.outage_reason = reason
        self.spares = 0
        if self.disconnected_since is None:
            self.disconnected_since = now

    def on_next_view(self, view: pb.NextView) -> None:
        members = RankSet(view.survivors)
        if view.id and view.group == self.view.id and self.rank in members:
            # What an earlier master or a peer has said of these members no longer counts.
            self.departures = [d for d in self.departures if d.group != WHOLE_JOB or d.rank not in members]
            if view.is_elastic:  # every group of the old view is closed
                self.departures = [departure for departure in self.departures if departure.group == view.id]
                self._own_departures.clear()
                self.next_views.clear()
            self.view = view
        self.next_views.setdefault(view.group, view)

    def on_departure(self, departure: pb.Departure) -> None:
        """Takes a departure from the master."""
        if departure not in self.departures:
            self.departures.append(departure)

    def on_gossip(self, departure: pb.Departure) -> None:
        """Takes a departure from a neighbour, and passes it on if it is the first failure in its group."""
        is_stale = self.view.is_elastic and departure.rank not in RankSet(self.view.survivors)
        if is_stale or departure in self.departures:
            return
        knows_a_failure = any(d.group == departure.group and d.kind != pb.Departure.FINISHED for d in self.departures)
        self.departures.append(departure)
        self._tell_master(pb.FromRank(departure=departure))
        if departure.kind != pb.Departure.FINISHED and not knows_a_failure:
            self._actions.append(Gossip(departure))

    def leave_group(self, departure: pb.Departure) -> None:
        """Reports that one of this rank's own groups has closed or broken."""
        self._own_departures.append(departure)
        if departure.kind == pb.Departure.FINISHED:  # its own failure there repeats the first cause
            self.departures = [heard for heard in self.departures if heard.group != departure.group]
        self._tell_master(pb.FromRank(departure=departure))
        if self.disconnected_since is not None and departure.kind != pb.Departure.FINISHED:
            self._actions.append(Gossip(departure))

    def _tell_master(self, message: pb.FromRank) -> None:
        self._actions.append(SendToMaster(message))

    # ---- What follows from them ----

    def threatens(self, view: View) -> bool:
        """Whether a member of a group has left, so that even a new wait in it may be hopeless."""
        left = [departure.rank for departure in self.departures if departure.group in (WHOLE_JOB, view.id)]
        return bool(self.expelled or view.ranks_of(left) or self.failure_notice)

    def with_closed_groups(self, tables: Iterable[Mapping[int, int]]) -> dict[int, int]:
        """Merges counts of calls by sequence, and adds those of closed groups, in which a slower rank may still be."""
        counts: dict[int, int] = {}
        for table in [*tables, *(departure.completed for departure in reversed(self._own_departures))]:
            for sequence, number in table.items():
                counts[sequence] = max(number, counts.get(sequence, 0))
        return counts

    def goodbye(self, completed: Iterable[Mapping[int, int]], error: BaseException | None, how: str) -> pb.Departure:
        """Returns this rank's departure from the job. `completed` has each open group's counts of calls."""
        counts = dict(itertools.islice(self.with_closed_groups(completed).items(), MOST_SEQUENCES))
        goodbye = pb.Departure(rank=self.rank, group=WHOLE_JOB, blamed=[self.rank], completed=counts, cause=how)
        goodbye.next_step = self.next_step
        goodbye.loops = self.loops
        if error is not None:
            goodbye.kind, goodbye.cause = pb.Departure.FAILED, describe_ending(error)
            goodbye.secondary = isinstance(error, PeerLostError)
        return goodbye

    def first_own_failure(self) -> list[pb.Departure]:
        """Returns the first break of one of this rank's groups, as a list that is empty if there was none."""
        return [departure for departure in self._own_departures if departure.kind != pb.Departure.FINISHED][:1]
