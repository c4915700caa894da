"""Makes a call that has a plan. With shared slots it needs neither steps nor a new Call, unless it has to wait long.

This is the path of most calls in a training script, and it is counted in tenths of a microsecond.
"""

from __future__ import annotations

import sys
import time
from typing import Any

from meshkit.collectives.plans import Plan, key_of_tag, replay
from meshkit.core.call import NO_STEPS, Call
from meshkit.core.instrumentation import PROFILER
from meshkit.process import interrupts
from meshkit.process.interrupts import Handling
from meshkit.runtime.communicator import MAX_TAG_SIZE, Communicator
from meshkit.transport.slots import PHASES, SharedSlots

_modules, _has_handlers = sys.modules, interrupts.has_handlers


class Replayer:
    """For one group."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator, self._queue = communicator, communicator.queue
        self._rounds, self._policy = communicator.scope.rounds, communicator.queue.policy
        self._checks_tags = communicator.settings.check_tags
        self._spare: list[Call] = []

    def run(self, plan: Plan, value: Any, tag: Any, timeout: Any) -> Any:
        queue, shared_slots, (last_tag, key) = self._queue, self._rounds.shared_slots, plan.last_tag
        if (
            not (shared_slots and plan.in_slots)
            or (plan.admits is not None and (queue.has_async_calls() or not plan.admits(value)))
            or (_has_handlers() and interrupts.handling() is Handling.INSIDE)
            or (timeout is not None and not ((type(timeout) is float or type(timeout) is int) and timeout > 0))
            or (PROFILER in _modules and getattr(_modules[PROFILER], "_is_profiler_enabled", False))
        ):
            return self._in_steps(plan, value, tag, timeout)
        if tag is not last_tag:
            if type(tag) is not str or len(tag) > MAX_TAG_SIZE or not tag.isascii():
                return self._in_steps(plan, value, tag, timeout)
            key = plan.key ^ key_of_tag(tag) if tag and self._checks_tags else plan.key
            plan.last_tag = tag, key
        try:
            call = self._spare.pop()
        except IndexError as error:
            call = self._new_call(error)
        call.verb, call.tag = plan.verb, tag
        try:
            if queue.enter(call):
                key ^= call.number
                put, get = plan.in_slots[(shared_slots.stamp + 1) % PHASES]
                put(value)
                if shared_slots.meet(key, self._policy.spins) is True or self._poll(
                    call, shared_slots, plan, value, key, timeout
                ):
                    result = get(value)
                    queue.leave(call)
                    self._spare.append(call)
                    return result
                queue.finish(call)
        except BaseException as error:
            queue.abandon(call, error)
            raise
        return queue.outcome(call) if call.done else self._in_steps(plan, value, tag, timeout)

    def _new_call(self, error: IndexError) -> Call:
        interrupts.reraise_interrupt(error)
        call = Call(self._communicator.scope, self._queue.state.collectives, "", "")
        call.can_refuse = False
        return call

    def _poll(
        self, call: Call, shared_slots: SharedSlots, plan: Plan, value: Any, key: int, timeout: float | None
    ) -> bool:
        """Returns whether all have come and agree. Otherwise the call has the steps with which to go on."""
        started = time.monotonic()
        call.handling = interrupts.handling() if _has_handlers() else Handling.NO_HANDLER
        call.timeout = timeout or self._communicator.settings.timeout
        call.deadline, call.steps = started + call.timeout, replay(call, plan, value, (shared_slots, key))
        while type(outcome := shared_slots.meet(key, 0, posts=False)) is not bool:
            call.parked = True  # a signal handler may now give it to the worker
            is_ready = self._policy.poll((outcome,))
            call.parked = False
            if not (is_ready and call.inline) or outcome.has_ended:
                break
        self._queue.state.waited += time.monotonic() - started
        if outcome is True:
            call.steps = NO_STEPS
        elif outcome and call.inline:
            call.blocked_on = (outcome,)
        return outcome is True

    def _in_steps(self, plan: Plan, value: Any, tag: Any, timeout: Any) -> Any:
        call = self._communicator.collective(plan.verb, tag, timeout)
        return self._queue.run(call, replay(call, plan, value))
