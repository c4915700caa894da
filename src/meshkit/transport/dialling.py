"""Finds a way to a peer among the addresses on its peer_info."""

from __future__ import annotations

import contextlib
import queue
import socket
import ssl
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from meshkit import addresses
from meshkit.settings import Settings
from meshkit.transport import handshake
from meshkit.transport.sockets import hang_up, track
from meshkit.transport.stream import keep_alive
from meshkit.v1 import master_pb2 as pb

T = TypeVar("T")

# Long enough for a lost SYN to be sent twice more.
_CONNECT_TIMEOUT = 3.5
_HEAD_START = 0.05
# How long a peer that answers through the master may leave a connection unanswered.
_PATIENCE = 3.0
_KNOCK_TIMEOUT = 0.25

# An abstract Unix socket's name, or an IP address and port.
Door = str | tuple[str, int]


def doors_of(peer: pb.PeerInfo, own: pb.PeerInfo, settings: Settings) -> list[Door]:
    """Where to try, best first."""
    hosts = list(peer.addresses)
    if peer.host_id == own.host_id:
        if peer.local_name and own.local_name:
            return [f"\0{peer.local_name}"]
        return [(min(hosts, key=lambda host: not addresses.is_loopback(host)), peer.port)]
    if settings.tls and not peer.accepts_tls:
        return []
    # An address that this host has too, such as a container bridge's, would lead back here.
    return [(host, peer.port) for host in hosts if host not in own.addresses and not addresses.is_loopback(host)]


def connect(door: Door, timeout: float | None) -> socket.socket:
    family = socket.AF_UNIX if isinstance(door, str) else addresses.family_of(door[0])
    connection = track(socket.socket(family))
    try:
        connection.settimeout(timeout)
        connection.connect(door)
    except OSError:
        connection.close()
        raise
    return connection


def knock(doors: list[Door]) -> bool | None:
    """Whether the peer's process still listens, or None if the network does not tell."""
    alive = None
    for door in doors:
        try:
            connect(door, _KNOCK_TIMEOUT).close()
        except ConnectionRefusedError:
            alive = False
        except OSError:
            pass
        else:
            return True
    return alive


def secure(connection: socket.socket, peer: pb.PeerInfo) -> socket.socket:
    """Wraps a connection if the peer expects that. `finish_tls` does the part that waits for the peer."""
    wanted = peer.accepts_tls and connection.family != socket.AF_UNIX
    return handshake.wrap_as_client(connection) if wanted else connection


def finish_tls(connection: socket.socket) -> None:
    if isinstance(connection, ssl.SSLSocket):
        connection.do_handshake()


class Race:
    """Tries all doors at once. The first to prove itself the peer wins."""

    def __init__(self, peer: pb.PeerInfo, secret: bytes, purpose: handshake.Purpose, liveness_timeout: float) -> None:
        self._peer, self._secret, self._purpose = peer, secret, purpose
        self._liveness_timeout = liveness_timeout
        self._results: queue.SimpleQueue[handshake.Dialler | OSError] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._connections: list[socket.socket] = []
        self._over = threading.Event()

    def run(self, doors: list[Door], peer_is_responsive: Callable[[], bool]) -> handshake.Dialler:
        """Raises the last door's error if none leads to the peer.

        A door that opens and stays silent is a peer that holds the GIL, or a middlebox that swallows
        what it gets. It is the latter if the peer meanwhile answers by another route.
        """
        for index, door in enumerate(doors):
            threading.Thread(target=self._try, args=(door, index), name="meshkit-dial", daemon=True).start()
        error = OSError("it has no address that this host can use")
        running, give_up_at, winner = len(doors), None, None
        try:
            while running:
                try:
                    result = self._results.get(timeout=1)
                except queue.Empty:
                    if give_up_at is None and isinstance(doors[0], tuple) and peer_is_responsive():
                        give_up_at = time.monotonic() + _PATIENCE
                    if give_up_at is not None and time.monotonic() > give_up_at:
                        raise TimeoutError("no answer") from None
                    continue
                if isinstance(result, handshake.Dialler):
                    winner = result.connection
                    return result
                error, running = result, running - 1
            raise error
        finally:
            self.abandon(keep=winner)

    def abandon(self, keep: socket.socket | None = None) -> None:
        with self._lock:
            self._over.set()
            losers, self._connections = [c for c in self._connections if c is not keep], []
        for connection in losers:
            hang_up(connection)
        with contextlib.suppress(queue.Empty):
            while keep is not None:
                if isinstance(late := self._results.get_nowait(), handshake.Dialler):
                    late.connection.close()

    def _try(self, door: Door, index: int) -> None:
        connection = None
        try:
            if self._over.wait(index * _HEAD_START):
                raise TimeoutError("abandoned")
            connection = connect(door, None if isinstance(door, str) else _CONNECT_TIMEOUT)
            connection.settimeout(None)
            if isinstance(door, tuple):
                keep_alive(connection, self._liveness_timeout)
            connection = secure(connection, self._peer)
            self._unless_over(self._connections.append, connection)
            finish_tls(connection)
            dialler = handshake.Dialler(connection, self._secret, self._purpose)
            dialler.greet()
            self._unless_over(self._results.put, dialler)
        except OSError as error:
            if connection:
                connection.close()
            self._results.put(error)

    def _unless_over(self, keep: Callable[[T], None], item: T) -> None:
        with self._lock:
            if self._over.is_set():
                raise TimeoutError("abandoned")
            keep(item)
