"""A job's account of waiting: what it costs, and which rank the others wait for. It does no I/O.

The rules:

- Whoever comes last waits least. A rank's *lateness* is the share of the time that the typical rank has waited, less
  its own share. What all ranks wait alike, such as the time of a transfer, thus counts against nobody.
- The latest rank of the last minute is a straggler if it stands out from the others, and if it was either late
  steadily, or the cause of most of the waiting. Uneven work and a delay that moves from rank to rank are neither.
- A rank that has only begun to be late is judged by the time since then, unless another was late just before.
  Then it may be a delay that moves, so the rank must first be late steadily for twenty seconds.
- Its location is where it spends more of its time than the others do. That need not be where it is while they wait.
- A straggler is warned of once, when it has cost a tenth of five minutes, and was late through nearly all of them.
"""

from __future__ import annotations

import collections
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from meshkit.master.member import Member
from meshkit.text import format_duration, name_ranks, printable
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.analysis.rank_timings import LocationKey, RankTimings

WINDOW = 60.0
WARNING_WINDOW = 300.0
WARNING_COST = 0.1
# A rank whose last call is older than the others' by this much takes no part in what they do now.
_LONGEST_LAG = 30.0
_SHORTEST_WINDOW = 0.5
# Each third of the time since an onset needs so many calls.
_FEWEST_CALLS = 5
# The least that is worth a name: as a share of the time, and in seconds.
_LEAST_COST = 0.03
_LEAST_LOSS = 0.5
# A window is cut into so many parts. Lateness is steady, or stands out, if it is so many standard errors above zero.
_PARTS = 12
_SIGNIFICANT = 5.0
# A shorter window must be at least this long, and speak so much more clearly than the whole.
_SHORTEST_ONSET = 4.0
_ONSET_ADVANTAGE = 1.1
# Each shorter window that is tried has this share of the last one's length.
_SHRINK = 0.85
# A rank that has been late steadily for so long is the straggler, whoever was late before.
_LASTING = 20.0
# After so long without a call, a summary is of the past.
STALE_AFTER = 5.0
# With fewer ranks, their spread says nothing. More than that are not needed to tell what is typical.
_MANY_RANKS = 16
# A warning's window is cut into parts of this length. A checkpoint now and then falls into too few of them.
_WARNING_PART = 15.0
_WARNING_PARTS_LATE = 0.85
# A rank is named beside the straggler if it has this share of the straggler's lateness.
_NEARLY_AS_LATE = 0.7
# A rank that has caused this share of the waiting is a straggler, even if it was not late steadily.
_MOST_OF_THE_WAITING = 0.75
# A location is named if its function has this share of the straggler's extra time.
_MOST_OF_THE_EXCESS = 0.45


class Straggler(NamedTuple):
    """The rank that the others wait for."""

    rank: int
    # Its lateness, which is the share of the time that it has cost the job.
    cost: float
    is_steady: bool
    # Where it spends its extra time, for people. Empty if that is spread over the script.
    location: str


class WaitingSummary(NamedTuple):
    """What waiting has cost a job in the last `seconds`, and who has caused it."""

    seconds: float
    # The share of that time in which the typical rank has waited.
    share: float
    on_gpu: bool
    straggler: Straggler | None
    # For the straggler and any rank that is nearly as late: the seconds by which it is late in an average call.
    late_by: dict[int, float]

    def describe(self, members: Sequence[Member], is_stale: bool = False) -> str:
        length = "minute" if abs(self.seconds - WINDOW) < 5 else format_duration(self.seconds)
        period = f"the {length} up to the job's last call" if is_stale else f"the last {length}"
        if self.straggler is None:
            conclusion = "no one rank is the cause" if self.share >= _LEAST_COST else "no rank is late"
            if self.on_gpu:
                return f"calls were under way for {self.share:.0%} of {period}; no one rank is late"
            return f"waiting cost {self.share:.0%} of {period}; {conclusion}"
        rank, cost, is_steady, location = self.straggler
        text = f"waiting cost {cost:.0%} of {period}; rank {rank} ({printable(members[rank].hello.host, 255)}) "
        text += "came last throughout" if is_steady else "came last now and then"
        text += f", mostly at {location}" if location else ", at no one place in the script"
        if others := self.late_by.keys() - {rank}:
            text += f"; {name_ranks(others)} also late"
        if self.share - cost >= WARNING_COST and not self.on_gpu:
            text += f"; all ranks waited a further {self.share - cost:.0%}"
        return text

    def as_status(self) -> pb.WaitingStatus:
        status = pb.WaitingStatus(seconds=self.seconds, share=self.share)
        if self.straggler:
            status.straggler = self.straggler.rank
            status.cost = self.straggler.cost
            status.location = self.straggler.location
        return status


