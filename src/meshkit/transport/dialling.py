"""Connects to a peer, by whichever of its addresses works first."""

from __future__ import annotations

import asyncio
import errno
import os
import socket
import time
from collections.abc import Callable

from meshkit import addresses
from meshkit.settings import Settings
from meshkit.transport import handshake
from meshkit.transport.async_sockets import finish_tls, until_writable
from meshkit.transport.sockets import track
from meshkit.transport.tcp import keep_alive
from meshkit.v1 import master_pb2 as pb

# Long enough for a lost SYN to be sent twice more.
_CONNECT_TIMEOUT = 3.5
_HEAD_START = 0.05
# How long a peer that answers through the master may leave a connection unanswered.
_PATIENCE = 3.0
# A crowded listener drops a dialler that is slow to speak, as one is while its script holds the GIL.
_TRIES = 3
_EXHAUSTION = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)

# An abstract Unix socket's name, or an IP address and port.
PeerAddress = str | tuple[str, int]


def is_local_failure(error: BaseException) -> bool:
    """Returns whether this process has run out of something, which says nothing of the peer or the network."""
    return not isinstance(error, OSError) or error.errno in _EXHAUSTION


def addresses_of(peer: pb.PeerInfo, own: pb.PeerInfo, settings: Settings) -> list[PeerAddress]:
    """Returns the addresses at which to try the peer, the best first."""
    hosts = list(peer.addresses)
    if peer.host_id == own.host_id:
        if peer.local_name and own.local_name:
            return [f"\0{peer.local_name}"]
        return [(min(hosts, key=lambda host: not addresses.is_loopback(host)), peer.port)]
    if settings.tls and not peer.accepts_tls:
        return []
    # An address that this host has too, such as a container bridge's, would lead back here.
    return [(host, peer.port) for host in hosts if host not in own.addresses and not addresses.is_loopback(host)]


async def connect(address: PeerAddress, timeout: float) -> socket.socket:
    """Returns a non-blocking socket that is connected to the address."""
    family = socket.AF_UNIX if isinstance(address, str) else addresses.family_of(address[0])
    connection = track(socket.socket(family))
    try:
        connection.setblocking(False)
        code = connection.connect_ex(address)
        while code == errno.EAGAIN:  # a Unix socket whose backlog is full asks to be tried again
            await asyncio.sleep(_HEAD_START)
            code = connection.connect_ex(address)
        if code == errno.EINPROGRESS:
            code = await _outcome(connection, timeout)
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        connection.close()
        raise
    return connection


async def _outcome(connection: socket.socket, timeout: float) -> int:
    """Waits for a connection that is under way, and returns its error number or 0.

    The socket has the last word, since the timer also runs out while the script holds the GIL. asyncio's `sock_connect`
    under `wait_for` would then lose a refusal. It also swallows a cancellation that comes as the socket connects.
    """
    writable = asyncio.ensure_future(until_writable(connection))
    try:
        await asyncio.wait([writable], timeout=timeout)
    finally:
        writable.cancel()
        await asyncio.wait([writable])  # the loop must let go of the descriptor before that is closed
    if code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        return code
    try:
        connection.getpeername()
    except OSError:
        return errno.ETIMEDOUT
    return 0


async def probe(candidates: list[PeerAddress], timeout: float) -> bool | None:
    """Returns whether the peer's process still listens, or None if the network does not tell."""

    async def try_once(address: PeerAddress) -> bool | None:
        try:
            (await connect(address, timeout)).close()
        except OSError as error:
            return False if isinstance(error, ConnectionRefusedError) else None
        return True

    found = await asyncio.gather(*map(try_once, candidates))
    answers = [answer for answer in found if answer is not None]
    return any(answers) if answers else None


async def open_secured(address: PeerAddress, peer: pb.PeerInfo, liveness_timeout: float) -> socket.socket:
    """Returns a connection, under TLS if the peer expects that."""
    connection = await connect(address, _CONNECT_TIMEOUT)
    try:
        if isinstance(address, tuple):
            keep_alive(connection, liveness_timeout)
            if peer.accepts_tls:
                connection = handshake.wrap_as_client(connection)
                await finish_tls(connection)
    except BaseException:
        connection.close()
        raise
    return connection


async def race(
    candidates: list[PeerAddress],
    peer: pb.PeerInfo,
    introduce: Callable[[socket.socket], handshake.Dialler],
    liveness_timeout: float,
    peer_is_responsive: Callable[[], bool],
) -> handshake.Dialler:
    """Tries all addresses at once. The first to prove itself the peer wins; if none does, one's error is raised.

    An address that connects and stays silent is a peer that holds the GIL, or a middlebox that swallows
    what it gets. It is the latter if the peer meanwhile answers by another route.
    """

    async def greet(address: PeerAddress, delay: float, tries: int = _TRIES) -> handshake.Dialler:
        await asyncio.sleep(delay)
        dialler = introduce(await open_secured(address, peer, liveness_timeout))
        try:
            await dialler.greet()
        except BaseException as error:
            dialler.connection.close()
            if tries == 1 or not isinstance(error, ConnectionError):
                raise
            return await greet(address, 0, tries - 1)
        return dialler

    entrants = [asyncio.ensure_future(greet(address, n * _HEAD_START)) for n, address in enumerate(candidates)]
    running = set(entrants)
    give_up_at = winner = None
    errors: list[BaseException] = []
    try:
        while running:
            done, running = await asyncio.wait(running, timeout=1, return_when=asyncio.FIRST_COMPLETED)
            for entrant in done:
                error = entrant.exception()
                if error is None:
                    winner = entrant.result()
                    return winner
                errors.append(error)
            if not done and give_up_at is None and isinstance(candidates[0], tuple) and peer_is_responsive():
                give_up_at = time.monotonic() + _PATIENCE
            elif not done and give_up_at is not None and time.monotonic() > give_up_at:
                raise TimeoutError("no answer")
        raise max(errors, key=is_local_failure, default=OSError("it has no address that this host can use"))
    finally:
        for entrant in entrants:
            if not entrant.done():
                entrant.cancel()
            elif not entrant.exception() and entrant.result() is not winner:
                entrant.result().connection.close()
