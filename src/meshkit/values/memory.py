"""Reads and writes the memory of NumPy arrays, whatever their strides."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]

_HUGE_FROM = 4 << 20
_BYTE = np.dtype(np.uint8)


def bytes_of(array: Array) -> memoryview:
    """Returns the memory of a non-empty, C-contiguous array."""
    return array.ravel().view(_BYTE).data


def fill(array: Array, data: bytes | memoryview) -> None:
    """Overwrites an array with bytes that are in C order."""
    if array.nbytes:
        array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Returns True for an expanded view or a sliding window, and False for any slice or transposition."""
    extent = itemsize
    for step, length in sorted((abs(step), n) for step, n in zip(strides, shape, strict=True) if n > 1):
        if step < extent:
            return True
        extent += step * (length - 1)
    return False


def boxes(array: Array, start: int, stop: int) -> Iterator[Array]:
    """Yields a few rectangular views that cover the elements from `start` to `stop` in C order."""
    if array.ndim <= 1 or array.flags.c_contiguous:
        yield array.reshape(-1)[start:stop]
        return
    row = math.prod(array.shape[1:])
    while start < stop:
        index, offset = divmod(start, row)
        whole_rows = 0 if offset else (stop - start) // row
        if whole_rows:
            yield array[index : index + whole_rows]
            start += whole_rows * row
        else:
            count = min(row - offset, stop - start)
            yield from boxes(array[index], offset, offset + count)
            start += count


def paired_boxes(array: Array, start: int, flat: Array) -> Iterator[tuple[Array, Array]]:
    """Yields the `boxes` of `array` from element `start` on, each with the matching part of `flat` in its shape."""
    done = 0
    for box in boxes(array, start, start + len(flat)):
        yield box, flat[done : done + box.size].reshape(box.shape)
        done += box.size


def prefer_huge_pages(array: Array) -> None:
    """Asks Linux for huge pages under a large array, as NumPy does. Filling small ones is several times slower."""
    if array.nbytes >= _HUGE_FROM and sys.platform == "linux":
        first_page = -array.ctypes.data % mmap.PAGESIZE
        start = ctypes.c_void_p(array.ctypes.data + first_page)
        length = ctypes.c_size_t(array.nbytes - first_page)
        _libc().madvise(start, length, mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
