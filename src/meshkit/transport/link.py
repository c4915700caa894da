"""The interface of a link, which every transport implements. No method blocks.

A link runs one way, from the rank that dialled to its peer. So no sender ever has unread input, and whatever
it has written survives its exit.

Bytes travel in *pieces* whose lengths both ends know. Either end may cut a piece at any multiple of
ALIGN, and nowhere else; shared memory relies on that to keep every element aligned and whole.
A *frame* is a piece that starts with its own length, for when the receiver cannot know it.
"""

from __future__ import annotations

import abc
import enum
import math
import struct
from collections.abc import Callable

ALIGN = 64
FRAME_HEADER = struct.Struct("<Q")


class LinkClosedError(Exception):
    """The other end is gone, and all that it sent has been read."""


class LinkPath(enum.IntEnum):
    """The state of the way to a peer. A later member says more about why a call waits than an earlier one."""

    DIRECT = enum.auto()
    RELAYED = enum.auto()
    UNOPENED = enum.auto()
    CLOSED = enum.auto()


class Waitable(abc.ABC):
    """Something that a call can wait for. `peer` is the member on whom it depends."""

    path = LinkPath.DIRECT
    # What `poll` must watch to learn of progress. Negative if the group's wakeup tells of it, or nothing does.
    descriptor = -1
    events = 0
    # Whether to look again and again for a moment before sleeping.
    worth_polling = False

    def __init__(self, peer: int) -> None:
        self.peer = peer

    @abc.abstractmethod
    def ready(self) -> bool:
        """Returns whether the call would now make progress, or fail. It changes nothing."""

    def before_sleep(self) -> float:
        """Arranges to be woken. Returns how long the sleep may last."""
        return math.inf

    def after_sleep(self) -> None:  # noqa: B027
        """Takes note of whatever ended the sleep."""


class Until(Waitable):
    """A condition that a call waits for. If nothing wakes the call when it comes true, give an `interval` to poll."""

    def __init__(self, holds: Callable[[], object], peer: int, path: LinkPath, interval: float = math.inf) -> None:
        super().__init__(peer)
        self._holds, self.path, self._interval = holds, path, interval
        self.worth_polling = interval < math.inf

    def ready(self) -> bool:
        return bool(self._holds())

    def before_sleep(self) -> float:
        return self._interval


class Link(Waitable):
    """One end of a link. `transport` is its name in `meshkit status`."""

    transport: str
    worth_polling = True

    @abc.abstractmethod
    def close(self) -> None: ...


class SendLink(Link):
    """The end that writes."""

    @abc.abstractmethod
    def write(self, piece: memoryview) -> int:
        """Sends as much of the piece as fits now, and returns that number of bytes."""

    @property
    def round_trip(self) -> float:
        """The seconds to the peer and back, or 0 if they are not known."""
        return 0.0

    def put(self, body: bytes) -> bool:
        """Sends a whole frame if that can be done in one step. Otherwise it sends nothing."""
        return False

    def flushed(self) -> bool:
        """Returns whether all that was written would survive this process. If not, `ready` waits for that."""
        return True


class ReceiveLink(Link):
    """The end that reads."""

    def __init__(self, peer: int) -> None:
        super().__init__(peer)
        self._scratch = memoryview(b"")
        self._peeked = 0

    @abc.abstractmethod
    def read_into(self, piece: memoryview) -> int:
        """Fills the start of the piece with what has arrived, and returns that number of bytes."""

    def take(self, spins: int) -> bytes | None:
        """Returns the body of the next frame, if all of it comes within a short spin. Otherwise it reads nothing."""
        return None

    def peek(self, size: int) -> memoryview | None:
        """Returns the start of a piece of `size` bytes, cut at a multiple of ALIGN. It is valid until `advance`."""
        if len(self._scratch) < size:
            self._scratch = memoryview(bytearray(size))
        self._peeked += self.read_into(self._scratch[self._peeked : size])
        return self._scratch[:size] if self._peeked == size else None

    def advance(self, count: int) -> None:
        """Consumes what `peek` has returned."""
        self._peeked = 0
