"""Gives every rank the root's weights and optimizer state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from meshkit import MismatchError
from meshkit.compat.horovod._arguments import UsageError
from meshkit.compat.horovod._basics import job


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
    job().group.broadcast_(buffers, root=root_rank, tag="broadcast_parameters")


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Gives the optimizer the root's state and hyperparameters.

    Horovod needs `model` to make up empty state for sparse parameters. Here no state is made up.
    """
    group, tag = job().group, "broadcast_optimizer_state"
    # load_state_dict compares only counts, and only on the rank that loads.
    layout = [[(tuple(p.shape), str(p.dtype)) for p in each["params"]] for each in optimizer.param_groups]
    layouts = group.all_gather(layout, tag=tag)
    if odd := [rank for rank, theirs in enumerate(layouts) if theirs != layouts[0]]:
        raise MismatchError(
            f"the optimizers of rank 0 and rank {odd[0]} differ in the number, shapes or dtypes of their parameters",
            odd,
        )
    is_root = group.rank() == root_rank
    state = group.broadcast(optimizer.state_dict() if is_root else None, root=root_rank, tag=tag)
    if not is_root:
        with keeping_param_groups(optimizer):
            optimizer.load_state_dict(state)


@contextlib.contextmanager
def keeping_param_groups(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Loading a state replaces the groups, but a scheduler from before DistributedOptimizer writes to the old ones."""
    param_groups = optimizer.param_groups
    yield
    for old, new in zip(param_groups, list(map(dict, optimizer.param_groups)), strict=True):
        old.clear()
        old.update(new)
    optimizer.param_groups = param_groups
