"""The communicator: puts one group's state, queue and links together, and makes a `Call` for each use of a verb.

The rules:

1. A communicator serves one view. After `shrink()`, or when `steps()` regroups, a new one takes over.
2. A collective with a wrong tag or timeout is still made, with steps that only fail. So its peers hear of it in the
   opening round, and do not wait. A message with a wrong argument raises at once.
3. A call's deadline is set as it is made, so it covers the time in the queue too.
4. Collectives, messages and NCCL's closing rounds each have a channel, which is a set of links of their own.
"""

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
from meshkit.collectives.opening import ENTRY_OVERHEAD, MAX_TAG_SIZE, refuse_call
from meshkit.collectives.point_to_point import Mailbox
from meshkit.collectives.rooted import check_rank
from meshkit.collectives.view_change import change_view
from meshkit.core import reentrancy, unread
from meshkit.core.call import ANY_SOURCE, RECEIVE, SEND, TASK, Call, GpuState, Steps, TimeoutMode, ViewChange
from meshkit.core.driver import WaitReporter
from meshkit.core.future import refuse_in_late_callback, start_async
from meshkit.core.group_state import GroupState
from meshkit.core.scope import Rounds, Scope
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
from meshkit.transport.channel import (
    CLOSING_CHANNEL,
    COLLECTIVE_CHANNEL,
    MESSAGE_CHANNEL,
    SLOT_CHANNEL,
    Channel,
    GroupLinks,
    NoPeers,
)
from meshkit.values.staging import cuda_in_use

if TYPE_CHECKING:
    from meshkit.client.client import Client
    from meshkit.v1 import master_pb2 as pb

T = TypeVar("T")

# As the source of a receive, it takes a message from whichever rank sends one.
ANY_RANK = object()


