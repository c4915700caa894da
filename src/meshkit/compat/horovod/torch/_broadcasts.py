"""Gives every rank the root's weights and optimizer state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from meshkit import internal
from meshkit.compat.horovod._basics import allgather_object, broadcast_object, rank
from meshkit.compat.horovod.common.exceptions import HorovodErrors, MismatchError, UsageError
from meshkit.compat.horovod.common.process_sets import global_process_set
from meshkit.compat.horovod.torch._tensors import collective

_STATE = "broadcast_optimizer_state"


def broadcast_parameters(params: Mapping[str, Tensor] | Iterable[Tensor | tuple[str, Tensor]], root_rank: int) -> None:
    """Overwrites a `state_dict()`, `named_parameters()` or `parameters()` with the root's."""
    items: Iterable[Any] = params.items() if isinstance(params, Mapping) else params
    named = [item if isinstance(item, tuple) else (index, item) for index, item in enumerate(items)]
    if not named and isinstance(params, Iterator):
        raise UsageError("this iterator of parameters is empty, and may have been used up. Pass model.state_dict()")
    buffers = {}
    for name, tensor in named:
        if not isinstance(tensor, Tensor):
            raise UsageError(f"{name!r} is a {type(tensor).__name__}, not a tensor. Send it with broadcast_object")
        if name in buffers:
            raise UsageError(f"two parameters are named {name!r}. Give each a name of its own")
        buffers[name] = tensor.detach()
    collective("broadcast", "broadcast_parameters", global_process_set).broadcast_(buffers, root_rank)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Gives the optimizer the root's state and hyperparameters.

    As in Horovod, a root without state gets some from a step on gradients of zero, which stay. Here every rank takes
    that step with it, so weight decay acts alike on all. `model` tells which of the gradients are sparse.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError("the state of LBFGS cannot be broadcast, since it has none without a closure")
    # load_state_dict compares only counts, and only on the rank that loads.
    layout = [[(tuple(p.shape), str(p.dtype)) for p in each["params"]] for each in optimizer.param_groups]
    layouts = allgather_object(layout, _STATE)
    if odd := [rank for rank, theirs in enumerate(layouts) if theirs != layouts[0]]:
        raise HorovodErrors().located(
            MismatchError,
            f"the optimizers of rank 0 and rank {odd[0]} differ in the number, shapes or dtypes of their parameters",
            odd,
        )
    if not _copy_state(optimizer, root_rank):
        _step_on_zeros(optimizer, model)
        _copy_state(optimizer, root_rank)


def _copy_state(optimizer: torch.optim.Optimizer, root_rank: int) -> bool:
    """Loads the root's state into every other rank's optimizer. Returns whether the root has any."""
    is_root = rank() == root_rank
    own = internal.map_leaves(optimizer.state_dict(), _detached) if is_root else {}
    state = broadcast_object(own, root_rank, _STATE)
    if not is_root:
        with keeping_param_groups(optimizer):
            optimizer.load_state_dict(state)
    return bool(state["state"])


def _detached(path: str, leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


def _step_on_zeros(optimizer: torch.optim.Optimizer, model: torch.nn.Module | None) -> None:
    """Takes a step on gradients of zero, which makes the optimizer's state."""
    modules = [] if model is None else model.modules()
    tables = [module for module in modules if getattr(module, "sparse", False) is True]
    sparse = {id(parameter) for table in tables for parameter in table.parameters()}
    for parameter in (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad):
        zeros = torch.zeros_like(parameter)
        is_sparse = isinstance(optimizer, torch.optim.SparseAdam) or (
            isinstance(optimizer, torch.optim.SGD) and id(parameter) in sparse
        )
        parameter.grad = zeros.to_sparse(1) if is_sparse else zeros
    with getattr(optimizer, "skip_synchronize", contextlib.nullcontext)():
        optimizer.step()


@contextlib.contextmanager
def keeping_param_groups(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Keeps an optimizer's `param_groups` the same objects while the block loads a state.

    Loading replaces them, but a scheduler from before DistributedOptimizer writes to the old ones.
    """
    param_groups = optimizer.param_groups
    yield
    for old, new in zip(param_groups, list(map(dict, optimizer.param_groups)), strict=True):
        old.clear()
        old.update(new)
    optimizer.param_groups = param_groups
