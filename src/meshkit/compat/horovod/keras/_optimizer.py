"""`hvd.DistributedOptimizer` with the arguments that it has in `horovod.keras`, and what applies it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from meshkit.compat.horovod._arguments import Average, ReduceOp
from meshkit.compat.horovod.common.process_sets import ProcessSet, global_process_set
from meshkit.compat.horovod.tensorflow import _optimizer
from meshkit.compat.horovod.tensorflow._compression import Compression
from meshkit.compat.horovod.tensorflow._gradients import weights_of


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
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Makes the optimizer apply the gradients' average over all ranks, and returns it. It keeps its state."""
    return _optimizer.DistributedOptimizer(
        optimizer,
        name,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        backward_passes_per_step=backward_passes_per_step,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        average_aggregated_gradients=average_aggregated_gradients,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )


def PartialDistributedOptimizer(optimizer: Any, *arguments: Any, local_layers: Any = None, **options: Any) -> Any:
    """Returns a `DistributedOptimizer` that does not reduce the gradients of `local_layers`."""
    optimizer = DistributedOptimizer(optimizer, *arguments, **options)
    for weight in weights_of(local_layers):
        optimizer.register_local_var(weight)
    return optimizer


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Loads a model with `tf.keras`, and makes its optimizer a `DistributedOptimizer` with the saved state.

    `legacy_opts` has no effect, since Keras knows which kind it has saved.
    """
    classes = {kind.__name__: kind for kind in custom_optimizers or ()}
    model = tf.keras.models.load_model(filepath, custom_objects={**classes, **(custom_objects or {})})
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression)
    return model
