"""Process sets: subsets of the ranks that make calls among themselves."""

from __future__ import annotations

import operator
from collections.abc import Iterable

from meshkit.compat.horovod import _job
from meshkit.compat.horovod._job import Membership, job
from meshkit.compat.horovod.common.exceptions import HorovodErrors, MismatchError, UsageError

__all__ = ["ProcessSet", "add_process_set", "global_process_set", "remove_process_set"]


class ProcessSet:
    """Some ranks. It can be used once it has been given to `init` or to `add_process_set`."""

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        try:
            self._ranks = tuple(sorted(map(operator.index, ranks_or_comm)))
        except TypeError:
            raise UsageError(f"a ProcessSet takes a list of ranks, not {ranks_or_comm!r:.100}") from None

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"

    @property
    def ranks(self) -> list[int]:
        """In ascending order."""
        return list(self._ranks)

    @property
    def process_set_id(self) -> int | None:
        """None unless it has been added."""
        entry = _job.current and _job.current.process_sets.get(tuple(self.ranks))
        return entry[0] if entry else None

    def size(self) -> int | None:
        """None unless it has been added."""
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This process's number within the set."""
        return None if self.process_set_id is None else self._membership().group.rank()

    def included(self) -> bool:
        """Whether this process is in the set."""
        return job().group.rank() in self.ranks

    def _membership(self) -> Membership:
        if self._ranks not in job().process_sets:
            raise UsageError(f"{self!r:.200} has not been added. Give it to hvd.init() or hvd.add_process_set()")
        if membership := job().process_sets[self._ranks][1]:
            return membership
        raise UsageError(f"rank {job().group.rank()} is not in {self!r:.200}. Call only if its included() is true")


class _Everyone(ProcessSet):
    @property
    def ranks(self) -> list[int]:
        return list(_job.current.everyone.ranks) if _job.current else []

    def _membership(self) -> Membership:
        return job().everyone


global_process_set: ProcessSet = _Everyone([])


def membership_in(process_set: ProcessSet) -> Membership:
    if not isinstance(process_set, ProcessSet):
        raise UsageError(f"process_set must be a hvd.ProcessSet, not {process_set!r:.100}")
    return process_set._membership()


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Makes a set usable, and returns it. Every rank calls this, also those outside the set."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    ranks, everyone = tuple(process_set.ranks), job().everyone.ranks
    _check_alike(process_set, "add_process_set")
    if not ranks or len(set(ranks).intersection(everyone)) < len(ranks):
        raise UsageError(f"a process set needs different ranks from 0 to {everyone[-1]}, not {list(ranks)!r:.100}")
    if ranks in job().process_sets:
        raise UsageError(f"{process_set!r:.200} has been added already")
    job().process_sets[ranks] = next(job().next_ids), job().new_membership(ranks) if process_set.included() else None
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Frees a set, and returns whether it could: the global one stays. Every rank calls this."""
    if not process_set.process_set_id:
        return False
    _check_alike(process_set, "remove_process_set")
    if membership := job().process_sets.pop(tuple(process_set.ranks))[1]:
        job().subgroups.discard(membership)
        membership.group.close()
    return True


def _check_alike(process_set: ProcessSet, function: str) -> None:
    with HorovodErrors():
        given = job().group.all_gather(process_set.ranks, tag=function)
    if odd := [rank for rank, theirs in enumerate(given) if theirs != given[0]]:
        raise HorovodErrors().located(
            MismatchError,
            f"every rank must give {function} the same ranks, "
            f"but rank 0 gave {given[0]!r:.100} and rank {odd[0]} gave {given[odd[0]]!r:.100}",
            odd,
        )
