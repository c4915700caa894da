"""Compares the rows that `gather_rows` drops with those that it keeps.

A row that is computed twice, in other batches, comes out a little different. So floats may differ by their dtype's
rounding, measured against the larger of the two numbers or against their column's typical size: a logit near zero
carries the rounding of the terms that cancelled in it. All else must be equal.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from meshkit.values import containers, digests, libraries, rows, tensors
from meshkit.values.memory import Array
from meshkit.values.rows import is_listed

# By dtype, the relative error that two computations may have. Short floats are added up in float32, and so are rounded
# only a few times. The others gather rounding in every addition.
_TOLERANCES = {"bfloat16": 4 * 2.0**-7, "float16": 8 * 2.0**-10, "float32": 256 * 2.0**-23, "float64": 256 * 2.0**-52}
_FLOAT8_TOLERANCE = 2.0**-3
# So many rows, and of those so many numbers, show what is typical of a column.
_SAMPLED_ROWS, _SAMPLED_NUMBERS = 256, 1 << 16
# If so many different numbers all fit a 16-bit float exactly, that is no accident.
_ENOUGH_TO_TELL = 16
_EXACT_TYPES = frozenset([type(None), bool, int, str, bytes])


class _Pairs(NamedTuple):
    """Two columns that are to be compared item by item."""

    kept: Any
    dropped: Any
    # For each item, the index of the pair of rows that it comes from.
    origins: Sequence[int]


def first_difference(leaf: Any, kept: Array, dropped: Array, pad_value: Any, path: str) -> int | None:
    """Returns an index i at which the rows `kept[i]` and `dropped[i]` of a leaf differ, or None if none do."""
    # The sample is paired with itself. It only adds to what is known of the column.
    sample = np.arange(0, len(leaf), math.ceil(len(leaf) / _SAMPLED_ROWS))
    one, other = (rows.take(leaf, np.concatenate([positions, sample]), path) for positions in (kept, dropped))
    return _compare(_Pairs(one, other, range(len(one))), pad_value)


def _compare(pairs: _Pairs, pad_value: Any) -> int | None:
    """Returns the origin of a pair of items that differ, or None if none do."""
    one, other, origins = pairs
    if adapter := libraries.with_rows(one):
        columns = zip(adapter.columns_of(one).values(), adapter.columns_of(other).values(), strict=True)
        return _first_of([_Pairs(*column, origins) for column in columns], pad_value)
    if is_listed(one):
        return _compare_items(pairs, pad_value)
    if isinstance(one, np.ma.MaskedArray):
        masks = _Pairs(np.ma.getmaskarray(one), np.ma.getmaskarray(other), origins)
        blank: Any = np.zeros((), one.dtype)
        return _first_of([masks, _Pairs(one.filled(blank), other.filled(blank), origins)], pad_value)
    if isinstance(one, np.ndarray) and one.dtype.names:
        return _first_of([_Pairs(one[name], other[name], origins) for name in one.dtype.names], pad_value)
    if isinstance(one, np.ndarray) and one.dtype.hasobject:
        return _compare_items(_Pairs(one.tolist(), other.tolist(), origins), pad_value)
    differs = _differences(_numbers_of(one), _numbers_of(other), _dtype_name(one), pad_value)
    (wrong,) = np.nonzero(differs.any(axis=tuple(range(1, differs.ndim))))
    return origins[wrong[0]] if len(wrong) else None


def _first_of(columns: list[_Pairs], pad_value: Any) -> int | None:
    for column in columns:
        if (origin := _compare(column, pad_value)) is not None:
            return origin
    return None


def _compare_items(pairs: _Pairs, pad_value: Any) -> int | None:
    """Does `_compare` for lists of any values. Their numbers, and their containers' children, make further columns."""
    kinds = {*map(type, pairs.kept), *map(type, pairs.dropped)}
    if kinds <= _EXACT_TYPES and list(pairs.kept) == list(pairs.dropped):
        return None
    # Pairs of children by key, with the items of all lists under None; and pairs of flat arrays by dtype.
    nested: dict[object, list[tuple[Any, Any, int]]] = {}
    numbers: dict[str, list[tuple[Array, Array, int]]] = {}
    for one, other, origin in zip(*pairs, strict=True):
        first, second = containers.open_container(one), containers.open_container(other)
        if first and second and first.family == second.family and not first.extras and not second.extras:
            if first.children.keys() != second.children.keys():
                return origin
            for key, child in first.children.items():
                is_item = first.family == containers.SEQUENCE and isinstance(one, list)
                nested.setdefault(None if is_item else (key,), []).append((child, second.children[key], origin))
        elif (name := _dtype_name(one)) and name == _dtype_name(other):
            flat = _aligned(_numbers_of(one), _numbers_of(other), pad_value)
            if flat is None:
                return origin
            numbers.setdefault(name, []).append((*flat, origin))
        elif one is not other and digests.digest_leaves(one) != digests.digest_leaves(other):
            return origin
    for name, found in numbers.items():
        ones, others, origins = zip(*found, strict=True)
        (wrong,) = _differences(np.concatenate(ones), np.concatenate(others), name, None).nonzero()
        if len(wrong):
            return int(np.repeat(origins, list(map(len, ones)))[wrong[0]])
    columns = [_Pairs(*map(list, zip(*children, strict=True))) for children in nested.values()]
    return _first_of(columns, pad_value)


