"""Ties jobs to the life of the process: a goodbye at any orderly exit, and silence in a forked child."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from typing import Protocol

from meshkit.core import unread
from meshkit.errors import MeshError
from meshkit.process import exit_hooks, forks, grpc_forks, interrupts
from meshkit.transport import sockets

FORKED = (
    "this process was forked from a rank, and cannot use meshkit. "
    "Call it in the parent, or start the process with the 'spawn' method and give it a rank of its own"
)


class Leaver(Protocol):
    """Something that must be closed when the process exits, and must fall silent in a forked child."""

    def leave_at_exit(self, error: BaseException | None, how: str) -> None:
        """Closes it. `error` is the exception that has ended the script. Without one, `how` says how that has ended."""

    def disown(self) -> None:
        """Gives it up in a forked child, where no other thread exists and any lock may be held."""


# In the order of their registration.
_leavers: weakref.WeakKeyDictionary[Leaver, None] = weakref.WeakKeyDictionary()
# The process that has used gRPC, which does not survive a fork.
_grpc_user: int | None = None
# Whether `note_ending` has been called, and with what.
_is_ending_noted = False
_noted_error: BaseException | None = None


def register(leaver: Leaver, uses_grpc: bool = True) -> None:
    """Has `leaver` told of the exit and of forks. Raises if it needs gRPC, and a parent process has used that."""
    global _grpc_user
    if uses_grpc:
        if _grpc_user not in (None, os.getpid()):
            raise MeshError(FORKED)
        _grpc_user = os.getpid()
        grpc_forks.protect_children()
        interrupts.remember_handlers()  # one may interrupt the join, before any call has seen it
    _install_hooks(os.getpid())
    hook_multiprocessing()
    _leavers[leaver] = None


def unregister(leaver: Leaver) -> None:
    _leavers.pop(leaver, None)


# ---- How the script has ended ----


def as_failure(error: BaseException | None) -> BaseException | None:
    """Returns `error`, or None if it is an exception by which code ends in good order."""
    if isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
        return None
    return error


def note_ending(error: BaseException | None) -> None:
    """Records what the script's function has raised, or None if it has returned. It is for the code that calls it."""
    global _is_ending_noted, _noted_error
    _noted_error = error
    _is_ending_noted = True


def uncaught() -> BaseException | None:
    """Returns the exception that has ended the script, if one has."""
    if _is_ending_noted:
        return as_failure(_noted_error)
    # Interpreters and test runners also keep the last exception, although they have handled it.
    last: BaseException | None = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    has_reached_the_top = last and last.__traceback__ and last.__traceback__.tb_frame.f_back is None
    return last if has_reached_the_top else None


# ---- Hooks ----


@functools.cache
def _install_hooks(pid: int) -> None:
    """Installs the hooks once in each process."""
    exit_hooks.after_atexit_handlers(_at_exit)
    exit_hooks.before_joining_threads(_before_joining_threads)
    os.register_at_fork(after_in_child=_disown_all)


def hook_multiprocessing() -> None:
    """In a child of multiprocessing, has the end of its target noticed. It works only once the target has begun."""
    if forks.is_multiprocessing_child():
        exit_hooks.after_multiprocessing_target(_after_multiprocessing_target)


def _at_exit() -> None:
    _leave_all()
    if _hides_a_failure():
        exit_hooks.fail_after_shutdown()


def _after_multiprocessing_target() -> None:
    note_ending(sys.exc_info()[1])
    if sys.modules["multiprocessing"].get_start_method(allow_none=True) != "spawn":  # the others skip atexit
        _leave_all()
        if _hides_a_failure():
            exit_hooks.fail_now()


def _before_joining_threads() -> None:
    """Leaves at once if the script has failed, since other threads may keep its process alive for ever."""
    others = [thread for thread in threading.enumerate() if not thread.daemon and thread is not threading.main_thread()]
    if others and uncaught():
        _leave_all()


def _hides_a_failure() -> bool:
    """Returns whether the process could exit with 0, although an async call has failed unseen."""
    return unread.are_any_left() and not uncaught()


def _leave_all() -> None:
    # Python tells nobody of a SystemExit, so a script that reaches its end looks like one that calls `sys.exit(1)`.
    how = "finished" if _is_ending_noted else "exited"
    for leaver in reversed(list(_leavers)):
        leaver.leave_at_exit(uncaught(), how)


def _disown_all() -> None:
    unread.forget_all()
    if _leavers:
        sockets.release_in_child()
    for leaver in list(_leavers):
        leaver.disown()
        grpc_forks.never_free(leaver)
    _leavers.clear()
