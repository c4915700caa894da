"""The arithmetic of reductions on arrays: for each dtype and operation, how to accumulate and what the result is."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from meshkit.errors import PayloadError
from meshkit.values import dtypes, integers, tensors
from meshkit.values.blocks import TENSOR, Spec
from meshkit.values.memory import Array

T = TypeVar("T")

# Two operations for the adapters, since torch and Horovod treat integers so. On floats they are the sum and the mean.
WRAPPING_SUM, TRUNCATED_MEAN = "wrapping sum", "truncated mean"
PLAIN_OPS = {WRAPPING_SUM: "sum", TRUNCATED_MEAN: "mean"}

UFUNCS: dict[str, Callable[..., Any]] = {
    WRAPPING_SUM: np.add,
    TRUNCATED_MEAN: np.add,
    "sum": np.add,
    "mean": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "prod": np.multiply,
}
# The elements that are converted at once. torch would give more to its threads, and so hold up the host's other ranks.
_BLOCK = 1 << 15
_HALF = np.dtype(np.float16)
_ADDED_IN_FLOAT32_BY_TORCH = ("float16", "bfloat16")
_BFLOAT16_MAGNITUDE, _BFLOAT16_INFINITY, _BFLOAT16_NAN = 0x7FFF, 0x7F80, 0x7FC0


class ReductionOrder(NamedTuple):
    """The order in which the ranks' parts of a small reduction are combined. A float result's bits depend on it."""

    # In each pair, the second rank's total is added to the first's. With no pairs, all are added to rank 0's in turn.
    pairs: tuple[tuple[int, int], ...] = ()
    # Whether the result's NaNs are replaced by one NaN. Which of two NaNs wins differs between processors.
    unifies_nans: bool = False

    def pairs_of(self, size: int) -> tuple[tuple[int, int], ...]:
        """Returns the pairs for a group of this size, also where the order is that of the ranks."""
        return self.pairs or tuple((0, rank) for rank in range(1, size))

    def fold(self, combine: Callable[[T, T], T], parts: Sequence[T]) -> T:
        """Returns the ranks' parts combined in this order."""
        if not self.pairs:
            return functools.reduce(combine, parts)
        totals = list(parts)
        for first, second in self.pairs:
            totals[first] = combine(totals[first], totals[second])
        return totals[0]


RANK_ORDER = ReductionOrder()


