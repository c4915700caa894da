"""One rank's membership of one job: the shell around its state machines, `Membership` and `Watchdog`.

The event loop owns all of it. The stream's thread and the script's threads only post to the loop, and read.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from google.protobuf.message import DecodeError

from meshkit import protocol
from meshkit.addresses import Endpoint, Locator
from meshkit.client.actions import AbortWait, Action, Gossip, ProbePeer, SendToMaster, Warn
from meshkit.client.event_loop import EventLoop
from meshkit.client.hello import complete_hello, process_age
from meshkit.client.lease import Lease, lease_clock
from meshkit.client.lease_renewal import pause
from meshkit.client.master_stream import MasterConnection, MasterStream
from meshkit.client.membership import Membership
from meshkit.client.reconnecting import ReconnectingClient
from meshkit.client.searching import Search
from meshkit.client.watchdog import TICK, Watchdog
from meshkit.core import threads
from meshkit.core.driver import WaitReporter
from meshkit.core.group_state import NAMES_ITS_RANKS, GroupState, Wait
from meshkit.core.view import View, first_view
from meshkit.core.work_queue import WorkQueue
from meshkit.errors import JoinError, MeshError, PeerLostError
from meshkit.process import exits
from meshkit.process.stacks import describe_frames, frames_in, frames_of, own_frames
from meshkit.settings import Settings
from meshkit.text import describe_call, describe_exception, printable, warn
from meshkit.transport.async_sockets import Tasks
from meshkit.transport.channel import GroupLinks
from meshkit.transport.connections import ConnectionManager
from meshkit.transport.listener import Listener
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.sampling.meshkit_calls import OwnCalls
from meshkit.watching.sampling.sampler import Sampler, ScriptThread

_GOODBYE_TIMEOUT, _GOSSIP_TIMEOUT, _LEAVE_TIMEOUT = 0.4, 0.15, 2.0
_PACKET_OVERHEAD = 64
# At exit an async call is waited for this many times `liveness_timeout`. Its peer may be slow, or never come.
_EXIT_PATIENCE = 10
# Of a core. A process that uses less is not computing.
_IDLE_SHARE = 0.1
# A call that wakes may only find that its peer has died. The master is not told meanwhile that the stall is over.
_WAKING_TIME = 0.05
_OF_AN_OLD_VIEW = (
    "this group is of an earlier view: under steps() the job has regrouped since. "
    "Make it again with new_group() if step.regrouped"
)


class LauncherListener(Protocol):
    """What the process's launcher may want to know. Any thread may call it."""

    def on_secondary_failure(self) -> None:
        """A call has failed through another rank's fault."""

    def on_given_up(self, pid: int) -> None:
        """The job has given up a process on this host, which may be this one."""

    def on_dismissed(self) -> None:
        """The job has finished without this spare."""


