"""The collectives that return when they are done. Those that return new tensors are differentiable.

The gradients are Horovod's. That of `allreduce` is the same `allreduce`, and that of `alltoall` is the reverse one.
`allgather` gets this rank's rows of the average. `broadcast` gets the average on the root, and zero elsewhere.
`reducescatter` gets an `allgather`, times `size()` for `Sum`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshkit.compat.horovod._arguments import Average, ReduceOp, gradient_of, reduction_of
from meshkit.compat.horovod._basics import rank
from meshkit.compat.horovod.common.process_sets import ProcessSet, global_process_set
from meshkit.compat.horovod.torch._compression import Compression, Compressor
from meshkit.compat.horovod.torch._tensors import Splits, collective, copies, detached, like_splits, overwritten

Tensors = Sequence[Tensor]
Transform = Callable[[list[Tensor]], Tensors]


class _Differentiable(torch.autograd.Function):
    """An operation for autograd, made of two functions on lists of tensors."""

    @staticmethod
    def forward(context: Any, forward: Transform, backward: Transform, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.step_back = backward
        return tuple(forward(detached(tensors)))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *context.step_back(list(gradients))


def _differentiable(
    forward: Transform, backward: Transform, tensors: Tensors, compression: Compressor = Compression.none
) -> list[Tensor]:
    """Returns `forward(tensors)`, with `backward` as its gradient and with the compression around it."""
    detached(tensors)  # for its checks, before a compressor trips over the value
    compressed = [compression.compress(tensor) for tensor in tensors]
    results = _Differentiable.apply(forward, backward, *(tensor for tensor, _ in compressed))  # type: ignore[no-untyped-call]
    return [compression.decompress(result, context) for result, (_, context) in zip(results, compressed, strict=True)]


def grouped_allreduce(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Does `allreduce` on several tensors in one call."""
    reduction = reduction_of(average, op, prescale_factor, postscale_factor)
    call = collective("allreduce", name, process_set)

    def backward(gradients: list[Tensor]) -> Tensors:
        reduction.check_differentiable()
        return grouped_allreduce(gradients, None, gradient_of(name), Compression.none, *reduction, process_set)

    return _differentiable(lambda inputs: call.reduce_(copies(inputs), reduction), backward, tensors, compression)


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the average over all ranks, or the reduction that `op` names."""
    [result] = grouped_allreduce(
        [tensor], average, name, compression, op, prescale_factor, postscale_factor, process_set
    )
    return result


def grouped_allreduce_(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Does `grouped_allreduce` in place."""
    reduction = reduction_of(average, op, prescale_factor, postscale_factor)
    tensors = list(tensors)
    collective("allreduce", name, process_set).reduce_(overwritten(tensors), reduction)
    return tensors


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Does `allreduce` in place."""
    return grouped_allreduce_([tensor], average, name, op, prescale_factor, postscale_factor, process_set)[0]


def grouped_allgather(
    tensors: Tensors, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    """Does `allgather` on several tensors."""
    call = collective("allgather", name, process_set)
    own_rows: list[slice | int] = []

    def forward(inputs: list[Tensor]) -> Tensors:
        gathered = call.gather(inputs)
        for tensor, (_, lengths) in zip(inputs, gathered, strict=True):
            start = sum(lengths[: call.rank])
            own_rows.append(slice(start, start + len(tensor)) if tensor.ndim else start)
        return [whole for whole, _ in gathered]

    def backward(gradients: list[Tensor]) -> Tensors:
        averages = grouped_allreduce(gradients, name=gradient_of(name), process_set=process_set)
        return [average[rows] for average, rows in zip(averages, own_rows, strict=True)]

    return _differentiable(forward, backward, tensors)


def allgather(tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set) -> Tensor:
    """Joins every rank's tensor on the first axis, whose length may differ."""
    return grouped_allgather([tensor], name, process_set)[0]


def broadcast(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Returns the root's tensor. Every rank gives one of the same shape and dtype."""

    def forward(inputs: list[Tensor]) -> Tensors:
        return [broadcast_(inputs[0].clone(), root_rank, name, process_set)]

    def backward(gradients: list[Tensor]) -> Tensors:
        average = allreduce(gradients[0], name=gradient_of(name), process_set=process_set)
        return [average if rank() == root_rank else average.zero_()]

    return _differentiable(forward, backward, [tensor])[0]


def broadcast_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Does `broadcast` in place."""
    collective("broadcast", name, process_set).broadcast_(overwritten([tensor]), root_rank)
    return tensor


def alltoall(
    tensor: Tensor, splits: Splits = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Sends `splits[r]` rows to rank r, or equal shares, and joins what arrives.

    With `splits`, it returns that tensor and the number of rows from each rank.
    """
    received: list[int] = []

    def forward(inputs: list[Tensor]) -> Tensors:
        whole, lengths = collective("alltoall", name, process_set).exchange(inputs[0], splits)
        received.extend(lengths)
        return [whole]

    def backward(gradients: list[Tensor]) -> Tensors:
        return [alltoall(gradients[0], received, gradient_of(name), process_set)[0]]

    [result] = _differentiable(forward, backward, [tensor])
    return result if splits is None else (result, like_splits(received, splits))


def grouped_reducescatter(
    tensors: Tensors,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """Does `reducescatter` on several tensors in one call."""
    reduction = reduction_of(None, op, prescale_factor, postscale_factor)
    call = collective("reducescatter", name, process_set)

    def backward(gradients: list[Tensor]) -> Tensors:
        factor = reduction.scatter_gradient_factor(call.size)
        return grouped_allgather([gradient * factor for gradient in gradients], gradient_of(name), process_set)

    return _differentiable(lambda inputs: call.reduce_scatter(inputs, reduction), backward, tensors, compression)


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Returns this rank's rows of the average, or of the reduction that `op` names. Low ranks get the odd rows."""
    return grouped_reducescatter([tensor], name, compression, op, process_set, prescale_factor, postscale_factor)[0]
