"""Values that have a row for each example: concatenating them leaf by leaf, padding them, and picking rows.

This is the local half of `CONCAT` and of `gather_rows`.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from meshkit.errors import MismatchError, PayloadError
from meshkit.process import interrupts
from meshkit.text import printable
from meshkit.values import libraries, pytree, tensors
from meshkit.values.blocks import ARRAY, TENSOR, Placeholder
from meshkit.values.memory import Array
from meshkit.values.pytree import Parts


def _why_no_rows(node: Any, path: str) -> str:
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
    """Returns the length of a leaf that can be concatenated, and None for any other node."""
    if isinstance(node, Placeholder):
        return node.spec.shape[0] if node.spec.kind in (ARRAY, TENSOR) else None
    if isinstance(node, np.ndarray) or tensors.is_tensor(node):
        return len(node) if node.ndim else None
    if node is libraries.UNBUILT:
        return 1
    return len(node) if is_listed(node) or libraries.with_rows(node) else None


def is_listed(node: Any) -> bool:
    """Returns whether a node is a sequence of rows: a list, a deque, or a tuple of strings.

    A DataLoader makes a tuple of a batch's strings. Any other tuple is a record, whose items are columns.
    """
    if type(node) is tuple:
        return bool(node) and {str, bytes}.issuperset(map(type, node))
    return isinstance(node, (list, deque))


def _sequence_like(model: Any, items: Iterable[Any]) -> Sequence[Any]:
    return tuple(items) if isinstance(model, tuple) else list(items)


def _is_empty(node: Any) -> bool:
    return row_count(node) == 0 or (isinstance(node, (tuple, Mapping)) and not node)


def _shape_detail(node: Any) -> tuple[int, ...]:
    """Returns a sort key that is highest for the empty shard that says most about the shape of a row."""
    shape = getattr(node, "shape", ())
    return len(shape), *shape[1:2]


def join(parts: Parts, path: str, join_arrays: pytree.Visit) -> Any:
    """Returns the ranks' nested values concatenated leaf by leaf. Arrays, tensors and tables go to `join_arrays`.

    An empty shard is left out, whatever its type.
    """
    filled = {rank: node for rank, node in parts.items() if not _is_empty(node)}
    nodes = list(filled.values())
    if not nodes:
        return max(parts.values(), key=_shape_detail)
    if all(node is None for node in nodes):
        return None
    listed = list(map(is_listed, nodes))
    if all(listed):
        return _sequence_like(nodes[0], itertools.chain.from_iterable(nodes))
    if not any(listed) and all(map(row_count, nodes)):
        return join_arrays(filled, path)
    if not any(listed) and any(map(pytree.is_container, nodes)):
        return pytree.descend(filled, path, lambda children, at: join(children, at, join_arrays))
    if len(set(map(pytree.describe, nodes))) > 1:
        raise pytree.mismatch(filled, path)
    raise PayloadError(f"cannot join the values: {_why_no_rows(nodes[0], path)}")


def _describe_shard(node: Any) -> str:
    """Describes a shard without its length, in which the ranks may differ."""
    spec = pytree.spec_of(node)
    return spec.describe("n") if spec else pytree.describe(node)


def _row_spec(node: Any) -> object:
    """Returns a key that is equal for shards that can be concatenated."""
    if adapter := libraries.with_rows(node):
        return adapter.describe_shard(node)
    # Strings of any width may be joined.
    dtype = node.dtype.kind if isinstance(node, np.ndarray) and node.dtype.kind in "SU" else node.dtype
    return tensors.is_tensor(node), str(dtype), tuple(node.shape[1:])


def _unlike_shards(parts: Parts, path: str) -> MismatchError:
    nodes = list(parts.values())
    is_table = libraries.with_rows(nodes[0]) is not None
    differ_in_shape = len({getattr(node, "shape", ())[1:] for node in nodes}) > 1
    hint = "Shards may differ only in the length of their first axis"
    if differ_in_shape and (not is_table or libraries.is_jax_array(nodes[0])):
        hint += ". gather_rows(..., pad_value=...) pads the other axes"
    elif is_table:
        hint += ". Give all the same columns and types, with astype() or a schema: missing values can change one"
    return pytree.disagreement({rank: _describe_shard(node) for rank, node in parts.items()}, path, hint)


def concatenate(parts: Parts, path: str) -> Any:
    """Returns the ranks' arrays, tensors or tables concatenated on axis 0. Raises MismatchError if they are unlike."""
    nodes = list(parts.values())
    if len(set(map(_row_spec, nodes))) > 1:
        raise _unlike_shards(parts, path)
    if adapter := libraries.with_rows(nodes[0]):
        try:
            return adapter.concatenate(nodes)
        except (ValueError, TypeError, NotImplementedError) as error:
            interrupts.reraise_interrupt(error)
            raise PayloadError(f"cannot join value{printable(path, 200)}: {printable(str(error), 500)}") from None
    if tensors.is_tensor(nodes[0]):
        return tensors.torch().cat(nodes)
    if any(type(node).__name__ == "MaskedArray" for node in nodes):  # by name, since np.ma is loaded on first use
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
    """Returns a value with `change(leaf, path)` instead of each leaf that has rows. Any other leaf must be None."""
    if row_count(node) is not None:
        return change(node, path)
    if pytree.is_container(node):
        return pytree.descend({0: node}, path, lambda child, at: map_rows(child[0], at, change))
    if node is not None:
        raise PayloadError(_why_no_rows(node, path))
    return None


def concatenate_padded(parts: Parts, path: str, pad_value: Any) -> Any:
    """Does `concatenate`, after padding the other axes at their ends to the longest that any shard has."""
    nodes = list(parts.values())
    if all(map(libraries.is_jax_array, nodes)):
        on_host = {rank: np.asarray(node) for rank, node in parts.items()}
        return libraries.module("jax").like(nodes[0], concatenate_padded(on_host, path, pad_value))
    specs = [spec for node in nodes if (spec := pytree.spec_of(node))]
    can_pad = len(specs) == len(nodes) and len({(spec.kind, spec.dtype, len(spec.shape)) for spec in specs}) == 1
    row_shapes = {spec.shape[1:] for spec in specs}
    if not can_pad or len(row_shapes) == 1:
        return concatenate(parts, path)
    longest = map(max, zip(*row_shapes, strict=True))
    whole = _full_of(nodes[0], (sum(map(len, nodes)), *longest), pad_value, path)
    start = 0
    for node in nodes:
        whole[(slice(start, start + len(node)), *map(slice, node.shape[1:]))] = node
        start += len(node)
    return whole


def _full_of(model: Any, shape: tuple[int, ...], value: Any, path: str) -> Any:
    """Returns an array or tensor like `model` that is full of a value. Raises if its dtype cannot hold that."""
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
    """Returns the rows of a leaf at the given indices."""
    if is_listed(leaf):
        return _sequence_like(leaf, map(leaf.__getitem__, rows.tolist()))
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
