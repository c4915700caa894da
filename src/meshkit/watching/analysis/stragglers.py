"""A job's account of waiting: what it costs, and which rank the others wait for. It does no I/O.

The rules:

- Whoever comes last waits least. A rank's *lateness* is the share of the time that the typical rank has waited, less
  its own share. What all ranks wait alike, such as the time of a transfer, thus counts against nobody.
- The latest rank of the last minute is a straggler if it stands out from the others, and if it was either late
  steadily, or the cause of most of the waiting. Uneven work and a delay that moves from rank to rank are neither.
- A rank that has only begun to be late is judged by the time since then, unless another was late just before.
- Its place is where it spends more of its time than the others do. That need not be where it is while they wait.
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
from meshkit.watching.analysis.rank_timings import Place, RankHistory

WINDOW = 60.0
WARNING_WINDOW, WARNING_COST = 300.0, 0.1
# A rank whose last call is older than the others' by this much takes no part in what they do now.
_LONGEST_LAG = 30.0
_SHORTEST_WINDOW, _FEWEST_CALLS = 0.5, 5
# The least that is worth a name: as a share of the time, and in seconds.
_LEAST_COST, _LEAST_LOSS = 0.03, 0.5
# A window is cut into so many parts. Lateness is steady, or stands out, if it is so many standard errors above zero.
_PARTS, _SIGNIFICANT = 12, 5.0
# A shorter window must be at least this long, and speak so much more clearly than the whole.
_SHORTEST_ONSET, _ONSET_ADVANTAGE = 4.0, 1.1
# With fewer ranks, their spread says nothing. More than that are not needed to tell what is typical.
_CROWD = 16
# A warning's window is cut into parts of this length. A checkpoint now and then falls into too few of them.
_WARNING_PART, _WARNING_PARTS_LATE = 15.0, 0.85


class Straggler(NamedTuple):
    rank: int
    # Its lateness.
    cost: float
    is_steady: bool
    # For people. Empty if its extra time is spread over the script.
    place: str


class Waiting(NamedTuple):
    seconds: float
    # The share of that time in which the typical rank has waited.
    share: float
    on_gpu: bool
    straggler: Straggler | None
    # For the straggler and any rank that is nearly as late: the seconds by which it is late in an average call.
    late_by: dict[int, float]

    def describe(self, members: Sequence[Member]) -> str:
        period = "the last minute" if abs(self.seconds - WINDOW) < 5 else f"the last {format_duration(self.seconds)}"
        if self.straggler is None:
            verdict = "no one rank is the cause" if self.share >= _LEAST_COST else "no rank is late"
            if self.on_gpu:
                return f"calls were under way for {self.share:.0%} of {period}; no one rank is late"
            return f"waiting cost {self.share:.0%} of {period}; {verdict}"
        rank, cost, is_steady, place = self.straggler
        text = f"waiting cost {cost:.0%} of {period}; rank {rank} ({printable(members[rank].hello.host, 255)}) "
        text += "came last throughout" if is_steady else "came last now and then"
        text += f", mostly at {place}" if place else ", at no one place in the script"
        if others := self.late_by.keys() - {rank}:
            text += f"; {name_ranks(others)} also late"
        if self.share - cost >= WARNING_COST and not self.on_gpu:
            text += f"; all ranks waited a further {self.share - cost:.0%}"
        return text

    def as_status(self) -> pb.WaitingStatus:
        status = pb.WaitingStatus(seconds=self.seconds, share=self.share)
        if self.straggler:
            status.straggler, status.cost, _, status.place = self.straggler
        return status


class WaitingAccount:
    def __init__(self) -> None:
        self._histories: dict[int, RankHistory] = {}
        self._on_gpu = False
        self._warned_of: set[int] = set()
        self._checked_at = -math.inf

    def add(self, rank: int, timings: pb.Timings, now: float) -> None:
        """Raises ValueError for timings that no rank would send."""
        history = self._histories.get(rank) or RankHistory()
        history.add(timings, now)
        self._histories[rank], self._on_gpu = history, timings.on_gpu

    def waiting(self, members: Sequence[Member], now: float) -> Waiting | None:
        """Of about the last minute. None if too little has happened in it."""
        whole = self._window(members, now, WINDOW)
        if whole is None or whole.calls < 1:
            return None
        for window in (_since_onset(whole), whole):
            if window and window.has_straggler():
                return self._summary(window, window)
        return Waiting(whole.seconds, whole.typical, self._on_gpu, None, {})

    def is_check_due(self, now: float) -> bool:
        return now >= self._checked_at + _WARNING_PART / 3

    def chronic_straggler(self, members: Sequence[Member], now: float) -> Waiting | None:
        """One that is to be warned of now."""
        self._checked_at = now
        window = self._window(members, now, WARNING_WINDOW)
        if window is None or window.seconds < 0.999 * WARNING_WINDOW or window.latest in self._warned_of:
            return None
        if window.cost < WARNING_COST:
            return None
        is_late = [part >= window.cost / 3 for part in window.parts(round(WARNING_WINDOW / _WARNING_PART))]
        if not (is_late[0] and is_late[-1] and statistics.fmean(is_late) >= _WARNING_PARTS_LATE):
            return None
        summary = self._summary(window, _Window(window.histories, window.end - WINDOW, window.end))
        self._warned_of.update(summary.late_by)
        return summary

    def lateness(self, members: Sequence[Member], bounds: Sequence[float]) -> dict[int, list[float | None]]:
        """Each rank's, in each part between two bounds. None where it has not been measured."""
        histories = self._of_members(members)
        found: dict[int, list[float | None]] = {rank: [None] * (len(bounds) - 1) for rank in histories}
        for part, (start, end) in enumerate(itertools.pairwise(bounds)):
            covering = {rank: each for rank, each in histories.items() if each.start <= start and end <= each.end}
            if len(covering) > 1:
                window = _Window(covering, start, end)
                for rank, share in window.shares.items():
                    found[rank][part] = max(window.typical - share, 0)
        return dict(sorted(found.items()))

    def _of_members(self, members: Sequence[Member]) -> dict[int, RankHistory]:
        """Forgets the ranks that have left."""
        self._histories = {rank: each for rank, each in self._histories.items() if not members[rank].departure}
        return self._histories

    def _window(self, members: Sequence[Member], now: float, seconds: float) -> _Window | None:
        """The last time, of up to that length, of which all ranks that make calls have told."""
        histories = self._of_members(members)
        newest = max((each.end for each in histories.values()), default=-math.inf)
        histories = {rank: each for rank, each in histories.items() if each.end >= newest - _LONGEST_LAG}
        if len(histories) < 2 or newest < now - 2 * WINDOW:
            return None
        end = min(each.end for each in histories.values())
        start = max(end - seconds, *(each.start for each in histories.values()))
        return _Window(histories, start, end) if end - start >= _SHORTEST_WINDOW else None

    def _summary(self, window: _Window, recent: _Window) -> Waiting:
        """The place is looked for in `recent`."""
        straggler = Straggler(window.latest, window.cost, window.is_steady(), recent.place_of(window.latest))
        call = window.seconds / max(window.calls, 1)
        lateness = {rank: window.typical - share for rank, share in window.shares.items()}
        late_by = {rank: late * call for rank, late in lateness.items() if late >= 0.7 * window.cost}
        return Waiting(window.seconds, window.typical, self._on_gpu, straggler, late_by)


