"""A thread that samples where the script is, and tells the master how long it has waited in its calls.

Time is cut into intervals, and each is sampled at a random moment, so that no rhythm of the script's can hide from it.
Samples are summed into periods of at least a quarter of a second. A period ends only once a call has completed, so a
rank that hangs, or makes no calls, reports nothing. Every few seconds the ended periods go to the master as Timings.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import queue
import random
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Protocol

from meshkit.text import describe_exception, printable_lines, warn
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.sampling.script_thread import Location, ScriptThread, location_of, most_frequent
from meshkit.watching.sampling.tracer import CallLog, Tracer

# Just often enough that, by default, the reports take the place of heartbeats.
REPORT_INTERVAL = 6.5
_SHORTEST_PERIOD = 0.25
# The share of a core that sampling may use. Where it would cost more, intervals grow longer.
_CPU_BUDGET = 0.005
_LONGEST_INTERVAL = 0.2
# How long stopping waits for the last part of a trace.
_STOP_TIME = 1.0


class SampledCalls(Protocol):
    """What the sampler needs to know of one library's calls. Only the sampler's thread uses it."""

    # The seconds between two samples.
    interval: float
    # Whether the calls run on a GPU, which the script does not wait for, or waits for by spinning.
    on_gpu: bool

    def progress(self) -> tuple[int, float]:
        """Returns the calls that have completed, and the seconds of waiting measured, since this was last called."""

    def is_measuring(self, script: ScriptThread) -> bool:
        """Whether the script is in a call that measures its own waiting."""

    def is_waiting(self, script: ScriptThread, frame: FrameType) -> bool:
        """Whether the script waits in a call that does not measure its own waiting."""

    def log(self) -> CallLog:
        """Starts to record each call, for a trace."""


class _InCall(enum.Enum):
    """What a sample finds when the script is in a call."""

    WAITING = enum.auto()
    # The call measures its own waiting, so the sample adds nothing.
    MEASURING = enum.auto()


class Sampler:
    """One rank's sampling thread. It starts with the master's first greeting, and also runs the rank's traces."""

    def __init__(self, script: ScriptThread, calls: SampledCalls, send: Callable[[pb.FromRank], None]) -> None:
        self._script = script
        self._calls = calls
        self._send = send
        self._tracer = Tracer(calls.log, send)
        self._random = random.Random()
        # The master's orders about a trace. None ends the thread.
        self._orders: queue.SimpleQueue[pb.TraceOrder | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="meshkit-sampler", daemon=True)
        self._is_stopped = False
        self._shortest_interval = 0.0
        # The period that is under way. It begins with the first call.
        self._began_at: float | None = None
        self._waited = 0.0
        self._locations: dict[Location, float] = collections.defaultdict(float)
        # The periods that have ended since the last report. The stream's thread reports too.
        self._lock = threading.Lock()
        self._timings = pb.Timings()
        self._ended_at = 0.0
        self._ended_locations: dict[Location, float] = collections.defaultdict(float)

    def handle(self, message: pb.ToRank) -> None:
        """Takes each of the master's messages, on the stream's thread."""
        match message.WhichOneof("body"):
            case "greeting" if not (self._thread.ident or self._is_stopped):
                with contextlib.suppress(RuntimeError):  # no more threads can start, and a job can do without
                    self._thread.start()
            case "state_request":
                self._report()
            case "warning":
                warn(printable_lines(message.warning))
            case "trace_order":
                self._send(pb.FromRank(trace_part=pb.TracePart(clock=time.monotonic())))
                if message.trace_order.kind != pb.TraceOrder.READ_CLOCK:
                    self._orders.put(message.trace_order)

    def stop(self) -> None:
        """Stops the thread, and returns once the rest of any trace is on its way."""
        self._is_stopped = True
        self._orders.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_STOP_TIME)

    def _run(self) -> None:
        try:
            while self._sample_until(time.monotonic() + REPORT_INTERVAL * self._random.uniform(0.9, 1.1)):
                self._report()
        except Exception as error:
            warn(f"this rank's waiting is not measured any more: {describe_exception(error)}")
        finally:
            self._tracer.stop("its process left the job during the trace")

    def _sample_until(self, end: float) -> bool:
        """Samples until that time. Returns False if the sampler has been stopped."""
        own_cpu_time = time.thread_time()
        samples = 0
        start = sampled_at = checked_at = time.monotonic()
        cpu_time = self._script.cpu_time()
        found: Location | _InCall | None = None
        while start < end:
            interval = max(self._calls.interval, self._shortest_interval)
            due = start + interval * self._random.random()
            if not self._sleep_until(due):
                return False
            now, cpu_now = time.monotonic(), self._script.cpu_time()
            # A sample that comes late stands for all the intervals that it has missed.
            intervals = 1 + int((now - due) / interval)
            if found is None or cpu_now != cpu_time or self._calls.on_gpu:  # a thread that has not run is where it was
                found = self._look()
            self._count(found, interval, intervals, now - due, idle=(now - sampled_at) - (cpu_now - cpu_time))
            start += intervals * interval
            sampled_at, cpu_time = now, cpu_now
            samples += 1
            if now >= checked_at + _SHORTEST_PERIOD:
                checked_at = now
                self._check_progress(now)
        if not self._tracer.is_on:
            cost = (time.thread_time() - own_cpu_time) / samples
            self._shortest_interval = min(cost / _CPU_BUDGET, _LONGEST_INTERVAL)
        return True

    def _sleep_until(self, due: float) -> bool:
        """Serves any trace until that time. Returns False if the sampler has been stopped."""
        while (left := due - time.monotonic()) > 0:
            try:
                order = self._orders.get(timeout=min(left, self._tracer.tick()))
            except queue.Empty:
                continue
            if order is None:
                return False
            self._tracer.on_order(order)
        return not self._is_stopped

    def _look(self) -> Location | _InCall:
        frame = None if self._calls.is_measuring(self._script) else self._script.frame()
        if frame is None:
            return _InCall.MEASURING
        return _InCall.WAITING if self._calls.is_waiting(self._script, frame) else location_of(frame)

    def _count(self, found: Location | _InCall, interval: float, intervals: int, delay: float, idle: float) -> None:
        """Adds a sample that came `delay` seconds late.

        `idle` is how long the script has not run since the last one.
        """
        if isinstance(found, Location):
            self._locations[found] += interval * intervals
        elif found is _InCall.WAITING and self._calls.on_gpu:
            self._waited += interval
        elif found is _InCall.WAITING:
            # A sample that needs the GIL is put off until the script lets go of it, as it does when it begins to wait.
            # That wait had begun at an interval's moment only if the script has been idle for long enough.
            self._waited += interval * sum(delay - missed * interval <= idle for missed in range(intervals))

    def _check_progress(self, now: float) -> None:
        """Ends the period that is under way, if a call has completed in it."""
        calls, measured = self._calls.progress()
        self._waited += measured
        if not calls:
            return
        with self._lock:
            if self._began_at is not None:
                self._timings.seconds.append(now - self._began_at)
                self._timings.waited.append(self._waited)
                self._timings.calls.append(calls)
                for location, seconds in self._locations.items():
                    self._ended_locations[location] += seconds
            self._began_at = self._ended_at = now
        self._waited = 0.0
        self._locations.clear()

    def _report(self) -> None:
        with self._lock:
            if self._timings.seconds:
                timings, self._timings = self._timings, pb.Timings()
                timings.locations.extend(most_frequent(self._ended_locations))
                self._ended_locations.clear()
                timings.age = time.monotonic() - self._ended_at
                timings.on_gpu = self._calls.on_gpu
                self._send(pb.FromRank(timings=timings))
