"""torch.distributed's calls, as the sampler sees them.

The recorder's entries cost too much to be read in a healthy job. So waiting is sampled: on the host from the script's
stack, and on a GPU from the recorder's counters. Only a trace reads the entries.
"""

from __future__ import annotations

import collections
import itertools
import math
import sys
import time
import traceback
from types import FrameType
from typing import NamedTuple

from meshkit.text import describe_exception
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.sampling.script_thread import ScriptThread
from meshkit.watching.torch.p2p_hooks import HookedCall, gloo_messages
from meshkit.watching.torch.recorder import Counters, Entry, Recorder, Source
from meshkit.watching.torch.torch_stacks import BACKWARD, call_in

# A thread in these may be computing, and not waiting.
_ALSO_COMPUTE = (BACKWARD, "DistributedDataParallel")
# So many frames show the call, behind any that only pass it on.
_DISPATCH_DEPTH = 4
# A trace reads the entries once so many are new, which is half of what the recorder keeps by default.
_MOST_UNREAD = 1000
# Otherwise a trace reads the entries only after many times as long as that takes, since it holds up the script.
_SHORTEST_PAUSE = 0.25
_PAUSE_FACTOR = 50


class _EndBounds(NamedTuple):
    """The two polls between which a group's counter has reached some count."""

    after: float
    before: float
    # Whether a poll has found the counter at this very count.
    was_seen: bool


class TorchCalls:
    """The `SampledCalls` of torch.distributed."""

    interval = 0.02

    def __init__(self) -> None:
        self._recorder = Recorder()
        self._completed: dict[Source, int] = {}
        self._messages = gloo_messages.completed
        self.on_gpu = False

    def progress(self) -> tuple[int, float]:
        counts = {source: each.completed for source, each in _counters(self._recorder).items()}
        if "gloo" in self._recorder.troubles:  # its waits show in the stack, so it needs no recorder
            counts["gloo", -1] = sum(self._recorder.calls_begun("gloo"))
        # On Gloo a counter goes backwards when a later call overtakes an earlier one.
        before = self._completed
        self._completed = {source: max(count, before.get(source, 0)) for source, count in counts.items()}
        self.on_gpu = any(backend != "gloo" for backend, _ in counts)
        recorded = sum(count - before.get(source, 0) for source, count in self._completed.items())
        messages = gloo_messages.completed - self._messages
        self._messages += messages
        # Not their sum, since from torch 2.16 the recorder counts messages too.
        return max(recorded, messages), 0.0

    def is_measuring(self, script: ScriptThread) -> bool:
        return False

    def is_waiting(self, script: ScriptThread, frame: FrameType) -> bool:
        innermost = [each for each, _ in itertools.islice(traceback.walk_stack(frame), _DISPATCH_DEPTH)]
        call = call_in(innermost)
        if call not in (None, *_ALSO_COMPUTE):
            return True
        if not (self.on_gpu or (call and script.is_blocked())):
            return False
        # With a GPU, a backward pass blocks the script's thread in any case.
        if self.on_gpu or sys.modules["torch"].cuda.is_initialized():
            return any(each.completed < each.enqueued for each in _counters(self._recorder).values())
        return True

    def log(self) -> _TorchCallLog:
        return _TorchCallLog()


def _counters(recorder: Recorder) -> dict[Source, Counters]:
    try:
        return recorder.counters()
    except Exception:  # the watcher tells of a recorder that cannot be read
        return {}


