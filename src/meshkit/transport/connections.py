"""Opens and accepts the links of one rank, for all of its groups. Ranks here are members' ids.

All but `links_of`, `dial` and the reading of attributes happens on the client's event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import socket
import time
from collections.abc import Callable, Container, Coroutine, Iterable
from typing import Any

from meshkit.errors import MeshError
from meshkit.settings import Settings
from meshkit.text import describe_exception, printable, warn
from meshkit.transport import dialling, flows, relay, shm
from meshkit.transport.async_sockets import Tasks, finish_tls
from meshkit.transport.channel import SLOT_CHANNEL, DeadLink, GroupLinks, LinkKey
from meshkit.transport.cores import is_core_for_each
from meshkit.transport.handshake import FURTHER_FLOW, NOTICE_CHANNEL, Answerer, Dialler, Medium, Purpose
from meshkit.transport.link import ReceiveLink, SendLink
from meshkit.transport.listener import Listener
from meshkit.transport.portable_shm import PortableReceiveLink, PortableSendLink
from meshkit.transport.slots import OwnSlots, SlotReceiveLink, SlotSendLink
from meshkit.transport.socket_link import SocketReceiveLink, SocketSendLink
from meshkit.transport.tcp import keep_alive
from meshkit.v1 import master_pb2 as pb

_NOTICE_TIMEOUT = 0.5
# For this long, further links to a peer that could not be reached go straight to the relay.
_BLOCKED_MEMORY = 300.0
_MOST_CLOSED_GROUPS = 4096


class ConnectionManager:
    """Holds a rank's links by group. It dials on request, falls back to the relay, and accepts the peers' links."""

    def __init__(
        self,
        listener: Listener,
        formed: pb.Formed,
        settings: Settings,
        master: relay.RelayTransport,
        post: Callable[..., None],
        on_notice: Callable[[bytes], None],
    ) -> None:
        """Starts to accept links. `post` has the event loop call a function, and `on_notice` gets peers' notices."""
        self.rank = formed.rank
        self.own = listener.peer_info
        self.own.rank = formed.rank
        self.peers = {peer.rank: peer for peer in [*formed.peers, self.own]}
        # While accepting keeps failing: why, as an error, and as the rest of a sentence about this rank.
        self.accept_failure: MeshError | None = None
        self.accept_trouble = ""
        self._listener, self._secret, self._settings = listener, formed.secret, settings
        self._master, self._post, self._on_notice = master, post, on_notice
        self._groups: dict[int, GroupLinks] = {}
        self._closed_groups: dict[int, None] = {}  # oldest first
        # By group: the dials under way, and the relay's ends, also of links that are not in use.
        self._dials: dict[int, list[asyncio.Task[None]]] = {}
        self._relay_senders: dict[int, dict[LinkKey, relay.RelaySendLink]] = {}
        self._blocked_until: dict[int, float] = {}
        self._warned = settings.transport == "relay"
        self._tasks = Tasks()
        listener.serve(self._tasks, self._answer, self._on_accept_trouble)

    def links_of(self, group: int) -> GroupLinks:
        """Returns a group's links, made on first mention since a peer may dial before this rank has the group."""
        return self._groups.get(group) or self._groups.setdefault(group, GroupLinks(group))

    def close_other_groups(self, kept: Container[int]) -> None:
        """Closes all groups but those `kept`. A peer may have dialled for one that this rank will never make."""
        for group in [group for group in self._groups if group not in kept]:
            self.close_group(group)

    def keep_peers(self, members: Container[int]) -> None:
        """Forgets all peers but these."""
        for peer in [peer for peer in self.peers if peer not in members]:
            del self.peers[peer]
            self._blocked_until.pop(peer, None)

    def is_behind_firewall(self, rank: int) -> bool:
        """Returns whether a dial to that rank's host has been blocked, so that a refusal from there proves nothing."""
        hosts = [self.peers[peer].host_id for peer in self._blocked_until if peer in self.peers]
        return rank in self.peers and self.peers[rank].host_id in hosts

    def close_group(self, group: int) -> None:
        self._closed_groups[group] = None
        if len(self._closed_groups) > _MOST_CLOSED_GROUPS:
            del self._closed_groups[next(iter(self._closed_groups))]
        self._relay_senders.pop(group, None)
        for dial in self._dials.pop(group, ()):
            dial.cancel()
        if links := self._groups.pop(group, None):
            for table in (links.senders, links.receivers):
                while table:
                    table.popitem()[1].close()
            if slots := links.slots:
                links.slots = None
                slots.close()

    async def close(self) -> None:
        await self._tasks.cancel()
        self._listener.close()
        for group in list(self._groups):
            self.close_group(group)

    def describe(self, rank: int) -> str:
        peer = self.peers.get(rank)
        return f"{printable(peer.host, 255)}, pid {peer.pid}" if peer else "host unknown"

    def is_local(self, rank: int) -> bool:
        return rank in self.peers and self.peers[rank].host_id == self.own.host_id

    def has_a_core_for_each_rank(self) -> bool:
        return is_core_for_each([peer.cores for peer in [*self.peers.values()] if peer.host_id == self.own.host_id])

    def transports(self) -> list[str]:
        return sorted(
            {link.transport for links in list(self._groups.values()) for link in links.senders.values()} - {"none"}
        )

    async def probe(self, peer: int, timeout: float) -> bool | None:
        """Returns whether the peer's process exists, or None if that cannot be told."""
        return await dialling.probe(self._addresses(peer), timeout) if peer in self.peers else None

    async def post_notice(self, peers: Iterable[int], text: bytes, timeout: float = _NOTICE_TIMEOUT) -> None:
        """Sends a notice straight to each of the peers, for when there is no master. It may be lost."""

        async def post(peer: int, address: dialling.PeerAddress) -> None:
            with contextlib.suppress(OSError):
                opened = await dialling.open_secured(address, self.peers[peer], self._settings.liveness_timeout)
                with opened:
                    await Dialler(opened, self._secret, Purpose(0, NOTICE_CHANNEL, self.rank, peer)).leave_notice(text)

        known = set(peers) & self.peers.keys() - {self.rank}
        posts = asyncio.gather(*(post(peer, address) for peer in known for address in self._addresses(peer)))
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(posts, timeout)

    def _failure(self, action: str, error: BaseException) -> MeshError:
        return MeshError(f"rank {self.rank} ({self.describe(self.rank)}) {_describe_failure(action, error)}")

    # ---- Links to peers ----

    def dial(self, links: GroupLinks, key: LinkKey) -> None:
        """Starts to open a link. The result, which may be a `DeadLink`, appears in `links`."""

        async def open_link() -> None:
            try:
                link = await self._dial(links.group, *key)
            except Exception as error:
                link = DeadLink(key[1], self._failure(f"open a link to rank {key[1]}", error))
            links.senders[key] = link
            links.wake()

        self._post(self._start_dial, links.group, open_link)

    def _start_dial(self, group: int, dial: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if group not in self._closed_groups:
            self._dials.setdefault(group, []).append(self._tasks.start(dial()))

    def _let_widen(self, link: SocketSendLink, group: int, channel: int) -> None:
        """Lets a link open further flows, to the address at which its first has found the peer."""
        peer, address = self.peers[link.peer], link.flows[0].getpeername()[:2]
        purpose = Purpose(group, FURTHER_FLOW + channel, self.rank, link.peer)

        async def connect() -> Dialler:
            opened = await dialling.open_secured(address, peer, self._settings.liveness_timeout)
            return Dialler(opened, self._secret, purpose)

        link.widen = lambda: self._post(self._start_dial, group, lambda: flows.widen(link, connect))

    def _addresses(self, peer: int) -> list[dialling.PeerAddress]:
        return dialling.addresses_of(self.peers[peer], self.own, self._settings)

    async def _dial(self, group: int, channel: int, peer: int) -> SendLink:
        """Returns a direct link if the peer can be reached, and otherwise one through the relay."""
        fallback = relay.RelaySendLink(relay.Route(self._master, group, channel, peer))
        self._relay_senders.setdefault(group, {})[channel, peer] = fallback
        if self._settings.transport == "relay" or time.monotonic() < self._blocked_until.get(peer, 0):
            return fallback

        def peer_is_responsive() -> bool:
            fallback.ask()
            return fallback.answered

        def introduce(connection: socket.socket) -> Dialler:
            return Dialler(connection, self._secret, Purpose(group, channel, self.rank, peer))

        try:
            liveness = self._settings.liveness_timeout
            dialler = await dialling.race(
                self._addresses(peer), self.peers[peer], introduce, liveness, peer_is_responsive
            )
            link = await _commit(dialler, peer, self.links_of(group) if channel == SLOT_CHANNEL else None)
        except OSError as error:
            if dialling.is_local_failure(error):
                raise
            if not self.is_local(peer):
                self._blocked_until[peer] = time.monotonic() + _BLOCKED_MEMORY
                return fallback
            if isinstance(error, ConnectionError) or error.errno is None:
                return DeadLink(peer)
            raise
        if isinstance(link, SocketSendLink) and link.transport != "unix" and self._crosses_a_network(peer):
            with contextlib.suppress(OSError):  # it has been reset already
                self._let_widen(link, group, channel)
        return link

    def _crosses_a_network(self, peer: int) -> bool:
        return peer in self.peers and not self.is_local(peer)

    # ---- Links from peers ----

    def _on_accept_trouble(self, error: OSError | None) -> None:
        self.accept_failure = self._failure("accept a link", error) if error else None
        self.accept_trouble = _describe_failure("accept a link", error) if error else ""
        for links in list(self._groups.values()):
            links.wake()

    async def _answer(self, connection: socket.socket) -> None:
        """Shakes hands with whoever has connected, and takes its notice, its further flow or its new link."""
        with contextlib.ExitStack() as unless_kept, contextlib.suppress(OSError):
            unless_kept.callback(self._listener.forget, connection)
            unless_kept.enter_context(connection)
            certificate = b""
            if connection.family != socket.AF_UNIX:
                keep_alive(connection, self._settings.liveness_timeout)
                await finish_tls(connection)
                certificate = self._listener.identity.certificate if self._listener.identity else b""
            answerer = Answerer(connection, self._secret, certificate)
            group, channel, peer, _ = await answerer.read_purpose(self.rank)
            self._listener.forget(connection)
            if channel == NOTICE_CHANNEL:
                self._on_notice(await answerer.read_notice())
                return
            if channel >= FURTHER_FLOW:
                key = (channel - FURTHER_FLOW, peer)
                if await flows.accept(answerer, lambda: self._groups.get(group, GroupLinks(group)).receivers.get(key)):
                    unless_kept.pop_all()
                return
            try:
                link = await _accept(answerer, peer, channel)
            except Exception as error:
                if not dialling.is_local_failure(error):
                    raise
                # The connection stays open, or its peer would blame the network before this rank could say why.
                link = DeadLink(peer, self._failure(f"accept a link from rank {peer}", error), connection.close)
            if group not in self._closed_groups:
                unless_kept.pop_all()
                links = self.links_of(group)
                links.receivers[channel, peer] = link
                links.wake()

    def on_packet(self, peer: int, packet: bytes) -> None:
        """Hands a packet that the master has relayed to its link."""
        if len(packet) < relay.HEADER.size:
            return
        kind, group, channel, first, second = relay.HEADER.unpack_from(packet)
        key, data = (channel, peer), memoryview(packet)[relay.HEADER.size :]
        route = relay.Route(self._master, group, channel, peer)
        if group in self._closed_groups:
            if kind == relay.DATA:  # the receipt for what this rank did read may have been lost
                route.send(relay.RECEIPT, first + len(data))
            return
        links = self.links_of(group)
        if kind != relay.DATA:
            if sender := self._relay_senders.get(group, {}).get(key):
                sender.on_answer(kind, first, second)
        else:
            receiver = links.receivers.get(key)
            if not isinstance(receiver, relay.RelayReceiveLink):
                receiver = relay.RelayReceiveLink(route)
            receiver.on_data(first, second, data)
            if data:  # an empty chunk only asks whether this rank answers
                links.receivers.setdefault(key, receiver)
        if first or data:
            self._warn_of_relay(peer)
        links.wake()

    def _warn_of_relay(self, peer: int) -> None:
        """Warns that data takes the relay. The lower rank of a pair does that, and only for its first such pair."""
        if not self._warned and self.rank < peer and peer in self.peers:
            self._warned = True
            hint = (
                "Open a range of ports between the hosts and set MESHKIT_PORT_RANGE, "
                "or choose a network with MESHKIT_INTERFACE"
            )
            if self._settings.tls and not (self.own.accepts_tls and self.peers[peer].accepts_tls):
                hint = "With TLS, a direct link needs tls_cert and tls_key on both ranks"
            warn(
                f"rank {self.rank} ({self.describe(self.rank)}; port {self.own.port}) and rank {peer} "
                f"({self.describe(peer)}; port {self.peers[peer].port}) cannot connect directly, so their data "
                f"goes through the master, which is slower. {hint}"
            )


def _describe_failure(action: str, error: BaseException) -> str:
    lacks_descriptors = isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)
    hint = ". Close what the script has leaked, or raise `ulimit -n`" if lacks_descriptors else ""
    return f"cannot {action}: {describe_exception(error)}{hint}"


