"""Runs the calls of one group: one at a time, numbered, and with the same outcome for each kind of failure.

- A failure before the opening round is told to the peers in that round. The group stays usable.
- So it does after an error that all ranks reach at the same point: a bad value, dtype or shape.
- Anything else leaves the ranks out of step, and breaks the group.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import numbers
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from meshkit.client import stacks
from meshkit.client.record import SHRINK, CallRecord
from meshkit.collectives.allgather import all_gather
from meshkit.collectives.messages import Mailbox
from meshkit.collectives.opening import refuse_call
from meshkit.collectives.reducing import check_rank
from meshkit.collectives.team import OutOfStepError, Team
from meshkit.errors import ConfigError, MeshError, MismatchError, PayloadError, PeerLostError
from meshkit.nccl.verbs import GpuVerbs, callers_stream
from meshkit.observing import Progress, traced
from meshkit.protocol import RankSet
from meshkit.settings import Settings, duration, read
from meshkit.text import describe_call, describe_exception
from meshkit.transport.channel import COLLECTIVE_LANE, MESSAGE_LANE, Lane, Obstacle
from meshkit.v1 import master_pb2 as pb
from meshkit.values.pytree import leaves
from meshkit.values.tensors import cuda_in_use

if TYPE_CHECKING:
    from meshkit.client.client import Client

T = TypeVar("T")

MAX_TAG_SIZE = 1024
_IN_STEP = (PayloadError, MismatchError, ConfigError)


def derive_id(*parts: object) -> int:
    """An id that every rank can work out for itself."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") or 1


def _checked_tag(tag: object) -> str:
    if tag is None:
        return ""
    if not isinstance(tag, str):
        raise ConfigError(f"the tag must be a string, not {type(tag).__name__}")
    encoded = tag.encode("utf-8", "backslashreplace")
    if len(encoded) > MAX_TAG_SIZE:
        raise ConfigError(f"the tag takes {len(encoded):,} bytes, and the limit is {MAX_TAG_SIZE:,}: shorten it")
    return encoded.decode()


def checked_timeout(timeout: object) -> float:
    if isinstance(timeout, str):
        return read("timeout", timeout, duration)
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise ConfigError(f"timeout must be a number of seconds above zero, or None, not {timeout!r:.100}")
    return float(seconds)


