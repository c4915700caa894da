"""Tells what a signal handler has raised from the failures of the code that it interrupted; and if one is running.

A handler may raise any class, at nearly any point: its TimeoutError is an OSError like a socket's own. So
whatever catches an exception on a script's thread, and does not pass it on, asks here first.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal.getsignal` takes forty times as long
import contextlib
import enum
import functools
import inspect
import itertools
import os
import signal
import sys
import threading
import traceback
from types import CodeType, FrameType
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# How schedulers and people announce that a job's time is up.
_NOTICES = [int(getattr(signal, f"SIG{name}")) for name in ("INT", "TERM", "HUP", "USR1", "USR2", "ALRM", "XCPU")]
_INT, _TERM, _HUP, _USR1, _USR2, _ALRM, _XCPU = _NOTICES
_getsignal, _PYTHONS_OWN = _signal.getsignal, signal.default_int_handler
# The signals' actions when they were last found to hold no handler.
_without_handlers: list[tuple[Any, ...]] = [()]
# By id, the code of every handler that a call has seen. A handler may well remove itself before it makes its calls.
_handlers_code: dict[int, CodeType] = {}
_last_handlers: list[Any] = []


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


def has_handlers() -> bool:
    """Whether the script has, or has had, a handler for one of the `_NOTICES`. Every call asks this."""
    get = _getsignal
    actions = (get(_INT), get(_TERM), get(_HUP), get(_USR1), get(_USR2), get(_ALRM), get(_XCPU))
    if actions == _without_handlers[0]:
        return False
    found = bool(_handlers_code) or any(map(_is_the_scripts, actions))
    _without_handlers[0] = () if found else actions
    return found


def _is_the_scripts(action: Any) -> bool:
    return callable(action) and action is not _PYTHONS_OWN


def _scripts_handlers() -> list[Any]:
    """Returns the script's own handlers for the `_NOTICES`, if this is the thread that runs them."""
    if threading.get_ident() != threading.main_thread().ident:
        return []
    return list(filter(_is_the_scripts, map(_getsignal, _NOTICES)))


def handler_may_call() -> bool:
    """Whether this thread runs a handler of the script's own for a signal on which jobs save their state."""
    return has_handlers() and bool(_scripts_handlers())


class Handling(enum.Enum):
    """Where a call is made, with regard to the script's signal handlers."""

    NO_HANDLER = enum.auto()
    OUTSIDE = enum.auto()
    INSIDE = enum.auto()


def handling() -> Handling:
    """Tells where this thread is. Python keeps no record of a running handler, so that is known by its code."""
    handlers = _scripts_handlers()
    if handlers != _last_handlers:
        _handlers_code.update({id(code): code for code in map(_code_of, handlers) if code})
        _last_handlers[:] = handlers
    frame: FrameType | None = sys._getframe(1) if _handlers_code else None
    while frame:
        if id(frame.f_code) in _handlers_code:
            return Handling.INSIDE
        frame = frame.f_back
    return Handling.OUTSIDE if handlers else Handling.NO_HANDLER


def _code_of(handler: Any) -> CodeType | None:
    """Returns the code of the function behind a partial, a method, a decorator or a callable object."""
    while isinstance(handler, functools.partial):
        handler = handler.func
    function = inspect.unwrap(handler if inspect.isroutine(handler) else type(handler).__call__)
    return getattr(function, "__code__", None)
