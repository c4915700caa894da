"""Reduces a model's gradients, for the tape and for the optimizers, and sees to it that that happens once.

As in Horovod, a tape and an optimizer of Keras 2 reduce gradients where they compute them, so that the script clips
what has been reduced. Gradients that come to an optimizer in any other way are reduced as they are applied. Which is
the case is noted for each variable, while the step runs or is traced.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import weakref
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from meshkit.compat.horovod._arguments import Max, ScaledOp
from meshkit.compat.horovod.common.exceptions import OrderError, UnsupportedError
from meshkit.compat.horovod.common.process_sets import ProcessSet
from meshkit.compat.horovod.tensorflow._bridge import Array, collective, on_arrays
from meshkit.compat.horovod.tensorflow._verbs import reduce


class _Stage(enum.Enum):
    """What has last been done with a variable's gradient."""

    # Where it was computed: it was reduced, or kept to this rank, or left to be added up with later passes'.
    REDUCED = enum.auto()
    KEPT_LOCAL = enum.auto()
    DEFERRED = enum.auto()
    # An optimizer has taken it: reduced already, or not.
    TAKEN_REDUCED = enum.auto()
    TAKEN_UNREDUCED = enum.auto()


class _Note(NamedTuple):
    """The stage of a variable's last gradient, with weak references to both."""

    stage: _Stage
    variable: weakref.ref[Any]
    gradient: weakref.ref[Any]


_notes: dict[int, _Note] = {}  # by id of the variable


def _note(stage: _Stage, gradient: Any, variable: Any) -> None:
    if gradient is not None:
        forget = functools.partial(_notes.pop, id(variable))
        _notes[id(variable)] = _Note(stage, weakref.ref(variable, forget), weakref.ref(gradient))


def _recall(gradient: Any, variable: Any) -> tuple[_Stage | None, bool]:
    """Returns the stage of a variable's last gradient, and whether this one is that very tensor."""
    note = _notes.get(id(variable))
    if note is None:
        return None, False
    return note.stage, note.gradient() is gradient and isinstance(gradient, (tf.Tensor, tf.IndexedSlices))


@dataclasses.dataclass
class GradientReducer:
    """Reduces the gradients of one tape or optimizer, with its options."""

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

    def computed(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Reduces gradients that have just been computed."""
        results = self._reduce(gradients, variables)
        for result, variable in zip(results, variables, strict=True):
            _note(_Stage.KEPT_LOCAL if self.is_local(variable) else _Stage.REDUCED, result, variable)
        return results

    def defer(self, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        """Notes gradients that have just been computed, and are to be reduced once several passes are added up."""
        for gradient, variable in zip(gradients, variables, strict=True):
            _note(_Stage.DEFERRED, gradient, variable)

    def refuse_changed(self, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        """Raises if the script has changed a deferred gradient.

        Horovod would apply that change to the reduced sum of the passes, which does not exist yet.
        """
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient is not None and _recall(gradient, variable) == (_Stage.DEFERRED, False):
                raise UnsupportedError(
                    "with backward_passes_per_step, gradients cannot be changed between compute_gradients() and "
                    "apply_gradients(). Clip with the optimizer's clipnorm, global_clipnorm or clipvalue"
                )

    def to_apply(self, gradients: Sequence[Any], variables: Sequence[Any], expects_unreduced: bool) -> list[Any]:
        """Returns gradients that have been reduced once, or raises.

        Those of unknown origin are averaged, which does no harm if they have been before. They are summed only by an
        optimizer that `expects_unreduced` ones, as it has no other place to do so.
        """
        unreduced = [None] * len(gradients)
        to_compare = {}
        stages = []
        for index, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
            stage, is_same = _recall(gradient, variable)
            is_local = self.is_local(variable)
            is_fresh = stage in (None, _Stage.TAKEN_UNREDUCED)
            if stage is _Stage.DEFERRED:
                needs_reducing = True
            elif is_same or stage in (_Stage.REDUCED, _Stage.KEPT_LOCAL):
                needs_reducing = False
            else:
                needs_reducing = is_local or self.reduction.is_repeatable or (expects_unreduced and is_fresh)
            if needs_reducing:
                unreduced[index] = gradient
            elif not (gradient is None or is_same or is_local or stage is _Stage.KEPT_LOCAL):
                to_compare[index] = gradient
            stages.append(_Stage.TAKEN_UNREDUCED if is_fresh else _Stage.TAKEN_REDUCED)
        compared = dict(zip(to_compare, self._equal_everywhere(list(to_compare.values())), strict=True))
        reduced = self._reduce(unreduced, variables)
        results = [compared.get(n, gradients[n]) if new is None else new for n, new in enumerate(reduced)]
        for stage, result, variable in zip(stages, results, variables, strict=True):
            _note(stage, result, variable)
        return results

    def passed_on(self, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        """Notes the tensors that Keras has made of those from `to_apply`, without a change."""
        for gradient, variable in zip(gradients, variables, strict=True):
            if stage := _recall(gradient, variable)[0]:
                _note(stage, gradient, variable)

    def _equal_everywhere(self, gradients: list[Any]) -> list[Any]:
        """Returns the gradients once the ranks have compared them, by a reduction in which `join()` can take part."""
        if not gradients or not self.process_set.included() or len(self.process_set.ranks) == 1:
            return gradients

        def compare(*arrays: Array) -> list[bool]:
            checksum = zlib.crc32(b"".join(b"%d " % zlib.crc32(np.ascontiguousarray(array).data) for array in arrays))
            call = collective("allreduce", "checksum of the gradients", self.process_set)
            ((highest, negated_lowest),) = call.reduce_([np.array([checksum, -checksum], np.int64)], ScaledOp(Max))
            if highest != -negated_lowest:
                raise OrderError(
                    "the gradients that the optimizer is to apply differ between the ranks, although they should "
                    "have been reduced by now. Take them from the optimizer's compute_gradients() or from a "
                    "DistributedGradientTape, and change them alike on every rank"
                )
            return [True]

        parts = [[each.values, each.indices] if isinstance(each, tf.IndexedSlices) else [each] for each in gradients]
        with tf.control_dependencies(on_arrays(compare, tf.nest.flatten(parts), [tf.bool])):
            return list(map(tf.identity, gradients))

    def _reduce(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Returns the reduced gradients. One that is None stays so, and must be None on every rank."""
        size = len(self.process_set.ranks)
        if not self.process_set.included() or size == 1:
            return list(gradients)
        results = list(gradients)
        shared = {}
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
    """Returns the trainable weights of `local_layers`, which is None, a layer or a list of layers."""
    return [weight for layer in tf.nest.flatten(layers or []) for weight in layer.trainable_weights]
