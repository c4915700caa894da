"""Turns the nodes that `columns` writes back into lists. Their parts may be anything."""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, repeat
from typing import Any

import numpy as np

from meshkit.values import dtypes, instances
from meshkit.values.blocks import Placeholder
from meshkit.values.codec.arrays import flat
from meshkit.values.codec.columns import can_be_shared
from meshkit.values.codec.nodes import Node
from meshkit.values.refusals import exactly


def chain(items: list[Any]) -> list[Any]:
    """Empties `items`, which is the whole node, so that each chunk is freed as soon as it has been taken over."""
    whole: list[Any] = []
    items.reverse()
    items.pop()
    while items:
        whole += exactly(list, items.pop())
    return whole


def codes_in(width: int, data: bytes) -> Any:
    return np.frombuffer(exactly(bytes, data), {1: "u1", 2: "<u2", 4: "<u4"}[width])


def _column(column: Any, count: int) -> list[Any]:
    if len(exactly(list, column)) != count:
        raise ValueError("a column has the wrong length")
    return column  # type: ignore[no-any-return]


def _for_each(calls: Iterable[Any]) -> None:
    collections.deque(calls, maxlen=0)


def _mixed(codes: bytes, *columns: list[Any]) -> list[Any]:
    sources = [iter(exactly(list, column)) for column in columns]
    return _column(list(map(next, map(sources.__getitem__, exactly(bytes, codes)))), len(codes))


def _repeats(width: int, codes: bytes, distinct: list[Any]) -> Any:
    if not all(kind is Placeholder or can_be_shared(kind) for kind in set(map(type, exactly(list, distinct)))):
        raise ValueError("only labels may be repeated")
    return np.fromiter(distinct, object, len(distinct)).take(codes_in(width, codes)).tolist()


def _numbers(described: str, data: bytes) -> Any:
    dtype = dtypes.rebuild_plain(flat(described))
    if dtype.kind not in "biufc":
        raise ValueError("a column of numbers has another dtype")
    return np.frombuffer(exactly(bytes, data), dtype)


def _arrays(described: str, shapes: list[Any], data: bytes) -> list[Any]:
    numbers = _numbers(described, data)
    if set(map(type, exactly(list, shapes))) != {tuple} or {type(n) for shape in set(shapes) for n in shape} - {int}:
        raise ValueError("an array has the wrong shape")
    starts = accumulate(map(math.prod, shapes), initial=0)
    offsets = map(numbers.itemsize.__mul__, starts)
    view: Any = np.ndarray
    return list(map(np.ndarray.copy, map(view, shapes, repeat(numbers.dtype), repeat(numbers), offsets)))


def _rows(are_tuples: bool, lengths: bytes, *columns: list[Any]) -> list[Any]:
    rows = zip(*[_column(column, len(exactly(bytes, lengths))) for column in columns], strict=True)
    return list(rows if are_tuples else map(list, rows))


def _cut(lengths: bytes, items: list[Any]) -> Iterator[list[Any]]:
    bounds = list(accumulate(exactly(bytes, lengths), initial=0))
    return map(_column(items, bounds[-1]).__getitem__, map(slice, bounds, bounds[1:]))


def _ragged(are_tuples: bool, lengths: bytes, items: list[Any]) -> list[Any]:
    return list(map(tuple, _cut(lengths, items)) if are_tuples else _cut(lengths, items))


def _records(lengths: bytes, keys: list[Any], *columns: list[Any]) -> list[Any]:
    count, template = len(exactly(bytes, lengths)), dict.fromkeys(_column(keys, len(columns)))
    for column in columns:
        _column(column, count)
    records = list(map(dict.copy, repeat(template, count)))
    for key, column in zip(keys, columns, strict=True):
        _for_each(map(operator.setitem, records, repeat(key), column))
    return records


def _dicts(lengths: bytes, keys: list[Any], values: list[Any]) -> list[Any]:
    return list(map(dict, map(zip, _cut(lengths, keys), _cut(lengths, values))))


def _instances(
    marks: bytes, slots: list[str], kind: Any, contents: list[Any], attributes: list[Any], *columns: list[Any]
) -> list[Any]:
    count, base = len(exactly(bytes, marks)), instances.base_of(kind)
    if base is tuple and set(map(type, _column(contents, count))) == {tuple}:
        if set(map(len, contents)) != {len(kind._fields)}:
            raise ValueError(f"{kind.__qualname__} has other fields here")
        made = list(map(tuple.__new__, repeat(kind), contents))
    elif base is object:
        made = list(map(object.__new__, repeat(kind, count)))
    else:
        raise ValueError(f"{kind.__module__}.{kind.__qualname__} is not a data class, so it is not rebuilt")
    if kind.__dictoffset__:
        _for_each(map(object.__setattr__, made, repeat("__dict__"), _column(attributes, count)))
    for name, column in zip(exactly(list, slots), columns, strict=True):
        _for_each(map(instances.slots_of(kind)[name].__set__, made, _column(column, count)))
    return made


BUILDERS: dict[Node, Callable[..., Any]] = {
    Node.MIXED: _mixed,
    Node.REPEATS: _repeats,
    Node.NUMBERS: lambda described, data: _numbers(described, data).tolist(),
    Node.TEXTS: lambda data: exactly(bytes, data).decode("utf-8", "surrogatepass").split("\0"),
    Node.NUMPY_SCALARS: lambda described, data: list(_numbers(described, data)),
    Node.ARRAYS: _arrays,
    Node.ROWS: _rows,
    Node.RAGGED: _ragged,
    Node.RECORDS: _records,
    Node.DICTS: _dicts,
    Node.INSTANCES: _instances,
}
