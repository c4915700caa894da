"""Reads the ranks' waits: which calls are stalled, for whom, and whether the waits form a cycle."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Mapping, Sequence

from meshkit.master.member import Member
from meshkit.protocol import RankSet
from meshkit.text import format_duration, indented, name_ranks, printable, printable_lines, ranks_by
from meshkit.v1 import master_pb2 as pb

CallKey = tuple[int, int]  # channel, number


class Stall:
    """One call, with the ranks that wait in it."""

    def __init__(self, wait: pb.Wait) -> None:
        self.wait = wait
        self.parties = RankSet(wait.parties)
        self.members = RankSet(wait.members)
        self.waiters: dict[int, Member] = {}

    @property
    def longest_waiter(self) -> Member:
        return min(self.waiters.values(), key=lambda member: member.waiting_since)

    def others(self) -> list[int]:
        return [rank for rank in self.parties if rank not in self.waiters]


def find_stalls(waiters: Iterable[Member]) -> dict[CallKey, Stall]:
    stalls: dict[CallKey, Stall] = {}
    for member in waiters:
        assert member.wait is not None
        key = (member.wait.channel, member.wait.number)
        if key not in stalls:
            stalls[key] = Stall(member.wait)
        stalls[key].waiters[member.rank] = member
    return stalls


def find_deadlock(stalls: Mapping[CallKey, Stall]) -> list[Stall]:
    """Calls of which each needs a rank that is stuck in the next, or an empty list."""
    stuck = {
        member.rank: (key, member.wait)
        for key, stall in stalls.items()
        for member in stall.waiters.values()
        if member.wait and member.wait.blocks_rank
    }
    needs: dict[CallKey, set[CallKey]] = {}
    for (channel, number), stall in stalls.items():
        candidates = stall.parties if len(stall.parties) < len(stuck) else stuck
        needs[channel, number] = {
            stuck[rank][0]
            for rank in candidates
            if rank in stuck and rank in stall.parties and stuck[rank][1].entered.get(channel, 0) < number
        }
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as cycle:
        return [stalls[key] for key in cycle.args[1][1:]]
    return []


def describe_deadlock(cycle: Sequence[Stall]) -> str:
    lines = sorted(f"{name_ranks(stall.waiters)}: {_call_and_site(stall.wait)}" for stall in cycle)
    return (
        "the ranks wait for each other in different calls, so none can go on. "
        "Make these calls in the same order, with the same members, on every rank:" + indented(lines)
    )


def describe_stall(stall: Stall, missing: Sequence[Member], now: float) -> str:
    first = stall.longest_waiter
    assert first.wait is not None
    waited = f"{format_duration(now - first.waiting_since)} in {_call_and_site(first.wait)}"
    if not missing:
        return f"every rank has arrived, but no data has moved for {waited}: the network may have stalled"
    lines = []
    for where, ranks in ranks_by((member.rank, describe_member(member)) for member in missing).items():
        example = next(member for member in missing if member.rank == ranks[0])
        process = example.process if len(ranks) == 1 else f"rank {example.rank} is {example.process}"
        lines.append(f"{name_ranks(ranks)} ({process}): {where}")
    present = len(stall.parties) - len(missing)
    return (
        f"{present} of {len(stall.parties)} ranks waited {waited} "
        f"for {name_ranks(member.rank for member in missing)}:{indented(lines)}"
    )


def describe_departure(departure: pb.Departure, members: Sequence[Member]) -> str:
    if departure.kind in (pb.Departure.FAILED, pb.Departure.LOST):
        member = members[next(iter(departure.blamed), departure.rank)]
        return f"rank {member.rank} ({member.process}) {printable(departure.cause)}"
    return printable_lines(departure.cause[:4000])


def describe_member(member: Member) -> str:
    if member.departure:
        return printable(member.departure.cause)
    if member.connection is None:
        return "not connected to the master"
    if member.wait:
        return f"waits in {_call_and_site(member.wait)}"
    if member.rank_state is None or member.located_at < member.probed_at:
        return "does not answer: it holds the GIL in native code, or has just frozen"
    stack = ", called from ".join(printable(frame, 300) for frame in member.rank_state.stack[:3])
    last_call = printable(member.rank_state.last_call, 200) or "none"
    return f"at {stack or 'an unknown line'}; last call: {last_call}"


def _call_and_site(wait: pb.Wait) -> str:
    return f"{printable(wait.call, 200)} at {printable(wait.site, 300)}"
