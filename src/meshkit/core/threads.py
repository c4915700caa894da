"""What each thread of the process is doing, as far as it decides whether a rank's waits can be part of a cycle."""

from __future__ import annotations

import os
import sys
import threading
from types import FrameType

from meshkit.core.call import Call

# For each thread that has ever made a call: the one that it is in, or waits for without a time limit.
current: dict[int, Call | None] = {}
WORKER_NAME = "meshkit-worker"

# Where a thread is idle until another gives it work.
_IDLE = [("concurrent/futures/thread.py", "_worker")]
# Where it may be computing, or waiting in torch's C++ for one of our futures.
_OPAQUE = [
    ("torch/autograd/graph.py", "_engine_run_backward"),
    ("torch/autograd/__init__.py", "backward"),
    ("torch/futures/__init__.py", "wait"),
    ("torch/futures/__init__.py", "wait_all"),
]


def all_waiting(process_is_idle: bool) -> bool:
    """Whether no thread can make a call until one that is under way has ended.

    A daemon thread that has never made one is taken to be about other business, as most are. For the workers,
    their queues speak.
    """
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # a cycle through this frame would keep the others' variables alive
    callers = {thread.ident for thread in threading.enumerate() if not thread.daemon} | current.copy().keys()
    callers -= {thread.ident for thread in threading.enumerate() if thread.name == WORKER_NAME}
    return all(_is_waiting(thread, frames[thread], process_is_idle) for thread in frames if thread in callers)


def _is_waiting(thread: int, frame: FrameType, process_is_idle: bool) -> bool:
    if call := current.get(thread):
        return not (call.done or call.polls) and (call.since is not None or not call.inline)
    return _is_at(frame, _IDLE) or (process_is_idle and _is_at(frame, _OPAQUE)) or _joins_a_thread(frame)


def _is_at(frame: FrameType, places: list[tuple[str, str]]) -> bool:
    code = frame.f_code
    return any(code.co_name == name and code.co_filename.endswith(os.sep + file) for file, name in places)


def _joins_a_thread(frame: FrameType | None) -> bool:
    """For good, and one that is judged on its own."""
    while frame and frame.f_code.co_filename == threading.__file__:
        if frame.f_code.co_name == "join":
            return frame.f_locals["timeout"] is None and not frame.f_locals["self"].daemon
        if frame.f_code.co_name == "_shutdown":
            return True
        frame = frame.f_back
    return False