class Calls:
    """`members` are counted in the job. Without a session, the group is a world of one."""

    def __init__(self, settings: Settings, session: Client | None, group: int, members: Sequence[int]) -> None:
        self.settings, self.session, self.group, self.members = settings, session, group, members
        self.peers: list[pb.PeerInfo] = []
        self._channel = derive_id(group, "collectives")
        self._lock = threading.Lock()
        self._may_spin = False
        self._lanes: list[Lane] = []
        self._backlog: queue.SimpleQueue[Callable[[], None] | None] | None = None
        self._worker: threading.Thread | None = None

        rank, record = 0, CallRecord(group)
        if session and session.connections:
            from meshkit.client.watchdog import GroupWatch

            connections = session.connections
            rank = members.index(connections.rank)
            record = watch = GroupWatch(session, connections, group, members)
            hub = connections.hub(group)
            self._lanes = [Lane(connections, hub, n, members, watch) for n in (COLLECTIVE_LANE, MESSAGE_LANE)]
        self.record, record.collective_channel = record, self._channel
        for lane in self._lanes if settings.progress else ():
            lane.meter = Progress(record, rank)
        self.team = Team(rank, len(members), settings, lambda: record.site or stacks.call_site())
        self._mailbox = Mailbox(self.team)
        self._gpu = gpu = GpuVerbs()
        team = weakref.proxy(self.team)
        self.team.on_offers = lambda offers: gpu.on_others_offers(team, offers)
        if self._lanes:
            self.team.lane, self._mailbox.lane = self._lanes
        # A group that is dropped gives up its links.
        weakref.finalize(self, record.close).atexit = False

    # ---- Setting up ----

    def exchange_cards(self, timeout: float) -> None:
        """The job's first collective. It has a channel of its own, so that the script's calls count from 1."""
        assert self.session and self.session.connections
        connections = self.session.connections
        channel, self._channel = self._channel, derive_id(self.group, "peers")
        with self.team.own_business():
            peers = self.run("init", "", timeout, all_gather, connections.peer_info.SerializeToString())
        connections.peers.update((rank, pb.PeerInfo.FromString(peer_info)) for rank, peer_info in enumerate(peers))
        self._channel, self.team.number = channel, 0

    def arrange(self) -> None:
        if self.session and self.session.connections:
            connections = self.session.connections
            self.peers = [connections.peers[rank] for rank in self.members]
            hosts = [peer_info.host_id for peer_info in self.peers]
            self.team.arrange(hosts, all(peer_info.local_name for peer_info in self.peers))
            self._may_spin = connections.has_a_core_for_each_rank()
            self._set_eagerness(True)

    def _set_eagerness(self, eager: bool) -> None:
        for lane in self._lanes:
            lane.set_eagerness(poll=eager, spin=eager and self._may_spin)

    # ---- Collectives ----

    def run(self, verb: str, tag: Any, timeout: Any, algorithm: Callable[..., T], *arguments: Any) -> T:
        record, team = self.record, self.team
        self._enter()
        try:
            if record.error:
                self._raise_broken()
            number = team.number = team.number + 1
            team.verb, team.opened = verb, False
            limit = self.settings.timeout
            try:
                try:
                    if type(tag) is not str or len(tag) > MAX_TAG_SIZE or not tag.isascii():
                        tag = _checked_tag(tag)
                    if timeout is not None:
                        limit = checked_timeout(timeout)
                finally:
                    started = time.monotonic() if limit < math.inf else 0.0
                    record.call = (self._channel, number, verb, tag, limit, started, None)
                    team.tag = tag if self.settings.check_tags else ""
                result = traced(algorithm, verb, tag)(team, *arguments)
            except Exception as error:
                if team.opened:
                    raise
                refuse_call(team, error)
            record.completed[self._channel] = number
            return result
        except BaseException as error:
            self._fail(error)
        finally:
            self._lock.release()

    def for_devices(self, algorithm: Callable[..., T]) -> Callable[..., T]:
        """The algorithm, or once this process uses CUDA, its namesake that knows of NCCL."""
        return getattr(self._gpu, algorithm.__name__) if cuda_in_use() else algorithm

    def _enter(self) -> None:
        session, thread = self.session, threading.get_ident()
        if self.record.queued and threading.current_thread() is not self._worker:
            self.record.await_async_calls()
        if session:
            session.active = self.record
            if thread != session.thread:
                session.shared_by_threads = True
        if not self._lock.acquire(False):
            self.check_open()
            raise MeshError(
                "two threads are using this group at once, so the order of their calls is chance. "
                "Give each thread a group of its own, from new_group() or connect()"
            )

    def check_open(self) -> None:
        if self.record.ended:
            self._raise_broken()

    def _raise_broken(self) -> NoReturn:
        error = self.record.error
        assert error is not None
        if self.record.ended:
            raise MeshError(str(error))
        raise type(error)(f"this group is broken, and only shrink() can follow. The cause: {error}", error.ranks)

    def _fail(self, error: BaseException) -> NoReturn:
        record = self.record
        if record.error is None and record.call is not None:
            channel, number, verb, tag = record.call[:4]
            call = describe_call(verb, tag)
            if isinstance(error, _IN_STEP) or (isinstance(error, OutOfStepError) and error.known_to_all):
                record.completed[channel] = number
            if isinstance(error, OutOfStepError):
                record.give_up(error.error, f"gave up in {call}: {describe_exception(error.error)}")
            elif not isinstance(error, _IN_STEP):
                cause = f"was interrupted in {call} by {describe_exception(error)}"
                record.give_up(MeshError(f"this rank {cause}"), cause)
        if isinstance(error, OutOfStepError):
            raise error.error from None
        # The frames inside meshkit say nothing about another rank's fault.
        raise error.with_traceback(None) if isinstance(error, MeshError) else error

    def submit(
        self, verb: str, tag: Any, timeout: Any, algorithm: Callable[..., Any], value: T, term: Any
    ) -> Future[T]:
        """Runs an in-place call on the group's own thread, after those submitted before."""
        self.check_open()
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # to cancel it would put this rank out of step
        site = stacks.call_site()
        buffers: Any = value
        stream: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        with contextlib.suppress(PayloadError):  # the call meets it again, and tells the other ranks
            buffers = leaves(value)  # as they are now: the script may well refill its list
            if cuda_in_use():
                stream = callers_stream(buffers)

        def work() -> None:
            self.record.site = site
            self._set_eagerness(False)
            try:
                try:
                    with stream:
                        self.run(verb, tag, timeout, algorithm, buffers, term)
                finally:
                    self.record.site = None
                    self._set_eagerness(True)
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(value)

        if self._backlog is None:
            self._backlog = queue.SimpleQueue()
            self._worker = threading.Thread(target=_work_off, args=(self._backlog,), name="meshkit-async", daemon=True)
            self._worker.start()
            weakref.finalize(self, self._backlog.put, None).atexit = False
        self.record.queued = future
        self._backlog.put(work)
        return future

    # ---- Messages ----

    def send(self, value: Any, target: Any, tag: Any, timeout: Any) -> None:
        target, tag = check_rank(self.team, "dst", target), _checked_tag(tag)
        self._run_message(
            "send",
            tag,
            self._deadline(timeout),
            self.team.rank,
            target,
            self._mailbox.send,
            target,
            tag,
            value,
        )

    def recv(self, source: Any, tag: Any, timeout: Any) -> Any:
        source, tag = check_rank(self.team, "src", source), _checked_tag(tag)
        deadline = self._deadline(timeout)
        if self.record.error:
            self._raise_broken()
        while not self._mailbox.holds(source, tag):
            self._run_message("recv", tag, deadline, source, self.team.rank, self._mailbox.fetch, source)
        return self._mailbox.take(source, tag)

    def message_transport(self, target: int) -> str:
        return self._mailbox.lane.outlet(target).transport

    def _deadline(self, timeout: Any) -> tuple[float, float]:
        return self.settings.timeout if timeout is None else checked_timeout(timeout), time.monotonic()

    def _run_message(
        self,
        verb: str,
        tag: str,
        deadline: tuple[float, float],
        source: int,
        target: int,
        move: Callable[..., None],
        *arguments: Any,
    ) -> None:
        """Each message from `source` to `target` is a call on a channel that only those two share."""
        self._enter()
        try:
            if self.record.error:
                self._raise_broken()
            channel = (self._channel + 1 + source * self.team.size + target) % (1 << 64)
            number = self.record.completed.get(channel, 0) + 1
            other = self.members[source if verb == "recv" else target]
            self.record.call = (channel, number, verb, tag, *deadline, other)
            traced(move, verb, tag)(*arguments)
            self.record.completed[channel] = number
        except BaseException as error:
            self._fail(error)
        finally:
            self._lock.release()

    # ---- Ending ----

    def agree_on_survivors(self, tag: Any, timeout: Any) -> Sequence[int]:
        """Breaks the group, if it is whole, and waits until every live member has asked the same."""
        session, record = self.session, self.record
        tag, deadline = _checked_tag(tag), self._deadline(timeout)
        self._enter()
        try:
            self.check_open()
            record.give_up(MeshError("this group has been shrunk"), "has called shrink()")
            if session is None:
                return self.members
            record.call = (derive_id(self.group, SHRINK), 1, SHRINK, tag, *deadline, None)
            own = self.members[self.team.rank]
            self.team.lane.sleep_until(lambda: self.group in session.regroupings, own, Obstacle.RELAYED)
            survivors = list(RankSet(session.regroupings[self.group].survivors))
            if own not in survivors:
                raise PeerLostError("the other ranks have regrouped without this one", [self.team.rank])
            return survivors
        finally:
            self._lock.release()

    def close(self) -> None:
        self.record.close()
        self._gpu.close()
        for lane in self._lanes:
            lane.forget()
        if self._backlog:
            self._backlog.put(None)


def _work_off(backlog: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while work := backlog.get():
        work()
        del work  # it would keep its group alive
