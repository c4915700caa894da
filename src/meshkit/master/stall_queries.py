"""Answers a waiting rank's question "who is missing from this call?", after a survey of those that do not wait."""

from __future__ import annotations

import dataclasses
import math

from meshkit.master.job import RunningJob
from meshkit.master.member import Member
from meshkit.master.stalls import CallKey, Stalls
from meshkit.master.surveys import Survey
from meshkit.master.wording import describe_stall
from meshkit.text import next_warning_after
from meshkit.v1 import master_pb2 as pb

# The rank that asks waits for twice as long.
_SURVEY_TIMEOUT = 0.5
# Ranks begin to wait at slightly different times, and so ask at slightly different times.
_TOLERANCE = 0.9
_MOST_RANKS_NAMED = 1024


@dataclasses.dataclass
class _PendingQuery:
    """The questions about one call, while its survey is under way."""

    survey: Survey
    # By the rank that has asked: whether it is about to give up.
    is_final: dict[int, bool] = dataclasses.field(default_factory=dict)
    # The ranks that have been seen to wait in the call. They may give it up before the answer.
    waiters: set[int] = dataclasses.field(default_factory=set)


class StallQueries:
    """The questions that one attempt has yet to answer, by call."""

    def __init__(self, job: RunningJob, stalls: Stalls) -> None:
        self._job = job
        self._stalls = stalls
        self._pending: dict[CallKey, _PendingQuery] = {}
        self._warned_at = -math.inf

    def ask(self, member: Member, query: pb.StallQuery, now: float) -> None:
        stall = self._stalls.by_rank.get(member.rank, {}).get(query.sequence)
        if stall is None:
            return
        if not query.final:
            if self._has_just_warned(stall.waiters[member.rank].since, now):
                return
            self._warned_at = now
        if stall.key not in self._pending:
            others = [self._job.members[rank] for rank in stall.others()]
            request = pb.StateRequest(sequence=query.sequence)
            survey = self._job.surveys.start(others, request, now, _SURVEY_TIMEOUT, same_sequence=True)
            self._pending[stall.key] = _PendingQuery(survey)
        pending = self._pending[stall.key]
        pending.is_final[member.rank] = query.final
        pending.waiters.update(stall.waiters)

    def tick(self, now: float) -> None:
        """Answers the queries whose surveys have ended.

        It must come after the tick's aborts, or a rank that has given the call up would pass for one that never came.
        """
        for key, query in list(self._pending.items()):
            if not query.survey.is_pending(now):
                self._answer(key, now)

    def _has_just_warned(self, since: float, now: float) -> bool:
        """Whether another rank's warning covers a wait that began at `since`. A job prints each warning once."""
        return now - since < _TOLERANCE * next_warning_after(self._warned_at - since)

    def _answer(self, key: CallKey, now: float) -> None:
        query = self._pending.pop(key)
        stall = self._stalls.get(key)
        if stall is None:
            return
        sequence, number = key
        members = self._job.members
        arrived = query.waiters | {rank for rank, state in query.survey.answers.items() if state.entered >= number}
        # If all have arrived, then whoever is in the call and does not wait is holding it up.
        missing = stall.missing(members, arrived) or stall.missing(members)
        text = describe_stall(stall, missing, now)
        ranks = [member.rank for member in missing[:_MOST_RANKS_NAMED]]
        for rank in query.is_final.keys() & stall.waiters.keys():
            report = pb.StallReport(text=text, missing=ranks, final=query.is_final[rank], sequence=sequence)
            self._job.send(members[rank], pb.ToRank(stall_report=report))
