"""What the state machine asks its shell to do. Connections are numbers that the shell picks."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

from meshkit.v1 import master_pb2 as pb


class SendMessage(NamedTuple):
    """Sends a message. A refusal also ends the stream."""

    connection: int
    message: pb.ToRank


class CloseStream(NamedTuple):
    """Ends a stream without a word, which its rank takes for an outage."""

    connection: int


class ProbePort(NamedTuple):
    """Tries the port of a rank whose stream has ended, to learn whether its process still exists."""

    attempt: bytes
    rank: int
    host: str
    port: int


class WatchPort(NamedTuple):
    """Holds a connection to a rank's port, which the end of its process closes in good order. No firewall does that."""

    attempt: bytes
    rank: int
    host: str
    port: int


class PortState(enum.Enum):
    OPEN = enum.auto()
    REFUSED = enum.auto()
    SILENT = enum.auto()


# Their counters start at zero, since Prometheus sees no increase in one that first appears as 1.
EVENTS = (
    "access_refused",
    "attempt_formed",
    "attempt_resumed",
    "attempt_over",
    "join_failed",
    "master_deposed",
    "rank_failed",
    "rank_lost",
    "round_formed",
    "report_failed",
    "report_written",
    "straggler_found",
    "view_changed",
)


class LogEvent(NamedTuple):
    """A line for the operator's log."""

    event: str
    job: str
    text: str


Effect = SendMessage | CloseStream | ProbePort | WatchPort | LogEvent


def refuse(connection: int, reason: str, ranks: Iterable[int] = (), expelled: bool = False) -> SendMessage:
    return SendMessage(connection, pb.ToRank(refusal=pb.Refusal(reason=reason, ranks=ranks, expelled=expelled)))
