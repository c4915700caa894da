"""Elementwise reductions of large arrays: gives the schedules their memory, a window at a time.

A *chunk* is one rank's share of a window, and a *segment* is one transfer.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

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
        for span in staging.spans(pairs, self._chunk * topology.size, self._fuse_below):
            halving = self._tuning.prefers_halving(topology.size, span[1].nbytes)
            schedule = (schedules.halving_all_reduce if halving else schedules.ring_all_reduce)(topology)
            yield from self._run(schedule, [span], topology.size)

    def reduce(self, pairs: Sequence[BufferPair], root: int) -> Steps[None]:
        schedule, staging = schedules.pipeline_reduce(self._topology, root), StagingBuffer(self._arithmetic)
        for span in staging.spans(pairs, self._chunk * 2, self._fuse_below):
            yield from self._run(schedule, [span], 1)

    def reduce_scatter(self, shares: Sequence[Sequence[BufferPair]]) -> Steps[None]:
        """`shares` has, for each rank, the arrays whose results are to end up there."""
        schedule = schedules.ring_reduce_scatter(self._topology)
        stagings = [StagingBuffer(self._arithmetic) for _ in shares]
        for parts in itertools.zip_longest(*[windows(share, self._chunk, self._fuse_below) for share in shares]):
            spans = [staging.load(part or []) for staging, part in zip(stagings, parts, strict=True)]
            yield from self._run(schedule, spans, 1)
            stagings[self._topology.rank].store()

    def _run(self, schedule: Schedule, spans: Sequence[Span], chunks_in_each: int) -> Steps[None]:
        """The spans are cut evenly into so many chunks each, and no step's chunks lie in two of them."""
        segment, itemsize, ufunc = self._segment, self._arithmetic.accumulator.itemsize, self._arithmetic.ufunc
        last = self._arithmetic.last_step(self._topology.size)
        memories = [(mine, out, out.view(_BYTE).data) for mine, out in spans]

        def locate(chunks: range) -> tuple[Array, Array, memoryview, int, int]:
            mine, out, memory = memories[chunks.start // chunks_in_each]
            first, length = chunks.start % chunks_in_each, len(out)
            return mine, out, memory, length * first // chunks_in_each, length * (first + len(chunks)) // chunks_in_each

        def outgoing(steps: list[Send]) -> Iterator[memoryview]:
            pieces = []
            for step in steps:
                mine, out, memory, start, stop = locate(step.chunks)
                if stop > start:
                    source = mine.view(_BYTE).data if step.from_input and mine is not out else memory
                    pieces.append(source[start * itemsize : stop * itemsize])
            return iter(pieces)

        def incoming(steps: list[Receive | Reduce]) -> Iterator[Piece]:
            pieces: list[Piece] = []
            for step in steps:
                mine, out, memory, start, end = locate(step.chunks)
                while start < end:
                    stop, operands = start + segment if start + segment < end else end, None
                    if type(step) is Reduce:
                        part = out[start:stop]
                        own = mine[start:stop] if step.from_input and mine is not out else part
                        operands = (last if step.final else ufunc, own, part)
                    pieces.append((memory[start * itemsize : stop * itemsize], operands, step.forward))
                    start = stop
            return iter(pieces)

        def copy(chunks: range) -> None:
            mine, out, _, start, stop = locate(chunks)
            if mine is not out:
                out[start:stop] = mine[start:stop]

        return self._executor.run(schedule, outgoing, incoming, copy)


def quietly(steps: Steps[None]) -> Steps[None]:
    """For every reduction's steps. A rank that is set to raise on overflow would leave the others in mid-call."""
    while True:
        with np.errstate(all="ignore"):
            awaited = next(steps, None)
        if awaited is None:
            return
        yield awaited
