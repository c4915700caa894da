"""Watches over a rank's waits: reports them, warns of them, and ends those that cannot succeed. It does no I/O."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from meshkit.client.effects import Effect, ProbePeer, Tell, Verdict, Warn
from meshkit.client.membership import Membership
from meshkit.core.call import VIEW_CHANGE
from meshkit.core.state import Wait
from meshkit.core.watching import REPORT_AFTER
from meshkit.protocol import MOST_SEQUENCES, pack_ranks, strands
from meshkit.settings import Settings
from meshkit.text import format_duration, printable_lines
from meshkit.transport.link import Path
from meshkit.v1 import master_pb2 as pb

TICK = 0.25
_ANSWER_TIMEOUT = 1.0
# Without a master, the time in which a leaver's own account of its leaving arrives.
_GOSSIP_TIME = 0.4
_RECONNECT_TIME = 2.0
# A message holds so many waits, and under protocol 1 just one. Where there are more, they take turns of this length.
_MOST_WAITS, _TURN = 32, 1.5


class _Watch:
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
        self.is_judged = False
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
        self, membership: Membership, settings: Settings, is_local: Callable[[int], bool], effects: list[Effect]
    ) -> None:
        self._membership, self._settings, self._is_local, self._effects = membership, settings, is_local, effects
        self._groups: dict[int, list[_Watch]] = {}
        self._probing: set[int] = set()
        # What the master at hand has been told. None if that is nothing, not even that there is no wait.
        self._reported: pb.FromRank | None = None

    @property
    def waits(self) -> list[Wait]:
        return [watch.wait for watch in self._watches()]

    def _watches(self) -> list[_Watch]:
        return [watch for watches in self._groups.values() for watch in watches]

    # ---- Events. A tick should follow each. ----

    def set_waits(self, group: int, waits: Sequence[Wait]) -> None:
        def identity(wait: Wait) -> object:
            return wait.call, wait.sequence, wait.number, wait.overdue, wait.since

        known = {identity(watch.wait): watch for watch in self._groups.pop(group, ())}
        for wait in waits:
            watch = known.get(identity(wait)) or _Watch(wait, self._settings.stall_warning)
            if (watch.wait.peer, watch.wait.path) != (wait.peer, wait.path):
                watch.aim_at(wait)
            watch.wait = wait
            self._groups.setdefault(group, []).append(watch)

    def connected(self) -> None:
        self._reported = None

    def on_stall_report(self, report: pb.StallReport) -> None:
        sequence = report.sequence or (self._reported.wait.sequence if self._reported else 0)
        watches = [watch for watch in self._watches() if watch.wait.sequence == sequence]
        if watches and not report.final:
            self._effects.append(Warn(printable_lines(report.text)))
        for watch in watches:
            if report.final and watch.gave_up_at is not None:
                watch.final_report = report

    def on_probe(self, peer: int, alive: bool | None, now: float) -> None:
        self._probing.discard(peer)
        for watch in self._watches():
            if watch.wait.peer == peer and watch.next_probe == math.inf:
                watch.peer_alive, watch.silences = alive, watch.silences + 1 if alive is None else 0
                watch.answered_at = watch.answered_at if alive is None else now
                watch.next_probe = now + (self._settings.liveness_timeout / 8 if watch.wait.sending and alive else TICK)

    def tick(self, now: float, entered: Mapping[int, int] | None) -> None:
        """`entered` counts the calls that this rank has made, if it can make no more until one of its waits ends."""
        for watch in self._watches():
            if not watch.is_judged:
                self._probe(watch, now)
                self._judge(watch, now)
        open_watches = [watch for watch in self._watches() if not watch.is_judged]
        reported = self._report(open_watches, now, entered if len(open_watches) == len(self._watches()) else None)
        for watch in open_watches:
            self._warn_or_time_out(watch, watch.wait.sequence in reported, now)

    # ---- The parts of a tick ----

    def _probe(self, watch: _Watch, now: float) -> None:
        wait, timeout = watch.wait, TICK
        if wait.sending and not self._is_local(wait.peer):
            # While data is unacknowledged TCP sends no keepalives, and takes a quarter of an hour to give up.
            wanted, timeout = now >= wait.since + REPORT_AFTER, self._settings.liveness_timeout / 4
        else:
            blind = wait.path is Path.UNOPENED and self._membership.away_since is not None
            wanted = (wait.path is Path.CLOSED or blind) and watch.peer_alive is not False
        if wanted and now >= watch.next_probe:
            watch.next_probe = math.inf
            if wait.peer not in self._probing:
                self._probing.add(wait.peer)
                self._effects.append(ProbePeer(wait.peer, timeout))
        watch.message.ClearField("closed")
        watch.message.gone = wait.path is Path.CLOSED and watch.peer_alive is False
        if wait.path is Path.CLOSED or self._host_is_silent(watch, now):
            watch.message.closed = wait.peer

    def _host_is_silent(self, watch: _Watch, now: float) -> bool:
        return (
            watch.wait.sending
            and watch.silences > 1
            and now >= watch.answered_at + 0.75 * self._settings.liveness_timeout
        )

    def _judge(self, watch: _Watch, now: float) -> None:
        membership = self._membership
        if expelled := membership.expelled:
            self._end(watch, pb.Departure.DISCONNECTED, expelled.ranks, str(expelled))
            return
        for departure in () if watch.message.changes_view else membership.departures:
            if strands(departure, watch.message):
                self._pronounce(watch, departure)
                return
        if membership.away_since is not None:
            self._judge_without_master(watch, now, now - membership.away_since)

    def _judge_without_master(self, watch: _Watch, now: float, away: float) -> None:
        wait, trouble = watch.wait, self._membership.trouble
        seconds, own, name = now - wait.since, self._membership.rank, wait.group.name
        is_unreachable = watch.silences or watch.peer_alive is False
        needs_master = wait.path is Path.RELAYED or (wait.path is Path.UNOPENED and is_unreachable)
        # From another host, a refusal may be a firewall's, unless there was a link until now.
        if watch.peer_alive is False and (wait.path is Path.CLOSED or self._is_local(wait.peer)):
            if seconds >= _GOSSIP_TIME:
                cause = "is gone: its process has ended, and the master is not there to say why"
                self._end(watch, pb.Departure.LOST, [wait.peer], cause)
        elif watch.message.HasField("closed"):
            if min(seconds, away) >= _RECONNECT_TIME or self._host_is_silent(watch, now):
                cause = f"{name([own])} has lost both the master and {name([wait.peer])}"
                cause += f", so one of the two ranks is cut off: {trouble}"
                self._end(watch, pb.Departure.DISCONNECTED, [own, wait.peer], cause)
        elif needs_master and away >= self._settings.liveness_timeout:
            cause = f"it needs the master, which has been lost for {format_duration(away)}: {trouble}"
            self._end(watch, pb.Departure.DISCONNECTED, [], cause)

    def _report(self, watches: list[_Watch], now: float, entered: Mapping[int, int] | None) -> set[int]:
        """Tells the master what has changed. Returns the sequences in which it knows this rank to wait."""
        if self._membership.away_since is not None:
            return set()
        ripe: dict[int, _Watch] = {}
        for watch in sorted(watches, key=lambda watch: not watch.wait.overdue):
            is_urgent = watch.wait.overdue or watch.message.HasField("closed") or watch.message.changes_view
            if is_urgent or now >= watch.wait.since + REPORT_AFTER:
                ripe.setdefault(watch.wait.sequence, watch)
        chosen, room = list(ripe.values()), _MOST_WAITS if self._membership.protocol > 1 else 1
        if len(chosen) > room:
            first = 0 if chosen[0].wait.overdue else int(now / _TURN) * room % len(chosen)
            chosen = (chosen[first:] + chosen)[:room]
        report = pb.FromRank(wait=chosen[0].message) if chosen else pb.FromRank(resumed=pb.Nothing())
        for watch in chosen[1:]:
            report.wait.others.append(watch.message)
        covers_all = len(chosen) == len({watch.wait.sequence for watch in watches})
        if chosen and covers_all and entered is not None and len(entered) <= MOST_SEQUENCES:
            report.wait.blocks_rank = True
            report.wait.entered.update(entered)
        if report != self._reported:
            self._reported, timed = report, pb.FromRank()
            timed.CopyFrom(report)
            for watch, message in zip(chosen, [timed.wait, *timed.wait.others], strict=False):
                message.seconds = now - watch.wait.since
            self._effects.append(Tell(timed))
        return {watch.wait.sequence for watch in chosen}

    def _warn_or_time_out(self, watch: _Watch, is_reported: bool, now: float) -> None:
        wait, away = watch.wait, self._membership.away_since is not None
        if wait.overdue:
            if watch.gave_up_at is None:
                watch.gave_up_at = now
                self._ask(wait, final=True)
            if away or watch.final_report or now > watch.gave_up_at + _ANSWER_TIMEOUT:
                report = watch.final_report or pb.StallReport(text=self._unaided(watch, now))
                cause = f"the timeout of {wait.call.timeout:g} s has passed. {report.text}"
                self._end(watch, pb.Departure.TIMED_OUT, report.missing, cause)
        elif now >= wait.since + watch.warn_after and (away or is_reported):
            watch.warn_after = 2 * (now - wait.since)
            if away:
                self._effects.append(Warn(self._unaided(watch, now)))
            else:
                self._ask(wait, final=False)

    def _ask(self, wait: Wait, final: bool) -> None:
        self._effects.append(Tell(pb.FromRank(stall_query=pb.StallQuery(final=final, sequence=wait.sequence))))

    def _unaided(self, watch: _Watch, now: float) -> str:
        wait, membership = watch.wait, self._membership
        return (
            f"rank {membership.rank} waited {format_duration(now - wait.since)} in {watch.message.call} at "
            f"{watch.message.site} {'to send to' if wait.sending else 'for data from'} {wait.group.name([wait.peer])}, "
            "which may itself be waiting. The master cannot say who is missing"
            + ("" if membership.away_since is None else f": {membership.trouble}")
        )

    def _end(self, watch: _Watch, kind: pb.Departure.Kind, blamed: Sequence[int], cause: str) -> None:
        self._pronounce(watch, pb.Departure(rank=self._membership.rank, kind=kind, blamed=blamed, cause=cause))

    def _pronounce(self, watch: _Watch, departure: pb.Departure) -> None:
        watch.is_judged = True
        self._effects.append(Verdict(watch.wait, departure))
