"""Takes a call's steps, one wait at a time, and has the group's state decide what each outcome means."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from meshkit.core.call import COLLECTIVE, OPEN, Call, Steps
from meshkit.core.state import GroupState
from meshkit.core.unread import UnreadFailures
from meshkit.core.waiting import any_ready
from meshkit.core.watching import WaitReporter
from meshkit.errors import MeshError
from meshkit.process import interrupts
from meshkit.text import describe_exception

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

    def apply_verdicts(self) -> list[Call]:
        """Returns the calls that they have ended."""
        ended = []
        while self._reporter.verdicts:
            wait, verdict = self._reporter.verdicts.popleft()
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
