"""CONCAT: joins values along their first axis, leaf by leaf."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from meshkit.errors import PayloadError
from meshkit.process import interrupts
from meshkit.text import printable
from meshkit.values import libraries, pytree, tensors
from meshkit.values.blocks import ARRAY, TENSOR, Placeholder
from meshkit.values.memory import Array
from meshkit.values.pytree import Parts


def _refusal(node: Any, path: str) -> str:
    what = f"value{printable(path, 200)} is {pytree.describe(node)}, which has no rows. "
    if getattr(node, "shape", None) == () or isinstance(node, Number):
        return what + (
            "Send only the parts that have a row for each example, as in {'logits': output.logits}, "
            "and reduce a scalar such as the loss with all_reduce"
        )
    return what + (
        "Lists, tuples of strings, tables, arrays and tensors have: "
        "convert it, or give mesh_reduce a function of your own"
    )


def row_count(node: Any) -> int | None:
    """The length of a leaf that can be joined."""
    if isinstance(node, Placeholder):
        return node.spec.shape[0] if node.spec.kind in (ARRAY, TENSOR) else None
    if isinstance(node, np.ndarray) or tensors.is_tensor(node):
        return len(node) if node.ndim else None
    if node is libraries.UNBUILT:
        return 1
    return len(node) if is_listed(node) or libraries.with_rows(node) else None


def is_listed(node: Any) -> bool:
    """A DataLoader makes a tuple of a batch's strings. Any other tuple is a record, whose items are columns."""
    return isinstance(node, (list, deque)) or (
        type(node) is tuple and bool(node) and {str, bytes}.issuperset(map(type, node))
    )


def _is_empty(node: Any) -> bool:
    return row_count(node) == 0 or (isinstance(node, (tuple, Mapping)) and not node)


def _detail(node: Any) -> tuple[int, ...]:
    shape = getattr(node, "shape", ())
    return len(shape), *shape[1:2]


def join(parts: Parts, path: str, join_arrays: pytree.Visit) -> Any:
    filled = {rank: node for rank, node in parts.items() if not _is_empty(node)}
    nodes = list(filled.values())
    if not nodes:  # the one that says most about dtype and shape
        return max(parts.values(), key=_detail)
    if all(node is None for node in nodes):
        return None
    listed = list(map(is_listed, nodes))
    if all(listed):
        return (tuple if isinstance(nodes[0], tuple) else list)(itertools.chain.from_iterable(nodes))
    if not any(listed) and all(map(row_count, nodes)):
        return join_arrays(filled, path)
    if not any(listed) and any(map(pytree.is_container, nodes)):
        return pytree.descend(filled, path, lambda children, at: join(children, at, join_arrays))
    if len(set(map(pytree.describe, nodes))) > 1:
        raise pytree.mismatch(filled, path)
    raise PayloadError(f"cannot join the values: {_refusal(nodes[0], path)}")


def _describe_rows(node: Any) -> str:
    """Describes a shard without its length, in which the ranks may differ."""
    spec = pytree.spec_of(node)
    return spec.describe("n") if spec else pytree.describe(node)


def concatenate(parts: Parts, path: str) -> Any:
    def form(node: Any) -> object:
        if adapter := libraries.with_rows(node):
            return adapter.describe_shard(node)
        # Strings of any width may be joined.
        dtype = node.dtype.kind if isinstance(node, np.ndarray) and node.dtype.kind in "SU" else node.dtype
        return tensors.is_tensor(node), str(dtype), tuple(node.shape[1:])

    nodes = list(parts.values())
    adapter = libraries.with_rows(nodes[0])
    if len(set(map(form, nodes))) > 1:
        claims = {rank: _describe_rows(node) for rank, node in parts.items()}
        advice = "Shards may differ only in the length of their first axis"
        if len({getattr(node, "shape", ())[1:] for node in nodes}) > 1 and (
            not adapter or libraries.is_jax_array(nodes[0])
        ):
            advice += ". gather_rows(..., pad_value=...) pads the other axes"
        elif adapter:
            advice += ". Give all the same columns and types, with astype() or a schema: missing values can change one"
        raise pytree.disagreement(claims, path, advice)
    if adapter:
        try:
            return adapter.concatenate(nodes)
        except (ValueError, TypeError, NotImplementedError) as error:
            interrupts.reraise_interrupt(error)
            raise PayloadError(f"cannot join value{printable(path, 200)}: {printable(str(error), 500)}") from None
    if tensors.is_tensor(nodes[0]):
        return tensors.torch().cat(nodes)
    if any(type(node).__name__ == "MaskedArray" for node in nodes):
        return np.ma.concatenate(nodes)  # type: ignore[no-untyped-call]
    return np.concatenate(nodes, dtype=None if nodes[0].dtype.kind in "SU" else nodes[0].dtype)


class Concat:
    """Joins arrays, tensors and tables on axis 0, and lists, leaf by leaf through dicts and tuples."""

    __module__ = "meshkit"  # where a pickle finds it

    def __call__(self, values: Sequence[Any]) -> Any:
        return join(dict(enumerate(values)), "", concatenate)

    def __repr__(self) -> str:
        return "meshkit.CONCAT"

    def __reduce__(self) -> str:
        return "CONCAT"


CONCAT = Concat()


def map_rows(node: Any, path: str, change: Callable[[Any, str], Any]) -> Any:
    if row_count(node) is not None:
        return change(node, path)
    if pytree.is_container(node):
        return pytree.descend({0: node}, path, lambda child, at: map_rows(child[0], at, change))
    if node is not None:
        raise PayloadError(_refusal(node, path))
    return None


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
