"""`Group`: some ranks, and the verbs that they call together.

Every collective verb has the same shape:

1. If the call is small and common, `_plans` has a plan for it, and `_replay` makes it in one fast round. That is
   optional, and only saves time.
2. Otherwise `_call` makes a `Call`, a function in `collectives/` gives its steps, and `_run` has the group's
   `WorkQueue` drive those to the end. For the verbs that NCCL can serve too, `_backend` chooses that function.

A verb should check its arguments in its steps. A failure there reaches all ranks, so that none is left waiting.
"""

from __future__ import annotations

import collections
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Literal, TypeVar, overload

from meshkit.collectives import allgather, assert_same, autograd, concat, gather_rows, reducing, rooted
from meshkit.collectives.opening import refuse_call
from meshkit.collectives.planner import Planner
from meshkit.collectives.plans import Replayer
from meshkit.errors import ConfigError, MeshError, PayloadError
from meshkit.process.exits import as_failure
from meshkit.process.no_compile import no_compile
from meshkit.runtime.communicator import Communicator
from meshkit.text import describe_ending
from meshkit.values import tensors
from meshkit.values.ops import SUM, Op
from meshkit.values.pytree import describe

T = TypeVar("T")
Timeout = float | None


class Group:
    """Some ranks that make calls together. Get one from `init`, `connect`, `new_group` or `shrink`.

    One thread uses it at a time. Every member must make the same calls in the same order. No verb changes its
    argument unless its name ends in `_`. `timeout` is in seconds; without one, live ranks are waited for.
    """

    def __init__(self, communicator: Communicator, owns_job: bool) -> None:
        # Whether closing the group leaves the job.
        self._owns_job = owns_job
        self._bind(communicator)

    def _bind(self, communicator: Communicator) -> None:
        self._communicator = communicator
        # These are bound once, since a small call would notice each further lookup.
        self._call = communicator.collective
        self._run = communicator.run
        self._backend = communicator.backend_for
        self._plans = Planner(communicator.scope)
        self._replay = Replayer(communicator.scope, communicator.queue, communicator.collective).run
        # How often `new_group` has been given each set of ranks; and the groups that `rendezvous` has made.
        self._subgroups_made: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._replica_groups: dict[tuple[int, ...], Group] = {}
        # A group that is dropped gives up its links.
        self._finalizer = weakref.finalize(self, communicator.close, wait=False)
        self._finalizer.atexit = False

    def __repr__(self) -> str:
        return f"<meshkit.Group: rank {self.rank()} of {self.world_size()}>"

    def rank(self) -> int:
        """Returns this process's number within the group."""
        return self._communicator.topology.rank

    def world_size(self) -> int:
        """Returns the number of members."""
        return self._communicator.topology.size

    def local_rank(self) -> int:
        """Returns this process's number among the members on its host."""
        return self._communicator.local_rank

    def local_world_size(self) -> int:
        """Returns the number of members on this host."""
        return self._communicator.local_size

    # ---- Any values ----

    @no_compile
    def mesh_reduce(
        self,
        tag: str,
        data: Any,
        fn: Callable[[list[Any]], T] | None = None,
        *,
        reduce_fn: Callable[[list[Any]], T] | None = None,
        timeout: Timeout = None,
    ) -> T:
        """Returns `fn([data of rank 0, data of rank 1, ...])`, on private copies with tensors on the CPU.

        With SUM, MEAN, MIN, MAX, PROD or CONCAT as `fn`, that list is never built.
        """
        if fn is None:
            fn = reduce_fn
        if type(fn) is Op:
            if plan := self._plans.reduction("mesh_reduce", data, fn):
                return self._replay(plan, data, tag, timeout)  # type: ignore[no-any-return]
            call = self._call("mesh_reduce", tag, timeout)
            return self._run(call, reducing.mesh_reduce(call, data, fn))  # type: ignore[no-any-return]
        if callable(fn) and (plan := self._plans.gather("mesh_reduce", data)):
            return fn(self._replay(plan, data, tag, timeout))
        call = self._call("mesh_reduce", tag, timeout)
        steps, finish = concat.gather_for(call, data, fn)
        return finish(self._run(call, steps))  # type: ignore[no-any-return]

    @no_compile
    def gather_rows(
        self,
        data: Any,
        index: Any,
        *,
        total: int | None = None,
        pad_value: float | None = None,
        repeats: Literal["same", "first"] = "same",
        tag: str = "",
        timeout: Timeout = None,
    ) -> Any:
        """Joins every rank's rows as CONCAT does, ordered by `index`, with one row for each index.

        Rows with one index must be the same but for rounding. With `repeats="first"` they may differ.
        With `total`, the indices must cover exactly 0 to `total - 1`, or be that many different strings.
        With `pad_value`, trailing axes that differ between ranks are padded to the longest.
        """
        call = self._call("gather_rows", tag, timeout)
        return self._run(call, gather_rows.gather_rows(call, data, index, total, pad_value, repeats))

    @no_compile
    def rendezvous(
        self,
        tag: str,
        payload: bytes | str = b"",
        replicas: Iterable[int] | None = (),
        *,
        timeout: Timeout = None,
    ) -> list[bytes]:
        """Returns every member's payload, in rank order. With `replicas`, only those ranks call."""
        group = self._group_of_replicas([] if replicas is None else list(replicas))
        call = group._call("rendezvous", tag, timeout)
        return group._run(call, allgather.gather_bytes(call, payload))

    @no_compile
    def barrier(self, tag: str = "", *, timeout: Timeout = None) -> None:
        """Returns once every member has called it."""
        self._replay(self._plans.barrier, None, tag, timeout)

    @no_compile
    def all_gather(self, x: Any, *, differentiable: bool = False, tag: str = "", timeout: Timeout = None) -> list[Any]:
        """Returns every member's value, in rank order. Tensors are on the CPU, unless `x` itself is a CUDA tensor.

        With `differentiable`, `x` is one tensor, and in the backward pass it gets the sum of all ranks' gradients.
        """
        if differentiable:
            return self._differentiable_gather(x, tag, timeout)
        if plan := self._plans.gather("all_gather", x):
            return self._replay(plan, x, tag, timeout)  # type: ignore[no-any-return]
        call = self._call("all_gather", tag, timeout)
        return self._run(call, self._backend(call, x).all_gather(call, x))

    def _differentiable_gather(self, x: Any, tag: str, timeout: Timeout) -> list[Any]:
        """Gathers a tensor for autograd. Each pass has a verb of its own, so that it cannot pair with another."""

        def gather(verb: str, tensor: Any) -> list[Any]:
            call = self._call(verb, tag, timeout)
            return self._run(call, self._backend(call, tensor).all_gather(call, tensor))

        def sum_own(parts: list[Any]) -> Any:
            call = self._call("all_gather's backward pass", tag, timeout)
            if len({part.shape for part in parts}) > 1:
                return SUM(self._run(call, rooted.all_to_all(call, parts)))
            stacked = tensors.torch().stack(parts)
            return self._run(call, self._backend(call, stacked).reduce_scatter(call, stacked, SUM))[0]

        verb = "differentiable all_gather"
        if not (tensors.is_tensor(x) and tensors.is_dense(x)):
            call = self._call(verb, tag, timeout)
            refusal = PayloadError(f"differentiable=True takes one dense torch tensor, not {describe(x)}")
            return self._run(call, refuse_call(call, refusal))  # type: ignore[no-any-return]
        later = autograd.GatherAndAdjoint(functools.partial(gather, "all_gather's second backward pass"), sum_own)
        return autograd.differentiable_gather(x, functools.partial(gather, verb), later)

    @no_compile
    def assert_same(self, value: Any, *, tag: str = "", timeout: Timeout = None) -> None:
        """Raises MismatchError on every member unless all hold the same bits. Only digests travel."""
        call = self._call("assert_same", tag, timeout)
        self._run(call, assert_same.assert_same(call, value))

    @no_compile
    def gather(self, x: Any, *, root: int = 0, tag: str = "", timeout: Timeout = None) -> list[Any] | None:
        """Returns every member's value on the root, and None elsewhere."""
        call = self._call("gather", tag, timeout)
        return self._run(call, rooted.gather(call, x, root))

    @no_compile
    def broadcast(self, x: Any, *, root: int = 0, tag: str = "", timeout: Timeout = None) -> Any:
        """Returns a copy of the root's value. The others' `x` is ignored."""
        call = self._call("broadcast", tag, timeout)
        return self._run(call, rooted.broadcast(call, x, root))

    @no_compile
    def scatter(self, xs: Sequence[Any] | None, *, root: int = 0, tag: str = "", timeout: Timeout = None) -> Any:
        """Returns the root's `xs[rank]`. The others' `xs` is ignored."""
        call = self._call("scatter", tag, timeout)
        return self._run(call, rooted.scatter(call, xs, root))

    @no_compile
    def all_to_all(self, xs: Sequence[Any], *, tag: str = "", timeout: Timeout = None) -> list[Any]:
        """Sends `xs[r]` to rank r, and returns what each rank sent here."""
        if plan := self._plans.all_to_all(xs):
            return self._replay(plan, xs, tag, timeout)  # type: ignore[no-any-return]
        call = self._call("all_to_all", tag, timeout)
        return self._run(call, self._backend(call, xs).all_to_all(call, xs, False))

    @no_compile
    def send(self, x: Any, dst: int, *, tag: str = "", timeout: Timeout = None) -> None:
        """Sends a value to one member. It may block until that member receives."""
        self._communicator.send(x, dst, tag, timeout)

    @no_compile
    def recv(self, src: int, *, tag: str = "", timeout: Timeout = None) -> Any:
        """Returns the next value that `src` sent with this tag. If it times out, the group stays usable."""
        return self._communicator.receive(src, tag, timeout)

    @no_compile
    def isend(self, x: Any, dst: int, *, tag: str = "", timeout: Timeout = None) -> Future[None]:
        """Starts `send`. The arrays and tensors in `x` must not change until the Future is done."""
        return self._communicator.start_send(x, dst, tag, timeout, self)

    @no_compile
    def irecv(self, src: int, *, tag: str = "", timeout: Timeout = None) -> Future[Any]:
        """Starts `recv`, and returns a Future of the value."""
        return self._communicator.start_receive(self._communicator.receive_call("irecv", src, tag, timeout), self)

    # ---- Elementwise ----

    @no_compile
    def all_reduce(self, x: Any, *, op: Op | str = "sum", tag: str = "", timeout: Timeout = None) -> Any:
        """Returns the elementwise reduction of numbers, arrays, tensors, or nested containers of them."""
        if plan := self._plans.reduction("all_reduce", x, op):
            return self._replay(plan, x, tag, timeout)
        call = self._call("all_reduce", tag, timeout)
        return self._run(call, self._backend(call, x).all_reduce(call, x, op))

    @no_compile
    def reduce(self, x: Any, *, root: int = 0, op: Op | str = "sum", tag: str = "", timeout: Timeout = None) -> Any:
        """Returns the elementwise reduction on the root, and None elsewhere."""
        if plan := self._plans.reduction("reduce", x, op, root):
            return self._replay(plan, x, tag, timeout)
        call = self._call("reduce", tag, timeout)
        return self._run(call, self._backend(call, x).reduce(call, x, op, root))

    @no_compile
    def reduce_scatter(self, x: Any, *, op: Op | str = "sum", tag: str = "", timeout: Timeout = None) -> Any:
        """Returns this rank's share of the reduction along axis 0, split as `np.array_split` does."""
        if plan := self._plans.reduction("reduce_scatter", x, op):
            return self._replay(plan, x, tag, timeout)
        call = self._call("reduce_scatter", tag, timeout)
        return self._run(call, self._backend(call, x).reduce_scatter(call, x, op))

    # ---- In place ----

    @overload
    def all_reduce_(
        self,
        x: T,
        *,
        op: Op | str = ...,
        tag: str = ...,
        timeout: Timeout = ...,
        async_op: Literal[False] = ...,
    ) -> T: ...
    @overload
    def all_reduce_(
        self, x: T, *, op: Op | str = ..., tag: str = ..., timeout: Timeout = ..., async_op: Literal[True]
    ) -> Future[T]: ...
    @no_compile
    def all_reduce_(
        self, x: Any, *, op: Op | str = "sum", tag: str = "", timeout: Timeout = None, async_op: bool = False
    ) -> Any:
        """Reduces an array, a tensor, or nested containers of them, in place. Returns `x`, or a Future of it."""
        if not async_op and (plan := self._plans.all_reduce_(x, op)):
            return self._replay(plan, x, tag, timeout)
        call = self._call("all_reduce_", tag, timeout)
        return self._communicator.run_in_place(call, self._backend(call, x).all_reduce_, x, op, async_op, self)

    @overload
    def broadcast_(
        self, x: T, *, root: int = ..., tag: str = ..., timeout: Timeout = ..., async_op: Literal[False] = ...
    ) -> T: ...
    @overload
    def broadcast_(
        self, x: T, *, root: int = ..., tag: str = ..., timeout: Timeout = ..., async_op: Literal[True]
    ) -> Future[T]: ...
    @no_compile
    def broadcast_(
        self, x: Any, *, root: int = 0, tag: str = "", timeout: Timeout = None, async_op: bool = False
    ) -> Any:
        """Overwrites an array, a tensor, or containers of them, with the root's. Returns `x`, or a Future of it."""
        if not async_op and (plan := self._plans.broadcast_(x, root)):
            return self._replay(plan, x, tag, timeout)
        call = self._call("broadcast_", tag, timeout)
        return self._communicator.run_in_place(call, self._backend(call, x).broadcast_, x, root, async_op, self)

    # ---- Other groups ----

    @no_compile
    def new_group(self, ranks: Iterable[int]) -> Group:
        """Returns a group of some members, numbered in ascending order. Only they call it, and it does not block."""
        members = self._checked_members(ranks, "ranks")
        self._subgroups_made[members] += 1
        return subgroup_of(self, members, self._subgroups_made[members])

    @no_compile
    def shrink(self, *, tag: str = "", timeout: Timeout = None) -> Group:
        """After a loss, returns a densely numbered group of the members that live. All of them must call.

        It replaces this group. Survivors may differ by one completed call.
        """
        old = self._communicator
        if old.client and old.client.membership.is_looping:
            raise ConfigError("shrink() has no place inside steps(), which goes on without a lost rank by itself")
        successor = Communicator(old.settings, old.client, old.agree_on_next_view(tag, timeout))
        old.close()
        # Whichever of the two is closed, the job is left: this one may be the subject of a `with`.
        return Group(successor, self._owns_job)

    @no_compile
    def close(self) -> None:
        """Frees the group. For one from `init` or `connect`, this rank leaves the job. Repeatable."""
        if (error := as_failure(sys.exc_info()[1])) is None:
            close_group(self, None)
        else:
            _close_beside_exception(self, error)

    def __enter__(self) -> Group:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        close_group(self, as_failure(error))

    def _group_of_replicas(self, replicas: list[int]) -> Group:
        """Returns the group in which those ranks meet. It is made on first use, and closed with this one."""
        if not replicas:
            return self
        ranks = self._checked_members(replicas, "replicas")
        if len(ranks) == self.world_size():
            return self
        if ranks not in self._replica_groups:
            self._replica_groups[ranks] = subgroup_of(self, ranks, "replicas")
        return self._replica_groups[ranks]

    def _checked_members(self, ranks: Iterable[int], name: str) -> tuple[int, ...]:
        """Returns the argument called `name` as sorted ranks, which must include this one."""
        try:
            members = tuple(sorted(map(operator.index, ranks)))
        except TypeError:
            raise ConfigError(f"{name} must be a list of ranks, not {ranks!r:.100}") from None
        if self.rank() not in members:
            raise ConfigError(f"rank {self.rank()} is not in {name}={list(members)!r:.100}: only members may call")
        if len(set(members)) < len(members) or members[0] < 0 or members[-1] >= self.world_size():
            raise ConfigError(
                f"{name}={list(members)!r:.100} must be different ranks from 0 to {self.world_size() - 1}"
            )
        return members


