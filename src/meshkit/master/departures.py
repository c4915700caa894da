"""Who has left an attempt or one of its groups, and when."""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from typing import NamedTuple

from meshkit.protocol import WHOLE_JOB, RankSet, blocks
from meshkit.v1 import master_pb2 as pb

# Closed groups are remembered only so that a rank which still calls in one is told.
_MOST_CLOSED_GROUPS = 4096


class TimedDeparture(NamedTuple):
    """A departure, with the time at which the master takes it to have happened."""

    at: float
    departure: pb.Departure


def earliest(departures: Iterable[TimedDeparture | None]) -> TimedDeparture | None:
    return min(filter(None, departures), key=lambda item: item.at, default=None)


class Departures:
    """An attempt's departures, indexed by group, so that a wait is compared only with those that concern it."""

    def __init__(self, world_size: int) -> None:
        self._limit = _MOST_CLOSED_GROUPS + 4 * world_size
        # Both are by group. Within that, the finished are by rank, and the failed are in order of time.
        self._finished: dict[int, dict[int, TimedDeparture]] = {}
        self._failed: dict[int, list[TimedDeparture]] = {}
        self._left_groups: dict[tuple[int, int, int], TimedDeparture] = {}  # by group, rank and kind; oldest first

    def add(self, item: TimedDeparture) -> bool:
        """Records a departure, and returns whether it is new. The caller sees to it that a rank leaves the job once."""
        departure = item.departure
        if departure.group != WHOLE_JOB:
            key = (departure.group, departure.rank, departure.kind)
            if key in self._left_groups:
                return False
            self._left_groups[key] = item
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
            if group in table and not table[group]:
                del table[group]

    def has_closed(self, group: int, rank: int) -> bool:
        return rank in self._finished.get(group, ())

    def failures(self) -> list[TimedDeparture]:
        return [item for departures in self._failed.values() for item in departures]

    def first_blocking(self, wait: pb.Wait) -> TimedDeparture | None:
        """Returns the earliest departure because of which the call cannot complete, if there is one."""
        candidates: list[TimedDeparture | None] = []
        parties = RankSet(wait.parties)
        for group in (WHOLE_JOB, wait.group):
            finished = self._finished.get(group, {})
            # Only a party's finishing counts. The shorter of the two is walked, since either may be the whole job.
            ranks = parties if len(parties) < len(finished) else finished
            for departures in (self._failed.get(group, []), [finished[rank] for rank in ranks if rank in finished]):
                candidates.append(next((item for item in departures if blocks(item.departure, wait)), None))
        return earliest(candidates)
