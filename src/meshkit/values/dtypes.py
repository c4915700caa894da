"""Turns NumPy dtypes into plain data, and back."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np

from meshkit.values.refusals import UnsupportedValueError

DType = np.dtype[Any]

# Values of `dtype.isbuiltin`.
_PREDEFINED, REGISTERED_BY_A_LIBRARY = 1, 2
_PLAIN_NAMES: dict[DType, str] = {}


def describe(dtype: DType) -> Any:
    """Returns a dtype as a string, or as nested tuples if it has fields or parameters."""
    if dtype.isbuiltin == _PREDEFINED:
        return _PLAIN_NAMES.get(dtype) or _PLAIN_NAMES.setdefault(dtype, dtype.str)
    if dtype.names is not None:
        assert dtype.fields is not None
        fields: list[Any] = [(name, *dtype.fields[name]) for name in dtype.names]
        if not all(isinstance(title, str) for field in fields for title in field[3:]):
            raise UnsupportedValueError("a dtype whose titles are not strings")
        described = tuple((field[0], describe(field[1]), *field[2:]) for field in fields)
        return ("fields", described, dtype.itemsize, dtype.isalignedstruct)
    if dtype.subdtype:
        return ("subarray", describe(dtype.subdtype[0]), dtype.subdtype[1])
    if dtype.kind == "T":
        missing = (dtype.na_object,) if hasattr(dtype, "na_object") else ()
        if not all(marker is None or type(marker) in (float, str) for marker in missing):
            raise UnsupportedValueError("a StringDType whose na_object is not None, a float or a string")
        return ("strings", getattr(dtype, "coerce", True), *missing)
    return dtype.name if dtype.isbuiltin == REGISTERED_BY_A_LIBRARY else dtype.str


def rebuild(described: Any) -> DType:
    """Returns the dtype that `describe` has described. The description may have come from a peer."""
    if isinstance(described, str):
        return _by_name(described)
    match described:
        case ("fields", fields, itemsize, aligned):
            layout: Any = {
                "names": [field[0] for field in fields],
                "formats": [rebuild(field[1]) for field in fields],
                "offsets": [field[2] for field in fields],
                "titles": [field[3] if len(field) > 3 else None for field in fields],
                "itemsize": itemsize,
            }
            structured: DType = np.dtype(layout, align=bool(aligned))
            return structured
        case ("subarray", base, shape):
            return np.dtype((rebuild(base), tuple(shape)))
        case ("strings", coerce):
            return np.dtypes.StringDType(coerce=coerce)
        case ("strings", coerce, missing):
            return np.dtypes.StringDType(coerce=coerce, na_object=missing)
    raise ValueError("no such dtype")


def rebuild_plain(described: Any) -> DType:
    """Returns a described dtype that is safe to lay over received bytes. Raises ValueError if it has pointers."""
    dtype = rebuild(described)
    if dtype.hasobject or dtype.subdtype:
        raise ValueError("raw memory cannot have this dtype")
    return dtype


@functools.lru_cache(maxsize=256)
def _by_name(name: str) -> DType:
    if not re.fullmatch(r"[<>|][biufcmMOSUV]\d*(\[\d*\w+\])?|[a-z]{3,}\d\w*", name):
        raise ValueError("no such dtype")
    try:
        return np.dtype(name)
    except TypeError:
        raise ValueError(f"NumPy does not know the dtype {name} here: import the library that defines it") from None
