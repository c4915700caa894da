"""The work queue: decides which thread drives each of a group's calls, and in what order.

The rules:

1. One thread at a time has the group's *turn*, and only that thread touches its links.
2. A blocking call runs *inline*, on its caller's thread, if nothing is ahead of it. So a prompt call wakes no thread.
3. The group's worker (`worker.py`) drives every other call. It also takes an inline call over when something else
   needs the links, or when a signal handler may need them (`reentrancy.py`).
4. A blocking call comes after the async collectives before it, and raises their failures if nobody has read them.
5. Blocking calls from two threads at once are refused, since their order would be chance.
6. A call that is blocked polls briefly, and then sleeps. Between sleeps it reports its wait, and applies the aborts
   that have come for it (`driver.py`).
7. A signal handler can run at nearly any point of this file, raise there, or make calls of its own. So no lock is
   held, and `abandon` can tidy up from any point.
"""

from __future__ import annotations

import math
import threading
import time
from _thread import get_ident
from collections.abc import Callable
from sys import modules as _modules
from typing import Any, TypeVar

from meshkit.core import reentrancy, unread
from meshkit.core.call import (
    ANY_SOURCE,
    NO_STEPS,
    NOT_QUEUED,
    OPEN,
    PREPARING,
    RECEIVE,
    TASK,
    VIEW_CHANGE,
    Call,
    Queued,
    Steps,
    no_steps,
)
from meshkit.core.driver import Driver, Refusal, WaitReporter, as_mesh_error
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

# The worker gets this long to let go of a call's buffers, or to end. One inside torch at exit aborts the process.
_STOP_TIME = 2.0
# A handler that shuts down gives the call that it has interrupted this long, since the peers are likely in it.
_HANDLERS_PATIENCE = 2.0


