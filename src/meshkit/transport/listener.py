"""A rank's open doors: one TCP port and, on Linux, one abstract Unix socket."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import random
import secrets
import select
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from meshkit import addresses
from meshkit.errors import ConfigError
from meshkit.settings import Settings
from meshkit.transport.cores import core_mask
from meshkit.transport.handshake import Identity
from meshkit.transport.sockets import Wakeup, hang_up, track
from meshkit.v1 import master_pb2 as pb

# Beyond this many unfinished handshakes the oldest is dropped, so that strays cannot crowd out peers.
_MOST_STRANGERS = 128


def host_id() -> int:
    """Equal for processes that share a kernel and a network stack. Names alone repeat across containers."""
    facts = [socket.gethostname()]
    try:
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")]
    except OSError:
        facts += addresses.own_addresses()
    return int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:8], "little")


def chosen_addresses(interface: str) -> list[str]:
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
        Identity(settings.tls_cert, settings.tls_key)


class Listener:
    def __init__(self, settings: Settings, several_hosts: bool, route_to_master: str | None) -> None:
        self.several_hosts = several_hosts
        self.identity = (
            Identity(settings.tls_cert, settings.tls_key) if settings.tls_cert and settings.tls_key else None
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
        self._doors = _listen_on_one_port(hosts, settings.port_range)
        self.peer_info = pb.PeerInfo(
            host=socket.gethostname(),
            host_id=host_id(),
            pid=os.getpid(),
            addresses=advertised,
            port=self._doors[0].getsockname()[1],
            cores=core_mask(),
            accepts_tls=self.identity is not None,
        )
        if sys.platform == "linux" and settings.transport == "auto":
            self.peer_info.local_name = f"meshkit-{secrets.token_hex(8)}"
            local = track(socket.socket(socket.AF_UNIX))
            local.bind(f"\0{self.peer_info.local_name}")
            local.listen(socket.SOMAXCONN)
            self._doors.append(local)
        self._bell = Wakeup()
        self._strangers: dict[socket.socket, None] = {}  # oldest first
        self._thread: threading.Thread | None = None

    def serve(self, answer: Callable[[socket.socket], None]) -> None:
        """Gives each connection to `answer`, on a thread of its own. It owns the socket unless it raises."""
        self._thread = threading.Thread(target=self._accept, args=(answer,), name="meshkit-accept", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._bell.ring()
        if self._thread:
            self._thread.join(1)
        for stranger in list(self._strangers):
            hang_up(stranger)
        for door in self._doors:
            door.close()
        self._bell.close()

    def _accept(self, answer: Callable[[socket.socket], None]) -> None:
        doors = {door.fileno(): door for door in self._doors}
        poll = select.poll()
        for descriptor in [self._bell.descriptor, *doors]:
            poll.register(descriptor, select.POLLIN)
        for door in self._doors:
            door.setblocking(False)
        while True:
            for descriptor, events in poll.poll():
                if descriptor not in doors or events & select.POLLNVAL:
                    return
                try:
                    self._welcome(track(doors[descriptor].accept()[0]), answer)
                except (BlockingIOError, ConnectionError):
                    pass
                except (OSError, RuntimeError):  # out of descriptors or threads, for now
                    time.sleep(0.1)

    def _welcome(self, connection: socket.socket, answer: Callable[[socket.socket], None]) -> None:
        if self.identity and connection.family != socket.AF_UNIX:
            context = self.identity.context
            connection = track(context.wrap_socket(connection, server_side=True, do_handshake_on_connect=False))
        if len(self._strangers) >= _MOST_STRANGERS:
            for oldest in list(self._strangers)[:1]:
                self._strangers.pop(oldest, None)
                hang_up(oldest)

        def run() -> None:
            try:
                answer(connection)
            except OSError:
                connection.close()
            finally:
                self._strangers.pop(connection, None)

        self._strangers[connection] = None
        threading.Thread(target=run, name="meshkit-handshake", daemon=True).start()


def _listen_on_one_port(hosts: list[str], port_range: range | None) -> list[socket.socket]:
    # A private generator leaves the script's seeded one alone.
    ports = random.Random().sample(port_range, len(port_range)) if port_range else [0] * 8
    for port in ports:
        with contextlib.ExitStack() as opened:
            doors = []
            try:
                for host in hosts:
                    door = socket.create_server(
                        (host, port),
                        family=addresses.family_of(host),
                        backlog=socket.SOMAXCONN,
                        dualstack_ipv6=host == "::",
                    )
                    doors.append(track(opened.enter_context(door)))
                    port = door.getsockname()[1]
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    continue
                raise ConfigError(f"cannot listen on {hosts[len(doors)]}: {error.strerror}") from None
            opened.pop_all()
            return doors
    where = f"port_range {port_range[0]}-{port_range[-1]}" if port_range else "the system's ephemeral range"
    raise ConfigError(f"no port is free in {where}: each rank on {socket.gethostname()} needs one. Widen it")
