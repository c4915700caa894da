"""Fetches every rank's stack while a job is in trouble, since ranks that a signal ends cannot tell it afterwards."""

from __future__ import annotations

import math
from collections.abc import Callable

from meshkit.master.member import Member
from meshkit.v1 import master_pb2 as pb

# A rank counts as silent once no rank has answered for this long. So a crowded master blames nobody.
_ANSWER_TIME = 1.0
_REFRESH = 30.0
# Between surveys, which cost two messages a rank.
_SHORTEST_GAP, _GAP_PER_RANK = 0.5, 0.005


class Survey:
    def __init__(self, members: list[Member], send: Callable[[Member, pb.ToRank], None]) -> None:
        self._members, self._send = members, send
        self._unanswered: list[Member] = []
        self._asked_at = self._heard_at = -math.inf
        self._due = math.inf

    def want(self, at: float) -> None:
        gap = max(_SHORTEST_GAP, _GAP_PER_RANK * len(self._members))
        self._due = min(self._due, max(at, self._asked_at + gap))

    def start(self, now: float, sequence: int = 0, thorough: bool = False) -> None:
        self._asked_at, self._heard_at, self._due = now, now, now + _REFRESH
        self._unanswered = [member for member in self._members if member.is_active]
        probe = pb.ToRank(probe=pb.Probe(sequence=sequence, thorough=thorough))
        for member in self._unanswered:
            self._send(member, probe)

    def awaits_answers(self, now: float) -> bool:
        left = [member for member in self._unanswered if member.answered_at < self._asked_at and member.is_active]
        if len(left) < len(self._unanswered):
            self._unanswered, self._heard_at = left, now
        if now >= self._heard_at + _ANSWER_TIME:
            for member in left:  # only now, so that no rank is called silent while its answer is on the way
                member.asked_at = max(member.asked_at, self._asked_at)
            self._unanswered = []
        return bool(self._unanswered)

    def tick(self, now: float, is_needed: bool, sequence: int = 0) -> None:
        if not self.awaits_answers(now) and now >= self._due:
            self._due = math.inf
            if is_needed:
                self.start(now, sequence)
