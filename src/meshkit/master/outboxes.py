"""The messages that wait to be written to the master's streams."""

from __future__ import annotations

import asyncio
import itertools

from meshkit.v1 import master_pb2 as pb

# Relayed packets are dropped while this many bytes of them wait. Their senders send them again.
_RELAY_BACKLOG = 48 << 20


class Outboxes:
    """A queue for each open stream, by connection. Messages for a stream that has ended are dropped."""

    def __init__(self) -> None:
        self.opened = 0
        self.relayed_bytes = 0
        self._queues: dict[int, asyncio.Queue[pb.ToRank | None]] = {}
        self._numbers = itertools.count()
        self._relay_backlog = 0

    def __len__(self) -> int:
        return len(self._queues)

    def open(self) -> int:
        """Makes a queue for a new stream, and returns its connection."""
        self.opened += 1
        connection = next(self._numbers)
        self._queues[connection] = asyncio.Queue()
        return connection

    def put(self, connection: int, message: pb.ToRank) -> None:
        queue = self._queues.get(connection)
        size = _relayed_size(message)
        if queue is None or (size and self._relay_backlog + size > _RELAY_BACKLOG):
            return
        self._relay_backlog += size
        self.relayed_bytes += size
        queue.put_nowait(message)

    def finish(self, connection: int) -> None:
        """Has the stream end once its queue is empty."""
        if connection in self._queues:
            self._queues[connection].put_nowait(None)

    def finish_all(self) -> None:
        for connection in self._queues:
            self.finish(connection)

    async def get(self, connection: int) -> pb.ToRank | None:
        """Returns the next message to write, or None when the stream is to end."""
        message = await self._queues[connection].get()
        self._relay_backlog -= _relayed_size(message)
        return message

    def close(self, connection: int) -> None:
        queue = self._queues.pop(connection)
        while not queue.empty():
            self._relay_backlog -= _relayed_size(queue.get_nowait())


def _relayed_size(message: pb.ToRank | None) -> int:
    return message.packet.ByteSize() if message is not None and message.HasField("packet") else 0
