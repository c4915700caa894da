"""A thread that samples where the script is, and tells the master how long it has waited in its calls.

Time is cut into slots, and each is sampled at a random moment, so that no rhythm of the script's can hide from it.
A period ends only once a call has completed. So a rank that hangs, or makes no calls, reports nothing.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import gc
import os
import queue
import random
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Protocol

from meshkit.process import procfs
from meshkit.text import describe_exception, printable_lines, warn
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.sampling.locations import Place, place_of, summarise
from meshkit.watching.sampling.tracer import CallLog, Tracer

# Just often enough that, by default, the reports take the place of heartbeats.
REPORT_INTERVAL = 6.5
_SHORTEST_PERIOD = 0.25
# Of a core. Where samples would cost more, slots grow longer.
_BUDGET = 0.007
_LONGEST_SLOT = 0.2
# For the last part of a trace.
_STOP_TIME = 1.0
# There a garbage collection inside `sys._current_frames` can deadlock the interpreter.
_COLLECTING_IS_UNSAFE = (3, 11) <= sys.version_info < (3, 11, 9)


class ScriptThread:
    """The thread that makes this, for as long as it lives, and then the main thread. Any other may look at it."""

    def __init__(self) -> None:
        threads = self._own, self._main = threading.current_thread(), threading.main_thread()
        clock_of = getattr(time, "pthread_getcpuclockid", lambda ident: time.CLOCK_PROCESS_CPUTIME_ID)
        self._clocks = {thread: clock_of(thread.ident) for thread in threads}

    @property
    def thread(self) -> threading.Thread:
        return self._own if self._own is self._main or self._own.is_alive() else self._main

    def frame(self) -> FrameType | None:
        ident = self.thread.ident or 0
        if not (_COLLECTING_IS_UNSAFE and gc.isenabled()):
            return sys._current_frames().get(ident)
        gc.disable()
        try:
            return sys._current_frames().get(ident)
        finally:
            gc.enable()

    def cpu_time(self) -> float:
        try:
            return time.clock_gettime(self._clocks[self.thread])
        except OSError:  # it has just ended
            return 0.0

    def is_blocked(self) -> bool:
        """False if Linux says that it is running, or could be."""
        status = procfs.stat(os.getpid(), self.thread.native_id)
        return status is None or status.state != "R"


class Calls(Protocol):
    """The calls of one library. Only the sampler's thread uses it."""

    # The seconds of a slot.
    slot: float
    # Whether the calls run on a GPU, which the script does not wait for, or waits for by spinning.
    on_gpu: bool

    def progress(self) -> tuple[int, float]:
        """Since this was last asked: the calls that have completed, and the seconds of waiting that were measured."""

    def is_measuring(self, script: ScriptThread) -> bool:
        """Whether the script is in a call that measures its own waiting."""

    def is_waiting(self, script: ScriptThread, frame: FrameType) -> bool:
        """Whether the script waits for a call that does not."""

    def log(self) -> CallLog:
        """Starts to note each call."""


class _InCall(enum.Enum):
    WAITING = enum.auto()
    MEASURING = enum.auto()


