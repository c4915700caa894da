"""A formed job on the master: who is in it, who has left, and which waits must be aborted. It does no I/O.

An attempt is one forming of a job; a restart makes another. When a rank dies:

1. Its stream ends without a goodbye (`dropped`). So does that of a frozen rank, once it has missed gRPC's pings for up
   to `liveness_timeout`. The rank is now absent, and the master probes its port.
2. Each rank that needs it reports a wait (`_set_wait`). The waits in one call are a stall.
3. The absent rank is given up (`lose`): at once if a waiter has found its link ended and its port closed, and otherwise
   when the time that `member.py` allows has passed. That records its departure.
4. The departure is sent to each waiter whose call it blocks (`_abort`), and that call raises.

The rules:

- A rank hears of a departure only when it reports a wait that the departure blocks (`protocol.blocks`). If rank 2 exits
  after call 9, a rank that is still in call 9 is told nothing, and one in call 10 is aborted. So a job's end costs one
  message a rank. A rank that has died lists no calls as completed, and so blocks every wait in its groups.
- Of several departures that block a wait, the earliest is named. A rank that gives up repeats that cause in its own
  departure, so all blame the same rank.
- An absent rank is given up only while a connected rank waits for it. A job that is merely cut off from its master goes
  on.
- A rank leaves the job once, and for good.
- Ranks that wait for each other in a cycle are aborted, and so are two live ranks whose link has broken.
- A tick looks only at the stalls that an event has marked, and at what is due.

Changes of view are in `views`, and what steps() adds is in `regrouping`.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from meshkit.master import wording
from meshkit.master.departures import Departures, TimedDeparture, earliest
from meshkit.master.effects import Effect, LogEvent, PortState, ProbePort, WatchPort, refuse
from meshkit.master.job import MOST_HANGS, Hang, RunningJob
from meshkit.master.member import DIED, RECONNECT_GRACE, Loss, Member
from meshkit.master.regrouping import ElasticState
from meshkit.master.stall_queries import StallQueries
from meshkit.master.stalls import CallKey, Stall, Stalls, Waiter
from meshkit.master.surveys import Survey
from meshkit.master.views import Views
from meshkit.protocol import LOSSES, WHOLE_JOB, RankSet, blocks
from meshkit.v1 import master_pb2 as pb

# A dying process closes its stream a moment before its port.
_FIRST_PORT_PROBE = 0.2
_PORT_PROBE_INTERVAL = 1.0
# How long a broken link or a cycle of waits must stand before it is believed.
_CONFIRMATION = 0.5
# How long after a wait is reported the ranks' stacks are fetched, in case the job does not live to its first warning.
_SURVEY_AFTER = 0.5
_STATUS_SURVEY_TIMEOUT = 0.4
_PING_INTERVAL = 0.5
_MOST_RANKS_BLAMED = 1024
# How long ranks wait for a majority at an embedded master that they have started. See `resuming`.
TAKEOVER_TIMEOUT = 3.0


class Attempt(RunningJob):
    """One forming of a job. Its `members` are indexed by their ids, which for the first ones are their ranks."""

    def __init__(
        self,
        description: pb.Hello,
        is_own: bool,
        now: float,
        effects: list[Effect],
        random_bytes: Callable[[int], bytes],
    ) -> None:
        """`description` is like the hello of a rank that resumes. `is_own` says that this master has formed the job."""
        resume, size = description.resume, description.world_size
        super().__init__(description.job, f"attempt {resume.number}", size, description.liveness_timeout, effects)
        self.key = resume.attempt
        self.number = resume.number
        self.launch = resume.launch
        self.launch_size = size
        self.is_named = description.is_named
        self.several_hosts = resume.several_hosts
        # How often an embedded master has moved, and whether it can: another host starts one if it dies.
        self.epoch = resume.epoch
        self.is_movable = description.embedded and self.several_hosts
        self.started_at = now
        # The Hello.join_id of each rank that this master has formed it of.
        self.joiners: list[int] = []
        self.stalls = Stalls()
        self.departures = Departures(size)
        self.views = Views(self, is_own, random_bytes)
        # Set once a rank has begun steps().
        self.elastic: ElasticState | None = None
        # This master cannot reach a quorum, and must let its ranks look for another master.
        self.is_deposed = False
        # This master has granted a member a lease.
        self.is_leased = False
        # By rank, the members that are neither connected nor departed.
        self.absent = {member.rank: member for member in self.members}
        self._has_proxy = False
        self._pinged_at = -math.inf
        self._queries = StallQueries(self, self.stalls)
        # The stalls that the next tick must look at, in order; and when it must next look for a deadlock.
        self._marked: dict[CallKey, None] = {}
        self._cycle_due = math.inf
        if description.steps:
            self.begin_steps()
        elif self.is_movable:
            self.watch_ports()

    @property
    def uses_quorum(self) -> bool:
        """Whether another master could carry the job on, so that quorums must keep their views apart."""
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
        """Whether no member is active or may come back, and no lease is running."""
        if any(member.is_active for member in self.members):
            return False
        may_return = any(now < member.forgotten_at(self.liveness, self.started_at) for member in self.absent.values())
        return not may_return and now >= self.leased_until()

    def leased_until(self) -> float:
        """Returns when the last lease runs out that a process may still use. One that was given up may not know it."""
        holders = (m for m in self.members if not m.has_ended and (not m.departure or m.departure.kind in LOSSES))
        return max((member.leased_until for member in holders), default=-math.inf)

    def hangs(self, now: float) -> list[Hang]:
        hangs = []
        for stall in sorted(self.stalls.values(), key=lambda stall: stall.longest_waiter.since)[:MOST_HANGS]:
            missing = stall.missing(self.members)
            at_fault = [member.rank for member in missing if not member.wait]
            hangs.append(Hang(wording.describe_stall(stall, missing, now), at_fault))
        return hangs

    def failures(self) -> list[TimedDeparture]:
        return [
            item
            for item in self.departures.failures()
            if not self.views.has_recovered_from(item) and not item.departure.moves_on
        ]

    # ---- Events ----

    def begin_steps(self) -> None:
        if not self.elastic:
            self.elastic = ElasticState(self)
            self.watch_ports()

    def register(self, member: Member, now: float) -> None:
        """Takes in the new stream of a rank that has not departed."""
        before = self.members[member.rank]
        if before.connection is None:
            self.connected += 1
        self.members[member.rank] = member
        member.registered_at = member.heard_at = now
        member.leased_until = max(member.leased_until, before.leased_until)
        self.absent.pop(member.rank, None)
        self._set_wait(member, None, now)
        if not self.absent:
            self._discard_needless_snapshot()
            self.views.on_all_present()
        if self.uses_quorum:
            self._watch_port(member)
        if member.peer_info.behind_proxy and not self._has_proxy:
            self._has_proxy = True
            for other in self.absent.values():
                if not other.has_registered:  # this master has not seen it, but it will have come the same way
                    other.peer_info.behind_proxy = True
                    other.next_port_probe = now + RECONNECT_GRACE

    def dropped(self, member: Member, now: float) -> None:
        if self.elastic and member in self.elastic.spares:
            self.elastic.spares.remove(member)
            return
        if member.last_will:
            self._record(TimedDeparture(now, member.last_will), now)
        if not member.departure:
            self.take_snapshot(now)
        member.connection = None
        member.dropped_at = now
        self.connected -= 1
        self._set_wait(member, None, now)
        if not member.departure:
            self.absent[member.rank] = member
            if member.peer_info.behind_proxy or member.source in member.peer_info.addresses:
                member.next_port_probe = now + _FIRST_PORT_PROBE
            else:  # behind a NAT or a forwarder, a probe would reach some other machine
                member.port_state = PortState.SILENT

    def port_probed(self, rank: int, state: PortState) -> None:
        if rank in self.absent:
            self.absent[rank].port_state = state

    def has_port(self, rank: int, port: int) -> bool:
        return rank < len(self.members) and self.members[rank].peer_info.port == port

    def port_closed(self, rank: int, port: int) -> None:
        if self.has_port(rank, port):
            self.members[rank].has_ended = True

    def receive(self, member: Member, message: pb.FromRank, now: float) -> None:
        if self.elastic and member in self.elastic.spares:
            self.elastic.spares.receive(member, message)
            return
        member.heard_at = now
        match message.WhichOneof("body"):
            case "packet":
                self._relay(member, message.packet)
            case "wait" | "resumed" as body:
                member.caught_up = True  # one of the two ends what a rank repeats on a new stream
                self._set_wait(member, message.wait if body == "wait" else None, now)
            case "loop_started":
                member.hello.loop.CopyFrom(message.loop_started)
                self.begin_steps()
            case "stall_query":
                self._queries.ask(member, message.stall_query, now)
            case "rank_state":
                self.surveys.on_answer(member, message.rank_state, now)
            case "port_report":
                self._on_port_report(message.port_report, now)
            case "departure":
                if self.elastic and (message.departure.rank, message.departure.group) == (member.rank, WHOLE_JOB):
                    self.elastic.on_goodbye(member, message.departure, now)
                self._on_departure(message.departure, now)
            case "last_will":
                self._store_will(member, message.last_will)
            case "next_view":
                self.views.on_repeated_view(message.next_view, now)

    def tick(self, now: float) -> None:
        if self.elastic:
            self.elastic.tick(now)
        for member in self.absent.values():
            if now >= member.next_port_probe:
                member.next_port_probe = now + _PORT_PROBE_INTERVAL
                self._probe_port(member)
        self._find_losses(now)
        self._review_marked_stalls(now)
        if now >= self._cycle_due:
            self._end_deadlocks(now)
        self._queries.tick(now)
        self.surveys.tick(now, bool(self.stalls or self.snapshot), pb.StateRequest())

    # ---- For the master's other parts ----

    def survey_for_status(self, now: float) -> Survey:
        # The ranks that do not wait matter most, so they are asked first.
        members = sorted(self.members, key=lambda member: member.wait is not None)
        return self.surveys.start(members, pb.StateRequest(), now, _STATUS_SURVEY_TIMEOUT)

    def welcome(self, member: Member, max_message_size: int, peers: list[pb.PeerInfo]) -> pb.Formed:
        """Returns what a process is told as it becomes a member. The server adds the secret as it sends this."""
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
        """Gives a rank up, and expels it if it is connected. `reason` replaces the words that it is then told."""
        if member.departure:
            return
        if member.connection is None:
            self._record(TimedDeparture(max(member.dropped_at, self.started_at), loss.of(member.rank)), now)
        else:
            self._record(TimedDeparture(now, loss.of(member.rank)), now)
            reason = reason or wording.describe_expulsion(member.rank, loss.cause)
            self.effects.append(refuse(member.connection, reason, [member.rank], expelled=True))

    def watch_ports(self) -> None:
        """Looks for proof of the members' deaths from now on, which a quorum may need."""
        for member in self.in_view:
            if member.connection is not None:
                self._watch_port(member)
            elif not member.has_registered:
                member.next_port_probe = self.started_at + RECONNECT_GRACE

    def check_ranks(self, *sets: pb.Ranks, one: int = 0) -> None:
        """Raises ValueError unless all the given ranks are members."""
        if one >= len(self.members) or not all(RankSet(ranks).fits(len(self.members)) for ranks in sets):
            raise ValueError("it names a rank outside the job")

    # ---- Bookkeeping ----

    def _watch_port(self, member: Member) -> None:
        if member.source in member.peer_info.addresses and not member.peer_info.behind_proxy:
            self.effects.append(WatchPort(self.key, member.rank, member.source, member.peer_info.port))

    def _probe_port(self, member: Member) -> None:
        if member.source and not member.peer_info.behind_proxy:
            self.effects.append(ProbePort(self.key, member.rank, member.source, member.peer_info.port))
        elif self.stalls.by_rank:  # the master cannot reach the port, and a rank that waits has time to try
            prober = self.members[next(iter(self.stalls.by_rank))]
            self.send(prober, pb.ToRank(port_query=member.rank))

    def _on_port_report(self, report: pb.PortReport, now: float) -> None:
        member = self.absent.get(report.rank)
        if member is None:
            return
        if report.open:
            member.port_state = PortState.OPEN
            member.silent_since = math.inf
        else:
            member.port_state = PortState.REFUSED if report.refused else PortState.SILENT
            member.silent_since = min(member.silent_since, now)

    def _relay(self, sender: Member, packet: pb.Packet) -> None:
        self.check_ranks(one=packet.peer)
        passed_on = pb.ToRank(packet=pb.Packet(peer=sender.rank, payload=packet.payload))
        self.send(self.members[packet.peer], passed_on)

    def _set_wait(self, member: Member, first: pb.Wait | None, now: float) -> None:
        """Replaces a rank's waits by `first` and those inside it. None says that it waits no more."""
        waits = [] if first is None or member.departure else [first, *first.others]
        for wait in waits:
            self.check_ranks(wait.members, wait.parties, one=wait.closed_peer)
            stall = self.stalls.get((wait.sequence, wait.number))
            if wait.HasField("closed_peer") and stall and (earlier := stall.waiters.get(member.rank)):
                wait.seconds = now - earlier.since  # the end of a link woke the rank, and is no progress
        member.wait = first
        member.reported_at = now
        member.waiting_since = now - max((wait.seconds for wait in waits), default=0)
        for stall in self.stalls.replace(member, waits, now):
            stall.cause = self.departures.first_blocking(stall.wait)
            self.surveys.schedule_refresh(now + _SURVEY_AFTER)
        self._marked.update({(wait.sequence, wait.number): None for wait in waits})
        if member.rank in self.stalls.blocked:
            self._cycle_due = min(self._cycle_due, now + _CONFIRMATION)

    def _on_departure(self, departure: pb.Departure, now: float) -> None:
        """Takes a departure that a rank reports: its own, or one that it has heard of."""
        self.check_ranks(one=max([departure.rank, *departure.blamed]))
        if departure.kind in LOSSES:
            # An earlier master has given these ranks up, or their peers have without any. That stands.
            for rank in departure.blamed:
                if self._believes_loss(departure, self.members[rank]):
                    self.lose(self.members[rank], Loss(departure.kind, departure.cause), now)
            if departure.group == WHOLE_JOB and not self._believes_loss(departure, self.members[departure.rank]):
                return
        self._record(TimedDeparture(now, departure), now)

    def _store_will(self, member: Member, will: pb.Departure) -> None:
        if (will.rank, will.group, will.kind) != (member.rank, WHOLE_JOB, pb.Departure.FINISHED):
            raise ValueError("a last will is a member's own goodbye")
        member.last_will = will
        self.send(member, pb.ToRank(will_is_stored=pb.Nothing()))

    def _believes_loss(self, departure: pb.Departure, member: Member) -> bool:
        """Whether to accept a rank's word that `member` is lost.

        Under a quorum the master must have lost that member too, since the rank that reports may be the one cut off.
        """
        is_about_now = departure.group in (WHOLE_JOB, self.views.last.id)
        return not self.uses_quorum or (member.connection is None and is_about_now)

    def _record(self, item: TimedDeparture, now: float) -> None:
        """Records a departure, and marks the stalls that it blocks."""
        departure = item.departure
        member = self.members[departure.rank]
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
                self.note_loss(member, departure, item.at)
        for stall in self.stalls.values():
            if blocks(departure, stall.wait):
                stall.cause = earliest([stall.cause, item])
                self._marked[stall.key] = None
        if self.elastic:
            self.elastic.on_departure(departure, now)

    # ---- Losses and aborts ----

    def _find_losses(self, now: float) -> None:
        """Gives up each absent rank whose time has passed, if a connected rank waits in a group with it."""
        # No waiter has been here for longer than the attempt has, so this rules most ranks out cheaply.
        overdue = [m for m in self.absent.values() if now >= m.lost_at(self.liveness, self.started_at)]
        if not overdue:
            return
        for stall in list(self.stalls.values()):
            if concerned := [member for member in overdue if member.rank in stall.members]:
                witness_since = min(waiter.member.registered_at for waiter in stall.waiters.values())
                for member in concerned:
                    if now >= member.lost_at(self.liveness, witness_since):
                        self._give_up_on(member, now)

    def _give_up_on(self, member: Member, now: float) -> None:
        """Loses an absent rank, unless it may still be looking for this master, or this master has no quorum."""
        if self.is_movable and member.port_state in (None, PortState.OPEN) and now < self._search_ends_at(member):
            return  # it may be waiting at another master, which will get no majority
        if self.elastic and self.is_movable and self.views.lacks_quorum():
            self.is_deposed = True
        else:
            self.lose(member, member.loss(self.liveness), now)

    def _search_ends_at(self, member: Member) -> float:
        """Returns by when an absent rank that lives has found this master, even if it has tried another one first."""
        if not member.caught_up:  # it has never been here, or its stream broke before the greeting
            return self.started_at + self.liveness + 2 * TAKEOVER_TIMEOUT
        return member.dropped_at + 2 * TAKEOVER_TIMEOUT if member.has_hung_up(self.liveness) else -math.inf

    def _review_marked_stalls(self, now: float) -> None:
        # A rank that dropped a moment ago may yet prove to be the first cause, so no later cause is named for now.
        drops = (member.dropped_at for member in self.absent.values())
        undecided_since = min((at for at in drops if now < at + RECONNECT_GRACE), default=math.inf)
        for key in list(self._marked):
            stall = self.stalls.get(key)
            if stall is None:
                is_settled = True
            elif stall.wait.changes_view:
                is_settled = self.views.change(stall, now)
            else:
                is_settled = self._abort_if_blocked(stall, undecided_since, now)
            if is_settled:
                del self._marked[key]

    def _abort_if_blocked(self, stall: Stall, undecided_since: float, now: float) -> bool:
        """Aborts the waits that a departure blocks. Returns False if the next tick must look at the stall again."""
        for waiter in stall.waiters.values():
            if waiter.wait.peer_is_gone and waiter.wait.closed_peer in self.absent:
                self.lose(self.absent[waiter.wait.closed_peer], DIED, now)
        settled = True
        for waiter in list(stall.waiters.values()):
            cut_off = waiter.wait.HasField("closed_peer")
            cause = self.departures.first_blocking(waiter.wait) if cut_off else stall.cause
            if cause and cause.at <= undecided_since:
                self._abort(stall, waiter, cause.departure)
            elif cause or cut_off:
                settled = False
                if not cause:
                    self._check_link(stall, waiter, now)
        return settled

    def _check_link(self, stall: Stall, waiter: Waiter, now: float) -> None:
        """Aborts a wait on a link that has ended, if the peer still answers. Then it is the network that failed."""
        member, peer = waiter.member, self.members[waiter.wait.closed_peer]
        ask_at = member.reported_at + _CONFIRMATION
        if peer.asked_at < ask_at:
            if now >= ask_at and peer.is_active:
                peer.asked_at = now  # it counts as silent until it answers
                self.surveys.start([peer], pb.StateRequest(), now)
        elif not peer.is_silent:
            cause = (
                f"the connection between rank {member.rank} ({member.process}) and rank {peer.rank} "
                f"({peer.process}) broke, although both still run: check the network between them"
            )
            self._abort_for(stall, waiter, pb.Departure.DISCONNECTED, [member.rank, peer.rank], cause)

    def _end_deadlocks(self, now: float) -> None:
        while cycle := self.stalls.find_cycle(now - _CONFIRMATION):
            waiters = [(stall, waiter) for stall in cycle for waiter in stall.waiters.values()]
            blamed = sorted({waiter.member.rank for _, waiter in waiters})[:_MOST_RANKS_BLAMED]
            cause = wording.describe_deadlock(cycle)
            for stall, waiter in waiters:
                self._abort_for(stall, waiter, pb.Departure.DEADLOCKED, blamed, cause)
        unconfirmed = [m.reported_at for m in self.stalls.blocked.values() if m.reported_at > now - _CONFIRMATION]
        self._cycle_due = min(unconfirmed, default=math.inf) + _CONFIRMATION

    def _abort_for(self, stall: Stall, waiter: Waiter, kind: pb.Departure.Kind, blamed: list[int], cause: str) -> None:
        """Aborts a wait for a cause that is no rank's departure. It is sent as the waiter's own."""
        departure = pb.Departure(rank=waiter.member.rank, group=stall.wait.group, kind=kind, blamed=blamed, cause=cause)
        self._abort(stall, waiter, departure)

    def _abort(self, stall: Stall, waiter: Waiter, departure: pb.Departure) -> None:
        self.stalls.release(stall, waiter.member.rank)
        self.send(waiter.member, pb.ToRank(departure=departure))
