"""What lasts from `hvd.init()` to `hvd.shutdown()`: this rank's groups, and which ranks each process set has."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from meshkit import Group, init, internal
from meshkit.compat.horovod.common.exceptions import HorovodErrors, UsageError


class SetMembership:
    """This rank's group for some of the job's ranks, such as a process set."""

    def __init__(self, group: Group, ranks: Sequence[int]) -> None:
        self.group = group
        # The members' ranks in the job.
        self.ranks = ranks
        # Async calls, by kind and name.
        self.named: weakref.WeakValueDictionary[object, Future[Any]] = weakref.WeakValueDictionary()

    def root(self, root_rank: int) -> int:
        """Returns a root's rank in the group. Horovod names it by its rank in the job, also within a process set."""
        if root_rank not in self.ranks:
            raise UsageError(f"root_rank must be one of the ranks {list(self.ranks)!r:.100}, not {root_rank!r:.100}")
        return self.ranks.index(root_rank)


class Job:
    """The job as Horovod sees it. Making one is a collective."""

    def __init__(self, group: Group) -> None:
        self.group = group
        with HorovodErrors():
            self.local_ranks: list[int] = group.all_gather(group.local_rank(), tag="hvd.init")
        self.everyone = SetMembership(group, range(group.world_size()))
        # By ranks: each process set's id, and this rank's membership if it has one.
        self.process_sets: dict[tuple[int, ...], tuple[int, SetMembership | None]] = {
            tuple(self.everyone.ranks): (0, self.everyone)
        }
        self.next_ids = itertools.count(1)
        # The memberships of the process sets and of the optimizers, for as long as they are in use.
        self.subgroups: weakref.WeakSet[SetMembership] = weakref.WeakSet()

    def new_membership(self, ranks: Sequence[int]) -> SetMembership:
        with HorovodErrors():
            membership = SetMembership(self.group.new_group(ranks), ranks)
        self.subgroups.add(membership)
        return membership

    def is_broken(self) -> bool:
        return any(internal.is_broken(each.group) for each in (self.everyone, *self.subgroups))


current: Job | None = None
# `hvd.init()` has put the join off, so that `hvd.elastic.run` can be the first call, and admit a newcomer.
is_deferred = False


def job() -> Job:
    """Returns the job, and joins it now if `hvd.init()` has put that off."""
    global current
    if current is None and is_deferred:
        current = Job(init())
    if current is None:
        raise UsageError("Horovod has not been initialized: call hvd.init() first")
    return current
