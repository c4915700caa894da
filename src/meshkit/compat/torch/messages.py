"""`isend` and `irecv`, any number at once. Each direction between two ranks has a group and a clerk of its own."""

from __future__ import annotations

import itertools
import threading
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from meshkit.compat.torch import internals, tensors
from meshkit.compat.torch.work import STOP_TIMEOUT, Clerk, Work
from meshkit.errors import ConfigError, MeshError, PeerLostError
from meshkit.group import Group

T = TypeVar("T")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.004
# A receive from any source that has waited this long is brought to the master's notice.
_WATCH_AFTER = 0.2


class _Message(NamedTuple):
    source: int
    tag: int
    tensor: torch.Tensor


class _Request(NamedTuple):
    # None takes any.
    source: int | None
    tag: int
    work: Work
    timeout: float
    line: str

    def accepts(self, message: _Message) -> bool:
        return self.tag == message.tag and self.source in (None, message.source)

    def fulfil(self, message: _Message) -> None:
        self.work.source = message.source
        self.work.perform(lambda: tensors.fill(self.work.tensors[0], message.tensor, message.source))


class Messages:
    """Torch's tag travels inside the message, so that a later receive can complete before an earlier one."""

    def __init__(self, group: Group) -> None:
        self._group, self._rank = group, group.rank()
        self._lock = threading.RLock()
        self._clerks: dict[tuple[int, int], Clerk] = {}  # by source and target
        self._requests: list[_Request] = []
        self._early: list[_Message] = []
        self._listening: set[int] = set()
        self._failed: set[int] = set()
        self._scouts: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._watches = itertools.count()

    def send(self, tensor: torch.Tensor, target: int, tag: int, timeout: float) -> Work:
        work = Work([tensor])
        if target == self._rank:
            message = _Message(target, tag, tensor.clone())
            if request := self._match(message):
                request.fulfil(message)
            work.finish(None)
            return work
        clerk = self._clerk(self._rank, target)

        def send() -> None:
            self._as_pair(target, lambda other: clerk.group.send((tag, tensor), other, timeout=timeout))

        clerk.enqueue(lambda: work.perform(send), internals.script_line())
        return work

    def receive(self, tensor: torch.Tensor, source: int | None, tag: int, timeout: float) -> Work:
        request = _Request(source, tag, Work([tensor]), timeout, internals.script_line())
        if source is None and self._group.world_size() == 1:
            raise ConfigError("there is no other rank to receive from")
        with self._lock:
            message = _take(self._early, request.accepts)
            if message is None:
                if source == self._rank:
                    raise ConfigError("this rank has sent itself no such message: make the isend before the irecv")
                if source is not None:
                    self._listen(source, request)
                self._requests.append(request)
        if message is not None:
            request.fulfil(message)
        elif source is None:
            scout = threading.Thread(target=self._scout, args=(request,), name="meshkit-scout", daemon=True)
            scout.start()
            self._scouts.add(scout)
        return request.work

    def drain(self) -> None:
        """Waits for the sends."""
        for (source, _), clerk in list(self._clerks.items()):
            if source == self._rank:
                clerk.drain()

    def close(self, error: BaseException | None) -> None:
        self._fail(lambda request: True, MeshError("the process group has been destroyed"))
        for scout in set(self._scouts) - {threading.current_thread()}:
            scout.join(STOP_TIMEOUT)
        for clerk in list(self._clerks.values()):
            clerk.close(error)

    # ---- Pairs ----

    def _clerk(self, source: int, target: int) -> Clerk:
        with self._lock:
            if (source, target) not in self._clerks:
                peer, size = source + target - self._rank, self._group.world_size()
                if not 0 <= peer < size:
                    raise ConfigError(f"there is no rank {peer} in this group of {size}")
                pair = internals.named_subgroup(self._group, [source, target], (source, target))
                self._clerks[source, target] = Clerk(pair)
            return self._clerks[source, target]

    def _as_pair(self, peer: int, call: Callable[[int], T]) -> T:
        """Within the pair the ranks are 0 and 1. Errors must count them as the process group does."""
        try:
            return call(int(peer > self._rank))
        except MeshError as error:
            pair = sorted([peer, self._rank])
            raise type(error)(str(error), [pair[rank] for rank in error.ranks]) from None

    # ---- Receiving ----

    def _listen(self, source: int, request: _Request) -> None:
        with self._lock:
            clerk = self._clerk(source, self._rank)
            if source not in self._listening:
                self._listening.add(source)
                clerk.enqueue(lambda: self._fetch(source, request.timeout), request.line)

    def _fetch(self, source: int, timeout: float) -> None:
        pair = self._clerk(source, self._rank).group
        try:
            message = _Message(source, *self._as_pair(source, lambda other: pair.recv(other, timeout=timeout)))
        except Exception as error:
            with self._lock:
                self._listening.remove(source)
                self._failed.add(source)
            self._fail(lambda request: request.source == source, error)
            return
        with self._lock:
            self._listening.remove(source)
            taker = self._match(message)
            if following := next((request for request in self._requests if request.source == source), None):
                self._listen(source, following)
        if taker:
            taker.fulfil(message)

    def _match(self, message: _Message) -> _Request | None:
        with self._lock:
            request = _take(self._requests, lambda waiting: waiting.accepts(message))
            if request is None:
                self._early.append(message)
            return request

    def _fail(self, chosen: Callable[[_Request], bool], error: BaseException) -> None:
        with self._lock:
            failed = _take_all(self._requests, chosen)
        for request in failed:
            request.work.finish(error)

    # ---- Receiving from any source ----

    def _scout(self, request: _Request) -> None:
        """A `recv` cannot be called off, so it is made only where something has begun to arrive."""
        peers = [rank for rank in range(self._group.world_size()) if rank != self._rank]
        running, watch, watched = list(peers), None, Work([])
        started, pause = time.monotonic(), _SHORTEST_PAUSE
        try:
            while not request.work.is_completed():
                arriving = [peer for peer in peers if self._listen_if_arriving(peer, request)]
                if watch and (error := watched.exception()):
                    if getattr(error, "ranks", None) != running[:1] or not internals.has_left(self._group, running[0]):
                        raise error
                    running.pop(0)
                    watch.close(None)
                    watch = None
                if not running and not arriving:
                    raise PeerLostError("recv from any source cannot complete: every other rank has finished", peers)
                if running and not watch and time.monotonic() > started + _WATCH_AFTER:
                    watch, watched = self._watch(running[0], request)
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        except Exception as error:
            self._fail(lambda waiting: waiting is request, error)
        finally:
            if watch:
                watch.close(None)

    def _listen_if_arriving(self, peer: int, request: _Request) -> bool:
        with self._lock:
            idle = peer not in self._listening and peer not in self._failed
            if idle and internals.can_receive(self._clerk(peer, self._rank).group, int(peer > self._rank)):
                self._listen(peer, request)
            return peer in self._listening

    def _watch(self, peer: int, request: _Request) -> tuple[Clerk, Work]:
        """Waits in a group on which nobody sends, for the sake of the stall warnings, the timeout and the verdicts."""
        everyone = range(self._group.world_size())
        group = internals.named_subgroup(self._group, everyone, ("watch", self._rank, next(self._watches)))
        clerk, work = Clerk(group), Work([])
        clerk.enqueue(
            lambda: work.perform(lambda: group.recv(peer, tag="any source", timeout=request.timeout)), request.line
        )
        return clerk, work


def _take(items: list[T], chosen: Callable[[T], bool]) -> T | None:
    return next((items.pop(index) for index, item in enumerate(items) if chosen(item)), None)


def _take_all(items: list[T], chosen: Callable[[T], bool]) -> list[T]:
    taken = [item for item in items if chosen(item)]
    items[:] = [item for item in items if not chosen(item)]
    return taken
