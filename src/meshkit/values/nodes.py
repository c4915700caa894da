"""The vocabulary of a treespec, which is a value's structure as msgpack.

Exact lists, dicts with plain keys, strings, numbers, short bytes and None stand for themselves. Anything
else is an array that starts with a marker: an empty msgpack extension whose code is a `Node`.
The numbers are part of the protocol.
"""

from __future__ import annotations

import enum

MAX_NESTING = 100


class Node(enum.IntEnum):
    # These two are extensions with content, and no markers.
    BLOCK = 0
    BIG_INT = 1

    TUPLE = 2
    DICT = 3
    STANDARD = 4
    INSTANCE = 5
    CLASS = 6
    PICKLE = 7
    NUMPY_SCALAR = 8
    NUMPY_DTYPE = 9
    ARRAY_0D = 10
    OBJECT_ARRAY = 11
    ARRAY_VIEW = 12
    MASKED_ARRAY = 13
    TENSOR_0D = 14
    TORCH = 15


class UnsupportedError(Exception):
    """A value that cannot travel without pickle. The message says what it is."""


class NoSketchError(ValueError):
    """A value that cannot be built around stand-ins for its memory. Every receiver finds the same."""
