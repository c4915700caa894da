"""The master as a state machine: events and the time go in, effects come out. It does no I/O.

This module finds each stream its place: the lobby, a formed attempt, a watched job or a run of torchrun's.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable

from meshkit import protocol
from meshkit.master.admission import Refusals
from meshkit.master.attempt import Attempt
from meshkit.master.bounded_dict import BoundedDict
from meshkit.master.effects import CloseStream, Effect, LogEvent, PortState, SendMessage, WatchPort, refuse
from meshkit.master.job import RunningJob
from meshkit.master.lobby import Lobby
from meshkit.master.member import Member
from meshkit.master.names import Name, Names, started_anew
from meshkit.master.rendezvous import ANY_RANK, Rendezvous, may_be_newcomer
from meshkit.master.resuming import Takeover
from meshkit.master.services.torchrun_rounds import Runs
from meshkit.master.spares import dismissal
from meshkit.master.wording import stale
from meshkit.settings import MAX_WORLD_SIZE, MIN_LIVENESS_TIMEOUT, MIN_MESSAGE_SIZE
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.analysis.torch_job import WatchedJob

DEFAULT_MAX_JOBS = 4096


class _ExpelledError(Exception):
    """The job has given up the rank that asks to come back."""

    def __init__(self, rank: int, reason: str) -> None:
        super().__init__(reason)
        self.rank = rank


class Master:
    """After each event, the shell carries out and clears `effects`. The time is 0 when the master starts."""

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
        """`may_have_predecessor` if ranks may have known an earlier master at this one's address.

        An embedded master may serve `only_job`. If it has a ticket, it serves `only_launch`, whose ticket that is.
        """
        self.effects: list[Effect] = []
        self.attempts: dict[bytes, Attempt] = {}
        self.watched: dict[tuple[str, str, int], WatchedJob] = {}  # by job, launch and world size
        self.runs = Runs(self.effects, random_bytes)
        self._names = Names(self.attempts, liveness_timeout, may_have_predecessor)
        self._refusals = Refusals()
        self.lobby = Lobby(self._names, self._refusals, self.effects, self._form)
        # Until `Postmortems` takes them, since a job may begin and end between two ticks.
        self.ended: list[RunningJob] = []
        self._max_message_size, self._max_jobs = max_message_size, max_jobs
        self._only_job, self._only_launch = only_job, only_launch
        self._has_had_a_rank = self._is_wanted = False
        self._random_bytes = random_bytes
        self._seats: dict[int, tuple[Member, RunningJob | Takeover]] = {}  # by connection
        self._takeovers: dict[bytes, Takeover] = {}  # by attempt
        # Kept while the attempt runs, for a joiner whose stream broke before it heard.
        self._welcomes: dict[int, pb.ToRank] = {}  # by Hello.joiner
        self._expelled = BoundedDict[tuple[bytes, int], str]()  # by attempt and rank: the cause

    @property
    def idle(self) -> bool:
        return self.lobby.is_empty and not (self.attempts or self.watched or self._takeovers)

    @property
    def jobs(self) -> list[RunningJob]:
        """Those that are running."""
        return [*self.attempts.values(), *self.watched.values()]

    @property
    def should_make_way(self) -> bool:
        """Whether an embedded master, whose own ranks have all gone, holds the port that the next job needs."""
        return self._is_wanted and not self._has_ranks

    @property
    def _has_ranks(self) -> bool:
        return bool(self._seats or self.lobby.joiners)

    def greeting(self, epoch: int = 0) -> pb.ToRank:
        return pb.ToRank(greeting=pb.Greeting(max_message_size=self._max_message_size, epoch=epoch))

    # ---- Events ----

    def receive(self, connection: int, source: str, message: pb.FromRank, now: float, by_ticket: bool = False) -> None:
        """`source` is the IP address that the stream comes from. `by_ticket` if it has proved no more than that."""
        try:
            if connection in self._seats:
                member, place = self._seats[connection]
                if isinstance(place, Attempt) and message.HasField("lease"):
                    self._lease(place, member, message.lease, now)
                elif isinstance(place, RunningJob) and message.HasField("timings"):
                    member.heard_at = now
                    place.record_timings(member, message.timings, now)
                elif isinstance(place, RunningJob):
                    place.receive(member, message, now)
            elif connection in self.lobby.joiners:
                self.lobby.receive(connection, message, now)
            elif by_ticket and (refusal := self._check_ticket(message)):
                self._refuse(connection, SendMessage(connection, pb.ToRank(refusal=refusal)), now)
            elif message.HasField("agent"):
                self._receive_from_agent(connection, message.agent, now)
            elif message.HasField("watcher"):
                self._greet_watcher(connection, message.watcher, now)
            elif message.HasField("hello"):
                self._greet(Member(message.hello.rank, message.hello, connection, source), now)
        except _ExpelledError as error:
            self._refuse(connection, refuse(connection, str(error), [error.rank], expelled=True), now)
        except ValueError as error:
            self._refuse(connection, refuse(connection, f"the master refused this process: {error}"), now)

    def dropped(self, connection: int, now: float) -> None:
        self.runs.dropped(connection, now)
        if connection in self.lobby.joiners:
            self.lobby.remove(connection)
        elif connection in self._seats:
            member, place = self._seats.pop(connection)
            if isinstance(place, Takeover):
                del place.waiting[member]
            else:
                place.dropped(member, now)

    def refused(self, source: str, request: pb.AuthRequest, now: float) -> None:
        """A process has failed to prove the secret."""
        if self._refusals.note(request, source, now):
            self.effects.append(LogEvent("access_refused", "", f"a process at {source} does not have the secret"))

    def port_probed(self, attempt: bytes, rank: int, port_state: PortState) -> None:
        if attempt in self.attempts:
            self.attempts[attempt].port_probed(rank, port_state)

    def is_watching(self, watch: WatchPort) -> bool:
        return watch.attempt in self.attempts and self.attempts[watch.attempt].is_watching(watch.rank, watch.port)

    def port_closed(self, watch: WatchPort) -> None:
        if watch.attempt in self.attempts:
            self.attempts[watch.attempt].port_closed(watch.rank, watch.port)

    def tick(self, now: float) -> None:
        for attempt in list(self.attempts.values()):
            attempt.tick(now)
            if attempt.is_deposed:
                text = "too few of its ranks can be reached, so they are to look for another master"
                self.effects.append(LogEvent("master_deposed", attempt.job, text))
                self._let_go(attempt, now)
            elif attempt.is_over(now):
                self._forget(attempt, now)
        self.lobby.tick(now)
        for key, takeover in list(self._takeovers.items()):
            if takeover.is_overdue(now):
                self._send_away(takeover, now)
            if takeover.is_forgotten(now):
                del self._takeovers[key]
        for watched in list(self.watched.values()):
            watched.tick(now)
            if watched.is_over(now):
                self.ended.append(self.watched.pop((watched.job, watched.launch, len(watched.members))))
        self.runs.tick(now)

    # ---- A new stream ----

    def _admit(self, connection: int, hello: pb.Hello) -> bool:
        """Checks a hello. Returns False if an embedded master is about to make way for that job's own."""
        if self._only_job not in (None, hello.job) or self._only_launch not in (None, hello.launch):
            if self._has_ranks:
                raise ValueError("it is the embedded master of another job. Give this job a MASTER_PORT of its own")
            self._is_wanted = self._has_had_a_rank
            self.effects.append(CloseStream(connection))  # it tries again, and finds the port free
            return False
        lowest = 0 if hello.HasField("resume") else ANY_RANK
        ids = max(hello.world_size, hello.resume.view.frontier)
        if not (lowest <= hello.rank < ids <= MAX_WORLD_SIZE and hello.world_size):
            raise ValueError(f"there is no rank {hello.rank} in a world of {hello.world_size}")
        if not (hello.liveness_timeout >= MIN_LIVENESS_TIMEOUT and hello.max_message_size >= MIN_MESSAGE_SIZE):
            raise ValueError("its liveness timeout or message limit is too small")
        self._has_had_a_rank, self._is_wanted = True, False
        return True

    def _check_ticket(self, opening: pb.FromRank) -> pb.Refusal | None:
        """A ticket admits one process as each rank, for as long as the job runs. Others may have read it too."""
        hello = opening.watcher.hello if opening.HasField("watcher") else opening.hello
        if not hello.job or hello.rank < 0:
            return pb.Refusal(reason="the master refused this process: a ticket admits only the ranks of its launch")
        if hello.resume.attempt and opening.HasField("hello"):
            return None  # only a member knows its attempt's id
        for job in self.jobs:
            holder = job.members[hello.rank].hello if hello.rank < len(job.members) else None
            is_free = holder is not None and isinstance(job, WatchedJob) and not holder.process
            is_own = holder is not None and holder.process == hello.process != 0
            if not (is_free or is_own) or (may_be_newcomer(hello) and hello.joiner not in self._welcomes):
                reason = f"this launch's ticket has admitted a rank {hello.rank} already, and its job has not ended"
                return pb.Refusal(reason=reason, is_temporary=True)
        return None

    def _check_room(self) -> None:
        if len(self.lobby.rendezvous) + len(self.jobs) + len(self.runs.by_name) >= self._max_jobs:
            raise ValueError(f"it has {self._max_jobs} jobs, which is its limit. Try later, or raise its --max-jobs")

    def _receive_from_agent(self, connection: int, agent: pb.Agent, now: float) -> None:
        if not self.runs.knows(connection):
            if self._only_job:
                raise ValueError("it is the embedded master of one job, and torchrun needs a meshkit-master")
            if agent.run not in self.runs.by_name:
                self._check_room()
            self.effects.append(SendMessage(connection, self.greeting()))
        self.runs.report(connection, agent, now)

    def _greet_watcher(self, connection: int, watcher: pb.Watcher, now: float) -> None:
        hello = watcher.hello
        if not self._admit(connection, hello):
            return
        if hello.rank < 0 or not watcher.stall_warning > 0:
            raise ValueError("a watcher needs a rank and a stall_warning")
        key = (hello.job, hello.launch, hello.world_size)
        job = self.watched.get(key)
        if job is None:
            self._check_room()
        elif not job.includes(hello, now):
            self.ended.append(job)
            job = None
        if job is None:
            job = self.watched[key] = WatchedJob(watcher, now, self.effects, self._refusals, self.watched.values())
        self._unseat(job.members[hello.rank])
        member = Member(hello.rank, hello, connection)
        job.register(member, now)
        self._seats[connection] = (member, job)
        self.effects.append(SendMessage(connection, self.greeting()))

    def _greet(self, member: Member, now: float) -> None:
        hello, connection = member.hello, member.connection
        assert connection is not None
        if not self._admit(connection, hello):
            return
        if hello.HasField("resume"):
            self._greet_again(member, now)
            return
        member.caught_up = True
        if welcome := self._welcomes.get(hello.joiner):
            attempt = self.attempts[welcome.formed.attempt]
            member.rank = welcome.formed.rank
            member.peer_info = attempt.members[member.rank].peer_info
            hello.slot.CopyFrom(welcome.formed.slot)
            self._seat(member, attempt, now)
            self.effects += [SendMessage(connection, self.greeting()), SendMessage(connection, welcome)]
        elif not (may_be_newcomer(hello) and self._greet_newcomer(member, now)):
            if not self.lobby.rendezvous_of(hello):
                self._check_room()
            self.effects.append(SendMessage(connection, self.greeting()))
            self.lobby.add(member, now)

    def _greet_newcomer(self, member: Member, now: float) -> bool:
        """Deals with a process that belongs to a job which has formed already. Returns False if it is to found one."""
        hello, connection = member.hello, member.connection
        assert connection is not None
        running, ending = self._names.open_to(hello), self._names.ending_of(hello)
        if ending and not (running and hello.was_spare):
            if not ending.has_missed(hello, now):
                running = None
            elif not running:
                self.effects += [
                    SendMessage(connection, self.greeting()),
                    SendMessage(connection, dismissal(hello.job, True)),
                ]
                return True
        if running and running.elastic:
            self.effects.append(SendMessage(connection, self.greeting()))
            running.elastic.spares.add(member, now)
            self._seats[connection] = (member, running)
            return True
        rendezvous = self.lobby.rendezvous_of(hello)
        if hello.was_spare and self._names.has_lost_all(Name.of(hello)):
            self.effects.append(SendMessage(connection, dismissal(hello.job, has_finished=False)))
            return True
        if hello.was_spare or (rendezvous and rendezvous.is_too_late(hello)):
            self.effects.append(CloseStream(connection))  # it comes again, and may then find the job running
            return True
        return False

    # ---- A rank that registers again ----

    def _greet_again(self, member: Member, now: float) -> None:
        hello = member.hello
        member.peer_info = hello.resume.peer_info
        member.peer_info.rank = hello.rank
        if hello.resume.HasField("lease_left"):
            member.leased_until = now + min(hello.resume.lease_left, protocol.LONGEST_LEASE)
        if cause := self._expelled.get((hello.resume.attempt, hello.rank)):
            raise _ExpelledError(hello.rank, stale(hello.rank, cause))
        attempt = self.attempts.get(hello.resume.attempt)
        is_current = attempt is not None and attempt.epoch >= hello.resume.epoch
        if hello.embedded and hello.resume.several_hosts and not is_current:
            self._ask_for_takeover(member, now)
        else:
            self._resume(member, self._attempt_to_resume(hello, now), now)

    def _ask_for_takeover(self, member: Member, now: float) -> None:
        assert member.connection is not None
        hello, key = member.hello, member.hello.resume.attempt
        takeover = self._takeovers.setdefault(key, Takeover(now))
        takeover.add(member, now)
        self._seats[member.connection] = (member, takeover)
        if view := takeover.view_with_majority():
            if key in self.attempts:  # of an earlier epoch, so its ranks have had another master since
                self._let_go(self.attempts[key], now)
            founding = max((other.hello for other in takeover.waiting), key=lambda each: each.resume.epoch)
            self._attempt_to_resume(founding, now).views.adopt(view, now)
            del self._takeovers[key]
            for other in takeover.waiting:
                assert other.connection is not None
                del self._seats[other.connection]
                self.receive(other.connection, other.source, pb.FromRank(hello=other.hello), now)
        elif hello.resume.peeks:
            self._refuse(member.connection, CloseStream(member.connection), now)

    def _attempt_to_resume(self, hello: pb.Hello, now: float) -> Attempt:
        key = hello.resume.attempt
        if key not in self.attempts:
            if self._names.has_started_anew(hello):
                if (hello.steps and protocol.needs_lease(hello)) or self._names.has_lost_its_name(hello):
                    raise _ExpelledError(hello.rank, started_anew(hello.job))
                raise ValueError(started_anew(hello.job))  # it goes on without a master
            self.attempts[key] = Attempt(hello, False, now, self.effects, self._random_bytes)
            text = f"attempt {hello.resume.number} is registering again"
            self.effects.append(LogEvent("attempt_resumed", hello.job, text))
        if self.attempts[key].launch_size != hello.world_size:
            raise ValueError("its world size is not its attempt's")
        return self.attempts[key]

    def _resume(self, member: Member, attempt: Attempt, now: float) -> None:
        assert member.connection is not None
        hello = member.hello
        if hello.steps:
            attempt.begin_steps()
        if not attempt.views.adopt(hello.resume.view, now):
            self._let_go(attempt, now)  # the ranks that came first were stale
            self.receive(member.connection, member.source, pb.FromRank(hello=hello), now)
            return
        if attempt.views.is_stale(member.rank, hello.resume.view):
            known = attempt.members[member.rank].departure if member.rank < len(attempt.members) else None
            cause = known.cause if known else "was not in the job's last view"
            raise _ExpelledError(member.rank, stale(member.rank, cause))
        attempt.check_ranks(one=member.rank)
        self._seat(member, attempt, now)
        self.effects.append(SendMessage(member.connection, self.greeting(attempt.epoch)))
        if attempt.elastic:
            attempt.elastic.catch_up(member)

    # ---- Attempts and their seats ----

    def _form(self, rendezvous: Rendezvous, now: float) -> None:
        roster, key = rendezvous.roster(), self._random_bytes(16)
        hellos = [member.hello for member in roster]
        follows_a_loss = self._names.has_lost_all(Name.of(rendezvous))
        number = self._names.note_formed(Name.of(rendezvous), key)
        founding = pb.Hello(
            job=rendezvous.job,
            is_named=rendezvous.is_named,
            world_size=len(roster),
            liveness_timeout=max(hello.liveness_timeout for hello in hellos),
            steps=all(hello.steps for hello in hellos),
            embedded=any(hello.embedded for hello in hellos),
            resume=pb.Resume(
                attempt=key,
                number=number,
                launch=rendezvous.launch,
                several_hosts=rendezvous.several_hosts,
            ),
        )
        attempt = self.attempts[key] = Attempt(founding, True, now, self.effects, self._random_bytes)
        attempt.joiners = [hello.joiner for hello in hellos]
        self.effects.append(
            LogEvent("attempt_formed", attempt.job, f"attempt {number} formed, with {len(roster)} ranks")
        )
        limit = min(self._max_message_size, *(hello.max_message_size for hello in hellos))
        for member in roster:
            assert member.connection is not None
            peers = [roster[rank].peer_info for rank in protocol.neighbours(member.rank, len(roster))]
            self._welcomes[member.hello.joiner] = welcome = pb.ToRank(formed=attempt.welcome(member, limit, peers))
            welcome.formed.follows_a_loss = follows_a_loss
            self._seat(member, attempt, now)
            self.effects.append(SendMessage(member.connection, welcome))

    def _lease(self, attempt: Attempt, member: Member, request: pb.Lease, now: float) -> None:
        if not attempt.elastic or member in attempt.elastic.spares:
            raise ValueError("only a member under steps() has a lease")
        member.heard_at = now
        self._names.lease(attempt, member, request, now)

    def _seat(self, member: Member, attempt: Attempt, now: float) -> None:
        assert member.connection is not None
        before = attempt.members[member.rank]
        if before.departure:
            raise _ExpelledError(member.rank, stale(member.rank, before.departure.cause))
        self._unseat(before)
        attempt.register(member, now)
        self._seats[member.connection] = (member, attempt)

    def _unseat(self, before: Member) -> None:
        if before.connection is not None:  # a stream whose end has not been noticed yet
            del self._seats[before.connection]
            self.effects.append(refuse(before.connection, "the rank has opened a newer stream"))

    def _refuse(self, connection: int, how: SendMessage | CloseStream, now: float) -> None:
        self.effects.append(how)
        self.dropped(connection, now)

    def _send_away(self, place: RunningJob | Takeover, now: float) -> None:
        for connection in [connection for connection, seat in self._seats.items() if seat[1] is place]:
            self._refuse(connection, CloseStream(connection), now)

    def _let_go(self, attempt: Attempt, now: float) -> None:
        """Forgets an attempt that may go on elsewhere."""
        self._remove(attempt, now)
        attempt.snapshot = None

    def _forget(self, attempt: Attempt, now: float) -> None:
        """Forgets an attempt that is over."""
        if attempt.elastic:
            attempt.elastic.spares.dismiss()
        self._names.note_over(attempt)
        self._remove(attempt, now)
        self.effects.append(LogEvent("attempt_over", attempt.job, f"attempt {attempt.number} is over"))
        for rank, member in enumerate(attempt.members):
            if member.departure and member.departure.kind in protocol.LOSSES:
                self._expelled.remember((attempt.key, rank), member.departure.cause)

    def _remove(self, attempt: Attempt, now: float) -> None:
        self._send_away(attempt, now)
        self.ended.append(self.attempts.pop(attempt.key))
        for joiner in attempt.joiners:
            self._welcomes.pop(joiner, None)
