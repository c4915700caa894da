"""All-gather: small values in the opening round, and the rest round the ring, each byte once over each link."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from meshkit.algorithms import pieces, schedules
from meshkit.algorithms.executor import Executor
from meshkit.collectives.from_gpu import staged
from meshkit.collectives.opening import everywhere, open_call
from meshkit.collectives.payloads import Incoming, Outgoing, is_bare
from meshkit.core.call import Call, Steps
from meshkit.settings import Settings
from meshkit.values.memory import Array

Placer = Callable[[list[Incoming]], None]


def barrier(call: Call) -> Steps[Any]:
    return open_call(call, "", None)


def share_metadata(call: Call, value: Any) -> Steps[list[Any]]:
    """For what meshkit itself has to exchange in the course of a call. The user's limits do not apply to that."""
    scope = call.scope
    call.scope = dataclasses.replace(scope, settings=Settings(check_tags=scope.settings.check_tags))
    facts = yield from all_gather(call, value, last=False)
    call.scope = scope
    return facts


def all_gather(
    call: Call, value: Any, terms: str = "", place: Placer | None = None, last: bool = True
) -> Steps[list[Any]]:
    """`place` may choose where blocks arrive, unseen by the others. `last` says that nothing moves after this."""
    own = None if is_bare(value) else (yield from staged(call, Outgoing, call, value))
    envelopes = yield from open_call(call, terms, own.envelope if own else value)
    if tuple not in map(type, envelopes):
        return envelopes
    own, executor = own or Outgoing(call, value), Executor(call)
    payloads = yield from share_headers(call, executor, own, envelopes)
    if place and None in [payload.blobs for payload in payloads]:
        place(payloads)
    yield from share_blocks(call, executor, own, payloads)
    if any([payload.form for payload in payloads]):  # noqa: C419 (a generator is slower)
        return (yield from everywhere(call, lambda: [payload.open() for payload in payloads], last))
    if last:
        call.complete()
    return [payload.open() for payload in payloads]


def share_headers(call: Call, executor: Executor, own: Outgoing, envelopes: Sequence[Any]) -> Steps[list[Incoming]]:
    """Afterwards every rank can build the skeleton of every rank's value."""
    payloads = [
        Incoming.own(call, own) if rank == call.topology.rank else Incoming(call, rank, envelope)
        for rank, envelope in enumerate(envelopes)
    ]
    rooms = [payload.header for payload in payloads]
    if own.header or any(rooms):
        yield from _round_the_ring(call, executor, pieces.outgoing(own.header, call.scope.tuning), rooms)
        for payload in payloads:
            payload.header_arrived()
    return payloads


def share_blocks(call: Call, executor: Executor, own: Outgoing, payloads: list[Incoming]) -> Steps[None]:
    if None not in [payload.blobs for payload in payloads]:
        return
    copy = payloads[call.topology.rank]
    if call.topology.size == 1:
        copy.copy_from(own)
        return
    copies = copy.make_room_for_copy(own)
    rooms = [[] if payload is copy else payload.make_room() for payload in payloads]
    if copies or any(rooms):
        yield from _round_the_ring(call, executor, pieces.outgoing(own.arrays, call.scope.tuning, copies), rooms)


def _round_the_ring(
    call: Call, executor: Executor, own: Iterator[memoryview], rooms: Sequence[Sequence[Array]]
) -> Steps[None]:
    return executor.run(
        schedules.ring_all_gather(call.topology),
        lambda sends: own,
        lambda steps: itertools.chain.from_iterable(
            [pieces.incoming(rooms[step.chunks.start], call.scope.tuning, step.forward) for step in steps]
        ),
    )
