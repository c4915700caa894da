"""What the client's state machines ask its shell to do."""

from __future__ import annotations

from typing import NamedTuple

from meshkit.core.group_state import Wait
from meshkit.v1 import master_pb2 as pb


class SendToMaster(NamedTuple):
    """Sends a message to the master. It is lost if that is away."""

    message: pb.FromRank


class Gossip(NamedTuple):
    """Tells the neighbours, for want of a master."""

    departure: pb.Departure


class AbortWait(NamedTuple):
    wait: Wait
    departure: pb.Departure


class ProbePeer(NamedTuple):
    """Tries a peer's port, to learn whether its process or its host is still there."""

    peer: int
    timeout: float


class Warn(NamedTuple):
    text: str


Action = SendToMaster | Gossip | AbortWait | ProbePeer | Warn
