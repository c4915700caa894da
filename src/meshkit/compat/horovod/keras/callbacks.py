"""`hvd.callbacks`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from meshkit.compat.horovod import _arguments, _basics
from meshkit.compat.horovod.keras import _optimizer, _verbs

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

_Logs = dict[str, Any] | None


def _refuse_device(device: str) -> None:
    if device:
        raise _arguments.UsageError("meshkit moves these values through host memory: leave out `device`")


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Gives every rank the root's weights and optimizer state.

    It does so before the first batch if the model is built, and after it for the variables that it creates.
    """

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        _refuse_device(device)
        self.root_rank, self.broadcast_done = root_rank, False

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        # Keras 3 turns XLA on by itself where there is a GPU, which a script from Keras 2 never asked for.
        if model.jit_compile:
            warnings.warn(
                "XLA cannot compile meshkit's calls, so it is now off for this model. "
                "Pass jit_compile=False to compile()",
                stacklevel=2,
            )
            model.jit_compile, model.train_function = False, None

    def on_train_begin(self, logs: _Logs = None) -> None:
        if self.broadcast_done:
            return
        model, optimizer = self.model, self.model.optimizer
        built = _basics.allgather_object(
            (model.built, optimizer is not None and optimizer.built), "variables that exist"
        )
        if all(has_weights for has_weights, _ in built):
            # Often only the root has loaded a checkpoint, and so has the optimizer's variables.
            if any(has_state for _, has_state in built) and not optimizer.built:
                optimizer.build(model.trainable_variables)
            self._broadcast()

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        if not self.broadcast_done:
            self._broadcast()
            self.broadcast_done = True

    def _broadcast(self) -> None:
        state = getattr(self.model.optimizer, "variables", [])  # a model with its own train_step may have none
        # Not `model.variables`, whose random states would give every rank the same dropout.
        _verbs.broadcast_variables([*self.model.weights, *state], self.root_rank, "variables")


class MetricAverageCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Averages each epoch's metrics over the ranks, for the callbacks after it and for the history."""

    def __init__(self, device: str = "") -> None:
        super().__init__()
        _refuse_device(device)

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        logs = {} if logs is None else logs
        own = {name: np.asarray(value, np.float64) for name, value in logs.items()}
        averages = _basics.job().group.all_reduce(own, op="mean", tag="metrics")
        logs.update({name: value if value.ndim else float(value) for name, value in averages.items()})


class LearningRateScheduleCallback(keras.callbacks.Callback):  # type: ignore[misc]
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
        self._initial_lr, self._multiplier = initial_lr, multiplier
        self._start_epoch, self._end_epoch = start_epoch, np.inf if end_epoch is None else end_epoch
        self._staircase, self._momentum_correction = staircase, momentum_correction
        self._steps_per_epoch, self._epoch = steps_per_epoch, 0

    def _steps(self) -> int:
        if steps := self._steps_per_epoch or self.params.get("steps"):
            return int(steps)
        raise _arguments.UsageError(f"the length of an epoch is unknown. Give {type(self).__name__} steps_per_epoch")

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
        previous, optimizer.learning_rate = float(optimizer.learning_rate), rate
        # Keras's velocities include the rate. `momentum` is compiled into the step, so they are rescaled in its place.
        if self._momentum_correction and getattr(optimizer, "momentum", None) and previous:
            for variable in optimizer.variables:
                if variable.name.endswith("momentum"):
                    variable.assign(variable * (rate / previous))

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
        progress, start = min(1, (epoch + 1 / self._steps()) / self._end_epoch), 1 / _basics.size()
        return start + (1 - start) * progress

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self._verbose and epoch < self._end_epoch <= epoch + 1 and _basics.rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._initial_lr:g}.")


def __getattr__(name: str) -> object:
    cure = "Use keras.callbacks.ModelCheckpoint with save_best_only=True, on rank 0"
    raise _arguments.no_attribute(__name__, name, {"BestModelCheckpoint": cure})
