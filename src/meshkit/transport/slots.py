"""Shared slots: each rank of a group on one host has two in shared memory, which it fills in turn and all others read.

Together they carry a round among all ranks in one step, and their data can be reduced where it lies.
A rank posts round n + 2 only after all have posted n + 1, and so have done with n. That is why two slots suffice.
As with the ring, a socket for each pair wakes a sleeper and reveals a death, and stores must keep their order.

Between cores that share no cache, a store to memory that another core has read is up to five times slower than one to
memory that this core has just read. So two ranks swap their slots after each use, and large sums go back in the
memory that their parts came in.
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
WINDOW = 2 << 20
# Round n uses the same memory as round n + PHASES.
PHASES = 4
_PAGE = 4096
# A header is the round's stamp, its key and a length. Small data shares its cache line.
_HEADER = 32
_SIZE = _PAGE + 2 * (_PAGE + CAPACITY) + WINDOW


class RankSlots:
    """One rank's shared memory: two slots with their headers, and a window."""

    def __init__(self, memory: int) -> None:
        whole = memoryview(mmap.mmap(memory, _SIZE))
        starts = (_PAGE, 2 * _PAGE + CAPACITY)
        # Raised by any reader that is about to sleep.
        self.has_sleeper = whole[:8].cast("Q")
        self.headers = [whole[start : start + _HEADER].cast("Q") for start in starts]
        self.data = [whole[start + _HEADER : start + _HEADER + CAPACITY] for start in starts]
        # For reductions that are too large for a slot.
        self.window = whole[-WINDOW:]


class OwnSlots(RankSlots):
    """This rank's shared memory, with the descriptor that it hands to each peer."""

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
    """A link that carries no pieces. It has passed on a rank's memory, wakes a sleeper, and reveals a death."""

    transport = "shm"

    def __init__(self, peer: int, connection: socket.socket, slots: RankSlots) -> None:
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
        super().__init__(peer, connection, RankSlots(memory))
        self.descriptor = connection.fileno()
        # The round that is waited for, and where the peer will post it.
        self.awaited = self._slept_for = 0
        self.header = self.slots.headers[0]

    def ready(self) -> bool:
        return self.header[0] == self.awaited or self.has_ended

    def before_sleep(self) -> float:
        # As on the ring, the first wake-up after raising the flag may be missed.
        is_first = self._slept_for != self.awaited or not self.slots.has_sleeper[0]
        self._slept_for, self.slots.has_sleeper[0] = self.awaited, 1
        return shm.SHORT_SLEEP if is_first else math.inf

    def after_sleep(self) -> None:
        self.has_ended |= not drain_wake_bytes(self._socket)


class SharedSlots:
    """The slots of all ranks of a group. Only the thread that has the group's turn may use them."""

    def __init__(self, rank: int, senders: Sequence[SlotSendLink], receivers: Mapping[int, SlotReceiveLink]) -> None:
        own = senders[0].slots
        slots = [own if other == rank else receivers[other].slots for other in range(len(receivers) + 1)]
        swapped = slots[::-1] if len(slots) == 2 else slots
        phases = [(slots, 0), (slots, 1), (swapped, 0), (swapped, 1)]
        self._senders, self._has_sleeper = senders, own.has_sleeper
        # By phase, and then by rank.
        self._headers = [[each.headers[side] for each in order] for order, side in phases]
        self.data = [[each.data[side] for each in order] for order, side in phases]
        # By phase: this rank's header, and each peer's with the link to wait on.
        self._views = [(row[rank], [(row[other], receivers[other]) for other in receivers]) for row in self._headers]
        self.rank, self.windows = rank, [each.window for each in slots]
        # The last round that this rank has posted.
        self.stamp = 0

    def meet(self, key: int, spins: int, posts: bool = True) -> bool | SlotReceiveLink:
        """Publishes what has been put into the next slot, unless this is a further look at the last round.

        Returns whether all have posted the same key; or the link to a rank that has not posted yet.
        """
        stamp = self.stamp = self.stamp + posts
        own, others = self._views[stamp % PHASES]
        if posts:
            own[1] = key
            own[0] = stamp
            if self._has_sleeper[0]:
                self._has_sleeper[0] = 0
                for sender in self._senders:
                    sender.wake()
        is_agreed = True
        for header, link in others:
            while header[0] != stamp:
                if not spins:
                    link.awaited, link.header = stamp, header
                    return link
                spins -= 1
            if header[1] != key:
                is_agreed = False
        return is_agreed

    def put_entry(self, entry: bytes) -> None:
        """Writes into this rank's next slot, for `meet` to publish."""
        phase = (self.stamp + 1) % PHASES
        self.data[phase][self.rank][: len(entry)] = entry
        self._headers[phase][self.rank][2] = len(entry)

    def entries(self) -> list[memoryview]:
        """Returns all ranks' entries of the last round, in rank order. They are valid until the next is posted."""
        phase = self.stamp % PHASES
        return [data[: header[2]] for data, header in zip(self.data[phase], self._headers[phase], strict=True)]
