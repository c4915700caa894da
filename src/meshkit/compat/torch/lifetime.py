"""Keeps a Python object alive for as long as torch's C++ holds its other half.

A subclass of `Work` or `Store` has two halves, and C++ counts references only to its own. Once the Python half is gone,
a `Work` that DDP holds waits for ever, and a `Store` in a `PrefixStore` fails an assertion.
"""

from __future__ import annotations

import ctypes

_POINTER_SIZE = ctypes.sizeof(ctypes.c_void_p)
_kept: dict[int, object] = {}


def is_held(instance: object) -> bool:
    """torch has no call that tells this, so the count is read from memory.

    A pybind11 instance begins with the address of its C++ half, which is a `c10::intrusive_ptr_target`: a pointer to
    its virtual methods, and then the count. The Python half owns one of those references.
    """
    half = ctypes.c_void_p.from_address(id(instance) + object.__basicsize__).value
    return half is not None and ctypes.c_uint32.from_address(half + _POINTER_SIZE).value > 1


def keep_if_held(instance: object) -> None:
    """For `__del__`."""
    release()
    if is_held(instance):
        _kept[id(instance)] = instance


def release() -> None:
    """Frees what torch has let go of since."""
    for key, instance in _kept.copy().items():
        if not is_held(instance):
            _kept.pop(key, None)
