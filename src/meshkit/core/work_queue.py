"""Decides which thread drives each of a group's calls, and in what order.

A blocking call runs on its caller's thread if nothing is ahead of it. The worker takes every other, and also takes
a call over when something else needs the links, or when a signal handler may.

A handler can run at nearly any point of this file, raise there, or make calls of its own. So no lock is held, and
`abandon` can tidy up from any point.
"""

from __future__ import annotations

import math
import threading
import time
from _thread import get_ident
from collections.abc import Callable
from sys import modules as _modules
from typing import Any, TypeVar

from meshkit.core import unread
from meshkit.core.call import (
    ANY_SOURCE,
    COLLECTIVE,
    NO_STEPS,
    OPEN,
    PREPARING,
    RECEIVE,
    SEND,
    TASK,
    VIEW_CHANGE,
    Call,
    Steps,
    no_steps,
)
from meshkit.core.driver import Driver, Refusal, WaitReporter, as_mesh_error
from meshkit.core.future import CallFuture, Latch
from meshkit.core.group_state import GroupState
from meshkit.core.instrumentation import PROFILER, traced
from meshkit.core.threads import current, this_thread
from meshkit.core.waiting import Sleep, WaitPolicy, any_ready
from meshkit.core.worker import Turn, Worker
from meshkit.errors import MeshError
from meshkit.process import interrupts, stacks
from meshkit.text import format_duration, warn
from meshkit.transport.sockets import Wakeup

T = TypeVar("T")

# For the worker to let go of a call's buffers, or to end. One that is inside torch at exit aborts the process.
_STOP_TIME = 2.0
# A handler that shuts down gives the call that it has interrupted this long, since the peers are likely in it.
_HANDLERS_PATIENCE = 2.0


