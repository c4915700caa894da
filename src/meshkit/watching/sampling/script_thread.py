"""Looks at the script's thread from another: its stack, its use of the processor, and where in the script it is."""

from __future__ import annotations

import collections
import gc
import os
import sys
import threading
import time
from collections.abc import Mapping
from types import FrameType
from typing import NamedTuple

from meshkit.process import procfs
from meshkit.process.origins import Origin, origin_of
from meshkit.process.stacks import Frame
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb

_MOST_LOCATIONS = 12
# In these releases a garbage collection inside `sys._current_frames` can deadlock the interpreter.
_COLLECTING_IS_UNSAFE = (3, 11) <= sys.version_info < (3, 11, 9)


class ScriptThread:
    """The thread that has made this object, for as long as it lives, and then the main thread."""

    def __init__(self) -> None:
        self._own = threading.current_thread()
        self._main = threading.main_thread()
        # Some systems have no clock for a single thread.
        clock_of = getattr(time, "pthread_getcpuclockid", lambda ident: time.CLOCK_PROCESS_CPUTIME_ID)
        self._clocks = {thread: clock_of(thread.ident) for thread in (self._own, self._main)}

    @property
    def thread(self) -> threading.Thread:
        return self._own if self._own is self._main or self._own.is_alive() else self._main

    def frame(self) -> FrameType | None:
        """Returns its innermost frame."""
        ident = self.thread.ident or 0
        if not (_COLLECTING_IS_UNSAFE and gc.isenabled()):
            return sys._current_frames().get(ident)
        gc.disable()
        try:
            return sys._current_frames().get(ident)
        finally:
            gc.enable()

    def cpu_time(self) -> float:
        try:
            return time.clock_gettime(self._clocks[self.thread])
        except OSError:  # it has just ended
            return 0.0

    def is_blocked(self) -> bool:
        """Whether it is asleep, as far as Linux tells."""
        try:
            status = procfs.stat(os.getpid(), self.thread.native_id)
        except OSError:  # the script may have run out of descriptors for a moment
            status = None
        return status is None or status.state != "R"


class Location(NamedTuple):
    """Where a sample has found the script. It is made many times a second, so it becomes text only for a report."""

    # The innermost of the user's frames. Where the script itself is installed, the innermost of a package's.
    frame: Frame
    # The innermost function of a package that it has called, without a line.
    library: Frame | None


def location_of(innermost: FrameType) -> Location:
    frame: FrameType | None = innermost
    library = None
    while frame:
        origin = origin_of(frame.f_code.co_filename)
        if origin is Origin.USER:
            inside = _as_frame(library)._replace(line=None) if library else None
            return Location(_as_frame(frame), inside)
        if origin is Origin.INSTALLED_PACKAGE and library is None:
            library = frame
        frame = frame.f_back
    return Location(_as_frame(library or innermost), None)


def most_frequent(seconds: Mapping[Location, float]) -> list[pb.Timings.Location]:
    """Returns the frames in which most time was spent, and the libraries' functions in which most was."""
    frames: dict[Location, float] = collections.defaultdict(float)
    for location, spent in seconds.items():
        frames[Location(location.frame, None)] += spent
    inside = {location: spent for location, spent in seconds.items() if location.library}
    return [
        pb.Timings.Location(
            frame=str(location.frame), library=_describe_library(location.library), seconds=found[location]
        )
        for found in (frames, inside)
        for location in sorted(found, key=found.__getitem__, reverse=True)[:_MOST_LOCATIONS]
    ]


def _as_frame(frame: FrameType) -> Frame:
    return Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def _describe_library(library: Frame | None) -> str:
    if library is None:
        return ""
    file = library.site.rpartition(":")[0]
    return f"{file} in {printable(library.function, 80)}"
