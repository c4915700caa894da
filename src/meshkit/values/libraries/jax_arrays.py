"""The adapter for JAX's arrays. They travel as NumPy's, and arrive on the receiver's default device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshkit.text import with_article
from meshkit.values.refusals import UnsupportedValueError, exactly


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def least_size(array: Any) -> int:
    return 0 if _is_key(array) else int(array.size * array.dtype.itemsize)


def describe_handle(array: Any) -> str | None:
    """Says why this process does not have all of an array's numbers, if it does not."""
    if isinstance(array, jax.core.Tracer):
        return "an array that JAX is tracing: call meshkit outside jit, grad and vmap"
    if array.is_deleted():
        return "a JAX array that has been deleted or donated"
    if not (array.is_fully_addressable or array.is_fully_replicated):
        return "a JAX array that spans several hosts: send the data of its addressable_shards"
    return None


def to_numpy(array: Any) -> Any:
    """Returns an array's numbers. Raises UnsupportedValueError for a handle or a random key."""
    if handle := describe_handle(array):
        raise UnsupportedValueError(handle)
    if _is_key(array):
        raise UnsupportedValueError("a random key, which holds no numbers to reduce")
    return np.asarray(array)


def like(model: Any, numbers: Any) -> Any:
    """Returns a reduction's result as a JAX array, on the devices of the input `model` if it has that one's shape.

    A result stays NumPy's if it needs 64 bits that JAX would cut off.
    """
    result = np.asarray(numbers)
    narrowed = jax.dtypes.canonicalize_dtype(result.dtype)
    is_mean_of_integers = result.dtype.kind == "f" and result.ndim and model.dtype.kind in "biu"
    if narrowed != result.dtype and not is_mean_of_integers:
        with np.errstate(all="ignore"):
            if not np.array_equal(result.astype(narrowed), result, equal_nan=True):
                return numbers
    fits = np.shape(numbers) == model.shape and model.committed
    return jax.device_put(numbers, model.sharding) if fits else jnp.asarray(numbers)


def take_apart(array: Any) -> tuple[Any, ...]:
    if _is_key(array):
        return "key", to_numpy(jax.random.key_data(array)), str(jax.random.key_impl(array))
    return "array", to_numpy(array), bool(array.weak_type)


def put_together(name: str, numbers: Any, detail: Any) -> Any:
    if jax.dtypes.canonicalize_dtype(exactly(np.ndarray, numbers).dtype) != numbers.dtype:
        raise ValueError(f"JAX would not keep {numbers.dtype} here: set jax_enable_x64 alike on every rank")
    if name == "key":
        return jax.random.wrap_key_data(numbers, impl=exactly(str, detail))
    array = jnp.asarray(numbers)
    # Only an array that has come from a Python number is weakly typed.
    return jnp.full(array.shape, numbers.dtype.type(0).item()).at[...].set(array) if detail is True else array


def has_rows(array: Any) -> bool:
    return bool(array.ndim)


def describe_shard(array: Any) -> str:
    return f"{with_article(str(array.dtype))} JAX array of shape {('n', *array.shape[1:])}".replace("'", "")


def concatenate(arrays: Sequence[Any]) -> Any:
    return jnp.concatenate(arrays)


def take(array: Any, rows: Any) -> Any:
    return array[rows]


def columns_of(array: Any) -> dict[Any, Any]:
    return {"": np.asarray(jax.random.key_data(array) if _is_key(array) else array)}
