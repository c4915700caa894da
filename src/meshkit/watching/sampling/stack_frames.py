"""Stacks as the master is told them, of a live thread or of an exception. The innermost frame comes first."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from meshkit.process.stacks import Site
from meshkit.text import printable

_PLUMBING = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen ")
_STANDARD = os.path.dirname(traceback.__file__) + os.sep
_DEEPEST = 20


class Frame(NamedTuple):
    path: str
    line: int | None
    function: str

    @property
    def site(self) -> str:
        """A library's file is named from its package on."""
        return str(Site(self.path.rpartition("-packages" + os.sep)[2].removeprefix(_STANDARD), self.line))

    @property
    def is_the_users(self) -> bool:
        return "-packages" + os.sep not in self.path and not self.path.startswith((_STANDARD, "<"))

    def __str__(self) -> str:
        return f"{self.site} in {printable(self.function, 80)}"


def frames_of(source: FrameType | BaseException | None) -> list[Frame]:
    if isinstance(source, BaseException):
        walked = list(traceback.walk_tb(source.__traceback__))[::-1]
    else:
        walked = list(traceback.walk_stack(source)) if source else []
    frames = [Frame(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walked]
    return [frame for frame in frames if not is_plumbing(frame.path)]


def is_plumbing(path: str) -> bool:
    return path.startswith(_PLUMBING)


def frames_in(thread: int) -> list[Frame]:
    return frames_of(sys._current_frames().get(thread))


def own_frames(frames: Sequence[Frame]) -> list[Frame]:
    """The user's. Where the script itself is installed, those outside torch and the standard library."""
    outside = [frame for frame in frames if not frame.site.startswith("torch" + os.sep) and "-packages" in frame.path]
    return [frame for frame in frames if frame.is_the_users] or outside or list(frames)


def describe_frames(frames: Sequence[Frame]) -> list[str]:
    """Of a deep stack, the innermost frames and then the user's."""
    if len(frames) > _DEEPEST:
        frames = [*frames[: _DEEPEST // 2], *own_frames(frames[_DEEPEST // 2 :])]
    return list(map(str, frames[:_DEEPEST]))
