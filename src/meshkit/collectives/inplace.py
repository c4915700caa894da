"""`all_reduce_` and `broadcast_` on the general path.

The ranks first show in the opening round that their buffers are alike, so a disagreement changes none of them.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence, ValuesView
from typing import Any, NoReturn

import msgpack

from meshkit.algorithms import pieces
from meshkit.algorithms.executor import Executor
from meshkit.collectives.allgather import share_metadata
from meshkit.collectives.from_gpu import staged
from meshkit.collectives.opening import learn_round_trip, open_call
from meshkit.collectives.plans import agree
from meshkit.collectives.reducing import Operand, reduce_arrays
from meshkit.collectives.rooted import broadcast_schedule, check_rank
from meshkit.core.call import Call, Steps
from meshkit.errors import MismatchError, PayloadError
from meshkit.text import printable
from meshkit.values import aliasing, containers, digests, pytree, tensors
from meshkit.values.arithmetic import Arithmetic, arithmetic_for
from meshkit.values.blocks import TENSOR, Block, Spec, as_block
from meshkit.values.ops import Op, as_op

Buffers = dict[str, Block]  # by path
Specs = tuple[tuple[str, Spec], ...]  # with their paths
Ties = tuple[aliasing.Tie, ...]
# A training loop repeats a few layouts, so what follows from one is cached.
_LAYOUTS_KEPT = 64
_TIE_ALIKE = "Tie the same buffers on every rank, or give each its own memory with clone() or copy()"


def leaves_of(call: Call, value: Any) -> pytree.Leaves:
    """Returns a value's arrays and tensors. Raises at the first other leaf, and once the value is too large."""

    def refuse(path: str, leaf: Any) -> None:
        if isinstance(leaf, (Iterator, ValuesView)):
            hint = "Make it a list(...)"
        elif containers.has_state_dict(leaf):
            hint = "Pass its state_dict(), or a list of its tensors"
        else:
            hint = f"Use {call.verb.rstrip('_')}, which returns a new value"
        raise PayloadError(
            f"value{path[:200]} is {pytree.describe(leaf)}, and {call.verb} changes only arrays, dense tensors, "
            f"and containers of them. {hint}"
        )

    return pytree.leaves(value, call.scope.settings.max_payload_size, refuse)


def all_reduce_(call: Call, value: Any, op: Op | str) -> Steps[Any]:
    name = as_op(op).name
    leaves = leaves_of(call, value)
    buffers, specs = yield from staged(call, _buffers_of, call, leaves, True)
    groups: dict[Arithmetic, list[Operand]] = {}
    for arithmetic, paths in _by_arithmetic(specs, name).items():
        operands = groups[arithmetic] = []
        for path in paths:
            block = buffers[path]
            operands.append(Operand(path, block.spec, block.array, block.array))
    if len(buffers) > 1:
        _check_disjoint(buffers)
    yield from _open(call, _with_static(f"op={name}", leaves), buffers, specs, ())
    if call.topology.size > 1:
        yield from reduce_arrays(call, groups)
    call.complete()
    _write_back(buffers)
    return value


@functools.lru_cache(maxsize=_LAYOUTS_KEPT)
def _by_arithmetic(specs: Specs, op: str) -> dict[Arithmetic, list[str]]:
    """Returns the paths of the buffers that can be reduced together."""
    groups = collections.defaultdict(list)
    for (path, _), arithmetic in zip(specs, arithmetics_of(specs, op), strict=True):
        groups[arithmetic].append(path)
    return groups


def arithmetics_of(specs: Specs, op: str) -> list[Arithmetic]:
    """Returns each buffer's arithmetic, or raises if a result cannot be written in place."""
    arithmetics = [arithmetic_for(spec, op, path) for path, spec in specs]
    for (path, spec), arithmetic in zip(specs, arithmetics, strict=True):
        if arithmetic.dtype != spec.dtype:
            raise PayloadError(
                f"the {op} of value{path}, {spec}, has another dtype, so it cannot be written in place. "
                "Convert the value first"
            )
    return arithmetics


def broadcast_(call: Call, value: Any, root: int) -> Steps[Any]:
    root = check_rank(call.topology.size, "root", root)
    leaves = leaves_of(call, value)
    is_root = call.topology.rank == root
    buffers, specs = yield from staged(call, _buffers_of, call, leaves, not is_root, reads=is_root)
    arrays = [block.array for block in buffers.values()]
    # Memory that is one here and two on the root could not hold the root's values.
    ties = _ties(buffers) if len(buffers) > 1 else ()
    yield from _open(call, _with_static(f"root={root}", leaves), buffers, specs, ties)
    tuning = call.scope.tuning
    nbytes = sum([array.nbytes for array in arrays])
    if nbytes > tuning.inline:
        yield from learn_round_trip(call)
    yield from Executor(call).run(
        broadcast_schedule(call, root, nbytes),
        lambda sends: pieces.outgoing(arrays, tuning),
        lambda steps: pieces.incoming(arrays, tuning, steps[0].forward),
    )
    call.complete()
    if not is_root:
        _write_back(buffers)
    return value


