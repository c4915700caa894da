"""What `gather_rows` does to the joined leaves: padding them, picking rows, and comparing rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from meshkit import interrupts
from meshkit.errors import PayloadError
from meshkit.text import printable
from meshkit.values import libraries, pytree, tensors
from meshkit.values.concat import concatenate, is_listed
from meshkit.values.memory import Array
from meshkit.values.pytree import Parts

# A row that is computed twice, in other batches and in 16 bits, may differ by this share of a typical value.
_NOISE = 0.05


def concatenate_padded(parts: Parts, path: str, pad_value: Any) -> Any:
    """Trailing axes that differ are padded at their end."""
    nodes = list(parts.values())
    if all(map(libraries.is_jax_array, nodes)):
        on_host = {rank: np.asarray(node) for rank, node in parts.items()}
        return libraries.module("jax").like(nodes[0], concatenate_padded(on_host, path, pad_value))
    specs = [spec for node in nodes if (spec := pytree.spec_of(node))]
    forms = {(spec.kind, spec.dtype, len(spec.shape)) for spec in specs}
    if len(specs) < len(nodes) or len(forms) > 1 or len({spec.shape[1:] for spec in specs}) == 1:
        return concatenate(parts, path)
    shape = (sum(map(len, nodes)), *map(max, zip(*(spec.shape[1:] for spec in specs), strict=True)))
    whole, start = _filled(nodes[0], shape, pad_value, path), 0
    for node in nodes:
        whole[(slice(start, start + len(node)), *map(slice, node.shape[1:]))] = node
        start += len(node)
    return whole


def _filled(model: Any, shape: tuple[int, ...], value: Any, path: str) -> Any:
    make = model.new_full if tensors.is_tensor(model) else lambda shape, value: np.full(shape, value, model.dtype)
    with interrupts.suppress(ValueError, OverflowError, RuntimeError, TypeError), np.errstate(all="ignore"):
        stored = make((), value).item()
        # A float may be rounded. Nothing may wrap round, overflow or lose its fraction.
        if stored == value or (type(stored) is float and np.isclose(stored, value, rtol=0.01, equal_nan=True)):
            return make(shape, value)
    raise PayloadError(
        f"value{printable(path, 200)} needs padding, and its dtype, {model.dtype}, cannot hold pad_value={value!r}. "
        "Convert it to a wider dtype, or gather it in a call of its own"
    )


def take(leaf: Any, rows: Array, path: str) -> Any:
    if is_listed(leaf):
        return (tuple if isinstance(leaf, tuple) else list)(map(leaf.__getitem__, rows.tolist()))
    if adapter := libraries.with_rows(leaf):
        try:
            return adapter.take(leaf, rows)
        except (ValueError, TypeError, NotImplementedError) as error:
            interrupts.reraise_interrupt(error)
            raise PayloadError(
                f"cannot put the rows of value{printable(path, 200)} in order: {printable(str(error), 500)}. "
                "Cast that column to a plainer type, such as string"
            ) from None
    return leaf[tensors.torch().from_numpy(rows) if tensors.is_tensor(leaf) else rows]


def clearly_differ(one: Any, other: Any, pad_value: Any) -> bool:
    """Whether two values differ by more than rounding and padding can explain. In doubt, they do not."""
    if (adapter := libraries.with_rows(one)) and libraries.with_rows(other):
        return clearly_differ(adapter.columns_of(one), adapter.columns_of(other), pad_value)
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() != other.keys() or any(clearly_differ(one[key], other[key], pad_value) for key in one)
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        if {float}.issuperset(map(type, [*one, *other])):
            return _numbers_differ(np.array(one), np.array(other), pad_value)
        return any(clearly_differ(*pair, pad_value) for pair in zip(one, other, strict=False))
    if dataclasses.is_dataclass(one) and type(one) is type(other):
        names = [field.name for field in dataclasses.fields(one)]
        return any(clearly_differ(getattr(one, name, None), getattr(other, name, None), pad_value) for name in names)
    if isinstance(one, (str, bytes)) or isinstance(other, (str, bytes)):
        return isinstance(one, (str, bytes)) != isinstance(other, (str, bytes)) or bool(one != other)
    first, second = _as_array(one), _as_array(other)
    if first is None or second is None or first.ndim != second.ndim:
        return False
    if first.dtype.hasobject or second.dtype.hasobject:
        return bool(first.ndim) and clearly_differ(first.tolist(), second.tolist(), pad_value)
    return _numbers_differ(first, second, pad_value)


def _as_array(value: Any) -> Array | None:
    if tensors.is_tensor(value) and tensors.is_dense(value):
        return np.asarray(value.detach().float() if value.is_floating_point() else value.detach())
    return np.asarray(value) if isinstance(value, (int, float, np.ndarray, np.generic)) else None


def _numbers_differ(one: Array, other: Array, pad_value: Any) -> bool:
    common = tuple(slice(min(pair)) for pair in zip(one.shape, other.shape, strict=True))
    one, other = np.atleast_1d(one[common]), np.atleast_1d(other[common])
    if not {one.dtype.kind, other.dtype.kind} <= set("biuf"):
        return one.dtype.kind == other.dtype.kind in "SU" and bool((one != other).any())
    counts = np.isfinite(one) & np.isfinite(other)
    if pad_value is not None:
        counts &= (one != pad_value) & (other != pad_value)
    one, other = one[counts], other[counts]
    if "f" not in (one.dtype.kind, other.dtype.kind) or not one.size:
        return bool((one != other).any())
    one, other = one.astype(float), other.astype(float)
    return bool((abs(one - other) > _NOISE * np.maximum(abs(one), _typical(one, other))).any())


def _typical(*arrays: Array) -> float:
    """At least 1 for a few values, which may all be near zero by chance."""
    sizes = abs(np.concatenate(arrays))
    return max(float(np.median(sizes)), float(len(sizes) < 16))
