"""The record of one try under `steps()`: the batches that were shared out in it, and the calls due before its vote.

A *try* is one execution of a step's block, or of a task of `step.retry`. The torch adapters find the current one here.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from meshkit.errors import ConfigError


class Weight(NamedTuple):
    """The weight of a rank's gradient in the mean over all ranks."""

    fraction: float
    # Describes the batch that the fraction was computed from. It must be the same on every rank.
    basis: str


class Sharding(NamedTuple):
    """A rank's number and the job's size, by which batches are split. All tries in one view have the same."""

    rank: int
    size: int
    # The sizes at which the job may take steps.
    sizes: range
    is_looping: Callable[[], bool]
    # Returns whether the state surely has none of some tensors.
    is_left_out: Callable[[Iterable[Any]], bool] = lambda _: False


class Try:
    """One try. Making it makes it the process's latest."""

    def __init__(self, sharding: Sharding) -> None:
        global _latest
        self.sharding = sharding
        self.is_open = False
        # The calls to be made at the try's end, by owner.
        self.deferred: dict[Hashable, Callable[[], None]] = {}
        # The length and the origin of each batch that has been shared out.
        self._batches: set[tuple[int, str]] = set()
        _latest = self  # last, since a backward pass may read it on another thread

    def share(self, length: int, origin: str = "") -> slice:
        """Returns this rank's part of a batch, and records the batch."""
        self._batches.add((length, origin))
        return part_of(length, self.sharding.rank, self.sharding.size)

    def weight(self) -> Weight | None:
        """Returns the weight of this rank's part of the batch, or None if no batch has been shared out."""
        batches = self._batches.copy()
        lengths = sorted({length for length, _ in batches if length})
        if not lengths:
            return None
        # Every possible size counts, or a script would run well until its first loss.
        if len(lengths) > 1 and any(length % size for size in self.sharding.sizes for length in lengths):
            raise ConfigError(
                f"this step has shared out batches of {' and '.join(map(str, lengths))} samples, so no one weight is "
                "right for a rank's gradient at every size that the job may have. Take one share for the step and "
                "split that into micro-batches, and share out anything else after the last backward pass. For two "
                "loaders, pass the same batch_size and drop_last=True"
            )
        part = part_of(lengths[0], self.sharding.rank, self.sharding.size)
        origins = sorted({origin for _, origin in batches if origin})
        return Weight((part.stop - part.start) / lengths[0], ", ".join([f"a batch of {lengths[0]}", *origins]))

    def finish(self) -> None:
        """Makes the deferred calls, oldest first."""
        while self.deferred:
            owner = next(iter(self.deferred))
            self.deferred.pop(owner)()

    def close(self) -> None:
        self.is_open = False
        self.deferred.clear()


_latest: Try | None = None


def part_of(length: int, rank: int, size: int) -> slice:
    """Returns a rank's part of so many items, split as `np.array_split` does."""
    each, extra = divmod(length, size)
    return slice(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


def latest_try() -> Try | None:
    """Returns the process's latest try, even if its loop has ended."""
    return _latest


def current_try() -> Try | None:
    """Returns the latest try while its loop runs, and None otherwise."""
    return _latest if _latest and _latest.sharding.is_looping() else None
