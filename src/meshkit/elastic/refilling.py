"""Fills the containers of a rank's own state, in place, with the state that has arrived from a donor.

A script may hold its lists, dicts, objects and generators by name, so they are kept. The object that is to hold what
has arrived at some path is that path's *home*. What is one object on the donor stays one.
"""

from __future__ import annotations

import collections
import copyreg
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from meshkit.elastic import kinds
from meshkit.elastic.kinds import StateKind
from meshkit.errors import PayloadError
from meshkit.process import interrupts
from meshkit.text import printable
from meshkit.values import containers, digests, instances, libraries, tensors
from meshkit.values.containers import ATOMS, MAPPING, RECORD, Container
from meshkit.values.pytree import is_plain_buffer
from meshkit.values.refusals import MAX_NESTING

_COLLECTIONS = (list, set, collections.deque)


class UnfillableError(Exception):
    """Raised for an object of this rank's that differs from the one that has arrived, and cannot be made like it."""


def _open(node: Any) -> Container | None:
    """Returns the top level of a container or of a plain object, and None for what travels whole.

    That is a leaf, a container that cannot be remade, or one that loads its own state.
    """
    container = containers.open_container(node, as_stored=True)
    if container and container.keeps_class and not containers.has_state_dict(node, loads=True):
        return container
    if container is None and _is_plain_object(node):
        return Container(RECORD, _attributes(node), {}, lambda new: _with_attributes(object.__new__(type(node)), new))
    return None


def _is_plain_object(node: Any) -> bool:
    """Returns whether an object is nothing but its attributes."""
    if type(node) in ATOMS or not kinds.is_plain_class(type(node)):
        return False
    return not (libraries.of(node) or containers.has_state_dict(node, loads=True))


def _attributes(thing: Any) -> dict[str, Any]:
    """Returns an object's attributes, whether they are in its `__dict__` or in slots."""
    slots = {name: getattr(thing, name) for name in instances.slots_of(type(thing)) if hasattr(thing, name)}
    return {**(vars(thing) if type(thing).__dictoffset__ else {}), **slots}


def _with_attributes(thing: Any, attributes: dict[str, Any]) -> Any:
    """Gives an object these attributes and no others, without a call of its own methods. Returns the object."""
    slots = instances.slots_of(type(thing))
    for name in _attributes(thing):
        if name in slots:
            slots[name].__delete__(thing)
        else:
            del vars(thing)[name]
    for name, item in attributes.items():
        if name in slots:
            slots[name].__set__(thing, item)
        else:
            vars(thing)[name] = item
    return thing


def children_of(node: Any, path: str) -> Iterator[tuple[Any, str, Any]]:
    """Yields the key, the path and the value of each child of a node. A leaf has none."""
    container = _open(node)
    if container is None:
        return
    for index, (key, child) in enumerate(container.children.items()):
        # Other keys may print differently once they have arrived.
        is_by_position = container.family == MAPPING and type(key) not in (str, int)
        yield key, path + (f"[#{index}]" if is_by_position else container.step(key)), child


def rebuilt(node: Any, path: str, swap: Callable[[str, Any], Any], every_leaf: bool = False, depth: int = 0) -> Any:
    """Returns a copy of a value's containers, with `swap(path, leaf)` instead of each buffer, or of `every_leaf`."""
    if depth > MAX_NESTING:
        raise PayloadError(f"state{printable(path, 100)} is nested more than {MAX_NESTING} deep, or contains itself")
    if container := _open(node):
        children = children_of(node, path)
        return container.remake({key: rebuilt(child, at, swap, every_leaf, depth + 1) for key, at, child in children})
    return swap(path, node) if every_leaf or is_plain_buffer(node) else node


def ties_in(values: dict[Any, Any]) -> dict[str, str]:
    """Returns the ties among a state's containers and objects: by each later path of one, its first path."""
    nodes = list(_mutable_nodes(values, None, ""))  # a list, so that no object is freed and its id used again
    firsts: dict[int, str] = {}
    ties = {}
    for path, node, _ in nodes:
        first = firsts.setdefault(id(node), path)
        if first != path:
            ties[path] = first
    return ties


def homes_for(values: dict[Any, Any], own: dict[Any, Any], ties: dict[str, str]) -> dict[str, Any]:
    """Returns the home for each path of the state that has arrived. `ties` are the donor's.

    That is this rank's own object if it will do, or else the home of a path that is tied to it, or else what arrived.
    """
    nodes = list(_mutable_nodes(values, own, ""))
    homes: dict[str, Any] = {}
    # By the first path of each of the donor's objects, a home for it.
    shared: dict[str, Any] = {}
    # By the id of each of this rank's objects, the first path of the donor's object that it holds.
    holds: dict[int, str] = {}
    for path, node, mine in nodes:
        first = ties.get(path, path)
        # What is one here and two on the donor cannot hold both.
        if _can_hold(mine, node) and holds.setdefault(id(mine), first) == first:
            homes[path] = mine
            shared.setdefault(first, mine)
    for path, node, _ in nodes:
        if path not in homes:
            homes[path] = shared.setdefault(ties.get(path, path), node)
    return homes


