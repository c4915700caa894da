"""What `gather_rows` does to the joined leaves: padding them, and picking rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from meshkit.errors import PayloadError
from meshkit.process import interrupts
from meshkit.text import printable
from meshkit.values import libraries, pytree, tensors
from meshkit.values.concat import concatenate, is_listed
from meshkit.values.memory import Array
from meshkit.values.pytree import Parts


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
