"""Cuts the arrays of a reduction into windows, so that its memory stays bounded and in the cache.

A *buffer pair* is one array and the place for its result. A *window* is the part of the pairs that is reduced
in one pass. Windows depend on shapes and dtypes alone. Whether a rank works in its arrays' own memory or
in a staged copy (for strides, widening, or many small arrays) is its own affair.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from meshkit.values.arithmetic import TRUNCATED_MEAN, Arithmetic
from meshkit.values.memory import Array, paired_boxes


class BufferPair(NamedTuple):
    source: Array
    # The same array for a reduction in place; None where the result is not wanted.
    result: Array | None


Window = list[tuple[BufferPair, int, int]]  # each with its first and last element


def windows(pairs: Sequence[BufferPair], capacity: int, fuse_below: int) -> Iterator[Window]:
    """Large pairs are cut into windows of equal size. Small ones are fused."""
    fused: Window = []
    count = 0
    for pair in pairs:
        size = pair.source.size
        if size >= min(fuse_below, capacity):
            parts = -(-size // capacity)
            for part in range(parts):
                yield [(pair, size * part // parts, size * (part + 1) // parts)]
        elif size:
            if count + size > capacity:
                yield fused
                fused, count = [], 0
            fused.append((pair, 0, size))
            count += size
    if fused:
        yield fused


class StagingBuffer:
    """Presents windows as flat arrays of the accumulator's dtype. It reuses one buffer, made on first need."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic
        self._buffer: Array | None = None
        self._unstored: tuple[Window, Array] | None = None

    def spans(self, pairs: Sequence[BufferPair], capacity: int, fuse_below: int) -> Iterator[tuple[Array, Array]]:
        """Loads each window in turn, and stores it when the next is asked for."""
        source, result = pairs[0]
        if len(pairs) == 1 and result is source and self._arithmetic.is_direct(source):  # a gradient bucket, say
            flat, parts = source.ravel(), -(-source.size // capacity)
            for part in range(parts):
                span = flat[len(flat) * part // parts : len(flat) * (part + 1) // parts]
                yield span, span
            return
        for window in windows(pairs, capacity, fuse_below):
            yield self.load(window)
            self.store()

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
            if len(window) > 1 and not (arithmetic.foreign or arithmetic.op == TRUNCATED_MEAN):  # fused pairs are whole
                np.concatenate([pair.source for pair, _, _ in window], axis=None, out=mine, casting="unsafe")
            else:
                self._copy(window, mine, 0, lambda box, part: arithmetic.widen(part, box))
        return mine, out

    def store(self) -> None:
        if self._unstored:
            self._copy(*self._unstored, 1, self._arithmetic.narrow)

    @staticmethod
    def _copy(window: Window, flat: Array, side: int, copy: Callable[[Array, Array], None]) -> None:
        done = 0
        for pair, start, stop in window:
            array, part = pair[side], flat[done : done + stop - start]
            done += stop - start
            if array is not None and array.size == len(part):
                copy(array, part.reshape(array.shape))
            elif array is not None:
                for box, box_part in paired_boxes(array, start, part):
                    copy(box, box_part)
