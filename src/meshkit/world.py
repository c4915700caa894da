"""The default group, and the module-level functions that act on it.

The default group is joined on first use, or by `init`. Until then, `rank()` and the like answer from the launcher's
environment. A process that a running job has yet to admit holds a reservation, which tells it its rank.
"""

from __future__ import annotations

import dataclasses
import inspect
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from meshkit.errors import ConfigError, JoinError, MeshError
from meshkit.group import Group, communicator_of
from meshkit.launch import rundir
from meshkit.launch.detect import check_alone
from meshkit.launch.identity import job_variables
from meshkit.launch.launch import Launch
from meshkit.launch.ordinals import detect_with_ordinals, thread_ordinal
from meshkit.process import forks, interrupts
from meshkit.process.no_compile import no_compile, no_compile_with_group
from meshkit.runtime.communicator import checked_timeout
from meshkit.runtime.joining import Reservation, join, join_or_reserve
from meshkit.settings import Settings
from meshkit.text import describe_exception

P = ParamSpec("P")
T = TypeVar("T")


class _RankState:
    """One rank's default group, and how it was joined. A process has one, or under torch_xla one for each ordinal."""

    def __init__(self, shares_process: bool) -> None:
        self.lock = threading.RLock()
        self.default: Group | None = None
        # Why a join on first use failed. To join again unasked would pair this rank's next call with others' first.
        self.failure: MeshError | None = None
        # It is held from a query that has found the job running, until the process enters the job.
        self.reservation: Reservation | None = None
        self.reserved_with: Settings | None = None
        self._shares_process = shares_process
        self._is_joining = False
        self._joined_with: tuple[Settings, Launch] | None = None
        # The launcher's variables as they were at the join.
        self._launch_variables: dict[str, str] = {}
        # A world of one that stands in while no other rank is in sight. It is never the default: some may yet appear.
        self._alone: tuple[Settings, Group] | None = None

    def join(self, settings: Settings, launch: Launch, patience: float | None = None) -> Group | None:
        """Joins the job, and returns the default group. A query that gets a reservation instead returns None."""
        if self._is_joining:  # the lock keeps other threads out
            raise MeshError(
                "a signal handler has interrupted this rank as it joins, and no call can be made before that"
            )
        if not launch.detected or launch.provisional:
            return self._world_of_one(settings, launch)
        try:
            self._is_joining = True
            return self._join_others(settings, launch, patience)
        finally:
            self._is_joining = False

    def _join_others(self, settings: Settings, launch: Launch, patience: float | None) -> Group | None:
        slot = self.reservation.slot if self.reservation else None
        joined = join_or_reserve(settings, launch, patience, slot=slot)
        if isinstance(joined, Reservation):
            self.reservation = joined
            self.reserved_with = settings
            return None
        self.default = Group(joined, owns_job=True)
        self._joined_with = (settings, launch)
        self._alone = None
        self._launch_variables = job_variables()
        self._cancel_reservation()
        if self._shares_process:  # to poll would hold the GIL, which the awaited rank needs
            joined.queue.policy.set(polls=False, spins=False)
        return self.default

    def _world_of_one(self, settings: Settings, launch: Launch) -> Group:
        check_alone(launch, settings)
        self.default = None
        if self._alone is None or self._alone[0] != settings or not communicator_of(self._alone[1]).is_open:
            self._alone = (settings, Group(join(settings, launch), owns_job=True))
        return self._alone[1]

    def group(self, timeout: object, adapt: Callable[[Settings, Launch], Launch] | None) -> Group | None:
        """Returns the default group, and joins it on first use. `adapt` adds to the launch what that use is."""
        with self.lock:
            if self.default:
                return self.default
            if self.failure:
                raise self.failure.with_traceback(None)
            settings, launch = self.read_environment()
            patience = settings.timeout
            if timeout is not None:
                with interrupts.suppress(ConfigError):  # the call itself refuses it, and tells the other ranks
                    patience = checked_timeout(timeout)
            try:
                return self.join(settings, adapt(settings, launch) if adapt else launch, patience)
            except BaseException as error:
                if isinstance(error, JoinError):
                    self._note_failure(str(error), error.ranks)
                elif interrupts.is_interrupt(error):
                    self._note_failure(f"it was interrupted by {describe_exception(error)}", [])
                raise

    def _note_failure(self, cause: str, ranks: list[int]) -> None:
        message = f"an earlier call could not join, and only init() tries again. The cause: {cause}"
        self.failure = JoinError(message, ranks)

    def _cancel_reservation(self) -> None:
        reservation = self.reservation
        self.reservation = self.reserved_with = None
        if reservation:
            reservation.client.leave(None)

    def read_environment(self) -> tuple[Settings, Launch]:
        """Returns what the environment says now. The keywords of an `init` that has joined no job still apply."""
        earlier = self.reserved_with or (self._alone[0] if self._alone else None)
        settings = Settings.load({}, keeping=earlier)
        return settings, detect_with_ordinals(settings)

    def check_unchanged(self, wanted: Settings) -> None:
        """Raises if a further `init` asks for something other than what has been joined."""
        assert self._joined_with is not None
        settings, launch = self._joined_with
        in_force = {**vars(settings), "rank": launch.rank, "world_size": launch.world_size, "job": launch.job}
        keywords = [name for name, source in wanted.sources.items() if source == name]
        changed = [name for name in keywords if getattr(wanted, name) != in_force[name]]
        changed += [name for name, value in self._launch_variables.items() if os.environ.get(name, value) != value]
        if changed:
            raise ConfigError(
                f"meshkit has already joined with another {changed[0]}. "
                "Call init() before the first verb, or shutdown() first, or connect() for a second group"
            )

    def leave(self) -> None:
        with self.lock:
            groups = [self.default, self._alone[1] if self._alone else None]
            self.default = self._alone = self.failure = None
            self._cancel_reservation()
        for group in filter(None, groups):
            group.close()


