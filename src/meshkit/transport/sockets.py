"""Keeps track of our sockets, so that a forked child can let go of them."""

from __future__ import annotations

import contextlib
import socket
import weakref
from typing import TypeVar

S = TypeVar("S", bound=socket.socket)

_tracked: weakref.WeakValueDictionary[int, socket.socket] = weakref.WeakValueDictionary()


def track(connection: S) -> S:
    _tracked[id(connection)] = connection
    return connection


def release_in_child() -> None:
    """Closing a copy sends nothing. Keeping it would hide the parent's death from its peers."""
    for connection in list(_tracked.values()):
        connection.close()


def hang_up(connection: socket.socket) -> None:
    """Wakes the thread that is blocked on a socket. That thread closes it."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


class Wakeup:
    """Lets any thread wake the one that polls `descriptor`."""

    def __init__(self) -> None:
        self._ear, self._rope = map(track, socket.socketpair())
        self._ear.setblocking(False)
        self._rope.setblocking(False)
        self.descriptor = self._ear.fileno()

    def ring(self) -> None:
        with contextlib.suppress(OSError):
            self._rope.send(b"!")

    def silence(self) -> None:
        with contextlib.suppress(OSError):
            self._ear.recv(4096)

    def close(self) -> None:
        self._ear.close()
        self._rope.close()
