"""Reduces the arrays of a call that is open, and on whose dtypes and shapes the ranks agree.

Small arrays are combined in the group's one order, which plans follow too. So their bits depend neither on the path
that a call takes nor on the container that they are in. For large ones the algorithm sets the order.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from meshkit.algorithms.executor import Executor
from meshkit.algorithms.reductions import ArrayReducer, quietly
from meshkit.algorithms.windows import BufferPair
from meshkit.collectives.opening import learn_round_trip, open_call
from meshkit.collectives.plans import is_small
from meshkit.core.call import Call, Steps
from meshkit.values import integers
from meshkit.values.arithmetic import Arithmetic
from meshkit.values.blocks import Spec, allocate
from meshkit.values.memory import Array, boxes

# Elements that are checked for overflow at a time.
_CHECKED_AT_ONCE = 1 << 19
_FLOAT64 = np.dtype(np.float64)


class Operand(NamedTuple):
    """One array of the value."""

    path: str
    spec: Spec
    source: Array
    # Room for this rank's part of the result, if it has one. In place, that is `source`.
    result: Array | None
    # The rows of the whole result that this rank gets, unless it gets all.
    rows: slice | None = None


Operands = Mapping[Arithmetic, Sequence[Operand]]
# Runs a verb's algorithm for large arrays.
Algorithm = Callable[[ArrayReducer, Sequence[Operand]], Steps[None]]


def pairs_of(operands: Sequence[Operand]) -> list[BufferPair]:
    return [BufferPair(operand.source, operand.result) for operand in operands]


def to_all(reducer: ArrayReducer, operands: Sequence[Operand]) -> Steps[None]:
    return reducer.all_reduce(pairs_of(operands))


def reduce_arrays(call: Call, groups: Operands, algorithm: Algorithm = to_all) -> Steps[None]:
    """Fills the results. If an integer result does not fit its dtype, all ranks raise, and no result has changed."""
    executor, order = Executor(call), call.scope.rounds.order
    for arithmetic, operands in groups.items():
        if arithmetic.may_overflow:
            yield from _refuse_overflow(call, executor, arithmetic, operands)
    small = is_small(call.scope, sum([operand.source.nbytes for operands in groups.values() for operand in operands]))
    if not small:
        yield from learn_round_trip(call)
    for arithmetic, operands in groups.items():
        reducer = ArrayReducer(call, executor, arithmetic)
        if small and call.topology.size > 2:  # two parts have only one order
            yield from quietly(_in_order(call, reducer, arithmetic, operands))
        else:
            yield from quietly(algorithm(reducer, operands))
        if small and arithmetic.unifies_nans(order):
            for operand in operands:
                if operand.result is not None:
                    arithmetic.unify_nans(operand.result)


def _in_order(call: Call, reducer: ArrayReducer, arithmetic: Arithmetic, operands: Sequence[Operand]) -> Steps[None]:
    """Every rank gets the whole result, and keeps its part."""
    wholes = []
    for _, spec, _, result, rows in operands:
        is_whole = result is not None and rows is None
        wholes.append(result if is_whole else allocate(arithmetic.result_spec(spec.kind, spec.shape)).array)
    pairs = [BufferPair(operand.source, whole) for operand, whole in zip(operands, wholes, strict=True)]
    yield from reducer.all_reduce_in_order(pairs, call.scope.rounds.order)
    for operand, whole in zip(operands, wholes, strict=True):
        if operand.result is not None and operand.rows is not None and whole is not None:
            operand.result[...] = whole[operand.rows]


def _refuse_overflow(
    call: Call, executor: Executor, arithmetic: Arithmetic, operands: Sequence[Operand]
) -> Steps[None]:
    """The ranks' extremes mostly settle it. Otherwise copies are reduced, a piece at a time and also as floats."""
    op, dtype = arithmetic.op, arithmetic.accumulator
    bounds = yield from open_call(call, "bounds", integers.bounds_of(operand.source for operand in operands))
    if integers.surely_fits(op, dtype, bounds):
        return
    as_integers = ArrayReducer(call, executor, arithmetic)
    as_floats = ArrayReducer(call, executor, Arithmetic(op, _FLOAT64, _FLOAT64.str, _FLOAT64.itemsize, None))
    for path, _, source, _, _ in operands:
        for start in range(0, source.size, _CHECKED_AT_ONCE):
            pieces = list(boxes(source, start, min(start + _CHECKED_AT_ONCE, source.size)))
            wrapped = np.concatenate(pieces, axis=None, dtype=dtype)
            estimate = wrapped.astype(_FLOAT64)
            yield from quietly(as_integers.all_reduce([BufferPair(wrapped, wrapped)]))
            yield from quietly(as_floats.all_reduce([BufferPair(estimate, estimate)]))
            if error := integers.overflow(op, wrapped, estimate, path):
                call.complete()
                raise error
