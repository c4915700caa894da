"""The ranks of one launch that wait to form a job, and the checks that they belong together."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Collection

from meshkit.addresses import is_loopback
from meshkit.master.effects import Effect, SendMessage
from meshkit.master.member import Member
from meshkit.text import name_ranks, printable
from meshkit.v1 import master_pb2 as pb

ANY_RANK = -1
# The seconds that the end of a stream may take to reach the master.
_ENDING_TIME = 2.0


def may_be_newcomer(hello: pb.Hello) -> bool:
    """Whether a process has done nothing yet that keeps it from entering a running job."""
    return hello.steps or hello.asks_for_slot


def _introduce(member: Member) -> str:
    return f"({member.process}; {printable(member.hello.origin)})"


def _are_strangers(one: pb.Hello, other: pb.Hello) -> bool:
    """Whether two processes on one host were started by different users or by different parent scripts.

    A script that has started workers may be a rank beside them, and has no family.
    """
    return one.user != other.user or len({one.descent.family, other.descent.family} - {0}) > 1


def _are_unlike_parts(one: pb.Hello, other: pb.Hello) -> bool:
    """Whether two launchers run different commands as parts of one job."""
    return one.is_from_run and other.is_from_run and one.command != other.command


class Rendezvous:
    """Collects a full set of ranks, and then the address of each. `lobby` has the steps."""

    def __init__(self, first: pb.Hello, effects: list[Effect]) -> None:
        self.job = first.job
        self.is_named = first.is_named
        self.launch = first.launch
        self.part = first.part
        self.world_size = first.world_size
        self.full_at = math.inf
        # For people: why the full set has to wait.
        self.obstacle = ""
        self.has_asked_for_peers = False
        self.joiners: dict[int, Member] = {}  # by Hello.join_id, in order of arrival
        self.peers: dict[int, pb.PeerInfo] = {}  # likewise
        self._by_rank: dict[int, Member] = {}
        # By rank: when its own process first asked for it a second time.
        self._contested_at: dict[int, float] = {}
        # By host: the joiners that neither a launcher nor a name identifies.
        self._started_by_hand: dict[int, list[Member]] = collections.defaultdict(list)
        self._effects = effects

    @property
    def first(self) -> Member:
        return next(iter(self.joiners.values()))

    @property
    def full(self) -> bool:
        return len(self.joiners) == self.world_size

    @property
    def ready(self) -> bool:
        return self.full and len(self.peers) == self.world_size

    @property
    def several_hosts(self) -> bool:
        """Whether the job spans hosts, or may come to: newcomers can be wherever a standalone master can be reached."""
        joiners = self.joiners.values()
        return len({member.hello.host_id for member in joiners}) > 1 or any(
            may_be_newcomer(m.hello) and not m.hello.embedded and not is_loopback(m.source) for m in joiners
        )

    @property
    def may_be_newcomers(self) -> bool:
        return all(may_be_newcomer(member.hello) for member in self.joiners.values())

    def is_too_late(self, hello: pb.Hello) -> bool:
        """Whether a process is to be a spare of the attempt that is about to form."""
        return self.full and self.may_be_newcomers and hello.join_id not in self.joiners

    def is_too_early(self, hello: pb.Hello, now: float) -> bool:
        """Whether this process's earlier join still holds the rank. It dials again until that stream has ended."""
        rival = self._by_rank.get(hello.rank)
        if rival is None or rival.hello.process != hello.process:
            return False
        return now < self._contested_at.setdefault(hello.rank, now) + _ENDING_TIME

    def conflict(self, newcomer: Member) -> pb.Refusal | None:
        """Returns why the job cannot form with `newcomer` in it, or None if it can."""
        first = next(iter(self.joiners.values()), None)
        rival = self._by_rank.get(newcomer.rank)
        if first and newcomer.hello.world_size != self.world_size:
            reason = (
                f"the ranks disagree about the world size: rank {first.rank} {_introduce(first)} says "
                f"{self.world_size}, and rank {newcomer.rank} {_introduce(newcomer)} says "
                f"{newcomer.hello.world_size}. Give every process the same world size"
            )
            ranks = {first.rank, newcomer.rank}
        elif rival:
            reason = (
                f"two processes both claim rank {rival.rank}: {_introduce(rival)} and "
                f"{_introduce(newcomer)}. Give each its own rank"
            )
            ranks = {rival.rank}
        elif stranger := next((m for m in self._host_mates(newcomer) if _are_strangers(m.hello, newcomer.hello)), None):
            reason = (
                f"rank {stranger.rank} {_introduce(stranger)} and rank {newcomer.rank} {_introduce(newcomer)} were "
                "started by different users or parent processes, with one MASTER_PORT. If they are one job, name it"
            )
            ranks = {stranger.rank, newcomer.rank}
        elif first and first.rank == newcomer.rank == ANY_RANK and first.hello.user != newcomer.hello.user:
            users = " and ".join(f"{printable(m.hello.user)} {_introduce(m)}" for m in (first, newcomer))
            reason = f"the users {users} both give the name '{printable(self.job)}'. Start a job's parts as one user"
            ranks = set()
        elif first and _are_unlike_parts(first.hello, newcomer.hello):
            reason = (
                f"{_introduce(first)} and {_introduce(newcomer)} both give the name '{printable(self.job)}', with "
                "different scripts or arguments. Start all of a job's parts with the same command"
            )
            ranks = set()
        elif self.full:
            reason = f"{_introduce(newcomer)} is one process too many for a world of {self.world_size}"
            ranks = set()
        else:
            return None
        hint = "; if they belong to different jobs, give each job its own MESHKIT_JOB"
        return pb.Refusal(reason=reason + hint, ranks=sorted(ranks - {ANY_RANK}))

    def add(self, member: Member, now: float) -> None:
        self.joiners[member.hello.join_id] = member
        member.registered_at = now
        self._host_mates(member).append(member)
        if self.full:
            self.full_at = now
        if member.rank != ANY_RANK:
            self._by_rank[member.rank] = member

    def remove(self, member: Member) -> None:
        del self.joiners[member.hello.join_id]
        with contextlib.suppress(ValueError):
            self._host_mates(member).remove(member)
        self._by_rank.pop(member.rank, None)
        self._contested_at.pop(member.rank, None)
        self.peers.clear()
        self.obstacle = ""
        self.has_asked_for_peers = False

    def ask_for_peer_info(self) -> None:
        self.has_asked_for_peers = True
        listen = pb.ToRank(listen=pb.Listen(several_hosts=self.several_hosts))
        for member in self.joiners.values():
            assert member.connection is not None
            self._effects.append(SendMessage(member.connection, listen))

    def roster(self) -> list[Member]:
        """Returns the joiners in rank order, after giving the free ranks to those without one, a host at a time."""
        unranked = [member for member in self.joiners.values() if member.rank == ANY_RANK]
        unranked.sort(key=lambda member: (member.hello.host, member.hello.host_id))
        for member, rank in zip(unranked, self._unclaimed(), strict=True):
            member.rank = rank
        members = sorted(self.joiners.values(), key=lambda member: member.rank)
        on_host: collections.Counter[int] = collections.Counter()
        for member in members:
            member.peer_info = self.peers[member.hello.join_id]
            member.peer_info.rank = member.hello.slot.rank = member.rank
            if not member.hello.slot.HasField("local_rank"):
                member.hello.slot.local_rank = on_host[member.hello.host_id]
            on_host[member.hello.host_id] += 1
        return members

    def stall_report(self, gave_up: Collection[int] = ()) -> pb.StallReport:
        """Says who is missing. The ranks that `gave_up` waiting did come, and so are not at fault."""
        text = f"{len(self.joiners)} of {self.world_size} ranks have joined job '{printable(self.job)}'"
        if self.obstacle:
            missing = []
            text += f", but {self.obstacle}"
        elif self.full:
            missing = [m.rank for key, m in self.joiners.items() if key not in self.peers and m.rank >= 0]
            text += f", but {name_ranks(missing) if missing else 'some'} stopped answering"
        elif len(self._by_rank) == len(self.joiners):
            left = {rank for rank in self._unclaimed() if rank in gave_up}
            missing = [rank for rank in self._unclaimed() if rank not in left]
            if left:
                text += f"; {name_ranks(left)} gave up waiting"
            if missing:
                text += f"; waiting for {name_ranks(missing)}"
        else:
            missing = []
        return pb.StallReport(text=text, missing=missing[:1024])

    def _host_mates(self, member: Member) -> list[Member]:
        """Returns the joiners on a member's host, if only their common MASTER_PORT says that they are one launch."""
        return self._started_by_hand[member.hello.host_id] if member.hello.HasField("descent") else []

    def _unclaimed(self) -> list[int]:
        return [rank for rank in range(self.world_size) if rank not in self._by_rank]
