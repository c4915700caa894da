"""Sockets and tasks on the client's event loop. asyncio's own streams would keep the sockets, which links need."""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class Tasks:
    """Some tasks that end together. What one of them raises goes to the loop's exception handler at once."""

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
    while True:
        try:
            return operation(*arguments)
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
            writes = sends if isinstance(error, BlockingIOError) else isinstance(error, ssl.SSLWantWriteError)
        await (until_writable if writes else until_readable)(connection)


async def send_all(connection: socket.socket, data: bytes) -> None:
    while data:
        data = data[await when_ready(connection, connection.send, data, sends=True) :]


async def finish_tls(connection: socket.socket) -> None:
    if isinstance(connection, ssl.SSLSocket):
        await when_ready(connection, connection.do_handshake)
