"""Views: who is in a group, and in what order.

A *member* is a process of the job. Its id is its rank in the job's first view, or for a newcomer the next free number,
and never changes. A *rank* is an index into a view, and changes when `shrink()` or `steps()` makes the next one.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from meshkit.protocol import RankSet, pack_ranks, short_digest
from meshkit.v1 import master_pb2 as pb


def derive_id(*parts: object) -> int:
    """Returns a 64-bit id that every rank can work out for itself. It is never 0."""
    return short_digest(repr(parts).encode()) or 1


class View(NamedTuple):
    """A group's members, in rank order."""

    # Names the group to the master and to the peers.
    id: int
    # How often the members have changed.
    number: int
    # Their ids, by rank.
    members: Sequence[int]

    @classmethod
    def first(cls, size: int) -> View:
        """Returns the view with which a job starts."""
        return cls(derive_id("job"), 0, range(size))

    @classmethod
    def of(cls, message: pb.NextView) -> View:
        return cls(message.id, message.number, tuple(RankSet(message.survivors)))

    def next(self, members: Iterable[int]) -> View:
        """Returns the view that follows this one, with the given members."""
        members = tuple(members)
        return View(derive_id(self.id, self.number + 1, members), self.number + 1, members)

    def subgroup(self, ranks: tuple[int, ...], purpose: object) -> View:
        return View(derive_id(self.id, ranks, purpose), self.number, [self.members[rank] for rank in ranks])

    def ranks_of(self, members: Iterable[int]) -> list[int]:
        """Returns the ranks of those members that are in this view."""
        return [self.members.index(member) for member in members if member in self.members]


def first_view(size: int) -> pb.NextView:
    """Returns `View.first` as a message."""
    return pb.NextView(id=View.first(size).id, survivors=pack_ranks(range(size)), next_member_id=size)
