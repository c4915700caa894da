"""Drives one call: advances its steps, reports it while it is stuck, and ends it when an abort comes.

The rules:

1. Steps run until they are blocked or done. What they raise goes to the group's state, which decides what it means.
2. A call that has made no progress for `REPORT_AFTER` is published as a `Wait`. The client's watchdog reads those on
   its own thread, and decides when to tell the master. A wait is published at once if its link has closed, a member
   has left, or its deadline has passed.
3. No call decides by itself that a peer is lost or late: a peer whose link has closed may be a victim too. The watchdog
   decides, and answers a wait with an *abort*, whose reason names the first cause.
4. An abort is for the wait as it was published. If the call has made progress since, the abort is dropped.
"""

from __future__ import annotations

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

E = TypeVar("E", bound=BaseException)

# Gives the steps with which a collective tells its peers that it cannot be made.
Refusal = Callable[[Call, Exception], Steps[None]]

# In seconds.
REPORT_AFTER = 0.5
_LONGEST_SLEEP = 0.25


class Driver:
    """Advances and ends a group's calls, on whichever thread has the call: its caller's, or the worker."""

    def __init__(self, state: GroupState, reporter: WaitReporter, refuse: Refusal) -> None:
        self._state = state
        self._reporter = reporter
        self._refuse = refuse
        self.unread = UnreadFailures(state)

    def advance(self, call: Call) -> None:
        """Runs the steps until the call is blocked or done. Only an interrupt is raised."""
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
            self._fail(call, as_mesh_error(call, error))
            return
        if call.phase is OPEN:
            self._state.complete(call)
        call.blocked_on = ()
        call.done = True

    def end_if_refused(self, call: Call) -> None:
        """Ends a call that may not go on, because its group is broken or closed."""
        if refusal := self._state.refusal(call):
            self._end(call, refusal)

    def fail_for_unread(self, call: Call) -> None:
        """Fails a blocking call if async ones have failed unread. A collective tells its peers, to keep in step."""
        if self._state.error:
            return
        if unread := self.unread.take():
            self._fail(call, unread)

    def apply_aborts(self) -> list[Call]:
        """Applies the aborts that have come, and returns the calls that they have ended."""
        ended = []
        while self._state.aborts:
            wait, reason = self._state.aborts.popleft()
            call = wait.call
            # If the wait has changed and is hopeless still, another abort will come.
            is_stale = not wait.overdue and (wait.since != call.since or any_ready(call.blocked_on))
            if call.done or call.queued.on_stack or is_stale:
                continue
            if error := self._state.abort(wait, reason):
                self._end(call, error)
                ended.append(call)
            else:
                call.blocked_on = ()
        return ended

    def _fail(self, call: Call, error: Exception) -> None:
        """Handles a failure of the call's own. If the opening round is still to come, the peers are told there."""
        if call.kind is COLLECTIVE and call.can_refuse and not self._state.error:
            call.steps = self._refuse(call, error)
            self.advance(call)
        else:
            self._state.fail(call, error)
            # The frames inside meshkit say nothing about another rank's fault.
            self._end(call, error.with_traceback(None) if isinstance(error, MeshError) else error)

    def _end(self, call: Call, error: BaseException) -> None:
        call.steps.close()
        call.blocked_on = ()
        call.error = error
        call.done = True


def as_mesh_error(call: Call, error: E) -> E | MeshError:
    """Turns a failure of the operating system's, such as a lack of descriptors, into one of meshkit's."""
    if not isinstance(error, OSError) or isinstance(error, MeshError):
        return error
    failure = MeshError(f"{call} failed: {describe_exception(error)}", [call.topology.rank])
    failure.__cause__ = error
    return failure


