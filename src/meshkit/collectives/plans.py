"""Plans: what a small call has worked out from its arguments, kept so that the same call again is one fast round.

The rules:

1. A plan only saves time. It gives the same bits as the *general path*, which is the verb's own steps, and that takes
   over whenever the ranks' keys differ.
2. A plan's key is a digest of the verb, the arguments and the value's layout. The opening round shows it, mixed with
   the call's number and its tag. So the tag is no part of a plan, and changing tags need no new ones.
3. `planner.py` finds or makes every verb's plan, and `replay` is the one way to carry it out. `Replayer` is the same
   round without steps, for a blocking call in shared slots, and hands over to `replay` when anything is unusual.
"""

from __future__ import annotations

import functools
import hashlib
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from meshkit.algorithms.executor import protocol_error
from meshkit.collectives.opening import MAX_TAG_SIZE, Merge, await_slots, begin, fast_round
from meshkit.core.call import NO_STEPS, Call, Steps
from meshkit.core.instrumentation import PROFILER
from meshkit.core.scope import Scope
from meshkit.core.work_queue import WorkQueue
from meshkit.process import interrupts
from meshkit.process.interrupts import Handling
from meshkit.transport.slots import PHASES, SharedSlots

_PLANS_KEPT = 256
# A plan has views of each leaf in each rank's memory. More leaves are better fused by the general path.
MOST_LEAVES = 64
# What `replay` returns after a mismatch, for a plan that has no general path.
MISMATCH: Any = object()
# Goes into the key of a call that `is_untagged_in_handler`.
_IN_A_HANDLER = 0x9E3779B97F4A7C15
# A global is found faster than a module's attribute.
_modules = sys.modules
_has_handlers = interrupts.has_handlers

# `put(value)` writes a value into this rank's memory. `get(value)` makes the result from all ranks' memory.
Accessors = tuple[Callable[[Any], object], Callable[[Any], Any]]


class Layout(NamedTuple):
    """How a value lies in a round's memory, and how the result is made from that."""

    nbytes: int
    # Takes this rank's memory and that of each rank; or with a `merge`, just the one that has them all merged.
    bind: Callable[[memoryview, Sequence[memoryview]], Accessors]
    # With it, a round in frames carries partial results, and a rank's work grows only as log P.
    merge: Merge | None = None
    # Whether this rank has any data to add.
    sends: bool = True
    # Tells whether the layout can serve a value, where that depends on the value's contents.
    admits: Callable[[Any], bool] | None = None


# For a round without data.
NOTHING = Layout(0, lambda own, arrived: (id, id))


class Plan:
    """The key and the layout for one verb, with certain arguments, on one kind of value."""

    __slots__ = ("admits", "general_path", "in_frames", "in_slots", "key", "last_tag", "layout", "verb", "weight")

    def __init__(
        self, verb: str, metadata: object, layout: Layout, general_path: Callable[[Call, Any], Steps[Any]] | None = None
    ) -> None:
        """`metadata` is what the ranks must agree on. It must have the same `repr` on all of them."""
        self.verb = verb
        self.layout = layout
        self.general_path = general_path
        self.admits = layout.admits
        text = repr((verb, metadata))
        self.key = _digest(text)
        # The size of a value for `max_payload_size`, with the keys of a dict.
        self.weight = layout.nbytes + len(text)
        # The tag with which `Replayer` last used the plan, and the key with that tag mixed in.
        self.last_tag = ("", self.key)
        # The accessors are bound on first use: for each phase of the shared slots, or for frames.
        self.in_slots: Sequence[Accessors] = ()
        self.in_frames: tuple[memoryview, memoryview, Accessors] | None = None


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest(), "little")


_key_of_tag = functools.lru_cache(maxsize=_PLANS_KEPT)(_digest)


# ---- A group's plans, and the sizes that can have one ----


def keep(scope: Scope, name: Hashable, plan: Plan | None) -> None:
    """Keeps a plan under a name. None records that calls of that name have no plan."""
    plans = scope.rounds.plans
    if len(plans) >= _PLANS_KEPT:
        plans.clear()
    plans[name] = plan


def plan_for_round(call: Call, name: Hashable, layout: Layout) -> Plan:
    """Returns the plan for a fast round that is only part of a call. The ranks must agree on `name`."""
    plan: Plan | None = call.scope.rounds.plans.get(name)
    if plan is None:
        plan = Plan(call.verb, name, layout)
        keep(call.scope, name, plan)
    return plan