class WorkQueue:
    """Runs one group's calls. `refuse` gives the steps with which a collective tells its peers that it has failed."""

    def __init__(self, state: GroupState, reporter: WaitReporter, policy: WaitPolicy, refuse: Refusal) -> None:
        self.state = state
        self.reporter = reporter
        self.policy = policy
        # Any thread rings it to end the sleep of the one that has the turn.
        self.wakeup = Wakeup()
        # Whether blocking calls from several threads take turns, as in torch, and are not refused.
        self.shared_by_threads = False
        # Frees what the calls have used. It is told whether to wait for that.
        self.on_stop: Callable[[bool], None] = lambda wait: None
        # For `future.py`: how many async collectives the script has made, and the threads in a late callback.
        self.async_collectives = 0
        self.in_late_callback: set[int] = set()
        self._turn: Turn = {}
        # The blocking call that a thread is in, if there is one. It is claimed as the turn is.
        self._caller: dict[None, Call] = {}
        self._driver = Driver(state, reporter, refuse)
        self.unread = self._driver.unread
        self._worker = Worker(state, self._driver, reporter, policy, self._turn, self.wakeup)
        self._inbox = self._worker.inbox
        self._backlogs = self._worker.backlogs

    # ---- The turn ----

    def begin(self, call: Call) -> bool:
        """Opens a call if it can have the turn. The worker has the turn already, for all its calls."""
        # `setdefault` claims the turn and names its holder in one step, which no thread or handler can interrupt.
        if call.inline and (self._turn.setdefault(None, call) is not call or self._inbox or self._backlogs):
            return False
        self.state.open(call)
        return True

    def complete(self, call: Call) -> None:
        self.state.complete(call)
        self._release_turn(call)

    def has_turn(self, call: Call) -> bool:
        return self._turn.get(None) is call

    def _release_turn(self, call: Call) -> None:
        if self._turn.get(None) is call:
            if self.reporter.published:
                self.reporter.withdraw_all()
            del self._turn[None]
            if self._inbox:
                self._worker.wake()

    # ---- Blocking calls ----

    def run(self, call: Call, steps: Steps[T]) -> T:
        """Makes a blocking call. Returns its result, or raises its error."""
        thread = this_thread.ident
        try:
            if call.steps is NO_STEPS:  # otherwise its arguments were wrong, and it has steps that say so
                call.steps = traced(call, steps) if PROFILER in _modules else steps
            outer = call.outer = current.get(thread)
            call.thread = thread
            current[thread] = call
            caller = self._caller.setdefault(None, call)
            if outer or caller is not call or self._inbox or self._backlogs or self.state.error or self.unread:
                self._run_beside_others(call, caller)
                self._restore_thread(thread, call)
            else:
                self._driver.advance(call)
                if call.done:
                    self._release_turn(call)
                else:
                    self._run_to_end(call)
                del self._caller[None]
                current[thread] = None
        except BaseException as error:
            self.abandon(call, error)
            if isinstance(error, OSError) and not (isinstance(error, MeshError) or interrupts.is_interrupt(error)):
                raise as_mesh_error(call, error) from error
            raise
        return self.outcome(call)  # type: ignore[no-any-return]

    def outcome(self, call: Call) -> Any:
        """Returns the result of a call that is done, or raises its error."""
        if call.error is None:
            return call.result
        self.unread.mark_read(call)
        raise call.error

    def abandon(self, call: Call, error: BaseException) -> None:
        """Tidies up after an exception that has left a blocking call at any point, such as a signal handler's."""
        thread = get_ident()
        self._restore_thread(thread, call)
        if not call.done:
            self.state.interrupt(call, error)
        self.unread.accept_break()
        self._release_turn(call)
        self._worker.wake()
        if not self._worker.has(call):
            call.steps.close()
        elif thread != self._worker.ident:
            call.queued.latch.wait(_STOP_TIME)

    def _run_beside_others(self, call: Call, other: Call) -> None:
        """Makes a blocking call that has something in its way. `other` is the one that a thread entered first."""
        if task := self.on_worker():
            call.outer = call.outer or task
            call.site = task.site
            self.hand_over(call)
            self.wait(call, math.inf)
            return
        if other.thread not in (call.thread, self._worker.ident) and not self.shared_by_threads:
            call.error = self.state.refusal() if self.state.closed else _two_threads(call, other)
        elif busy := reentrancy.make_way(call.outer):
            call.error = reentrancy.cannot_overtake(busy, call)
        else:
            call.error = reentrancy.keep_behind(call.outer, call)
        if call.error:
            call.done = True
        elif self._worker.may_have_collectives():
            self._await_earlier_collectives(call)
        for action in (self._driver.end_if_refused, self._driver.fail_for_unread, self._driver.advance):
            if call.inline and not call.done:
                action(call)
        self._run_to_end(call)

    def _await_earlier_collectives(self, call: Call) -> None:
        """Waits for the async collectives, which may be writing what the call is to send.

        An empty task is queued behind them, with the call's deadline.
        """
        gate = Call(call.scope, call.sequence, call.verb, call.tag, TASK)
        gate.steps = no_steps()
        gate.timeout, gate.deadline, gate.timeout_mode = call.timeout, call.deadline, call.timeout_mode
        self.hand_over(gate)
        call.site = gate.site
        call.gate = gate
        call.parked = True
        started = time.monotonic()
        gate.queued.latch.wait()
        call.gate = None
        call.parked = False
        self._count_wait(call, time.monotonic() - started)
        if gate.error and call.inline and call.kind is not VIEW_CHANGE:
            call.error = gate.error
            call.done = True

    def _run_to_end(self, call: Call) -> None:
        """Drives a blocking call after its first steps, which are all that a prompt call takes."""
        while not call.done and call.inline:
            # The worker takes a call that has not got the turn, that others are queued with, or whose steps have asked
            # for the worker by yielding nothing to wait for.
            if call.phase is not OPEN or self._inbox or (not call.blocked_on and self._can_start_worker()):
                self.hand_over(call)
            elif not call.blocked_on or self._wait_inline(call):
                self._driver.advance(call)
        if call.inline:
            self._release_turn(call)
        else:
            self.wait(call, math.inf)

    def _wait_inline(self, call: Call) -> bool:
        """Polls, or sleeps once, for what the call is blocked on. Returns whether this thread can advance it."""
        started = time.monotonic()
        call.parked = True
        ready = call.since is None and self.policy.poll(call.blocked_on)
        call.parked = False
        now = time.monotonic()
        self._count_wait(call, now - started)
        if not call.inline:  # a signal handler has given it to the worker
            return False
        is_overdue = now >= call.deadline
        if ready and not is_overdue:
            return True

        pause = self.reporter.report([call], [(call, call)] if is_overdue else [], now)
        if not (ready or self.state.closed or self.state.aborts):
            sleep = Sleep(call.blocked_on, self.wakeup, pause if is_overdue else min(pause, call.deadline - now))
            call.parked = True
            sleep.block()
            call.parked = False
            self._count_wait(call, time.monotonic() - now)
            if not call.inline:
                return False
            sleep.finish()
        self._driver.apply_aborts()
        if not call.done:
            self._driver.end_if_refused(call)
        return not call.done and any_ready(call.blocked_on)

    def _count_wait(self, call: Call, seconds: float) -> None:
        """Adds to the time that the script has waited. A side thread that waits for messages holds up nobody."""
        if not call.peers or get_ident() == threading.main_thread().ident:
            self.state.waited += seconds

    def _restore_thread(self, thread: int, call: Call) -> None:
        """Records that the thread is no longer in the call."""
        if self._caller.get(None) is call:
            del self._caller[None]
        if current.get(thread) is call:
            current[thread] = None if thread == self._worker.ident else call.outer

    # ---- Blocking calls that have a plan, and need no steps unless they must wait ----

    def enter(self, call: Call) -> bool:
        """Opens a collective that has no steps, if nothing is in its way.

        After True, the caller makes the call by itself and calls `leave`, or gives it steps and calls `finish`.
        After an exception it calls `abandon`.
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
        self._release_turn(call)
        self._restore_thread(thread, call)
        return False

    def leave(self, call: Call) -> None:
        """Completes a call that was entered. The Call object may be used again."""
        self.state.complete(call)
        del self._turn[None]
        del self._caller[None]
        current[call.thread] = None
        if self._inbox:
            self._worker.wake()

    def finish(self, call: Call) -> None:
        """Runs the steps that an entered call has been given, until it is done."""
        if call.inline:
            polled = call.blocked_on
            self._driver.advance(call)
            if polled and call.blocked_on == polled:
                call.since = time.monotonic()  # it has polled for that already, and now sleeps at once
        self._run_to_end(call)
        self._restore_thread(call.thread, call)

    # ---- Calls that the worker drives ----

    def submit(self, call: Call) -> None:
        """Gives the worker an async call."""
        try:
            self.hand_over(call)
        except BaseException as error:
            self.state.interrupt(call, error)
            self._worker.wake()
            raise

    def hand_over(self, call: Call) -> None:
        """Gives a call to the worker, on the caller's thread. In a closed group the call fails."""
        worker = self._worker
        call.site = call.site or stacks.call_site()
        if capture := call.gpu.capture_context:
            call.gpu = call.gpu._replace(context=capture())
        if call.queued is NOT_QUEUED:
            call.queued = Queued()
        call.inline = call.parked = False
        if not self.state.closed:
            worker.start()
            worker.submit(call)
            self._release_turn(call)
            worker.wake()
        if self.state.closed and not call.queued.latch.wait(_STOP_TIME if worker.has(call) else 0):
            call.error = self.state.refusal()  # the worker has stopped
            call.done = True
            worker.resolve(call)

    def wait(self, call: Call, timeout: float, polls: bool = False) -> bool:
        """Waits for a call that the worker has, and returns whether it is done.

        `polls` says that the script goes on after the timeout, so that this wait is no part of a deadlock.
        """
        queued = call.queued
        if queued.latch.is_set:
            return True
        if not self._worker.is_started:  # in a forked child
            raise self.state.refusal() or AssertionError
        if not queued.awaited and timeout:
            call.restart_clock(time.monotonic())
            queued.awaited = True
            if call.kind is RECEIVE:
                self.wake_receives(call.sequence, call.tag)
        thread = this_thread.ident
        if thread == self._worker.ident:  # in a task or a callback
            self._worker.drive(lambda: queued.latch.is_set, time.monotonic() + timeout)
            return queued.latch.is_set
        outer = current.get(thread)
        busy = None if outer is call else reentrancy.make_way(outer)
        if busy:
            raise reentrancy.cannot_wait(busy, call)
        started = time.monotonic()
        try:
            current[thread] = None if polls else call
            return queued.latch.wait(timeout)
        finally:
            current[thread] = outer
            self._count_wait(call, time.monotonic() - started)

    def wake_receives(self, sequence: int, tag: str) -> None:
        """Tells the worker that a message has come. Any thread may."""
        if self._backlogs or self._inbox:
            self._worker.to_wake.extend([(sequence, tag), (ANY_SOURCE, tag)])
            self._worker.wake()

    def _can_start_worker(self) -> bool:
        with interrupts.suppress(RuntimeError):
            self._worker.start()
        return self._worker.is_started

    # ---- Queries, for any thread ----

    def on_worker(self) -> Call | None:
        """Returns the call whose task or callback this thread is in, if this thread is the worker."""
        return self._worker.inside if get_ident() == self._worker.ident else None

    def worker_has(self, call: Call) -> bool:
        return self._worker.has(call)

    def is_stuck(self) -> bool:
        """Returns whether every call that is under way has been reported as waiting."""
        return not self._inbox and (self.reporter.is_stuck or not (self._turn or self._backlogs))

    def has_async_calls(self) -> bool:
        """Returns whether async calls are under way, which may yet change the script's buffers."""
        return bool(self._inbox or self._backlogs)

    def has_exported_calls(self) -> bool:
        return any(call.queued.exported for call in self._worker.pending())

    def open_calls(self) -> list[Call]:
        calls = dict.fromkeys([*self._caller.copy().values(), *self._worker.pending()])
        return [call for call in calls if call.phase is OPEN and not call.done]

    # ---- Ending ----

    def drain(self, patience: float = math.inf) -> None:
        """Waits for the async calls, but not for receives, which may never be answered.

        If a call takes longer than `patience`, the group is broken.
        """
        interrupted = current.get(get_ident())
        if interrupted:
            patience = min(patience, _HANDLERS_PATIENCE)
        if self.on_worker() or reentrancy.make_way(interrupted, patience):
            return
        for call in self._worker.pending():
            if call.kind is RECEIVE or not (call.queued.future or call is interrupted):
                continue
            if not self.wait(call, patience):
                cause = f"left while its {call} at {call.where()} had waited {format_duration(patience)}"
                self.state.leave_early(cause)
                if not interrupted:
                    warn(f"{self.state.name([self.state.own])} {cause}. Wait for an async call before the script ends")
                    unread.note_abandoned_call()
                return

    def stop(self, wait: bool) -> None:
        """Ends the worker of a group that has been closed. Calls that are left fail."""
        self.wakeup.wake()
        self._worker.stop()
        if wait:
            self._worker.join(_STOP_TIME)
        self.on_stop(wait)
        self.wakeup.close()
        self.unread.report()

    def disown(self, error: MeshError) -> None:
        """Closes the group in a forked child, which has no worker and must not speak for its parent."""
        self.state.end(error)
        self.unread.clear()
        self._inbox.clear()
        self._backlogs.clear()
        self._worker.is_started = False


def _two_threads(call: Call, other: Call) -> MeshError:
    name = next((each.name for each in threading.enumerate() if each.ident == other.thread), other.thread)
    return MeshError(
        f"two threads are using this group at once, so the order of their calls is chance: {call} in "
        f"{threading.current_thread().name!r}, and {other} in {name!r}. "
        "Give each thread a group of its own, from new_group() or connect()"
    )
