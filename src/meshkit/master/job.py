"""What a formed attempt and a watched job have in common: members, hangs, and a first failure."""

from __future__ import annotations

import abc
import itertools
import math
from typing import NamedTuple

from meshkit.master.departures import TimedDeparture
from meshkit.master.effects import Effect, LogEvent, PortState, SendMessage
from meshkit.master.member import RECONNECT_GRACE, RETIRED, Member
from meshkit.master.survey import Survey
from meshkit.master.wording import describe_departure
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.analysis.stragglers import WaitingAccount

MOST_HANGS = 4
# A process's sockets all close at once, so a peer's complaint may get here just before the end of its stream.
_HEAD_START = 0.1
# For how many seconds what a running rank has said of itself is taken to hold.
_STAYS_TRUE = 0.5
_ids = itertools.count(1)


class Hang(NamedTuple):
    text: str
    # The ranks that are at fault, if any are.
    awaited: list[int]


class FailureSnapshot(NamedTuple):
    """How things stood just before the first sign of failure. A moment later nobody waits any more."""

    hangs: list[Hang]
    waits: dict[int, pb.Wait]  # by rank

    @property
    def awaited(self) -> list[int]:
        return sorted({rank for hang in self.hangs for rank in hang.awaited})


class RunningJob(abc.ABC):
    def __init__(self, job: str, stage: str, size: int, liveness: float, effects: list[Effect]) -> None:
        self.job, self.stage, self.liveness = job, stage, liveness
        self.members = [Member(rank) for rank in range(size)]
        self.connected = 0
        self.snapshot: FailureSnapshot | None = None
        self.effects = effects
        self._survey = Survey(self.members, self.send)
        self.id = next(_ids)
        self.account = WaitingAccount()

    @abc.abstractmethod
    def receive(self, member: Member, message: pb.FromRank, now: float) -> None:
        """Raises ValueError for a message that no rank would send."""

    @abc.abstractmethod
    def dropped(self, member: Member, now: float) -> None: ...

    @abc.abstractmethod
    def hangs(self, now: float) -> list[Hang]:
        """At most MOST_HANGS, and the most telling first."""

    @abc.abstractmethod
    def failures(self) -> list[TimedDeparture]:
        """The departures in bad order that the job has not got over."""

    @property
    def listed(self) -> list[Member]:
        """The members, less those that an elastic job has left behind."""
        return [member for member in self.members if member is not RETIRED]

    @property
    def owner(self) -> str:
        return next((member.hello.user for member in self.members if member.hello.user), "")

    @property
    def is_troubled(self) -> bool:
        return bool(self.snapshot) or any(member.wait for member in self.members)

    @property
    def may_recover(self) -> bool:
        """Whether a failure is so far only a reason to regroup."""
        return False

    def record_timings(self, member: Member, timings: pb.Timings, now: float) -> None:
        """Raises ValueError for timings that no rank would send."""
        if self.members[member.rank : member.rank + 1] != [member]:
            raise ValueError("only a member has timings")
        self.account.add(member.rank, timings, now)
        if self.account.is_check_due(now) and (waiting := self.account.chronic_straggler(self.members, now)):
            text = waiting.describe(self.members)
            self.effects.append(LogEvent("straggler_found", self.job, text))
            self.send(next((m for m in self.members if m.is_active), member), pb.ToRank(warning=text))

    def take_snapshot(self, now: float) -> None:
        if self.snapshot is None:
            self._forget_outdated_states(now)
            self.snapshot = FailureSnapshot(
                self.hangs(now), {member.rank: member.wait for member in self.members if member.wait}
            )
            self._survey.want(now)

    def vanished(self, now: float) -> list[Member]:
        """The ranks whose streams have ended without a goodbye, and that do not seem about to come back."""
        is_sure = not self.connected or any(item.departure.secondary for item in self.failures())
        return [
            member
            for member in self.members
            if member.connection is None and not member.departure and member.port_state is not PortState.OPEN
            if -math.inf < member.dropped_at <= (now if is_sure else now - RECONNECT_GRACE)
        ]

    def first_failure(self, now: float) -> TimedDeparture | None:
        exits = self.failures()
        if not all(item.departure.secondary for item in exits):
            exits = [item for item in exits if not item.departure.secondary]
        if gone := min(self.vanished(now), key=lambda member: member.dropped_at, default=None):
            exits = [*exits, TimedDeparture(gone.dropped_at, gone.loss(self.liveness).of(gone.rank))]
        return min(exits, key=lambda item: item.at + _HEAD_START * item.departure.secondary, default=None)

    def root_cause(self) -> Hang | None:
        """A failure that the job seemed to have got over, and that has ended it after all."""
        return None

    def explain(self, failure: pb.Departure) -> Hang:
        """What the first failure comes down to."""
        return Hang(describe_departure(failure, self.members), list(failure.blamed))

    def _forget_outdated_states(self, now: float) -> None:
        """What a rank told before this trouble began would pass for its last call and its last stack."""
        began = min((member.waiting_since for member in self.members if member.wait), default=now)
        for member in self.members:
            if not (member.wait or member.departure) and member.answered_at < began - _STAYS_TRUE:
                member.rank_state = None

    def _forget_false_alarm(self) -> None:
        """For when every rank whose stream had ended is back."""
        if self.snapshot and not self.failures():
            self.snapshot = None

    def send(self, member: Member, message: pb.ToRank) -> None:
        if member.connection is not None:
            self.effects.append(SendMessage(member.connection, message))
