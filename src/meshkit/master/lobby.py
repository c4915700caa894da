"""Joining: how the hellos of one launch become a job. It does no I/O.

1. Each rank sends a Hello. Each launch has a rendezvous of its own, so no job is made of two launches. A repeated rank
   or another world size fails the whole rendezvous, and all its ranks are told why.
2. Once the set is full and the job's name is free (see `names`), each rank is sent a Listen. Only now is it known
   whether the job spans hosts, so only now do the ranks open their ports, on loopback if they can.
3. Each answers with its PeerInfo. If a rank leaves before all have, the others go back to waiting.
4. The rendezvous becomes an attempt, and each rank is sent a Formed with the addresses of its log2 P neighbours. The
   ranks gather the other addresses among themselves, so the master's traffic is a few messages a rank.

A rank that has waited for long sends a StallQuery, and is told who is missing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from meshkit.master.admission import Refusals
from meshkit.master.bounded_dict import BoundedDict
from meshkit.master.effects import NEWER_STREAM, CloseStream, Effect, LogEvent, SendMessage, refuse
from meshkit.master.member import Member
from meshkit.master.names import JobName, Names
from meshkit.master.rendezvous import ANY_RANK, Rendezvous, may_be_newcomer
from meshkit.text import format_duration, printable
from meshkit.v1 import master_pb2 as pb

# Processes of a launch whose join has failed are told why if they arrive within this time.
_FAILURE_MEMORY = 5.0

_ONLY_BY_STEPS = (
    "this process's job is running already, and admits only a process whose first call is steps(). "
    "Move this call into the loop, or remove it"
)

# What tells rendezvous apart: the job's name, and Hello.launch or else Hello.part.
_Key = tuple[str, str]


def _key(holder: pb.Hello | Rendezvous) -> _Key:
    return holder.job, holder.launch or holder.part


@dataclasses.dataclass
class _FailedJoin:
    """A rendezvous that has failed, kept so that the launch's late ranks are told the same."""

    at: float
    refusal: pb.Refusal
    told: set[int]  # by Hello.process


