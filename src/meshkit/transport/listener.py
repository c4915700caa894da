"""Listens for a rank's links, on one TCP port and, on Linux, one abstract Unix socket."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import random
import secrets
import socket
import sys
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from meshkit import addresses
from meshkit.errors import ConfigError
from meshkit.protocol import short_digest
from meshkit.settings import Settings
from meshkit.transport.async_sockets import Tasks, until_readable
from meshkit.transport.cores import core_mask
from meshkit.transport.handshake import TlsIdentity
from meshkit.transport.sockets import track
from meshkit.v1 import master_pb2 as pb

# The system cuts it to its own limit. Python's SOMAXCONN may be an older system's.
_BACKLOG = 65535
# Beyond this many connections that have not yet proved themselves, new ones wait in the backlog, and the oldest is
# dropped once it has had its time. So neither strangers nor a crowd of peers can keep a peer out.
_MOST_UNPROVEN = 256
_TIME_TO_PROVE = 1.0
_RETRY = 0.05


def host_id() -> int:
    """Returns a number that is equal for processes that share a kernel and a network stack, whatever its name."""
    identity = addresses.own_addresses()[:1]  # machines that are cloned from one snapshot share the rest
    try:
        identity += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")]
    except OSError:
        identity += [socket.gethostname(), *addresses.own_addresses()]
    return short_digest(repr(identity).encode())


def chosen_addresses(interface: str) -> list[str]:
    """Returns the addresses that the setting `interface` selects, or raises if there are none."""
    found = addresses.own_addresses(interface)
    if not found:
        raise ConfigError(
            f"interface={interface!r} selects no address on {socket.gethostname()}. Name an interface, address "
            f"or network that it has: its addresses are {', '.join(addresses.own_addresses()) or 'loopback only'}"
        )
    return found


def check_network_settings(settings: Settings) -> None:
    """Raises now what would otherwise be found only once all ranks have arrived."""
    if settings.interface:
        chosen_addresses(settings.interface)
    if settings.tls_cert and settings.tls_key:
        TlsIdentity(settings.tls_cert, settings.tls_key)


class Listener:
    """A rank's listening sockets, and the `peer_info` that tells its peers of them."""

    def __init__(self, settings: Settings, several_hosts: bool, route_to_master: str | None) -> None:
        self.several_hosts = several_hosts
        self.identity = (
            TlsIdentity(settings.tls_cert, settings.tls_key) if settings.tls_cert and settings.tls_key else None
        )
        loopback = addresses.loopback_host()
        # With TLS wanted but no certificate to offer, other hosts get to this rank by the relay.
        if not several_hosts or (settings.tls and not self.identity):
            hosts = advertised = [loopback]
        elif settings.interface:
            hosts = advertised = chosen_addresses(settings.interface)
        else:
            hosts = [addresses.wildcard_host()]
            # The address that reaches the master is the likeliest to reach the peers.
            own = sorted(addresses.own_addresses(), key=lambda host: host != route_to_master)
            advertised = [*own[:16], loopback]
        self._sockets = _listen_on_one_port(hosts, settings.port_range)
        self.peer_info = pb.PeerInfo(
            host=socket.gethostname(),
            host_id=host_id(),
            pid=os.getpid(),
            addresses=advertised,
            port=self._sockets[0].getsockname()[1],
            cores=core_mask(),
            accepts_tls=self.identity is not None,
        )
        if sys.platform == "linux" and settings.transport == "auto":
            self.peer_info.local_name = f"meshkit-{secrets.token_hex(8)}"
            local = track(socket.socket(socket.AF_UNIX))
            local.bind(f"\0{self.peer_info.local_name}")
            local.listen(_BACKLOG)
            self._sockets.append(local)
        self._unproven: dict[socket.socket, tuple[float, asyncio.Task[None]]] = {}  # oldest first

    def serve(
        self,
        tasks: Tasks,
        answer: Callable[[socket.socket], Coroutine[Any, Any, None]],
        on_trouble: Callable[[OSError | None], None],
    ) -> None:
        """Accepts connections in the background, and hands each to `answer`, which then owns it.

        `on_trouble` gets the error when accepting keeps failing, and None when it works again.
        """

        async def accept(listening: socket.socket) -> None:
            failing_since = None
            while True:
                while len(self._unproven) >= _MOST_UNPROVEN and not self._drop_oldest():
                    await asyncio.sleep(_RETRY)
                try:
                    await until_readable(listening)  # without a free descriptor, `accept` fails even if nobody is there
                    connection = track(listening.accept()[0])
                except (BlockingIOError, ConnectionError):
                    continue
                except OSError as error:  # out of descriptors or memory, perhaps only for a moment
                    failing_since = failing_since or time.monotonic()
                    if not self._drop_oldest() and time.monotonic() > failing_since + _TIME_TO_PROVE:
                        on_trouble(error)
                    await asyncio.sleep(_RETRY)
                    continue
                if failing_since:
                    failing_since = None
                    on_trouble(None)
                connection.setblocking(False)
                if self.identity and connection.family != socket.AF_UNIX:
                    with contextlib.suppress(OSError):  # it has been reset already, as `answer` will find
                        secure = self.identity.context.wrap_socket
                        connection = track(secure(connection, server_side=True, do_handshake_on_connect=False))
                self._unproven[connection] = (time.monotonic(), tasks.start(answer(connection)))
                await asyncio.sleep(0)

        for listening in self._sockets:
            listening.setblocking(False)
            tasks.start(accept(listening))

    def forget(self, connection: socket.socket) -> None:
        """Stops counting a connection as unproven, because it has proved itself or has been closed."""
        self._unproven.pop(connection, None)

    def _drop_oldest(self) -> bool:
        """Drops the oldest unproven connection if it has had its time, and returns whether it did."""
        if not self._unproven:
            return False
        connection, (since, task) = next(iter(self._unproven.items()))
        if time.monotonic() <= since + _TIME_TO_PROVE:
            return False
        self.forget(connection)
        return task.cancel()

    def close(self) -> None:
        for listening in self._sockets:
            listening.close()


def _listen_on_one_port(hosts: list[str], port_range: range | None) -> list[socket.socket]:
    """Returns a listening socket for each address, all with the same free port."""
    # A private generator leaves the script's seeded one alone.
    ports = random.Random().sample(port_range, len(port_range)) if port_range else [0] * 8
    for port in ports:
        with contextlib.ExitStack() as opened:
            sockets = []
            try:
                for host in hosts:
                    listening = socket.create_server(
                        (host, port),
                        family=addresses.family_of(host),
                        backlog=_BACKLOG,
                        dualstack_ipv6=host == "::",
                    )
                    sockets.append(track(opened.enter_context(listening)))
                    port = listening.getsockname()[1]
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    continue
                raise ConfigError(f"cannot listen on {hosts[len(sockets)]}: {error.strerror}") from None
            opened.pop_all()
            return sockets
    where = f"port_range {port_range[0]}-{port_range[-1]}" if port_range else "the system's ephemeral range"
    raise ConfigError(f"no port is free in {where}: each rank on {socket.gethostname()} needs one. Widen it")
