"""Watches over the waits of one group: reports them, warns of them, and ends those that cannot succeed."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence

from meshkit import protocol
from meshkit.client import stacks
from meshkit.client.client import MOST_CHANNELS, Client
from meshkit.client.record import SHRINK, CallRecord
from meshkit.errors import MeshError, MeshTimeoutError, MismatchError, PeerLostError
from meshkit.text import describe_call, format_duration, name_ranks, printable, printable_lines, warn
from meshkit.transport.channel import Obstacle
from meshkit.transport.connections import ConnectionManager
from meshkit.v1 import master_pb2 as pb

# The master hears nothing of a shorter wait.
_REPORT_AFTER = 0.5
_CHECK_INTERVAL = 0.25
_ANSWER_TIMEOUT = 1.0
# Without a master, the time in which a leaver's own account of its leaving arrives.
_GOSSIP_TIME = 0.4
_RECONNECT_TIME = 2.0
# The master holds one wait for each rank. Threads that wait at once take turns of this length.
_TURN = 1.5

_ERRORS: dict[int, type[MeshError]] = {
    pb.Departure.TIMED_OUT: MeshTimeoutError,
    pb.Departure.DEADLOCKED: MismatchError,
}
_NAMES_ITS_RANKS = (pb.Departure.TIMED_OUT, pb.Departure.DEADLOCKED, pb.Departure.DISCONNECTED)


class GroupWatch(CallRecord):
    """`members` are the group's ranks counted in the job, as are all ranks here except errors' `.ranks`."""

    def __init__(self, session: Client, connections: ConnectionManager, group: int, members: Sequence[int]) -> None:
        super().__init__(group)
        self._session, self._switchboard, self._members = session, connections, members
        self._wait: pb.Wait | None = None
        self._warn_after = self._knock_after = self._gave_up_at = 0.0
        self._peer_alive: bool | None = None
        session.records.add(self)

    # ---- For the group ----

    def give_up(self, error: MeshError, cause: str) -> None:
        self._depart(error, pb.Departure.FAILED, [self._switchboard.rank], cause)

    def close(self) -> None:
        if not self.ended:
            super().close()
            self._session.leave_group(
                self._departure(pb.Departure.FINISHED, [self._switchboard.rank], "closed the group")
            )
            self._session.records.discard(self)
            self._switchboard.close_hub(self.group)
            if not self._session.records:  # the script has dropped its last group
                self._session.leave(None)

    # ---- For the lanes ----

    def check(self, seconds: float, peer: int, obstacle: Obstacle) -> float:
        session = self._session
        assert self.call is not None
        _, _, verb, _, timeout, started, _ = self.call
        if self.ended:
            raise MeshError(str(self.error))
        remaining = started + timeout - time.monotonic() if timeout < math.inf else math.inf
        urgent = obstacle is Obstacle.CLOSED or verb == SHRINK or session.departures or session.fatal
        if seconds < _REPORT_AFTER and remaining > 0 and not urgent:
            return min(_REPORT_AFTER - seconds, remaining)

        wait = self._describe_wait(seconds, peer, obstacle)
        if session.fatal:
            error = PeerLostError(
                f"{wait.call} cannot complete: {session.fatal}", self._counted_here(session.fatal.ranks)
            )
            self.error = self.error or error
            raise error
        if not wait.regroup:
            for departure in session.departures:
                if protocol.strands(departure, wait):
                    raise self._verdict(departure.kind, departure.blamed, departure.cause, departure)
        away_since = session.away_since
        if away_since is not None:
            self._check_without_master(seconds, peer, obstacle, time.monotonic() - away_since)
        elif seconds >= _REPORT_AFTER or remaining <= 0 or obstacle is Obstacle.CLOSED or wait.regroup:
            self._report(wait, seconds)
        self._warn_or_time_out(wait, seconds, peer, remaining <= 0)
        return min(_CHECK_INTERVAL, remaining) if remaining > 0 else _CHECK_INTERVAL

    def resumed(self) -> None:
        if self._wait is not None:
            if self._session.reported is self._wait:
                self._session.report(None)
            self._wait = None

    # ---- The parts of a check ----

    def _describe_wait(self, seconds: float, peer: int, obstacle: Obstacle) -> pb.Wait:
        if self._wait is None:
            self._wait = self._new_wait()
            self._warn_after = self._session.settings.stall_warning
            self._knock_after = self._gave_up_at = 0.0
            self._peer_alive = None
            self._session.finding = None
        closed = obstacle is Obstacle.CLOSED
        blind = obstacle is Obstacle.UNOPENED and self._session.away_since is not None
        if (closed or blind) and self._peer_alive is not False and seconds >= self._knock_after:
            self._knock_after = seconds + _CHECK_INTERVAL
            self._peer_alive = self._switchboard.knock(peer)
        gone = self._peer_alive is False
        if closed and (not self._wait.HasField("closed") or self._wait.gone != gone):
            self._wait.closed, self._wait.gone = peer, gone
            if self._session.reported is self._wait:
                self._session.reported = None
        return self._wait

    def _new_wait(self) -> pb.Wait:
        assert self.call is not None
        channel, number, verb, tag, _, _, other = self.call
        session, members = self._session, protocol.pack_ranks(self._members)
        entered = session.entered()
        alone = not session.shared_by_threads and all(
            thread.daemon or thread is threading.current_thread() for thread in threading.enumerate()
        )
        blocks_rank = alone and len(entered) <= MOST_CHANNELS
        return pb.Wait(
            group=self.group,
            members=members,
            channel=channel,
            number=number,
            parties=members if other is None else protocol.pack_ranks([self._switchboard.rank, other]),
            call=describe_call(verb, tag),
            site=self.site or stacks.call_site(),
            blocks_rank=blocks_rank,
            entered=entered if blocks_rank else None,
            regroup=verb == SHRINK,
        )

    def _report(self, wait: pb.Wait, seconds: float) -> None:
        session = self._session
        if session.reported is None or (
            session.reported is not wait and time.monotonic() > session.reported_at + _TURN
        ):
            wait.seconds = seconds
            session.report(wait)

    def _check_without_master(self, seconds: float, peer: int, obstacle: Obstacle, away: float) -> None:
        session = self._session
        same_host = (
            peer in (peers := self._switchboard.peers) and peers[peer].host_id == self._switchboard.peer_info.host_id
        )
        # From another host, a refusal may be a firewall's, unless there was a link until now.
        if self._peer_alive is False and (obstacle is Obstacle.CLOSED or same_host):
            if seconds >= _GOSSIP_TIME:
                cause = "is gone: its process has ended, and the master is not there to say why"
                raise self._verdict(pb.Departure.LOST, [peer], cause)
        elif obstacle is Obstacle.CLOSED:
            if min(seconds, away) >= _RECONNECT_TIME:
                own = self._switchboard.rank
                cause = (
                    f"{self._name([own])} has lost both the master and {self._name([peer])}, "
                    f"so one of the two ranks is cut off: {session.trouble}"
                )
                raise self._verdict(pb.Departure.DISCONNECTED, [own, peer], cause)
        elif obstacle is not Obstacle.DIRECT and not self._peer_alive and away >= session.settings.liveness_timeout:
            cause = f"it needs the master, which has been lost for {format_duration(away)}: {session.trouble}"
            raise self._verdict(pb.Departure.DISCONNECTED, [], cause)

    def _warn_or_time_out(self, wait: pb.Wait, seconds: float, peer: int, overdue: bool) -> None:
        assert self.call is not None
        session, now = self._session, time.monotonic()
        finding = session.take_finding() if session.reported is wait else None
        away = session.away_since is not None
        unaided = (
            f"rank {self._switchboard.rank} waited {format_duration(seconds)} in {wait.call} at {wait.site} for data "
            f"from {self._name([peer])}, which may itself be waiting. The master cannot say who is missing"
            + (f": {session.trouble}" if away else "")
        )
        if overdue:
            if not self._gave_up_at:
                self._gave_up_at = now
                session.inquire(final=True)
            if away or (finding and finding.final) or now > self._gave_up_at + _ANSWER_TIMEOUT:
                cause = f"the timeout of {self.call[4]:g} s has passed. {finding.text if finding else unaided}"
                raise self._verdict(pb.Departure.TIMED_OUT, finding.missing if finding else [], cause)
        elif finding:
            warn(printable_lines(finding.text))
        elif seconds >= self._warn_after and (away or session.reported is wait):
            self._warn_after = 2 * max(seconds, self._warn_after)
            if away:
                warn(unaided)
            else:
                session.inquire(final=False)

    # ---- Ending a wait ----

    def _verdict(
        self,
        kind: pb.Departure.Kind,
        blamed: Sequence[int],
        cause: str,
        departure: pb.Departure | None = None,
    ) -> MeshError:
        """Breaks the group, and returns the error to raise."""
        assert self.call is not None
        channel, number, verb, tag, _, _, other = self.call
        if kind == pb.Departure.FINISHED and departure is not None:
            what = "call" if other is None else "message"
            cause += f" after {what} {departure.completed.get(channel, 0)}, and this is {what} {number}"
            kind = pb.Departure.FAILED
        text = printable_lines(cause) if kind in _NAMES_ITS_RANKS else f"{self._name(blamed)} {printable(cause, 2000)}"
        error = _ERRORS.get(kind, PeerLostError)(
            f"{describe_call(verb, tag)} cannot complete: {text}", self._counted_here(blamed)
        )
        self._depart(error, kind, blamed, cause)
        if kind not in _NAMES_ITS_RANKS:
            self._session.on_stranded()
        return error

    def _depart(self, error: MeshError, kind: pb.Departure.Kind, blamed: Sequence[int], cause: str) -> None:
        if self.error is None:
            self.error = error
            self._session.leave_group(self._departure(kind, blamed, cause))

    def _departure(self, kind: pb.Departure.Kind, blamed: Sequence[int], cause: str) -> pb.Departure:
        completed = dict(list(self.completed.items())[:MOST_CHANNELS])
        return pb.Departure(
            rank=self._switchboard.rank,
            group=self.group,
            completed=completed,
            kind=kind,
            blamed=blamed,
            cause=cause,
        )

    def _counted_here(self, ranks: Sequence[int]) -> list[int]:
        return [self._members.index(rank) for rank in ranks if rank in self._members]

    def _name(self, ranks: Sequence[int]) -> str:
        if len(ranks) != 1:
            return name_ranks(ranks)
        rank, process = ranks[0], self._switchboard.describe(ranks[0])
        here = self._counted_here(ranks)
        if here and here[0] != rank:
            return f"rank {here[0]} of this group (rank {rank} of the job; {process})"
        return f"rank {rank} ({process})"
