"""The master's table of running jobs, and of the member that each open stream belongs to. It does no I/O."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from meshkit import protocol
from meshkit.master.attempt import Attempt
from meshkit.master.bounded_dict import BoundedDict
from meshkit.master.effects import NEWER_STREAM, CloseStream, Effect, LogEvent, SendMessage, refuse
from meshkit.master.job import RunningJob
from meshkit.master.member import Member
from meshkit.master.names import JobName, Names
from meshkit.master.rendezvous import Rendezvous
from meshkit.master.wording import describe_expulsion
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.analysis.torch_job import WatchedJob


class ExpelledError(Exception):
    """Raised for a rank that asks to come back after its job has given it up."""

    def __init__(self, rank: int, reason: str) -> None:
        super().__init__(reason)
        self.rank = rank


class JobStream(NamedTuple):
    """Whose stream it is: a member or a spare of a running job."""

    member: Member
    job: RunningJob


class JobRegistry:
    """Makes attempts, attaches streams to their members, and forgets the attempts that are over."""

    def __init__(
        self,
        max_message_size: int,
        liveness_timeout: float,
        may_have_predecessor: bool,
        effects: list[Effect],
        random_bytes: Callable[[int], bytes],
    ) -> None:
        self.attempts: dict[bytes, Attempt] = {}  # by key
        self.watched: dict[tuple[str, str, int], WatchedJob] = {}  # by job, launch and world size
        self.streams: dict[int, JobStream] = {}  # by connection
        self.names = Names(self.attempts, liveness_timeout, may_have_predecessor)
        # The jobs that are over, until `Postmortems` takes them. A job may begin and end between two ticks.
        self.ended: list[RunningJob] = []
        # By Hello.join_id, the Formed that it was sent. It is sent again if the stream broke before that arrived.
        self.welcomes: dict[int, pb.ToRank] = {}
        # By attempt and rank, why an attempt that is over had given that rank up.
        self.expelled = BoundedDict[tuple[bytes, int], str]()
        self._max_message_size = max_message_size
        self._effects = effects
        self._random_bytes = random_bytes

    @property
    def jobs(self) -> list[RunningJob]:
        return [*self.attempts.values(), *self.watched.values()]

    def greeting(self, epoch: int = 0) -> pb.ToRank:
        return pb.ToRank(greeting=pb.Greeting(max_message_size=self._max_message_size, epoch=epoch))

    def greet(self, connection: int, epoch: int = 0) -> None:
        self._effects.append(SendMessage(connection, self.greeting(epoch)))

    # ---- Attempts ----

    def add_attempt(self, description: pb.Hello, is_own: bool, now: float) -> Attempt:
        attempt = Attempt(description, is_own, now, self._effects, self._random_bytes)
        self.attempts[attempt.key] = attempt
        return attempt

    def form(self, rendezvous: Rendezvous, now: float) -> None:
        """Makes an attempt of a complete rendezvous, and sends each of its ranks a Formed."""
        roster = rendezvous.roster()
        hellos = [member.hello for member in roster]
        name, key = JobName.of(rendezvous), self._random_bytes(16)
        follows_a_loss = self.names.has_lost_all(name)
        number = self.names.note_formed(name, key)
        resume = pb.Resume(attempt=key, number=number, launch=rendezvous.launch, several_hosts=rendezvous.several_hosts)
        description = pb.Hello(
            job=rendezvous.job,
            is_named=rendezvous.is_named,
            world_size=len(roster),
            liveness_timeout=max(hello.liveness_timeout for hello in hellos),
            steps=all(hello.steps for hello in hellos),
            embedded=any(hello.embedded for hello in hellos),
            resume=resume,
        )
        attempt = self.add_attempt(description, is_own=True, now=now)
        attempt.joiners = [hello.join_id for hello in hellos]
        text = f"attempt {number} formed, with {len(roster)} ranks"
        self._effects.append(LogEvent("attempt_formed", attempt.job, text))
        limit = min(self._max_message_size, *(hello.max_message_size for hello in hellos))
        for member in roster:
            peers = [roster[rank].peer_info for rank in protocol.neighbours(member.rank, len(roster))]
            welcome = pb.ToRank(formed=attempt.welcome(member, limit, peers))
            welcome.formed.follows_a_loss = follows_a_loss
            self.welcomes[member.hello.join_id] = welcome
            self.register(member, attempt, now)
            attempt.send(member, welcome)

    def welcome_again(self, member: Member, now: float) -> None:
        """Registers a rank whose stream broke just as its attempt formed, and repeats its Formed."""
        assert member.connection is not None
        welcome = self.welcomes[member.hello.join_id]
        attempt = self.attempts[welcome.formed.attempt]
        member.rank = welcome.formed.rank
        member.peer_info = attempt.members[member.rank].peer_info
        member.hello.slot.CopyFrom(welcome.formed.slot)
        self.register(member, attempt, now)
        self.greet(member.connection)
        attempt.send(member, welcome)

    def release(self, attempt: Attempt, now: float) -> None:
        """Forgets an attempt that may go on under another master. It gets no report."""
        self._remove(attempt, now)
        attempt.snapshot = None

    def tick_attempts(self, now: float) -> None:
        for attempt in list(self.attempts.values()):
            attempt.tick(now)
            if attempt.is_deposed:
                text = "too few of its ranks can be reached, so they are to look for another master"
                self._effects.append(LogEvent("master_deposed", attempt.job, text))
                self.release(attempt, now)
            elif attempt.is_over(now):
                self._finish(attempt, now)

    def _finish(self, attempt: Attempt, now: float) -> None:
        if attempt.elastic:
            attempt.elastic.spares.dismiss()
        self.names.note_over(attempt)
        self._remove(attempt, now)
        self._effects.append(LogEvent("attempt_over", attempt.job, f"attempt {attempt.number} is over"))
        for rank, member in enumerate(attempt.members):
            if member.departure and member.departure.kind in protocol.LOSSES:
                self.expelled.remember((attempt.key, rank), member.departure.cause)

    def _remove(self, attempt: Attempt, now: float) -> None:
        for connection, stream in list(self.streams.items()):
            if stream.job is attempt:
                self._effects.append(CloseStream(connection))
                self.dropped(connection, now)
        self.ended.append(self.attempts.pop(attempt.key))
        for joiner in attempt.joiners:
            self.welcomes.pop(joiner, None)

    # ---- Watched jobs ----

    def tick_watched(self, now: float) -> None:
        for key, job in list(self.watched.items()):
            job.tick(now)
            if job.is_over(now):
                self.ended.append(self.watched.pop(key))

    # ---- Streams ----

    def register(self, member: Member, job: RunningJob, now: float) -> None:
        """Attaches a rank's new stream to its job, in place of any earlier one."""
        assert member.connection is not None
        before = job.members[member.rank]
        if before.departure and isinstance(job, Attempt):
            raise ExpelledError(member.rank, describe_expulsion(member.rank, before.departure.cause))
        if before.connection is not None:  # its end has not been noticed yet
            del self.streams[before.connection]
            self._effects.append(refuse(before.connection, NEWER_STREAM))
        job.register(member, now)
        self.streams[member.connection] = JobStream(member, job)

    def dropped(self, connection: int, now: float) -> None:
        if stream := self.streams.pop(connection, None):
            stream.job.dropped(stream.member, now)
