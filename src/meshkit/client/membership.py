"""What a rank of a formed job knows of its members and its master. It does no I/O.

Membership is soft state: all that a restarted master must know is what its ranks remember here.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Mapping

from meshkit.client.actions import Action, Gossip, SendToMaster
from meshkit.client.lease import Lease
from meshkit.core.view import View
from meshkit.errors import MeshError
from meshkit.protocol import LOSSES, MOST_SEQUENCES, WHOLE_JOB, RankSet
from meshkit.text import describe_ending
from meshkit.v1 import master_pb2 as pb


class Membership:
    def __init__(self, actions: list[Action], now: float) -> None:
        self.rank = -1
        # Since when there is no master, and why.
        self.disconnected_since: float | None = now
        self.outage_reason = ""
        # Set if the job has given this rank up.
        self.expelled: MeshError | None = None
        # Those that this rank has heard of, first causes first.
        self.departures: list[pb.Departure] = []
        self.next_views: dict[int, pb.NextView] = {}
        # The last of the job's own group.
        self.view = pb.NextView()
        self.master_is_embedded = self.master_can_move = False
        # Set if the job commits steps only under a lease.
        self.lease: Lease | None = None
        # So many wait to be admitted.
        self.spares = 0
        # The script's thread writes these: whether steps() has run, runs, and absorbs a loss now; and its step.
        self.has_looped = self.is_looping = self.is_in_step = False
        self.first_loop = pb.Loop()
        self.step: int | None = None
        # The step after its last commit. A rank that breaks out of the loop may be the only one to know of that commit.
        self.next_step = 0
        self._own_departures: collections.deque[pb.Departure] = collections.deque(maxlen=64)
        self._actions = actions

    @property
    def living(self) -> list[int]:
        """The members of the last view that are not known to have left."""
        known = [*self.departures, *self._own_departures.copy()]
        left = {d.rank for d in known if d.group == WHOLE_JOB}
        left.update(rank for d in known if d.kind in LOSSES for rank in d.blamed)
        return [rank for rank in RankSet(self.view.survivors) if rank not in left or rank == self.rank]

    @property
    def must_regroup(self) -> bool:
        """Whether another master could be going on with ranks that were given up."""
        return self.disconnected_since is not None and self.view.is_contested

    @property
    def failure_notice(self) -> pb.Departure | None:
        """A failure that dooms the step, and all waits in it: its rank may never make the subgroup that is awaited."""
        for departure in self.departures if self.is_in_step else ():
            if departure.kind != pb.Departure.FINISHED and self._concerns_view(departure):
                return departure
        return None

    def advice(self) -> str:
        """What to add to the error for a loss."""
        is_unguarded = self.is_looping and not self.is_in_step
        return ". To outlive a loss, make this call in `with step:`, or through step.retry()" if is_unguarded else ""

    def _concerns_view(self, departure: pb.Departure) -> bool:
        return departure.group in (WHOLE_JOB, self.view.id) and departure.rank in RankSet(self.view.survivors)

    def connected(self) -> None:
        self.disconnected_since = None
        if self.has_looped:
            self._actions.append(SendToMaster(pb.FromRank(stepping=self.first_loop)))
        # Views go first: a master that heard only that this rank has closed the group could make another.
        self._actions += [SendToMaster(pb.FromRank(next_view=view)) for view in self.next_views.values()]
        self._actions += [
            SendToMaster(pb.FromRank(departure=known)) for known in [*self.departures, *self._own_departures]
        ]

    def ask_for_lease(self, now: float) -> None:
        """`now` is on the clock for leases."""
        if self.lease and self.has_looped:
            self._actions.append(SendToMaster(pb.FromRank(lease=pb.Lease(asked_at=now))))

    def disconnected(self, trouble: str, now: float) -> None:
        self.outage_reason, self.spares = trouble, 0
        if self.disconnected_since is None:
            self.disconnected_since = now

    def on_next_view(self, view: pb.NextView) -> None:
        if view.id and view.group == self.view.id and self.rank in (members := RankSet(view.survivors)):
            # What an earlier master or a peer has said of these members no longer counts.
            self.departures = [d for d in self.departures if d.group != WHOLE_JOB or d.rank not in members]
            if view.is_elastic:  # every group of the old view is closed
                self.departures = [departure for departure in self.departures if departure.group == view.id]
                self._own_departures.clear()
                self.next_views.clear()
            self.view = view
        self.next_views.setdefault(view.group, view)

    def on_departure(self, departure: pb.Departure) -> None:
        if departure not in self.departures:
            self.departures.append(departure)

    def on_gossip(self, departure: pb.Departure) -> None:
        is_stale = self.view.is_elastic and departure.rank not in RankSet(self.view.survivors)
        if departure not in self.departures and not is_stale:
            known = any(d.group == departure.group and d.kind != pb.Departure.FINISHED for d in self.departures)
            self.departures.append(departure)
            self._actions.append(SendToMaster(pb.FromRank(departure=departure)))
            if not known and departure.kind != pb.Departure.FINISHED:
                self._actions.append(Gossip(departure))

    def leave_group(self, departure: pb.Departure) -> None:
        self._own_departures.append(departure)
        if departure.kind == pb.Departure.FINISHED:  # its own failure there repeats the first cause
            self.departures = [heard for heard in self.departures if heard.group != departure.group]
        self._actions.append(SendToMaster(pb.FromRank(departure=departure)))
        if self.disconnected_since is not None and departure.kind != pb.Departure.FINISHED:
            self._actions.append(Gossip(departure))

    def threatens(self, view: View) -> bool:
        """Whether even a new wait in the group may be hopeless."""
        left = [departure.rank for departure in self.departures if departure.group in (WHOLE_JOB, view.id)]
        return bool(self.expelled or view.ranks_of(left) or self.failure_notice)

    def with_closed_groups(self, tables: Iterable[Mapping[int, int]]) -> dict[int, int]:
        """Counts of calls by sequence. A slower rank may still be in the last call of a closed group."""
        counts: dict[int, int] = {}
        for table in [*tables, *(departure.completed for departure in reversed(self._own_departures))]:
            for sequence, number in table.items():
                counts[sequence] = max(number, counts.get(sequence, 0))
        return counts

    def goodbye(self, completed: Iterable[Mapping[int, int]], error: BaseException | None, how: str) -> pb.Departure:
        counts = dict(itertools.islice(self.with_closed_groups(completed).items(), MOST_SEQUENCES))
        goodbye = pb.Departure(rank=self.rank, group=WHOLE_JOB, blamed=[self.rank], completed=counts, cause=how)
        goodbye.next_step = self.next_step
        if error is not None:
            goodbye.kind, goodbye.cause = pb.Departure.FAILED, describe_ending(error)
        return goodbye

    def first_own_failure(self) -> list[pb.Departure]:
        return [departure for departure in self._own_departures if departure.kind != pb.Departure.FINISHED][:1]
