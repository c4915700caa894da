"""Explains the waits in a watched job, from what each rank has said of torch's calls.

A recorded collective has a number in its group, so those who lack that number are missing, and those who have it for
another call differ. Of other calls, only the stacks can speak. A rank that waits itself is never at fault, so the hang
that comes first is the one at the head of a chain of waits.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping, Sequence

from meshkit.master.job import MOST_HANGS, Hang
from meshkit.master.member import Member
from meshkit.master.wording import SILENT, call_and_site, list_members
from meshkit.protocol import RankSet
from meshkit.text import format_duration, indented, name_ranks, odd_ones, printable, ranks_by
from meshkit.v1 import master_pb2 as pb

_CYCLE = "ranks wait for each other, and for nobody else: compare the order of their calls"
_MOST_SITES = 3


class _HangKind(enum.IntEnum):
    """The kinds of hang, from the one that tells the most about the cause to the one that tells the least."""

    DIFFERENT_CALL = enum.auto()
    ABSENT_RANKS = enum.auto()
    SOME_ABSENT_RANKS = enum.auto()
    NOBODY = enum.auto()
    ANOTHER_WAIT = enum.auto()


def explain_hangs(members: Sequence[Member], waiters: Sequence[Member], liveness: float, now: float) -> list[Hang]:
    """Explains the job's hangs. Only the first is told in full. The others usually follow from it, and get a line."""
    calls: dict[object, list[Member]] = {}
    for member in sorted(waiters, key=lambda member: member.waiting_since):
        wait = _wait_of(member)
        parties = tuple(awaited_peers(wait, members) if wait.to_peer else wait.parties.bounds)
        calls.setdefault((wait.sequence, wait.number or wait.call, wait.to_peer, parties), []).append(member)
    describe = functools.partial(describe_watched, liveness=liveness)
    explained = [_StalledCall(members, several, now).explain(describe) for several in calls.values()]
    explained.sort(key=lambda pair: pair[0])
    hangs = [hang for _, hang in explained[:MOST_HANGS]]
    if hangs and explained[0][0] is _HangKind.ANOTHER_WAIT:
        hangs[0] = Hang(f"{hangs[0].text}\n  {_CYCLE}", [])
    return hangs[:1] + [Hang(f"also, {_first_line(hang.text)}", hang.awaited) for hang in hangs[1:]]


def unmatched_peers(wait: pb.Wait, members: Sequence[Member]) -> list[int]:
    """Returns the peers that are not known to have begun their side of the wait's messages."""

    def is_matched(counterpart: pb.Counterpart) -> bool:
        state = members[counterpart.peer].rank_state
        return state is not None and 0 < counterpart.count <= state.messages.get(counterpart.channel, 0)

    return sorted({each.peer for each in wait.counterparts if not is_matched(each)})


def awaited_peers(wait: pb.Wait, members: Sequence[Member]) -> list[int]:
    """Returns the peers that hold up a wait for messages. A batch is pending as a whole, although most may be done."""
    if unmatched := unmatched_peers(wait, members):
        return unmatched
    peers = [members[rank] for rank in RankSet(wait.parties)]
    return [peer.rank for peer in peers if not wait.counterparts or peer.wait or not _is_healthy(peer)]


class _StalledCall:
    """One call in which some ranks wait."""

    def __init__(self, members: Sequence[Member], waiters: Sequence[Member], now: float) -> None:
        """`waiters` has the longest waiter first."""
        wait = _wait_of(waiters[0])
        self._wait = wait
        sites = {member.rank: f" at {_wait_of(member).site}" for member in waiters}
        self._call_and_sites = printable(wait.call, 200) + _join_sites(sites)
        self._waiting = {member.rank for member in waiters}
        ranks = awaited_peers(wait, members) if wait.to_peer else RankSet(wait.parties)
        self._parties = [members[rank] for rank in ranks]
        self._waited = f"waited {format_duration(now - waiters[0].waiting_since)} in"
        self._group = printable(_recorded(waiters[0], wait.sequence).group, 200) or "a group"

    def explain(self, describe: Callable[[Member], str]) -> tuple[_HangKind, Hang]:
        wait, parties = self._wait, self._parties
        others = [member for member in parties if wait.to_peer or member.rank not in self._waiting]
        if not wait.number:
            return self._blame(others, f"{name_ranks(self._waiting)} {self._waited} {self._call_and_sites}", describe)
        missing = [member for member in others if not self._has_entered(member)]
        # A GPU does not start on a call while an earlier one holds it up.
        missing = missing or [member for member in others if member.wait and self._is_pending_on(member)]
        heading = f"{len(parties) - len(missing)} of {len(parties)} ranks {self._waited}"
        if found := _difference(parties, wait.sequence, wait.number):
            text = f"{heading} call {wait.number:,} of {self._group}, where the ranks' calls differ:{found.text}"
            return _HangKind.DIFFERENT_CALL, Hang(text, found.awaited)
        return self._blame(missing, f"{heading} {self._call_and_sites}", describe)

    def _blame(self, missing: list[Member], heading: str, describe: Callable[[Member], str]) -> tuple[_HangKind, Hang]:
        if not missing:
            causes = "Look at the network, or at GPUs that are still busy with earlier work"
            return _HangKind.NOBODY, Hang(
                f"{heading}:\n  every rank has entered the call, so none is to blame. {causes}", []
            )
        at_fault = [member.rank for member in missing if not member.wait or member.is_silent]
        # Of a call without a number, it is not known who has been there already.
        link = "for" if self._wait.number or self._wait.to_peer else "without"
        text = f"{heading} {link} {name_ranks(member.rank for member in missing)}:{list_members(missing, describe)}"
        blame = _HangKind.ABSENT_RANKS if len(at_fault) == len(missing) else _HangKind.SOME_ABSENT_RANKS
        return blame if at_fault else _HangKind.ANOTHER_WAIT, Hang(text, at_fault)

    def _has_entered(self, member: Member) -> bool:
        """Whether a rank has made the call. One that has since died or frozen is missing all the same."""
        return _is_healthy(member) and _recorded(member, self._wait.sequence).entered >= self._wait.number

    def _is_pending_on(self, member: Member) -> bool:
        return 0 < _recorded(member, self._wait.sequence).first_pending <= self._wait.number


