"""Recognises the script's signal handlers: whether one has raised an exception, and whether one is running.

meshkit promises that a handler's exception arrives as itself, and that a handler's call never pairs with another call.
A handler may raise any class at nearly any point, and its TimeoutError is an OSError like a socket's own. So whatever
catches an exception on a script's thread, and does not pass it on, asks here first.

Python keeps no record of a running handler. So a frame counts as a handler's if it runs the code of a function that
`signal.getsignal` returns, or has returned earlier. If the script calls such a function itself, and it raises, that
exception too is passed on as it is.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal.getsignal` takes forty times as long
import contextlib
import enum
import functools
import inspect
import signal
import sys
import threading
import traceback
from types import CodeType, FrameType
from typing import Any

from meshkit.process.origins import Origin, origin_of

# The signals by which schedulers and people announce that a job's time is up.
_STOP_SIGNALS = [int(signal.Signals[f"SIG{name}"]) for name in ("INT", "TERM", "HUP", "USR1", "USR2", "ALRM", "XCPU")]
_INT, _TERM, _HUP, _USR1, _USR2, _ALRM, _XCPU = _STOP_SIGNALS
_getsignal = _signal.getsignal

# Their actions when they were last found to hold no handler.
_actions_without_handlers: tuple[Any, ...] = ()
# Their handlers when those were last looked at.
_last_handlers: list[Any] = []
# By id, the code of every handler that has been seen. A handler may well remove itself before it calls or raises.
_handlers_code: dict[int, CodeType] = {}


# ---- Exceptions ----


def is_interrupt(error: BaseException) -> bool:
    """Returns whether a signal handler has raised the exception, or it is one such as KeyboardInterrupt."""
    return not isinstance(error, Exception) or is_from_a_handler(error)


def is_from_a_handler(error: BaseException) -> bool:
    """Returns whether a signal handler has raised the exception."""
    if error.__traceback__ is None or error.__traceback__.tb_next is None:
        return False  # a handler would have left a frame. Each socket that would block comes here, so this is hot
    installed = [action for action in map(_getsignal, _signal.valid_signals()) if _is_the_scripts(action)]
    known = {id(_code_of(handler)) for handler in installed} | set(_handlers_code)
    return any(id(frame.f_code) in known for frame, _ in traceback.walk_tb(error.__traceback__))


def interrupt_behind(error: BaseException | None) -> BaseException | None:
    """Returns the interrupt that `error` is, or that meshkit has taken for a failure and wrapped in it."""
    # What the script itself is handling is part of every chain, and is left out.
    while error and _was_caught_by_meshkit(error):
        if is_interrupt(error):
            return error
        error = error.__context__
    return None


def _was_caught_by_meshkit(error: BaseException) -> bool:
    outermost = error.__traceback__
    return outermost is not None and origin_of(outermost.tb_frame.f_code.co_filename) is Origin.MESHKIT


def reraise_interrupt(error: BaseException) -> None:
    """Raises the interrupt behind `error`, if there is one."""
    if interrupt := interrupt_behind(error):
        raise interrupt


class suppress(contextlib.suppress):
    """A `contextlib.suppress` that lets interrupts through."""

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        return error is not None and super().__exit__(kind, error, trace) and not interrupt_behind(error)


# ---- Calls ----


class Handling(enum.Enum):
    """Where a call is made, with regard to the script's signal handlers."""

    NO_HANDLER = enum.auto()
    OUTSIDE = enum.auto()
    INSIDE = enum.auto()


def has_handlers() -> bool:
    """Returns whether the script has, or has had, a handler for one of the `_STOP_SIGNALS`.

    Every call asks this, so the usual answer takes one comparison and no loop.
    """
    global _actions_without_handlers
    get = _getsignal
    actions = (get(_INT), get(_TERM), get(_HUP), get(_USR1), get(_USR2), get(_ALRM), get(_XCPU))
    if actions == _actions_without_handlers:
        return False
    found = bool(_handlers_code) or any(map(_is_the_scripts, actions))
    _actions_without_handlers = () if found else actions
    return found


def handler_may_call() -> bool:
    """Returns whether a handler for one of the `_STOP_SIGNALS` may interrupt this thread."""
    return has_handlers() and bool(_scripts_handlers())


def handling() -> Handling:
    """Returns whether this thread is inside a handler, may be interrupted by one, or neither."""
    handlers = remember_handlers()
    frame: FrameType | None = sys._getframe(1) if _handlers_code else None
    while frame:
        if id(frame.f_code) in _handlers_code:
            return Handling.INSIDE
        frame = frame.f_back
    return Handling.OUTSIDE if handlers else Handling.NO_HANDLER


def remember_handlers() -> list[Any]:
    """Notes the code of the handlers that may interrupt this thread, in case they remove themselves. Returns them."""
    handlers = _scripts_handlers()
    if handlers != _last_handlers:
        _handlers_code.update({id(code): code for code in map(_code_of, handlers) if code})
        _last_handlers[:] = handlers
    return handlers


def remember_handlers_if_any() -> None:
    """Does as `remember_handlers`, at a cost that each message can bear if the script has none."""
    if has_handlers():
        remember_handlers()


def _scripts_handlers() -> list[Any]:
    """Returns the script's own handlers for the `_STOP_SIGNALS`, if this is the thread that runs them."""
    if threading.get_ident() != threading.main_thread().ident:
        return []
    return list(filter(_is_the_scripts, map(_getsignal, _STOP_SIGNALS)))


def _is_the_scripts(action: Any) -> bool:
    return callable(action) and action is not signal.default_int_handler


def _code_of(handler: Any) -> CodeType | None:
    """Returns the code of the function behind a partial, a method, a decorator or a callable object."""
    while isinstance(handler, functools.partial):
        handler = handler.func
    function = inspect.unwrap(handler if inspect.isroutine(handler) else type(handler).__call__)
    return getattr(function, "__code__", None)
