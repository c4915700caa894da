"""Makes the calls of one group: gives each its arguments, its deadline and its links, and hands it to the queue."""

from __future__ import annotations

import functools
import math
import numbers
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from meshkit.algorithms import tuning
from meshkit.collectives import autograd, inplace
from meshkit.collectives.dispatch import HOST, Backend
from meshkit.collectives.opening import ENTRY_OVERHEAD, refuse_call
from meshkit.collectives.point_to_point import Mailbox
from meshkit.collectives.rooted import check_rank
from meshkit.collectives.rounds import Rounds
from meshkit.collectives.view_change import change_view
from meshkit.core import unread
from meshkit.core.call import ANY_SOURCE, RECEIVE, SEND, TASK, VIEW_CHANGE, Call, Scope, Steps
from meshkit.core.driver import WaitReporter
from meshkit.core.group_state import GroupState
from meshkit.core.topology import Exchange, Topology
from meshkit.core.view import View, derive_id
from meshkit.core.waiting import WaitPolicy
from meshkit.core.work_queue import WorkQueue
from meshkit.errors import ConfigError, MeshError
from meshkit.nccl.agreement import Agreement
from meshkit.nccl.cuda_streams import SideStreams, callers_context
from meshkit.nccl.nccl_verbs import NcclVerbs
from meshkit.process import exits, interrupts
from meshkit.process.interrupts import Handling
from meshkit.settings import Settings, duration, read
from meshkit.text import describe_exception
from meshkit.transport import shm
from meshkit.transport.channel import CLOSING_CHANNEL, SLOT_CHANNEL, Channel, GroupLinks, NoPeers
from meshkit.values.staging import cuda_in_use

if TYPE_CHECKING:
    from meshkit.client.client import Client
    from meshkit.v1 import master_pb2 as pb

T = TypeVar("T")
Verb = Callable[..., Steps[T]]

MAX_TAG_SIZE = 1024
ANY_RANK = object()


def _checked_tag(tag: object) -> str:
    if tag is None:
        return ""
    if type(tag) is str and len(tag) <= MAX_TAG_SIZE and tag.isascii():
        return tag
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


def _failing(error: Exception) -> Steps[NoReturn]:
    raise error
    yield


