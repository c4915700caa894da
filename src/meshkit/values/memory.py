"""Raw access to the memory of arrays."""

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
    """The memory of a non-empty, C-contiguous array."""
    return array.ravel().view(_BYTE).data


def fill(array: Array, data: bytes | memoryview) -> None:
    if array.nbytes:
        array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """True for expanded views and sliding windows, and never for a slice or transposition of a plain array."""
    extent = itemsize
    for step, length in sorted((abs(step), n) for step, n in zip(strides, shape, strict=True) if n > 1):
        if step < extent:
            return True
        extent += step * (length - 1)
    return False


def boxes(array: Array, start: int, stop: int) -> Iterator[Array]:
    """A few views that cover elements `start` to `stop` in C order, whatever the strides."""
    if array.ndim <= 1 or array.flags.c_contiguous:
        yield array.reshape(-1)[start:stop]
        return
    row = math.prod(array.shape[1:])
    while start < stop:
        index, offset = divmod(start, row)
        whole_rows = 0 if offset else (stop - start) // row
        count = whole_rows * row or min(row - offset, stop - start)
        if whole_rows:
            yield array[index : index + whole_rows]
        else:
            yield from boxes(array[index], offset, offset + count)
        start += count


def paired_boxes(array: Array, start: int, flat: Array) -> Iterator[tuple[Array, Array]]:
    """Views of `array`, from element `start` on, each beside the part of `flat` that stands for it."""
    done = 0
    for box in boxes(array, start, start + len(flat)):
        yield box, flat[done : done + box.size].reshape(box.shape)
        done += box.size


def prefer_huge_pages(array: Array) -> None:
    """NumPy asks this for its own memory. Filling fresh small pages is several times slower."""
    if array.nbytes >= _HUGE_FROM and sys.platform == "linux":
        first_page = -array.ctypes.data % mmap.PAGESIZE
        start, length = ctypes.c_void_p(array.ctypes.data + first_page), array.nbytes - first_page
        _libc().madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
