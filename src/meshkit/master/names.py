"""Who holds a job's name, and who may commit steps under it. These rules keep a job from forking.

1. An attempt holds its name until it is over, which is only once its last lease has run out.
2. No other processes form a job under a name that is held. They wait, or fail once the holder has shown that it lives.
3. Of the attempts under one name, one has leases. When it gets its first, any other under steps() is stale.
4. A master that has just started does not know the leases of the one before. For the length of one lease it forms no
   job of processes that could be replacements, and it renews only leases that have not run out.

So at any moment the ranks of at most one attempt hold leases for a name, whatever becomes of networks and masters.
That needs no common time, but only clocks that run at about the same rate.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from meshkit import protocol
from meshkit.master.attempt import Attempt
from meshkit.master.bounded_dict import BoundedDict
from meshkit.master.member import RECONNECT_GRACE, Loss, Member
from meshkit.master.rendezvous import Rendezvous
from meshkit.master.spares import Completion
from meshkit.text import format_duration, printable
from meshkit.v1 import master_pb2 as pb

SUPERSEDED = Loss(pb.Departure.STOPPED, "belongs to an attempt that another has replaced under the job's name")
# In seconds. A job that has lost a rank may be about to end, and the process be the first of the next launch.
_TIME_TO_END = 5.0


class JobName(NamedTuple):
    """What makes processes one job: the name that the user chose, or else their launch."""

    job: str
    launch: str

    @classmethod
    def of(cls, holder: pb.Hello | Attempt | Rendezvous) -> JobName:
        return cls(holder.job, "" if holder.is_named else holder.launch)


class Obstacle(NamedTuple):
    """Why a full set of ranks cannot form a job. Unless it is final, they wait."""

    text: str
    is_final: bool = False


class Names:
    """Applies those rules to one master's attempts."""

    def __init__(self, attempts: Mapping[bytes, Attempt], liveness_timeout: float, may_have_predecessor: bool) -> None:
        """`attempts` is the master's own table, and `liveness_timeout` its own setting. Its clock starts at 0."""
        self._attempts = attempts
        self._liveness_timeout = liveness_timeout
        self._may_have_predecessor = may_have_predecessor
        # By name: the key and the number of the last attempt that was formed or leased here.
        self._latest = BoundedDict[JobName, tuple[bytes, int]]()
        # For a name whose last attempt ran under steps(): how that finished, or None if it lost all its ranks.
        self._completions = BoundedDict[JobName, Completion | None]()
        # The keys of the attempts under a chosen name that were over here.
        self._over = BoundedDict[bytes, None]()

    # ---- Newcomers ----

    def open_to(self, hello: pb.Hello) -> Attempt | None:
        """Returns the running attempt that a process would enter, if its first call were steps()."""
        if not protocol.is_identified(hello) or self.has_left(hello):
            return None
        for attempt in self._under(JobName.of(hello)):
            if attempt.elastic and hello.launch in ("", attempt.launch) and _living(attempt):
                return attempt
        return None

    def has_left(self, hello: pb.Hello) -> bool:
        """Whether a process has been a member of the attempt that is running under its name.

        It may not enter that again. Its script has gone on, perhaps to the next trial of a sweep, and would add that
        one's data to this one's steps.
        """
        return any(
            attempt.key in hello.earlier_attempts and _living(attempt) for attempt in self._under(JobName.of(hello))
        )

    def shuts_out(self, rendezvous: Rendezvous, now: float) -> bool:
        """Returns whether these joiners can never form a job.

        They have made a call before steps(), so they cannot be spares, and the ranks that they wait for are in the
        running job.
        """
        running = self.open_to(rendezvous.first.hello)
        if not (running and running.elastic) or running.elastic.completion or rendezvous.may_be_newcomers:
            return False
        members = _living(running)
        # The job's own processes, or their children, may be making a second group.
        joiners = [member.hello for member in rendezvous.joiners.values()]
        shares_a_process = {m.hello.process for m in members} & {hello.process for hello in joiners}
        shares_a_rank = {m.hello.rank for m in members if m.hello.rank >= 0} & {hello.rank for hello in joiners}
        if shares_a_process or shares_a_rank:
            return False
        running.ping(now)
        return any(member.heard_at > rendezvous.first.registered_at + _TIME_TO_END for member in members)

    def completion_of(self, hello: pb.Hello) -> Completion | None:
        """Returns how the last attempt under a process's name has finished, or has begun to."""
        if not protocol.is_identified(hello):
            return None
        if attempts := self._under(JobName.of(hello)):
            return attempts[0].elastic.completion if attempts[0].elastic else None
        return self._completions.get(JobName.of(hello))

    # ---- Starting anew ----

    def obstacle(self, rendezvous: Rendezvous, now: float) -> Obstacle | None:
        """Returns what keeps a full rendezvous from forming, by rules 2 and 4."""
        for attempt in self._under(JobName.of(rendezvous)):
            is_exclusive = attempt.is_named or not attempt.launch or attempt.leased_until() > -math.inf
            if is_exclusive and (obstacle := _held_by(attempt, rendezvous, now)):
                return obstacle
        first = rendezvous.first.hello
        if not self._may_have_been_leased(first):
            return None
        # A job that is running and in reach comes back at once, and must not find its name taken.
        wait = RECONNECT_GRACE if first.is_named else 0.0
        # Those that come from init() wait for their first lease instead, should they ever call steps().
        if rendezvous.may_be_newcomers and not first.is_from_init:
            wait = self._earlier_leases_end(first)
        return Obstacle(_just_started(wait - now)) if now < wait else None

    def has_lost_all(self, name: JobName) -> bool:
        """Whether the last attempt under a name ran under steps(), and did not finish."""
        if attempts := self._under(name):
            return attempts[0].elastic is not None and attempts[0].elastic.completion is None
        return name in self._completions and self._completions[name] is None

    def note_formed(self, name: JobName, key: bytes) -> int:
        """Records a new attempt under a name, and returns its number."""
        number = self._latest.get(name, (b"", 0))[1] + 1
        self._latest.remember(name, (key, number))
        self._completions.pop(name, None)
        return number

    def note_over(self, attempt: Attempt) -> None:
        name = JobName.of(attempt)
        if attempt.is_named:
            self._over.remember(attempt.key, None)
        if attempt.elastic and self._is_latest(name, attempt.key):
            self._completions.remember(name, attempt.elastic.completion)

    def has_started_anew(self, hello: pb.Hello) -> bool:
        """Whether a rank that comes back belongs to an attempt that a later one has replaced."""
        # While its lease lasts, no later one can have committed a step.
        return not self._is_latest(JobName.of(hello), hello.resume.attempt) and hello.resume.lease_left <= 0

    def has_lost_its_name(self, hello: pb.Hello) -> bool:
        """Whether this master has seen the rank's attempt end. One that it has never seen may still hold the name."""
        return hello.resume.attempt in self._over

    # ---- Leases ----

    def grant_lease(self, attempt: Attempt, member: Member, request: pb.Lease, now: float) -> None:
        """Answers a member's request for a lease, by rules 3 and 4."""
        if member.departure:
            return
        answer = pb.Lease(asked_at=request.asked_at)
        if not attempt.is_leased:
            has_kept_lease = any(other.hello.resume.lease_left > 0 for other in attempt.in_view)
            wait = self._earlier_leases_end(member.hello) - now
            if wait > 0 and self._may_have_been_leased(member.hello) and not has_kept_lease:
                answer.reason = _just_started(wait)
                attempt.send(member, pb.ToRank(lease=answer))
                return
            self._choose_holder(attempt, now)
        if attempt.is_leased:
            answer.seconds = min(protocol.LONGEST_LEASE, self._liveness_timeout, member.hello.liveness_timeout)
            member.leased_until = now + answer.seconds
            attempt.send(member, pb.ToRank(lease=answer))

    def _choose_holder(self, asker: Attempt, now: float) -> None:
        """Gives a name's leases to the attempt that has had them last, and stops the others."""
        name = JobName.of(asker)
        processes = {member.hello.process for member in asker.in_view}
        others = [attempt for attempt in self._under(name) if attempt.elastic and attempt is not asker]
        # A process is in one loop at a time, so an attempt is over whose members have all come to this one.
        rivals = [asker, *(attempt for attempt in others if _living(attempt, but=processes))]
        holder = max(rivals, key=lambda attempt: (attempt.is_leased, attempt.leased_until()))
        holder.is_leased = True
        self._latest.remember(name, (holder.key, holder.number))
        for attempt in rivals:
            if attempt is not holder:
                for member in attempt.in_view:
                    attempt.lose(member, SUPERSEDED, now, describe_restart(attempt.job))

    def _may_have_been_leased(self, hello: pb.Hello) -> bool:
        """Whether an earlier master may have given other processes a lease for a process's name."""
        return self._may_have_predecessor and protocol.needs_lease(hello) and not hello.is_self_contained

    def _earlier_leases_end(self, hello: pb.Hello) -> float:
        """Returns when an earlier master's leases for a process's job have run out, on this master's clock."""
        return min(protocol.LONGEST_LEASE, max(self._liveness_timeout, hello.liveness_timeout))

    def _under(self, name: JobName) -> list[Attempt]:
        """Returns the attempts with a name, the newest first."""
        return [attempt for attempt in reversed(list(self._attempts.values())) if JobName.of(attempt) == name]

    def _is_latest(self, name: JobName, key: bytes) -> bool:
        return self._latest.get(name, (key, 0))[0] == key


