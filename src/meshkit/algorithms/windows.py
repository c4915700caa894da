"""Cuts the arrays of a reduction into windows, so that its memory stays bounded and in the cache.

A *buffer pair* is one array and the memory for its result. A *window* is the part of the pairs that is reduced
in one pass. Windows depend on shapes and dtypes alone. Whether a rank works in its arrays' own memory or
in a staged copy (for strides, widening, or many small arrays) concerns no other rank.

A *batch* is the windows that travel together, so that a long link has enough in flight. It changes no result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from meshkit.values.arithmetic import TRUNCATED_MEAN, Arithmetic
from meshkit.values.memory import Array, paired_boxes

T = TypeVar("T")


class BufferPair(NamedTuple):
    """An array to reduce, and the array for its result."""

    source: Array
    # The same array for a reduction in place; None where the result is not wanted.
    result: Array | None


Window = list[tuple[BufferPair, int, int]]  # each with its first and last element
# A window as flat arrays: this rank's input, and the memory for the result. They may be the same array.
Span = tuple[Array, Array]


def windows(pairs: Sequence[BufferPair], capacity: int, fuse_below: int) -> Iterator[Window]:
    """Yields windows of at most `capacity` elements. A large pair is cut evenly, and small ones are fused."""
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


def length_of(window: Window) -> int:
    return sum([stop - start for _, start, stop in window])


def batches(items: Iterable[T], length: Callable[[T], int], capacity: int) -> Iterator[list[T]]:
    """Yields runs of items whose lengths add up to at most `capacity`, or else single items."""
    batch: list[T] = []
    count = 0
    for item in items:
        if batch and count + length(item) > capacity:
            yield batch
            batch, count = [], 0
        batch.append(item)
        count += length(item)
    if batch:
        yield batch


class StagingBuffer:
    """Presents windows as flat arrays of the accumulator's dtype. It reuses one buffer, made on first need."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic
        self._buffer: Array | None = None
        self._unstored: list[tuple[Window, Array]] = []

    def spans(self, pairs: Sequence[BufferPair], capacity: int, fuse_below: int, batch: int) -> Iterator[list[Span]]:
        """Loads each batch in turn, and stores it when the next is asked for."""
        source, result = pairs[0]
        if len(pairs) == 1 and result is source and self._arithmetic.is_direct(source):  # a gradient bucket, say
            flat = source.ravel()
            parts = -(-source.size // capacity)
            cuts = (flat[len(flat) * part // parts : len(flat) * (part + 1) // parts] for part in range(parts))
            for spans in batches(cuts, len, batch):
                yield [(span, span) for span in spans]
            return
        for several in batches(windows(pairs, capacity, fuse_below), length_of, batch):
            yield self.load(several)
            self.store()

    def load(self, batch: list[Window]) -> list[Span]:
        """Returns each window's span. What cannot be reduced where it lies is copied into the buffer."""
        lengths = [length_of(window) for window in batch]
        spans = []
        used = 0
        self._unstored = []
        for window, length in zip(batch, lengths, strict=True):
            mine, out = self._in_place(window)
            if out is None:
                if self._buffer is None or len(self._buffer) < sum(lengths):
                    self._buffer = np.empty(sum(lengths), self._arithmetic.accumulator)
                out = self._buffer[used : used + length]
                used += length
                self._unstored.append((window, out))
            if mine is None:
                self._widen(window, out)
                mine = out
            spans.append((mine, out))
        return spans

    def store(self) -> None:
        """Copies the last batch's results from the buffer to where they belong."""
        for window, flat in self._unstored:
            self._copy(window, flat, 1, self._arithmetic.narrow)

    def _in_place(self, window: Window) -> tuple[Array | None, Array | None]:
        """Returns those of a window's input and result that need no staging."""
        if len(window) != 1:
            return None, None
        (source, result), start, stop = window[0]
        mine = source.ravel()[start:stop] if self._arithmetic.is_direct(source) else None
        if result is source:
            return mine, mine
        return mine, result.ravel()[start:stop] if result is not None and self._arithmetic.is_direct(result) else None

    def _widen(self, window: Window, flat: Array) -> None:
        """Copies a window's inputs into `flat`, in the accumulator's dtype."""
        arithmetic = self._arithmetic
        if len(window) > 1 and not (arithmetic.foreign or arithmetic.op == TRUNCATED_MEAN):  # fused pairs are whole
            np.concatenate([pair.source for pair, _, _ in window], axis=None, out=flat, casting="unsafe")
        else:
            self._copy(window, flat, 0, lambda box, part: arithmetic.widen(part, box))

    @staticmethod
    def _copy(window: Window, flat: Array, side: int, copy: Callable[[Array, Array], None]) -> None:
        """Calls `copy` with each part of a window's sources (side 0) or results (side 1), and its part of `flat`."""
        done = 0
        for pair, start, stop in window:
            array = pair[side]
            part = flat[done : done + stop - start]
            done += stop - start
            if array is not None and array.size == len(part):
                copy(array, part.reshape(array.shape))
            elif array is not None:
                for box, box_part in paired_boxes(array, start, part):
                    copy(box, box_part)
