"""What the master keeps of one rank's timings."""

from __future__ import annotations

import array
import bisect
import collections
import math
from collections.abc import Sequence

from meshkit.v1 import master_pb2 as pb

# For how many seconds the periods are kept, and the places.
_PERIODS_KEPT, _PLACES_KEPT = 360.0, 75.0
# A report that begins further than this from the end of the last follows one that was lost.
_LARGEST_GAP = 2.0

# A frame, and the library's function inside it or nothing.
Place = tuple[str, str]


class RankHistory:
    """Running totals at the ends of the rank's periods, on the master's clock. In between they grow evenly."""

    def __init__(self) -> None:
        self._times, self._waited, self._calls = array.array("d"), array.array("d"), array.array("d")
        # Each report's start, end and places. Those are few and seldom read, and take far less memory as bytes.
        self._places: collections.deque[tuple[float, float, bytes]] = collections.deque()

    @property
    def start(self) -> float:
        return self._times[0]

    @property
    def end(self) -> float:
        return self._times[-1]

    def add(self, timings: pb.Timings, now: float) -> None:
        """Raises ValueError for timings that no rank would send."""
        numbers = [timings.age, *timings.seconds, *timings.waited, *(place.seconds for place in timings.places)]
        is_whole = 0 < len(timings.seconds) == len(timings.waited) == len(timings.calls)
        if not (is_whole and min(numbers) >= 0 and math.isfinite(sum(numbers))):
            raise ValueError("its timings are malformed")
        start = time = now - timings.age - sum(timings.seconds)
        if not self._times or abs(start - self.end) > _LARGEST_GAP:
            self._times, self._waited, self._calls = (array.array("d", [first]) for first in (start, 0, 0))
            self._places.clear()
        for seconds, waited, calls in zip(timings.seconds, timings.waited, timings.calls, strict=True):
            time += seconds
            self._times.append(max(time, self.end))
            self._waited.append(self._waited[-1] + waited)
            self._calls.append(self._calls[-1] + calls)
        self._places.append((start, time, pb.Timings(places=timings.places).SerializeToString()))
        while self._places[0][1] < time - _PLACES_KEPT:
            self._places.popleft()
        outdated = bisect.bisect_left(self._times, time - _PERIODS_KEPT) - 1
        if outdated > 0:
            del self._times[:outdated], self._waited[:outdated], self._calls[:outdated]

    def shares(self, bounds: Sequence[float]) -> list[float]:
        """For each part between two bounds, the share of it that the rank has waited."""
        totals = [self._total(self._waited, time) for time in bounds]
        return [(totals[i + 1] - totals[i]) / (bounds[i + 1] - bounds[i]) for i in range(len(bounds) - 1)]

    def share(self, start: float, end: float) -> float:
        return (self._total(self._waited, end) - self._total(self._waited, start)) / (end - start)

    def calls(self, start: float, end: float) -> float:
        return self._total(self._calls, end) - self._total(self._calls, start)

    def places(self, start: float, end: float) -> dict[Place, float]:
        """The share of the time that the script has spent at each, in the reports that touch that time."""
        reports = [report for report in self._places if report[1] > start and report[0] < end]
        seconds = sum(until - since for since, until, _ in reports)
        shares: dict[Place, float] = collections.defaultdict(float)
        for _, _, data in reports if seconds else ():
            for place in pb.Timings.FromString(data).places:
                shares[place.frame, place.library] += place.seconds / seconds
        return shares

    def _total(self, totals: array.array[float], time: float) -> float:
        times = self._times
        after = bisect.bisect_right(times, time)
        if after in (0, len(times)):
            return totals[after and -1]
        part = (time - times[after - 1]) / (times[after] - times[after - 1])
        return totals[after - 1] + part * (totals[after] - totals[after - 1])
