"""Keeps reductions of fixed-width integers exact, or makes them raise.

Arithmetic that wraps round is exact whenever the true result fits, whatever happens on the way. So reductions wrap, and
this module tells whether their result fits: mostly from the extremes of the inputs, and else element by element.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from meshkit.errors import PayloadError
from meshkit.text import printable
from meshkit.values.dtypes import DType
from meshkit.values.memory import Array, boxes

# A lower and an upper bound.
Bounds = tuple[int, int]

# So many bytes stay in the cache between the search for their least and for their greatest.
_BLOCK = 1 << 20
_EXACT_IN_A_FLOAT = 1 << 53


def bounds_of(arrays: Iterable[Array]) -> Bounds:
    """Returns bounds that hold zero and every element."""
    low = high = 0
    for array in arrays:
        step = _BLOCK // array.itemsize
        largest = np.iinfo(array.dtype).max
        unsigned = np.dtype(f"{array.dtype.byteorder}u{array.itemsize}")
        for start in range(0, array.size, step):
            for box in boxes(array, start, min(start + step, array.size)):
                # Until a negative number turns up, one pass is enough: read as unsigned, it would be the greatest.
                if low == 0:
                    greatest = int(box.view(unsigned).max())
                    if greatest <= largest:
                        high = max(high, greatest)
                        continue
                low, high = min(low, int(box.min())), max(high, int(box.max()))
    return low, high


def surely_fits(op: str, dtype: DType, bounds: Sequence[Bounds]) -> bool:
    """Returns whether the dtype holds the sum or product of any numbers, one from within each of these bounds."""
    limits = np.iinfo(dtype)
    if op == "prod":
        return math.prod(max(-low, high) for low, high in bounds) <= limits.max
    return limits.min <= sum(low for low, _ in bounds) and sum(high for _, high in bounds) <= limits.max


def safe_bounds(op: str, dtype: DType, count: int) -> Bounds:
    """Returns bounds within which the sum or product of `count` numbers cannot overflow."""
    limits = np.iinfo(dtype)
    if op == "prod":
        bits_each = limits.max.bit_length() // count
        largest = max((1 << bits_each) - 1, 1)
        return -largest, largest
    return -(-limits.min // count), limits.max // count


def safety_test(op: str, dtype: DType, count: int) -> Callable[[Any], bool]:
    """Returns a quick test of whether a small, non-empty array is within `safe_bounds`."""
    low, high = safe_bounds(op, dtype, count)
    return lambda array: low <= array.item(array.argmin()) and array.item(array.argmax()) <= high


def check(op: str, dtype: DType, arrays: Sequence[Array], path: str) -> None:
    """Raises PayloadError unless the dtype holds the sum or product of these local arrays."""
    if surely_fits(op, dtype, [bounds_of([array]) for array in arrays]):
        return
    ufunc = np.add if op == "sum" else np.multiply
    with np.errstate(all="ignore"):
        wrapped = functools.reduce(ufunc, [array.astype(dtype).ravel() for array in arrays])
        estimate = functools.reduce(ufunc, [array.astype(np.float64).ravel() for array in arrays])
    if error := overflow(op, wrapped, estimate, path):
        raise error


def overflow(op: str, wrapped: Array, estimate: Array, path: str) -> PayloadError | None:
    """Returns the error for an element of a flat result that has wrapped round, or None if none has.

    `estimate` is the same result in float64. A wrapped element is off by a multiple of 2 ** bits, far more than
    rounding explains. An estimate is NaN only where a product has a factor of zero, and so fits.
    """
    with np.errstate(all="ignore"):
        (wrong,) = (abs(estimate - wrapped) > 2.0 ** (8 * wrapped.itemsize - 1)).nonzero()
    return does_not_fit(op, wrapped.dtype, float(estimate[wrong[0]]), path) if len(wrong) else None


def check_scaling(array: Array, factor: float) -> None:
    """Raises PayloadError unless `array * factor` fits the array's dtype, and can be computed exactly."""
    limits = np.iinfo(array.dtype)
    for extreme in bounds_of([array]):
        scaled = extreme * int(factor) if factor % 1 == 0 else extreme * factor
        if not limits.min - 1 < scaled < limits.max + 1:
            raise does_not_fit("scaled result", array.dtype, scaled, "")
        if factor % 1 and abs(extreme) > _EXACT_IN_A_FLOAT:
            raise PayloadError(f"{extreme:,} cannot be scaled by {factor} exactly. Convert the value to floats first")


def does_not_fit(op: str, dtype: DType, number: float, path: str) -> PayloadError:
    """Returns the error for a result that is too large for its dtype."""
    amount = f"{number:,.0f}" if abs(number) < _EXACT_IN_A_FLOAT else f"about {number:.3g}"
    wider = "int64" if dtype.itemsize < 8 else "floats or Python's integers"
    return PayloadError(
        f"the {op} of value{printable(path, 200)} comes to {amount}, which {dtype} cannot hold. "
        f"Convert the value to {wider} first"
    )


# ---- A mean that is rounded towards zero. It always fits, although its sum may need more than 64 bits. ----

# Holds an integer's upper and lower 32 bits, as its real and imaginary part. Each adds up exactly, on 2 ** 21 ranks.
HALVES = np.dtype(np.complex128)
_HALF_BITS, _LOWER_HALF = 32, (1 << 32) - 1


def split(halves: Array, array: Array) -> None:
    """Writes each integer's upper and lower 32 bits into an array of `HALVES`."""
    wide = array.astype(np.uint64 if array.dtype.kind == "u" else np.int64)
    halves.real = wide >> wide.dtype.type(_HALF_BITS)
    halves.imag = wide & wide.dtype.type(_LOWER_HALF)


def divide(halves: Array, count: int) -> None:
    """Divides sums of halves by `count` in place, rounding towards zero. It is long division, with two digits."""
    upper, lower = halves.real.astype(np.int64), halves.imag.astype(np.int64)
    upper, carried = np.divmod(upper + (lower >> _HALF_BITS), count)
    lower, remainder = np.divmod((carried << _HALF_BITS) + (lower & _LOWER_HALF), count)
    halves.real = upper
    was_rounded_down = (upper < 0) & (remainder != 0)  # divmod rounds a negative quotient away from zero
    halves.imag = np.where(was_rounded_down, lower + 1, lower)


def join(array: Array, halves: Array) -> None:
    """Writes the integers that an array of `HALVES` stands for into `array`."""
    np.copyto(array, (halves.real.astype(np.int64) << _HALF_BITS) + halves.imag.astype(np.int64), casting="unsafe")
