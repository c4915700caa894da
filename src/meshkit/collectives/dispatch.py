"""The verbs that a device's own library may serve better than the links do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from meshkit.collectives import allgather, planner, reducing, rooted
from meshkit.core.call import Call, Steps
from meshkit.values.ops import Op


class Backend(NamedTuple):
    all_gather: Callable[[Call, Any], Steps[list[Any]]]
    all_reduce: Callable[[Call, Any, Op | str], Steps[Any]]
    all_reduce_: Callable[[Call, Any, Op | str], Steps[Any]]
    # With True, CUDA tensors are answered on their own device.
    all_to_all: Callable[[Call, Any, bool], Steps[list[Any]]]
    broadcast_: Callable[[Call, Any, int], Steps[Any]]
    reduce: Callable[[Call, Any, Op | str, int], Steps[Any]]
    reduce_scatter: Callable[[Call, Any, Op | str], Steps[Any]]


HOST = Backend(
    allgather.all_gather,
    reducing.all_reduce,
    planner.all_reduce_,
    lambda call, values, stay_on_gpu: rooted.all_to_all(call, values),
    planner.broadcast_,
    reducing.reduce,
    reducing.reduce_scatter,
)
