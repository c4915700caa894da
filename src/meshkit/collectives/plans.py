"""Plans: all that a small call works out from its arguments, kept so that the same call again is one brief round.

A plan's key is a digest of the verb, the terms and the value's layout. The round shows it, mixed with the call's number
and its tag. `planner` makes every verb's plans, and `replay` is their one entry. A plan only saves time: the general
path gives the same bits, and takes over whenever the ranks' keys differ.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from meshkit.algorithms.executor import garbled
from meshkit.collectives.rounds import Merge, await_slots, begin, merge_briefly
from meshkit.core.call import Call, Scope, Steps
from meshkit.transport.slots import PHASES, SharedSlots

_PLANS_KEPT = 256
# A plan has views of each leaf in each rank's memory. More are better fused.
MOST_LEAVES = 64
# What a plan gives when its round is void.
VOID: Any = object()
# Goes into the key of a call that `may_cross`.
_IN_A_HANDLER = 0x9E3779B97F4A7C15

# One writes a value into this rank's memory. The other, given the value again, makes the result from all ranks'.
Accessors = tuple[Callable[[Any], object], Callable[[Any], Any]]


class Layout(NamedTuple):
    """How a value lies in a round's memory, and how the result comes of it."""

    nbytes: int
    # Takes this rank's memory, and that of each rank; or with a `merge`, just the one that has them all merged.
    bind: Callable[[memoryview, Sequence[memoryview]], Accessors]
    # With it, a round in frames carries partial results, and a rank's work grows only as log P.
    merge: Merge | None = None
    # Whether this rank has any data to add.
    sends: bool = True
    # Whether it can serve a value, if that depends on more than the value's kind.
    admits: Callable[[Any], bool] | None = None


NOTHING = Layout(0, lambda own, arrived: (id, id))


class Plan:
    __slots__ = ("admits", "in_frames", "in_slots", "key", "last_tag", "layout", "otherwise", "verb", "weight")

    def __init__(
        self, verb: str, facts: object, layout: Layout, otherwise: Callable[[Call, Any], Steps[Any]] | None = None
    ) -> None:
        """`facts` must be the same on all ranks, and print alike. `otherwise` makes the call after a void round."""
        self.verb, self.layout, self.otherwise = verb, layout, otherwise
        self.admits = layout.admits
        self.key = _digest(text := repr((verb, facts)))
        self.weight = layout.nbytes + len(text)  # with the keys of a dict
        # With the key that it makes.
        self.last_tag = ("", self.key)
        # Bound on first use: for each phase of the shared slots, or for frames.
        self.in_slots: Sequence[Accessors] = ()
        self.in_frames: tuple[memoryview, memoryview, Accessors] | None = None


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest(), "little")


key_of_tag = functools.lru_cache(maxsize=_PLANS_KEPT)(_digest)


def keep(scope: Scope, name: Hashable, plan: Plan | None) -> Plan | None:
    """None notes that the call has no plan."""
    plans = scope.rounds.plans
    if len(plans) >= _PLANS_KEPT:
        plans.clear()
    plans[name] = plan
    return plan


def merges(scope: Scope, nbytes: int) -> bool:
    """Whether a reduction of so many bytes carries partial results, in place of every rank's data."""
    size = scope.topology.size
    return not scope.rounds.wants_slots and size > 2 and size * nbytes > scope.tuning.merge_above


def is_small(scope: Scope, nbytes: int) -> bool:
    """Whether arrays of so many bytes could have a plan, or travel with the opening round."""
    if scope.rounds.wants_slots:
        return nbytes * max(scope.topology.size, 2) <= scope.tuning.slots_total
    return nbytes <= scope.tuning.inline


def broadcast_limit(scope: Scope) -> int:
    return scope.tuning.broadcast_limit(scope.rounds.round_trip or 0)


def fits(scope: Scope, plan: Plan) -> bool:
    layout = plan.layout
    if plan.verb == "broadcast_" and layout.nbytes <= broadcast_limit(scope) and not scope.rounds.wants_slots:
        return True
    if scope.rounds.wants_slots or layout.merge:
        return is_small(scope, layout.nbytes)
    return layout.nbytes <= scope.tuning.inline_limit(scope.topology.size)


def replay(call: Call, plan: Plan, value: Any, posted: tuple[SharedSlots, int] | None = None) -> Steps[Any]:
    """Makes the call by its plan, or else by the general path. `posted` is for one that is in its slot already."""
    if posted:
        result = yield from _finish_in_slots(call, posted[0], plan, value, posted[1])
    elif plan.admits is None or plan.admits(value):
        result = yield from follow(call, plan, value)
    else:
        result = VOID
    return (yield from plan.otherwise(call, value)) if result is VOID and plan.otherwise else result


def follow(call: Call, plan: Plan, value: Any) -> Steps[Any]:
    """Returns the result; or VOID, with the value unchanged and the call still to be opened."""
    scope = call.scope
    yield from begin(call)
    key = plan.key ^ call.number ^ (key_of_tag(call.tag) if call.tag and scope.settings.check_tags else 0)
    if call.may_cross:
        key ^= _IN_A_HANDLER
    if shared_slots := scope.rounds.shared_slots:
        if not plan.in_slots:
            phases = [[data[: plan.layout.nbytes] for data in phase] for phase in shared_slots.data]
            plan.in_slots = [plan.layout.bind(memories[shared_slots.rank], memories) for memories in phases]
        plan.in_slots[(shared_slots.stamp + 1) % PHASES][0](value)
        call.can_refuse = False
        shared_slots.meet(key, 0)
        return (yield from _finish_in_slots(call, shared_slots, plan, value, key))
    own, arrived, (put, get) = plan.in_frames = plan.in_frames or _bind_for_frames(scope, plan.layout)
    put(value)
    call.can_refuse = False
    merged = yield from merge_briefly(call, key, own if plan.layout.sends else b"", plan.layout.merge)
    if merged is None:
        call.reopen()
        return VOID
    if len(merged) != len(arrived):
        raise garbled(scope.rounds.exchanges[0].source or 0, "its data has the wrong size")
    arrived[:] = merged
    return get(value)


def _finish_in_slots(call: Call, shared_slots: SharedSlots, plan: Plan, value: Any, key: int) -> Steps[Any]:
    if (yield from await_slots(call, shared_slots, key)):
        return plan.in_slots[shared_slots.stamp % PHASES][1](value)
    call.reopen()
    return VOID


def _bind_for_frames(scope: Scope, layout: Layout) -> tuple[memoryview, memoryview, Accessors]:
    """All plans share one piece of memory, since none is left there from one call to the next."""
    topology, rounds, nbytes = scope.topology, scope.rounds, layout.nbytes
    total = nbytes if layout.merge else nbytes * topology.size
    if len(rounds.scratch) < total:
        rounds.scratch = memoryview(bytearray(max(total, 2 * len(rounds.scratch))))
    own, whole = rounds.scratch[:nbytes], rounds.scratch[:total]
    if layout.merge or not nbytes:
        return own, whole, layout.bind(own, [whole])
    places = sorted(range(topology.size), key=topology.ring.__getitem__)
    return own, whole, layout.bind(own, [whole[place * nbytes : (place + 1) * nbytes] for place in places])


def agree(call: Call, facts: Hashable) -> Steps[bool]:
    """A brief round without data. After False, the call is still to be opened."""
    name = ("agree", call.verb, facts)
    plan = call.scope.rounds.plans.get(name) or keep(call.scope, name, Plan(call.verb, name, NOTHING))
    assert plan
    return (yield from follow(call, plan, None)) is not VOID
