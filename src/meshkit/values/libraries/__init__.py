"""The data stack. A module here is imported only when one of its library's values appears.

Each has `take_apart(value)`, which gives a name and parts that the codec can write, and `put_together(name, *parts)`.
Those whose values have rows also have `has_rows`, `describe_shard`, `concatenate`, `take` and `columns_of`.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

# The module here for each library, and the one that the script must have imported.
_ADAPTERS = {
    "pandas": "dataframes",
    "pyarrow": "arrow",
    "scipy.sparse": "sparse",
    "jax": "jax_arrays",
    "datasets": "hugging_face",
}
# In a skeleton, in place of a value that would need its memory.
UNBUILT = object()


def of(value: Any) -> str | None:
    """The library whose own class this is."""
    module = str(type(value).__module__)
    package = module.partition(".")[0]
    if package in ("pandas", "pyarrow"):
        return None if isinstance(value, tuple) else package  # `itertuples` gives ordinary named tuples
    if package in ("jax", "jaxlib"):
        return "jax" if is_jax_array(value) else None
    if module == "datasets.arrow_dataset" and type(value).__name__ in ("Dataset", "Column"):
        return "datasets"
    return "scipy.sparse" if module.startswith("scipy.sparse.") else None


def is_jax_array(value: Any) -> bool:
    kind = getattr(sys.modules.get("jax"), "Array", None)
    return kind is not None and isinstance(value, kind)


def module(library: str, may_import: bool = False) -> ModuleType:
    if library not in _ADAPTERS:
        raise ValueError("no such library")
    if library not in sys.modules and not may_import:
        raise ValueError(f"it holds a value of {library}, which is not loaded here: import {library} on every rank")
    return importlib.import_module(f"{__name__}.{_ADAPTERS[library]}")


def with_rows(value: Any) -> ModuleType | None:
    """The module that can join this value to others."""
    library = of(value)
    adapter = module(library) if library and library != "scipy.sparse" else None
    return adapter if adapter and adapter.has_rows(value) else None


def least_size(value: Any) -> int:
    """For values whose parts are copies, so that a limit can be checked before those are made."""
    library = of(value)
    return int(module(library).least_size(value)) if library in ("jax", "pyarrow", "datasets") else 0
