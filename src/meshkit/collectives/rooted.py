"""`broadcast`, `gather`, `scatter` and `all_to_all`, of any values. No large value goes where it is not wanted."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshkit.algorithms import schedules
from meshkit.algorithms.executor import Executor
from meshkit.algorithms.frames import exchanged
from meshkit.algorithms.schedules import Schedule
from meshkit.collectives.from_gpu import staged
from meshkit.collectives.opening import learn_round_trip, open_call, rebuild_on_all
from meshkit.collectives.payloads import (
    Incoming,
    OnGraph,
    Outgoing,
    copy_of,
    envelope_frame,
    frame_limit,
    move_rest,
    read_envelope_frame,
)
from meshkit.collectives.plans import broadcast_limit
from meshkit.core.call import Call, Steps
from meshkit.errors import ConfigError, PayloadError
from meshkit.values.graphs import as_gathered, as_handed_over


def check_rank(size: int, name: str, rank: Any) -> int:
    """Returns the argument called `name` as an int, or raises if it is no rank of a group of that size."""
    if type(rank) is int and 0 <= rank < size:
        return rank
    if isinstance(rank, bool) or not isinstance(rank, (int, np.integer)) or not 0 <= rank < size:
        raise ConfigError(f"{name} must be a rank of this group, from 0 to {size - 1}, not {rank!r:.100}")
    return int(rank)


def broadcast_schedule(call: Call, root: int, nbytes: float) -> Schedule:
    if call.scope.tuning.prefers_tree(call.topology, nbytes):
        return schedules.tree_broadcast(call.topology, root)
    return schedules.pipeline_broadcast(call.topology, root)


def broadcast(call: Call, value: Any, root: int, on_graph: OnGraph = as_handed_over) -> Steps[Any]:
    root = check_rank(call.topology.size, "root", root)
    limit = broadcast_limit(call.scope)
    own = yield from staged(call, Outgoing, call, value if call.topology.rank == root else None, limit)
    return (yield from broadcast_encoded(call, own, root, on_graph))


def broadcast_encoded(call: Call, own: Outgoing, root: int, on_graph: OnGraph) -> Steps[Any]:
    """Broadcasts a value that the root has encoded already."""
    is_root = call.topology.rank == root
    envelopes = yield from open_call(call, f"root={root}", own.envelope)
    envelope = envelopes[root]
    if type(envelope) is not tuple:  # the value is bare
        return envelope
    payload = Incoming.own(call, own, on_graph) if is_root else Incoming(call, root, envelope, on_graph)
    if payload.blobs is None:
        yield from learn_round_trip(call)
        # Behind a header that is still to come, the blocks may have any size.
        nbytes = math.inf if len(envelope) == 2 else sum([each.spec.nbytes for each in payload.placeholders])
        schedule = broadcast_schedule(call, root, nbytes)
        yield from Executor(call).run(
            schedule, lambda sends: own.pieces(), lambda steps: payload.pieces(steps[0].forward)
        )
    if not payload.encoding:
        call.complete()
    if is_root:
        payload.copy_from(own)
    if payload.encoding:
        return (yield from rebuild_on_all(call, payload.open))
    return payload.open()


def gather(call: Call, value: Any, root: int) -> Steps[list[Any] | None]:
    root = check_rank(call.topology.size, "root", root)
    own = yield from staged(call, Outgoing, call, value)
    envelopes = yield from open_call(call, f"root={root}", own.envelope)
    schedule = schedules.direct_gather(call.topology, root)
    if call.topology.rank != root:
        yield from move_rest(call, schedule, {root: own}, {})
        return None
    incoming = {
        rank: Incoming(call, rank, envelope, as_gathered) for rank, envelope in enumerate(envelopes) if rank != root
    }
    yield from move_rest(call, schedule, {}, incoming)
    call.complete()
    incoming[root] = copy_of(call, own, as_gathered)
    return [incoming[rank].open() for rank in range(call.topology.size)]


def scatter(call: Call, values: Any, root: int) -> Steps[Any]:
    root = check_rank(call.topology.size, "root", root)
    outgoing = (yield from _encode_each(call, values)) if call.topology.rank == root else {}
    yield from open_call(call, f"root={root}", None)
    incoming = yield from _deliver(call, schedules.direct_scatter(call.topology, root), outgoing, as_handed_over)
    return incoming[root].open()


def all_to_all(call: Call, values: Any) -> Steps[list[Any]]:
    outgoing = yield from _encode_each(call, values)
    yield from open_call(call, "", None)
    at_once = call.scope.tuning.all_to_all_at_once(call.topology.size)
    bulk = schedules.direct_all_to_all(call.topology) if at_once else ()
    incoming = yield from _deliver(call, schedules.pairwise_all_to_all(call.topology), outgoing, as_gathered, bulk)
    return [incoming[rank].open() for rank in range(call.topology.size)]


def _encode_each(call: Call, values: Any) -> Steps[dict[int, Outgoing]]:
    """Encodes one value for each rank. They may be the items of a list, or the rows of an array."""
    size = call.topology.size
    has_rows = isinstance(values, Sequence) or len(getattr(values, "shape", ())) > 0
    count = len(values) if has_rows and not isinstance(values, (str, bytes)) else None
    if count != size:
        found = f"a {type(values).__name__}" if count is None else f"{count} values"
        raise PayloadError(f"{call.verb} takes a list of {size} values, one for each rank, and got {found}")
    inline = call.scope.tuning.inline
    return staged(call, lambda: {rank: Outgoing(call, value, inline) for rank, value in enumerate(values)})


def _deliver(
    call: Call, schedule: Schedule, outgoing: Mapping[int, Outgoing], on_graph: OnGraph, bulk: Schedule = ()
) -> Steps[dict[int, Incoming]]:
    """Sends each value straight to its rank, and completes the call. Returns what each rank has sent to this one.

    The envelopes follow `schedule`. So does the rest, unless it has a schedule of its own in `bulk`.
    """
    incoming = {}
    for round_ in schedule:
        for send in round_.sends[1:]:  # so that all are dialled at once
            call.scope.channel.sender(send.peer)
        for send in round_.sends[:-1]:
            yield from exchanged(call, send.peer, envelope_frame(call, None, outgoing[send.peer]), None, 0)
        # The last envelope is sent while one is received, so that two ranks cannot block each other.
        target = round_.sends[-1].peer if round_.sends else None
        source = round_.receives[0].peer if round_.receives else None
        own = b"" if target is None else envelope_frame(call, None, outgoing[target])
        frame = yield from exchanged(call, target, own, source, frame_limit(call))
        if source is not None:
            _, incoming[source] = read_envelope_frame(call, source, frame, on_graph)
    yield from move_rest(call, bulk or schedule, outgoing, incoming)
    call.complete()
    rank = call.topology.rank
    if rank in outgoing:
        incoming[rank] = copy_of(call, outgoing[rank], on_graph)
    return incoming
