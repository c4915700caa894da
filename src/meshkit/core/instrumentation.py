"""Shows calls to observers: torch's profiler, the terminal under the setting `progress`, and `meshkit trace`."""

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
    """Returns the steps, wrapped so that they appear in the trace of torch's profiler if that is recording."""
    profiler = sys.modules.get(PROFILER)
    if profiler is None or not getattr(profiler, "_is_profiler_enabled", False):
        return steps

    def recorded() -> Steps[T]:
        with profiler.record_function(f"meshkit.{call}"):
            return (yield from steps)

    return recorded()


class ProgressMeter:
    """Counts the bytes that a call moves, and prints a line now and then while the call lasts."""

    def __init__(self, call: Call) -> None:
        self._call = str(call)
        self._rank = call.topology.rank
        self._moved = 0
        self._started = self._shown = time.monotonic()

    def __call__(self, count: int) -> None:
        now = time.monotonic()
        self._moved += count
        if now >= self._shown + _PROGRESS_INTERVAL:
            self._shown = now
            seconds = now - self._started
            sys.stderr.write(
                f"meshkit: rank {self._rank} has sent and received {format_size(self._moved)} in "
                f"{self._call}, in {format_duration(seconds)} ({format_size(self._moved / seconds)}/s)\n"
            )


class Timeline:
    """Records when each of a group's calls began and ended, for `meshkit trace`.

    The thread that has the group's turn adds to it. Another takes from `completed`, and reads `under_way`.
    """

    def __init__(self) -> None:
        self.began_at = time.monotonic()
        self.under_way: dict[Call, float] = {}
        # Verb, tag, number, start and end. The Call itself is not kept, because it is used again.
        self.completed: collections.deque[tuple[str, str, int, float, float]] = collections.deque()

    def open(self, call: Call) -> None:
        self.under_way[call] = time.monotonic()

    def complete(self, call: Call) -> None:
        start = self.under_way.pop(call, self.began_at)
        if len(self.completed) < MOST_TRACED_CALLS:  # calls can be made faster than they are taken
            self.completed.append((call.verb, call.tag, call.number, start, time.monotonic()))
