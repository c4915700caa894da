"""CONCAT: joins values along their first axis, leaf by leaf."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from meshkit.errors import PayloadError
from meshkit.text import printable
from meshkit.values import pytree, tensors
from meshkit.values.blocks import ARRAY, TENSOR, Slot
from meshkit.values.pytree import Parts

_WHAT_HAS_ROWS = (
    "Only lists, and arrays and tensors with a first axis, have rows to join: "
    "convert it, or give mesh_reduce a function of your own"
)


def _rows(node: Any) -> int | None:
    """The length of a leaf that can be joined."""
    if isinstance(node, Slot):
        return node.spec.shape[0] if node.spec.kind in (ARRAY, TENSOR) else None
    if isinstance(node, np.ndarray) or tensors.is_tensor(node):
        return len(node) if node.ndim else None
    return len(node) if isinstance(node, list) else None


def _is_empty(node: Any) -> bool:
    return _rows(node) == 0 or (isinstance(node, (tuple, Mapping)) and not node)


def join(parts: Parts, path: str, join_arrays: pytree.Visit) -> Any:
    filled = {rank: node for rank, node in parts.items() if not _is_empty(node)}
    nodes = list(filled.values())
    if not nodes:  # the one that says most about dtype and shape
        return max(parts.values(), key=lambda node: len(getattr(node, "shape", ())))
    if all(node is None for node in nodes):
        return None
    if all(isinstance(node, list) for node in nodes):
        return list(itertools.chain.from_iterable(nodes))
    if all(_rows(node) and not isinstance(node, list) for node in nodes):
        return join_arrays(filled, path)
    if any(pytree.is_container(node) for node in nodes) and not any(isinstance(node, list) for node in nodes):
        return pytree.descend(filled, path, lambda children, at: join(children, at, join_arrays))
    if len(set(map(pytree.describe, nodes))) > 1:
        raise pytree.mismatch(filled, path)
    raise PayloadError(f"cannot join value{printable(path, 200)}: it is {pytree.describe(nodes[0])}. {_WHAT_HAS_ROWS}")


def concatenate(parts: Parts, path: str) -> Any:
    def form(node: Any) -> object:
        # Strings of any width may be joined.
        dtype = node.dtype.kind if isinstance(node, np.ndarray) and node.dtype.kind in "SU" else node.dtype
        return tensors.is_tensor(node), str(dtype), tuple(node.shape[1:])

    nodes = list(parts.values())
    if len(set(map(form, nodes))) > 1:
        claims = {
            rank: pytree.describe(node).replace(f"shape ({len(node)},", "shape (n,") for rank, node in parts.items()
        }
        raise pytree.disagreement(claims, path, "Shards may differ only in the length of their first axis")
    if tensors.is_tensor(nodes[0]):
        return tensors.torch().cat(nodes)
    if any(type(node).__name__ == "MaskedArray" for node in nodes):
        return np.ma.concatenate(nodes)  # type: ignore[no-untyped-call]
    return np.concatenate(nodes, dtype=None if nodes[0].dtype.kind in "SU" else nodes[0].dtype)


class Concat:
    """Joins arrays and tensors on axis 0, and lists, leaf by leaf through dicts and tuples."""

    __module__ = "meshkit"  # where a pickle finds it

    def __call__(self, values: Sequence[Any]) -> Any:
        return join(dict(enumerate(values)), "", concatenate)

    def __repr__(self) -> str:
        return "meshkit.CONCAT"

    def __reduce__(self) -> str:
        return "CONCAT"


CONCAT = Concat()


def map_rows(node: Any, path: str, change: Callable[[Any, str], Any]) -> Any:
    if _rows(node) is not None:
        return change(node, path)
    if pytree.is_container(node):
        return pytree.descend({0: node}, path, lambda child, at: map_rows(child[0], at, change))
    if node is not None:
        raise PayloadError(f"value{printable(path, 200)} is {pytree.describe(node)}. {_WHAT_HAS_ROWS}")
    return None
