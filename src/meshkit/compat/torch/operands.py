"""Checks the tensors of torch's calls, and writes results into them, since most of meshkit's verbs return new ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from meshkit.errors import ConfigError, MismatchError, PayloadError


def plain(tensor: Any) -> torch.Tensor:
    """Returns the same memory as a `Tensor` of which autograd knows nothing.

    It refuses what the backend cannot serve.
    """
    if hasattr(tensor, "trigger_wait"):  # the pending result of a functional collective
        tensor = tensor.trigger_wait()
    if not tensor.is_cpu:
        raise PayloadError(
            f"the meshkit backend serves CPU tensors, and this one is on {tensor.device}. Move it to the CPU, or "
            'start with init_process_group("nccl") and make a new_group(backend="meshkit") for the CPU tensors'
        )
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise PayloadError(f"a {type(tensor).__name__} is more than its memory: pass the plain tensor that it holds")
    result: torch.Tensor = tensor
    if tensor.layout is torch.strided:
        result = tensor.data if type(tensor) is torch.Tensor else tensor.data.as_subclass(torch.Tensor)
    return result


def listed(tensors: Any) -> list[torch.Tensor]:
    """Returns a list of plain tensors, for one tensor or for several."""
    return [plain(tensor) for tensor in ([tensors] if isinstance(tensors, torch.Tensor) else tensors)]


def detached(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Returns plain tensors ready for sending. A sparse one would still have its graph and its attributes."""
    return [tensor if tensor.layout is torch.strided else tensor.detach() for tensor in tensors]


def alike(tensors: Any) -> list[torch.Tensor]:
    """Returns a list of one tensor, or of several of one dtype and shape that stand for this rank's devices."""
    found = listed(tensors)
    if len(found) != 1 and len({(tensor.dtype, tensor.shape, tensor.layout) for tensor in found}) != 1:
        raise ConfigError(
            "this call takes one tensor, or several of one dtype and shape, "
            f"not [{', '.join(map(describe, found)):.300}]: use its coalesced form"
        )
    return found


def only(tensors: Any) -> torch.Tensor:
    """Returns the one tensor that torch has wrapped in a list, a relic of ranks with several GPUs."""
    found = listed(tensors)
    if len(found) != 1:
        raise ConfigError(f"this call takes one tensor from each rank, not {len(found)}: use its coalesced form")
    return found[0]


def one_for_each(tensors: Sequence[Any], size: int, times: int = 1) -> list[torch.Tensor]:
    """Returns a list with `times` tensors for each of `size` ranks, which torch may have wrapped in another list."""
    found = listed(tensors[0] if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)) else tensors)
    if len(found) != size * times:
        raise ConfigError(f"this call takes a list of {size * times} tensors, {times} for each rank, not {len(found)}")
    return found


def check_multiple(whole: torch.Tensor, part: torch.Tensor, size: int) -> None:
    if whole.dtype != part.dtype or whole.numel() != size * part.numel():
        raise ConfigError(f"{describe(whole)} must hold {size} times {describe(part)}, one for each rank")


def split_rows(tensor: torch.Tensor, counts: Sequence[int] | None, size: int) -> list[torch.Tensor]:
    """Splits a tensor's rows among `size` ranks, by `counts` or else evenly."""
    rows = len(tensor)
    if not counts and rows % size:
        raise ConfigError(f"{rows} rows cannot be split evenly among {size} ranks: give the split sizes")
    counts = list(counts or [rows // size] * size)
    if len(counts) != size or sum(counts) != rows or min(counts) < 0:
        raise ConfigError(f"the split sizes {counts!r:.100} must be {size} counts that add up to the {rows} rows")
    return list(torch.split(tensor, counts))


def fill(target: torch.Tensor, value: torch.Tensor, sender: int) -> None:
    """Writes what `sender` has sent into `target`.

    As on Gloo, the shapes may differ if the numbers of elements agree.
    """
    if target.dtype != value.dtype or target.numel() != value.numel():
        raise MismatchError(f"rank {sender} sent {describe(value)}, where {describe(target)} was expected", [sender])
    overwrite(target, value if value.shape == target.shape else value.reshape(target.shape))


def overwrite(target: torch.Tensor, value: torch.Tensor) -> None:
    # Both modes belong to a thread, and this may not be the caller's.
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(value)


def describe(tensor: torch.Tensor) -> str:
    return f"a {str(tensor.dtype).removeprefix('torch.')} tensor of shape {tuple(tensor.shape)}"
