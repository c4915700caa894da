"""Turns arrays into pieces for the executor. Both ends cut alike, from the arrays' sizes alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from meshkit.algorithms.executor import Piece
from meshkit.algorithms.tuning import Tuning
from meshkit.transport.link import ALIGN
from meshkit.values.memory import Array, bytes_of, fill, paired_boxes


def _runs(arrays: Sequence[Array], tuning: Tuning) -> Iterator[int | list[int]]:
    """Yields the index of each large array, and the indices of each batch of small ones."""
    batch: list[int] = []
    batched = 0
    for index, array in enumerate(arrays):
        if array.nbytes >= tuning.fuse_below:
            yield index
        elif array.nbytes:
            batch.append(index)
            batched += array.nbytes
            if batched >= tuning.segment:
                yield batch
                batch, batched = [], 0
    if batch:
        yield batch


def _stages(array: Array, tuning: Tuning) -> Iterator[tuple[int, Array]]:
    """Yields, for each segment of a strided array, its first element's index and fresh memory to hold it."""
    step = max(1, tuning.segment // (array.itemsize * ALIGN)) * ALIGN
    for start in range(0, array.size, step):
        yield start, np.empty(min(step, array.size - start), array.dtype)


def outgoing(arrays: Sequence[Array], tuning: Tuning, copies: Sequence[Array | None] = ()) -> Iterator[memoryview]:
    """Yields the pieces in which arrays are sent. It also fills `copies`, a segment at a time while that is cached."""
    copies = copies or [None] * len(arrays)
    for run in _runs(arrays, tuning):
        if isinstance(run, list):
            for index in run:
                small_copy = copies[index]
                if small_copy is not None:
                    small_copy[...] = arrays[index]
            yield memoryview(b"".join([arrays[index].tobytes() for index in run]))
            continue
        array, copy = arrays[run], copies[run]
        if copy is not None and not array.flags.c_contiguous:
            copy[...] = array
            array, copy = copy, None
        if not array.flags.c_contiguous:
            for start, stage in _stages(array, tuning):
                for box, part in paired_boxes(array, start, stage):
                    part[...] = box
                yield bytes_of(stage)
        elif copy is None:
            yield bytes_of(array)
        else:
            memory, copied = bytes_of(array), bytes_of(copy)
            # Half a segment, since the cache must hold it twice.
            step = max(ALIGN, tuning.segment // 2)
            for start in range(0, len(memory), step):
                piece = memory[start : start + step]
                copied[start : start + step] = piece
                yield piece


def incoming(arrays: Sequence[Array], tuning: Tuning, forward: Sequence[int]) -> Iterator[Piece]:
    """Yields the pieces in which arrays arrive. Each is also passed on to the ranks in `forward`."""
    for run in _runs(arrays, tuning):
        if isinstance(run, list):
            batch = memoryview(bytearray(sum(arrays[index].nbytes for index in run)))
            yield batch, None, forward
            for index in run:
                fill(arrays[index], batch[: arrays[index].nbytes])
                batch = batch[arrays[index].nbytes :]
        elif arrays[run].flags.c_contiguous:
            memory = bytes_of(arrays[run])
            step = tuning.segment if forward else len(memory)
            for start in range(0, len(memory), step):
                yield memory[start : start + step], None, forward
        else:
            for start, stage in _stages(arrays[run], tuning):
                yield bytes_of(stage), None, forward
                for box, part in paired_boxes(arrays[run], start, stage):
                    box[...] = part
