"""Links over sockets: TCP, TLS, or a Unix socket where shared memory cannot serve.

A link begins as one connection, or *flow*. Between hosts it opens more once data backs up, since one flow fills neither
a long link nor a cloud's. Its bytes are cut into *stripes*, and each but the first has a header: its own length, and
the number of the flow that will carry the stripe after it. So the receiver always knows the one socket to read, and
what arrives early waits in the kernel.
"""

from __future__ import annotations

import select
import socket
import ssl
import struct
from collections.abc import Callable

from meshkit.process.interrupts import reraise_interrupt
from meshkit.transport import tcp
from meshkit.transport.link import ALIGN, FRAME_HEADER, Link, LinkClosedError, ReceiveLink, SendLink

# The longest stripe of a link that may have several flows. No system call moves more, so that the other direction
# gets its turn.
STRIPE = 512 << 10
MOST_FLOWS = 8
_SMALL_FRAME = 1024
_STRIPE_HEADER, _LONGEST_STRIPE = struct.Struct("<IB"), 1 << 31
# Holds a header back for the data behind it. A packet of its own would wake the receiver for nothing.
_MORE = getattr(socket, "MSG_MORE", 0)


def _nothing_moved(error: OSError) -> int:
    """Returns 0 if the socket would only have blocked, and otherwise raises."""
    if isinstance(error, (ssl.SSLWantReadError, ssl.SSLWantWriteError)):
        return 0
    reraise_interrupt(error)
    if isinstance(error, BlockingIOError):
        return 0
    raise LinkClosedError from None


class _SocketLink(Link):
    """What both ends share: the flows, and the position in the present stripe."""

    def __init__(self, peer: int, connection: socket.socket) -> None:
        super().__init__(peer)
        connection.setblocking(False)
        # The connections by number. The event loop adds one by replacing the dict, so readers need no lock.
        self.flows = {0: connection}
        self._socket, self.descriptor = connection, connection.fileno()
        # The bytes that are left of this stripe, or 0 until its header has passed; and the flow of the next.
        self._left = STRIPE
        self._following = 0
        # The part of a header that has arrived, or that is still to be sent.
        self._header = b""
        if isinstance(connection, ssl.SSLSocket):
            self.transport = "tls"
        else:
            self.transport = "unix" if connection.family == socket.AF_UNIX else "tcp"

    def ready(self) -> bool:
        poll = select.poll()  # not kept, since one object cannot serve two threads
        poll.register(self.descriptor, self.events)
        return bool(poll.poll(0))

    def add_flow(self, number: int, connection: socket.socket) -> None:
        self.flows = {**self.flows, number: connection}

    def close(self) -> None:
        for connection in self.flows.values():
            connection.close()

    def _end_stripe(self) -> None:
        if self._following not in self.flows:
            raise LinkClosedError
        self._socket = self.flows[self._following]
        self.descriptor = self._socket.fileno()


class SocketSendLink(_SocketLink, SendLink):
    events = select.POLLOUT

    def __init__(self, peer: int, connection: socket.socket) -> None:
        super().__init__(peer, connection)
        # Opens further flows in the background. A link within a host has none.
        self.widen: Callable[[], None] | None = None
        self._has_widened = False
        self._length = 0  # of the stripe whose header is being sent

    @property
    def round_trip(self) -> float:
        return tcp.shortest_round_trip(self.flows[0]) if self.transport != "unix" else 0.0

    def write(self, piece: memoryview) -> int:
        try:
            while not self._left:
                self._send_header(len(piece))
            count = self._socket.send(piece[: min(self._left, STRIPE)])
        except OSError as error:
            return _nothing_moved(error)
        self._left -= count
        if not self._left:
            self._end_stripe()
        return count

    def _send_header(self, waiting: int) -> None:
        """Sends what it can of the header of a stripe that begins with a piece of `waiting` bytes."""
        if not self._header:
            if self.widen is None:
                self._length = _LONGEST_STRIPE
            else:
                # A stripe that ends where its piece does takes one system call.
                self._length = max(STRIPE // 8, min(waiting, STRIPE))
                self._following = self._choose_flow()
            self._header = _STRIPE_HEADER.pack(self._length, self._following)
        count = self._socket.send(self._header, 0 if self.transport == "tls" else _MORE)
        self._header = self._header[count:]
        if not self._header:
            self._left = self._length

    def _choose_flow(self) -> int:
        """Returns the present flow while that keeps up, and otherwise the one with the shortest queue."""
        flows, present = self.flows, self._following
        if tcp.queued_bytes(self._socket) < STRIPE // 2:
            return present
        if self.widen and not self._has_widened:
            self._has_widened = True
            self.widen()
        queued = {number: tcp.queued_bytes(flow) for number, flow in flows.items()}
        queued[present] += self._length  # the stripe that it is about to carry
        return min(queued, key=queued.__getitem__)


class SocketReceiveLink(_SocketLink, ReceiveLink):
    events = select.POLLIN

    def ready(self) -> bool:
        return super().ready() or (isinstance(self._socket, ssl.SSLSocket) and self._socket.pending() > 0)

    def take(self, spins: int) -> bytes | None:
        if self.transport == "tls" or self._left <= _SMALL_FRAME:  # TLS cannot peek
            return None
        try:
            start = self._socket.recv(_SMALL_FRAME, socket.MSG_PEEK)
        except OSError as error:
            reraise_interrupt(error)
            return None
        if len(start) < ALIGN:
            return None
        end = FRAME_HEADER.size + int(FRAME_HEADER.unpack_from(start)[0])
        if not FRAME_HEADER.size < end <= len(start):
            return None
        frame = self._socket.recv(max(end, ALIGN))
        self._left -= len(frame)
        return frame[FRAME_HEADER.size : end]

    def read_into(self, piece: memoryview) -> int:
        try:
            while not self._left:
                self._read_header()
            count = self._socket.recv_into(piece[: min(self._left, STRIPE)])
        except OSError as error:
            return _nothing_moved(error)
        if not count:
            raise LinkClosedError
        self._left -= count
        if not self._left:
            self._end_stripe()
        return count

    def _read_header(self) -> None:
        """Reads what has arrived of a stripe's header."""
        more = self._socket.recv(_STRIPE_HEADER.size - len(self._header))
        if not more:
            raise LinkClosedError
        self._header += more
        if len(self._header) == _STRIPE_HEADER.size:
            self._left, self._following = _STRIPE_HEADER.unpack(self._header)
            self._header = b""
