"""Refuses a distributed optimizer that Keras 3's `LossScaleOptimizer` has wrapped.

That scaler skips a step when its own rank's gradients overflow, so the ranks would add up gradients of different steps.
`compile()` adds one by itself under `mixed_float16`, and Keras does not tell an optimizer that it has been wrapped. But
the scaler's `build` calls the inner optimizer's, so this file looks for the scaler among the callers.

`check_detection` proves that this works with the installed Keras, so that a change there cannot let a wrong result
through.
"""

from __future__ import annotations

import functools
import importlib
import sys
import traceback
from typing import Any

import tensorflow as tf

from meshkit.compat.horovod.common.exceptions import UnsupportedError, UsageError

_HINT = "Put it inside: hvd.DistributedOptimizer(keras.optimizers.LossScaleOptimizer(optimizer))"


def refuse_outer_scaler(optimizer: Any) -> None:
    """Raises if a loss scaler around the optimizer has called its `build`, from which this must be called."""
    if _is_called_by_scaler(optimizer):
        raise UsageError(
            "a LossScaleOptimizer, which compile() adds under mixed_float16, would skip steps on some ranks only. "
            + _HINT
        )


@functools.cache
def check_detection() -> None:
    """Raises unless a loss scaler around a trial optimizer is noticed."""
    keras = importlib.import_module("keras")
    noticed = []

    def build(optimizer: Any, variables: Any) -> None:
        noticed.append(_is_called_by_scaler(optimizer))

    # With names of their own, they leave the numbering of the script's optimizers alone.
    with tf.init_scope():
        inner = type("Trial", (keras.optimizers.SGD,), {"build": build})(name="meshkit_trial")
        keras.optimizers.LossScaleOptimizer(inner, name="meshkit_trial_scaler").build([])
    if not any(noticed):
        raise UnsupportedError(
            f"with Keras {keras.__version__}, meshkit cannot tell whether a LossScaleOptimizer wraps this optimizer, "
            "and would skip steps on some ranks only. Upgrade meshkit, or use an earlier Keras"
        )


def _is_called_by_scaler(optimizer: Any) -> bool:
    scaler_class = sys.modules["keras"].optimizers.LossScaleOptimizer
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(
        isinstance(caller, scaler_class) and getattr(caller, "inner_optimizer", None) is optimizer for caller in callers
    )
