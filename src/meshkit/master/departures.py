"""Who has left an attempt or one of its groups, and when. Indexed, so that a wait meets only those that concern it."""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from typing import NamedTuple

from meshkit.protocol import WHOLE_JOB, RankSet, blocks
from meshkit.v1 import master_pb2 as pb

# Closed groups are remembered only so that a rank which still calls in one is told.
_MOST_CLOSED_GROUPS = 4096


class TimedDeparture(NamedTuple):
    at: float
    departure: pb.Departure


def earliest(exits: Iterable[TimedDeparture | None]) -> TimedDeparture | None:
    return min(filter(None, exits), key=lambda item: item.at, default=None)


class Departures:
    def __init__(self, world_size: int) -> None:
        self._limit = _MOST_CLOSED_GROUPS + 4 * world_size
        # By group, then by rank or earliest first.
        self._finished: dict[int, dict[int, TimedDeparture]] = {}
        self._failed: dict[int, list[TimedDeparture]] = {}
        self._left_groups: dict[tuple[int, int, int], TimedDeparture] = {}  # by group, rank and kind; oldest first

    def add(self, item: TimedDeparture) -> bool:
        """Returns whether it is news. The caller sees to it that a rank leaves the job only once."""
        departure = item.departure
        if departure.group != WHOLE_JOB:
            if self._left_groups.setdefault((departure.group, departure.rank, departure.kind), item) is not item:
                return False
            if len(self._left_groups) > self._limit:
                self._forget(self._left_groups.pop(next(iter(self._left_groups))))
        if departure.kind == pb.Departure.FINISHED:
            self._finished.setdefault(departure.group, {})[departure.rank] = item
        else:
            bisect.insort(self._failed.setdefault(departure.group, []), item, key=lambda other: other.at)
        return True

    def _forget(self, item: TimedDeparture) -> None:
        group = item.departure.group
        if item.departure.kind == pb.Departure.FINISHED:
            del self._finished[group][item.departure.rank]
        else:
            self._failed[group].remove(item)
        for table in (self._finished, self._failed):
            if not table.get(group, True):
                del table[group]

    def has_closed(self, group: int, rank: int) -> bool:
        return rank in self._finished.get(group, ())

    def failures(self) -> list[TimedDeparture]:
        return [item for exits in self._failed.values() for item in exits]

    def first_blocking(self, wait: pb.Wait) -> TimedDeparture | None:
        """The earliest departure because of which the call cannot complete."""
        candidates: list[TimedDeparture | None] = []
        parties = RankSet(wait.parties)
        for group in (WHOLE_JOB, wait.group):
            finished = self._finished.get(group, {})
            ranks = parties if len(parties) < len(finished) else finished
            for exits in (self._failed.get(group, []), [finished[rank] for rank in ranks if rank in finished]):
                candidates.append(next((item for item in exits if blocks(item.departure, wait)), None))
        return earliest(candidates)
