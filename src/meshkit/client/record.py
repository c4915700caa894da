"""The record of one group's calls. A group of one needs no more; others extend it with a watch."""

from __future__ import annotations

import concurrent.futures
from typing import Any

from meshkit.errors import MeshError
from meshkit.text import describe_call

SHRINK = "shrink"

# Channel, number, verb, tag, timeout, start, and the other party if there is just one.
# A plain tuple, because every call makes one.
Call = tuple[int, int, str, object, float, float, int | None]


class CallRecord:
    def __init__(self, group: int) -> None:
        self.group = group
        # Seconds spent waiting for the others to arrive in collectives, and the channel that counts those.
        self.waited = 0.0
        self.collective_channel = 0
        # The latest call, finished or not.
        self.call: Call | None = None
        self.completed: dict[int, int] = {}
        # Once set, the group is broken, and every later call raises it.
        self.error: MeshError | None = None
        # Not even shrink() can follow.
        self.ended = False
        # The last call that was queued with `async_op`, and the line that made the one now running.
        self.queued: concurrent.futures.Future[Any] | None = None
        self.site: str | None = None

    def entered(self) -> dict[int, int]:
        call = self.call
        return {**self.completed, call[0]: call[1]} if call else dict(self.completed)

    def last_call(self) -> str:
        return describe_call(*self.call[2:4]) if self.call else ""

    def await_async_calls(self) -> None:
        if self.queued and not self.ended:
            self.queued.exception()
        self.queued = None

    def give_up(self, error: MeshError, cause: str) -> None:
        """Breaks the group for a reason of this rank's own. `cause` completes a sentence about the rank."""
        self.error = self.error or error

    def end(self, reason: str) -> None:
        self.error, self.ended = MeshError(reason), True

    def close(self) -> None:
        self.end("this group has been closed")