class Arithmetic(NamedTuple):
    """How one operation is carried out on one dtype. `arithmetic_for` makes it.

    Inputs are *widened* to the accumulator's dtype and combined with `ufunc`. The total is then *finished*, which
    divides a mean, and *narrowed* to the result's dtype.
    """

    op: str
    accumulator: dtypes.DType
    # The result's dtype, as a Spec gives it, and its size.
    dtype: Any
    itemsize: int
    # A torch dtype that NumPy lacks, such as bfloat16. Its memory appears as integers, so torch converts it.
    foreign: str | None
    # Whether a result may be too large for its integer dtype, and must then be refused.
    may_overflow: bool = False

    @property
    def ufunc(self) -> Callable[..., Any]:
        return UFUNCS[self.op]

    @property
    def is_narrow(self) -> bool:
        """Whether the result has fewer bits than the accumulator, as float16 has."""
        return self.itemsize < self.accumulator.itemsize

    def result_spec(self, kind: int, shape: tuple[int, ...]) -> Spec:
        return Spec(kind, self.dtype, self.itemsize, shape)

    def is_direct(self, array: Array) -> bool:
        """Returns whether an array's own memory can serve as the accumulator's."""
        return array.dtype == self.accumulator and not self.foreign and array.flags.c_contiguous

    def _converted_by_torch(self, array: Array) -> str | None:
        """Returns the array's torch dtype if torch is to convert it, which for float16 is many times faster."""
        needs_conversion = array.dtype == _HALF and self.accumulator != _HALF
        if needs_conversion and array.size >= 1024 and array.flags.carray and tensors.is_loaded():
            return "float16"
        return self.foreign

    def widen(self, accumulator: Array, array: Array) -> None:
        """Copies an input into an accumulator."""
        if name := self._converted_by_torch(array):
            tensors.torch().from_numpy(accumulator).copy_(tensors.over(_writable(array), name))
        elif self.op == TRUNCATED_MEAN:
            integers.split(accumulator, array)
        else:
            np.copyto(accumulator, array, casting="unsafe")

    def narrow(self, array: Array, accumulator: Array) -> None:
        """Copies a finished accumulator into an array of the result's dtype."""
        if name := self._converted_by_torch(array):
            tensors.over(array, name).copy_(tensors.torch().from_numpy(accumulator))
        elif self.op == TRUNCATED_MEAN:
            integers.join(array, accumulator)
        else:
            np.copyto(array, accumulator, casting="unsafe")

    def finish(self, accumulator: Array, count: int) -> None:
        """Turns the total of `count` contributions into the result, in place."""
        if self.op == "mean":
            np.divide(accumulator, count, out=accumulator)
        elif self.op == TRUNCATED_MEAN:
            integers.divide(accumulator, count)

    def last_step(self, count: int) -> Callable[..., Any]:
        """Returns a function like `ufunc` that adds the last of `count` contributions, and finishes the total."""
        if self.op not in ("mean", TRUNCATED_MEAN):
            return UFUNCS[self.op]

        def add_and_divide(mine: Array, arrived: Array, out: Array) -> Array:
            self.finish(np.add(mine, arrived, out=out), count)
            return out

        return add_and_divide

    def reduce(self, arrays: Sequence[Array], result: Array, order: ReductionOrder = RANK_ORDER) -> None:
        """Reduces local arrays into `result`, which must not be one of them."""
        accumulator, ufunc = self.accumulator, UFUNCS[self.op]
        if order.pairs:
            total = order.fold(lambda one, other: ufunc(one, other, out=one), list(map(self._widened, arrays)))
        elif len(arrays) > 1 and arrays[0].dtype == result.dtype == accumulator and not self.foreign:
            total = ufunc(arrays[0], arrays[1], out=result)
            for array in arrays[2:]:
                ufunc(total, array, out=total)
        else:
            total, widened = self._widened(arrays[0]), np.empty(result.shape, accumulator)
            for array in arrays[1:]:
                self.widen(widened, array)
                ufunc(total, widened, out=total)
        self.finish(total, len(arrays))
        if total is not result:
            self.narrow(result, total)

    def _widened(self, array: Array) -> Array:
        accumulator = np.empty(array.shape, self.accumulator)
        self.widen(accumulator, array)
        return accumulator

    def unifies_nans(self, order: ReductionOrder) -> bool:
        """Returns whether a result needs `unify_nans` to be the same on every rank.

        On one host NumPy picks the same of two NaNs everywhere, except for complex numbers, where strides matter.
        """
        return order.unifies_nans or self.accumulator.kind == "c"

    def unify_nans(self, result: Array) -> Array:
        """Gives all NaNs in a result the same bits, and returns it."""
        kind = result.dtype.kind
        if kind == "f" and result.size:
            largest = result.item(result.argmax())  # a NaN if there is one, and found sooner than by `isnan`
            if largest != largest:
                result[np.isnan(result)] = np.nan
        elif kind == "c":
            self.unify_nans(result.real)
            self.unify_nans(result.imag)
        elif self.foreign == "bfloat16":
            result[(result & _BFLOAT16_MAGNITUDE) > _BFLOAT16_INFINITY] = _BFLOAT16_NAN
        return result

    def reduce_over(self, arrays: Sequence[Array], spare: Array, result: Array, scratch: list[Array]) -> None:
        """Reduces flat arrays of any dtype into `result`, which may be one of them.

        `spare` is one of the first two arrays, and may be overwritten. `scratch` is for `reduce_narrow`.
        """
        if self.is_narrow:
            self.reduce_narrow(arrays, result, scratch)
            return
        total = arrays[0]
        for array in arrays[1:-1]:
            total = self.ufunc(total, array, out=spare)
        self.last_step(len(arrays))(total, arrays[-1], out=result)

    def reduce_narrow(self, arrays: Sequence[Array], result: Array, scratch: list[Array]) -> None:
        """Reduces flat arrays of a narrow dtype into `result`, which may be one of them.

        It widens a block at a time, in two buffers that it puts into `scratch` for the caller to pass again.
        """
        name = self._converted_by_torch(result) if len(arrays) == 2 and self.op == "sum" else None
        if name in _ADDED_IN_FLOAT32_BY_TORCH:
            # With one addition there is one rounding anyway, and torch makes it in a single pass.
            blocks = [tensors.over(_writable(array), name).split(_BLOCK) for array in (*arrays, result)]
            for first, second, block in zip(*blocks, strict=True):
                tensors.torch().add(first, second, out=block)
            return
        while len(scratch) < 2:
            scratch.append(np.empty(_BLOCK, self.accumulator))
        for start in range(0, len(result), _BLOCK):
            out = result[start : start + _BLOCK]
            total, widened = scratch[0][: len(out)], scratch[1][: len(out)]
            self.widen(total, arrays[0][start : start + _BLOCK])
            for array in arrays[1:]:
                self.widen(widened, array[start : start + _BLOCK])
                self.ufunc(total, widened, out=total)
            self.finish(total, len(arrays))
            self.narrow(out, total)


