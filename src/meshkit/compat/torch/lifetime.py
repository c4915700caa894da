"""Keeps a Python object alive for as long as torch's C++ holds its other half.

A subclass of `Work` or `Store` has two halves, and C++ counts references only to its own. Once the Python half is gone,
a `Work` that DDP holds waits for ever, and a `Store` in a `PrefixStore` fails an assertion. To keep every one for good
would leak each call's tensors, and each store's keys.

torch has no call that tells whether C++ holds an object, so this file reads the count from memory. A pybind11 instance
begins with the address of its C++ half. That is a `c10::intrusive_ptr_target`: a pointer to its virtual methods, and
then the count, of which the Python half owns one. `check_layout` proves this before anything relies on it.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable

import torch
from torch._C._distributed_c10d import PrefixStore, Store, Work

from meshkit.errors import ConfigError

_POINTER_SIZE = ctypes.sizeof(ctypes.c_void_p)
_COUNT_SIZE = 4
_kept: dict[int, object] = {}


@functools.cache
def check_layout() -> None:
    """Raises ConfigError unless the counts that are read from memory follow what torch does with two trial objects."""
    store, work = Store(), Work()
    try:
        counts = [_count(work, _read_safely), _count(store, _read_safely)]
        holder = PrefixStore("", store)
        counts.append(_count(store, _read_safely))
        del holder
        counts.append(_count(store, _read_safely))
    except OSError:
        counts = []
    if counts != [1, 1, 2, 1]:
        raise ConfigError(
            f"meshkit's backend and store for torch.distributed do not work with torch {torch.__version__}, whose "
            "objects are laid out in a new way. Upgrade meshkit, or use an earlier torch"
        )


def is_held(instance: object) -> bool:
    """Returns whether torch's C++ holds a `Work` or a `Store`. `check_layout` must have passed."""
    return _count(instance, ctypes.string_at) > 1


def keep_if_held(instance: object) -> None:
    """Keeps an object alive if torch holds it. It is for the object's `__del__`."""
    release()
    if is_held(instance):
        _kept[id(instance)] = instance


def release() -> None:
    """Frees the kept objects that torch has let go of."""
    for key, instance in _kept.copy().items():
        if not is_held(instance):
            _kept.pop(key, None)


def _count(instance: object, read: Callable[[int, int], bytes]) -> int:
    """Returns the number of references to an object's C++ half, or 0 if it has none."""
    half = int.from_bytes(read(id(instance) + object.__basicsize__, _POINTER_SIZE), sys.byteorder)
    return int.from_bytes(read(half + _POINTER_SIZE, _COUNT_SIZE), sys.byteorder) if half else 0


def _read_safely(address: int, size: int) -> bytes:
    """Reads memory through a pipe.

    For a bad address the kernel then raises OSError, where a direct read would crash.
    """
    reader, writer = os.pipe()
    try:
        return os.read(reader, os.write(writer, (ctypes.c_char * size).from_address(address)))
    finally:
        os.close(reader)
        os.close(writer)
