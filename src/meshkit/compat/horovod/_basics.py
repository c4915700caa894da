"""What needs no framework: joining, the queries, and calls on objects."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import meshkit
from meshkit.compat.horovod._arguments import PROCESS_SETS, UsageError, tag_of

T = TypeVar("T")

# A warning is enough for these: they change no result, and a cluster may set them for every job.
_TUNING_VARIABLES = ("HOROVOD_AUTOTUNE", "HOROVOD_CYCLE_TIME", "HOROVOD_FUSION_THRESHOLD", "HOROVOD_TIMELINE")


class Job(NamedTuple):
    group: meshkit.Group
    # Every rank's.
    local_ranks: list[int]


_job: Job | None = None


def job() -> Job:
    if _job is None:
        raise UsageError("Horovod has not been initialized: call hvd.init() first")
    return _job


def init(comm: object = None, process_sets: Sequence[object] | None = None) -> None:
    """Joins the job, as `meshkit.init` does. Calling it again changes nothing."""
    global _job
    if comm is not None or process_sets:
        raise UsageError(f"meshkit takes no communicator and no process sets. {PROCESS_SETS}")
    if unread := ", ".join(filter(os.environ.get, _TUNING_VARIABLES)):
        warnings.warn(f"meshkit has no counterpart to {unread}, and runs without it", stacklevel=2)
    group = meshkit.init()
    if _job is None or _job.group is not group:
        _job = Job(group, group.all_gather(group.local_rank(), tag="hvd.init"))


def shutdown() -> None:
    """Finishes the calls under way, and leaves the job. `init` may follow."""
    global _job
    ending, _job = _job, None
    if ending:
        meshkit.shutdown()


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` has not followed."""
    return _job is not None


def rank() -> int:
    """This process's number."""
    return job().group.rank()


def size() -> int:
    """The number of ranks."""
    return job().group.world_size()


def local_rank() -> int:
    """This process's number on its host."""
    return job().group.local_rank()


def local_size() -> int:
    """The number of ranks on this host."""
    return job().group.local_world_size()


def cross_rank() -> int:
    """This process's number among those with its local rank."""
    return job().local_ranks[: rank()].count(local_rank())


def cross_size() -> int:
    """The number of processes with this one's local rank."""
    return job().local_ranks.count(local_rank())


def is_homogeneous() -> bool:
    """Whether every host has the same number of ranks."""
    local_ranks = job().local_ranks
    return local_ranks.count(0) == local_ranks.count(max(local_ranks))


def absent(verbose: bool = False) -> bool:
    """False: meshkit does not use this library."""
    return False


def barrier() -> None:
    """Returns once every rank has called it."""
    job().group.barrier()


def broadcast_object(obj: T, root_rank: int = 0, name: str | None = None) -> T:
    """Returns a copy of the root's object."""
    received: T = job().group.broadcast(obj, root=root_rank, tag=tag_of(name))
    return received


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Returns every rank's object, in rank order."""
    return job().group.all_gather(obj, tag=tag_of(name))
