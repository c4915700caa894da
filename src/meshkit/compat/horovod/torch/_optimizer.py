"""`hvd.DistributedOptimizer`, which reduces the gradients before each step."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from meshkit.compat.horovod._arguments import Average, ReduceOp, checked_passes, gradient_reduction
from meshkit.compat.horovod.common.exceptions import OrderError, UsageError
from meshkit.compat.horovod.common.process_sets import ProcessSet, global_process_set
from meshkit.compat.horovod.torch._broadcasts import keeping_param_groups
from meshkit.compat.horovod.torch._buckets import ReducerOptions
from meshkit.compat.horovod.torch._compression import Compression, Compressor
from meshkit.compat.horovod.torch._gradients import GradientReducer


class _Distributed(torch.optim.Optimizer):
    """A mixin that goes in front of the optimizer's own class."""

    _reducer: GradientReducer
    # By id of the parameter, in the model's order.
    _names: dict[int, str]
    _skipping = False

    @property
    def backward_passes_per_step(self) -> int:
        return self._reducer.passes_per_step

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Sets how many backward passes add up locally before their gradients are reduced."""
        self._refuse_unreduced_gradients("set_backward_passes_per_step()")
        self._reducer.passes_per_step = checked_passes(passes)

    def _watch_parameters(self) -> None:
        own = {id(p): p for group in self.param_groups for p in group["params"]}
        for key in own:
            if key not in self._names:
                self._names[key] = f"parameter {len(self._names)}"
        self._reducer.watch([(name, own[key]) for key, name in self._names.items() if key in own])

    def _refuse_unreduced_gradients(self, call: str) -> None:
        if self._reducer.has_unreduced_gradients():
            raise OrderError(
                f"{call} came after backward(), while its gradients are being reduced. Call synchronize() first"
            )

    def synchronize(self) -> None:
        """Waits until every gradient is reduced."""
        self._watch_parameters()  # some may have been added or unfrozen
        self._reducer.finish_step()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Keeps a `step()` in the block from reducing the gradients, which `synchronize()` has done already."""
        self._skipping = True
        try:
            yield
        finally:
            self._skipping = False

    def step(self, closure: Callable[[], Any] | None = None, **keywords: Any) -> Any:
        def closure_then_synchronize() -> Any:
            assert closure is not None
            loss = closure()
            self.synchronize()
            return loss

        if self._skipping:
            self._refuse_unreduced_gradients("step() under skip_synchronize()")
        elif closure is None:
            is_second_time = self._reducer.is_reduced and not self._reducer.has_unreduced_gradients()
            self.synchronize()  # it raises if that would change the gradients
            if is_second_time:
                message = "step() after synchronize() reduces the gradients again. Call it under skip_synchronize()"
                warnings.warn(message, stacklevel=2)
        try:
            if closure is None:
                return super().step(**keywords)
            return super().step(closure if self._skipping else closure_then_synchronize, **keywords)
        finally:
            self._reducer.is_reduced = False

    # The optimizer's own `step` runs the step hooks. Without this mark, loading a state would add them here too.
    step.hooked = True  # type: ignore[attr-defined]

    def load_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        with keeping_param_groups(self):
            super().load_state_dict(*arguments, **keywords)

    def zero_grad(self, *arguments: Any, **keywords: Any) -> None:
        self._refuse_unreduced_gradients("zero_grad()")
        super().zero_grad(*arguments, **keywords)

    def __getstate__(self) -> NoReturn:
        raise UsageError("a DistributedOptimizer cannot be pickled or copied. Save its state_dict()")


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: ReduceOp = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns an optimizer of a subclass, whose `step` uses the gradients' average over all ranks.

    It shares the given one's state and parameter groups. Every rank must make its optimizers in the same order.
    `num_groups` and `groups` have no effect, since gradients are always grouped.
    """
    if isinstance(optimizer, _Distributed):
        raise UsageError("this optimizer is distributed already. Wrap it only once")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError("LBFGS searches on each rank's own loss, so the ranks would part. Use another optimizer")
    reduction = gradient_reduction(op, gradient_predivide_factor)
    only_sparse = isinstance(optimizer, torch.optim.SparseAdam)
    options = ReducerOptions(reduction, compression, sparse_as_dense and not only_sparse, only_sparse, process_set)
    names = {} if named_parameters is None else _checked_names(list(named_parameters), optimizer)
    distributed: Any = object.__new__(type(type(optimizer).__name__, (_Distributed, type(optimizer)), {}))
    # A scheduler leaves a `step` on the instance, which would go around the reduction.
    vars(distributed).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    # Or a GradScaler would let a fused optimizer skip a step by its own rank's overflow, and nothing would show it.
    distributed._step_supports_amp_scaling = False
    distributed._names = names
    distributed._reducer = GradientReducer(options, 1)
    distributed.set_backward_passes_per_step(backward_passes_per_step)
    distributed._watch_parameters()
    return distributed


def _checked_names(pairs: list[tuple[str, Tensor]], optimizer: torch.optim.Optimizer) -> dict[int, str]:
    """Returns each parameter's name by its id, or raises if the names are no use."""
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise UsageError("named_parameters must be pairs of a name and a parameter, as from model.named_parameters()")
    if len(dict(pairs)) < len(pairs):
        raise UsageError("named_parameters repeats a name. Give each model's names a prefix of their own")
    names = {id(parameter): name for name, parameter in pairs}
    if any(id(p) not in names for group in optimizer.param_groups for p in group["params"]):
        raise UsageError("named_parameters lacks some of the optimizer's parameters. Name all of them, or none")
    return names
