"""One formed attempt of a job: who is in it, who has left, and the verdicts on its waits.

Verdicts are pulled, not broadcast: a rank hears of a departure only when it reports a wait that the
departure strands. So a job's end costs one message a rank, and a rank that finishes early harms nobody.
A tick looks only at what events have marked, and at what is due.

Invariants: a rank leaves the job once and for good; a group has one next view; of several departures that
strand a wait, the earliest is named.
"""

from __future__ import annotations

import math

from meshkit.master import wording
from meshkit.master.departures import Departures, Exit, earliest
from meshkit.master.effects import Effect, Note, PortState, ProbePort, refuse
from meshkit.master.job import MOST_HANGS, Hang, Job
from meshkit.master.member import DIED, RECONNECT_GRACE, Member
from meshkit.master.queries import StallQueries
from meshkit.master.stalls import CallKey, Stall, Stalls, Waiter
from meshkit.protocol import WHOLE_JOB, RankSet, pack_ranks, strands
from meshkit.v1 import master_pb2 as pb

# A dying process closes its stream a moment before its port.
_FIRST_PORT_PROBE, _PORT_PROBE_INTERVAL = 0.2, 1.0
# How long a broken link or a cycle of waits must stand before it is believed.
_CONFIRMATION = 0.5
# How long after a wait is reported the ranks' stacks are fetched, in case the job does not live to its first warning.
_SURVEY_AFTER = 0.5


