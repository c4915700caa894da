"""Reduces a model's gradients, for the tape and for the optimizers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from meshkit.compat.horovod._arguments import ScaledOp
from meshkit.compat.horovod.common.process_sets import ProcessSet
from meshkit.compat.horovod.tensorflow._verbs import reduce


@dataclasses.dataclass
class GradientReducer:
    reduction: ScaledOp
    compression: Any
    sparse_as_dense: bool
    process_set: ProcessSet
    scale_local_gradients: bool
    name: str | None = None
    # By id: the variables that each rank keeps to itself.
    _local: dict[int, Any] = dataclasses.field(default_factory=dict)

    def keep_local(self, variable: Any) -> None:
        self._local[id(variable)] = variable

    def is_local(self, variable: Any) -> bool:
        return id(variable) in self._local

    def __call__(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """A gradient that is None stays so, and must be None on every rank."""
        size = len(self.process_set.ranks)
        if not self.process_set.included() or size == 1:
            return list(gradients)
        results, shared = list(gradients), {}
        for index, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
            if gradient is None:
                continue
            if not self.is_local(variable):
                shared[index] = tf.convert_to_tensor(gradient) if self.sparse_as_dense else gradient
            elif self.scale_local_gradients:
                results[index] = tf.math.scalar_mul(1 / size, gradient)
        reduced = reduce(shared, self.reduction, self.compression, self.name or "gradients", self.process_set)
        return [reduced.get(index, own) for index, own in enumerate(results)]


def weights_of(layers: Any) -> list[Any]:
    """For `local_layers`, which is None, a layer or a list of layers."""
    return [weight for layer in tf.nest.flatten(layers or []) for weight in layer.trainable_weights]
