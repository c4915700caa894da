"""Tells what a signal handler has raised from the failures of the code that it interrupted.

A handler may raise any class, at nearly any point: its TimeoutError is an OSError like a socket's own. So
whatever catches an exception on a script's thread, and does not pass it on, asks here first.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal.getsignal` takes forty times as long
import contextlib
import itertools
import os
import signal
import threading
import traceback
from types import FrameType
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep
# How schedulers and people announce that a job's time is up.
_NOTICES = [int(getattr(signal, f"SIG{name}")) for name in ("INT", "TERM", "HUP", "USR1", "USR2", "ALRM", "XCPU")]
_PYTHONS_OWN = (signal.default_int_handler, *[int(signal.SIG_DFL)] * (len(_NOTICES) - 1))


def is_interrupt(error: BaseException) -> bool:
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(_handles(frame, caller) for caller, frame in itertools.pairwise(frames))


def _handles(frame: FrameType, caller: FrameType) -> bool:
    """A handler is given the frame that it interrupts. One that has deleted its arguments is known by its code."""
    for value in frame.f_locals.values():
        if value is caller or (type(value) is tuple and value and value[-1] is caller):
            return True
    handlers = map(_signal.getsignal, _signal.valid_signals())
    return frame.f_code in [getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers]


def interrupt_behind(error: BaseException | None) -> BaseException | None:
    """The interrupt that `error` is, or that meshkit has taken for a failure and wrapped in it."""
    # What the script itself is handling is part of every chain, and is left out.
    while error and error.__traceback__ and error.__traceback__.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        if is_interrupt(error):
            return error
        error = error.__context__
    return None


def reraise_interrupt(error: BaseException) -> None:
    if interrupt := interrupt_behind(error):
        raise interrupt


class suppress(contextlib.suppress):
    """Lets interrupts through."""

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        return error is not None and super().__exit__(kind, error, trace) and not interrupt_behind(error)


def handler_may_call() -> bool:
    """Whether this thread runs a handler of the script's own for a signal on which jobs save their state."""
    if tuple(map(_signal.getsignal, _NOTICES)) == _PYTHONS_OWN:
        return False
    handlers = [handler for handler in map(_signal.getsignal, _NOTICES) if handler is not signal.default_int_handler]
    return any(map(callable, handlers)) and threading.get_ident() == threading.main_thread().ident