_process = _RankState(shares_process=False)
_ordinals: dict[int, _RankState] = {}


def _own_state() -> _RankState:
    ordinal = thread_ordinal()
    if ordinal is None:
        return _process
    return _ordinals.get(ordinal) or _ordinals.setdefault(ordinal, _RankState(shares_process=True))


def _configure(arguments: dict[str, Any]) -> tuple[Settings, Launch]:
    settings = Settings.load(arguments)
    return settings, detect_with_ordinals(settings)


@no_compile
def connect(
    master: str | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    job: str | None = None,
    **settings: Any,
) -> Group:
    """Joins a job and returns a free-standing group. Several can live in one process."""
    wanted, launch = _configure({"master": master, "rank": rank, "world_size": world_size, "job": job, **settings})
    if None not in (rank, world_size, job):  # the script speaks for the job, which may span launches
        launch = dataclasses.replace(launch, is_whole=False)
    return Group(join(wanted, launch), owns_job=True)


@no_compile
def init(
    master: str | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    job: str | None = None,
    **settings: Any,
) -> Group:
    """Joins now, and not on first use. Returns the default group. Calling it again changes nothing."""
    state = _own_state()
    with state.lock:
        arguments = {"master": master, "rank": rank, "world_size": world_size, "job": job, **settings}
        wanted, launch = _configure(arguments)
        if state.default is not None and communicator_of(state.default).is_open:
            state.check_unchanged(wanted)
            return state.default
        if state.reservation:
            state.reserved_with = Settings.load(arguments, keeping=state.reserved_with)
            return _PendingGroup()
        may_be_newcomer = rundir.RESPAWNS in os.environ or bool(launch.is_named and wanted.master)
        launch = dataclasses.replace(launch, for_init=may_be_newcomer)
        group = state.join(wanted, launch)
        state.failure = None
        return group or _PendingGroup()


class _PendingGroup(Group):
    """A stand-in for the default group, in a process that a running job has yet to admit."""

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(default_group(), name)

    def rank(self) -> int:
        return rank()

    def world_size(self) -> int:
        return world_size()

    def local_rank(self) -> int:
        return local_rank()

    def local_world_size(self) -> int:
        return local_world_size()


