"""The adapter for pyarrow's tables, arrays, scalars and schemas. Each travels as a stream in Arrow's IPC format."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from meshkit.process import interrupts
from meshkit.values.refusals import UnsupportedValueError, exactly

_WITH_ROWS = (pa.Table, pa.RecordBatch, pa.ChunkedArray, pa.Array)
# From Message.fbs: the fields of a Message, of a DictionaryBatch and of a RecordBatch; and two types of header.
_HEADER_TYPE, _HEADER, _CUSTOM_METADATA = 1, 2, 4
_DICTIONARY_DATA = 1
_COMPRESSION = 3
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3


def least_size(value: Any) -> int:
    return int(value.nbytes) // 2 if isinstance(value, _WITH_ROWS) else 0  # chunks may share a dictionary


def take_apart(value: Any) -> tuple[Any, ...]:
    if isinstance(value, (pa.Table, pa.RecordBatch)):
        name, table = type(value).__name__, value
    elif isinstance(value, pa.ChunkedArray):
        name, table = "ChunkedArray", pa.table([value], [""])
    elif isinstance(value, pa.Array):
        name, table = "Array", pa.record_batch([value], [""])
    elif isinstance(value, pa.Scalar):
        name, table = "Scalar", pa.record_batch([pa.repeat(value, 1)], [""])
    elif isinstance(value, pa.Schema):
        name, table = "Schema", pa.Table.from_batches([], value)
    else:
        raise UnsupportedValueError(f"a pyarrow {type(value).__name__}")
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return name, _extension_types(table.schema), np.frombuffer(sink.getvalue(), np.uint8)


def comparable(value: Any) -> dict[str, Any] | None:
    """Returns by step of a path parts that are the same for the same rows, however those are chunked or sliced."""
    if not isinstance(value, _WITH_ROWS):
        return None
    if not hasattr(value, "schema"):
        return {" (its rows)": _compact(value)}
    columns = {f" (column {index}, {field.name!r})": value.column(index) for index, field in enumerate(value.schema)}
    return {".schema": value.schema, **{step: _compact(column) for step, column in columns.items()}}


def _compact(column: Any) -> Any:
    """Returns a column's IPC stream, without whatever lies outside its slice, and in one chunk."""
    with interrupts.suppress(NotImplementedError):  # for a few types, whose layout then counts
        column = column.take(np.arange(len(column)))
    return take_apart(column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column)[-1]


def _extension_types(schema: Any) -> int:
    """Returns how many extension types a schema has. A reader drops those that it does not know, in silence."""
    return sum(str(kind).count("extension<") for kind in schema.types)


def _is_compressed(metadata: bytes) -> bool:
    """Returns whether an IPC message may be compressed. pyarrow would tell only by expanding it.

    It reads the message's header, which is a FlatBuffer that Arrow's Message.fbs defines.
    """

    def number(code: str, position: int) -> int:
        return int(struct.unpack_from(code, metadata, position)[0])

    def field(table: int, index: int) -> int:
        """Returns the position of a table's field, or 0 if it is absent."""
        fields = table - number("<i", table)
        entry = 4 + 2 * index
        offset = number("<H", fields + entry) if entry < number("<H", fields) else 0
        return table + offset if offset else 0

    def follow(position: int) -> int:
        return position + number("<I", position)

    message = follow(0)
    if field(message, _CUSTOM_METADATA):  # where the format's version 4 names its codec
        return True
    kind = number("B", field(message, _HEADER_TYPE))
    if kind not in (_DICTIONARY_BATCH, _RECORD_BATCH):
        return False
    batch = follow(field(message, _HEADER))
    if kind == _DICTIONARY_BATCH:
        batch = follow(field(batch, _DICTIONARY_DATA))
    return bool(field(batch, _COMPRESSION))


def put_together(name: str, extension_types: int, stream: Any) -> Any:
    if int(pa.__version__.partition(".")[0]) < 15:
        raise ValueError("old releases of pyarrow run a sender's code as they read. Upgrade it to 15 or later")
    memory = pa.py_buffer(exactly(np.ndarray, stream))
    if any(_is_compressed(message.metadata.to_pybytes()) for message in pa.ipc.MessageReader.open_stream(memory)):
        raise ValueError("its Arrow data is compressed, and could expand past max_payload_size. meshkit sends none")
    reader = pa.ipc.open_stream(memory)
    if _extension_types(reader.schema) != extension_types:
        raise ValueError("it has an Arrow extension type that is not registered here: register it on every rank")
    batches = list(reader)
    for batch in batches:
        batch.validate(full=True)
    table = pa.Table.from_batches(batches, reader.schema)
    match name:
        case "Table":
            return table
        case "RecordBatch":
            return batches[0]
        case "ChunkedArray":
            return table.column(0)
        case "Array":
            return batches[0].column(0)
        case "Scalar":
            return batches[0].column(0)[0]
        case "Schema":
            return table.schema
    raise ValueError("no such pyarrow value")


def has_rows(value: Any) -> bool:
    return isinstance(value, _WITH_ROWS)


def describe_shard(value: Any) -> str:
    if isinstance(value, (pa.Table, pa.RecordBatch)):
        fields = [f"{field.name!r}: {field.type}{'' if field.nullable else ' not null'}" for field in value.schema]
        return f"a {type(value).__name__} with the columns {', '.join(fields)}"
    return f"{'a ChunkedArray' if isinstance(value, pa.ChunkedArray) else 'an Array'} of {value.type}"


def concatenate(values: Sequence[Any]) -> Any:
    first = values[0]
    if isinstance(first, pa.Table):
        return pa.concat_tables(values)
    if isinstance(first, pa.RecordBatch):
        columns = [pa.concat_arrays(parts) for parts in zip(*(batch.columns for batch in values), strict=True)]
        return pa.RecordBatch.from_arrays(columns, schema=first.schema)
    if isinstance(first, pa.ChunkedArray):
        return pa.chunked_array([chunk for value in values for chunk in value.chunks], first.type)
    return pa.concat_arrays(values)


def take(value: Any, rows: Any) -> Any:
    return value.take(rows)


def columns_of(value: Any) -> dict[Any, Any]:
    """Returns the columns as NumPy arrays, by name."""
    named = zip(value.schema.names, value.columns, strict=True) if hasattr(value, "schema") else [("", value)]
    return {name: np.asarray(column.to_numpy(zero_copy_only=False)) for name, column in named}
