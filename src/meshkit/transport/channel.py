"""The links that one sequence of calls uses, and the one place where a call waits."""

from __future__ import annotations

import enum
import math
import os
import select
import time
from collections.abc import Callable, Sequence
from typing import NoReturn, Protocol

from meshkit.errors import MeshError
from meshkit.transport.connections import ConnectionManager, GroupLinks
from meshkit.transport.link import Link, ReceiveLink, SendLink

# A sleep and its wake-up cost tens of microseconds, and draw both ranks onto one core. So a rank first
# polls for this long, yielding its core between polls to whoever needs it.
_POLL_SECONDS = 0.001
# With a core to itself, it looks for a frame this often (about 10 us) before even that.
_SPINS_FOR_A_FRAME = 400
# A yield that lasts this long went to a process that does not yield back. Among those a sleeper is served
# sooner than a poller, so polling stops for many times what it lost.
_TIME_SLICE, _CROWDED_FACTOR = 0.002, 30
_SHORT_SLEEP = 0.004


COLLECTIVE_LANE, MESSAGE_LANE = 0, 1


class Obstacle(enum.Enum):
    """What stands between a waiting rank and its peer."""

    DIRECT = enum.auto()
    RELAYED = enum.auto()
    UNOPENED = enum.auto()
    CLOSED = enum.auto()


class Watch(Protocol):
    """Decides when a wait must end."""

    waited: float

    def check(self, seconds: float, peer: int, obstacle: Obstacle) -> float:
        """Raises, or returns how long to sleep before the next check. Ringing the bell cuts that short."""

    def resumed(self) -> None: ...


class Lane:
    """Methods take ranks counted within the group."""

    _crowded_until = 0.0

    def __init__(
        self, connections: ConnectionManager, hub: GroupLinks, number: int, members: Sequence[int], watch: Watch
    ) -> None:
        self._switchboard, self._hub, self._number = connections, hub, number
        self._members, self._watch = members, watch
        self.outlets: dict[int, SendLink] = {}
        self.inlets: dict[int, ReceiveLink] = {}
        self.spins = 0
        self._polls = False
        # Is told the size of whatever moves in pieces.
        self.meter: Callable[[int], None] | None = None

    def set_eagerness(self, poll: bool, spin: bool) -> None:
        """Both hold the GIL, so neither is for a thread that works beside the script's own."""
        self._polls, self.spins = poll, _SPINS_FOR_A_FRAME if spin else 0

    def outlet(self, peer: int) -> SendLink:
        if peer not in self.outlets:
            key = (self._number, self._members[peer])
            self._switchboard.open_outlet(self._hub, *key)
            self.sleep_until(lambda: key in self._hub.outlets, key[1], Obstacle.UNOPENED)
            outlet = self._hub.outlets[key]
            if isinstance(outlet, OSError):
                raise MeshError(f"cannot open a link to rank {peer}: {outlet}")
            self.outlets[peer] = outlet
        return self.outlets[peer]

    def inlet(self, peer: int) -> ReceiveLink:
        if peer not in self.inlets:
            key = (self._number, self._members[peer])
            self.sleep_until(lambda: key in self._hub.inlets, key[1], Obstacle.UNOPENED)
            self.inlets[peer] = self._hub.inlets[key]
        return self.inlets[peer]

    def wait(self, first: Link, second: Link | None = None) -> None:
        """Returns once either link is ready."""
        relayed = first.needs_master or (second is not None and second.needs_master)
        started = now = time.perf_counter()
        while self._polls and not relayed and Lane._crowded_until < now < started + _POLL_SECONDS:
            if first.ready() or (second is not None and second.ready()):
                return
            os.sched_yield()
            before, now = now, time.perf_counter()
            if now - before > _TIME_SLICE:
                Lane._crowded_until = now + _CROWDED_FACTOR * min(now - before, 0.05)
        links = (first, second) if second else (first,)
        obstacle = Obstacle.RELAYED if relayed else Obstacle.DIRECT
        self.sleep_until(lambda: first.ready() or links[-1].ready(), first.peer, obstacle, links)

    def wait_for_frame(self, inlet: ReceiveLink) -> None:
        """Frames open calls, so this is the time by which others came later. Only a wait pays for the clock."""
        started = time.perf_counter()
        self.wait(inlet)
        if self._number == COLLECTIVE_LANE:
            self._watch.waited += time.perf_counter() - started

    def poll_until(self, done: Callable[[], bool], peer: int, interval: float) -> None:
        """Waits, under the watch, for something that rings no bell."""
        self.sleep_until(done, self._members[peer], Obstacle.DIRECT, interval=interval)

    def await_verdict(self, peer: int) -> NoReturn:
        """The link to `peer`, counted in the job, has ended. It may be a victim too, so the watch names the cause."""
        while True:
            self.sleep_until(lambda: False, peer, Obstacle.CLOSED)

    def sleep_until(
        self,
        done: Callable[[], bool],
        peer: int,
        obstacle: Obstacle,
        links: Sequence[Link] = (),
        interval: float = math.inf,
    ) -> None:
        """`peer` is counted in the job."""
        started = time.monotonic()
        bell = self._hub.bell
        poll = select.poll()
        poll.register(bell.descriptor, select.POLLIN)
        for link in links:
            if link.descriptor >= 0:
                poll.register(link.descriptor, link.events)
        try:
            while True:
                longest = interval
                for link in links:
                    if not link.before_sleep():
                        longest = _SHORT_SLEEP
                if done():
                    return
                pause = self._watch.check(time.monotonic() - started, peer, obstacle)
                for descriptor, _ in poll.poll(1000 * max(0, min(pause, longest))):
                    if descriptor == bell.descriptor:
                        bell.silence()
                for link in links:
                    link.after_sleep()
                if done():
                    return
        finally:
            self._watch.resumed()

    def forget(self) -> None:
        self.outlets.clear()
        self.inlets.clear()
