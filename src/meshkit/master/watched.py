"""A job whose ranks make torch's own calls, and have a watcher each. The master explains, and never ends anything.

There is no rendezvous, since the rank that never comes may be the very one to name. All is soft state: a watcher
that finds a restarted master tells it its wait again.
"""

from __future__ import annotations

import math

from meshkit.master import wording
from meshkit.master.access import Refusals
from meshkit.master.departures import Exit
from meshkit.master.effects import Effect, Note, PortState
from meshkit.master.job import Hang, Job
from meshkit.master.member import RECONNECT_GRACE, Member
from meshkit.master.survey import Survey
from meshkit.protocol import LOSSES, RankSet
from meshkit.text import name_ranks, printable
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.hangs import difference_behind, explain_hangs

# So many of the ranks that fail in torch's communication have their calls compared with everyone's.
_MOST_WITNESSES = 8


class WatchedJob(Job):
    def __init__(self, first: pb.Watcher, now: float, effects: list[Effect], refusals: Refusals) -> None:
        super().__init__(first.hello.job, "watched", first.hello.world_size, first.hello.liveness_timeout, effects)
        self.launch, self._refusals = first.hello.launch, refusals
        self._stall_warning, self._started_at, self._dropped_at = first.stall_warning, now, now
        self._waiters: dict[int, Member] = {}
        self._absent: set[int] = set()
        self._failures: list[Exit] = []
        # Those that finished before anything went wrong.
        self._finishers: list[int] = []
        self._warned_at = -math.inf
        # A warning follows the survey that is under way.
        self._owes_warning = False
        self._has_named_the_cause = False
        self._difference: Hang | None = None

    def is_over(self, now: float) -> bool:
        return not self.connected and (not self._absent or now >= self._dropped_at + RECONNECT_GRACE)

    def includes(self, hello: pb.Hello, now: float) -> bool:
        """False for a process of a later launch under this name. Raises ValueError for one of a rival launch."""
        if hello.world_size != len(self.members):
            rival = next((member for member in self.members if member.connection is not None), None)
        elif not (rival := self.members[hello.rank]).hello.pid:
            return bool(self.connected) or now - hello.process_age < self._dropped_at
        elif rival.hello.joiner == hello.joiner:
            return True
        if rival and rival.is_attending:
            raise ValueError(
                f"job '{printable(self.job)}' is watched already, with {len(self.members)} ranks, of which rank "
                f"{rival.rank} is {rival.process}. Give each job its own MESHKIT_JOB"
            )
        return False

    def hangs(self, now: float) -> list[Hang]:
        return explain_hangs(self.members, self._waiting(), self.liveness, now)

    def failures(self) -> list[Exit]:
        return self._failures

    def explain(self, failure: pb.Departure) -> Hang:
        if self._difference and (failure.secondary or failure.kind in LOSSES):
            return self._difference
        text, at_fault = super().explain(failure)
        if failure.secondary and self._has_left_early:
            heading = f"{name_ranks(self._finishers)} finished while others still made calls"
            return Hang(f"{heading}. Then {text}", self._finishers)
        if failure.secondary:  # the fault is another rank's
            unseen = [member.rank for member in self.members if not member.hello.pid]
            text += f"\n  not heard from, and so perhaps ended before: {name_ranks(unseen)}" if unseen else ""
            at_fault = (self.scene.awaited if self.scene else []) or unseen
        return Hang(text, at_fault)

    # ---- Events ----

    def register(self, member: Member, now: float) -> None:
        self.connected += self.members[member.rank].connection is None
        self.members[member.rank], member.heard_at = member, now
        self._waiters.pop(member.rank, None)
        self._absent.discard(member.rank)
        if not self._absent:
            self._forget_false_alarm()

    def dropped(self, member: Member, now: float) -> None:
        if not member.departure:
            self.preserve_scene(now)
            self._absent.add(member.rank)
        # It has no port to try.
        member.connection, member.dropped_at, member.port_state = None, now, PortState.SILENT
        self.connected, self._dropped_at = self.connected - 1, now
        self._set_wait(member, None, now)

    def receive(self, member: Member, message: pb.FromRank, now: float) -> None:
        member.heard_at = now
        if message.HasField("rank_state"):
            state = message.rank_state
            if not all(RankSet(ranks).fits(len(self.members)) for ranks in (state.wait.members, state.wait.parties)):
                raise ValueError("it names a rank outside the job")
            member.rank_state, member.located_at = state, now
            self._set_wait(member, state.wait if state.HasField("wait") and not member.departure else None, now)
        elif message.HasField("departure") and not member.departure:
            self._leave(member, message.departure, now)
        elif message.departure.secondary and self._failures:  # said again, now that its last calls have been told
            self._name_the_cause(member, now)

    def survey(self, now: float, thorough: bool = False) -> Survey:
        self._survey.start(now, self._some_sequence(), thorough)
        return self._survey

    def tick(self, now: float) -> None:
        if self._owes_warning:
            if not self._survey.awaits_answers(now):
                self._warn(now)
        elif self._waiters and now >= self._next_warning():
            self._owes_warning = True
            self.survey(now, thorough=True)
        else:
            self._survey.tick(now, bool(self._waiters or self.scene), self._some_sequence())

    # ---- Bookkeeping ----

    def _waiting(self) -> list[Member]:
        """A rank may have frozen since it told of its wait."""
        return [member for member in self._waiters.values() if not member.is_silent]

    @property
    def _has_left_early(self) -> bool:
        """Whether only a rank that has finished can explain another's broken connection. Gloo does not wait for it."""
        return bool(self._finishers) and not (self.scene and self.scene.hangs)

    def _some_sequence(self) -> int:
        """Any but 0 asks for the ranks' last calls."""
        return int(bool(self._waiters or self.scene))

    def _set_wait(self, member: Member, wait: pb.Wait | None, now: float) -> None:
        before, member.wait = member.wait, wait
        if wait is None:
            self._waiters.pop(member.rank, None)
            return
        self._waiters[member.rank], member.waiting_since = member, now - wait.seconds
        if before is None or (before.sequence, before.number) != (wait.sequence, wait.number):
            self._survey.want(now)

    def _leave(self, member: Member, departure: pb.Departure, now: float) -> None:
        departure.rank, departure.blamed[:] = member.rank, [member.rank]
        if departure.kind != pb.Departure.FINISHED:
            self.preserve_scene(now)
            self._failures.append(Exit(now, departure))
            self.effects.append(Note("rank_failed", self.job, wording.describe_departure(departure, self.members)))
        elif not self.scene:
            self._finishers.append(member.rank)
        member.departure = departure
        self._set_wait(member, None, now)

    # ---- Warnings ----

    def _next_warning(self) -> float:
        """Each call is warned of when it has stood for `stall_warning`, and again each time that its age doubles."""
        calls: dict[tuple[int, int], float] = {}
        for member in self._waiting():
            assert member.wait is not None
            key = (member.wait.sequence, member.wait.number)
            calls[key] = min(calls.get(key, math.inf), member.waiting_since)
        due = [max(since + self._stall_warning, 2 * self._warned_at - since) for since in calls.values()]
        # After a restart of the master, all must have had the time to come back.
        return max(min(due, default=math.inf), self._started_at + RECONNECT_GRACE)

    def _warn(self, now: float) -> None:
        self._owes_warning = False
        if now >= self._next_warning() and (hangs := self.hangs(now)):  # the answers may show that it has moved on
            self._warned_at = now
            unseen = [member.rank for member in self.members if not member.hello.pid]
            lines = filter(None, [*(hang.text for hang in hangs), self._refusals.describe(self.job, unseen, now)])
            self._tell(min(self._waiting(), key=lambda member: member.rank), "\n".join(lines))

    def _name_the_cause(self, member: Member, now: float) -> None:
        """All that torch's own error says is that some connection has closed, or that time is up."""
        if self._difference or len(self._failures) > _MOST_WITNESSES:
            return
        self._difference, first = difference_behind(member, self.members), self.first_failure(now)
        assert first is not None and self.scene is not None
        if self._has_named_the_cause and not self._difference:
            return
        if self._difference or self._has_left_early or not first.departure.secondary:
            heading = "the cause of the job's failure" if self._has_named_the_cause else "the job's first failure"
            self._tell(member, f"{heading}: {self.explain(first.departure).text}")
        elif self.scene.hangs:
            self._tell(member, f"before this error, {self.scene.hangs[0].text}")
        else:
            return
        self._has_named_the_cause = True

    def _tell(self, member: Member, text: str) -> None:
        self.send(member, pb.ToRank(stall_report=pb.StallReport(text=text)))
