"""The master as a state machine: messages and the time go in, and effects come out. It does no I/O.

This module only routes. A stream's first message decides where it belongs, and its later messages follow it there:

    a Hello                      -> the lobby (`lobby`), until its launch is complete and becomes an attempt
    a Hello for an elastic job   -> that attempt's spares (`spares`)
    a Hello with `resume`        -> its attempt (`attempt`), which a restarted master first rebuilds (`resuming`)
    a Watcher                    -> a job that runs torch's own calls (`watching/analysis/torch_job`)
    an Agent                     -> a run of torchrun's (`services/torchrun_rounds`)

The rules:

1. The master keeps nothing on disk about jobs. All that it knows of one, its ranks can tell it again.
2. It takes no part in a healthy call. After joining, it hears only of waits, departures, leases and timings.
3. A message that no rank would send raises ValueError, and ends only the stream that it came on.
4. A stream that ends with a Refusal tells the process why. One that is closed without it is simply opened again.

`server` is the gRPC shell around it. Tests and simulations drive the same class with a clock of their own.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable

from meshkit import protocol
from meshkit.master.admission import Refusals
from meshkit.master.attempt import Attempt
from meshkit.master.effects import CloseStream, Effect, LogEvent, PortState, SendMessage, WatchPort, refuse
from meshkit.master.gate import Gate, check_ticket
from meshkit.master.job import RunningJob
from meshkit.master.lobby import Lobby
from meshkit.master.member import Member
from meshkit.master.names import JobName
from meshkit.master.registry import ExpelledError, JobRegistry, JobStream
from meshkit.master.rendezvous import may_be_newcomer
from meshkit.master.resuming import Resumer
from meshkit.master.services.torchrun_rounds import Runs
from meshkit.master.spares import dismissal
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.analysis.torch_job import WatchedJob

DEFAULT_MAX_JOBS = 4096


class Master:
    """All that one master knows. After each event, the shell carries out `effects` and clears them.

    A connection is a number that the shell picks for a stream. The time is 0 when the master starts.
    """

    def __init__(
        self,
        max_message_size: int,
        only_job: str | None = None,
        max_jobs: int = DEFAULT_MAX_JOBS,
        random_bytes: Callable[[int], bytes] = secrets.token_bytes,
        liveness_timeout: float = protocol.LONGEST_LEASE,
        may_have_predecessor: bool = False,
        only_launch: str | None = None,
    ) -> None:
        """`may_have_predecessor` says that ranks may have known an earlier master at this one's address.

        An embedded master may serve `only_job`. If it has a ticket, it serves `only_launch`, whose ticket that is.
        """
        self.effects: list[Effect] = []
        self._registry = JobRegistry(
            max_message_size, liveness_timeout, may_have_predecessor, self.effects, random_bytes
        )
        self._names = self._registry.names
        self._refusals = Refusals()
        self._gate = Gate(only_job, only_launch)
        self._resumer = Resumer(self._registry, self.effects, self._repeat_hello)
        self._max_jobs = max_jobs
        self.lobby = Lobby(self._names, self._refusals, self.effects, self._registry.form)
        self.attempts = self._registry.attempts
        self.watched = self._registry.watched
        self.runs = Runs(self.effects, random_bytes)

    @property
    def jobs(self) -> list[RunningJob]:
        """The jobs that are running."""
        return self._registry.jobs

    @property
    def is_idle(self) -> bool:
        return self.lobby.is_empty and self._resumer.is_idle and not self.jobs

    @property
    def should_make_way(self) -> bool:
        """Whether this is an embedded master whose own ranks have all gone, and whose port the next job needs."""
        return self._gate.is_port_wanted and not self._has_ranks

    @property
    def _has_ranks(self) -> bool:
        return bool(self._registry.streams or self.lobby.joiners) or self._resumer.has_ranks

    def greeting(self) -> pb.ToRank:
        return self._registry.greeting()

    def take_ended_jobs(self) -> list[RunningJob]:
        """Returns the jobs that have ended since this was last called."""
        ended, self._registry.ended = self._registry.ended, []
        return ended

    # ---- Events ----

    def receive(self, connection: int, source: str, message: pb.FromRank, now: float, by_ticket: bool = False) -> None:
        """Takes a message from the IP address `source`. `by_ticket` says that the stream has proved only a ticket."""
        try:
            if stream := self._registry.streams.get(connection):
                self._pass_to_job(stream, message, now)
            elif connection in self.lobby.joiners:
                self.lobby.receive(connection, message, now)
            elif self._resumer.holds(connection):
                pass  # a heartbeat
            elif by_ticket and (refusal := check_ticket(message, self._registry)):
                self._end_stream(SendMessage(connection, pb.ToRank(refusal=refusal)), now)
            elif message.HasField("hello"):
                self._on_hello(connection, source, message.hello, now)
            elif message.HasField("watcher"):
                self._on_watcher(connection, message.watcher, now)
            elif message.HasField("agent"):
                self._on_agent(connection, message.agent, now)
        except ExpelledError as error:
            self._end_stream(refuse(connection, str(error), [error.rank], expelled=True), now)
        except ValueError as error:
            self._end_stream(refuse(connection, f"the master refused this process: {error}"), now)

    def dropped(self, connection: int, now: float) -> None:
        """Notes that a stream has ended, for whatever reason."""
        if connection in self.lobby.joiners:
            self.lobby.remove(connection)
        self._registry.dropped(connection, now)
        self._resumer.dropped(connection)
        self.runs.dropped(connection, now)

    def refused(self, source: str, request: pb.AuthRequest, now: float) -> None:
        """Notes that a process has failed to prove the secret."""
        if self._refusals.note(request, source, now):
            self.effects.append(LogEvent("access_refused", "", f"a process at {source} does not have the secret"))

    def port_probed(self, attempt: bytes, rank: int, port_state: PortState) -> None:
        """Takes the outcome of a StateRequestPort."""
        if attempt in self.attempts:
            self.attempts[attempt].port_probed(rank, port_state)

    def is_watching(self, watch: WatchPort) -> bool:
        """Whether a WatchPort is still of use."""
        return watch.attempt in self.attempts and self.attempts[watch.attempt].has_port(watch.rank, watch.port)

    def port_closed(self, watch: WatchPort) -> None:
        """Notes that a WatchPort has seen its process end."""
        if watch.attempt in self.attempts:
            self.attempts[watch.attempt].port_closed(watch.rank, watch.port)

    def tick(self, now: float) -> None:
        """Does what is due. The shell calls it about 20 times a second."""
        self._registry.tick_attempts(now)
        self.lobby.tick(now)
        self._resumer.tick(now)
        self._registry.tick_watched(now)
        self.runs.tick(now)

    # ---- A stream of a running job ----

    def _pass_to_job(self, stream: JobStream, message: pb.FromRank, now: float) -> None:
        member, job = stream
        if isinstance(job, Attempt) and message.HasField("lease"):
            if not job.elastic or member in job.elastic.spares:
                raise ValueError("only a member under steps() has a lease")
            member.heard_at = now
            self._names.grant_lease(job, member, message.lease, now)
        elif message.HasField("timings"):
            member.heard_at = now
            job.record_timings(member, message.timings, now)
        else:
            job.receive(member, message, now)

    def _end_stream(self, refusal: SendMessage, now: float) -> None:
        self.effects.append(refusal)
        self.dropped(refusal.connection, now)

    # ---- A new stream ----

    def _on_hello(self, connection: int, source: str, hello: pb.Hello, now: float) -> None:
        if not self._lets_in(connection, hello):
            return
        member = Member(hello.rank, hello, connection, source)
        if hello.HasField("resume"):
            self._resumer.on_hello(member, now)
            return
        member.caught_up = True  # it knows nothing that it would have to repeat
        if hello.join_id in self._registry.welcomes:
            self._registry.welcome_again(member, now)
            return
        if may_be_newcomer(hello) and self._try_as_newcomer(connection, member, now):
            return
        if not self.lobby.rendezvous_of(hello):
            self._check_job_limit()
        self._registry.greet(connection)
        self.lobby.add(member, now)

    def _repeat_hello(self, member: Member, now: float) -> None:
        assert member.connection is not None
        self.receive(member.connection, member.source, pb.FromRank(hello=member.hello), now)

    def _try_as_newcomer(self, connection: int, member: Member, now: float) -> bool:
        """Handles a process that is meant for a job which has formed already. Returns False if it is to form one."""
        hello = member.hello
        running, completion = self._names.open_to(hello), self._names.completion_of(hello)
        if completion and not (running and hello.was_spare):
            if not completion.has_missed(hello, now):
                running = None  # it belongs to the next launch under that name
            elif not running:
                self._registry.greet(connection)
                self.effects.append(SendMessage(connection, dismissal(hello.job, has_finished=True)))
                return True
        if running and running.elastic:
            self._registry.greet(connection)
            running.elastic.spares.add(member, now)
            self._registry.streams[connection] = JobStream(member, running)
            return True
        if hello.was_spare and self._names.has_lost_all(JobName.of(hello)):
            self.effects.append(SendMessage(connection, dismissal(hello.job, has_finished=False)))
            return True
        rendezvous = self.lobby.rendezvous_of(hello)
        if hello.was_spare or (rendezvous and rendezvous.is_too_late(hello)):
            self.effects.append(CloseStream(connection))  # it comes again, and may then find the job running
            return True
        return False

    def _on_watcher(self, connection: int, watcher: pb.Watcher, now: float) -> None:
        hello = watcher.hello
        if not self._lets_in(connection, hello):
            return
        if not (0 <= hello.rank < hello.world_size and watcher.stall_warning > 0):
            raise ValueError("a watcher needs a rank and a stall_warning")
        key = (hello.job, hello.launch, hello.world_size)
        job = self.watched.get(key)
        if job is None:
            self._check_job_limit()
        elif not job.includes(hello, now):  # a later launch has taken its name
            self._registry.ended.append(job)
            job = None
        if job is None:
            job = self.watched[key] = WatchedJob(watcher, now, self.effects, self._refusals, self.watched.values())
        self._registry.register(Member(hello.rank, hello, connection), job, now)
        self._registry.greet(connection)

    def _on_agent(self, connection: int, agent: pb.Agent, now: float) -> None:
        if not self.runs.knows(connection):
            if self._gate.only_job:
                raise ValueError("it is the embedded master of one job, and torchrun needs a meshkit-master")
            if agent.run not in self.runs.by_name:
                self._check_job_limit()
            self._registry.greet(connection)
        self.runs.report(connection, agent, now)

    def _lets_in(self, connection: int, hello: pb.Hello) -> bool:
        if self._gate.lets_in(hello, self._has_ranks):
            return True
        self.effects.append(CloseStream(connection))  # it tries again, and finds the port free
        return False

    def _check_job_limit(self) -> None:
        if len(self.lobby.rendezvous) + len(self.jobs) + len(self.runs.by_name) >= self._max_jobs:
            raise ValueError(f"it has {self._max_jobs} jobs, which is its limit. Try later, or raise its --max-jobs")
