"""A rank's part in `meshkit trace`: it records its calls for a while, and sends them as they complete."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from meshkit.process.gil import short_switch_interval
from meshkit.settings import MIN_MESSAGE_SIZE
from meshkit.v1 import master_pb2 as pb


class CallLog(Protocol):
    """A record of the calls since it was made. Times are those of `time.monotonic`."""

    # The seconds between two uses of `take`.
    interval: float
    # For people: what it has missed.
    note: str

    def take(self) -> Iterable[pb.TracePart.Call]:
        """Returns the calls that have completed since the last time."""

    def close(self) -> Iterable[pb.TracePart.Call]:
        """Stops recording, and returns the rest, with the calls that are still under way."""


class Tracer:
    """Carries out the master's orders to start and stop a trace. Only the sampler's thread uses it."""

    def __init__(self, open_log: Callable[[], CallLog], send: Callable[[pb.FromRank], None]) -> None:
        self._open_log = open_log
        self._send = send
        self._log: CallLog | None = None
        self._take_at = self._stop_at = 0.0
        self._most_calls = self._sent = 0
        self._while_tracing = contextlib.ExitStack()

    @property
    def is_on(self) -> bool:
        return self._log is not None

    def on_order(self, order: pb.TraceOrder) -> None:
        if order.kind != pb.TraceOrder.START:
            self.stop()
            return
        # An earlier trace is still on if its stream broke. Its last part would be taken for the end of this one.
        self._close_log()
        self._log = self._open_log()
        self._stop_at = time.monotonic() + order.seconds
        self._most_calls = order.most_calls
        self._sent = 0
        # By default a thread that wants the GIL waits for 5 ms, which would blur the clock that the master reads.
        self._while_tracing.enter_context(short_switch_interval())

    def tick(self) -> float:
        """Sends the completed calls if that is due. Returns the seconds until it must be called again."""
        now = time.monotonic()
        if self._log and now >= self._take_at:
            self._take_at = now + self._log.interval
            self._pass_on(self._log.take())
            if now >= self._stop_at or self._sent >= self._most_calls:
                self.stop()
        return max(self._take_at - time.monotonic(), 0) if self._log else math.inf

    def stop(self, why: str = "") -> None:
        """Sends the rest of the trace, if one is on. `why` tells the user why it ends early."""
        log = self._log
        if log is None:
            return
        self._pass_on(self._close_log())
        if self._sent >= self._most_calls:
            why = f"only its first {self._most_calls:,} calls are in the trace"
        note = "; ".join(filter(None, [why, log.note]))
        self._send(pb.FromRank(trace_part=pb.TracePart(is_last=True, note=note)))

    def _close_log(self) -> Iterable[pb.TracePart.Call]:
        log, self._log = self._log, None
        self._while_tracing.close()
        return log.close() if log else ()

    def _pass_on(self, calls: Iterable[pb.TracePart.Call]) -> None:
        for part in self._in_parts(calls):
            self._send(pb.FromRank(trace_part=part))

    def _in_parts(self, calls: Iterable[pb.TracePart.Call]) -> Iterator[pb.TracePart]:
        """Packs calls into parts that fit the smallest message limit, until the trace has its most calls."""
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
