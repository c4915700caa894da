"""Horovod's collectives as calls on a group. They take lists of tensors, and know nothing of autograd."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshkit import Group, MismatchError, PayloadError, internal
from meshkit.compat.horovod._arguments import Average, ScaledOp, UsageError

# A tensor joined from one piece for each rank, and the pieces' lengths.
Joined = tuple[Tensor, list[int]]
Splits = Sequence[int] | Tensor | None


def detached(tensors: Iterable[Tensor]) -> list[Tensor]:
    tensors = list(tensors)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise UsageError(f"expected a tensor, not {type(tensor).__name__}. Wrap it in torch.tensor()")
        if tensor.layout is not torch.strided:
            raise UsageError("meshkit's Horovod calls take no sparse tensors. Convert it with to_dense()")
    return [tensor.detach() for tensor in tensors]


def copies(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in detached(tensors)]


def _is_integral(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _scale(tensors: Sequence[Tensor], factor: float) -> None:
    for tensor in tensors if factor != 1 else ():
        if _is_integral(tensor):
            tensor.copy_(tensor.double() * factor)
        else:
            tensor.mul_(factor)


def _divides_afterwards(tensors: Sequence[Tensor], reduction: ScaledOp) -> bool:
    """Horovod's average of integers is an integer, and meshkit's is not."""
    return reduction.op is Average and any(map(_is_integral, tensors))


def before_reducing(tensors: Sequence[Tensor], reduction: ScaledOp) -> str:
    """Scales in place, and returns the operation for meshkit."""
    _scale(tensors, reduction.prescale)
    return "sum" if _divides_afterwards(tensors, reduction) else reduction.op.value


def after_reducing(tensors: list[Tensor], reduction: ScaledOp, size: int) -> list[Tensor]:
    _scale(tensors, reduction.postscale)
    for tensor in tensors if _divides_afterwards(tensors, reduction) else ():
        tensor.div_(size, rounding_mode="trunc" if _is_integral(tensor) else None)
    return tensors


def reduce_(group: Group, tensors: list[Tensor], reduction: ScaledOp, tag: str) -> list[Tensor]:
    group.all_reduce_(tensors, op=before_reducing(tensors, reduction), tag=tag)
    return after_reducing(tensors, reduction, group.world_size())


def reduce_scatter(group: Group, tensors: list[Tensor], reduction: ScaledOp, tag: str) -> list[Tensor]:
    if reduction.prescale != 1:
        tensors = copies(tensors)
    shares = group.reduce_scatter(tensors, op=before_reducing(tensors, reduction), tag=tag)
    return after_reducing(shares, reduction, group.world_size())


def gather(group: Group, tensors: list[Tensor], tag: str) -> list[Joined]:
    # One call for each tensor, since only a bare one can take the NCCL path. The count keeps lists in step.
    tags = [tag] if len(tensors) == 1 else [f"{tag} ({n + 1} of {len(tensors)})" for n in range(len(tensors))]
    return [
        _join(group.all_gather(tensor if tensor.ndim else tensor[None], tag=tag), tensor.device, "allgather")
        for tensor, tag in zip(tensors, tags, strict=True)
    ]


def exchange(group: Group, tensor: Tensor, splits: Splits, tag: str) -> Joined:
    size = group.world_size()
    pieces: Sequence[Tensor | str]
    try:
        pieces = tensor.split_with_sizes(_lengths(tensor, splits, size))
    except (TypeError, ValueError) as error:
        pieces = [str(error)] * size  # splits differ by rank, so the peers cannot know of this by themselves
    received = internal.all_to_all_on_device(group, pieces, tag)
    if at_fault := [rank for rank, piece in enumerate(received) if isinstance(piece, str)]:
        raise PayloadError(f"alltoall failed on rank {at_fault[0]}: {received[at_fault[0]]}", at_fault)
    return _join(received, tensor.device, "alltoall")


def _lengths(tensor: Tensor, splits: Splits, size: int) -> list[int]:
    rows = len(tensor)
    if splits is None:
        if rows % size:
            raise ValueError(f"{rows} rows do not divide among {size} ranks. Give `splits`")
        return [rows // size] * size
    lengths = [operator.index(length) for length in splits]
    if len(lengths) != size or min(lengths) < 0 or sum(lengths) != rows:
        raise ValueError(f"splits must be {size} lengths that add up to the {rows} rows, not {lengths!r:.100}")
    return lengths


def _join(pieces: list[Any], device: torch.device, verb: str) -> Joined:
    """Every rank has a piece from every rank, if only an empty one, and so all raise alike."""
    forms = [f"{piece.dtype} rows of shape {tuple(piece.shape[1:])}" for piece in pieces]
    if odd := [rank for rank, form in enumerate(forms) if form != forms[0]]:
        raise MismatchError(
            f"the tensors of {verb} may differ only in the length of their first axis, "
            f"but rank 0 has {forms[0]} and rank {odd[0]} has {forms[odd[0]]}",
            odd,
        )
    return torch.cat([piece.to(device) for piece in pieces]), [len(piece) for piece in pieces]


def like_splits(lengths: list[int], splits: Splits) -> Tensor:
    return splits.new_tensor(lengths) if isinstance(splits, Tensor) else torch.tensor(lengths, dtype=torch.int32)
