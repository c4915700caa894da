"""Which CUDA stream a call works on: a blocking one on its caller's, and an async one on its group's side stream."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from meshkit.core.call import TASK, Call, Context, Steps
from meshkit.errors import PayloadError
from meshkit.process import interrupts
from meshkit.values import pytree, staging, tensors

T = TypeVar("T")

# Its kernels are few, and the peers wait for them.
_HIGH_PRIORITY = -1
_NO_CHANGE = contextlib.nullcontext()
_known: dict[tuple[int, int], Any] = {}


def on_gpu(leaf: Any) -> bool:
    return tensors.is_tensor(leaf) and leaf.is_cuda


def current_stream(gpu: int) -> Any:
    """torch takes several microseconds to wrap a stream, so each is wrapped once."""
    torch = sys.modules["torch"]
    key = (gpu, torch._C._cuda_getCurrentRawStream(gpu))
    return _known.get(key) or _known.setdefault(key, torch.cuda.current_stream(gpu))


def _tensors_in(value: Any) -> list[Any]:
    try:
        return list(filter(on_gpu, pytree.leaves(value).values()))
    except PayloadError as error:  # the call meets it again
        interrupts.reraise_interrupt(error)
        return []


def _streams_for(value: Any) -> dict[int, Any]:
    return {gpu: current_stream(gpu) for gpu in {tensor.get_device() for tensor in _tensors_in(value)}}


@contextlib.contextmanager
def _entered(streams: Mapping[int, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for stream in streams.values():
            stack.enter_context(tensors.torch().cuda.stream(stream))
        yield


def _context_of(streams: Mapping[int, Any]) -> Context:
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
    """For the worker to enter, so that it works on the value's tensors in order with what this thread has queued."""
    return _context_of(_streams_for(value))


def stream_of(call: Call) -> contextlib.AbstractContextManager[Any]:
    """Puts torch's kernels on the call's streams. It may not span a `yield`."""
    return _entered(call.streams) if call.streams else _NO_CHANGE


def aside(call: Call, steps: Steps[T]) -> Steps[T]:
    """For an async call's steps that know nothing of streams. They may read what earlier calls are writing."""
    if call.may_overlap:
        call.may_overlap = False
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
    """A group's, one for each GPU."""

    def __init__(self) -> None:
        self._streams: dict[int, Any] = {}

    def fork(self, call: Call, value: Any, steps: Steps[T]) -> Steps[T]:
        """For the thread that submits an async call. The steps come after all that it has queued so far."""
        callers = _streams_for(value)
        call.context, call.capture_context = _context_of(callers), None
        if not callers:
            return steps
        staging.refuse_capture()
        sides, ready = {}, {}
        for gpu, stream in callers.items():
            if gpu not in self._streams:
                self._streams[gpu] = tensors.torch().cuda.Stream(gpu, _HIGH_PRIORITY)
            sides[gpu], ready[gpu] = self._streams[gpu], stream.record_event()
        call.streams, call.may_overlap = sides, call.kind is not TASK
        return _forked(call, callers, ready, steps)


def _forked(call: Call, callers: Mapping[int, Any], ready: Mapping[int, Any], steps: Steps[T]) -> Steps[T]:
    sides = call.streams or {}
    for gpu, side in sides.items():
        side.wait_event(ready[gpu])
    try:
        if call.kind is not TASK:
            return (yield from steps)
        result = yield from aside(call, steps)
        # torch would otherwise hand a result's memory to the side stream again while the caller still reads it.
        for tensor in _tensors_in(result):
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
