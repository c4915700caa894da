"""The names that are the same in every adapter: joining, the queries, and calls on objects."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar, cast

import meshkit
from meshkit import internal
from meshkit.compat.horovod import _job
from meshkit.compat.horovod._arguments import Adasum, Average, Max, Min, Product, Sum
from meshkit.compat.horovod._job import Job, job
from meshkit.compat.horovod.common.exceptions import HorovodErrors, HorovodInternalError, UsageError
from meshkit.compat.horovod.common.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    membership_in,
    remove_process_set,
)

__all__ = [
    "Adasum",
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "allgather_object",
    "barrier",
    "broadcast_object",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
]

T = TypeVar("T")

# A warning is enough for these: they change no result, and a cluster may set them for every job.
_TUNING_VARIABLES = ("HOROVOD_AUTOTUNE", "HOROVOD_CYCLE_TIME", "HOROVOD_FUSION_THRESHOLD", "HOROVOD_TIMELINE")


def init(comm: object = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Joins the job, as `meshkit.init` does. Calling it again changes nothing, unless a failure has broken the job."""
    if comm is not None:
        raise UsageError("meshkit takes no communicator. For a subset of the ranks, use a hvd.ProcessSet")
    wanted = [] if process_sets is None or process_sets == "dynamic" else list(process_sets)
    sets = [each for each in wanted if isinstance(each, ProcessSet)]
    if len(sets) < len(wanted):
        raise UsageError(f"process_sets must be a list of hvd.ProcessSet, or 'dynamic', not {process_sets!r:.100}")
    if unread := ", ".join(filter(os.environ.get, _TUNING_VARIABLES)):
        hint = ". For a timeline, run `meshkit trace`" if os.environ.get("HOROVOD_TIMELINE") else ""
        warnings.warn(f"meshkit does not read {unread}, and runs without it{hint}", stacklevel=2)
    if _job.current is None and not sets and internal.expects_newcomers():
        _job.is_deferred = True
        return
    group = meshkit.init()
    if _job.current and _job.current.group is group and _job.current.is_broken():
        shutdown()
        internal.accept_losses()
        group = meshkit.init(**internal.init_keywords(group))
    if _job.current is None or _job.current.group is not group:
        _job.current = Job(group)
    for each in sets:
        if each.process_set_id is None:
            add_process_set(each)


def shutdown() -> None:
    """Finishes the calls under way, and leaves the job. `init` may follow."""
    was_initialized = is_initialized()
    _job.current = None
    _job.is_deferred = False
    if was_initialized:
        meshkit.shutdown()


def is_initialized() -> bool:
    """Returns whether `init` has been called, and `shutdown` has not followed."""
    return _job.current is not None or _job.is_deferred


def _rank_source() -> meshkit.Group:
    """Returns what answers `rank` and its like.

    Until a deferred join, that is meshkit itself, which asks the launcher.
    """
    return cast(meshkit.Group, meshkit) if _job.current is None and _job.is_deferred else job().group


def rank() -> int:
    """Returns this process's number."""
    return _rank_source().rank()


def size() -> int:
    """Returns the number of ranks."""
    return _rank_source().world_size()


def local_rank() -> int:
    """Returns this process's number on its host."""
    return _rank_source().local_rank()


def local_size() -> int:
    """Returns the number of ranks on this host."""
    return _rank_source().local_world_size()


def cross_rank() -> int:
    """Returns this process's number among those with its local rank."""
    return job().local_ranks[: rank()].count(local_rank())


def cross_size() -> int:
    """Returns the number of processes with this one's local rank."""
    return job().local_ranks.count(local_rank())


def is_homogeneous() -> bool:
    """Returns whether every host has the same number of ranks."""
    local_ranks = job().local_ranks
    return local_ranks.count(0) == local_ranks.count(max(local_ranks))


def absent(verbose: bool = False) -> bool:
    """Returns False, since meshkit does not use this library."""
    return False


mpi_built = mpi_enabled = mpi_threads_supported = gloo_built = gloo_enabled = absent
ddl_built = ccl_built = rocm_built = absent


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns once every rank has called it."""
    with HorovodErrors():
        membership_in(process_set).group.barrier()


def broadcast_object(
    obj: T, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> T:
    """Returns a copy of the root's object."""
    membership = membership_in(process_set)
    with HorovodErrors():
        received: T = internal.broadcast_object(membership.group, obj, membership.root(root_rank), name or "")
    return received


def allgather_object(obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set) -> list[Any]:
    """Returns every rank's object, in rank order."""
    with HorovodErrors():
        return internal.all_gather_object(membership_in(process_set).group, obj, name or "")