class WaitingAccount:
    """The timings of all of one job's ranks."""

    def __init__(self) -> None:
        self._timings: dict[int, RankTimings] = {}
        self._on_gpu = False
        self._warned_of: set[int] = set()
        self._checked_at = -math.inf
        # When the last call that any rank has reported ended.
        self.last_call_at: float | None = None

    def add(self, rank: int, timings: pb.Timings, now: float) -> None:
        """Takes a rank's report. Raises ValueError for timings that no rank would send."""
        history = self._timings.get(rank) or RankTimings()
        history.add(timings, now)
        self._timings[rank] = history
        self._on_gpu = timings.on_gpu
        self.last_call_at = max(history.end, self.last_call_at or -math.inf)

    def waiting(self, members: Sequence[Member], now: float) -> WaitingSummary | None:
        """Returns the summary of about the last minute, or None if too little has happened in it."""
        whole = self._window(members, now, WINDOW)
        if whole is None or whole.calls < 1:
            return None
        window = next((each for each in (_since_onset(whole), whole) if each and each.has_straggler()), None)
        if window:
            summary = self._summary(window, window)
        else:
            summary = WaitingSummary(whole.seconds, whole.typical, self._on_gpu, None, {})
        if whole.seconds > _LASTING:
            recent = _Window(whole.timings_by_rank, whole.end - _LASTING, whole.end)
            if recent.latest not in summary.late_by and recent.has_straggler() and recent.is_late_call_after_call():
                return self._summary(recent, recent)
        return summary

    def straggler_to_warn_of(self, members: Sequence[Member], now: float) -> WaitingSummary | None:
        """Returns a summary with a straggler that is to be warned of now, if any. It looks only every few seconds."""
        if now < self._checked_at + _WARNING_PART / 3:
            return None
        self._checked_at = now
        window = self._window(members, now, WARNING_WINDOW)
        if window is None or window.seconds < 0.999 * WARNING_WINDOW or window.latest in self._warned_of:
            return None
        if window.cost < WARNING_COST:
            return None
        is_late = [part >= window.cost / 3 for part in window.parts(round(WARNING_WINDOW / _WARNING_PART))]
        if not (is_late[0] and is_late[-1] and statistics.fmean(is_late) >= _WARNING_PARTS_LATE):
            return None
        summary = self._summary(window, _Window(window.timings_by_rank, window.end - WINDOW, window.end))
        self._warned_of.update(summary.late_by)
        return summary

    def lateness(self, members: Sequence[Member], bounds: Sequence[float]) -> dict[int, list[float | None]]:
        """Returns each rank's lateness in each part between two bounds, or None where it has not been measured."""
        timings_by_rank = self._current_timings(members)
        found: dict[int, list[float | None]] = {rank: [None] * (len(bounds) - 1) for rank in timings_by_rank}
        for part, (start, end) in enumerate(itertools.pairwise(bounds)):
            covering = {rank: each for rank, each in timings_by_rank.items() if each.start <= start and end <= each.end}
            if len(covering) > 1:
                window = _Window(covering, start, end)
                for rank, share in window.shares.items():
                    found[rank][part] = max(window.typical - share, 0)
        return dict(sorted(found.items()))

    def _current_timings(self, members: Sequence[Member]) -> dict[int, RankTimings]:
        """Forgets the ranks that have left, and returns the others' timings."""
        self._timings = {rank: each for rank, each in self._timings.items() if not members[rank].departure}
        return self._timings

    def _window(self, members: Sequence[Member], now: float, seconds: float) -> _Window | None:
        """Returns the latest stretch of up to that length on which all ranks that make calls have reported."""
        timings_by_rank = self._current_timings(members)
        newest = max((each.end for each in timings_by_rank.values()), default=-math.inf)
        timings_by_rank = {rank: each for rank, each in timings_by_rank.items() if each.end >= newest - _LONGEST_LAG}
        if len(timings_by_rank) < 2 or newest < now - 2 * WINDOW:
            return None
        end = min(each.end for each in timings_by_rank.values())
        start = max(end - seconds, *(each.start for each in timings_by_rank.values()))
        return _Window(timings_by_rank, start, end) if end - start >= _SHORTEST_WINDOW else None

    def _summary(self, window: _Window, recent: _Window) -> WaitingSummary:
        """Summarises a window that has a straggler, whose location is looked for in `recent`."""
        straggler = Straggler(window.latest, window.cost, window.is_steady(), recent.location_of(window.latest))
        call = window.seconds / max(window.calls, 1)
        lateness = {rank: window.typical - share for rank, share in window.shares.items()}
        late_by = {rank: late * call for rank, late in lateness.items() if late >= _NEARLY_AS_LATE * window.cost}
        return WaitingSummary(window.seconds, window.typical, self._on_gpu, straggler, late_by)


