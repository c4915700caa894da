"""The try that `steps()` is in: the batches that have been shared out in it, and the calls due before its vote."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from meshkit.errors import ConfigError


class Weight(NamedTuple):
    """What a rank's gradient counts for."""

    fraction: float
    # What that rests on. It must be the same on every rank.
    basis: str


class Place(NamedTuple):
    """A rank's place in the job, which all its tries in one view have."""

    rank: int
    size: int
    # Those that the job may take steps with.
    sizes: range
    is_looping: Callable[[], bool]


class Try:
    """At a step's block, or at a task of `step.retry`."""

    is_open = False
    _batches: frozenset[tuple[int, str]] = frozenset()

    def __init__(self, place: Place) -> None:
        global _latest
        self.place, _latest = place, self
        # The calls to be made at its end, by owner.
        self.deferred: dict[Hashable, Callable[[], None]] = {}

    def share(self, length: int, origin: str = "") -> slice:
        """Returns this rank's part of a batch, and takes note of the batch."""
        self._batches |= {(length, origin)}
        return part_of(length, self.place.rank, self.place.size)

    def weight(self) -> Weight | None:
        """Returns this rank's part of the batch, if there is one."""
        lengths = sorted({length for length, _ in self._batches if length})
        if not lengths:
            return None
        # Any size counts, or a script would run well until its first loss.
        if len(lengths) > 1 and any(length % size for size in self.place.sizes for length in lengths):
            raise ConfigError(
                f"this step has shared out batches of {' and '.join(map(str, lengths))} samples, so no one weight is "
                "right for a rank's gradient. Take one share for the step and split that into micro-batches, and "
                "share out anything else behind the last backward pass"
            )
        part = part_of(lengths[0], self.place.rank, self.place.size)
        origins = sorted({origin for _, origin in self._batches if origin})
        return Weight((part.stop - part.start) / lengths[0], ", ".join([f"a batch of {lengths[0]}", *origins]))

    def finish(self) -> None:
        """Makes the deferred calls."""
        while self.deferred:
            self.deferred.pop(next(iter(self.deferred)))()

    def close(self) -> None:
        self.is_open = False
        self.deferred.clear()


_latest: Try | None = None


def part_of(length: int, rank: int, size: int) -> slice:
    """Returns a rank's part, split as `np.array_split` does."""
    each, extra = divmod(length, size)
    first = rank * each + min(rank, extra)
    return slice(first, first + each + (rank < extra))


def latest_try() -> Try | None:
    """Returns the process's latest, even if its loop has ended."""
    return _latest


def current_try() -> Try | None:
    """Returns the latest, while its loop runs."""
    return _latest if _latest and _latest.place.is_looping() else None
