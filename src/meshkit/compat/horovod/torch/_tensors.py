"""What the collectives need to know of torch's tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshkit import internal
from meshkit.compat.horovod import _join
from meshkit.compat.horovod._collective import Collective
from meshkit.compat.horovod.common.exceptions import UsageError
from meshkit.compat.horovod.common.process_sets import ProcessSet, membership_in

Splits = Sequence[int] | Tensor | None


class TorchCollective(Collective[Tensor]):
    """A `Collective` on torch's tensors."""

    def is_integral(self, array: Tensor) -> bool:
        return not (array.is_floating_point() or array.is_complex())

    def copy(self, array: Tensor) -> Tensor:
        return array.clone()

    def as_float64(self, array: Tensor) -> Tensor:
        return array.double()

    def as_int64(self, array: Tensor) -> Tensor:
        return array.long()

    def concatenate(self, pieces: list[Tensor], like: Tensor) -> Tensor:
        return torch.cat([piece.to(like.device) for piece in pieces])

    def describe(self, array: Tensor) -> Any:
        return array.shape, array.dtype, array.is_cuda


def collective(kind: str, name: str | None, process_set: ProcessSet) -> TorchCollective:
    return TorchCollective(membership_in(process_set), kind, name)


def join(device: int = -1) -> int:
    """Adds nothing to the other ranks' reductions until they have called it too. Returns the last rank to do so.

    Zeros for CUDA tensors are on the GPU `device`, which is by default the current one.
    """
    if device < 0:
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]

    def zeros(shape: torch.Size, dtype: torch.dtype, is_cuda: bool) -> Tensor:
        return torch.empty(0, dtype=dtype).to(f"cuda:{device}" if is_cuda else "cpu").new_zeros(shape)

    return _join.join(zeros)


def detached(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Checks the tensors, and returns them without their graphs and the attributes that the script has given them."""
    tensors = list(tensors)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise UsageError(f"expected a tensor, not {type(tensor).__name__}. Wrap it in torch.tensor()")
        if tensor.layout is not torch.strided:
            raise UsageError("only sparse_allreduce_async takes a sparse tensor. Convert it with to_dense()")
    return [tensor.detach() for tensor in tensors]


def copies(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in detached(tensors)]


def overwritten(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Returns `detached(tensors)` for a call in place.

    No gradient flows through that, so their later uses are guarded.
    """
    tensors = list(tensors)
    buffers = detached(tensors)
    for tensor in tensors:
        internal.guard_in_place(tensor)
    return buffers


def guards_for(inputs: Iterable[Tensor]) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """Returns what guards the results of an async call, for those of its inputs that have a graph now."""
    are_cut = list(map(internal.has_graph, inputs))

    def guard(results: Sequence[Tensor]) -> list[Tensor]:
        return [internal.guarded(each) if is_cut else each for each, is_cut in zip(results, are_cut, strict=True)]

    return guard


def like_splits(lengths: list[int], splits: Splits) -> Tensor:
    """Returns the received lengths as a tensor, of the dtype and on the device of `splits`."""
    if isinstance(splits, Tensor):
        return splits.new_tensor(lengths)
    return torch.tensor(lengths, dtype=torch.int32, device="cpu")
