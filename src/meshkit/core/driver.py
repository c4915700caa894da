"""Takes a call's steps, one wait at a time, and has the group's state decide what each outcome means."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable
from typing import TypeVar

from meshkit.core.call import COLLECTIVE, OPEN, RECEIVE, VIEW_CHANGE, Call, Steps
from meshkit.core.group_state import GroupState, Wait
from meshkit.core.unread import UnreadFailures
from meshkit.core.waiting import any_ready
from meshkit.errors import MeshError
from meshkit.process import interrupts, stacks
from meshkit.text import describe_exception
from meshkit.transport.link import LinkPath, SendLink
from meshkit.v1 import master_pb2 as pb

E = TypeVar("E", bound=BaseException)

# The steps with which a collective tells its peers that it cannot be made.
Refusal = Callable[[Call, Exception], Steps[None]]


def as_mesh_error(call: Call, error: E) -> E | MeshError:
    """Turns a failure of the operating system's, such as a lack of descriptors, into one of meshkit's."""
    if not isinstance(error, OSError) or isinstance(error, MeshError):
        return error
    failure = MeshError(f"{call} failed: {describe_exception(error)}", [call.topology.rank])
    failure.__cause__ = error
    return failure


class Driver:
    """For the thread that drives the call: its caller's, or the group's worker."""

    def __init__(self, state: GroupState, reporter: WaitReporter, refuse: Refusal) -> None:
        self._state, self._reporter, self._refuse = state, reporter, refuse
        self.unread = UnreadFailures(state)

    def advance(self, call: Call) -> None:
        """Returns once the call is blocked or done. Only an interrupt is raised."""
        if call.since is not None:
            call.since = None
            self._reporter.withdraw(call)
        try:
            call.blocked_on = call.steps.send(None)
            return
        except StopIteration as end:
            if end.__traceback__ and end.__traceback__.tb_next:  # a handler's, and not the end of the steps
                raise
            call.result = end.value
        except Exception as error:
            interrupts.reraise_interrupt(error)
            self.fail(call, as_mesh_error(call, error))
            return
        if call.phase is OPEN:
            self._state.complete(call)
        call.blocked_on = ()
        call.done = True

    def fail(self, call: Call, error: Exception) -> None:
        if call.kind is COLLECTIVE and call.can_refuse and not self._state.error:
            call.steps = self._refuse(call, error)
            self.advance(call)
        else:
            self._state.fail(call, error)
            # The frames inside meshkit say nothing about another rank's fault.
            self.end(call, error.with_traceback(None) if isinstance(error, MeshError) else error)

    def end(self, call: Call, error: BaseException) -> None:
        call.steps.close()
        call.blocked_on, call.error, call.done = (), error, True

    def check(self, call: Call) -> None:
        """Ends a call that may not go on."""
        if refusal := self._state.refusal(call):
            self.end(call, refusal)

    def answer_for_unread(self, call: Call) -> None:
        """A blocking call fails for the async ones before it. A collective tells its peers, to keep in step."""
        if not self._state.error and (unread := self.unread.take()):
            self.fail(call, unread)

    def apply_aborts(self) -> list[Call]:
        """Returns the calls that they have ended."""
        ended = []
        while self._reporter.aborts:
            wait, verdict = self._reporter.aborts.popleft()
            call = wait.call
            # It is about the wait as it was. If that has changed and is hopeless still, another verdict will come.
            is_stale = not wait.overdue and (wait.since != call.since or any_ready(call.blocked_on))
            if call.done or call.on_stack or is_stale:
                continue
            if error := self._state.judge(wait, verdict):
                self.end(call, error)
                ended.append(call)
            else:
                call.blocked_on = ()
        return ended


# Nobody hears of a shorter wait, unless there is reason to think that it cannot end.
REPORT_AFTER = 0.5
_LONGEST_SLEEP = 0.25


class WaitReporter:
    """The thread that has the group's turn reports. The client adds verdicts, sets `threatened`, and reads the rest."""

    def __init__(self, state: GroupState, publish: Callable[[list[Wait]], None] = lambda waits: None) -> None:
        self._state, self._publish = state, publish
        self.aborts: collections.deque[tuple[Wait, pb.Departure]] = collections.deque()
        self.published: list[Wait] = []
        # Whether those are all that the group has under way.
        self.is_stuck = False
        # A member has left, so that even a new wait may be hopeless.
        self.threatened = False
        self.reported_at = -math.inf
        self._on_behalf: list[Wait] = []

    def report(self, blocked: Iterable[Call], overdue: Iterable[tuple[Call, Call]], now: float) -> float:
        """Returns when to report again. `overdue` pairs each call past its deadline with the one that holds it up."""
        waits, pause, self.reported_at = [], math.inf, now
        for call in blocked:
            call.since = since = call.since or now
            closed = LinkPath.CLOSED in [waitable.path for waitable in call.blocked_on]
            if now >= since + REPORT_AFTER or closed or self.threatened or call.kind is VIEW_CHANGE:
                waits += self._waits_of(call, call, since)
            else:
                pause = min(pause, since + REPORT_AFTER - now)
        for call, stuck in overdue:
            found = self._waits_of(call, stuck, call.deadline - call.timeout)
            waits += [wait._replace(overdue=True) for wait in found[:1]]
        self._replace(waits)
        self.is_stuck = pause == math.inf
        return min(pause, _LONGEST_SLEEP)

    def report_on_behalf(self, call: Call | None, since: float = 0.0, now: float = 0.0) -> None:
        """For another thread, while the one that has the turn is held up inside CUDA. None ends that."""
        state, waits = self._state, []
        if call:
            peer, overdue = state.view.members[call.topology.previous], now >= call.deadline
            call.site = call.site or stacks.call_site(call.thread)
            waits = [Wait(state, call, call, call.sequence, call.number, since, peer, LinkPath.DIRECT, overdue=overdue)]
        if waits or self._on_behalf:
            self._on_behalf = waits
            self._publish(self.published + waits)

    def withdraw(self, call: Call) -> None:
        """The call makes progress, which does not move a deadline, or it is done."""
        self.is_stuck = False
        self._replace([w for w in self.published if w.stuck is not call or (w.overdue and not call.done)])

    def withdraw_all(self) -> None:
        self.is_stuck = False
        self._replace([])

    def _replace(self, waits: list[Wait]) -> None:
        if waits != self.published:
            self._publish(waits + self._on_behalf)
            self.published = waits

    def _waits_of(self, call: Call, stuck: Call, since: float) -> list[Wait]:
        state, members = self._state, self._state.view.members
        call.where(), stuck.where()
        # Of equals the first, and steps name what they receive on ahead of what they send on.
        awaited = sorted(stuck.blocked_on, key=lambda waitable: -waitable.path)
        if stuck.kind is not RECEIVE:
            sending = [link for link in awaited if isinstance(link, SendLink) and link.path is LinkPath.DIRECT]
            return [
                Wait(state, call, stuck, stuck.sequence, stuck.number, since, link.peer, link.path, link in sending)
                for link in (sending if awaited and awaited[0].path is LinkPath.DIRECT and sending else awaited)[:1]
            ]
        waits, paths = [], {waitable.peer: waitable.path for waitable in reversed(awaited)}
        for rank in stuck.peers:
            if (peer := members[rank]) != state.own:
                sequence = state.messages(rank, stuck.topology.rank)
                number = state.completed.get(sequence, 0) + 1
                waits.append(Wait(state, call, stuck, sequence, number, since, peer, paths.get(peer, LinkPath.DIRECT)))
        return waits
