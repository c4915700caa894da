"""A rank's part in `meshkit trace`: it notes its calls for a while, and sends them as they complete."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from meshkit.settings import MIN_MESSAGE_SIZE
from meshkit.v1 import master_pb2 as pb

# A thread that wants the GIL waits for 5 ms by default. That would blur the clock that the master asks for.
_SWITCH_INTERVAL = 0.0002


class CallLog(Protocol):
    """The calls since it was made. Times are those of `time.monotonic`."""

    # The seconds between two uses of `take`.
    interval: float
    # For people: what it has missed.
    note: str

    def take(self) -> Iterable[pb.TracePart.Call]:
        """Calls that have completed, each once."""

    def close(self) -> Iterable[pb.TracePart.Call]:
        """The rest, with those that are still under way."""


class Tracer:
    """Only the sampler's thread uses it."""

    def __init__(self, open_log: Callable[[], CallLog], send: Callable[[pb.FromRank], None]) -> None:
        self._open_log, self._send = open_log, send
        self._log: CallLog | None = None
        self._take_at = self._stop_at = 0.0
        self._most_calls = self._sent = 0
        self._switch_intervals = (0.0, 0.0)  # the script's, and the one that has replaced it

    @property
    def is_on(self) -> bool:
        return self._log is not None

    def obey(self, order: pb.TraceOrder) -> None:
        self.stop()
        if order.kind == pb.TraceOrder.START:
            self._log = self._open_log()
            self._stop_at, self._most_calls, self._sent = time.monotonic() + order.seconds, order.most_calls, 0
            before = sys.getswitchinterval()
            sys.setswitchinterval(min(before, _SWITCH_INTERVAL))
            self._switch_intervals = (before, sys.getswitchinterval())

    def tick(self) -> float:
        """Returns the seconds until it is needed again."""
        now = time.monotonic()
        if self._log and now >= self._take_at:
            self._take_at = now + self._log.interval
            self._pass_on(self._log.take())
            if now >= self._stop_at or self._sent >= self._most_calls:
                self.stop()
        return max(self._take_at - time.monotonic(), 0) if self._log else math.inf

    def stop(self, why: str = "") -> None:
        log, self._log = self._log, None
        if log is None:
            return
        if sys.getswitchinterval() == self._switch_intervals[1]:
            sys.setswitchinterval(self._switch_intervals[0])
        self._pass_on(log.close())
        if self._sent >= self._most_calls:
            why = f"only its first {self._most_calls:,} calls are in the trace"
        note = "; ".join(filter(None, [why, log.note]))
        self._send(pb.FromRank(trace_part=pb.TracePart(is_last=True, note=note)))

    def _pass_on(self, calls: Iterable[pb.TracePart.Call]) -> None:
        for part in self._in_parts(calls):
            self._send(pb.FromRank(trace_part=part))

    def _in_parts(self, calls: Iterable[pb.TracePart.Call]) -> Iterator[pb.TracePart]:
        part, size = pb.TracePart(), 0
        for call in calls:
            if self._sent >= self._most_calls:
                break
            part.calls.append(call)
            self._sent += 1
            size += call.ByteSize() + 4
            if size > MIN_MESSAGE_SIZE // 2:
                yield part
                part, size = pb.TracePart(), 0
        if part.calls:
            yield part
