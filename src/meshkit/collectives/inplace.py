"""`all_reduce_` and `broadcast_` without a plan: the ranks prove that their buffers are alike before any changes."""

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
# A training loop repeats a few.
_LAYOUTS_KEPT = 64
_TIE_ALIKE = "Tie the same buffers on every rank, or give each its own memory with clone() or copy()"


def leaves_of(call: Call, value: Any) -> pytree.Leaves:
    """Lists a value's arrays and tensors. Raises at the first other leaf, and once the value is too large."""

    def refuse(path: str, leaf: Any) -> None:
        cure = f"Use {call.verb.rstrip('_')}, which returns a new value"
        cure = "Pass its state_dict(), or a list of its tensors" if containers.has_state_dict(leaf) else cure
        raise PayloadError(
            f"value{path[:200]} is {pytree.describe(leaf)}, and {call.verb} changes only arrays, dense tensors, "
            f"and containers of them. {'Make it a list(...)' if isinstance(leaf, (Iterator, ValuesView)) else cure}"
        )

    return pytree.leaves(value, call.scope.settings.max_payload_size, refuse)


def all_reduce_(call: Call, value: Any, op: Op | str) -> Steps[Any]:
    name, leaves = as_op(op).name, leaves_of(call, value)
    buffers, specs = yield from staged(call, _buffers_of, call, leaves, True)
    groups = {
        arithmetic: [Operand(path, (block := buffers[path]).spec, block.array, block.array) for path in paths]
        for arithmetic, paths in _by_arithmetic(specs, name).items()
    }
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
    groups = collections.defaultdict(list)
    for (path, _), arithmetic in zip(specs, arithmetics_of(specs, op), strict=True):
        groups[arithmetic].append(path)
    return groups


def arithmetics_of(specs: Specs, op: str) -> list[Arithmetic]:
    """Returns each buffer's, or raises if a result cannot be written in place."""
    arithmetics = [arithmetic_for(spec, op, path) for path, spec in specs]
    for (path, spec), arithmetic in zip(specs, arithmetics, strict=True):
        if arithmetic.dtype != spec.dtype:
            raise PayloadError(
                f"the {op} of value{path}, {spec}, has another dtype, so it cannot be written in place. "
                "Convert the value first"
            )
    return arithmetics


def broadcast_(call: Call, value: Any, root: int) -> Steps[Any]:
    root, leaves = check_rank(call.topology.size, "root", root), leaves_of(call, value)
    is_root = call.topology.rank == root
    buffers, specs = yield from staged(call, _buffers_of, call, leaves, not is_root, reads=is_root)
    arrays, tuning = [block.array for block in buffers.values()], call.scope.tuning
    # Memory that is one here and two on the root could not hold the root's values.
    ties = _ties(buffers) if len(buffers) > 1 else ()
    yield from _open(call, _with_static(f"root={root}", leaves), buffers, specs, ties)
    if (nbytes := sum([array.nbytes for array in arrays])) > tuning.inline:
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


def _with_static(terms: str, leaves: pytree.Leaves) -> str:
    """The static fields of registered pytrees stay as they are, and so must be equal on every rank."""
    if not leaves.static:
        return terms
    return f"{terms}, static fields #{digests.digest_of(digests.digest_leaves(leaves.static)).hex()[:16]}"


@functools.lru_cache(maxsize=_LAYOUTS_KEPT)
def _facts_of(terms: str, specs: Specs, ties: Ties) -> bytes:
    """Returns a digest of what the ranks must agree on, however each one's buffers lie in its memory."""
    return hashlib.sha256(msgpack.packb((terms, specs, ties))).digest()


def _open(call: Call, terms: str, buffers: Buffers, specs: Specs, ties: Ties) -> Steps[None]:
    facts = _facts_of(terms, specs, ties)
    if (yield from agree(call, facts)):
        return
    # The ranks may be alike even so: one may first have tried a plan, or offered to use NCCL.
    if (yield from open_call(call, terms, facts)).count(facts) < call.topology.size:
        yield from _raise_mismatch(call, buffers, ties)


def _buffers_of(call: Call, leaves: pytree.Leaves, writes: bool) -> tuple[Buffers, Specs]:
    buffers: Buffers = {}
    size, limit = 0, call.scope.settings.max_payload_size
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
        if size > limit:  # now with the tensors on a GPU
            raise pytree.too_large(size, limit)
    return buffers, tuple([(path, block.spec) for path, block in buffers.items()])


def _ties(buffers: Buffers) -> Ties:
    return aliasing.ties([block.origin for block in buffers.values()])


def _check_disjoint(buffers: Buffers) -> None:
    """Memory that is listed twice, as tied weights are, would be reduced twice."""
    if ties := _ties(buffers):
        paths, origins, first = list(buffers), [block.origin for block in buffers.values()], ties[0].first
        other = next(t.buffer for t in ties if t.buffer != first and aliasing.ties([origins[first], origins[t.buffer]]))
        raise PayloadError(
            f"value{paths[first][:200]} and value{paths[other][:200]} share memory. "
            "List each buffer once, or give each its own memory with clone() or copy()"
        )


def _raise_mismatch(call: Call, buffers: Buffers, ties: Ties = ()) -> Steps[NoReturn]:
    own, sharing = list(buffers), dict.fromkeys(buffers, "")
    for buffer, first, offset, strides in ties:
        place = "" if strides is None else f", at byte {offset} with strides {strides}"
        sharing[own[buffer]] += f"it shares the memory of value{printable(own[first], 200)}{place}"
    facts = yield from share_metadata(call, ({path: str(block.spec) for path, block in buffers.items()}, sharing))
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
