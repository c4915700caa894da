"""The collectives that return when they are done. Those that return new tensors are differentiable."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshkit.compat.horovod._arguments import Average, ReduceOp, ScaledOp, Sum, UsageError, reduction_of, tag_of
from meshkit.compat.horovod._basics import job, rank, size
from meshkit.compat.horovod.torch import _verbs
from meshkit.compat.horovod.torch._compression import Compression, Compressor

Tensors = Sequence[Tensor]
Step = Callable[[list[Tensor]], Tensors]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, forward: Step, backward: Step, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.step_back = backward
        return tuple(forward(_verbs.detached(tensors)))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *context.step_back(list(gradients))


def _differentiable(
    forward: Step, backward: Step, tensors: Tensors, compression: Compressor = Compression.none
) -> list[Tensor]:
    _verbs.detached(tensors)  # for its checks, before a compressor trips over the value
    compressed = [compression.compress(tensor) for tensor in tensors]
    results = _Collective.apply(forward, backward, *(tensor for tensor, _ in compressed))  # type: ignore[no-untyped-call]
    return [compression.decompress(result, context) for result, (_, context) in zip(results, compressed, strict=True)]


def _gradient_of(name: str | None) -> str:
    return f"gradient of {name or 'an unnamed call'}"


def _check_linear(reduction: ScaledOp) -> None:
    if reduction.op not in (Average, Sum):
        raise UsageError(f"a reduction with hvd.{reduction.op.name} has no gradient. Detach its input")


def grouped_allreduce(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """`allreduce` of several tensors in one call."""
    reduction = reduction_of(average, op, prescale_factor, postscale_factor)

    def forward(inputs: list[Tensor]) -> Tensors:
        return _verbs.reduce_(job().group, _verbs.copies(inputs), reduction, tag_of(name))

    def backward(gradients: list[Tensor]) -> Tensors:
        _check_linear(reduction)
        return grouped_allreduce(gradients, None, _gradient_of(name), Compression.none, *reduction)

    return _differentiable(forward, backward, tensors, compression)


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Returns the average over all ranks, or the reduction that `op` names."""
    return grouped_allreduce([tensor], average, name, compression, op, prescale_factor, postscale_factor)[0]


def grouped_allreduce_(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """`grouped_allreduce` in place."""
    reduction = reduction_of(average, op, prescale_factor, postscale_factor)
    _verbs.reduce_(job().group, _verbs.detached(tensors), reduction, tag_of(name))
    return list(tensors)


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """`allreduce` in place."""
    return grouped_allreduce_([tensor], average, name, op, prescale_factor, postscale_factor)[0]


def grouped_allgather(tensors: Tensors, name: str | None = None) -> list[Tensor]:
    """`allgather` of several tensors."""
    own_rows: list[slice | int] = []

    def forward(inputs: list[Tensor]) -> Tensors:
        gathered = _verbs.gather(job().group, inputs, tag_of(name))
        for tensor, (_, lengths) in zip(inputs, gathered, strict=True):
            start = sum(lengths[: rank()])
            own_rows.append(slice(start, start + len(tensor)) if tensor.ndim else start)
        return [whole for whole, _ in gathered]

    def backward(gradients: list[Tensor]) -> Tensors:
        averages = grouped_allreduce(gradients, name=_gradient_of(name))
        return [average[rows] for average, rows in zip(averages, own_rows, strict=True)]

    return _differentiable(forward, backward, tensors)


def allgather(tensor: Tensor, name: str | None = None) -> Tensor:
    """Joins every rank's tensor on the first axis, whose length may differ."""
    return grouped_allgather([tensor], name)[0]


def broadcast(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    """Returns the root's tensor. Every rank gives one of the same shape and dtype."""

    def forward(inputs: list[Tensor]) -> Tensors:
        return [broadcast_(inputs[0].clone(), root_rank, name)]

    def backward(gradients: list[Tensor]) -> Tensors:
        average = allreduce(gradients[0], name=_gradient_of(name))
        return [average if rank() == root_rank else average.zero_()]

    return _differentiable(forward, backward, [tensor])[0]


def broadcast_(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    """`broadcast` in place."""
    job().group.broadcast_(_verbs.detached([tensor]), root=root_rank, tag=tag_of(name))
    return tensor


def alltoall(tensor: Tensor, splits: _verbs.Splits = None, name: str | None = None) -> Any:
    """Sends `splits[r]` rows to rank r, or equal shares, and joins what arrives.

    With `splits`, it returns that tensor and the number of rows from each rank.
    """
    received: list[int] = []

    def forward(inputs: list[Tensor]) -> Tensors:
        whole, received[:] = _verbs.exchange(job().group, inputs[0], splits, tag_of(name))
        return [whole]

    def backward(gradients: list[Tensor]) -> Tensors:
        return [alltoall(gradients[0], received, _gradient_of(name))[0]]

    [result] = _differentiable(forward, backward, [tensor])
    return result if splits is None else (result, _verbs.like_splits(received, splits))


def grouped_reducescatter(
    tensors: Tensors,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: ReduceOp = Average,
    *,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """`reducescatter` of several tensors in one call."""
    reduction = reduction_of(None, op, prescale_factor, postscale_factor)

    def forward(inputs: list[Tensor]) -> Tensors:
        return _verbs.reduce_scatter(job().group, inputs, reduction, tag_of(name))

    def backward(gradients: list[Tensor]) -> Tensors:
        _check_linear(reduction)
        # Horovod's convention, which makes up for the average in the gradient of allgather.
        factor = prescale_factor * postscale_factor * (size() if op is Sum else 1)
        return grouped_allgather([gradient * factor for gradient in gradients], _gradient_of(name))

    return _differentiable(forward, backward, tensors, compression)


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: ReduceOp = Average,
    *,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Returns this rank's rows of the average, or of the reduction that `op` names. Low ranks get the odd rows."""
    return grouped_reducescatter(
        [tensor], name, compression, op, prescale_factor=prescale_factor, postscale_factor=postscale_factor
    )[0]
