"""Async calls: how one is started, and the Future through which the script learns its outcome."""

from __future__ import annotations

import _thread
import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from meshkit.core.call import COLLECTIVE, NO_STEPS, RECEIVE, TASK, Call, Queued, Steps
from meshkit.core.instrumentation import traced
from meshkit.core.reentrancy import check_order
from meshkit.core.waiting import Latch
from meshkit.core.work_queue import WorkQueue
from meshkit.errors import MeshError
from meshkit.process.no_compile import no_compile

T = TypeVar("T")


def start_async(queue: WorkQueue, call: Call, steps: Steps[T], owner: object) -> CallFuture[T]:
    """Queues a call for the worker. `owner` is kept alive until the call is done, since a dropped group closes."""
    if call.steps is NO_STEPS:
        call.steps = steps if call.kind is TASK else traced(call, steps)
    check_order(call)
    if call.backlog is COLLECTIVE and not queue.on_worker():
        queue.async_collectives += 1
    call.queued = Queued(awaited=False)
    future: CallFuture[T] = CallFuture(queue, call, owner)
    call.queued.future = future
    queue.submit(call)
    return future


def refuse_in_late_callback(queue: WorkQueue, verb: str) -> None:
    """Raises for a collective without a tag, if this thread is in a late callback: see `add_done_callback`.

    It breaks the group too, since Python only logs what a callback raises.
    """
    if _thread.get_ident() in queue.in_late_callback:
        cause = (
            f"has called {verb}() in a callback that was added after later async calls, so the order of those "
            "calls is chance. Add such a callback right after its own call, or give its calls a tag"
        )
        error = MeshError(f"this rank {cause}")
        queue.state.give_up(error, cause)
        raise error


class _LatchCondition(_thread.RLock):  # type: ignore[misc]
    """Replaces a Future's condition, whose lock a signal handler's exception could leave held.

    It never waits, because `CallFuture` has waited on the latch by then.
    """

    latch: Latch

    def wait(self, timeout: object) -> None:
        pass

    def notify_all(self) -> None:
        self.latch.set()


class CallFuture(Future[T]):
    """The Future of an async call.

    It records whether its failure has been read. It cannot be cancelled, which would put this rank out of step.
    """

    def __init__(self, queue: WorkQueue, call: Call, owner: object) -> None:
        super().__init__()
        condition: Any = _LatchCondition()
        condition.latch = call.queued.latch
        self._condition = condition
        self._queue = queue
        self._call = call
        self._owner = owner
        self._number = queue.async_collectives
        self.set_running_or_notify_cancel()

    @no_compile
    def result(self, timeout: float | None = None) -> T:
        self._read(timeout)
        return super().result(0)

    @no_compile
    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._read(timeout)
        return super().exception(0)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        """Adds a callback. One that is added after later async collectives may make no untagged one on this group.

        Its calls would come before the later ones on a rank where this call is still under way, and after them
        elsewhere.
        """
        queue = self._queue
        if self._call.backlog is not COLLECTIVE or queue.async_collectives == self._number or queue.on_worker():
            super().add_done_callback(fn)
            return

        def late(future: Future[T]) -> None:
            queue.in_late_callback.add(_thread.get_ident())
            try:
                fn(future)
            finally:
                queue.in_late_callback.discard(_thread.get_ident())

        super().add_done_callback(late)

    def _read(self, timeout: float | None) -> None:
        if self.finishes_within(math.inf if timeout is None else timeout) and self._call.error:
            self._queue.unread.mark_read(self._call)

    # ---- For the worker ----

    def resolve(self) -> None:
        """Takes on the call's outcome, and runs the callbacks."""
        call = self._call
        call.queued.future = None
        if call.error is None:
            self.set_result(call.result)
        else:
            self.set_exception(call.error)
        self._owner = None

    def has_callbacks(self) -> bool:
        return bool(self._done_callbacks)  # type: ignore[attr-defined]

    # ---- For the adapters ----

    def finishes_within(self, seconds: float) -> bool:
        """Waits for at most so long, and returns whether the call is done. A failure does not count as read."""
        return self._queue.wait(self._call, seconds, polls=seconds < math.inf)

    def export(self) -> None:
        """Records that a thread may wait for the call inside torch's C++, where meshkit cannot see it."""
        call = self._call
        call.queued.exported = True
        if call.kind is RECEIVE:
            self._queue.wake_receives(call.sequence, call.tag)