def _is_healthy(member: Member) -> bool:
    if member.departure:
        return member.departure.kind == pb.Departure.FINISHED
    return member.connection is not None and not member.is_silent


def difference_behind(failed: Member, members: Sequence[Member]) -> Hang | None:
    """Returns a difference in the ranks' last calls that explains why one has failed, if there is one.

    Gloo does not hang on different shapes. It aborts whichever rank gets too much, and the others then raise.
    """
    if not (failed.rank_state and failed.rank_state.recorded):
        return None
    group = failed.rank_state.recorded[-1]
    peers = [member for member in members if _recorded(member, group.sequence).group == group.group]
    for call in group.calls:
        if found := _difference(peers, group.sequence, call.number):
            heading = f"the ranks' calls differ in call {call.number:,} of {printable(group.group, 200)}:"
            return Hang(heading + found.text, found.awaited)
    return None


def _difference(parties: Sequence[Member], sequence: int, number: int) -> Hang | None:
    """Lists what the ranks have made as the call of that number, for below a heading. None if they all agree."""
    made = {
        member: (call.verb, call.tensors)
        for member in parties
        for call in _recorded(member, sequence).calls
        if call.number == number
    }
    groups = ranks_by((member.rank, call) for member, call in made.items())
    if len(groups) < 2:
        return None
    sites = {member.rank: _site_of(member, sequence, number) for member in made}
    lines = [
        f"{name_ranks(ranks)}: {describe_recorded(*call)}{_join_sites({rank: sites[rank] for rank in ranks})}"
        for call, ranks in groups.items()
    ]
    return Hang(indented(lines), odd_ones(list(groups.values())))


def describe_recorded(verb: str, tensors: str) -> str:
    return printable(f"{verb} of {tensors}" if tensors else verb, 250)


def _join_sites(sites: Mapping[int, str]) -> str:
    """Joins some ranks' phrases such as " at FILE:LINE". Unless all have the same, each is given with its ranks."""
    alike = ranks_by((rank, printable(site, 300)) for rank, site in sorted(sites.items()))
    if len(alike) == 1:
        return next(iter(alike))
    known = [f"{site} ({name_ranks(ranks)})" for site, ranks in alike.items() if site]
    return " and".join(known[:_MOST_SITES]) + (" and elsewhere" if len(known) > _MOST_SITES else "")


def _site_of(member: Member, sequence: int, number: int) -> str:
    """Returns " at FILE:LINE" if the rank is known to be in that call, or to have failed in it.

    The line of a call that a rank has left is not recorded, so then it says where the rank waits now, or returns "".
    """
    if member.wait and (member.wait.sequence, member.wait.number) == (sequence, number):
        activity = member.rank_state.activity if member.rank_state else ""
        return f" at {member.wait.site}" + (f", {activity}" if activity else "")
    if member.departure and member.departure.secondary and member.rank_state and member.rank_state.own_frames:
        return f" at {member.rank_state.own_frames[0]}"
    return f" before a wait at {member.wait.site}" if member.wait else ""


def _recorded(member: Member, sequence: int) -> pb.Recorded:
    recorded = member.rank_state.recorded if member.rank_state else ()
    return next((each for each in recorded if each.sequence == sequence), pb.Recorded())


def _wait_of(member: Member) -> pb.Wait:
    assert member.wait is not None
    return member.wait


def _first_line(text: str) -> str:
    return text.partition("\n")[0].removesuffix(":")


def describe_watched(member: Member, liveness: float) -> str:
    """Says where a watched rank is, or what has become of it."""
    state = member.rank_state
    if member.departure:
        cause = printable(member.departure.cause)
        if member.departure.kind != pb.Departure.FINISHED and state and state.own_frames:
            return f"{cause}, at {printable(state.own_frames[0])}"
        return cause
    if not member.has_registered:
        return "has not been heard from: it has not started, has not reached watch(), or cannot reach the master"
    if member.connection is None:
        return member.loss(liveness).cause
    if member.is_silent:
        return SILENT
    if state is None:
        return "has not told its line yet"
    if member.wait:
        where = f"waits in {call_and_site(member.wait)}"
    else:
        where = "at " + (", called from ".join(printable(f, 300) for f in state.own_frames[:3]) or "an unknown line")
    if state.activity:
        where += f", {printable(state.activity, 1500)}"
    if state.handling:
        where += f", while handling {printable(state.handling, 300)}"
    return where