class Attempt(Job):
    def __init__(
        self, job: str, key: bytes, number: int, size: int, liveness: float, now: float, effects: list[Effect]
    ) -> None:
        super().__init__(job, f"attempt {number}", size, liveness, effects)
        self.key, self.number, self.launch_size = key, number, size
        # Those that this master has formed it of, by Hello.joiner.
        self.joiners: list[int] = []
        self.stalls = Stalls()
        self.departures = Departures(size)
        self._started_at = now
        # When the last next view was made. The job has got over what failed before that.
        self._regrouped_at = -math.inf
        # Neither connected nor departed.
        self._absent = {member.rank: member for member in self.members}
        self._has_proxy = False
        self._next_views: dict[int, pb.NextView] = {}
        self._queries = StallQueries(self.members, self.stalls, self.probe, self._send)
        # The stalls that may be ripe for a verdict or a view, and when a cycle of waits may next be confirmed.
        self._marked: dict[CallKey, None] = {}
        self._cycle_due = math.inf

    @property
    def intact(self) -> bool:
        return not self._absent and not any(member.departure for member in self.members)

    def is_over(self, now: float) -> bool:
        return not self.connected and all(
            now >= member.forgotten_at(self.liveness, self._started_at) for member in self._absent.values()
        )

    def hangs(self, now: float) -> list[Hang]:
        hangs = []
        for stall in sorted(self.stalls.values(), key=lambda stall: stall.longest_waiter.since)[:MOST_HANGS]:
            missing = stall.missing(self.members)
            hangs.append(Hang(wording.describe_stall(stall, missing, now), [m.rank for m in missing if not m.wait]))
        return hangs

    def failures(self) -> list[Exit]:
        return [
            item
            for item in self.departures.failures()
            if item.at > self._regrouped_at and item.departure.group not in self._next_views
        ]

    # ---- Events ----

    def register(self, member: Member, now: float) -> None:
        """Takes in a rank that has not departed, in place of any earlier stream of its own."""
        self.connected += self.members[member.rank].connection is None
        self.members[member.rank] = member
        member.registered_at = member.heard_at = now
        self._absent.pop(member.rank, None)
        self._set_wait(member, None, now)
        if not self._absent:
            self._forget_false_alarm()
        if member.peer_info.behind_proxy and not self._has_proxy:
            self._has_proxy = True
            for other in self._absent.values():  # this master has not seen them, but they will have come the same way
                if not other.hello.pid:
                    other.peer_info.behind_proxy, other.next_port_probe = True, now + RECONNECT_GRACE

    def dropped(self, member: Member, now: float) -> None:
        if not member.departure:
            self.preserve_scene(now)
        member.connection, member.dropped_at = None, now
        self.connected -= 1
        self._set_wait(member, None, now)
        if not member.departure:
            self._absent[member.rank] = member
            # Behind a NAT or a forwarder, a probe would reach some other machine.
            if member.peer_info.behind_proxy or member.source in member.peer_info.addresses:
                member.next_port_probe = now + _FIRST_PORT_PROBE
            else:
                member.port_state = PortState.SILENT

    def port_probed(self, rank: int, state: PortState) -> None:
        if rank in self._absent:
            self._absent[rank].port_state = state

    def receive(self, member: Member, message: pb.FromRank, now: float) -> None:
        """Raises ValueError for a message that no rank would send."""
        member.heard_at = now
        match message.WhichOneof("body"):
            case "packet":
                self._relay(member, message.packet)
            case "wait" | "resumed" as body:
                member.caught_up = True
                self._set_wait(member, message.wait if body == "wait" else None, now)
            case "heartbeat":
                # A rank of protocol 1 marks the end of what it repeats in no other way.
                member.caught_up |= not member.hello.newest_protocol
            case "stall_query":
                self._queries.ask(member, message.stall_query, now)
            case "rank_state":
                member.rank_state, member.located_at = message.rank_state, now
                self._queries.on_rank_state(member, message.rank_state)
            case "port_report" if absent := self._absent.get(message.port_report.rank):
                self._hear_of_port(absent, message.port_report, now)
            case "departure":
                self._hear_of(message.departure, now)
            case "next_view":
                self._hear_of_view(message.next_view, now)

    def tick(self, now: float) -> None:
        for member in self._absent.values():
            if now >= member.next_port_probe:
                member.next_port_probe = now + _PORT_PROBE_INTERVAL
                self._probe_port(member)
        self._find_losses(now)
        # A rank that dropped a moment ago may yet prove to be the first cause.
        drops = (member.dropped_at for member in self._absent.values())
        undecided_since = min((at for at in drops if now < at + RECONNECT_GRACE), default=math.inf)
        for key in list(self._marked):
            stall = self.stalls.get(key)
            if stall is None or (
                self._change_view(stall, now) if stall.wait.changes_view else self._judge(stall, undecided_since, now)
            ):
                del self._marked[key]
        if now >= self._cycle_due:
            self._end_cycles(now)
        self._queries.tick(now)
        self._survey.tick(now, bool(self.stalls or self.scene))

    def probe(self, member: Member, sequence: int, now: float) -> bool:
        """Asks a rank where it is. Returns whether an answer can come."""
        if member.connection is None or member.departure:
            return False
        member.probed_at = now
        self._send(member, pb.ToRank(probe=pb.Probe(sequence=sequence)))
        return True

    # ---- Bookkeeping ----

    def _probe_port(self, member: Member) -> None:
        if member.source and not member.peer_info.behind_proxy:
            self._effects.append(ProbePort(self.key, member.rank, member.source, member.peer_info.port))
        elif self.stalls.by_rank:  # a rank that waits is free to look
            self._send(self.members[next(iter(self.stalls.by_rank))], pb.ToRank(port_query=member.rank))

    def _hear_of_port(self, member: Member, report: pb.PortReport, now: float) -> None:
        member.port_state = PortState.OPEN if report.open else PortState.REFUSED if report.refused else PortState.SILENT
        member.silent_since = math.inf if report.open else min(member.silent_since, now)

    def _check_ranks(self, *sets: pb.Ranks, one: int = 0) -> None:
        if one >= len(self.members) or not all(RankSet(ranks).fits(len(self.members)) for ranks in sets):
            raise ValueError("it names a rank outside the job")

    def _relay(self, sender: Member, packet: pb.Packet) -> None:
        self._check_ranks(one=packet.peer)
        passed_on = pb.ToRank(packet=pb.Packet(peer=sender.rank, payload=packet.payload))
        self._send(self.members[packet.peer], passed_on)

    def _set_wait(self, member: Member, first: pb.Wait | None, now: float) -> None:
        waits = [] if first is None or member.departure else [first, *first.others]
        for wait in waits:
            self._check_ranks(wait.members, wait.parties, one=wait.closed)
            stall = self.stalls.get((wait.sequence, wait.number))
            if wait.HasField("closed") and stall and (earlier := stall.waiters.get(member.rank)):
                wait.seconds = now - earlier.since  # the end of a link woke the rank, and is no progress
        member.wait, member.reported_at = first, now
        member.waiting_since = now - max((wait.seconds for wait in waits), default=0)
        for stall in self.stalls.replace(member, waits, now):
            stall.cause = self.departures.first_stranding(stall.wait)
            self._survey.want(now + _SURVEY_AFTER)
        self._marked.update({(wait.sequence, wait.number): None for wait in waits})
        if member.rank in self.stalls.blocked:
            self._cycle_due = min(self._cycle_due, now + _CONFIRMATION)

    def _hear_of(self, departure: pb.Departure, now: float) -> None:
        self._check_ranks(one=max([departure.rank, *departure.blamed]))
        if departure.kind == pb.Departure.LOST:
            # An earlier master's verdict, or one that the ranks reached without any. It stands.
            for rank in departure.blamed:
                if self._believes_loss(departure, self.members[rank]):
                    self._lose(self.members[rank], departure.cause, now)
            if departure.group == WHOLE_JOB and not self._believes_loss(departure, self.members[departure.rank]):
                return
        self._record(Exit(now, departure), now)

    def _believes_loss(self, departure: pb.Departure, member: Member) -> bool:
        return True

    def _hear_of_view(self, view: pb.NextView, now: float) -> None:
        self._check_ranks(view.survivors, view.lost)
        # A view was replaced only if all who knew it were given up, so the later one has fewer survivors.
        known = self._next_views.get(view.group, view)
        self._next_views[view.group] = min(known, view, key=lambda each: len(RankSet(each.survivors)))
        for rank in RankSet(view.lost):
            self._lose(self.members[rank], "was gone or silent when the others regrouped", now)
        self._regrouped_at, self.scene = now, None

    def _record(self, item: Exit, now: float) -> None:
        departure, member = item.departure, self.members[item.departure.rank]
        if member.departure or not self.departures.add(item):
            return
        if departure.kind != pb.Departure.FINISHED:
            self.preserve_scene(now)
        if departure.group == WHOLE_JOB:
            member.departure = departure
            self._absent.pop(member.rank, None)
            self.stalls.replace(member, [], item.at)
            if departure.kind != pb.Departure.FINISHED:
                event = "rank_lost" if departure.kind == pb.Departure.LOST else "rank_failed"
                self._effects.append(Note(event, self.job, wording.describe_departure(departure, self.members)))
        for stall in self.stalls.values():
            if strands(departure, stall.wait):
                stall.cause = earliest([stall.cause, item])
                self._marked[stall.key] = None

    def _lose(self, member: Member, cause: str, now: float, reason: str = "") -> None:
        """`reason` is what the rank is told, in place of the usual words."""
        if member.departure:
            return
        lost = pb.Departure(rank=member.rank, kind=pb.Departure.LOST, blamed=[member.rank], cause=cause)
        if member.connection is None:
            self._record(Exit(member.dropped_at, lost), now)
        else:
            self._record(Exit(now, lost), now)
            reason = reason or wording.stale(member.rank, cause)
            self._effects.append(refuse(member.connection, reason, [member.rank], expelled=True))

    # ---- Verdicts ----

    def _find_losses(self, now: float) -> None:
        """An absence becomes a loss only once a connected rank waits, so a partition alone ends nothing."""
        # No witness has been here for longer than the attempt has.
        overdue = [m for m in self._absent.values() if now >= m.lost_at(self.liveness, self._started_at)]
        for stall in list(self.stalls.values()) if overdue else ():
            if concerned := [member for member in overdue if member.rank in stall.members]:
                witness_since = min(waiter.member.registered_at for waiter in stall.waiters.values())
                for member in concerned:
                    if now >= member.lost_at(self.liveness, witness_since):
                        self._give_up_on(member, now)

    def _give_up_on(self, member: Member, now: float) -> None:
        self._lose(member, member.describe_loss(self.liveness), now)

    def _judge(self, stall: Stall, undecided_since: float, now: float) -> bool:
        """Returns whether the stall needs no further look until the next event that concerns it."""
        for waiter in stall.waiters.values():
            if waiter.wait.gone and waiter.wait.closed in self._absent:
                self._lose(self._absent[waiter.wait.closed], DIED, now)
        settled = True
        for waiter in list(stall.waiters.values()):
            cut_off = waiter.wait.HasField("closed")
            cause = self.departures.first_stranding(waiter.wait) if cut_off else stall.cause
            if cause and cause.at <= undecided_since:
                self._pronounce(stall, waiter, cause.departure)
            elif cause or cut_off:
                settled = False
                if not cause:
                    self._check_link(stall, waiter, now)
        return settled

    def _check_link(self, stall: Stall, waiter: Waiter, now: float) -> None:
        """A link has ended. If its other end still answers, then it is the network that failed."""
        member, peer = waiter.member, self.members[waiter.wait.closed]
        if peer.probed_at < member.reported_at + _CONFIRMATION:
            if now >= member.reported_at + _CONFIRMATION:
                self.probe(peer, waiter.wait.sequence, now)
        elif peer.located_at >= peer.probed_at:
            cause = (
                f"the connection between rank {member.rank} ({member.process}) and rank {peer.rank} "
                f"({peer.process}) broke, although both still run: check the network between them"
            )
            self._blame(stall, waiter, pb.Departure.DISCONNECTED, [member.rank, peer.rank], cause)

    def _end_cycles(self, now: float) -> None:
        while cycle := self.stalls.find_cycle(now - _CONFIRMATION):
            waiters = [(stall, waiter) for stall in cycle for waiter in stall.waiters.values()]
            blamed = sorted({waiter.member.rank for _, waiter in waiters})[:1024]
            cause = wording.describe_deadlock(cycle)
            for stall, waiter in waiters:
                self._blame(stall, waiter, pb.Departure.DEADLOCKED, blamed, cause)
        unconfirmed = [m.reported_at for m in self.stalls.blocked.values() if m.reported_at > now - _CONFIRMATION]
        self._cycle_due = min(unconfirmed, default=math.inf) + _CONFIRMATION

    def _blame(self, stall: Stall, waiter: Waiter, kind: pb.Departure.Kind, blamed: list[int], cause: str) -> None:
        verdict = pb.Departure(rank=waiter.member.rank, group=stall.wait.group, kind=kind, blamed=blamed, cause=cause)
        self._pronounce(stall, waiter, verdict)

    def _pronounce(self, stall: Stall, waiter: Waiter, departure: pb.Departure) -> None:
        self.stalls.release(stall, waiter.member.rank)
        self._send(waiter.member, pb.ToRank(departure=departure))

    def _change_view(self, stall: Stall, now: float) -> bool:
        """Hands out the group's next view, and returns True, once no member can still bring one from another master."""
        group, parties = stall.wait.group, [self.members[rank] for rank in stall.parties]
        if not all(member.caught_up or member.departure for member in parties):
            return False
        if group not in self._next_views:
            if not all(self.members[r].departure or self.departures.has_closed(group, r) for r in stall.others()):
                return False
            if (view := self._make_view(stall, now)) is None:
                return False
            self._next_views[group], self._regrouped_at, self.scene = view, now, None
        for waiter in list(stall.waiters.values()):
            self.stalls.release(stall, waiter.member.rank)
            self._hand_out(self._next_views[group], waiter.member, waiter.wait)
        return True

    def _make_view(self, stall: Stall, now: float) -> pb.NextView | None:
        """For when every live member has asked. None if there can be no view yet."""
        left = {rank: self.members[rank].departure for rank in stall.others()}
        lost = [rank for rank, departure in left.items() if departure and departure.kind == pb.Departure.LOST]
        return pb.NextView(group=stall.wait.group, survivors=pack_ranks(stall.waiters), lost=pack_ranks(lost))

    def _hand_out(self, view: pb.NextView, member: Member, wait: pb.Wait) -> None:
        self._send(member, pb.ToRank(next_view=view))