def group_for_steps(total: int | None, may_grow: bool) -> Group:
    """Returns the default group for `steps()`. If this is its first use, the process may enter a running job."""

    def for_steps(settings: Settings, launch: Launch) -> Launch:
        launch = dataclasses.replace(launch, total=total)
        if launch.world_size > 1:
            return dataclasses.replace(launch, for_steps=True)
        # Only through the master can others find it, or learn that its name is taken.
        if settings.master and (may_grow or launch.is_named):
            rank = launch.rank if launch.is_whole else settings.rank  # one that has come to be added claims none
            return dataclasses.replace(launch, for_steps=True, provisional=False, rank=rank)
        return launch

    return default_group(adapt=for_steps)


def default_group(timeout: object = None, adapt: Callable[[Settings, Launch], Launch] | None = None) -> Group:
    """Returns the default group, and joins it if need be. `timeout` is that of the call which needs the group."""
    group = _own_state().group(timeout, adapt)
    assert group is not None
    return group


def has_joined() -> bool:
    return _own_state().default is not None


def has_launcher() -> bool:
    """Returns whether this process is in a job, or its environment names one."""
    state = _own_state()
    return state.default is not None or state.read_environment()[1].detected


@no_compile
def shutdown() -> None:
    """Leaves the job. It is optional, since an exiting process leaves by itself. A later call joins anew."""
    _own_state().leave()


@no_compile
def shrink(*, tag: str = "", timeout: float | None = None) -> Group:
    """After a loss, makes a densely numbered group of the survivors the default, and returns it."""
    state = _own_state()
    group = default_group(timeout)
    if group is not state.default:  # a world of one
        return group
    state.default = group.shrink(tag=tag, timeout=timeout)
    return state.default


@no_compile
def _query(name: str) -> int:
    """Returns `rank`, `world_size`, `local_rank` or `local_world_size`. It joins only if the launcher does not say."""
    state = _own_state()
    if state.default is not None:
        return int(getattr(state.default, name)())
    launch = state.read_environment()[1]
    forks.hold(launch.variables)
    if not state.reservation:
        known = getattr(launch, name)
        if known is not None:
            return int(known)
        group = state.group(None, lambda settings, launch: dataclasses.replace(launch, for_query=True))
        if group:
            return int(getattr(group, name)())
    assert state.reservation is not None
    slot = state.reservation.slot
    return max(launch.world_size, slot.rank + 1) if name == "world_size" else int(getattr(slot, name))


def rank() -> int:
    """Returns this process's number within the default group."""
    return _query("rank")


def world_size() -> int:
    """Returns the number of ranks in the default group."""
    return _query("world_size")


def local_rank() -> int:
    """Returns this process's number among the ranks on its host."""
    return _query("local_rank")


def local_world_size() -> int:
    """Returns the number of ranks on this host."""
    return _query("local_world_size")


def _group_for_call(timeout: object) -> Group:
    group = None if "torch_xla" in sys.modules else _process.default  # the short way, for small calls
    return group or default_group(timeout)


def _on_default(method: Callable[Concatenate[Group, P], T]) -> Callable[P, T]:
    """Returns the module-level function that calls a method on the default group."""
    function = no_compile_with_group(inspect.unwrap(method), _group_for_call)
    function.__module__, function.__qualname__ = __name__, method.__name__
    return function  # type: ignore[no-any-return]


mesh_reduce = _on_default(Group.mesh_reduce)
gather_rows = _on_default(Group.gather_rows)
rendezvous = _on_default(Group.rendezvous)
barrier = _on_default(Group.barrier)
all_gather = _on_default(Group.all_gather)
gather = _on_default(Group.gather)
assert_same = _on_default(Group.assert_same)
broadcast = _on_default(Group.broadcast)
scatter = _on_default(Group.scatter)
all_to_all = _on_default(Group.all_to_all)
send = _on_default(Group.send)
recv = _on_default(Group.recv)
isend = _on_default(Group.isend)
irecv = _on_default(Group.irecv)
all_reduce = _on_default(Group.all_reduce)
reduce = _on_default(Group.reduce)
reduce_scatter = _on_default(Group.reduce_scatter)
# Overloads do not survive the wrapper.
all_reduce_: Callable[..., Any] = _on_default(Group.all_reduce_)
broadcast_: Callable[..., Any] = _on_default(Group.broadcast_)
new_group = _on_default(Group.new_group)
