"""Ties sessions to the life of the process: a goodbye at any orderly exit, and silence in a forked child."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import sys
from typing import Protocol

from meshkit.errors import MeshError
from meshkit.transport import sockets


class Leaver(Protocol):
    def leave(self, error: BaseException | None) -> None: ...

    def disown(self) -> None: ...


_open: dict[Leaver, None] = {}
_is_forked_child = False

FORKED = (
    "this process was forked from a rank, and cannot use meshkit. "
    "Call it in the parent, or start the process with the 'spawn' method"
)


def register(session: Leaver) -> None:
    if _is_forked_child:
        raise MeshError(FORKED)
    _install_hooks()
    _open[session] = None


def unregister(session: Leaver) -> None:
    _open.pop(session, None)


@functools.cache
def _install_hooks() -> None:
    atexit.register(_leave_all)
    os.register_at_fork(after_in_child=_disown_all)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():  # its children skip atexit
        from multiprocessing import util

        util.Finalize(None, _leave_all, exitpriority=-100)


def _leave_all() -> None:
    # An interactive interpreter keeps its last error long after it has ceased to matter.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for session in list(_open):
        session.leave(sys.exc_info()[1] or uncaught)


def _disown_all() -> None:
    global _is_forked_child
    _is_forked_child = True
    sockets.release_in_child()
    for session in list(_open):
        session.disown()
        # gRPC's destructors would wait for threads that the child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
    _open.clear()
