"""The handle of an async call, with `poll` and `synchronize`."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

import torch

from meshkit.compat.horovod.common.exceptions import HorovodErrors, UsageError

P = ParamSpec("P")
T = TypeVar("T")


def in_current_modes(function: Callable[P, T]) -> Callable[P, T]:
    """Returns a function that runs in the present inference mode, even later or on another thread.

    No other mode matters to detached tensors.
    """
    inference = torch.is_inference_mode_enabled()

    def later(*arguments: P.args, **keywords: P.kwargs) -> T:
        with torch.inference_mode(inference):
            return function(*arguments, **keywords)

    return later


class Handle:
    """A call under way, and what then remains to do on the caller's thread."""

    def __init__(self, future: Future[Any], finish: Callable[[Any], Any] = lambda result: result) -> None:
        self._future = future
        self._finish = in_current_modes(finish)
        # The result, once there is one.
        self._finished: list[Any] = []
        self._errors = HorovodErrors()

    def __call__(self) -> Any:
        """Waits for the result. In Horovod, the handle of `sparse_allreduce_async` is a function that does so."""
        if not self._finished:  # finishing twice would scale twice
            with self._errors:
                self._finished.append(self._finish(self._future.result()))
        return self._finished[0]

    def then(self, finish: Callable[[Any], Any]) -> Handle:
        """Returns a handle whose result is `finish` of this one's."""
        return Handle(self._future, lambda result: finish(self._finish(result)))


def _checked(handle: Handle) -> Handle:
    if not isinstance(handle, Handle):
        raise UsageError(f"expected the handle that an _async call returns, not {type(handle).__name__}")
    return handle


def poll(handle: Handle) -> bool:
    """Returns whether `synchronize` would return without waiting."""
    return _checked(handle)._future.done()


def synchronize(handle: Handle) -> Any:
    """Waits for the call, and returns its result or raises its error."""
    return _checked(handle)()
