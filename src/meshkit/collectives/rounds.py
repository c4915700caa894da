"""Carries a round among all of a group's ranks: in shared slots if they share a host, and otherwise in frames.

In a *full* round every rank learns every rank's entry. In a *brief* one the ranks show a key, and data goes with it
only as long as all keys are the same. If they are not, or if only some ranks were brief, the round is *void*.
Every rank hears from every other, so all learn that, and then all go through a full round.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from msgpack import unpackb

from meshkit.algorithms.executor import await_verdict, garbled
from meshkit.algorithms.frames import exchange
from meshkit.core.call import PREPARING, Call, Steps
from meshkit.core.topology import BEFORE, INSTEAD, Exchange, Topology
from meshkit.process.interrupts import reraise_interrupt
from meshkit.transport.channel import Channel, DeadLink
from meshkit.transport.link import Link, LinkPath
from meshkit.transport.slots import SharedSlots, SlotReceiveLink, SlotSendLink
from meshkit.values.arithmetic import RANK_ORDER, ReductionOrder
from meshkit.values.codec.packing import packer

if TYPE_CHECKING:
    from meshkit.collectives.plans import Plan

# No msgpack starts with this byte, and every brief frame does. Alone it says that the round is void.
_VOID = b"\xc1"
_KEY_OF_ENTRIES = 0

# Combines the data of two runs of ranks. None makes the round void.
Merge = Callable[[bytes, bytes], bytes | None]


class Rounds:
    """What a group's rounds keep from call to call."""

    def __init__(self, topology: Topology, exchanges: Sequence[Exchange], slots: Channel | None) -> None:
        """With a channel for `slots`, the group's first collective tries to share slots."""
        self.exchanges, self.slots, self.wants_slots = exchanges, slots, slots is not None
        self.shared_slots: SharedSlots | None = None
        # That of every small reduction, whatever its path: the one in which a round can combine the parts.
        self.order = RANK_ORDER
        if not self.wants_slots and topology.size > 1:
            is_by_rank = topology.merge_order == RANK_ORDER.pairs_of(topology.size)
            self.order = ReductionOrder(() if is_by_rank else topology.merge_order, unifies_nans=True)
        # The longest of the group's, once the ranks have had a reason to compare theirs.
        self.round_trip: float | None = None
        self.plans: dict[Hashable, Plan | None] = {}
        # Where plans find the data of a round in frames.
        self.scratch = memoryview(bytearray())

    def forget(self) -> None:
        self.shared_slots = None
        self.plans.clear()


def begin(call: Call) -> Steps[None]:
    """Before a call's first round."""
    scope = call.scope
    while call.phase is PREPARING and not scope.queue.begin(call):
        yield ()
    if channel := scope.rounds.slots:
        call.can_refuse, scope.rounds.slots = False, None
        scope.rounds.shared_slots = yield from _share_slots(call, channel)
        call.can_refuse = True


def _share_slots(call: Call, channel: Channel) -> Steps[SharedSlots | None]:
    """Whatever the ranks' calls are. They vote, since any link may turn out not to be shared memory."""
    others = [rank for rank in range(call.topology.size) if rank != call.topology.rank]
    links = yield from _opened(channel.sender, others)
    senders = [link for link in links if isinstance(link, SlotSendLink)]
    votes = yield from share_entries(call, packer.pack(senders == links))
    if votes != [packer.pack(True)] * call.topology.size:
        return None
    receivers = {}
    for rank, link in zip(others, (yield from _opened(channel.receiver, others)), strict=True):
        if not isinstance(link, SlotReceiveLink):
            raise (isinstance(link, DeadLink) and link.error) or garbled(rank, "it has not shared its slots")
        receivers[rank] = link
    return SharedSlots(call.topology.rank, senders, receivers)


def _opened(link_to: Callable[[int], Link], ranks: list[int]) -> Steps[list[Link]]:
    while unopened := [link for link in map(link_to, ranks) if link.path is LinkPath.UNOPENED]:
        yield unopened
    return list(map(link_to, ranks))


def await_slots(call: Call, shared_slots: SharedSlots, key: int) -> Steps[bool]:
    """After posting. Returns whether all have posted the same key."""
    queue = call.scope.queue
    while type(outcome := shared_slots.meet(key, queue.policy.spins if call.inline else 0, posts=False)) is not bool:
        if outcome.has_ended:
            yield from await_verdict(outcome.peer)
        yield (outcome,)
    return outcome


def share_entries(call: Call, entry: bytes) -> Steps[Sequence[bytes | memoryview] | None]:
    """A full round. Returns the entries in rank order, to be read at once; or None if it is void."""
    scope, size = call.scope, call.topology.size
    if shared_slots := scope.rounds.shared_slots:
        shared_slots.put_entry(entry)
        shared_slots.meet(_KEY_OF_ENTRIES, 0)
        return shared_slots.entries() if (yield from await_slots(call, shared_slots, _KEY_OF_ENTRIES)) else None
    held: dict[int, bytes] | None = {call.topology.rank: entry}
    for target, source, _ in scope.rounds.exchanges:
        sent = b"" if target is None else packer.pack(held) if held else _VOID
        frame = exchange(call, target, sent, source, scope.largest_frame)
        if not isinstance(frame, bytes):
            frame = yield from frame
        if source is not None:
            last = source
            held = held | _entries_in(frame, source) if held and frame[0] != _VOID[0] else None
    entries = held and list(map(held.get, range(size)))
    if entries and set(map(type, entries)) != {bytes}:
        raise garbled(last, "its frame is malformed")
    return entries  # type: ignore[return-value]


def _entries_in(frame: bytes, source: int) -> dict[int, bytes]:
    try:
        entries = unpackb(frame, strict_map_key=False)
    except (ValueError, TypeError) as error:
        reraise_interrupt(error)
        entries = None
    if type(entries) is not dict:
        raise garbled(source, "its frame is malformed")
    return entries


def merge_briefly(call: Call, key: int, data: bytes | memoryview, merge: Merge | None) -> Steps[memoryview | None]:
    """A brief round in frames. Returns all ranks' data, merged or joined in the ring's order; or None if void."""
    scope, header = call.scope, _VOID + key.to_bytes(8, "little")
    # It is a whole frame, so that one which is only passed on needs no copy.
    held, start = header + data, len(header)
    for target, source, place in scope.rounds.exchanges:
        frame = exchange(call, target, held, source, scope.largest_frame)
        if not isinstance(frame, bytes):
            frame = yield from frame
        if source is None:
            continue
        if held is _VOID or not frame.startswith(header):
            held = _VOID
        elif place is INSTEAD or len(held) == start:
            held = frame
        elif len(frame) > start:
            first, second = (frame, held) if place is BEFORE else (held, frame)
            if merge is None:
                held = first + second[start:]
            elif len(first) != len(second):
                raise garbled(source, "its data has the wrong size")
            else:
                merged = merge(first[start:], second[start:])
                held = _VOID if merged is None else header + merged
    return None if held is _VOID else memoryview(held)[start:]
