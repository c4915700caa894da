"""The elementwise operations, and what they mean for numbers, arrays and nested values."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from meshkit.errors import ConfigError, PayloadError
from meshkit.text import describe_exception, printable
from meshkit.values import graphs, integers, libraries, pytree, tensors
from meshkit.values.arithmetic import (
    RANK_ORDER,
    TRUNCATED_MEAN,
    WRAPPING_SUM,
    Arithmetic,
    ReductionOrder,
    arithmetic_for,
)
from meshkit.values.blocks import ARRAY, TENSOR, Spec, allocate, as_block
from meshkit.values.pytree import Parts

# Gets the ranks' arrays or placeholders at one path, which have one `Spec`, and returns what the result has there.
ArrayVisit = Callable[[Parts, Spec, Arithmetic, str], Any]
_PLAIN_NUMBERS = frozenset([float, int, bool])


class Op:
    """An elementwise operation, such as `meshkit.SUM`. Pass it to a verb, or call it on a list of local values."""

    __module__ = "meshkit"  # where a pickle finds it

    def __init__(self, name: str, combine: Callable[[Any, Any], Any]) -> None:
        self.name = name
        self.combine = combine

    def __call__(self, values: Sequence[Any]) -> Any:
        return self.merge(dict(enumerate(values)), "", reduce_here)

    def __repr__(self) -> str:
        return f"meshkit.{self.name.upper()}"

    def __reduce__(self) -> str:
        return self.name.upper()

    def merge(self, parts: Parts, path: str, on_arrays: ArrayVisit, order: ReductionOrder = RANK_ORDER) -> Any:
        """Returns the reduction of the ranks' nested values. It reduces numbers itself, and arrays by `on_arrays`."""
        nodes = list(parts.values())
        if _PLAIN_NUMBERS.issuperset(map(type, nodes)):
            return self._of_scalars(nodes, path, order, typed=False)
        if pytree.is_container(nodes[0]):
            return pytree.descend(parts, path, lambda children, at: self.merge(children, at, on_arrays, order))
        if all(node is None for node in nodes):
            return None
        if models := list(filter(libraries.is_jax_array, nodes)):
            jax = libraries.module("jax")
            on_host = {rank: jax.to_numpy(n) if libraries.is_jax_array(n) else n for rank, n in parts.items()}
            return jax.like(models[0], self.merge(on_host, path, on_arrays, order))
        specs = [pytree.spec_of(node) for node in nodes]
        if all(map(_is_scalar, nodes, specs)):
            typed = any(specs) or any(isinstance(node, np.generic) for node in nodes)
            return self._of_scalars(nodes, path, order, typed)
        spec = specs[0]
        if spec and spec.kind in (ARRAY, TENSOR) and specs.count(spec) == len(specs):
            return on_arrays(parts, spec, arithmetic_for(spec, self.name, printable(path, 200)), path)
        if len(set(map(pytree.describe, nodes))) > 1:
            raise pytree.mismatch(parts, path)
        raise PayloadError(
            f"cannot take the {self.name} of value{printable(path, 200)}: it is {pytree.describe(nodes[0])}. "
            "Pass numbers, arrays and dense tensors, or reduce with a function of your own"
        )

    def _of_scalars(self, nodes: list[Any], path: str, order: ReductionOrder, typed: bool) -> Any:
        """Reduces scalars. They are `typed` if any has a dtype, and otherwise all are Python's numbers."""
        try:
            return self._of_typed_scalars(nodes, path, order) if typed else self._of_numbers(nodes, order)
        except PayloadError:
            raise
        except (TypeError, ValueError, ArithmeticError, RuntimeError) as error:
            reason = describe_exception(error)
            raise PayloadError(f"cannot take the {self.name} of value{printable(path, 200)}: {reason}") from None

    def _of_numbers(self, values: list[Any], order: ReductionOrder) -> Any:
        is_min_or_max = self.name in ("min", "max")
        first = int(values[0]) if type(values[0]) is bool and not is_min_or_max else values[0]
        total = order.fold(self.combine, [first, *values[1:]])
        if is_min_or_max and float in map(type, values) and _is_exact_as_float(total):
            total = float(total)
        if self.name == "mean":
            total = total / len(values)
        return unified(total) if order.unifies_nans else total

    def _of_typed_scalars(self, values: list[Any], path: str, order: ReductionOrder) -> Any:
        """Reduces scalars in their common dtype. The result is a tensor or a 0-d array if any input is one."""
        as_tensor = any(map(tensors.is_tensor, values))
        widened = list(map(_in_64_bits, values))
        promoted = _promote_to_tensors(widened) if as_tensor else _promote_to_arrays(widened)
        if not as_tensor and promoted[0].dtype.kind == "f" and all(map(_is_integer, values)):
            result = self._of_signed_and_unsigned(list(map(int, values)), path)
        elif spec := pytree.spec_of(promoted[0]):
            arithmetic = arithmetic_for(spec, self.name, printable(path, 200))
            result = reduce_here(dict(enumerate(promoted)), spec, arithmetic, path, order)
        else:
            raise TypeError("these numbers have no common dtype")
        return result if as_tensor or any(isinstance(value, np.ndarray) for value in values) else result[()]

    def _of_signed_and_unsigned(self, values: list[int], path: str) -> Any:
        """Reduces a mix of int64 and uint64 exactly. NumPy has no dtype for both, and would use floats."""
        total = self._of_numbers(values, RANK_ORDER)
        if type(total) is int and not -(1 << 63) <= total < 1 << 64:
            raise integers.does_not_fit(self.name, np.dtype(np.int64), total, path)
        return np.array(_in_64_bits(total), np.int64 if total == 0 and type(total) is int else None)


