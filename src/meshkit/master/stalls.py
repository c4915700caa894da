"""The ranks' waits, grouped by call, and the search for a deadlock among them."""

from __future__ import annotations

import collections
import copy
import graphlib
from collections.abc import Container
from typing import NamedTuple

from meshkit.master.departures import TimedDeparture
from meshkit.master.member import Member
from meshkit.protocol import RankSet
from meshkit.v1 import master_pb2 as pb

CallKey = tuple[int, int]  # sequence, number


class Waiter(NamedTuple):
    """One rank's wait in a call, and when it began on the master's clock."""

    member: Member
    wait: pb.Wait
    since: float


class Stall:
    """One call, with the ranks that wait in it."""

    def __init__(self, wait: pb.Wait) -> None:
        self.key: CallKey = (wait.sequence, wait.number)
        # What holds for all its waiters. A closed link blocks only the one that waits on it.
        self.wait = copy.copy(wait)
        self.wait.ClearField("closed_peer")
        self.parties = RankSet(wait.parties)
        self.members = RankSet(wait.members)
        self.waiters: dict[int, Waiter] = {}
        # The earliest departure that blocks the call.
        self.cause: TimedDeparture | None = None

    @property
    def longest_waiter(self) -> Waiter:
        return min(self.waiters.values(), key=lambda waiter: waiter.since)

    def others(self) -> list[int]:
        """Returns the ranks that take part in the call and do not wait in it."""
        return [rank for rank in self.parties if rank not in self.waiters]

    def missing(self, members: list[Member], arrived: Container[int] = ()) -> list[Member]:
        """Returns the parties that neither wait in the call, nor have `arrived` in it, nor have completed it."""

        def completed(member: Member) -> bool:
            return bool(member.departure and member.departure.completed.get(self.wait.sequence, 0) >= self.wait.number)

        return [members[rank] for rank in self.others() if rank not in arrived and not completed(members[rank])]


class Stalls(dict[CallKey, Stall]):
    """An attempt's stalls, by call. A wait leaves it when it is aborted, and a stall leaves with its last waiter."""

    def __init__(self) -> None:
        super().__init__()
        self.by_rank: dict[int, dict[int, Stall]] = {}  # then by sequence
        # The ranks that can do nothing until one of their waits ends.
        self.blocked: dict[int, Member] = {}

    def replace(self, member: Member, waits: list[pb.Wait], now: float) -> list[Stall]:
        """Sets a rank's waits, in place of its earlier ones. Returns the stalls that are new."""
        for stall in list(self.by_rank.get(member.rank, {}).values()):
            self.release(stall, member.rank)
        new = []
        for wait in {wait.sequence: wait for wait in waits}.values():
            key = (wait.sequence, wait.number)
            if key not in self:
                self[key] = Stall(wait)
                new.append(self[key])
            self[key].waiters[member.rank] = Waiter(member, wait, now - wait.seconds)
            self.by_rank.setdefault(member.rank, {})[wait.sequence] = self[key]
        if waits and waits[0].blocks_rank:
            self.blocked[member.rank] = member
        return new

    def release(self, stall: Stall, rank: int) -> None:
        """Takes one rank out of a stall."""
        del stall.waiters[rank], self.by_rank[rank][stall.key[0]]
        self.blocked.pop(rank, None)
        if not stall.waiters:
            del self[stall.key]
        if not self.by_rank[rank]:
            del self.by_rank[rank]

    def find_cycle(self, reported_by: float) -> list[Stall]:
        """Returns the calls of some ranks that wait for each other, among those that were blocked by that time.

        A blocked rank is stuck unless one of its calls may complete, and a call may unless it needs a stuck rank.
        """
        needs = self._needed_ranks(reported_by)
        needed_by = collections.defaultdict(list)
        for stall, ranks in needs.items():
            for rank in ranks:
                needed_by[rank].append(stall)
        # Whatever is left after this can never complete.
        may_complete = [stall for stall, ranks in needs.items() if not ranks]
        while may_complete:
            for rank in may_complete.pop().waiters:
                for stall in needed_by.pop(rank, ()):
                    needs[stall].remove(rank)
                    if not needs[stall]:
                        may_complete.append(stall)
        graph = {
            stall.key: sorted({other.key for rank in ranks for other in self.by_rank[rank].values()})
            for stall, ranks in sorted(needs.items(), key=lambda item: item[0].key)
        }
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as cycle:
            ranks = {rank for key in cycle.args[1] for rank in self[key].waiters if rank in needed_by}
            return list(dict.fromkeys(stall for rank in sorted(ranks) for stall in self.by_rank[rank].values()))
        return []

    def _needed_ranks(self, reported_by: float) -> dict[Stall, set[int]]:
        """Returns for each call of a blocked rank the blocked ranks that have yet to enter it."""
        entered = {
            rank: member.wait.entered
            for rank, member in self.blocked.items()
            if member.wait and member.reported_at <= reported_by
        }
        needs: dict[Stall, set[int]] = {}
        for stall in {stall for rank in entered for stall in self.by_rank[rank].values()}:
            if stall.cause:  # it will be aborted in any case
                needs[stall] = set()
                continue
            sequence, number = stall.key
            shorter = stall.parties if len(stall.parties) < len(entered) else entered
            blocked_parties = [rank for rank in shorter if rank in entered and rank in stall.parties]
            needs[stall] = {rank for rank in blocked_parties if entered[rank].get(sequence, 0) < number}
        return needs
