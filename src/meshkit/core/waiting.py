"""The one place where a call waits, and the policy for it."""

from __future__ import annotations

import os
import select
import time
from collections.abc import Sequence

from meshkit.transport.link import Waitable
from meshkit.transport.sockets import Wakeup

# A sleep and its wake-up cost tens of microseconds, and draw both ranks onto one core. So a rank first
# polls for this long, yielding its core between polls to whoever needs it.
_POLL_SECONDS = 0.001
# With a core to itself, it looks for a frame this often (about 10 us) before even that.
_SPINS_FOR_A_FRAME = 400
# A yield that lasts this long went to a process that does not yield back. Among those a sleeper is served
# sooner than a poller, so polling stops for many times what it lost.
_TIME_SLICE, _CROWDED_FACTOR = 0.002, 30


class WaitPolicy:
    """Polling and spinning hold the GIL, so they are only for a call whose caller has nothing else to do."""

    _crowded_until = 0.0

    def __init__(self) -> None:
        self.set(polls=False, spins=False)

    def set(self, polls: bool, spins: bool) -> None:
        self._polls, self.spins = polls, _SPINS_FOR_A_FRAME if spins else 0

    def poll(self, waitables: Sequence[Waitable]) -> bool:
        """Returns whether one became ready within a moment."""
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
                WaitPolicy._crowded_until = now + _CROWDED_FACTOR * min(now - before, 0.05)
        return False


def any_ready(waitables: Sequence[Waitable]) -> bool:
    for waitable in waitables:  # noqa: SIM110 (Python drops what a handler raises while it closes a generator)
        if waitable.ready():
            return True
    return False


class Sleep:
    """In three parts, of which only `block` leaves the links as they are."""

    def __init__(self, waitables: Sequence[Waitable], wakeup: Wakeup, seconds: float) -> None:
        self._waitables, self._wakeup = waitables, wakeup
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
