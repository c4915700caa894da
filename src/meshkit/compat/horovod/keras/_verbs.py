"""Collectives on TensorFlow's tensors, eagerly or inside a `tf.function`.

Each is one stateful operation that calls back into Python, and TensorFlow runs those in program order.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import meshkit
from meshkit.compat.horovod._arguments import ReduceOp, ScaledOp, UsageError, reduction_of, tag_of
from meshkit.compat.horovod._basics import job

if int(keras.__version__.partition(".")[0]) < 3 or keras.backend.backend() != "tensorflow":
    raise meshkit.ConfigError(
        f"this adapter needs Keras 3 on TensorFlow, and found Keras {keras.__version__} on {keras.backend.backend()}. "
        "Install keras>=3, and set KERAS_BACKEND=tensorflow"
    )


class _Cast:
    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        return tf.cast(tensor, self._dtype) if self._dtype and tensor.dtype.is_floating else tensor, tensor.dtype

    def decompress(self, tensor: Any, context: Any) -> Any:
        return tf.cast(tensor, context)


class Compression:
    """How floats travel: as they are, or as float16."""

    none = _Cast(None)
    fp16 = _Cast(tf.float16)


def _on_arrays(call: Callable[[list[Any]], list[Any]], tensors: list[Any]) -> list[Any]:
    """The results have the tensors' dtypes, and no known shape."""
    # NumPy has no bfloat16 of its own.
    inputs = [tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor for tensor in tensors]

    def run(*arrays: Any) -> list[Any]:
        results = call([np.asarray(array) for array in arrays])
        return [np.asarray(result, x.dtype.as_numpy_dtype) for result, x in zip(results, inputs, strict=True)]

    if tf.executing_eagerly():  # directly, so that an error keeps its class
        outputs = list(map(tf.convert_to_tensor, run(*inputs)))
    elif tf.__internal__.get_enclosing_xla_context() is not None:
        raise UsageError("XLA cannot compile meshkit's calls. Pass jit_compile=False to compile() or tf.function")
    else:
        outputs = tf.nest.flatten(tf.numpy_function(run, inputs, [x.dtype for x in inputs], name="meshkit"))
    return [tf.cast(output, tensor.dtype) for output, tensor in zip(outputs, tensors, strict=True)]


def reduce(tensors: Mapping[Any, Any], reduction: ScaledOp, compression: Any, tag: str) -> dict[Any, Any]:
    """The keys must agree between the ranks, and name a tensor in errors."""

    def call(arrays: list[Any]) -> list[Any]:
        named = dict(zip(tensors, _scaled(arrays, reduction.prescale), strict=True))
        reduced = job().group.all_reduce(named, op=reduction.op.value, tag=tag)
        return _scaled([reduced[key] for key in tensors], reduction.postscale)

    compressed = [compression.compress(tensor) for tensor in tensors.values()]
    results = _on_arrays(call, [tensor for tensor, _ in compressed])
    return {
        key: compression.decompress(tf.ensure_shape(result, tensor.shape), context)
        for key, result, (tensor, context) in zip(tensors, results, compressed, strict=True)
    }


def _scaled(arrays: list[Any], factor: float) -> list[Any]:
    return arrays if factor == 1 else [np.asarray(array * factor) for array in arrays]


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: ReduceOp | None = None,
    compression: Any = Compression.none,
) -> Any:
    """Returns a tensor with the average over all ranks, or the reduction that `op` names."""
    reduction = reduction_of(average, op, prescale_factor, postscale_factor)
    return reduce({0: tf.convert_to_tensor(value)}, reduction, compression, tag_of(name))[0]


def allgather(value: Any, name: str | None = None) -> Any:
    """Joins every rank's value on the first axis, whose length may differ."""

    def call(arrays: list[Any]) -> list[Any]:
        return [job().group.mesh_reduce(tag_of(name), np.atleast_1d(arrays[0]), meshkit.CONCAT)]

    tensor = tf.convert_to_tensor(value)
    shape = None if tensor.shape.rank is None else [None, *tensor.shape[1:]]
    return tf.ensure_shape(_on_arrays(call, [tensor])[0], shape)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Returns a tensor with the root's value. Every rank gives one of the same shape and dtype."""

    def call(arrays: list[Any]) -> list[Any]:
        return [job().group.broadcast_(arrays[0].copy(), root=root_rank, tag=tag_of(name))]

    tensor = tf.convert_to_tensor(value)
    return tf.ensure_shape(_on_arrays(call, [tensor])[0], tensor.shape)


def broadcast_variables(variables: list[Any], root_rank: int, tag: str) -> None:
    def call(arrays: list[Any]) -> list[Any]:
        return job().group.broadcast_([array.copy() for array in arrays], root=root_rank, tag=tag)

    values = _on_arrays(call, [tf.convert_to_tensor(variable) for variable in variables])
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
