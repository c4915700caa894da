"""Connects the verbs to torch's autograd: the differentiable `all_gather`, and guards for what is changed in place.

A *guard* is a node of autograd's on a verb's result, which raises when a backward pass reaches it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from meshkit.values import graphs, pytree, tensors


class GatherAndAdjoint(NamedTuple):
    """Two verbs of a group, each of which is the other's derivative."""

    gather: Callable[[Any], list[Any]]
    # Takes a tensor for each rank, and returns the sum of those that are for this one.
    sum_own: Callable[[list[Any]], Any]


def differentiable_gather(tensor: Any, first: Callable[[Any], list[Any]], later: GatherAndAdjoint) -> list[Any]:
    """Gathers a tensor with `first`, and records that for autograd. Backward passes use the verbs in `later`."""
    return list(_gather_function().apply(first, later, tensor))


@functools.cache
def _gather_function() -> Any:
    """Returns the autograd function. It can be defined only once the script has imported torch."""
    function: Any = tensors.torch().autograd.Function

    class Gather(function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, gather: Callable[[Any], list[Any]], later: GatherAndAdjoint, tensor: Any) -> Any:
            context.later = later
            return tuple(part.to(tensor.device) for part in gather(tensor.detach()))

        @staticmethod
        def backward(context: Any, *gradients: Any) -> Any:
            return None, None, SumOwn.apply(context.later, *gradients)

    class SumOwn(function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, later: GatherAndAdjoint, *parts: Any) -> Any:
            context.later = later
            return later.sum_own([part.detach() for part in parts]).to(parts[0].device)

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            return None, *Gather.apply(context.later.gather, context.later, gradient)

    return Gather


def guard_buffers(value: Any) -> None:
    """Guards the tensors of a value that is changed in place."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return
    # A plain list of buffers is common, and is not worth a walk.
    is_flat = type(value) is list and {np.ndarray, torch.Tensor, torch.nn.Parameter}.issuperset(map(type, value))
    leaves = value if is_flat else pytree.leaves(value).values()
    for leaf in leaves:
        if getattr(leaf, "requires_grad", False):
            graphs.guard_in_place(leaf)
