"""What each thread of the process is doing, as far as it decides whether a rank's waits can be part of a cycle."""

from __future__ import annotations

import functools
import os
import site
import sys
import threading
import traceback
import weakref
from types import FrameType

from meshkit.core.call import Call

# For each living thread that has made a call: the one that it is in, or waits for without a time limit.
current: dict[int, Call | None] = {}
WORKER_NAME = "meshkit-worker"


class _Caller(threading.local):
    """A thread leaves `current` as it ends, since the next thread may well get its ident."""

    def __init__(self) -> None:
        self.ident = threading.get_ident()
        self._life: set[None] = set()
        _endings[self.ident] = weakref.ref(self._life, functools.partial(current.pop, self.ident))


_endings: dict[int, object] = {}
this_thread = _Caller()

# Where a thread is idle until another gives it work.
_IDLE = [("concurrent/futures/thread.py", "_worker")]
# Where it may be computing, or waiting in torch's C++ for one of our futures.
_OPAQUE = [
    ("torch/autograd/graph.py", "_engine_run_backward"),
    ("torch/autograd/__init__.py", "backward"),
    ("torch/futures/__init__.py", "wait"),
    ("torch/futures/__init__.py", "wait_all"),
]


def all_waiting(torch_waits: bool) -> bool:
    """Whether no thread can make a call until one that is under way has ended.

    `torch_waits` says that a thread inside torch is waiting for a call. For the workers, their queues speak.
    """
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # a cycle through this frame would keep the others' variables alive
    threads = [thread for thread in threading.enumerate() if thread.ident in frames]
    callers = {thread.ident for thread in threads if _may_call(thread, frames[thread.ident or 0])}
    callers |= current.copy().keys()
    callers -= {thread.ident for thread in threads if thread.name == WORKER_NAME}
    return all(_is_waiting(thread, frames[thread], torch_waits) for thread in frames if thread in callers)


def may_wait_in_torch(frame: FrameType) -> bool:
    return _is_at(frame, _OPAQUE)


def _may_call(thread: threading.Thread, frame: FrameType) -> bool:
    """Libraries keep daemon threads for business of their own, such as progress bars. The script's may do anything."""
    if not thread.daemon or isinstance(thread, threading.Timer):
        return True
    return not all(each.f_code.co_filename.startswith(_libraries()) for each, _ in traceback.walk_stack(frame))


@functools.cache
def _libraries() -> tuple[str, ...]:
    own = os.path.dirname(os.path.dirname(__file__))
    folders = [own, os.path.dirname(threading.__file__), *site.getsitepackages(), site.getusersitepackages()]
    return ("<frozen ", *(folder + os.sep for folder in folders))


def _is_waiting(thread: int, frame: FrameType, torch_waits: bool) -> bool:
    if call := current.get(thread):
        return not (call.done or call.polls) and (call.since is not None or call.gate is not None or not call.inline)
    return _is_at(frame, _IDLE) or (torch_waits and _is_at(frame, _OPAQUE)) or _joins_a_thread(frame)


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
