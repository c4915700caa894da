"""`hvd.Compression`, which sends floats in fewer bits."""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch import Tensor


class Compressor(Protocol):
    """What a `compression` argument must do. `decompress` gets the context that `compress` has returned."""

    def compress(self, tensor: Tensor, /) -> tuple[Tensor, Any]: ...

    def decompress(self, tensor: Tensor, context: Any, /) -> Tensor: ...


class _Cast:
    """A compressor that casts floats to a dtype, or with None leaves them alone."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype

    def compress(self, tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        compressed = tensor.to(self._dtype) if self._dtype and tensor.is_floating_point() else tensor
        return compressed, tensor.dtype

    def decompress(self, tensor: Tensor, context: torch.dtype) -> Tensor:
        return tensor.to(context)


class Compression:
    """How floats travel: as they are, or as float16."""

    none: Compressor = _Cast(None)
    fp16: Compressor = _Cast(torch.float16)
