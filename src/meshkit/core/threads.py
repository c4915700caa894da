"""Keeps track of the call that each thread is in, and tells whether a rank's waits can be part of a cycle."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from types import FrameType

from meshkit.core.call import Call
from meshkit.process import idle_threads

WORKER_NAME = "meshkit-worker"

# For each living thread that has made a call: the one that it is in, or waits for without a time limit.
current: dict[int, Call | None] = {}
# For each such thread, the weak reference whose callback removes it from `current`.
_removers: dict[int, object] = {}


class _CallingThread(threading.local):
    """The ident of the thread that reads it. A thread leaves `current` as it ends, since idents are used again."""

    def __init__(self) -> None:
        self.ident = threading.get_ident()
        self._sentinel: set[None] = set()  # it is freed as the thread ends
        _removers[self.ident] = weakref.ref(self._sentinel, functools.partial(current.pop, self.ident))


this_thread = _CallingThread()


def all_waiting(torch_waits: bool) -> bool:
    """Returns whether no thread can make a call until one that is under way has ended.

    `torch_waits` says that a thread inside torch is waiting for a call. Workers are left out: their queues tell.
    """
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # a cycle through this frame would keep the others' variables alive
    threads = {thread.ident: thread for thread in threading.enumerate()}
    return all(
        _is_waiting(ident, frame, torch_waits)
        for ident, frame in frames.items()
        if _may_call(ident, threads.get(ident), frame)
    )


def _may_call(ident: int, thread: threading.Thread | None, frame: FrameType) -> bool:
    """Returns whether a thread may make calls. `thread` is None for one that Python did not start."""
    if thread and thread.name == WORKER_NAME:
        return False
    if ident in current:
        return True
    if thread is None:
        return False
    if not thread.daemon or isinstance(thread, threading.Timer):
        return True
    # Libraries keep daemon threads for business of their own, such as progress bars. The script's may do anything.
    return not idle_threads.runs_only_libraries(frame)


def _is_waiting(ident: int, frame: FrameType, torch_waits: bool) -> bool:
    if call := current.get(ident):
        if call.done or call.polls:
            return False
        return call.since is not None or call.gate is not None or not call.inline
    return idle_threads.waits_for_another_thread(frame) or (torch_waits and idle_threads.may_wait_in_torch(frame))
