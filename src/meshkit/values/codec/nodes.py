"""The format of a treespec, which is a value's structure as msgpack, followed by one byte: its `Encoding`.

Exact lists, dicts with short strings as keys, numbers, None, and short strings and bytes stand for themselves. Anything
else is a *node*: a msgpack array that starts with a *marker*, which is an empty extension whose code is a `NodeType`.
The node's parts follow. The numbers here are part of the protocol.
"""

from __future__ import annotations

import enum


class NodeType(enum.IntEnum):
    """The kinds of node. Each has a builder, whose parameters are the node's parts."""

    # These two are extensions with content, and no markers.
    BLOCK = 0
    BIG_INT = 1

    TUPLE = 2
    DICT = 3
    STANDARD = 4
    INSTANCE = 5
    CLASS = 6
    SHARED_TEXT = 7
    NUMPY_SCALAR = 8
    NUMPY_DTYPE = 9
    ARRAY_0D = 10
    OBJECT_ARRAY = 11
    ARRAY_VIEW = 12
    MASKED_ARRAY = 13
    TENSOR_0D = 14
    TORCH = 15
    WITH_DTYPE = 16
    WITH_ATTRIBUTES = 17
    LIBRARY = 18
    PYTREE = 19
    REQUIRES_GRAD = 20

    # Columns. Each stands for a list.
    CHAIN = 32
    MIXED = 33
    REPEATS = 34
    NUMBERS = 35
    TEXTS = 36
    SHARED_TEXTS = 37
    NUMPY_SCALARS = 38
    ARRAYS = 39
    ROWS = 40
    RAGGED = 41
    RECORDS = 42
    DICTS = 43
    INSTANCES = 44


class Encoding(enum.IntEnum):
    """The last byte of a treespec, which says what it takes to decode it."""

    # Any rank can rebuild it.
    PLAIN = 0
    # It names classes or libraries, so that some ranks may be able to rebuild it, and others not.
    NAMING = 1
    # It is a pickle, and not msgpack.
    PICKLE = 2
