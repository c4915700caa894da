"""Copies tensors between a GPU and the host, for values that travel on the links.

The copies of one call go through pinned memory, and share one wait.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from _thread import get_ident
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from meshkit.errors import ConfigError
from meshkit.process import interrupts

T = TypeVar("T")

# The most memory that one call pins. torch never frees any, and beyond this size a wait costs little beside its copy.
_MOST_PINNED = 1 << 30
# CUDA's CU_STREAM_CAPTURE_MODE_RELAXED.
_RELAXED = 2


class DownloadBatch:
    """Copies to the host, all at once, the CUDA tensors that some function passes to `on_host`.

    The function is run twice. The first run only collects the tensors, and gets dummies for them. After `start_copies`,
    the second run gets the copies.
    """

    def __init__(self) -> None:
        self.wanted: dict[Hashable, Any] = {}
        self.copies: dict[Hashable, Any] | None = None

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function with this as the thread's current batch."""
        thread = get_ident()
        outer = _batches.get(thread)
        try:
            _batches[thread] = self
            return function(*arguments)
        finally:
            _batches[thread] = outer

    def start_copies(self, reads: bool) -> list[Any]:
        """Starts the copies, and returns the CUDA events that mark their end.

        Unless the function `reads` the tensors, nothing is copied, and it gets empty buffers to write to.
        """
        refuse_capture()
        found = list(self.wanted.values())
        buffers = _start_download(found) if reads else _host_buffers_for(found)
        self.copies = dict(zip(self.wanted, buffers, strict=True))
        return record_events(found)


_batches: dict[int, DownloadBatch | None] = {}  # by thread
_this_thread = threading.local()


def cuda_in_use() -> bool:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda is not None and cuda.is_initialized()


def refuse_capture() -> None:
    """Raises ConfigError if this thread is capturing a CUDA graph."""
    if sys.modules["torch"].cuda.is_current_stream_capturing():
        raise ConfigError("a call on CUDA tensors cannot be captured in a CUDA graph: make it outside the capture")


def allow_captures() -> None:
    """Keeps one of meshkit's own threads from spoiling a CUDA graph that another thread captures meanwhile.

    In CUDA's default mode, even a query of an event does that. torch has no call that sets a thread's mode.
    """
    if hasattr(_this_thread, "allows_captures"):
        return
    _this_thread.allows_captures = True
    if threading.current_thread().name.startswith("meshkit-"):
        with interrupts.suppress(OSError, AttributeError):  # ROCm has no libcuda
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))


def has_come(event: Any) -> bool:
    """Returns whether a CUDA event has completed, without waiting."""
    allow_captures()
    return bool(event.query())


def record_events(tensors: Iterable[Any]) -> list[Any]:
    """Returns CUDA events that complete once the tensors' GPUs have done what this thread has queued."""
    gpus = {tensor.get_device() for tensor in tensors if tensor.is_cuda}
    return [sys.modules["torch"].cuda.current_stream(gpu).record_event() for gpu in gpus]


def staged_now(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function in a `DownloadBatch`, blocking for the copies, and returns its result."""
    if not cuda_in_use():
        return function(*arguments)
    batch = DownloadBatch()
    result = batch.run(function, *arguments)
    if not batch.wanted:
        return result
    batch.start_copies(reads=True)
    synchronize(batch.wanted.values())
    return batch.run(function, *arguments)


def on_host(tensor: Any) -> Any:
    """Returns a CPU copy of a tensor that is on another device, by way of the current batch if there is one."""
    batch = _batches.get(get_ident())
    if batch and tensor.is_cuda:
        key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
        if batch.copies is None:
            batch.wanted.setdefault(key, tensor)  # which keeps its address from being used again
            return sys.modules["torch"].empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
        if key in batch.copies:
            return batch.copies[key]
    return tensor.detach().cpu()


def _pinned_size(tensor: Any) -> int:
    """Returns the pinned memory that a tensor's copy takes. torch rounds each block up to a power of two."""
    return 1 << int(tensor.nbytes - 1).bit_length() if tensor.nbytes else 0


def _host_buffers_for(tensors: Sequence[Any]) -> list[Any]:
    """Returns an empty CPU tensor like each of these, pinned as far as `_MOST_PINNED` allows."""
    empty = sys.modules["torch"].empty
    buffers = []
    total = 0
    for tensor in tensors:
        total += _pinned_size(tensor)
        buffers.append(empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=total <= _MOST_PINNED))
    return buffers


def download(tensors: Sequence[Any]) -> list[Any]:
    """Returns CPU copies of CUDA tensors, once they are complete."""
    buffers = _start_download(tensors)
    synchronize(tensors)
    return buffers


def _start_download(tensors: Sequence[Any]) -> list[Any]:
    buffers = _host_buffers_for(tensors)
    for buffer, tensor in zip(buffers, tensors, strict=True):
        # Otherwise torch would conjugate or negate the buffer, before the data is there.
        buffer.copy_(tensor.detach().resolve_conj().resolve_neg(), non_blocking=True)
    return buffers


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
    """A context manager that moves CPU tensors to devices when it is called. All have arrived when its block ends."""

    def __init__(self) -> None:
        self._moved: list[Any] = []
        self._total = 0

    def __call__(self, tensor: Any, device: Any) -> Any:
        if device.type != "cuda" or tensor.layout is not sys.modules["torch"].strided or tensor.is_quantized:
            return tensor.to(device)
        self._total += _pinned_size(tensor)
        source = tensor.pin_memory() if self._total <= _MOST_PINNED else tensor
        self._moved.append(source.to(device, non_blocking=True))
        return self._moved[-1]

    def __enter__(self) -> Uploads:
        return self

    def __exit__(self, *_: object) -> None:
        synchronize(self._moved)
