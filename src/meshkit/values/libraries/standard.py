"""A table of the standard library's value and container types, with a `Recipe` for each."""

from __future__ import annotations

import array
import collections
import datetime
import decimal
import fractions
import ipaddress
import os
import pathlib
import types
import uuid
import zoneinfo
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from meshkit.values.refusals import UnsupportedValueError, exactly


class Recipe(NamedTuple):
    """How to take a value apart into parts that the codec can write, and how to rebuild it from those."""

    take_apart: Callable[[Any], Sequence[Any]]
    rebuild: Callable[..., Any]


def _by_fields(kind: Callable[..., Any], *names: str) -> Recipe:
    return Recipe(lambda value: [getattr(value, name) for name in names], kind)


def _by_text(kind: Callable[[str], Any]) -> Recipe:
    """Returns a recipe that goes by `str()`.

    The text travels as bytes. A string could be shared, and would then cost the receiver a copy for each use.
    """
    return Recipe(
        lambda value: [str(value).encode("utf-8", "surrogatepass")],
        lambda text: kind(exactly(bytes, text).decode("utf-8", "surrogatepass")),
    )


def _by_items(kind: Callable[[Any], Any]) -> Recipe:
    return Recipe(lambda value: [list(value)], lambda items: kind(exactly(list, items)))


def _by_dict(kind: Callable[[Any], Any]) -> Recipe:
    return Recipe(lambda value: [dict(value.items())], lambda items: kind(exactly(dict, items)))


def _with_fold(kind: Callable[..., Any], *names: str) -> Recipe:
    """Returns the recipe for `time` or `datetime`, whose `fold` is a keyword argument."""
    fields = _by_fields(kind, "fold", *names, "hour", "minute", "second", "microsecond", "tzinfo")
    return Recipe(fields.take_apart, lambda fold, *rest: kind(*rest, fold=fold))


def _zone_key(zone: zoneinfo.ZoneInfo) -> list[str]:
    if zone.key is None:
        raise UnsupportedValueError("a ZoneInfo that was read from a file")
    return [zone.key]


def _rebuild_memoryview(data: bytes, layout: Any, shape: list[int]) -> memoryview:
    view = memoryview(bytearray(exactly(bytes, data)))
    return view.cast(layout, shape) if data else view


def _take_defaultdict_apart(value: collections.defaultdict[Any, Any]) -> list[Any]:
    if not isinstance(value.default_factory, (type, type(None))):
        raise UnsupportedValueError("a defaultdict whose default_factory is not a class, such as int or list")
    return [value.default_factory, dict(value)]


def _rebuild_defaultdict(factory: Any, items: dict[Any, Any]) -> collections.defaultdict[Any, Any]:
    return collections.defaultdict(factory, exactly(dict, items))


_PATHS: list[Any] = [pathlib.PurePosixPath, pathlib.PureWindowsPath, type(pathlib.Path(os.curdir))]
_ADDRESSES = [
    getattr(ipaddress, f"IPv{version}{kind}") for version in (4, 6) for kind in ("Address", "Network", "Interface")
]

RECIPES: dict[type, Recipe] = {
    set: _by_items(set),
    frozenset: _by_items(frozenset),
    complex: Recipe(lambda value: [value.real, value.imag], lambda real, imag: complex(exactly(float, real), imag)),
    range: _by_fields(range, "start", "stop", "step"),
    slice: _by_fields(slice, "start", "stop", "step"),
    type(...): Recipe(lambda _: [], lambda: ...),
    memoryview: Recipe(lambda view: [view.tobytes(), view.format, list(view.shape)], _rebuild_memoryview),
    array.array: Recipe(
        lambda value: [value.typecode, value.tobytes()],
        lambda code, data: array.array(code, exactly(bytes, data)),
    ),
    collections.OrderedDict: _by_dict(collections.OrderedDict),
    collections.Counter: _by_dict(collections.Counter),
    collections.defaultdict: Recipe(_take_defaultdict_apart, _rebuild_defaultdict),
    collections.deque: Recipe(
        lambda value: [list(value), value.maxlen],
        lambda items, maxlen: collections.deque(exactly(list, items), maxlen),
    ),
    collections.UserList: Recipe(lambda value: [value.data], lambda items: collections.UserList(exactly(list, items))),
    collections.UserString: _by_text(collections.UserString),
    types.MappingProxyType: _by_dict(types.MappingProxyType),
    datetime.date: _by_fields(datetime.date, "year", "month", "day"),
    datetime.time: _with_fold(datetime.time),
    datetime.datetime: _with_fold(datetime.datetime, "year", "month", "day"),
    datetime.timedelta: _by_fields(datetime.timedelta, "days", "seconds", "microseconds"),
    datetime.timezone: Recipe(lambda zone: zone.__getinitargs__(), datetime.timezone),
    zoneinfo.ZoneInfo: Recipe(_zone_key, zoneinfo.ZoneInfo),
    decimal.Decimal: _by_text(decimal.Decimal),
    fractions.Fraction: Recipe(
        lambda value: [value.numerator, value.denominator],
        lambda top, bottom: fractions.Fraction(exactly(int, top), exactly(int, bottom)),
    ),
    uuid.UUID: Recipe(
        lambda value: [value.bytes, value.is_safe.value],
        lambda data, is_safe: uuid.UUID(bytes=exactly(bytes, data), is_safe=uuid.SafeUUID(is_safe)),
    ),
    **{kind: _by_text(kind) for kind in _PATHS + _ADDRESSES},
}
BY_NAME = {kind.__name__: recipe for kind, recipe in RECIPES.items()}
# The attributes that these have anyway. Pickle keeps any others, as on the state_dict of a torch module.
_OWN_ATTRIBUTES: dict[type, set[str]] = {
    collections.OrderedDict: set(),
    collections.UserList: {"data"},
    collections.UserString: {"data"},
}


def recipe_for(value: Any) -> Recipe | None:
    """Returns the recipe for a value's exact type. Returns None if there is none, or it would lose an attribute."""
    kind = type(value)
    if kind in _OWN_ATTRIBUTES and vars(value).keys() != _OWN_ATTRIBUTES[kind]:
        return None
    return RECIPES.get(kind)
