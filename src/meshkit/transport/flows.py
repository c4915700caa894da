"""Opens and accepts the further flows of a link between hosts. A flow that cannot be had is done without."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable

from meshkit.transport import socket_link
from meshkit.transport.handshake import Answerer, Dialler
from meshkit.transport.link import ReceiveLink
from meshkit.transport.socket_link import SocketReceiveLink, SocketSendLink

# Flows only take descriptors from this lowest share of the process's limit. The rest are the script's.
_SHARE_OF_DESCRIPTORS = 0.25


def _can_spare(connection: socket.socket) -> bool:
    """Returns whether few descriptors are in use. The system gives out the lowest free one, so its number tells."""
    return connection.fileno() < _SHARE_OF_DESCRIPTORS * os.sysconf("SC_OPEN_MAX")


async def widen(link: SocketSendLink, connect: Callable[[], Awaitable[Dialler]]) -> None:
    """Opens all the further flows of a link at once, and gives it each as that is ready."""

    async def add_flow() -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_kept:
            dialler = await connect()
            unless_kept.enter_context(dialler.connection)
            if _can_spare(dialler.connection):
                await dialler.greet()
                await dialler.commit()
                link.add_flow(await dialler.read_flow_number(), dialler.connection)
                unless_kept.pop_all()

    if _can_spare(link.flows[0]):
        await asyncio.gather(*(add_flow() for _ in range(socket_link.MOST_FLOWS - 1)))


async def accept(answerer: Answerer, find_link: Callable[[], ReceiveLink | None]) -> bool:
    """Adds a connection to its link as a flow, and returns whether it did. The sender waits to be told of that."""
    if not _can_spare(answerer.connection):
        return False
    await answerer.accept()
    link = find_link()
    if not isinstance(link, SocketReceiveLink) or len(link.flows) >= socket_link.MOST_FLOWS:
        return False
    number = len(link.flows)
    link.add_flow(number, answerer.connection)
    await answerer.tell_flow_number(number)
    return True
