"""The ranks' waits, grouped by call, and whether they form a cycle."""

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
    member: Member
    wait: pb.Wait
    since: float


class Stall:
    """One call, with the ranks that wait in it."""

    def __init__(self, wait: pb.Wait) -> None:
        # What holds for all its waiters. A closed link blocks only the one that waits on it.
        self.wait, self.key = copy.copy(wait), (wait.sequence, wait.number)
        self.wait.ClearField("closed")
        self.parties = RankSet(wait.parties)
        self.members = RankSet(wait.members)
        self.waiters: dict[int, Waiter] = {}
        # The earliest departure that blocks the call.
        self.cause: TimedDeparture | None = None

    @property
    def longest_waiter(self) -> Waiter:
        return min(self.waiters.values(), key=lambda waiter: waiter.since)

    def others(self) -> list[int]:
        return [rank for rank in self.parties if rank not in self.waiters]

    def missing(self, members: list[Member], arrived: Container[int] = ()) -> list[Member]:
        """The parties that neither wait in the call, nor have `arrived` in it, nor have completed it."""

        def completed(member: Member) -> bool:
            return bool(member.departure and member.departure.completed.get(self.wait.sequence, 0) >= self.wait.number)

        return [members[rank] for rank in self.others() if rank not in arrived and not completed(members[rank])]


class Stalls(dict[CallKey, Stall]):
    """Holds the waits that have had no verdict yet. No stall is without a waiter."""

    def __init__(self) -> None:
        super().__init__()
        self.by_rank: dict[int, dict[int, Stall]] = {}  # then by sequence
        # The ranks that can do nothing until one of their waits ends.
        self.blocked: dict[int, Member] = {}

    def replace(self, member: Member, waits: list[pb.Wait], now: float) -> list[Stall]:
        """Takes a rank's waits in place of its earlier ones. Returns the stalls that are new."""
        for stall in list(self.by_rank.get(member.rank, {}).values()):
            self.release(stall, member.rank)
        new = []
        for wait in {wait.sequence: wait for wait in waits}.values():
            if (key := (wait.sequence, wait.number)) not in self:
                new.append(self.setdefault(key, Stall(wait)))
            self[key].waiters[member.rank] = Waiter(member, wait, now - wait.seconds)
            self.by_rank.setdefault(member.rank, {})[wait.sequence] = self[key]
        if waits and waits[0].blocks_rank:
            self.blocked[member.rank] = member
        return new

    def release(self, stall: Stall, rank: int) -> None:
        del stall.waiters[rank], self.by_rank[rank][stall.key[0]]
        self.blocked.pop(rank, None)
        if not stall.waiters:
            del self[stall.key]
        if not self.by_rank[rank]:
            del self.by_rank[rank]

    def find_cycle(self, reported_by: float) -> list[Stall]:
        """The calls of some ranks that wait for each other, among those that were blocked by that time.

        A blocked rank is stuck unless one of its calls may complete, and a call may unless it needs a stuck rank.
        """
        stuck = {rank: m.wait for rank, m in self.blocked.items() if m.wait and m.reported_at <= reported_by}
        needs: dict[Stall, set[int]] = {}
        needed_by = collections.defaultdict(list)
        for stall in {stall for rank in stuck for stall in self.by_rank[rank].values()}:
            sequence, number = stall.key
            needs[stall] = {
                rank
                for rank in (stall.parties if len(stall.parties) < len(stuck) else stuck)
                if rank in stuck and rank in stall.parties and stuck[rank].entered.get(sequence, 0) < number
            }
            if stall.cause:  # it will end, with a verdict of its own
                needs[stall].clear()
            for rank in needs[stall]:
                needed_by[rank].append(stall)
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
            return list({stall: None for rank in sorted(ranks) for stall in self.by_rank[rank].values()})
        return []
