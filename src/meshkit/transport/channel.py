"""A group's links, as the connection manager fills them in and as calls use them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from meshkit.errors import MeshError
from meshkit.transport.link import LinkClosedError, LinkPath, ReceiveLink, SendLink
from meshkit.transport.slots import OwnSlots

# Messages have links of their own, so that they neither wait for collectives nor get in their way.
# So have the rounds that close calls on NCCL, since each rank interleaves those with opening rounds in its own way.
COLLECTIVE_CHANNEL, MESSAGE_CHANNEL, CLOSING_CHANNEL, SLOT_CHANNEL = range(4)

LinkKey = tuple[int, int]  # channel, peer


class GroupLinks:
    """All the open links of one group. Only the connection manager adds to them, and it then calls `wake`."""

    def __init__(self, group: int) -> None:
        self.group = group
        self.senders: dict[LinkKey, SendLink] = {}
        self.receivers: dict[LinkKey, ReceiveLink] = {}
        self.slots: OwnSlots | None = None
        self.wake: Callable[[], None] = lambda: None


class Connector(Protocol):
    """What a channel needs of the connection manager."""

    # Set while this process cannot accept connections.
    accept_failure: MeshError | None

    def dial(self, links: GroupLinks, key: LinkKey) -> None:
        """Starts to open a link in the background. It will appear in `links`."""


class NoPeers:
    """The connector of a world of one."""

    accept_failure: MeshError | None = None

    def dial(self, links: GroupLinks, key: LinkKey) -> None:
        raise AssertionError("there is nobody to dial")


class DeadLink(SendLink, ReceiveLink):
    """A link that could not be opened, because its peer is gone or for an `error` of this rank's. Its use raises."""

    transport = "none"

    def __init__(self, peer: int, error: MeshError | None = None, release: Callable[[], None] = lambda: None) -> None:
        super().__init__(peer)
        self.error, self._release = error, release

    def ready(self) -> bool:
        return True

    def write(self, piece: memoryview) -> int:
        raise self.error or LinkClosedError

    read_into = write

    def close(self) -> None:
        self._release()


class _Unopened(SendLink, ReceiveLink):
    """A placeholder for a link that is being opened. It moves nothing, and is ready once the real link is there."""

    transport, path, worth_polling = "none", LinkPath.UNOPENED, False

    def __init__(self, peer: int, has_news: Callable[[], object]) -> None:
        super().__init__(peer)
        self._has_news = has_news

    def ready(self) -> bool:
        return bool(self._has_news())

    def write(self, piece: memoryview) -> int:
        return 0

    read_into = write

    def peek(self, size: int) -> None:
        return None

    def close(self) -> None:
        pass


class Channel:
    """The links that carry one kind of a group's calls, by rank within the group. They open on first use."""

    def __init__(self, connector: Connector, links: GroupLinks, number: int, members: Sequence[int]) -> None:
        self._connector, self._links, self._number, self.members = connector, links, number, members
        self._dialled: set[int] = set()
        # The links that are open, by rank. Hot paths look here before they call `sender` or `receiver`.
        self.senders: dict[int, SendLink] = {}
        self.receivers: dict[int, ReceiveLink] = {}

    def sender(self, rank: int) -> SendLink:
        """Returns the link to a rank, or else dials it and returns a placeholder."""
        key = (self._number, self.members[rank])
        senders = self._links.senders
        if link := senders.get(key):
            return self.senders.setdefault(rank, link)
        if rank not in self._dialled:
            self._dialled.add(rank)
            self._connector.dial(self._links, key)
        return _Unopened(key[1], lambda: key in senders)

    def receiver(self, rank: int) -> ReceiveLink:
        """Returns the link from a rank, or a placeholder until that rank has dialled."""
        key = (self._number, self.members[rank])
        receivers, connector = self._links.receivers, self._connector
        if link := receivers.get(key):
            return self.receivers.setdefault(rank, link)
        if failure := connector.accept_failure:
            return DeadLink(key[1], failure)
        return _Unopened(key[1], lambda: key in receivers or connector.accept_failure)

    def forget(self) -> None:
        """Drops the references to links, so that their shared memory can be unmapped."""
        self.senders.clear()
        self.receivers.clear()
