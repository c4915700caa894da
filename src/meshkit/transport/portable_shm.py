"""Links within a host, on any processor: a ring buffer in shared memory whose two counters travel over a Unix socket.

Each end tells the other how far it has come only after it has copied, and the other looks at that memory only after it
has read the counter. The kernel's lock on the socket orders the two, whatever the processor may do with plain stores.
"""

from __future__ import annotations

import mmap
import select
import socket
import struct

from meshkit.process.interrupts import reraise_interrupt
from meshkit.transport import shm
from meshkit.transport.link import ALIGN, Link, LinkClosedError, ReceiveLink, SendLink

# The kernel never splits so small a message, and each replaces all that came before.
_COUNTER = struct.Struct("=Q")


class _PortableRing(Link):
    """What both ends share: the mapping, and the exchange of their counters."""

    transport = "shm"

    def __init__(self, peer: int, connection: socket.socket, memory: int) -> None:
        super().__init__(peer)
        self._bytes = memoryview(mmap.mmap(memory, 0))[shm.DATA :]
        # Bytes that this end has moved, ever; what it has told of that; and what it has heard of the other end's.
        self._position = self._told = self._heard = 0
        self._ended = False
        connection.setblocking(False)
        self._socket, self.descriptor = connection, connection.fileno()

    def ready(self) -> bool:
        poll = select.poll()
        poll.register(self.descriptor, self.events)
        return bool(poll.poll(0))

    def close(self) -> None:
        self._socket.close()

    def _listen(self) -> None:
        """Reads the other end's newest counter, if one has come."""
        try:
            counters = self._socket.recv(512 * _COUNTER.size)
        except OSError as error:
            reraise_interrupt(error)
            self._ended |= not isinstance(error, BlockingIOError)
            return
        if counters:
            (self._heard,) = _COUNTER.unpack(counters[-_COUNTER.size :])
        self._ended |= not counters

    def _tell(self) -> bool:
        """Sends this end's counter. Returns False if the socket is full."""
        try:
            self._socket.send(_COUNTER.pack(self._position), socket.MSG_NOSIGNAL)
        except OSError as error:  # if the other end is gone, `_listen` finds that out
            reraise_interrupt(error)
            if isinstance(error, BlockingIOError):
                return False
        self._told = self._position
        return True


class PortableSendLink(_PortableRing, SendLink):
    events = select.POLLIN

    def write(self, piece: memoryview) -> int:
        capacity = len(self._bytes)
        offset = self._position % capacity
        wanted = min(len(piece), shm.STRIDE, capacity - offset)
        if self._position + wanted > self._heard + capacity:
            self._listen()
        count = min(wanted, self._heard + capacity - self._position)
        if not count and self._ended:
            raise LinkClosedError
        self._bytes[offset : offset + count] = piece[:count]
        self._position += count + -count % ALIGN
        self.flushed()
        return count

    def flushed(self) -> bool:
        is_told = self._told == self._position or self._tell()
        self.events = select.POLLIN if is_told else select.POLLOUT
        return is_told


class PortableReceiveLink(_PortableRing, ReceiveLink):
    events = select.POLLIN

    def ready(self) -> bool:
        return self._heard > self._position or super().ready()

    def peek(self, size: int) -> memoryview | None:
        if self._heard == self._position:
            self._listen()
        offset = self._position % len(self._bytes)
        count = min(size, self._heard - self._position, len(self._bytes) - offset)
        if not count and self._ended:
            raise LinkClosedError
        return self._bytes[offset : offset + count] if count else None

    def advance(self, count: int) -> None:
        self._position += count + -count % ALIGN
        # So a sender that waits for room always hears of some, and its socket never holds more than a few counters.
        if self._position - self._told >= len(self._bytes) // 4:
            self._tell()

    def read_into(self, piece: memoryview) -> int:
        arrived = self.peek(min(len(piece), shm.STRIDE))
        if arrived is None:
            return 0
        piece[: len(arrived)] = arrived
        self.advance(len(arrived))
        return len(arrived)
