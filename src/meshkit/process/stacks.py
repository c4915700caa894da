"""Where a thread is in the user's code."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import NamedTuple

from meshkit.process import interrupts
from meshkit.text import printable

_OWN = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen ")
_not_the_script: tuple[str, ...] = _OWN


class Site(NamedTuple):
    path: str
    line: int | None

    def __str__(self) -> str:
        path = self.path
        with interrupts.suppress(OSError):
            path = path.removeprefix(os.path.join(os.getcwd(), ""))
        return f"{printable(path[-200:])}:{self.line}"


def look_past(package: str) -> None:
    """For a library that calls meshkit. A line inside it would be the same for every call."""
    global _not_the_script
    _not_the_script += (os.path.dirname(package) + os.sep,)


def call_site(thread: int = 0) -> Site:
    """The line that called meshkit, on this thread or on another."""
    frame: FrameType = (sys._current_frames().get(thread) if thread else None) or sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_not_the_script):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)
