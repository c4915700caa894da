"""`steps()`: carries out the requests of `Progress` on the default group."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Generator, Iterator, MutableMapping
from types import TracebackType
from typing import Any, TypeVar

from meshkit import world
from meshkit.client.lease import lease_clock
from meshkit.client.membership import Membership
from meshkit.communicator import Communicator
from meshkit.core.eager import eager
from meshkit.core.view import View
from meshkit.elastic import transfer
from meshkit.elastic.progress import (
    LAST_STEP,
    AwaitLease,
    Compare,
    Confirm,
    Course,
    Progress,
    Regroup,
    Request,
    Standing,
    Terms,
    Transfer,
    Vote,
)
from meshkit.errors import ConfigError, MeshError, MismatchError, PeerLostError
from meshkit.group import Group
from meshkit.launch import rundir
from meshkit.protocol import RankSet
from meshkit.settings import DEFAULT_JOIN_TIMEOUT, MAX_WORLD_SIZE
from meshkit.text import warn
from meshkit.unwinding import as_failure
from meshkit.v1 import master_pb2 as pb

T = TypeVar("T")

_VOTE = "end of step"
_last_loops: weakref.WeakKeyDictionary[Membership, Progress] = weakref.WeakKeyDictionary()


def steps(
    state: MutableMapping[Any, Any],
    *,
    total: int | None = None,
    start: int = 0,
    min_size: int = 1,
    max_size: int | None = None,
) -> Iterator[Step]:
    """Yields the steps from `start` up to `total`, on the default group, while ranks are lost and others come in.

    `state` holds all that is the same on every rank: objects with `state_dict` and `load_state_dict`, arrays and
    tensors, and other values. Do each step's work in `with step:`, and change the state only `if step.committed`.
    """
    if not isinstance(state, MutableMapping):
        raise ConfigError(f"state must be a dict, such as {{'model': model}}, not {type(state).__name__}")
    transfer.check(state)
    start = _whole_number("start", start, 0, LAST_STEP)
    total = total if total is None else _whole_number("total", total, 0, LAST_STEP)
    min_size = _whole_number("min_size", min_size, 1, MAX_WORLD_SIZE)
    max_size = max_size if max_size is None else _whole_number("max_size", max_size, min_size, MAX_WORLD_SIZE)
    return _steps(state, total, start, min_size, max_size)


def _whole_number(name: str, value: Any, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not lowest <= operator.index(value) <= highest:
        raise ConfigError(f"{name} must be a whole number from {lowest} to {highest:,}, not {value!r:.100}")
    return operator.index(value)


def _steps(
    state: transfer.State, total: int | None, start: int, min_size: int, max_size: int | None
) -> Generator[Step, None, None]:
    loop = _Loop(world.group_for_steps(may_grow=(max_size or 1) > 1), state, total, start, min_size, max_size)
    loop.membership.is_looping = True
    try:
        while step := loop.next_step():
            yield step
            if step._committed is None:
                loop.leave(error := MeshError(f"step {step.number} has had no vote: put its work in `with step:`"))
                raise error
    finally:
        loop.membership.is_looping = False


class Step:
    """One try at a step. Leaving its `with` block is the vote."""

    def __init__(self, loop: _Loop, number: int, regrouped: bool, rank: int, size: int) -> None:
        self.number = number
        # Whether it is the first since a change of view. Subgroups must then be made again.
        self.regrouped = regrouped
        self._loop, self._rank, self._size = loop, rank, size
        self._is_entered = False
        self._committed: bool | None = None

    def __repr__(self) -> str:
        return f"<meshkit step {self.number}>"

    @property
    def committed(self) -> bool:
        """The same on every survivor. If it is False, the step comes again."""
        if self._committed is None:
            raise MeshError("a step is committed or not only after its `with` block: move this line behind it")
        return self._committed

    def share(self, sequence: T) -> T:
        """This rank's part of a sequence, an array or a tensor, split as `np.array_split` does."""
        whole: Any = sequence
        try:
            length, extra = divmod(len(whole), self._size)
            first = self._rank * length + min(self._rank, extra)
            return whole[first : first + length + (self._rank < extra)]  # type: ignore[no-any-return]
        except (TypeError, KeyError):
            kind = type(sequence).__name__
            raise ConfigError(f"share() takes a list, an array or the like, and cannot slice this {kind}") from None

    def __enter__(self) -> Step:
        if self._is_entered:
            raise MeshError("a step has one `with` block. One that did not commit comes again by itself")
        self._is_entered = self._loop.membership.is_in_step = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if error is None or (isinstance(error, PeerLostError) and self._loop.client):
            self._committed = self._loop.conclude(error)
            return True
        if isinstance(error, MismatchError):
            self._loop.group._communicator.state.announce_mismatch(error)
        self._loop.leave(error)
        return False


