"""Works out from outside a thread whether it waits in torch.distributed, and in which call.

The rules:

- A recorded call is a wait once its group has completed nothing for a while. The rank's wait is its oldest such call.
  On a GPU that is all, since Python runs ahead. On the host, the thread must be idle too, or the call is async.
- Without one, the rank waits if its thread rests in one and the same call of torch.distributed. That covers Gloo's
  messages, the making of groups, and a torch whose recorder cannot be read.
- Entries are read only on suspicion, and within an allowance of time, until a warning is near.
"""

from __future__ import annotations

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from meshkit.client.frames import describe_frames, frames_of, own_frames
from meshkit.core.view import derive_id
from meshkit.protocol import pack_ranks
from meshkit.text import describe_exception
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.recorder import Counters, Entry, Recorder, Source

_STILL_FOR = 1.0
# Of a core. A thread that uses less is not computing.
_IDLE_SHARE = 0.02
# The share of the time that may go on reading entries, and how many seconds of that can be saved up.
_ALLOWANCE, _MOST_SAVED = 0.004, 0.5
# These keep a state under the smallest message limit.
_MOST_GROUPS, _GROUPS_WITH_CALLS, _CALLS_EACH_WAY = 128, 8, 4
_DISTRIBUTED = tuple(os.path.join("torch", "distributed", name) for name in ("distributed_c10d.py", "rendezvous.py"))
_BACKWARD = os.path.join("torch", "autograd", "")


class Subject:
    """The thread that makes this, for as long as it lives, and then the main thread."""

    def __init__(self) -> None:
        threads = (threading.current_thread(), threading.main_thread())
        clock_of = getattr(time, "pthread_getcpuclockid", lambda ident: time.CLOCK_PROCESS_CPUTIME_ID)
        self._clocks = {thread: clock_of(thread.ident) for thread in threads}

    @property
    def _thread(self) -> threading.Thread:
        return next((thread for thread in self._clocks if thread.is_alive()), threading.main_thread())

    def frame(self) -> FrameType | None:
        return sys._current_frames().get(self._thread.ident or 0)

    def cpu_time(self) -> float:
        try:
            return time.clock_gettime(self._clocks[self._thread])
        except OSError:  # it has just ended
            return 0.0

    def exception(self) -> BaseException | None:
        """The one that it is handling, as in a `finally` that hangs."""
        found: object = sys._current_exceptions().get(self._thread.ident or 0)
        found = found[1] if isinstance(found, tuple) else found  # before Python 3.12
        return found if isinstance(found, BaseException) else None


