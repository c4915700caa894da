"""The ranks that want an embedded master to take their job over. Nobody is greeted until a majority has come."""

from __future__ import annotations

from meshkit.master.member import Member
from meshkit.master.view_history import follows, recency
from meshkit.protocol import RankSet
from meshkit.v1 import master_pb2 as pb

# Then all are sent away together, to look for the job's master elsewhere, and so they come back together too.
PATIENCE = 3.0
# It keeps the master's process alive between their visits.
_MEMORY = 5.0


class Takeover:
    def __init__(self, now: float) -> None:
        self.waiting: dict[Member, None] = {}
        self._opened_at = self._visited_at = now

    def add(self, member: Member, now: float) -> None:
        if not self.waiting:
            self._opened_at = now
        self.waiting[member], self._visited_at = None, now

    def is_overdue(self, now: float) -> bool:
        return now > self._opened_at + PATIENCE

    def is_forgotten(self, now: float) -> bool:
        return not self.waiting and now > self._visited_at + _MEMORY

    def view_with_majority(self) -> pb.NextView | None:
        """The last view that any of them knows, if more than half of it is here."""
        view = max((member.hello.resume.view for member in self.waiting), key=recency)
        present = {member.rank for member in self.waiting if follows(member.rank, member.hello.resume.view, view)}
        return view if 2 * len(present) > len(RankSet(view.survivors)) else None
