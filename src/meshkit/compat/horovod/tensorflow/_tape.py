"""`hvd.DistributedGradientTape`, a tape whose gradients are reduced."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from meshkit.compat.horovod._arguments import Average, ReduceOp, gradient_reduction
from meshkit.compat.horovod.common.exceptions import UsageError
from meshkit.compat.horovod.common.process_sets import ProcessSet, global_process_set
from meshkit.compat.horovod.tensorflow._bridge import untraced
from meshkit.compat.horovod.tensorflow._compression import Compression
from meshkit.compat.horovod.tensorflow._gradients import GradientReducer, weights_of

Pairs = list[tuple[Any, Any]]


class DistributedGradientTape:
    """Wraps a tape, before or after it has recorded. Its `gradient` is then the average over all ranks."""

    def __init__(
        self,
        gradtape: Any,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Any = Compression.none,
        sparse_as_dense: bool = False,
        op: ReduceOp = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: object = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        if not isinstance(gradtape, tf.GradientTape):
            raise UsageError(f"expected a plain tf.GradientTape, not {type(gradtape).__name__}")
        reduction = gradient_reduction(op, gradient_predivide_factor)
        self._wrapped = gradtape
        self._reducer = GradientReducer(reduction, compression, sparse_as_dense, process_set, scale_local_gradients)

    def __enter__(self) -> DistributedGradientTape:
        self._wrapped.__enter__()
        return self

    def __exit__(self, *failure: object) -> None:
        self._wrapped.__exit__(*failure)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    @untraced
    def register_local_source(self, source: Any) -> None:
        """Keeps a source's gradient from being reduced."""
        self._reducer.keep_local(source)

    @untraced
    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, use_generic_names: bool = False, **options: Any
    ) -> Any:
        """Returns the wrapped tape's gradients, reduced over the ranks."""
        flat = tf.nest.flatten(sources)
        gradients = self._wrapped.gradient(target, flat, output_gradients, **options)
        return tf.nest.pack_sequence_as(sources, self._reducer.computed(gradients, flat))

    @untraced
    def get_local_and_global_gradients(
        self, target: Any, sources: Any, output_gradients: Any = None, use_generic_names: bool = False
    ) -> tuple[Pairs, Pairs]:
        """Returns two lists of pairs of a source and its gradient: those of the local sources, and the others."""
        pairs = list(zip(sources, self.gradient(target, sources, output_gradients), strict=True))
        is_local = self._reducer.is_local
        return [pair for pair in pairs if is_local(pair[0])], [pair for pair in pairs if not is_local(pair[0])]


@untraced
def PartialDistributedGradientTape(
    gradtape: Any, *arguments: Any, local_layers: Any = None, **options: Any
) -> DistributedGradientTape:
    """Returns a `DistributedGradientTape` that does not reduce the gradients of `local_layers`."""
    tape = DistributedGradientTape(gradtape, *arguments, **options)
    for weight in weights_of(local_layers):
        tape.register_local_source(weight)
    return tape
