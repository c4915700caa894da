"""The adapter for pandas' frames, series, indexes, arrays and scalars. Each travels as the arrays that it is made of.

To convert a frame to Arrow would not do: that changes object columns and column labels, and drops an index's frequency.
Columns that pandas itself keeps in Arrow do travel in that.
"""

from __future__ import annotations

import datetime
import sys
import zoneinfo
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from meshkit.values.refusals import UnsupportedValueError, exactly

_MASKED = {kind.__name__: kind for kind in (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)}
_CONSTANTS = {"NA": pd.NA, "NaT": pd.NaT}
_ExtensionArray = pd.api.extensions.ExtensionArray
_to_offset = pd.tseries.frequencies.to_offset


def take_apart(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if kind is pd.DataFrame:
        columns = [_values_of(column) for _, column in value.items()]
        # In a dict, the path to a value that is refused names its column.
        by_label = dict(zip(value.columns, columns, strict=True)) if _has_names(value) else None
        return "frame", value.columns, value.index, by_label or columns, *_extras(value)
    if kind is pd.Series:
        return "series", value.name, value.index, _values_of(value), *_extras(value)
    if kind is pd.RangeIndex:
        return "range", value.name, range(value.start, value.stop, value.step)
    if kind is pd.MultiIndex:
        return "levels", list(value.names), list(map(_materialized, value.levels)), list(value.codes), value.sortorder
    if isinstance(value, pd.Index):
        has_frequency = isinstance(value, (pd.DatetimeIndex, pd.TimedeltaIndex)) and value.freq is not None
        return "index", value.name, _values_of(value), _frequency(value.freq) if has_frequency else None
    return _array_apart(value) if isinstance(value, _ExtensionArray) else _scalar_apart(value)


def comparable(value: Any) -> dict[str, Any] | None:
    """Returns by step of a path the parts of a frame, a series or an index. A range counts as its numbers."""
    if type(value) is pd.DataFrame:
        columns = {
            f" (column {index}, {label!r})": _values_of(each) for index, (label, each) in enumerate(value.items())
        }
        return {".columns": value.columns, ".index": value.index, **columns, ".attrs": _extras(value)}
    if type(value) is pd.Series:
        return {".name": value.name, ".index": value.index, ".array": _values_of(value), ".attrs": _extras(value)}
    if type(value) in (pd.Index, pd.RangeIndex):
        return {".name": value.name, ".array": _values_of(value)}
    return None


def _has_names(frame: Any) -> bool:
    """Returns whether a frame's column labels are distinct strings."""
    return all(type(label) is str for label in frame.columns) and frame.columns.is_unique


def _extras(table: Any) -> tuple[Any, ...]:
    return dict(table.attrs), table.flags.allows_duplicate_labels


def _values_of(column: Any) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _is_materialized(index: Any) -> bool:
    """Returns whether a value is an index that is only as large as it looks.

    pandas goes through all levels and categories, however long a range they are.
    """
    return isinstance(index, pd.Index) and len(index) <= 8 * index.nbytes + 1


def _materialized(index: Any) -> Any:
    return index if _is_materialized(index) else pd.Index(index.to_numpy(), name=index.name)


def _frequency(offset: Any) -> str:
    """Returns the name of an index's frequency. Raises UnsupportedValueError if no name gives it back."""
    try:
        if _to_offset(offset.freqstr) == offset:
            return str(offset.freqstr)
    except ValueError:
        pass
    raise UnsupportedValueError(f"pandas data with the frequency {offset!r}, which has no name. Set its freq to None")


def _zone_apart(zone: Any) -> Any:
    """Returns a time zone as the codec can write it. One of pytz's becomes its name."""
    if zone is None or type(zone) in (datetime.timezone, zoneinfo.ZoneInfo):
        return zone
    if type(zone).__module__.startswith("pytz") and zone.zone:
        return zone.zone
    raise UnsupportedValueError(f"pandas data in the time zone {zone!r}. Use tz_convert with the name of a zone")


def _zone(part: Any) -> Any:
    """Returns the time zone for what `_zone_apart` has given."""
    if type(part) is str and "pytz" not in sys.modules:
        raise ValueError("it has a time zone of pytz, which is not loaded here: import pytz on every rank")
    if type(part) not in (str, type(None), datetime.timezone, zoneinfo.ZoneInfo):
        raise ValueError("no such time zone")
    return sys.modules["pytz"].timezone(part) if type(part) is str else part


def _array_apart(array: Any) -> tuple[Any, ...]:
    kind, dtype = type(array), array.dtype
    if kind is pd.Categorical:
        return "categorical", array.codes, _materialized(array.categories), array.ordered
    if kind in _MASKED.values():
        return "masked", kind.__name__, array.to_numpy(dtype.numpy_dtype, na_value=0), array.isna()
    if isinstance(dtype, pd.StringDtype):
        values = array.to_numpy(object, na_value=None) if dtype.storage == "python" else array.__arrow_array__()
        return "strings", dtype.storage, dtype.na_value is pd.NA, values
    if kind is pd.arrays.ArrowExtensionArray:
        return "arrow", array.__arrow_array__()
    if kind is pd.arrays.DatetimeArray:
        return "times", array.asi8.view(f"M8[{array.unit}]"), _zone_apart(array.tz)
    if kind is pd.arrays.PeriodArray:
        return "periods", array.asi8, array.freqstr
    if kind is pd.arrays.IntervalArray:
        return "intervals", _values_of(array.left), _values_of(array.right), array.closed
    if kind is pd.arrays.SparseArray:
        return "sparse", array.sp_values, array.sp_index.indices, len(array), array.fill_value, array.kind
    if kind is pd.arrays.TimedeltaArray or kind is pd.arrays.NumpyExtensionArray:
        return "plain", array.to_numpy()
    raise UnsupportedValueError(f"a pandas array of the dtype {dtype}")


def _scalar_apart(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if value is pd.NA or value is pd.NaT:
        return "constant", "NA" if value is pd.NA else "NaT"
    if kind is pd.Timestamp:
        return "timestamp", value.to_datetime64(), _zone_apart(value.tz)
    if kind is pd.Timedelta:
        return "timedelta", value.to_timedelta64()
    if kind is pd.Period:
        return "period", value.ordinal, value.freqstr
    if kind is pd.Interval:
        return "interval", value.left, value.right, value.closed
    raise UnsupportedValueError(f"a pandas {kind.__name__}")


def put_together(*parts: Any) -> Any:
    match parts:
        case ("frame", pd.Index() as labels, pd.Index() as index, list() | dict() as columns, dict(attrs), bool(flag)):
            columns = list(columns.values()) if isinstance(columns, dict) else columns
            rows = pd.RangeIndex(len(index))
            frame = pd.DataFrame({i: _series(values, rows) for i, values in enumerate(columns)}, rows)
            frame.index, frame.columns = index, labels
            return _with_extras(frame, attrs, flag)
        case ("series", name, pd.Index() as index, values, dict(attrs), bool(flag)):
            series = _series(values, index)
            series.name = name
            return _with_extras(series, attrs, flag)
        case ("range", name, range() as numbers):
            return pd.RangeIndex(numbers.start, numbers.stop, numbers.step, name=name)
        case ("levels", list(names), list(levels), list(codes), None | int() as order):
            return pd.MultiIndex(list(map(_level, levels)), list(map(_column, codes)), order, names)
        case ("index", name, values, None) if not isinstance(values, pd.arrays.SparseArray):
            return pd.Index(_column(values), values.dtype, name=name, tupleize_cols=False)
        case ("index", name, np.ndarray() | pd.arrays.DatetimeArray() as values, str(frequency)):
            kind = pd.TimedeltaIndex if _column(values).dtype.kind == "m" else pd.DatetimeIndex
            return kind(values, freq=_to_offset(frequency), name=name)
        case ("constant", str(name)):
            return _CONSTANTS[name]
        case ("timestamp", np.datetime64() as time, zone):
            return pd.Timestamp(time) if zone is None else pd.Timestamp(time, tz="UTC").tz_convert(_zone(zone))
        case ("timedelta", np.timedelta64() as duration):
            return pd.Timedelta(duration)
        case ("period", int(ordinal), str(frequency)):
            return pd.Period(ordinal=ordinal, freq=frequency)
        case ("interval", left, right, str(closed)):
            return pd.Interval(left, right, closed)
    return _array_together(*parts)


def _array_together(*parts: Any) -> Any:
    match parts:
        case ("categorical", np.ndarray() as codes, categories, bool() | None as ordered):
            return pd.Categorical.from_codes(codes, dtype=pd.CategoricalDtype(_level(categories), ordered))
        case ("masked", str(kind), np.ndarray() as values, np.ndarray() as mask):
            return _MASKED[kind](values, mask)
        case ("strings", str(storage), bool(has_na), values):
            dtype = pd.StringDtype(storage) if has_na else pd.StringDtype(storage, np.nan)
            if storage != "python":
                return dtype.__from_arrow__(_arrow(values))
            if set(map(type, _column(values))) - {str, type(None)}:
                raise ValueError("a column of strings holds other values")
            return pd.array(values, dtype)
        case ("arrow", values):
            return pd.arrays.ArrowExtensionArray(_arrow(values))
        case ("times", np.ndarray() as times, zone) if times.dtype.kind == "M":
            return pd.array(times) if zone is None else pd.array(times).tz_localize("UTC").tz_convert(_zone(zone))
        case ("periods", np.ndarray() as ordinals, str(frequency)):
            return pd.arrays.PeriodArray(ordinals, dtype=pd.PeriodDtype(frequency))
        case ("intervals", np.ndarray() | _ExtensionArray() as left, right, str(closed)) if type(left) is type(right):
            return pd.arrays.IntervalArray.from_arrays(*(_level(pd.Index(end)) for end in (left, right)), closed)
        case ("sparse", np.ndarray() as values, np.ndarray() as positions, int(length), filler, str(kind)):
            if hasattr(pd.arrays.SparseArray, "from_indices"):  # from pandas 3.1
                return pd.arrays.SparseArray.from_indices(values, positions, length, filler, kind=kind)
            index = type(pd.arrays.SparseArray([]).sp_index)(length, positions)
            index = index.to_block_index() if kind == "block" else index
            return pd.arrays.SparseArray(values, index, dtype=pd.SparseDtype(values.dtype, filler))
        case ("plain", np.ndarray() as values):
            return pd.array(values) if values.dtype.kind == "m" else pd.arrays.NumpyExtensionArray(values)
    raise ValueError("no such pandas value")


def _column(values: Any) -> Any:
    """Returns a received part if it is a one-dimensional array, and otherwise raises ValueError."""
    if not isinstance(values, (np.ndarray, _ExtensionArray)) or values.ndim != 1:
        raise ValueError("a column is malformed")
    return values


def _level(index: Any) -> Any:
    """Returns a received part if it is a materialized index, and otherwise raises ValueError."""
    if not _is_materialized(index):
        raise ValueError("a level is malformed")
    return index


def _arrow(values: Any) -> Any:
    """Returns a received part if it is a ChunkedArray, and otherwise raises ValueError."""
    pyarrow = sys.modules.get("pyarrow")
    if pyarrow is None:
        raise ValueError(f"expected ChunkedArray, not {type(values).__name__}")
    return exactly(pyarrow.ChunkedArray, values)


def _series(values: Any, index: Any) -> Any:
    if len(_column(values)) != len(index):
        raise ValueError("a column has the wrong length")
    return pd.Series(values, index, dtype=values.dtype, copy=False)  # without the dtype, objects would be converted


def _with_extras(table: Any, attrs: dict[Any, Any], allows_duplicate_labels: bool) -> Any:
    table.attrs = attrs
    table.flags.allows_duplicate_labels = allows_duplicate_labels
    return table


# ---- Rows ----


def has_rows(value: Any) -> bool:
    return type(value) in (pd.DataFrame, pd.Series)


def describe_shard(table: Any) -> str:
    if type(table) is pd.Series:
        return f"a Series of {table.dtype}"
    columns = [f"{label!r}: {dtype}" for label, dtype in table.dtypes.items()]
    return f"a DataFrame with the columns {', '.join(sorted(columns) if table.columns.is_unique else columns)}"


def concatenate(tables: Sequence[Any]) -> Any:
    """Does `pd.concat`, but a categorical column stays one even if each shard has seen other categories."""
    if type(tables[0]) is pd.Series:
        return pd.concat(_with_all_categories(tables))
    labels = tables[0].columns
    tables = [table[labels] if labels.is_unique else table.copy(deep=False) for table in tables]
    for position, dtype in enumerate(tables[0].dtypes):
        if isinstance(dtype, pd.CategoricalDtype):
            columns = _with_all_categories([table.iloc[:, position] for table in tables])
            for table, column in zip(tables, columns, strict=True):
                table.isetitem(position, column.array)
    return pd.concat(tables, sort=False)


def _with_all_categories(columns: Sequence[Any]) -> Sequence[Any]:
    """Returns a column's shards. If they are categorical, each gets the categories of all."""
    dtypes = [column.dtype for column in columns]
    if not isinstance(dtypes[0], pd.CategoricalDtype) or all(dtype == dtypes[0] for dtype in dtypes):
        return columns
    if any(dtype.ordered for dtype in dtypes):
        name = "it" if columns[0].name is None else repr(columns[0].name)
        raise ValueError(f"{name} has other ordered categories on each rank. Give all the same dtype")
    # `astype("category")` sorts them, and would have done so for the whole column.
    are_sorted = all(dtype.categories.is_monotonic_increasing for dtype in dtypes)
    filled = [column.array for column in columns if len(column.cat.categories)]
    categories = pd.api.types.union_categoricals(filled, sort_categories=are_sorted).categories
    return [column.cat.set_categories(categories) for column in columns]


def take(table: Any, rows: Any) -> Any:
    return table.take(rows)


def has_own_labels(table: Any) -> bool:
    """Returns whether a table's index means something, and does not just count the rows of one shard."""
    index = table.index
    return not (type(index) is pd.RangeIndex and index.name is None and index.equals(pd.RangeIndex(len(index))))


def columns_of(table: Any) -> dict[Any, Any]:
    """Returns the columns as NumPy arrays, by label."""
    if table.ndim == 1:
        return {"": table.to_numpy()}
    return {label: column.to_numpy() for label, column in table.items()}