def merges(scope: Scope, nbytes: int) -> bool:
    """Returns whether a reduction of so many bytes carries partial results, and not every rank's data."""
    size = scope.topology.size
    return not scope.rounds.wants_slots and size > 2 and size * nbytes > scope.tuning.merge_above


def is_small(scope: Scope, nbytes: int) -> bool:
    """Returns whether arrays of so many bytes could have a plan, or travel with the opening round."""
    if scope.rounds.wants_slots:
        return nbytes * max(scope.topology.size, 2) <= scope.tuning.slots_total
    return nbytes <= scope.tuning.inline


def broadcast_limit(scope: Scope) -> int:
    """Returns the most bytes that a broadcast sends with the opening round."""
    return scope.tuning.broadcast_limit(scope.rounds.round_trip or 0)


def fits(scope: Scope, plan: Plan) -> bool:
    """Returns whether the plan's data is small enough for the opening round."""
    layout = plan.layout
    if plan.verb == "broadcast_" and layout.nbytes <= broadcast_limit(scope) and not scope.rounds.wants_slots:
        return True
    if scope.rounds.wants_slots or layout.merge:
        return is_small(scope, layout.nbytes)
    return layout.nbytes <= scope.tuning.inline_limit(scope.topology.size)


# ---- Carrying a plan out ----


def replay(call: Call, plan: Plan, value: Any, posted: tuple[SharedSlots, int] | None = None) -> Steps[Any]:
    """Runs the plan's fast round, and if the ranks' keys differ, its general path.

    A plan without one returns MISMATCH then. The value is unchanged, and the caller must go on with `open_call`.
    `posted` has the slots and the key, if `Replayer` has posted the value already.
    """
    if posted:
        result = yield from _finish_in_slots(call, posted[0], plan, value, posted[1])
    elif plan.admits is None or plan.admits(value):
        yield from begin(call)
        key = plan.key ^ call.number
        if call.tag and call.scope.settings.check_tags:
            key ^= _key_of_tag(call.tag)
        if call.is_untagged_in_handler:
            key ^= _IN_A_HANDLER
        if shared_slots := call.scope.rounds.shared_slots:
            _post(call, shared_slots, plan, value, key)
            result = yield from _finish_in_slots(call, shared_slots, plan, value, key)
        else:
            result = yield from _replay_in_frames(call, plan, value, key)
    else:
        result = MISMATCH
    if result is MISMATCH and plan.general_path:
        return (yield from plan.general_path(call, value))
    return result


def agree(call: Call, metadata: Hashable) -> Steps[bool]:
    """Returns whether all ranks have the same metadata, in one fast round. After False, the call is to be opened."""
    plan = plan_for_round(call, ("agree", call.verb, metadata), NOTHING)
    return (yield from replay(call, plan, None)) is not MISMATCH


def _post(call: Call, shared_slots: SharedSlots, plan: Plan, value: Any, key: int) -> None:
    if not plan.in_slots:
        phases = [[data[: plan.layout.nbytes] for data in phase] for phase in shared_slots.data]
        plan.in_slots = [plan.layout.bind(memories[shared_slots.rank], memories) for memories in phases]
    put, _ = plan.in_slots[(shared_slots.stamp + 1) % PHASES]
    put(value)
    call.can_refuse = False
    shared_slots.meet(key, 0)


def _finish_in_slots(call: Call, shared_slots: SharedSlots, plan: Plan, value: Any, key: int) -> Steps[Any]:
    if (yield from await_slots(call, shared_slots, key)):
        _, get = plan.in_slots[shared_slots.stamp % PHASES]
        return get(value)
    call.reopen()
    return MISMATCH


def _replay_in_frames(call: Call, plan: Plan, value: Any, key: int) -> Steps[Any]:
    layout = plan.layout
    if plan.in_frames is None:
        plan.in_frames = _bind_for_frames(call.scope, layout)
    own, arrived, (put, get) = plan.in_frames
    put(value)
    call.can_refuse = False
    merged = yield from fast_round(call, key, own if layout.sends else b"", layout.merge)
    if merged is None:
        call.reopen()
        return MISMATCH
    if len(merged) != len(arrived):
        raise protocol_error(call.scope.rounds.exchanges[0].source or 0, "its data has the wrong size")
    arrived[:] = merged
    return get(value)


