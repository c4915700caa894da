"""The thread that owns a client's state, and to which other threads post."""

from __future__ import annotations

import asyncio
import collections
import selectors
import threading
from collections.abc import Callable
from typing import Any

from meshkit.transport.sockets import Wakeup


class EventLoop:
    """An asyncio loop on a thread of its own."""

    def __init__(self, on_failure: Callable[[BaseException], None]) -> None:
        """`on_failure` gets whatever a posted function or a task raises."""
        self._on_failure = on_failure
        # asyncio's own way to post would swallow a signal handler's TimeoutError.
        self._inbox: collections.deque[tuple[Callable[..., object], tuple[Any, ...]]] = collections.deque()
        self._wakeup = Wakeup()
        self._thread = threading.Thread(target=self._run, name="meshkit-client", daemon=True)
        # A forked child would share an epoll descriptor with its parent.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())

    def start(self) -> None:
        self._thread.start()

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        """Has the loop call a function. Any thread may do so, also in a signal handler."""
        self._inbox.append((function, arguments))
        self._wakeup.wake()

    def call_later(self, seconds: float, function: Callable[[], object]) -> asyncio.TimerHandle:
        """Sets a timer. Only the loop's own thread may."""
        return self._loop.call_later(seconds, function)

    def stop(self) -> None:
        self._loop.stop()

    def join(self, timeout: float) -> None:
        if self._thread.ident and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _run(self) -> None:
        self._loop.set_exception_handler(lambda _, context: self._report(context.get("exception")))
        self._loop.add_reader(self._wakeup.descriptor, self._read_inbox)
        try:
            self._loop.run_forever()
        finally:
            self._loop.close()
            self._wakeup.close()
            self._inbox = collections.deque(maxlen=0)  # drops whatever is posted from now on

    def _report(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):  # not a task that was cancelled
            self._on_failure(error)

    def _read_inbox(self) -> None:
        self._wakeup.drain()
        for _ in range(len(self._inbox)):  # no more, so that timers and sockets get their turn
            function, arguments = self._inbox.popleft()
            try:
                function(*arguments)
            except Exception as error:
                self._on_failure(error)
