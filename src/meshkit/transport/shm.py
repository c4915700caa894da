"""Links within a host: a ring buffer in anonymous shared memory, beside a Unix socket.

The socket carries no data. It wakes a sleeper, and its end reveals a death. The memory is no file,
so it needs no room in /dev/shm and cannot be left behind. Data is published by a plain store of
a counter after it, which is sound only where stores keep their order: on x86-64. `portable_shm` serves the others.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import platform
import select
import socket
import sys

from meshkit.transport.link import ALIGN, Link, LinkClosedError, ReceiveLink, SendLink
from meshkit.transport.sockets import drain_wake_bytes, send_wake_byte

STORES_KEEP_ORDER = platform.machine() == "x86_64" and sys.maxsize > 2**32
CAPACITY = 1 << 20
# The most that is copied before the reader is told.
STRIDE = 512 << 10

# Indices of 8-byte words in the header, each on a cache line of its own.
_WRITTEN, _READ, _READER_ASLEEP, _WRITER_ASLEEP = 0, 16, 32, 48
# Where the ring begins, after the header.
DATA = 4096
# For rounding a piece, or a frame with its header, up to a multiple of ALIGN.
_PAD, _FRAME_PAD, _WHOLE = ALIGN - 1, ALIGN + 7, -ALIGN
# The longest sleep, in seconds, whose wake-up may be missed.
SHORT_SLEEP = 0.004
_CLOSE_ON_EXEC = 1


def create_memory(size: int = 0) -> int:
    """Returns the descriptor of new shared memory. The default size is that of a ring."""
    # Python has `os.memfd_create` only if the libc that it was built against did, and conda-forge's did not.
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    memory: int = create(b"meshkit-link", _CLOSE_ON_EXEC) if create else -1
    if memory < 0:
        raise OSError(ctypes.get_errno(), "there is no shared memory to be had")
    try:
        os.ftruncate(memory, size or DATA + CAPACITY)
    except OSError:
        os.close(memory)
        raise
    return memory


class _Ring(Link):
    """What both ends share: the mapping, this end's position, and sleeping until the other end wakes it."""

    transport = "shm"
    _asleep: int  # the index of the word by which this end asks to be woken

    def __init__(self, peer: int, connection: socket.socket, memory: int) -> None:
        super().__init__(peer)
        self._map = mmap.mmap(memory, 0)
        self._bytes = memoryview(self._map)
        self._words = self._bytes.cast("Q")
        self._capacity = len(self._map) - DATA
        # Bytes that this end has moved, ever. Always a multiple of ALIGN.
        self._position = 0
        self._ended = False
        connection.setblocking(False)
        self._socket = connection
        self.descriptor, self.events = connection.fileno(), select.POLLIN

    def before_sleep(self) -> float:
        # A peer's load of this flag can overtake its store of the counter, so the first wake-up
        # after raising the flag may be missed. Later ones cannot.
        was_raised = bool(self._words[self._asleep])
        self._words[self._asleep] = 1
        return math.inf if was_raised else SHORT_SLEEP

    def after_sleep(self) -> None:
        self._ended |= not drain_wake_bytes(self._socket)
        if self.ready():
            self._words[self._asleep] = 0

    def _wake(self, flag: int) -> None:
        self._words[flag] = 0
        send_wake_byte(self._socket)

    def close(self) -> None:
        self._socket.close()
        # The memory is unmapped when the last view of it goes; a thread in mid-call may hold one.
        self._ended = True


class ShmSendLink(_Ring, SendLink):
    _asleep = _WRITER_ASLEEP
    # The position up to which the ring was last known to be free. Saves reading the peer's cache line.
    _free_until = 0

    def ready(self) -> bool:
        return self._words[_READ] + self._capacity > self._position or self._ended

    def write(self, piece: memoryview) -> int:
        words, position = self._words, self._position
        offset = position % self._capacity
        count = min(len(piece), STRIDE, words[_READ] + self._capacity - position, self._capacity - offset)
        if count <= 0:
            if self._ended:
                raise LinkClosedError
            return 0
        offset += DATA
        self._bytes[offset : offset + count] = piece[:count]
        words[_WRITTEN] = self._position = position + (count + _PAD & _WHOLE)
        if words[_READER_ASLEEP]:
            self._wake(_READER_ASLEEP)
        return count

    def put(self, body: bytes) -> bool:
        words, position, size = self._words, self._position, len(body)
        end = position + (size + _FRAME_PAD & _WHOLE)
        offset = position % self._capacity
        if end > self._free_until:
            self._free_until = min(words[_READ], position - offset) + self._capacity
            if end > self._free_until:
                return False
        offset += DATA + 8
        words[(offset >> 3) - 1] = size
        self._map[offset : offset + size] = body
        words[_WRITTEN] = self._position = end
        if words[_READER_ASLEEP]:
            self._wake(_READER_ASLEEP)
        return True


class ShmReceiveLink(_Ring, ReceiveLink):
    _asleep = _READER_ASLEEP

    def ready(self) -> bool:
        return self._words[_WRITTEN] > self._position or self._ended

    def peek(self, size: int) -> memoryview | None:
        offset = self._position % self._capacity
        count = min(size, self._words[_WRITTEN] - self._position, self._capacity - offset)
        if count <= 0:
            if self._ended:
                raise LinkClosedError
            return None
        return self._bytes[DATA + offset : DATA + offset + count]

    def advance(self, count: int) -> None:
        words = self._words
        words[_READ] = self._position = self._position + (count + _PAD & _WHOLE)
        if words[_WRITER_ASLEEP]:
            self._wake(_WRITER_ASLEEP)

    def read_into(self, piece: memoryview) -> int:
        arrived = self.peek(min(len(piece), STRIDE))
        if arrived is None:
            return 0
        count = len(arrived)
        piece[:count] = arrived
        self.advance(count)
        return count

    def take(self, spins: int) -> bytes | None:
        words, position = self._words, self._position
        while words[_WRITTEN] == position:
            if not spins:
                return None
            spins -= 1
        offset = position % self._capacity + DATA + 8
        size = words[(offset >> 3) - 1]
        end = position + (size + _FRAME_PAD & _WHOLE)
        if end > words[_WRITTEN] or offset + size > DATA + self._capacity or not size:  # still on its way, or wrapped
            return None
        body = self._map[offset : offset + size]
        words[_READ] = self._position = end
        if words[_WRITER_ASLEEP]:
            self._wake(_WRITER_ASLEEP)
        return body
