"""`hvd.DistributedOptimizer`, and `hvd.load_model`, which applies it."""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

from meshkit.compat.horovod._arguments import SPARSE_GRADIENTS, Average, ReduceOp, UsageError, gradient_reduction
from meshkit.compat.horovod.keras import _verbs
from meshkit.compat.horovod.keras._verbs import Compression


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: ReduceOp = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: object = None,
) -> Any:
    """Makes the optimizer apply the gradients' average over all ranks, and returns it. It keeps its state."""
    reduction = gradient_reduction(op, gradient_predivide_factor, num_groups, groups)
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise UsageError(f"expected an optimizer of Keras 3, such as keras.optimizers.SGD(), not {optimizer!r:.100}")
    if any(hasattr(each, "_meshkit_distributed") for each in (optimizer, innermost(optimizer))):
        raise UsageError("this optimizer is distributed already. Wrap it only once")
    if device_dense or device_sparse:
        raise UsageError("meshkit reduces these gradients in host memory: leave out device_dense and device_sparse")
    if backward_passes_per_step != 1:  # average_aggregated_gradients means nothing without it
        raise UsageError(
            "backward_passes_per_step is left out for Keras. "
            "Give the optimizer itself gradient_accumulation_steps, which averages the passes"
        )
    base: Any = type(optimizer)

    def dense(gradient: Any) -> Any:
        if isinstance(gradient, tf.IndexedSlices) and not sparse_as_dense:
            raise UsageError(f"{SPARSE_GRADIENTS}. An Embedding layer has such gradients")
        return tf.convert_to_tensor(gradient)

    def apply(self: Any, grads: Iterable[Any], trainable_variables: Any = None) -> Any:
        gradients = list(grads)
        if present := {index: dense(each) for index, each in enumerate(gradients) if each is not None}:
            reduced = _verbs.reduce(present, reduction, compression, name or "gradients")
            gradients = [reduced.get(index) for index in range(len(gradients))]
        return base.apply(self, gradients, trainable_variables)

    def build(self: Any, variables: Any) -> Any:
        _refuse_outer_loss_scaling(self)
        return base.build(self, variables)

    # Under the base's name and module, a saved model loads without meshkit too.
    members = {"apply": apply, "build": build, "_meshkit_distributed": True, "__module__": base.__module__}
    object.__setattr__(optimizer, "__class__", type(base.__name__, (base,), members))
    return optimizer


def innermost(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _refuse_outer_loss_scaling(optimizer: Any) -> None:
    """A loss scaler skips a step when its own rank's gradients overflow, which would pair different steps.

    Keras does not tell an optimizer that it has been wrapped, so only the callers can show it.
    """
    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_locals.get("self")
        if isinstance(caller, keras.optimizers.LossScaleOptimizer) and caller.inner_optimizer is optimizer:
            raise UsageError(
                "a LossScaleOptimizer, which compile() adds under mixed_float16, would skip steps on some ranks only. "
                "Put it inside: hvd.DistributedOptimizer(keras.optimizers.LossScaleOptimizer(optimizer))"
            )


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Any = Compression.none,
) -> Any:
    """Loads a model, and makes its optimizer a `DistributedOptimizer` with the saved state."""
    classes = {kind.__name__: kind for kind in custom_optimizers or ()}
    model = keras.models.load_model(filepath, custom_objects={**classes, **(custom_objects or {})})
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression)
    return model
