"""A rank's lease from its master, without which it commits no step. It does no I/O.

The lease counts from the moment that the rank asked, and on the master from the moment that it answered. So it always
runs out here first. `master/names.py` has the rules that rest on that.
"""

from __future__ import annotations

import math
import time

from meshkit.v1 import master_pb2 as pb

# A lease is renewed after this share of its length, and counts as short once no more than this is left.
_SHARE = 0.25
_RETRY = 0.25


def lease_clock() -> float:
    """The time for leases. Where the system allows, it also runs while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Lease:
    """The client's thread writes it, and the script's thread reads it."""

    def __init__(self) -> None:
        # The last that was granted.
        self._grant = pb.Lease(asked_at=-math.inf)
        # Why the master has denied the last request, if it has.
        self.denial = ""

    def on_answer(self, answer: pb.Lease) -> None:
        self.denial = answer.reason
        if answer.seconds:
            self._grant = answer

    def seconds_left(self, now: float) -> float:
        """Negative once it has run out, and minus infinity if there has never been one."""
        grant = self._grant
        return grant.asked_at + grant.seconds - now

    def is_short(self, now: float) -> bool:
        """Whether renewals have failed for so long that the lease may run out during a vote."""
        return self.seconds_left(now) <= _SHARE * self._grant.seconds

    def allows_commit(self, now: float, renewed_since: float = -math.inf) -> bool:
        return self.seconds_left(now) > 0 and self._grant.asked_at >= renewed_since

    def renewal_interval(self, now: float) -> float:
        return _RETRY if self.is_short(now) else _SHARE * self._grant.seconds
