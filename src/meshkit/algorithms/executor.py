"""Runs schedules: moves their pieces over the links, to and from any number of peers at once."""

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
_UNOPENED, _AS_IT_IS = LinkPath.UNOPENED, contextlib.nullcontext()
_NO_PIECES: Iterator[memoryview] = iter(())


def garbled(peer: int, what: str) -> PeerLostError:
    return PeerLostError(f"rank {peer} broke the protocol: {what}. Do all ranks run the same meshkit?", [peer])


def await_verdict(member: int) -> Steps[NoReturn]:
    """A link has ended. Its peer may be a victim too, so it is for the watchdog to name the cause."""
    closed = (Until(bool, member, LinkPath.CLOSED),)
    while True:
        yield closed


class _Sender:
    """Sends its own pieces, and then those that it is given to forward. A `prefix` goes ahead of the first."""

    __slots__ = ("_channel", "_own", "forwarded", "link", "peer", "piece", "prefix")

    def __init__(self, channel: Channel, peer: int, pieces: Iterator[memoryview], prefix: bytes = b"") -> None:
        self.peer, self._channel, self._own, self.prefix = peer, channel, pieces, prefix
        self.forwarded: list[memoryview] = []
        self.piece: memoryview | None = None
        # Also without a piece to send, what was written before must be flushed.
        self.link = channel.senders.get(peer)

    def move(self) -> int:
        piece = self.piece or next(self._own, None) or (self.forwarded.pop(0) if self.forwarded else None)
        if piece is None:
            return 0
        if (link := self.link) is None or link.path is _UNOPENED:
            self.link = link = self._channel.sender(self.peer)
        if self.prefix:
            self.prefix = self.prefix[link.write(memoryview(self.prefix)) :]
        count = 0 if self.prefix else link.write(piece)
        self.piece = None if count == len(piece) else piece[count:]
        return count


class _Receiver:
    """Expects a `prefix` ahead of its first piece."""

    __slots__ = ("_channel", "_filled", "_pieces", "_senders", "link", "peer", "piece", "prefix")

    def __init__(
        self, channel: Channel, peer: int, pieces: Iterator[Piece], senders: Mapping[int, _Sender], prefix: bytes = b""
    ) -> None:
        self.peer, self._channel, self._pieces, self._senders, self.prefix = peer, channel, pieces, senders, prefix
        self.piece, self._filled = next(pieces, None), 0
        self.link = channel.receivers.get(peer)

    def move(self) -> int:
        if self.piece is None:
            return 0
        if (link := self.link) is None or link.path is _UNOPENED:
            self.link = link = self._channel.receiver(self.peer)
        if self.prefix:
            if (arrived := link.peek(ALIGN)) is None:
                return 0
            if arrived.tobytes() != self.prefix:
                raise garbled(self.peer, f"what it sent is not the data of call {_CALL_NUMBER.unpack(self.prefix)[1]}")
            link.advance(ALIGN)
            self.prefix = b""
        (memory, operands, forward), filled = self.piece, self._filled
        if operands is None:
            count = link.read_into(memory[filled:] if filled else memory)
        else:
            count = _reduce(link, operands, filled, len(memory))
        self._filled += count
        if self._filled == len(memory):
            self.piece, self._filled = next(self._pieces, None), 0
            for peer in forward:
                self._senders[peer].forwarded.append(memory)
        return count


def _reduce(link: ReceiveLink, operands: Operands, filled: int, size: int) -> int:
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
    """No piece is empty.

    An iterator of pieces is advanced only when its last is done, and an incoming one before that is forwarded.
    So a generator may reuse memory, or finish a piece off, after each `yield`.
    """
    scope = call.scope
    if scope.settings.progress and not call.meter:
        call.meter = ProgressMeter(call)
    state, meter = scope.state, call.meter
    flows: tuple[_Sender | _Receiver, ...] = (*senders, *receivers)
    try:
        while not (state.error and (refusal := state.refusal())):
            moved = 0
            for flow in flows:
                moved += flow.move()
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
    yield from await_verdict(scope.channel.members[flow.peer])


def transfer(
    call: Call, target: int | None, rest: list[memoryview], source: int | None, pieces: Iterator[Piece]
) -> Steps[None]:
    """For frames, which have no number ahead of them. Either end may be None."""
    channel = call.scope.channel
    senders = [] if target is None else [_Sender(channel, target, iter(rest))]
    return _progress(call, senders, [] if source is None else [_Receiver(channel, source, pieces, {})], may_poll=False)


class Executor:
    """Moves one call's bulk data."""

    def __init__(self, call: Call) -> None:
        self._call = call
        # By peer, where it is no longer all of the call's number: what is still to be sent of that, or to arrive.
        self._unsent: dict[int, bytes] = {}
        self._unseen: dict[int, bytes] = {}

    def meet(self, shared_slots: SharedSlots, moved: int) -> Steps[None]:
        """Returns once all ranks have come as far. This one has moved so many bytes since they last met."""
        call, scope = self._call, self._call.scope
        if call.inline and interrupts.handler_may_call():
            yield ()
        if call.scope.settings.progress:
            call.meter = call.meter or ProgressMeter(call)
            call.meter(moved)
        outcome = shared_slots.meet(call.number, scope.policy.spins if call.inline else 0)
        while type(outcome) is not bool:
            if outcome.has_ended:
                yield from await_verdict(outcome.peer)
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
        """The functions give the pieces for a round's steps with one peer."""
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
            with _AS_IT_IS if call.inline else short_switch_interval():
                yield from _progress(call, senders.values(), receivers, may_poll=True)
            for sender in senders.values():
                unsent[sender.peer] = sender.prefix
            for receiver in receivers:
                unseen[receiver.peer] = receiver.prefix
