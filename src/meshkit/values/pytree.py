"""Walks several ranks' nested values side by side."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from numbers import Number
from typing import Any

import numpy as np

from meshkit.errors import MismatchError, PayloadError
from meshkit.text import indented, name_ranks, odd_ones, printable, ranks_by, with_article
from meshkit.values import libraries, registries, tensors
from meshkit.values.blocks import TENSOR, Slot, Spec, as_block
from meshkit.values.containers import Container, open_container
from meshkit.values.equality import key_text, same_label
from meshkit.values.nodes import MAX_NESTING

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
        keys = ", ".join(sorted(map(key_text, node)))
        return f"{with_article(type(node).__name__)} with the keys {printable(keys, 300) or '(none)'}"
    if isinstance(node, (list, tuple)):
        fields = getattr(node, "_fields", None)
        return f"{with_article(type(node).__name__)} of {printable(', '.join(fields), 300) if fields else len(node)}"
    if tensors.is_sparse(node):
        return f"a {tensors.name_of(node.layout)} tensor"
    if adapter := libraries.with_rows(node):
        return printable(adapter.form_of(node), 1000)
    kind = node.kind if type(node) is registries.Flattened else type(node)
    return "None" if node is None else f"a value of type {printable(kind.__name__, 100)}"


def disagreement(claims: Mapping[int, str], path: str, advice: str = "") -> MismatchError:
    groups = ranks_by(claims.items())
    lines = [f"{name_ranks(ranks)}: {claim}" for claim, ranks in groups.items()]
    message = f"the ranks disagree about value{printable(path, 200)}:{indented(lines)}"
    return MismatchError(message + (f"\n{advice}" if advice else ""), odd_ones(list(groups.values())))


def mismatch(parts: Parts, path: str, advice: str = "") -> MismatchError:
    return disagreement({rank: describe(node) for rank, node in parts.items()}, path, advice)


def _family(node: Any) -> str | None:
    """Containers of one family can be combined. None for a leaf."""
    if flattened := registries.flatten(node):
        return f"pytree {flattened.kind.__qualname__}"
    if isinstance(node, Mapping):
        return "mapping"
    if isinstance(node, (list, tuple)):
        return "sequence"
    is_record = dataclasses.is_dataclass(node) and not isinstance(node, type)
    return f"dataclass {type(node).__qualname__}" if is_record else None


def is_container(node: Any) -> bool:
    return _family(node) is not None


class Leaves(dict[str, Any]):
    """What is in the lists, tuples and mappings of a value, by path, in an order that no dict's own affects."""


def leaves(value: Any) -> Leaves:
    if type(value) is Leaves:
        return value
    found = Leaves()
    _add_leaves(value, "", 0, found)
    return found


def _add_leaves(node: Any, path: str, depth: int, found: Leaves) -> None:
    if isinstance(node, (list, tuple)):
        children: Iterable[tuple[Any, Any]] = enumerate(node)
    elif type(node) is not np.ndarray and isinstance(node, Mapping):
        by_text = {key_text(key): child for key, child in node.items()}
        if len(by_text) < len(node):
            raise PayloadError(
                f"some keys of value{path[:200]} print alike, so the ranks cannot match them. "
                "Use names as keys, or pass a list"
            )
        children = sorted(by_text.items())
    else:
        found[path] = node
        return
    if depth >= MAX_NESTING:
        raise PayloadError(f"the value is nested more than {MAX_NESTING} deep, or contains itself")
    for key, child in children:
        _add_leaves(child, f"{path}[{key}]", depth + 1, found)


def descend(parts: Parts, path: str, visit: Visit) -> Any:
    """Visits the children of containers that must be alike, and returns a container like the first of the results."""
    nodes = list(parts.values())
    family = _family(nodes[0])
    if family is None or any(_family(node) != family for node in nodes):
        raise mismatch(parts, path)
    opened = [open_container(node) for node in nodes]
    children = [container.children for container in opened]
    step: Callable[[Any], str] = (".{}" if family.startswith("dataclass") else "[{!r}]").format
    if family == "sequence" and (fields := [node._fields for node in nodes if hasattr(node, "_fields")]):
        if all(type(key) is str for own in children for key in own):
            step = ".{}".format
        elif len(set(fields)) > 1:
            raise mismatch(parts, path, "Beside plain tuples, named tuples must have the same fields in the same order")
        else:
            children = [dict(enumerate(own.values())) for own in children]
    keys = dict.fromkeys(key for own in children for key in own)
    if any(len(own) < len(keys) for own in children) and not all(isinstance(node, Counter) for node in nodes):
        raise mismatch(parts, path)
    _check_extras(opened, path, family == "mapping")
    if flattened := opened[0].flattened:
        _check_static(dict(zip(parts, opened, strict=True)), path)
        step = flattened.steps.__getitem__
    ranks = list(zip(parts, children, strict=True))
    try:
        results = {key: visit({rank: own.get(key, 0) for rank, own in ranks}, path + step(key)) for key in keys}
    except RecursionError:
        raise PayloadError(f"cannot combine value{printable(path, 100)}: it contains itself") from None
    return opened[0].remake(results)


def _check_static(opened: dict[int, Container], path: str) -> None:
    static = {rank: container.flattened.static for rank, container in opened.items() if container.flattened}
    first, *others = static.values()
    if not all(same_label(first, other) for other in others):
        claims = {rank: f"its static fields are {printable(repr(own), 300)}" for rank, own in static.items()}
        raise disagreement(claims, path, "Static fields are not combined, and must be equal on every rank")


def _check_extras(opened: list[Container], path: str, is_mapping: bool) -> None:
    """Only children are combined. Other data would be one rank's, beside everybody's, so only labels may stay."""
    for name in dict.fromkeys(name for container in opened for name in container.extras):
        first, *others = [container.extras.get(name) for container in opened]
        # Equal counts would be wrong too. But a mapping may need private numbers for its own working.
        counts = type(first) is not bool and isinstance(first, Number) and not (is_mapping and name[:1] == "_")
        if counts or not all(same_label(first, other) for other in others or [first]):
            place = "key" if is_mapping else "field"
            raise PayloadError(
                f"cannot combine value{printable(f'{path}.{name}', 200)}: it is an attribute, and not a {place}. "
                f"Make it a {place}, or a property if it follows from the others"
            )
