"""Finds the arrays and tensors that share memory. It looks only at addresses and strides, and never at the memory.

`np.shares_memory` cannot serve. It takes no tensor that is on a GPU, and it tests one pair at a time, which is half a
million tests for a model whose 1,000 parameters are views of one buffer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshkit.values.memory import may_overlap_itself

Axes = tuple[tuple[int, int], ...]  # for each axis, its length and its stride in bytes


class Tie(NamedTuple):
    """Says that a buffer shares memory with others. It holds no address, so ranks can compare their ties."""

    # The buffer's index in the list that was examined.
    buffer: int
    # The index of the first buffer that it overlaps, directly or through others.
    first: int
    # Its distance in bytes from that buffer, and its own strides. Two identical views keep these defaults.
    offset: int = 0
    strides: tuple[int, ...] | None = None


class _StridedMemory(NamedTuple):
    """Where the elements of a buffer are."""

    address: int
    itemsize: int
    axes: Axes


class _ByteRuns(NamedTuple):
    """The bytes of a buffer, as contiguous runs of `length` bytes that repeat along axes with growing strides."""

    start: int
    end: int
    buffer: int
    length: int
    axes: Axes


def overlaps_itself(buffer: Any) -> bool:
    """Returns whether two elements of an array or tensor may share memory, as in an expanded view."""
    if isinstance(buffer, np.ndarray):
        strided = buffer.size > 0 and not buffer.flags.c_contiguous
        return strided and may_overlap_itself(buffer.shape, buffer.strides, buffer.itemsize)
    return not buffer.is_contiguous() and buffer.numel() > 0 and may_overlap_itself(buffer.shape, buffer.stride(), 1)


def ties(buffers: Sequence[Any]) -> tuple[Tie, ...]:
    """Returns a `Tie` for each buffer that shares a byte with another, in the order of the buffers.

    The answer is exact. For n slices, columns or tiles of one array it takes time n log n.
    """
    if _are_plainly_apart(buffers):
        return ()
    found: list[Tie] = []
    distinct: dict[_StridedMemory, int] = {}
    for index, buffer in enumerate(buffers):
        if view := _memory_of(buffer):
            first = distinct.setdefault(view, index)
            if first != index:
                found.append(Tie(index, first))
    views = {index: view for view, index in distinct.items()}
    firsts = _first_overlapped(views)
    shared = {first for index, first in firsts.items() if index != first}
    for index, first in firsts.items():
        if first in shared:
            view = views[index]
            strides = tuple(stride for _, stride in view.axes)
            found.append(Tie(index, first, view.address - views[first].address, strides))
    return tuple(sorted(found, key=lambda tie: tie.buffer))


def _first_overlapped(views: dict[int, _StridedMemory]) -> dict[int, int]:
    """Returns for each index the lowest one that it overlaps, directly or through others. This is a union-find."""
    parents = {index: index for index in views}

    def root_of(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for cluster in _clusters([_runs_of(index, view) for index, view in views.items()]):
        for pair in _overlapping(cluster):
            low, high = sorted(map(root_of, pair))
            parents[high] = low
    return {index: root_of(index) for index in views}


def _are_plainly_apart(buffers: Sequence[Any]) -> bool:
    """Returns True for the usual cases: distinct arrays that own their memory, or disjoint contiguous tensors."""
    owners, extents = set(), []
    for buffer in buffers:
        if isinstance(buffer, np.ndarray):
            if not buffer.flags.owndata:
                return False
            owners.add(id(buffer))
        elif buffer.is_contiguous() and (buffer.is_cpu or buffer.is_cuda):
            extents.append((buffer.data_ptr(), buffer.nbytes))
        else:
            return False
    if owners:
        return len(owners) == len(buffers)
    end = 0
    for start, size in sorted(extents):
        if start < end:
            return False
        end = start + size
    return True


def _memory_of(buffer: Any) -> _StridedMemory | None:
    """Returns where a buffer's elements are, or None if it is empty."""
    if 0 in buffer.shape:
        return None
    if isinstance(buffer, np.ndarray):
        address, itemsize, strides = buffer.ctypes.data, buffer.itemsize, buffer.strides
    elif buffer.is_cpu or buffer.is_cuda:  # CUDA's addresses are unified with the host's
        address, itemsize = buffer.data_ptr(), buffer.element_size()
        strides = tuple([step * itemsize for step in buffer.stride()])
    else:  # such a device tells no addresses, so only the same object counts
        return _StridedMemory(-id(buffer), 1, ())
    axes = tuple([(length, step) for length, step in zip(buffer.shape, strides, strict=True) if length > 1])
    return _StridedMemory(address, itemsize, axes) if itemsize else None