class Communicator:
    """Without a client, the group is a world of one."""

    def __init__(self, settings: Settings, client: Client | None, view: View) -> None:
        self.settings, self.client, self.view = settings, client, view
        self._mailbox, self._side_streams = Mailbox(), SideStreams()
        self.state, reporter = client.open_group(view) if client else _open_alone(view)
        try:
            self._set_up(reporter)
        except OSError as error:
            interrupts.reraise_interrupt(error)
            cause = f"cannot make a group: {describe_exception(error)}"
            self.state.give_up(failure := MeshError(f"{self.state.name([self.state.own])} {cause}"), cause)
            if hasattr(self, "queue"):
                self.queue.stop(wait=False)
            raise failure from None

    def _set_up(self, reporter: WaitReporter) -> None:
        client, view = self.client, self.view
        self.queue = WorkQueue(self.state, reporter, WaitPolicy(), refuse_call)
        self.run = self.queue.run
        links = client.attach(self.queue) if client else GroupLinks(view.id)
        connector = client.connections if client and client.connections else NoPeers()
        self._channels = [Channel(connector, links, kind, view.members) for kind in range(SLOT_CHANNEL + 1)]
        self._nccl = Agreement(self._channels[CLOSING_CHANNEL])
        self._nccl_backend, self.queue.on_stop = NcclVerbs(self._nccl).backend(), self._nccl.close
        self.arrange(is_known=view != View.first(len(view.members)))

    def arrange(self, is_known: bool = True) -> None:
        """Takes note of where the members are. In a job's first group, that is known only after its first call."""
        connections, members = self.client and self.client.connections, self.view.members
        hosts, shared_memory = members, False
        if connections and is_known and all(member in connections.peers for member in members):
            hosts = [connections.peers[member].host_id for member in members]
            shared_memory = all(connections.peers[member].local_name for member in members)
            self.queue.policy.set(polls=True, spins=connections.has_a_core_for_each_rank())
        self.topology = topology = Topology(members.index(self.state.own), hosts)
        self.local_rank = topology.local_ranks.index(topology.rank)
        self.local_size = len(topology.local_ranks)
        sizes = tuning.choose(topology.host_count, shared_memory)
        is_small = topology.host_count == 1 and 1 < topology.size <= sizes.most_sharing_slots
        wants_slots = shared_memory and is_small and shm.STORES_KEEP_ORDER
        # The master has given the addresses of the neighbours in doubling steps, and only those.
        exchanges = (
            topology.opening if is_known else [Exchange(to, source) for to, source, _ in topology.doubling_steps]
        )
        rounds = Rounds(topology, exchanges, self._channels[SLOT_CHANNEL] if wants_slots else None)
        largest_frame = max(sizes.inline_total, sizes.slots_total) + len(members) * ENTRY_OVERHEAD
        self.scope, self._messages = (
            Scope(
                self.queue,
                topology,
                sizes,
                self.settings,
                channel,
                rounds,
                largest_frame,
                self._nccl.on_others_proposals,
            )
            for channel in self._channels[:CLOSING_CHANNEL]
        )

    # ---- Collectives ----

    def collective(self, verb: str, tag: Any, timeout: Any) -> Call:
        """A call that still needs its steps. If its arguments are wrong, it has those that tell the peers."""
        call = Call(self.scope, self.state.collectives, verb, tag)
        if self.queue.in_late_callback and not tag:
            self.queue.refuse_late_callback(verb)
        if interrupts.has_handlers():
            self._note_handlers(call)
        if (
            timeout is not None
            or type(tag) is not str
            or len(tag) > MAX_TAG_SIZE
            or not tag.isascii()
            or self.settings.timeout < math.inf
        ):
            try:
                self._set_deadline(call, timeout)
                call.tag = _checked_tag(tag)
            except ConfigError as error:
                interrupts.reraise_interrupt(error)
                call.steps = _failing(error)
        return call

    def _note_handlers(self, call: Call) -> None:
        """The calls of an adapter's task are made where the task was."""
        if task := self.queue.on_worker():
            call.handling = task.handling if task.kind is TASK else Handling.NO_HANDLER
        else:
            call.handling = interrupts.handling()

    def backend_for(self, call: Call, value: Any) -> Backend:
        if not cuda_in_use():
            return HOST
        call.capture_context = functools.partial(callers_context, value)
        return self._nccl_backend

    def run_in_place(
        self, call: Call, verb: Verb[Any], value: Any, argument: Any, async_op: bool, owner: object
    ) -> Any:
        """Runs `verb(call, value, argument)`, which changes the value. Returns the value, or a Future of it."""
        if not async_op:
            self.run(call, verb(call, value, argument))
            autograd.guard_buffers(value)
            return value
        try:
            buffers = inplace.leaves_of(call, value)  # as they are now: the script may well refill its list
        except Exception as error:
            interrupts.reraise_interrupt(error)
            return self._submit(call, _failing(error), owner)
        autograd.guard_buffers(buffers)

        def steps() -> Steps[Any]:
            yield from verb(call, buffers, argument)
            return value

        return self._submit(call, self._forked(call, buffers, steps()), owner)

    def start_task(self, function: Callable[[], T], timeout: float | None, value: Any, owner: object) -> Future[T]:
        """`value` holds the tensors that the function works on."""
        call = self.collective("an async call", "", timeout)
        call.kind = TASK

        def steps() -> Steps[T]:
            return function()
            yield

        return self._submit(call, self._forked(call, value, steps()), owner)

    def _forked(self, call: Call, value: Any, steps: Steps[T]) -> Steps[T]:
        try:
            return self._side_streams.fork(call, value, steps) if cuda_in_use() else steps
        except ConfigError as error:
            interrupts.reraise_interrupt(error)
            if call.kind is TASK:  # it has no opening round in which to tell the peers
                raise
            return _failing(error)

    def _submit(self, call: Call, steps: Steps[T], owner: object) -> Future[T]:
        self.check_open()
        if self.client is None:
            exits.register(self, uses_grpc=False)
        return self.queue.submit(call, steps, owner)

    def _set_deadline(self, call: Call, timeout: Any) -> None:
        # The time that a task has waited for its turn counts against its calls.
        task = self.queue.on_worker()
        started = (
            task.deadline - task.timeout if task and task.kind is TASK and task.timeout < math.inf else time.monotonic()
        )
        call.timeout = self.settings.timeout
        try:
            call.timeout = call.timeout if timeout is None else checked_timeout(timeout)
        finally:
            call.deadline = started + call.timeout

    # ---- Messages ----

    def send(self, value: Any, target: Any, tag: Any, timeout: Any) -> None:
        call = self._send_call("send", target, tag, timeout)
        self.queue.run(call, self._mailbox.send(call, value))

    def start_send(self, value: Any, target: Any, tag: Any, timeout: Any, owner: object) -> Future[None]:
        call = self._send_call("isend", target, tag, timeout)
        self.queue.check_order(call)  # once sealed, a message to this rank itself cannot be refused
        return self._submit(call, self._mailbox.send(call, self._mailbox.seal(call, value)), owner)

    def receive(self, source: Any, tag: Any, timeout: Any) -> Any:
        call = self.receive_call("recv", source, tag, timeout)
        return self.queue.run(call, self._mailbox.receive(call))

    def start_receive(self, call: Call, owner: object, then: Callable[[int, Any], Any] | None = None) -> Future[Any]:
        """`then` is given the source and the value, and its result is the call's."""
        return self._submit(call, self._mailbox.receive(call, then), owner)

    def _send_call(self, verb: str, target: Any, tag: Any, timeout: Any) -> Call:
        target = check_rank(self.topology.size, "dst", target)
        call = Call(self._messages, self.state.messages(self.topology.rank, target), verb, _checked_tag(tag), SEND)
        call.peers = (target,)
        if timeout is not None or self.settings.timeout < math.inf:
            self._set_deadline(call, timeout)
        return call

    def receive_call(self, verb: str, source: Any, tag: Any, timeout: Any) -> Call:
        """`source` may be ANY_RANK."""
        sources: Sequence[int] = range(self.topology.size)
        sequence = ANY_SOURCE
        if source is not ANY_RANK:
            sources = (check_rank(self.topology.size, "src", source),)
            sequence = self.state.messages(sources[0], self.topology.rank)
        call = Call(self._messages, sequence, verb, _checked_tag(tag), RECEIVE)
        call.peers = sources
        if timeout is not None or self.settings.timeout < math.inf:
            self._set_deadline(call, timeout)
            call.may_expire, call.polls = True, timeout is not None and call.timeout < math.inf
        return call

    def message_transport(self, target: int) -> str:
        return self._messages.channel.senders[target].transport

    # ---- Ending ----

    def agree_on_next_view(self, tag: Any, timeout: Any, regrouping: pb.Regrouping | None = None) -> View:
        """Under steps() there is a `regrouping`, and the setting `timeout` does not apply."""
        verb = "shrink" if regrouping is None else "steps"
        call = Call(self.scope, derive_id(self.view.id, "next view"), verb, _checked_tag(tag))
        call.kind, call.regrouping = VIEW_CHANGE, regrouping
        if regrouping is None or timeout is not None:
            self._set_deadline(call, timeout)
        view = self.queue.run(call, change_view(call, self.client.membership.next_views if self.client else None))
        unread.accept_losses()
        return view

    @property
    def is_open(self) -> bool:
        return not self.state.closed

    def check_open(self) -> None:
        if self.state.closed and (refusal := self.state.refusal()):
            raise refusal

    def close(self, wait: bool = True) -> None:
        """Calls that are left fail. `wait` is for the worker to end."""
        self.state.close()
        self.queue.stop(wait)
        self._mailbox.close()
        self.scope.rounds.forget()
        for channel in self._channels:
            channel.forget()

    # ---- A world of one has no client to do this for it ----

    def leave_at_exit(self, error: BaseException | None, how: str) -> None:
        if error is None:
            self.queue.drain()
        self.close()

    def disown(self) -> None:
        self.queue.disown(MeshError(exits.FORKED))


def _open_alone(view: View) -> tuple[GroupState, WaitReporter]:
    state = GroupState(view, view.members[0], lambda member: "alone")
    return state, WaitReporter(state)