class WorkQueue:
    def __init__(self, state: GroupState, reporter: WaitReporter, policy: WaitPolicy, refuse: Refusal) -> None:
        self.state, self.reporter, self.policy = state, reporter, policy
        # Whether blocking calls from several threads take turns, where they are otherwise refused.
        self.shared_by_threads = False
        # Frees what the calls have used. It is told whether to wait for that.
        self.on_stop: Callable[[bool], None] = lambda wait: None
        # How many the script's own threads have made; and the threads in a callback that came after further ones.
        self.async_collectives = 0
        self.in_late_callback: set[int] = set()
        self.wakeup = Wakeup()
        self._turn: Turn = {}
        self._caller: dict[None, Call] = {}  # at most one: the blocking call that a thread is in
        self._driver = Driver(state, reporter, refuse)
        self.unread = self._driver.unread
        self._worker = worker = Worker(state, self._driver, reporter, policy, self._turn, self.wakeup)
        self._inbox, self._backlogs = worker.inbox, worker.backlogs

    def on_worker(self) -> Call | None:
        """The call whose task or callback this thread is in, if it is the worker."""
        return self._worker.inside if get_ident() == self._worker.ident else None

    def is_stuck(self) -> bool:
        """Whether all that it has under way has been reported as waiting."""
        return not self._inbox and (self.reporter.is_stuck or not (self._turn or self._backlogs))

    def has_async_calls(self) -> bool:
        """Whether any are under way, and so may yet change the script's buffers."""
        return bool(self._inbox or self._backlogs)

    def has_exported_calls(self) -> bool:
        return any(call.exported for call in self._worker.pending())

    def open_calls(self) -> list[Call]:
        """For any thread."""
        calls = dict.fromkeys([*self._caller.copy().values(), *self._worker.pending()])
        return [call for call in calls if call.phase is OPEN and not call.done]

    # ---- For a call's steps ----

    def begin(self, call: Call) -> bool:
        """Gives the call its number and the group's links. If they are taken, the steps must yield and ask again."""
        if call.inline and (self._turn.setdefault(None, call) is not call or self._inbox or self._backlogs):
            return False
        self.state.open(call)
        return True

    def complete(self, call: Call) -> None:
        self.state.complete(call)
        self._release(call)

    def wake_receives(self, sequence: int, tag: str) -> None:
        """Says that a message has come. Any thread may."""
        if self._backlogs or self._inbox:
            self._worker.to_wake.extend([(sequence, tag), (ANY_SOURCE, tag)])
            self._worker.wake()

    # ---- For callers ----

    def run(self, call: Call, steps: Steps[T]) -> T:
        """Returns the call's result, or raises its error."""
        thread = this_thread.ident
        try:
            if call.steps is NO_STEPS:
                call.steps = traced(call, steps) if PROFILER in _modules else steps
            outer = call.outer = current.get(thread)
            call.thread = thread
            current[thread] = call
            caller = self._caller.setdefault(None, call)
            if outer or caller is not call or self._inbox or self._backlogs or self.state.error or self.unread:
                self._run_beside_others(call, caller)
                self._leave(thread, call)
            else:
                self._driver.advance(call)
                if call.done:
                    self._release(call)
                else:
                    self._carry_on(call)
                del self._caller[None]
                current[thread] = None
        except BaseException as error:
            self.abandon(call, error)
            if isinstance(error, OSError) and not (isinstance(error, MeshError) or interrupts.is_interrupt(error)):
                raise as_mesh_error(call, error) from error
            raise
        return self.outcome(call)  # type: ignore[no-any-return]

    def outcome(self, call: Call) -> Any:
        if call.error is None:
            return call.result
        self.unread.mark_read(call)
        raise call.error

    def enter(self, call: Call) -> bool:
        """Opens a collective that has no steps yet, if nothing is in its way. Its caller makes it, and then calls
        `leave`; or gives it steps for `finish`; or after an exception calls `abandon`. The call may be used again.
        """
        thread = call.thread = this_thread.ident
        if current.get(thread):
            return False
        call.phase = PREPARING
        current[thread] = call
        if (
            self._caller.setdefault(None, call) is call
            and self._turn.setdefault(None, call) is call
            and not (self._inbox or self._backlogs or self.state.error or self.unread or self.in_late_callback)
        ):
            self.state.open(call)
            return True
        self._release(call)
        self._leave(thread, call)
        return False

    def leave(self, call: Call) -> None:
        self.state.complete(call)
        del self._turn[None]
        del self._caller[None]
        current[call.thread] = None
        if self._inbox:
            self._worker.wake()

    def finish(self, call: Call) -> None:
        if call.inline:
            polled = call.blocked_on
            self._driver.advance(call)
            if polled and call.blocked_on == polled:
                call.since = time.monotonic()  # so it sleeps now
        self._carry_on(call)
        self._leave(call.thread, call)

    def submit(self, call: Call, steps: Steps[T], owner: object) -> CallFuture[T]:
        if call.steps is NO_STEPS:
            call.steps = steps if call.kind is TASK else traced(call, steps)
        self.check_order(call)
        if call.backlog is COLLECTIVE and not self.on_worker():
            self.async_collectives += 1
        future: CallFuture[T]
        future = call.future = CallFuture(call, owner)
        call.awaited = False
        try:
            self._hand_over(call)
        except BaseException as error:
            self.state.interrupt(call, error)
            self._worker.wake()
            raise
        return future

    def refuse_late_callback(self, verb: str) -> None:
        """For a collective without a tag. It breaks the group, since Python only logs what a callback raises."""
        if get_ident() in self.in_late_callback:
            cause = (
                f"has called {verb}() in a callback that was added after later async calls, so the order of those "
                "calls is chance. Add such a callback right after its own call, or give its calls a tag"
            )
            self.state.give_up(error := MeshError(f"this rank {cause}"), cause)
            raise error

    def check_order(self, call: Call) -> None:
        """For an async call, which a signal handler may be making."""
        if refusal := _keep_behind(current.get(get_ident()), call):
            raise refusal

    def wait(self, call: Call, timeout: float, polls: bool = False) -> bool:
        """Returns whether a call that the worker has is done. `polls` says that the script goes on afterwards."""
        if call.latch.is_set:
            return True
        if not self._worker.is_started:  # in a forked child
            raise self.state.refusal() or AssertionError
        if not call.awaited and timeout:
            call.restart_clock(time.monotonic())
            call.awaited = True
            if call.kind is RECEIVE:
                self.wake_receives(call.sequence, call.tag)
        thread = this_thread.ident
        if thread == self._worker.ident:
            self._worker.drive(lambda: call.latch.is_set, time.monotonic() + timeout)
            return call.latch.is_set
        outer = current.get(thread)
        if outer is not call and (busy := _make_way(outer)):
            raise MeshError(
                f"a signal handler has interrupted {busy} while that was busy, so it cannot wait for {call}. "
                "That call has been made, and goes on once the handler returns: wait for it then"
            )
        started = time.monotonic()
        try:
            current[thread] = None if polls else call
            return call.latch.wait(timeout)
        finally:
            current[thread] = outer
            self._count_wait(call, time.monotonic() - started)

    def drain(self, patience: float = math.inf) -> None:
        """Waits for the async calls, but for no receive, which may never be answered."""
        interrupted = current.get(get_ident())
        if interrupted:
            patience = min(patience, _HANDLERS_PATIENCE)
        if self.on_worker() or _make_way(interrupted, patience):
            return
        for call in self._worker.pending():
            if call.kind is not RECEIVE and (call.future or call is interrupted) and not self.wait(call, patience):
                cause = f"left while its {call} at {call.where()} had waited {format_duration(patience)}"
                self.state.leave_early(cause)
                if not interrupted:
                    warn(f"{self.state.name([self.state.own])} {cause}. Wait for an async call before the script ends")
                    unread.note_abandoned_call()
                return

    def stop(self, wait: bool) -> None:
        """For a group that has been closed. Calls that are left fail."""
        self.wakeup.wake()
        self._worker.stop()
        if wait:
            self._worker.join(_STOP_TIME)
        self.on_stop(wait)
        self.wakeup.close()
        self.unread.report()

    def disown(self, error: MeshError) -> None:
        """In a forked child, which has no worker, and must not speak for its parent."""
        self.state.end(error)
        self.unread.clear()
        self._inbox.clear()
        self._backlogs.clear()
        self._worker.is_started = False

    # ---- Blocking calls ----

    def _run_beside_others(self, call: Call, other: Call) -> None:
        if inside := self.on_worker():
            call.outer, call.site = call.outer or inside, inside.site
            self._hand_over(call)
            self.wait(call, math.inf)
            return
        if other.thread not in (call.thread, self._worker.ident) and not self.shared_by_threads:
            call.error = self.state.refusal() if self.state.closed else _clash(call, other)
        else:
            busy = _make_way(call.outer)
            call.error = _refusal(busy, call) if busy else _keep_behind(call.outer, call)
        if call.error:
            call.done = True
        elif self._worker.may_have_collectives():
            self._await_earlier_collectives(call)
        for step in (self._driver.check, self._driver.answer_for_unread, self._driver.advance):
            if call.inline and not call.done:
                step(call)
        self._carry_on(call)

    def _await_earlier_collectives(self, call: Call) -> None:
        """They may be writing what the call is to send. An empty task stands in line for it, with its deadline."""
        task = Call(call.scope, call.sequence, call.verb, call.tag)
        task.kind, task.steps, task.may_expire, task.polls = TASK, no_steps(), call.may_expire, call.polls
        task.timeout, task.deadline = call.timeout, call.deadline
        self._hand_over(task)
        call.site, call.gate, call.parked = task.site, task, True
        started = time.monotonic()
        task.latch.wait()
        call.gate, call.parked = None, False
        self._count_wait(call, time.monotonic() - started)
        if task.error and call.inline and call.kind is not VIEW_CHANGE:
            call.error, call.done = task.error, True

    def _carry_on(self, call: Call) -> None:
        """After its first steps, which are all that a prompt call takes."""
        while not call.done and call.inline:
            if call.phase is not OPEN or self._inbox or (not call.blocked_on and self._can_start_worker()):
                self._hand_over(call)
            elif not call.blocked_on or self._wait_inline(call):
                self._driver.advance(call)
        if call.inline:
            self._release(call)
        else:
            self.wait(call, math.inf)

    def _can_start_worker(self) -> bool:
        with interrupts.suppress(RuntimeError):
            self._worker.start()
        return self._worker.is_started

    def _wait_inline(self, call: Call) -> bool:
        """Returns whether the call can go on. While it is parked, a handler may give it to the worker."""
        started = time.monotonic()
        call.parked = True
        ready = call.since is None and self.policy.poll(call.blocked_on)
        call.parked = False
        now = time.monotonic()
        self._count_wait(call, now - started)
        if not call.inline or (ready and now < call.deadline):
            return call.inline
        pause = self.reporter.report([call], [(call, call)] if now >= call.deadline else [], now)
        if not (ready or self.state.closed or self.reporter.aborts):
            sleep = Sleep(
                call.blocked_on, self.wakeup, min(pause, call.deadline - now) if now < call.deadline else pause
            )
            call.parked = True
            sleep.block()
            call.parked = False
            self._count_wait(call, time.monotonic() - now)
            if not call.inline:
                return False
            sleep.finish()
        self._driver.apply_aborts()
        if not call.done:
            self._driver.check(call)
        return not call.done and any_ready(call.blocked_on)

    def _count_wait(self, call: Call, seconds: float) -> None:
        """A side thread that waits for messages holds up nobody."""
        if not call.peers or get_ident() == threading.main_thread().ident:
            self.state.waited += seconds

    def _hand_over(self, call: Call) -> None:
        worker = self._worker
        call.site = call.site or stacks.call_site()
        if call.capture_context:
            call.context = call.capture_context()
        if call.future is None:
            call.latch = Latch()
        call.inline = call.parked = False
        if not self.state.closed:
            worker.start()
            worker.submit(call)
            self._release(call)
            worker.wake()
        if self.state.closed and not call.latch.wait(_STOP_TIME if worker.has(call) else 0):
            call.error, call.done = self.state.refusal(), True  # the worker has stopped
            call.future.resolve() if call.future else call.latch.set()

    def _release(self, call: Call) -> None:
        if self._turn.get(None) is call:
            if self.reporter.published:
                self.reporter.withdraw_all()
            del self._turn[None]
            if self._inbox:
                self._worker.wake()

    def _leave(self, thread: int, call: Call) -> None:
        if self._caller.get(None) is call:
            del self._caller[None]
        if current.get(thread) is call:
            current[thread] = None if thread == self._worker.ident else call.outer

    def abandon(self, call: Call, error: BaseException) -> None:
        thread = get_ident()
        self._leave(thread, call)
        if not call.done:
            self.state.interrupt(call, error)
        self.unread.accept_break()
        self._release(call)
        self._worker.wake()
        if not self._worker.has(call):
            call.steps.close()
        elif thread != self._worker.ident:
            call.latch.wait(_STOP_TIME)


