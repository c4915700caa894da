"""Runs schedules: moves their pieces over the links, to and from any number of peers at once.

A round has a `_Sender` for each peer that it sends to, and a `_Receiver` for each that it receives from. One loop asks
each in turn to move what it can without blocking, and yields the links to wait for when none could. So no order of
sends and receives can deadlock, and nothing here sleeps or knows of deadlines.

A link that ends raises nothing here. The call waits instead, until the client's watchdog aborts it with the cause.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from meshkit.algorithms.schedules import Schedule, Send
from meshkit.core.call import Call, Steps
from meshkit.core.instrumentation import ProgressMeter
from meshkit.errors import PeerLostError
from meshkit.process import interrupts
from meshkit.process.gil import short_switch_interval
from meshkit.transport.channel import Channel
from meshkit.transport.link import ALIGN, LinkClosedError, LinkPath, ReceiveLink, Until, Waitable
from meshkit.transport.slots import SharedSlots
from meshkit.values.memory import Array

# A reduce step computes `ufunc(mine, arrived, out=out)` straight from the link.
Operands = tuple[Callable[..., Any], Array, Array]
# A piece to receive: its memory, which for a reduce step is that of `out`, and the peers to forward it to.
Piece = tuple[memoryview, Operands | None, Sequence[int]]

# Goes ahead of a call's bulk data on each link, so that no rank can take another call's bytes for its own.
_CALL_NUMBER = struct.Struct(f"<4sQ{ALIGN - 12}x")
_UNOPENED = LinkPath.UNOPENED
_NO_CHANGE = contextlib.nullcontext()
_NO_PIECES: Iterator[memoryview] = iter(())


def protocol_error(peer: int, what: str) -> PeerLostError:
    """Returns the error for bytes that no rank of this release would send."""
    return PeerLostError(f"rank {peer} broke the protocol: {what}. Do all ranks run the same meshkit?", [peer])


def await_abort(member: int) -> Steps[NoReturn]:
    """Waits for the watchdog to abort a call whose link has ended. The peer may be a victim too, and not the cause."""
    closed = (Until(bool, member, LinkPath.CLOSED),)
    while True:
        yield closed


class _Sender:
    """Sends its own pieces, and then those that it is given to forward. A `prefix` goes ahead of the first."""

    __slots__ = ("_channel", "_own", "forwarded", "link", "peer", "piece", "prefix")

    def __init__(self, channel: Channel, peer: int, pieces: Iterator[memoryview], prefix: bytes = b"") -> None:
        self.peer = peer
        self.prefix = prefix
        self._channel = channel
        self._own = pieces
        self.forwarded: list[memoryview] = []
        self.piece: memoryview | None = None
        # Also without a piece to send, what was written before must be flushed.
        self.link = channel.senders.get(peer)

    def move(self) -> int:
        """Sends what the link takes now, and returns that number of bytes."""
        piece = self.piece or next(self._own, None)
        if piece is None:
            if not self.forwarded:
                return 0
            piece = self.forwarded.pop(0)
        link = self.link
        if link is None or link.path is _UNOPENED:
            link = self.link = self._channel.sender(self.peer)
        if self.prefix:
            self.prefix = self.prefix[link.write(memoryview(self.prefix)) :]
        count = 0 if self.prefix else link.write(piece)
        self.piece = None if count == len(piece) else piece[count:]
        return count


class _Receiver:
    """Receives pieces from one peer, and hands on those to be forwarded. It expects a `prefix` ahead of the first."""

    __slots__ = ("_channel", "_filled", "_pieces", "_senders", "link", "peer", "piece", "prefix")

    def __init__(
        self, channel: Channel, peer: int, pieces: Iterator[Piece], senders: Mapping[int, _Sender], prefix: bytes = b""
    ) -> None:
        self.peer = peer
        self.prefix = prefix
        self._channel = channel
        self._pieces = pieces
        self._senders = senders
        self.piece = next(pieces, None)
        self._filled = 0
        self.link = channel.receivers.get(peer)

    def move(self) -> int:
        """Receives what has arrived of the present piece, and returns that number of bytes."""
        if self.piece is None:
            return 0
        link = self.link
        if link is None or link.path is _UNOPENED:
            link = self.link = self._channel.receiver(self.peer)
        if self.prefix:
            arrived = link.peek(ALIGN)
            if arrived is None:
                return 0
            if arrived.tobytes() != self.prefix:
                _, number = _CALL_NUMBER.unpack(self.prefix)
                raise protocol_error(self.peer, f"what it sent is not the data of call {number}")
            link.advance(ALIGN)
            self.prefix = b""
        memory, operands, forward = self.piece
        filled = self._filled
        if operands is None:
            count = link.read_into(memory[filled:] if filled else memory)
        else:
            count = _reduce(link, operands, filled, len(memory))
        self._filled += count
        if self._filled == len(memory):
            self.piece = next(self._pieces, None)
            self._filled = 0
            for peer in forward:
                self._senders[peer].forwarded.append(memory)
        return count


def _reduce(link: ReceiveLink, operands: Operands, filled: int, size: int) -> int:
    """Combines what has arrived of a piece with this rank's part, and returns that number of bytes."""
    arrived = link.peek(size - filled)
    if arrived is None:
        return 0
    ufunc, mine, out = operands
    count = len(arrived)
    if count != size:
        part = slice(filled // out.itemsize, (filled + count) // out.itemsize)
        mine, out = mine[part], out[part]
    ufunc(mine, np.frombuffer(arrived, out.dtype), out=out)
    link.advance(count)
    return count


def _progress(call: Call, senders: Collection[_Sender], receivers: list[_Receiver], may_poll: bool) -> Steps[None]:
    """Moves all the pieces of one round, of which none may be empty.

    An iterator of pieces is advanced only when its last is done, and an incoming one before that is forwarded.
    So a generator may reuse memory, or finish a piece off, after each `yield`.
    """
    scope = call.scope
    if scope.settings.progress and not call.meter:
        call.meter = ProgressMeter(call)
    state, meter = scope.state, call.meter
    ends: tuple[_Sender | _Receiver, ...] = (*senders, *receivers)
    try:
        while not (state.error and (refusal := state.refusal())):
            moved = 0
            for end in ends:
                moved += end.move()
            if moved:
                if meter:
                    meter(moved)
                continue
            awaited: list[Waitable] = []
            for receiver in receivers:
                if receiver.piece and receiver.link:
                    awaited.append(receiver.link)
            for sender in senders:
                if sender.link and (sender.piece or not sender.link.flushed()):
                    awaited.append(sender.link)
            if not awaited:
                return
            if not (may_poll and call.inline and scope.policy.poll(awaited)):
                yield awaited
        raise refusal
    except LinkClosedError:
        pass
    yield from await_abort(scope.channel.members[end.peer])


def transfer(
    call: Call, target: int | None, rest: list[memoryview], source: int | None, pieces: Iterator[Piece]
) -> Steps[None]:
    """Sends the rest of a frame, and receives one. Frames have no prefix, and either peer may be None."""
    channel = call.scope.channel
    senders = [] if target is None else [_Sender(channel, target, iter(rest))]
    receivers = [] if source is None else [_Receiver(channel, source, pieces, {})]
    return _progress(call, senders, receivers, may_poll=False)


class Executor:
    """Moves one call's bulk data."""

    def __init__(self, call: Call) -> None:
        self._call = call
        # For each peer that an earlier round had: what is still to be sent of the prefix, and to arrive of it.
        self._unsent: dict[int, bytes] = {}
        self._unseen: dict[int, bytes] = {}

    def sharing_the_gil(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which to move bulk data, so that a busy script cannot starve a worker's call."""
        return _NO_CHANGE if self._call.inline else short_switch_interval()

    def meet(self, shared_slots: SharedSlots, moved: int) -> Steps[None]:
        """Waits at a barrier in the shared slots. `moved` is the bytes since the last one, for the progress meter."""
        call, scope = self._call, self._call.scope
        if call.inline and interrupts.handler_may_call():
            yield ()
        if call.scope.settings.progress:
            call.meter = call.meter or ProgressMeter(call)
            call.meter(moved)
        outcome = shared_slots.meet(call.number, scope.policy.spins if call.inline else 0)
        while type(outcome) is not bool:
            if outcome.has_ended:
                yield from await_abort(outcome.peer)
            if not (call.inline and scope.policy.poll((outcome,))):
                yield (outcome,)
            outcome = shared_slots.meet(call.number, 0, posts=False)
        if refusal := scope.state.error and scope.state.refusal():
            raise refusal
        if not outcome:
            raise PeerLostError(f"a rank broke the protocol in call {call.number}. Do all ranks run the same meshkit?")

    def run(
        self,
        schedule: Schedule,
        outgoing: Callable[[list[Send]], Iterator[memoryview]],
        incoming: Callable[[list[Any]], Iterator[Piece]],
        copy: Callable[[range], None] = lambda chunks: None,
    ) -> Steps[None]:
        """Runs a schedule. `outgoing` and `incoming` give the pieces for a round's steps with one peer."""
        call, unsent, unseen = self._call, self._unsent, self._unseen
        # While bulk data moves, a handler's own call can follow it only if another thread moves it.
        if not (unsent or unseen) and call.inline and interrupts.handler_may_call():
            yield ()
        channel, number = call.scope.channel, _CALL_NUMBER.pack(b"bulk", call.number)
        for round_ in schedule:
            for chunks in round_.copies:
                copy(chunks)
            senders, receivers = {}, []
            for peer, sends in round_.targets.items():
                senders[peer] = _Sender(
                    channel, peer, outgoing(sends) if sends else _NO_PIECES, unsent.get(peer, number)
                )
            for peer, steps in round_.sources.items():
                receivers.append(_Receiver(channel, peer, incoming(steps), senders, unseen.get(peer, number)))
            with self.sharing_the_gil():
                yield from _progress(call, senders.values(), receivers, may_poll=True)
            for sender in senders.values():
                unsent[sender.peer] = sender.prefix
            for receiver in receivers:
                unseen[receiver.peer] = receiver.prefix
