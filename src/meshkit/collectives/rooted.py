"""Broadcast, gather, scatter and all-to-all, of any values. No large value goes where it is not wanted."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgpack import unpackb

from meshkit.algorithms import schedules
from meshkit.algorithms.executor import Executor, garbled
from meshkit.algorithms.frames import exchanged
from meshkit.algorithms.schedules import Schedule
from meshkit.collectives.from_gpu import staged
from meshkit.collectives.opening import ENTRY_OVERHEAD, everywhere, learn_round_trip, open_call
from meshkit.collectives.payloads import Incoming, Outgoing, copy_of
from meshkit.collectives.plans import broadcast_limit
from meshkit.core.call import Call, Steps
from meshkit.errors import ConfigError, PayloadError
from meshkit.values.codec.packing import packer


def check_rank(size: int, name: str, rank: Any) -> int:
    if type(rank) is int and 0 <= rank < size:
        return rank
    if isinstance(rank, bool) or not isinstance(rank, (int, np.integer)) or not 0 <= rank < size:
        raise ConfigError(f"{name} must be a rank of this group, from 0 to {size - 1}, not {rank!r:.100}")
    return int(rank)


def broadcast_schedule(call: Call, root: int, nbytes: float) -> Schedule:
    is_tree = call.scope.tuning.prefers_tree(call.topology, nbytes)
    return (schedules.tree_broadcast if is_tree else schedules.pipeline_broadcast)(call.topology, root)


def broadcast(call: Call, value: Any, root: int) -> Steps[Any]:
    root = check_rank(call.topology.size, "root", root)
    limit = broadcast_limit(call.scope)
    own = yield from staged(call, Outgoing, call, value if call.topology.rank == root else None, limit)
    return (yield from broadcast_encoded(call, own, root))


def broadcast_encoded(call: Call, own: Outgoing, root: int) -> Steps[Any]:
    is_root = call.topology.rank == root
    envelope = (yield from open_call(call, f"root={root}", own.envelope))[root]
    if type(envelope) is not tuple:
        return envelope
    payload = Incoming.own(call, own) if is_root else Incoming(call, root, envelope)
    if payload.blobs is None:
        yield from learn_round_trip(call)
        # Behind a header that is still to come, the blocks may have any size.
        nbytes = math.inf if len(envelope) == 2 else sum([slot.spec.nbytes for slot in payload.placeholders])
        schedule = broadcast_schedule(call, root, nbytes)
        yield from Executor(call).run(
            schedule, lambda sends: own.pieces(), lambda steps: payload.pieces(steps[0].forward)
        )
    if not payload.form:
        call.complete()
    if is_root:
        payload.copy_from(own)
    return (yield from everywhere(call, payload.open)) if payload.form else payload.open()


def gather(call: Call, value: Any, root: int) -> Steps[list[Any] | None]:
    root = check_rank(call.topology.size, "root", root)
    own = yield from staged(call, Outgoing, call, value)
    envelopes = yield from open_call(call, f"root={root}", own.envelope)
    schedule = schedules.direct_gather(call.topology, root)
    if call.topology.rank != root:
        yield from move_rest(call, schedule, {root: own}, {})
        return None
    others = {rank: Incoming(call, rank, envelope) for rank, envelope in enumerate(envelopes) if rank != root}
    yield from move_rest(call, schedule, {}, others)
    call.complete()
    return [(others.get(rank) or copy_of(call, own)).open() for rank in range(call.topology.size)]


def scatter(call: Call, values: Any, root: int) -> Steps[Any]:
    root = check_rank(call.topology.size, "root", root)
    outgoing = (yield from _one_for_each(call, values)) if call.topology.rank == root else {}
    yield from open_call(call, f"root={root}", None)
    incoming = yield from _deliver(call, schedules.direct_scatter(call.topology, root), outgoing)
    return incoming[root].open()


def all_to_all(call: Call, values: Any) -> Steps[list[Any]]:
    outgoing = yield from _one_for_each(call, values)
    yield from open_call(call, "", None)
    at_once = call.scope.tuning.all_to_all_at_once(call.topology.size)
    bulk = schedules.direct_all_to_all(call.topology) if at_once else ()
    incoming = yield from _deliver(call, schedules.pairwise_all_to_all(call.topology), outgoing, bulk)
    return [incoming[rank].open() for rank in range(call.topology.size)]


def _one_for_each(call: Call, values: Any) -> Steps[dict[int, Outgoing]]:
    size = call.topology.size
    has_rows = isinstance(values, Sequence) or len(getattr(values, "shape", ())) > 0
    count = len(values) if has_rows and not isinstance(values, (str, bytes)) else None
    if count != size:
        found = f"a {type(values).__name__}" if count is None else f"{count} values"
        raise PayloadError(f"{call.verb} takes a list of {size} values, one for each rank, and got {found}")
    inline = call.scope.tuning.inline
    return staged(call, lambda: {rank: Outgoing(call, value, inline) for rank, value in enumerate(values)})


# ---- One value from one rank to another: a frame with the number, a label and the envelope, and then the rest ----


def _deliver(
    call: Call, schedule: Schedule, outgoing: Mapping[int, Outgoing], bulk: Schedule = ()
) -> Steps[dict[int, Incoming]]:
    """Completes the call, and returns what has come from each rank, this one too.

    The envelopes follow `schedule`. So does the rest, unless it has a schedule of its own in `bulk`.
    """
    incoming, rank = {}, call.topology.rank
    for round_ in schedule:
        for send in round_.sends[1:]:  # so that all are dialled at once
            call.scope.channel.sender(send.peer)
        for send in round_.sends[:-1]:
            yield from exchanged(call, send.peer, envelope_frame(call, None, outgoing[send.peer]), None, 0)
        target = round_.sends[-1].peer if round_.sends else None
        source = round_.receives[0].peer if round_.receives else None
        own = b"" if target is None else envelope_frame(call, None, outgoing[target])
        frame = yield from exchanged(call, target, own, source, frame_limit(call))
        if source is not None:
            _, incoming[source] = read_envelope_frame(call, source, frame)
    yield from move_rest(call, bulk or schedule, outgoing, incoming)
    call.complete()
    if rank in outgoing:
        incoming[rank] = copy_of(call, outgoing[rank])
    return incoming


def envelope_frame(call: Call, label: Any, payload: Outgoing) -> bytes:
    return packer.pack((call.number, label, payload.envelope))


def frame_limit(call: Call) -> int:
    return call.scope.tuning.inline + ENTRY_OVERHEAD


def read_envelope_frame(call: Call, source: int, frame: bytes) -> tuple[Any, Incoming]:
    try:
        number, label, envelope = unpackb(frame, use_list=False)
    except (ValueError, TypeError):
        raise garbled(source, "its frame is malformed") from None
    if number != call.number:
        raise garbled(source, f"its frame is not that of call {call.number}")
    return label, Incoming(call, source, envelope)


def move_rest(
    call: Call, schedule: Schedule, outgoing: Mapping[int, Outgoing], incoming: Mapping[int, Incoming]
) -> Steps[None]:
    """Sends and receives what did not fit the envelopes."""
    for round_ in schedule:
        large_sends = [step for step in round_.sends if outgoing[step.peer].has_rest]
        large_receives = [step for step in round_.receives if incoming[step.peer].blobs is None]
        if large_sends or large_receives:
            yield from Executor(call).run(
                (schedules.Round(large_sends, large_receives),),
                lambda steps: outgoing[steps[0].peer].pieces(),
                lambda steps: incoming[steps[0].peer].pieces(()),
            )
