"""Elementwise reductions of large arrays, a window at a time, so that memory stays bounded and in cache.

Terms: a *strand* is one array and the place for its result; a *window* is the part of the strands that
is reduced in one pass; a *chunk* is one rank's share of a window; a *segment* is one transfer.
Windows depend on shapes and dtypes alone. Whether a rank works in its arrays' own memory or in a
staged copy (for strides, widening, or many small arrays) is its own affair.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from meshkit.codec.memory import Array, paired_boxes
from meshkit.collectives.arithmetic import Arithmetic
from meshkit.collectives.executor import Piece, pump
from meshkit.collectives.team import Team

_BYTE = np.dtype(np.uint8)


class Strand(NamedTuple):
    source: Array
    # The same array for a reduction in place; None where the result is not wanted.
    result: Array | None


Window = list[tuple[Strand, int, int]]  # each with its first and last element


def _windows(strands: Sequence[Strand], capacity: int, fuse_below: int) -> Iterator[Window]:
    """Large strands are cut into windows of equal size. Small ones are fused."""
    fused: Window = []
    count = 0
    for strand in strands:
        size = strand.source.size
        if size >= min(fuse_below, capacity):
            parts = -(-size // capacity)
            for part in range(parts):
                yield [(strand, size * part // parts, size * (part + 1) // parts)]
        elif size:
            if count + size > capacity:
                yield fused
                fused, count = [], 0
            fused.append((strand, 0, size))
            count += size
    if fused:
        yield fused


class _Stage:
    """Presents windows as flat arrays of the accumulator's dtype. It reuses one buffer, made on first need."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic
        self._buffer: Array | None = None
        self._unstored: tuple[Window, Array] | None = None

    def load(self, window: Window) -> tuple[Array, Array]:
        """This rank's values, and where the result goes. They may be the same memory."""
        arithmetic, mine, out = self._arithmetic, None, None
        if len(window) == 1:
            (source, result), start, stop = window[0]
            if arithmetic.is_direct(source):
                mine = source.ravel()[start:stop]
            if result is source:
                out = mine
            elif result is not None and arithmetic.is_direct(result):
                out = result.ravel()[start:stop]
        self._unstored = None
        if out is None:
            count = sum(stop - start for _, start, stop in window)
            if self._buffer is None or len(self._buffer) < count:
                self._buffer = np.empty(count, arithmetic.accumulator)
            out = self._buffer[:count]
            self._unstored = (window, out)
        if mine is None:
            mine = out
            self._copy(window, mine, 0, lambda box, part: arithmetic.widen(part, box))
        return mine, out

    def store(self) -> None:
        if self._unstored:
            self._copy(*self._unstored, 1, self._arithmetic.narrow)

    @staticmethod
    def _copy(window: Window, flat: Array, side: int, copy: Callable[[Array, Array], None]) -> None:
        done = 0
        for strand, start, stop in window:
            array, part = strand[side], flat[done : done + stop - start]
            done += stop - start
            if array is not None and array.size == len(part):
                copy(array, part.reshape(array.shape))
            elif array is not None:
                for box, box_part in paired_boxes(array, start, part):
                    copy(box, box_part)


class _Sizes(NamedTuple):
    """In elements."""

    segment: int
    chunk: int
    fuse_below: int

    @classmethod
    def of(cls, team: Team, arithmetic: Arithmetic) -> _Sizes:
        tuning, itemsize = team.tuning, arithmetic.accumulator.itemsize
        chunk = min(tuning.segment * tuning.segments_in_flight, tuning.window // team.size)
        return cls(*(max(1, size // itemsize) for size in (tuning.segment, chunk, tuning.fuse_below)))


def _folds(arithmetic: Arithmetic, mine: Array, out: Array, segment: int, pass_on: bool, count: int) -> Iterator[Piece]:
    """A nonzero `count` says that this is the last of so many contributions."""
    for start in range(0, len(out), segment):
        part = out[start : start + segment]
        yield part.view(_BYTE).data, (arithmetic.ufunc, mine[start : start + segment], part), pass_on
        if count:
            arithmetic.finish(part, count)


def _segments(array: Array, segment: int) -> list[memoryview]:
    return [array[start : start + segment].view(_BYTE).data for start in range(0, len(array), segment)]


def _ring_pass(
    team: Team, arithmetic: Arithmetic, chunks: list[tuple[Array, Array]], segment: int, spread: bool
) -> None:
    """Chunk c starts at position c + 1 and is complete at position c. With `spread`, it then goes to all.

    Each rank sends (P - 1) / P of the window for either half.
    """
    size, position = team.size, team.position

    def incoming() -> Iterator[Piece]:
        for step in range(2, size):
            yield from _folds(arithmetic, *chunks[position - step], segment, True, 0)
        yield from _folds(arithmetic, *chunks[position], segment, spread, size)
        for step in range(1, size if spread else 0):
            for memory in _segments(chunks[position - step][1], segment):
                yield memory, None, step < size - 1

    pump(team.lane, team.next, _segments(chunks[position - 1][0], segment), team.previous, incoming())


def all_reduce(team: Team, arithmetic: Arithmetic, strands: Sequence[Strand]) -> None:
    sizes, stage, size = _Sizes.of(team, arithmetic), _Stage(arithmetic), team.size
    for window in _windows(strands, sizes.chunk * size, sizes.fuse_below):
        mine, out = stage.load(window)
        bounds = itertools.pairwise([len(out) * chunk // size for chunk in range(size + 1)])
        _ring_pass(team, arithmetic, [(mine[a:b], out[a:b]) for a, b in bounds], sizes.segment, spread=True)
        stage.store()


def reduce_scatter(team: Team, arithmetic: Arithmetic, shares: Sequence[Sequence[Strand]]) -> None:
    """`shares` has, for each rank, the strands whose results are to end up there."""
    sizes = _Sizes.of(team, arithmetic)
    stages = [_Stage(arithmetic) for _ in team.ring]
    cuts = [_windows(shares[rank], sizes.chunk, sizes.fuse_below) for rank in team.ring]
    for windows in itertools.zip_longest(*cuts):
        chunks = [stage.load(window or []) for stage, window in zip(stages, windows, strict=True)]
        _ring_pass(team, arithmetic, chunks, sizes.segment, spread=False)
        stages[team.position].store()


def reduce(team: Team, arithmetic: Arithmetic, strands: Sequence[Strand], root: int) -> None:
    """A pipeline along the ring that ends at the root. Each rank sends the array once."""
    sizes, stage = _Sizes.of(team, arithmetic), _Stage(arithmetic)
    is_root = team.rank == root
    for window in _windows(strands, sizes.chunk * 2, sizes.fuse_below):
        mine, out = stage.load(window)
        if team.previous == root:
            pump(team.lane, team.next, _segments(mine, sizes.segment), None, ())
        else:
            folds = _folds(arithmetic, mine, out, sizes.segment, not is_root, team.size if is_root else 0)
            pump(team.lane, None if is_root else team.next, (), team.previous, folds)
        stage.store()
