"""All that the process group needs of a `Group` beyond its public verbs."""

from __future__ import annotations

import os
import sys
from types import FrameType

import torch

import meshkit
from meshkit.errors import MeshError
from meshkit.group import Group
from meshkit.protocol import WHOLE_JOB
from meshkit.text import describe_exception, printable
from meshkit.v1 import master_pb2 as pb

_LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (meshkit, torch))


def script_line() -> str:
    """The line that called torch. One inside torch would be the same for every call."""
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{printable(frame.f_code.co_filename[-200:])}:{frame.f_lineno}"


def attribute_calls(group: Group, line: str, in_background: bool) -> None:
    """Says where the next calls come from. In the background they must not hold the GIL while they wait."""
    group._calls.record.site = line
    group._calls._set_eagerness(not in_background)


def configured_timeout(group: Group) -> float:
    return group._calls.settings.timeout


def named_subgroup(group: Group, ranks: range | list[int], name: object) -> Group:
    """Unlike `new_group`, it does not depend on which groups its members have made before."""
    return group._subgroup(tuple(sorted(ranks)), name)


def can_receive(group: Group, source: int) -> bool:
    """Whether a message from `source` has begun to arrive, or its link has ended."""
    lane = group._calls._mailbox.lane
    inlet = lane._hub.inlets.get((lane._number, group._calls.members[source]))
    return inlet is not None and inlet.ready()


def has_left(group: Group, rank: int) -> bool:
    """After a call has failed for want of `rank`: whether that rank merely left the job, in good order."""
    session, goodbye = group._calls.session, (group._calls.members[rank], WHOLE_JOB, pb.Departure.FINISHED)
    return session is not None and any((d.rank, d.group, d.kind) == goodbye for d in session.departures)


def abandon(group: Group, error: BaseException) -> None:
    """Tells the other members what ends this rank, where closing would say only that it closed the group."""
    group._calls.record.give_up(MeshError("this group has been abandoned"), f"raised {describe_exception(error)}")
