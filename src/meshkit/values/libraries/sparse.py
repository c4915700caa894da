"""The adapter for SciPy's sparse arrays and matrices. Each travels as the arrays of its own format."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from meshkit.values.refusals import UnsupportedValueError, exactly

_FORMATS = ("csr", "csc", "bsr", "coo", "dia", "lil", "dok")
_CLASSES = {f"{name}_{sort}" for name in _FORMATS for sort in ("array", "matrix")}
_OWN_ATTRIBUTES = {"data", "indices", "indptr", "coords", "row", "col", "offsets", "rows", "dtype", "maxprint"}
# These two are made of Python objects, and travel in the format nearest to them.
_TRAVELS_AS = {"lil": "csr", "dok": "coo"}


def take_apart(value: Any) -> tuple[Any, ...]:
    name = type(value).__name__
    if name not in _CLASSES:
        raise UnsupportedValueError(f"a {type(value).__module__}.{name}")
    added = [key for key in vars(value) if key not in _OWN_ATTRIBUTES and not key.startswith(("_", "has_"))]
    if added:
        raise UnsupportedValueError(f"a {name} with the attribute {added[0]}, which its copy() leaves behind")
    value = value.asformat(_TRAVELS_AS.get(value.format, value.format))
    if value.format == "coo":
        indices = getattr(value, "coords", None) or (value.row, value.col)
    else:
        indices = (value.offsets,) if value.format == "dia" else (value.indices, value.indptr)
    return name, list(map(int, value.shape)), value.data, *indices


def put_together(name: str, shape: list[int], data: Any, *indices: Any) -> Any:
    if name not in _CLASSES:
        raise ValueError("no such sparse array")
    own, _, sort = name.partition("_")
    layout = _TRAVELS_AS.get(own, own)
    size = tuple(exactly(int, length) for length in exactly(list, shape))
    for part in (data, *indices):
        exactly(np.ndarray, part)
    parts = (data, indices) if layout == "coo" else (data, *indices)
    index_arrays = {"coo": len(size), "dia": 1}.get(layout, 2)
    if len(indices) != index_arrays:
        raise ValueError("a sparse array is malformed")
    value = getattr(scipy.sparse, f"{layout}_{sort}")(parts, shape=size)
    if layout in ("csr", "csc", "bsr"):
        # SciPy's native code trusts the indices.
        value.check_format(full_check=True)
        if (np.diff(value.indptr) < 0).any():
            raise ValueError("a sparse array is malformed")
    return value.asformat(own)
