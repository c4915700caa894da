"""A job's last view, and the quorum rule that keeps two masters from both carrying the job on. It needs no clocks.

1. A rank enters one successor of each view, and a call in a view needs all of its members.
2. A view is *confirmed* once some rank has completed a call in it. Until then a rival may have been made elsewhere.
3. So the ranks that go on need a quorum of the last confirmed view, and of each view since.
4. A quorum is more than half. Half will do for the master that made those views, since no other master has that right.
   Any number will do if all the other members are known to have ended.

Two quorums of one view share a rank, which by rule 1 goes on with only one of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Set

from meshkit.protocol import RankSet, pack_ranks
from meshkit.v1 import master_pb2 as pb


def recency(view: pb.NextView) -> tuple[int, int]:
    """Returns a key by which the later of two views sorts last."""
    return view.term, view.number


def follows(rank: int, known: pb.NextView, view: pb.NextView) -> bool:
    """Whether a rank whose last view is `known` belongs to `view`. It may not have heard of that yet."""
    return known.id in (view.id, view.group) and rank in RankSet(view.survivors)


class ViewHistory:
    """The last view that this master knows, which lists the earlier ones that still count."""

    def __init__(self, view: pb.NextView, is_own: bool) -> None:
        self.view = view
        # The number of the first view that this master has made. It has made all since.
        self._own_since = view.number if is_own else math.inf

    @property
    def is_own(self) -> bool:
        """Whether this master has made the last view."""
        return self._own_since < math.inf

    def is_behind(self, view: pb.NextView) -> bool:
        """Whether the last view known here is older than `view`, which a rank brings from an earlier master."""
        return not self.is_own and recency(view) > recency(self.view)

    def _views_needing_quorum(self, is_confirmed: bool) -> list[pb.Ranks]:
        return [self.view.survivors, *([] if is_confirmed else self.view.earlier)]

    def shortfall(self, going_on: Set[int], has_ended: Callable[[int], bool], is_confirmed: bool) -> RankSet | None:
        """Returns the members of a view in which the ranks `going_on` have no quorum, or None if there is none."""
        for back, members in enumerate(map(RankSet, self._views_needing_quorum(is_confirmed))):
            others = [rank for rank in members if rank not in going_on]
            wins_a_tie = self.view.number - back >= self._own_since
            has_quorum = 2 * len(others) <= len(members) if wins_a_tie else 2 * len(others) < len(members)
            if not has_quorum and not all(map(has_ended, others)):
                return members
        return None

    def advance(self, view: pb.NextView, has_ended: Callable[[int], bool], is_confirmed: bool) -> None:
        """Makes `view` the last one, and fills in its history. It must have its id and its members already."""
        last, members = self.view, RankSet(view.survivors)
        view.number = last.number + 1
        view.term = last.term if self.is_own else last.term + 1
        view.next_member_id = last.next_member_id + len(view.newcomers)
        view.earlier.extend(self._views_needing_quorum(is_confirmed))
        left = {rank for ranks in view.earlier for rank in RankSet(ranks) if rank not in members}
        view.ended.CopyFrom(pack_ranks(filter(has_ended, left)))
        self.view = view
        self._own_since = min(self._own_since, view.number)
