"""Carries out torch's reductions with meshkit's, which lack the bitwise operations and sparse tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ReduceOp

from meshkit import internal
from meshkit.compat.torch import operands
from meshkit.errors import ConfigError, MismatchError, PayloadError
from meshkit.group import Group

_ELEMENTWISE = {"SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
# As in torch, a sum of integers wraps round, and their average is rounded toward zero.
_FOR_INTEGERS = _ELEMENTWISE | {"SUM": internal.WRAPPING_SUM, "AVG": internal.TRUNCATED_MEAN}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_COMBINE: dict[str, Any] = {"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul, **_BITWISE}
_COMBINE |= {"MIN": torch.minimum, "MAX": torch.maximum}
_FOR_BOOLS = {"SUM": "max", "AVG": "max", "BOR": "max", "PRODUCT": "min", "BAND": "min"}

# By the number of torch's operation, and dtype: where `all_reduce_` with this operation is all that there is to do.
DIRECT: dict[tuple[int, torch.dtype], str] = {
    (getattr(ReduceOp, name).value, dtype): (_ELEMENTWISE if dtype.is_floating_point else _FOR_INTEGERS)[name]
    for name in _ELEMENTWISE
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32)
}


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _op_for(name: str, value: torch.Tensor, ops: dict[str, str]) -> str | None:
    """Returns meshkit's operation for torch's, or None if the values must be gathered and reduced on each rank."""
    if name in _BITWISE and _is_inexact(value.dtype):
        raise PayloadError(f"ReduceOp.{name} is not defined for {value.dtype}: convert the tensor first")
    if value.is_sparse:
        if name != "SUM":
            raise PayloadError(f"sparse tensors reduce only with ReduceOp.SUM, not {name}: call to_dense() first")
        return None
    if value.dtype is torch.bool and name in _FOR_BOOLS:
        return _FOR_BOOLS[name]
    return ops.get(name)


class TorchReduction:
    """One of torch's operations on some tensors. What cannot work is refused here, before the call is queued."""

    def __init__(self, op: Any, values: Sequence[torch.Tensor], group: Group, timeout: float) -> None:
        name = getattr(op, "op", op).name
        self._name = name
        if name not in _COMBINE:
            raise ConfigError(f"the meshkit backend has no ReduceOp.{name}: scale the tensor first, and use SUM")
        table = _ELEMENTWISE if all(_is_inexact(value.dtype) for value in values) else _FOR_INTEGERS
        ops = {_op_for(name, value, table) for value in values}
        self._op = ops.pop() if len(ops) == 1 else None
        # The tag has the ranks compare what the operation alone does not say.
        self._keywords: dict[str, Any] = {"tag": "" if self._op else name, "timeout": timeout}
        self._group = group

    def to_all(self, values: list[torch.Tensor]) -> None:
        """All-reduces each tensor in place."""
        if not self._op:
            results = self._reduce_here(self._group.all_gather(operands.detached(values), **self._keywords))
        elif len(values) == 1:
            results = [self._group.all_reduce_(values[0], op=self._op, **self._keywords)]
        else:
            # Memory that is listed twice counts once each time, as if the tensors had been copied into one buffer.
            shared = internal.sharing_memory(values)
            apart = [value.clone() if index in shared else value for index, value in enumerate(values)]
            results = self._group.all_reduce_(apart, op=self._op, **self._keywords)
        for value, result in zip(values, results, strict=True):
            if result is not value:
                operands.overwrite(value, result)

    def to_all_as_one(self, values: list[torch.Tensor]) -> None:
        """All-reduces the tensors as if each were a rank's, and writes the one result to all."""
        total = self._combined(values, "sum" if self._name == "AVG" else _FOR_INTEGERS.get(self._name))
        self.to_all([total])
        for value in values:
            operands.overwrite(value, total)

    def to_root(self, value: torch.Tensor, target: torch.Tensor, root: int) -> None:
        """Reduces `value` into the root's `target`."""
        if self._op:
            result = self._group.reduce(value, root=root, op=self._op, **self._keywords)
        else:
            gathered = self._group.gather(operands.detached([value]), root=root, **self._keywords)
            result = self._reduce_here(gathered)[0] if gathered else None
        if result is not None:
            operands.fill(target, result, root)

    def in_shares(self, wholes: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
        """Reduce-scatters each of `wholes` into its target."""
        flat = [whole.reshape(-1) for whole in wholes]
        size = self._group.world_size()
        if self._op:
            shares = self._group.reduce_scatter(flat, op=self._op, **self._keywords)
        else:
            parts = [[whole.tensor_split(size)[rank] for whole in flat] for rank in range(size)]
            shares = self._reduce_here(self._group.all_to_all(parts, **self._keywords))
        for target, share in zip(targets, shares, strict=True):
            operands.fill(target, share, self._group.rank())

    def _reduce_here(self, gathered: list[list[torch.Tensor]]) -> list[torch.Tensor]:
        """Reduces the tensors that have been gathered from all ranks, position by position."""
        specs = [", ".join(map(operands.describe, values)) for values in gathered]
        if odd := [rank for rank, spec in enumerate(specs) if spec != specs[0]]:
            raise MismatchError(f"rank 0 reduces {specs[0]:.200}, but rank {odd[0]} {specs[odd[0]]:.200}", odd)
        return [self._combined(column, _FOR_INTEGERS.get(self._name)) for column in zip(*gathered, strict=True)]

    def _combined(self, values: Sequence[torch.Tensor], op: str | None) -> torch.Tensor:
        """Reduces tensors that are all at hand.

        `op` is meshkit's operation, for the dense numbers that it can combine.
        """
        result: torch.Tensor
        if op and not values[0].is_sparse and values[0].dtype is not torch.bool:
            result = internal.reduce_here(op, values)
        else:
            result = functools.reduce(_COMBINE[self._name], values)
        return result.coalesce() if result.is_sparse else result
