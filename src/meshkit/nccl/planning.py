"""Turns a verb on CUDA tensors into NCCL calls that mean what the verb means on the CPU.

Each planner appends its calls to `plan`, and returns a function that gives the result once they are done.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from meshkit.collectives.reducing import share_of
from meshkit.core.call import Call
from meshkit.nccl.binding import DataType, RedOp
from meshkit.nccl.communicator import Operation
from meshkit.values import tensors

Finish = Callable[[], Any]
# Given a contiguous tensor, a reduction and whether the tensor is ours to overwrite: the result's tensor.
_Mover = Callable[[Any, RedOp, bool], Any]


def working_dtype(dtype: Any, op: str) -> Any:
    """The result's dtype, as on the CPU."""
    torch = tensors.torch()
    if op == "mean" and not (dtype.is_floating_point or dtype.is_complex):
        return torch.float64
    return torch.int64 if dtype == torch.bool and op in ("sum", "prod") else dtype


def lacks(dtype: Any, op: str) -> str | None:
    """Why NCCL cannot do this reduction, if it cannot."""
    name = tensors.name_of(working_dtype(dtype, op))
    if name in DataType.__members__ or name == "bool" or (dtype.is_complex and op in ("sum", "mean")):
        return None
    return f"NCCL cannot take the {op} of {name} tensors: convert them to a dtype that it has, such as float32"


def _plain(tensor: Any) -> Any:
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def _counted(tensor: Any) -> tuple[int, int]:
    """A tensor's count and data type in a reduction. Complex numbers are pairs, and bools are bytes."""
    if tensor.dtype.is_complex:
        return 2 * tensor.numel(), DataType[f"float{4 * tensor.element_size()}"]
    name = tensors.name_of(tensor.dtype)
    return tensor.numel(), DataType["uint8" if name == "bool" else name]


def _as_bytes(tensor: Any) -> tuple[int, int]:
    return tensor.numel() * tensor.element_size(), DataType.uint8


def _reduction(tensor: Any, op: str, in_place: bool, move: _Mover) -> Finish:
    source = _plain(tensor).to(working_dtype(tensor.dtype, op))
    is_copy = source.data_ptr() != tensor.data_ptr()
    # NCCL's min and max ignore a NaN, where NumPy's pass it on. So the NaNs' places are reduced too.
    nans = move(source.isnan(), RedOp.max, True) if op in ("min", "max") and source.is_floating_point() else None
    result = move(source, RedOp[op], in_place or is_copy)

    def finish() -> Any:
        if nans is not None:
            result.masked_fill_(nans, float("nan"))
        if in_place and is_copy:
            tensor.detach().copy_(result)
        elif in_place:
            tensors.mark_changed(tensor)
        return result

    return finish


def all_reduce(call: Call, plan: list[Operation], tensor: Any, op: str, in_place: bool = False) -> Finish:
    def move(source: Any, reduction: RedOp, ours: bool) -> Any:
        result = source if ours else source.new_empty(source.shape)
        plan.append(Operation("AllReduce", source, result, (*_counted(source), reduction)))
        return result

    return _reduction(tensor, op, in_place, move)


def reduce(call: Call, plan: list[Operation], tensor: Any, op: str, root: int) -> Finish:
    def move(source: Any, reduction: RedOp, ours: bool) -> Any:
        # Off the root, NCCL writes nothing.
        result = source if ours or call.topology.rank != root else source.new_empty(source.shape)
        plan.append(Operation("Reduce", source, result, (*_counted(source), reduction, root)))
        return result

    finish = _reduction(tensor, op, False, move)
    return finish if call.topology.rank == root else lambda: None


def reduce_scatter(call: Call, plan: list[Operation], tensor: Any, op: str) -> Finish:
    def move(source: Any, reduction: RedOp, ours: bool) -> Any:
        shares = [source[share_of(len(source), call.topology.size, rank)] for rank in range(call.topology.size)]
        result = source.new_empty(shares[call.topology.rank].shape)
        if len(source) % call.topology.size == 0:
            plan.append(Operation("ReduceScatter", source, result, (*_counted(result), reduction)))
        else:  # NCCL's own call wants equal shares
            for rank, share in enumerate(shares):
                target = result if rank == call.topology.rank else share
                plan.append(Operation("Reduce", share, target, (*_counted(share), reduction, rank)))
        return result

    return _reduction(tensor, op, False, move)


def broadcast_(call: Call, plan: list[Operation], tensor: Any, root: int) -> Finish:
    memory = _plain(tensor)
    plan.append(Operation("Broadcast", memory, memory, (*_as_bytes(memory), root)))
    if call.topology.rank == root:
        return lambda: None
    is_copy = memory.data_ptr() != tensor.data_ptr()
    return lambda: tensor.detach().copy_(memory) if is_copy else tensors.mark_changed(tensor)


def all_gather(call: Call, plan: list[Operation], tensor: Any) -> Finish:
    source = _plain(tensor)
    result = source.new_empty((call.topology.size, *source.shape))
    plan.append(Operation("AllGather", source, result, _as_bytes(source)))
    return lambda: list(result.unbind())
