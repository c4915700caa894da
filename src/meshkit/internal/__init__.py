"""All that the torch and Horovod adapters need beyond the public verbs. They import nothing else of the core."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from meshkit.addresses import served_at
from meshkit.collectives import rooted
from meshkit.collectives.allgather import all_gather, share_metadata
from meshkit.collectives.opening import refuse_call
from meshkit.core.call import PREPARING, Call, Steps
from meshkit.core.future import CallFuture
from meshkit.core.unread import accept_losses
from meshkit.elastic.tries import Weight, current_try, latest_try, part_of
from meshkit.errors import OutOfDataError, PayloadError
from meshkit.group import Group
from meshkit.launch import rundir
from meshkit.launch.detect import detect
from meshkit.launch.launch import Launch
from meshkit.process.no_compile import no_compile
from meshkit.process.stacks import call_site, look_past
from meshkit.runtime.communicator import ANY_RANK
from meshkit.runtime.joining import join
from meshkit.settings import Settings
from meshkit.values import aliasing, integers
from meshkit.values.arithmetic import TRUNCATED_MEAN, WRAPPING_SUM
from meshkit.values.blocks import as_block
from meshkit.values.containers import has_state_dict
from meshkit.values.digests import digest_leaves, digest_of
from meshkit.values.graphs import as_pickled, guard_in_place, guarded, has_graph
from meshkit.values.ops import as_op
from meshkit.values.pytree import map_leaves
from meshkit.world import default_group, has_joined

if TYPE_CHECKING:
    from meshkit.client.store_client import StoreClient
    from meshkit.client.torchrun_agent import AgentClient

__all__ = [
    "TRUNCATED_MEAN",
    "WRAPPING_SUM",
    "Weight",
    "abort",
    "accept_losses",
    "act_as_process_group",
    "all_gather_object",
    "all_reduce_with_stand_ins",
    "all_to_all_on_device",
    "broadcast_object",
    "call_site",
    "check_scaling",
    "connect_as_launched",
    "current_try",
    "default_group",
    "default_timeout",
    "digest_leaves",
    "digest_of",
    "expects_newcomers",
    "export",
    "guard_in_place",
    "guarded",
    "has_graph",
    "has_joined",
    "has_state_dict",
    "init_keywords",
    "is_broken",
    "is_worker",
    "join_through_store",
    "latest_try",
    "look_past",
    "map_leaves",
    "no_compile",
    "open_agent",
    "open_store",
    "part_of",
    "planned_all_reduce",
    "reduce_here",
    "sharing_memory",
    "stand_in",
    "start",
    "start_receive",
    "view_id",
    "wait",
]

T = TypeVar("T")


# ---- The work queue ----


def start(group: Group, function: Callable[[], T], timeout: float | None = None, tensors: Any = None) -> Future[T]:
    """Has the group's worker call `function`, in order with the group's collectives. It may call the blocking verbs.

    `timeout` covers the wait for its turn. For `tensors` on a GPU, the function works on a side stream, behind what
    the caller has queued so far. The Future is done when that stream is.
    """
    return group._communicator.start_task(function, timeout, tensors, group)


def start_receive(
    group: Group, source: int | None, tag: str, timeout: float, then: Callable[[int, Any], T]
) -> Future[T]:
    """`irecv`, from any rank if `source` is None. The result is `then(source, value)`."""
    communicator = group._communicator
    call = communicator.receive_call("recv", ANY_RANK if source is None else source, tag, timeout)
    # This timeout is the group's, for a job that hangs. As on Gloo, a receive may stand for as long as nobody waits.
    call.polls, call.timed_from_wait = False, True
    return communicator.start_receive(call, group, then)


def wait(future: Future[Any], seconds: float) -> bool:
    """Returns whether the call is done."""
    assert isinstance(future, CallFuture)
    return future.finishes_within(seconds)


def export(future: Future[Any]) -> None:
    """Says that torch's C++ may wait for the call, as DDP's does, so that cycles of waits can be found there."""
    assert isinstance(future, CallFuture)
    future.export()


def is_worker(group: Group) -> bool:
    """Whether this thread is the group's worker, and so in a task or in a future's callback."""
    return group._communicator.queue.on_worker() is not None


# ---- Values ----


def sharing_memory(buffers: Sequence[Any]) -> set[int]:
    """The places of the buffers that share memory with another. The first of those that are joined is left out."""
    return {tie.buffer for tie in aliasing.ties(buffers) if tie.buffer != tie.first}


def reduce_here(op: str, values: Sequence[Any]) -> Any:
    """Reduces values that are all at hand, as a verb would the ranks'."""
    return as_op(op)(values)


def check_scaling(buffer: Any, factor: float) -> None:
    """Raises if an array or tensor of integers cannot hold its multiple. Bools are let through."""
    block = as_block(buffer)
    if block and block.array.dtype.kind in "iu":
        integers.check_scaling(block.array, factor)


@no_compile
def broadcast_object(group: Group, value: Any, root: int, tag: str) -> Any:
    """`broadcast`, in which a tensor keeps `requires_grad` as it does in a pickle."""
    call = group._call("broadcast", tag, None)
    call.on_graph = as_pickled
    return group._run(call, rooted.broadcast(call, value, root))


@no_compile
def all_gather_object(group: Group, value: Any, tag: str) -> list[Any]:
    """`all_gather` through the host, in which a tensor keeps `requires_grad` as it does in a pickle."""
    call = group._call("all_gather", tag, None)
    call.on_graph = as_pickled
    return group._run(call, all_gather(call, value))


# ---- Groups ----


