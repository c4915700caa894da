"""TensorFlow's collectives, with the arguments that they have in `horovod.keras`."""

from __future__ import annotations

from typing import Any

from meshkit.compat.horovod import tensorflow as hvd
from meshkit.compat.horovod._arguments import Average, ReduceOp


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: ReduceOp | None = None,
    compression: Any = hvd.Compression.none,
) -> Any:
    """Returns a tensor with the average over all ranks, or the reduction that `op` names."""
    return hvd.allreduce(value, average, "", "", compression, op, prescale_factor, postscale_factor, name)


def allgather(value: Any, name: str | None = None) -> Any:
    """Joins every rank's value on the first axis, whose length may differ."""
    return hvd.allgather(value, name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Returns a tensor with the root's value. Every rank gives one of the same shape and dtype."""
    return hvd.broadcast(value, root_rank, name)


def reducescatter(value: Any, name: str | None = None, op: ReduceOp = Average) -> Any:
    """Returns this rank's rows of the average, or of the reduction that `op` names."""
    return hvd.reducescatter(value, op=op, name=name)
