"""Shows a call to whoever watches: torch's profiler, and with `progress`, the terminal."""

from __future__ import annotations

import collections
import sys
import time
from typing import TypeVar

from meshkit.core.call import Call, Steps
from meshkit.protocol import MOST_TRACED_CALLS
from meshkit.text import format_duration, format_size

T = TypeVar("T")

PROFILER = "torch.autograd.profiler"
_PROGRESS_INTERVAL = 2.0


def traced(call: Call, steps: Steps[T]) -> Steps[T]:
    """While torch's profiler records, the steps appear in its trace as the call."""
    profiler = sys.modules.get(PROFILER)
    if profiler is None or not getattr(profiler, "_is_profiler_enabled", False):
        return steps

    def recorded() -> Steps[T]:
        with profiler.record_function(f"meshkit.{call}"):
            return (yield from steps)

    return recorded()


class ProgressMeter:
    """Is told of every piece that moves. A call that lasts gets a line now and then."""

    def __init__(self, call: Call) -> None:
        self._call, self._rank = str(call), call.topology.rank
        self._moved = 0
        self._started = self._shown = time.monotonic()

    def __call__(self, count: int) -> None:
        now = time.monotonic()
        self._moved += count
        if now >= self._shown + _PROGRESS_INTERVAL:
            self._shown, seconds = now, now - self._started
            sys.stderr.write(
                f"meshkit: rank {self._rank} has sent and received {format_size(self._moved)} in "
                f"{self._call}, in {format_duration(seconds)} ({format_size(self._moved / seconds)}/s)\n"
            )


class Timeline:
    """The thread that has the group's turn adds to it. Another takes from `completed`, and reads `under_way`."""

    def __init__(self) -> None:
        self.began_at = time.monotonic()
        self.under_way: dict[Call, float] = {}
        # Verb, tag, number, start and end. A Call itself is used again.
        self.completed: collections.deque[tuple[str, str, int, float, float]] = collections.deque()

    def open(self, call: Call) -> None:
        self.under_way[call] = time.monotonic()

    def complete(self, call: Call) -> None:
        start = self.under_way.pop(call, self.began_at)
        if len(self.completed) < MOST_TRACED_CALLS:  # calls can be made faster than they are taken
            self.completed.append((call.verb, call.tag, call.number, start, time.monotonic()))
