"""Compares the rows that `gather_rows` drops with those that it keeps.

A row that is computed twice, in other batches, comes out a little different. So floats may differ by their dtype's
rounding, measured against the larger of the two numbers or against their column's typical size: a logit near zero
carries the rounding of the terms that cancelled in it. All else must be equal.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from meshkit.values import containers, digests, libraries, rows, tensors
from meshkit.values.memory import Array
from meshkit.values.rows import is_listed

# By dtype, the share by which two computations may differ. Short floats are added up in float32, and so are rounded
# only a few times. The others gather rounding in every addition.
_TOLERANCES = {"bfloat16": 4 * 2.0**-7, "float16": 8 * 2.0**-10, "float32": 256 * 2.0**-23, "float64": 256 * 2.0**-52}
_OF_8_BITS = 2.0**-3
# So many rows, and of those so many numbers, show what is typical of a column.
_SAMPLED_ROWS, _SAMPLED_NUMBERS = 256, 1 << 16
# So many different numbers that all fit into 16 bits do so by no chance.
_ENOUGH_TO_TELL = 16
_EXACT_TYPES = frozenset([type(None), bool, int, str, bytes])


class _Pairs(NamedTuple):
    """Two like columns, and for each of their places the number of the pair of rows that it comes from."""

    kept: Any
    dropped: Any
    origins: Sequence[int]


def first_difference(leaf: Any, kept: Array, dropped: Array, pad_value: Any, path: str) -> int | None:
    """Compares the rows of a leaf at two lists of positions. Returns the number of a pair that differs, if one does."""
    # The sample is paired with itself. It only adds to what is known of the column.
    sample = np.arange(0, len(leaf), -(-len(leaf) // _SAMPLED_ROWS))
    one, other = (rows.take(leaf, np.concatenate([positions, sample]), path) for positions in (kept, dropped))
    return _compare(_Pairs(one, other, range(len(one))), pad_value)


def _compare(pairs: _Pairs, pad_value: Any) -> int | None:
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
    differs = _differing(_numbers_of(one), _numbers_of(other), _dtype_name(one), pad_value)
    (wrong,) = np.nonzero(differs.any(axis=tuple(range(1, differs.ndim))))
    return origins[wrong[0]] if len(wrong) else None


def _first_of(columns: list[_Pairs], pad_value: Any) -> int | None:
    for column in columns:
        if (origin := _compare(column, pad_value)) is not None:
            return origin
    return None


def _compare_items(pairs: _Pairs, pad_value: Any) -> int | None:
    """For lists of any values. Their numbers, and the children of their containers, make further columns."""
    kinds = {*map(type, pairs.kept), *map(type, pairs.dropped)}
    if kinds <= _EXACT_TYPES and list(pairs.kept) == list(pairs.dropped):
        return None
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
        (wrong,) = _differing(np.concatenate(ones), np.concatenate(others), name, None).nonzero()
        if len(wrong):
            return int(np.repeat(origins, list(map(len, ones)))[wrong[0]])
    return _first_of([_Pairs(*map(list, zip(*found, strict=True))) for found in nested.values()], pad_value)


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
    """Returns None for what is no float, array or tensor of plain data."""
    if type(value) is float:
        return "float64"
    if tensors.is_tensor(value):
        return tensors.name_of(value.dtype) if tensors.is_dense(value) else None
    is_array = isinstance(value, (np.ndarray, np.generic)) or libraries.is_jax_array(value)
    if not is_array or isinstance(value, np.ma.MaskedArray) or value.dtype.hasobject or value.dtype.names:
        return None
    return str(value.dtype.name)


def _numbers_of(value: Any) -> Array:
    """Returns an array in a dtype that NumPy can compute with."""
    is_foreign = (_dtype_name(value) or "").startswith(("bfloat", "float8", "complex32"))
    if not tensors.is_tensor(value):
        return np.asarray(value, np.float32 if is_foreign else None)
    value = value.detach()
    if is_foreign:
        value = value.cfloat() if value.is_complex() else value.float()
    return tensors.memory_of(value)[0]


def _differing(one: Array, other: Array, dtype: str | None, pad_value: Any) -> Array:
    """Returns where two arrays of one shape differ by more than rounding and padding explain."""
    with np.errstate(all="ignore"):
        differs: Array = (one != other) & ((one == one) | (other == other))  # a NaN or NaT equals its like
        if pad_value is not None and one.dtype.kind in "iuf" and differs.any() and _stands_out(pad_value, one, other):
            differs &= ~(_ends_in_padding(one, pad_value) | _ends_in_padding(other, pad_value))
        if one.dtype.kind not in "fc" or not differs.any():
            return differs
        sample = one.flat[:: -(-one.size // _SAMPLED_NUMBERS)]
        sample = sample[np.isfinite(sample) & (sample != 0) & ~_is_padding(sample, pad_value)]
        typical = np.sort(abs(sample))[(len(sample) - 1) // 2] if len(sample) else 0
        first, second = (each[differs].astype(np.result_type(each, np.float64)) for each in (one, other))
        tolerance = _tolerance(dtype, np.concatenate([sample, first, second]))
        for side in (first, second):  # only one rank may have computed in fewer bits
            if len(np.unique(side)) >= _ENOUGH_TO_TELL:
                tolerance = max(tolerance, _tolerance(dtype, side))
        distance = abs(first - second)
        is_near = distance <= tolerance * np.maximum(np.maximum(abs(first), abs(second)), typical)
        differs[differs] = ~(is_near & np.isfinite(distance))
    return differs


def _stands_out(pad_value: Any, *columns: Array) -> bool:
    """Whether padding can be told from data. Among whole numbers, as in masks and counts, a zero is data too."""
    return not pad_value >= 0 or any((column != column.round()).any() for column in columns)


def _is_padding(numbers: Array, pad_value: Any) -> Array:
    if pad_value is None:
        return np.zeros(numbers.shape, bool)
    found: Array = numbers == pad_value if pad_value == pad_value else numbers != numbers
    return found


def _ends_in_padding(numbers: Array, pad_value: Any) -> Array:
    """Returns the places of a column's rows from which only padding follows along some axis. No row starts with it."""
    is_padding, found = _is_padding(numbers, pad_value), np.zeros(numbers.shape, bool)
    for axis in range(1, numbers.ndim):
        to_the_end = np.flip(np.logical_and.accumulate(np.flip(is_padding, axis), axis), axis)
        np.moveaxis(to_the_end, axis, 0)[:1] = False
        found |= to_the_end
    return found


def _tolerance(dtype: str | None, numbers: Array) -> float:
    """Numbers that all fit a narrower float exactly have come from it, as by `float()` or `tolist()`."""
    if dtype and dtype.startswith("float8"):
        return _OF_8_BITS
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
