"""One formed attempt of a job: who is in it, who has left, and the verdicts on its waits.

Verdicts are pulled, not broadcast: a rank hears of a departure only when it reports a wait that the
departure blocks. So a job's end costs one message a rank, and a rank that finishes early harms nobody.
A tick looks only at what events have marked, and at what is due.

Invariants: a rank leaves the job once and for good; of several departures that strand a wait, the earliest is named.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from meshkit.master import resuming, wording
from meshkit.master.departures import Departures, TimedDeparture, earliest
from meshkit.master.effects import Effect, LogEvent, PortState, ProbePort, WatchPort, refuse
from meshkit.master.job import MOST_HANGS, Hang, RunningJob
from meshkit.master.member import DIED, RECONNECT_GRACE, Loss, Member
from meshkit.master.regrouping import Elastic
from meshkit.master.stall_queries import StallQueries
from meshkit.master.stalls import CallKey, Stall, Stalls, Waiter
from meshkit.master.views import Views
from meshkit.protocol import LOSSES, WHOLE_JOB, RankSet, blocks
from meshkit.v1 import master_pb2 as pb

# A dying process closes its stream a moment before its port.
_FIRST_PORT_PROBE, _PORT_PROBE_INTERVAL = 0.2, 1.0
# How long a broken link or a cycle of waits must stand before it is believed.
_CONFIRMATION = 0.5
# How long after a wait is reported the ranks' stacks are fetched, in case the job does not live to its first warning.
_SURVEY_AFTER = 0.5
_PING_INTERVAL = 0.5


class Attempt(RunningJob):
    def __init__(
        self, founding: pb.Hello, is_own: bool, now: float, effects: list[Effect], random_bytes: Callable[[int], bytes]
    ) -> None:
        """`founding` describes the job, as a resuming rank's hello does. `is_own` if this master has formed it."""
        resume, size = founding.resume, founding.world_size
        super().__init__(founding.job, f"attempt {resume.number}", size, founding.liveness_timeout, effects)
        self.key, self.number, self.launch_size = resume.attempt, resume.number, size
        self.launch, self.is_named = resume.launch, founding.is_named
        self.epoch, self.several_hosts = resume.epoch, resume.several_hosts
        self.is_movable = founding.embedded and self.several_hosts
        self.started_at = now
        # Those that this master has formed it of, by Hello.joiner.
        self.joiners: list[int] = []
        self.stalls = Stalls()
        self.departures = Departures(size)
        self.views = Views(self, is_own, random_bytes)
        # Set once a rank has begun steps().
        self.elastic: Elastic | None = None
        # It cannot reach a quorum, and must let its ranks look for another master.
        self.is_deposed = False
        # This master has granted a member a lease.
        self.is_leased = False
        # Neither connected nor departed.
        self.absent = {member.rank: member for member in self.members}
        self._has_proxy = False
        self._pinged_at = -math.inf
        self._queries = StallQueries(self.members, self.stalls, self.probe, self.send)
        # The stalls that may be ripe for a verdict or a view, and when a cycle of waits may next be confirmed.
        self._marked: dict[CallKey, None] = {}
        self._cycle_due = math.inf
        if founding.steps:
            self.begin_steps()
        elif self.is_movable:
            self.watch_ports()

    @property
    def is_fenced(self) -> bool:
        """Whether a next view needs a quorum. See `lineage`."""
        return bool(self.elastic) or self.is_movable

    @property
    def in_view(self) -> list[Member]:
        """The members of the job's last view."""
        return [self.members[rank] for rank in RankSet(self.views.last.survivors)]

    @property
    def active_ranks(self) -> set[int]:
        return {member.rank for member in self.in_view if member.is_active}

    @property
    def may_recover(self) -> bool:
        return bool(self.elastic and self.active_ranks)

    def is_over(self, now: float) -> bool:
        if any(member.is_active for member in self.members):
            return False
        may_return = any(now < member.forgotten_at(self.liveness, self.started_at) for member in self.absent.values())
        return not may_return and now >= self.leased_until()

    def leased_until(self) -> float:
        """When the last lease runs out that a process may still use. One that was given up may not know it."""
        holders = (m for m in self.members if not m.has_ended and (not m.departure or m.departure.kind in LOSSES))
        return max((member.leased_until for member in holders), default=-math.inf)

    def hangs(self, now: float) -> list[Hang]:
        hangs = []
        for stall in sorted(self.stalls.values(), key=lambda stall: stall.longest_waiter.since)[:MOST_HANGS]:
            missing = stall.missing(self.members)
            hangs.append(Hang(wording.describe_stall(stall, missing, now), [m.rank for m in missing if not m.wait]))
        return hangs

    def failures(self) -> list[TimedDeparture]:
        return [
            item
            for item in self.departures.failures()
            if not self.views.has_got_over(item) and not item.departure.moves_on
        ]

    # ---- Events ----

    def begin_steps(self) -> None:
        if not self.elastic:
            self.elastic = Elastic(self)
            self.watch_ports()

    def register(self, member: Member, now: float) -> None:
        """Takes in a rank that has not departed, in place of any earlier stream of its own."""
        before = self.members[member.rank]
        self.connected += before.connection is None
        self.members[member.rank] = member
        member.registered_at = member.heard_at = now
        member.leased_until = max(member.leased_until, before.leased_until)
        self.absent.pop(member.rank, None)
        self._set_wait(member, None, now)
        if not self.absent:
            self._forget_false_alarm()
            self.views.on_all_present()
        if self.is_fenced:
            self._watch_port(member)
        if member.peer_info.behind_proxy and not self._has_proxy:
            self._has_proxy = True
            for other in self.absent.values():  # this master has not seen them, but they will have come the same way
                if not other.hello.pid:
                    other.peer_info.behind_proxy, other.next_port_probe = True, now + RECONNECT_GRACE

    def dropped(self, member: Member, now: float) -> None:
        if self.elastic and member in self.elastic.spares:
            self.elastic.spares.remove(member)
            return
        if not member.departure:
            self.take_snapshot(now)
        member.connection, member.dropped_at = None, now
        self.connected -= 1
        self._set_wait(member, None, now)
        if not member.departure:
            self.absent[member.rank] = member
            # Behind a NAT or a forwarder, a probe would reach some other machine.
            if member.peer_info.behind_proxy or member.source in member.peer_info.addresses:
                member.next_port_probe = now + _FIRST_PORT_PROBE
            else:
                member.port_state = PortState.SILENT

    def port_probed(self, rank: int, state: PortState) -> None:
        if rank in self.absent:
            self.absent[rank].port_state = state

    def is_watching(self, rank: int, port: int) -> bool:
        return rank < len(self.members) and self.members[rank].peer_info.port == port

    def port_closed(self, rank: int, port: int) -> None:
        if self.is_watching(rank, port):
            self.members[rank].has_ended = True

    def receive(self, member: Member, message: pb.FromRank, now: float) -> None:
        """Raises ValueError for a message that no rank would send."""
        if self.elastic and member in self.elastic.spares:
            self.elastic.spares.receive(member, message)
            return
        member.heard_at = now
        match message.WhichOneof("body"):
            case "packet":
                self._relay(member, message.packet)
            case "wait" | "resumed" as body:
                member.caught_up = True
                self._set_wait(member, message.wait if body == "wait" else None, now)
            case "stepping":
                member.hello.loop.CopyFrom(message.stepping)
                self.begin_steps()
            case "stall_query":
                self._queries.ask(member, message.stall_query, now)
            case "rank_state":
                member.rank_state, member.answered_at = message.rank_state, now
                self._queries.on_rank_state(member, message.rank_state)
            case "port_report" if absent := self.absent.get(message.port_report.rank):
                self._hear_of_port(absent, message.port_report, now)
            case "departure":
                if self.elastic and (message.departure.rank, message.departure.group) == (member.rank, WHOLE_JOB):
                    self.elastic.on_goodbye(member, message.departure)
                self._hear_of(message.departure, now)
            case "next_view":
                self.views.hear_of(message.next_view, now)

    def tick(self, now: float) -> None:
        if self.elastic:
            self.elastic.tick(now)
        for member in self.absent.values():
            if now >= member.next_port_probe:
                member.next_port_probe = now + _PORT_PROBE_INTERVAL
                self._probe_port(member)
        self._find_losses(now)
        # A rank that dropped a moment ago may yet prove to be the first cause.
        drops = (member.dropped_at for member in self.absent.values())
        undecided_since = min((at for at in drops if now < at + RECONNECT_GRACE), default=math.inf)
        for key in list(self._marked):
            stall = self.stalls.get(key)
            if stall is None or (
                self.views.change(stall, now) if stall.wait.changes_view else self._judge(stall, undecided_since, now)
            ):
                del self._marked[key]
        if now >= self._cycle_due:
            self._end_cycles(now)
        self._queries.tick(now)
        self._survey.tick(now, bool(self.stalls or self.snapshot))

    def probe(self, member: Member, sequence: int, now: float) -> bool:
        """Asks a rank where it is. Returns whether an answer can come."""
        if not member.is_active:
            return False
        member.asked_at = now
        self.send(member, pb.ToRank(probe=pb.Probe(sequence=sequence)))
        return True

    def welcome(self, member: Member, max_message_size: int, peers: list[pb.PeerInfo]) -> pb.Formed:
        """What a process is told as it becomes a member. The shell adds the secret."""
        return pb.Formed(
            attempt=self.key,
            number=self.number,
            launch=self.launch,
            rank=member.rank,
            slot=member.hello.slot,
            max_message_size=max_message_size,
            peers=peers,
        )

    def ping(self, now: float) -> None:
        """Asks the members for a sign of life. An open stream is none, since its host may have fallen silent."""
        if now >= self._pinged_at + _PING_INTERVAL:
            self._pinged_at = now
            self.tell_all(pb.ToRank(ping=pb.Nothing()))

    def tell_all(self, message: pb.ToRank) -> None:
        for member in self.in_view:
            if member.is_active:
                self.send(member, message)

    def depart(self, departure: pb.Departure, now: float) -> None:
        """Takes a member out of the job without ending its stream."""
        self._record(TimedDeparture(now, departure), now)

    def root_cause(self) -> Hang | None:
        return self.elastic.root_cause() if self.elastic else None

    def lose(self, member: Member, loss: Loss, now: float, reason: str = "") -> None:
        """Gives a rank up. `reason` is what the rank is told, in place of the usual words."""
        if member.departure:
            return
        if member.connection is None:
            self._record(TimedDeparture(max(member.dropped_at, self.started_at), loss.of(member.rank)), now)
        else:
            self._record(TimedDeparture(now, loss.of(member.rank)), now)
            reason = reason or wording.stale(member.rank, loss.cause)
            self.effects.append(refuse(member.connection, reason, [member.rank], expelled=True))

    def watch_ports(self) -> None:
        """Looks for proof of the members' deaths from now on, which a quorum may need."""
        for member in self.in_view:
            if member.connection is not None:
                self._watch_port(member)
            elif not member.hello.pid:
                member.next_port_probe = self.started_at + RECONNECT_GRACE

    def check_ranks(self, *sets: pb.Ranks, one: int = 0) -> None:
        if one >= len(self.members) or not all(RankSet(ranks).fits(len(self.members)) for ranks in sets):
            raise ValueError("it names a rank outside the job")

    # ---- Bookkeeping ----

    def _watch_port(self, member: Member) -> None:
        if member.source in member.peer_info.addresses and not member.peer_info.behind_proxy:
            self.effects.append(WatchPort(self.key, member.rank, member.source, member.peer_info.port))

    def _probe_port(self, member: Member) -> None:
        if member.source and not member.peer_info.behind_proxy:
            self.effects.append(ProbePort(self.key, member.rank, member.source, member.peer_info.port))
        elif self.stalls.by_rank:  # a rank that waits is free to look
            self.send(self.members[next(iter(self.stalls.by_rank))], pb.ToRank(port_query=member.rank))

    def _hear_of_port(self, member: Member, report: pb.PortReport, now: float) -> None:
        member.port_state = PortState.OPEN if report.open else PortState.REFUSED if report.refused else PortState.SILENT
        member.silent_since = math.inf if report.open else min(member.silent_since, now)

    def _relay(self, sender: Member, packet: pb.Packet) -> None:
        self.check_ranks(one=packet.peer)
        passed_on = pb.ToRank(packet=pb.Packet(peer=sender.rank, payload=packet.payload))
        self.send(self.members[packet.peer], passed_on)

    def _set_wait(self, member: Member, first: pb.Wait | None, now: float) -> None:
        waits = [] if first is None or member.departure else [first, *first.others]
        for wait in waits:
            self.check_ranks(wait.members, wait.parties, one=wait.closed)
            stall = self.stalls.get((wait.sequence, wait.number))
            if wait.HasField("closed") and stall and (earlier := stall.waiters.get(member.rank)):
                wait.seconds = now - earlier.since  # the end of a link woke the rank, and is no progress
        member.wait, member.reported_at = first, now
        member.waiting_since = now - max((wait.seconds for wait in waits), default=0)
        for stall in self.stalls.replace(member, waits, now):
            stall.cause = self.departures.first_blocking(stall.wait)
            self._survey.want(now + _SURVEY_AFTER)
        self._marked.update({(wait.sequence, wait.number): None for wait in waits})
        if member.rank in self.stalls.blocked:
            self._cycle_due = min(self._cycle_due, now + _CONFIRMATION)

    def _hear_of(self, departure: pb.Departure, now: float) -> None:
        self.check_ranks(one=max([departure.rank, *departure.blamed]))
        if departure.kind in LOSSES:
            # An earlier master's verdict, or one that the ranks reached without any. It stands.
            for rank in departure.blamed:
                if self._believes_loss(departure, self.members[rank]):
                    self.lose(self.members[rank], Loss(departure.kind, departure.cause), now)
            if departure.group == WHOLE_JOB and not self._believes_loss(departure, self.members[departure.rank]):
                return
        self._record(TimedDeparture(now, departure), now)

    def _believes_loss(self, departure: pb.Departure, member: Member) -> bool:
        """The fence keeps views apart, so the word of a rank that was cut off need not cost a sound one."""
        is_about_now = departure.group in (WHOLE_JOB, self.views.last.id)
        return not self.is_fenced or (member.connection is None and is_about_now)

    def _record(self, item: TimedDeparture, now: float) -> None:
        departure, member = item.departure, self.members[item.departure.rank]
        if member.departure or not self.departures.add(item):
            return
        if departure.kind != pb.Departure.FINISHED:
            self.take_snapshot(now)
        if departure.group == WHOLE_JOB:
            member.departure = departure
            self.absent.pop(member.rank, None)
            self.stalls.replace(member, [], item.at)
            if departure.kind != pb.Departure.FINISHED:
                event = "rank_lost" if departure.kind in LOSSES else "rank_failed"
                self.effects.append(LogEvent(event, self.job, wording.describe_departure(departure, self.members)))
        for stall in self.stalls.values():
            if blocks(departure, stall.wait):
                stall.cause = earliest([stall.cause, item])
                self._marked[stall.key] = None
        if self.elastic:
            self.elastic.on_departure(departure, now)

    # ---- Verdicts ----

    def _find_losses(self, now: float) -> None:
        """An absence becomes a loss only once a connected rank waits, so a partition alone ends nothing."""
        # No witness has been here for longer than the attempt has.
        overdue = [m for m in self.absent.values() if now >= m.lost_at(self.liveness, self.started_at)]
        for stall in list(self.stalls.values()) if overdue else ():
            if concerned := [member for member in overdue if member.rank in stall.members]:
                witness_since = min(waiter.member.registered_at for waiter in stall.waiters.values())
                for member in concerned:
                    if now >= member.lost_at(self.liveness, witness_since):
                        self._give_up_on(member, now)

    def _give_up_on(self, member: Member, now: float) -> None:
        # Also one that has come here, if its stream broke before the greeting.
        may_be_searching = self.is_movable and not member.caught_up and member.port_state in (None, PortState.OPEN)
        if may_be_searching and now < self.started_at + self.liveness + 2 * resuming.PATIENCE:
            return  # it may be waiting at another master, which will get no majority
        if self.elastic and self.is_movable and self.views.lacks_quorum():
            self.is_deposed = True
        else:
            self.lose(member, member.loss(self.liveness), now)

    def _judge(self, stall: Stall, undecided_since: float, now: float) -> bool:
        """Returns whether the stall needs no further look until the next event that concerns it."""
        for waiter in stall.waiters.values():
            if waiter.wait.gone and waiter.wait.closed in self.absent:
                self.lose(self.absent[waiter.wait.closed], DIED, now)
        settled = True
        for waiter in list(stall.waiters.values()):
            cut_off = waiter.wait.HasField("closed")
            cause = self.departures.first_blocking(waiter.wait) if cut_off else stall.cause
            if cause and cause.at <= undecided_since:
                self._abort(stall, waiter, cause.departure)
            elif cause or cut_off:
                settled = False
                if not cause:
                    self._check_link(stall, waiter, now)
        return settled

    def _check_link(self, stall: Stall, waiter: Waiter, now: float) -> None:
        """A link has ended. If its other end still answers, then it is the network that failed."""
        member, peer = waiter.member, self.members[waiter.wait.closed]
        if peer.asked_at < member.reported_at + _CONFIRMATION:
            if now >= member.reported_at + _CONFIRMATION:
                self.probe(peer, waiter.wait.sequence, now)
        elif peer.answered_at >= peer.asked_at:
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
        self._abort(stall, waiter, verdict)

    def _abort(self, stall: Stall, waiter: Waiter, departure: pb.Departure) -> None:
        self.stalls.release(stall, waiter.member.rank)
        self.send(waiter.member, pb.ToRank(departure=departure))
