"""A job's last view, and the fence that keeps two masters from both carrying the job on. It needs no clocks.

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
    return view.term, view.number


def follows(rank: int, known: pb.NextView, view: pb.NextView) -> bool:
    """Whether a rank whose last view is `known` belongs to `view`. It may not have heard of that yet."""
    return known.id in (view.id, view.group) and rank in RankSet(view.survivors)


class ViewHistory:
    def __init__(self, view: pb.NextView, is_own: bool) -> None:
        self.view = view
        # The number of the first view that this master has made. It has made all since.
        self._own_since = view.number if is_own else math.inf

    @property
    def is_own(self) -> bool:
        return self._own_since < math.inf

    def is_behind(self, view: pb.NextView) -> bool:
        """Whether a view that a rank brings from an earlier master is to be taken over."""
        return not self.is_own and recency(view) > recency(self.view)

    def _to_win(self, is_confirmed: bool) -> list[pb.Ranks]:
        return [self.view.survivors, *([] if is_confirmed else self.view.earlier)]

    def shortfall(self, going_on: Set[int], has_ended: Callable[[int], bool], is_confirmed: bool) -> RankSet | None:
        """The members of a view in which those ranks have no quorum, if there is one."""
        for back, members in enumerate(map(RankSet, self._to_win(is_confirmed))):
            others = [rank for rank in members if rank not in going_on]
            wins_a_tie = self.view.number - back >= self._own_since
            if 2 * len(others) >= len(members) + wins_a_tie and not all(map(has_ended, others)):
                return members
        return None

    def advance(self, view: pb.NextView, has_ended: Callable[[int], bool], is_confirmed: bool) -> None:
        """Completes the next view, which has its id and its members."""
        last, members = self.view, RankSet(view.survivors)
        view.number, view.term = last.number + 1, last.term + (not self.is_own)
        view.frontier = last.frontier + len(view.newcomers)
        view.earlier.extend(self._to_win(is_confirmed))
        left = {rank for ranks in view.earlier for rank in RankSet(ranks) if rank not in members}
        view.ended.CopyFrom(pack_ranks(filter(has_ended, left)))
        self.view, self._own_since = view, min(self._own_since, view.number)
