"""The master as a state machine: events and the time go in, effects come out. It does no I/O."""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Callable
from typing import TypeVar

from meshkit import protocol
from meshkit.master.attempt import Attempt
from meshkit.master.effects import Close, Effect, Note, PortState, Send, WatchPort, refuse
from meshkit.master.elastic import ElasticAttempt
from meshkit.master.job import Job
from meshkit.master.member import Member
from meshkit.master.rendezvous import ANY_RANK, Rendezvous
from meshkit.master.runs import Run
from meshkit.master.spares import Ending, dismissal
from meshkit.master.takeover import Takeover
from meshkit.master.watched import WatchedJob
from meshkit.master.wording import stale
from meshkit.settings import MAX_WORLD_SIZE, MIN_LIVENESS_TIMEOUT, MIN_MESSAGE_SIZE
from meshkit.text import format_duration, printable
from meshkit.v1 import master_pb2 as pb
from meshkit.version import __version__

K = TypeVar("K")
V = TypeVar("V")

DEFAULT_MAX_JOBS = 4096
_HISTORY = 4096
# Processes of a launch whose join has failed are told why if they arrive within this time.
_FAILURE_MEMORY = 5.0


@dataclasses.dataclass
class _FailedJoin:
    at: float
    refusal: pb.Refusal
    told: set[tuple[int, int]]  # host id, pid


class _ExpelledError(ValueError):
    pass


