"""A group's worker: the thread that drives its async calls, and the blocking ones that cannot run inline.

Calls wait in *backlogs*: one for collectives, one for the sends to each rank, and one for the receives of each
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
from meshkit.core.group_state import GroupState
from meshkit.core.threads import WORKER_NAME
from meshkit.core.waiting import Latch, Sleep, WaitPolicy, any_ready
from meshkit.errors import MeshError, PeerLostError
from meshkit.text import describe_exception
from meshkit.transport.sockets import Wakeup

# Holds at most one entry: the inline call, or the worker, that may touch the group's links. `setdefault` takes it and
# names the taker in one step, so that no exception can come in between, as it can with a lock.
Turn = dict[None, object]
Backlog = collections.deque[Call]

# More would gain nothing, and a launch blocks once CUDA's or NCCL's own queue is full.
_MOST_IN_FLIGHT = 16


class Worker:
    """The thread and its backlogs. Any thread may `submit`. Only the worker changes the backlogs."""

    def __init__(
        self, state: GroupState, driver: Driver, reporter: WaitReporter, policy: WaitPolicy, turn: Turn, wakeup: Wakeup
    ) -> None:
        self._state = state
        self._driver = driver
        self._reporter = reporter
        self._policy = policy
        self._turn = turn
        self._wakeup = wakeup
        # The calls that have been submitted, and are in no backlog yet.
        self.inbox: collections.deque[Call] = collections.deque()
        self.backlogs: dict[Hashable, Backlog] = {}
        # By sequence and then by tag. While a sequence has any, it also has a backlog that is not dormant.
        self._dormant: dict[int, dict[str, Backlog]] = {}
        # The sequences and tags of the backlogs to be woken, if they are dormant. Any thread may add to it.
        self.to_wake: collections.deque[tuple[int, str]] = collections.deque()
        self.is_started = False
        self.ident: int | None = None
        # The innermost call whose steps or callbacks the worker is in.
        self.inside: Call | None = None
        # The idle thread waits here. True makes it look for work, and False makes it end after that.
        self._orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        # Holds at most one entry, which is claimed as the turn is.
        self._threads: dict[None, threading.Thread] = {}
        self._ended = Latch()
        # No call's deadline comes sooner.
        self._next_deadline = math.inf

    # ---- For any thread ----

    def start(self) -> None:
        """Starts the thread if that has not been done. Raises RuntimeError where no thread can be had."""
        if not self.is_started:
            # `Thread.start` waits on an event, whose lock a signal handler's exception can upset.
            _thread.start_new_thread(self._launch, ())
            self.is_started = True

    def submit(self, call: Call) -> None:
        if get_ident() == self.ident:
            self._admit(call, nested=True)
        else:
            self.inbox.append(call)

    def wake(self) -> None:
        """Makes the worker look for work, and ends the sleep of whichever thread has the turn."""
        if get_ident() != self.ident:
            if self._turn:
                self._wakeup.wake()
            if self._orders.empty():
                self._orders.put(True)

    def stop(self) -> None:
        self._orders.put(False)

    def join(self, timeout: float) -> None:
        if not self.is_started or get_ident() == self.ident:
            return
        if self._ended.wait(timeout) and self._threads[None].ident:
            self._threads[None].join(timeout)

    def may_have_collectives(self) -> bool:
        return bool(self.inbox) or COLLECTIVE in self.backlogs

    def has(self, call: Call) -> bool:
        """Returns whether the call has been submitted, even if it is done by now."""
        return call in list(self.inbox) or call.queued.admitted

    def pending(self) -> list[Call]:
        """Returns the calls that have been submitted and not yet retired."""
        waiting = list(self.inbox)  # first, since calls move from here to the backlogs
        return [call for backlog in self._all_backlogs() for call in list(backlog)] + waiting

    def resolve(self, call: Call) -> None:
        """Gives the outcome of a call that is done to whoever waits for it."""
        future = call.queued.future
        if future is None:
            call.queued.latch.set()
            return
        if call.error and not (self._state.closed or self._is_unanswered(call)):
            self._driver.unread.add(call)
        future.resolve()

    def _is_unanswered(self, call: Call) -> bool:
        """Returns whether a receive has failed only because its source has finished without sending.

        That is a failure only to one who waits for it.
        """
        if call.kind is not RECEIVE or self._state.error:
            return False
        return isinstance(call.error, PeerLostError) and call.error.peer_has_finished

    def _all_backlogs(self) -> list[Backlog]:
        dormant = [backlog for by_tag in list(self._dormant.values()) for backlog in list(by_tag.values())]
        return [*list(self.backlogs.values()), *dormant]

    # ---- The thread ----

    def _launch(self) -> None:
        # A `start` that was interrupted is made again, so this can run twice.
        thread = threading.Thread(target=self._serve, name=WORKER_NAME, daemon=True)
        if self._threads.setdefault(None, thread) is thread:
            try:
                thread.start()
            except RuntimeError:
                self._serve()

    def _serve(self) -> None:
        self.ident = get_ident()
        goes_on = True
        while goes_on:
            goes_on = self._orders.get()
            while (self.inbox or self.backlogs) and self._turn.setdefault(None, self) is self:
                try:
                    self.drive(lambda: not (self.inbox or self.backlogs))
                except BaseException as error:
                    self._give_up(error)
                finally:
                    del self._turn[None]
        self.ident = None
        self._ended.set()

    def _give_up(self, error: BaseException) -> None:
        """Breaks the group for a failure of the worker's own, and fails all its calls."""
        cause = f"failed in a background thread: {describe_exception(error)}"
        state = self._state
        state.give_up(MeshError(f"{state.name([state.own])} {cause}", state.view.ranks_of([state.own])), cause)
        calls = self.pending()
        self.inside = None
        self.backlogs.clear()
        self._dormant.clear()
        for call in calls:
            if call in self.inbox:
                self.inbox.remove(call)
            if not call.queued.latch.is_set:
                call.error = state.refusal()
                call.done = True
                self.resolve(call)

    def drive(self, until: Callable[[], bool], deadline: float = math.inf) -> None:
        """Drives all backlogs until a condition holds. It is entered again when a task or a callback waits."""
        while not until() and time.monotonic() < deadline:
            while self.inbox:
                self._admit(self.inbox[0])
                self.inbox.popleft()  # only now, so that other threads always find the call somewhere
            if self._dormant or self.to_wake:
                self._wake_receives()
            if self._state.aborts:
                self._retire_aborted(self._driver.apply_aborts())
            for key, backlog in list(self.backlogs.items()):
                if self.backlogs.get(key) is not backlog:  # a callback has driven it meanwhile
                    continue
                if not backlog[0].queued.on_stack:
                    self._step(key, backlog[0])
                if backlog and (call := _next_to_launch(backlog)):
                    self._step(key, call)
            if len(self.backlogs) > 1:
                self._rest_receives()
            if not (until() or self.to_wake):
                self._wait(deadline)

    # ---- A call's way through its backlog ----

    def _admit(self, call: Call, nested: bool = False) -> None:
        """Puts a call into its backlog. `nested` says that a task or a callback is making it."""
        key = call.backlog
        if call.kind is RECEIVE:
            self._wake(call.sequence, call.tag)
        backlog = self.backlogs.get(key) or collections.deque()
        if call.phase is OPEN:  # its caller's thread began it, before all that is here
            backlog.appendleft(call)
        elif nested:
            _insert_nested(backlog, call)
        else:
            backlog.append(call)
        self.backlogs[key] = backlog
        call.queued.admitted = True
        self._reporter.is_stuck = False
        self._next_deadline = min(self._next_deadline, call.deadline)

    def _step(self, key: Hashable, call: Call) -> None:
        """Advances a call if it can make progress, and retires it if it is done."""
        if not call.done:
            self._driver.end_if_refused(call)
        if not call.done and (not call.blocked_on or any_ready(call.blocked_on)):
            self._within(call, self._driver.advance)
        if call.done:
            self._retire(key, call)

    def _within(self, call: Call, action: Callable[[Call], None]) -> None:
        """Runs the call's steps or callbacks, which may make calls of their own."""
        outer, self.inside = self.inside, call
        call.queued.on_stack = True
        with call.gpu.context():
            action(call)
        self.inside = outer
        call.queued.on_stack = False

    def _retire_aborted(self, aborted: list[Call]) -> None:
        for call in aborted:
            if call.kind is RECEIVE:
                self._wake(call.sequence, call.tag)
        for key, backlog in list(self.backlogs.items()):
            for call in list(backlog):
                if call.done and not call.queued.on_stack and not call.queued.latch.is_set:
                    self._retire(key, call)

    def _retire(self, key: Hashable, call: Call) -> None:
        """Resolves a call that is done, and removes it. It stays in its backlog while its callbacks run."""
        self._reporter.withdraw(call)
        self._within(call, self.resolve)
        self.backlogs[key].remove(call)
        if not self.backlogs[key]:
            del self.backlogs[key]
            if self._dormant:
                self._wake_receives()

    # ---- Dormant receives ----

    def _rest_receives(self) -> None:
        """Makes dormant the receives that are blocked, that nobody waits for, and whose link another reads."""
        being_read = set()
        for key, backlog in list(self.backlogs.items()):
            head = backlog[0]
            if head.kind is not RECEIVE or head.queued.on_stack or head.done or not head.blocked_on:
                continue
            if head.sequence in being_read and not any(map(_must_stay_awake, backlog)):
                self._dormant.setdefault(head.sequence, {})[head.tag] = backlog
                del self.backlogs[key]
            being_read.add(head.sequence)

    def _wake_receives(self) -> None:
        """Wakes dormant receives: those in `to_wake`, and one for each link that no other receive is reading.

        If the group is broken, it wakes them all.
        """
        while self.to_wake:
            self._wake(*self.to_wake.popleft())
        being_read = {backlog[0].sequence for backlog in self.backlogs.values() if not backlog[0].queued.on_stack}
        for sequence, by_tag in list(self._dormant.items()):
            if self._state.error:
                for tag in list(by_tag):
                    self._wake(sequence, tag)
            elif sequence not in being_read:
                self._wake(sequence, next(iter(by_tag)))

    def _wake(self, sequence: int, tag: str) -> None:
        by_tag = self._dormant.get(sequence, {})
        if backlog := by_tag.get(tag):
            self.backlogs[sequence, tag] = backlog
            backlog[0].blocked_on = ()
            del by_tag[tag]
            if not by_tag:
                del self._dormant[sequence]

    # ---- Waiting ----

    def _wait(self, until: float) -> None:
        """Reports the calls that are blocked. If all are, polls or sleeps once."""
        now = time.monotonic()
        overdue = self._overdue(now)
        heads = [backlog[0] for backlog in self.backlogs.values() if not backlog[0].queued.on_stack]
        collectives = self.backlogs.get(COLLECTIVE)
        if heads and collectives and (call := _next_to_launch(collectives)):
            heads.append(call)
        blocked = [call for call in heads if call.blocked_on]
        waitables = [waitable for call in blocked for waitable in call.blocked_on]
        pause = self._reporter.report(blocked, overdue, now)
        if len(blocked) < len(heads) or self.inbox or self._state.aborts:
            self._reporter.is_stuck = False
            return
        if self._state.error and (self._dormant or any(map(self._state.refusal, heads))):
            return
        if any(map(_is_worth_polling, heads)) and self._policy.poll(waitables):
            return
        if self._next_deadline > now:
            until = min(until, self._next_deadline)
        sleep = Sleep(waitables, self._wakeup, min(pause, until - now))
        sleep.block()
        sleep.finish()

    def _overdue(self, now: float) -> list[tuple[Call, Call]]:
        """Returns each call that is past its deadline, with the head of its backlog, which holds it up."""
        if now < self._next_deadline:
            return []
        backlogs = self._all_backlogs()
        waiting = [(call, backlog[0]) for backlog in backlogs for call in backlog if not call.queued.on_stack]
        for call, _ in waiting:
            call.restart_clock(now)
        self._next_deadline = min((call.deadline for call, _ in waiting), default=math.inf)
        return [(call, head) for call, head in waiting if call.deadline <= now and not head.queued.on_stack]


