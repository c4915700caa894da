"""Makes an optimizer of Keras 3 or of Keras 2, current or legacy, reduce its gradients before it clips them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from meshkit.compat.horovod._arguments import Average, ReduceOp, checked_passes, gradient_reduction
from meshkit.compat.horovod.common.exceptions import UnsupportedError, UsageError
from meshkit.compat.horovod.common.process_sets import ProcessSet, global_process_set
from meshkit.compat.horovod.tensorflow import _loss_scaling
from meshkit.compat.horovod.tensorflow._bridge import NO_SESSIONS, untraced
from meshkit.compat.horovod.tensorflow._compression import Compression
from meshkit.compat.horovod.tensorflow._gradients import GradientReducer

Methods = dict[str, Callable[..., Any]]


class _Accumulator:
    """Adds gradients up locally, and lets every nth pass take the step."""

    def __init__(self, passes: int, average: bool) -> None:
        self.passes = checked_passes(passes)
        self._divisor = passes if average else 1
        self._count: Any = None
        self._sums: dict[int, Any] = {}  # by id of the variable

    def apply(
        self, optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any], step: Callable[[Sequence[Any]], Any]
    ) -> Any:
        """Adds one pass's gradients to the sums, and on the last pass calls `step` with those."""
        if self.passes == 1:
            return step(gradients)
        pairs = list(zip(gradients, variables, strict=True))
        with tf.init_scope():
            if self._count is None:
                self._count = tf.Variable(0, trainable=False)
            for gradient, variable in pairs:
                if gradient is not None and id(variable) not in self._sums:
                    self._sums[id(variable)] = tf.Variable(tf.zeros(variable.shape, gradient.dtype), trainable=False)
        for gradient, variable in pairs:
            if gradient is not None:
                self._sums[id(variable)].assign_add(tf.convert_to_tensor(gradient))
        sums = [self._sums.get(id(variable)) for variable in variables]

        def take_step() -> None:
            step([None if each is None else each / self._divisor for each in sums])
            for each in (self._count, *sums):
                if each is not None:
                    each.assign(tf.zeros_like(each))

        def skip_step() -> None:
            optimizer.iterations.assign_add(1)  # as in Horovod, schedules count passes

        tf.cond(self._count.assign_add(1) >= self.passes, take_step, skip_step)
        return optimizer.iterations


def _keras_3_methods(base: Any, reducer: GradientReducer, accumulator: _Accumulator) -> Methods:
    """Returns the methods that make a subclass of `base`, an optimizer of Keras 3, reduce its gradients."""

    def apply(self: Any, grads: Iterable[Any], trainable_variables: Any = None) -> Any:
        gradients = list(grads)
        variables = list(self._trainable_variables if trainable_variables is None else trainable_variables)
        if not variables:  # Keras says what is wrong
            return base.apply(self, gradients, trainable_variables)
        if accumulator.passes > 1:  # no variable can be made in a branch
            build(self, variables)

        def step(sums: Sequence[Any]) -> Any:
            return base.apply(self, reducer.to_apply(sums, variables, expects_unreduced=True), trainable_variables)

        return accumulator.apply(self, gradients, variables, step)

    def checked_build(self: Any, variables: Any) -> Any:
        _loss_scaling.refuse_outer_scaler(self)
        return base.build(self, variables)

    return {"apply": apply, "build": checked_build}


def _keras_2_methods(base: Any, reducer: GradientReducer, accumulator: _Accumulator) -> Methods:
    """Returns the methods that make a subclass of `base`, an optimizer of Keras 2, reduce its gradients.

    A loss scaler calls the hook that aggregates, before it looks for an overflow. A script may skip that hook.
    """
    prefix = "_" if is_legacy(base) else ""
    computing, aggregating = f"{prefix}compute_gradients", f"{prefix}aggregate_gradients"

    def compute(self: Any, *arguments: Any, **options: Any) -> Any:
        gradients, variables = _unzipped(getattr(base, computing)(self, *arguments, **options))
        if accumulator.passes > 1:
            reducer.defer(gradients, variables)
        else:
            gradients = reducer.computed(gradients, variables)
        return list(zip(gradients, variables, strict=True))

    def reduced_once(gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        return list(zip(reducer.to_apply(gradients, variables, expects_unreduced=False), variables, strict=True))

    def aggregate(self: Any, grads_and_vars: Iterable[Any]) -> Any:
        pairs = list(getattr(base, aggregating)(self, reduced_once(*_unzipped(grads_and_vars))))
        reducer.passed_on(*_unzipped(pairs))
        return pairs

    def apply_gradients(self: Any, grads_and_vars: Iterable[Any], *arguments: Any, **options: Any) -> Any:
        gradients, variables = _unzipped(grads_and_vars)
        reducer.refuse_changed(gradients, variables)

        def step(sums: Sequence[Any]) -> Any:
            return base.apply_gradients(self, reduced_once(sums, variables), *arguments, **options)

        return accumulator.apply(self, gradients, variables, step)

    return {computing: compute, aggregating: aggregate, "apply_gradients": apply_gradients}


def _unzipped(pairs: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    pairs = list(pairs)
    return [gradient for gradient, _ in pairs], [variable for _, variable in pairs]


def is_legacy(optimizer: Any) -> bool:
    return hasattr(optimizer, "get_slot")


def innermost(optimizer: Any) -> Any:
    """Returns the optimizer inside a loss scaler, or else the optimizer itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    """Makes the optimizer's state, unless it has that."""
    if is_legacy(optimizer):
        innermost(optimizer)._create_all_weights(variables)
    elif not getattr(optimizer, "built", False):
        optimizer.build(variables)


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: ReduceOp = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Makes a Keras optimizer apply the gradients' average over all ranks, and returns it. It keeps its state."""
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        raise UnsupportedError(f"{NO_SESSIONS}, with an optimizer of Keras")
    if isinstance(optimizer, type) or not hasattr(optimizer, "apply_gradients"):
        raise UsageError(f"expected an optimizer of Keras, such as keras.optimizers.SGD(), not {optimizer!r:.100}")
    if any(hasattr(each, "register_local_var") for each in (optimizer, innermost(optimizer))):
        raise UsageError("this optimizer is distributed already. Wrap it only once")
    reduction = gradient_reduction(op, gradient_predivide_factor)
    reducer = GradientReducer(reduction, compression, sparse_as_dense, process_set, scale_local_gradients, name)
    accumulator = _Accumulator(backward_passes_per_step, average_aggregated_gradients)
    if hasattr(optimizer, "stateless_apply"):  # Keras 3
        _loss_scaling.check_detection()
        _extend(optimizer, _keras_3_methods(type(optimizer), reducer, accumulator), reducer)
    else:
        inner = innermost(optimizer)
        _extend(inner, _keras_2_methods(type(inner), reducer, accumulator), reducer)
    return optimizer


def _extend(optimizer: Any, methods: Methods, reducer: GradientReducer) -> None:
    """Makes an optimizer an instance of a subclass with these methods.

    A new optimizer would lack this one's state, and a loss scaler or a loaded model would go on using this one.
    """
    base = type(optimizer)
    members: dict[str, Any] = {name: untraced(method) for name, method in methods.items()}
    # Under the base's name and module, a saved model loads without meshkit too.
    members |= {"register_local_var": staticmethod(reducer.keep_local), "__module__": base.__module__}
    object.__setattr__(optimizer, "__class__", type(base.__name__, (base,), members))