class _Window:
    """The waiting of two or more ranks in one stretch of time."""

    def __init__(self, timings_by_rank: Mapping[int, RankTimings], start: float, end: float) -> None:
        self.timings_by_rank = timings_by_rank
        self.start, self.end = start, end
        self.seconds = end - start
        # By rank, the share of the time that it has waited.
        self.shares = {rank: min(each.share(start, end), 1) for rank, each in timings_by_rank.items()}
        self.latest, *self._others = sorted(self.shares, key=self.shares.__getitem__)
        self.typical = statistics.median(self.shares[rank] for rank in self._others)
        self.cost = self.typical - self.shares[self.latest]

    @property
    def calls(self) -> float:
        return self.timings_by_rank[self.latest].calls(self.start, self.end)

    @property
    def _peers(self) -> list[RankTimings]:
        """The timings of a sample of the ranks other than the latest."""
        return [self.timings_by_rank[rank] for rank in self._others[:: math.ceil(len(self._others) / _MANY_RANKS)]]

    def bounds(self, count: int) -> list[float]:
        return [self.start + self.seconds * part / count for part in range(count + 1)]

    def parts(self, count: int = _PARTS) -> list[float]:
        """Returns the latest rank's lateness in each of `count` equal parts."""
        bounds = self.bounds(count)
        peers = zip(*(peer.shares(bounds) for peer in self._peers), strict=True)
        own = self.timings_by_rank[self.latest].shares(bounds)
        return [statistics.median(shares) - share for shares, share in zip(peers, own, strict=True)]

    def is_steady(self, errors: float = _SIGNIFICANT) -> bool:
        """Whether the latest rank's mean lateness over the parts is so many standard errors above zero."""
        # A part is no shorter than a call or a period, or neighbours would be alike only for sharing one.
        count = min(_PARTS, int(self.calls), int(4 * self.seconds))
        if count < 3:
            return False
        parts = self.parts(count)
        return statistics.fmean(parts) * math.sqrt(count) >= errors * statistics.stdev(parts)

    def is_late_call_after_call(self) -> bool:
        """Whether the latest rank is late in many calls, and too steadily for a window that was picked by chance.

        One long wait, as for a checkpoint, is not enough.
        """
        history, bounds = self.timings_by_rank[self.latest], self.bounds(3)
        return min(map(history.calls, bounds, bounds[1:])) >= _FEWEST_CALLS and self.is_steady(1.4 * _SIGNIFICANT)

    def has_straggler(self) -> bool:
        if self.cost < _LEAST_COST or self.cost * self.seconds < _LEAST_LOSS or self.calls < 2:
            return False
        if len(self._others) >= _MANY_RANKS:  # one of many is the latest by chance
            above = statistics.quantiles((self.shares[rank] for rank in self._others), n=6)[-1] - self.typical
            if self.cost < _SIGNIFICANT * above:  # of a normal distribution, that is the standard deviation
                return False
        return self.cost >= _MOST_OF_THE_WAITING * self.typical or self.is_steady()

    def location_of(self, rank: int) -> str:
        """Returns where a rank spends more time than the others do, or "" if that is no one function."""
        own = self.timings_by_rank[rank].locations(self.start, self.end)
        peers = [peer.locations(self.start, self.end) for peer in self._peers if peer is not self.timings_by_rank[rank]]
        excess: dict[LocationKey, float] = collections.defaultdict(float, own)
        for locations in peers:
            for location, share in locations.items():
                excess[location] -= share / len(peers)
        frames = {frame: share for (frame, library), share in excess.items() if not library}
        by_function: dict[str, float] = collections.defaultdict(float)
        for frame, share in frames.items():
            by_function[_function_of(frame)] += share
        most = max(by_function.values(), default=0)
        if most <= 0 or most < _MOST_OF_THE_EXCESS * sum(by_function.values()):
            return ""
        frame = max((f for f in frames if by_function[_function_of(f)] == most), key=frames.__getitem__)
        inside = [library for (at, library), share in excess.items() if at == frame and library and share >= most / 2]
        return printable(frame, 300) + (f", inside {printable(inside[0], 300)}" if inside else "")


def _function_of(frame: str) -> str:
    """Drops the line from a frame such as "train.py:31 in load_batch"."""
    path, _, rest = frame.rpartition(":")
    return path + rest.lstrip("0123456789")


def _since_onset(whole: _Window) -> _Window | None:
    """Returns the end of the window in which some rank is most clearly late, if it has only just begun to be."""
    # Noise falls with the root of a window's length, so the cost times that root says how clear it is.
    best = whole
    clearest = _ONSET_ADVANTAGE * whole.cost * math.sqrt(whole.seconds)
    seconds = _SHRINK * whole.seconds
    while seconds >= _SHORTEST_ONSET:
        window = _Window(whole.timings_by_rank, whole.end - seconds, whole.end)
        clarity = window.cost * math.sqrt(seconds)
        if clarity > clearest:
            best, clearest = window, clarity
        seconds *= _SHRINK
    if best is whole or not best.is_late_call_after_call():
        return None
    before = _Window(whole.timings_by_rank, max(whole.start, best.start - best.seconds), best.start)
    return best if before.latest == best.latest or before.cost < best.cost / 2 else None