class Observer:
    """One thread uses it."""

    def __init__(self, subject: Subject, stall_warning: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._subject, self._clock = subject, clock
        self._still_for, self._urgent_after = min(_STILL_FOR, stall_warning / 2), max(stall_warning - 1, 0)
        self._recorder: Recorder | None = Recorder()
        # Why the recorder has been given up.
        self.trouble = ""
        self._counters: dict[Source, Counters] = {}
        # Since when each group has completed nothing, although it had something to complete.
        self._still_since: dict[Source, float] = {}
        # Each group's counters as they were when the entries were read.
        self._entries: list[Entry] = []
        self._read_with: dict[Source, Counters] = {}
        self._looked_at = self._idle_since = self._resting_since = clock()
        self._cpu_time, self._allowance = 0.0, _MOST_SAVED
        self._unrecorded: tuple[str, int | None] | None = None
        self._backlog: list[Entry] = []

    def look(self, world_size: int) -> pb.Wait | None:
        """To be called a few times a second. Returns the rank's wait."""
        now, cpu_time = self._clock(), self._subject.cpu_time()
        elapsed, self._looked_at = now - self._looked_at, now
        if cpu_time - self._cpu_time > _IDLE_SHARE * max(elapsed, 0.1):
            self._idle_since = now
        self._cpu_time, self._allowance = cpu_time, min(self._allowance + _ALLOWANCE * elapsed, _MOST_SAVED)
        self._guarded(lambda recorder: self._follow_counters(recorder.counters(), now))
        self._follow_stack(now)
        for source, counters in self._counters.items():
            still = now - self._still_since[source]
            if still >= self._still_for and self._read_with.get(source) != counters:
                # The counters can hide a pending call, so a long silence is looked into in any case.
                is_urgent = still >= self._urgent_after and not self._is_known(source)
                if is_urgent or counters.enqueued != counters.completed:
                    self.read_entries(is_urgent)
        return self._recorded_wait(now) or self._unrecorded_wait(world_size, now)

    def read_entries(self, at_any_cost: bool) -> None:
        if self._read_with != self._counters and (at_any_cost or self._allowance > 0):
            self._guarded(self._read)

    def state(self, wait: pb.Wait | None, error: BaseException | None = None) -> pb.RankState:
        """With the stack of `error`, if the script has ended with one."""
        frames = frames_of(error or self._subject.frame())
        state = pb.RankState(stack=describe_frames(frames), own_frames=map(str, own_frames(frames)[:3]), wait=wait)
        if wait and frames:
            state.wait.site = own_frames(frames)[0].site
        if handled := None if error else self._subject.exception():
            state.handling = describe_exception(handled)
        state.recorded.extend(_summarise(self._entries))
        if self._entries and self._read_with == self._counters:
            state.last_call = _describe(self._entries[-1])
        return state

    # ---- The recorder ----

    def _guarded(self, use: Callable[[Recorder], None]) -> None:
        try:
            if self._recorder:
                use(self._recorder)
        except Exception as error:
            self._recorder, self._counters, self._entries, self._backlog = None, {}, [], []
            self.trouble = describe_exception(error)

    def _follow_counters(self, counters: dict[Source, Counters], now: float) -> None:
        for source, new in counters.items():
            old = self._counters.get(source)
            if old is None or new.completed != old.completed or new.enqueued != old.enqueued == old.completed:
                self._still_since[source] = now
        self._counters = counters

    def _read(self, recorder: Recorder) -> None:
        started = time.thread_time()
        self._entries, self._read_with = recorder.entries(), dict(self._counters)
        self._backlog = [entry for entry in self._entries if entry.is_pending]
        # torch does not change counters and entries in one step, so a call that has just completed may look pending.
        for source in {entry.source for entry in self._backlog}:
            if self._looked_at - self._still_since.get(source, math.inf) < self._still_for / 2:
                self._read_with.pop(source, None)
        self._allowance -= time.thread_time() - started

    def _is_known(self, source: Source) -> bool:
        """Whether the group's first pending call is still that of the entries at hand. More may have piled up."""
        then, now = self._read_with.get(source), self._counters.get(source)
        if then is None or now is None or then.completed != now.completed:
            return False
        return then == now or any(entry.source == source for entry in self._backlog)

    def _recorded_wait(self, now: float) -> pb.Wait | None:
        for entry in self._backlog:
            if not self._is_known(entry.source):
                continue
            since = max(self._still_since[entry.source], self._idle_since if entry.on_host else -math.inf)
            if now - since >= self._still_for:
                parties = pack_ranks(entry.group.members if entry.peer is None else [entry.peer])
                wait = pb.Wait(sequence=entry.group.sequence, number=entry.number, parties=parties)
                wait.call, wait.seconds, wait.to_peer = _describe(entry), now - since, entry.peer is not None
                return wait
        return None

    # ---- The stack ----

    def _follow_stack(self, now: float) -> None:
        frame = self._subject.frame()
        path = frame.f_code.co_filename if frame else ""
        if frame is None or not (path.endswith(_DISTRIBUTED) or (self._recorder is None and _BACKWARD in path)):
            self._unrecorded = None
        # A flag that only debuggers read tells this call from the next. To keep the frame would keep its tensors.
        elif frame.f_trace_lines or self._unrecorded is None:
            frame.f_trace_lines, self._resting_since, self._unrecorded = False, now, _public_call(frame)

    def _unrecorded_wait(self, world_size: int, now: float) -> pb.Wait | None:
        if self._unrecorded is None:
            return None
        verb, peer = self._unrecorded
        since = max(self._resting_since, self._idle_since if verb == "backward" else -math.inf)
        # Until the entries are read, this may be a recorded call, whose number says more.
        is_unread = any(c.enqueued != c.completed and self._read_with.get(s) != c for s, c in self._counters.items())
        if now - since < self._still_for or (is_unread and now - since < self._urgent_after):
            return None
        to_peer = peer is not None and 0 <= peer < world_size
        parties = pack_ranks([peer] if to_peer and peer is not None else range(world_size))
        return pb.Wait(sequence=derive_id(0, verb), parties=parties, call=verb, seconds=now - since, to_peer=to_peer)


def _public_call(innermost: FrameType) -> tuple[str, int | None]:
    """The function of torch's that the script has called, and the rank at the other end of a message."""
    if _BACKWARD in innermost.f_code.co_filename:
        return "backward", None
    outermost = innermost
    frame: FrameType | None = innermost
    while frame:
        if frame.f_code.co_filename.endswith(_DISTRIBUTED):
            outermost = frame
        frame = frame.f_back
    verb = outermost.f_code.co_name
    peer = outermost.f_locals.get("dst" if "send" in verb else "src") if verb.startswith(("send", "recv")) else None
    return verb, peer if type(peer) is int else None


def _describe(entry: Entry) -> str:
    which = f"call {entry.number:,} of" if entry.number else "in"
    return f"{entry.verb} ({which} {entry.group.label})"


def _summarise(entries: list[Entry]) -> list[pb.Recorded]:
    """For each group its calls about the first that is pending, or else its last."""
    by_group: dict[int, list[Entry]] = {}
    for entry in entries:
        if entry.number:
            calls = by_group.pop(entry.group.sequence, [])
            by_group[entry.group.sequence] = calls if calls and calls[-1].source == entry.source else []
            by_group[entry.group.sequence].append(entry)
    groups, summaries = list(by_group.values())[-_MOST_GROUPS:], []
    for index, calls in enumerate(groups):
        group = calls[-1].group
        summaries.append(pb.Recorded(sequence=group.sequence, group=group.label, entered=calls[-1].number))
        middle = next((place for place, call in enumerate(calls) if call.is_pending), len(calls))
        if index >= len(groups) - _GROUPS_WITH_CALLS:
            for call in calls[max(middle - _CALLS_EACH_WAY, 0) : middle + _CALLS_EACH_WAY]:
                summaries[-1].calls.add(number=call.number, verb=call.verb[:50], tensors=call.tensors[:200])
    return summaries
