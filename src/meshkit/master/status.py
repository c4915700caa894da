"""The master's view of its jobs, for `meshkit status`."""

from __future__ import annotations

from collections.abc import Iterator

from meshkit.master import stalls
from meshkit.master.attempt import Attempt
from meshkit.master.member import Member
from meshkit.master.state import Master
from meshkit.settings import MIN_MESSAGE_SIZE
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb

_MOST_CONCLUSIONS = 4


def probe_everyone(master: Master, now: float) -> list[Member]:
    """Asks each rank where it is. Returns those that can answer."""
    return [m for attempt in master.attempts.values() for m in attempt.members if attempt.probe(m, 0, now)]


def report(master: Master, with_stacks: bool, now: float) -> list[pb.JobStatus]:
    parts: list[pb.JobStatus] = []
    for gathering in master.gatherings.values():
        head = pb.JobStatus(job=gathering.job, world_size=gathering.world_size, conclusions=[gathering.finding().text])
        parts += _in_parts(head, [_rank_status(m, "joining", False) for m in gathering.joiners.values()])
    for attempt in master.attempts.values():
        head = pb.JobStatus(
            job=attempt.job,
            attempt=attempt.number,
            world_size=len(attempt.members),
            conclusions=_conclusions(attempt, now),
        )
        parts += _in_parts(head, [_rank_status(m, _state(m), with_stacks) for m in attempt.members])
    return parts


def _conclusions(attempt: Attempt, now: float) -> list[str]:
    longest = sorted(attempt.stalls().values(), key=lambda stall: stall.longest_waiter.waiting_since)
    return [
        stalls.describe_stall(stall, attempt.missing_from(stall, set()), now) for stall in longest[:_MOST_CONCLUSIONS]
    ]


def _state(member: Member) -> str:
    if member.departure:
        return pb.Departure.Kind.Name(member.departure.kind).lower()
    if member.connection is None:
        return "absent"
    if member.wait:
        return "waiting"
    return "running" if member.located_at >= member.probed_at else "busy"


def _rank_status(member: Member, state: str, with_stack: bool) -> pb.RankStatus:
    whereabouts = member.whereabouts or pb.Whereabouts()
    return pb.RankStatus(
        rank=member.rank,
        host=printable(member.hello.host, 255),
        pid=member.hello.pid,
        state=state,
        call=printable(member.wait.call if member.wait else whereabouts.last_call, 200),
        stack=[printable(frame, 300) for frame in whereabouts.stack[:20]] if with_stack else [],
    )


def _in_parts(head: pb.JobStatus, ranks: list[pb.RankStatus]) -> Iterator[pb.JobStatus]:
    """Splits a job's status so that each part fits the smallest message limit."""
    part, size = head, head.ByteSize()
    for rank in ranks:
        if size > MIN_MESSAGE_SIZE // 2:
            yield part
            part, size = pb.JobStatus(job=head.job, attempt=head.attempt, world_size=head.world_size), 0
        part.ranks.append(rank)
        size += rank.ByteSize() + 4
    yield part
