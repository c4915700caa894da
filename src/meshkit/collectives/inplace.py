"""`all_reduce_` and `broadcast_`: the ranks prove that their buffers are alike before any of them changes."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence, ValuesView
from typing import Any, NoReturn

import msgpack
import numpy as np

from meshkit.algorithms import streams
from meshkit.algorithms.executor import Executor
from meshkit.algorithms.reductions import Reducer, quietly
from meshkit.algorithms.windows import BufferPair
from meshkit.collectives.allgather import share_facts
from meshkit.collectives.layouts import Form, broadcast_array, joined, reduced_array
from meshkit.collectives.opening import open_call
from meshkit.collectives.plans import MOST_LEAVES, NOTHING, VOID, Layout, Plan, fits, follow, keep, merges
from meshkit.collectives.rooted import broadcast_schedule, check_rank
from meshkit.core.call import Call, Scope, Steps
from meshkit.errors import MismatchError, PayloadError
from meshkit.text import format_size, printable
from meshkit.values import aliasing, pytree, staging, tensors
from meshkit.values.arithmetic import Arithmetic, arithmetic_for
from meshkit.values.blocks import TENSOR, Block, Spec, as_block
from meshkit.values.ops import Op, as_op

Buffers = dict[str, Block]  # by path
Specs = tuple[tuple[str, Spec], ...]  # with their paths
Ties = tuple[aliasing.Tie, ...]
# A training loop repeats a few.
_LAYOUTS_KEPT = 64
_TIE_ALIKE = "Tie the same buffers on every rank, or give each its own memory with clone() or copy()"


def all_reduce_(call: Call, value: Any, op: Op | str) -> Steps[Any]:
    name = as_op(op).name
    buffers, specs = _collect(call, value, reads=True, writes=True)
    groups = _by_arithmetic(specs, name)
    if len(buffers) > 1:
        _check_disjoint(buffers)
    if (yield from _open(call, "op=" + name, buffers, specs, (), lambda: reduction_layouts(call.scope, specs, name))):
        executor = Executor(call)
        for arithmetic, paths in groups if call.topology.size > 1 else ():
            pairs = [BufferPair(array := buffers[path].array, array) for path in paths]
            yield from quietly(Reducer(call, executor, arithmetic).all_reduce(pairs))
    call.complete()
    _write_back(buffers)
    return value


def reduction_layouts(scope: Scope, specs: Specs, op: str) -> list[Layout]:
    arithmetics = {path: arithmetic for arithmetic, paths in _by_arithmetic(specs, op) for path in paths}
    size, rank, merging = scope.topology.size, scope.topology.rank, merges(scope, sum([s.nbytes for _, s in specs]))
    return [reduced_array(Form.of(s).dtype, s.shape, arithmetics[path], size, merging, rank=rank) for path, s in specs]


@functools.lru_cache(maxsize=_LAYOUTS_KEPT)
def _by_arithmetic(specs: Specs, op: str) -> list[tuple[Arithmetic, list[str]]]:
    groups: dict[Arithmetic, list[str]] = {}
    for path, spec in specs:
        arithmetic = arithmetic_for(spec, op, path)
        if arithmetic.dtype != spec.dtype:
            raise PayloadError(
                f"the {op} of value{path}, {spec}, has another dtype, so it cannot be written in place. "
                "Convert the value first"
            )
        groups.setdefault(arithmetic, []).append(path)
    return list(groups.items())


def broadcast_(call: Call, value: Any, root: int) -> Steps[Any]:
    root = check_rank(call.topology.size, "root", root)
    is_root = call.topology.rank == root
    buffers, specs = _collect(call, value, reads=is_root, writes=not is_root)
    arrays, tuning = [block.array for block in buffers.values()], call.scope.tuning

    def layouts() -> list[Layout]:
        return [broadcast_array(array.dtype, array.shape, root, is_root) for array in arrays]

    # Memory that is one here and two on the root could not hold the root's values.
    if (yield from _open(call, f"root={root}", buffers, specs, _ties(buffers) if len(buffers) > 1 else (), layouts)):
        yield from Executor(call).run(
            broadcast_schedule(call, root, sum([array.nbytes for array in arrays])),
            lambda sends: streams.outgoing(arrays, tuning),
            lambda steps: streams.incoming(arrays, tuning, steps[0].forward),
        )
    call.complete()
    if not is_root:
        _write_back(buffers)
    return value


@functools.lru_cache(maxsize=_LAYOUTS_KEPT)
def facts_of(terms: str, specs: Specs, ties: Ties = ()) -> bytes:
    """What the ranks must agree on, however each one's buffers lie in its memory."""
    return hashlib.sha256(msgpack.packb((terms, specs, ties))).digest()


def _open(
    call: Call, terms: str, buffers: Buffers, specs: Specs, ties: Ties, layouts: Callable[[], list[Layout]]
) -> Steps[bool]:
    """Returns whether the data is still to be moved. Small buffers are done by then."""
    scope, facts = call.scope, facts_of(terms, specs, ties)
    if not (plan := scope.rounds.plans.get(facts)):
        layout = joined(layouts()) if 0 < len(specs) <= MOST_LEAVES else NOTHING
        plan = Plan(call.verb, facts, layout if fits(scope, layout) else NOTHING)
        keep(scope, facts, plan)
    arrays = [block.array for block in buffers.values()]
    # The ranks may be alike even so: one may first have offered to use NCCL.
    while (yield from follow(call, plan, arrays)) is VOID:
        if (yield from open_call(call, terms, facts)).count(facts) < call.topology.size:
            yield from _raise_mismatch(call, buffers, ties)
    return plan.layout is NOTHING


def _collect(call: Call, value: Any, reads: bool, writes: bool) -> tuple[Buffers, Specs]:
    if type(value) is np.ndarray:
        return _buffers_of(call, value, writes)
    return staging.staged(call, _buffers_of, call, value, writes, reads=reads)


def _buffers_of(call: Call, value: Any, writes: bool) -> tuple[Buffers, Specs]:
    buffers: Buffers = {}
    specs = []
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
                f"value{path[:200]} is read-only or an expanded view, or overlaps itself, so it cannot hold the "
                "result. Give it memory of its own with clone() or copy()"
            )
        buffers[path] = block
        specs.append((path, block.spec))
        size += array.nbytes
    if size > limit:
        raise PayloadError(
            f"the value takes {format_size(size)}, more than max_payload_size allows ({format_size(limit)}). "
            "Raise MESHKIT_MAX_PAYLOAD_SIZE"
        )
    return buffers, tuple(specs)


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
            "List each buffer once, or give each its own memory with clone() or copy()"
        )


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
