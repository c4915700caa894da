"""The base class of the two kinds of running job: an attempt, and a job whose torch calls are watched."""

from __future__ import annotations

import abc
import itertools
import math
from typing import NamedTuple

from meshkit.master.departures import TimedDeparture
from meshkit.master.effects import Effect, LogEvent, PortState, SendMessage
from meshkit.master.member import RECONNECT_GRACE, RETIRED, Member
from meshkit.master.surveys import Survey, Surveys
from meshkit.master.wording import describe_departure, describe_failure, describe_member
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.analysis.stragglers import WaitingAccount

MOST_HANGS = 4
# A process's sockets all close at once, so a peer's complaint may get here just before the end of its stream.
_HEAD_START = 0.1
# The seconds for which a running rank's answer to a survey counts as current.
_ANSWER_LIFETIME = 0.5
# A launcher that stops a job because a rank has failed does so within this many seconds.
_LAUNCHERS_GRACE = 10.0
_ids = itertools.count(1)


class Hang(NamedTuple):
    """An explanation of a stall or a failure, for people."""

    text: str
    # The ranks that are at fault, if any are.
    awaited: list[int]


class FailureSnapshot(NamedTuple):
    """Who was waiting for whom just before the first sign of failure. A moment later nobody waits any more."""

    hangs: list[Hang]
    waits: dict[int, pb.Wait]  # by rank

    @property
    def awaited(self) -> list[int]:
        return sorted({rank for hang in self.hangs for rank in hang.awaited})


