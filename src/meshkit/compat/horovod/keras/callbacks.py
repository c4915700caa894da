"""`hvd.callbacks`: Keras callbacks that broadcast the first state, average metrics and schedule the learning rate."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from meshkit.compat.horovod import _arguments, _basics
from meshkit.compat.horovod._job import job
from meshkit.compat.horovod.common.exceptions import HorovodErrors, UsageError
from meshkit.compat.horovod.common.process_sets import ProcessSet, global_process_set
from meshkit.compat.horovod.tensorflow import _optimizer, broadcast_variables

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

_Logs = dict[str, Any] | None


class _Callback(tf.keras.callbacks.Callback):  # type: ignore[misc]
    """A callback that also answers what Keras 2 asks of each.

    A script may use `tf_keras` although `tf.keras` is Keras 3.
    """

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks


def _slots(optimizer: Any, model: Any, names: Iterable[str]) -> list[Any]:
    """Returns a legacy optimizer's slot variables, in an order that does not depend on how it was made or loaded."""
    slots = []
    for name, variable in itertools.product(names, model.trainable_variables):
        with contextlib.suppress(KeyError):
            slots.append(optimizer.get_slot(variable, name))
    return slots


def _state(model: Any) -> list[Any]:
    """Returns the variables of the model's optimizer. A model with its own `train_step` may have none."""
    optimizer = model.optimizer
    if _optimizer.is_legacy(optimizer):
        return [optimizer.iterations, *_slots(optimizer, model, sorted(optimizer.get_slot_names()))]
    return list(getattr(optimizer, "variables", []))


def _velocities(optimizer: Any, model: Any) -> list[Any]:
    if _optimizer.is_legacy(optimizer):
        return _slots(optimizer, model, ["momentum"])
    return list(getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", []))  # SGD's, RMSprop's


class BroadcastGlobalVariablesCallback(_Callback):
    """Gives every rank the root's weights and optimizer state.

    It does so before the first batch if the model is built, and after it for the variables that it creates.
    """

    def __init__(
        self,
        root_rank: int,
        device: str = "",
        local_variables: Any = None,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.process_set = process_set
        self.broadcast_done = False
        self._local: dict[int, Any] = {}
        if hasattr(local_variables, "assign"):  # one variable, which could be iterated too
            local_variables = [local_variables]
        for variable in local_variables or ():
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Keeps a variable from being broadcast."""
        if not hasattr(var, "assign"):
            raise UsageError(f"expected a variable, such as one of layer.weights, not {type(var).__name__}")
        self._local[id(var)] = var

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        # Keras 3 turns XLA on by itself where there is a GPU, which a script from Keras 2 never asked for.
        if model.jit_compile:
            warnings.warn(
                "XLA cannot compile meshkit's calls, so it is now off for this model. "
                "Pass jit_compile=False to compile()",
                stacklevel=2,
            )
            model.jit_compile = False
            model.train_function = None

    def on_train_begin(self, logs: _Logs = None) -> None:
        if self.broadcast_done:
            return
        own = len(_state(self.model)) if self.model.built else None
        counts = _basics.allgather_object(own, "variables that exist", self.process_set)
        if None not in counts:
            # Often only the root has loaded a checkpoint, and so has the optimizer's variables.
            if own != max(counts):
                _optimizer.build(self.model.optimizer, self.model.trainable_variables)
            self._broadcast()

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        if not self.broadcast_done:
            self._broadcast()
            self.broadcast_done = True

    def _broadcast(self) -> None:
        # Not `model.variables`, whose random states would give every rank the same dropout.
        shared = [each for each in (*self.model.weights, *_state(self.model)) if id(each) not in self._local]
        broadcast_variables(shared, self.root_rank, self.process_set)


class MetricAverageCallback(_Callback):
    """Averages each epoch's metrics over the ranks, for the callbacks after it and for the history."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        logs = {} if logs is None else logs
        own = {name: np.asarray(value, np.float64) for name, value in logs.items()}
        with HorovodErrors():
            averages = job().group.all_reduce(own, op="mean", tag="metrics")
        logs.update({name: value if value.ndim else float(value) for name, value in averages.items()})


class LearningRateScheduleCallback(_Callback):
    """From `start_epoch` until `end_epoch`, sets the learning rate to `initial_lr * multiplier(epoch)`.

    A constant multiplier stands for `multiplier ** (epoch - start_epoch)`. Without `staircase`, the rate is set
    for every batch, from a fractional epoch.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        self._initial_lr = initial_lr
        self._multiplier = multiplier
        self._start_epoch = start_epoch
        self._end_epoch = np.inf if end_epoch is None else end_epoch
        self._staircase = staircase
        self._momentum_correction = momentum_correction
        self._steps_per_epoch = steps_per_epoch
        self._epoch = 0

    def _steps(self) -> int:
        if steps := self._steps_per_epoch or self.params.get("steps"):
            return int(steps)
        raise UsageError(f"the length of an epoch is unknown. Give {type(self).__name__} steps_per_epoch")

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        if not self._start_epoch <= self._epoch < self._end_epoch or (self._staircase and batch):
            return
        epoch = self._epoch if self._staircase else self._epoch + batch / self._steps()
        multiplier = self._multiplier
        factor = multiplier(epoch) if callable(multiplier) else multiplier ** (epoch - self._start_epoch)
        self._set_rate(self._initial_lr * factor)

    def _set_rate(self, rate: float) -> None:
        optimizer = _optimizer.innermost(self.model.optimizer)
        previous = float(optimizer.learning_rate)
        optimizer.learning_rate = rate
        # Keras's velocities include the rate. `momentum` may be compiled into the step, so they are rescaled instead.
        if self._momentum_correction and getattr(optimizer, "momentum", None) and previous:
            for velocity in _velocities(optimizer, self.model):
                velocity.assign(velocity * (rate / previous))

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        if logs is not None:
            logs["lr"] = float(self.model.optimizer.learning_rate)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate batch by batch, from `initial_lr / size()` to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(initial_lr, self._ramp, 0, warmup_epochs, False, momentum_correction, steps_per_epoch)
        self._verbose = verbose

    def _ramp(self, epoch: float) -> float:
        # Counted to the end of the batch, so that the last one has the full rate.
        progress = min(1, (epoch + 1 / self._steps()) / self._end_epoch)
        start = 1 / _basics.size()
        return start + (1 - start) * progress

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self._verbose and epoch < self._end_epoch <= epoch + 1 and _basics.rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._initial_lr:g}.")


def __getattr__(name: str) -> object:
    hint = "Use keras.callbacks.ModelCheckpoint with save_best_only=True, on rank 0"
    raise _arguments.no_attribute(__name__, name, {"BestModelCheckpoint": hint})