class Communicator:
    """Makes the calls of one group. Without a client, the group is a world of one."""

    def __init__(self, settings: Settings, client: Client | None, view: View) -> None:
        self.settings = settings
        self.client = client
        self.view = view
        if client:
            self.state, reporter = client.open_group(view)
        else:
            self.state = GroupState(view, view.members[0], lambda member: "alone")
            reporter = WaitReporter(self.state)
        try:
            self._set_up(reporter)
        except OSError as error:  # such as a lack of descriptors
            interrupts.reraise_interrupt(error)
            cause = f"cannot make a group: {describe_exception(error)}"
            failure = MeshError(f"{self.state.name([self.state.own])} {cause}")
            self.state.give_up(failure, cause)
            if hasattr(self, "queue"):
                self.queue.stop(wait=False)
            raise failure from None

    def _set_up(self, reporter: WaitReporter) -> None:
        client, view = self.client, self.view
        self.queue = WorkQueue(self.state, reporter, WaitPolicy(), refuse_call)
        # `run(call, steps)` makes a blocking call.
        self.run = self.queue.run
        self._mailbox = Mailbox(self.queue.wake_receives)
        links = client.attach(self.queue) if client else GroupLinks(view.id)
        connector = client.connections if client and client.connections else NoPeers()
        self._channels = [Channel(connector, links, number, view.members) for number in range(SLOT_CHANNEL + 1)]
        self._side_streams = SideStreams()
        self._nccl = Agreement(self._channels[CLOSING_CHANNEL], reporter)
        self._nccl_backend = NcclVerbs(self._nccl).backend()
        self.queue.on_stop = self._nccl.close
        self.arrange(knows_hosts=view != View.first(len(view.members)))

    def arrange(self, knows_hosts: bool = True) -> None:
        """Makes the topology and the scopes. In a job's first group it is done again, once the hosts are known."""
        connections = self.client.connections if self.client else None
        members = self.view.members
        # Where the hosts are not known, each rank counts as a host of its own.
        hosts = members
        shares_memory = False
        if connections and knows_hosts and all(member in connections.peers for member in members):
            hosts = [connections.peers[member].host_id for member in members]
            shares_memory = all(connections.peers[member].local_name for member in members)
            self.queue.policy.set(polls=True, spins=connections.has_a_core_for_each_rank())
        self.topology = topology = Topology(members.index(self.state.own), hosts)
        self.local_rank = topology.local_ranks.index(topology.rank)
        self.local_size = len(topology.local_ranks)

        sizes = tuning.choose(topology.host_count, shares_memory)
        is_small = topology.host_count == 1 and 1 < topology.size <= sizes.most_sharing_slots
        wants_slots = shares_memory and is_small and shm.STORES_KEEP_ORDER
        if knows_hosts:
            exchanges = topology.opening
        else:  # the master has given the addresses of the neighbours in doubling steps, and only those
            exchanges = [Exchange(target, source) for target, source, _ in topology.doubling_steps]
        scope_on = functools.partial(
            Scope,
            turns=self.queue,
            state=self.state,
            policy=self.queue.policy,
            topology=topology,
            tuning=sizes,
            settings=self.settings,
            rounds=Rounds(topology, exchanges, self._channels[SLOT_CHANNEL] if wants_slots else None),
            largest_frame=max(sizes.inline_total, sizes.slots_total) + len(members) * ENTRY_OVERHEAD,
            on_proposals=self._nccl.on_others_proposals,
        )
        self.scope = scope_on(channel=self._channels[COLLECTIVE_CHANNEL])
        self._message_scope = scope_on(channel=self._channels[MESSAGE_CHANNEL])

    # ---- Collectives ----

    def collective(self, verb: str, tag: Any, timeout: Any) -> Call:
        """Makes the Call for a collective. With a wrong tag or timeout, running it reports that to the peers."""
        call = Call(self.scope, self.state.collectives, verb, tag)
        if self.queue.in_late_callback and not tag:
            refuse_in_late_callback(self.queue, verb)
        if interrupts.has_handlers():
            self._note_handling(call)
        # Most calls have a plain tag and no time limit, and skip the checks.
        is_plain_tag = type(tag) is str and len(tag) <= MAX_TAG_SIZE and tag.isascii()
        if not is_plain_tag or timeout is not None or self.settings.timeout < math.inf:
            try:
                self._set_deadline(call, timeout)
                call.tag = _checked_tag(tag)
            except ConfigError as error:
                interrupts.reraise_interrupt(error)
                call.steps = _failing(error)
        return call

    def backend_for(self, call: Call, value: Any) -> Backend:
        """Returns the verbs' steps for a call on this value: NCCL's if the process uses CUDA, and else the host's."""
        if not cuda_in_use():
            return HOST
        call.gpu = GpuState(capture_context=functools.partial(callers_context, value))
        return self._nccl_backend

    def run_in_place(
        self, call: Call, verb: Callable[..., Steps[Any]], value: Any, argument: Any, async_op: bool, owner: object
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
            return self.start(call, _failing(error), owner)
        autograd.guard_buffers(buffers)

        def steps() -> Steps[Any]:
            yield from verb(call, buffers, argument)
            return value

        return self.start(call, self._on_side_streams(call, buffers, steps()), owner)

    def start_task(self, function: Callable[[], T], timeout: float | None, tensors: Any, owner: object) -> Future[T]:
        """Has the worker call a function that works on `tensors`, in order with the collectives."""
        call = self.collective("an async call", "", timeout)
        call.kind = TASK

        def steps() -> Steps[T]:
            return function()
            yield  # it makes this a generator

        return self.start(call, self._on_side_streams(call, tensors, steps()), owner)

    def _on_side_streams(self, call: Call, value: Any, steps: Steps[T]) -> Steps[T]:
        """Returns an async call's steps, moved to the group's side streams if the value has CUDA tensors."""
        try:
            return self._side_streams.fork(call, value, steps) if cuda_in_use() else steps
        except ConfigError as error:
            interrupts.reraise_interrupt(error)
            if call.kind is TASK:  # it has no opening round in which to tell the peers
                raise
            return _failing(error)

    def start(self, call: Call, steps: Steps[T], owner: object) -> Future[T]:
        """Has the worker drive a call's steps. `owner`, usually the `Group`, is kept alive until they end."""
        self.check_open()
        if self.client is None:
            exits.register(self, uses_grpc=False)
        return start_async(self.queue, call, steps, owner)

    def _note_handling(self, call: Call) -> None:
        """Records whether a signal handler is making the call. A task's calls count as made where the task was."""
        if task := self.queue.on_worker():
            call.handling = task.handling if task.kind is TASK else Handling.NO_HANDLER
        else:
            call.handling = interrupts.handling()

    def _set_deadline(self, call: Call, timeout: Any) -> None:
        """Sets the call's deadline. If `timeout` is wrong it raises, and the call has the group's."""
        task = self.queue.on_worker()
        if task and task.kind is TASK and task.timeout < math.inf:
            started = task.deadline - task.timeout  # the time that a task has been queued counts against its calls
        else:
            started = time.monotonic()
        call.timeout = self.settings.timeout
        try:
            if timeout is not None:
                call.timeout = checked_timeout(timeout)
        finally:
            call.deadline = started + call.timeout

    # ---- Messages ----

    def send(self, value: Any, target: Any, tag: Any, timeout: Any) -> None:
        call = self._send_call("send", target, tag, timeout)
        self.run(call, self._mailbox.send(call, value))

    def start_send(self, value: Any, target: Any, tag: Any, timeout: Any, owner: object) -> Future[None]:
        call = self._send_call("isend", target, tag, timeout)
        reentrancy.check_order(call)  # once sealed, a message to this rank itself cannot be refused
        return self.start(call, self._mailbox.send(call, self._mailbox.seal(call, value)), owner)

    def receive(self, source: Any, tag: Any, timeout: Any) -> Any:
        call = self.receive_call("recv", source, tag, timeout)
        return self.run(call, self._mailbox.receive(call))

    def start_receive(self, call: Call, owner: object, then: Callable[[int, Any], Any] | None = None) -> Future[Any]:
        """Starts a call from `receive_call`. With `then`, the result is `then(source, value)`."""
        return self.start(call, self._mailbox.receive(call, then), owner)

    def _send_call(self, verb: str, target: Any, tag: Any, timeout: Any) -> Call:
        interrupts.remember_handlers_if_any()
        target = check_rank(self.topology.size, "dst", target)
        sequence = self.state.messages(self.topology.rank, target)
        call = Call(self._message_scope, sequence, verb, _checked_tag(tag), SEND)
        call.peers = (target,)
        if timeout is not None or self.settings.timeout < math.inf:
            self._set_deadline(call, timeout)
        return call

    def receive_call(self, verb: str, source: Any, tag: Any, timeout: Any) -> Call:
        """Makes the Call for a receive. `source` may be ANY_RANK."""
        interrupts.remember_handlers_if_any()
        sources: Sequence[int]
        if source is ANY_RANK:
            sources = range(self.topology.size)
            sequence = ANY_SOURCE
        else:
            sources = (check_rank(self.topology.size, "src", source),)
            sequence = self.state.messages(sources[0], self.topology.rank)
        call = Call(self._message_scope, sequence, verb, _checked_tag(tag), RECEIVE)
        call.peers = sources
        if timeout is not None or self.settings.timeout < math.inf:
            self._set_deadline(call, timeout)
            has_own_limit = timeout is not None and call.timeout < math.inf
            call.timeout_mode = TimeoutMode.POLLS if has_own_limit else TimeoutMode.FAILS_ALONE
        return call

    def message_transport(self, target: int) -> str:
        """Returns the name of the transport by which messages have gone to a rank."""
        return self._message_scope.channel.senders[target].transport

    # ---- Ending ----

    def agree_on_next_view(self, tag: Any, timeout: Any, regrouping: pb.Regrouping | None = None) -> View:
        """Breaks the group, and returns the next view once all live members have asked for it.

        Under `steps()` there is a `regrouping`, and the setting `timeout` does not apply.
        """
        verb = "shrink" if regrouping is None else "steps"
        call = ViewChange(self.scope, derive_id(self.view.id, "next view"), verb, _checked_tag(tag), regrouping)
        if regrouping is None or timeout is not None:
            self._set_deadline(call, timeout)
        view = self.run(call, change_view(call, self.client.membership.next_views if self.client else None))
        unread.accept_losses()
        return view

    @property
    def is_open(self) -> bool:
        return not self.state.closed

    def check_open(self) -> None:
        if self.state.closed and (refusal := self.state.refusal()):
            raise refusal

    def close(self, wait: bool = True) -> None:
        """Closes the group, and fails the calls that are left. With `wait`, it waits for the worker to end."""
        self.state.close()
        self.queue.stop(wait)
        self._mailbox.close()
        self.scope.rounds.forget()
        for channel in self._channels:
            channel.forget()

    # ---- For `exits`, in a world of one. Any other group has its client do this. ----

    def leave_at_exit(self, error: BaseException | None, how: str) -> None:
        if error is None:
            self.queue.drain()
        self.close()

    def disown(self) -> None:
        self.queue.disown(MeshError(exits.FORKED))


def checked_timeout(timeout: object) -> float:
    """Returns a verb's `timeout` in seconds, or raises. It may be a number, a timedelta, or text such as "5m"."""
    if isinstance(timeout, str):
        return read("timeout", timeout, duration)
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise ConfigError(f"timeout must be a number of seconds above zero, or None, not {timeout!r:.100}")
    return float(seconds)


def _checked_tag(tag: object) -> str:
    """Returns a verb's `tag` as a string that can be sent, or raises."""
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


def _failing(error: Exception) -> Steps[NoReturn]:
    """Returns steps that only raise the error."""
    raise error
    yield  # it makes this a generator
