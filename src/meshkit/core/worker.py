"""A group's worker: the thread that drives the calls for which the caller's own thread does not serve.

Calls wait in backlogs: one for collectives, one for the sends to each rank, and one for the receives of each
source and tag. The first call of every backlog is under way, so no backlog holds up another. Behind
collectives that are in flight on a GPU, the next one may be under way too.

One receive is enough to read a source's link, whatever the tags. So the other backlogs of receives from that source
are *dormant*, and cost nothing, until their message has come, somebody waits for them, or they are to fail.
"""

from __future__ import annotations

import _thread
import collections
import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Hashable
from threading import get_ident

from meshkit.core.call import COLLECTIVE, OPEN, PREPARING, RECEIVE, Call
from meshkit.core.driver import Driver, WaitReporter
from meshkit.core.future import Latch
from meshkit.core.group_state import GroupState
from meshkit.core.threads import WORKER_NAME
from meshkit.core.waiting import Sleep, WaitPolicy, any_ready
from meshkit.errors import MeshError
from meshkit.text import describe_exception
from meshkit.transport.sockets import Wakeup

# Holds at most one entry: who may touch the group's links. `setdefault` takes it and names the taker in one step,
# so that no exception can come in between, as it can with a lock.
Turn = dict[None, object]

# More would gain nothing, and a launch blocks once CUDA's or NCCL's own queue is full.
_MOST_IN_FLIGHT = 16


