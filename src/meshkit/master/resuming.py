"""Takes back the ranks of a formed job whose streams have ended. It does no I/O.

The master stores nothing about members. A rank that comes back says in its hello which attempt it belongs to and which
view it last knew, so a master that has restarted rebuilds the attempt from its ranks.

An embedded master of a job on several hosts may be one of several that ranks have started after the first one died
(see `client/failover.py`). So it greets nobody until more than half of the job's last view waits at it.
"""

from __future__ import annotations

from collections.abc import Callable

from meshkit import protocol
from meshkit.master.attempt import TAKEOVER_TIMEOUT, Attempt
from meshkit.master.effects import CloseStream, Effect, LogEvent
from meshkit.master.member import Member
from meshkit.master.names import describe_restart
from meshkit.master.registry import ExpelledError, JobRegistry
from meshkit.master.view_history import follows, recency
from meshkit.master.wording import describe_expulsion
from meshkit.v1 import master_pb2 as pb

# A takeover is remembered for this long after its last rank came, which keeps the master's process alive.
_TAKEOVER_MEMORY = 5.0


class _Takeover:
    """The ranks that wait for this embedded master to take their attempt over."""

    def __init__(self) -> None:
        self.waiting: dict[int, Member] = {}  # by connection
        self.first_came_at = self.last_came_at = 0.0

    def add(self, connection: int, member: Member, now: float) -> None:
        if not self.waiting:
            self.first_came_at = now
        self.last_came_at = now
        self.waiting[connection] = member

    def view_with_majority(self) -> pb.NextView | None:
        """Returns the latest view that any of the ranks knows, if more than half of its members are here."""
        members = self.waiting.values()
        view = max((member.hello.resume.view for member in members), key=recency)
        present = {member.rank for member in members if follows(member.rank, member.hello.resume.view, view)}
        return view if 2 * len(present) > len(protocol.RankSet(view.survivors)) else None


class Resumer:
    """Handles each Hello that has a `resume`."""

    def __init__(self, registry: JobRegistry, effects: list[Effect], retry: Callable[[Member, float], None]) -> None:
        """`retry` hands a member's hello to the master again, as if its stream had just opened."""
        self._registry = registry
        self._effects = effects
        self._retry = retry
        self._takeovers: dict[bytes, _Takeover] = {}  # by attempt

    @property
    def is_idle(self) -> bool:
        return not self._takeovers

    @property
    def has_ranks(self) -> bool:
        return any(takeover.waiting for takeover in self._takeovers.values())

    def holds(self, connection: int) -> bool:
        """Whether the stream's rank is waiting for a majority."""
        if not self._takeovers:  # as nearly always, and this is asked of every hello
            return False
        return any(connection in takeover.waiting for takeover in self._takeovers.values())

    def on_hello(self, member: Member, now: float) -> None:
        """Raises ExpelledError if the job has given the rank up, and ValueError if it must do without this master."""
        hello, resume = member.hello, member.hello.resume
        member.peer_info = resume.peer_info
        member.peer_info.rank = hello.rank
        if resume.HasField("lease_left"):
            member.leased_until = now + min(resume.lease_left, protocol.LONGEST_LEASE)
        if cause := self._registry.expelled.get((resume.attempt, hello.rank)):
            raise ExpelledError(hello.rank, describe_expulsion(hello.rank, cause))
        attempt = self._registry.attempts.get(resume.attempt)
        is_current = attempt is not None and attempt.epoch >= resume.epoch
        if hello.embedded and resume.several_hosts and not is_current:
            self._await_majority(member, now)
        else:
            self._resume(member, self._find_or_rebuild(hello, now), now)

    def dropped(self, connection: int) -> None:
        for takeover in self._takeovers.values():
            takeover.waiting.pop(connection, None)

    def tick(self, now: float) -> None:
        for key, takeover in list(self._takeovers.items()):
            if now > takeover.first_came_at + TAKEOVER_TIMEOUT:
                # They are sent away together to look elsewhere, and so they come back together too.
                self._effects.extend(map(CloseStream, takeover.waiting))
                takeover.waiting.clear()
            if not takeover.waiting and now > takeover.last_came_at + _TAKEOVER_MEMORY:
                del self._takeovers[key]

    def _await_majority(self, member: Member, now: float) -> None:
        assert member.connection is not None
        key = member.hello.resume.attempt
        takeover = self._takeovers.setdefault(key, _Takeover())
        takeover.add(member.connection, member, now)
        if view := takeover.view_with_majority():
            # An attempt that is known here is of an earlier epoch, so its ranks have had another master since.
            if outdated := self._registry.attempts.get(key):
                self._registry.release(outdated, now)
            latest = max((other.hello for other in takeover.waiting.values()), key=lambda hello: hello.resume.epoch)
            self._find_or_rebuild(latest, now).views.adopt(view, now)
            del self._takeovers[key]
            for other in takeover.waiting.values():
                self._retry(other, now)
        elif member.hello.resume.no_wait:
            self._effects.append(CloseStream(member.connection))
            self.dropped(member.connection)

    def _find_or_rebuild(self, hello: pb.Hello, now: float) -> Attempt:
        names = self._registry.names
        attempt = self._registry.attempts.get(hello.resume.attempt)
        if attempt is None:
            if names.has_started_anew(hello):
                if (hello.steps and protocol.needs_lease(hello)) or names.has_lost_its_name(hello):
                    raise ExpelledError(hello.rank, describe_restart(hello.job))
                raise ValueError(describe_restart(hello.job))  # it goes on without a master
            attempt = self._registry.add_attempt(hello, is_own=False, now=now)
            text = f"attempt {attempt.number} is registering again"
            self._effects.append(LogEvent("attempt_resumed", hello.job, text))
        if attempt.launch_size != hello.world_size:
            raise ValueError("its world size is not its attempt's")
        return attempt

    def _resume(self, member: Member, attempt: Attempt, now: float) -> None:
        assert member.connection is not None
        view = member.hello.resume.view
        if member.hello.steps:
            attempt.begin_steps()
        if not attempt.views.adopt(view, now):
            self._registry.release(attempt, now)  # the ranks that came first were stale
            self._retry(member, now)
            return
        if attempt.views.is_stale(member.rank, view):
            known = attempt.members[member.rank].departure if member.rank < len(attempt.members) else None
            cause = known.cause if known else "was not in the job's last view"
            raise ExpelledError(member.rank, describe_expulsion(member.rank, cause))
        attempt.check_ranks(one=member.rank)
        self._registry.register(member, attempt, now)
        self._registry.greet(member.connection, attempt.epoch)
        if attempt.elastic:
            attempt.elastic.catch_up(member)
