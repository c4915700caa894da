"""The one way in which the master asks ranks where they are.

A survey sends a StateRequest to some ranks, and each answers with a RankState: its stack and its count of calls.
Warnings, `meshkit status` and reports all use it. While a job is in trouble, all its ranks are surveyed again from time
to time, because a rank that a signal ends cannot say afterwards where it was.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from meshkit.master.member import Member
from meshkit.v1 import master_pb2 as pb

# By default a survey ends once no rank has answered for this long. So a master that is merely busy blames nobody.
_QUIET_TIME = 1.0
_REFRESH_INTERVAL = 30.0
# The least time between two surveys of the whole job, each of which costs two messages a rank.
_SHORTEST_GAP = 0.5
_GAP_PER_RANK = 0.005


class Survey:
    """One request to some ranks, with the answers that have come."""

    def __init__(self, asked: Iterable[Member], now: float, timeout: float, sequence: int | None) -> None:
        self.answers: dict[int, pb.RankState] = {}  # by rank
        self._unanswered = set(asked)
        self._sequence = sequence
        self._started_at = self._last_answer_at = now
        self._deadline = now + timeout

    def on_answer(self, member: Member, state: pb.RankState, now: float) -> None:
        if member in self._unanswered and self._sequence in (None, state.sequence):
            self._unanswered.remove(member)
            self.answers[member.rank] = state
            self._last_answer_at = now

    def is_pending(self, now: float) -> bool:
        """Whether answers may still come. Once the time is up, the ranks that have not answered count as silent."""
        self._unanswered = {member for member in self._unanswered if member.is_active}
        if now >= min(self._deadline, self._last_answer_at + _QUIET_TIME):
            for member in self._unanswered:
                member.asked_at = max(member.asked_at, self._started_at)
            self._unanswered.clear()
        return bool(self._unanswered)


class Surveys:
    """A job's surveys: those that are under way, and the schedule for those of the whole job."""

    def __init__(self, members: list[Member], send: Callable[[Member, pb.ToRank], None]) -> None:
        self._members = members
        self._send = send
        self._pending: list[Survey] = []
        # The last survey of the whole job, when it began, and when the next is due.
        self._refresh: Survey | None = None
        self._refreshed_at = -math.inf
        self._due = math.inf

    def start(
        self,
        members: Iterable[Member],
        request: pb.StateRequest,
        now: float,
        timeout: float = math.inf,
        same_sequence: bool = False,
    ) -> Survey:
        """Asks those of `members` that can answer. With `same_sequence`, no answer to another request counts."""
        asked = [member for member in members if member.is_active]
        message = pb.ToRank(state_request=request)
        for member in asked:
            self._send(member, message)
        survey = Survey(asked, now, timeout, request.sequence if same_sequence else None)
        self._pending.append(survey)
        return survey

    def on_answer(self, member: Member, state: pb.RankState, now: float) -> None:
        member.rank_state = state
        member.answered_at = now
        for survey in self._pending:
            survey.on_answer(member, state, now)

    def refresh(self, request: pb.StateRequest, now: float) -> Survey:
        """Surveys the whole job now."""
        self._refresh = self.start(self._members, request, now)
        self._refreshed_at = now
        self._due = now + _REFRESH_INTERVAL
        return self._refresh

    def schedule_refresh(self, at: float) -> None:
        """Has the whole job surveyed at that time, or as soon after it as the cost allows."""
        gap = max(_SHORTEST_GAP, _GAP_PER_RANK * len(self._members))
        self._due = min(self._due, max(at, self._refreshed_at + gap))

    def tick(self, now: float, is_troubled: bool, request: pb.StateRequest) -> None:
        """Ends the surveys whose time is up, and begins one of the whole job if that is due and still of use."""
        self._pending = [survey for survey in self._pending if survey.is_pending(now)]
        if now >= self._due and self._refresh not in self._pending:
            self._due = math.inf
            if is_troubled:
                self.refresh(request, now)
