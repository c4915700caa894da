"""A dict of bounded size, so that a master does not grow with the jobs that it has served."""

from __future__ import annotations

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

_MOST_ENTRIES = 4096


class BoundedDict(dict[K, V]):
    """A dict that keeps only its newest entries, if they are set with `remember`."""

    def remember(self, key: K, value: V) -> None:
        """Sets an entry, and forgets the oldest if there are too many."""
        self.pop(key, None)
        self[key] = value
        if len(self) > _MOST_ENTRIES:
            del self[next(iter(self))]
