"""Elementwise reductions of large arrays: gives the schedules their memory, a window at a time.

A *chunk* is one rank's share of a window, and a *segment* is one transfer.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from meshkit.algorithms import schedules, streams
from meshkit.algorithms.executor import Executor, Piece
from meshkit.algorithms.schedules import Receive, Reduce, Schedule, Send
from meshkit.algorithms.windows import BufferPair, StagingBuffer, windows
from meshkit.core.call import Call, Steps
from meshkit.transport.link import ALIGN
from meshkit.transport.slots import WINDOW, Board
from meshkit.values.arithmetic import Arithmetic, Order
from meshkit.values.memory import Array

_BYTE = np.dtype(np.uint8)
_EMPTY = np.empty(0)

# Part of a window: this rank's input, and the memory for the result. They may be the same array.
Span = tuple[Array, Array]


class Reducer:
    """For the arrays of one call that share an arithmetic."""

    def __init__(self, call: Call, executor: Executor, arithmetic: Arithmetic) -> None:
        self._topology, self._executor, self._arithmetic = call.topology, executor, arithmetic
        self._tuning = tuning = call.scope.tuning
        self._board = call.scope.rounds.board
        itemsize = arithmetic.accumulator.itemsize
        # In elements.
        self._segment = tuning.segment // itemsize  # a multiple of ALIGN bytes, so the receiver may cut there
        self._chunk = (
            min(tuning.segment * tuning.segments_in_flight, tuning.window // call.topology.size) // itemsize or 1
        )
        self._fuse_below = tuning.fuse_below // itemsize
        # For a narrow dtype: what has arrived from each rank, and the room in which that is summed.
        self._parts: Array = _EMPTY
        self._accumulators: list[Array] = []

    def all_reduce(self, pairs: Sequence[BufferPair]) -> Steps[None]:
        topology, staging = self._topology, StagingBuffer(self._arithmetic)
        if self._board:
            yield from self._all_reduce_on(self._board, pairs)
            return
        if self._arithmetic.is_narrow:
            yield from self._all_reduce_narrow(pairs)
            return
        for span in staging.spans(pairs, self._chunk * topology.size, self._fuse_below):
            if not self._tuning.prefers_halving(topology.size, span[1].nbytes):
                yield from self._run(schedules.ring_all_reduce(topology), [span], topology.size)
            elif topology.host_count > 1:
                yield from self._run(schedules.hierarchical_all_reduce(topology), [span], topology.host_count)
            else:
                yield from self._run(schedules.halving_all_reduce(topology), [span], topology.size)

    def all_reduce_in_order(self, pairs: Sequence[BufferPair], order: Order) -> Steps[None]:
        """For small arrays. Every element is combined in the same order, wherever it lies."""
        if self._board:
            yield from self._all_reduce_on(self._board, pairs)
            return
        schedule = schedules.ordered_all_reduce(self._topology.rank, order.pairs_of(self._topology.size))
        for span in StagingBuffer(self._arithmetic).spans(pairs, self._chunk * self._topology.size, self._fuse_below):
            yield from self._run(schedule, [span], 1)

    def _all_reduce_on(self, board: Board, pairs: Sequence[BufferPair]) -> Steps[None]:
        """Each rank lays out the others' chunks in its window, where each then replaces its own with their sum."""
        rank, size, staging = board.rank, self._topology.size, self._staging_for(pairs[0])
        capacity = min(self._tuning.window, WINDOW) // self._arithmetic.accumulator.itemsize
        for mine, out in staging.spans(pairs, capacity, self._fuse_below):
            line = max(ALIGN // out.itemsize, 1)
            start, stop = (min(-(-len(out) * r // (size * line)) * line, len(out)) for r in (rank, rank + 1))
            laid: list[Array] = [np.frombuffer(window, out.dtype, len(out)) for window in board.windows]
            own, parts, total = laid[rank], [window[start:stop] for window in laid], out[start:stop]
            own[:start], own[stop:], parts[rank] = mine[:start], mine[stop:], mine[start:stop]
            yield from self._executor.meet(board, out.nbytes)
            self._arithmetic.reduce_over(parts, parts[rank == 0], total, self._accumulators)
            for part in parts[:rank] + parts[rank + 1 :]:
                part[:] = total
            yield from self._executor.meet(board, out.nbytes)
            out[:start], out[stop:] = own[:start], own[stop:]

    def _staging_for(self, pair: BufferPair) -> StagingBuffer:
        """Narrow numbers stay as they are."""
        narrow = self._arithmetic._replace(op="sum", accumulator=pair.source.dtype.newbyteorder("="), foreign=None)
        return StagingBuffer(narrow if self._arithmetic.is_narrow else self._arithmetic)

    def _all_reduce_narrow(self, pairs: Sequence[BufferPair]) -> Steps[None]:
        """Each rank sums its own chunk of a window, and rounds it once. The chunks then go round in 16 bits."""
        topology, size = self._topology, self._topology.size
        for mine, out in self._staging_for(pairs[0]).spans(pairs, self._chunk * size, self._fuse_below):
            cuts = [slice(len(out) * rank // size, len(out) * (rank + 1) // size) for rank in range(size)]
            yield from self._scatter_window([BufferPair(mine[cut], out[cut]) for cut in cuts])
            yield from self._move(schedules.ring_all_gather(topology), *[[out[cut] for cut in cuts]] * 2)

    def _scatter_window(self, shares: Sequence[BufferPair]) -> Steps[None]:
        """Flat arrays of a narrow dtype. Of the results only this rank's is written."""
        topology, arithmetic = self._topology, self._arithmetic
        mine, out = shares[topology.rank]
        assert out is not None
        if not self._tuning.sends_narrow_parts(topology):
            own = [[BufferPair(share.source, out if share is shares[topology.rank] else None)] for share in shares]
            yield from self._reduce_scatter_on_ring(own)
            return
        if len(self._parts) < topology.size * len(mine):
            self._parts = np.empty(topology.size * (len(mine) + 1), mine.dtype)
        parts = [self._parts[rank * len(mine) :][: len(mine)] for rank in range(topology.size)]
        yield from self._move(schedules.direct_all_to_all(topology), [share.source for share in shares], parts)
        parts[topology.rank] = mine
        if len(mine):
            arithmetic.reduce_narrow(parts, out, self._accumulators)

    def _move(self, schedule: Schedule, sources: Sequence[Array], rooms: Sequence[Array]) -> Steps[None]:
        """Each chunk is an array."""
        tuning = self._tuning
        return self._executor.run(
            schedule,
            lambda steps: streams.outgoing([sources[step.chunks.start] for step in steps], tuning),
            lambda steps: itertools.chain.from_iterable(
                [streams.incoming([rooms[step.chunks.start]], tuning, step.forward) for step in steps]
            ),
        )

    def reduce(self, pairs: Sequence[BufferPair], root: int) -> Steps[None]:
        topology, staging = self._topology, StagingBuffer(self._arithmetic)
        is_tree = self._tuning.prefers_tree(topology, sum([pair.source.nbytes for pair in pairs]))
        schedule = (schedules.tree_reduce if is_tree else schedules.pipeline_reduce)(topology, root)
        for span in staging.spans(pairs, self._chunk * 2, self._fuse_below):
            yield from self._run(schedule, [span], 1)

    def reduce_scatter(self, shares: Sequence[Sequence[BufferPair]]) -> Steps[None]:
        """`shares` has, for each rank, the arrays whose results are to end up there."""
        if not (self._arithmetic.is_narrow and self._tuning.sends_narrow_parts(self._topology)):
            yield from self._reduce_scatter_on_ring(shares)
            return
        for spans in self._windows_of(shares, [self._staging_for(shares[0][0]) for _ in shares]):
            yield from self._scatter_window([BufferPair(*span) for span in spans])

    def _reduce_scatter_on_ring(self, shares: Sequence[Sequence[BufferPair]]) -> Steps[None]:
        for spans in self._windows_of(shares, [StagingBuffer(self._arithmetic) for _ in shares]):
            yield from self._run(schedules.ring_reduce_scatter(self._topology), spans, 1)

    def _windows_of(
        self, shares: Sequence[Sequence[BufferPair]], stagings: list[StagingBuffer]
    ) -> Iterator[list[Span]]:
        """A window of each share at a time. This rank's is stored when the next are asked for."""
        for parts in itertools.zip_longest(*[windows(share, self._chunk, self._fuse_below) for share in shares]):
            yield [staging.load(part or []) for staging, part in zip(stagings, parts, strict=True)]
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
