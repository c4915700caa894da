"""Runs a collective on NumPy arrays as one of TensorFlow's operations, eagerly or inside a `tf.function`."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from meshkit import internal
from meshkit.compat.horovod._collective import Collective
from meshkit.compat.horovod.common.exceptions import UnsupportedError
from meshkit.compat.horovod.common.process_sets import ProcessSet, membership_in

F = TypeVar("F", bound=Callable[..., Any])
Array = Any

NO_SESSIONS = "meshkit supports no TensorFlow 1 sessions. Use eager execution or tf.function"

_FRAMEWORKS = [
    spec.origin for spec in map(importlib.util.find_spec, ["tensorflow", "keras", "tf_keras"]) if spec and spec.origin
]
for _file in _FRAMEWORKS:
    internal.look_past(_file)


class ArrayCollective(Collective[Array]):
    """A `Collective` on NumPy's arrays."""

    def is_integral(self, array: Array) -> bool:
        return array.dtype.kind in "biu"

    def copy(self, array: Array) -> Array:
        return array.copy()

    def as_float64(self, array: Array) -> Array:
        return array.astype(np.float64)

    def as_int64(self, array: Array) -> Array:
        return array.astype(np.int64)

    def concatenate(self, pieces: list[Array], like: Array) -> Array:
        return np.concatenate(pieces)

    def describe(self, array: Array) -> Any:
        return array.shape, array.dtype.str


def collective(kind: str, name: str | None, process_set: ProcessSet) -> ArrayCollective:
    return ArrayCollective(membership_in(process_set), kind, name)


def untraced(function: F) -> F:
    """A decorator that keeps AutoGraph from rewriting a function, and all of meshkit below it."""
    return tf.autograph.experimental.do_not_convert(function)  # type: ignore[no-any-return]


def on_arrays(function: Callable[..., Sequence[Any]], tensors: Sequence[Any], dtypes: Sequence[Any]) -> list[Any]:
    """Calls `function(*arrays)`, which must not change them. The results have the `dtypes`, and no known shape."""
    inputs = [tf.cast(tensor, _carrier(tensor.dtype)) for tensor in tensors]
    carried = [_carrier(dtype) for dtype in dtypes]

    def run(*arrays: Any) -> list[Array]:
        results = function(*map(np.asarray, arrays))
        return [np.asarray(result, dtype.as_numpy_dtype) for result, dtype in zip(results, carried, strict=True)]

    # Eagerly it is called directly, so that an error keeps its class.
    outputs = map(tf.convert_to_tensor, run(*inputs)) if tf.executing_eagerly() else _in_graph(run, inputs, carried)
    return [tf.cast(output, dtype) for output, dtype in zip(outputs, dtypes, strict=True)]


def _carrier(dtype: Any) -> Any:
    """Returns the dtype in which a tensor travels. NumPy has no bfloat16 of its own."""
    return tf.float32 if dtype == tf.bfloat16 else dtype


def _in_graph(run: Callable[..., Any], inputs: list[Any], dtypes: list[Any]) -> Any:
    """Adds an operation that calls `run` to the graph, behind meshkit's last one there. Returns its outputs."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise UnsupportedError(NO_SESSIONS)
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise UnsupportedError("XLA cannot compile meshkit's calls. Pass jit_compile=False to compile() or tf.function")
    # Calls pair by order. TensorFlow keeps that in a function, but not in the gradient that it makes for one.
    graph = tf.compat.v1.get_default_graph()
    with tf.control_dependencies(getattr(graph, "meshkit_last_call", [])):
        turn = tf.no_op()
    # A graph runs without the script's frames, so errors name the line that was traced.
    site = internal.recorded_call_site(list(turn.traceback))

    def run_from_site(*arrays: Any) -> Any:
        with internal.called_from(site):
            return run(*arrays)

    with tf.control_dependencies([turn]):
        outputs = tf.nest.flatten(tf.numpy_function(run_from_site, inputs, dtypes))
    graph.meshkit_last_call = outputs[:1]
    return outputs
