"""Where a sample has found the script. It is worked out many times a second, so words are made only for a report."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from types import FrameType
from typing import NamedTuple

from meshkit.process.origins import Origin, origin_of
from meshkit.process.stacks import Frame
from meshkit.v1 import master_pb2 as pb

_MOST_PLACES = 12


class Place(NamedTuple):
    # The innermost of the user's frames. Where the script itself is installed, the innermost of a package's.
    frame: Frame
    # The innermost function of a package that it has called, without a line.
    library: Frame | None


def place_of(innermost: FrameType) -> Place:
    frame: FrameType | None = innermost
    library = None
    while frame:
        origin = origin_of(frame.f_code.co_filename)
        if origin is Origin.USER:
            return Place(_described(frame), library and _described(library)._replace(line=None))
        if origin is Origin.INSTALLED_PACKAGE and library is None:
            library = frame
        frame = frame.f_back
    return Place(_described(library or innermost), None)


def summarise(seconds: Mapping[Place, float]) -> list[pb.Timings.Place]:
    """The most frequent frames, and the most frequent functions that any has called."""
    frames: dict[Place, float] = collections.defaultdict(float)
    for place, spent in seconds.items():
        frames[Place(place.frame, None)] += spent
    inside = {place: spent for place, spent in seconds.items() if place.library}
    return [
        pb.Timings.Place(frame=str(place.frame), library=_name(place.library), seconds=found[place])
        for found in (frames, inside)
        for place in sorted(found, key=found.__getitem__, reverse=True)[:_MOST_PLACES]
    ]


def _described(frame: FrameType) -> Frame:
    return Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def _name(library: Frame | None) -> str:
    return str(library).replace(":None in ", " in ") if library else ""
