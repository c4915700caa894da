"""Walks the containers of a state by path, and fills a rank's own with what has arrived.

A script may hold its lists and dicts by name, so they are kept. What is one object on the donor stays one.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from meshkit.errors import PayloadError
from meshkit.text import printable
from meshkit.values import tensors
from meshkit.values.nodes import MAX_NESTING

_ATOMS = frozenset([type(None), bool, int, float, str, bytes])


def is_buffer(leaf: Any) -> bool:
    if tensors.is_tensor(leaf):
        return tensors.is_dense(leaf)
    return type(leaf) in (np.ndarray, np.memmap) and not leaf.dtype.hasobject


def rebuilt(node: Any, path: str, swap: Callable[[str, Any], Any], every_leaf: bool = False, depth: int = 0) -> Any:
    """A copy of the dicts and sequences in a value, with `swap`'s result in place of each buffer."""
    if depth > MAX_NESTING:
        raise PayloadError(f"state{printable(path, 100)} is nested more than {MAX_NESTING} deep, or contains itself")
    if _is_sequence(node) or _is_plain_dict(node):
        children = children_of(node, path)
        return _like(node, {key: rebuilt(child, where, swap, every_leaf, depth + 1) for key, where, child in children})
    return swap(path, node) if every_leaf or is_buffer(node) else node


def ties_in(values: dict[Any, Any]) -> dict[str, str]:
    """For a container or object that is in the state more than once: by each of its later paths, the first."""
    firsts: dict[int, str] = {}
    found = _pairs(values, None, "")
    return {path: first for path, node, _ in found if (first := firsts.setdefault(id(node), path)) != path}


def homes_for(values: dict[Any, Any], own: dict[Any, Any], ties: dict[str, str]) -> dict[str, Any]:
    """By path, the container that is to hold what has arrived, this rank's own if it can be, or else the object."""
    pairs, homes, shared = list(_pairs(values, own, "")), {}, dict[str, Any]()
    holds: dict[int, str] = {}
    for path, node, mine in pairs:
        first = ties.get(path, path)
        # What is one here and two on the donor cannot hold both.
        if _can_hold(mine, node) and holds.setdefault(id(mine), first) == first:
            homes[path] = mine
            shared.setdefault(first, mine)
    return {
        path: homes[path] if path in homes else shared.setdefault(ties.get(path, path), node) for path, node, _ in pairs
    }


def _can_hold(own: Any, node: Any) -> bool:
    is_alike = _is_fillable(node) and type(own) is type(node)
    return is_alike and (type(node) is not collections.deque or own.maxlen == node.maxlen)


def _pairs(node: Any, own: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Each container or object that may be changed, with its path and what `own` has in its place."""
    if type(node) in _ATOMS:
        return
    if path and (_is_fillable(node) or not (_is_sequence(node) or is_buffer(node))):
        yield path, node, own
    counterparts = dict(own) if _is_plain_dict(own) else dict(enumerate(own)) if _is_sequence(own) else {}
    for key, where, child in children_of(node, path):
        yield from _pairs(child, counterparts.get(key), where)


def refilled(node: Any, path: str, homes: dict[str, Any]) -> Any:
    items = {key: refilled(child, where, homes) for key, where, child in children_of(node, path)}
    if path not in homes:
        return _like(node, items) if items else node
    if not _is_fillable(home := homes[path]):
        return home
    members = list(node) if type(node) is set else items.values()
    home.clear()
    # Of two functions this rank's own stays, since a copy would refer to copies of the script's variables.
    if type(home) is collections.defaultdict and not (_has_function(home) and _has_function(node)):
        home.default_factory = node.default_factory
    if _is_plain_dict(home):
        for key, child in items.items():
            home[key] = child
    else:
        home.update(members) if type(home) is set else home.extend(members)
    return home


def _has_function(table: collections.defaultdict[Any, Any]) -> bool:
    return not isinstance(table.default_factory, type | None)


def children_of(node: Any, path: str) -> Iterator[tuple[Any, str, Any]]:
    """Each one's key or index, its path, and itself."""
    if _is_sequence(node):
        yield from ((n, f"{path}[{n}]", child) for n, child in enumerate(node))
    elif _is_plain_dict(node):
        for n, (key, child) in enumerate(node.items()):
            yield key, f"{path}[{repr(key) if type(key) in (str, int) else f'#{n}'}]", child


def _like(node: Any, items: dict[Any, Any]) -> Any:
    """A new container like `node`, with other children."""
    if _is_plain_dict(node):
        twin = copy.copy(node)  # torch keeps a module's versions in an attribute
        for key, child in items.items():
            twin[key] = child
        return twin
    if type(node) is collections.deque:
        return collections.deque(items.values(), node.maxlen)
    return getattr(node, "_make", type(node))(items.values())


def _is_fillable(thing: object) -> bool:
    return _is_plain_dict(thing) or type(thing) in (list, set, collections.deque)


def _is_sequence(thing: object) -> bool:
    is_named_tuple = isinstance(thing, tuple) and hasattr(thing, "_make") and not getattr(thing, "__dict__", None)
    return is_named_tuple or type(thing) in (list, tuple, collections.deque)


def _is_plain_dict(thing: object) -> bool:
    return isinstance(thing, dict) and type(thing).__module__ in ("builtins", "collections")
