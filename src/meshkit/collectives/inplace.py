"""`all_reduce_` and `broadcast_`: the ranks prove that their buffers are alike before any of them changes."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Iterator, ValuesView
from typing import Any, NoReturn

import msgpack
import numpy as np

from meshkit.algorithms import schedules, streams
from meshkit.algorithms.executor import Executor, garbled
from meshkit.algorithms.reductions import Reducer, quietly
from meshkit.algorithms.windows import BufferPair
from meshkit.collectives.allgather import share_facts
from meshkit.collectives.opening import open_call
from meshkit.collectives.rooted import check_rank
from meshkit.core.call import Call, Steps
from meshkit.errors import PayloadError
from meshkit.text import format_size
from meshkit.values import pytree, tensors
from meshkit.values.arithmetic import Arithmetic, arithmetic_for
from meshkit.values.blocks import TENSOR, Block, Spec, as_block
from meshkit.values.memory import Array, may_overlap_itself
from meshkit.values.ops import Op, as_op

Buffers = dict[str, Block]  # by path
Layout = tuple[tuple[str, Spec], ...]
# A training loop repeats a few.
_LAYOUTS_KEPT = 64


def all_reduce_(call: Call, value: Any, op: Op | str) -> Steps[Any]:
    name, topology = as_op(op).name, call.topology
    buffers, layout, size = _collect(call, value, writable=True)
    groups = _by_arithmetic(layout, name)
    if len(buffers) > 1:
        _check_disjoint(buffers)
    inline = size <= call.scope.tuning.inline_limit(topology.size)
    blob = b"".join([buffers[path].array.tobytes() for _, paths in groups for path in paths]) if inline else None
    fingerprint = _fingerprint(layout)
    blobs = _blobs_in((yield from open_call(call, "op=" + name, (fingerprint, blob))), fingerprint)
    if blobs is None:
        yield from _raise_mismatch(call, buffers)
    elif topology.size == 1:
        return value
    elif inline:
        for rank, blob in enumerate(blobs):
            _check_blob(blob, size, rank)
        call.complete()
        offset = 0
        with np.errstate(all="ignore"):
            for arithmetic, paths in groups:
                for path in paths:
                    array = buffers[path].array
                    arithmetic.reduce([_like(array, blob, offset) for blob in blobs], array)
                    offset += array.nbytes
    else:
        executor = Executor(call)
        for arithmetic, paths in groups:
            pairs = [BufferPair(array := buffers[path].array, array) for path in paths]
            yield from quietly(Reducer(call, executor, arithmetic).all_reduce(pairs))
        call.complete()
    _write_back(buffers)
    return value


@functools.lru_cache(maxsize=_LAYOUTS_KEPT)
def _by_arithmetic(layout: Layout, op: str) -> list[tuple[Arithmetic, list[str]]]:
    groups: dict[Arithmetic, list[str]] = {}
    for path, spec in layout:
        arithmetic = arithmetic_for(spec, op, path)
        if arithmetic.dtype != spec.dtype:
            raise PayloadError(
                f"the {op} of value{path}, {spec}, has another dtype, so it cannot be written in place. "
                "Use all_reduce, or convert the value first"
            )
        groups.setdefault(arithmetic, []).append(path)
    return list(groups.items())


def broadcast_(call: Call, value: Any, root: int) -> Steps[Any]:
    root = check_rank(call.topology.size, "root", root)
    is_root = call.topology.rank == root
    buffers, layout, size = _collect(call, value, writable=not is_root)
    arrays = [block.array for block in buffers.values()]
    inline = size <= call.scope.tuning.inline
    blob = b"".join([array.tobytes() for array in arrays]) if inline and is_root else None
    fingerprint = _fingerprint(layout)
    blobs = _blobs_in((yield from open_call(call, f"root={root}", (fingerprint, blob))), fingerprint)
    if blobs is None:
        return (yield from _raise_mismatch(call, buffers))
    if not inline:
        tuning = call.scope.tuning
        yield from Executor(call).run(
            schedules.pipeline_broadcast(call.topology, root),
            lambda sends: streams.outgoing(arrays, tuning),
            lambda steps: streams.incoming(arrays, tuning, steps[0].forward),
        )
    elif not is_root:
        _check_blob(blobs[root], size, root)
    call.complete()
    if inline and not is_root:
        offset = 0
        for array in arrays:
            array[...] = _like(array, blobs[root], offset)
            offset += array.nbytes
    if not is_root:
        _write_back(buffers)
    return value


def _collect(call: Call, value: Any, writable: bool) -> tuple[Buffers, Layout, int]:
    """The value's buffers, their layout and their size."""
    buffers: Buffers = {}
    layout = []
    size, limit = 0, call.scope.settings.max_payload_size
    for path, leaf in (("", value),) if type(value) is np.ndarray else pytree.leaves(value).items():
        block = as_block(leaf)
        if block is None:
            raise PayloadError(
                f"value{path[:200]} is {pytree.describe(leaf)}, and {call.verb} changes only arrays, dense tensors, "
                "and lists or dicts of them. "
                + ("Make it a list(...)" if isinstance(leaf, (Iterator, ValuesView)) else _use_other_verb(call))
            )
        array, flags = block.array, block.array.flags
        repeats = not flags.c_contiguous and may_overlap_itself(array.shape, array.strides, array.itemsize)
        if writable and array.size and (repeats or not flags.writeable):
            raise PayloadError(
                f"value{path[:200]} is read-only or an expanded view, or overlaps itself. {_use_other_verb(call)}"
            )
        buffers[path] = block
        layout.append((path, block.spec))
        size += array.nbytes
    if size > limit:
        raise PayloadError(
            f"the value takes {format_size(size)}, more than max_payload_size allows ({format_size(limit)}). "
            "Raise MESHKIT_MAX_PAYLOAD_SIZE"
        )
    return buffers, tuple(layout), size