class _Window:
    """Two or more ranks' waiting in some time."""

    def __init__(self, histories: Mapping[int, RankHistory], start: float, end: float) -> None:
        self.histories, self.start, self.end, self.seconds = histories, start, end, end - start
        self.shares = {rank: min(each.share(start, end), 1) for rank, each in histories.items()}
        self.latest, *self._others = sorted(self.shares, key=self.shares.__getitem__)
        self.typical = statistics.median(self.shares[rank] for rank in self._others)
        self.cost = self.typical - self.shares[self.latest]

    @property
    def calls(self) -> float:
        return self.histories[self.latest].calls(self.start, self.end)

    @property
    def _peers(self) -> list[RankHistory]:
        """Some that stand for all but the latest."""
        return [self.histories[rank] for rank in self._others[:: math.ceil(len(self._others) / _CROWD)]]

    def bounds(self, count: int) -> list[float]:
        return [self.start + self.seconds * part / count for part in range(count + 1)]

    def parts(self, count: int = _PARTS) -> list[float]:
        """The latest rank's lateness in each."""
        bounds = self.bounds(count)
        peers = zip(*(peer.shares(bounds) for peer in self._peers), strict=True)
        own = self.histories[self.latest].shares(bounds)
        return [statistics.median(shares) - share for shares, share in zip(peers, own, strict=True)]

    def is_steady(self, errors: float = _SIGNIFICANT) -> bool:
        """Parts are no shorter than a few calls, or neighbours would be alike only for sharing one."""
        count = min(_PARTS, int(self.calls), int(4 * self.seconds))
        if count < 3:
            return False
        parts = self.parts(count)
        return statistics.fmean(parts) * math.sqrt(count) >= errors * statistics.stdev(parts)

    def has_straggler(self) -> bool:
        if self.cost < _LEAST_COST or self.cost * self.seconds < _LEAST_LOSS or self.calls < 2:
            return False
        if len(self._others) >= _CROWD:  # one of many is the latest by chance
            above = statistics.quantiles((self.shares[rank] for rank in self._others), n=6)[-1] - self.typical
            if self.cost < _SIGNIFICANT * above:  # of a normal distribution, that is the standard deviation
                return False
        return self.cost >= 0.75 * self.typical or self.is_steady()

    def place_of(self, rank: int) -> str:
        own = self.histories[rank].places(self.start, self.end)
        peers = [peer.places(self.start, self.end) for peer in self._peers if peer is not self.histories[rank]]
        excess: dict[Place, float] = collections.defaultdict(float, own)
        for places in peers:
            for place, share in places.items():
                excess[place] -= share / len(peers)
        frames = {frame: share for (frame, library), share in excess.items() if not library}
        by_function: dict[str, float] = collections.defaultdict(float)
        for frame, share in frames.items():
            by_function[_function_of(frame)] += share
        most = max(by_function.values(), default=0)
        if most <= 0 or most < 0.45 * sum(by_function.values()):
            return ""
        frame = max((f for f in frames if by_function[_function_of(f)] == most), key=frames.__getitem__)
        inside = [library for (at, library), share in excess.items() if at == frame and library and share >= most / 2]
        return printable(frame, 300) + (f", inside {printable(inside[0], 300)}" if inside else "")


def _function_of(frame: str) -> str:
    path, _, rest = frame.rpartition(":")
    return path + rest.lstrip("0123456789")


def _since_onset(whole: _Window) -> _Window | None:
    """The end of the window in which some rank is most clearly late, if that rank has only just begun to be."""
    best, seconds = whole, whole.seconds
    clearest = _ONSET_ADVANTAGE * whole.cost * math.sqrt(seconds)
    while (seconds := 0.85 * seconds) >= _SHORTEST_ONSET:
        window = _Window(whole.histories, whole.end - seconds, whole.end)
        if window.cost * math.sqrt(seconds) > clearest:
            best, clearest = window, window.cost * math.sqrt(seconds)
    history, bounds = whole.histories[best.latest], best.bounds(3)
    # One long wait, as for a checkpoint, is no onset.
    if best is whole or min(map(history.calls, bounds, bounds[1:])) < _FEWEST_CALLS:
        return None
    if not best.is_steady(1.4 * _SIGNIFICANT):  # it is the clearest of many, perhaps by chance
        return None
    before = _Window(whole.histories, max(whole.start, best.start - best.seconds), best.start)
    return best if before.latest == best.latest or before.cost < best.cost / 2 else None
