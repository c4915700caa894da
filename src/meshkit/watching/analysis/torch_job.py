"""A job whose ranks make torch's own calls, and have a watcher each. The master explains it, and never ends it.

There is no rendezvous, since the rank that never comes may be the very one to name. A watcher that finds a restarted
master tells it its wait again.

1. A rank whose call has stood for a second reports its group, its number and the group's members.
2. The master surveys all ranks. Each answers with its stack, and its last few calls in each group.
3. At `stall_warning` it surveys them again, and one waiting rank is given the text from `hangs` to print.

If all ranks are stuck outside their calls, none waits for another. That draws a warning only if each is blocked in one
fetch from a DataLoader, since anything else may be work.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from meshkit.master import wording
from meshkit.master.admission import Refusals
from meshkit.master.departures import TimedDeparture
from meshkit.master.effects import Effect, LogEvent, PortState
from meshkit.master.job import Hang, RunningJob
from meshkit.master.member import RECONNECT_GRACE, Member
from meshkit.master.surveys import Survey
from meshkit.protocol import LOSSES, RankSet
from meshkit.text import format_duration, indented, name_ranks, next_warning_after, printable
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.analysis.hangs import describe_watched, difference_behind, explain_hangs, unmatched_peers

# So many of the ranks that fail in torch's communication have their calls compared with everyone's.
_MOST_WITNESSES = 8
# A process that has been refused tries again well within this time, for as long as it lives.
_RIVAL_STAYS = 3.0


class WatchedJob(RunningJob):
    """The watchers of one launch that agree about the world size."""

    def __init__(
        self, first: pb.Watcher, now: float, effects: list[Effect], refusals: Refusals, watched: Iterable[WatchedJob]
    ) -> None:
        """`watched` is a live view of all such jobs. Ranks that differ in their world size are in different ones."""
        super().__init__(first.hello.job, "watched", first.hello.world_size, first.hello.liveness_timeout, effects)
        self.launch = first.hello.launch
        self._refusals = refusals
        self._stall_warning = first.stall_warning
        self._started_at = now
        # When a stream last ended.
        self._dropped_at = now
        self._watched = watched
        # By rank, a second process that claims it, and when it last did.
        self._rivals: dict[int, tuple[Member, float]] = {}
        self._waiters: dict[int, Member] = {}
        self._absent: set[int] = set()
        # The ranks that have waited `stall_warning` for one batch.
        self._starved: set[int] = set()
        self._failures: list[TimedDeparture] = []
        # The ranks that finished before anything went wrong.
        self._finishers: list[int] = []
        self._warned_at = -math.inf
        # The survey that a warning is to follow.
        self._warning_survey: Survey | None = None
        self._has_named_the_cause = False
        # A difference in the ranks' calls that explains their failures.
        self._difference: Hang | None = None

    def is_over(self, now: float) -> bool:
        return not self.connected and (not self._absent or now >= self._dropped_at + RECONNECT_GRACE)

    def includes(self, hello: pb.Hello, now: float) -> bool:
        """Whether a process belongs here, and not to a later launch. Raises ValueError if its rank is in use."""
        holder = self.members[hello.rank]
        if not holder.has_registered:
            return bool(self.connected) or now - hello.process_age < self._dropped_at
        if holder.hello.join_id == hello.join_id:
            return True
        if holder.is_active:
            self._rivals[hello.rank] = (Member(hello.rank, hello), now)
            raise ValueError(
                f"rank {holder.rank} of job '{printable(self.job)}' is {holder.process} already. Give each process its "
                "own rank. If these are two jobs, give each its own MESHKIT_JOB"
            )
        return False

    def hangs(self, now: float) -> list[Hang]:
        hangs = explain_hangs(self.members, self._waiting(), self.liveness, now)
        conflict = self._conflict(now) if hangs and self._unseen() else None
        return [conflict] if conflict else hangs

    def failures(self) -> list[TimedDeparture]:
        return self._failures

    def describe(self, member: Member) -> str:
        return describe_watched(member, self.liveness)

    def explain(self, failure: pb.Departure) -> Hang:
        if self._difference and (failure.secondary or failure.kind in LOSSES):
            return self._difference
        text, at_fault = super().explain(failure)
        if failure.secondary and self._has_left_early:
            heading = f"{name_ranks(self._finishers)} finished while others still made calls"
            return Hang(f"{heading}. Then {text}", self._finishers)
        if failure.secondary:  # the fault is another rank's, if anything points to one
            unseen = self._unseen()
            if unseen:
                text += f"\n  not heard from, and so perhaps ended before: {name_ranks(unseen)}"
            if self.snapshot and self.snapshot.hangs:
                at_fault = self.snapshot.awaited or unseen
            elif unseen:
                at_fault = unseen
        return Hang(text, at_fault)

    # ---- Events ----

    def register(self, member: Member, now: float) -> None:
        if self.members[member.rank].connection is None:
            self.connected += 1
        self.members[member.rank] = member
        member.heard_at = now
        self._waiters.pop(member.rank, None)
        self._absent.discard(member.rank)
        if not self._absent:
            self._discard_needless_snapshot()

    def dropped(self, member: Member, now: float) -> None:
        if not member.departure:
            self.take_snapshot(now)
            self._absent.add(member.rank)
        member.connection = None
        member.port_state = PortState.SILENT  # it has no port to try
        member.dropped_at = self._dropped_at = now
        self.connected -= 1
        self._set_wait(member, None, now)

    def receive(self, member: Member, message: pb.FromRank, now: float) -> None:
        member.heard_at = now
        if message.HasField("rank_state"):
            state = message.rank_state
            if not all(RankSet(ranks).fits(len(self.members)) for ranks in (state.wait.members, state.wait.parties)):
                raise ValueError("it names a rank outside the job")
            if any(each.peer >= len(self.members) for each in state.wait.counterparts):
                raise ValueError("it names a peer outside the job")
            self.surveys.on_answer(member, state, now)
            self._set_wait(member, state.wait if state.HasField("wait") and not member.departure else None, now)
            self._set_starved(member, state.is_starved)
        elif message.HasField("departure") and not member.departure:
            self._leave(member, message.departure, now)
        elif message.departure.secondary and self._failures:  # said again, now that its last calls have been told
            self._name_the_cause(member, now)

    def survey_for_status(self, now: float) -> Survey:
        return self.surveys.start(self.members, self._survey_request(), now)

    def tick(self, now: float) -> None:
        for member in [member for member in self._waiters.values() if self._has_completed(member.wait)]:
            self._set_wait(member, None, now)
        if self._warning_survey is None:
            if self._waiters and now >= self._next_warning():
                self._warning_survey = self.surveys.refresh(self._survey_request(thorough=True), now)
        elif not self._warning_survey.is_pending(now):
            self._warning_survey = None
            self._warn(now)
        self.surveys.tick(now, bool(self._waiters or self.snapshot), self._survey_request())

    # ---- Bookkeeping ----

    def _waiting(self) -> list[Member]:
        """Returns the ranks that wait, without those that have fallen silent since they said so."""
        return [member for member in self._waiters.values() if not member.is_silent]

    def _has_completed(self, wait: pb.Wait | None) -> bool:
        """Whether a wait for messages, of which its rank is unsure, is over since its peers have done their part."""
        return wait is not None and wait.is_unsure and not unmatched_peers(wait, self.members)

    def _unseen(self) -> list[int]:
        """Returns the ranks that have never connected."""
        return [member.rank for member in self.members if not member.has_registered]

    def _other_sizes(self) -> list[WatchedJob]:
        """Returns the jobs of this launch's ranks that have given torch another world size."""
        ours = [job for job in self._watched if (job.job, job.launch) == (self.job, self.launch) and job is not self]
        return [job for job in ours if any(map(_is_torchs_rank, job.members))]

    def _conflict(self, now: float) -> Hang | None:
        """Explains a rank that does not exist: the ranks disagree about the world size, or two claim one rank."""
        if others := self._other_sizes():
            jobs = sorted([self, *others], key=lambda job: len(job.members))
            lines = (
                wording.list_members(present, lambda member: f"world size {member.hello.world_size}")
                for job in jobs
                if (present := [member for member in job.members if member.is_active])
            )
            hint = "Give all the same WORLD_SIZE. If it counts nodes times devices, every node needs as many devices"
            return Hang(f"the ranks disagree about the world size. {hint}:{''.join(lines)}", [])
        if rivals := [rival for rival, at in self._rivals.values() if now < at + _RIVAL_STAYS]:
            lines = (f"rank {each.rank}: {self.members[each.rank].process} and {each.process}" for each in rivals)
            claimed, unseen = name_ranks(each.rank for each in rivals), name_ranks(self._unseen())
            heading = f"several processes claim {claimed}, and none claims {unseen}. Give each process its own rank"
            return Hang(f"{heading}:{indented(list(lines))}", [])
        return None

    @property
    def _has_left_early(self) -> bool:
        """Whether only a rank that has finished can explain another's broken connection. Gloo does not wait for it."""
        return bool(self._finishers) and not (self.snapshot and self.snapshot.hangs)

    def _survey_request(self, thorough: bool = False) -> pb.StateRequest:
        return pb.StateRequest(with_recorded=bool(self._waiters or self.snapshot), thorough=thorough)

    def _set_wait(self, member: Member, wait: pb.Wait | None, now: float) -> None:
        if self._has_completed(wait):
            wait = None
        before, member.wait = member.wait, wait
        if wait is None:
            self._waiters.pop(member.rank, None)
            return
        self._waiters[member.rank] = member
        member.waiting_since = now - wait.seconds
        if before is None or (before.sequence, before.number) != (wait.sequence, wait.number):
            self.surveys.schedule_refresh(now)

    def _leave(self, member: Member, departure: pb.Departure, now: float) -> None:
        departure.rank = member.rank
        departure.blamed[:] = [member.rank]
        if departure.kind != pb.Departure.FINISHED:
            self.take_snapshot(now)
            self._failures.append(TimedDeparture(now, departure))
            self.effects.append(LogEvent("rank_failed", self.job, wording.describe_departure(departure, self.members)))
        elif not self.snapshot:
            self._finishers.append(member.rank)
        member.departure = departure
        self._set_wait(member, None, now)

    # ---- Warnings ----

    def _next_warning(self) -> float:
        """Returns when the next warning is due, for any of the calls in which ranks wait."""
        calls: dict[tuple[int, int], float] = {}
        for member in self._waiting():
            assert member.wait is not None
            key = (member.wait.sequence, member.wait.number)
            calls[key] = min(calls.get(key, math.inf), member.waiting_since)
        due = [since + next_warning_after(self._warned_at - since, self._stall_warning) for since in calls.values()]
        # After a restart of the master, all must have had the time to come back.
        return max(min(due, default=math.inf), self._started_at + RECONNECT_GRACE)

    def _warn(self, now: float) -> None:
        hangs = self.hangs(now)
        if hangs and now >= self._next_warning():  # the answers may have shown that the job has moved on
            self._warned_at = now
            unseen = self._unseen()
            smaller = [job for job in self._other_sizes() if len(job.members) < len(self.members)]
            if unseen and any(job._waiters and job._unseen() for job in smaller):
                return  # that one says the same
            lines = filter(None, [*(hang.text for hang in hangs), self._refusals.describe(self.job, unseen, now)])
            self._tell(min(self._waiting(), key=lambda member: member.rank), "\n".join(lines))

    def _set_starved(self, member: Member, is_starved: bool) -> None:
        """Notes whether a rank has waited too long for a batch, and warns when the last rank joins those that have."""
        if not is_starved:
            self._starved.discard(member.rank)
        elif member.rank not in self._starved:
            self._starved.add(member.rank)
            if len(self._starved) == len(self.members):
                heading = f"every rank has waited {format_duration(self._stall_warning)} for one batch of data"
                self._tell(member, f"{heading}:{wording.list_members(self.members, self.describe)}")

    def _name_the_cause(self, member: Member, now: float) -> None:
        """Gives a rank that has failed in torch's communication the real cause to print.

        All that torch's own error says is that some connection has closed, or that time is up.
        """
        if self._difference or len(self._failures) > _MOST_WITNESSES:
            return
        self._difference = difference_behind(member, self.members)
        first = self.first_failure(now)
        assert first is not None and self.snapshot is not None
        if self._has_named_the_cause and not self._difference:
            return
        # The first to raise in a call of torch's may have done so for a reason of its own.
        is_own_fault = first.departure.rank != member.rank and not self.snapshot.hangs
        if self._difference or self._has_left_early or is_own_fault or not first.departure.secondary:
            heading = "the cause of the job's failure" if self._has_named_the_cause else "the job's first failure"
            self._tell(member, f"{heading}: {self.explain(first.departure).text}")
        elif self.snapshot.hangs:
            self._tell(member, f"before this error, {self.snapshot.hangs[0].text}")
        else:
            return
        self._has_named_the_cause = True

    def _tell(self, member: Member, text: str) -> None:
        self.send(member, pb.ToRank(stall_report=pb.StallReport(text=text)))


def _is_torchs_rank(member: Member) -> bool:
    return member.is_active and member.rank_state is not None and member.rank_state.is_torchs_rank