class RunningJob(abc.ABC):
    """A job's members and what status and reports need of it: its hangs, its first failure, and its timings."""

    def __init__(self, job: str, stage: str, size: int, liveness: float, effects: list[Effect]) -> None:
        self.job = job
        self.stage = stage
        self.liveness = liveness
        self.members = [Member(rank) for rank in range(size)]
        # The number of members that have a stream.
        self.connected = 0
        self.snapshot: FailureSnapshot | None = None
        self.effects = effects
        self.surveys = Surveys(self.members, self.send)
        self.id = next(_ids)
        self.account = WaitingAccount()
        # The time and the explanation of a rank's failure that no newcomer has made up for.
        self._recent_loss: tuple[float, Hang] | None = None

    @abc.abstractmethod
    def register(self, member: Member, now: float) -> None:
        """Takes in a rank's new stream, in place of any earlier one."""

    @abc.abstractmethod
    def receive(self, member: Member, message: pb.FromRank, now: float) -> None:
        """Takes a message from a member. Raises ValueError for one that no rank would send."""

    @abc.abstractmethod
    def dropped(self, member: Member, now: float) -> None:
        """Notes that a member's stream has ended."""

    @abc.abstractmethod
    def survey_for_status(self, now: float) -> Survey:
        """Asks all members where they are, for `meshkit status` and the page."""

    @abc.abstractmethod
    def hangs(self, now: float) -> list[Hang]:
        """Explains the job's stalls: at most MOST_HANGS, with the most telling first."""

    @abc.abstractmethod
    def failures(self) -> list[TimedDeparture]:
        """Returns the departures, other than by finishing, from which the job has not recovered."""

    @property
    def listed(self) -> list[Member]:
        """The members, less those that an elastic job has left behind."""
        return [member for member in self.members if member is not RETIRED]

    @property
    def in_view(self) -> list[Member]:
        """The members that the job has not gone on without."""
        return self.members

    @property
    def owner(self) -> str:
        """The Unix user of its first rank."""
        return next((member.hello.user for member in self.members if member.hello.user), "")

    @property
    def is_troubled(self) -> bool:
        """Whether a rank waits, or has shown a sign of failure."""
        return bool(self.snapshot) or any(member.wait for member in self.members)

    @property
    def may_recover(self) -> bool:
        """Whether a failure is so far only a reason to regroup."""
        return False

    def record_timings(self, member: Member, timings: pb.Timings, now: float) -> None:
        """Adds a rank's timings to the account, and warns of a lasting straggler. Raises ValueError for bad ones."""
        if member.departure:  # it has left the loop of steps(), and keeps its stream to say how its script ends
            return
        if not (0 <= member.rank < len(self.members) and self.members[member.rank] is member):
            raise ValueError("only a member has timings")
        self.account.add(member.rank, timings, now)
        if waiting := self.account.straggler_to_warn_of(self.members, now):
            text = waiting.describe(self.members)
            self.effects.append(LogEvent("straggler_found", self.job, text))
            lowest = next((other for other in self.members if other.is_active), member)
            self.send(lowest, pb.ToRank(warning=text))

    def take_snapshot(self, now: float) -> None:
        """Notes who is waiting for whom, unless an earlier sign of failure has done so."""
        if self.snapshot is None:
            self._forget_outdated_states(now)
            self.snapshot = FailureSnapshot(
                self.hangs(now), {member.rank: member.wait for member in self.members if member.wait}
            )
            self.surveys.schedule_refresh(now)

    def vanished(self, now: float) -> list[Member]:
        """Returns the ranks whose streams have ended without a goodbye, and that do not seem about to come back."""
        is_certain = not self.connected or any(item.departure.secondary for item in self.failures())
        dropped_by = now if is_certain else now - RECONNECT_GRACE
        absent = [member for member in self.members if member.connection is None and not member.departure]
        return [m for m in absent if m.port_state is not PortState.OPEN and -math.inf < m.dropped_at <= dropped_by]

    def first_failure(self, now: float) -> TimedDeparture | None:
        """Returns the earliest failure, where one that is merely another rank's fault counts last."""
        failures = self.failures()
        candidates = [item for item in failures if not item.departure.secondary] or list(failures)
        if gone := min(self.vanished(now), key=lambda member: member.dropped_at, default=None):
            candidates.append(TimedDeparture(gone.dropped_at, gone.loss(self.liveness).of(gone.rank)))
        return min(candidates, key=_adjusted_time, default=None)

    def note_loss(self, member: Member, departure: pb.Departure, at: float) -> None:
        """Remembers a rank's failure beyond the next view. Of several in quick succession, the first counts."""
        if self._recent_loss is None or at > self._recent_loss[0] + _LAUNCHERS_GRACE:
            self._recent_loss = at, Hang(describe_failure(member, departure), [member.rank])

    def forget_loss(self) -> None:
        self._recent_loss = None

    def loss_shortly_before(self, time: float) -> Hang | None:
        """Returns the failure for which a launcher may have stopped the job at that time."""
        if self._recent_loss and 0 < time - self._recent_loss[0] <= _LAUNCHERS_GRACE:
            return self._recent_loss[1]
        return None

    def describe(self, member: Member) -> str:
        """Says where a rank is, or what has become of it."""
        return describe_member(member)

    def root_cause(self) -> Hang | None:
        """Returns a failure from which the job seemed to have recovered, and which has ended it after all."""
        return None

    def explain(self, failure: pb.Departure) -> Hang:
        """Returns what a failure comes down to, and who is at fault."""
        return Hang(describe_departure(failure, self.members), list(failure.blamed))

    def _forget_outdated_states(self, now: float) -> None:
        """Drops the answers from before this trouble, which would pass for a rank's last call and stack."""
        began = min((member.waiting_since for member in self.members if member.wait), default=now)
        for member in self.members:
            if not (member.wait or member.departure) and member.answered_at < began - _ANSWER_LIFETIME:
                member.rank_state = None

    def _discard_needless_snapshot(self) -> None:
        """Drops the snapshot if nothing has failed. It is called once every absent rank is back."""
        if self.snapshot and not self.failures():
            self.snapshot = None

    def send(self, member: Member, message: pb.ToRank) -> None:
        if member.connection is not None:
            self.effects.append(SendMessage(member.connection, message))


def _adjusted_time(item: TimedDeparture) -> float:
    return item.at + _HEAD_START if item.departure.secondary else item.at
