"""A rank's side of its job, from its hello to its goodbye.

1. **Joining.** `Registration` keeps a stream to the master open, and says hello on it. When the master sends Listen,
   the rank opens its port and answers with its address. When it sends Formed, the rank is a member and can make links.
2. **Running.** A prompt call on direct links involves neither this module nor the master. One that waits goes to the
   `Watchdog`, and news of other ranks to `Membership`. Neither does I/O: they queue actions, which are carried out
   here. One of them, AbortWait, is how another rank's death becomes this rank's exception.
3. **Leaving.** The rank finishes its async calls, closes its groups, and says goodbye to the master. If that does not
   answer, it tells its neighbours instead.

One thread, the event loop, owns all of this state. The script's threads and the stream's thread only post to it, and
read. If anything raises on the event loop, the rank leaves the job and says why.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable

from google.protobuf.message import DecodeError

from meshkit import protocol
from meshkit.addresses import Locator
from meshkit.client.actions import AbortWait, Action, Gossip, ProbePeer, SendToMaster, Warn
from meshkit.client.event_loop import EventLoop
from meshkit.client.last_will import LastWill
from meshkit.client.lease import Lease
from meshkit.client.lease_renewal import LeaseRenewer
from meshkit.client.master_stream import MasterStream
from meshkit.client.membership import Membership
from meshkit.client.open_groups import OpenGroups
from meshkit.client.registration import LauncherListener, Registration
from meshkit.client.watchdog import TICK, Watchdog
from meshkit.core.driver import WaitReporter
from meshkit.core.group_state import NAMES_ITS_RANKS, GroupState, Wait
from meshkit.core.view import View, first_view
from meshkit.core.work_queue import WorkQueue
from meshkit.errors import JoinError, MeshError, PeerLostError
from meshkit.process import exits
from meshkit.process.stacks import describe_frames, frames_in, frames_of, own_frames
from meshkit.settings import Settings
from meshkit.text import describe_ending, describe_exception, warn
from meshkit.transport.async_sockets import Tasks
from meshkit.transport.channel import GroupLinks
from meshkit.transport.connections import ConnectionManager
from meshkit.transport.listener import Listener
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.sampling.meshkit_calls import MeshkitCalls
from meshkit.watching.sampling.sampler import Sampler
from meshkit.watching.sampling.script_thread import ScriptThread

# The seconds that leaving may take: for the master to confirm the goodbye, for each notice to neighbours, and in all.
_GOODBYE_TIMEOUT = 0.4
_LAST_GOSSIP_TIMEOUT = 0.15
_LEAVE_TIMEOUT = 2.0
_GOSSIP_TIMEOUT = 0.5
# At exit an async call is waited for this many times `liveness_timeout`. Its peer may be slow, or never come.
_EXIT_PATIENCE = 10
# A call that wakes may only find that its peer has died. The master is not told meanwhile that the stall is over.
_WAKING_TIME = 0.05
_SHUT_DOWN = "this group has been shut down"

# The clients that have made a last will, and may have yet to say goodbye.
_with_last_will: weakref.WeakSet[Client] = weakref.WeakSet()


class Client:
    """One rank's membership of one job, which all its groups in that job share."""

    def __init__(self, settings: Settings, hello: pb.Hello, locate: Locator, launcher: LauncherListener) -> None:
        """`hello` gives the job, rank, world size and origin. `locate` finds the master."""
        self.settings = settings
        self.launcher = launcher
        self.launch_size = hello.world_size
        # Called if an exception ends the script.
        self.on_uncaught: Callable[[], None] = lambda: None
        # For the thread that joins. It gets the master's reports, and None for any other news.
        self.join_news: queue.SimpleQueue[pb.StallReport | None] = queue.SimpleQueue()
        # Set once the rank is a member: its links, and the view in which it has entered the job.
        self.connections: ConnectionManager | None = None
        self.first_view = pb.NextView()
        # It has left the job, and keeps its stream only to say how its script ends.
        self.is_retired = False

        self._actions: list[Action] = []
        self.membership = Membership(self._actions, time.monotonic())
        self._watchdog = Watchdog(self.membership, settings, self._is_local, self._actions)
        self.registration = Registration(
            settings, hello, locate, launcher, self.membership, self._post_message, self._post_outage
        )
        self._groups = OpenGroups()
        self._sampler = Sampler(ScriptThread(), MeshkitCalls(self._groups.queues), self.registration.send)
        self._script_thread = threading.get_ident()

        self._loop = EventLoop(self._on_failure)
        self._tasks = Tasks()
        self._lease_renewer = LeaseRenewer(self._loop, self.membership, self._carry_out_actions)
        self._listener: Listener | None = None
        # The stream whose greeting the loop has seen. Nothing is sent on a newer one before what must be repeated.
        self._stream: MasterStream | None = None
        self._stream_ended = asyncio.Event()
        # The next `_update`, and the next tick while there are waits.
        self._pending_update: asyncio.TimerHandle | None = None
        self._timer: asyncio.TimerHandle | None = None
        # The membership may have changed since the last `_update`.
        self._has_news = False
        # No thread can make a call until one of the waits ends.
        self._is_blocked = False
        self._leaving: asyncio.Task[None] | None = None
        self._will: LastWill | None = None

    # ---- Joining ----

    def start(self) -> None:
        """Starts looking for the master. `join.await_formation` waits for the outcome."""
        for earlier in list(_with_last_will):  # the master would take this process for a member still
            earlier.leave(None)
        self._loop.start()
        self.registration.start(leaver=self)

    def _on_listen(self, listen: pb.Listen, stream: MasterStream) -> None:
        """Opens the rank's port, and tells the master its address."""
        self.registration.is_spare = listen.as_spare
        if self._listener is None or self._listener.several_hosts != listen.several_hosts:
            if self._listener:
                self._listener.close()
            self._listener = Listener(self.settings, listen.several_hosts, stream.connection.own_host)
        self._listener.peer_info.behind_proxy = stream.runs_through_a_proxy()
        stream.send(pb.FromRank(peer_info=self._listener.peer_info))

    def _on_formed(self, formed: pb.Formed) -> None:
        """Makes the process a member."""
        listener, membership, hello = self._listener, self.membership, self.registration.hello
        assert listener is not None
        self.first_view = formed.view if formed.view.id else first_view(self.launch_size)
        membership.rank = formed.rank
        membership.view = self.first_view
        membership.master_is_embedded = hello.embedded
        membership.master_can_move = hello.embedded and listener.several_hosts
        membership.lease = Lease() if protocol.needs_lease(hello) else None
        self.registration.on_formed(formed, listener.peer_info, listener.several_hosts)
        self.connections = ConnectionManager(
            listener, formed, self.settings, self.registration, self._loop.post, self._on_gossip
        )

    @property
    def own(self) -> pb.PeerInfo:
        """This rank's address."""
        assert self.connections is not None
        return self.connections.own

    @property
    def lacks_peers(self) -> bool:
        """Whether the address of some member of the last view is still unknown."""
        assert self.connections is not None
        return any(member not in self.connections.peers for member in protocol.RankSet(self.membership.view.survivors))

    def learn_of(self, peers: Iterable[pb.PeerInfo]) -> None:
        """Adds peers' addresses. Both the script's thread and the event loop call it."""
        assert self.connections is not None
        self.connections.peers.update({peer.rank: peer for peer in peers})
        if self.registration.awaits_peers and not self.lacks_peers:
            self.registration.enable_failover(self.connections.peers.copy())

    # ---- Groups and steps(), on the script's threads ----

    def open_group(self, view: View) -> tuple[GroupState, WaitReporter]:
        """Makes a new group's state, and the reporter that posts its waits here."""
        assert self.connections is not None
        announce = functools.partial(self._loop.post, self._on_own_departure)
        state = GroupState(view, self.membership.rank, self.connections.describe, announce, self.membership.advice)
        return state, WaitReporter(state, functools.partial(self._loop.post, self._on_waits, view.id))

    def attach(self, work: WorkQueue) -> GroupLinks:
        """Registers a new group's work queue, and returns the group's links."""
        assert self.connections is not None
        links = self.connections.links_of(work.state.view.id)
        links.wake = work.wakeup.wake
        self._groups.add(work)
        self._loop.post(self._on_news)
        return links

    def close_subgroups(self, job: GroupState, failure: PeerLostError | None) -> None:
        """Closes all groups but the job's own, before steps() asks for the next view."""
        assert self.connections is not None
        self._groups.close_all_but(job, failure)
        self._loop.post(self.connections.close_other_groups, [job.view.id])

    def begin_steps(self) -> None:
        self._loop.post(self._on_steps)

    def await_lease(self, must_renew: bool) -> None:
        """Returns once this rank may commit a step. With `must_renew`, a lease that it holds already will not do."""
        self._lease_renewer.await_lease(must_renew, self.settings, lambda: self._groups.end_reason)

    def _on_steps(self) -> None:
        if self._stream:
            self._stream.send(pb.FromRank(loop_started=self.membership.first_loop))
        self._lease_renewer.renew()
        self.learn_of(())

    # ---- News from the master ----

    def _post_message(self, stream: MasterStream, message: pb.ToRank) -> None:
        self._sampler.handle(message)  # on the stream's thread, since a trace needs the time of arrival
        self._loop.post(self._on_message, stream, message)

    def _post_outage(self, reason: str) -> None:
        self._loop.post(self._on_outage, reason)

    def _on_message(self, stream: MasterStream, message: pb.ToRank) -> None:
        match message.WhichOneof("body"):
            # These change nothing that a wait depends on.
            case "packet":
                if self.connections and not self._leaving:
                    self.connections.on_packet(message.packet.peer, message.packet.payload)
                return
            case "state_request":
                stream.send(pb.FromRank(rank_state=self._rank_state(message.state_request.sequence)))
                return
            case "port_query" if self.connections and not self._leaving:
                self._tasks.start(self._probe_for_master(stream, message.port_query))
                return
            case "spares":
                self.membership.spares = message.spares
                return
            case "lease":
                self._lease_renewer.on_answer(message.lease)
                return
            case "will_is_stored" if self._will:
                self._will.on_stored()
                return
            # These take the rank through joining.
            case "greeting":
                self._stream = stream
                self.membership.connected()
                self._watchdog.connected()
                self._lease_renewer.renew()
            case "slot":
                self.registration.slot = message.slot
                self.registration.is_spare = True
            case "listen" if not (self._leaving or self.registration.fatal):
                self._on_listen(message.listen, stream)
            case "formed" if not (self.connections or self._leaving):
                self._on_formed(message.formed)
                self.join_news.put(None)
            case "stall_report" if not self.connections:
                self.join_news.put(message.stall_report)
            # These may end a wait.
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
            for rank in departure.blamed:
                peer = self.connections.peers.get(rank)
                if peer and peer.host_id == self.own.host_id:  # it may be frozen, and the launcher must then kill it
                    self.launcher.on_given_up(peer.pid)

    def _on_next_view(self, view: pb.NextView) -> None:
        peers = [*view.newcomers, *view.peers]
        view.ClearField("peers")
        if view.is_elastic and self.connections and view.group == self.membership.view.id:
            self.connections.keep_peers({*protocol.RankSet(view.survivors), self.membership.rank})
            self.learn_of(peers)
        self.membership.on_next_view(view)

    def _on_outage(self, reason: str) -> None:
        self._stream = None
        self.membership.expelled = self.registration.fatal
        self.membership.disconnected(reason, time.monotonic())
        self._stream_ended.set()
        self._on_news()

    async def _probe_for_master(self, stream: MasterStream, peer: int) -> None:
        assert self.connections is not None
        alive = await self.connections.probe(peer, self.settings.liveness_timeout / 4)
        refused = alive is False and not self.connections.is_behind_firewall(peer)
        stream.send(pb.FromRank(port_report=pb.PortReport(rank=peer, open=alive is True, refused=refused)))

    def _rank_state(self, sequence: int, error: BaseException | None = None) -> pb.RankState:
        """Returns where the script is, or where it raised `error`, and how many calls of a sequence it has made."""
        frames = frames_of(error) or frames_in(self._script_thread) or frames_in(threading.main_thread().ident or 0)
        return pb.RankState(
            step=self.membership.step,
            sequence=sequence,
            entered=self._entered().get(sequence, 0),
            last_call=self._groups.last_call(),
            transports=self.connections.transports() if self.connections else [],
            stack=describe_frames(frames),
            own_frames=describe_frames(own_frames(frames)[:1]),
        )

    # ---- News from the groups and from peers ----

    def _on_waits(self, group: int, waits: list[Wait]) -> None:
        self._watchdog.set_waits(group, waits if group in self._groups.queues else [])
        self._is_blocked = False
        if waits:
            self._update_soon()
        else:
            self._loop.call_later(_WAKING_TIME, self._update_soon)

    def _on_own_departure(self, departure: pb.Departure) -> None:
        """Passes on that one of this rank's groups has been closed or has broken."""
        assert self.connections is not None
        if self._leaving:
            return
        self.membership.leave_group(departure)
        if departure.kind == pb.Departure.FINISHED:
            self._groups.queues.pop(departure.group, None)
            self._watchdog.set_waits(departure.group, [])
            self.connections.close_group(departure.group)
        elif work := self._groups.queues.get(departure.group):
            work.wakeup.wake()
        self._carry_out_actions()
        self._update_soon()
        if not self._groups.queues:  # the script has dropped its last group
            self._begin_leaving(MeshError(_SHUT_DOWN), None, "finished")

    def _on_gossip(self, data: bytes) -> None:
        with contextlib.suppress(DecodeError):
            self.membership.on_gossip(pb.Departure.FromString(data))
            self._carry_out_actions()
            self._on_news()

    # ---- Running the state machines ----

    def _on_news(self) -> None:
        if self.connections:
            self._has_news = True
            self._update_soon()
        else:
            self.join_news.put(None)

    def _update_soon(self) -> None:
        """Has `_update` run once, after all the events that are at hand."""
        if self._pending_update is None:
            self._pending_update = self._loop.call_later(0, self._update)

    def _update(self) -> None:
        """Lets the groups and the watchdog act on what has changed."""
        self._pending_update = None
        if self._leaving:
            return
        if self._has_news:
            self._has_news = False
            self._groups.wake_affected(self.membership)
        if self.connections and self.connections.accept_trouble:
            self._watchdog.on_accept_trouble(self.connections.accept_trouble, time.monotonic())
        self._watchdog.tick(time.monotonic(), self._entered() if self._is_blocked else None)
        self._carry_out_actions()
        if self._timer is None and self._watchdog.waits:
            self._groups.start_measuring_cpu()
            self._timer = self._loop.call_later(TICK, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._is_blocked = self._groups.is_rank_blocked()
        self._update_soon()

    def _carry_out_actions(self) -> None:
        actions = list(self._actions)
        self._actions.clear()
        for action in actions:
            match action:
                case SendToMaster(message) if self._stream:
                    self._stream.send(message)
                case Gossip(departure):
                    self._tasks.start(self._gossip(departure, _GOSSIP_TIMEOUT))
                case ProbePeer(peer, timeout):
                    self._tasks.start(self._probe(peer, timeout))
                case Warn(text):
                    warn(text)
                case AbortWait(wait, departure):
                    if departure.kind not in NAMES_ITS_RANKS:
                        self.launcher.on_secondary_failure()
                    self._groups.abort(wait, departure)

    async def _probe(self, peer: int, timeout: float) -> None:
        assert self.connections is not None
        alive = await self.connections.probe(peer, timeout)
        self._watchdog.on_probe(peer, alive, time.monotonic())
        self._update_soon()

    async def _gossip(self, departure: pb.Departure, timeout: float) -> None:
        assert self.connections is not None
        neighbours = self.membership.neighbours(self.launch_size)
        await self.connections.post_notice(neighbours, departure.SerializeToString(), timeout)

    def _is_local(self, peer: int) -> bool:
        return self.connections is not None and self.connections.is_local(peer)

    def _entered(self) -> dict[int, int]:
        """Returns how many calls this rank has begun, by sequence."""
        awaited = [{wait.sequence: wait.number} for wait in self._watchdog.waits]
        return self.membership.with_closed_groups([*self._groups.entered(), *awaited])

    # ---- Leaving ----

    def leave(self, error: BaseException | None, how: str = "finished", patience: float = math.inf) -> None:
        """Says goodbye and frees everything.

        `error` is the exception that ends this rank. Without one, `how` says how it ends, and its async calls are given
        `patience` seconds to finish.
        """
        if self.registration.is_disowned:
            return
        queues = self._groups.all()
        try:
            if error is None:
                self._groups.drain(patience)
        except BaseException as interrupt:
            error = interrupt
            raise
        finally:
            reason = _SHUT_DOWN if error is None else f"{_SHUT_DOWN}, because this rank {describe_ending(error)}"
            self._begin_leaving(MeshError(reason), error, how)
            for work in queues:
                work.stop(wait=True)
            self._loop.join(_LEAVE_TIMEOUT)

    def leave_while_handling(self, error: BaseException) -> None:
        """Leaves from a `finally` or an `except`, where it is still open whether `error` will end the script."""
        if self.registration.is_disowned or self._will:
            return
        queues = self._groups.all()
        try:
            self._groups.drain()
        except BaseException:
            self.leave(error)
            raise
        if self._groups.end_reason or isinstance(error, SystemExit):  # Python tells nobody what becomes of an exit
            self.leave(error)
            return
        self._will = LastWill(error)
        _with_last_will.add(self)
        self._begin_leaving(MeshError(_SHUT_DOWN), None, f"{describe_ending(error)} and shut down")
        for work in queues:
            work.stop(wait=True)
        self._will.is_safe.wait(_LEAVE_TIMEOUT)

    def leave_at_exit(self, error: BaseException | None, how: str) -> None:
        # A retired rank's calls raise, and that is no failure of the job's.
        if isinstance(error, Exception) and not (self.is_retired and isinstance(error, MeshError)):
            self.on_uncaught()
        self.leave(error, how, _EXIT_PATIENCE * self.settings.liveness_timeout)

    def retire(self, reason: MeshError) -> None:
        """Makes all further calls raise `reason`. It is for a rank that has left steps() while the others go on."""
        self.is_retired = True
        self.registration.stop_reconnecting()
        for work in self._groups.all():
            work.state.end(reason)

    def disown(self) -> None:
        """Falls silent in a forked child, which is not the rank."""
        self.registration.disown()
        self._groups.disown(MeshError(exits.FORKED))

    def _on_failure(self, error: BaseException) -> None:
        """Ends the rank after an exception on the event loop, since nothing that it has half done can be trusted."""
        if self.connections is None:
            self.registration.fatal = error if isinstance(error, MeshError) else JoinError(describe_exception(error))
            self.join_news.put(None)
        elif not self._leaving:
            rank = self.membership.rank
            cause = f"meshkit's background thread failed: {describe_exception(error)}"
            reason = MeshError(f"on rank {rank} ({self.connections.describe(rank)}), {cause}", [rank])
            self._begin_leaving(reason, MeshError(cause), "")

    def _begin_leaving(self, reason: MeshError, error: BaseException | None, how: str) -> None:
        """Makes this rank's calls raise `reason`, and has the event loop tell the job of `error` or `how`."""
        self._groups.end(reason)
        self._loop.post(self._on_leave, error, how)

    def _on_leave(self, error: BaseException | None, how: str) -> None:
        if self._leaving is None:
            self._leaving = asyncio.ensure_future(self._leave(error, how))
        elif self._will:
            self._will.stop_waiting()

    async def _leave(self, error: BaseException | None, how: str) -> None:
        try:
            for work in self._groups.all():
                work.wakeup.wake()
            self._sampler.stop()
            if self.connections and not self.registration.fatal:
                completed = self._groups.completed()
                if self._will:
                    self.registration.stop_reconnecting()
                    error = await self._will.await_outcome(self._stream, self.membership.goodbye(completed, None, how))
                if error is not None:  # for the report of the job's failure
                    self.registration.send(pb.FromRank(rank_state=self._rank_state(0, error)))
                await self._say_goodbye(self.membership.goodbye(completed, error, how))
        finally:
            await self._tasks.cancel()
            if self.connections:
                await self.connections.close()
            elif self._listener:
                self._listener.close()
            self.registration.hang_up()
            self._loop.stop()
            if self._will:
                self._will.is_safe.set()

    async def _say_goodbye(self, goodbye: pb.Departure) -> None:
        self.registration.stop_reconnecting()
        stream = self._stream
        if stream:
            self._stream_ended.clear()
            stream.send(pb.FromRank(departure=goodbye))
            stream.finish()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stream_ended.wait(), _GOODBYE_TIMEOUT)
        if not (stream and stream.acknowledged):
            for departure in [*self.membership.first_own_failure(), goodbye]:
                await self._gossip(departure, _LAST_GOSSIP_TIMEOUT)
