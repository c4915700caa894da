"""Holds back a step's commit until the rank has a lease, and says why."""

from __future__ import annotations

import time
from collections.abc import Callable

from meshkit.client.lease import lease_clock
from meshkit.client.membership import Membership
from meshkit.errors import MeshError, PeerLostError
from meshkit.settings import DEFAULT_JOIN_TIMEOUT, Settings
from meshkit.text import format_duration, printable, warn

_FIRST_LOOK, _LONGEST_LOOK = 0.001, 0.05
# A shorter pause is a renewal that is on its way.
_FIRST_WARNING = 2.0


def pause(membership: Membership, settings: Settings, started: float, ending: Callable[[], MeshError | None]) -> None:
    """Waits for a lease that was asked for at `started` or later. `ending` gives why the rank has left, if it has."""
    lease = membership.lease
    assert lease is not None
    sleep, warn_after, has_warned = _FIRST_LOOK, min(_FIRST_WARNING, settings.stall_warning), False
    while not lease.allows_commit(now := lease_clock(), renewed_since=started):
        if expelled := membership.expelled:
            raise PeerLostError(str(expelled), expelled.ranks)
        if reason_to_end := ending():
            raise MeshError(str(reason_to_end))
        cause = (
            membership.outage_reason
            if membership.disconnected_since
            else lease.denial or "the master has not answered yet"
        )
        heading = f"rank {membership.rank} has paused for {format_duration(now - started)}"
        reason = f"it commits steps only under a lease from its master, and gets none: {printable(cause)}"
        if now - started >= (settings.join_timeout or DEFAULT_JOIN_TIMEOUT):
            raise PeerLostError(f"{heading}, and gives up (join_timeout), since {reason}")
        if now - started >= warn_after:
            warn(f"{heading}, since {reason}")
            warn_after, has_warned = max(2 * warn_after, settings.stall_warning), True
        time.sleep(sleep)
        sleep = min(2 * sleep, _LONGEST_LOOK)
    if has_warned:
        warn(f"rank {membership.rank} has a lease again, and goes on")
