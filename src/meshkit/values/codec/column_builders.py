"""Turns the nodes that `columns` writes back into lists. Their parts have been received, and may be malformed.

The loops over items are written with `map` and the like, so that they run in C.
"""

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
from meshkit.values.codec.arrays import bounded
from meshkit.values.codec.columns import can_be_shared
from meshkit.values.codec.nodes import NodeType
from meshkit.values.refusals import exactly


def chain(items: list[Any]) -> list[Any]:
    """Returns the chunks of a CHAIN node as one list.

    `items` is the whole node. It is emptied on the way, so that each chunk is freed as soon as it has been taken over.
    """
    whole: list[Any] = []
    items.reverse()
    items.pop()  # the marker
    while items:
        whole += exactly(list, items.pop())
    return whole


def codes_in(width: int, data: bytes) -> Any:
    """Returns an array of the unsigned integers of `width` bytes that are in `data`."""
    return np.frombuffer(exactly(bytes, data), {1: "u1", 2: "<u2", 4: "<u4"}[width])


def _of_length(column: Any, count: int) -> list[Any]:
    if len(exactly(list, column)) != count:
        raise ValueError("a column has the wrong length")
    return column  # type: ignore[no-any-return]


def _for_each(calls: Iterable[Any]) -> None:
    """Runs a lazy `map` to its end, for its effects."""
    collections.deque(calls, maxlen=0)


def _mixed(codes: bytes, *columns: list[Any]) -> list[Any]:
    """Merges columns into one list. Each code says from which column the next item comes."""
    sources = [iter(exactly(list, column)) for column in columns]
    return _of_length(list(map(next, map(sources.__getitem__, exactly(bytes, codes)))), len(codes))


def _repeats(width: int, codes: bytes, distinct: list[Any]) -> Any:
    """Returns a list that has, for each code, that one of the distinct objects."""
    if not all(kind is Placeholder or can_be_shared(kind) for kind in set(map(type, exactly(list, distinct)))):
        raise ValueError("only labels may be repeated")
    return np.fromiter(distinct, object, len(distinct)).take(codes_in(width, codes)).tolist()


def _numbers(described: str, data: bytes) -> Any:
    dtype = dtypes.rebuild_plain(bounded(described))
    if dtype.kind not in "biufc":
        raise ValueError("a column of numbers has another dtype")
    return np.frombuffer(exactly(bytes, data), dtype)


def _arrays(described: str, shapes: list[Any], data: bytes) -> list[Any]:
    """Returns small arrays of one dtype, from their shapes and their bytes end to end."""
    numbers = _numbers(described, data)
    if set(map(type, exactly(list, shapes))) != {tuple} or {type(n) for shape in set(shapes) for n in shape} - {int}:
        raise ValueError("an array has the wrong shape")
    starts = accumulate(map(math.prod, shapes), initial=0)
    offsets = map(numbers.itemsize.__mul__, starts)
    view: Any = np.ndarray
    return list(map(np.ndarray.copy, map(view, shapes, repeat(numbers.dtype), repeat(numbers), offsets)))


def _rows(are_tuples: bool, lengths: bytes, *columns: list[Any]) -> list[Any]:
    """Returns tuples or lists of one length, from a column for each index."""
    rows = zip(*[_of_length(column, len(exactly(bytes, lengths))) for column in columns], strict=True)
    return list(rows if are_tuples else map(list, rows))


def _split(lengths: bytes, items: list[Any]) -> Iterator[list[Any]]:
    """Yields consecutive slices of `items` that have the given lengths."""
    bounds = list(accumulate(exactly(bytes, lengths), initial=0))
    return map(_of_length(items, bounds[-1]).__getitem__, map(slice, bounds, bounds[1:]))


def _ragged(are_tuples: bool, lengths: bytes, items: list[Any]) -> list[Any]:
    """Returns tuples or lists of several lengths, from one column of all their items."""
    return list(map(tuple, _split(lengths, items)) if are_tuples else _split(lengths, items))


def _records(lengths: bytes, keys: list[Any], *columns: list[Any]) -> list[Any]:
    """Returns dicts that have the same keys, from a column for each key."""
    count = len(exactly(bytes, lengths))
    template = dict.fromkeys(_of_length(keys, len(columns)))
    for column in columns:
        _of_length(column, count)
    records = list(map(dict.copy, repeat(template, count)))
    for key, column in zip(keys, columns, strict=True):
        _for_each(map(operator.setitem, records, repeat(key), column))
    return records


def _dicts(lengths: bytes, keys: list[Any], values: list[Any]) -> list[Any]:
    """Returns dicts that have different keys, from one column of all their keys and one of all their values."""
    return list(map(dict, map(zip, _split(lengths, keys), _split(lengths, values))))


def _instances(
    marks: bytes, slots: list[str], kind: Any, contents: list[Any], attributes: list[Any], *columns: list[Any]
) -> list[Any]:
    """Returns instances of one data class, from columns of their items, their `__dict__`s and each slot.

    `marks` has one byte for each instance, so that their number is bounded by the size of the payload.
    """
    count = len(exactly(bytes, marks))
    base = instances.base_of(kind)
    if base is tuple and set(map(type, _of_length(contents, count))) == {tuple}:
        if set(map(len, contents)) != {len(kind._fields)}:
            raise ValueError(f"{kind.__qualname__} has other fields here")
        made = list(map(tuple.__new__, repeat(kind), contents))
    elif base is object:
        made = list(map(object.__new__, repeat(kind, count)))
    else:
        raise ValueError(f"{kind.__module__}.{kind.__qualname__} is not a data class, so it is not rebuilt")
    if kind.__dictoffset__:
        _for_each(map(object.__setattr__, made, repeat("__dict__"), _of_length(attributes, count)))
    for name, column in zip(exactly(list, slots), columns, strict=True):
        _for_each(map(instances.slots_of(kind)[name].__set__, made, _of_length(column, count)))
    return made


# For each kind of node, the function that makes its list from its parts.
BUILDERS: dict[NodeType, Callable[..., Any]] = {
    NodeType.MIXED: _mixed,
    NodeType.REPEATS: _repeats,
    NodeType.NUMBERS: lambda described, data: _numbers(described, data).tolist(),
    NodeType.TEXTS: lambda data: exactly(bytes, data).decode("utf-8", "surrogatepass").split("\0"),
    NodeType.NUMPY_SCALARS: lambda described, data: list(_numbers(described, data)),
    NodeType.ARRAYS: _arrays,
    NodeType.ROWS: _rows,
    NodeType.RAGGED: _ragged,
    NodeType.RECORDS: _records,
    NodeType.DICTS: _dicts,
    NodeType.INSTANCES: _instances,
}
