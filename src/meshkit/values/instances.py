"""Takes apart and rebuilds instances of *data classes*: dataclasses, named tuples, enums, namespaces and mappings.

A receiver runs no constructor or `__setstate__`. It checks that the class is of such a kind, and sets the instance's
state directly.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import enum
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from meshkit.process import interrupts
from meshkit.text import with_article
from meshkit.values.refusals import UnsupportedValueError, exactly

# Py_TPFLAGS_HEAPTYPE and Py_TPFLAGS_IMMUTABLETYPE, of CPython's stable ABI.
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_BASES: tuple[type, ...] = (
    collections.OrderedDict,
    collections.defaultdict,
    dict,
    tuple,
    types.SimpleNamespace,
    object,
)
# A fast tokenizer's handle on its Rust side. A BatchEncoding is whole without it, as a slow tokenizer's is.
_NATIVE_CACHES = {"BatchEncoding": "_encodings"}


def is_python_class(kind: type) -> bool:
    """Returns whether a class was made by a `class` statement or the like, and so adds no state of its own in C."""
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def base_of(kind: type) -> type | None:
    """Returns the built-in type that holds the state of a data class, or None for an enum or any other class."""
    holds_data = (
        dataclasses.is_dataclass(kind)
        or issubclass(kind, (Mapping, types.SimpleNamespace, argparse.Namespace))
        or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    )
    native = next(base for base in kind.__mro__ if not is_python_class(base))
    return native if holds_data and native in _BASES and not issubclass(kind, enum.Enum) else None


def is_data(kind: type) -> bool:
    return issubclass(kind, enum.Enum) or base_of(kind) is not None


def slots_of(kind: type) -> dict[str, Any]:
    """Returns the descriptors of a class's `__slots__`, by name. A subclass's slot hides a base's of the same name."""
    return {
        name: member
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base) or base is collections.defaultdict
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


class InstanceState(NamedTuple):
    """All that an instance of a data class holds."""

    # The items of a mapping or a named tuple, or what identifies an enum's member. Otherwise None.
    contents: Any
    attributes: dict[str, Any]
    # The keys whose items are attributes too, as a ModelOutput's are. None for a dict that is its own `__dict__`.
    mirrored: list[str] | None


def _attributes_of(value: Any) -> dict[str, Any]:
    attributes = dict(vars(value)) if type(value).__dictoffset__ else {}
    attributes.pop("__orig_class__", None)  # typing's note on an instance of a generic class
    for name, slot in slots_of(type(value)).items():
        with interrupts.suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    return attributes


def take_apart(value: Any, lossless: bool) -> InstanceState:
    """Returns the state of a data class's instance. Unless it is to be `lossless`, a native cache is left out."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return InstanceState(value.value if isinstance(value, enum.Flag) else value.name, {}, [])
    base = base_of(kind)
    if base is None:
        raise UnsupportedValueError(with_article(f"{kind.__module__}.{kind.__qualname__}".replace("builtins.", "")))
    attributes = _attributes_of(value)
    cache = _NATIVE_CACHES.get(kind.__name__)
    if cache in attributes and not lossless:
        attributes[cache] = None
    if not issubclass(base, dict):
        return InstanceState(list(tuple.__iter__(value)) if base is tuple else None, attributes, [])
    contents = dict(base.items(value))
    mirrored = [name for name, item in attributes.items() if name in contents and contents[name] is item]
    if kind.__dictoffset__ and vars(value) is value:
        return InstanceState(contents, {name: item for name, item in attributes.items() if name not in mirrored}, None)
    return InstanceState(contents, attributes | dict.fromkeys(mirrored), mirrored)


def rebuild(kind: type, contents: Any, attributes: dict[str, Any], mirrored: list[str] | None) -> Any:
    """Returns a new instance with the state that `take_apart` has given. That state may have come from a peer."""
    if issubclass(kind, enum.Enum):
        return kind(exactly(int, contents)) if issubclass(kind, enum.Flag) else kind.__members__[contents]
    base: Any = base_of(kind)
    if base is None:
        raise ValueError(f"{kind.__module__}.{kind.__qualname__} is not a data class, so it is not rebuilt")
    if base is tuple:
        if type(contents) is not list or len(contents) != len(kind._fields):  # type: ignore[attr-defined]
            raise ValueError(f"{kind.__qualname__} has other fields here")
        instance: Any = tuple.__new__(kind, contents)  # type: ignore[type-var]
    else:
        instance = base.__new__(kind)
    _set_state(instance, base, contents, attributes, mirrored)
    return instance


def overwrite(instance: Any, model: Any) -> None:
    """Gives an instance of a data class the state of `model`, which has the same class. Tuples cannot be changed."""
    base: Any = base_of(type(instance))
    state = take_apart(model, lossless=True)
    if issubclass(base, dict):
        base.clear(instance)
    if type(instance).__dictoffset__:
        vars(instance).clear()
    _set_state(instance, base, *state)


def _set_state(instance: Any, base: Any, contents: Any, attributes: dict[str, Any], mirrored: list[str] | None) -> None:
    """Fills an empty instance with the fields of an `InstanceState`, without a call of its class's methods."""
    if issubclass(base, dict):
        for key, item in exactly(dict, contents).items():
            base.__setitem__(instance, key, item)
    if mirrored is None:
        object.__setattr__(instance, "__dict__", instance)
    elif type(mirrored) is not list:
        raise ValueError("an instance is malformed")
    slots = slots_of(type(instance))
    attributes = exactly(dict, attributes) | {name: contents[name] for name in mirrored or ()}
    for name, item in attributes.items():
        if name in slots:
            slots[name].__set__(instance, item)
        else:
            object.__getattribute__(instance, "__dict__")[name] = item
