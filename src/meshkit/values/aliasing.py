"""Which arrays and tensors share memory, wherever that memory is. Only addresses are looked at."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshkit.values.memory import may_overlap_itself

Axes = tuple[tuple[int, int], ...]  # length, and stride in bytes


class Tie(NamedTuple):
    """A buffer that shares memory with others. It reads alike in any process whose buffers are tied alike."""

    buffer: int
    # The earliest buffer that it is joined to, directly or through others.
    first: int
    # From that one's address, and its own strides. Neither is given where the two are the very same view.
    offset: int = 0
    strides: tuple[int, ...] | None = None


class _StridedMemory(NamedTuple):
    address: int
    itemsize: int
    axes: Axes


class _ByteRuns(NamedTuple):
    """The bytes of a view, as runs of one length that repeat along axes with growing strides."""

    start: int
    end: int
    buffer: int
    length: int
    axes: Axes


def overlaps_itself(buffer: Any) -> bool:
    if isinstance(buffer, np.ndarray):
        strided = buffer.size > 0 and not buffer.flags.c_contiguous
        return strided and may_overlap_itself(buffer.shape, buffer.strides, buffer.itemsize)
    return not buffer.is_contiguous() and buffer.numel() > 0 and may_overlap_itself(buffer.shape, buffer.stride(), 1)


def ties(buffers: Sequence[Any]) -> tuple[Tie, ...]:
    """Exact. Buffers that are slices, columns or tiles of one array take time n log n in their number."""
    if _are_plainly_apart(buffers):
        return ()
    found: list[Tie] = []
    distinct: dict[_StridedMemory, int] = {}
    for index, buffer in enumerate(buffers):
        if (view := _view_of(buffer)) and (first := distinct.setdefault(view, index)) != index:
            found.append(Tie(index, first))
    views = {index: view for view, index in distinct.items()}
    earlier = {index: index for index in views}

    def first_of(index: int) -> int:
        while earlier[index] != index:
            earlier[index] = earlier[earlier[index]]
            index = earlier[index]
        return index

    for cluster in _clusters([_runs_of(index, view) for index, view in views.items()]):
        for pair in _overlapping(cluster):
            low, high = sorted(map(first_of, pair))
            earlier[high] = low
    firsts = {index: first_of(index) for index in views}
    shared = {first for index, first in firsts.items() if index != first}
    for index, first in firsts.items():
        if first in shared:
            view = views[index]
            found.append(Tie(index, first, view.address - views[first].address, tuple(s for _, s in view.axes)))
    return tuple(sorted(found, key=lambda tie: tie.buffer))


def _are_plainly_apart(buffers: Sequence[Any]) -> bool:
    """The usual cases: arrays that own their memory, and contiguous tensors."""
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


def _view_of(buffer: Any) -> _StridedMemory | None:
    """None if it is empty."""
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
    """The sets of two or more whose extents touch, each in the order of its addresses."""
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
    """Sets outside of which nothing overlaps.

    The extents of a matrix's columns all touch. But with the rows folded onto one, they lie apart.
    """
    for cluster in _sweep(views):
        period, origin = math.gcd(*[view.axes[-1][1] for view in cluster if view.axes]), cluster[0].start
        folded = [
            _spanning((start - origin) % period, index, length, tuple([axis for axis in axes if axis[1] % period]))
            for start, _, index, length, axes in (cluster if period else ())
        ]
        if folded and all(view.end <= period for view in folded):
            whole = {view.buffer: view for view in cluster}
            yield from ([whole[view.buffer] for view in part] for part in _clusters(folded))
        else:
            yield cluster


def _overlapping(cluster: list[_ByteRuns]) -> list[list[int]]:
    """Enough pairs to join all that share a byte. It lists every run, so its time goes with the data's size."""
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
    # Runs that follow each other without a gap or a seam are all joined, so neighbours are enough.
    joined = np.flatnonzero((starts[1:] < reach[:-1]) & (owners[1:] != owners[:-1]))
    pairs = np.unique(owners[joined] * len(cluster) + owners[joined + 1]).tolist()
    return [[cluster[position].buffer for position in divmod(pair, len(cluster))] for pair in pairs]
