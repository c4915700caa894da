"""A rank's lease from its master, without which it commits no step. It does no I/O.

The lease counts from the moment that the rank asked, and on the master from the moment that it answered. So it always
runs out here first. `master/names.py` has the rules that rest on that.
"""

from __future__ import annotations

import functools
import math
import time

from meshkit.v1 import master_pb2 as pb

# A lease is renewed after this share of its length, and counts as short once no more than this is left.
_RENEWAL_SHARE = 0.25
_RETRY_INTERVAL = 0.25


# The time for leases. Where the system allows, it also runs while the machine is suspended.
lease_clock = functools.partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Lease:
    """The last lease that a rank was granted. The client's thread writes it, and the script's thread reads it."""

    def __init__(self) -> None:
        # When it was asked for, when it gets short, and when it runs out.
        self._asked_at = self._short_at = self._ends_at = -math.inf
        # Why the master has denied the last request, if it has.
        self.denial = ""

    def on_answer(self, answer: pb.Lease) -> None:
        self.denial = answer.reason
        if answer.seconds:
            self._ends_at = answer.asked_at + answer.seconds
            self._asked_at = answer.asked_at
            self._short_at = self._ends_at - _RENEWAL_SHARE * answer.seconds

    def seconds_left(self, now: float) -> float:
        """Returns the time left: negative once the lease has run out, and minus infinity if there never was one."""
        return self._ends_at - now

    def is_short(self, now: float) -> bool:
        """Whether renewals have failed for so long that the lease may run out during a vote."""
        return now >= self._short_at

    def allows_commit(self, now: float, renewed_since: float = -math.inf) -> bool:
        """Whether the lease is running, and was asked for no earlier than `renewed_since`."""
        return now < self._ends_at and self._asked_at >= renewed_since

    def renewal_interval(self, now: float) -> float:
        """Returns the seconds until the next request."""
        return _RETRY_INTERVAL if self.is_short(now) else self._ends_at - self._short_at
