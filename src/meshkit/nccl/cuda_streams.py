"""Chooses a call's CUDA stream: its caller's for a blocking call, and its group's side stream for an async one."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from meshkit.core.call import TASK, Call, Context, GpuState, Steps
from meshkit.errors import PayloadError
from meshkit.process import interrupts
from meshkit.values import pytree, staging, tensors

T = TypeVar("T")

# For the side streams, whose kernels are few, and hold up the peers.
_HIGH_PRIORITY = -1
_NO_CHANGE = contextlib.nullcontext()
_wrapped_streams: dict[tuple[int, int], Any] = {}


def current_stream(gpu: int) -> Any:
    """Returns this thread's current stream on a GPU. torch takes microseconds to wrap one, so that is cached."""
    torch = sys.modules["torch"]
    key = (gpu, torch._C._cuda_getCurrentRawStream(gpu))
    return _wrapped_streams.get(key) or _wrapped_streams.setdefault(key, torch.cuda.current_stream(gpu))


def _cuda_tensors_in(value: Any) -> list[Any]:
    try:
        return list(filter(tensors.is_on_gpu, pytree.leaves(value).values()))
    except PayloadError as error:  # the call meets it again
        interrupts.reraise_interrupt(error)
        return []


def _streams_for(value: Any) -> dict[int, Any]:
    """Returns by GPU the current stream, for the GPUs that a value has tensors on."""
    return {gpu: current_stream(gpu) for gpu in {tensor.get_device() for tensor in _cuda_tensors_in(value)}}


@contextlib.contextmanager
def _entered(streams: Mapping[int, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for stream in streams.values():
            stack.enter_context(tensors.torch().cuda.stream(stream))
        yield


def _context_of(streams: Mapping[int, Any]) -> Context:
    """Returns a function whose context manager makes these streams current, on whichever thread enters it."""

    def enter() -> contextlib.AbstractContextManager[Any]:
        cuda = sys.modules["torch"].cuda
        staging.allow_captures()
        # A new thread is on GPU 0, and going back there would make a context on it.
        if cuda.current_device() not in streams:
            cuda.set_device(next(iter(streams)))
        for gpu, stream in streams.items():
            if current_stream(gpu) is not stream:
                return _entered(streams)
        return _NO_CHANGE

    return enter if streams else contextlib.nullcontext


def callers_context(value: Any) -> Context:
    """Returns the context in which the worker handles a value's tensors in order with what this thread has queued."""
    return _context_of(_streams_for(value))


def stream_of(call: Call) -> contextlib.AbstractContextManager[Any]:
    """Returns a context manager that puts torch's kernels on the call's streams. It must not span a `yield`."""
    return _entered(call.gpu.streams) if call.gpu.streams else _NO_CHANGE


def on_side_stream(call: Call, steps: Steps[T]) -> Steps[T]:
    """Runs steps that know nothing of streams on an async call's side streams.

    They may read what earlier calls are writing, so those must have closed first.
    """
    if call.gpu.may_overlap:
        call.gpu = call.gpu._replace(may_overlap=False)
        yield ()
    with contextlib.closing(steps):
        while True:
            with stream_of(call):
                try:
                    awaited = next(steps)
                except StopIteration as end:
                    return end.value  # type: ignore[no-any-return]
            yield awaited


class SideStreams:
    """A group's streams for its async calls, one for each GPU."""

    def __init__(self) -> None:
        self._streams: dict[int, Any] = {}

    def fork(self, call: Call, value: Any, steps: Steps[T]) -> Steps[T]:
        """Returns an async call's steps, made to run on the side streams after all that this thread has queued."""
        callers = _streams_for(value)
        call.gpu = GpuState(_context_of(callers))
        if not callers:
            return steps
        staging.refuse_capture()
        sides, ready = {}, {}
        for gpu, stream in callers.items():
            if gpu not in self._streams:
                self._streams[gpu] = tensors.torch().cuda.Stream(gpu, _HIGH_PRIORITY)
            sides[gpu] = self._streams[gpu]
            ready[gpu] = stream.record_event()
        call.gpu = call.gpu._replace(streams=sides, may_overlap=call.kind is not TASK)
        return _forked(call, callers, ready, steps)


def _forked(call: Call, callers: Mapping[int, Any], ready: Mapping[int, Any], steps: Steps[T]) -> Steps[T]:
    """Runs an async call's steps behind the `ready` events, and hands their tensors back to the callers' streams."""
    sides = call.gpu.streams or {}
    for gpu, side in sides.items():
        side.wait_event(ready[gpu])
    try:
        if call.kind is not TASK:
            return (yield from steps)
        result = yield from on_side_stream(call, steps)
        # torch would otherwise hand a result's memory to the side stream again while the caller still reads it.
        for tensor in _cuda_tensors_in(result):
            if stream := callers.get(tensor.get_device()):
                tensor.record_stream(stream)
        for side in sides.values():
            side.synchronize()
        return result
    except BaseException:
        # What is still queued may write to the script's tensors, which the script is now free to use or to drop.
        with contextlib.suppress(RuntimeError):
            for gpu, side in sides.items():
                callers[gpu].wait_event(side.record_event())
        raise
