"""Operations on plain and TLS sockets, and tasks, for the client's event loop.

asyncio's streams would own the sockets, which a link needs after the handshake, and its `sock_*` calls refuse TLS.
"""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class Tasks:
    """A set of tasks that are cancelled together. What one raises goes to the loop's exception handler at once."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._running.remove(task)
        if not task.cancelled():
            task.result()

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)


async def _until(add: Callable[..., None], remove: Callable[[int], object], descriptor: int) -> None:
    ready = asyncio.Event()
    add(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        remove(descriptor)


async def until_readable(connection: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await _until(loop.add_reader, loop.remove_reader, connection.fileno())


async def until_writable(connection: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await _until(loop.add_writer, loop.remove_writer, connection.fileno())


async def when_ready(connection: socket.socket, operation: Callable[..., T], *arguments: Any, sends: bool = False) -> T:
    """Repeats a socket's operation until it does not block, and returns its result."""
    while True:
        try:
            return operation(*arguments)
        except ssl.SSLWantReadError:
            wait = until_readable
        except ssl.SSLWantWriteError:
            wait = until_writable
        except BlockingIOError:
            wait = until_writable if sends else until_readable
        await wait(connection)


async def send_all(connection: socket.socket, data: bytes) -> None:
    while data:
        count = await when_ready(connection, connection.send, data, sends=True)
        data = data[count:]


async def finish_tls(connection: socket.socket) -> None:
    if isinstance(connection, ssl.SSLSocket):
        await when_ready(connection, connection.do_handshake)
