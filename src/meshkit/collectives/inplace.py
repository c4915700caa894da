"""`all_reduce_` and `broadcast_`: the ranks prove that their buffers are alike before any of them changes."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence, ValuesView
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
from meshkit.errors import MismatchError, PayloadError
from meshkit.text import format_size, printable
from meshkit.values import aliasing, pytree, staging, tensors
from meshkit.values.arithmetic import Arithmetic, arithmetic_for
from meshkit.values.blocks import TENSOR, Block, Spec, as_block
from meshkit.values.memory import Array
from meshkit.values.ops import Op, as_op

Buffers = dict[str, Block]  # by path
Layout = tuple[tuple[str, Spec], ...]
Ties = tuple[aliasing.Tie, ...]
# A training loop repeats a few.
_LAYOUTS_KEPT = 64
_TIE_ALIKE = "Tie the same buffers on every rank, or give each its own memory with clone() or copy()"


def all_reduce_(call: Call, value: Any, op: Op | str) -> Steps[Any]:
    name, topology = as_op(op).name, call.topology
    buffers, layout, size = _collect(call, value, reads=True, writes=True)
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
    buffers, layout, size = _collect(call, value, reads=is_root, writes=not is_root)
    arrays = [block.array for block in buffers.values()]
    inline = size <= call.scope.tuning.inline
    blob = b"".join([array.tobytes() for array in arrays]) if inline and is_root else None
    # Memory that is one here and two on the root could not hold the root's values.
    ties = _ties(buffers) if len(buffers) > 1 else ()
    fingerprint = _fingerprint(layout, ties)
    blobs = _blobs_in((yield from open_call(call, f"root={root}", (fingerprint, blob))), fingerprint)
    if blobs is None:
        return (yield from _raise_mismatch(call, buffers, ties))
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


def _collect(call: Call, value: Any, reads: bool, writes: bool) -> tuple[Buffers, Layout, int]:
    """The value's buffers, their layout and their size."""
    if type(value) is np.ndarray:
        return _buffers_of(call, value, writes)
    return staging.staged(call, _buffers_of, call, value, writes, reads=reads)


def _buffers_of(call: Call, value: Any, writes: bool) -> tuple[Buffers, Layout, int]:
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
        repeats = (block.is_copy or not flags.c_contiguous) and aliasing.overlaps_itself(leaf)
        if writes and array.size and (repeats or not flags.writeable):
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


def _ties(buffers: Buffers) -> Ties:
    return aliasing.ties([block.origin for block in buffers.values()])


def _check_disjoint(buffers: Buffers) -> None:
    """Memory that is listed twice, as tied weights are, would be reduced twice."""
    if ties := _ties(buffers):
        paths, origins, first = list(buffers), [block.origin for block in buffers.values()], ties[0].first
        other = next(t.buffer for t in ties if t.buffer != first and aliasing.ties([origins[first], origins[t.buffer]]))
        raise PayloadError(
            f"value{paths[first][:200]} and value{paths[other][:200]} share memory. "
            "List each buffer once, or use all_reduce"
        )


@functools.lru_cache(maxsize=_LAYOUTS_KEPT)
def _fingerprint(layout: Layout, ties: Ties = ()) -> bytes:
    return hashlib.sha256(msgpack.packb((layout, ties))).digest()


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


def _raise_mismatch(call: Call, buffers: Buffers, ties: Ties = ()) -> Steps[NoReturn]:
    own, sharing = list(buffers), dict.fromkeys(buffers, "")
    for buffer, first, offset, strides in ties:
        place = "" if strides is None else f", at byte {offset} with strides {strides}"
        sharing[own[buffer]] += f"it shares the memory of value{printable(own[first], 200)}{place}"
    facts = yield from share_facts(call, ({path: str(block.spec) for path, block in buffers.items()}, sharing))
    call.complete()
    specs, sharings = zip(*facts, strict=True)
    raise (
        _first_difference(specs, "no array there", "")
        or _first_difference(sharings, "it shares no memory with an earlier buffer", _TIE_ALIKE)
        or pytree.disagreement(dict.fromkeys(range(len(facts)), "buffers that print alike"), "")
    )


def _first_difference(claims: Sequence[dict[str, str]], otherwise: str, advice: str) -> MismatchError | None:
    for path in dict.fromkeys(itertools.chain.from_iterable(claims)):
        said = {rank: own.get(path) or otherwise for rank, own in enumerate(claims)}
        if len(set(said.values())) > 1:
            return pytree.disagreement(said, path, advice)
    return None


def _check_blob(blob: object, size: int, sender: int) -> None:
    if type(blob) is not bytes or len(blob) != size:
        raise garbled(sender, "its data has the wrong size")


def _like(array: Array, blob: bytes, offset: int) -> Array:
    if array.ndim == 1 and array.nbytes:  # several times faster
        return np.frombuffer(blob, array.dtype, len(array), offset)
    return np.ndarray(array.shape, array.dtype, blob, offset)


def _write_back(buffers: Buffers) -> None:
    copied, changed = [], []
    for block in buffers.values():
        if block.is_copy:
            copied.append((block.origin, block.array))
        elif block.spec.kind == TENSOR:
            changed.append(block.origin)
    if copied:
        tensors.write_back(copied)
    if changed:
        tensors.mark_changed(changed)
