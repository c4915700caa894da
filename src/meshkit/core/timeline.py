"""When each of a group's calls began and ended, for `meshkit trace`."""

from __future__ import annotations

import collections
import time

from meshkit.core.call import Call
from meshkit.protocol import MOST_TRACED_CALLS


class Timeline:
    """The thread that has the group's turn adds to it. Another takes from `completed`, and reads `under_way`."""

    def __init__(self) -> None:
        self.began_at = time.monotonic()
        self.under_way: dict[Call, float] = {}
        # Verb, tag, number, start and end. A Call itself is used again.
        self.completed: collections.deque[tuple[str, str, int, float, float]] = collections.deque()

    def open(self, call: Call) -> None:
        self.under_way[call] = time.monotonic()

    def complete(self, call: Call) -> None:
        start = self.under_way.pop(call, self.began_at)
        if len(self.completed) < MOST_TRACED_CALLS:  # calls can be made faster than they are taken
            self.completed.append((call.verb, call.tag, call.number, start, time.monotonic()))
