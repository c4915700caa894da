"""The calls that adapters need beyond the public verbs: tasks on a group's worker, and variants of some verbs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from meshkit.collectives import allgather, rooted
from meshkit.core.call import TimeoutMode
from meshkit.core.future import CallFuture
from meshkit.group import Group, communicator_of
from meshkit.process.no_compile import no_compile
from meshkit.runtime.communicator import ANY_RANK
from meshkit.values.graphs import as_pickled

T = TypeVar("T")


def start(group: Group, function: Callable[[], T], timeout: float | None = None, tensors: Any = None) -> Future[T]:
    """Has the group's worker call `function`, in order with the group's collectives. It may call the blocking verbs.

    `timeout` covers the wait for its turn. For `tensors` on a GPU, the function works on a side stream, behind what
    the caller has queued so far. The Future is done when that stream is.
    """
    return communicator_of(group).start_task(function, timeout, tensors, group)


def start_receive(
    group: Group, source: int | None, tag: str, timeout: float, then: Callable[[int, Any], T]
) -> Future[T]:
    """Starts a receive, from any rank if `source` is None. The Future's result is `then(source, value)`."""
    communicator = communicator_of(group)
    call = communicator.receive_call("recv", ANY_RANK if source is None else source, tag, timeout)
    # This timeout is the group's, for a job that hangs. As on Gloo, a receive may stand for as long as nobody waits.
    call.timeout_mode = TimeoutMode.FROM_FIRST_WAIT
    return communicator.start_receive(call, group, then)


def wait(future: Future[Any], seconds: float) -> bool:
    """Waits for an async call for at most so long, and returns whether it is done."""
    assert isinstance(future, CallFuture)
    return future.finishes_within(seconds)


def export(future: Future[Any]) -> None:
    """Records that torch's C++ may wait for the call, as DDP's does, so that cycles of waits can be found there."""
    assert isinstance(future, CallFuture)
    future.export()


def is_worker(group: Group) -> bool:
    """Returns whether this thread is the group's worker, and so in a task or in a future's callback."""
    return communicator_of(group).queue.on_worker() is not None


@no_compile
def broadcast_object(group: Group, value: Any, root: int, tag: str) -> Any:
    """Does as `broadcast`, but a tensor keeps `requires_grad` as it does in a pickle."""
    communicator = communicator_of(group)
    call = communicator.collective("broadcast", tag, None)
    return communicator.run(call, rooted.broadcast(call, value, root, as_pickled))


@no_compile
def all_gather_object(group: Group, value: Any, tag: str) -> list[Any]:
    """Does as `all_gather` through the host, but a tensor keeps `requires_grad` as it does in a pickle."""
    communicator = communicator_of(group)
    call = communicator.collective("all_gather", tag, None)
    return communicator.run(call, allgather.all_gather(call, value, on_graph=as_pickled))


def all_to_all_on_device(group: Group, values: Sequence[Any], tag: str) -> list[Any]:
    """Does as `all_to_all`, but if the values are CUDA tensors, so are the tensors among the results."""
    communicator = communicator_of(group)
    call = communicator.collective("all_to_all", tag, None)
    return communicator.run(call, communicator.backend_for(call, values).all_to_all(call, values, True))
