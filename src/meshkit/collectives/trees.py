"""Walks several ranks' nested values side by side."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from meshkit.codec import tensors
from meshkit.codec.blocks import TENSOR, Slot, Spec, as_block
from meshkit.codec.nodes import MAX_NESTING
from meshkit.collectives import branches
from meshkit.collectives.opening import odd_ones
from meshkit.errors import MismatchError, PayloadError
from meshkit.text import indented, name_ranks, printable, ranks_by

# Each rank's node at one place in the values.
Parts = dict[int, Any]
Visit = Callable[[Parts, str], Any]


def spec_of(leaf: Any) -> Spec | None:
    """For an array, a tensor, or the stand-in for one."""
    if isinstance(leaf, Slot):
        return leaf.spec
    if tensors.is_tensor(leaf) and tensors.is_dense(leaf):  # without a copy off its device
        return Spec(TENSOR, tensors.name_of(leaf.dtype), leaf.element_size(), tuple(leaf.shape))
    block = as_block(leaf) if isinstance(leaf, np.ndarray) else None
    return block.spec if block else None


def describe(node: Any) -> str:
    if spec := spec_of(node):
        return str(spec)
    if isinstance(node, Mapping):
        keys = ", ".join(sorted(map(repr, node)))
        return f"a {type(node).__name__} with the keys {printable(keys, 300) or '(none)'}"
    if isinstance(node, (list, tuple)):
        return f"a {type(node).__name__} of {len(node)}"
    return "None" if node is None else f"a value of type {printable(type(node).__name__, 100)}"


def disagreement(claims: Mapping[int, str], path: str, advice: str = "") -> MismatchError:
    groups = ranks_by(claims.items())
    lines = [f"{name_ranks(ranks)}: {claim}" for claim, ranks in groups.items()]
    message = f"the ranks disagree about value{printable(path, 200)}:{indented(lines)}"
    return MismatchError(message + (f"\n{advice}" if advice else ""), odd_ones(list(groups.values())))


def mismatch(parts: Parts, path: str, advice: str = "") -> MismatchError:
    return disagreement({rank: describe(node) for rank, node in parts.items()}, path, advice)


def _is_record(node: Any) -> bool:
    return dataclasses.is_dataclass(node) and not isinstance(node, type)


def is_branch(node: Any) -> bool:
    return isinstance(node, (list, tuple, Mapping)) or _is_record(node)


def leaves(value: Any) -> dict[str, Any]:
    """What is in the lists, tuples and mappings of a value, by path, in an order that no dict's own affects."""
    found: dict[str, Any] = {}
    _add_leaves(value, "", 0, found)
    return found


def _add_leaves(node: Any, path: str, depth: int, found: dict[str, Any]) -> None:
    if isinstance(node, (list, tuple)):
        children = list(enumerate(node))
    elif type(node) is not np.ndarray and isinstance(node, Mapping):
        children = sorted(node.items(), key=lambda item: repr(item[0]))
    else:
        found[path] = node
        return
    if depth >= MAX_NESTING:
        raise PayloadError(f"the value is nested more than {MAX_NESTING} deep, or contains itself")
    for key, child in children:
        _add_leaves(child, f"{path}[{key!a}]", depth + 1, found)


def descend(parts: Parts, path: str, visit: Visit) -> Any:
    """Visits the children of branches that must be alike, and returns a branch like the first of the results."""
    nodes = list(parts.values())
    first = nodes[0]
    if isinstance(first, Mapping) and all(isinstance(node, Mapping) for node in nodes):
        if all(isinstance(node, collections.Counter) for node in nodes):
            keys = list(dict.fromkeys(key for node in nodes for key in node))
        elif all(node.keys() == first.keys() for node in nodes):
            keys = list(first)
        else:
            raise mismatch(parts, path)
        _check_attributes(parts, path)
        items = {key: visit({rank: node[key] for rank, node in parts.items()}, f"{path}[{key!r}]") for key in keys}
        return branches.mapping_like(first, items)
    if isinstance(first, (list, tuple)) and all(isinstance(n, (list, tuple)) and len(n) == len(first) for n in nodes):
        rows = enumerate(zip(*nodes, strict=True))
        return branches.sequence_like(
            first, [visit(dict(zip(parts, row, strict=True)), f"{path}[{i}]") for i, row in rows]
        )
    if _is_record(first) and all(type(node).__qualname__ == type(first).__qualname__ for node in nodes):
        _check_attributes(parts, path)
        fields = {
            name: visit({rank: getattr(node, name) for rank, node in parts.items()}, f"{path}.{name}")
            for name in (field.name for field in dataclasses.fields(first))
        }
        return branches.record_like(first, fields)
    raise mismatch(parts, path)


def _check_attributes(parts: Parts, path: str) -> None:
    """Only keys and fields are combined. Whatever else an object holds would be one rank's, beside everybody's."""
    extras = {rank: branches.extra_attributes(node) for rank, node in parts.items()}
    is_mapping = isinstance(next(iter(parts.values())), Mapping)
    for name in dict.fromkeys(name for attributes in extras.values() for name in attributes):
        values = [attributes.get(name) for attributes in extras.values()]
        # A mapping needs some attributes for its own working, so only those that look like data count.
        scalars = {repr(value) for value in values if np.isscalar(value)}
        if not is_mapping or len(scalars) > 1 or any(map(spec_of, values)):
            place = "key" if is_mapping else "field"
            raise PayloadError(
                f"cannot combine value{printable(f'{path}.{name}', 200)}: it is an attribute, and not a {place}. "
                f"Make it a {place}, or a property if it follows from the others"
            )
