"""Runs schedules: moves their pieces over the links, to and from any number of peers at once."""

from __future__ import annotations

import collections
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from meshkit.algorithms.schedules import Receive, Reduce, Schedule, Send
from meshkit.core.call import Call, Steps
from meshkit.errors import PeerLostError
from meshkit.observing import Progress
from meshkit.transport.channel import Channel
from meshkit.transport.link import ALIGN, LinkClosedError, Path, ReceiveLink, Until, Waitable
from meshkit.values.memory import Array

# A reduction computes `ufunc(mine, arrived, out=out)` straight from the link.
Reduction = tuple[Callable[..., Any], Array, Array]
# A piece to receive: its memory, which for a reduction is that of `out`, and the peers to forward it to.
Piece = tuple[memoryview, Reduction | None, Sequence[int]]

# Goes ahead of a call's bulk data on each link, so that no rank can take another call's bytes for its own.
_CALL_NUMBER = struct.Struct(f"<4sQ{ALIGN - 12}x")


def garbled(peer: int, what: str) -> PeerLostError:
    return PeerLostError(f"rank {peer} broke the protocol: {what}. Do all ranks run the same meshkit?", [peer])


def await_verdict(channel: Channel, peer: int) -> Steps[NoReturn]:
    """The link has ended. Its peer may be a victim too, so it is for the watchdog to name the cause."""
    closed = (Until(bool, channel.members[peer], Path.CLOSED),)
    while True:
        yield closed


class _Sender:
    """Sends its own pieces, and then those that it is given to forward."""

    def __init__(self, channel: Channel, peer: int, pieces: Iterable[memoryview], prefix: bytes) -> None:
        self.peer, self._channel, self._own, self.prefix = peer, channel, iter(pieces), prefix
        self.forwarded: collections.deque[memoryview] = collections.deque()
        self.piece: memoryview | None = None
        # Also without a piece to send, what was written before must be flushed.
        self.link = channel.senders.get(peer)

    def move(self) -> int:
        piece = self.piece or next(self._own, None) or (self.forwarded.popleft() if self.forwarded else None)
        if piece is None:
            return 0
        self.link = link = self._channel.senders.get(self.peer) or self._channel.sender(self.peer)
        if self.prefix:
            self.prefix = self.prefix[link.write(memoryview(self.prefix)) :]
        count = 0 if self.prefix else link.write(piece)
        self.piece = None if count == len(piece) else piece[count:]
        return count


class _Receiver:
    def __init__(self, channel: Channel, peer: int, pieces: Iterable[Piece], senders: Mapping[int, _Sender]) -> None:
        self.peer, self._channel, self._pieces, self._senders = peer, channel, iter(pieces), senders
        self.piece, self._filled = next(self._pieces, None), 0
        self.link: ReceiveLink | None = None

    def move(self) -> int:
        if self.piece is None:
            return 0
        self.link = link = self._channel.receivers.get(self.peer) or self._channel.receiver(self.peer)
        (memory, reduction, forward), filled = self.piece, self._filled
        if reduction is None:
            count = link.read_into(memory[filled:] if filled else memory)
        else:
            count = _reduce(link, reduction, filled, len(memory))
        self._filled += count
        if self._filled == len(memory):
            self.piece, self._filled = next(self._pieces, None), 0
            for peer in forward:
                self._senders[peer].forwarded.append(memory)
        return count


def _reduce(link: ReceiveLink, reduction: Reduction, filled: int, size: int) -> int:
    arrived = link.peek(size - filled)
    if arrived is None:
        return 0
    ufunc, mine, out = reduction
    count = len(arrived)
    if count != size:
        part = slice(filled // out.itemsize, (filled + count) // out.itemsize)
        mine, out = mine[part], out[part]
    with np.errstate(all="ignore"):  # a rank set to raise on overflow would leave the others in mid-call
        ufunc(mine, np.frombuffer(arrived, out.dtype), out=out)
    link.advance(count)
    return count


def transfer(
    call: Call,
    outgoing: Mapping[int, Iterable[memoryview]],
    incoming: Mapping[int, Iterable[Piece]],
    prefixes: dict[int, bytes] | None = None,
) -> Steps[None]:
    """No piece is empty. A peer that is forwarded to must be in `outgoing`. Its prefix goes ahead of its first piece.

    An iterable is advanced only when its last piece is done, and an incoming one before that piece is
    forwarded. So a generator may reuse memory, or finish a piece off, after each `yield`.
    """
    if call.scope.settings.progress and not call.meter:
        call.meter = Progress(call)
    channel, state, meter = call.scope.channel, call.scope.queue.state, call.meter
    prefixes = {} if prefixes is None else prefixes
    senders = {peer: _Sender(channel, peer, pieces, prefixes.get(peer, b"")) for peer, pieces in outgoing.items()}
    receivers = [_Receiver(channel, peer, pieces, senders) for peer, pieces in incoming.items()]
    flows: list[_Sender | _Receiver] = [*senders.values(), *receivers]
    while flows:
        if state.error and (refusal := state.refusal()):
            raise refusal
        moved = 0
        try:
            for flow in flows:
                moved += flow.move()
        except LinkClosedError:
            break
        if not moved:
            awaited: list[Waitable] = [r.link for r in receivers if r.link and r.piece]
            awaited += [s.link for s in senders.values() if s.link and (s.piece or not s.link.flushed())]
            if not awaited:
                prefixes.update({peer: sender.prefix for peer, sender in senders.items()})
                return
            yield awaited
        elif meter:
            meter(moved)
    if flows:
        yield from await_verdict(channel, flow.peer)


class Executor:
    """Moves one call's bulk data."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._number = _CALL_NUMBER.pack(b"bulk", call.number)
        # By peer: what is still to be sent of the number; and whose has been checked.
        self._prefixes: dict[int, bytes] = {}
        self._checked: set[int] = set()
        self._has_begun = False

    def run(
        self,
        schedule: Schedule,
        outgoing: Callable[[Send], Iterable[memoryview]],
        incoming: Callable[[Any], Iterable[Piece]],
        copy: Callable[[range], None] = lambda chunks: None,
    ) -> Steps[None]:
        """The functions give the memory of a step. Each is called only when the step's turn on its link has come."""
        if not self._has_begun:
            self._has_begun = True
            yield ()
        for sends, receives, copies in schedule:
            for chunks in copies:
                copy(chunks)
            targets: dict[int, list[Send]] = {}
            sources: dict[int, list[Receive | Reduce]] = {}
            for send in sends:
                targets.setdefault(send.peer, []).append(send)
            for receive in receives:
                sources.setdefault(receive.peer, []).append(receive)
                for peer in receive.forward:
                    targets.setdefault(peer, [])
            for peer in targets:
                self._prefixes.setdefault(peer, self._number)
            yield from transfer(
                self._call,
                {peer: itertools.chain.from_iterable(map(outgoing, steps)) for peer, steps in targets.items()},
                {
                    peer: self._after_number(peer, itertools.chain.from_iterable(map(incoming, steps)))
                    for peer, steps in sources.items()
                },
                self._prefixes,
            )

    def _after_number(self, peer: int, pieces: Iterator[Piece]) -> Iterator[Piece]:
        if peer not in self._checked and (first := next(pieces, None)):
            self._checked.add(peer)
            number = bytearray(ALIGN)
            yield memoryview(number), None, ()
            if number != self._number:
                raise garbled(peer, f"what it sent is not the data of call {self._call.number}")
            yield first
        yield from pieces
