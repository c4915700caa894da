"""Makes a container like a given one, with other children. The given one may be the caller's, and never changes."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Mapping, MutableMapping
from typing import Any

from meshkit.codec import classes
from meshkit.codec.nodes import UnsupportedError


def extra_attributes(node: Any) -> dict[str, Any]:
    """What a mapping holds beside its items, or a dataclass beside its fields. Caches do not count."""
    if type(node) is dict:
        return {}
    attributes = classes.attributes_of(node)
    if isinstance(node, Mapping):
        known = {name for name, item in attributes.items() if name in node and node[name] is item}
    else:
        known = {field.name for field in dataclasses.fields(node)}
    known.update(_caches(node))
    return {name: item for name, item in attributes.items() if name not in known and not str(name).startswith("__")}


def _caches(node: Any) -> list[str]:
    names = (name for name in classes.attributes_of(node) if isinstance(name, str))
    return [name for name in names if isinstance(getattr(type(node), name, None), functools.cached_property)]


def sequence_like(model: Any, items: list[Any]) -> Any:
    if isinstance(model, list):
        return items
    if hasattr(model, "_fields"):
        return type(model)._make(items)
    return type(model)(items) if hasattr(model, "n_fields") else tuple(items)  # such as what torch.topk returns


def record_like(model: Any, fields: dict[str, Any]) -> Any:
    result = copy.copy(model)
    for name, item in fields.items():
        object.__setattr__(result, name, item)
    return _without_caches(result)


def mapping_like(model: Any, items: dict[Any, Any]) -> Any:
    """A plain dict stands in for a mapping that cannot be written to or copied."""
    if type(model) is dict or not isinstance(model, MutableMapping):
        return items
    try:
        if isinstance(model, dict):
            _, attributes, mirrored = classes.take_apart(model, lossless=True)
            return _without_caches(classes.rebuild(type(model), items, attributes, mirrored))
        result = _unshared(model, {})
    except UnsupportedError:
        return items
    for key, item in items.items():
        result[key] = item
    return _without_caches(result)


def _unshared(node: Any, seen: dict[int, Any]) -> Any:
    """Copies the containers in which a mapping may keep its items, which `copy.copy` would share."""
    if not isinstance(node, (list, MutableMapping)):
        return node
    if id(node) not in seen:
        seen[id(node)] = node  # what leads back to it is a parent, and no store
        if isinstance(node, (list, dict)):
            result = copy.copy(node)
            for key, item in node.items() if isinstance(node, dict) else enumerate(node):
                result[key] = _unshared(item, seen)
        else:
            attributes = classes.take_apart(node, lossless=True).attributes
            copies = {name: _unshared(item, seen) for name, item in attributes.items()}
            result = classes.rebuild(type(node), None, copies, [])
        seen[id(node)] = result
    return seen[id(node)]


def _without_caches(result: Any) -> Any:
    for name in _caches(result):
        del vars(result)[name]
    return result
