"""Sends and receives: messages matched by source and tag, in order, on links apart from the collectives'."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

from meshkit.algorithms.executor import garbled
from meshkit.algorithms.frames import exchange
from meshkit.algorithms.schedules import Receive, Round, Send
from meshkit.collectives import rooted
from meshkit.collectives.from_gpu import staged
from meshkit.collectives.opening import error_from, report_of
from meshkit.collectives.payloads import Incoming, Outgoing, copy_of
from meshkit.core.call import RECEIVE, Call, Steps
from meshkit.errors import ConfigError, MeshError, PayloadError, PeerLostError
from meshkit.process import interrupts
from meshkit.text import describe_call, describe_exception
from meshkit.transport.link import LinkPath, Until, Waitable
from meshkit.values.staging import staged_now

_WHOLE = range(1)
_Reader = Generator[Sequence[Waitable] | None, None, None]


class OutgoingMessage(NamedTuple):
    """A value that is ready to be sent, or why it is not. Then the receiver is told, so that it does not wait."""

    payload: Outgoing
    failure: Exception | None = None


class Mailbox:
    """Whoever has the group's turn reads from it. Any thread may post this rank's messages to itself."""

    def __init__(self) -> None:
        # By source and tag: the messages that are off their link, each with its sender's failure if it is no value.
        self._arrived: dict[tuple[int, str], collections.deque[tuple[Incoming, Any]]] = {}
        self._own: list[tuple[str, Incoming]] = []
        # By source. These belong to no receive, so that one can time out, or be for another tag, without harm.
        self._readers: dict[int, tuple[Call, _Reader]] = {}

    def seal(self, call: Call, value: Any) -> OutgoingMessage:
        """Takes the value as it is now, but for the memory of its arrays. One for this rank itself has then arrived."""
        try:
            payload = staged_now(Outgoing, call, value, call.scope.tuning.inline)
        except Exception as error:
            return _unsendable(call, error)
        if call.peers[0] == call.topology.rank:
            self._own.append((call.tag, copy_of(call, payload)))
            call.scope.queue.wake_receives(call.sequence, call.tag)
        return OutgoingMessage(payload)

    def send(self, call: Call, value: Any) -> Steps[None]:
        (target,) = call.peers
        if type(value) is OutgoingMessage:
            payload, failure = value
        elif target == call.topology.rank:
            payload, failure = self.seal(call, value)
        else:
            try:
                payload, failure = (yield from staged(call, Outgoing, call, value, call.scope.tuning.inline)), None
            except Exception as error:
                payload, failure = _unsendable(call, error)
        if target != call.topology.rank:
            while not call.scope.queue.begin(call):
                yield ()
            label = (call.tag, report_of(failure) if failure else None)
            sending = exchange(call, target, rooted.envelope_frame(call, label, payload), None, 0)
            if not isinstance(sending, bytes):
                yield from sending
            if payload.has_rest:
                yield from rooted.move_rest(call, (Round((Send(target, _WHOLE, True),)),), {target: payload}, {})
        if failure:
            call.complete()
            reason = failure if isinstance(failure, MeshError) else describe_exception(failure)
            raise PayloadError(f"{call} failed: {reason}", [call.topology.rank]) from None

    def receive(self, call: Call, then: Callable[[int, Any], Any] | None = None) -> Steps[Any]:
        while not call.scope.queue.begin(call):
            yield ()
        rank, sources, tag = call.topology.rank, call.peers, call.tag  # those that finish drop out of `call.peers`
        while not (found := (self._arrived or self._own) and self._take(rank, sources, tag)):
            waits = []
            for source in call.peers:
                if source != rank:
                    reading, reader = self._readers.get(source) or self._start_reader(call, source)
                    reading.inline, reading.verb, reading.tag = call.inline, call.verb, tag
                    waits.append(next(reader))
            if not waits and (len(sources) > 1 or call.awaited):
                call.complete()
                call.unanswered = len(sources) > 1
                raise _hopeless(call, sources)
            if None not in waits:
                news = Until(
                    functools.partial(self._has_news, call, sources), call.scope.channel.members[rank], LinkPath.DIRECT
                )
                # A reader that only offers itself to the worker makes this call do the same.
                yield [*(link for wait in waits for link in wait or ()), news] if all(waits) else ()
        payload, report = found
        call.complete()
        if report is not None:
            raise error_from(report, [payload.sender], describe_call("send", tag))
        return then(payload.sender, payload.open()) if then else payload.open()

    def _has_news(self, call: Call, sources: Sequence[int]) -> bool:
        rank = call.topology.rank
        return self._holds(rank, sources, call.tag) or (call.awaited and list(sources) == [rank])

    def _holds(self, rank: int, sources: Sequence[int], tag: str) -> bool:
        for source in sources:
            if (source, tag) in self._arrived or (source == rank and tag in [own for own, _ in self._own]):
                return True
        return False

    def _take(self, rank: int, sources: Sequence[int], tag: str) -> tuple[Incoming, Any] | None:
        for source in sources:
            if waiting := self._arrived.get((source, tag)):
                if len(waiting) == 1:
                    del self._arrived[source, tag]
                return waiting.popleft()
            if source == rank and tag in (tags := [own for own, _ in self._own]):
                return self._own.pop(tags.index(tag))[1], None
        return None

    def _start_reader(self, call: Call, source: int) -> tuple[Call, _Reader]:
        reading = Call(call.scope, call.scope.queue.state.messages(source, call.topology.rank), "", "", RECEIVE)
        return self._readers.setdefault(source, (reading, self._read(reading, source)))

    def _read(self, call: Call, source: int) -> _Reader:
        """Takes messages off their link, whatever their tags. It yields what it waits for, and None after each."""
        state, limit = call.scope.queue.state, rooted.frame_limit(call)
        while True:
            call.number += 1
            frame = exchange(call, None, b"", source, limit)
            if not isinstance(frame, bytes):
                frame = yield from frame
            label, payload = rooted.read_envelope_frame(call, source, frame)
            if type(label) is not tuple or len(label) != 2 or type(label[0]) is not str:
                raise garbled(source, "its message has no tag")
            if payload.blobs is None:
                yield from rooted.move_rest(call, (Round(receives=(Receive(source, _WHOLE),)),), {}, {source: payload})
                call.meter = None
            state.complete(call)
            if waiting := self._arrived.get(key := (source, label[0])):
                waiting.append((payload, label[1]))
            else:
                self._arrived[key] = collections.deque([(payload, label[1])])
            call.scope.queue.wake_receives(call.sequence, label[0])
            del payload, frame  # the receiver may want the memory back
            yield None

    def close(self) -> None:
        """Lets go of the links."""
        self._readers = {}


def _unsendable(call: Call, error: Exception) -> OutgoingMessage:
    interrupts.reraise_interrupt(error)
    return OutgoingMessage(Outgoing(call, None), error)


def _hopeless(call: Call, sources: Sequence[int]) -> MeshError:
    if len(sources) > 1:
        others = [rank for rank in sources if rank != call.topology.rank]
        return PeerLostError(f"{call} from any source cannot complete: every other rank has finished", others)
    return ConfigError(
        "this rank has sent itself no such message, so it would wait for ever: make the isend before the irecv"
    )
