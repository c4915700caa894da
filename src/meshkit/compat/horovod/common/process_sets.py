"""Process sets: subsets of the ranks that make calls among themselves."""

from __future__ import annotations

import operator
from collections.abc import Iterable

from meshkit.compat.horovod import _job
from meshkit.compat.horovod._job import SetMembership, job
from meshkit.compat.horovod.common.exceptions import HorovodErrors, MismatchError, UsageError

__all__ = ["ProcessSet", "add_process_set", "global_process_set", "remove_process_set"]


class ProcessSet:
    """A subset of the ranks. It can be used once it has been given to `init` or to `add_process_set`."""

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        try:
            self._ranks = tuple(sorted(map(operator.index, ranks_or_comm)))
        except TypeError:
            raise UsageError(f"a ProcessSet takes a list of ranks, not {ranks_or_comm!r:.100}") from None

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"

    @property
    def ranks(self) -> list[int]:
        """The set's ranks, in ascending order."""
        return list(self._ranks)

    @property
    def process_set_id(self) -> int | None:
        """The set's number, or None unless it has been added."""
        entry = _job.current.process_sets.get(tuple(self.ranks)) if _job.current else None
        return entry[0] if entry else None

    def size(self) -> int | None:
        """Returns the number of ranks in the set, or None unless it has been added."""
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """Returns this process's number within the set, or None unless that has been added."""
        return None if self.process_set_id is None else self._membership().group.rank()

    def included(self) -> bool:
        """Returns whether this process is in the set."""
        return job().group.rank() in self.ranks

    def _membership(self) -> SetMembership:
        if self._ranks not in job().process_sets:
            raise UsageError(f"{self!r:.200} has not been added. Give it to hvd.init() or hvd.add_process_set()")
        if membership := job().process_sets[self._ranks][1]:
            return membership
        raise UsageError(f"rank {job().group.rank()} is not in {self!r:.200}. Call only if its included() is true")


class _Everyone(ProcessSet):
    """The set of all ranks, however many the job has at the moment."""

    @property
    def ranks(self) -> list[int]:
        return list(_job.current.everyone.ranks) if _job.current else []

    def _membership(self) -> SetMembership:
        return job().everyone


global_process_set: ProcessSet = _Everyone([])


def membership_in(process_set: ProcessSet) -> SetMembership:
    if not isinstance(process_set, ProcessSet):
        raise UsageError(f"process_set must be a hvd.ProcessSet, not {process_set!r:.100}")
    return process_set._membership()


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Makes a set usable, and returns it. Every rank calls this, also those outside the set."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    ranks = tuple(process_set.ranks)
    everyone = job().everyone.ranks
    _check_alike(process_set, "add_process_set")
    if not ranks or len(set(ranks).intersection(everyone)) < len(ranks):
        raise UsageError(f"a process set needs different ranks from 0 to {everyone[-1]}, not {list(ranks)!r:.100}")
    if ranks in job().process_sets:
        raise UsageError(f"{process_set!r:.200} has been added already")
    number = next(job().next_ids)
    membership = job().new_membership(ranks) if process_set.included() else None
    job().process_sets[ranks] = number, membership
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Frees a set, and returns whether it could: the global one stays. Every rank calls this."""
    if not process_set.process_set_id:
        return False
    _check_alike(process_set, "remove_process_set")
    _, membership = job().process_sets.pop(tuple(process_set.ranks))
    if membership:
        job().subgroups.discard(membership)
        membership.group.close()
    return True


def _check_alike(process_set: ProcessSet, function: str) -> None:
    """Raises on every rank unless all have given the same set."""
    with HorovodErrors():
        given = job().group.all_gather(process_set.ranks, tag=function)
    if odd := [rank for rank, theirs in enumerate(given) if theirs != given[0]]:
        raise HorovodErrors().located(
            MismatchError,
            f"every rank must give {function} the same ranks, "
            f"but rank 0 gave {given[0]!r:.100} and rank {odd[0]} gave {given[odd[0]]!r:.100}",
            odd,
        )