def _runs_of(index: int, view: _StridedMemory) -> _ByteRuns:
    """Returns a view's bytes as runs that are as long as possible."""
    start, length, axes = view.address, view.itemsize, []
    for count, step in sorted(view.axes, key=lambda axis: abs(axis[1])):
        start += (count - 1) * min(step, 0)
        if abs(step) <= length:
            length += (count - 1) * abs(step)
        else:
            axes.append((count, abs(step)))
    return _spanning(start, index, length, tuple(axes))


def _spanning(start: int, index: int, length: int, axes: Axes) -> _ByteRuns:
    return _ByteRuns(start, start + length + sum((count - 1) * step for count, step in axes), index, length, axes)


def _sweep(views: list[_ByteRuns]) -> Iterator[list[_ByteRuns]]:
    """Yields each set of two or more views whose address ranges overlap, in the order of their addresses."""
    cluster: list[_ByteRuns] = []
    end = -math.inf
    for view in sorted(views):
        if view.start >= end:
            if len(cluster) > 1:
                yield cluster
            cluster = []
        cluster.append(view)
        end = max(end, view.end)
    if len(cluster) > 1:
        yield cluster


def _clusters(views: list[_ByteRuns]) -> Iterator[list[_ByteRuns]]:
    """Yields sets of views such that no view overlaps one outside its set.

    The address ranges of a matrix's columns all overlap. But taken modulo the length of a row, they lie apart.
    """
    for cluster in _sweep(views):
        period = math.gcd(*[view.axes[-1][1] for view in cluster if view.axes])
        folded = [_folded(view, cluster[0].start, period) for view in cluster] if period else []
        if folded and all(view.end <= period for view in folded):
            unfolded = {view.buffer: view for view in cluster}
            for part in _clusters(folded):
                yield [unfolded[view.buffer] for view in part]
        else:
            yield cluster


def _folded(view: _ByteRuns, origin: int, period: int) -> _ByteRuns:
    """Returns a view with its distances from `origin` taken modulo `period`."""
    axes = tuple([axis for axis in view.axes if axis[1] % period])
    return _spanning((view.start - origin) % period, view.buffer, view.length, axes)


def _overlapping(cluster: list[_ByteRuns]) -> list[list[int]]:
    """Returns enough pairs of buffers to connect all that share a byte. Its time grows with the number of runs."""
    each = []
    for view in cluster:
        starts = np.array([view.start], np.int64)
        for count, step in view.axes:
            starts = np.add.outer(np.arange(count, dtype=np.int64) * step, starts).ravel()
        each.append(starts)
    starts = np.concatenate(each)
    order = np.argsort(starts, kind="stable")
    owners = np.repeat(np.arange(len(cluster)), list(map(len, each)))[order]
    starts = starts[order]
    reach = np.maximum.accumulate(starts + np.array([view.length for view in cluster])[owners])
    # A run that starts within the reach of the earlier ones is connected to them all, so neighbours are enough.
    joined = np.flatnonzero((starts[1:] < reach[:-1]) & (owners[1:] != owners[:-1]))
    pairs = np.unique(owners[joined] * len(cluster) + owners[joined + 1]).tolist()
    return [[cluster[position].buffer for position in divmod(pair, len(cluster))] for pair in pairs]
