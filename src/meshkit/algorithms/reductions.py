"""Elementwise reductions of large arrays: gives the schedules their memory, a window at a time.

A *chunk* is one rank's share of a window, and a *segment* is one transfer.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from meshkit.algorithms import schedules
from meshkit.algorithms.executor import Executor, Piece
from meshkit.algorithms.schedules import Receive, Reduce, Schedule, Send
from meshkit.algorithms.windows import BufferPair, StagingBuffer, windows
from meshkit.core.call import Call, Steps
from meshkit.values.arithmetic import Arithmetic
from meshkit.values.memory import Array

_BYTE = np.dtype(np.uint8)

# Part of a window: this rank's input, and the memory for the result. They may be the same array.
Span = tuple[Array, Array]


class Reducer:
    """For the arrays of one call that share an arithmetic."""

    def __init__(self, call: Call, executor: Executor, arithmetic: Arithmetic) -> None:
        self._topology, self._executor, self._arithmetic = call.topology, executor, arithmetic
        self._tuning = tuning = call.scope.tuning
        itemsize = arithmetic.accumulator.itemsize
        # In elements.
        self._segment = tuning.segment // itemsize  # a multiple of ALIGN bytes, so the receiver may cut there
        self._chunk = (
            min(tuning.segment * tuning.segments_in_flight, tuning.window // call.topology.size) // itemsize or 1
        )
        self._fuse_below = tuning.fuse_below // itemsize

    def all_reduce(self, pairs: Sequence[BufferPair]) -> Steps[None]:
        topology, staging = self._topology, StagingBuffer(self._arithmetic)
        for window in windows(pairs, self._chunk * topology.size, self._fuse_below):
            mine, out = staging.load(window)
            halving = self._tuning.prefers_halving(topology.size, out.nbytes)
            schedule = (schedules.halving_all_reduce if halving else schedules.ring_all_reduce)(topology)
            yield from self._run(schedule, _evenly(mine, out, topology.size))
            staging.store()

    def reduce(self, pairs: Sequence[BufferPair], root: int) -> Steps[None]:
        schedule, staging = schedules.pipeline_reduce(self._topology, root), StagingBuffer(self._arithmetic)
        for window in windows(pairs, self._chunk * 2, self._fuse_below):
            yield from self._run(schedule, _evenly(*staging.load(window), 1))
            staging.store()

    def reduce_scatter(self, shares: Sequence[Sequence[BufferPair]]) -> Steps[None]:
        """`shares` has, for each rank, the arrays whose results are to end up there."""
        schedule = schedules.ring_reduce_scatter(self._topology)
        stagings = [StagingBuffer(self._arithmetic) for _ in shares]
        for parts in itertools.zip_longest(*[windows(share, self._chunk, self._fuse_below) for share in shares]):
            spans = [staging.load(part or []) for staging, part in zip(stagings, parts, strict=True)]
            yield from self._run(schedule, lambda chunks, spans=spans: spans[chunks.start])  # type: ignore[misc]
            stagings[self._topology.rank].store()

    def _run(self, schedule: Schedule, span_of: Callable[[range], Span]) -> Steps[None]:
        arithmetic, segment = self._arithmetic, self._segment

        def outgoing(step: Send) -> list[memoryview]:
            array = span_of(step.chunks)[0 if step.from_input else 1]
            return [array.view(_BYTE).data] if len(array) else []

        def incoming(step: Receive | Reduce) -> Iterator[Piece]:
            mine, out = span_of(step.chunks)
            for start in range(0, len(out), segment):
                part = out[start : start + segment]
                if isinstance(step, Receive):
                    yield part.view(_BYTE).data, None, step.forward
                    continue
                own = mine[start : start + segment] if step.from_input and mine is not out else part
                yield part.view(_BYTE).data, (arithmetic.ufunc, own, part), step.forward
                if step.final:
                    arithmetic.finish(part, self._topology.size)

        def copy(chunks: range) -> None:
            mine, out = span_of(chunks)
            if mine is not out:
                out[...] = mine

        return self._executor.run(schedule, outgoing, incoming, copy)


def _evenly(mine: Array, out: Array, count: int) -> Callable[[range], Span]:
    def span_of(chunks: range) -> Span:
        part = slice(len(out) * chunks.start // count, len(out) * chunks.stop // count)
        result = out[part]
        return result if mine is out else mine[part], result

    return span_of