class Worker:
    """Any thread may `submit`. The backlogs are the worker's own, and others only look."""

    def __init__(
        self, state: GroupState, driver: Driver, reporter: WaitReporter, policy: WaitPolicy, turn: Turn, wakeup: Wakeup
    ) -> None:
        self._state, self._driver, self._reporter = state, driver, reporter
        self._policy, self._turn, self._wakeup = policy, turn, wakeup
        self.inbox: collections.deque[Call] = collections.deque()
        self.backlogs: dict[Hashable, collections.deque[Call]] = {}
        # By sequence and then by tag. While a sequence has any, it also has a backlog that is not dormant.
        self._dormant: dict[int, dict[str, collections.deque[Call]]] = {}
        # The sequences and tags of those that are to be woken, if they are dormant. Any thread may add to it.
        self.to_wake: collections.deque[tuple[int, str]] = collections.deque()
        self.is_started, self._ended = False, Latch()
        self.ident: int | None = None
        # The innermost call whose steps or callbacks it is in.
        self.inside: Call | None = None
        self._summons: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._threads: dict[None, threading.Thread] = {}
        # No deadline comes sooner.
        self._next_deadline = math.inf

    def start(self) -> None:
        """Raises RuntimeError where no thread can be had."""
        if not self.is_started:
            # `Thread.start` waits on an event, whose lock a signal handler's exception can upset.
            _thread.start_new_thread(self._launch, ())
            self.is_started = True

    def _launch(self) -> None:
        # A start that was interrupted is made again.
        thread = threading.Thread(target=self._serve, name=WORKER_NAME, daemon=True)
        if self._threads.setdefault(None, thread) is thread:
            try:
                thread.start()
            except RuntimeError:
                self._serve()

    def join(self, timeout: float) -> None:
        if self.is_started and get_ident() != self.ident and self._ended.wait(timeout) and self._threads[None].ident:
            self._threads[None].join(timeout)

    def submit(self, call: Call) -> None:
        if get_ident() == self.ident:
            self._admit(call, nested=True)
        else:
            self.inbox.append(call)

    def wake(self) -> None:
        if get_ident() != self.ident:
            if self._turn:
                self._wakeup.wake()
            if self._summons.empty():
                self._summons.put(True)

    def stop(self) -> None:
        self._summons.put(False)

    def may_have_collectives(self) -> bool:
        return bool(self.inbox) or COLLECTIVE in self.backlogs

    def has(self, call: Call) -> bool:
        return call in list(self.inbox) or call.admitted

    def pending(self) -> list[Call]:
        waiting = list(self.inbox)  # first, since calls move from here to the backlogs
        return [call for backlog in self._all_backlogs() for call in list(backlog)] + waiting

    def _all_backlogs(self) -> list[collections.deque[Call]]:
        dormant = [backlog for by_tag in list(self._dormant.values()) for backlog in list(by_tag.values())]
        return [*list(self.backlogs.values()), *dormant]

    def _serve(self) -> None:
        self.ident, goes_on = get_ident(), True
        while goes_on:
            goes_on = self._summons.get()
            while (self.inbox or self.backlogs) and self._turn.setdefault(None, self) is self:
                try:
                    self.drive(lambda: not (self.inbox or self.backlogs))
                except BaseException as error:  # the calls then fail as on any broken group
                    self._give_up(error)
                finally:
                    del self._turn[None]
        self.ident = None
        self._ended.set()

    def _give_up(self, error: BaseException) -> None:
        cause = f"failed in a background thread: {describe_exception(error)}"
        state = self._state
        state.give_up(MeshError(f"{state.name([state.own])} {cause}", state.view.ranks_of([state.own])), cause)
        calls, self.inside = self.pending(), None
        self.backlogs.clear()
        self._dormant.clear()
        for call in calls:
            if call in self.inbox:
                self.inbox.remove(call)
            if not call.latch.is_set:
                call.error, call.done = state.refusal(), True
                self._resolve(call)

    def drive(self, until: Callable[[], bool], deadline: float = math.inf) -> None:
        """It is entered again when a task or a callback waits for a call."""
        while not until() and time.monotonic() < deadline:
            while self.inbox:
                self._admit(self.inbox[0])
                self.inbox.popleft()
            if self._dormant or self.to_wake:
                self._wake_receives()
            if self._reporter.aborts:
                self._retire_all(self._driver.apply_aborts())
            for key, backlog in list(self.backlogs.items()):
                if self.backlogs.get(key) is not backlog:  # a callback has driven it meanwhile
                    continue
                if not backlog[0].on_stack:
                    self._step(key, backlog[0])
                if backlog and backlog[0].in_flight and (call := _next_to_launch(backlog)):
                    self._step(key, call)
            if len(self.backlogs) > 1:
                self._rest_receives()
            if not (until() or self.to_wake):
                self._wait(deadline)

    def _rest_receives(self) -> None:
        """Makes dormant the receives that are blocked, that nobody waits for, and whose link another reads."""
        being_read = set()
        for key, backlog in list(self.backlogs.items()):
            head = backlog[0]
            if head.kind is not RECEIVE or head.on_stack or head.done or not head.blocked_on:
                continue
            if head.sequence in being_read and not any(map(_must_stay_awake, backlog)):
                self._dormant.setdefault(head.sequence, {})[head.tag] = backlog
                del self.backlogs[key]
            being_read.add(head.sequence)

    def _wake_receives(self) -> None:
        while self.to_wake:
            self._wake(*self.to_wake.popleft())
        being_read = {backlog[0].sequence for backlog in self.backlogs.values() if not backlog[0].on_stack}
        for sequence, by_tag in list(self._dormant.items()):
            if self._state.error:
                for tag in list(by_tag):
                    self._wake(sequence, tag)
            elif sequence not in being_read:
                self._wake(sequence, next(iter(by_tag)))

    def _wake(self, sequence: int, tag: str) -> None:
        by_tag = self._dormant.get(sequence, {})
        if backlog := by_tag.get(tag):
            self.backlogs[sequence, tag], backlog[0].blocked_on = backlog, ()
            del by_tag[tag]
            if not by_tag:
                del self._dormant[sequence]

    def _admit(self, call: Call, nested: bool = False) -> None:
        key = call.backlog
        if call.kind is RECEIVE:
            self._wake(call.sequence, call.tag)
        backlog = self.backlogs.get(key) or collections.deque()
        if call.phase is OPEN:  # its caller's thread began it, before all that is here
            backlog.appendleft(call)
        else:
            # What a task or a callback asks for comes right after its own call, and so alike on all ranks.
            ahead_of = [n for n, other in enumerate(backlog) if other.on_stack] if nested else []
            if ahead_of:
                # Only a callback that was added late finds calls that have begun behind its own.
                behind = itertools.islice(backlog, ahead_of[0], None)
                begun = [other for other in behind if other.phase is not PREPARING and not other.on_stack]
                for other in begun:
                    backlog.remove(other)
                for other in reversed([*begun, call]):
                    backlog.insert(ahead_of[0], other)
            else:
                backlog.append(call)
        self.backlogs[key], call.admitted, self._reporter.is_stuck = backlog, True, False
        self._next_deadline = min(self._next_deadline, call.deadline)

    def _step(self, key: Hashable, call: Call) -> None:
        if not call.done:
            self._driver.check(call)
        if not call.done and (not call.blocked_on or any_ready(call.blocked_on)):
            self._within(call, lambda: self._driver.advance(call))
        if call.done:
            self._retire(key, call)

    def _within(self, call: Call, action: Callable[[], None]) -> None:
        outer, self.inside, call.on_stack = self.inside, call, True
        with call.context():
            action()
        self.inside, call.on_stack = outer, False

    def _retire_all(self, ended: list[Call]) -> None:
        for call in ended:
            if call.kind is RECEIVE:
                self._wake(call.sequence, call.tag)
        for key, backlog in list(self.backlogs.items()):
            for call in list(backlog):
                if call.done and not call.on_stack and not call.latch.is_set:
                    self._retire(key, call)

    def _retire(self, key: Hashable, call: Call) -> None:
        self._reporter.withdraw(call)
        # The call keeps its place while its callbacks run.
        self._within(call, lambda: self._resolve(call))
        self._remove(key, call)

    def _resolve(self, call: Call) -> None:
        if call.future is None:
            call.latch.set()
            return
        if call.error and not (self._state.closed or call.unanswered):
            self._driver.unread.add(call)
        call.future.resolve()

    def _remove(self, key: Hashable, call: Call) -> None:
        self.backlogs[key].remove(call)
        if not self.backlogs[key]:
            del self.backlogs[key]
            if self._dormant:
                self._wake_receives()

    def _wait(self, until: float) -> None:
        now = time.monotonic()
        overdue = self._overdue(now)
        heads = [backlog[0] for backlog in self.backlogs.values() if not backlog[0].on_stack]
        if heads and (collectives := self.backlogs.get(COLLECTIVE)) and collectives[0].in_flight:
            heads += filter(None, [_next_to_launch(collectives)])
        blocked = [call for call in heads if call.blocked_on]
        waitables = [waitable for call in blocked for waitable in call.blocked_on]
        pause = self._reporter.report(blocked, overdue, now)
        if len(blocked) < len(heads) or self.inbox or self._reporter.aborts:
            self._reporter.is_stuck = False
            return
        if self._state.error and (self._dormant or any(map(self._state.refusal, heads))):
            return
        if any(map(_is_worth_polling, heads)) and self._policy.poll(waitables):
            return
        upcoming = min(until, self._next_deadline if self._next_deadline > now else math.inf)
        sleep = Sleep(waitables, self._wakeup, min(pause, upcoming - now))
        sleep.block()
        sleep.finish()

    def _overdue(self, now: float) -> list[tuple[Call, Call]]:
        if now < self._next_deadline:
            return []
        waiting = [(call, backlog[0]) for backlog in self._all_backlogs() for call in backlog if not call.on_stack]
        for call, _ in waiting:
            call.restart_clock(now)
        self._next_deadline = min((call.deadline for call, _ in waiting), default=math.inf)
        return [(call, head) for call, head in waiting if call.deadline <= now and not head.on_stack]


def _next_to_launch(backlog: collections.deque[Call]) -> Call | None:
    """The call that may be under way behind those in flight. None overtakes a callback, which may make calls."""
    for call in itertools.islice(backlog, _MOST_IN_FLIGHT):
        if call.on_stack:
            break
        if not call.in_flight:
            return call if call.may_overlap else None
        if call.future is None or call.future.has_callbacks():
            break
    return None


def _must_stay_awake(call: Call) -> bool:
    return call.awaited or call.exported or call.on_stack


def _is_worth_polling(call: Call) -> bool:
    """Its caller has nothing else to do, and its work is not the worker's own."""
    return call.outer is None if call.future is None else call.awaited and call.may_overlap
