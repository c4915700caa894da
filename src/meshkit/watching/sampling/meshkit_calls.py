"""meshkit's own calls, as the sampler sees them.

They measure their own waiting, where they poll or sleep. Only a wait inside torch's C++, for a future that it has
been given, has to be found by sampling.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Iterator, Mapping
from types import FrameType

from meshkit.core import threads
from meshkit.core.group_state import GroupState
from meshkit.core.instrumentation import Timeline
from meshkit.core.work_queue import WorkQueue
from meshkit.process import idle_threads
from meshkit.text import describe_call, name_ranks
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.sampling.script_thread import ScriptThread

_INTERVAL = 0.05
# Samples are more frequent where they must find waits too, and not only the script's location.
_SHORT_INTERVAL = 0.02
_describe = functools.lru_cache(maxsize=256)(describe_call)


class MeshkitCalls:
    """The `SampledCalls` of one client's groups."""

    on_gpu = False

    def __init__(self, queues: Mapping[int, WorkQueue]) -> None:
        """`queues` are the client's, by group. Other threads add and remove them."""
        self._queues = queues
        # By group: its completed calls and its seconds of waiting, as they were last read.
        self._totals: dict[int, tuple[int, float]] = {}
        self.interval = _INTERVAL

    def progress(self) -> tuple[int, float]:
        calls, waited = 0, 0.0
        before, self._totals = self._totals, {}
        for group, work in list(self._queues.items()):
            completed = work.state.completed.copy()
            completed.pop(work.state.launches, None)  # those are counted as collectives too
            total_calls, total_waited = sum(completed.values()), work.state.waited
            earlier_calls, earlier_waited = before.get(group, (0, 0.0))
            calls += total_calls - earlier_calls
            waited += total_waited - earlier_waited
            self._totals[group] = (total_calls, total_waited)
        return calls, waited

    def is_measuring(self, script: ScriptThread) -> bool:
        return threads.current.get(script.thread.ident or 0) is not None

    def is_waiting(self, script: ScriptThread, frame: FrameType) -> bool:
        if not any(work.has_async_calls() and work.has_exported_calls() for work in list(self._queues.values())):
            return False
        self.interval = _SHORT_INTERVAL
        return idle_threads.may_wait_in_torch(frame) and script.is_blocked()

    def log(self) -> _MeshkitCallLog:
        return _MeshkitCallLog(self._queues)


class _MeshkitCallLog:
    """The `CallLog` of one client's groups. It gives each group a timeline for as long as it is open."""

    interval = 0.02
    note = ""

    def __init__(self, queues: Mapping[int, WorkQueue]) -> None:
        self._queues = queues
        self._timelines: dict[GroupState, Timeline] = {}
        self._include_new_groups()

    def take(self) -> Iterator[pb.TracePart.Call]:
        self._include_new_groups()
        for state, timeline in self._timelines.items():
            group = name_ranks(state.view.members) if timeline.completed else ""
            for _ in range(len(timeline.completed)):
                verb, tag, number, start, end = timeline.completed.popleft()
                yield pb.TracePart.Call(name=_describe(verb, tag), group=group, number=number, start=start, end=end)

    def close(self) -> Iterator[pb.TracePart.Call]:
        now = time.monotonic()
        unfinished = []
        for state, timeline in self._timelines.items():
            state.timeline = None
            work = self._queues.get(state.view.id)
            if work is None or state.error:
                continue
            for call in work.open_calls():
                traced = pb.TracePart.Call(name=str(call), group=name_ranks(state.view.members), number=call.number)
                traced.start = timeline.under_way.get(call, timeline.began_at)
                traced.end = now
                traced.is_unfinished = True
                unfinished.append(traced)
        self._queues = {}  # so that `take` starts no new timeline
        return itertools.chain(self.take(), unfinished)

    def _include_new_groups(self) -> None:
        for work in list(self._queues.values()):
            if work.state not in self._timelines:
                work.state.timeline = self._timelines[work.state] = Timeline()
