"""Tells whose code a file holds: meshkit's, a library's or the user's. Nothing else in meshkit decides that."""

from __future__ import annotations

import enum
import functools
import os
import traceback

_OWN_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_DIRECTORY = os.path.dirname(traceback.__file__) + os.sep
# The end of `site-packages` and of `dist-packages`.
_PACKAGES = "-packages" + os.sep


class Origin(enum.Enum):
    """Where a file of code comes from."""

    MESHKIT = enum.auto()
    # A module that is built into the interpreter, such as its import machinery.
    FROZEN = enum.auto()
    STANDARD_LIBRARY = enum.auto()
    INSTALLED_PACKAGE = enum.auto()
    # Code without a file, such as `<stdin>` or a method that `dataclasses` has written. It may be anybody's.
    NO_FILE = enum.auto()
    USER = enum.auto()


@functools.lru_cache(maxsize=1024)
def origin_of(path: str) -> Origin:
    """Returns the origin of the code whose `co_filename` is `path`."""
    if path.startswith(_OWN_DIRECTORY):
        return Origin.MESHKIT
    if path.startswith("<"):
        return Origin.FROZEN if path.startswith("<frozen ") else Origin.NO_FILE
    if _PACKAGES in path:
        return Origin.INSTALLED_PACKAGE
    return Origin.STANDARD_LIBRARY if path.startswith(_STANDARD_DIRECTORY) else Origin.USER


def is_hidden(path: str) -> bool:
    """Returns whether a file's frames are left out of the stacks that people are shown."""
    return origin_of(path) in (Origin.MESHKIT, Origin.FROZEN)


def short_path(path: str) -> str:
    """Returns a library's path from its package on, and any other path as it is."""
    return path.rpartition(_PACKAGES)[2].removeprefix(_STANDARD_DIRECTORY)
