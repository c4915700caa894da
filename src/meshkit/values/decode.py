"""Rebuilds a value from its treespec and blocks. The treespec may be any bytes at all."""

from __future__ import annotations

import math
import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import msgpack
import numpy as np

from meshkit.errors import PayloadError
from meshkit.text import describe_exception, printable
from meshkit.values import classes, dtypes, standard, tensors
from meshkit.values.blocks import TENSOR, Slot, Spec, allocate
from meshkit.values.encode import ARRAY_VIEWS, is_one_block
from meshkit.values.memory import Array, fill
from meshkit.values.nodes import Node, NoSketchError

# A record is never this many times larger than its fields.
_MOST_PADDING = 64


def decode(treespec: bytes | memoryview, slots: Sequence[Slot], allow_pickle: bool, sketch: bool = False) -> Any:
    """A `sketch` has the slots themselves in place of their values, so it needs none of their memory."""

    def on_extension(code: int, data: bytes) -> Any:
        if code == Node.BLOCK:
            slot = slots[int.from_bytes(data, "little")]
            return slot if sketch else slot.value()
        if code == Node.BIG_INT:
            return int.from_bytes(data, "little", signed=True)
        return _MARKERS[code]

    def on_list(items: list[Any]) -> Any:
        if not items or type(items[0]) is not _Marker:
            return items
        if items[0] is _MARKERS[Node.PICKLE] and not allow_pickle:
            raise ValueError("it holds a pickle, and allow_pickle is off on this rank")
        return items[0].build(*items[1:])

    try:
        if len(slots) == 1 and type(treespec) is bytes and is_one_block(treespec):
            return slots[0] if sketch else slots[0].value()
        return msgpack.unpackb(
            treespec,
            ext_hook=on_extension,
            list_hook=on_list,
            strict_map_key=False,
            unicode_errors="surrogatepass",
        )
    except MemoryError:
        raise
    except Exception as error:
        reason = printable(str(error)) if type(error) in (ValueError, NoSketchError) else describe_exception(error)
        raise PayloadError(reason) from error


def _flat(part: Any) -> Any:
    """Lets through only what is as large as it looks. NumPy and torch would unroll a `range` of any length."""
    if type(part) is list:
        for item in part:
            _flat(item)
    elif not (
        isinstance(part, (type(None), int, float, str, bytes, np.ndarray, np.generic, Slot))
        or type(part).__module__.startswith("torch")
    ):
        raise ValueError(f"a {type(part).__name__} is out of place")
    return part


def _array_0d(described: Any, data: bytes) -> Array:
    dtype = dtypes.rebuild_plain(_flat(described))
    if type(data) is not bytes or len(data) != dtype.itemsize:
        raise ValueError("a scalar has the wrong size")
    return np.ndarray((), dtype, bytearray(data))


def _tensor_0d(dtype: str, data: bytes) -> Any:
    block = allocate(Spec(TENSOR, dtype, len(_flat(data)), ()))
    fill(block.array, data)
    return block.origin


def _object_array(described: Any, shape: list[int], items: list[Any]) -> Array:
    """`items` are the elements, or for a structured dtype, an array for each field."""
    dtype, count = dtypes.rebuild(_flat(described)), math.prod(map(operator.index, _flat(shape)))
    if dtype.names:
        columns = list(zip(dtype.names, map(_whole, _flat(items)), strict=True))
        if count * dtype.itemsize > _MOST_PADDING * sum(column.nbytes for _, column in columns):
            raise ValueError("a record array has the wrong size")
        array = np.empty(shape, dtype)
        for name, column in columns:
            array[name] = column
        return array
    if type(items) is not list or count != len(items) or dtype.kind not in "OT":
        raise ValueError("an object array has the wrong size")
    array = np.empty(count, dtype)
    for index, item in enumerate(items if dtype.kind == "O" else _flat(items)):
        array[index] = item
    return array.reshape(shape)


def _whole(array: Any) -> Array:
    if not isinstance(array, np.ndarray):
        raise NoSketchError("masked arrays, matrices and record arrays cannot be reduced: pass plain arrays")
    return array


def _dict(keys: list[Any], values: list[Any]) -> dict[Any, Any]:
    if type(keys) is not list or type(values) is not list:
        raise ValueError("a dict has the wrong form")
    return dict(zip(keys, values, strict=True))


class _Marker:
    def __init__(self, build: Callable[..., Any]) -> None:
        self.build = build


_MARKERS: dict[int, _Marker] = {
    Node.TUPLE: _Marker(lambda *items: items),
    Node.DICT: _Marker(_dict),
    Node.STANDARD: _Marker(lambda name, *parts: standard.BY_NAME[name].rebuild(*parts)),
    Node.INSTANCE: _Marker(lambda module, name, *state: classes.rebuild(classes.find(module, name), *state)),
    Node.CLASS: _Marker(classes.find),
    Node.PICKLE: _Marker(pickle.loads),
    Node.NUMPY_SCALAR: _Marker(lambda described, data: _array_0d(described, data)[()]),
    Node.NUMPY_DTYPE: _Marker(lambda described: dtypes.rebuild(_flat(described))),
    Node.ARRAY_0D: _Marker(_array_0d),
    Node.OBJECT_ARRAY: _Marker(_object_array),
    Node.ARRAY_VIEW: _Marker(lambda name, array: _whole(array).view(ARRAY_VIEWS[name])),
    Node.MASKED_ARRAY: _Marker(
        lambda data, mask, filler: np.ma.MaskedArray(_whole(data), _flat(mask), fill_value=_flat(filler))
    ),
    Node.TENSOR_0D: _Marker(_tensor_0d),
    Node.TORCH: _Marker(lambda *parts: tensors.put_together(*map(_flat, parts))),
}
