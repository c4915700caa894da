"""Puts off the goodbye of a rank that shuts down while an exception is being handled.

Python does not tell whether that exception will end the script, as behind a `finally`, or is got over, as in an
`except`. Only the first is a failure, and deserves a report. So the rank waits and sees:

1. It gives the master a *last will*: a goodbye in good order, which counts if the stream ends without another. Then
   `shutdown()` returns, and even `os._exit` loses nothing.
2. Its real goodbye follows when the process exits, when it joins another job, or after `_PATIENCE`. That is a failure
   only if an exception has ended the script by then.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading

from meshkit.client.master_stream import MasterStream
from meshkit.process import exits
from meshkit.v1 import master_pb2 as pb

# In seconds. A peer that waits for this rank hears of its goodbye that much later, if the script goes on.
_PATIENCE = 2.0
_STORING_TIMEOUT = 0.4


class LastWill:
    """One rank's wait for the outcome of an exception. Its methods run on the client's event loop."""

    def __init__(self, handled: BaseException) -> None:
        # Set once `shutdown()` may return.
        self.is_safe = threading.Event()
        self._handled = handled
        self._is_stored = asyncio.Event()
        self._is_due = asyncio.Event()

    async def await_outcome(self, stream: MasterStream | None, will: pb.Departure) -> BaseException | None:
        """Returns the exception for the real goodbye, or None if the script has got over it."""
        if stream is None:  # there will be no report, and neighbours pass on only failures
            return self._handled
        stream.send(pb.FromRank(last_will=will))
        await _wait(self._is_stored, _STORING_TIMEOUT)
        self.is_safe.set()
        await _wait(self._is_due, _PATIENCE)
        ending = exits.uncaught()
        # A wrapper such as torch's `spawn` turns the script's exception into an exit code.
        return self._handled if isinstance(ending, SystemExit) else ending

    def on_stored(self) -> None:
        self._is_stored.set()

    def stop_waiting(self) -> None:
        self._is_due.set()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
