"""Recognizes values that pickle as a mere handle: a name, a path, or one rank's shard of something larger.

On another rank such a pickle loads without an error, and stands for that rank's own data or for none.
"""

from __future__ import annotations

from typing import Any

from meshkit.values import libraries, tensors

# By package and class: what to send in its place.
_HINTS = {
    ("torch", "DTensor"): "Send its full_tensor() or to_local()",
    ("torch", "ShardedTensor"): "Send what its gather() gives, or the tensors of its local_shards()",
    ("torch", "FlatParameter"): "Send the model's full state_dict()",
    ("datasets", "IterableDataset"): "Send a Dataset, or a list of its rows",
    ("datasets", "IterableColumn"): "Send list(...) of it",
    ("datasets", "MemoryMappedTable"): "Send its .table",
    ("pyarrow", "FileSystemDataset"): "Send its to_table(), or the names of its files",
    ("pyarrow", "FileFragment"): "Send its to_table(), or the name of its file",
    ("polars", "LazyFrame"): "Send what its collect() gives",
    ("dask", "DaskMethodsMixin"): "Send what its compute() gives",
    ("multiprocessing", "SharedMemory"): "Send bytes(...) of its buf",
    ("multiprocessing", "ShareableList"): "Send list(...) of it",
    ("multiprocessing", "BaseProxy"): "Send a plain copy of what it stands for",
}
_PACKAGES = frozenset(package for package, _ in _HINTS)


def describe(value: Any) -> str | None:
    """Says what a handle is, and what to send in its place. Returns None for any other value."""
    for kind in type(value).__mro__:
        package = str(kind.__module__).partition(".")[0]
        if package in _PACKAGES and (hint := _HINTS.get((package, kind.__name__))):
            return f"a {type(value).__name__}, which does not hold all of its data. {hint}"
    if tensors.is_tensor(value) and tensors.is_dense(value) and tensors.is_freed(value):
        return "a tensor whose memory has been freed. Send it while it has its data"
    return libraries.module("jax").describe_handle(value) if libraries.is_jax_array(value) else None
