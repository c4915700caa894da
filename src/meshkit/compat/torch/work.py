"""The handles that torch gets for calls."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from meshkit import internal
from meshkit.compat.torch import lifetime
from meshkit.errors import MeshError, MeshTimeoutError

_construct = dist.Work.__init__  # `super()` would cost a small call a fiftieth more


class Work(dist.Work):
    """The handle of a call that is complete. `tensors` hold its result."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        _construct(self)
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def get_future(self) -> Any:
        future: Any = torch.futures.Future()
        future.set_result(self._tensors)
        return future

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors


class AsyncWork(Work):
    """The handle of a call that is complete when `future` is. torch's C++ may keep it after Python has let go."""

    def __init__(self, tensors: list[torch.Tensor], future: Future[Any]) -> None:
        super().__init__(tensors)
        self._future = future
        # torch's future, once asked for. It is done a moment after ours, and its value may be read right after `wait`.
        self._exported: Any = None

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then the modules may have been emptied
            lifetime.keep_if_held(self)

    @internal.no_compile
    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else math.inf  # torch writes zero for no limit
        if not internal.wait(self._future, seconds):
            raise MeshTimeoutError(f"the work is not complete after {seconds:g} s. It goes on: wait for it again")
        self._future.result()
        if self._exported:
            self._exported.wait()
        return True

    @internal.no_compile
    def get_future(self) -> Any:
        if self._exported is None:
            # To C++, and so to DDP, a future has failed only if a callback raised: `set_exception` passes for a value.
            trigger: Any = torch.futures.Future()
            future, tensors = self._future, self._tensors
            chained = trigger.then(lambda _: _outcome(future, tensors))
            internal.export(future)
            future.add_done_callback(lambda _: trigger.set_result(None))
            self._exported = chained
        return self._exported

    def is_completed(self) -> bool:
        return bool((self._exported or self._future).done())

    def exception(self) -> BaseException | None:
        return self._future.exception() if self._future.done() else None

    def _source_rank(self) -> int:
        source = self._future.result() if self._future.done() else None
        if type(source) is not int:
            raise MeshError("only a completed irecv has a source rank: call wait() first")
        return source

    source_rank = _source_rank


def _outcome(future: Future[Any], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    future.result()
    return tensors
