"""The one definition of a container, and how one is opened into its children and remade around others.

A container is a mapping, a sequence (a list, tuple or deque), a record (a dataclass or namespace), or an instance of a
class that is registered as a pytree. Everything else is a leaf.

Containers are read and remade by their stored state, as the codec does it. So a class's own methods never run on a
result, and the original, which may be the caller's, never changes.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from meshkit.values import instances, registries, tensors
from meshkit.values.blocks import Placeholder
from meshkit.values.equality import key_text
from meshkit.values.refusals import UnsupportedValueError

Children = dict[Any, Any]

# The families of containers.
MAPPING, SEQUENCE, RECORD, REGISTERED = "mapping", "sequence", "record", "registered"
# The built-in types that are immutable and hold no other object.
ATOMS = frozenset([type(None), bool, int, float, str, bytes])
_COMMON_LEAVES = ATOMS | {np.ndarray, Placeholder}
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


class Container(NamedTuple):
    """One level of a nested value."""

    family: str
    # By key, index or field.
    children: Children
    # The attributes that a remade one keeps as they are.
    extras: dict[str, Any]
    # Returns a container like this one, with other children.
    remake: Callable[[Children], Any]
    # False if the class cannot be remade, so that `remake` gives a plain dict, list or tuple.
    keeps_class: bool = True
    # Set for a registered pytree only.
    flattened: registries.Flattened | None = None

    def step(self, key: Any) -> str:
        """Returns the part of a path that leads to a child."""
        if self.flattened:
            return self.flattened.steps[key]  # type: ignore[no-any-return]
        if self.family == MAPPING:
            return f"[{key_text(key)}]"
        return f"[{key}]" if type(key) is int else f".{key}"

    def steps(self) -> list[str]:
        """Returns each child's `step`."""
        if self.family == SEQUENCE and 0 in self.children:
            return [f"[{index}]" for index in self.children]
        return list(map(self.step, self.children))


def has_state_dict(thing: object, loads: bool = False) -> bool:
    """Returns whether an object has `state_dict()`; and with `loads`, whether it has `load_state_dict()` too."""
    if isinstance(thing, type):
        return False
    # Some mappings answer any attribute with an item, or with a KeyError.
    owner = type(thing) if isinstance(thing, Mapping) else thing
    names = ("state_dict", "load_state_dict") if loads else ("state_dict",)
    return all(callable(getattr(owner, name, None)) for name in names)


def registered(node: Any, as_stored: bool) -> registries.Flattened | None:
    """Returns a node flattened by JAX's or torch's registry, or None if neither knows it.

    With `as_stored` a data class counts as not registered, since its own state has all of its fields.
    """
    return None if as_stored and instances.is_data(type(node)) else registries.flatten(node)


def family_of(node: Any, as_stored: bool = False) -> str | None:
    """Returns the family of a container, and None for a leaf."""
    kind = type(node)
    if kind is dict:
        return MAPPING
    if kind is list or kind is tuple:
        return SEQUENCE
    if kind in _COMMON_LEAVES or tensors.is_tensor(node):
        return None
    if kind is registries.Flattened or registered(node, as_stored):
        return REGISTERED
    if isinstance(node, Mapping):
        return MAPPING
    if isinstance(node, (list, tuple, collections.deque)):
        return SEQUENCE
    is_record = dataclasses.is_dataclass(kind) or isinstance(node, _NAMESPACES)
    return RECORD if is_record and not isinstance(node, enum.Enum) else None


def open_container(node: Any, as_stored: bool = False) -> Container | None:
    """Returns the top level of a container, and None for a leaf. See `registered` for `as_stored`."""
    if type(node) is dict:
        return Container(MAPPING, node, {}, dict)
    family = family_of(node, as_stored)
    return _OPENERS[family](node) if family else None


def _open_sequence(node: Any) -> Container:
    kind = type(node)
    if hasattr(node, "_fields") and (state := _state_of(node)):
        fields = dict(zip(node._fields, state.contents, strict=True))
        extras = state.attributes
        return Container(SEQUENCE, fields, extras, lambda new: instances.rebuild(kind, list(new.values()), extras, []))
    children = dict(enumerate(node))
    if isinstance(node, collections.deque):
        keeps_class = kind is collections.deque
        return Container(SEQUENCE, children, {}, lambda new: collections.deque(new.values(), node.maxlen), keeps_class)
    make: type
    if isinstance(node, list):
        make = list
    elif hasattr(node, "n_fields"):  # a structseq, such as the result of torch.topk
        make = kind
    else:
        make = tuple
    return Container(SEQUENCE, children, {}, lambda new: make(list(new.values())), make is kind)


def _open_registered(node: Any) -> Container:
    flattened = registries.flatten(node)
    assert flattened is not None

    def remake(new: Children) -> Any:
        remade = dataclasses.replace(flattened, children=list(new.values()))
        return remade if flattened is node else remade.unflatten()

    return Container(REGISTERED, dict(enumerate(flattened.children)), {}, remake, flattened=flattened)


def _state_of(node: Any) -> instances.InstanceState | None:
    """Returns an instance's state without its caches, which would go stale; or None if it is no data class."""
    try:
        state = instances.take_apart(node, lossless=False)
    except UnsupportedValueError:
        return None
    for name in list(state.attributes):
        if isinstance(getattr(type(node), name, None), functools.cached_property):
            del state.attributes[name]
    return state


def _open_record(node: Any) -> Container:
    names = vars(node) if isinstance(node, _NAMESPACES) else [field.name for field in dataclasses.fields(node)]
    children = {name: getattr(node, name) for name in names if hasattr(node, name)}
    if (state := _state_of(node)) is None:
        return Container(RECORD, children, {}, dict, keeps_class=False)
    extras = {name: item for name, item in state.attributes.items() if name not in children}
    return Container(RECORD, children, extras, lambda new: instances.rebuild(type(node), None, new | extras, []))


def _open_mapping(node: Mapping[Any, Any]) -> Container:
    """Opens a mapping. One that is neither a dict nor a wrapper of one is remade as a plain dict."""
    kind = type(node)
    contents, attributes, mirrored = _state_of(node) or (None, {}, None)
    if contents is not None:
        not_extras = {"default_factory", *(mirrored or ())}
        extras = {name: item for name, item in attributes.items() if name not in not_extras}
        return Container(MAPPING, contents, extras, lambda new: instances.rebuild(kind, new, attributes, mirrored))
    # A wrapper, such as a UserDict, can be remade if one of its attributes is the dict of its items.
    stores = [name for name, item in attributes.items() if isinstance(item, dict) and item.keys() == set(node)]
    if len(stores) != 1:
        return Container(MAPPING, dict(node.items()), {}, dict, keeps_class=False)
    store = _open_mapping(attributes[stores[0]])
    extras = store.extras | {name: item for name, item in attributes.items() if name not in stores}
    return Container(
        MAPPING,
        store.children,
        extras,
        lambda new: instances.rebuild(kind, None, attributes | {stores[0]: store.remake(new)}, []),
    )


_OPENERS = {MAPPING: _open_mapping, SEQUENCE: _open_sequence, RECORD: _open_record, REGISTERED: _open_registered}
