"""What `Membership` and `Watchdog`, which do no I/O, ask the client to do."""

from __future__ import annotations

from typing import NamedTuple

from meshkit.core.group_state import Wait
from meshkit.v1 import master_pb2 as pb


class SendToMaster(NamedTuple):
    """Sends a message to the master. It is lost if there is none at the moment."""

    message: pb.FromRank


class Gossip(NamedTuple):
    """Tells this rank's neighbours of a departure, because there is no master to do so."""

    departure: pb.Departure


class AbortWait(NamedTuple):
    """Makes a waiting call raise, with the departure as its reason."""

    wait: Wait
    departure: pb.Departure


class ProbePeer(NamedTuple):
    """Tries a peer's port, to learn whether its process or its host is still there."""

    peer: int
    timeout: float


class Warn(NamedTuple):
    """Prints a warning."""

    text: str


Action = SendToMaster | Gossip | AbortWait | ProbePeer | Warn
