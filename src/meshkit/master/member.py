"""What the master knows of one rank, and when its absence counts as a loss."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from meshkit.master.effects import PortState
from meshkit.text import format_duration, printable
from meshkit.v1 import master_pb2 as pb

# A live rank whose stream was merely reset is back well within this time.
RECONNECT_GRACE = 1.0


class Loss(NamedTuple):
    """How a job has lost a rank."""

    kind: pb.Departure.Kind
    # Completes a sentence about the rank.
    cause: str

    def of(self, rank: int) -> pb.Departure:
        return pb.Departure(rank=rank, kind=self.kind, blamed=[rank], cause=self.cause)


DIED = Loss(pb.Departure.DIED, "is gone: its process ended without a word (killed, crashed or out of memory)")
LEFT_OUT = Loss(pb.Departure.LOST, "was gone or silent when the others regrouped")


@dataclasses.dataclass(eq=False)
class Member:
    rank: int
    hello: pb.Hello = dataclasses.field(default_factory=pb.Hello)
    connection: int | None = None
    # The IP address that its stream came from.
    source: str = ""
    peer_info: pb.PeerInfo = dataclasses.field(default_factory=pb.PeerInfo)
    registered_at: float = -math.inf
    heard_at: float = -math.inf
    # Minus infinity for a rank that this master has never seen.
    dropped_at: float = -math.inf
    port_state: PortState | None = None
    next_port_probe: float = math.inf
    # A watch on its port has seen its process end.
    has_ended: bool = False
    # Behind a proxy, only its peers can tell whether it lives. Since when they have had no answer at its port.
    silent_since: float = math.inf
    # A rank that registers again first repeats what it knows. Until it has, that knowledge may be missing here.
    caught_up: bool = False
    # Set once, for good, when it leaves the job.
    departure: pb.Departure | None = None
    # Until then it may commit steps, wherever it is.
    leased_until: float = -math.inf

    # Its first wait, which holds any others.
    wait: pb.Wait | None = None
    waiting_since: float = 0.0
    reported_at: float = 0.0
    asked_at: float = -math.inf
    rank_state: pb.RankState | None = None
    answered_at: float = -math.inf

    @property
    def process(self) -> str:
        if not self.hello.pid:
            return "not registered"
        return f"{printable(self.hello.host, 255)}, pid {self.hello.pid}"

    @property
    def is_silent(self) -> bool:
        """Whether the last probe is unanswered."""
        return self.answered_at < self.asked_at

    @property
    def is_active(self) -> bool:
        """Whether it is connected, and has not left the job."""
        return self.connection is not None and not self.departure

    def loss(self, liveness_timeout: float) -> Loss:
        """What its absence comes down to."""
        if self.seems_dead(liveness_timeout):
            return DIED
        silence = format_duration(liveness_timeout)
        return Loss(pb.Departure.LOST, f"has not answered for {silence}: it is frozen or cut off")

    def seems_dead(self, liveness_timeout: float) -> bool:
        """Whether its stream ended as a process's end does, and not after a long silence."""
        if self.port_state is PortState.SILENT and not self.peer_info.behind_proxy:  # a firewall may hide its port
            return self.dropped_at - self.heard_at < liveness_timeout / 2
        return self.port_state is PortState.REFUSED

    def lost_at(self, liveness_timeout: float, witness_since: float) -> float:
        """When this absent rank counts as lost, to a witness that has been connected since the given time."""
        if self.peer_info.behind_proxy and self.port_state is not PortState.REFUSED:
            # Only after the next probe, which may yet find it.
            return max(self.silent_since, witness_since) + liveness_timeout + RECONNECT_GRACE
        if self.port_state is not PortState.REFUSED and witness_since > self.dropped_at:
            # The witness was away too, so the fault may have been the master's own.
            return witness_since + liveness_timeout
        if self.seems_dead(liveness_timeout):
            return self.dropped_at + RECONNECT_GRACE
        return max(self.dropped_at + RECONNECT_GRACE, self.heard_at + liveness_timeout)

    def forgotten_at(self, liveness_timeout: float, started_at: float) -> float:
        """When an attempt with no connected rank need wait no longer for this one. It can register again later."""
        if self.peer_info.behind_proxy:
            return max(self.dropped_at, started_at) + liveness_timeout
        return self.lost_at(liveness_timeout, started_at)


# Takes the place of each member that left an elastic job some views ago, so that a job may lose any number.
RETIRED = Member(0, departure=pb.Departure(kind=pb.Departure.LOST, cause="was left out when the others regrouped"))
