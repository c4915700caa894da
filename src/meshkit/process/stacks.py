"""Finds the line that has called meshkit, and describes stacks for people. The innermost frame always comes first."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from meshkit.process import interrupts
from meshkit.process.origins import Origin, is_hidden, origin_of, short_path
from meshkit.text import printable

_MAX_FRAMES = 20
# The folders of the libraries that `look_past` has been told of.
_calling_libraries: tuple[str, ...] = ()
# By thread, the line that `called_from` has named.
_named_sites: dict[int, Site] = {}


class Site(NamedTuple):
    """A line of a file. As text, it is relative to the working directory."""

    path: str
    line: int | None

    def __str__(self) -> str:
        path = self.path
        with interrupts.suppress(OSError):
            path = path.removeprefix(os.path.join(os.getcwd(), ""))
        return f"{printable(path[-200:])}:{self.line}"


def look_past(file: str) -> None:
    """Makes `call_site` skip the folder of `file`.

    This is for a library that calls meshkit, where the same line would stand for every call.
    """
    global _calling_libraries
    _calling_libraries += (os.path.dirname(file) + os.sep,)


def call_site(thread: int = 0) -> Site:
    """Returns the line that has called meshkit, on this thread or on the one with the given ident."""
    if named := _named_sites.get(thread or threading.get_ident()):
        return named
    frame = sys._getframe()
    if thread:
        frame = sys._current_frames().get(thread, frame)
    while frame.f_back and _is_skipped(frame.f_code.co_filename):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)


def recorded_call_site(stack: Sequence[traceback.FrameSummary]) -> Site:
    """Returns what `call_site` would have for a stack that was recorded.

    As in `traceback`, its innermost frame is last.
    """
    frame = next((frame for frame in reversed(stack) if not _is_skipped(frame.filename)), stack[0])
    return Site(frame.filename, frame.lineno)


@contextlib.contextmanager
def called_from(site: Site) -> Iterator[None]:
    """Makes `site` the call site of this thread's calls. It is for a graph, which runs without the script's frames."""
    _named_sites[threading.get_ident()] = site
    try:
        yield
    finally:
        _named_sites.pop(threading.get_ident(), None)


def _is_skipped(path: str) -> bool:
    return is_hidden(path) or path.startswith(_calling_libraries)


class Frame(NamedTuple):
    """One entry of a stack. Unlike Python's frame, it keeps no variable alive."""

    path: str
    line: int | None
    function: str

    @property
    def site(self) -> str:
        """The file and the line. A library's file is named from its package on."""
        return str(Site(short_path(self.path), self.line))

    @property
    def is_the_users(self) -> bool:
        return origin_of(self.path) is Origin.USER

    @property
    def is_installed(self) -> bool:
        """Whether the code belongs to an installed package."""
        return origin_of(self.path) is Origin.INSTALLED_PACKAGE

    def __str__(self) -> str:
        return f"{self.site} in {printable(self.function, 80)}"


def frames_of(source: FrameType | BaseException | None) -> list[Frame]:
    """Returns the stack that leads to a live frame, or an exception's traceback, without meshkit's own frames."""
    if source is None:
        return []
    if isinstance(source, BaseException):
        walked = list(traceback.walk_tb(source.__traceback__))[::-1]
    else:
        walked = list(traceback.walk_stack(source))
    frames = [Frame(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walked]
    return [frame for frame in frames if not is_hidden(frame.path)]


def frames_in(thread: int) -> list[Frame]:
    """Returns the stack of the thread with the given ident."""
    return frames_of(sys._current_frames().get(thread))


def own_frames(frames: Sequence[Frame]) -> list[Frame]:
    """Returns the user's frames. If the script itself is installed, those of any package but torch stand for them."""
    users = [frame for frame in frames if frame.is_the_users]
    outside_torch = [frame for frame in frames if frame.is_installed and not frame.site.startswith("torch" + os.sep)]
    return users or outside_torch or list(frames)


def describe_frames(frames: Sequence[Frame]) -> list[str]:
    """Returns a line for each frame. A deep stack is cut down to its innermost frames and then the user's."""
    if len(frames) > _MAX_FRAMES:
        half = _MAX_FRAMES // 2
        frames = [*frames[:half], *own_frames(frames[half:])]
    return [str(frame) for frame in frames[:_MAX_FRAMES]]