class Sampler:
    def __init__(self, script: ScriptThread, calls: Calls, send: Callable[[pb.FromRank], None]) -> None:
        self._script, self._calls, self._send = script, calls, send
        self._tracer = Tracer(calls.log, send)
        self._random = random.Random()
        # The master's orders about a trace. None ends the thread.
        self._orders: queue.SimpleQueue[pb.TraceOrder | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="meshkit-sampler", daemon=True)
        self._is_stopped = False
        self._least_slot = 0.0
        # The period that is under way. It begins with the first call.
        self._began_at: float | None = None
        self._waited = 0.0
        self._places: dict[Place, float] = collections.defaultdict(float)
        # The periods that have ended since the last report. The stream's thread reports too.
        self._lock = threading.Lock()
        self._timings, self._ended_at = pb.Timings(), 0.0
        self._ended_places: dict[Place, float] = collections.defaultdict(float)

    def handle(self, message: pb.ToRank) -> None:
        """For the stream's thread, with each of the master's messages."""
        match message.WhichOneof("body"):
            case "greeting" if not (self._thread.ident or self._is_stopped):
                with contextlib.suppress(RuntimeError):  # a job needs no account, and there are no more threads
                    self._thread.start()
            case "probe":
                self._report()
            case "warning":
                warn(printable_lines(message.warning))
            case "trace_order":
                self._send(pb.FromRank(trace_part=pb.TracePart(clock=time.monotonic())))
                if message.trace_order.kind != pb.TraceOrder.TELL_THE_TIME:
                    self._orders.put(message.trace_order)

    def stop(self) -> None:
        """Returns once the rest of any trace is on its way."""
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
        """Returns False once the sampler is stopped."""
        used, samples = time.thread_time(), 0
        start = sampled_at = checked_at = time.monotonic()
        cpu_time, found = self._script.cpu_time(), None
        while start < end:
            slot = max(self._calls.slot, self._least_slot)
            due = start + slot * self._random.random()
            if not self._sleep_until(due):
                return False
            now, cpu_now = time.monotonic(), self._script.cpu_time()
            slots = 1 + int((now - due) / slot)
            if found is None or cpu_now != cpu_time or self._calls.on_gpu:  # a thread that has not run is where it was
                found = self._look()
            self._count(found, slot, slots, now - due, idle=(now - sampled_at) - (cpu_now - cpu_time))
            start, sampled_at, cpu_time, samples = start + slots * slot, now, cpu_now, samples + 1
            if now >= checked_at + _SHORTEST_PERIOD:
                checked_at = now
                self._check_progress(now)
        if not self._tracer.is_on:
            self._least_slot = min((time.thread_time() - used) / samples / _BUDGET, _LONGEST_SLOT)
        return True

    def _sleep_until(self, due: float) -> bool:
        while (left := due - time.monotonic()) > 0:
            try:
                order = self._orders.get(timeout=min(left, self._tracer.tick()))
            except queue.Empty:
                continue
            if order is None:
                return False
            self._tracer.obey(order)
        return not self._is_stopped

    def _look(self) -> Place | _InCall:
        if self._calls.is_measuring(self._script) or (frame := self._script.frame()) is None:
            return _InCall.MEASURING
        return _InCall.WAITING if self._calls.is_waiting(self._script, frame) else place_of(frame)

    def _count(self, found: Place | _InCall, slot: float, slots: int, delay: float, idle: float) -> None:
        """`idle` is the time since the last sample in which the script has not run."""
        if isinstance(found, Place):
            self._places[found] += slot * slots
        elif found is _InCall.WAITING and self._calls.on_gpu:
            self._waited += slot
        elif found is _InCall.WAITING:
            # A sample that needs the GIL is put off until the script lets go of it, as it does when it begins to wait.
            # That wait had begun at a slot's moment only if the script has been idle for long enough.
            self._waited += slot * sum(delay - missed * slot <= idle for missed in range(slots))

    def _check_progress(self, now: float) -> None:
        calls, measured = self._calls.progress()
        self._waited += measured
        if not calls:
            return
        with self._lock:
            if self._began_at is not None:
                self._timings.seconds.append(now - self._began_at)
                self._timings.waited.append(self._waited)
                self._timings.calls.append(calls)
                for place, seconds in self._places.items():
                    self._ended_places[place] += seconds
            self._began_at = self._ended_at = now
        self._waited = 0.0
        self._places.clear()

    def _report(self) -> None:
        with self._lock:
            if self._timings.seconds:
                timings, self._timings = self._timings, pb.Timings()
                timings.places.extend(summarise(self._ended_places))
                self._ended_places.clear()
                timings.age, timings.on_gpu = time.monotonic() - self._ended_at, self._calls.on_gpu
                self._send(pb.FromRank(timings=timings))
