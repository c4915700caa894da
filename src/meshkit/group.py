"""`Group`: some ranks, and the verbs that they call together."""

from __future__ import annotations

import collections
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Literal, NamedTuple, TypeVar, overload

from meshkit.collectives import allgather as gathering
from meshkit.collectives import concat, inplace, reducing, rooted
from meshkit.collectives.team import Team
from meshkit.communicator import Calls, derive_id
from meshkit.errors import ConfigError, MeshError, PayloadError
from meshkit.text import describe_exception
from meshkit.values.ops import Op

T = TypeVar("T")
Timeout = float | None


class LocalPlace(NamedTuple):
    rank: int
    size: int


class Group:
    """Get one from `init`, `connect`, `new_group` or `shrink`. One thread uses it at a time.

    Every member must make the same calls in the same order. No verb changes its argument unless its
    name ends in `_`. `timeout` is in seconds; without one, live ranks are waited for.
    """

    def __init__(self, calls: Calls, owns_job: bool, local: LocalPlace | None = None) -> None:
        self._calls, self._run, self._for_devices = calls, calls.run, calls.for_devices
        self._owns_job = owns_job
        self._subgroups_made: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._replica_groups: dict[tuple[int, ...], Group] = {}
        calls.arrange()
        own = calls.team.rank
        here = [
            rank for rank, peer_info in enumerate(calls.peers) if peer_info.host_id == calls.peers[own].host_id
        ] or [own]
        self._local = local or LocalPlace(here.index(own), len(here))

    def __repr__(self) -> str:
        return f"<meshkit.Group: rank {self.rank()} of {self.world_size()}>"

    def rank(self) -> int:
        """This process's number within the group."""
        return self._calls.team.rank

    def world_size(self) -> int:
        """The number of members."""
        return self._calls.team.size

    def local_rank(self) -> int:
        """This process's number among the members on its host."""
        return self._local.rank

    def local_world_size(self) -> int:
        """The number of members on this host."""
        return self._local.size

    # ---- Any values ----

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
        result: T
        if fn is None:
            fn = reduce_fn
        if type(fn) is Op:
            result = self._run("mesh_reduce", tag, timeout, reducing.mesh_reduce, data, fn)
        else:
            finish, values = self._run("mesh_reduce", tag, timeout, concat.gather_for, data, fn)
            result = finish(values)
        return result

    def gather_rows(
        self, data: Any, index: Any, *, total: int | None = None, tag: str = "", timeout: Timeout = None
    ) -> Any:
        """Joins every rank's rows as CONCAT does, ordered by `index`, with repeated indices dropped.

        With `total`, the indices must cover exactly 0 to `total - 1`.
        """
        return self._run("gather_rows", tag, timeout, concat.gather_rows, data, index, total)

    def rendezvous(
        self,
        tag: str,
        payload: bytes | str = b"",
        replicas: Iterable[int] | None = (),
        *,
        timeout: Timeout = None,
    ) -> list[bytes]:
        """Returns every member's payload, in rank order. With `replicas`, only those ranks call."""
        group, chosen = self, [] if replicas is None else list(replicas)
        if chosen and len(ranks := self._checked_members(chosen, "replicas")) < self.world_size():
            if ranks not in self._replica_groups:
                self._replica_groups[ranks] = self._subgroup(ranks, "replicas")
            group = self._replica_groups[ranks]
        return group._run("rendezvous", tag, timeout, _gather_bytes, payload)

    def barrier(self, tag: str = "", *, timeout: Timeout = None) -> None:
        """Returns once every member has called it."""
        self._run("barrier", tag, timeout, gathering.barrier)

    def all_gather(self, x: Any, *, tag: str = "", timeout: Timeout = None) -> list[Any]:
        """Returns every member's value, in rank order. Tensors are on the CPU, unless `x` itself is a CUDA tensor."""
        return self._run("all_gather", tag, timeout, self._for_devices(gathering.all_gather), x)

    def gather(self, x: Any, *, root: int = 0, tag: str = "", timeout: Timeout = None) -> list[Any] | None:
        """Returns every member's value on the root, and None elsewhere."""
        return self._run("gather", tag, timeout, rooted.gather, x, root)

    def broadcast(self, x: Any, *, root: int = 0, tag: str = "", timeout: Timeout = None) -> Any:
        """Returns a copy of the root's value. The others' `x` is ignored."""
        return self._run("broadcast", tag, timeout, rooted.broadcast, x, root)

    def scatter(self, xs: Sequence[Any] | None, *, root: int = 0, tag: str = "", timeout: Timeout = None) -> Any:
        """Returns the root's `xs[rank]`. The others' `xs` is ignored."""
        return self._run("scatter", tag, timeout, rooted.scatter, xs, root)

    def all_to_all(self, xs: Sequence[Any], *, tag: str = "", timeout: Timeout = None) -> list[Any]:
        """Sends `xs[r]` to rank r, and returns what each rank sent here."""
        return self._run("all_to_all", tag, timeout, rooted.all_to_all, xs)

    def send(self, x: Any, dst: int, *, tag: str = "", timeout: Timeout = None) -> None:
        """Sends a value to one member. It may block until that member receives."""
        self._calls.send(x, dst, tag, timeout)

    def recv(self, src: int, *, tag: str = "", timeout: Timeout = None) -> Any:
        """Returns the next value that `src` sent with this tag."""
        return self._calls.recv(src, tag, timeout)

    # ---- Elementwise ----

    def all_reduce(self, x: Any, *, op: Op | str = "sum", tag: str = "", timeout: Timeout = None) -> Any:
        """Returns the elementwise reduction of numbers, arrays, tensors, or nested containers of them."""
        return self._run("all_reduce", tag, timeout, self._for_devices(reducing.all_reduce), x, op)

    def reduce(self, x: Any, *, root: int = 0, op: Op | str = "sum", tag: str = "", timeout: Timeout = None) -> Any:
        """As `all_reduce` on the root. Returns None elsewhere."""
        return self._run("reduce", tag, timeout, self._for_devices(reducing.reduce), x, op, root)

    def reduce_scatter(self, x: Any, *, op: Op | str = "sum", tag: str = "", timeout: Timeout = None) -> Any:
        """Returns this rank's share of the reduction along axis 0, split as `np.array_split` does."""
        return self._run("reduce_scatter", tag, timeout, self._for_devices(reducing.reduce_scatter), x, op)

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
    def all_reduce_(
        self, x: Any, *, op: Op | str = "sum", tag: str = "", timeout: Timeout = None, async_op: bool = False
    ) -> Any:
        """Reduces an array, a tensor, or a list or dict of them, in place. Returns `x`, or a Future of it."""
        return (self._calls.submit if async_op else self._run)(
            "all_reduce_", tag, timeout, self._for_devices(inplace.all_reduce_), x, op
        )

    @overload
    def broadcast_(
        self, x: T, *, root: int = ..., tag: str = ..., timeout: Timeout = ..., async_op: Literal[False] = ...
    ) -> T: ...
    @overload
    def broadcast_(
        self, x: T, *, root: int = ..., tag: str = ..., timeout: Timeout = ..., async_op: Literal[True]
    ) -> Future[T]: ...
    def broadcast_(
        self, x: Any, *, root: int = 0, tag: str = "", timeout: Timeout = None, async_op: bool = False
    ) -> Any:
        """Overwrites an array, a tensor, or a list or dict of them, with the root's. Returns `x`, or a Future."""
        return (self._calls.submit if async_op else self._run)(
            "broadcast_", tag, timeout, self._for_devices(inplace.broadcast_), x, root
        )

    # ---- Other groups ----

    def new_group(self, ranks: Iterable[int]) -> Group:
        """A group of some members, numbered in ascending order. Only they call this, and it does not block."""
        members = self._checked_members(ranks, "ranks")
        self._subgroups_made[members] += 1
        return self._subgroup(members, self._subgroups_made[members])

    def shrink(self, *, tag: str = "", timeout: Timeout = None) -> Group:
        """After a loss, returns a densely numbered group of the members that live. All of them must call.

        It takes this group's place. Survivors may differ by one completed call.
        """
        calls = self._calls
        survivors = calls.agree_on_survivors(tag, timeout)
        successor = Calls(calls.settings, calls.session, derive_id(calls.group, "shrink", survivors), survivors)
        calls.close()
        # Whichever of the two is closed, the job is left: this one may be the subject of a `with`.
        return Group(successor, self._owns_job)

    def close(self) -> None:
        """Frees the group. For one from `init` or `connect`, this rank leaves the job. Repeatable."""
        error = sys.exc_info()[1]  # in a `finally`, the peers learn what ended this rank
        if error is None:
            self._calls.record.await_async_calls()
        if self._owns_job and self._calls.session:
            self._calls.session.leave(error)
        elif error is not None:
            self._calls.record.give_up(MeshError("this group is closing"), f"raised {describe_exception(error)}")
        for group in self._replica_groups.values():
            group.close()
        self._calls.close()

    def __enter__(self) -> Group:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def _is_open(self) -> bool:
        return not self._calls.record.ended

    def _checked_members(self, ranks: Iterable[int], name: str) -> tuple[int, ...]:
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

    def _subgroup(self, ranks: tuple[int, ...], purpose: object) -> Group:
        calls = self._calls
        calls.check_open()
        members = [calls.members[rank] for rank in ranks]
        return Group(Calls(calls.settings, calls.session, derive_id(calls.group, ranks, purpose), members), False)


def _gather_bytes(team: Team, payload: object) -> list[bytes]:
    if isinstance(payload, str):
        payload = payload.encode()
    if not isinstance(payload, (bytes, bytearray, memoryview)):
        raise PayloadError(f"the payload must be bytes, not {type(payload).__name__}. all_gather takes any value")
    return gathering.all_gather(team, bytes(payload))
