"""The options and statistics of a TCP connection.

Only Linux gives the statistics. Elsewhere each is 0, so a link keeps one flow and counts as short.
"""

from __future__ import annotations

import contextlib
import socket
import struct
import sys

# `tcpi_min_rtt` in the kernel's `struct tcp_info`, in microseconds.
_MIN_RTT = struct.Struct("=148xI")
_UNKNOWN = 0xFFFFFFFF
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


def queued_bytes(connection: socket.socket) -> int:
    """Returns how much has been written, and not yet acknowledged."""
    if sys.platform != "linux":
        return 0
    import fcntl
    import termios

    return int.from_bytes(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def shortest_round_trip(connection: socket.socket) -> float:
    """Returns the shortest round trip so far, in seconds. Unlike the mean, it does not grow with the queues."""
    if sys.platform != "linux":
        return 0.0
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_RTT.size)
    (microseconds,) = _MIN_RTT.unpack(info.ljust(_MIN_RTT.size, b"\0"))
    return 0.0 if microseconds == _UNKNOWN else float(microseconds) / 1e6
