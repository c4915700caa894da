"""Walks nested values: one by itself, or several ranks' side by side. `containers` defines what it enters.

A *path* leads from a value to a part of it, as in `['logits'][0].mask`, and is made of *steps*.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from numbers import Number
from typing import Any

import numpy as np

from meshkit.errors import MismatchError, PayloadError
from meshkit.text import format_size, indented, name_ranks, odd_ones, printable, ranks_by, with_article
from meshkit.values import containers, libraries, registries, tensors
from meshkit.values.blocks import TENSOR, Placeholder, Spec, as_block
from meshkit.values.containers import MAPPING, RECORD, SEQUENCE, Container, open_container
from meshkit.values.equality import key_text, same_label
from meshkit.values.refusals import MAX_NESTING

# By rank, the nodes at one path in the ranks' values.
Parts = dict[int, Any]
Visit = Callable[[Parts, str], Any]


def spec_of(leaf: Any) -> Spec | None:
    """Returns the Spec of an array, a dense tensor or a placeholder, and None for anything else."""
    if isinstance(leaf, Placeholder):
        return leaf.spec
    if tensors.is_tensor(leaf) and tensors.is_dense(leaf):  # without a copy off its device
        return Spec(TENSOR, tensors.name_of(leaf.dtype), leaf.element_size(), tuple(leaf.shape))
    block = as_block(leaf) if isinstance(leaf, np.ndarray) else None
    return block.spec if block else None


def describe(node: Any) -> str:
    """Returns what a node is, in words, for an error message. It shows no data other than keys and shapes."""
    if spec := spec_of(node):
        return str(spec)
    if isinstance(node, Mapping):
        keys = ", ".join(sorted(map(key_text, node)))
        return f"{with_article(type(node).__name__)} with the keys {printable(keys, 300) or '(none)'}"
    if isinstance(node, (list, tuple)):
        fields = getattr(node, "_fields", None)
        contents = printable(", ".join(fields), 300) if fields else len(node)
        return f"{with_article(type(node).__name__)} of {contents}"
    if tensors.is_sparse(node):
        return f"a {tensors.name_of(node.layout)} tensor"
    if adapter := libraries.with_rows(node):
        return printable(adapter.describe_shard(node), 1000)
    kind = node.kind if type(node) is registries.Flattened else type(node)
    return "None" if node is None else f"a value of type {printable(kind.__name__, 100)}"


def disagreement(claims: Mapping[int, str], path: str, hint: str = "") -> MismatchError:
    """Returns the error for ranks that differ at a path. `claims` says by rank what each has there."""
    groups = ranks_by(claims.items())
    lines = [f"{name_ranks(ranks)}: {claim}" for claim, ranks in groups.items()]
    message = f"the ranks disagree about value{printable(path, 200)}:{indented(lines)}"
    return MismatchError(message + (f"\n{hint}" if hint else ""), odd_ones(list(groups.values())))


def mismatch(parts: Parts, path: str, hint: str = "") -> MismatchError:
    """Returns the error for ranks whose nodes at a path cannot be combined."""
    return disagreement({rank: describe(node) for rank, node in parts.items()}, path, hint)


def is_container(node: Any) -> bool:
    return containers.family_of(node) is not None


# ---- One value ----


def map_leaves(value: Any, change: Callable[[str, Any], Any], path: str = "", depth: int = 0) -> Any:
    """Returns the value with `change(path, leaf)` instead of each leaf. A container is remade only if it changes."""
    container = open_container(value)
    if container is None:
        return change(path, value)
    _check_depth(depth)
    old = container.children
    new = {key: map_leaves(child, change, path + container.step(key), depth + 1) for key, child in old.items()}
    return value if all(new[key] is child for key, child in old.items()) else container.remake(new)


class Leaves(dict[str, Any]):
    """A value's leaves by path. The keys of each mapping are sorted, so all ranks have them in the same order."""

    def __init__(self) -> None:
        # By path, the static fields of its registered pytrees.
        self.static: dict[str, Any] = {}


def leaves(value: Any, limit: float = math.inf, on_other: Callable[[str, Any], None] | None = None) -> Leaves:
    """Returns the leaves of a value that is to be combined or overwritten.

    `on_other` is called with each leaf that is no plain buffer. The walk raises as soon as the bytes on the host, or
    the number of parts, exceed `limit`: a small value can hold one list so many times that it could not be walked to
    its end.
    """
    if type(value) is Leaves:
        return value
    walk = _Walk(limit, on_other)
    walk.visit(value, "", 0)
    return walk.found


