"""The table of the verbs that NCCL can serve too, and their steps on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from meshkit.collectives import allgather, planner, reducing, rooted
from meshkit.core.call import Call, Steps
from meshkit.values.ops import Op


class Backend(NamedTuple):
    """The steps for each such verb. A process that uses CUDA has a second backend, in `nccl/`."""

    all_gather: Callable[[Call, Any], Steps[list[Any]]]
    all_reduce: Callable[[Call, Any, Op | str], Steps[Any]]
    all_reduce_: Callable[[Call, Any, Op | str], Steps[Any]]
    # With True, CUDA tensors are answered on their own device.
    all_to_all: Callable[[Call, Any, bool], Steps[list[Any]]]
    broadcast_: Callable[[Call, Any, int], Steps[Any]]
    reduce: Callable[[Call, Any, Op | str, int], Steps[Any]]
    reduce_scatter: Callable[[Call, Any, Op | str], Steps[Any]]


HOST = Backend(
    all_gather=allgather.all_gather,
    all_reduce=reducing.all_reduce,
    all_reduce_=planner.all_reduce_,
    all_to_all=lambda call, values, stay_on_gpu: rooted.all_to_all(call, values),
    broadcast_=planner.broadcast_,
    reduce=reducing.reduce,
    reduce_scatter=reducing.reduce_scatter,
)
