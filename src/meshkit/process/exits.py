"""Ties jobs to the life of the process: a goodbye at any orderly exit, and silence in a forked child."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401 (its hook waits for its threads, and must come after ours)
import ctypes
import dis
import functools
import os
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Protocol

from meshkit.core import unread
from meshkit.errors import MeshError
from meshkit.process import grpc_forks
from meshkit.process.stacks import Site
from meshkit.process.unwinding import as_failure
from meshkit.transport import sockets

FORKED = (
    "this process was forked from a rank, and cannot use meshkit. "
    "Call it in the parent, or start the process with the 'spawn' method"
)
_FAILURE = 1


class Leaver(Protocol):
    def leave_at_exit(self, error: BaseException | None, how: str) -> None:
        """Without an error, `how` says how the script has ended."""

    def disown(self) -> None:
        """In a forked child, where no other thread exists and any lock may be held."""


_open: weakref.WeakKeyDictionary[Leaver, None] = weakref.WeakKeyDictionary()
# The process that has used gRPC, which does not survive a fork.
_grpc_user: int | None = None
_script: FrameType | None = None
_finalizer: Any = None
_noted: list[BaseException | None] = []


def register(leaver: Leaver, uses_grpc: bool = True) -> None:
    global _grpc_user
    if uses_grpc:
        if _grpc_user not in (None, os.getpid()):
            raise MeshError(FORKED)
        _grpc_user = os.getpid()
        grpc_forks.protect_children()
    _install_hooks(os.getpid())
    hook_multiprocessing()
    _open[leaver] = None


def unregister(leaver: Leaver) -> None:
    _open.pop(leaver, None)


def note_ending(error: BaseException | None) -> None:
    """For code that runs the script's function, and catches what that raises."""
    _noted[:] = [error]


def uncaught() -> BaseException | None:
    """The exception that has ended the script, if one has."""
    return _ending()[0]


class _AfterAllHandlers:
    """`atexit` lets go of its arguments only once every handler has run, also those registered before ours."""

    def __del__(self) -> None:
        _leave_all()
        if unread.are_any_left() and not _ending()[0]:
            _exit_with_failure_at_last()


def _exit_with_failure_at_last() -> None:
    """Has the C library change the exit status, once Python has shut down.

    Python ignores a SystemExit from here on, and `os._exit` would lose what the script's open files still hold.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(_FAILURE), None)


@functools.cache
def _install_hooks(pid: int) -> None:
    global _script
    _script = None if hasattr(sys, "ps1") else _scripts_frame()
    atexit.register(id, _AfterAllHandlers())
    os.register_at_fork(after_in_child=_disown_all)
    if threading.main_thread().is_alive():
        threading._register_atexit(_before_joining_threads)  # type: ignore[attr-defined]


def hook_multiprocessing() -> None:
    """In a child of multiprocessing, has its function's end noticed. It works only once that function has begun."""
    global _finalizer
    multiprocessing = sys.modules.get("multiprocessing")
    # multiprocessing drops a child's finalizers as it begins.
    if multiprocessing and multiprocessing.parent_process() and not (_finalizer and _finalizer.still_active()):
        from multiprocessing import util

        def on_return() -> None:
            note_ending(sys.exc_info()[1])
            if multiprocessing.get_start_method(allow_none=True) != "spawn":  # the others skip atexit
                _leave_all()
                if unread.are_any_left() and not _ending()[0]:  # such a process ends by `os._exit` anyway
                    util._flush_std_streams()  # type: ignore[attr-defined]
                    os._exit(_FAILURE)

        _finalizer = util.Finalize(None, on_return, exitpriority=-100)


def _scripts_frame() -> FrameType | None:
    frame, found = sys._current_frames().get(threading.main_thread().ident or 0), None
    while frame:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            found = frame
        frame = frame.f_back
    return found


def _ending() -> tuple[BaseException | None, str]:
    if _noted:
        return as_failure(_noted[0]), "finished"
    # Interpreters and test runners also keep the last exception, although they have handled it.
    last = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if last and last.__traceback__ and last.__traceback__.tb_frame.f_back is None:
        return last, ""
    # Python tells nobody of a SystemExit. But the script's frame shows that it did not reach its end.
    if _script and not (last_step := dis.opname[_script.f_code.co_code[_script.f_lasti]]).startswith("RETURN_"):
        place = "in the `try` that ends near" if last_step == "RERAISE" else "at"
        return None, f"exited {place} {Site(_script.f_code.co_filename, _script.f_lineno)}"
    return None, "finished"


def _before_joining_threads() -> None:
    """The script has failed, but other threads may keep its process alive for ever."""
    others = [thread for thread in threading.enumerate() if not thread.daemon and thread is not threading.main_thread()]
    if others and _ending()[0]:
        _leave_all()


def _leave_all() -> None:
    for leaver in reversed(list(_open)):
        leaver.leave_at_exit(*_ending())


def _disown_all() -> None:
    unread.forget_all()
    if _open:
        sockets.release_in_child()
    for leaver in list(_open):
        leaver.disown()
        # gRPC's destructors would wait for threads that the child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaver))
    _open.clear()
