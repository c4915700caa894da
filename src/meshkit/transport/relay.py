"""Links for ranks that cannot reach each other: chunks carried by the master, which may lose them.

Offsets make delivery exact. The receiver takes only the next bytes in order and acknowledges them;
a sender that hears nothing asks where the receiver stands, and sends the rest again. At most WINDOW
bytes are unread at any time, which bounds the memory of the master and of the receiver.
"""

from __future__ import annotations

import collections
import struct
import time
from typing import NamedTuple, Protocol

from meshkit.transport.link import LinkPath, ReceiveLink, SendLink

WINDOW = 4 << 20
_CHUNK = 512 << 10
_ASK_INTERVAL = 0.5

DATA, RECEIPT, GAP = range(3)
# Kind, group, channel, and two offsets: where the data starts, or how much was received and read.
HEADER = struct.Struct("<BQBQQ")


class RelayTransport(Protocol):
    """What the relay needs of a master: in-order delivery of packets, or their loss."""

    @property
    def max_packet_size(self) -> int: ...

    def send_packet(self, peer: int, packet: bytes) -> None: ...


class Route(NamedTuple):
    """The way through the master to the other end of one link."""

    transport: RelayTransport
    group: int
    channel: int
    peer: int

    def send(self, kind: int, first: int, second: int = 0, data: bytes = b"") -> None:
        self.transport.send_packet(self.peer, HEADER.pack(kind, self.group, self.channel, first, second) + data)


class RelaySendLink(SendLink):
    """The sending end of a relayed link. The event loop only queues the answers, and the writer reads them."""

    transport, path, worth_polling = "relay", LinkPath.RELAYED, False

    def __init__(self, route: Route) -> None:
        super().__init__(route.peer)
        self.answered = False
        self._answers: collections.deque[tuple[int, int, int]] = collections.deque()
        self._route = route
        self._unconfirmed: collections.deque[tuple[int, bytes]] = collections.deque()
        self._written = self._received = self._read = 0
        self._unsent = bytearray()
        self._active_at = time.monotonic()
        # Gaps reported for chunks sent before the last resend are old news.
        self._round = 0

    def write(self, piece: memoryview) -> int:
        """Buffers the piece, and sends the buffer once it makes a chunk or the window is full."""
        self._read_answers()
        count = min(len(piece), _CHUNK, self._read + WINDOW - self._written - len(self._unsent))
        self._unsent += piece[:count]
        if len(self._unsent) >= _CHUNK or not count:
            self._send()
        return count

    def _send(self) -> None:
        if self._unsent:
            self._unconfirmed.append((self._written, bytes(self._unsent)))
            self._transmit(*self._unconfirmed[-1])
            self._written += len(self._unsent)
            self._unsent.clear()

    def flushed(self) -> bool:
        self._read_answers()
        self._send()
        return self._received == self._written

    def ready(self) -> bool:
        return bool(self._answers)

    def before_sleep(self) -> float:
        if time.monotonic() > self._active_at + _ASK_INTERVAL:
            self.ask()
        return _ASK_INTERVAL

    def ask(self) -> None:
        """Asks where the receiver stands. It answers an empty chunk with a receipt, or with the report of a gap."""
        self._active_at = time.monotonic()
        self._route.send(DATA, self._written, self._round)

    def on_answer(self, kind: int, received: int, second: int) -> None:
        """Queues an answer. `second` is how much has been read for a receipt, and the round of resends for a gap."""
        self._active_at = time.monotonic()
        self.answered = True
        # An answer that says nothing new is no progress, and must not end a wait.
        if kind == GAP or received > self._received or second > self._read:
            self._answers.append((kind, received, second))

    def _read_answers(self) -> None:
        while self._answers:
            kind, received, second = self._answers.popleft()
            self._received = max(self._received, min(received, self._written))
            while self._unconfirmed and self._unconfirmed[0][0] + len(self._unconfirmed[0][1]) <= received:
                self._unconfirmed.popleft()
            if kind == RECEIPT:
                self._read = max(self._read, second)
            elif second == self._round:
                self._round += 1
                for offset, data in self._unconfirmed:
                    self._transmit(offset, data)

    def _transmit(self, offset: int, data: bytes) -> None:
        step = self._route.transport.max_packet_size - HEADER.size
        for start in range(0, len(data), step):
            self._route.send(DATA, offset + start, self._round, data[start : start + step])

    def close(self) -> None:
        self._unconfirmed = collections.deque()


class RelayReceiveLink(ReceiveLink):
    """The receiving end of a relayed link. The event loop adds chunks, and the reader takes them."""

    transport, path, worth_polling = "relay", LinkPath.RELAYED, False

    def __init__(self, route: Route) -> None:
        super().__init__(route.peer)
        self._route = route
        self._chunks: collections.deque[memoryview] = collections.deque()
        self._received = self._read = self._reported = 0

    def on_data(self, offset: int, sent_in_round: int, data: memoryview) -> None:
        if offset > self._received:
            self._route.send(GAP, self._received, sent_in_round)
            return
        fresh = data[self._received - offset :]
        if self._received + len(fresh) > self._read + WINDOW:
            return
        self._received += len(fresh)
        # The receipt goes first, so that it is ahead of the goodbye of a reader that is then done.
        self._send_receipt()
        if fresh:
            self._chunks.append(fresh)

    def ready(self) -> bool:
        return bool(self._chunks)

    def read_into(self, piece: memoryview) -> int:
        if not self._chunks:
            return 0
        chunk = self._chunks.popleft()
        count = min(len(chunk), len(piece))
        piece[:count] = chunk[:count]
        if count < len(chunk):
            self._chunks.appendleft(chunk[count:])
        self._read += count
        if self._read - self._reported >= WINDOW // 4:
            self._send_receipt()
        return count

    def _send_receipt(self) -> None:
        self._reported = self._read
        self._route.send(RECEIPT, self._received, self._read)

    def close(self) -> None:
        self._chunks = collections.deque()