def _with_static(arguments: str, leaves: pytree.Leaves) -> str:
    """Adds the static fields of registered pytrees to the arguments. They stay as they are, and so must be equal."""
    if not leaves.static:
        return arguments
    return f"{arguments}, static fields #{digests.digest_of(digests.digest_leaves(leaves.static)).hex()[:16]}"


@functools.lru_cache(maxsize=_LAYOUTS_KEPT)
def _layout_digest(arguments: str, specs: Specs, ties: Ties) -> bytes:
    """Returns a digest of what the ranks must agree on, however each one's buffers lie in its memory."""
    return hashlib.sha256(msgpack.packb((arguments, specs, ties))).digest()


def _open(call: Call, arguments: str, buffers: Buffers, specs: Specs, ties: Ties) -> Steps[None]:
    """Opens the call, and raises on all ranks unless their arguments and their buffers are alike."""
    digest = _layout_digest(arguments, specs, ties)
    if (yield from agree(call, digest)):
        return
    # The ranks may be alike even so: one may first have tried a plan, or proposed to use NCCL.
    everyones = yield from open_call(call, arguments, digest)
    if everyones.count(digest) < len(everyones):
        yield from _raise_mismatch(call, buffers, ties)


def _buffers_of(call: Call, leaves: pytree.Leaves, writes: bool) -> tuple[Buffers, Specs]:
    """Returns the leaves' memory and their specs. With `writes`, it raises for a leaf that cannot be overwritten."""
    buffers: Buffers = {}
    size = 0
    limit = call.scope.settings.max_payload_size
    for path, leaf in leaves.items():
        block = as_block(leaf)
        assert block is not None
        array, flags = block.array, block.array.flags
        repeats = (block.is_copy or not flags.c_contiguous) and aliasing.overlaps_itself(leaf)
        if writes and array.size and (repeats or not flags.writeable):
            raise PayloadError(
                f"value{path[:200]} is read-only or an expanded view, or overlaps itself, so it cannot hold the "
                "result. Give it memory of its own with clone() or copy()"
            )
        buffers[path] = block
        size += array.nbytes
        if size > limit:  # `leaves_of` has not counted the tensors on a GPU
            raise pytree.too_large(size, limit)
    return buffers, tuple([(path, block.spec) for path, block in buffers.items()])


def _ties(buffers: Buffers) -> Ties:
    return aliasing.ties([block.origin for block in buffers.values()])


def _check_disjoint(buffers: Buffers) -> None:
    """Raises for memory that is listed twice, as tied weights are. It would be reduced twice."""
    if ties := _ties(buffers):
        paths = list(buffers)
        origins = [block.origin for block in buffers.values()]
        first = ties[0].first
        other = next(t.buffer for t in ties if t.buffer != first and aliasing.ties([origins[first], origins[t.buffer]]))
        raise PayloadError(
            f"value{paths[first][:200]} and value{paths[other][:200]} share memory. "
            "List each buffer once, or give each its own memory with clone() or copy()"
        )


def _raise_mismatch(call: Call, buffers: Buffers, ties: Ties) -> Steps[NoReturn]:
    """Has the ranks describe their buffers to each other, and raises for the first one that differs."""
    paths = list(buffers)
    sharing = dict.fromkeys(buffers, "")
    for buffer, first, offset, strides in ties:
        position = "" if strides is None else f", at byte {offset} with strides {strides}"
        sharing[paths[buffer]] += f"it shares the memory of value{printable(paths[first], 200)}{position}"
    metadata = yield from share_metadata(call, ({path: str(block.spec) for path, block in buffers.items()}, sharing))
    call.complete()
    specs, sharings = zip(*metadata, strict=True)
    raise (
        _first_difference(specs, "no array there", "")
        or _first_difference(sharings, "it shares no memory with an earlier buffer", _TIE_ALIKE)
        or pytree.disagreement(dict.fromkeys(range(len(metadata)), "buffers that print alike"), "")
    )


def _first_difference(claims: Sequence[dict[str, str]], otherwise: str, hint: str) -> MismatchError | None:
    """Returns the error for the first path of which the ranks say different things, if there is one."""
    for path in dict.fromkeys(itertools.chain.from_iterable(claims)):
        said = {rank: own.get(path) or otherwise for rank, own in enumerate(claims)}
        if len(set(said.values())) > 1:
            return pytree.disagreement(said, path, hint)
    return None


def _write_back(buffers: Buffers) -> None:
    """Copies results from the host to the tensors that they stand for, and tells autograd of all changes."""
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
