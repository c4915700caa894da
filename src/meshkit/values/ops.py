"""The elementwise operations, and what they mean for numbers, arrays and nested values."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from meshkit.errors import ConfigError, PayloadError
from meshkit.text import describe_exception, printable
from meshkit.values import libraries, pytree, tensors
from meshkit.values.arithmetic import Arithmetic, arithmetic_for
from meshkit.values.blocks import ARRAY, TENSOR, Spec, allocate, as_block
from meshkit.values.pytree import Parts

# Gets the ranks' arrays or their stand-ins, which agree in `Spec`, and returns what the result holds there.
ArrayVisit = Callable[[Parts, Spec, Arithmetic, str], Any]
_PLAIN_NUMBERS = frozenset([float, int, bool])


class Op:
    """An elementwise operation. As `fn` or `op` it reduces on the ring; called on a list, it reduces that."""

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

    def merge(self, parts: Parts, path: str, on_arrays: ArrayVisit) -> Any:
        nodes = list(parts.values())
        if _PLAIN_NUMBERS.issuperset(map(type, nodes)):
            return self._of_scalars(nodes, path, typed=False)
        if pytree.is_container(nodes[0]):
            return pytree.descend(parts, path, lambda children, at: self.merge(children, at, on_arrays))
        if all(node is None for node in nodes):
            return None
        if models := list(filter(libraries.is_jax_array, nodes)):
            jax = libraries.module("jax")
            on_host = {rank: jax.to_numpy(n) if libraries.is_jax_array(n) else n for rank, n in parts.items()}
            return jax.like(models[0], self.merge(on_host, path, on_arrays))
        specs = [pytree.spec_of(node) for node in nodes]
        if all(
            spec.shape == () if spec else isinstance(n, (numbers.Number, np.generic))
            for n, spec in zip(nodes, specs, strict=True)
        ):
            typed = any(specs) or any(isinstance(node, np.generic) for node in nodes)
            return self._of_scalars(nodes, path, typed)
        spec = specs[0]
        if spec and spec.kind in (ARRAY, TENSOR) and specs.count(spec) == len(specs):
            return on_arrays(parts, spec, arithmetic_for(spec, self.name, printable(path, 200)), path)
        if len(set(map(pytree.describe, nodes))) > 1:
            raise pytree.mismatch(parts, path)
        raise PayloadError(
            f"cannot take the {self.name} of value{printable(path, 200)}: it is {pytree.describe(nodes[0])}. "
            "Pass numbers, arrays and dense tensors, or reduce with a function of your own"
        )

    def _of_scalars(self, nodes: list[Any], path: str, typed: bool) -> Any:
        try:
            return self._of_typed_scalars(nodes, path) if typed else self.of_numbers(nodes)
        except PayloadError:
            raise
        except (TypeError, ValueError, ArithmeticError, RuntimeError) as error:
            reason = describe_exception(error)
            raise PayloadError(f"cannot take the {self.name} of value{printable(path, 200)}: {reason}") from None

    def of_numbers(self, values: list[Any]) -> Any:
        first = int(values[0]) if type(values[0]) is bool and self.name not in ("min", "max") else values[0]
        total = functools.reduce(self.combine, values[1:], first)
        if self.name in ("min", "max") and float in map(type, values):
            return float(total)
        return total / len(values) if self.name == "mean" else total

    def _of_typed_scalars(self, values: list[Any], path: str) -> Any:
        as_tensor = any(map(tensors.is_tensor, values))
        promoted = _promote_to_tensors(values) if as_tensor else _promote_to_arrays(values)
        spec = pytree.spec_of(promoted[0])
        if spec is None:
            raise TypeError("these numbers have no common dtype")
        arithmetic = arithmetic_for(spec, self.name, printable(path, 200))
        result = reduce_here(dict(enumerate(promoted)), spec, arithmetic, path)
        return result if as_tensor or any(isinstance(value, np.ndarray) for value in values) else result[()]


def _promote_to_arrays(values: list[Any]) -> list[Any]:
    """Python's numbers choose the kind but not the width, as in NumPy 2, whichever NumPy this is."""
    dtype = np.result_type(*(value.dtype for value in values if hasattr(value, "dtype")))
    for value in values:
        if isinstance(value, complex) and dtype.kind != "c" and not hasattr(value, "dtype"):
            dtype = np.result_type(dtype, np.complex64 if dtype.kind == "f" else np.complex128)
        elif not hasattr(value, "dtype") and not isinstance(value, int) and dtype.kind in "biu":
            dtype = np.dtype(np.float64)
        elif type(value) is int and dtype.kind in "biu" and not _fits(value, dtype):
            dtype = np.result_type(dtype, np.int64)
    return [np.array(value, dtype) for value in values]


def _fits(number: int, dtype: np.dtype[Any]) -> bool:
    return dtype.kind != "b" and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


def _promote_to_tensors(values: list[Any]) -> list[Any]:
    torch = tensors.torch()
    values = [torch.from_numpy(np.array(v)) if isinstance(v, (np.generic, np.ndarray)) else v for v in values]
    dtype = functools.reduce(torch.promote_types, [v.dtype for v in values if tensors.is_tensor(v)])
    for value in values:
        if not tensors.is_tensor(value):
            dtype = torch.result_type(torch.empty((), dtype=dtype, device="cpu"), value)
        known = tensors.numpy_dtype(tensors.name_of(dtype))
        if type(value) is int and known is not None and known.kind in "iu" and not _fits(value, known):
            dtype = torch.promote_types(dtype, torch.int64)
    return [torch.as_tensor(value, dtype=dtype, device="cpu") for value in values]


def reduce_here(parts: Parts, spec: Spec, arithmetic: Arithmetic, path: str) -> Any:
    blocks = [block for block in map(as_block, parts.values()) if block]
    result = allocate(arithmetic.result_spec(spec.kind, spec.shape))
    with np.errstate(all="ignore"):
        arithmetic.reduce([block.array for block in blocks], result.array)
    return result.origin


# A NaN wins whichever rank has it, as in NumPy.
SUM = Op("sum", operator.add)
MEAN = Op("mean", operator.add)
MIN = Op("min", lambda a, b: b if b < a or b != b else a)
MAX = Op("max", lambda a, b: b if b > a or b != b else a)
PROD = Op("prod", operator.mul)
_BY_NAME = {op.name: op for op in (SUM, MEAN, MIN, MAX, PROD)}


def as_op(op: object) -> Op:
    found = _BY_NAME.get(op.lower()) if isinstance(op, str) else op
    if not isinstance(found, Op):
        raise ConfigError(f"op must be one of {', '.join(_BY_NAME)}, or meshkit.SUM and the like, not {op!r:.100}")
    return found
