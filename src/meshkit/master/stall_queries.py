"""Answers "who is missing from this call?", once the ranks that do not wait in it have said where they are."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from meshkit.master.member import Member
from meshkit.master.stalls import CallKey, Stalls
from meshkit.master.wording import describe_stall
from meshkit.v1 import master_pb2 as pb

_ANSWER_TIME = 0.5


@dataclasses.dataclass
class _PendingQuery:
    opened_at: float
    unanswered: set[int]
    askers: dict[int, bool] = dataclasses.field(default_factory=dict)  # rank: final
    arrived: set[int] = dataclasses.field(default_factory=set)


class StallQueries:
    def __init__(
        self,
        members: list[Member],
        stalls: Stalls,
        probe: Callable[[Member, int, float], bool],
        send: Callable[[Member, pb.ToRank], None],
    ) -> None:
        self._members, self._stalls, self._probe, self._send = members, stalls, probe, send
        self._pending: dict[CallKey, _PendingQuery] = {}
        self._warned_at = -math.inf

    def ask(self, member: Member, query: pb.StallQuery, now: float) -> None:
        sequence = query.sequence
        stall = self._stalls.by_rank.get(member.rank, {}).get(sequence)
        if stall is None:
            return
        if not query.final:
            # One warning for the job: the first to ask gets it, and the rest are covered by it.
            if now - self._warned_at < 0.9 * (now - stall.waiters[member.rank].since) / 2:
                return
            self._warned_at = now
        if stall.key not in self._pending:
            probed = {rank for rank in stall.others() if self._probe(self._members[rank], sequence, now)}
            self._pending[stall.key] = _PendingQuery(now, probed)
        self._pending[stall.key].askers[member.rank] = query.final
        self._pending[stall.key].arrived.update(stall.waiters)  # they may give up before the answer

    def on_rank_state(self, member: Member, state: pb.RankState) -> None:
        for (sequence, number), query in self._pending.items():
            if sequence == state.sequence and member.rank in query.unanswered:
                query.unanswered.remove(member.rank)
                if state.entered >= number:
                    query.arrived.add(member.rank)

    def tick(self, now: float) -> None:
        """Must follow the verdicts, or a rank that has given the call up would pass for one that never came."""
        for key, query in list(self._pending.items()):
            if not query.unanswered or now >= query.opened_at + _ANSWER_TIME:
                self._answer(key, now)

    def _answer(self, key: CallKey, now: float) -> None:
        query, stall = self._pending.pop(key), self._stalls.get(key)
        if stall is None:
            return
        # If all have arrived, then whoever is in the call and does not wait is holding it up.
        missing = stall.missing(self._members, query.arrived) or stall.missing(self._members)
        text, ranks = describe_stall(stall, missing, now), [member.rank for member in missing[:1024]]
        for rank in query.askers.keys() & stall.waiters.keys():
            report = pb.StallReport(text=text, missing=ranks, final=query.askers[rank], sequence=key[0])
            self._send(self._members[rank], pb.ToRank(stall_report=report))
