"""`send` and `recv`: messages that are matched by source and tag, in order, on links apart from the collectives'.

There is no opening round. A message is a frame with its tag and its envelope, and then the rest of the value. A sender
whose value cannot be encoded sends the reason instead, so that the receiver raises and does not wait.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

from meshkit.algorithms.executor import protocol_error
from meshkit.algorithms.frames import exchange
from meshkit.algorithms.schedules import Receive, Round, Send
from meshkit.collectives.from_gpu import staged
from meshkit.collectives.opening import error_from, report_of
from meshkit.collectives.payloads import (
    Incoming,
    Outgoing,
    copy_of,
    envelope_frame,
    frame_limit,
    move_rest,
    read_envelope_frame,
)
from meshkit.core.call import RECEIVE, Call, Steps
from meshkit.errors import ConfigError, MeshError, PayloadError, PeerLostError
from meshkit.process import interrupts
from meshkit.text import describe_call, describe_exception
from meshkit.transport.link import LinkPath, Until, Waitable
from meshkit.values.graphs import as_handed_over
from meshkit.values.staging import staged_now

# A message is a schedule's only chunk.
_WHOLE = range(1)
# It yields what it waits for, and None after each message.
_Reader = Generator[Sequence[Waitable] | None, None, None]
# A value, and the report of its sender's failure if it only stands in for one.
_Arrival = tuple[Incoming, Any]


class OutgoingMessage(NamedTuple):
    """A value that is ready to be sent, or the reason why it is not."""

    payload: Outgoing
    failure: Exception | None = None


class Mailbox:
    """Sends a group's messages, and holds those that have arrived until they are received.

    Whoever has the group's turn reads from it. Any thread may post this rank's messages to itself.
    `on_arrival(sequence, tag)` is told of each message.
    """

    def __init__(self, on_arrival: Callable[[int, str], None]) -> None:
        self._on_arrival = on_arrival
        # The messages that are off their links, by source and tag.
        self._arrived: dict[tuple[int, str], collections.deque[_Arrival]] = {}
        # Those from this rank to itself, with their tags.
        self._own: list[tuple[str, Incoming]] = []
        # By source. A reader belongs to no receive, so that one can time out, or be for another tag, without harm.
        self._readers: dict[int, tuple[Call, _Reader]] = {}

    def close(self) -> None:
        """Lets go of the links."""
        self._readers = {}

    # ---- Sending ----

    def seal(self, call: Call, value: Any) -> OutgoingMessage:
        """Encodes the value now, but does not copy its large arrays. One for this rank itself has then arrived."""
        try:
            payload = staged_now(Outgoing, call, value, call.scope.tuning.inline)
        except Exception as error:
            return _unsendable(call, error)
        if call.peers[0] == call.topology.rank:
            self._own.append((call.tag, copy_of(call, payload, as_handed_over)))
            self._on_arrival(call.sequence, call.tag)
        return OutgoingMessage(payload)

    def send(self, call: Call, value: Any) -> Steps[None]:
        """Sends a value, or a message that has been sealed."""
        (target,) = call.peers
        if type(value) is OutgoingMessage:
            payload, failure = value
        elif target == call.topology.rank:
            payload, failure = self.seal(call, value)
        else:
            try:
                payload = yield from staged(call, Outgoing, call, value, call.scope.tuning.inline)
                failure = None
            except Exception as error:
                payload, failure = _unsendable(call, error)
        if target != call.topology.rank:
            while not call.try_open():
                yield ()
            label = (call.tag, report_of(failure) if failure else None)
            sending = exchange(call, target, envelope_frame(call, label, payload), None, 0)
            if not isinstance(sending, bytes):
                yield from sending
            if payload.has_rest:
                yield from move_rest(call, (Round((Send(target, _WHOLE, True),)),), {target: payload}, {})
        if failure:
            call.complete()
            reason = failure if isinstance(failure, MeshError) else describe_exception(failure)
            raise PayloadError(f"{call} failed: {reason}", [call.topology.rank]) from None

    # ---- Receiving ----

    def receive(self, call: Call, then: Callable[[int, Any], Any] | None = None) -> Steps[Any]:
        """Returns the next value with the call's tag from one of its peers, or with `then`, `then(source, value)`."""
        while not call.try_open():
            yield ()
        rank, tag = call.topology.rank, call.tag
        # A source that finishes drops out of `call.peers`, but what it has sent before still counts.
        sources = call.peers
        while True:
            found = self._take(rank, sources, tag) if self._arrived or self._own else None
            if found:
                break
            waits = []
            for source in call.peers:
                if source != rank:
                    reading, reader = self._readers.get(source) or self._start_reader(call, source)
                    reading.inline, reading.verb, reading.tag = call.inline, call.verb, tag
                    waits.append(next(reader))
            if not waits and (len(sources) > 1 or call.queued.awaited):
                call.complete()
                raise _nobody_can_send(call, sources)
            if None not in waits:  # no reader has finished a message
                yield self._blocked_on(call, sources, waits)
        payload, report = found
        call.complete()
        if report is not None:
            raise error_from(report, [payload.sender], describe_call("send", tag))
        return then(payload.sender, payload.open()) if then else payload.open()

    def _blocked_on(self, call: Call, sources: Sequence[int], waits: list[Any]) -> Sequence[Waitable]:
        """Returns what a receive waits for: its readers' links, and a message that another receive may read for it."""
        if not all(waits):  # a reader that only offers itself to the worker makes this call do the same
            return ()
        own_id = call.scope.channel.members[call.topology.rank]
        news = Until(functools.partial(self._has_news, call, sources), own_id, LinkPath.DIRECT)
        return [link for links in waits for link in links] + [news]

    def _has_news(self, call: Call, sources: Sequence[int]) -> bool:
        """Returns whether a message for the receive has come, or whether it now turns out that none can."""
        rank, tag = call.topology.rank, call.tag
        for source in sources:
            if (source, tag) in self._arrived or (source == rank and tag in [own for own, _ in self._own]):
                return True
        return call.queued.awaited and list(sources) == [rank]

    def _take(self, rank: int, sources: Sequence[int], tag: str) -> _Arrival | None:
        for source in sources:
            if waiting := self._arrived.get((source, tag)):
                if len(waiting) == 1:
                    del self._arrived[source, tag]
                return waiting.popleft()
            if source == rank:
                tags = [own for own, _ in self._own]
                if tag in tags:
                    _, payload = self._own.pop(tags.index(tag))
                    return payload, None
        return None

    def _start_reader(self, call: Call, source: int) -> tuple[Call, _Reader]:
        reading = Call(call.scope, call.scope.state.messages(source, call.topology.rank), "", "", RECEIVE)
        return self._readers.setdefault(source, (reading, self._read(reading, source)))

    def _read(self, call: Call, source: int) -> _Reader:
        """Takes one source's messages off their link, whatever their tags."""
        state, limit = call.scope.state, frame_limit(call)
        while True:
            call.number += 1
            frame = exchange(call, None, b"", source, limit)
            if not isinstance(frame, bytes):
                frame = yield from frame
            label, payload = read_envelope_frame(call, source, frame, as_handed_over)
            if type(label) is not tuple or len(label) != 2 or type(label[0]) is not str:
                raise protocol_error(source, "its message has no tag")
            tag, report = label
            if payload.blobs is None:
                yield from move_rest(call, (Round(receives=(Receive(source, _WHOLE),)),), {}, {source: payload})
                call.meter = None
            state.complete(call)
            if waiting := self._arrived.get((source, tag)):
                waiting.append((payload, report))
            else:
                self._arrived[source, tag] = collections.deque([(payload, report)])
            self._on_arrival(call.sequence, tag)
            del payload, frame  # the receiver may want the memory back
            yield None


def _unsendable(call: Call, error: Exception) -> OutgoingMessage:
    interrupts.reraise_interrupt(error)
    return OutgoingMessage(Outgoing(call, None), error)


def _nobody_can_send(call: Call, sources: Sequence[int]) -> MeshError:
    if len(sources) == 1:
        return ConfigError(
            "this rank has sent itself no such message, so it would wait for ever: make the isend before the irecv"
        )
    others = [rank for rank in sources if rank != call.topology.rank]
    error = PeerLostError(f"{call} from any source cannot complete: every other rank has finished", others)
    error.peer_has_finished = True
    return error