class Master:
    """After each event, the shell carries out and clears `effects`."""

    def __init__(
        self,
        max_message_size: int,
        only_job: str | None = None,
        max_jobs: int = DEFAULT_MAX_JOBS,
        random_bytes: Callable[[int], bytes] = secrets.token_bytes,
    ) -> None:
        self.effects: list[Effect] = []
        self.rendezvous: dict[str, Rendezvous] = {}
        self.attempts: dict[bytes, Attempt] = {}
        self.watched: dict[str, WatchedJob] = {}
        self.runs: dict[str, Run] = {}
        # Until `Postmortems` takes them, since a job may begin and end between two ticks.
        self.ended: list[Job] = []
        self._max_message_size, self._max_jobs = max_message_size, max_jobs
        self._agents: dict[int, Run] = {}  # by connection
        self._only_job = only_job
        self._has_had_a_rank = self._is_wanted = False
        self._random_bytes = random_bytes
        self._seats: dict[int, tuple[Member, Rendezvous | Job | Takeover]] = {}  # by connection
        self._takeovers: dict[bytes, Takeover] = {}  # by attempt
        # Kept while the attempt runs, for a joiner whose stream broke before it heard.
        self._welcomes: dict[int, pb.ToRank] = {}  # by Hello.joiner
        self._failed_joins: dict[str, _FailedJoin] = {}
        self._latest: dict[str, tuple[bytes, int]] = {}  # job: the last attempt formed here, and its number
        # job: for each rank whose join has timed out since the last attempt formed, when
        self._gave_up: dict[str, dict[int, float]] = {}
        self._endings: dict[str, Ending] = {}  # by job, if its last attempt has finished under steps()
        self._expelled: dict[tuple[bytes, int], str] = {}  # attempt, rank: cause

    @property
    def idle(self) -> bool:
        return not (self.rendezvous or self.attempts or self.watched or self._failed_joins or self._takeovers)

    @property
    def jobs(self) -> list[Job]:
        """Those that are running."""
        return [*self.attempts.values(), *self.watched.values()]

    @property
    def should_make_way(self) -> bool:
        """Whether an embedded master, whose own ranks have all gone, holds the port that the next job needs."""
        return self._is_wanted and not self._seats

    def greeting(self, version: int = 1) -> pb.ToRank:
        return pb.ToRank(greeting=pb.Greeting(max_message_size=self._max_message_size, protocol=version))

    def receive(self, connection: int, source: str, message: pb.FromRank, now: float) -> None:
        """`source` is the IP address that the stream comes from."""
        try:
            if message.HasField("agent") or connection in self._agents:
                self._receive_from_agent(connection, message, now)
                return
            if connection not in self._seats and message.HasField("watcher"):
                self._greet_watcher(connection, message.watcher, now)
                return
            if connection not in self._seats:
                self._greet(Member(message.hello.rank, message.hello, connection, source), now)
                return
            member, place = self._seats[connection]
            if isinstance(place, Job):
                place.receive(member, message, now)
            elif isinstance(place, Rendezvous):
                self._receive_from_joiner(member, place, message, now)
        except ValueError as error:
            reason, expelled = f"the master refused this process: {error}", isinstance(error, _ExpelledError)
            # A rank of protocol 1 would end its job for any refusal.
            if message.hello.HasField("resume") and not (expelled or message.hello.newest_protocol):
                self.effects.append(Close(connection))
            else:
                self.effects.append(refuse(connection, reason, [message.hello.rank] * expelled, expelled))
            self.dropped(connection, now)

    def dropped(self, connection: int, now: float) -> None:
        if run := self._agents.pop(connection, None):
            run.dropped(connection, now)
        if connection not in self._seats:
            return
        member, place = self._seats.pop(connection)
        if isinstance(place, Job):
            place.dropped(member, now)
        elif isinstance(place, Takeover):
            del place.waiting[member]
        else:
            place.remove(member)
            if not place.joiners:
                del self.rendezvous[place.job]

    def port_probed(self, attempt: bytes, rank: int, port_state: PortState) -> None:
        if attempt in self.attempts:
            self.attempts[attempt].port_probed(rank, port_state)

    def is_watching(self, watch: WatchPort) -> bool:
        attempt = self.attempts.get(watch.attempt)
        return isinstance(attempt, ElasticAttempt) and attempt.is_watching(watch.rank, watch.port)

    def port_closed(self, watch: WatchPort) -> None:
        if isinstance(attempt := self.attempts.get(watch.attempt), ElasticAttempt):
            attempt.port_closed(watch.rank, watch.port)

    def tick(self, now: float) -> None:
        for attempt in list(self.attempts.values()):
            attempt.tick(now)
            if isinstance(attempt, ElasticAttempt) and attempt.is_deposed:
                text = "too few of its ranks can be reached, so they are to look for another master"
                self.effects.append(Note("master_deposed", attempt.job, text))
                self._let_go(attempt, now)
            elif attempt.is_over(now):
                self._forget(attempt, now)
        for early in list(self.rendezvous.values()):
            if early.is_for_steps and (running := self._running_steps(early.job)) and not running.ending:
                self._send_away(early, now)  # they come again, as spares
        for key, takeover in list(self._takeovers.items()):
            if takeover.is_overdue(now):
                self._send_away(takeover, now)
            if takeover.is_forgotten(now):
                del self._takeovers[key]
        for watched in list(self.watched.values()):
            watched.tick(now)
            if watched.is_over(now):
                self.ended.append(self.watched.pop(watched.job))
        for run in list(self.runs.values()):
            run.tick(now)
            if not run.nodes:
                del self.runs[run.name]
        for job, failure in list(self._failed_joins.items()):
            if now > failure.at + _FAILURE_MEMORY:
                del self._failed_joins[job]

    def _admit(self, connection: int, hello: pb.Hello) -> pb.ToRank | None:
        """Returns the greeting, or None if an embedded master is about to make way for that job's own."""
        if self._only_job not in (None, hello.job) and not self._seats:  # it tries again, and finds the port free
            self._is_wanted = self._has_had_a_rank
            self.effects.append(Close(connection))
            return None
        greeting = self.greeting(self._check(hello))
        self._has_had_a_rank, self._is_wanted = True, False
        return greeting

    def _greet_watcher(self, connection: int, watcher: pb.Watcher, now: float) -> None:
        hello = watcher.hello
        if (greeting := self._admit(connection, hello)) is None:
            return
        if hello.rank < 0 or not watcher.stall_warning > 0:
            raise ValueError("a watcher needs a rank and a stall_warning")
        job = self.watched.get(hello.job)
        if job is None:
            self._check_room()
        elif not job.includes(hello, now):
            self.ended.append(job)
            job = None
        if job is None:
            job = self.watched[hello.job] = WatchedJob(watcher, now, self.effects)
        self._unseat(job.members[hello.rank])
        member = Member(hello.rank, hello, connection)
        job.register(member, now)
        self._seats[connection] = (member, job)
        self.effects.append(Send(connection, greeting))

    def _greet(self, member: Member, now: float) -> None:
        hello = member.hello
        assert member.connection is not None
        if (greeting := self._admit(member.connection, hello)) is None:
            return
        if hello.HasField("resume"):
            member.peer_info = hello.resume.peer_info
            member.peer_info.rank = hello.rank
            if self._needs_takeover(hello):
                self._ask_for_takeover(member, now)
            else:
                self._resume(member, self._attempt_to_resume(hello, now), now)
            return
        is_known = hello.joiner in self._welcomes
        running = self._running_steps(hello.job) if hello.steps and not is_known else None
        if hello.steps and not (is_known or (running and hello.was_spare)) and (ending := self._ending_of(hello.job)):
            if not ending.has_missed(hello, now):
                running = None
            elif not running:
                self.effects += [Send(member.connection, greeting), Send(member.connection, dismissal(hello.job, True))]
                return
        is_late = hello.job in self.rendezvous and self.rendezvous[hello.job].is_too_late(hello)
        if hello.steps and not (running or is_known) and (hello.was_spare or is_late):
            self.effects.append(Close(member.connection))  # it comes again, and may then find the job running
            return
        self.effects.append(Send(member.connection, greeting))
        member.caught_up = True
        if running:
            running.enlist(member)
            self._seats[member.connection] = (member, running)
        elif is_known:
            welcome = self._welcomes[hello.joiner]
            attempt = self.attempts[welcome.formed.attempt]
            member.rank = welcome.formed.rank
            member.peer_info = attempt.members[member.rank].peer_info
            self._seat(member, attempt, now)
            self.effects.append(Send(member.connection, welcome))
        else:
            self._gather(member, now)

    def _receive_from_agent(self, connection: int, message: pb.FromRank, now: float) -> None:
        agent = message.agent
        if not message.HasField("agent"):
            return
        if connection not in self._agents:
            is_known = agent.protocol in protocol.CONTROL_VERSIONS
            if not is_known or self._only_job or not 0 < agent.min_nodes <= agent.max_nodes:
                raise ValueError(f"torchrun needs a meshkit-master no older than itself, and this is {__version__}")
            if agent.run not in self.runs:
                self._check_room()
                self.runs[agent.run] = Run(agent, now, self.effects, self._random_bytes)
            self._agents[connection] = self.runs[agent.run]
            self.effects.append(Send(connection, self.greeting()))
        self._agents[connection].report(connection, agent, now)

    def _check_room(self) -> None:
        if len(self.rendezvous) + len(self.attempts) + len(self.watched) + len(self.runs) >= self._max_jobs:
            raise ValueError(f"it has {self._max_jobs} jobs, which is its limit. Try later, or raise its --max-jobs")

    def _check(self, hello: pb.Hello) -> int:
        """Returns the control protocol to use."""
        version = protocol.common_version(hello.protocol, hello.newest_protocol)
        if version is None:
            raise ValueError(
                f"it runs meshkit {printable(hello.version, 50)} (protocol {hello.protocol}), and the master "
                f"runs {__version__} (protocol {protocol.CONTROL_VERSIONS[-1]}). Upgrade the master"
            )
        if self._only_job not in (None, hello.job):
            raise ValueError("it is the embedded master of another job. Give this job a MASTER_PORT of its own")
        lowest = 0 if hello.HasField("resume") else ANY_RANK
        ids = max(hello.world_size, hello.resume.view.frontier)
        if not (lowest <= hello.rank < ids <= MAX_WORLD_SIZE and hello.world_size):
            raise ValueError(f"there is no rank {hello.rank} in a world of {hello.world_size}")
        if not (hello.liveness_timeout >= MIN_LIVENESS_TIMEOUT and hello.max_message_size >= MIN_MESSAGE_SIZE):
            raise ValueError("its liveness timeout or message limit is too small")
        return version

    def _new_attempt(self, hello: pb.Hello, now: float, is_own: bool = False) -> Attempt:
        """`hello` is that of a resuming rank, or one like it."""
        resume = hello.resume
        facts = (hello.job, resume.attempt, resume.number, hello.world_size, hello.liveness_timeout, now, self.effects)
        attempt = self.attempts[resume.attempt] = (
            ElasticAttempt(*facts, founding=hello, is_own=is_own, random_bytes=self._random_bytes)
            if hello.newest_protocol >= protocol.ELASTIC_VERSION
            else Attempt(*facts)
        )
        if isinstance(attempt, ElasticAttempt) and hello.steps:
            attempt.begin_steps()
        return attempt

    def _needs_takeover(self, hello: pb.Hello) -> bool:
        attempt = self.attempts.get(hello.resume.attempt)
        is_current = isinstance(attempt, ElasticAttempt) and attempt.epoch >= hello.resume.epoch
        return hello.embedded and hello.resume.several_hosts and not is_current

    def _ask_for_takeover(self, member: Member, now: float) -> None:
        assert member.connection is not None
        hello, key = member.hello, member.hello.resume.attempt
        self._check_not_expelled(hello)
        takeover = self._takeovers.setdefault(key, Takeover(now))
        takeover.add(member, now)
        self._seats[member.connection] = (member, takeover)
        if view := takeover.view_with_majority():
            if key in self.attempts:  # of an earlier epoch, so its ranks have had another master since
                self._let_go(self.attempts[key], now)
            founding = max((other.hello for other in takeover.waiting), key=lambda each: each.resume.epoch)
            attempt = self._attempt_to_resume(founding, now)
            assert isinstance(attempt, ElasticAttempt)
            attempt.hear_of_last_view(view, now)
            del self._takeovers[key]
            for other in takeover.waiting:
                assert other.connection is not None
                del self._seats[other.connection]
                self.receive(other.connection, other.source, pb.FromRank(hello=other.hello), now)
        elif hello.resume.peeks:
            self._close(member.connection, now)

    def _resume(self, member: Member, attempt: Attempt, now: float) -> None:
        assert member.connection is not None
        hello = member.hello
        greeting = self.greeting(self._check(hello))
        if isinstance(attempt, ElasticAttempt):
            if hello.steps:
                attempt.begin_steps()
            if not attempt.hear_of_last_view(hello.resume.view, now):
                self._let_go(attempt, now)  # the ranks that came first were stale
                self.receive(member.connection, member.source, pb.FromRank(hello=hello), now)
                return
            if attempt.is_stale(member.rank, hello.resume.view):
                known = attempt.members[member.rank].departure if member.rank < len(attempt.members) else None
                raise _ExpelledError(stale(member.rank, known.cause if known else "was not in the job's last view"))
            greeting.greeting.epoch = attempt.epoch
        if member.rank >= len(attempt.members):
            raise ValueError("it names a rank outside the job")
        self._seat(member, attempt, now)
        self.effects.append(Send(member.connection, greeting))
        if isinstance(attempt, ElasticAttempt):
            attempt.catch_up(member)
            if attempt.is_elastic and (early := self.rendezvous.get(attempt.job)) and early.is_for_steps:
                self._send_away(early, now)  # newcomers that got here before the job did

    def _running_steps(self, job: str) -> ElasticAttempt | None:
        """The attempt that a newcomer would enter. A job without a name may be anybody's."""
        for attempt in reversed(self.attempts.values()) if job != protocol.DEFAULT_JOB else ():
            if isinstance(attempt, ElasticAttempt) and attempt.job == job and attempt.takes_spares:
                return attempt
        return None

    def _ending_of(self, job: str) -> Ending | None:
        for attempt in reversed(self.attempts.values()) if job != protocol.DEFAULT_JOB else ():
            if isinstance(attempt, ElasticAttempt) and attempt.job == job:
                return attempt.ending
        return self._endings.get(job)

    def _close(self, connection: int, now: float) -> None:
        self.effects.append(Close(connection))
        self.dropped(connection, now)

    def _send_away(self, place: Rendezvous | Job | Takeover, now: float) -> None:
        for connection in [connection for connection, seat in self._seats.items() if seat[1] is place]:
            self._close(connection, now)

    def _let_go(self, attempt: Attempt, now: float) -> None:
        """Forgets an attempt that may go on elsewhere."""
        self._send_away(attempt, now)
        attempt.scene = None
        self.ended.append(self.attempts.pop(attempt.key))
        for joiner in attempt.joiners:
            self._welcomes.pop(joiner, None)

    def _check_not_expelled(self, hello: pb.Hello) -> None:
        if cause := self._expelled.get((hello.resume.attempt, hello.rank)):
            raise _ExpelledError(stale(hello.rank, cause))

    def _attempt_to_resume(self, hello: pb.Hello, now: float) -> Attempt:
        key = hello.resume.attempt
        self._check_not_expelled(hello)
        if key not in self.attempts:
            if self._latest.get(hello.job, (key,))[0] != key:
                raise ValueError(f"job '{printable(hello.job)}' has started anew since this rank was last here")
            self._new_attempt(hello, now)
            self.effects.append(
                Note("attempt_resumed", hello.job, f"attempt {hello.resume.number} is registering again")
            )
        if self.attempts[key].launch_size != hello.world_size:
            raise ValueError("its world size is not its attempt's")
        return self.attempts[key]

    def _seat(self, member: Member, attempt: Attempt, now: float) -> None:
        assert member.connection is not None
        before = attempt.members[member.rank]
        if before.departure:
            raise _ExpelledError(stale(member.rank, before.departure.cause))
        self._unseat(before)
        attempt.register(member, now)
        self._seats[member.connection] = (member, attempt)

    def _unseat(self, before: Member) -> None:
        if before.connection is not None:  # a stream whose end has not been noticed yet
            del self._seats[before.connection]
            self.effects.append(refuse(before.connection, "the rank has opened a newer stream"))

    def _gather(self, member: Member, now: float) -> None:
        hello = member.hello
        assert member.connection is not None
        failure = self._failed_joins.get(hello.job)
        process = (hello.host_id, hello.pid)
        if failure and process not in failure.told and now - hello.process_age < failure.at:
            self._tell_of_failure(member, failure)
            return
        earlier = self.rendezvous[hello.job].joiners.get(hello.joiner) if hello.job in self.rendezvous else None
        if earlier and earlier.connection is not None:
            self.effects.append(refuse(earlier.connection, "the rank has opened a newer stream"))
            self.dropped(earlier.connection, now)
        if hello.job not in self.rendezvous:
            self._check_room()
        rendezvous = self.rendezvous.setdefault(hello.job, Rendezvous(hello.job, hello.world_size, self.effects))
        if rendezvous.is_too_early(hello, now):
            self.effects.append(Close(member.connection))  # it comes again
            return
        if refusal := rendezvous.conflict(member):
            self._tell_of_failure(member, self._fail(rendezvous, refusal, now))
            return
        member.registered_at = now
        rendezvous.add(member)
        self._seats[member.connection] = (member, rendezvous)
        if rendezvous.full and (refusal := self._name_taken(hello.job)):
            self._fail(rendezvous, refusal, now)
        elif rendezvous.full:
            rendezvous.ask_for_peer_info()

    def _name_taken(self, job: str) -> pb.Refusal | None:
        if job == protocol.DEFAULT_JOB and any(a.job == job and a.intact for a in self.attempts.values()):
            return pb.Refusal(
                reason="another job without a name is running on this master. "
                "Name this one with MESHKIT_JOB or job=, the same on all its ranks"
            )
        return None

    def _fail(self, rendezvous: Rendezvous, refusal: pb.Refusal, now: float) -> _FailedJoin:
        failure = self._failed_joins[rendezvous.job] = _FailedJoin(now, refusal, set())
        self.effects.append(Note("join_failed", rendezvous.job, f"join failed: {refusal.reason}"))
        for member in list(rendezvous.joiners.values()):
            assert member.connection is not None
            self._tell_of_failure(member, failure)
            self.dropped(member.connection, now)
        return failure

    def _tell_of_failure(self, member: Member, failure: _FailedJoin) -> None:
        assert member.connection is not None
        failure.told.add((member.hello.host_id, member.hello.pid))
        self.effects.append(Send(member.connection, pb.ToRank(refusal=failure.refusal)))

    def _receive_from_joiner(self, member: Member, rendezvous: Rendezvous, message: pb.FromRank, now: float) -> None:
        assert member.connection is not None
        if message.HasField("peer_info") and rendezvous.full:
            rendezvous.peers[member.hello.joiner] = message.peer_info
            if rendezvous.ready:
                self._form(rendezvous, now)
        # The earliest joiner gives the warnings for all.
        elif message.stall_query.final or (
            message.HasField("stall_query") and member is next(iter(rendezvous.joiners.values()))
        ):
            # Whoever gave up before this process began belongs to an earlier launch.
            gave_up, began_at = self._gave_up.get(rendezvous.job, {}), member.registered_at - member.hello.process_age
            report = rendezvous.stall_report({rank for rank, at in gave_up.items() if at >= began_at})
            if not member.hello.steps and self._running_steps(rendezvous.job):
                report.text += ". That job is running already, and admits only a process whose first call is steps()"
            elif member.hello.steps and (ending := self._ending_of(rendezvous.job)):
                ago = format_duration(now - ending.at)
                report.text += f". A job of that name finished {ago} ago: if this process is a replacement, end it"
            report.final = message.stall_query.final
            self.effects.append(Send(member.connection, pb.ToRank(stall_report=report)))
            if report.final:
                gave_up[member.rank] = now
                _remember(self._gave_up, rendezvous.job, gave_up)

    def _form(self, rendezvous: Rendezvous, now: float) -> None:
        job, roster = rendezvous.job, rendezvous.roster()
        del self.rendezvous[job]
        self._gave_up.pop(job, None)
        self._endings.pop(job, None)
        key, secret = self._random_bytes(16), self._random_bytes(32)
        number = self._latest.get(job, (b"", 0))[1] + 1
        _remember(self._latest, job, (key, number))
        hellos = [member.hello for member in roster]
        liveness = max(hello.liveness_timeout for hello in hellos)
        limit = min(self._max_message_size, *(hello.max_message_size for hello in hellos))
        founding = pb.Hello(
            job=job,
            world_size=len(roster),
            liveness_timeout=liveness,
            newest_protocol=min(hello.newest_protocol for hello in hellos),
            steps=rendezvous.is_for_steps,
            embedded=any(hello.embedded for hello in hellos),
            resume=pb.Resume(attempt=key, number=number, secret=secret, several_hosts=rendezvous.several_hosts),
        )
        attempt = self._new_attempt(founding, now, is_own=True)
        attempt.joiners = [hello.joiner for hello in hellos]
        self.effects.append(Note("attempt_formed", job, f"attempt {number} formed, with {len(roster)} ranks"))
        for member in roster:
            assert member.connection is not None
            peers = [roster[rank].peer_info for rank in protocol.neighbours(member.rank, len(roster))]
            formed = pb.Formed(
                attempt=key,
                number=number,
                secret=secret,
                rank=member.rank,
                max_message_size=limit,
                peers=peers,
            )
            self._welcomes[member.hello.joiner] = welcome = pb.ToRank(formed=formed)
            self._seat(member, attempt, now)
            self.effects.append(Send(member.connection, welcome))

    def _forget(self, attempt: Attempt, now: float) -> None:
        if isinstance(attempt, ElasticAttempt):
            attempt.dismiss_spares()
            is_latest = self._latest.get(attempt.job, (attempt.key,))[0] == attempt.key
            if attempt.ending and is_latest and attempt.job != protocol.DEFAULT_JOB:
                _remember(self._endings, attempt.job, attempt.ending)
            self._send_away(attempt, now)
        self.ended.append(self.attempts.pop(attempt.key))
        self.effects.append(Note("attempt_over", attempt.job, f"attempt {attempt.number} is over"))
        for joiner in attempt.joiners:
            self._welcomes.pop(joiner, None)
        for rank, member in enumerate(attempt.members):
            if member.departure and member.departure.kind == pb.Departure.LOST:
                _remember(self._expelled, (attempt.key, rank), member.departure.cause)


def _remember(history: dict[K, V], key: K, value: V) -> None:
    history.pop(key, None)
    history[key] = value
    if len(history) > _HISTORY:
        del history[next(iter(history))]