class WaitReporter:
    """Publishes a group's stuck calls to the client's watchdog.

    The thread that has the group's turn reports. The client sets `threatened`, and reads the rest.
    """

    def __init__(self, state: GroupState, publish: Callable[[list[Wait]], None] = lambda waits: None) -> None:
        self._state = state
        self._publish = publish
        self.published: list[Wait] = []
        # Whether those are all the calls that the group has under way.
        self.is_stuck = False
        # A member has left, so that even a new wait may be hopeless.
        self.threatened = False
        self.reported_at = -math.inf
        self._on_behalf: list[Wait] = []

    def report(self, blocked: Iterable[Call], overdue: Iterable[tuple[Call, Call]], now: float) -> float:
        """Publishes the waits that are due, and returns the seconds after which to report again.

        `overdue` pairs each call that is past its deadline with the one that holds it up.
        """
        self.reported_at = now
        waits = []
        pause = math.inf
        for call in blocked:
            call.since = since = call.since or now
            is_closed = LinkPath.CLOSED in [waitable.path for waitable in call.blocked_on]
            if now >= since + REPORT_AFTER or is_closed or self.threatened or call.kind is VIEW_CHANGE:
                waits += self._waits_of(call, call, since)
            else:
                pause = min(pause, since + REPORT_AFTER - now)
        for call, stuck in overdue:
            if found := self._waits_of(call, stuck, call.deadline - call.timeout):
                waits.append(found[0]._replace(overdue=True))
        self._replace(waits)
        self.is_stuck = pause == math.inf
        return min(pause, _LONGEST_SLEEP)

    def report_on_behalf(self, call: Call | None, since: float = 0.0, now: float = 0.0) -> None:
        """Reports a call from another thread, while its own is held up inside CUDA. None withdraws that report."""
        waits = []
        if call:
            call.site = call.site or stacks.call_site(call.thread)
            peer = self._state.view.members[call.topology.previous]
            wait = Wait(self._state, call, call, call.sequence, call.number, since, peer, LinkPath.DIRECT)
            waits.append(wait._replace(overdue=now >= call.deadline))
        if waits or self._on_behalf:
            self._on_behalf = waits
            self._publish(self.published + waits)

    def withdraw(self, call: Call) -> None:
        """Withdraws the waits of a call that makes progress or is done. Progress does not excuse an overdue one."""
        self.is_stuck = False
        self._replace([wait for wait in self.published if wait.stuck is not call or (wait.overdue and not call.done)])

    def withdraw_all(self) -> None:
        self.is_stuck = False
        self._replace([])

    def _replace(self, waits: list[Wait]) -> None:
        if waits != self.published:
            self._publish(waits + self._on_behalf)
            self.published = waits

    def _waits_of(self, call: Call, stuck: Call, since: float) -> list[Wait]:
        """Describes a stuck call: by one wait, or for a receive by one for each source."""
        # The watchdog names the calls' lines, which only this thread can look up.
        call.where()
        stuck.where()
        state = self._state
        # The most telling link comes first. Among equals the steps' order stands, which has receiving before sending.
        links = sorted(stuck.blocked_on, key=lambda waitable: -waitable.path)
        if stuck.kind is RECEIVE:
            paths = {link.peer: link.path for link in reversed(links)}
            waits = []
            for rank in stuck.peers:
                peer = state.view.members[rank]
                if peer != state.own:
                    sequence = state.messages(rank, stuck.topology.rank)
                    number = state.completed.get(sequence, 0) + 1
                    path = paths.get(peer, LinkPath.DIRECT)
                    waits.append(Wait(state, call, stuck, sequence, number, since, peer, path))
            return waits
        if not links:
            return []
        link, sending = links[0], False
        if link.path is LinkPath.DIRECT:
            # A blocked sender goes first, because the watchdog must probe its peer: TCP sends no keepalives then.
            senders = [each for each in links if isinstance(each, SendLink)]
            if senders:
                link, sending = senders[0], True
        return [Wait(state, call, stuck, stuck.sequence, stuck.number, since, link.peer, link.path, sending)]
