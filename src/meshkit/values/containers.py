"""Opens a container into its children, and makes one like it around others.

It works on the state that the codec sees. So a class's own methods never run on a result, and the model, which may
be the caller's, never changes.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from meshkit.values import instances, registries
from meshkit.values.nodes import UnsupportedError

Children = dict[Any, Any]


class Container(NamedTuple):
    # By key, index or field.
    children: Children
    # The attributes that a remade one keeps as they are.
    extras: dict[str, Any]
    remake: Callable[[Children], Any]
    # For a registered pytree.
    flattened: registries.Flattened | None = None


def open_container(node: Any) -> Container:
    """A plain dict, list or tuple stands in for a container that cannot be remade."""
    if type(node) is dict:
        return Container(node, {}, dict)
    if flattened := registries.flatten(node):
        return _open_registered(flattened, stays_flat=flattened is node)
    if isinstance(node, Mapping):
        return _open_mapping(node)
    if not isinstance(node, (list, tuple)):
        return _open_record(node)
    kind, children = type(node), dict(enumerate(node))
    if hasattr(node, "_fields") and (state := _state_of(node)):
        attributes, children = state.attributes, dict(zip(node._fields, state.contents, strict=True))
        return Container(children, attributes, lambda new: instances.rebuild(kind, list(new.values()), attributes, []))
    # What torch.topk and the like return has `n_fields`.
    make = list if isinstance(node, list) else kind if hasattr(node, "n_fields") else tuple
    return Container(children, {}, lambda new: make(list(new.values())))


def _open_registered(flattened: registries.Flattened, stays_flat: bool) -> Container:
    def remake(new: Children) -> Any:
        remade = dataclasses.replace(flattened, children=list(new.values()))
        return remade if stays_flat else remade.unflatten()

    return Container(dict(enumerate(flattened.children)), {}, remake, flattened)


def _state_of(node: Any) -> instances.State | None:
    """Without caches, which would be stale."""
    try:
        state = instances.take_apart(node, lossless=False)
    except UnsupportedError:
        return None
    for name in list(state.attributes):
        if isinstance(getattr(type(node), name, None), functools.cached_property):
            del state.attributes[name]
    return state


def _open_record(node: Any) -> Container:
    names = [field.name for field in dataclasses.fields(node)]
    children = {name: getattr(node, name) for name in names if hasattr(node, name)}
    if (state := _state_of(node)) is None:
        return Container(children, {}, dict)
    extras = {name: item for name, item in state.attributes.items() if name not in children}
    return Container(children, extras, lambda new: instances.rebuild(type(node), None, new | extras, []))


def _open_mapping(node: Mapping[Any, Any]) -> Container:
    kind = type(node)
    contents, attributes, mirrored = _state_of(node) or (None, {}, None)
    if contents is not None:
        settled = {"default_factory", *(mirrored or ())}
        extras = {name: item for name, item in attributes.items() if name not in settled}
        return Container(contents, extras, lambda new: instances.rebuild(kind, new, attributes, mirrored))
    # A wrapper, such as a UserDict, can be remade if one of its attributes is the dict of its items.
    stores = [name for name, item in attributes.items() if isinstance(item, dict) and item.keys() == set(node)]
    if len(stores) != 1:
        return Container(dict(node.items()), {}, dict)
    store = open_container(attributes[stores[0]])
    extras = store.extras | {name: item for name, item in attributes.items() if name not in stores}
    return Container(
        store.children,
        extras,
        lambda new: instances.rebuild(kind, None, attributes | {stores[0]: store.remake(new)}, []),
    )
