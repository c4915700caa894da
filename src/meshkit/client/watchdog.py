"""Watches over one rank's waits: reports them, warns of them, and aborts those that cannot end. It does no I/O.

- The master hears nothing of a prompt call. A wait is reported after 0.5 s, or at once if its link has ended. In that
  case the peer's port is probed too, and a closed port tells the master that the peer is gone.
- A wait is aborted when `Membership` knows a departure that blocks it (`protocol.blocks`).
- A slow peer is waited for. At `stall_warning`, and each time that the wait doubles, the master is asked who is
  missing, and its answer is printed. A wait that has passed its `timeout` asks once more, and is then aborted.
- TCP sends no keepalives while data is unacknowledged. So a rank that waits to send to another host probes the peer's
  port, and takes the link for ended if that host stays silent for most of `liveness_timeout`.
- Without a master, the rank decides alone: a peer whose link and port are closed has died, and an ended link to any
  other means that one of the two is cut off. A frozen peer then looks like a slow one, and draws only warnings.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from meshkit.client.actions import AbortWait, Action, ProbePeer, SendToMaster, Warn
from meshkit.client.membership import Membership
from meshkit.core.call import VIEW_CHANGE, ViewChange
from meshkit.core.driver import REPORT_AFTER
from meshkit.core.group_state import Wait
from meshkit.protocol import MOST_SEQUENCES, blocks, pack_ranks
from meshkit.settings import DEFAULT_JOIN_TIMEOUT, Settings
from meshkit.text import WarningSchedule, format_duration, printable_lines
from meshkit.transport.link import LinkPath
from meshkit.v1 import master_pb2 as pb

# The seconds between two ticks while there are waits.
TICK = 0.25
# How long a wait that has timed out gives the master to say who is missing.
_ANSWER_TIMEOUT = 1.0
# Without a master, the time in which a leaver's own account of its leaving arrives.
_GOSSIP_TIME = 0.4
# A master that is merely restarting, or whose stream was reset, is back within this time.
_RECONNECT_TIME = 2.0
# The time for the ranks to notice that an embedded master is gone, start another, and meet there.
_MOVING_TIME = 10.0
# A message holds so many waits. Where there are more, they take turns of this length.
_MOST_WAITS = 32
_TURN = 1.5


class _TrackedWait:
    """One wait, with the message that reports it and all that the watchdog has learnt about it."""

    def __init__(self, wait: Wait, stall_warning: float) -> None:
        self.wait = wait
        self.warnings = WarningSchedule(stall_warning)
        self.message = pb.Wait(
            group=wait.group.view.id,
            members=pack_ranks(wait.members),
            sequence=wait.sequence,
            number=wait.number,
            parties=pack_ranks(wait.parties),
            call=str(wait.stuck),
            site=str(wait.stuck.site),
            changes_view=wait.stuck.kind is VIEW_CHANGE,
        )
        if self.message.changes_view:
            self.message.is_confirmed = wait.group.collectives in wait.group.completed
            if isinstance(wait.stuck, ViewChange) and wait.stuck.regrouping is not None:
                self.message.regrouping.CopyFrom(wait.stuck.regrouping)
        self.is_aborted = False
        # Once it has timed out: when that was, and the master's answer to who is missing.
        self.gave_up_at: float | None = None
        self.final_report: pb.StallReport | None = None
        self.reset_probes(wait)

    def reset_probes(self, wait: Wait) -> None:
        # What the last probe of the peer's port found: True if it is open, False if it refused, None for no answer.
        self.peer_alive: bool | None = None
        # When its host last answered a probe, and how many it has not answered since.
        self.answered_at = wait.since
        self.silences = 0
        # Infinite while a probe is under way.
        self.next_probe = -math.inf


class Watchdog:
    """The waits of all of one rank's groups. What it decides goes into `actions`."""

    def __init__(
        self, membership: Membership, settings: Settings, is_local: Callable[[int], bool], actions: list[Action]
    ) -> None:
        self._membership = membership
        self._settings = settings
        self._is_local = is_local
        self._actions = actions
        self._groups: dict[int, list[_TrackedWait]] = {}
        # The peers whose ports are being probed.
        self._probing: set[int] = set()
        # The last report to the current master. None if it has had none, not even that there is no wait.
        self._reported: pb.FromRank | None = None

    @property
    def waits(self) -> list[Wait]:
        return [tracked.wait for tracked in self._all_tracked()]

    def _all_tracked(self) -> list[_TrackedWait]:
        return [tracked for several in self._groups.values() for tracked in several]

    # ---- Events. A tick should follow each. ----

    def set_waits(self, group: int, waits: Sequence[Wait]) -> None:
        """Replaces a group's waits. What is known of those that go on is kept."""

        def identity(wait: Wait) -> object:
            return wait.call, wait.sequence, wait.number, wait.overdue, wait.since

        known = {identity(tracked.wait): tracked for tracked in self._groups.pop(group, ())}
        for wait in waits:
            tracked = known.get(identity(wait)) or _TrackedWait(wait, self._settings.stall_warning)
            if (tracked.wait.peer, tracked.wait.path) != (wait.peer, wait.path):
                tracked.reset_probes(wait)
            tracked.wait = wait
            self._groups.setdefault(group, []).append(tracked)

    def connected(self) -> None:
        """Notes a new stream, on which the waits must be reported again."""
        self._reported = None

    def on_stall_report(self, report: pb.StallReport) -> None:
        several = [tracked for tracked in self._all_tracked() if tracked.wait.sequence == report.sequence]
        if several and not report.final:
            self._actions.append(Warn(printable_lines(report.text)))
        for tracked in several:
            if report.final and tracked.gave_up_at is not None:
                tracked.final_report = report

    def on_probe(self, peer: int, alive: bool | None, now: float) -> None:
        """Takes the outcome of a `ProbePeer`."""
        self._probing.discard(peer)
        for tracked in self._all_tracked():
            if tracked.wait.peer != peer or tracked.next_probe != math.inf:
                continue
            tracked.peer_alive = alive
            if alive is None:
                tracked.silences += 1
            else:
                tracked.silences = 0
                tracked.answered_at = now
            is_routine = tracked.wait.sending and alive
            tracked.next_probe = now + (self._settings.liveness_timeout / 8 if is_routine else TICK)

    def on_accept_trouble(self, cause: str, now: float) -> None:
        """Aborts all lasting waits when this rank cannot accept links, since any may depend on a peer's dial."""
        for tracked in self._all_tracked():
            if not tracked.is_aborted and now >= tracked.wait.since + REPORT_AFTER:
                self._abort_for(tracked, pb.Departure.FAILED, [self._membership.rank], cause)

    def tick(self, now: float, entered: Mapping[int, int] | None) -> None:
        """Probes, aborts, reports and warns, as is due.

        `entered` counts the calls that this rank has made, by sequence. It is given only if the rank can make no more
        until one of its waits ends, and lets the master look for a deadlock.
        """
        everything = self._all_tracked()
        for tracked in everything:
            if not tracked.is_aborted:
                self._probe(tracked, now)
                self._abort_if_hopeless(tracked, now)
        active = [tracked for tracked in everything if not tracked.is_aborted]
        if len(active) < len(everything):  # a call is about to raise, so the rank is not blocked
            entered = None
        reported = self._report(active, now, entered)
        for tracked in active:
            self._warn_or_time_out(tracked, tracked.wait.sequence in reported, now)

    # ---- The parts of a tick ----

    def _probe(self, tracked: _TrackedWait, now: float) -> None:
        """Has the peer's port probed if that is due, and notes in the wait's message whether its link has ended."""
        wait = tracked.wait
        if wait.sending and not self._is_local(wait.peer):
            # While data is unacknowledged TCP sends no keepalives, and takes a quarter of an hour to give up.
            timeout = self._settings.liveness_timeout / 4
            wanted = now >= wait.since + REPORT_AFTER
        else:
            timeout = TICK
            # With neither a link nor a master, nothing else would tell of the peer's death.
            blind = wait.path is LinkPath.UNOPENED and self._membership.disconnected_since is not None
            wanted = (wait.path is LinkPath.CLOSED or blind) and tracked.peer_alive is not False
        if wanted and now >= tracked.next_probe:
            tracked.next_probe = math.inf
            if wait.peer not in self._probing:
                self._probing.add(wait.peer)
                self._actions.append(ProbePeer(wait.peer, timeout))
        tracked.message.ClearField("closed_peer")
        tracked.message.peer_is_gone = wait.path is LinkPath.CLOSED and tracked.peer_alive is False
        if wait.path is LinkPath.CLOSED or self._host_is_silent(tracked, now):
            tracked.message.closed_peer = wait.peer

    def _host_is_silent(self, tracked: _TrackedWait, now: float) -> bool:
        return (
            tracked.wait.sending
            and tracked.silences > 1
            and now >= tracked.answered_at + 0.75 * self._settings.liveness_timeout
        )

    def _abort_if_hopeless(self, tracked: _TrackedWait, now: float) -> None:
        membership = self._membership
        if expelled := membership.expelled:
            self._abort_for(tracked, pb.Departure.DISCONNECTED, expelled.ranks, str(expelled))
            return
        if not tracked.message.changes_view:  # a change of view is how a group gets past departures
            for departure in membership.departures:
                if blocks(departure, tracked.message):
                    self._abort(tracked, departure)
                    return
        # Under steps() a rank that has failed may never make the subgroup in which this one waits.
        notice = membership.failure_notice if tracked.message.group != membership.view.id else None
        if notice:
            self._abort(tracked, notice)
        elif membership.disconnected_since is not None:
            self._abort_without_master(tracked, now, now - membership.disconnected_since)

    def _abort_without_master(self, tracked: _TrackedWait, now: float, away: float) -> None:
        """Aborts a wait that is hopeless by this rank's own knowledge. It has had no master for `away` seconds."""
        wait, membership = tracked.wait, self._membership
        waited = now - wait.since
        reason = membership.outage_reason
        if membership.master_can_move:
            reason += ". Another host takes its place only if more than half of the ranks can reach that"
        # From another host, a refusal may be a firewall's, unless there was a link until now.
        has_died = tracked.peer_alive is False and (wait.path is LinkPath.CLOSED or self._is_local(wait.peer))
        if has_died:
            if waited >= _GOSSIP_TIME:
                cause = "is gone: its process has ended, and the master is not there to say why"
                self._abort_for(tracked, pb.Departure.DIED, [wait.peer], cause)
        elif tracked.message.HasField("closed_peer"):
            if min(waited, away) >= _RECONNECT_TIME or self._host_is_silent(tracked, now):
                own, peer = wait.group.name([membership.rank]), wait.group.name([wait.peer])
                cause = f"{own} has lost both the master and {peer}, so one of the two ranks is cut off: {reason}"
                self._abort_for(tracked, pb.Departure.DISCONNECTED, [membership.rank, wait.peer], cause)
        elif min(waited, away) >= self._patience_for_master(tracked):
            cause = f"it needs the master, which has been lost for {format_duration(away)}: {reason}"
            self._abort_for(tracked, pb.Departure.DISCONNECTED, [], cause)

    def _patience_for_master(self, tracked: _TrackedWait) -> float:
        """Returns how long a wait may go on without a master. That is for ever if it does not need one."""
        wait, membership = tracked.wait, self._membership
        is_unreachable = tracked.silences > 0 or tracked.peer_alive is False
        needs_master = wait.path is LinkPath.RELAYED or (wait.path is LinkPath.UNOPENED and is_unreachable)
        patience = self._settings.liveness_timeout
        if membership.master_is_embedded:
            patience += _MOVING_TIME
        if membership.master_can_move:
            needs_master = needs_master or membership.is_in_step  # the others may be frozen
        elif tracked.message.HasField("regrouping"):
            if not tracked.message.regrouping.failed:
                return math.inf  # nothing is amiss, and it has a deadline of its own
            if membership.lease:
                patience = self._settings.join_timeout or DEFAULT_JOIN_TIMEOUT  # as for the lease itself
        return patience if needs_master else math.inf

    def _report(self, active: list[_TrackedWait], now: float, entered: Mapping[int, int] | None) -> set[int]:
        """Tells the master what has changed. Returns the sequences in which it knows this rank to wait."""
        if self._membership.disconnected_since is not None:
            return set()
        chosen = _choose_for_report(active, now)
        report = pb.FromRank(wait=chosen[0].message) if chosen else pb.FromRank(resumed=pb.Nothing())
        for tracked in chosen[1:]:
            report.wait.others.append(tracked.message)
        covers_all = len(chosen) == len({tracked.wait.sequence for tracked in active})
        # Under steps() it is the failure notice that frees those who wait for a rank which asks for the next view.
        is_regrouping = any(tracked.message.HasField("regrouping") for tracked in chosen)
        if chosen and covers_all and not is_regrouping and entered is not None and len(entered) <= MOST_SEQUENCES:
            report.wait.blocks_rank = True
            report.wait.entered.update(entered)
        if report != self._reported:
            self._reported = report
            # The ages go into a copy, or no report would equal the last.
            timed = pb.FromRank()
            timed.CopyFrom(report)
            for tracked, message in zip(chosen, [timed.wait, *timed.wait.others], strict=False):
                message.seconds = now - tracked.wait.since
            self._actions.append(SendToMaster(timed))
        return {tracked.wait.sequence for tracked in chosen}

    def _warn_or_time_out(self, tracked: _TrackedWait, is_reported: bool, now: float) -> None:
        wait = tracked.wait
        away = self._membership.disconnected_since is not None
        if wait.overdue:
            if tracked.gave_up_at is None:
                tracked.gave_up_at = now
                self._ask_who_is_missing(wait, final=True)
            if away or tracked.final_report or now > tracked.gave_up_at + _ANSWER_TIMEOUT:
                report = tracked.final_report or pb.StallReport(text=self._describe_without_master(tracked, now))
                limit = "join_timeout" if tracked.message.HasField("regrouping") else "timeout"
                cause = f"the {limit} of {wait.call.timeout:g} s has passed. {report.text}"
                self._abort_for(tracked, pb.Departure.TIMED_OUT, report.missing, cause)
        elif (away or is_reported) and tracked.warnings.is_due(now - wait.since):
            if away:
                self._actions.append(Warn(self._describe_without_master(tracked, now)))
            else:
                self._ask_who_is_missing(wait, final=False)

    def _ask_who_is_missing(self, wait: Wait, final: bool) -> None:
        self._actions.append(SendToMaster(pb.FromRank(stall_query=pb.StallQuery(final=final, sequence=wait.sequence))))

    def _describe_without_master(self, tracked: _TrackedWait, now: float) -> str:
        wait, membership = tracked.wait, self._membership
        if tracked.message.changes_view:
            awaited = "for the job to regroup"
        else:
            purpose = "to send to" if wait.sending else "for data from"
            awaited = f"{purpose} {wait.group.name([wait.peer])}, which may itself be waiting"
        text = (
            f"rank {membership.rank} waited {format_duration(now - wait.since)} in {tracked.message.call} at "
            f"{tracked.message.site} {awaited}. The master cannot say who is missing"
        )
        return text if membership.disconnected_since is None else f"{text}: {membership.outage_reason}"

    def _abort_for(self, tracked: _TrackedWait, kind: pb.Departure.Kind, blamed: Sequence[int], cause: str) -> None:
        """Aborts a wait for a cause that this rank has found itself."""
        self._abort(tracked, pb.Departure(rank=self._membership.rank, kind=kind, blamed=blamed, cause=cause))

    def _abort(self, tracked: _TrackedWait, departure: pb.Departure) -> None:
        tracked.is_aborted = True
        self._actions.append(AbortWait(tracked.wait, departure))


def _choose_for_report(active: list[_TrackedWait], now: float) -> list[_TrackedWait]:
    """Returns the waits that are old or urgent enough, one for each sequence, and no more than fit a message."""
    by_sequence: dict[int, _TrackedWait] = {}
    for tracked in sorted(active, key=lambda tracked: not tracked.wait.overdue):
        is_urgent = tracked.wait.overdue or tracked.message.HasField("closed_peer") or tracked.message.changes_view
        if is_urgent or now >= tracked.wait.since + REPORT_AFTER:
            by_sequence.setdefault(tracked.wait.sequence, tracked)
    chosen = list(by_sequence.values())
    if len(chosen) <= _MOST_WAITS:
        return chosen
    first = 0 if chosen[0].wait.overdue else int(now / _TURN) * _MOST_WAITS % len(chosen)
    return (chosen[first:] + chosen)[:_MOST_WAITS]
