"""Same host: each rank of a group has two slots in shared memory, which it fills in turn and all the others read.

A *board* is all of them. It carries a round among all ranks in one step, and its data can be reduced where it lies.
A rank posts round n + 2 only after all have posted n + 1, and so have done with n. That is why two slots suffice.
As with the ring, a socket for each pair wakes a sleeper and reveals a death, and stores must keep their order.
"""

from __future__ import annotations

import math
import mmap
import os
import select
import socket
from collections.abc import Mapping, Sequence

from meshkit.transport import shm
from meshkit.transport.link import Link, ReceiveLink, SendLink
from meshkit.transport.sockets import drain_wake_bytes, send_wake_byte

CAPACITY = 1 << 20
_PAGE = 4096
# A header is the round's stamp, its key and a length. Small data shares its cache line.
_HEADER = 32
_SIZE = _PAGE + 2 * (_PAGE + CAPACITY)


class Slots:
    """One rank's."""

    def __init__(self, memory: int) -> None:
        whole = memoryview(mmap.mmap(memory, _SIZE))
        starts = (_PAGE, 2 * _PAGE + CAPACITY)
        # Raised by any reader that is about to sleep.
        self.has_sleeper = whole[:8].cast("Q")
        self.headers = [whole[start : start + _HEADER].cast("Q") for start in starts]
        self.data = [whole[start + _HEADER : start + _HEADER + CAPACITY] for start in starts]


class OwnSlots(Slots):
    """It keeps the descriptor, to hand to each peer."""

    def __init__(self) -> None:
        self.memory = shm.create_memory(_SIZE)
        try:
            super().__init__(self.memory)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        os.close(self.memory)


class _SlotLink(Link):
    """It carries no pieces."""

    transport = "shm"

    def __init__(self, peer: int, connection: socket.socket, slots: Slots) -> None:
        super().__init__(peer)
        connection.setblocking(False)
        self.slots, self.has_ended, self._socket = slots, False, connection

    def write(self, piece: memoryview) -> int:
        raise NotImplementedError

    read_into = write

    def close(self) -> None:
        self._socket.close()
        self.has_ended = True


class SlotSendLink(_SlotLink, SendLink):
    def ready(self) -> bool:
        return True

    def wake(self) -> None:
        send_wake_byte(self._socket)


class SlotReceiveLink(_SlotLink, ReceiveLink):
    events = select.POLLIN

    def __init__(self, peer: int, connection: socket.socket, memory: int) -> None:
        super().__init__(peer, connection, Slots(memory))
        self.descriptor = connection.fileno()
        self.awaited = self._slept_for = 0

    def ready(self) -> bool:
        return self.slots.headers[self.awaited & 1][0] == self.awaited or self.has_ended

    def before_sleep(self) -> float:
        # As on the ring, the first wake-up after raising the flag may be missed.
        is_first = self._slept_for != self.awaited or not self.slots.has_sleeper[0]
        self._slept_for, self.slots.has_sleeper[0] = self.awaited, 1
        return shm.SHORT_SLEEP if is_first else math.inf

    def after_sleep(self) -> None:
        self.has_ended |= not drain_wake_bytes(self._socket)


class Board:
    """For the thread that has the group's turn. Round n uses the slots of side n % 2."""

    def __init__(self, rank: int, senders: Sequence[SlotSendLink], receivers: Mapping[int, SlotReceiveLink]) -> None:
        own = senders[0].slots
        self._senders, self._headers, self._has_sleeper = senders, own.headers, own.has_sleeper
        self._others = [[(link.slots.headers[side], link) for link in receivers.values()] for side in (0, 1)]
        self.rank = rank
        self.slots = [own if other == rank else receivers[other].slots for other in range(len(receivers) + 1)]
        # The last round that this rank has posted.
        self.stamp = 0

    def post(self, key: int) -> None:
        """Publishes what has been put into the next slot."""
        stamp = self.stamp = self.stamp + 1
        header = self._headers[stamp & 1]
        header[1] = key
        header[0] = stamp
        if self._has_sleeper[0]:
            self._has_sleeper[0] = 0
            for link in self._senders:
                link.wake()

    def collect(self, key: int, spins: int) -> bool | SlotReceiveLink:
        """Whether all have posted the same key; or the link to a rank that has not posted yet."""
        stamp, is_agreed = self.stamp, True
        for header, link in self._others[stamp & 1]:
            while header[0] != stamp:
                if not spins:
                    link.awaited = stamp
                    return link
                spins -= 1
            if header[1] != key:
                is_agreed = False
        return is_agreed

    def put_entry(self, entry: bytes) -> None:
        own, side = self.slots[self.rank], self.stamp + 1 & 1
        own.data[side][: len(entry)] = entry
        own.headers[side][2] = len(entry)

    def entries(self) -> list[memoryview]:
        """In rank order. They are good until the next round but one."""
        side = self.stamp & 1
        return [slots.data[side][: slots.headers[side][2]] for slots in self.slots]
