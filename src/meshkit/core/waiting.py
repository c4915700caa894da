"""How a thread waits: for links, first by polling and then by sleeping; and for another thread, on a latch."""

from __future__ import annotations

import _thread
import math
import os
import select
import time
from collections.abc import Sequence

from meshkit.transport.link import Waitable
from meshkit.transport.sockets import Wakeup

# A sleep and its wake-up cost tens of microseconds, and draw both ranks onto one core. So a rank first
# polls for this long, yielding its core between polls to whoever needs it.
_POLL_SECONDS = 0.001
# A rank that has a core to itself spins this often (about 10 us) before it even polls.
_SPINS = 400
# A yield that lasts this long went to a process that does not yield back. Among such processes a sleeper is served
# sooner than a poller, so polling pauses for many times what the yield has lost.
_TIME_SLICE = 0.002
_PAUSE_FACTOR = 30
_MOST_LOST = 0.05


class WaitPolicy:
    """Decides whether a group's calls spin and poll before they sleep.

    Both hold the GIL, so they are only for a call whose caller has nothing else to do.
    """

    # The end of the pause in polling, for all groups of the process.
    _crowded_until = 0.0

    def __init__(self) -> None:
        self.set(polls=False, spins=False)

    def set(self, polls: bool, spins: bool) -> None:
        self._polls = polls
        self.spins = _SPINS if spins else 0

    def poll(self, waitables: Sequence[Waitable]) -> bool:
        """Polls for a moment, and returns whether one of the waitables became ready."""
        for waitable in waitables:
            if waitable.worth_polling:
                break
        else:
            return False
        started = now = time.perf_counter()
        while self._polls and WaitPolicy._crowded_until < now < started + _POLL_SECONDS:
            for waitable in waitables:
                if waitable.ready():
                    return True
            os.sched_yield()
            before, now = now, time.perf_counter()
            if now - before > _TIME_SLICE:
                WaitPolicy._crowded_until = now + _PAUSE_FACTOR * min(now - before, _MOST_LOST)
        return False


def any_ready(waitables: Sequence[Waitable]) -> bool:
    for waitable in waitables:  # noqa: SIM110 (Python drops what a handler raises while it closes a generator)
        if waitable.ready():
            return True
    return False


class Sleep:
    """One sleep until a waitable is ready, the wakeup is rung, or the seconds have passed.

    The constructor and `finish` touch the links, and `block` does not. So a call may be taken over during `block`.
    """

    def __init__(self, waitables: Sequence[Waitable], wakeup: Wakeup, seconds: float) -> None:
        self._waitables = waitables
        self._wakeup = wakeup
        self._poll = select.poll()
        self._poll.register(wakeup.descriptor, select.POLLIN)
        self._woken: list[tuple[int, int]] = []
        for waitable in waitables:
            seconds = min(seconds, waitable.before_sleep())
            if waitable.descriptor >= 0:
                self._poll.register(waitable.descriptor, waitable.events)
        self._seconds = 0 if any_ready(waitables) else max(0, seconds)

    def block(self) -> None:
        if 0 < self._seconds < 0.001:  # `poll` would round it up
            time.sleep(self._seconds)
        elif self._seconds:
            self._woken = self._poll.poll(1000 * self._seconds)

    def finish(self) -> None:
        if self._wakeup.descriptor in dict(self._woken):
            self._wakeup.drain()
        for waitable in self._waitables:
            waitable.after_sleep()


class Latch:
    """An event that is set once, and is safe under signal handlers.

    `threading.Event` takes its lock in Python code, where a handler's exception can leave it held.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._sleepers: list[_thread.LockType] = []

    def set(self) -> None:
        self.is_set = True
        while self._sleepers:
            self._sleepers.pop().release()

    def wait(self, timeout: float = math.inf) -> bool:
        """Waits until the latch is set or the timeout has passed, and returns whether it is set."""
        if not self.is_set and timeout > 0:
            own = _thread.allocate_lock()
            own.acquire()
            self._sleepers.append(own)
            if not self.is_set:
                own.acquire(timeout=min(timeout, _thread.TIMEOUT_MAX))
        return self.is_set