class _TorchCallLog:
    """The `CallLog` of torch.distributed.

    An entry says when its call began. Gloo's do not say when it ended, so the counters are polled for that. Gloo's
    messages come from the hooks.
    """

    interval = 0.001

    def __init__(self) -> None:
        self._recorder = Recorder()
        self._began_at = self._polled_at = time.monotonic()
        self._read_at = self._began_at + _SHORTEST_PAUSE
        self._counters = _counters(self._recorder)
        self._highest = {source: each.completed for source, each in self._counters.items()}
        # By group and count, for those that have been reached since the entries were last read.
        self._ends: dict[tuple[Source, int], _EndBounds] = {}
        # The entries that have been passed on, by group and time of creation.
        self._taken: set[tuple[Source, int]] = set()
        self._messages: collections.deque[tuple[HookedCall, float]] = collections.deque()
        gloo_messages.log = self._messages
        self.note = ""

    def take(self) -> list[pb.TracePart.Call]:
        self._poll()
        is_due = len(self._ends) >= _MOST_UNREAD or (self._ends and self._polled_at >= self._read_at)
        recorded = [call for call in self._read() if not call.is_unfinished] if is_due else []
        return recorded + self._take_messages()

    def close(self) -> list[pb.TracePart.Call]:
        gloo_messages.log = None
        self._poll()
        awaited = [self._message(call, time.monotonic(), is_unfinished=True) for call in gloo_messages.awaited()]
        return self._read() + self._take_messages() + awaited

    def _take_messages(self) -> list[pb.TracePart.Call]:
        return [self._message(*self._messages.popleft()) for _ in range(len(self._messages))]

    def _message(self, call: HookedCall, end: float, is_unfinished: bool = False) -> pb.TracePart.Call:
        start = max(call.began_at, self._began_at)
        return pb.TracePart.Call(name=call.name, start=start, end=end, is_unfinished=is_unfinished)

    def _poll(self) -> None:
        before, after = self._counters, self._polled_at
        self._counters = _counters(self._recorder)
        self._polled_at = time.monotonic()
        for source, each in self._counters.items():
            completed = each.completed
            if source not in before or before[source].completed != completed:
                highest = self._highest.get(source, 0)
                for count in range(max(highest + 1, completed - _MOST_UNREAD), completed):
                    self._ends[source, count] = _EndBounds(after, self._polled_at, was_seen=False)
                self._ends[source, completed] = _EndBounds(after, self._polled_at, was_seen=True)
                self._highest[source] = max(highest, completed)

    def _read(self) -> list[pb.TracePart.Call]:
        """Reads the recorder's entries, and returns the calls that are new or still pending."""
        started = time.monotonic()
        try:
            entries = self._recorder.entries()
        except Exception as error:
            self.note = f"torch's flight recorder cannot be read ({describe_exception(error)})"
            entries = []
        for backend, why in self._recorder.troubles.items():
            self.note = f"torch's flight recorder for {backend} cannot be read ({why})"
        if self._ends and not entries:
            self.note = self.note or "its last calls are missing, since its process groups were destroyed"
        self._poll()
        to_monotonic = time.monotonic() - time.time()
        calls = []
        starts = {(entry.source, entry.op_id): entry.created_at / 1e9 + to_monotonic for entry in entries}
        for entry in entries:
            start = entry.created_at / 1e9 + to_monotonic
            if entry.is_pending:
                end: float | None = self._polled_at
            elif entry.on_host:
                end = self._polled_end(entry, starts)
            else:
                end = entry.completed_at / 1e9 + to_monotonic
            if end is not None and end > self._began_at and (entry.source, entry.created_at) not in self._taken:
                call = pb.TracePart.Call(name=entry.verb, group=entry.group.label, number=entry.number)
                call.start, call.end = max(start, self._began_at), end
                call.is_unfinished = entry.is_pending
                calls.append(call)
        self._taken = {(entry.source, entry.created_at) for entry in entries if not entry.is_pending}
        pending = {(entry.source, entry.op_id) for entry in entries if entry.is_pending}
        self._ends = {key: end for key, end in self._ends.items() if key in pending or end.before > started}
        self._read_at = time.monotonic() + max(_SHORTEST_PAUSE, _PAUSE_FACTOR * (time.monotonic() - started))
        return calls

    def _polled_end(self, entry: Entry, starts: dict[tuple[Source, int], float]) -> float | None:
        """Returns the middle of the time in which a call can have ended, or None if that was before the trace."""
        source, count = entry.source, entry.op_id
        end, earlier = self._ends.get((source, count)), self._ends.get((source, count - 1))
        start, next_start = starts[source, count], starts.get((source, count + 1), math.inf)
        # A call that overtakes the one before it is hidden by that one's count, until the next call completes.
        if not (end and end.was_seen) and earlier and start < earlier.after and earlier.before < next_start:
            end = earlier
        if end is None:
            return start if start > self._began_at else None
        latest = min(end.before, next_start) if next_start > end.after else end.before
        return max(start, (max(end.after, start) + latest) / 2)