def unified(number: Any) -> Any:
    """Returns the number, or `math.nan` for any float NaN, so that all ranks have the same bits."""
    return math.nan if type(number) is float and number != number else number


def _is_scalar(node: Any, spec: Spec | None) -> bool:
    return spec.shape == () if spec else isinstance(node, (numbers.Number, np.generic))


def _is_exact_as_float(number: Any) -> bool:
    try:
        return bool(float(number) == number)
    except OverflowError:
        return False


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) or getattr(getattr(value, "dtype", None), "kind", "f") in "biu"


def _in_64_bits(value: Any) -> Any:
    """Returns a Python number with a 64-bit dtype, so that promotion never narrows it.

    A zero stays as it is, and so takes the others' dtype: it is what a rank without data passes.
    """
    if hasattr(value, "dtype") or type(value) is bool or value == 0:
        return value
    if isinstance(value, int):
        return np.int64(value) if value < 1 << 63 else np.uint64(value)
    return np.complex128(value) if isinstance(value, complex) else np.float64(value)


def _promote_to_arrays(values: list[Any]) -> list[Any]:
    """Returns scalars as 0-d arrays of one dtype.

    A Python number chooses the kind but not the width. That is NumPy 2's rule, and holds here under any NumPy.
    """
    dtype = np.result_type(*(value.dtype for value in values if hasattr(value, "dtype")))
    for value in values:
        if hasattr(value, "dtype") or type(value) is bool:
            continue
        if isinstance(value, complex) and dtype.kind != "c":
            dtype = np.result_type(dtype, np.complex64 if dtype.kind == "f" else np.complex128)
        elif not isinstance(value, int) and dtype.kind in "biu":
            dtype = np.dtype(np.float64)
        elif dtype.kind == "b":
            dtype = np.dtype(np.int64)
    return [np.array(value, dtype) for value in values]


def _promote_to_tensors(values: list[Any]) -> list[Any]:
    """Returns scalars as 0-d CPU tensors of one dtype."""
    torch = tensors.torch()
    values = [torch.from_numpy(np.array(v)) if isinstance(v, (np.generic, np.ndarray)) else v for v in values]
    typed = list(filter(tensors.is_tensor, values))
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in typed])
    for value in values:
        if not tensors.is_tensor(value):
            dtype = torch.result_type(torch.empty((), dtype=dtype, device="cpu"), value)
    # torch would round an integer to any float, however short.
    whole = [each for each in typed if not (each.is_floating_point() or each.is_complex() or each.dtype is torch.bool)]
    if any(each.item() for each in whole) and (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.promote_types(dtype, torch.float64)
    return [torch.as_tensor(value, dtype=dtype, device="cpu") for value in values]


def reduce_here(parts: Parts, spec: Spec, arithmetic: Arithmetic, path: str, order: ReductionOrder = RANK_ORDER) -> Any:
    """Returns the reduction of arrays or tensors that are all in this process. This is an `ArrayVisit`."""
    arrays = [block.array for block in map(as_block, parts.values()) if block]
    if arithmetic.may_overflow:
        integers.check(arithmetic.op, arithmetic.accumulator, arrays, path)
    result = allocate(arithmetic.result_spec(spec.kind, spec.shape))
    with np.errstate(all="ignore"):
        arithmetic.reduce(arrays, result.array, order)
    if arithmetic.unifies_nans(order):
        arithmetic.unify_nans(result.array)
    return graphs.guarded(result.origin) if any(map(graphs.has_graph, parts.values())) else result.origin


# A NaN wins whichever rank has it, as in NumPy.
SUM = Op("sum", operator.add)
MEAN = Op("mean", operator.add)
MIN = Op("min", lambda a, b: b if b < a or b != b else a)
MAX = Op("max", lambda a, b: b if b > a or b != b else a)
PROD = Op("prod", operator.mul)
_BY_NAME = {op.name: op for op in (SUM, MEAN, MIN, MAX, PROD)}
_FOR_ADAPTERS = {name: Op(name, operator.add) for name in (WRAPPING_SUM, TRUNCATED_MEAN)}


def as_op(op: object) -> Op:
    """Returns the Op that a verb's `op` argument is or names. Raises ConfigError for anything else."""
    found = op
    if isinstance(op, str):
        found = _BY_NAME.get(op.lower()) or _FOR_ADAPTERS.get(op)
    if not isinstance(found, Op):
        raise ConfigError(f"op must be one of {', '.join(_BY_NAME)}, or meshkit.SUM and the like, not {op!r:.100}")
    return found
