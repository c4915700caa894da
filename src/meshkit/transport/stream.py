"""Links over a socket: TCP, TLS, or a Unix socket where shared memory cannot serve."""

from __future__ import annotations

import contextlib
import select
import socket
import ssl
import sys

from meshkit.interrupts import reraise_interrupt
from meshkit.transport.link import ALIGN, FRAME_HEADER, Link, LinkClosedError, ReceiveLink, SendLink

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
# Keeps one call short, so that the other direction gets its turn.
_STRIDE = 1 << 20
_SMALL_FRAME = 1024
_KEEPALIVE_PROBES = 3


def keep_alive(connection: socket.socket, liveness_timeout: float) -> None:
    """Keeps an idle flow in the tables of NATs, and ends a dead one after about `liveness_timeout`.

    TCP_USER_TIMEOUT is not used: it would also end a link whose reader is merely slow.
    """
    interval = max(1, round(liveness_timeout / (_KEEPALIVE_PROBES + 1)))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    idle = "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE"
    for name, value in ((idle, interval), ("TCP_KEEPINTVL", interval), ("TCP_KEEPCNT", _KEEPALIVE_PROBES)):
        with contextlib.suppress(AttributeError, OSError):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _nothing_moved(error: OSError) -> int:
    reraise_interrupt(error)
    if isinstance(error, _WOULD_BLOCK):
        return 0
    raise LinkClosedError from None


class _Stream(Link):
    def __init__(self, peer: int, connection: socket.socket) -> None:
        super().__init__(peer)
        connection.setblocking(False)
        self._socket = connection
        self.descriptor = connection.fileno()
        if isinstance(connection, ssl.SSLSocket):
            self.transport = "tls"
        else:
            self.transport = "unix" if connection.family == socket.AF_UNIX else "tcp"

    def ready(self) -> bool:
        poll = select.poll()  # not kept, since one object cannot serve two threads
        poll.register(self.descriptor, self.events)
        return bool(poll.poll(0))

    def close(self) -> None:
        self._socket.close()


class StreamSendLink(_Stream, SendLink):
    events = select.POLLOUT

    def write(self, piece: memoryview) -> int:
        try:
            return self._socket.send(piece[:_STRIDE])
        except OSError as error:
            return _nothing_moved(error)


class StreamReceiveLink(_Stream, ReceiveLink):
    events = select.POLLIN

    def ready(self) -> bool:
        return super().ready() or (isinstance(self._socket, ssl.SSLSocket) and self._socket.pending() > 0)

    def take(self, spins: int) -> bytes | None:
        if self.transport == "tls":  # it cannot peek
            return None
        try:
            start = self._socket.recv(_SMALL_FRAME, socket.MSG_PEEK)
        except OSError as error:
            reraise_interrupt(error)
            return None
        if len(start) < ALIGN:
            return None
        end = FRAME_HEADER.size + int(FRAME_HEADER.unpack_from(start)[0])
        is_whole = FRAME_HEADER.size < end <= len(start)
        return self._socket.recv(max(end, ALIGN))[FRAME_HEADER.size : end] if is_whole else None

    def read_into(self, piece: memoryview) -> int:
        try:
            count = self._socket.recv_into(piece[:_STRIDE])
        except OSError as error:
            return _nothing_moved(error)
        if not count:
            raise LinkClosedError
        return count
