"""Where a thread is in the user's code."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType

from meshkit.text import printable

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEEPEST = 20


def _outside_meshkit(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if not frame.f_code.co_filename.startswith((_PACKAGE, "<frozen ")):
            yield frame
        frame = frame.f_back


def _line_of(frame: FrameType) -> str:
    path = frame.f_code.co_filename
    with contextlib.suppress(OSError):
        path = path.removeprefix(os.path.join(os.getcwd(), ""))
    return f"{printable(path[-200:])}:{frame.f_lineno}"


def call_site() -> str:
    """The line that called meshkit on this thread."""
    return next(map(_line_of, _outside_meshkit(sys._getframe())), "an unknown line")


def stack_of(thread: int) -> list[str]:
    """Innermost first."""
    frames = list(_outside_meshkit(sys._current_frames().get(thread)))[:_DEEPEST]
    return [f"{_line_of(frame)} in {printable(frame.f_code.co_name, 80)}" for frame in frames]