def act_as_process_group(group: Group) -> None:
    """As in torch, any thread may call at any time, and a message concerns only its two ends."""
    group._communicator.queue.shared_by_threads = group._communicator.state.independent_messages = True


def planned_all_reduce(group: Group) -> tuple[Callable[[Any, str], Any], Callable[[Any, Any, str, float], Any]]:
    """The halves of a small `all_reduce_`, for a caller that is `no_compile` itself.

    `find(value, op)` gives a plan or None, and `replay(plan, value, tag, timeout)` makes the call.
    """
    return group._plans.all_reduce_, group._replay


def all_to_all_on_device(group: Group, values: Sequence[Any], tag: str) -> list[Any]:
    """`all_to_all`. But if the values are CUDA tensors, so are the tensors among the results."""
    call = group._call("all_to_all", tag, None)
    return group._run(call, group._backend(call, values).all_to_all(call, values, True))


def view_id(group: Group) -> object:
    """It changes, on all members, whenever the members do."""
    return group._communicator.view.id


def default_timeout(group: Group) -> float:
    return group._communicator.settings.timeout


def abort(group: Group, error: BaseException) -> None:
    """Closes the group without waiting for its calls, and tells the other members why."""
    group._close(error)


def connect_as_launched(master: str, **keywords: Any) -> Group:
    """`connect`, for a rank and a size that are the launcher's own, and so do not make the job span launches."""
    settings = Settings.load({"master": master, **keywords})
    return Group(join(settings, detect(settings)), owns_job=True)


def join_through_store(store: Any, host: str | None, settings: Settings) -> Group:
    """A job of its own for the ranks that share one of torch's stores. `host` serves that, if it is a server."""
    # The first proposal stands. One left by an attempt before a restart serves as well, since all ranks read the same.
    name = store.compare_set("meshkit/job", "", secrets.token_hex(6)).decode()
    launch = dataclasses.replace(detect(settings), job=f"{settings.job or 'torch'}-{name}", origin="init_process_group")
    return Group(
        join(settings, launch if settings.master else _placed(launch, store, host), store=store), owns_job=True
    )


def _placed(launch: Launch, store: Any, host: str | None) -> Launch:
    """Adds what the store knows about hosts, so that the master of a one-host job listens on loopback only."""
    from meshkit.transport.listener import host_id

    if host is not None:
        return dataclasses.replace(launch, host=host)
    if launch.local_world_size is None:
        own = str(host_id())
        store.set(f"meshkit/host/{launch.rank}", own)
        if all(store.get(f"meshkit/host/{rank}").decode() == own for rank in range(launch.world_size)):
            return dataclasses.replace(launch, local_world_size=launch.world_size)
    return launch


# ---- The master's other services. These load gRPC. ----


def open_store(settings: Settings, name: str, rewrite: bool) -> StoreClient:
    from meshkit.client.store_client import StoreClient

    assert settings.master is not None
    return StoreClient(settings, served_at(settings.master, settings.tls), name, rewrite)


def open_agent(settings: Settings, **state: Any) -> AgentClient:
    """`state` has the fields of the message `Agent`."""
    from meshkit.client.torchrun_agent import AgentClient

    return AgentClient(settings, state)


# ---- Joining anew ----


def is_broken(group: Group) -> bool:
    return group._communicator.state.was_broken


def expects_newcomers() -> bool:
    """Under `meshkit run --respawn`, or with the variable by which Horovod says so."""
    return rundir.RESPAWNS in os.environ or os.environ.get("HOROVOD_ELASTIC") == "1"


def init_keywords(group: Group) -> dict[str, Any]:
    """The settings that the script gave as keywords, and that the environment therefore lacks."""
    settings = group._communicator.settings
    return {name: getattr(settings, name) for name, source in settings.sources.items() if source == name}


# ---- Ranks that have run out of data ----
#
# Such a rank cannot know the others' next reduction. It refuses it, which every rank hears in the opening round.
# The others then describe the call and make it again. So a call pays nothing while all ranks have data.

_INQUIRY = "inquiry of a rank without data"


@no_compile
def all_reduce_with_stand_ins(
    group: Group, value: Any, op: str, tag: str, describe: Callable[[], Any], async_op: bool
) -> Any:
    """`all_reduce_`. Ranks that are in `stand_in` are given `describe()`, and must then make the same call."""
    call = group._call("all_reduce_", tag, None)
    verb = group._backend(call, value).all_reduce_

    def steps(call: Call, value: Any, op: str) -> Steps[Any]:
        with contextlib.suppress(OutOfDataError):
            return (yield from verb(call, value, op))
        name = call.verb, call.tag
        yield from share_metadata(_as_next_call(call, _INQUIRY, ""), describe())
        call.complete()
        return (yield from verb(_as_next_call(call, *name), value, op))

    return group._in_place(call, steps, value, op, async_op)


def _as_next_call(call: Call, verb: str, tag: str) -> Call:
    """A complete call goes on under the next number, ahead of the async calls that are queued behind it."""
    call.phase, call.verb, call.tag = PREPARING, verb, tag
    call.reopen()
    return call


def stand_in(group: Group, note: Callable[[], Any]) -> list[Any]:
    """Meets the others' `all_reduce_with_stand_ins` or `stand_in`. Returns each rank's description or note."""
    call = group._call("all_reduce_", "", None)

    def steps() -> Steps[list[Any]]:
        with contextlib.suppress(PayloadError):
            yield from refuse_call(call, OutOfDataError("it has run out of data"))
        return (yield from share_metadata(_as_next_call(call, _INQUIRY, ""), note()))

    return group._run(call, steps())
