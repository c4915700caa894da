"""Elementwise reductions of large arrays: gives the schedules their memory, a batch of windows at a time.

A *chunk* is one rank's share of a window, and a *segment* is one transfer. Each step of a schedule moves its chunks of
all the batch's windows.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from meshkit.algorithms import pieces, schedules
from meshkit.algorithms.executor import Executor, Piece
from meshkit.algorithms.schedules import Receive, Reduce, Schedule, Send
from meshkit.algorithms.windows import BufferPair, Span, StagingBuffer, Window, batches, length_of, windows
from meshkit.core.call import Call, Steps
from meshkit.transport.link import ALIGN
from meshkit.transport.slots import WINDOW, SharedSlots
from meshkit.values.arithmetic import Arithmetic, ReductionOrder
from meshkit.values.memory import Array

_BYTE = np.dtype(np.uint8)
_EMPTY = np.empty(0)


class ArrayReducer:
    """Reduces those arrays of one call that share an arithmetic: an operation and a dtype to accumulate in."""

    def __init__(self, call: Call, executor: Executor, arithmetic: Arithmetic) -> None:
        self._topology, self._executor, self._arithmetic = call.topology, executor, arithmetic
        self._tuning = tuning = call.scope.tuning
        self._shared_slots = call.scope.rounds.shared_slots
        itemsize = arithmetic.accumulator.itemsize
        # These sizes count elements.
        self._segment = tuning.segment // itemsize  # a multiple of ALIGN bytes, so the receiver may cut there
        chunk_bytes = min(tuning.segment * tuning.segments_in_flight, tuning.window // call.topology.size)
        self._chunk = max(chunk_bytes // itemsize, 1)
        self._batch = max(tuning.batch // itemsize, self._chunk * call.topology.size)
        self._fuse_below = tuning.fuse_below // itemsize
        # For a narrow dtype: what has arrived from each rank, and the buffers in which that is summed.
        self._parts: Array = _EMPTY
        self._accumulators: list[Array] = []

    def all_reduce(self, pairs: Sequence[BufferPair]) -> Steps[None]:
        """Gives every rank all the results: in shared memory if it can, and else by each window's best schedule."""
        topology, staging = self._topology, StagingBuffer(self._arithmetic)
        if self._shared_slots:
            with self._executor.sharing_the_gil():
                yield from self._all_reduce_in_slots(self._shared_slots, pairs)
            return
        if self._arithmetic.is_narrow:
            yield from self._all_reduce_narrow(pairs)
            return
        for batch in staging.spans(pairs, self._chunk * topology.size, self._fuse_below, self._batch):
            small: list[list[Span]] = []
            large: list[list[Span]] = []
            for mine, out in batch:
                is_small = self._tuning.prefers_halving(topology.size, out.nbytes)
                (small if is_small else large).append([(mine, out)])
            if large:
                yield from self._run(schedules.ring_all_reduce(topology), large, topology.size)
            if small and topology.host_count > 1:
                yield from self._run(schedules.hierarchical_all_reduce(topology), small, topology.host_count)
            elif small:
                yield from self._run(schedules.halving_all_reduce(topology), small, topology.size)

    def all_reduce_in_order(self, pairs: Sequence[BufferPair], order: ReductionOrder) -> Steps[None]:
        """All-reduces small arrays. Every element is combined in the same order, wherever it lies."""
        if self._shared_slots:
            yield from self._all_reduce_in_slots(self._shared_slots, pairs)
            return
        schedule = schedules.ordered_all_reduce(self._topology.rank, order.pairs_of(self._topology.size))
        yield from self._run_whole(schedule, pairs, self._chunk * self._topology.size)

    def _run_whole(self, schedule: Schedule, pairs: Sequence[BufferPair], capacity: int) -> Steps[None]:
        """Runs a schedule that has only one chunk, on windows of at most `capacity` elements."""
        for batch in StagingBuffer(self._arithmetic).spans(pairs, capacity, self._fuse_below, self._batch):
            yield from self._run(schedule, [[span] for span in batch], 1)

    def _all_reduce_in_slots(self, shared_slots: SharedSlots, pairs: Sequence[BufferPair]) -> Steps[None]:
        """All-reduces through the ranks' windows of shared memory.

        Each rank copies the others' chunks of its data into its own window. Each then sums its chunk of all windows,
        and writes the sum back over the parts, from where the others copy it out.
        """
        rank, size = shared_slots.rank, self._topology.size
        staging = self._staging_for(pairs[0])
        capacity = min(self._tuning.window, WINDOW) // self._arithmetic.accumulator.itemsize
        for ((mine, out),) in staging.spans(pairs, capacity, self._fuse_below, batch=0):
            # Chunks end at whole cache lines, so that no two ranks write to one.
            line = max(ALIGN // out.itemsize, 1)
            start, stop = (min(-(-len(out) * r // (size * line)) * line, len(out)) for r in (rank, rank + 1))
            shared: list[Array] = [np.frombuffer(window, out.dtype, len(out)) for window in shared_slots.windows]
            own = shared[rank]
            own[:start] = mine[:start]
            own[stop:] = mine[stop:]
            yield from self._executor.meet(shared_slots, out.nbytes)

            parts = [window[start:stop] for window in shared]
            parts[rank] = mine[start:stop]
            total = out[start:stop]
            scratch = parts[1] if rank == 0 else parts[0]
            self._arithmetic.reduce_over(parts, scratch, total, self._accumulators)
            for part in parts[:rank] + parts[rank + 1 :]:
                part[:] = total
            yield from self._executor.meet(shared_slots, out.nbytes)

            out[:start] = own[:start]
            out[stop:] = own[stop:]

    def _staging_for(self, pair: BufferPair) -> StagingBuffer:
        """Returns a staging buffer that leaves numbers of a narrow dtype as they are."""
        narrow = self._arithmetic._replace(op="sum", accumulator=pair.source.dtype.newbyteorder("="), foreign=None)
        return StagingBuffer(narrow if self._arithmetic.is_narrow else self._arithmetic)

    def _all_reduce_narrow(self, pairs: Sequence[BufferPair]) -> Steps[None]:
        """All-reduces 16-bit floats. Each rank sums its chunk and rounds it once, and the chunks then go round."""
        topology, size = self._topology, self._topology.size
        for batch in self._staging_for(pairs[0]).spans(pairs, self._chunk * size, self._fuse_below, self._batch):
            shares = [[_share_of(span, rank, size) for span in batch] for rank in range(size)]
            sums = yield from self._scatter_narrow(shares)
            results = [[out for _, out in share] for share in shares]
            yield from self._move(schedules.ring_all_gather(topology), {topology.rank: sums}, results)
            _finish(sums)  # a rank that is alone has sent none

    def _scatter_narrow(self, shares: Sequence[Sequence[Span]]) -> Steps[Iterator[Array]]:
        """Reduce-scatters flat arrays of a narrow dtype, of which `shares` has each rank's. Returns our results.

        Each is summed only when it is asked for, so that the one before can travel meanwhile.
        """
        topology, own = self._topology, shares[self._topology.rank]
        if not self._tuning.sends_narrow_parts(topology):
            pairs = [[BufferPair(mine, out if share is own else None) for mine, out in share] for share in shares]
            rows = ([[(pair, 0, pair.source.size)] for pair in row] for row in zip(*pairs, strict=True))
            yield from self._reduce_scatter_on_ring(rows)
            return (out for _, out in own)
        ends = list(itertools.accumulate([len(mine) for mine, _ in own], initial=0))
        if len(self._parts) < topology.size * ends[-1]:
            self._parts = np.empty(topology.size * (ends[-1] + len(own)), own[0][0].dtype)
        buffers = [self._parts[rank * ends[-1] :] for rank in range(topology.size)]
        parts = [[buffer[start:stop] for start, stop in itertools.pairwise(ends)] for buffer in buffers]
        sources = [[mine for mine, _ in share] for share in shares]
        yield from self._move(schedules.direct_all_to_all(topology), dict(enumerate(sources)), parts)
        parts[topology.rank] = sources[topology.rank]

        def sums() -> Iterator[Array]:
            for (_, out), *arrived in zip(own, *parts, strict=True):
                if len(out):
                    self._arithmetic.reduce_narrow(arrived, out, self._accumulators)
                yield out

        return sums()

    def _move(
        self, schedule: Schedule, sources: Mapping[int, Iterable[Array]], buffers: Sequence[list[Array]]
    ) -> Steps[None]:
        """Runs a schedule that only moves data. Each chunk is several arrays."""

        def outgoing(steps: list[Send]) -> Iterator[memoryview]:
            for step in steps:
                for array in sources[step.chunks.start]:
                    yield from pieces.outgoing([array], self._tuning)

        def incoming(steps: list[Receive]) -> Iterator[Piece]:
            for step in steps:
                for array in buffers[step.chunks.start]:
                    yield from pieces.incoming([array], self._tuning, step.forward)

        return self._executor.run(schedule, outgoing, incoming)

    def reduce(self, pairs: Sequence[BufferPair], root: int) -> Steps[None]:
        """Gives the root all the results."""
        is_tree = self._tuning.prefers_tree(self._topology, sum([pair.source.nbytes for pair in pairs]))
        schedule = (schedules.tree_reduce if is_tree else schedules.pipeline_reduce)(self._topology, root)
        return self._run_whole(schedule, pairs, self._chunk * 2)

    def reduce_scatter(self, shares: Sequence[Sequence[BufferPair]]) -> Steps[None]:
        """Gives each rank its share of the results. `shares` has the arrays for each rank."""
        cut = [windows(share, self._chunk, self._fuse_below) for share in shares]
        rows = ([window or [] for window in row] for row in itertools.zip_longest(*cut))
        if not (self._arithmetic.is_narrow and self._tuning.sends_narrow_parts(self._topology)):
            yield from self._reduce_scatter_on_ring(rows)
            return
        for spans in self._load_shares(rows, [self._staging_for(shares[0][0]) for _ in shares]):
            _finish((yield from self._scatter_narrow(spans)))

    def _reduce_scatter_on_ring(self, rows: Iterable[list[Window]]) -> Steps[None]:
        topology = self._topology
        for shares in self._load_shares(rows, [StagingBuffer(self._arithmetic) for _ in range(topology.size)]):
            yield from self._run(schedules.ring_reduce_scatter(topology), list(zip(*shares, strict=True)), 1)

    def _load_shares(self, rows: Iterable[list[Window]], stagings: list[StagingBuffer]) -> Iterator[list[list[Span]]]:
        """Yields a batch for each rank, and stores ours when asked for more. A row has a window for each rank."""
        for batch in batches(rows, lambda row: sum(map(length_of, row)), self._batch):
            yield [staging.load([row[rank] for row in batch]) for rank, staging in enumerate(stagings)]
            stagings[self._topology.rank].store()

    def _run(self, schedule: Schedule, batch: Sequence[Sequence[Span]], chunks_in_each: int) -> Steps[None]:
        """Runs a schedule on a batch, of which each entry has all the schedule's chunks.

        An entry's spans are cut evenly into `chunks_in_each`, and no step's chunks lie in two of them.
        """
        segment, ufunc = self._segment, self._arithmetic.ufunc
        last = self._arithmetic.last_step(self._topology.size)

        def locate(chunks: range) -> Iterator[tuple[Array, Array, int, int]]:
            """Yields, for each entry, the span that has these chunks, and their bounds in it."""
            index, first = divmod(chunks.start, chunks_in_each)
            for spans in batch:
                mine, out = spans[index]
                yield mine, out, len(out) * first // chunks_in_each, len(out) * (first + len(chunks)) // chunks_in_each

        def outgoing(steps: list[Send]) -> Iterator[memoryview]:
            for step in steps:
                for mine, out, start, stop in locate(step.chunks):
                    if stop > start:
                        yield (mine if step.from_input else out)[start:stop].view(_BYTE).data

        def incoming(steps: list[Receive | Reduce]) -> Iterator[Piece]:
            for step in steps:
                for mine, out, start, end in locate(step.chunks):
                    for at in range(start, end, segment):
                        part, operands = out[at : min(at + segment, end)], None
                        if type(step) is Reduce:
                            own = mine[at : at + len(part)] if step.from_input and mine is not out else part
                            operands = (last if step.final else ufunc, own, part)
                        yield part.view(_BYTE).data, operands, step.forward

        def copy(chunks: range) -> None:
            for mine, out, start, stop in locate(chunks):
                if mine is not out:
                    out[start:stop] = mine[start:stop]

        return self._executor.run(schedule, outgoing, incoming, copy)


def _finish(sums: Iterator[Array]) -> None:
    """Computes the sums that nobody has asked for."""
    for _ in sums:
        pass


def _share_of(span: Span, rank: int, size: int) -> Span:
    """Returns a rank's chunk of a span."""
    mine, out = span
    cut = slice(len(out) * rank // size, len(out) * (rank + 1) // size)
    return mine[cut], out[cut]


def quietly(steps: Steps[None]) -> Steps[None]:
    """Takes a reduction's steps with NumPy's errors off. A rank that raised on overflow would leave in mid-call."""
    while True:
        with np.errstate(all="ignore"):
            awaited = next(steps, None)
        if awaited is None:
            return
        yield awaited
