"""Keeps track of our sockets, so that a forked child can let go of them, and wakes a thread that polls one."""

from __future__ import annotations

import socket
import weakref
from typing import TypeVar

from meshkit.process.interrupts import reraise_interrupt

S = TypeVar("S", bound=socket.socket)

_tracked: weakref.WeakValueDictionary[int, socket.socket] = weakref.WeakValueDictionary()


def track(connection: S) -> S:
    """Notes a socket for `release_in_child`, and returns it."""
    _tracked[id(connection)] = connection
    return connection


def release_in_child() -> None:
    """Closes a forked child's copies of our sockets, which would hide the parent's death. That sends nothing."""
    for connection in list(_tracked.values()):
        connection.close()


def send_wake_byte(connection: socket.socket) -> None:
    try:
        connection.send(b"!", getattr(socket, "MSG_NOSIGNAL", 0))
    except OSError as error:  # it has been woken already, or is gone
        reraise_interrupt(error)


def drain_wake_bytes(connection: socket.socket) -> bool:
    """Reads the bytes that woke this end, and returns whether the other end is still there."""
    try:
        return bool(connection.recv(4096))
    except OSError as error:
        reraise_interrupt(error)
        return isinstance(error, BlockingIOError)


class Wakeup:
    """Lets any thread wake the one that polls `descriptor`."""

    def __init__(self) -> None:
        self._reader, self._writer = map(track, socket.socketpair())
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self.descriptor = self._reader.fileno()

    def wake(self) -> None:
        send_wake_byte(self._writer)

    def drain(self) -> None:
        drain_wake_bytes(self._reader)

    def close(self) -> None:
        self._writer.close()
        self._reader.close()
