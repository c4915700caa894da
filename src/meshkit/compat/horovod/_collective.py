"""Horovod's collectives as calls on a group, for any library's arrays. They know nothing of gradients."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from meshkit import internal
from meshkit.compat.horovod._arguments import Average, ScaledOp, Sum
from meshkit.compat.horovod._job import SetMembership
from meshkit.compat.horovod.common.exceptions import (
    HorovodErrors,
    MismatchError,
    SplitsError,
    UsageError,
)

# An array of torch or of NumPy. The operators that are used on it mean the same in both.
A = TypeVar("A", bound=Any)
T = TypeVar("T")


class Collective(abc.ABC, Generic[A]):
    """One call on a process set. A subclass adds the few things in which the libraries differ."""

    def __init__(self, membership: SetMembership, kind: str, name: str | None) -> None:
        self.membership = membership
        self.group = membership.group
        self.rank = self.group.rank()
        self.size = self.group.world_size()
        self._key = (kind, name)
        # Horovod pairs calls by name and meshkit by order. As tags, names in another order raise, and never mix.
        self.tag = name or ""
        self._errors = HorovodErrors()
        earlier = membership.named.get(self._key) if name else None
        if earlier and not earlier.done():
            raise UsageError(
                f"the {kind} named {name!r:.200} is still under way. Synchronize that first, or use another name"
            )

    @abc.abstractmethod
    def is_integral(self, array: A) -> bool: ...

    @abc.abstractmethod
    def copy(self, array: A) -> A: ...

    @abc.abstractmethod
    def as_float64(self, array: A) -> A: ...

    @abc.abstractmethod
    def as_int64(self, array: A) -> A: ...

    @abc.abstractmethod
    def concatenate(self, pieces: list[A], like: A) -> A: ...

    @abc.abstractmethod
    def describe(self, array: A) -> Any:
        """Returns what a rank in `join()` needs to make zeros like the array."""

    def under_way(self, future: Future[T]) -> Future[T]:
        """Notes an async call under its name, so that a second one of that name is refused. Returns the future."""
        self.membership.named[self._key] = future
        return future

    # ---- Reductions ----

    def reduce_(self, arrays: list[A], reduction: ScaledOp, keys: Sequence[Any] | None = None) -> list[A]:
        """All-reduces the arrays in place, and returns them.

        `keys` must agree between the ranks, and name the arrays in errors.
        """
        self._all_reduce(arrays, reduction, keys, async_op=False)
        return self.finish_reduce_(arrays, reduction)

    def start_reduce_(self, arrays: list[A], reduction: ScaledOp) -> Future[Any]:
        """Starts `reduce_`. Once the future is done, `finish_reduce_` must follow."""
        return self.under_way(self._all_reduce(arrays, reduction, None, async_op=True))

    def _all_reduce(self, arrays: list[A], reduction: ScaledOp, keys: Sequence[Any] | None, async_op: bool) -> Any:
        op = self._prepare(arrays, reduction)

        def describe() -> tuple[Any, ...]:
            return self.tag, op, keys, list(map(self.describe, arrays))

        with self._errors:
            return internal.all_reduce_with_stand_ins(self.group, keyed(keys, arrays), op, self.tag, describe, async_op)

    def reduce_scatter(self, arrays: list[A], reduction: ScaledOp) -> list[A]:
        if reduction.prescale != 1:
            arrays = [self.copy(array) for array in arrays]
        with self._errors:
            shares = self.group.reduce_scatter(arrays, op=self._prepare(arrays, reduction), tag=self.tag)
        return self.finish_reduce_(shares, reduction)

    def _prepare(self, arrays: list[A], reduction: ScaledOp) -> str:
        """Scales the arrays before their reduction, and returns meshkit's operation for that."""
        self.scale_(arrays, reduction.prescale)
        if self._divides_afterwards(arrays, reduction):
            return "sum"
        if any(map(self.is_integral, arrays)):
            # Horovod's average of integers is an integer, and its plain sum wraps round.
            if reduction.op is Average:
                return internal.TRUNCATED_MEAN
            if reduction == ScaledOp(Sum):
                return internal.WRAPPING_SUM
        return reduction.op.value

    def finish_reduce_(self, arrays: list[A], reduction: ScaledOp) -> list[A]:
        """Scales the arrays after their reduction, and returns them."""
        self.scale_(arrays, reduction.postscale)
        if self._divides_afterwards(arrays, reduction):
            self._divide(arrays)
        return arrays

    def _divides_afterwards(self, arrays: list[A], reduction: ScaledOp) -> bool:
        """Returns whether this is a scaled average of integers, which is summed, scaled, and only then divided."""
        return reduction.op is Average and reduction.postscale != 1 and any(map(self.is_integral, arrays))

    def scale_(self, arrays: list[A], factor: float) -> None:
        if factor == 1:
            return
        for array in arrays:
            if not self.is_integral(array):
                array *= factor
                continue
            with self._errors:
                internal.check_scaling(array, factor)
            # A whole factor is applied exactly, also to numbers that a float would round.
            array[...] = self.as_float64(array) * factor if factor % 1 else self.as_int64(array) * int(factor)

    def _divide(self, arrays: list[A]) -> None:
        for array in arrays:
            if self.is_integral(array):  # towards zero
                array[...] = array // self.size + ((array < 0) & (array % self.size != 0))
            else:
                array /= self.size

    # ---- Moving rows. Each result comes with the number of rows that it has from each rank. ----

    def gather(self, arrays: list[A]) -> list[tuple[A, list[int]]]:
        """Concatenates each array with its counterparts on the other ranks."""
        # One call for each array, since only a bare one can take the NCCL path. The count keeps lists in step.
        count = len(arrays)
        tags = [self.tag] if count == 1 else [f"{self.tag} ({n + 1} of {count})" for n in range(count)]
        with self._errors:
            return [
                self._concatenate_rows(
                    self.group.all_gather(array if array.ndim else array[None], tag=tag), array, "allgather"
                )
                for array, tag in zip(arrays, tags, strict=True)
            ]

    def exchange(self, array: A, splits: Iterable[Any] | None) -> tuple[A, list[int]]:
        """Sends `splits[r]` rows to rank r, and concatenates what arrives."""
        pieces: list[Any] = []
        try:
            start = 0
            for length in _lengths(len(array), splits, self.size):
                pieces.append(array[start : start + length])
                start += length
        except (TypeError, ValueError) as error:
            pieces = [str(error)] * self.size  # splits differ by rank, so the peers cannot know of this by themselves
        with self._errors:
            received = internal.all_to_all_on_device(self.group, pieces, self.tag)
        if at_fault := [rank for rank, piece in enumerate(received) if isinstance(piece, str)]:
            message = f"alltoall failed on rank {at_fault[0]}: {received[at_fault[0]]}"
            raise self._errors.located(SplitsError, message, at_fault)
        return self._concatenate_rows(received, array, "alltoall")

    def _concatenate_rows(self, pieces: list[A], like: A, verb: str) -> tuple[A, list[int]]:
        """Concatenates the ranks' pieces, or raises if their rows differ.

        Every rank has a piece from every rank, if only an empty one, and so all raise alike.
        """
        specs = [f"{piece.dtype} rows of shape {tuple(piece.shape[1:])}" for piece in pieces]
        if odd := [rank for rank, spec in enumerate(specs) if spec != specs[0]]:
            raise self._errors.located(
                MismatchError,
                f"the tensors of {verb} may differ only in the length of their first axis, "
                f"but rank 0 has {specs[0]} and rank {odd[0]} has {specs[odd[0]]}",
                odd,
            )
        return self.concatenate(pieces, like), [len(piece) for piece in pieces]

    def broadcast_(self, arrays: T, root_rank: int) -> T:
        with self._errors:
            return self.group.broadcast_(arrays, root=self.membership.root(root_rank), tag=self.tag)

    def start_broadcast_(self, arrays: T, root_rank: int) -> Future[T]:
        root = self.membership.root(root_rank)
        with self._errors:
            return self.under_way(self.group.broadcast_(arrays, root=root, tag=self.tag, async_op=True))

    def start(self, function: Callable[[], T], inputs: list[A]) -> Future[T]:
        """Has the group's worker call `function`, which may make this call's blocking spec."""
        with self._errors:
            return self.under_way(internal.start(self.group, function, tensors=inputs))


def keyed(keys: Sequence[Any] | None, arrays: list[A]) -> list[A] | dict[Any, A]:
    """Returns the arrays by key, or as they are without keys."""
    return arrays if keys is None else dict(zip(keys, arrays, strict=True))


def _lengths(rows: int, splits: Iterable[Any] | None, size: int) -> list[int]:
    """Returns the number of rows for each rank, or raises ValueError."""
    if splits is None:
        if rows % size:
            raise ValueError(f"{rows} rows do not divide among {size} ranks. Give `splits`")
        return [rows // size] * size
    lengths = [operator.index(length) for length in splits]
    if len(lengths) != size or min(lengths) < 0 or sum(lengths) != rows:
        raise ValueError(f"splits must be {size} lengths that add up to the {rows} rows, not {lengths!r:.100}")
    return lengths
