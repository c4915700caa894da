"""The handle that torch gets for each call."""

from __future__ import annotations

import math
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from meshkit import internal
from meshkit.errors import MeshError, MeshTimeoutError


class Work(dist.Work):
    """`tensors` are those that hold the result once it is complete. Without a future, it is complete already."""

    def __init__(self, tensors: list[torch.Tensor], future: Future[Any] | None = None) -> None:
        super().__init__()
        self._tensors, self._future = tensors, future

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else math.inf  # torch writes zero for no limit
        if self._future and not internal.wait(self._future, seconds):
            raise MeshTimeoutError(f"the work is not complete after {seconds:g} s. It goes on: wait for it again")
        _outcome(self._future, self._tensors)
        return True

    def get_future(self) -> Any:
        # To C++, and so to DDP, a future has failed only if a callback raised. `set_exception` would pass for a value.
        trigger: Any = torch.futures.Future()
        future, tensors = self._future, self._tensors
        chained = trigger.then(lambda _: _outcome(future, tensors))
        if future:
            internal.export(future)
            future.add_done_callback(lambda _: trigger.set_result(None))
        else:
            trigger.set_result(None)
        return chained

    def is_completed(self) -> bool:
        return self._future is None or self._future.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._future.exception() if self._future and self._future.done() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def _source_rank(self) -> int:
        source = self._future.result() if self._future and self._future.done() else None
        if type(source) is not int:
            raise MeshError("only a completed irecv has a source rank: call wait() first")
        return source

    source_rank = _source_rank


def _outcome(future: Future[Any] | None, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    if future:
        future.result()
    return tensors
