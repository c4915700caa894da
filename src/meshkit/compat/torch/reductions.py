"""Torch's reductions on meshkit's, which lack the bitwise operations and sparse tensors, and widen some dtypes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ReduceOp

from meshkit import internal
from meshkit.compat.torch import tensors
from meshkit.errors import ConfigError, MismatchError, PayloadError
from meshkit.group import Group

_ELEMENTWISE = {"SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_COMBINE: dict[str, Any] = {"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul, **_BITWISE}
_COMBINE |= {"MIN": torch.minimum, "MAX": torch.maximum}
_FOR_BOOLS = {"SUM": "max", "AVG": "max", "BOR": "max", "PRODUCT": "min", "BAND": "min"}

# By the number of torch's operation, and dtype: where `all_reduce_` with this operation is all that there is to do.
DIRECT: dict[tuple[int, torch.dtype], str] = {
    (getattr(ReduceOp, name).value, dtype): op
    for name, op in _ELEMENTWISE.items()
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32)
    if name != "AVG" or dtype.is_floating_point
}


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _op_for(name: str, value: torch.Tensor) -> str | None:
    """None where every rank must see every value."""
    if name in _BITWISE and _is_inexact(value.dtype):
        raise PayloadError(f"ReduceOp.{name} is not defined for {value.dtype}: convert the tensor first")
    if value.is_sparse:
        if name != "SUM":
            raise PayloadError(f"sparse tensors reduce only with ReduceOp.SUM, not {name}: call to_dense() first")
        return None
    if value.dtype is torch.bool and name in _FOR_BOOLS:
        return _FOR_BOOLS[name]
    return "sum" if name == "AVG" and not _is_inexact(value.dtype) else _ELEMENTWISE.get(name)


class TorchOp:
    """One operation on some tensors. What cannot work is refused here, before the call is queued."""

    def __init__(self, op: Any, values: Sequence[torch.Tensor], group: Group, timeout: float) -> None:
        name = self._name = getattr(op, "op", op).name
        if name not in _COMBINE:
            raise ConfigError(f"the meshkit backend has no ReduceOp.{name}: scale the tensor first, and use SUM")
        ops = {_op_for(name, value) for value in values}
        self._op = ops.pop() if len(ops) == 1 else None
        self._divides = name == "AVG" and self._op != "mean"
        # The tag has the ranks compare what the operation alone does not say.
        self._terms: dict[str, Any] = {"tag": name if self._divides or not self._op else "", "timeout": timeout}
        self._group = group

    def to_all(self, values: list[torch.Tensor]) -> None:
        if not self._op:
            results = self._reduce_here(self._group.all_gather(tensors.detached(values), **self._terms))
        elif len(values) == 1:
            results = [self._group.all_reduce_(values[0], op=self._op, **self._terms)]
        else:
            # Memory that is listed twice counts once each time, as if the tensors had been copied into one buffer.
            shared = internal.sharing_memory(values)
            apart = [value.clone() if index in shared else value for index, value in enumerate(values)]
            results = self._group.all_reduce_(apart, op=self._op, **self._terms)
        for value, result in zip(values, map(self._divided, results), strict=True):
            if result is not value:
                tensors.overwrite(value, result)

    def to_all_as_one(self, values: list[torch.Tensor]) -> None:
        """Each tensor counts as a rank's would, and all get the result."""
        total = self._combined(values)
        self.to_all([total])
        for value in values:
            tensors.overwrite(value, total)

    def to_root(self, value: torch.Tensor, room: torch.Tensor, root: int) -> None:
        if self._op:
            result = self._group.reduce(value, root=root, op=self._op, **self._terms)
        else:
            gathered = self._group.gather(tensors.detached([value]), root=root, **self._terms)
            result = gathered and self._reduce_here(gathered)[0]
        if result is not None:
            tensors.fill(room, self._divided(result), root)

    def in_shares(self, wholes: list[torch.Tensor], rooms: list[torch.Tensor]) -> None:
        flat, size = [whole.reshape(-1) for whole in wholes], self._group.world_size()
        if self._op:
            shares = self._group.reduce_scatter(flat, op=self._op, **self._terms)
        else:
            parts = [[whole.tensor_split(size)[rank] for whole in flat] for rank in range(size)]
            shares = self._reduce_here(self._group.all_to_all(parts, **self._terms))
        for room, share in zip(rooms, shares, strict=True):
            tensors.fill(room, self._divided(share), self._group.rank())

    def _divided(self, total: torch.Tensor) -> torch.Tensor:
        """The average of integers is rounded toward zero, as NCCL's is."""
        if not self._divides or total.dtype is torch.bool:
            return total
        size = self._group.world_size()
        if _is_inexact(total.dtype):
            return total / size
        return total.long().div(size, rounding_mode="trunc").to(total.dtype)

    def _reduce_here(self, gathered: list[list[torch.Tensor]]) -> list[torch.Tensor]:
        forms = [", ".join(map(tensors.describe, values)) for values in gathered]
        if odd := [rank for rank, form in enumerate(forms) if form != forms[0]]:
            raise MismatchError(f"rank 0 reduces {forms[0]:.200}, but rank {odd[0]} {forms[odd[0]]:.200}", odd)
        return [self._combined(column) for column in zip(*gathered, strict=True)]

    def _combined(self, values: Sequence[torch.Tensor]) -> torch.Tensor:
        result: torch.Tensor = functools.reduce(_COMBINE[self._name], values)
        return result.coalesce() if result.is_sparse else result
