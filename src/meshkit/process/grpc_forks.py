"""Keeps a rank's use of gRPC from harming the children that its script forks.

gRPC's own fork handlers crash a child now and then if a stream is open, so meshkit turns them off. Without them the
library's core is useless in a child. So a child that comes to use gRPC gets a core of its own.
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
from types import ModuleType
from typing import Any

_CORE = "grpc._cython.cygrpc"


class _Renewed(ModuleType):
    """Stands for the core until something of it is needed."""

    def __init__(self, inherited: ModuleType) -> None:
        super().__init__(_CORE)
        self._inherited, self._lock = inherited, threading.Lock()
        self._fresh: ModuleType | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # whatever looks through all modules asks for these
            return getattr(self._inherited, name)
        with self._lock:
            if self._fresh is None:
                self._fresh = fresh = _load_again(self._inherited)
                old = [each for each in vars(self._inherited).items() if getattr(each[1], "__module__", "") == _CORE]
                _rebind({id(value): getattr(fresh, key, value) for key, value in old})
        return getattr(self._fresh, name)


def _load_again(module: ModuleType) -> ModuleType:
    """The system loads a library once for each file."""
    with tempfile.TemporaryDirectory() as folder:
        spec = importlib.util.spec_from_file_location(_CORE, shutil.copy(str(module.__file__), folder))
        assert spec and spec.loader
        fresh = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(fresh)
        return fresh


def _rebind(by_id: dict[int, Any]) -> None:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "grpc" and name != _CORE:
            vars(module).update({key: by_id[id(value)] for key, value in vars(module).items() if id(value) in by_id})


@functools.cache
def protect_children() -> None:
    os.register_at_fork(after_in_child=functools.partial(_in_child, sys.modules[_CORE]))


def _in_child(core: ModuleType) -> None:
    caller = sys._getframe().f_back
    if caller and (caller.f_globals.get("__name__"), caller.f_code.co_name) == ("subprocess", "_execute_child"):
        # If the script started gRPC first, its handlers are on, and have started threads. Those abort as subprocess
        # closes their descriptors. Now they wait for the `exec` instead.
        libc = ctypes.CDLL(None)
        libc.signal(int(signal.SIGABRT), libc.pause)
    elif sys.modules.get(_CORE) is core:
        sys.modules[_CORE] = renewed = _Renewed(core)
        _rebind({id(core): renewed})
