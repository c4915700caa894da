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
from meshkit.watching.sampling.sampler import ScriptThread

# Slots are shorter where waits are sampled, and not only places.
_SLOT, _SHORT_SLOT = 0.05, 0.02
_describe = functools.lru_cache(maxsize=256)(describe_call)


class OwnCalls:
    on_gpu = False

    def __init__(self, queues: Mapping[int, WorkQueue]) -> None:
        """`queues` are the client's, by group. Other threads add and remove them."""
        self._queues = queues
        self._totals: dict[int, tuple[int, float]] = {}
        self.slot = _SLOT

    def progress(self) -> tuple[int, float]:
        calls, waited = 0, 0.0
        before, self._totals = self._totals, {}
        for group, work in list(self._queues.items()):
            completed = work.state.completed.copy()
            completed.pop(work.state.launches, None)  # those are counted as collectives too
            now = self._totals[group] = (sum(completed.values()), work.state.waited)
            then = before.get(group, (0, 0.0))
            calls += now[0] - then[0]
            waited += now[1] - then[1]
        return calls, waited

    def is_measuring(self, script: ScriptThread) -> bool:
        return threads.current.get(script.thread.ident or 0) is not None

    def is_waiting(self, script: ScriptThread, frame: FrameType) -> bool:
        if not any(work.has_async_calls() and work.has_exported_calls() for work in list(self._queues.values())):
            return False
        self.slot = _SHORT_SLOT
        return idle_threads.may_wait_in_torch(frame) and script.is_blocked()

    def log(self) -> _Log:
        return _Log(self._queues)


class _Log:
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
        calls, now = [], time.monotonic()
        for state, timeline in self._timelines.items():
            state.timeline = None
            work = self._queues.get(state.view.id)
            for call in work.open_calls() if work and not state.error else ():
                start = timeline.under_way.get(call, timeline.began_at)
                calls.append(pb.TracePart.Call(name=str(call), number=call.number, start=start, end=now))
                calls[-1].group, calls[-1].is_unfinished = name_ranks(state.view.members), True
        self._queues = {}
        return itertools.chain(self.take(), calls)

    def _include_new_groups(self) -> None:
        for work in list(self._queues.values()):
            if work.state not in self._timelines:
                work.state.timeline = self._timelines[work.state] = Timeline()