# ---- The interface for the layers above: `world`, `steps()` and `internal`. It is no part of the public API. ----


def communicator_of(group: Group) -> Communicator:
    """Returns the communicator that makes the group's calls. Under `steps()`, each view has a new one."""
    return group._communicator


def replace_communicator(group: Group, communicator: Communicator) -> None:
    """Makes the same Group object serve another view. The caller closes the old communicator."""
    group._finalizer.detach()
    group._bind(communicator)


def subgroup_of(group: Group, ranks: tuple[int, ...], purpose: object) -> Group:
    """Returns a group of some members. Those that give the same ranks and purpose get the same group."""
    parent = group._communicator
    parent.check_open()
    return Group(Communicator(parent.settings, parent.client, parent.view.subgroup(ranks, purpose)), owns_job=False)


def close_group(group: Group, error: BaseException | None) -> None:
    """Closes the group, and tells the peers of the error that ends this rank's part.

    Without an error, the async calls are finished first.
    """
    communicator = group._communicator
    if group._owns_job and communicator.client:
        communicator.client.leave(error)
    elif error is None:
        communicator.queue.drain()
    else:
        communicator.state.give_up(MeshError("this group is closing"), describe_ending(error))
        communicator.queue.unread.accept_break()
    _free(group, error)


def _close_beside_exception(group: Group, error: BaseException) -> None:
    """Closes a group within a `finally` or an `except`, which Python does not tell apart.

    The script may yet go on, so the async calls are finished. Or it may fail, so the peers are told of the exception.
    """
    communicator = group._communicator
    if group._owns_job and communicator.client:
        try:
            communicator.client.leave_while_handling(error)
        finally:
            _free(group, error)
    else:  # the job goes on, and if this rank does fail, its goodbye will say so
        communicator.queue.drain()
        communicator.state.close(cause=describe_ending(error))
        _free(group, None)


def _free(group: Group, error: BaseException | None) -> None:
    for replicas in group._replica_groups.values():
        close_group(replicas, error)
    group._communicator.close()
    group._finalizer.detach()


def gather_metadata(group: Group, verb: str, value: Any) -> list[Any]:
    """All-gathers one of meshkit's own small values, under a verb that no call of the script's can match."""
    if plan := group._plans.gather(verb, value):
        return group._replay(plan, value, "", None)  # type: ignore[no-any-return]
    call = group._call(verb, "", None)
    return group._run(call, allgather.share_metadata(call, value))


def planned_all_reduce(group: Group) -> tuple[Callable[[Any, str], Any], Callable[[Any, Any, str, float], Any]]:
    """Returns the two halves of a small `all_reduce_`, for a caller that keeps `torch.compile` out by itself.

    `find(value, op)` gives a plan or None, and `replay(plan, value, tag, timeout)` makes the call.
    """
    return group._plans.all_reduce_, group._replay
