"""Torch's reductions on meshkit's, which lack the bitwise operations and sparse tensors, and sum bools as integers."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from meshkit.compat.torch import tensors
from meshkit.errors import ConfigError, MismatchError, PayloadError
from meshkit.group import Group

_ELEMENTWISE = {"SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_BITWISE = {"BAND": operator.and_, "BOR": operator.or_, "BXOR": operator.xor}
_FOR_BOOLS = {"SUM": "max", "BOR": "max", "PRODUCT": "min", "BAND": "min"}


class TorchOp:
    """One operation on tensors of one dtype. What cannot work is refused here, before the call is queued."""

    def __init__(self, op: Any, values: list[torch.Tensor]) -> None:
        name = self._name = getattr(op, "op", op).name
        if name not in _ELEMENTWISE and name not in _BITWISE:
            raise ConfigError(f"the meshkit backend has no ReduceOp.{name}: scale the tensor first, and use SUM")
        dtypes = {value.dtype for value in values}
        if len(dtypes) > 1:
            raise PayloadError("the tensors of one reduction must have the same dtype: make a call for each dtype")
        inexact = any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
        if dtypes and (inexact if name in _BITWISE else name == "AVG" and not inexact):
            raise PayloadError(f"ReduceOp.{name} is not defined for {values[0].dtype}: convert the tensor first")
        sparse = any(value.is_sparse for value in values)
        if sparse and name != "SUM":
            raise PayloadError(f"sparse tensors reduce only with ReduceOp.SUM, not {name}: call to_dense() first")
        # None where every rank must see every value.
        self._op = None if sparse else (torch.bool in dtypes and _FOR_BOOLS.get(name)) or _ELEMENTWISE.get(name)

    def to_all(self, group: Group, values: list[torch.Tensor], timeout: float) -> None:
        if self._op:
            group.all_reduce_(values[0] if len(values) == 1 else values, op=self._op, timeout=timeout)
            return
        gathered = group.all_gather(values, tag=self._name, timeout=timeout)
        for value, result in zip(values, self._reduce_here(gathered), strict=True):
            tensors.overwrite(value, result)

    def to_root(self, group: Group, value: torch.Tensor, room: torch.Tensor, root: int, timeout: float) -> None:
        if self._op:
            result = group.reduce(value, root=root, op=self._op, timeout=timeout)
        else:
            gathered = group.gather([value], root=root, tag=self._name, timeout=timeout)
            result = gathered and self._reduce_here(gathered)[0]
        if result is not None:
            tensors.fill(room, result, root)

    def in_shares(self, group: Group, wholes: list[torch.Tensor], rooms: list[torch.Tensor], timeout: float) -> None:
        flat, size = [whole.reshape(-1) for whole in wholes], group.world_size()
        if self._op:
            shares = group.reduce_scatter(flat, op=self._op, timeout=timeout)
        else:
            parts = [[whole.tensor_split(size)[rank] for whole in flat] for rank in range(size)]
            shares = self._reduce_here(group.all_to_all(parts, tag=self._name, timeout=timeout))
        for room, share in zip(rooms, shares, strict=True):
            tensors.fill(room, share, group.rank())

    def _reduce_here(self, gathered: list[list[torch.Tensor]]) -> list[torch.Tensor]:
        forms = [", ".join(map(tensors.describe, values)) for values in gathered]
        if odd := [rank for rank, form in enumerate(forms) if form != forms[0]]:
            raise MismatchError(f"rank 0 reduces {forms[0]:.200}, but rank {odd[0]} {forms[odd[0]]:.200}", odd)
        combine = _BITWISE.get(self._name, operator.add)
        results = [functools.reduce(combine, column) for column in zip(*gathered, strict=True)]
        return [result.coalesce() if result.is_sparse else result for result in results]
