"""The collectives that return a handle. An input must not change until that has been synchronized."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from meshkit.compat.horovod._arguments import Average, ReduceOp, ScaledOp, reduction_of
from meshkit.compat.horovod.common.exceptions import UsageError
from meshkit.compat.horovod.common.process_sets import ProcessSet, global_process_set
from meshkit.compat.horovod.torch._handle import Handle, in_current_modes
from meshkit.compat.horovod.torch._tensors import (
    Splits,
    TorchCollective,
    collective,
    copies,
    detached,
    guards_for,
    like_splits,
    overwritten,
)

Tensors = Sequence[Tensor]

_only = operator.itemgetter(0)


def grouped_allreduce_async_(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `grouped_allreduce_`."""
    reduction = reduction_of(average, op, prescale_factor, postscale_factor)
    call = collective("allreduce", name, process_set)
    results = list(tensors)
    buffers = overwritten(results)

    def finish(_: object) -> list[Tensor]:
        call.finish_reduce_(buffers, reduction)
        return results

    return Handle(call.start_reduce_(buffers, reduction), finish)


def grouped_allreduce_async(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `grouped_allreduce`."""
    tensors = list(tensors)
    handle = grouped_allreduce_async_(
        copies(tensors), average, name, op, prescale_factor, postscale_factor, process_set
    )
    return handle.then(guards_for(tensors))


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `allreduce_`."""
    handle = grouped_allreduce_async_([tensor], average, name, op, prescale_factor, postscale_factor, process_set)
    return handle.then(_only)


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `allreduce`."""
    handle = grouped_allreduce_async([tensor], average, name, op, prescale_factor, postscale_factor, process_set)
    return handle.then(_only)


def sparse_allreduce_async(
    tensor: Tensor, name: str | None = None, op: ReduceOp = Average, process_set: ProcessSet = global_process_set
) -> Handle:
    """Starts the average or sum of sparse COO tensors. Call the handle for the result, which is not coalesced."""
    if not (isinstance(tensor, Tensor) and tensor.is_sparse):
        raise UsageError("sparse_allreduce_async takes a sparse COO tensor. Use to_sparse(), or allreduce_async")
    handle = start_sparse(collective("allreduce", name, process_set), tensor, reduction_of(None, op, 1, 1))
    return _guarded(handle, tensor)


def _guarded(handle: Handle, tensor: Tensor) -> Handle:
    guard = guards_for([tensor])
    return handle.then(lambda result: guard([result])[0])


def start_sparse(call: TorchCollective, tensor: Tensor, reduction: ScaledOp) -> Handle:
    """Starts the reduction of a sparse tensor, which gathers all ranks' indices and values."""
    factor = reduction.sparse_factor(call.size)
    own = tensor.detach().coalesce()
    rows = [own.indices().t(), own.values()]
    # Entries do not show the shape that they are part of, so that is compared through the tag.
    call.tag += f" (sparse, of shape {tuple(own.shape)})"

    def assemble(gathered: list[tuple[Tensor, list[int]]]) -> Tensor:
        (indices, _), (values, _) = gathered
        call.scale_([values], factor)
        return torch.sparse_coo_tensor(indices.t(), values, own.shape, device=own.device, check_invariants=False)

    return Handle(call.start(in_current_modes(lambda: call.gather(rows)), rows), assemble)


def broadcast_async_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    """Starts `broadcast_`."""
    future = collective("broadcast", name, process_set).start_broadcast_(overwritten([tensor]), root_rank)
    return Handle(future, lambda _: tensor)


def broadcast_async(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    """Starts `broadcast`."""
    return _guarded(broadcast_async_(copies([tensor])[0], root_rank, name, process_set), tensor)


def grouped_allgather_async(
    tensors: Tensors, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    """Starts `grouped_allgather`."""
    tensors = list(tensors)
    call = collective("allgather", name, process_set)
    inputs = detached(tensors)
    return Handle(
        call.start(in_current_modes(lambda: [whole for whole, _ in call.gather(inputs)]), inputs), guards_for(tensors)
    )


def allgather_async(tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set) -> Handle:
    """Starts `allgather`."""
    return grouped_allgather_async([tensor], name, process_set).then(_only)


def alltoall_async(
    tensor: Tensor, splits: Splits = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    """Starts `alltoall`. The result is always the pair of the tensor and the number of rows from each rank."""
    call = collective("alltoall", name, process_set)
    inputs = detached([tensor])
    future = call.start(in_current_modes(lambda: call.exchange(inputs[0], splits)), inputs)
    guard = guards_for([tensor])
    return Handle(future, lambda joined: (*guard(joined[:1]), like_splits(joined[1], splits)))


def grouped_reducescatter_async(
    tensors: Tensors,
    name: str | None = None,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """Starts `grouped_reducescatter`."""
    reduction = reduction_of(None, op, prescale_factor, postscale_factor)
    tensors = list(tensors)
    call = collective("reducescatter", name, process_set)
    inputs = detached(tensors)
    return Handle(
        call.start(in_current_modes(lambda: call.reduce_scatter(inputs, reduction)), inputs), guards_for(tensors)
    )


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """Starts `reducescatter`."""
    return grouped_reducescatter_async([tensor], name, op, process_set, prescale_factor, postscale_factor).then(_only)