def _make_way(interrupted: Call | None, patience: float = math.inf) -> Call | None:
    """For a signal handler that is about to wait. Has the worker finish the calls that it has interrupted.

    Returns one that keeps its group's links, since it was interrupted in the middle of a step.
    """
    while interrupted:
        if interrupted.parked:
            _give_to_worker(interrupted, patience)
        elif interrupted.scope.queue._turn.get(None) is interrupted:
            return interrupted
        interrupted = interrupted.outer
    return None


def _keep_behind(interrupted: Call | None, call: Call) -> MeshError | None:
    """A signal handler's call must not overtake one that the handler has interrupted, and that has no number yet."""
    queue = call.scope.queue
    while interrupted:
        is_ahead = interrupted.phase is not PREPARING or interrupted.done or queue._worker.has(interrupted)
        if not is_ahead and interrupted.scope.queue is queue and interrupted.backlog == call.backlog:
            if not interrupted.parked:
                return _refusal(interrupted, call)
            _give_to_worker(interrupted, math.inf)
        interrupted = interrupted.outer
    return None


def _give_to_worker(parked: Call, patience: float) -> None:
    # Only a send would not wait there for the collectives that it is behind.
    if parked.gate and parked.kind is SEND and not parked.gate.latch.wait(patience):
        return
    parked.scope.queue._hand_over(parked)


def _refusal(interrupted: Call, call: Call) -> MeshError:
    return MeshError(
        f"a signal handler has interrupted {interrupted} while that was busy, and {call} cannot go ahead of it, so "
        "it has not been made. Have the handler set a flag, and make the call after it"
    )


def _clash(call: Call, other: Call) -> MeshError:
    name = next((each.name for each in threading.enumerate() if each.ident == other.thread), other.thread)
    return MeshError(
        f"two threads are using this group at once, so the order of their calls is chance: {call} in "
        f"{threading.current_thread().name!r}, and {other} in {name!r}. "
        "Give each thread a group of its own, from new_group() or connect()"
    )
