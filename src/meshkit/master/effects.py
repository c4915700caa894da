"""What the master's state machine asks its shell to do. A connection is the number that the shell gave a stream."""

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
    """Ends a stream without a reason. Its process takes that for an outage, and connects again."""

    connection: int


class ProbePort(NamedTuple):
    """Tries the port of a rank whose stream has ended, to learn whether its process still exists."""

    attempt: bytes
    rank: int
    host: str
    port: int


class WatchPort(NamedTuple):
    """Holds a connection to a rank's port, to get proof of its process's end. See `ports`."""

    attempt: bytes
    rank: int
    host: str
    port: int


class PortState(enum.Enum):
    """What a probe has found at a rank's port."""

    OPEN = enum.auto()
    REFUSED = enum.auto()
    SILENT = enum.auto()


# The kinds of LogEvent. Their counters start at zero, or Prometheus would miss the first increase.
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


NEWER_STREAM = "the rank has opened a newer stream"


def refuse(connection: int, reason: str, ranks: Iterable[int] = (), expelled: bool = False) -> SendMessage:
    """Returns the effect that ends a stream with a reason. `expelled` says that the job has given the rank up."""
    return SendMessage(connection, pb.ToRank(refusal=pb.Refusal(reason=reason, ranks=ranks, expelled=expelled)))
