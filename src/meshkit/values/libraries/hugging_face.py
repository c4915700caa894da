"""The adapter for Hugging Face's `Dataset` and its columns. Each travels as the Arrow table of its rows.

It arrives in memory, with its features and its format.
"""

from __future__ import annotations

import json
import secrets
from collections.abc import Sequence
from typing import Any

import datasets
import pyarrow as pa

from meshkit.values.libraries import arrow
from meshkit.values.refusals import RefusalError, exactly

_INFO = ("description", "citation", "homepage", "license")


def _locate(value: Any) -> tuple[Any, list[str]]:
    """Returns the Dataset behind a value, and for a column the names that lead to it."""
    names: list[str] = []
    while not isinstance(value, datasets.Dataset):
        names.insert(0, value.column_name)
        value = value.source
    return value, names


def _table_of(value: Any) -> Any:
    """Returns a table of just the value's rows, in their order. A shard is a view of a larger table."""
    dataset, names = _locate(value)
    table = dataset.with_format("arrow", columns=names[:1] or None)[:]
    return table.replace_schema_metadata().combine_chunks()


def _details_of(value: Any) -> dict[str, Any]:
    """Returns everything about a Dataset or a column but its rows, as plain data."""
    dataset, names = _locate(value)
    features = dataset.features.to_dict()
    if names:
        features = {names[0]: features[names[0]]}
    layout = dataset.format
    if names or layout["columns"] == dataset.column_names:
        layout = layout | {"columns": None}
    return {
        "names": names,
        "features": json.dumps(features),
        "format": layout,
        "split": None if dataset.split is None else str(dataset.split),
        "info": {name: getattr(dataset.info, name) for name in _INFO},
    }


def least_size(value: Any) -> int:
    dataset, names = _locate(value)
    table = dataset.data.table
    whole = table.column(names[0]) if names else table
    return int(arrow.least_size(whole)) if len(dataset) == len(table) else 0


def take_apart(value: Any) -> tuple[Any, ...]:
    dataset, _ = _locate(value)
    if dataset.format["type"] == "custom":
        reason = "it has a transform, which cannot travel with its rows. Send the Dataset's with_format(None)"
        raise RefusalError(reason, pickle_helps=False)
    if dataset.list_indexes():
        reason = "it has a search index, which cannot travel with its rows. Call drop_index() first"
        raise RefusalError(reason, pickle_helps=False)
    return _details_of(value), *arrow.take_apart(_table_of(value))


def comparable(value: Any) -> dict[str, Any]:
    return {".data": _table_of(value), " (its features and format)": take_apart(value)[0]}


def put_together(details: dict[str, Any], *table: Any) -> Any:
    return _made_of(arrow.put_together(*table), exactly(dict, details))


def _made_of(table: Any, details: dict[str, Any]) -> Any:
    """Returns the Dataset or the column that has these rows and `_details_of`."""
    features = datasets.Features.from_dict(json.loads(details["features"]))
    info = datasets.DatasetInfo(features=features, **{name: details["info"][name] for name in _INFO})
    # The split of a slice, such as train[:100], is no valid name.
    split = datasets.NamedSplit(details["split"]) if (details["split"] or "").isidentifier() else None
    # Without a fingerprint a Dataset hashes all of its rows. That keys the cache of map(), so it must be a new one.
    value = datasets.Dataset(table.replace_schema_metadata(), info, split, fingerprint=secrets.token_hex(8))
    layout = details["format"]
    value.set_format(layout["type"], layout["columns"], layout["output_all_columns"], **layout["format_kwargs"])
    for name in details["names"]:
        value = value[name]
    return value


def has_rows(value: Any) -> bool:
    return True


def describe_shard(value: Any) -> str:
    dataset, names = _locate(value)
    if names:
        return f"a Column {'.'.join(names)!r} of {dataset.features[names[0]]}"
    return f"a Dataset with the features {dict(sorted(dataset.features.items()))}"


def concatenate(values: Sequence[Any]) -> Any:
    tables = list(map(_table_of, values))
    joined = pa.concat_tables([table.select(tables[0].column_names) for table in tables])
    return _made_of(joined, _details_of(values[0]))


def take(value: Any, rows: Any) -> Any:
    return _made_of(_table_of(value).take(rows), _details_of(value))


def columns_of(value: Any) -> dict[Any, Any]:
    """Returns the columns as NumPy arrays, by name."""
    table = _table_of(value)
    _, names = _locate(value)
    if not names:
        return arrow.columns_of(table)
    column = table.column(0).combine_chunks()
    for name in names[1:]:
        column = column.field(name)
    return arrow.columns_of(column)
