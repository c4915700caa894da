"""Watches over a rank's waits: reports them, warns of them, and ends those that cannot succeed. It does no I/O."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from meshkit.client.actions import AbortWait, Action, ProbePeer, SendToMaster, Warn
from meshkit.client.membership import Membership
from meshkit.core.call import VIEW_CHANGE
from meshkit.core.driver import REPORT_AFTER
from meshkit.core.group_state import Wait
from meshkit.protocol import MOST_SEQUENCES, blocks, pack_ranks
from meshkit.settings import DEFAULT_JOIN_TIMEOUT, Settings
from meshkit.text import format_duration, printable_lines
from meshkit.transport.link import LinkPath
from meshkit.v1 import master_pb2 as pb

TICK = 0.25
_ANSWER_TIMEOUT = 1.0
# Without a master, the time in which a leaver's own account of its leaving arrives.
_GOSSIP_TIME = 0.4
_RECONNECT_TIME = 2.0
# For the ranks to notice that an embedded master is gone, start another, and meet there.
_MOVING_TIME = 10.0
# A message holds so many waits. Where there are more, they take turns of this length.
_MOST_WAITS, _TURN = 32, 1.5


class _TrackedWait:
    """What is known of one wait."""

    def __init__(self, wait: Wait, warn_after: float) -> None:
        self.wait, self.warn_after = wait, warn_after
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
            if wait.stuck.regrouping is not None:
                self.message.regrouping.CopyFrom(wait.stuck.regrouping)
        self.is_aborted = False
        self.gave_up_at: float | None = None
        self.final_report: pb.StallReport | None = None
        self.aim_at(wait)

    def aim_at(self, wait: Wait) -> None:
        # What probes of the peer's port have found; when its host last answered one, and how many it has not since.
        self.peer_alive: bool | None = None
        self.answered_at, self.silences = wait.since, 0
        self.next_probe = -math.inf


class Watchdog:
    def __init__(
        self, membership: Membership, settings: Settings, is_local: Callable[[int], bool], actions: list[Action]
    ) -> None:
        self._membership, self._settings, self._is_local, self._actions = membership, settings, is_local, actions
        self._groups: dict[int, list[_TrackedWait]] = {}
        self._probing: set[int] = set()
        # What the master at hand has been told. None if that is nothing, not even that there is no wait.
        self._reported: pb.FromRank | None = None

    @property
    def waits(self) -> list[Wait]:
        return [tracked.wait for tracked in self._all_tracked()]

    def _all_tracked(self) -> list[_TrackedWait]:
        return [tracked for several in self._groups.values() for tracked in several]

    # ---- Events. A tick should follow each. ----

    def set_waits(self, group: int, waits: Sequence[Wait]) -> None:
        def identity(wait: Wait) -> object:
            return wait.call, wait.sequence, wait.number, wait.overdue, wait.since

        known = {identity(tracked.wait): tracked for tracked in self._groups.pop(group, ())}
        for wait in waits:
            tracked = known.get(identity(wait)) or _TrackedWait(wait, self._settings.stall_warning)
            if (tracked.wait.peer, tracked.wait.path) != (wait.peer, wait.path):
                tracked.aim_at(wait)
            tracked.wait = wait
            self._groups.setdefault(group, []).append(tracked)

    def connected(self) -> None:
        self._reported = None

    def on_stall_report(self, report: pb.StallReport) -> None:
        several = [tracked for tracked in self._all_tracked() if tracked.wait.sequence == report.sequence]
        if several and not report.final:
            self._actions.append(Warn(printable_lines(report.text)))
        for tracked in several:
            if report.final and tracked.gave_up_at is not None:
                tracked.final_report = report

    def on_probe(self, peer: int, alive: bool | None, now: float) -> None:
        self._probing.discard(peer)
        for tracked in self._all_tracked():
            if tracked.wait.peer == peer and tracked.next_probe == math.inf:
                tracked.peer_alive, tracked.silences = alive, tracked.silences + 1 if alive is None else 0
                tracked.answered_at = tracked.answered_at if alive is None else now
                tracked.next_probe = now + (
                    self._settings.liveness_timeout / 8 if tracked.wait.sending and alive else TICK
                )

    def on_accept_trouble(self, cause: str, now: float) -> None:
        """Some peer is stuck in a dial, and no wait can be known not to depend on it."""
        for tracked in self._all_tracked():
            if not tracked.is_aborted and now >= tracked.wait.since + REPORT_AFTER:
                self._end(tracked, pb.Departure.FAILED, [self._membership.rank], cause)

    def tick(self, now: float, entered: Mapping[int, int] | None) -> None:
        """`entered` counts the calls that this rank has made, if it can make no more until one of its waits ends."""
        for tracked in self._all_tracked():
            if not tracked.is_aborted:
                self._probe(tracked, now)
                self._judge(tracked, now)
        undecided = [tracked for tracked in self._all_tracked() if not tracked.is_aborted]
        reported = self._report(undecided, now, entered if len(undecided) == len(self._all_tracked()) else None)
        for tracked in undecided:
            self._warn_or_time_out(tracked, tracked.wait.sequence in reported, now)

    # ---- The parts of a tick ----

    def _probe(self, tracked: _TrackedWait, now: float) -> None:
        wait, timeout = tracked.wait, TICK
        if wait.sending and not self._is_local(wait.peer):
            # While data is unacknowledged TCP sends no keepalives, and takes a quarter of an hour to give up.
            wanted, timeout = now >= wait.since + REPORT_AFTER, self._settings.liveness_timeout / 4
        else:
            blind = wait.path is LinkPath.UNOPENED and self._membership.disconnected_since is not None
            wanted = (wait.path is LinkPath.CLOSED or blind) and tracked.peer_alive is not False
        if wanted and now >= tracked.next_probe:
            tracked.next_probe = math.inf
            if wait.peer not in self._probing:
                self._probing.add(wait.peer)
                self._actions.append(ProbePeer(wait.peer, timeout))
        tracked.message.ClearField("closed")
        tracked.message.gone = wait.path is LinkPath.CLOSED and tracked.peer_alive is False
        if wait.path is LinkPath.CLOSED or self._host_is_silent(tracked, now):
            tracked.message.closed = wait.peer

    def _host_is_silent(self, tracked: _TrackedWait, now: float) -> bool:
        return (
            tracked.wait.sending
            and tracked.silences > 1
            and now >= tracked.answered_at + 0.75 * self._settings.liveness_timeout
        )

    def _judge(self, tracked: _TrackedWait, now: float) -> None:
        membership = self._membership
        if expelled := membership.expelled:
            self._end(tracked, pb.Departure.DISCONNECTED, expelled.ranks, str(expelled))
            return
        for departure in () if tracked.message.changes_view else membership.departures:
            if blocks(departure, tracked.message):
                self._abort(tracked, departure)
                return
        if tracked.message.group != membership.view.id and (alarm := membership.failure_notice):
            self._abort(tracked, alarm)
        elif membership.disconnected_since is not None:
            self._judge_without_master(tracked, now, now - membership.disconnected_since)

    def _judge_without_master(self, tracked: _TrackedWait, now: float, away: float) -> None:
        wait, trouble = tracked.wait, self._membership.outage_reason
        seconds, own, name = now - wait.since, self._membership.rank, wait.group.name
        is_unreachable = tracked.silences or tracked.peer_alive is False
        needs_master = wait.path is LinkPath.RELAYED or (wait.path is LinkPath.UNOPENED and is_unreachable)
        patience = self._settings.liveness_timeout + _MOVING_TIME * self._membership.master_is_embedded
        if self._membership.master_can_move:
            trouble += ". Another host takes its place only if more than half of the ranks can reach that"
            needs_master |= self._membership.is_in_step and seconds >= patience  # the others may be frozen
        elif tracked.message.HasField("regrouping") and not tracked.message.regrouping.failed:
            needs_master = False  # nothing is amiss, and it has a deadline
        elif tracked.message.HasField("regrouping") and self._membership.lease:
            patience = self._settings.join_timeout or DEFAULT_JOIN_TIMEOUT  # as for the lease itself
        # From another host, a refusal may be a firewall's, unless there was a link until now.
        if tracked.peer_alive is False and (wait.path is LinkPath.CLOSED or self._is_local(wait.peer)):
            if seconds >= _GOSSIP_TIME:
                cause = "is gone: its process has ended, and the master is not there to say why"
                self._end(tracked, pb.Departure.DIED, [wait.peer], cause)
        elif tracked.message.HasField("closed"):
            if min(seconds, away) >= _RECONNECT_TIME or self._host_is_silent(tracked, now):
                cause = f"{name([own])} has lost both the master and {name([wait.peer])}"
                cause += f", so one of the two ranks is cut off: {trouble}"
                self._end(tracked, pb.Departure.DISCONNECTED, [own, wait.peer], cause)
        elif needs_master and min(seconds, away) >= patience:  # it may be back, and not yet found
            cause = f"it needs the master, which has been lost for {format_duration(away)}: {trouble}"
            self._end(tracked, pb.Departure.DISCONNECTED, [], cause)

    def _report(self, several: list[_TrackedWait], now: float, entered: Mapping[int, int] | None) -> set[int]:
        """Tells the master what has changed. Returns the sequences in which it knows this rank to wait."""
        if self._membership.disconnected_since is not None:
            return set()
        ripe: dict[int, _TrackedWait] = {}
        for tracked in sorted(several, key=lambda tracked: not tracked.wait.overdue):
            is_urgent = tracked.wait.overdue or tracked.message.HasField("closed") or tracked.message.changes_view
            if is_urgent or now >= tracked.wait.since + REPORT_AFTER:
                ripe.setdefault(tracked.wait.sequence, tracked)
        chosen = list(ripe.values())
        if len(chosen) > _MOST_WAITS:
            first = 0 if chosen[0].wait.overdue else int(now / _TURN) * _MOST_WAITS % len(chosen)
            chosen = (chosen[first:] + chosen)[:_MOST_WAITS]
        report = pb.FromRank(wait=chosen[0].message) if chosen else pb.FromRank(resumed=pb.Nothing())
        for tracked in chosen[1:]:
            report.wait.others.append(tracked.message)
        covers_all = len(chosen) == len({tracked.wait.sequence for tracked in several})
        # Under steps() it is the alarm that frees those who wait for a rank which asks for the next view.
        covers_all &= not any(tracked.message.HasField("regrouping") for tracked in chosen)
        if chosen and covers_all and entered is not None and len(entered) <= MOST_SEQUENCES:
            report.wait.blocks_rank = True
            report.wait.entered.update(entered)
        if report != self._reported:
            self._reported, timed = report, pb.FromRank()
            timed.CopyFrom(report)
            for tracked, message in zip(chosen, [timed.wait, *timed.wait.others], strict=False):
                message.seconds = now - tracked.wait.since
            self._actions.append(SendToMaster(timed))
        return {tracked.wait.sequence for tracked in chosen}

    def _warn_or_time_out(self, tracked: _TrackedWait, is_reported: bool, now: float) -> None:
        wait, away = tracked.wait, self._membership.disconnected_since is not None
        if wait.overdue:
            if tracked.gave_up_at is None:
                tracked.gave_up_at = now
                self._ask(wait, final=True)
            if away or tracked.final_report or now > tracked.gave_up_at + _ANSWER_TIMEOUT:
                report = tracked.final_report or pb.StallReport(text=self._unaided(tracked, now))
                limit = "join_timeout" if tracked.message.HasField("regrouping") else "timeout"
                cause = f"the {limit} of {wait.call.timeout:g} s has passed. {report.text}"
                self._end(tracked, pb.Departure.TIMED_OUT, report.missing, cause)
        elif now >= wait.since + tracked.warn_after and (away or is_reported):
            tracked.warn_after = 2 * (now - wait.since)
            if away:
                self._actions.append(Warn(self._unaided(tracked, now)))
            else:
                self._ask(wait, final=False)

    def _ask(self, wait: Wait, final: bool) -> None:
        self._actions.append(SendToMaster(pb.FromRank(stall_query=pb.StallQuery(final=final, sequence=wait.sequence))))

    def _unaided(self, tracked: _TrackedWait, now: float) -> str:
        wait, membership = tracked.wait, self._membership
        purpose = "to send to" if wait.sending else "for data from"
        awaited = f"{purpose} {wait.group.name([wait.peer])}, which may itself be waiting"
        return (
            f"rank {membership.rank} waited {format_duration(now - wait.since)} in {tracked.message.call} at "
            f"{tracked.message.site} {'for the job to regroup' if tracked.message.changes_view else awaited}. "
            "The master cannot say who is missing"
            + ("" if membership.disconnected_since is None else f": {membership.outage_reason}")
        )

    def _end(self, tracked: _TrackedWait, kind: pb.Departure.Kind, blamed: Sequence[int], cause: str) -> None:
        self._abort(tracked, pb.Departure(rank=self._membership.rank, kind=kind, blamed=blamed, cause=cause))

    def _abort(self, tracked: _TrackedWait, departure: pb.Departure) -> None:
        tracked.is_aborted = True
        self._actions.append(AbortWait(tracked.wait, departure))