def _writable(array: Array) -> Array:
    """Returns the array, or a copy if it is read-only, since torch would warn of that."""
    return array if array.flags.writeable else array.copy()


def quiet_caller() -> Callable[..., Any]:
    """Returns a function that calls another under `np.errstate(all="ignore")`. One thread at a time may use it.

    From NumPy 2 that state is a context variable, and to enter a saved context costs a twentieth as much.
    """

    def call(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with np.errstate(all="ignore"):
            return function(*arguments, **keywords)

    if np.__version__.startswith("1."):
        return call
    context = contextvars.Context()
    context.run(np.seterr, all="ignore")
    return context.run


def arithmetic_for(spec: Spec, op: str, path: str) -> Arithmetic:
    """Returns the arithmetic of an operation on a leaf. Raises PayloadError, with `path`, if it has none."""
    try:
        return _choose(spec.kind, spec.dtype, spec.itemsize, op)
    except (ValueError, TypeError) as error:
        raise PayloadError(f"cannot take the {op} of value{path}, {spec}: {error}") from None


@functools.lru_cache(maxsize=512)
def _choose(kind: int, described: Any, itemsize: int, op: str) -> Arithmetic:
    """Returns the arithmetic for a Spec's fields. Raises ValueError if the operation has no meaning for the dtype."""
    dtype = tensors.numpy_dtype(described) if kind == TENSOR else dtypes.rebuild_plain(described)
    name = described if dtype is None else dtype.name
    is_integer = dtype is not None and dtype.kind in "iu"
    if not is_integer:
        op = PLAIN_OPS.get(op, op)
    if name.startswith("complex") and op in ("min", "max"):
        raise ValueError("complex numbers have no order")
    if name.startswith(("float16", "bfloat16", "float8", "complex32")):
        accumulator = np.dtype(np.complex64 if name.startswith("complex") else np.float32)
        return Arithmetic(op, accumulator, described, itemsize, described if dtype is None else None)
    if dtype is None or dtype.kind not in "biufc" or dtype.isbuiltin == dtypes.REGISTERED_BY_A_LIBRARY:
        raise ValueError("it does not hold plain numbers")
    if op == TRUNCATED_MEAN:
        return Arithmetic(op, integers.HALVES, described, itemsize, None)
    wider: dtypes.DType
    if op == "mean" and dtype.kind in "biu":
        wider = np.dtype(np.float64)
    elif op in ("sum", "prod") and dtype.kind == "b":
        wider = np.dtype(np.int64)
    else:
        may_overflow = is_integer and op in ("sum", "prod")
        return Arithmetic(op, dtype.newbyteorder("="), described, itemsize, None, may_overflow)
    return Arithmetic(op, wider, wider.name if kind == TENSOR else wider.str, wider.itemsize, None)
