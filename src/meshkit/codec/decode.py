"""Rebuilds a value from its outline and blocks. The outline may be any bytes at all."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import msgpack
import numpy as np

from meshkit.codec import classes, dtypes, standard, tensors
from meshkit.codec.blocks import TENSOR, Slot, Spec, allocate
from meshkit.codec.encode import ARRAY_VIEWS, is_one_block
from meshkit.codec.memory import Array, fill
from meshkit.codec.nodes import Node
from meshkit.errors import PayloadError
from meshkit.text import describe_exception, printable

# An element of an object array is a pointer, or a record of a few. Anything near this is no real dtype.
_LARGEST_OBJECT_ITEM = 1 << 12


def decode(outline: bytes | memoryview, slots: Sequence[Slot], allow_pickle: bool, sketch: bool = False) -> Any:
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
        if len(slots) == 1 and type(outline) is bytes and is_one_block(outline):
            return slots[0] if sketch else slots[0].value()
        return msgpack.unpackb(
            outline,
            ext_hook=on_extension,
            list_hook=on_list,
            strict_map_key=False,
            unicode_errors="surrogatepass",
        )
    except MemoryError:
        raise
    except Exception as error:
        reason = printable(str(error)) if type(error) is ValueError else describe_exception(error)
        raise PayloadError(reason) from error


def _array_0d(described: Any, data: bytes) -> Array:
    dtype = dtypes.rebuild_plain(described)
    if len(data) != dtype.itemsize:
        raise ValueError("a scalar has the wrong size")
    array = np.zeros((), dtype)
    fill(array, data)
    return array


def _tensor_0d(dtype: str, data: bytes) -> Any:
    block = allocate(Spec(TENSOR, dtype, len(data), ()))
    fill(block.array, data)
    return block.origin


def _object_array(described: Any, shape: list[int], items: list[Any]) -> Array:
    dtype = dtypes.rebuild(described)
    sound = type(items) is list and all(type(n) is int for n in shape) and len(shape) <= 64
    if not (sound and math.prod(shape) == len(items) and dtype.itemsize <= _LARGEST_OBJECT_ITEM):
        raise ValueError("an object array has the wrong size")
    array = np.empty(len(items), dtype)
    for index, item in enumerate(items):
        array[index] = item
    return array.reshape(shape)


def _whole(array: Any) -> Array:
    if not isinstance(array, np.ndarray):
        raise ValueError("masked arrays, matrices and record arrays cannot be reduced: pass plain arrays")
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
    Node.NUMPY_DTYPE: _Marker(dtypes.rebuild),
    Node.ARRAY_0D: _Marker(_array_0d),
    Node.OBJECT_ARRAY: _Marker(_object_array),
    Node.ARRAY_VIEW: _Marker(lambda name, array: _whole(array).view(ARRAY_VIEWS[name])),
    Node.MASKED_ARRAY: _Marker(
        lambda data, mask, filler: np.ma.MaskedArray(_whole(data), _whole(np.asarray(mask)), fill_value=filler)
    ),
    Node.TENSOR_0D: _Marker(_tensor_0d),
    Node.TORCH: _Marker(tensors.put_together),
}
