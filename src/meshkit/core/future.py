"""How a thread waits for a call that another drives.

`threading`'s events and conditions take their lock in Python code, where a signal handler's exception can leave
it held. These hold no lock that an exception could leak.
"""

from __future__ import annotations

import _thread
import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from meshkit.core.call import COLLECTIVE, RECEIVE, Call
from meshkit.process.no_compile import no_compile

T = TypeVar("T")


class Latch:
    def __init__(self) -> None:
        self.is_set = False
        self._sleepers: list[_thread.LockType] = []

    def set(self) -> None:
        self.is_set = True
        while self._sleepers:
            self._sleepers.pop().release()

    def wait(self, timeout: float = math.inf) -> bool:
        if not self.is_set and timeout > 0:
            own = _thread.allocate_lock()
            own.acquire()
            self._sleepers.append(own)
            if not self.is_set:
                own.acquire(timeout=min(timeout, _thread.TIMEOUT_MAX))
        return self.is_set


class _Guard(_thread.RLock):  # type: ignore[misc]
    """Takes the place of a future's condition."""

    latch: Latch

    def wait(self, timeout: object) -> None:
        pass

    def notify_all(self) -> None:
        self.latch.set()


class CallFuture(Future[T]):
    """Knows whether its failure has been read. It cannot be cancelled, which would put this rank out of step."""

    def __init__(self, call: Call, owner: object) -> None:
        """`owner` is kept until the call is done: a group that is dropped closes."""
        super().__init__()
        guard: Any = _Guard()
        guard.latch = call.latch = Latch()
        self._condition, self._call, self._owner = guard, call, owner
        self._number = call.scope.queue.async_collectives
        self.set_running_or_notify_cancel()

    @no_compile
    def result(self, timeout: float | None = None) -> T:
        self._read(timeout)
        return super().result(0)

    @no_compile
    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._read(timeout)
        return super().exception(0)

    def resolve(self) -> None:
        call = self._call
        call.future = None
        if call.error is None:
            self.set_result(call.result)
        else:
            self.set_exception(call.error)
        self._owner = None

    def finishes_within(self, seconds: float) -> bool:
        return self._call.scope.queue.wait(self._call, seconds, polls=seconds < math.inf)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        """A callback that is added after later async collectives may make no untagged one on this group.

        Those would come before the later ones on a rank where this call is still under way, and after them elsewhere.
        """
        call, queue = self._call, self._call.scope.queue
        if call.backlog is not COLLECTIVE or queue.async_collectives == self._number or queue.on_worker():
            super().add_done_callback(fn)
            return

        def late(future: Future[T]) -> None:
            queue.in_late_callback.add(_thread.get_ident())
            try:
                fn(future)
            finally:
                queue.in_late_callback.discard(_thread.get_ident())

        super().add_done_callback(late)

    def has_callbacks(self) -> bool:
        return bool(self._done_callbacks)  # type: ignore[attr-defined]

    def export(self) -> None:
        call = self._call
        call.exported = True
        if call.kind is RECEIVE:
            call.scope.queue.wake_receives(call.sequence, call.tag)

    def _read(self, timeout: float | None) -> None:
        if self.finishes_within(math.inf if timeout is None else timeout) and self._call.error:
            self._call.scope.queue.unread.mark_read(self._call)