class Client(ReconnectingClient):
    def __init__(self, settings: Settings, hello: pb.Hello, locate: Locator, launcher: LauncherListener) -> None:
        """`hello` gives the job, rank, world size and origin."""
        super().__init__(settings, locate)
        self.launcher = launcher
        # Called if an exception ends the script.
        self.on_uncaught: Callable[[], None] = lambda: None
        # The job that it has founded takes the place of one that has lost all its ranks.
        self.follows_a_loss = False
        # It has left the job, and keeps its stream only to say how its script ends.
        self.is_retired = False
        # For the thread that joins. It gets the master's reports, and None for any other news.
        self.join_news: queue.SimpleQueue[pb.StallReport | None] = queue.SimpleQueue()
        self.connections: ConnectionManager | None = None
        self._actions: list[Action] = []
        self.membership = Membership(self._actions, time.monotonic())
        self._watchdog = Watchdog(self.membership, settings, self._is_local, self._actions)
        self._hello, self._thread = complete_hello(hello, settings), threading.get_ident()
        self.launch_size = hello.world_size
        # It has waited to enter a running job; and that job has finished without it.
        self.is_spare = self.is_dismissed = False
        # The ranks that a running job has left free for this process, if it has only asked for those.
        self.slot: pb.Slot | None = None
        # The view in which this rank has entered the job.
        self.first_view = pb.NextView()
        # For an embedded master, once all the peers are known. The stream's thread owns it from then on.
        self._search: Search | None = None
        self.endpoint: Endpoint | None = None
        self._has_waited = False
        # By group. The thread that makes a group adds its queue, so that an exit cannot miss it.
        self._queues: dict[int, WorkQueue] = {}
        self.sampler = Sampler(ScriptThread(), OwnCalls(self._queues), self.send)
        # The stream whose greeting the loop has seen. Nothing is sent on a newer one before what must be repeated.
        self._stream: MasterStream | None = None
        self._stream_ended = asyncio.Event()
        self._listener: Listener | None = None
        self._loop, self._tasks = EventLoop(self._on_failure), Tasks()
        self._timer: asyncio.TimerHandle | None = None
        self._renewal: asyncio.TimerHandle | None = None
        self._settling: asyncio.TimerHandle | None = None
        self._has_news = False
        self._is_blocked, self._clocks = False, (time.monotonic(), time.process_time())
        # Why the rank has left.
        self._ending: MeshError | None = None
        self._leaving: asyncio.Task[None] | None = None

    # ---- For the script's threads ----

    def start(self) -> None:
        self._loop.start()
        self._start()

    def open_group(self, view: View) -> tuple[GroupState, WaitReporter]:
        assert self.connections is not None
        state = GroupState(
            view, self.membership.rank, self.connections.describe, self._announce, self.membership.advice
        )
        return state, WaitReporter(state, functools.partial(self._loop.post, self._on_waits, view.id))

    def attach(self, work: WorkQueue) -> GroupLinks:
        assert self.connections is not None
        links = self.connections.links_of(work.state.view.id)
        links.wake, self._queues[links.group] = work.wakeup.wake, work
        if self._ending:
            work.state.end(self._ending)
        self._loop.post(self._on_news)
        return links

    @property
    def own(self) -> pb.PeerInfo:
        assert self.connections is not None
        return self.connections.own

    @property
    def attempt(self) -> bytes:
        return self._hello.resume.attempt

    @property
    def first_rank(self) -> int:
        """What rank() told the script before it joined, or would have."""
        return self._hello.slot.rank

    @property
    def may_be_newcomer(self) -> bool:
        return self._hello.steps or self._hello.asks_for_slot

    @property
    def lacks_peers(self) -> bool:
        assert self.connections is not None
        return any(member not in self.connections.peers for member in protocol.RankSet(self.membership.view.survivors))

    def learn_of(self, peers: Iterable[pb.PeerInfo]) -> None:
        """Also for the event loop."""
        assert self.connections is not None
        self.connections.peers.update({peer.rank: peer for peer in peers})
        if self._hello.embedded and self.endpoint and not (self._search or self.lacks_peers):
            peers_now = self.connections.peers.copy()
            self._search = Search(self.settings, self._locate, self.endpoint, self.membership, peers_now)

    def begin_steps(self) -> None:
        self._loop.post(self._on_steps)

    def await_lease(self, must_renew: bool) -> None:
        """Returns once this rank may commit a step. With `must_renew`, a lease that it holds already will not do."""
        lease, now = self.membership.lease, lease_clock()
        assert lease is not None
        if must_renew or not lease.allows_commit(now):
            self._loop.post(self._on_renewal_due)
            pause(self.membership, self.settings, now, lambda: self._ending)

    def close_subgroups(self, job: GroupState, failure: PeerLostError | None) -> None:
        """For steps(), before it asks for the next view. Without a failure, async calls are finished first."""
        queues = list(self._queues.values())
        for work in queues if failure is None else ():
            work.drain()
        job.move_on(failure)
        for work in queues:
            if work.state is not job:
                work.state.close(_OF_AN_OLD_VIEW)
            if failure:  # the step's async calls have failed with it
                work.drain()
                work.unread.clear()
            if work.state is not job:
                work.stop(wait=True)
        assert self.connections is not None
        self._loop.post(self.connections.close_other_groups, [job.view.id])

    def ask_who_is_missing(self, final: bool) -> None:
        self.send(pb.FromRank(stall_query=pb.StallQuery(final=final)))

    def leave(self, error: BaseException | None, how: str = "finished", patience: float = math.inf) -> None:
        """Says goodbye and frees everything. `error` is the exception that ends this rank, if any."""
        if self._disowned:
            return
        queues = list(self._queues.values())
        try:
            for work in queues if error is None else ():
                work.drain(patience)
        except BaseException as interrupt:
            error = interrupt
            raise
        finally:
            self._end(MeshError("this group has been shut down"), error, how)
            for work in queues:
                work.stop(wait=True)
            self._loop.join(_LEAVE_TIMEOUT)

    def retire(self, reason: MeshError) -> None:
        """For a rank that the master has let go. Its calls raise `reason`."""
        self.is_retired = True
        self._over.set()  # to come back would be to claim a seat again
        for work in list(self._queues.values()):
            work.state.end(reason)

    def leave_at_exit(self, error: BaseException | None, how: str) -> None:
        # A retired rank's calls raise, and that is no failure of the job's.
        if isinstance(error, Exception) and not (self.is_retired and isinstance(error, MeshError)):
            self.on_uncaught()
        self.leave(error, how, _EXIT_PATIENCE * self.settings.liveness_timeout)

    def disown(self) -> None:
        super().disown()
        self._ending = MeshError(exits.FORKED)
        for work in self._queues.values():
            work.disown(self._ending)

    def _end(self, reason: MeshError, error: BaseException | None, how: str) -> None:
        self._ending = self._ending or reason
        for work in list(self._queues.values()):
            work.state.end(self._ending)
        self._loop.post(self._on_leave, error, how)

    def _announce(self, departure: pb.Departure) -> None:
        self._loop.post(self._on_own_departure, departure)

    # ---- For the relay ----

    @property
    def max_packet_size(self) -> int:
        return self.message_limit - _PACKET_OVERHEAD

    def send_packet(self, peer: int, packet: bytes) -> None:
        self.send(pb.FromRank(packet=pb.Packet(peer=peer, payload=packet)))

    # ---- For the stream's thread ----

    @property
    def _established(self) -> bool:
        return self.connections is not None

    def _opening(self, connection: MasterConnection) -> pb.FromRank:
        opening = pb.FromRank(hello=self._hello)
        hello, self.endpoint = opening.hello, connection.endpoint
        self._hello.embedded = hello.embedded = connection.endpoint.start_here is not None
        hello.process_age, hello.was_spare = process_age(), self.is_spare
        if self.slot:
            hello.slot.CopyFrom(self.slot)
        if hello.HasField("resume"):
            hello.steps |= self.membership.has_looped
            hello.resume.view.CopyFrom(self.membership.view)
            if (lease := self.membership.lease) and (left := lease.seconds_left(lease_clock())) > -math.inf:
                hello.resume.lease_left = left
            if self._search:
                hello.resume.epoch, hello.resume.peeks = self._search.epoch, self._search.peeks
        return opening

    def _find(self, retry: bool) -> Endpoint | None:
        if self._search is None:
            return super()._find(retry)
        has_waited, self._has_waited = self._has_waited, False
        return self._search.next_endpoint(self.disconnected_since or time.monotonic(), has_waited)

    def _attend(self, stream: MasterStream) -> None:
        try:
            super()._attend(stream)
        finally:
            self._has_waited = stream.acknowledged

    def _is_final(self, refusal: pb.Refusal) -> bool:
        self.is_dismissed = refusal.dismissed
        if refusal.start_anew and not self.slot:
            self.is_spare, self.follows_a_loss = False, True
            return False
        if refusal.expelled and self.membership.has_looped:
            self.launcher.on_given_up(os.getpid())
        if refusal.dismissed:
            self.outage_reason = printable(refusal.reason)
        return not self._established or refusal.expelled

    def _handle(self, stream: MasterStream, message: pb.ToRank) -> None:
        if self._search and message.HasField("greeting"):
            self._search.greeted(message.greeting.epoch)
        self._loop.post(self._on_message, stream, message)

    def _on_outage(self) -> None:
        self._loop.post(self._on_disconnect, self.outage_reason)

    # ---- On the event loop ----

    def _on_message(self, stream: MasterStream, message: pb.ToRank) -> None:
        match message.WhichOneof("body"):
            case "packet":
                if self.connections and not self._leaving:
                    self.connections.on_packet(message.packet.peer, message.packet.payload)
                return
            case "probe":
                stream.send(pb.FromRank(rank_state=self._rank_state(message.probe.sequence)))
                return
            case "port_query" if self.connections and not self._leaving:
                self._tasks.start(self._report_port(stream, message.port_query))
                return
            case "spares":
                self.membership.spares = message.spares
                return
            case "lease" if self.membership.lease:
                self.membership.lease.on_answer(message.lease)
                self._schedule_renewal()
                return
            case "greeting":
                self._stream = stream
                self.membership.connected()
                self._watchdog.connected()
                self._on_renewal_due()
            case "slot":
                self.slot, self.is_spare = message.slot, True
            case "listen" if not (self._leaving or self.fatal):
                self.is_spare = message.listen.as_spare
                stream.send(pb.FromRank(peer_info=self._listen(message.listen.several_hosts, stream).peer_info))
            case "formed" if not (self.connections or self._leaving):
                self._take_seat(message.formed)
            case "stall_report" if not self.connections:
                self.join_news.put(message.stall_report)
            case "stall_report":
                self._watchdog.on_stall_report(message.stall_report)
            case "departure":
                self._on_departure(message.departure)
            case "next_view":
                self._on_next_view(message.next_view)
        self._on_news()

    def _on_departure(self, departure: pb.Departure) -> None:
        self.membership.on_departure(departure)
        if self.connections and self.membership.has_looped and departure.kind in protocol.LOSSES:
            for peer in filter(None, map(self.connections.peers.get, departure.blamed)):
                if peer.host_id == self.own.host_id:
                    self.launcher.on_given_up(peer.pid)

    def _on_next_view(self, view: pb.NextView) -> None:
        peers = [*view.newcomers, *view.peers]
        view.ClearField("peers")
        if view.is_elastic and self.connections and view.group == self.membership.view.id:
            self.connections.keep_peers({*protocol.RankSet(view.survivors), self.membership.rank})
            self.learn_of(peers)
        self.membership.on_next_view(view)

    def _on_steps(self) -> None:
        if self._stream:
            self._stream.send(pb.FromRank(stepping=self.membership.first_loop))
        self._on_renewal_due()
        self.learn_of(())

    def _on_renewal_due(self) -> None:
        self.membership.ask_for_lease(lease_clock())
        self._carry_out_actions()
        self._schedule_renewal()

    def _schedule_renewal(self) -> None:
        if self._renewal:
            self._renewal.cancel()
        if (lease := self.membership.lease) and self.membership.has_looped:
            self._renewal = self._loop.call_later(lease.renewal_interval(lease_clock()), self._on_renewal_due)

    def _on_disconnect(self, trouble: str) -> None:
        self._stream, self.membership.expelled = None, self.fatal
        self.membership.disconnected(trouble, time.monotonic())
        self._stream_ended.set()
        self._on_news()

    def _on_notice(self, text: bytes) -> None:
        with contextlib.suppress(DecodeError):
            self.membership.on_gossip(pb.Departure.FromString(text))
            self._carry_out_actions()
            self._on_news()

    def _on_waits(self, group: int, waits: list[Wait]) -> None:
        self._watchdog.set_waits(group, waits if group in self._queues else [])
        self._is_blocked = False
        if waits:
            self._settle_soon()
        else:
            self._loop.call_later(_WAKING_TIME, self._settle_soon)

    def _on_own_departure(self, departure: pb.Departure) -> None:
        assert self.connections is not None
        if self._leaving:
            return
        self.membership.leave_group(departure)
        if departure.kind == pb.Departure.FINISHED:
            self._queues.pop(departure.group, None)
            self._watchdog.set_waits(departure.group, [])
            self.connections.close_group(departure.group)
        elif work := self._queues.get(departure.group):
            work.wakeup.wake()
        self._carry_out_actions()
        self._settle_soon()
        if not self._queues:  # the script has dropped its last group
            self._end(MeshError("this group has been shut down"), None, "finished")

    def _on_news(self) -> None:
        if not self.connections:
            self.join_news.put(None)
            return
        self._has_news = True
        self._settle_soon()

    def _on_timer(self) -> None:
        (then, used), self._clocks = self._clocks, (time.monotonic(), time.process_time())
        is_idle = self._clocks[1] - used < _IDLE_SHARE * (self._clocks[0] - then)
        queues = list(self._queues.values())
        torch_waits = is_idle and any(work.has_exported_calls() for work in queues)
        self._is_blocked = all(work.is_stuck() for work in queues) and threads.all_waiting(torch_waits)
        self._timer = None
        self._settle_soon()

    def _on_failure(self, error: BaseException) -> None:
        """Nothing that this thread has half done can be trusted, so the rank leaves, and says why."""
        if self.connections is None:
            self.fatal = error if isinstance(error, MeshError) else JoinError(describe_exception(error))
            self.join_news.put(None)
        elif not self._leaving:
            rank, cause = self.membership.rank, f"meshkit's background thread failed: {describe_exception(error)}"
            self._end(
                MeshError(f"on rank {rank} ({self.connections.describe(rank)}), {cause}", [rank]), MeshError(cause), ""
            )

    def _settle_soon(self) -> None:
        """Once for all the events that are at hand."""
        self._settling = self._settling or self._loop.call_later(0, self._settle)

    def _settle(self) -> None:
        """Lets the groups and the watchdog act on what has changed."""
        self._settling, membership = None, self.membership
        if self._leaving:
            return
        for group, work in list(self._queues.items()) if self._has_news else ():
            if not work.reporter.threatened and membership.threatens(work.state.view):
                work.reporter.threatened = True
                work.wakeup.wake()
            elif group in membership.next_views:
                work.wakeup.wake()
        self._has_news = False
        if self.connections and self.connections.accept_trouble:
            self._watchdog.on_accept_trouble(self.connections.accept_trouble, time.monotonic())
        self._watchdog.tick(time.monotonic(), self._entered() if self._is_blocked else None)
        self._carry_out_actions()
        if self._timer is None and self._watchdog.waits:
            self._clocks = (time.monotonic(), time.process_time())
            self._timer = self._loop.call_later(TICK, self._on_timer)

    def _carry_out_actions(self) -> None:
        actions, self._actions[:] = list(self._actions), []
        for action in actions:
            match action:
                case SendToMaster(message) if self._stream:
                    self._stream.send(message)
                case Gossip(departure):
                    self._tasks.start(self._gossip(departure))
                case ProbePeer(peer, timeout):
                    self._tasks.start(self._probe(peer, timeout))
                case Warn(text):
                    warn(text)
                case AbortWait(wait, departure):
                    if departure.kind not in NAMES_ITS_RANKS:
                        self.launcher.on_secondary_failure()
                    wait.call.scope.queue.reporter.aborts.append((wait, departure))
                    wait.call.scope.queue.wakeup.wake()

    async def _probe(self, peer: int, timeout: float) -> None:
        assert self.connections is not None
        self._watchdog.on_probe(peer, await self.connections.probe(peer, timeout), time.monotonic())
        self._settle_soon()

    async def _report_port(self, stream: MasterStream, peer: int) -> None:
        assert self.connections is not None
        alive = await self.connections.probe(peer, self.settings.liveness_timeout / 4)
        refused = alive is False and not self.connections.is_behind_firewall(peer)
        stream.send(pb.FromRank(port_report=pb.PortReport(rank=peer, open=alive is True, refused=refused)))

    async def _gossip(self, departure: pb.Departure, timeout: float = 0.5) -> None:
        assert self.connections is not None
        view = self.membership.view
        members = list(protocol.RankSet(view.survivors)) if view.is_elastic else range(self.launch_size)
        rank, size = members.index(self.membership.rank), len(members)
        ahead = protocol.neighbours(rank, size)
        around = [members[peer] for peer in [*ahead, *((2 * rank - peer) % size for peer in ahead)]]
        await self.connections.post_notice(around, departure.SerializeToString(), timeout)

    def _is_local(self, peer: int) -> bool:
        return self.connections is not None and self.connections.is_local(peer)

    def _listen(self, several_hosts: bool, stream: MasterStream) -> Listener:
        if self._listener is None or self._listener.several_hosts != several_hosts:
            if self._listener:
                self._listener.close()
            self._listener = Listener(self.settings, several_hosts, stream.connection.own_host)
        self._listener.peer_info.behind_proxy = stream.runs_through_a_proxy()
        return self._listener

    def _take_seat(self, formed: pb.Formed) -> None:
        assert self._listener is not None
        self.message_limit = min(self.message_limit, formed.max_message_size)
        resume = pb.Resume(attempt=formed.attempt, number=formed.number, peer_info=self._listener.peer_info)
        resume.several_hosts, resume.launch = self._listener.several_hosts, formed.launch
        self.first_view = self.membership.view = formed.view if formed.view.id else first_view(self.launch_size)
        self.follows_a_loss |= formed.follows_a_loss
        self.membership.master_is_embedded = self._hello.embedded
        self.membership.master_can_move = self._hello.embedded and resume.several_hosts
        self.membership.lease = Lease() if protocol.needs_lease(self._hello) else None
        hello = pb.FromRank(hello=self._hello).hello  # a copy, since the stream's thread reads it
        hello.rank = self.membership.rank = formed.rank
        hello.resume.CopyFrom(resume)
        hello.slot.CopyFrom(formed.slot)
        self._hello = hello
        self.connections = ConnectionManager(
            self._listener, formed, self.settings, self, self._loop.post, self._on_notice
        )
        self.join_news.put(None)

    def _entered(self) -> dict[int, int]:
        awaited = ({wait.sequence: wait.number} for wait in self._watchdog.waits)
        return self.membership.with_closed_groups(
            [*(work.state.entered() for work in list(self._queues.values())), *awaited]
        )

    def _rank_state(self, sequence: int, error: BaseException | None = None) -> pb.RankState:
        frames = frames_of(error) or frames_in(self._thread) or frames_in(threading.main_thread().ident or 0)
        state = pb.RankState(
            step=self.membership.step,
            sequence=sequence,
            entered=self._entered().get(sequence, 0),
            transports=self.connections.transports() if self.connections else [],
            stack=describe_frames(frames),
            own_frames=describe_frames(own_frames(frames)[:1]),
        )
        if groups := [work.state for work in list(self._queues.values())]:
            _, verb, tag = max(group.last_call for group in groups)
            state.last_call = describe_call(verb, tag) if verb else ""
        return state

    def _on_leave(self, error: BaseException | None, how: str) -> None:
        self._leaving = self._leaving or asyncio.ensure_future(self._leave(error, how))

    async def _leave(self, error: BaseException | None, how: str) -> None:
        try:
            for work in list(self._queues.values()):
                work.wakeup.wake()
            self._stop_sampling()
            if self.connections and not self.fatal:
                if error is not None:  # for the report of the job's failure
                    self.send(pb.FromRank(rank_state=self._rank_state(0, error)))
                completed = [work.state.completed.copy() for work in list(self._queues.values())]
                await self._say_goodbye(self.membership.goodbye(completed, error, how))
        finally:
            await self._tasks.cancel()
            if self.connections:
                await self.connections.close()
            elif self._listener:
                self._listener.close()
            self._hang_up(None)
            self._loop.stop()

    async def _say_goodbye(self, goodbye: pb.Departure) -> None:
        self._over.set()
        if stream := self._stream:
            self._stream_ended.clear()
            stream.send(pb.FromRank(departure=goodbye))
            stream.finish()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stream_ended.wait(), _GOODBYE_TIMEOUT)
        if not (stream and stream.acknowledged):
            for departure in [*self.membership.first_own_failure(), goodbye]:
                await self._gossip(departure, _GOSSIP_TIMEOUT)