def _insert_nested(backlog: Backlog, call: Call) -> None:
    """Queues a call that a task or a callback makes, ahead of the calls that have not begun.

    Its position then does not depend on timing, and so is the same on all ranks.
    """
    index = next((index for index, other in enumerate(backlog) if other.queued.on_stack), None)
    if index is None:
        backlog.append(call)
        return
    # Only a callback that was added late finds calls that have begun behind its own. They stay ahead.
    behind = itertools.islice(backlog, index, None)
    begun = [other for other in behind if other.phase is not PREPARING and not other.queued.on_stack]
    for other in begun:
        backlog.remove(other)
    for other in reversed([*begun, call]):
        backlog.insert(index, other)


def _next_to_launch(backlog: Backlog) -> Call | None:
    """Returns the call that may be under way behind those in flight on a GPU, if there is one.

    No call overtakes a callback, which may make calls.
    """
    if not backlog[0].gpu.in_flight:
        return None
    for call in itertools.islice(backlog, _MOST_IN_FLIGHT):
        if call.queued.on_stack:
            break
        if not call.gpu.in_flight:
            return call if call.gpu.may_overlap else None
        if call.queued.future is None or call.queued.future.has_callbacks():
            break
    return None


def _must_stay_awake(call: Call) -> bool:
    return call.queued.awaited or call.queued.exported or call.queued.on_stack


def _is_worth_polling(call: Call) -> bool:
    """Returns whether the call's caller has nothing else to do, so that polling takes the GIL from nobody."""
    if call.queued.future is None:
        return call.outer is None
    return call.queued.awaited and call.gpu.may_overlap