async def _commit(dialler: Dialler, peer: int, slots_of: GroupLinks | None) -> SendLink:
    """Completes a handshake, and returns the fastest link that the connection allows.

    With `slots_of`, the link is to share that group's slots. Without shared memory, the socket itself is the link.
    """
    connection = dialler.connection
    medium = Medium.MEMORY if shm.STORES_KEEP_ORDER else Medium.PORTABLE_MEMORY
    with contextlib.ExitStack() as afterwards, contextlib.ExitStack() as on_failure:
        on_failure.enter_context(connection)
        link: SendLink | None = None
        if connection.family == socket.AF_UNIX:
            with contextlib.suppress(OSError):
                if not slots_of:
                    memory = shm.create_memory()
                    afterwards.callback(os.close, memory)
                    link = (shm.ShmSendLink if medium is Medium.MEMORY else PortableSendLink)(peer, connection, memory)
                elif medium is Medium.MEMORY:
                    slots = slots_of.slots = slots_of.slots or OwnSlots()
                    memory = slots.memory
                    link = SlotSendLink(peer, connection, slots)
        if link:
            await dialler.commit(medium, memory)
        else:
            await dialler.commit()
        on_failure.pop_all()
    return link or SocketSendLink(peer, connection)


async def _accept(answerer: Answerer, peer: int, channel: int) -> ReceiveLink:
    """Completes a handshake, and returns the link on the medium that the dialler has chosen."""
    medium, memory = await answerer.accept()
    if memory is None:
        return SocketReceiveLink(peer, answerer.connection)
    try:
        if medium is Medium.PORTABLE_MEMORY:
            return PortableReceiveLink(peer, answerer.connection, memory)
        return (SlotReceiveLink if channel == SLOT_CHANNEL else shm.ShmReceiveLink)(peer, answerer.connection, memory)
    finally:
        os.close(memory)