def _aligned(one: Array, other: Array, pad_value: Any) -> tuple[Array, Array] | None:
    """Returns two rows flat and of one length, or None if their shapes differ by more than padding."""
    if one.shape != other.shape:
        if pad_value is None or one.ndim != other.ndim:
            return None
        common = tuple(map(slice, map(min, one.shape, other.shape)))
        for row in (one, other):
            is_data = ~_is_padding(row, pad_value)
            if is_data.sum() > is_data[common].sum():
                return None
        one, other = one[common], other[common]
    return one.ravel(), other.ravel()


def _dtype_name(value: Any) -> str | None:
    """Returns the name of the dtype of a float, or of a plain array or tensor; and None for anything else."""
    if type(value) is float:
        return "float64"
    if tensors.is_tensor(value):
        return tensors.name_of(value.dtype) if tensors.is_dense(value) else None
    is_array = isinstance(value, (np.ndarray, np.generic)) or libraries.is_jax_array(value)
    if not is_array or isinstance(value, np.ma.MaskedArray) or value.dtype.hasobject or value.dtype.names:
        return None
    return str(value.dtype.name)


def _numbers_of(value: Any) -> Array:
    """Returns a float, an array or a tensor as an array in a dtype that NumPy can compute with."""
    is_foreign = (_dtype_name(value) or "").startswith(("bfloat", "float8", "complex32"))
    if not tensors.is_tensor(value):
        return np.asarray(value, np.float32 if is_foreign else None)
    value = value.detach()
    if is_foreign:
        value = value.cfloat() if value.is_complex() else value.float()
    return tensors.memory_of(value)[0]


def _differences(one: Array, other: Array, dtype: str | None, pad_value: Any) -> Array:
    """Returns a mask of where two arrays of one shape differ by more than rounding and padding explain."""
    with np.errstate(all="ignore"):
        differs: Array = (one != other) & ((one == one) | (other == other))  # a NaN or NaT equals its like
        may_be_padded = pad_value is not None and one.dtype.kind in "iuf"
        if may_be_padded and differs.any() and _is_padding_distinct(pad_value, one, other):
            differs &= ~(_ends_in_padding(one, pad_value) | _ends_in_padding(other, pad_value))
        if one.dtype.kind in "fc" and differs.any():
            first, second = (each[differs].astype(np.result_type(each, np.float64)) for each in (one, other))
            differs[differs] = ~_are_near(first, second, _sample_of(one, pad_value), dtype)
    return differs


def _sample_of(column: Array, pad_value: Any) -> Array:
    """Returns some of a column's numbers, but no zeros, infinities, NaNs or padding."""
    sample = column.flat[:: math.ceil(column.size / _SAMPLED_NUMBERS)]
    telling: Array = sample[np.isfinite(sample) & (sample != 0) & ~_is_padding(sample, pad_value)]
    return telling


def _are_near(first: Array, second: Array, sample: Array, dtype: str | None) -> Array:
    """Returns a mask of where rounding explains the difference of two floats. `sample` is of their column."""
    median = np.sort(abs(sample))[(len(sample) - 1) // 2] if len(sample) else 0
    tolerance = _tolerance(dtype, np.concatenate([sample, first, second]))
    for side in (first, second):  # only one rank may have computed in fewer bits
        if len(np.unique(side)) >= _ENOUGH_TO_TELL:
            tolerance = max(tolerance, _tolerance(dtype, side))
    distance = abs(first - second)
    scale = np.maximum(np.maximum(abs(first), abs(second)), median)
    near: Array = (distance <= tolerance * scale) & np.isfinite(distance)
    return near


def _is_padding_distinct(pad_value: Any, *columns: Array) -> bool:
    """Returns whether padding can be told from data. Among whole numbers, as in masks and counts, a zero is data."""
    is_negative_or_nan = not pad_value >= 0
    return is_negative_or_nan or any((column != column.round()).any() for column in columns)


def _is_padding(numbers: Array, pad_value: Any) -> Array:
    if pad_value is None:
        return np.zeros(numbers.shape, bool)
    pads_with_nan = pad_value != pad_value
    found: Array = numbers != numbers if pads_with_nan else numbers == pad_value
    return found


def _ends_in_padding(numbers: Array, pad_value: Any) -> Array:
    """Returns a mask of the elements from which only padding follows along some axis. No row starts with padding."""
    is_padding = _is_padding(numbers, pad_value)
    found = np.zeros(numbers.shape, bool)
    for axis in range(1, numbers.ndim):
        to_the_end = np.flip(np.logical_and.accumulate(np.flip(is_padding, axis), axis), axis)
        np.moveaxis(to_the_end, axis, 0)[:1] = False
        found |= to_the_end
    return found


def _tolerance(dtype: str | None, numbers: Array) -> float:
    """Returns the relative error that numbers of a dtype may have.

    If they all fit a narrower float exactly, they have come from one, as by `float()` or `tolist()`, and get its error.
    """
    if dtype and dtype.startswith("float8"):
        return _FLOAT8_TOLERANCE
    dtype = {"complex32": "float16", "complex64": "float32"}.get(dtype or "", dtype)
    tolerance = _TOLERANCES.get(dtype or "", _TOLERANCES["float64"])
    if numbers.dtype.kind == "c" or (numbers == numbers.round()).all():  # whole numbers count something
        return tolerance
    single = numbers.astype(np.float32)
    if (single != numbers).any():
        return tolerance
    narrowest = "float32"
    if len(np.unique(single)) >= _ENOUGH_TO_TELL:
        if not (single.view(np.uint32) & 0xFFFF).any():
            narrowest = "bfloat16"
        elif (single.astype(np.float16) == single).all():
            narrowest = "float16"
    return max(tolerance, _TOLERANCES[narrowest])
