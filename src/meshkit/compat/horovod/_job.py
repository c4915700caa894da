"""What lasts from `hvd.init()` to `hvd.shutdown()`: this rank's groups, and which ranks each process set has."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from meshkit import Group, init, internal
from meshkit.compat.horovod.common.exceptions import HorovodErrors, UsageError


class Membership:
    """This rank's place in a group."""

    def __init__(self, group: Group, ranks: Sequence[int]) -> None:
        # The members' ranks in the job.
        self.group, self.ranks = group, ranks
        # Async calls, by kind and name.
        self.named: weakref.WeakValueDictionary[object, Future[Any]] = weakref.WeakValueDictionary()

    def root(self, root_rank: int) -> int:
        """Horovod names a root by its rank in the job, also within a process set."""
        if root_rank not in self.ranks:
            raise UsageError(f"root_rank must be one of the ranks {list(self.ranks)!r:.100}, not {root_rank!r:.100}")
        return self.ranks.index(root_rank)


class Job:
    def __init__(self, group: Group) -> None:
        self.group = group
        with HorovodErrors():
            self.local_ranks: list[int] = group.all_gather(group.local_rank(), tag="hvd.init")
        self.everyone = Membership(group, range(group.world_size()))
        # By ranks: each process set's id, and this rank's membership if it has one.
        self.process_sets: dict[tuple[int, ...], tuple[int, Membership | None]] = {
            tuple(self.everyone.ranks): (0, self.everyone)
        }
        self.next_ids = itertools.count(1)
        # Those of the process sets and of the optimizers, for as long as they are in use.
        self.subgroups: weakref.WeakSet[Membership] = weakref.WeakSet()

    def new_membership(self, ranks: Sequence[int]) -> Membership:
        with HorovodErrors():
            membership = Membership(self.group.new_group(ranks), ranks)
        self.subgroups.add(membership)
        return membership

    def is_broken(self) -> bool:
        return any(internal.is_broken(each.group) for each in (self.everyone, *self.subgroups))


current: Job | None = None
# `hvd.init()` has put the join off, so that `hvd.elastic.run` can be the first call, and admit a newcomer.
is_deferred = False


def job() -> Job:
    global current
    if current is None and is_deferred:
        current = Job(init())
    if current is None:
        raise UsageError("Horovod has not been initialized: call hvd.init() first")
    return current
