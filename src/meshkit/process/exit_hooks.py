"""Runs a function at those moments of a process's end for which Python has no documented hook.

The manual promises that verbs work in every `atexit` handler, that a script which has raised leaves its job even if
other threads keep the process alive, that a child of `multiprocessing` says goodbye, and that a failure nobody has read
fails the process. Each function here serves one of those promises, and says what it relies on. None of them decides
anything: if a hook came too early, later verbs would raise, and if it never came, the peers would report a lost rank.
"""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401 (its hook waits for its threads, and must come after ours)
import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from meshkit.text import warn

_FAILURE = 1
_finalizer: Any = None


class _CallWhenFreed:
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __del__(self) -> None:
        self._function()


def after_atexit_handlers(function: Callable[[], None]) -> None:
    """Runs `function` after the last `atexit` handler, whenever that was registered.

    It relies on `atexit` letting go of its handlers' arguments only once all have run.
    """
    atexit.register(id, _CallWhenFreed(function))


def before_joining_threads(function: Callable[[], None]) -> None:
    """Runs `function` when the script has ended, before Python waits for its other threads.

    It relies on the hook by which `concurrent.futures` ends its own threads.
    """
    register = getattr(threading, "_register_atexit", None)
    if register is None:
        warn("with this release of Python, a rank that has raised leaves its job only once all its threads have ended")
    elif threading.main_thread().is_alive():
        register(function)


def after_multiprocessing_target(function: Callable[[], None]) -> None:
    """In a child of `multiprocessing`, runs `function` once, when the child's target has returned or raised.

    It relies on that module's finalizers. They are dropped as the target begins, so an earlier call has no effect.
    """
    global _finalizer
    if not (_finalizer and _finalizer.still_active()):
        from multiprocessing import util

        _finalizer = util.Finalize(None, function, exitpriority=-100)


def fail_after_shutdown() -> None:
    """Has the C library change the exit status to a failure, once Python has shut down.

    Python ignores a SystemExit from an exit handler, and `os._exit` would lose what the script's open files still hold.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(_FAILURE), None)


def fail_now() -> NoReturn:
    """Ends a process that was about to call `os._exit` anyway, with a failure."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, ValueError, OSError):  # it is None, closed or broken
            stream.flush()
    os._exit(_FAILURE)
