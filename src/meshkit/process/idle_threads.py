"""Recognises, by its stack, a thread that is blocked outside meshkit and so can make no call.

meshkit promises that ranks which wait for each other raise, also under DDP or in a pool of threads. For that it must
know that no other thread can end the wait, and neither Python nor torch tells where a thread is blocked. So this file
compares a thread's frames with a few of their functions, not all of which are public.

It compares code objects, not names. If a release drops or moves such a function, a warning says so, and its threads
count as busy. A cycle of waits then draws stall warnings and no error, and a healthy job is never failed.
"""

from __future__ import annotations

import functools
import operator
import sys
import threading
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType

from meshkit.process.origins import Origin, origin_of
from meshkit.text import warn

# Each is a module and a function in it.
_POOL_WORKER = [("concurrent.futures.thread", "_worker")]
_JOINS_ONE_THREAD = [("threading", "Thread.join")]
_JOINS_ALL_THREADS = [("threading", "_shutdown")]
_ENTERS_TORCH = [
    ("torch.autograd.graph", "_engine_run_backward"),
    ("torch.futures", "Future.wait"),
    ("torch.futures", "wait_all"),
]


def waits_for_another_thread(frame: FrameType) -> bool:
    """Returns whether the thread whose innermost frame this is can go on only when another thread lets it.

    That holds for an idle worker of a pool, and for a thread that joins a non-daemon thread without a time limit.
    """
    if _runs_any_of(frame, _POOL_WORKER):
        return True
    for outer, _ in traceback.walk_stack(frame):
        if outer.f_code.co_filename != threading.__file__:
            break
        if _runs_any_of(outer, _JOINS_ONE_THREAD):
            joined, timeout = outer.f_locals.get("self"), outer.f_locals.get("timeout", 0)
            return timeout is None and isinstance(joined, threading.Thread) and not joined.daemon
        if _runs_any_of(outer, _JOINS_ALL_THREADS):
            return True
    return False


def may_wait_in_torch(frame: FrameType) -> bool:
    """Returns whether the thread is in torch's C++, where it either computes or waits for one of meshkit's futures."""
    return _runs_any_of(frame, _ENTERS_TORCH)


def runs_only_libraries(frame: FrameType) -> bool:
    """Returns whether the thread's stack has no frame that may be the user's."""
    origins = {origin_of(each.f_code.co_filename) for each, _ in traceback.walk_stack(frame)}
    return origins.isdisjoint({Origin.USER, Origin.NO_FILE})


def _runs_any_of(frame: FrameType, functions: Iterable[tuple[str, str]]) -> bool:
    return any(module in sys.modules and frame.f_code is _code_of(module, name) for module, name in functions)


@functools.cache
def _code_of(module: str, name: str) -> CodeType | None:
    """Returns the code of a function in a module that has been imported. If it has none, this warns once."""
    try:
        code: CodeType = operator.attrgetter(f"{name}.__code__")(sys.modules[module])
    except AttributeError:
        warn(
            f"this release of {module} has no {name}, so ranks that wait for each other beside such a thread will be "
            "warned, and will not raise. Upgrade meshkit"
        )
        return None
    return code