def _can_hold(own: Any, node: Any) -> bool:
    """Returns whether this rank's object can be made equal to one that has arrived."""
    if type(own) is not type(node):
        return False
    if not _is_fillable(node):
        return _open(node) is None and _may_change(node)
    if dataclasses.is_dataclass(own):
        return not own.__dataclass_params__.frozen  # type: ignore[union-attr]
    return type(node) is not collections.deque or own.maxlen == node.maxlen


def _is_fillable(thing: object) -> bool:
    """Returns whether an object can be filled child by child."""
    if type(thing) in _COLLECTIONS or _is_plain_object(thing):
        return True
    return instances.base_of(type(thing)) not in (None, tuple) and _open(thing) is not None


def _mutable_nodes(node: Any, own: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Yields the path of each container or object that may change, itself, and what `own` has at that path."""
    if type(node) in ATOMS or is_plain_buffer(node):
        return
    if path and not (isinstance(node, tuple) and _open(node)):
        yield path, node, own
    counterparts = {key: child for key, _, child in children_of(own, path)}
    for key, where, child in children_of(node, path):
        yield from _mutable_nodes(child, counterparts.get(key), where)


def refilled(node: Any, path: str, homes: dict[str, Any]) -> Any:
    """Returns the object that is to stand for a node that has arrived: its home, filled, or else a new one."""
    container = _open(node)
    items = {key: refilled(child, where, homes) for key, where, child in children_of(node, path)}
    filled = container.remake(items) if container else node
    if path not in homes:
        return filled
    home = homes[path]
    if not _is_fillable(home):
        return filled if container else _filled_whole(home, node, path)
    if _is_plain_object(home) and not (container and instances.base_of(type(home))):
        return _with_attributes(home, _attributes(filled))
    if type(home) in _COLLECTIONS:
        kinds.refill(home, list(filled))
        return home
    # Of two functions this rank's own stays, since a copy would refer to copies of the script's variables.
    if (
        isinstance(home, collections.defaultdict)
        and _has_function_as_factory(home)
        and _has_function_as_factory(filled)
    ):
        filled.default_factory = home.default_factory
    instances.overwrite(home, filled)
    return home


def _may_change(thing: Any) -> bool:
    return kinds.kind_of(thing) is not StateKind.CONSTANT and not isinstance(thing, tuple | frozenset)


def _filled_whole(home: Any, node: Any, path: str) -> Any:
    """Makes an object that has travelled whole equal to the one that has arrived. Returns the one that is to stay."""
    if home is node or not _may_change(home):
        return home
    if accessor := kinds.accessor_of(home):
        accessor.set(home, accessor.get(node))
    elif isinstance(home, np.ndarray) or tensors.is_tensor(home):  # such as a masked or a sparse one
        return _filled_array(home, node)
    elif isinstance(home, _COLLECTIONS):
        kinds.refill(home, node)
        _with_attributes(home, _attributes(node))
    else:
        return _filled_as_by_pickle(home, node, path)
    return home


def _filled_array(home: Any, node: Any) -> Any:
    """Returns `home` with the elements of `node`; or `node` itself if their shapes, dtypes or layouts differ."""
    if (home.shape, home.dtype) != (node.shape, node.dtype):
        return node
    if tensors.is_tensor(home):
        if home.layout is not node.layout:
            return node
        with tensors.torch().no_grad():
            return home.copy_(node)
    if not home.flags.writeable:
        return node
    home[...] = node
    return home


def _filled_as_by_pickle(home: Any, node: Any, path: str) -> Any:
    """Gives `home` the state of `node` as unpickling would, if pickle makes such an object empty and then fills it.

    Any other object must be equal already. Returns the one that is to stay.
    """
    reduced: Any = ()
    with interrupts.suppress(TypeError):
        reduced = node.__reduce_ex__(4)
    if isinstance(reduced, str):  # the name of a constant, such as one of torch's dtypes
        return node
    maker, arguments, state, items, pairs = (*reduced, None, None, None, None, None)[:5]
    is_made_by_new = maker is vars(copyreg)["__newobj__"] and arguments == (type(node),)
    is_made_empty = is_made_by_new and items is None and pairs is None
    if is_made_empty and hasattr(home, "__setstate__"):
        home.__setstate__(state)
    elif is_made_empty and type(state) is dict:
        _with_attributes(home, state)
    elif digests.digest_leaves(home) != digests.digest_leaves(node):
        raise UnfillableError(
            f"state{printable(path, 200)} differs from the job's, and a {type(home).__name__} cannot be filled in "
            "place. Start it as None and reach it through the state, or hold it in an object with a state_dict()"
        )
    return home


def _has_function_as_factory(table: collections.defaultdict[Any, Any]) -> bool:
    return not isinstance(table.default_factory, type | None)
