"""The notes that a rank and `meshkit run` send each other, over a socket that the rank inherits. They need no disk."""

from __future__ import annotations

import contextlib
import enum
import json
import os
import socket
from collections.abc import Iterator
from typing import Any

from meshkit.process import interrupts

# The launcher's pid, and the descriptor and the inode of the rank's end.
VARIABLE = "_MESHKIT_LAUNCHER"
_MAX_SIZE = 1 << 16


class Note(str, enum.Enum):
    """The kinds of note. On the wire, each is a datagram of JSON with its kind and its fields."""

    # ---- From a rank ----
    # If it fails, that is because another has. It may well exit first.
    SECONDARY_FAILURE = "secondary failure"
    # It is a member under steps(). With the job's attempt, the view's number and size, its id and this host's pids.
    VIEW = "view"
    # The job has given up the process with this pid. One that is stuck would never end by itself.
    GIVEN_UP = "given up"
    # The job cannot go on without newcomers.
    WAITS = "waits"
    # It has left the loop, and the others go on.
    LEFT = "left"
    # It has raised after a commit, so what it was to do there may be undone.
    RAISED = "raised"
    # steps() has refused its script, as it would a replacement's.
    REFUSED = "refused"
    # The job's loop is over. It says whether the script has ended that, by a `break` or an exit.
    FINISHED = "finished"
    # ---- From the launcher ----
    # A rank's process has ended, and nothing replaces it. The master knows nothing of a rank that never joined.
    ENDED = "ended"


def make_pair() -> tuple[socket.socket, socket.socket, str]:
    """Returns the launcher's end of a new socket, the rank's end, and the value of `VARIABLE` for that rank."""
    own, ranks = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    return own, ranks, f"{os.getpid()} {ranks.fileno()} {os.fstat(ranks.fileno()).st_ino}"


def send(descriptor: int, note: Note, **fields: Any) -> None:
    """Sends a note without waiting. It is lost if the other end has gone, or has not read for hundreds of notes."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as end:
        end.send(json.dumps([note, fields]).encode(), socket.MSG_DONTWAIT)


def receive(end: socket.socket) -> Iterator[tuple[Note, dict[str, Any]]]:
    """Yields the notes that have come."""
    with contextlib.suppress(BlockingIOError, ConnectionError):
        while data := end.recv(_MAX_SIZE, socket.MSG_DONTWAIT):
            note, fields = json.loads(data)
            yield Note(note), fields


# ---- In a rank ----


def tell(note: Note, **fields: Any) -> None:
    """Sends a note to `meshkit run`. Under another launcher it does nothing."""
    if (descriptor := _descriptor()) is not None:
        send(descriptor, note, **fields)


def first_end() -> tuple[int, str] | None:
    """Returns the first rank whose process the launcher has seen end for good, and how it ended."""
    if (descriptor := _descriptor()) is None:
        return None
    with interrupts.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as end:
        # It is left there, since it holds for later joins too.
        _, fields = json.loads(end.recv(_MAX_SIZE, socket.MSG_DONTWAIT | socket.MSG_PEEK))
        return fields["rank"], fields["how"]
    return None


def _descriptor() -> int | None:
    """Returns the rank's end of the socket. None in a rank's own children, and if the script has closed it."""
    with interrupts.suppress(OSError, ValueError):
        launcher, descriptor, inode = map(int, os.environ.get(VARIABLE, "").split())
        if launcher == os.getppid() and os.fstat(descriptor).st_ino == inode:
            return descriptor
    return None
