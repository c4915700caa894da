"""Elementwise reductions of large arrays, a window at a time.

A *chunk* is one rank's share of a window, and a *segment* is one transfer.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from meshkit.algorithms.executor import Piece, pump
from meshkit.algorithms.windows import BufferPair, StagingBuffer, windows
from meshkit.collectives.team import Team
from meshkit.values.arithmetic import Arithmetic
from meshkit.values.memory import Array

_BYTE = np.dtype(np.uint8)

# Part of a window: this rank's values, and the memory for the result. They may be the same array.
Span = tuple[Array, Array]


class _Reducer:
    def __init__(self, team: Team, arithmetic: Arithmetic) -> None:
        self.team, self.arithmetic, self.ufunc = team, arithmetic, arithmetic.ufunc
        tuning, itemsize = team.tuning, arithmetic.accumulator.itemsize
        # In elements.
        self.segment = tuning.segment // itemsize  # a multiple of ALIGN bytes, so the receiver may cut there
        self.chunk = min(tuning.segment * tuning.segments_in_flight, tuning.window // team.size) // itemsize or 1
        self.fuse_below = tuning.fuse_below // itemsize

    def folds(self, mine: Array, out: Array, pass_on: bool, last: bool) -> Iterator[Piece]:
        """`last` says that no contribution is missing after this one."""
        for start in range(0, len(out), self.segment):
            part = out[start : start + self.segment]
            own = part if mine is out else mine[start : start + self.segment]
            yield part.view(_BYTE).data, (self.ufunc, own, part), pass_on
            if last:
                self.arithmetic.finish(part, self.team.size)

    def ring(self, chunks: Sequence[Span], spread: bool) -> None:
        """Chunk c starts at position c + 1 and is complete at position c. With `spread`, it then goes to all.

        Either half takes P - 1 steps, in which a rank sends (P - 1) / P of the window, to one neighbour.
        """
        team, size, position = self.team, self.team.size, self.team.position

        def incoming() -> Iterator[Piece]:
            for step in range(2, size):
                yield from self.folds(*chunks[position - step], pass_on=True, last=False)
            yield from self.folds(*chunks[position], pass_on=spread, last=True)
            for step in range(1, size if spread else 0):
                out = chunks[position - step][1]
                for start in range(0, len(out), self.segment):
                    yield out[start : start + self.segment].view(_BYTE).data, None, step < size - 1

        pump(team.lane, team.next, _memory([chunks[position - 1][0]]), team.previous, incoming())

    def halve_and_double(self, mine: Array, out: Array) -> None:
        """The ring's bytes in 2 ceil(log2 P) steps, for any P, over the opening round's links.

        Rank r ends the first half with chunk r. At distance d it hands on the chunks from r + d up, and adds
        those from r up. The second half is the opening round's pattern, with chunks for entries.
        """
        team, size, rank = self.team, self.team.size, self.team.rank

        def spans(array: Array, first: int, count: int) -> list[Array]:
            first %= size
            runs = [(first, min(first + count, size)), (0, max(0, first + count - size))]
            return [array[len(array) * start // size : len(array) * stop // size] for start, stop in runs]

        values = mine
        for step, (target, source, count) in reversed(list(enumerate(team.steps))):
            if values is not out:  # the chunks that this first step neither hands on nor adds to
                rest = (rank + count, (1 << step) - count)
                for own, result in zip(spans(mine, *rest), spans(out, *rest), strict=True):
                    result[...] = own
            pairs = zip(spans(values, rank, count), spans(out, rank, count), strict=True)
            folds = [self.folds(own, result, pass_on=False, last=step == 0) for own, result in pairs]
            pump(team.lane, target, _memory(spans(values, target, count)), source, itertools.chain(*folds))
            values = out
        for target, source, count in team.steps:
            arriving = [(memory, None, False) for memory in _memory(spans(out, source - count + 1, count))]
            pump(team.lane, target, _memory(spans(out, rank - count + 1, count)), source, arriving)


def _memory(arrays: Sequence[Array]) -> list[memoryview]:
    return [array.view(_BYTE).data for array in arrays if len(array)]


def all_reduce(team: Team, arithmetic: Arithmetic, strands: Sequence[BufferPair]) -> None:
    reducer, stage, size = _Reducer(team, arithmetic), StagingBuffer(arithmetic), team.size
    for window in windows(strands, reducer.chunk * size, reducer.fuse_below):
        mine, out = stage.load(window)
        if team.tuning.prefers_halving(size, out.nbytes):
            reducer.halve_and_double(mine, out)
        else:
            chunks = []
            for chunk in range(size):
                part = slice(len(out) * chunk // size, len(out) * (chunk + 1) // size)
                result = out[part]
                chunks.append((result if mine is out else mine[part], result))
            reducer.ring(chunks, spread=True)
        stage.store()


def reduce_scatter(team: Team, arithmetic: Arithmetic, shares: Sequence[Sequence[BufferPair]]) -> None:
    """`shares` has, for each rank, the strands whose results are to end up there."""
    reducer = _Reducer(team, arithmetic)
    stages = [StagingBuffer(arithmetic) for _ in team.ring]
    cuts = [windows(shares[rank], reducer.chunk, reducer.fuse_below) for rank in team.ring]
    for parts in itertools.zip_longest(*cuts):
        reducer.ring([stage.load(part or []) for stage, part in zip(stages, parts, strict=True)], spread=False)
        stages[team.position].store()


def reduce(team: Team, arithmetic: Arithmetic, strands: Sequence[BufferPair], root: int) -> None:
    """A pipeline along the ring that ends at the root. Each rank sends the array once."""
    reducer, stage = _Reducer(team, arithmetic), StagingBuffer(arithmetic)
    is_root = team.rank == root
    for window in windows(strands, reducer.chunk * 2, reducer.fuse_below):
        mine, out = stage.load(window)
        if team.previous == root:
            pump(team.lane, team.next, _memory([mine]), None, ())
        else:
            folds = reducer.folds(mine, out, pass_on=not is_root, last=is_root)
            pump(team.lane, None if is_root else team.next, (), team.previous, folds)
        stage.store()
