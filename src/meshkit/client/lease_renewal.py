"""Renews a rank's lease in the background, and holds back a step's commit while there is none."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from meshkit.client.event_loop import EventLoop
from meshkit.client.lease import lease_clock
from meshkit.client.membership import Membership
from meshkit.errors import MeshError, PeerLostError
from meshkit.settings import DEFAULT_JOIN_TIMEOUT, Settings
from meshkit.text import WarningSchedule, format_duration, printable, warn
from meshkit.v1 import master_pb2 as pb

_FIRST_POLL = 0.001
_LONGEST_POLL = 0.05
# A shorter pause is a renewal that is on its way.
_FIRST_WARNING = 2.0


class LeaseRenewer:
    """The timer for `Membership.lease`. It runs on the client's event loop, except for `await_lease`."""

    def __init__(self, loop: EventLoop, membership: Membership, carry_out_actions: Callable[[], None]) -> None:
        self._loop = loop
        self._membership = membership
        self._carry_out_actions = carry_out_actions
        self._timer: asyncio.TimerHandle | None = None

    def renew(self) -> None:
        """Asks for a lease now, if the rank needs one."""
        self._membership.ask_for_lease(lease_clock())
        self._carry_out_actions()
        self._schedule()

    def on_answer(self, answer: pb.Lease) -> None:
        if self._membership.lease:
            self._membership.lease.on_answer(answer)
            self._schedule()

    def await_lease(self, must_renew: bool, settings: Settings, end_reason: Callable[[], MeshError | None]) -> None:
        """Blocks the script's thread until the rank has a lease. `end_reason` gives why it has left, if it has."""
        membership, lease = self._membership, self._membership.lease
        assert lease is not None
        started = lease_clock()
        if lease.allows_commit(started) and not must_renew:
            return
        self._loop.post(self.renew)
        warnings = WarningSchedule(settings.stall_warning, first=_FIRST_WARNING)
        has_warned = False
        poll = _FIRST_POLL
        while not lease.allows_commit(lease_clock(), renewed_since=started):
            if expelled := membership.expelled:
                raise PeerLostError(str(expelled), expelled.ranks)
            if ended := end_reason():
                raise MeshError(str(ended))
            waited = lease_clock() - started
            heading = f"rank {membership.rank} has paused for {format_duration(waited)}"
            cause = membership.outage_reason if membership.disconnected_since else lease.denial
            reason = "it commits steps only under a lease from its master, and gets none: "
            reason += printable(cause or "the master has not answered yet")
            if waited >= (settings.join_timeout or DEFAULT_JOIN_TIMEOUT):
                raise PeerLostError(f"{heading}, and gives up (join_timeout), since {reason}")
            if warnings.is_due(waited):
                warn(f"{heading}, since {reason}")
                has_warned = True
            time.sleep(poll)
            poll = min(2 * poll, _LONGEST_POLL)
        if has_warned:
            warn(f"rank {membership.rank} has a lease again, and goes on")

    def _schedule(self) -> None:
        if self._timer:
            self._timer.cancel()
        lease = self._membership.lease
        if lease and self._membership.has_looped:
            self._timer = self._loop.call_later(lease.renewal_interval(lease_clock()), self.renew)
