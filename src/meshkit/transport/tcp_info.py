"""What Linux tells of a TCP connection. Elsewhere each answer is 0, so a link keeps one flow and counts as short."""

from __future__ import annotations

import socket
import struct
import sys

# `tcpi_min_rtt` in the kernel's `struct tcp_info`, in microseconds.
_MIN_RTT = struct.Struct("=148xI")
_UNKNOWN = 0xFFFFFFFF


def queued_bytes(connection: socket.socket) -> int:
    """Returns how much has been written, and not yet acknowledged."""
    if sys.platform != "linux":
        return 0
    import fcntl
    import termios

    return int.from_bytes(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def shortest_round_trip(connection: socket.socket) -> float:
    """Returns it in seconds. Unlike the mean, it does not grow with the queues."""
    if sys.platform != "linux":
        return 0.0
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_RTT.size)
    (microseconds,) = _MIN_RTT.unpack(info.ljust(_MIN_RTT.size, b"\0"))
    return 0.0 if microseconds == _UNKNOWN else float(microseconds) / 1e6
