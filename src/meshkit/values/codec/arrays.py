"""Writes NumPy's values into a treespec, and rebuilds them from received parts, which may be malformed."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from meshkit.values import blocks, dtypes
from meshkit.values.blocks import Placeholder
from meshkit.values.codec.nodes import NodeType
from meshkit.values.memory import Array
from meshkit.values.refusals import NoSkeletonError, UnsupportedValueError, exactly

if TYPE_CHECKING:
    from meshkit.values.codec.encode import Encoder

# The subclasses of ndarray that have no state of their own.
_VIEWS = {kind.__name__: kind for kind in (np.matrix, np.recarray)}
# A record is never this many times larger than its fields.
_MOST_PADDING = 64
_LONGEST_NAME = 4096
_BOUNDED_TYPES = (type(None), int, float, str, bytes, np.ndarray, np.generic, Placeholder)


def write(encoder: Encoder, value: Any, depth: int) -> None:
    """Writes an array, a NumPy scalar or a dtype."""
    kind = type(value)
    if isinstance(value, np.dtype):
        encoder.parts(NodeType.NUMPY_DTYPE, [dtypes.describe(value), _details(value)], depth)
    elif kind.__name__ == "MaskedArray" and kind is np.ma.MaskedArray:  # np.ma is loaded on first use
        encoder.parts(NodeType.MASKED_ARRAY, [value.data, value.mask, value.fill_value], depth)
    elif kind in _VIEWS.values():
        encoder.parts(NodeType.ARRAY_VIEW, [np.asarray(value)], depth, kind.__name__)
    elif value.dtype.isbuiltin or encoder.to_reduce or not _details(value.dtype):
        _write_bare(encoder, value, depth)
    else:
        encoder.start(NodeType.WITH_DTYPE, 2)
        encoder.sequence([value.dtype], depth, ["dtype"], ".{}")
        _write_bare(encoder, value, depth)


def _write_bare(encoder: Encoder, value: Any, depth: int) -> None:
    """Writes a plain array or a NumPy scalar, without the `_details` of its dtype."""
    kind = type(value)
    dtype = value.dtype
    described = dtypes.describe(dtype)
    if isinstance(value, np.generic):
        if dtype.hasobject or dtype.type is not kind or not kind.__module__.startswith(("numpy", "ml_dtypes")):
            raise UnsupportedValueError(f"a {kind.__name__}")
        encoder.node(NodeType.NUMPY_SCALAR, described, more=1)
        encoder.raw(value.tobytes() if dtype.itemsize else b"")
    elif kind is not np.ndarray and kind is not np.memmap:
        raise UnsupportedValueError(f"a {kind.__module__}.{kind.__qualname__}, which is a subclass of ndarray")
    elif dtype.hasobject and dtype.names:
        encoder.node(NodeType.OBJECT_ARRAY, described, value.shape, more=1)
        encoder.sequence([value[name] for name in dtype.names], depth, dtype.names)
    elif dtype.hasobject:
        encoder.expect(value.size)
        encoder.node(NodeType.OBJECT_ARRAY, described, value.shape, more=1)
        items = value.reshape(-1).tolist()
        if dtype.kind == "T":  # as bytes, since a shared string would cost the receiver a copy each time
            items = [item.encode() if type(item) is str else item for item in items]
        encoder.sequence(items, depth, step=".flat[{}]")
    elif value.ndim:
        encoder.block(blocks.array_block(value))
    else:
        encoder.node(NodeType.ARRAY_0D, described, more=1)
        encoder.raw(value.tobytes())


def _details(dtype: dtypes.DType) -> Any:
    """Returns what a dtype and its members hold beside their layout (metadata, the class `record`), or None."""
    members = [dtype.subdtype[0]] if dtype.subdtype else [dtype[name] for name in dtype.names or ()]
    inner = list(map(_details, members))
    metadata = None if dtype.metadata is None else dict(dtype.metadata)
    has_any = metadata is not None or dtype.type is np.record or any(inner)
    return [metadata, dtype.type is np.record, inner] if has_any else None


def _with_details(dtype: Any, details: Any) -> dtypes.DType:
    """Returns a dtype with the `_details` put back."""
    if details is None:
        return dtype  # type: ignore[no-any-return]
    metadata, is_record, inner = exactly(list, details)
    if dtype.subdtype:
        dtype = np.dtype((_with_details(dtype.subdtype[0], inner[0]), dtype.subdtype[1]))
    elif dtype.names:
        fields = [dtype.fields[name] for name in dtype.names]
        layout: Any = {
            "names": dtype.names,
            "formats": [_with_details(field[0], own) for field, own in zip(fields, inner, strict=True)],
            "offsets": [field[1] for field in fields],
            "titles": [field[2] if len(field) > 2 else None for field in fields],
            "itemsize": dtype.itemsize,
        }
        dtype = np.dtype(layout, align=dtype.isalignedstruct)
    if is_record and dtype.kind == "V":
        dtype = np.dtype((np.record, dtype))
    return dtype if metadata is None else np.dtype(dtype, metadata=exactly(dict, metadata))  # type: ignore[no-any-return]


def bounded(part: Any) -> Any:
    """Returns a received part if it is only as large as it looks, and otherwise raises ValueError.

    NumPy and torch would unroll a `range` of any length.
    """
    if type(part) in (list, tuple):
        for item in part:
            bounded(item)
        return part
    is_allowed = isinstance(part, _BOUNDED_TYPES) or type(part).__module__.startswith("torch")
    if not is_allowed or (type(part) is str and len(part) > _LONGEST_NAME):
        raise ValueError(f"a {type(part).__name__} is out of place")
    return part


def _array_0d(described: Any, data: bytes) -> Array:
    dtype = dtypes.rebuild_plain(bounded(described))
    if len(exactly(bytes, data)) != dtype.itemsize:
        raise ValueError("a scalar has the wrong size")
    return np.ndarray((), dtype, bytearray(data))


def _object_array(described: Any, shape: list[int], items: list[Any]) -> Array:
    """Returns an array whose dtype holds objects. `items` are its elements, or an array for each field."""
    dtype = dtypes.rebuild(bounded(described))
    count = math.prod(map(operator.index, bounded(shape)))
    if dtype.names:
        fields = list(zip(dtype.names, map(_no_placeholder, exactly(list, items)), strict=True))
        if count * dtype.itemsize > _MOST_PADDING * sum(field.nbytes for _, field in fields):
            raise ValueError("a record array has the wrong size")
        array = np.empty(shape, dtype)
        for name, field in fields:
            array[name] = field
        return array
    if count != len(exactly(list, items)) or dtype.kind not in "OT":
        raise ValueError("an object array has the wrong size")
    if dtype.kind == "O":
        return np.fromiter(items, dtype, count).reshape(shape)
    missing = getattr(dtype, "na_object", "")
    return np.array([item.decode() if type(item) is bytes else missing for item in items], dtype).reshape(shape)


def _no_placeholder(array: Any) -> Array:
    """Returns an array that another is to be built around. That cannot be done in a skeleton."""
    if not isinstance(array, np.ndarray):
        raise NoSkeletonError("masked arrays, matrices and record arrays cannot be reduced: pass plain arrays")
    return array


def _with_dtype(wrapped: list[Any], value: Any) -> Any:
    (dtype,) = exactly(list, wrapped)
    if type(value) is Placeholder:
        return value
    if not isinstance(value, (np.ndarray, np.generic)) or not isinstance(dtype, np.dtype) or dtype != value.dtype:
        raise ValueError("an array has the wrong dtype")
    array = np.array(value, dtype) if dtype.hasobject else np.asarray(value).view(dtype)
    return array[()] if isinstance(value, np.generic) else array


def _masked_array(data: Any, mask: Any, fill_value: Any) -> Any:
    return np.ma.MaskedArray(_no_placeholder(data), bounded(mask), fill_value=bounded(fill_value))


# For each kind of node, the function that makes its value from its parts.
BUILDERS: dict[NodeType, Callable[..., Any]] = {
    NodeType.NUMPY_SCALAR: lambda described, data: _array_0d(described, data)[()],
    NodeType.NUMPY_DTYPE: lambda described, details: _with_details(dtypes.rebuild(bounded(described)), details),
    NodeType.ARRAY_0D: _array_0d,
    NodeType.OBJECT_ARRAY: _object_array,
    NodeType.ARRAY_VIEW: lambda name, array: _no_placeholder(array).view(_VIEWS[name]),
    NodeType.MASKED_ARRAY: _masked_array,
    NodeType.WITH_DTYPE: _with_dtype,
}