def describe_restart(job: str) -> str:
    return f"job '{printable(job)}' has started anew while this rank was out of touch, so this one must not go on"


def _just_started(seconds: float) -> str:
    return (
        "the master has just started, and a job of this name may be running under a lease of the one before. "
        f"That runs out in {format_duration(seconds)}"
    )


def _living(attempt: Attempt, but: Collection[int] = ()) -> list[Member]:
    """Returns the members that are not known to have left, except those in the processes `but`."""
    return [member for member in attempt.in_view if not member.departure and member.hello.process not in but]


def _held_by(attempt: Attempt, rendezvous: Rendezvous, now: float) -> Obstacle | None:
    """Returns why an attempt stands in the way of a new one under its name. Its own processes may make a second."""
    processes = {joiner.hello.process for joiner in rendezvous.joiners.values()}
    others = _living(attempt, but=processes if protocol.is_identified(rendezvous.first.hello) else ())
    job = printable(attempt.job)
    if not others:
        if _living(attempt) or now >= attempt.leased_until():
            return None
        left = format_duration(attempt.leased_until() - now)
        return Obstacle(f"a lost rank of the last job called '{job}' may still commit: its lease runs out in {left}")
    witness = max(others, key=lambda member: (member.is_active, member.heard_at))
    holder = f"rank {witness.rank} is {witness.process}"
    if attempt.launch:
        holder += f", from the launch {printable(attempt.launch, 200)}"
    # A job that has begun to end or to fail may free the name by itself.
    is_whole = all(member.is_active for member in attempt.in_view)
    if not (is_whole and witness.heard_at > rendezvous.full_at + RECONNECT_GRACE):
        attempt.ping(now)
        return Obstacle(f"the last job called '{job}' has not ended, or does not answer ({holder})")
    if attempt.is_named:
        text = f"a job called '{job}' is running already ({holder}). Give this launch another MESHKIT_JOB"
    else:
        text = (
            f"another job without a name is running on this master ({holder}). "
            "Name this one with MESHKIT_JOB or job=, the same on all its ranks"
        )
    return Obstacle(text, is_final=True)
