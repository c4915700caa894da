"""One formed attempt of a job: who is in it, who has left, and the verdicts on its waits.

Verdicts are pulled, not broadcast: a rank hears of a departure only when it reports a wait that the
departure strands. So a job's end costs one message a rank, and a rank that finishes early harms nobody.
Invariants: a rank leaves the job once and for good; a group has one list of survivors; of several
departures that pair a wait, the earliest is named.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
from typing import NamedTuple

from meshkit.master import stalls
from meshkit.master.effects import Door, Effect, Knock, Note, Send, refuse
from meshkit.master.member import DIED, RECONNECT_GRACE, Member, fell_silent
from meshkit.master.stalls import CallKey, Stall
from meshkit.protocol import WHOLE_JOB, RankSet, pack_ranks, strands
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb

# A dying process closes its stream a moment before its port.
_FIRST_KNOCK, _KNOCK_INTERVAL = 0.2, 1.0
# How long a broken link or a cycle of waits must stand before it is believed.
_CONFIRMATION = 0.5
_ANSWER_TIME = 0.5
# Closed groups are remembered only so that a rank which still calls in one is told.
_MOST_CLOSED_GROUPS = 4096


class _Exit(NamedTuple):
    at: float
    departure: pb.Departure


@dataclasses.dataclass
class _Inquest:
    opened_at: float
    probed: list[Member]
    askers: dict[int, bool] = dataclasses.field(default_factory=dict)  # rank: final
    arrived: set[int] = dataclasses.field(default_factory=set)


class Attempt:
    def __init__(
        self, job: str, key: bytes, number: int, size: int, liveness: float, now: float, effects: list[Effect]
    ) -> None:
        self.job, self.key, self.number = job, key, number
        self.members = [Member(rank) for rank in range(size)]
        self._liveness = liveness
        self._started_at = now
        self._effects = effects
        # Neither connected nor departed.
        self._absent = {member.rank: member for member in self.members}
        self._connected = 0
        # Those whose wait has had no verdict yet.
        self._waiting: dict[int, Member] = {}
        self._exits: list[_Exit] = []  # earliest first
        self._left_groups: set[tuple[int, int, int]] = set()
        self._survivors: dict[int, pb.NextView] = {}
        self._inquests: dict[CallKey, _Inquest] = {}
        self._warned_at = -math.inf

    @property
    def intact(self) -> bool:
        return not self._absent and not any(member.departure for member in self.members)

    def is_over(self, now: float) -> bool:
        return not self._connected and all(
            now >= member.lost_at(self._liveness, self._started_at) for member in self._absent.values()
        )

    def first_failure(self) -> pb.Departure | None:
        return next((departure for _, departure in self._exits if departure.kind != pb.Departure.FINISHED), None)

    def stalls(self) -> dict[CallKey, Stall]:
        return stalls.find_stalls(self._waiting.values())

    # ---- Events ----

    def register(self, member: Member, now: float) -> None:
        """Takes in a rank that has not departed, in place of any earlier stream of its own."""
        self._connected += self.members[member.rank].connection is None
        self.members[member.rank] = member
        member.registered_at = member.heard_at = now
        self._absent.pop(member.rank, None)
        self._waiting.pop(member.rank, None)

    def dropped(self, member: Member, now: float) -> None:
        member.connection, member.dropped_at = None, now
        self._connected -= 1
        self._set_wait(member, None, now)
        if not member.departure:
            self._absent[member.rank] = member
            # Behind a NAT or a forwarder, a knock would reach some other machine.
            if member.source in member.peer_info.addresses:
                member.next_knock = now + _FIRST_KNOCK
            else:
                member.door = Door.SILENT

    def knocked(self, rank: int, door: Door) -> None:
        if rank in self._absent:
            self._absent[rank].door = door

    def receive(self, member: Member, message: pb.FromRank, now: float) -> None:
        """Raises ValueError for a message that no rank would send."""
        member.heard_at = now
        match message.WhichOneof("body"):
            case "packet":
                self._relay(member, message.packet)
            case "wait":
                self._check_ranks(message.wait.members, message.wait.parties, one=message.wait.closed)
                self._set_wait(member, message.wait, now)
            case "resumed":
                self._set_wait(member, None, now)
            case "stall_query":
                self._inquire(member, message.stall_query.final, now)
            case "rank_state":
                self._locate(member, message.rank_state, now)
            case "departure":
                departure = message.departure
                self._check_ranks(one=max([departure.rank, *departure.blamed]))
                self._hear_of(departure, now)
            case "next_view":
                self._check_ranks(message.next_view.survivors, message.next_view.lost)
                self._survivors.setdefault(message.next_view.group, message.next_view)
                for rank in RankSet(message.next_view.lost):
                    self._lose(self.members[rank], "was gone or silent when the others regrouped", now)

    def tick(self, now: float) -> None:
        for member in self._absent.values():
            if now >= member.next_knock:
                member.next_knock = now + _KNOCK_INTERVAL
                self._effects.append(Knock(self.key, member.rank, member.source, member.peer_info.port))
        for stall in self.stalls().values():
            self._find_losses(stall, now)
            if stall.wait.regroup:
                self._regroup(stall)
            else:
                self._judge(stall, now)
        self._end_deadlock(now)
        self._close_inquests(now)

    def probe(self, member: Member, channel: int, now: float) -> bool:
        """Asks a rank where it is. Returns whether an answer can come."""
        if member.connection is None or member.departure:
            return False
        member.probed_at = now
        self._send(member, pb.ToRank(probe=pb.Probe(channel=channel)))
        return True

    # ---- Bookkeeping ----

    def _send(self, member: Member, message: pb.ToRank) -> None:
        if member.connection is not None:
            self._effects.append(Send(member.connection, message))

    def _check_ranks(self, *sets: pb.Ranks, one: int = 0) -> None:
        if one >= len(self.members) or not all(RankSet(ranks).fits(len(self.members)) for ranks in sets):
            raise ValueError("it names a rank outside the job")

    def _relay(self, sender: Member, packet: pb.Packet) -> None:
        self._check_ranks(one=packet.peer)
        passed_on = pb.ToRank(packet=pb.Packet(peer=sender.rank, payload=packet.payload))
        self._send(self.members[packet.peer], passed_on)

    def _set_wait(self, member: Member, wait: pb.Wait | None, now: float) -> None:
        member.wait = wait
        self._waiting.pop(member.rank, None)
        if wait is not None:
            member.reported_at, member.waiting_since = now, now - wait.seconds
            self._waiting[member.rank] = member

    def _hear_of(self, departure: pb.Departure, now: float) -> None:
        if departure.kind == pb.Departure.LOST:
            # An earlier master's verdict, or one that the ranks reached without any. It stands.
            for rank in departure.blamed:
                self._lose(self.members[rank], departure.cause, now)
        self._record(departure, now)

    def _record(self, departure: pb.Departure, at: float) -> None:
        member = self.members[departure.rank]
        if member.departure or _identity(departure) in self._left_groups:
            return
        bisect.insort(self._exits, _Exit(at, departure), key=lambda item: item.at)
        if departure.group == WHOLE_JOB:
            member.departure = departure
            self._absent.pop(member.rank, None)
            self._waiting.pop(member.rank, None)
            if departure.kind != pb.Departure.FINISHED:
                event = "rank_lost" if departure.kind == pb.Departure.LOST else "rank_failed"
                self._effects.append(Note(event, self.job, stalls.describe_departure(departure, self.members)))
            return
        self._left_groups.add(_identity(departure))
        if len(self._left_groups) > _MOST_CLOSED_GROUPS + 4 * len(self.members):
            oldest = next(item for item in self._exits if item.departure.group != WHOLE_JOB)
            self._exits.remove(oldest)
            self._left_groups.remove(_identity(oldest.departure))

    def _lose(self, member: Member, cause: str, now: float) -> None:
        if member.departure:
            return
        lost = pb.Departure(rank=member.rank, kind=pb.Departure.LOST, blamed=[member.rank], cause=cause)
        if member.connection is None:
            self._record(lost, member.dropped_at)
        else:
            self._record(lost, now)
            self._effects.append(refuse(member.connection, stale(member.rank, cause), [member.rank]))

    # ---- Verdicts ----

    def _find_losses(self, stall: Stall, now: float) -> None:
        """An absence becomes a loss only once a connected rank waits, so a partition alone ends nothing."""
        waiters = stall.waiters.values()
        witness_since = min(member.registered_at for member in waiters)
        seen_gone = {member.wait.closed for member in waiters if member.wait and member.wait.gone}
        for member in [m for m in self._absent.values() if m.rank in stall.members]:
            if member.rank in seen_gone:
                self._lose(member, DIED, now)
            elif now >= member.lost_at(self._liveness, witness_since):
                dead = member.seems_dead(self._liveness)
                self._lose(member, DIED if dead else fell_silent(self._liveness), now)

    def _judge(self, stall: Stall, now: float) -> None:
        # A rank that dropped a moment ago may yet prove to be the first cause.
        undecided_since = min(
            (m.dropped_at for m in self._absent.values() if now < m.dropped_at + RECONNECT_GRACE),
            default=math.inf,
        )
        for member in stall.waiters.values():
            assert member.wait is not None
            first = next((item for item in self._exits if strands(item.departure, member.wait)), None)
            if first is None and member.wait.HasField("closed"):
                self._check_link(member, member.wait, now)
            elif first is not None and first.at <= undecided_since:
                self._pronounce(member, first.departure)

    def _check_link(self, member: Member, wait: pb.Wait, now: float) -> None:
        """A link has ended. If its other end still answers, then it is the network that failed."""
        peer = self.members[wait.closed]
        if peer.probed_at < member.reported_at + _CONFIRMATION:
            if now >= member.reported_at + _CONFIRMATION:
                self.probe(peer, wait.channel, now)
        elif peer.located_at >= peer.probed_at:
            cause = (
                f"the connection between rank {member.rank} ({member.process}) and rank {peer.rank} "
                f"({peer.process}) broke, although both still run: check the network between them"
            )
            self._blame(member, pb.Departure.DISCONNECTED, [member.rank, peer.rank], cause)

    def _end_deadlock(self, now: float) -> None:
        settled = [m for m in self._waiting.values() if now >= m.reported_at + _CONFIRMATION]
        cycle = stalls.find_deadlock(stalls.find_stalls(settled))
        if cycle:
            members = [member for stall in cycle for member in stall.waiters.values()]
            cause = stalls.describe_deadlock(cycle)
            for member in members:
                self._blame(member, pb.Departure.DEADLOCKED, [m.rank for m in members[:1024]], cause)

    def _blame(self, member: Member, kind: pb.Departure.Kind, blamed: list[int], cause: str) -> None:
        assert member.wait is not None
        verdict = pb.Departure(rank=member.rank, group=member.wait.group, kind=kind, blamed=blamed, cause=cause)
        self._pronounce(member, verdict)

    def _pronounce(self, member: Member, departure: pb.Departure) -> None:
        self._waiting.pop(member.rank, None)
        self._send(member, pb.ToRank(departure=departure))

    def _regroup(self, stall: Stall) -> None:
        group = stall.wait.group
        if group not in self._survivors:
            closed = {
                departure.rank
                for _, departure in self._exits
                if departure.group == group and departure.kind == pb.Departure.FINISHED
            }
            if not all(self.members[rank].departure or rank in closed for rank in stall.others()):
                return
            survivors = pack_ranks(rank for rank in stall.waiters if not self.members[rank].departure)
            ends = {rank: self.members[rank].departure for rank in stall.parties}
            lost = pack_ranks(rank for rank, end in ends.items() if end and end.kind == pb.Departure.LOST)
            self._survivors[group] = pb.NextView(group=group, survivors=survivors, lost=lost)
        for member in stall.waiters.values():
            self._waiting.pop(member.rank, None)
            self._send(member, pb.ToRank(next_view=self._survivors[group]))

    # ---- Who is missing? ----

    def _inquire(self, member: Member, final: bool, now: float) -> None:
        if member.rank not in self._waiting or member.wait is None:
            return
        if not final:
            # One warning for the job: the first to ask gets it, and the rest are covered by it.
            if now - self._warned_at < 0.9 * (now - member.waiting_since) / 2:
                return
            self._warned_at = now
        key = (member.wait.channel, member.wait.number)
        if key not in self._inquests:
            others = [self.members[rank] for rank in self.stalls()[key].others()]
            self._inquests[key] = _Inquest(now, [m for m in others if self.probe(m, key[0], now)])
        self._inquests[key].askers[member.rank] = final

    def _locate(self, member: Member, rank_state: pb.RankState, now: float) -> None:
        member.rank_state, member.located_at = rank_state, now
        for (channel, number), inquest in self._inquests.items():
            if channel == rank_state.channel and rank_state.entered >= number:
                inquest.arrived.add(member.rank)

    def _close_inquests(self, now: float) -> None:
        for key, inquest in list(self._inquests.items()):
            answered = all(member.located_at >= inquest.opened_at for member in inquest.probed)
            if not answered and now < inquest.opened_at + _ANSWER_TIME:
                continue
            del self._inquests[key]
            stall = self.stalls().get(key)
            if stall is None:
                continue
            # If all have arrived, then whoever is in the call and does not wait is holding it up.
            missing = self.missing_from(stall, inquest.arrived) or self.missing_from(stall, set())
            text = stalls.describe_stall(stall, missing, now)
            for rank in inquest.askers.keys() & stall.waiters.keys():
                finding = pb.Finding(text=text, missing=[m.rank for m in missing[:1024]], final=inquest.askers[rank])
                self._send(self.members[rank], pb.ToRank(finding=finding))

    def missing_from(self, stall: Stall, arrived: set[int]) -> list[Member]:
        def completed(member: Member) -> bool:
            calls = member.departure.completed.get(stall.wait.channel, 0) if member.departure else 0
            return calls >= stall.wait.number

        others = [self.members[rank] for rank in stall.others() if rank not in arrived]
        return [member for member in others if not completed(member)]


def _identity(departure: pb.Departure) -> tuple[int, int, int]:
    return departure.group, departure.rank, departure.kind


def stale(rank: int, cause: str) -> str:
    return f"rank {rank} is stale: the job gave it up, because it {printable(cause)}. Restart this process"
