"""The processes that wait to be admitted to a running job. They have no rank, and the job owes them nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from meshkit.master.member import Member
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb

_WHY = (
    "the job is running, and this process is a spare. "
    "It is admitted between two steps of the job's first loop, if max_size leaves room"
)
# In seconds: from a process's start to its steps(), and how exactly its age is known.
_LONGEST_START, _AGE_ERROR = 600.0, 0.02


class Ending(NamedTuple):
    """From the moment that a member has finished, a process that comes may belong to the next launch of that name."""

    started_at: float
    at: float
    # Host id and pid of the members that came in later. Like the first ones, they may join anew.
    newcomers: frozenset[tuple[int, int]]

    def has_missed(self, hello: pb.Hello, now: float) -> bool:
        """Whether a process was started while the job ran, and so to be its spare."""
        is_recent, began_at = now < self.at + _LONGEST_START, now - hello.process_age
        is_stranger = (hello.host_id, hello.pid) not in self.newcomers
        return is_recent and is_stranger and self.started_at < began_at < self.at - _AGE_ERROR


def dismissal(job: str, has_finished: bool) -> pb.ToRank:
    reason = "has finished without this spare" if has_finished else "has lost all its ranks, and so its state"
    return pb.ToRank(refusal=pb.Refusal(reason=f"job '{printable(job)}' {reason}", dismissed=has_finished))


def check_alike(spare: pb.Hello, member: pb.Hello) -> None:
    if spare.world_size != member.world_size:
        raise ValueError(
            f"its world size is {spare.world_size}, and the running job was started with {member.world_size}. "
            "Give a newcomer the job's own variables, or another job its own MESHKIT_JOB"
        )
    if (spare.data_protocol, spare.max_message_size) != (member.data_protocol, member.max_message_size):
        release = printable(member.version, 50)
        raise ValueError(f"a newcomer needs the running job's release, {release}, and its max_message_size")


class Spares:
    def __init__(self, send: Callable[[Member, pb.ToRank], None]) -> None:
        self._send = send
        # In order of arrival. A spare is ready once it has opened a port.
        self.all: dict[Member, bool] = {}

    def __contains__(self, member: Member) -> bool:
        return member in self.all

    @property
    def ready(self) -> list[Member]:
        return [member for member, is_ready in self.all.items() if is_ready]

    def includes(self, peer: pb.PeerInfo) -> bool:
        process = (peer.host_id, peer.pid, peer.port)
        return any((m.peer_info.host_id, m.peer_info.pid, m.peer_info.port) == process for m in self.ready)

    def add(self, member: Member, several_hosts: bool) -> None:
        self.all[member] = False
        self._send(member, pb.ToRank(listen=pb.Listen(several_hosts=several_hosts, as_spare=True)))

    def remove(self, member: Member) -> None:
        del self.all[member]

    def take(self, count: int) -> list[Member]:
        taken = self.ready[:count]
        for member in taken:
            self.remove(member)
        return taken

    def dismiss(self, job: str, has_finished: bool) -> None:
        for member in self.all:
            self._send(member, dismissal(job, has_finished))

    def receive(self, member: Member, message: pb.FromRank) -> None:
        if message.HasField("peer_info"):
            member.peer_info, self.all[member] = message.peer_info, True
        elif message.HasField("stall_query"):
            self._send(member, pb.ToRank(stall_report=pb.StallReport(text=_WHY, final=message.stall_query.final)))