def _use_other_verb(call: Call) -> str:
    return f"Use {call.verb.rstrip('_')}, which returns a new value"


def _extent(block: Block) -> tuple[int, int]:
    array = block.array
    # A tensor's own address, also on a GPU, where the array is only a copy. CUDA's addresses are unified.
    start = block.origin.data_ptr() if block.spec.kind == TENSOR else array.ctypes.data
    if array.flags.c_contiguous:
        return start, start + array.nbytes
    reaches = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
    return start + sum(r for r in reaches if r < 0), start + sum(r for r in reaches if r > 0) + array.itemsize


def _check_disjoint(buffers: Buffers) -> None:
    """Memory that is listed twice, as tied weights are, would be reduced twice."""
    extents = sorted((*_extent(block), path) for path, block in buffers.items() if block.array.size)
    reaching: list[tuple[int, str]] = []
    for start, end, path in extents:
        reaching = [(other_end, other) for other_end, other in reaching if other_end > start]
        for _, other in reaching:
            if buffers[path].is_copy or np.shares_memory(buffers[path].array, buffers[other].array):
                raise PayloadError(
                    f"value{other} and value{path} share memory. List each buffer once, or use all_reduce"
                )
        reaching.append((end, path))


@functools.lru_cache(maxsize=_LAYOUTS_KEPT)
def _fingerprint(layout: Layout) -> bytes:
    return hashlib.sha256(msgpack.packb(layout)).digest()


def _blobs_in(bodies: list[Any], fingerprint: bytes) -> list[Any] | None:
    """Every rank's blob, unchecked. None if the layouts differ."""
    blobs: list[Any] = []
    for body in bodies:
        if type(body) is not tuple or len(body) != 2:
            raise garbled(len(blobs), "its entry is malformed")
        if body[0] != fingerprint:
            return None
        blobs.append(body[1])
    return blobs


def _raise_mismatch(call: Call, buffers: Buffers) -> Steps[NoReturn]:
    layouts = yield from share_facts(call, {path: str(block.spec) for path, block in buffers.items()})
    call.complete()
    paths = dict.fromkeys(itertools.chain.from_iterable(layouts))
    path = next((path for path in paths if len({layout.get(path) for layout in layouts}) > 1), "")
    raise pytree.disagreement({rank: layout.get(path, "no array there") for rank, layout in enumerate(layouts)}, path)


def _check_blob(blob: object, size: int, sender: int) -> None:
    if type(blob) is not bytes or len(blob) != size:
        raise garbled(sender, "its data has the wrong size")


def _like(array: Array, blob: bytes, offset: int) -> Array:
    if array.ndim == 1 and array.nbytes:  # several times faster
        return np.frombuffer(blob, array.dtype, len(array), offset)
    return np.ndarray(array.shape, array.dtype, blob, offset)


def _write_back(buffers: Buffers) -> None:
    for block in buffers.values():
        if block.is_copy:
            tensors.write_back(block.origin, block.array)
        elif block.spec.kind == TENSOR:
            tensors.mark_changed(block.origin)