def _bind_for_frames(scope: Scope, layout: Layout) -> tuple[memoryview, memoryview, Accessors]:
    """Returns the memory for this rank's data, that for the round's outcome, and the accessors for them.

    All plans share one piece of memory, since nothing is left there from one call to the next.
    """
    topology, rounds, nbytes = scope.topology, scope.rounds, layout.nbytes
    total = nbytes if layout.merge else nbytes * topology.size
    if len(rounds.scratch) < total:
        rounds.scratch = memoryview(bytearray(max(total, 2 * len(rounds.scratch))))
    own, whole = rounds.scratch[:nbytes], rounds.scratch[:total]
    if layout.merge or not nbytes:
        return own, whole, layout.bind(own, [whole])
    # The parts arrive in the ring's order. This has the position of each rank's.
    positions = sorted(range(topology.size), key=topology.ring.__getitem__)
    return own, whole, layout.bind(own, [whole[at * nbytes : (at + 1) * nbytes] for at in positions])


class Replayer:
    """Makes a group's blocking calls that have a plan. In shared slots, a prompt one needs no steps and no new Call.

    This is the path of most calls in a training script, and it is counted in tenths of a microsecond. That is why
    `run` is one function. `new_call(verb, tag, timeout)` makes a Call for `replay`.
    """

    def __init__(self, scope: Scope, queue: WorkQueue, new_call: Callable[[str, Any, Any], Call]) -> None:
        self._scope = scope
        self._queue = queue
        self._new_call = new_call
        self._rounds = scope.rounds
        self._policy = scope.policy
        self._checks_tags = scope.settings.check_tags
        # Calls that have ended without steps, and can be used again. A signal handler's call needs a second one.
        self._idle_calls: list[Call] = []

    def run(self, plan: Plan, value: Any, tag: Any, timeout: Any) -> Any:
        """Makes the call, and returns its result."""
        queue = self._queue
        shared_slots = self._rounds.shared_slots
        if (
            not (shared_slots and plan.in_slots)
            # An async call may yet change the contents that `admits` looks at.
            or (plan.admits is not None and (queue.has_async_calls() or not plan.admits(value)))
            or (_has_handlers() and interrupts.handling() is Handling.INSIDE)
            or (timeout is not None and not ((type(timeout) is float or type(timeout) is int) and timeout > 0))
            or (PROFILER in _modules and getattr(_modules[PROFILER], "_is_profiler_enabled", False))
        ):
            return self._run_in_steps(plan, value, tag, timeout)
        last_tag, key = plan.last_tag
        if tag is not last_tag:
            if type(tag) is not str or len(tag) > MAX_TAG_SIZE or not tag.isascii():
                return self._run_in_steps(plan, value, tag, timeout)
            key = plan.key ^ _key_of_tag(tag) if tag and self._checks_tags else plan.key
            plan.last_tag = tag, key
        try:
            call = self._idle_calls.pop()
        except IndexError as error:
            interrupts.reraise_interrupt(error)
            call = Call(self._scope, self._scope.state.collectives, "", "")
            call.can_refuse = False
        call.verb = plan.verb
        call.tag = tag
        try:
            if queue.enter(call):
                key ^= call.number
                put, get = plan.in_slots[(shared_slots.stamp + 1) % PHASES]
                put(value)
                outcome = shared_slots.meet(key, self._policy.spins)
                if outcome is True or self._poll(call, shared_slots, plan, value, key, timeout):
                    result = get(value)
                    queue.leave(call)
                    self._idle_calls.append(call)
                    return result
                queue.finish(call)
        except BaseException as error:
            queue.abandon(call, error)
            raise
        return queue.outcome(call) if call.done else self._run_in_steps(plan, value, tag, timeout)

    def _poll(
        self, call: Call, shared_slots: SharedSlots, plan: Plan, value: Any, key: int, timeout: float | None
    ) -> bool:
        """Polls for a moment, and returns whether all ranks have come and agree.

        Otherwise the call is left with the steps with which to go on.
        """
        started = time.monotonic()
        call.handling = interrupts.handling() if _has_handlers() else Handling.NO_HANDLER
        call.timeout = timeout or self._scope.settings.timeout
        call.deadline = started + call.timeout
        call.steps = replay(call, plan, value, (shared_slots, key))
        while True:
            outcome = shared_slots.meet(key, 0, posts=False)
            if type(outcome) is bool:
                break
            call.parked = True  # a signal handler may now give it to the worker
            is_ready = self._policy.poll((outcome,))
            call.parked = False
            if not (is_ready and call.inline) or outcome.has_ended:
                break
        self._scope.state.waited += time.monotonic() - started
        if outcome is True:
            call.steps = NO_STEPS
        elif outcome and call.inline:
            call.blocked_on = (outcome,)
        return outcome is True

    def _run_in_steps(self, plan: Plan, value: Any, tag: Any, timeout: Any) -> Any:
        call = self._new_call(plan.verb, tag, timeout)
        return self._queue.run(call, replay(call, plan, value))
