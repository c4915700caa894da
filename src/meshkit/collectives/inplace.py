"""`all_reduce_` and `broadcast_`: the ranks prove that their buffers are alike before any of them changes."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, ValuesView
from typing import Any, NoReturn

import msgpack
import numpy as np

from meshkit.algorithms import reductions as rings
from meshkit.algorithms import streams
from meshkit.algorithms.windows import BufferPair
from meshkit.collectives.allgather import all_gather
from meshkit.collectives.opening import open_call
from meshkit.collectives.reducing import check_rank
from meshkit.collectives.rooted import along_the_ring
from meshkit.collectives.team import Team, garbled
from meshkit.errors import PayloadError
from meshkit.text import format_size
from meshkit.values import pytree, tensors
from meshkit.values.arithmetic import Arithmetic, arithmetic_for
from meshkit.values.blocks import TENSOR, Block, as_block
from meshkit.values.memory import Array, may_overlap_itself
from meshkit.values.ops import Op, as_op

Buffers = dict[str, Block]  # by path


def all_reduce_(team: Team, value: Any, op: Op | str) -> Any:
    name = as_op(op).name
    buffers, size = _collect(team, value, writable=True)
    strands: dict[Arithmetic, list[BufferPair]] = {}
    for path, (spec, array, _, _) in buffers.items():
        arithmetic = arithmetic_for(spec, name, path)
        if arithmetic.dtype != spec.dtype:
            raise PayloadError(
                f"the {name} of value{path}, {spec}, has another dtype, so it cannot be written in place. "
                "Use all_reduce, or convert the value first"
            )
        strands.setdefault(arithmetic, []).append(BufferPair(array, array))
    if len(buffers) > 1:
        _check_disjoint(buffers)
    inline = size <= team.inline_limit
    blob = _join([pair.source for group in strands.values() for pair in group]) if inline else None
    blobs = _agree(team, "op=" + name, buffers, blob)
    if team.size == 1:
        return value
    for rank in range(team.size if inline else 0):
        _check_blob(blobs[rank], size, rank)
    offset = 0
    with np.errstate(all="ignore"):
        for arithmetic, group in strands.items():
            if not inline:
                rings.all_reduce(team, arithmetic, group)
                continue
            for array, _ in group:
                arithmetic.fold([np.ndarray(array.shape, array.dtype, blob, offset) for blob in blobs], array)
                offset += array.nbytes
    _write_back(buffers)
    return value


def broadcast_(team: Team, value: Any, root: int) -> Any:
    root = check_rank(team, "root", root)
    is_root = team.rank == root
    buffers, size = _collect(team, value, writable=not is_root)
    arrays = [block.array for block in buffers.values()]
    inline = size <= team.tuning.inline
    blobs = _agree(team, f"root={root}", buffers, _join(arrays) if inline and is_root else None)
    if not inline:
        pass_on = team.next != root
        along_the_ring(
            team, root, streams.outgoing(arrays, team.tuning), streams.incoming(arrays, team.tuning, pass_on)
        )
    elif not is_root:
        _check_blob(blobs[root], size, root)
        offset = 0
        for array in arrays:
            array[...] = np.ndarray(array.shape, array.dtype, blobs[root], offset)
            offset += array.nbytes
    if not is_root:
        _write_back(buffers)
    return value


def _collect(team: Team, value: Any, writable: bool) -> tuple[Buffers, int]:
    """The value's buffers, and their size."""
    buffers: Buffers = {}
    size, limit = 0, team.settings.max_payload_size
    for path, leaf in pytree.leaves(value).items():
        block = as_block(leaf)
        if block is None:
            raise PayloadError(
                f"value{path[:200]} is {pytree.describe(leaf)}, and {team.verb} changes only arrays, dense tensors, "
                "and lists or dicts of them. "
                + ("Make it a list(...)" if isinstance(leaf, (Iterator, ValuesView)) else _use_other_verb(team))
            )
        array, flags = block.array, block.array.flags
        repeats = not flags.c_contiguous and may_overlap_itself(array.shape, array.strides, array.itemsize)
        if writable and array.size and (repeats or not flags.writeable):
            raise PayloadError(
                f"value{path[:200]} is read-only or an expanded view, or overlaps itself. {_use_other_verb(team)}"
            )
        buffers[path] = block
        size += array.nbytes
    if size > limit:
        raise PayloadError(
            f"the value takes {format_size(size)}, more than max_payload_size allows ({format_size(limit)}). "
            "Raise MESHKIT_MAX_PAYLOAD_SIZE"
        )
    return buffers, size


def _use_other_verb(team: Team) -> str:
    return f"Use {team.verb.rstrip('_')}, which returns a new value"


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


def _agree(team: Team, terms: str, buffers: Buffers, blob: bytes | None) -> list[Any]:
    """The opening round. Returns every rank's blob, unchecked."""
    layout = (team.pack if len(buffers) == 1 else msgpack.packb)([(path, b.spec) for path, b in buffers.items()])
    fingerprint = layout if len(layout) <= 32 else hashlib.sha256(layout).digest()
    blobs = []
    for rank, body in enumerate(open_call(team, terms, (fingerprint, blob))):
        if type(body) is not tuple or len(body) != 2:
            raise garbled(rank, "its entry is malformed")
        if body[0] != fingerprint:
            _raise_mismatch(team, buffers)
        blobs.append(body[1])
    return blobs


def _raise_mismatch(team: Team, buffers: Buffers) -> NoReturn:
    with team.own_business():
        layouts = all_gather(team, {path: str(block.spec) for path, block in buffers.items()})
    paths = dict.fromkeys(itertools.chain.from_iterable(layouts))
    path = next((path for path in paths if len({layout.get(path) for layout in layouts}) > 1), "")
    raise pytree.disagreement({rank: layout.get(path, "no array there") for rank, layout in enumerate(layouts)}, path)


def _check_blob(blob: object, size: int, sender: int) -> None:
    if type(blob) is not bytes or len(blob) != size:
        raise garbled(sender, "its data has the wrong size")


def _join(arrays: list[Array]) -> bytes:
    return b"".join([array.tobytes() for array in arrays])


def _write_back(buffers: Buffers) -> None:
    for block in buffers.values():
        if block.is_copy:
            tensors.write_back(block.origin, block.array)
        elif block.spec.kind == TENSOR:
            tensors.mark_changed(block.origin)
