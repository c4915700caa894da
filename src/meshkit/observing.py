"""Shows a call to whoever watches: torch's profiler, and with `progress`, the terminal."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from meshkit.client.record import CallRecord
from meshkit.text import describe_call, format_duration, format_size

T = TypeVar("T")

_PROGRESS_INTERVAL = 2.0


def traced(function: Callable[..., T], verb: str, tag: object) -> Callable[..., T]:
    """While torch's profiler records, the function appears in its trace as the call."""
    profiler = sys.modules.get("torch.autograd.profiler")
    if profiler is None or not getattr(profiler, "_is_profiler_enabled", False):
        return function

    def recorded(*arguments: Any) -> T:
        with profiler.record_function(f"meshkit.{describe_call(verb, tag)}"):
            return function(*arguments)

    return recorded


class Progress:
    """Is told of every piece that moves. A call that lasts gets a line now and then."""

    def __init__(self, record: CallRecord, rank: int) -> None:
        self._record, self._rank = record, rank
        self._call: object = None
        self._moved, self._started, self._shown = 0, 0.0, 0.0

    def __call__(self, count: int) -> None:
        now = time.monotonic()
        if self._record.call is not self._call:
            self._call, self._moved, self._started, self._shown = self._record.call, 0, now, now
        self._moved += count
        if now >= self._shown + _PROGRESS_INTERVAL:
            self._shown, seconds = now, now - self._started
            sys.stderr.write(
                f"meshkit: rank {self._rank} has sent and received {format_size(self._moved)} in "
                f"{self._record.last_call()}, in {format_duration(seconds)} ({format_size(self._moved / seconds)}/s)\n"
            )
