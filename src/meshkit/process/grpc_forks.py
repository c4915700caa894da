"""Keeps a rank's use of gRPC from harming the children that its script forks.

The manual promises that the script's own gRPC works in a forked child. gRPC's fork handlers crash a child now and then
if a stream is open, so meshkit turns them off. Without them the library's native core is useless in a child, and gRPC
has no way to start it anew. So a child that comes to use gRPC loads a second copy of the core.

That relies on the core being one extension module of a known name. If it is not, or if the copy cannot be loaded, the
child's first use of gRPC raises an ImportError that says so. A child that uses no gRPC is never affected.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import shutil
import signal
import sys
import tempfile
import threading
from types import FrameType, ModuleType
from typing import Any

from meshkit.text import warn

_CORE = "grpc._cython.cygrpc"
_HINT = "Start the child with the 'spawn' method"


@functools.cache
def protect_children() -> None:
    """Installs the hook that gives each forked child a core of its own. gRPC must have been imported."""
    if core := sys.modules.get(_CORE):
        os.register_at_fork(after_in_child=functools.partial(_in_child, core))
    else:
        warn(f"with this release of grpcio, a child that is forked from a rank cannot use gRPC. {_HINT}")


def never_free(owner: object) -> None:
    """Keeps an object that holds gRPC's alive in a forked child, even as Python shuts down.

    gRPC's destructors would wait for threads that the child does not have.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def _in_child(core: ModuleType) -> None:
    if _is_about_to_exec(sys._getframe().f_back):
        # If the script started gRPC first, its handlers are on, and have started threads. Those abort as subprocess
        # closes their descriptors. Now they wait for the `exec` instead, which also resets the signal's action.
        libc = ctypes.CDLL(None)
        libc.signal(int(signal.SIGABRT), libc.pause)
    elif sys.modules.get(_CORE) is core:
        lazy = _LazyCore(core)
        sys.modules[_CORE] = lazy
        _rebind({id(core): lazy})


def _is_about_to_exec(forking_frame: FrameType | None) -> bool:
    """Returns whether `subprocess` has made the fork. It runs fork hooks only when it is given a `preexec_fn`."""
    return forking_frame is not None and forking_frame.f_globals.get("__name__") == "subprocess"


class _LazyCore(ModuleType):
    """Stands for gRPC's core in a forked child, and loads a fresh copy when something of it is first needed."""

    def __init__(self, inherited: ModuleType) -> None:
        super().__init__(_CORE)
        self._inherited = inherited
        self._lock = threading.Lock()
        self._fresh: ModuleType | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # whatever looks through all modules asks for these
            return getattr(self._inherited, name)
        with self._lock:
            if self._fresh is None:
                self._fresh = _load_again(self._inherited)
                _rebind(_counterparts(self._inherited, self._fresh))
        return getattr(self._fresh, name)


def _load_again(module: ModuleType) -> ModuleType:
    """Loads an extension module from a copy of its file, since the system loads a library only once for each file."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            spec = importlib.util.spec_from_file_location(_CORE, shutil.copy(str(module.__file__), folder))
            if spec is None or spec.loader is None:
                raise ImportError(f"{module.__file__} is no module")
            fresh = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(fresh)
            return fresh
    except (ImportError, OSError) as error:
        raise ImportError(
            f"this process was forked from a rank, and cannot load the copy of gRPC that it needs ({error}). "
            f"{_HINT}, or set TMPDIR to a folder from which programs may run"
        ) from error


def _counterparts(old: ModuleType, new: ModuleType) -> dict[int, Any]:
    """Returns, by the id of each class and function that `old` defines, the one of the same name in `new`."""
    return {
        id(value): getattr(new, name, value)
        for name, value in vars(old).items()
        if getattr(value, "__module__", "") == _CORE
    }


def _rebind(replacements: dict[int, Any]) -> None:
    """Replaces objects, given by id, wherever gRPC's Python modules have imported them."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "grpc" and name != _CORE:
            names = vars(module)
            names.update({key: replacements[id(value)] for key, value in names.items() if id(value) in replacements})