class Lobby:
    """The processes that wait to form jobs."""

    def __init__(
        self, names: Names, refusals: Refusals, effects: list[Effect], form: Callable[[Rendezvous, float], None]
    ) -> None:
        """`form` is given each rendezvous that is complete, and takes over the streams of its ranks."""
        self.rendezvous: dict[_Key, Rendezvous] = {}
        self.joiners: dict[int, Member] = {}  # by connection
        self._names = names
        self._refusals = refusals
        self._effects = effects
        self._form = form
        self._failed: dict[_Key, _FailedJoin] = {}
        # By launch and rank: when its join timed out, if it has since the launch last formed a job.
        self._gave_up = BoundedDict[_Key, dict[int, float]]()

    @property
    def is_empty(self) -> bool:
        return not (self.rendezvous or self._failed)

    def rendezvous_of(self, hello: pb.Hello) -> Rendezvous | None:
        return self.rendezvous.get(_key(hello))

    def add(self, member: Member, now: float) -> None:
        """Puts a process that has said hello into its launch's rendezvous."""
        hello, key = member.hello, _key(member.hello)
        assert member.connection is not None
        failure = self._failed.get(key)
        began_at = now - hello.process_age
        if failure and hello.process not in failure.told and began_at < failure.at:
            self._tell_of_failure(member, failure)
            return
        earlier = self.rendezvous[key].joiners.get(hello.join_id) if key in self.rendezvous else None
        if earlier and earlier.connection is not None:
            self._effects.append(refuse(earlier.connection, NEWER_STREAM))
            self.remove(earlier.connection)
        if member.rank == ANY_RANK and hello.slot.HasField("rank") and hello.slot.rank < hello.world_size:
            member.rank = hello.slot.rank  # its script has been told so, by a job that has ended since
        rendezvous = self.rendezvous.setdefault(key, Rendezvous(hello, self._effects))
        if rendezvous.is_too_early(hello, now):
            self._effects.append(CloseStream(member.connection))  # it comes again
        elif refusal := rendezvous.conflict(member):
            self._tell_of_failure(member, self._fail(rendezvous, refusal, now))
        else:
            rendezvous.add(member, now)
            self.joiners[member.connection] = member
            if rendezvous.full:
                self._advance(rendezvous, now)

    def remove(self, connection: int) -> None:
        member = self.joiners.pop(connection)
        rendezvous = self.rendezvous[_key(member.hello)]
        rendezvous.remove(member)
        if not rendezvous.joiners:
            del self.rendezvous[_key(rendezvous)]

    def receive(self, connection: int, message: pb.FromRank, now: float) -> None:
        member = self.joiners[connection]
        rendezvous = self.rendezvous[_key(member.hello)]
        if message.HasField("peer_info") and rendezvous.has_asked_for_peers:
            rendezvous.peers[member.hello.join_id] = message.peer_info
            if rendezvous.ready:
                self._advance(rendezvous, now)
        elif message.HasField("stall_query"):
            is_final = message.stall_query.final
            if is_final or member is rendezvous.first:  # the earliest rank prints the warnings for all
                report = self._stall_report(member, rendezvous, now)
                report.final = is_final
                self._effects.append(SendMessage(connection, pb.ToRank(stall_report=report)))
            if is_final:
                key = _key(rendezvous)
                self._gave_up.remember(key, self._gave_up.get(key, {}) | {member.rank: now})

    def tick(self, now: float) -> None:
        for rendezvous in list(self.rendezvous.values()):
            if rendezvous.full or may_be_newcomer(rendezvous.first.hello):
                self._advance(rendezvous, now)
            elif self._names.shuts_out(rendezvous, now):
                self._fail(rendezvous, pb.Refusal(reason=_ONLY_BY_STEPS), now)
        for key, failure in list(self._failed.items()):
            if now > failure.at + _FAILURE_MEMORY:
                del self._failed[key]

    def _advance(self, rendezvous: Rendezvous, now: float) -> None:
        """Takes a rendezvous through the steps of joining, as far as its ranks and the holder of its name allow."""
        running = self._names.open_to(rendezvous.first.hello)
        if running and running.elastic and not running.elastic.completion and rendezvous.may_be_newcomers:
            # They got here before the job did, and come again as newcomers.
            for connection in self._disband(rendezvous):
                self._effects.append(CloseStream(connection))
            return
        if not rendezvous.full:
            return
        obstacle = self._names.obstacle(rendezvous, now)
        rendezvous.obstacle = obstacle.text if obstacle else ""
        if obstacle:
            if obstacle.is_final:
                self._fail(rendezvous, pb.Refusal(reason=obstacle.text), now)
        elif not rendezvous.has_asked_for_peers:
            rendezvous.ask_for_peer_info()
        elif rendezvous.ready:
            self._disband(rendezvous)
            self._gave_up.pop(_key(rendezvous), None)
            self._form(rendezvous, now)

    def _disband(self, rendezvous: Rendezvous) -> list[int]:
        """Forgets a rendezvous, and returns the connections of its joiners."""
        del self.rendezvous[_key(rendezvous)]
        connections = [member.connection for member in rendezvous.joiners.values() if member.connection is not None]
        for connection in connections:
            del self.joiners[connection]
        return connections

    def _fail(self, rendezvous: Rendezvous, refusal: pb.Refusal, now: float) -> _FailedJoin:
        failure = self._failed[_key(rendezvous)] = _FailedJoin(now, refusal, set())
        self._effects.append(LogEvent("join_failed", rendezvous.job, f"join failed: {refusal.reason}"))
        self._disband(rendezvous)
        for member in rendezvous.joiners.values():
            self._tell_of_failure(member, failure)
        return failure

    def _tell_of_failure(self, member: Member, failure: _FailedJoin) -> None:
        assert member.connection is not None
        failure.told.add(member.hello.process)
        self._effects.append(SendMessage(member.connection, pb.ToRank(refusal=failure.refusal)))

    def _stall_report(self, member: Member, rendezvous: Rendezvous, now: float) -> pb.StallReport:
        """Says who is missing from a rendezvous, and why if the master can tell."""
        hello = member.hello
        # Whoever gave up before this process began belongs to an earlier launch.
        began_at = member.registered_at - hello.process_age
        gave_up = {rank for rank, at in self._gave_up.get(_key(hello), {}).items() if at >= began_at}
        report = rendezvous.stall_report(gave_up)
        if rendezvous.full:
            return report
        rivals = (other for other in self.rendezvous.values() if other is not rendezvous)
        if refusal := self._refusals.describe(hello.job, report.missing, now):
            report.text += f". {refusal}"
            report.is_explained = True
        elif self._names.has_left(hello):
            report.is_explained = True
            report.text += (
                ". The job that this process was in is still running, and only a new process can enter it. "
                "This one waits for the other ranks to finish that job, and to join the next"
            )
        elif completion := self._names.completion_of(hello):
            report.is_explained = True
            ago = format_duration(now - completion.at)
            report.text += f". A job of that name finished {ago} ago: if this process is a replacement, end it"
        elif rival := next((other for other in rivals if JobName.of(other) == JobName.of(hello)), None):
            who = "A process" if rival.first.rank < 0 else f"Rank {rival.first.rank}"  # the master may yet number it
            report.text += (
                f". {who} ({rival.first.process}) waits under that name too, but its launch is "
                f"{_describe(rival.launch)}, and this one is {_describe(hello.launch)}. Two launches never form one job"
            )
        return report


def _describe(launch: str) -> str:
    return printable(launch, 200) or "only a part of a job"
