"""`all_gather` and `barrier`: the steps behind `mesh_reduce` with a function, and behind every exchange of metadata.

The rules:

1. Each rank encodes its value (`payloads.py`), and the opening round carries the envelopes. A small value is all in its
   envelope, so a small call is that one round.
2. What is left goes round the ring, each byte once over each link: first any headers, and then the blocks.
3. Every rank gets private copies, also of its own value.
4. A value that names classes may fail to be rebuilt on some ranks only, so the ranks then vote. Any other is rebuilt
   after the call is complete.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from meshkit.algorithms import pieces, schedules
from meshkit.algorithms.executor import Executor
from meshkit.collectives.from_gpu import staged
from meshkit.collectives.opening import open_call, rebuild_on_all
from meshkit.collectives.payloads import Incoming, OnGraph, Outgoing, is_bare
from meshkit.core.call import Call, Steps
from meshkit.errors import PayloadError
from meshkit.settings import Settings
from meshkit.values.graphs import as_gathered
from meshkit.values.memory import Array


def all_gather(
    call: Call,
    value: Any,
    arguments: str = "",
    assign_buffers: Callable[[list[Incoming]], None] | None = None,
    on_graph: OnGraph = as_gathered,
    last: bool = True,
) -> Steps[list[Any]]:
    """Returns every rank's value, in rank order.

    `assign_buffers` may choose the memory in which the blocks arrive, unseen by the other ranks. `last` says that
    nothing moves after this, and the call is then complete on return.
    """
    # A *bare* value is a number, a bool or None, and is its own envelope. Every other envelope is a tuple.
    own = None if is_bare(value) else (yield from staged(call, Outgoing, call, value))
    envelopes = yield from open_call(call, arguments, own.envelope if own else value)
    if tuple not in map(type, envelopes):  # all values are bare
        if last:
            call.complete()
        return envelopes
    own = own or Outgoing(call, value)
    executor = Executor(call)
    payloads = yield from share_headers(call, executor, own, envelopes, on_graph)
    if assign_buffers and None in [payload.blobs for payload in payloads]:
        assign_buffers(payloads)
    yield from share_blocks(call, executor, own, payloads)
    if any([payload.encoding for payload in payloads]):  # noqa: C419 (a generator is slower)
        return (yield from rebuild_on_all(call, lambda: [payload.open() for payload in payloads], last))
    if last:
        call.complete()
    return [payload.open() for payload in payloads]


def barrier(call: Call) -> Steps[Any]:
    return open_call(call, "", None)


def gather_bytes(call: Call, payload: object) -> Steps[list[bytes]]:
    """Returns every rank's bytes, for `rendezvous`. A string is encoded."""
    if isinstance(payload, str):
        payload = payload.encode()
    if not isinstance(payload, (bytes, bytearray, memoryview)):
        raise PayloadError(f"the payload must be bytes, not {type(payload).__name__}. all_gather takes any value")
    return (yield from all_gather(call, bytes(payload)))


def share_metadata(call: Call, value: Any) -> Steps[list[Any]]:
    """All-gathers a value of meshkit's own in the course of a call. The user's limits do not apply to it."""
    scope = call.scope
    call.scope = dataclasses.replace(scope, settings=Settings(check_tags=scope.settings.check_tags))
    metadata = yield from all_gather(call, value, last=False)
    call.scope = scope
    return metadata


def share_headers(
    call: Call, executor: Executor, own: Outgoing, envelopes: Sequence[Any], on_graph: OnGraph = as_gathered
) -> Steps[list[Incoming]]:
    """Moves the headers that did not fit the envelopes. Afterwards every rank can build each value's skeleton."""
    payloads = [
        Incoming.own(call, own, on_graph) if rank == call.topology.rank else Incoming(call, rank, envelope, on_graph)
        for rank, envelope in enumerate(envelopes)
    ]
    buffers = [payload.header for payload in payloads]
    if own.header or any(buffers):
        yield from _round_the_ring(call, executor, pieces.outgoing(own.header, call.scope.tuning), buffers)
        for payload in payloads:
            payload.header_arrived()
    return payloads


def share_blocks(call: Call, executor: Executor, own: Outgoing, payloads: list[Incoming]) -> Steps[None]:
    """Moves the blocks that did not fit the envelopes. This rank's own are copied as they are sent."""
    if None not in [payload.blobs for payload in payloads]:
        return
    own_copy = payloads[call.topology.rank]
    if call.topology.size == 1:
        own_copy.copy_from(own)
        return
    copies = own_copy.copy_buffers(own)
    buffers = [[] if payload is own_copy else payload.receive_buffers() for payload in payloads]
    if copies or any(buffers):
        yield from _round_the_ring(call, executor, pieces.outgoing(own.arrays, call.scope.tuning, copies), buffers)


def _round_the_ring(
    call: Call, executor: Executor, own: Iterator[memoryview], buffers: Sequence[Sequence[Array]]
) -> Steps[None]:
    """Sends this rank's pieces to all, and fills each other rank's receive buffers."""
    return executor.run(
        schedules.ring_all_gather(call.topology),
        lambda sends: own,
        lambda steps: itertools.chain.from_iterable(
            [pieces.incoming(buffers[step.chunks.start], call.scope.tuning, step.forward) for step in steps]
        ),
    )
