"""Copies between a GPU and the host, for values that travel on the links: pinned, and with one wait for all."""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from meshkit.errors import ConfigError

T = TypeVar("T")

# For one call. torch keeps pinned memory for good, and beyond this a wait costs nothing beside its copy.
_MOST_PINNED = 1 << 30


class _Batch:
    def __init__(self, owner: object) -> None:
        self.owner = owner
        self.wanted: dict[Hashable, Any] = {}
        self.copies: dict[Hashable, Any] | None = None


_batches: dict[int, _Batch | None] = {}  # by thread


def cuda_in_use() -> bool:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda is not None and cuda.is_initialized()


def refuse_capture() -> None:
    if sys.modules["torch"].cuda.is_current_stream_capturing():
        raise ConfigError("a call on CUDA tensors cannot be captured in a CUDA graph: make it outside the capture")


def staged(owner: object, function: Callable[..., T], *arguments: Any, reads: bool = True) -> T:
    """Calls a function that takes a value's tensors through `on_host`.

    If any is on a GPU, that call only finds them. They are then copied together, and the function is called again.
    Unless it `reads` them, it gets mere room. Nested calls with one `owner` share the copying.
    """
    if not cuda_in_use():
        return function(*arguments)
    thread = get_ident()
    outer, batch = _batches.get(thread), _Batch(owner)
    if outer and outer.owner is owner:
        return function(*arguments)
    try:
        _batches[thread] = batch
        result = function(*arguments)
        if not batch.wanted:
            return result
        refuse_capture()
        found = list(batch.wanted.values())
        batch.copies = dict(zip(batch.wanted, download(found) if reads else _room_for(found), strict=True))
        return function(*arguments)
    finally:
        _batches[thread] = outer


def on_host(tensor: Any) -> Any:
    """A copy of a tensor that is on another device."""
    batch = _batches.get(get_ident())
    if batch and tensor.is_cuda:
        key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
        if batch.copies is None:
            batch.wanted.setdefault(key, tensor)  # it keeps the address taken
            return sys.modules["torch"].empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
        if key in batch.copies:
            return batch.copies[key]
    return tensor.detach().cpu()


def _room_for(tensors: Sequence[Any]) -> list[Any]:
    empty, rooms, total = sys.modules["torch"].empty, [], 0
    for tensor in tensors:
        total += tensor.nbytes
        rooms.append(empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=total <= _MOST_PINNED))
    return rooms


def download(tensors: Sequence[Any]) -> list[Any]:
    rooms = _room_for(tensors)
    for room, tensor in zip(rooms, tensors, strict=True):
        # Otherwise torch would conjugate or negate the room, before the data is there.
        room.copy_(tensor.detach().resolve_conj().resolve_neg(), non_blocking=True)
    synchronize(tensors)
    return rooms


def synchronize(tensors: Iterable[Any]) -> None:
    """Waits for what this thread has queued on their GPUs."""
    for gpu in {tensor.get_device() for tensor in tensors if tensor.is_cuda}:
        sys.modules["torch"].cuda.current_stream(gpu).synchronize()


def write_back(pairs: Sequence[tuple[Any, Any]]) -> None:
    """Overwrites each tensor with its copy on the host."""
    with sys.modules["torch"].inference_mode():  # whatever mode the tensors were made in, on whatever thread
        for tensor, copy in pairs:
            tensor.copy_(copy, non_blocking=tensor.is_cuda)
    synchronize([tensor for tensor, _ in pairs])


class Uploads:
    """Within its block, moves tensors from the host to devices. They are there when the block ends."""

    def __init__(self) -> None:
        self._moved: list[Any] = []
        self._total = 0

    def __call__(self, tensor: Any, device: Any) -> Any:
        if device.type != "cuda" or tensor.layout is not sys.modules["torch"].strided or tensor.is_quantized:
            return tensor.to(device)
        self._total += tensor.nbytes
        source = tensor.pin_memory() if self._total <= _MOST_PINNED else tensor
        self._moved.append(source.to(device, non_blocking=True))
        return self._moved[-1]

    def __enter__(self) -> Uploads:
        return self

    def __exit__(self, *_: object) -> None:
        synchronize(self._moved)