class _Walk:
    """The state of one call of `leaves`."""

    def __init__(self, limit: float, on_other: Callable[[str, Any], None] | None) -> None:
        self.found = Leaves()
        self._limit, self._on_other = limit, on_other
        self._bytes = self._parts = 0

    def visit(self, node: Any, path: str, depth: int) -> None:
        container = open_container(node)
        if container is None:
            if is_plain_buffer(node):
                self._add_buffer(node, path)
            else:
                self._add_other(node, path)
            return
        _check_depth(depth)
        self._parts += len(container.children)
        if self._parts > self._limit:
            raise too_large(self._parts, self._limit)
        if container.extras:
            _check_extras([container], path)
        if container.flattened:
            self.found.static[path] = container.flattened.static
        children: Iterable[tuple[str, Any]] = zip(container.steps(), container.children.values(), strict=True)
        if container.family in (MAPPING, RECORD):  # a namespace has its fields in the order in which they were set
            by_step = dict(children)
            if len(by_step) < len(container.children):
                raise PayloadError(
                    f"some keys of value{path[:200]} print alike, so the ranks cannot match them. "
                    "Use names as keys, or pass a list"
                )
            children = sorted(by_step.items())
        for step, child in children:
            if is_plain_buffer(child):  # most children are, and this saves them a call
                self._add_buffer(child, path + step)
            else:
                self.visit(child, path + step, depth + 1)

    def _add_buffer(self, leaf: Any, path: str) -> None:
        self.found[path] = leaf
        if type(leaf) is np.ndarray or getattr(leaf, "is_cpu", True):
            self._bytes += leaf.nbytes
            if self._bytes > self._limit:
                raise too_large(self._bytes, self._limit)

    def _add_other(self, leaf: Any, path: str) -> None:
        if self._on_other:
            self._on_other(path, leaf)
        self.found[path] = leaf


def is_plain_buffer(leaf: Any) -> bool:
    """Returns whether a leaf is an array or a dense tensor that is nothing but its memory."""
    if type(leaf) is np.ndarray or type(leaf) is np.memmap:
        return not leaf.dtype.hasobject
    return tensors.is_tensor(leaf) and tensors.is_dense(leaf)


def too_large(size: int, limit: float) -> PayloadError:
    """Returns the error for a value that exceeds max_payload_size."""
    return PayloadError(
        f"the value takes {format_size(size)} or more, and max_payload_size allows {format_size(limit)}. "
        "Send it in parts, or raise MESHKIT_MAX_PAYLOAD_SIZE on every rank"
    )


def _check_depth(depth: int) -> None:
    if depth >= MAX_NESTING:
        raise PayloadError(f"the value is nested more than {MAX_NESTING} deep, or contains itself")


# ---- Several ranks' values, side by side ----


def descend(parts: Parts, path: str, visit: Visit) -> Any:
    """Calls `visit` on the ranks' children under each key, and returns a container of the results.

    The result is like the first rank's container. Raises MismatchError unless all ranks' are alike.
    """
    nodes = list(parts.values())
    opened = [container for container in map(open_container, nodes) if container]
    if len(opened) < len(nodes) or (len(nodes) > 1 and len(set(map(_sort_of, nodes, opened))) > 1):
        raise mismatch(parts, path)
    first = opened[0]
    children = [container.children for container in opened]
    # Named tuples are matched by field. If there is a plain sequence among them, all are matched by position.
    if first.family == SEQUENCE and not all(type(key) is str for own in children for key in own):
        if len({node._fields for node in nodes if hasattr(node, "_fields")}) > 1:
            raise mismatch(parts, path, "Beside plain tuples, named tuples must have the same fields in the same order")
        children = [dict(enumerate(own.values())) for own in children]
    keys = dict.fromkeys(key for own in children for key in own)
    # Only Counters may lack keys, which then count as zero.
    if any(len(own) < len(keys) for own in children) and not all(isinstance(node, Counter) for node in nodes):
        raise mismatch(parts, path)
    _check_extras(opened, path)
    if first.flattened:
        _check_static(dict(zip(parts, opened, strict=True)), path)
    ranks = list(zip(parts, children, strict=True))
    try:
        results = {key: visit({rank: own.get(key, 0) for rank, own in ranks}, path + first.step(key)) for key in keys}
    except RecursionError:
        raise PayloadError(f"cannot combine value{printable(path, 100)}: it contains itself") from None
    return first.remake(results)


def _sort_of(node: Any, container: Container) -> tuple[str, str]:
    """Returns a key that is equal for containers that can be combined."""
    if container.flattened:
        return container.family, container.flattened.kind.__qualname__
    return container.family, type(node).__qualname__ if container.family == RECORD else ""


def _check_static(opened: dict[int, Container], path: str) -> None:
    static = {rank: container.flattened.static for rank, container in opened.items() if container.flattened}
    first, *others = static.values()
    if not all(same_label(first, other) for other in others):
        claims = {rank: f"its static fields are {printable(repr(own), 300)}" for rank, own in static.items()}
        raise disagreement(claims, path, "Static fields are not combined, and must be equal on every rank")


def _check_extras(opened: list[Container], path: str) -> None:
    """Raises unless the containers' extras are labels that all have alike.

    Only children are combined. Any other data would be one rank's, in a result that seems to be everybody's.
    """
    is_mapping = opened[0].family == MAPPING
    for name in dict.fromkeys(name for container in opened for name in container.extras):
        first, *others = [container.extras.get(name) for container in opened]
        # A number is data even if all ranks have the same. But a mapping may need private ones for its own working.
        is_private = is_mapping and name.startswith("_")
        is_data = type(first) is not bool and isinstance(first, Number) and not is_private
        # A lone container is compared with itself, which fails for an array.
        if is_data or not all(same_label(first, other) for other in others or [first]):
            child = "key" if is_mapping else "field"
            raise PayloadError(
                f"cannot combine value{printable(f'{path}.{name}', 200)}: it is an attribute, and not a {child}. "
                f"Make it a {child}, or a property if it follows from the others"
            )