class _Loop:
    def __init__(
        self, group: Group, state: transfer.State, total: int | None, start: int, min_size: int, max_size: int | None
    ) -> None:
        self.group, self._state, self.client = group, state, group._communicator.client
        self.membership = membership = self.client.membership if self.client else Membership([], 0)
        if membership.is_looping:
            raise ConfigError("steps() is running already, and a job has one such loop at a time")
        launch_size = self.client.launch_size if self.client else 1
        terms = Terms(total, min_size, max_size or launch_size)
        if group.world_size() > terms.max_size:
            raise ConfigError(f"max_size={max_size} is less than the job's {group.world_size()} ranks")
        if min_size > (terms.max_size if self.client else 1):
            raise ConfigError(f"min_size={min_size} cannot be reached by a job that is launched with {launch_size}")
        before, host = _last_loops.get(membership), self.client.own.host_id if self.client else 0
        own_start = None if before is None and membership.rank >= launch_size else start
        self._progress = Progress(terms, own_start, host, group.rank(), group.world_size(), before)
        _last_loops[membership] = self._progress
        self._founder, membership.has_looped = group._communicator.view.members[0], True
        self._pids: dict[int, int] = {}  # by member
        if self.client:
            self.client.begin_steps()
            self._note_members()

    @eager
    def next_step(self) -> Step | None:
        progress = self._progress
        self.membership.is_in_step = True
        if not self._follow(progress.prepare()):
            return None
        assert progress.step is not None
        step = Step(self, progress.step, progress.has_regrouped, progress.rank, progress.size)
        self.membership.step, progress.has_regrouped = progress.step, False
        return step

    @eager
    def conclude(self, failure: PeerLostError | None) -> bool:
        membership = self.membership
        asks = (membership.spares > 0 and self._progress.has_room) or membership.must_regroup
        is_short = membership.lease is not None and membership.lease.is_short(lease_clock())
        return self._follow(self._progress.conclude(failure, asks, is_short))

    def leave(self, error: BaseException) -> None:
        """The others must not wait for this rank, even if its script catches the exception."""
        self._step_out()
        if self.client:
            self.client.leave(as_failure(error))

    def _step_out(self) -> None:
        self.membership.is_in_step, self.membership.next_step = False, self._progress.commits or 0

    def _follow(self, course: Course[bool]) -> bool:
        try:
            request = next(course)
            while True:
                try:
                    result = self._carry_out(request)
                except PeerLostError as error:
                    request = course.throw(error)
                else:
                    request = course.send(result)
        except StopIteration as end:
            self._step_out()
            return bool(end.value)
        except BaseException as error:
            self.leave(error)
            raise

    def _carry_out(self, request: Request) -> Any:
        group = self.group
        match request:
            case Vote(ballot):
                return group._gather_as(_VOTE, ballot)
            case AwaitLease(must_renew):
                if self.client and self.membership.lease:
                    self.client.await_lease(must_renew)
            case Compare(standing):
                if self.client and self.client.lacks_peers:
                    raise PeerLostError("a rank was lost before this one had its address")
                entries = group._gather_as("steps", (*standing[:-1], tuple(standing.terms)))
                has_begun = any(entry[0] is not None for entry in entries)
                if not (has_begun or group.rank() or self._founder == group._communicator.view.members[0]):
                    warn("rank 0 was lost before it had passed on its state, so the job starts from another rank's")
                return [Standing(step, start, host, loop, Terms(*terms)) for step, start, host, loop, terms in entries]
            case Transfer(donor, receivers, aside):
                return self._transfer(donor, receivers, aside)
            case Confirm(complaint):
                return group._gather_as("steps", complaint)
            case Regroup(regrouping, cause):
                return self._regroup(regrouping, cause), group.rank()

    def _transfer(self, donor: int, receivers: list[int], aside: bool) -> str:
        group, ranks = self.group, sorted([donor, *receivers])
        part = group if len(ranks) == group.world_size() else group._subgroup(tuple(ranks), "state")
        try:
            if group.rank() != donor:
                return transfer.take(part, self._state, ranks.index(donor), aside)
            if (obstacle := transfer.give(part, self._state)) and self._progress.step is not None:
                warn(f"no newcomer can come in, because this rank {obstacle}")
            return ""
        finally:
            if part is not group:
                part._close(None)

    def _regroup(self, request: pb.Regrouping, cause: PeerLostError | None) -> pb.NextView:
        old = self.group._communicator
        assert self.client is not None
        request.lacks_peers = self.client.lacks_peers
        patience = None if cause else old.settings.join_timeout or DEFAULT_JOIN_TIMEOUT
        self.client.close_subgroups(old.state, cause)
        try:
            old.agree_on_next_view("", patience, request)
        except MeshError as error:
            raise error from cause
        view = self.membership.view
        if not view.is_elastic:  # it is kept for this rank's own shrink()
            return view
        self.group._take_on(Communicator(old.settings, self.client, View.of(view)))
        old.close()
        rundir.note_given_up(self._pids[member] for member in RankSet(view.lost) if member in self._pids)
        self._note_members()
        return view

    def _note_members(self) -> None:
        if self.client and self.client.connections and not self.client.lacks_peers:
            view, peers = self.group._communicator.view, self.client.connections.peers
            self._pids = {member: peers[member].pid for member in view.members}
            rundir.note_members(view.number, list(self._pids.values()))
