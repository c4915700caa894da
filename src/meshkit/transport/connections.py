"""Opens and accepts the links of one rank, for all of its groups. Ranks here are counted in the job."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable

from meshkit.settings import Settings
from meshkit.text import printable, warn
from meshkit.transport import dialling, relay, shm
from meshkit.transport.cores import one_each
from meshkit.transport.handshake import NOTICE_LANE, Answerer, Dialler, Purpose
from meshkit.transport.link import Link, LinkClosedError, ReceiveLink, SendLink
from meshkit.transport.listener import Listener
from meshkit.transport.sockets import Wakeup
from meshkit.transport.stream import StreamReceiveLink, StreamSendLink, keep_alive
from meshkit.v1 import master_pb2 as pb

_NOTICE_TIMEOUT = 0.5
# For this long, further links to a peer that could not be reached go straight to the relay.
_BLOCKED_MEMORY = 300.0

LinkKey = tuple[int, int]  # lane, peer


class GroupLinks:
    """The links of one group. Other threads add to it, and ring its bell."""

    def __init__(self, group: int) -> None:
        self.group = group
        self.bell = Wakeup()
        self.outlets: dict[LinkKey, SendLink | OSError] = {}
        self.inlets: dict[LinkKey, ReceiveLink] = {}
        self.relay_outlets: dict[LinkKey, relay.RelaySendLink] = {}
        self.relay_inlets: dict[LinkKey, relay.RelayReceiveLink] = {}
        self.races: list[dialling.Race] = []
        self.closed = False

    def added(self) -> None:
        if self.closed:
            self.close()
        self.bell.ring()

    def close(self) -> None:
        self.closed = True
        self.bell.ring()
        for race in list(self.races):
            race.abandon()
        for links in (self.outlets, self.inlets):
            for link in list(links.values()):
                if isinstance(link, Link):
                    link.close()
            links.clear()
        self.bell.close()


class _DeadSendLink(SendLink):
    transport = "none"

    def ready(self) -> bool:
        return True

    def write(self, piece: memoryview) -> int:
        raise LinkClosedError(self.peer)

    def close(self) -> None:
        pass


class ConnectionManager:
    def __init__(
        self,
        listener: Listener,
        formed: pb.Formed,
        settings: Settings,
        courier: relay.RelayTransport,
        on_notice: Callable[[bytes], None],
    ) -> None:
        self.rank = formed.rank
        self.peer_info = listener.peer_info
        self.peer_info.rank = formed.rank
        self.peers = {peer_info.rank: peer_info for peer_info in [*formed.peers, self.peer_info]}
        self._listener, self._secret, self._settings = listener, formed.secret, settings
        self._courier, self._on_notice = courier, on_notice
        self._hubs: dict[int, GroupLinks] = {}
        self._blocked_until: dict[int, float] = {}
        self._warned = settings.transport == "relay"
        listener.serve(self._answer)

    def hub(self, group: int) -> GroupLinks:
        """Made on first mention, since a peer may dial before this rank has made the group."""
        hub = self._hubs.get(group)
        if hub is None:
            fresh = GroupLinks(group)
            hub = self._hubs.setdefault(group, fresh)
            if hub is not fresh:
                fresh.close()
        return hub

    def close_hub(self, group: int) -> None:
        if hub := self._hubs.pop(group, None):
            hub.close()

    def ring_all(self) -> None:
        for hub in list(self._hubs.values()):
            hub.bell.ring()

    def close(self) -> None:
        self._listener.close()
        for group in list(self._hubs):
            self.close_hub(group)

    def describe(self, rank: int) -> str:
        peer_info = self.peers.get(rank)
        return f"{printable(peer_info.host, 255)}, pid {peer_info.pid}" if peer_info else "host unknown"

    def has_a_core_for_each_rank(self) -> bool:
        return one_each(
            [peer_info.cores for peer_info in self.peers.values() if peer_info.host_id == self.peer_info.host_id]
        )

    def transports(self) -> list[str]:
        outlets = [outlet for hub in list(self._hubs.values()) for outlet in list(hub.outlets.values())]
        return sorted({outlet.transport for outlet in outlets if isinstance(outlet, SendLink)})

    def knock(self, peer: int) -> bool | None:
        """Whether the peer's process exists, or None if that cannot be told."""
        return dialling.knock(self._doors(peer)) if peer in self.peers else None

    def post_notice(self, peers: Iterable[int], text: bytes) -> list[threading.Thread]:
        """Tells peers something without the master, on threads that the caller may wait for."""

        def post(peer: int, door: dialling.Door) -> None:
            with (
                contextlib.suppress(OSError),
                dialling.secure(dialling.connect(door, _NOTICE_TIMEOUT), self.peers[peer]) as connection,
            ):
                dialling.finish_tls(connection)
                Dialler(connection, self._secret, Purpose(0, NOTICE_LANE, self.rank, peer)).leave_notice(text)

        threads = []
        for peer in set(peers) & self.peers.keys() - {self.rank}:
            for door in self._doors(peer):
                thread = threading.Thread(target=post, args=(peer, door), name="meshkit-notice", daemon=True)
                try:
                    thread.start()
                    threads.append(thread)
                except RuntimeError:  # some Pythons start no thread at exit
                    post(peer, door)
        return threads

    # ---- Outlets ----

    def open_outlet(self, hub: GroupLinks, lane: int, peer: int) -> None:
        """Returns at once. The outlet appears in the hub, or the error if this process is at fault."""

        def run() -> None:
            try:
                hub.outlets[lane, peer] = self._dial(hub, lane, peer)
            except OSError as error:
                hub.outlets[lane, peer] = error
            hub.added()

        threading.Thread(target=run, name="meshkit-dial", daemon=True).start()

    def _doors(self, peer: int) -> list[dialling.Door]:
        return dialling.doors_of(self.peers[peer], self.peer_info, self._settings)

    def _dial(self, hub: GroupLinks, lane: int, peer: int) -> SendLink:
        fallback = relay.RelaySendLink(relay.Route(self._courier, hub.group, lane, peer), hub.bell.ring)
        hub.relay_outlets[lane, peer] = fallback
        if self._settings.transport == "relay" or time.monotonic() < self._blocked_until.get(peer, 0):
            return fallback

        def peer_is_responsive() -> bool:
            fallback.ask()
            return fallback.answered.is_set()

        doors = self._doors(peer)
        purpose = Purpose(hub.group, lane, self.rank, peer)
        race = dialling.Race(self.peers[peer], self._secret, purpose, self._settings.liveness_timeout)
        hub.races.append(race)
        try:
            return self._commit(race.run(doors, peer_is_responsive), peer)
        except OSError as error:
            if self.peers[peer].host_id != self.peer_info.host_id:
                self._blocked_until[peer] = time.monotonic() + _BLOCKED_MEMORY
                return fallback
            if isinstance(error, ConnectionError) or error.errno is None:
                return _DeadSendLink(peer)
            raise
        finally:
            hub.races.remove(race)

    def _commit(self, dialler: Dialler, peer: int) -> SendLink:
        connection, memory = dialler.connection, None
        if connection.family == socket.AF_UNIX and shm.AVAILABLE:
            with contextlib.suppress(OSError):  # the socket alone will do
                memory = shm.create_memory()
        try:
            dialler.commit(memory)
            return StreamSendLink(peer, connection) if memory is None else shm.ShmSendLink(peer, connection, memory)
        except OSError:
            connection.close()
            raise
        finally:
            if memory is not None:
                os.close(memory)

    # ---- Inlets ----

    def _answer(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        certificate = b""
        if connection.family != socket.AF_UNIX:
            keep_alive(connection, self._settings.liveness_timeout)
            dialling.finish_tls(connection)
            certificate = self._listener.identity.certificate if self._listener.identity else b""
        answerer = Answerer(connection, self._secret, certificate)
        group, lane, peer, _ = answerer.read_purpose(self.rank)
        if lane == NOTICE_LANE:
            self._on_notice(answerer.read_notice())
            connection.close()
            return
        memory = answerer.accept()
        try:
            inlet = (
                StreamReceiveLink(peer, connection) if memory is None else shm.ShmReceiveLink(peer, connection, memory)
            )
        finally:
            if memory is not None:
                os.close(memory)
        hub = self.hub(group)
        hub.inlets[lane, peer] = inlet
        hub.added()

    def on_packet(self, peer: int, packet: bytes) -> None:
        if len(packet) < relay.HEADER.size:
            return
        kind, group, lane, first, second = relay.HEADER.unpack_from(packet)
        key = (lane, peer)
        if kind != relay.DATA:
            if group in self._hubs and (outlet := self.hub(group).relay_outlets.get(key)):
                outlet.on_answer(kind, first, second)
                if first:
                    self._warn_of_relay(peer)
            return
        hub = self.hub(group)
        inlet = hub.relay_inlets.setdefault(key, relay.RelayReceiveLink(relay.Route(self._courier, group, lane, peer)))
        inlet.on_data(first, second, memoryview(packet)[relay.HEADER.size :])
        if len(packet) > relay.HEADER.size:  # an empty chunk only asks whether this rank answers
            self._warn_of_relay(peer)
            hub.inlets.setdefault(key, inlet)
            hub.added()

    def _warn_of_relay(self, peer: int) -> None:
        """The lower rank of a pair warns, and only of its first such pair."""
        if not self._warned and self.rank < peer and peer in self.peers:
            self._warned = True
            cure = (
                "Open a range of ports between the hosts and set MESHKIT_PORT_RANGE, "
                "or choose a network with MESHKIT_INTERFACE"
            )
            if self._settings.tls and not (self.peer_info.accepts_tls and self.peers[peer].accepts_tls):
                cure = "With TLS, a direct link needs tls_cert and tls_key on both ranks"
            warn(
                f"rank {self.rank} ({self.describe(self.rank)}; port {self.peer_info.port}) and rank {peer} "
                f"({self.describe(peer)}; port {self.peers[peer].port}) cannot connect directly, so their data "
                f"goes through the master, which is slower. {cure}"
            )
