"""`all_gather` and torch's autograd: the differentiable form, and a warning where the plain one cuts a graph."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from meshkit.core import stacks
from meshkit.text import warn_once
from meshkit.values import tensors

# A model's output is neither wide nor deep, and a large value is not worth a second walk.
_WIDEST, _DEEPEST = 16, 3


class Exchange(NamedTuple):
    """Two verbs of a group, each of which is the other's derivative."""

    gather: Callable[[Any], list[Any]]
    # Takes a tensor for each rank, and returns the sum of those that are for this one.
    sum_own: Callable[[list[Any]], Any]


def differentiable_gather(tensor: Any, first: Callable[[Any], list[Any]], later: Exchange) -> list[Any]:
    return list(_functions()[0].apply(first, later, tensor))


@functools.cache
def _functions() -> tuple[Any, Any]:
    function: Any = tensors.torch().autograd.Function

    class Gather(function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, gather: Callable[[Any], list[Any]], later: Exchange, tensor: Any) -> Any:
            context.later = later
            return tuple(part.to(tensor.device) for part in gather(tensor.detach()))

        @staticmethod
        def backward(context: Any, *gradients: Any) -> Any:
            return None, None, SumOwn.apply(context.later, *gradients)

    class SumOwn(function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, later: Exchange, *parts: Any) -> Any:
            context.later = later
            return later.sum_own([part.detach() for part in parts]).to(parts[0].device)

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            return None, *Gather.apply(context.later.gather, context.later, gradient)

    return Gather, SumOwn


def warn_if_graph_is_cut(value: Any) -> None:
    if _has_graph(value, _DEEPEST) and sys.modules["torch"].is_grad_enabled():
        site = str(stacks.call_site())
        warn_once(
            site,
            f"all_gather at {site} returns copies without a graph, so no gradient will flow back through them. "
            "Pass one tensor with differentiable=True, or detach() it if that is meant",
        )


def _has_graph(value: Any, depth: int) -> bool:
    """A scalar is a loss that is being logged, and a Parameter arrives as one."""
    if tensors.is_tensor(value):
        return bool(value.requires_grad and value.numel() > 1 and type(value).__name__ != "Parameter")
    if not depth or not isinstance(value, (list, tuple, Mapping)):
        return False
    items = value.values() if isinstance(value, Mapping) else value
    return any(_has_graph(item, depth - 1) for item in itertools.islice(items, _WIDEST))
