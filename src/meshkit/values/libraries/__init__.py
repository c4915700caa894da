"""Adapters for other libraries' types. One for a third party is imported only when a value of its library appears.

Each of those has these functions:

- `take_apart(value)` returns a name and parts that the codec can write, and `put_together(name, *parts)` is its
  inverse. The parts that it gets have been received, and may be malformed.
- If its values have rows: `has_rows`, `concatenate`, `take`, `columns_of`, and `describe_shard`, whose text is equal
  for shards that can be concatenated.
- If equal values may be stored differently: `comparable(value)`, which returns by step of a path the parts to digest.
- If its parts are copies: `least_size(value)`.

`standard` has a table of the standard library's types.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

# By the module that the script must have imported, the adapter's module here.
_ADAPTERS = {
    "pandas": "dataframes",
    "pyarrow": "arrow",
    "scipy.sparse": "sparse",
    "jax": "jax_arrays",
    "datasets": "hugging_face",
}
# In a skeleton, it stands for a value that cannot be built before its blocks have arrived.
UNBUILT = object()


def of(value: Any) -> str | None:
    """Returns the name of the library whose own class a value has, or None."""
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
    """Returns a library's adapter. Unless it `may_import`, it raises ValueError if the library is not loaded."""
    if library not in _ADAPTERS:
        raise ValueError("no such library")
    if library not in sys.modules and not may_import:
        raise ValueError(f"it holds a value of {library}, which is not loaded here: import {library} on every rank")
    return importlib.import_module(f"{__name__}.{_ADAPTERS[library]}")


def with_rows(value: Any) -> ModuleType | None:
    """Returns the adapter that can concatenate this value with others, or None."""
    library = of(value)
    if library is None or library == "scipy.sparse":
        return None
    adapter = module(library)
    return adapter if adapter.has_rows(value) else None


def least_size(value: Any) -> int:
    """Returns a lower bound on a value's bytes, so that a limit can be checked before its parts are copied."""
    library = of(value)
    return int(module(library).least_size(value)) if library in ("jax", "pyarrow", "datasets") else 0
