"""The sentences in which the master describes stalls, deadlocks, departures and ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from meshkit.master.member import Member
from meshkit.master.stalls import Stall
from meshkit.protocol import LOSSES
from meshkit.text import format_duration, indented, name_ranks, printable, printable_lines, ranks_by
from meshkit.v1 import master_pb2 as pb

SILENT = "does not answer: it holds the GIL in native code, or has just frozen"


def describe_deadlock(cycle: Sequence[Stall]) -> str:
    lines = sorted(f"{name_ranks(stall.waiters)}: {call_and_site(stall.wait)}" for stall in cycle)
    return (
        "the ranks wait for each other in different calls, so none can go on. "
        "Make these calls in the same order, with the same members, on every rank:" + indented(lines)
    )


def describe_stall(stall: Stall, missing: Sequence[Member], now: float) -> str:
    """Says how long a call has waited, for whom, and where those ranks are."""
    first = stall.longest_waiter
    waited = f"{format_duration(now - first.since)} in {call_and_site(first.wait)}"
    if any(waiter.wait.site != first.wait.site for waiter in stall.waiters.values()):
        waited += f" (that is rank {first.member.rank}'s line)"
    if any(waiter.wait.regrouping.needs_founder for waiter in stall.waiters.values()):
        return (
            f"no rank has the job's state, and the job has waited {waited} for a process that replaces its rank 0. "
            "Start the same script again, with that rank's variables"
        )
    if wanted := min(waiter.wait.regrouping.at_least for waiter in stall.waiters.values()):
        return (
            f"the job is down to {len(stall.waiters)} of the {wanted} ranks that min_size asks for, and has waited "
            f"{waited} for newcomers. Start the same script again, with the same variables"
        )
    if not missing:
        return f"every rank has arrived, but no data has moved for {waited}: the network may have stalled"
    present = len(stall.parties) - len(missing)
    return (
        f"{present} of {len(stall.parties)} ranks waited {waited} "
        f"for {name_ranks(member.rank for member in missing)}:{list_members(missing, describe_member)}"
    )


def list_members(members: Sequence[Member], describe: Callable[[Member], str]) -> str:
    """Returns an indented line for each set of ranks of which `describe` says the same."""
    lines = []
    by_rank = {member.rank: member for member in members}
    for where, ranks in ranks_by((member.rank, describe(member)) for member in members).items():
        example = by_rank[ranks[0]]
        process = example.process if len(ranks) == 1 else f"rank {example.rank} is {example.process}"
        lines.append(f"{name_ranks(ranks)} ({process}): {where}")
    return indented(lines)


def describe_departure(departure: pb.Departure, members: Sequence[Member]) -> str:
    if departure.kind == pb.Departure.FAILED or departure.kind in LOSSES:
        return describe_failure(members[next(iter(departure.blamed), departure.rank)], departure)
    return printable_lines(departure.cause[:4000])


def describe_failure(member: Member, departure: pb.Departure) -> str:
    """Names a rank that has raised or been lost, and says how."""
    return f"rank {member.rank} ({member.process}) {printable(departure.cause)}"


def describe_member(member: Member) -> str:
    """Says where a rank is, or what has become of it."""
    if member.departure:
        return printable(member.departure.cause)
    if member.connection is None:
        return "not connected to the master"
    if member.wait:
        return f"waits in {call_and_site(member.wait)}"
    if member.is_silent:
        return SILENT
    if member.rank_state is None:
        return "has not told its line yet"
    frames, own = member.rank_state.stack[:3], member.rank_state.own_frames[:1]
    if own and own[0] not in frames:
        frames = frames[:1] + own
    stack = ", called from ".join(printable(frame, 300) for frame in frames)
    last_call = printable(member.rank_state.last_call, 200) or "none"
    return f"at {stack or 'an unknown line'}; last call: {last_call}"


def call_and_site(wait: pb.Wait) -> str:
    return f"{printable(wait.call, 200)} at {printable(wait.site, 300)}"


def describe_expulsion(rank: int, cause: str) -> str:
    """Returns what a rank is told that comes back after the job has given it up."""
    return f"rank {rank} is stale: the job gave it up, because it {printable(cause)}. Restart this process"


def describe_leaving(member: Member) -> str:
    cause = printable(member.departure.cause, 300) if member.departure else "has closed the group"
    return f"rank {member.rank} ({member.process}) {cause}"


def describe_missing_quorum(ranks: Sequence[int], size: int) -> str:
    return (
        f"only {len(ranks)} of the last view's {size} ranks can be reached ({name_ranks(ranks)}). The others may be "
        "cut off and going on, so these may not. A standalone meshkit-master that stays up needs no majority"
    )
