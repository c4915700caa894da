"""What the master keeps of one rank's Timings, so that it can compare ranks over any stretch of the last minutes."""

from __future__ import annotations

import array
import bisect
import collections
import math
from collections.abc import Sequence

from meshkit.v1 import master_pb2 as pb

# The seconds for which periods and locations are kept.
_PERIODS_KEPT = 360.0
_LOCATIONS_KEPT = 75.0
# A report that begins further than this from the end of the last follows one that was lost.
_LARGEST_GAP = 2.0

# A frame, and the library's function inside it or nothing.
LocationKey = tuple[str, str]


class RankTimings:
    """Running totals of waiting and of calls, at the ends of the rank's periods. In between they grow evenly.

    All times are on the master's clock.
    """

    def __init__(self) -> None:
        self._times, self._waited, self._calls = array.array("d"), array.array("d"), array.array("d")
        # Each report's start, end and locations. Those are few and seldom read, and take far less memory as bytes.
        self._locations: collections.deque[tuple[float, float, bytes]] = collections.deque()

    @property
    def start(self) -> float:
        return self._times[0]

    @property
    def end(self) -> float:
        return self._times[-1]

    def add(self, timings: pb.Timings, now: float) -> None:
        """Appends a report's periods. Raises ValueError for timings that no rank would send."""
        numbers = [timings.age, *timings.seconds, *timings.waited, *(each.seconds for each in timings.locations)]
        is_whole = 0 < len(timings.seconds) == len(timings.waited) == len(timings.calls)
        if not (is_whole and min(numbers) >= 0 and math.isfinite(sum(numbers))):
            raise ValueError("its timings are malformed")
        start = time = now - timings.age - sum(timings.seconds)
        if not self._times or abs(start - self.end) > _LARGEST_GAP:
            self._times = array.array("d", [start])
            self._waited = array.array("d", [0])
            self._calls = array.array("d", [0])
            self._locations.clear()
        for seconds, waited, calls in zip(timings.seconds, timings.waited, timings.calls, strict=True):
            time += seconds
            self._times.append(max(time, self.end))
            self._waited.append(self._waited[-1] + waited)
            self._calls.append(self._calls[-1] + calls)
        self._locations.append((start, time, pb.Timings(locations=timings.locations).SerializeToString()))
        while self._locations[0][1] < time - _LOCATIONS_KEPT:
            self._locations.popleft()
        outdated = bisect.bisect_left(self._times, time - _PERIODS_KEPT) - 1
        if outdated > 0:
            del self._times[:outdated], self._waited[:outdated], self._calls[:outdated]

    def shares(self, bounds: Sequence[float]) -> list[float]:
        """Returns for each part between two bounds the share of it that the rank has waited."""
        totals = [self._total(self._waited, time) for time in bounds]
        return [(totals[i + 1] - totals[i]) / (bounds[i + 1] - bounds[i]) for i in range(len(bounds) - 1)]

    def share(self, start: float, end: float) -> float:
        return (self._total(self._waited, end) - self._total(self._waited, start)) / (end - start)

    def calls(self, start: float, end: float) -> float:
        return self._total(self._calls, end) - self._total(self._calls, start)

    def locations(self, start: float, end: float) -> dict[LocationKey, float]:
        """Returns the share of the time that the script has spent at each, in the reports that touch that time."""
        reports = [(since, until, data) for since, until, data in self._locations if until > start and since < end]
        seconds = sum(until - since for since, until, _ in reports)
        if not seconds:
            return {}
        shares: dict[LocationKey, float] = collections.defaultdict(float)
        for _, _, data in reports:
            for location in pb.Timings.FromString(data).locations:
                shares[location.frame, location.library] += location.seconds / seconds
        return shares

    def _total(self, totals: array.array[float], time: float) -> float:
        """Interpolates a running total at a time."""
        times = self._times
        after = bisect.bisect_right(times, time)
        if after == 0:
            return totals[0]
        if after == len(times):
            return totals[-1]
        part = (time - times[after - 1]) / (times[after] - times[after - 1])
        return totals[after - 1] + part * (totals[after] - totals[after - 1])
