"""The handle that torch gets for each call, and the clerk that makes one group's calls in order."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from meshkit.compat.torch import internals
from meshkit.errors import MeshError, MeshTimeoutError
from meshkit.group import Group

STOP_TIMEOUT = 2.0


class Work(dist.Work):
    """`tensors` are those that hold the result once it is complete."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self.tensors = tensors
        self.source: int | None = None
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        # None once the outcome is known.
        self._triggers: list[Any] | None = []
        self._done = threading.Event()

    def perform(self, action: Callable[[], object]) -> None:
        try:
            action()
        except BaseException as error:
            self.finish(error)
        else:
            self.finish(None)

    def finish(self, error: BaseException | None) -> None:
        with self._lock:
            self._error, triggers, self._triggers = error, self._triggers, None
        for trigger in triggers or ():
            trigger.set_result(None)
        self._done.set()

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None  # torch writes zero for no limit
        if not self._done.wait(seconds):
            raise MeshTimeoutError(f"the work is not complete after {seconds:g} s. It goes on: wait for it again")
        _outcome(self._error, self.tensors)
        return True

    def get_future(self) -> Any:
        # To C++, and so to DDP, a future has failed only if a callback raised. `set_exception` would pass for a value.
        trigger: Any = torch.futures.Future()
        future = trigger.then(lambda _: _outcome(self._error, self.tensors))
        with self._lock:
            if self._triggers is not None:
                self._triggers.append(trigger)
                return future
        trigger.set_result(None)
        return future

    def is_completed(self) -> bool:
        return self._done.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.tensors

    def _source_rank(self) -> int:
        if self.source is None:
            raise MeshError("only a completed irecv has a source rank: call wait() first")
        return self.source

    source_rank = _source_rank


def _outcome(error: BaseException | None, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    if error is not None:
        raise error
    return tensors


class Clerk:
    """Lets any thread hand in jobs for a group, which only one thread may use at a time. Jobs do not raise."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._changed = threading.Condition()
        self._backlog: collections.deque[tuple[Callable[[], None], str]] = collections.deque()
        self._busy = self._stopping = False
        self._thread: threading.Thread | None = None

    def run(self, job: Callable[[], None], line: str, blocking: bool) -> None:
        """With `blocking`, the caller will wait anyway, so its own thread serves if nothing is ahead."""
        if threading.current_thread() is self._thread:
            # A future's callback. It may wait for this job, as PowerSGD does, so the job cannot queue behind it.
            job()
            return
        with self._changed:
            if not blocking or self._busy or self._backlog:
                self.enqueue(job, line)
                return
            self._busy = True
        self._do(job, line, in_background=False)

    def enqueue(self, job: Callable[[], None], line: str) -> None:
        with self._changed:
            self._backlog.append((job, line))
            self._changed.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="meshkit-torch", daemon=True)
                self._thread.start()

    def drain(self) -> None:
        with self._changed:
            if threading.current_thread() is not self._thread:
                self._changed.wait_for(lambda: not (self._busy or self._backlog))

    def close(self, error: BaseException | None) -> None:
        """Jobs that are left fail. The thread is awaited, since one that is inside torch at exit aborts the process."""
        if error is not None:
            internals.abandon(self.group, error)
        self.group.close()
        with self._changed:
            self._stopping, thread = True, self._thread
            self._changed.notify_all()
        if thread and thread is not threading.current_thread():
            thread.join(STOP_TIMEOUT)

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: not self._busy and (self._backlog or self._stopping))
                if not self._backlog:
                    self._thread = None
                    return
                self._busy = True
                task = self._backlog.popleft()
            self._do(*task, in_background=True)
            del task  # it would keep its tensors alive

    def _do(self, job: Callable[[], None], line: str, in_background: bool) -> None:
        try:
            internals.attribute_calls(self.group, line, in_background)
            job()
        finally:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
