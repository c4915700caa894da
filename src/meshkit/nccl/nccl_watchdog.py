"""The thread that ends a communicator, and that watches its calls while their own thread cannot.

Freeing a communicator can hang, so that is done here, where it can be left behind. And CUDA can hold up any thread
until a kernel has ended, for example when it first loads another kernel. If that kernel waits for a dead peer, only an
abort sets the thread free. So this thread calls nothing of CUDA's while it watches.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time

from meshkit.core.call import Call
from meshkit.core.driver import WaitReporter
from meshkit.core.group_state import GroupState
from meshkit.core.waiting import Latch
from meshkit.nccl.binding import NcclError
from meshkit.nccl.handle import NcclHandle
from meshkit.nccl.launch_order import LaunchOrder
from meshkit.text import warn
from meshkit.values import staging, tensors

_TICK = 0.25
# A thread that waits for a call reports well within this time.
_SILENCE = 1.0
# So long `end` waits for an abort.
_ABORT_TIME = 5.0
# NCCL's orderly end waits for the host's other ranks, which may close much later. No data is left to wait for.
_DESTROY_TIME = 2.0


class NcclWatchdog:
    """The thread `meshkit-nccl` of one communicator."""

    def __init__(self, handle: NcclHandle, order: LaunchOrder, state: GroupState, reporter: WaitReporter) -> None:
        self._handle = handle
        self._state = state
        self._reporter = reporter
        # The calls that are on NCCL, oldest first.
        self.calls: list[Call] = []
        # Each says whether to abort.
        self._end_requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._ended = Latch()
        # A forked child has no such thread to wait for.
        self._process = os.getpid()
        self._is_awaited = False
        threading.Thread(target=self._serve, args=(order,), name="meshkit-nccl", daemon=True).start()

    def end(self, abort: bool, wait: bool) -> None:
        """Has the communicator aborted or destroyed. Any thread may ask.

        The first request stands, and only the first caller that asks to `wait` does so.
        """
        self._handle.mark_failed(NcclError("its communicator has been aborted"))
        self._end_requests.put(abort)
        if wait and not self._is_awaited and os.getpid() == self._process:
            self._is_awaited = True
            has_ended = self._ended.wait(_ABORT_TIME if abort else _DESTROY_TIME)
            if abort and not has_ended:
                warn(
                    "NCCL does not finish aborting, so this GPU may stay busy: restart the process if later calls stall"
                )

    def _serve(self, order: LaunchOrder) -> None:
        tensors.torch().cuda.set_device(order.gpu)  # a new thread is on GPU 0, where NCCL would make a context
        staging.allow_captures()
        abort = self._watch()
        self._handle.mark_failed(NcclError("its communicator has been aborted"))
        order.leave()
        self._reporter.report_on_behalf(None)
        # An exiting process has nothing left to send, and would unload CUDA under a thread that is left behind.
        if abort or threading.main_thread().is_alive():
            with contextlib.suppress(NcclError):
                self._handle.free(abort)
        self._ended.set()

    def _watch(self) -> bool:
        """Reports the wait of a call whose thread is held up, until the communicator is to end.

        Returns whether to abort it.
        """
        oldest: Call | None = None
        since = 0.0
        while not (self._state.was_broken or (self._state.closed and self.calls)):
            with contextlib.suppress(queue.Empty):
                return self._end_requests.get(timeout=_TICK)
            now = time.monotonic()
            calls = self.calls.copy()
            if not calls or calls[0] is not oldest:
                oldest = calls[0] if calls else None
                since = now
            is_held_up = oldest is not None and now > max(since, self._reporter.reported_at) + _SILENCE
            if is_held_up and any(wait.stuck in calls for wait, _ in self._state.aborts.copy()):
                break
            self._reporter.report_on_behalf(oldest if is_held_up else None, since, now)
        return True
