"""What the master knows of one rank, and the rules by which its absence becomes a loss.

A rank is absent once its stream has ended without a goodbye. Liveness is HTTP/2 pings, which gRPC answers without the
GIL, so a stream ends at once if the process dies, and within `liveness_timeout` if it freezes or is cut off.

- If its port then refuses, the process is gone, and the rank is lost after a second.
- The same holds if its port is hidden, as by a firewall, and its stream has ended soon after its last message.
- Otherwise it is lost `liveness_timeout` after it was last heard.
- If the rank that waits for it was away too, the fault may be the master's, so the time counts from that one's return.
- Behind a proxy, the end of a stream proves nothing and the master may be unable to reach the port. There a waiting
  peer probes the port, and the time counts from its first silence.
"""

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
    """The way in which a job has lost a rank."""

    kind: pb.Departure.Kind
    # A phrase that follows the rank's name, such as "is gone".
    cause: str

    def of(self, rank: int) -> pb.Departure:
        return pb.Departure(rank=rank, kind=self.kind, blamed=[rank], cause=self.cause)


DIED = Loss(pb.Departure.DIED, "is gone: its process ended without a word (killed, crashed or out of memory)")
LEFT_OUT = Loss(pb.Departure.LOST, "was gone or silent when the others regrouped")


@dataclasses.dataclass(eq=False)
class Member:
    """One rank of a job, or a process that wants to be one. Each new stream of the rank's gets a new Member."""

    rank: int
    hello: pb.Hello = dataclasses.field(default_factory=pb.Hello)
    # None while it has no stream.
    connection: int | None = None
    # The IP address that its stream came from.
    source: str = ""
    peer_info: pb.PeerInfo = dataclasses.field(default_factory=pb.PeerInfo)

    # When its stream began, and when its last message came.
    registered_at: float = -math.inf
    heard_at: float = -math.inf
    # When its stream ended. Minus infinity for a rank that this master has never seen.
    dropped_at: float = -math.inf
    # What the last probe of its port found while it was absent.
    port_state: PortState | None = None
    next_port_probe: float = math.inf
    # A watch on its port has seen its process end.
    has_ended: bool = False
    # Behind a proxy: since when its peers have had no answer at its port.
    silent_since: float = math.inf
    # Whether it has repeated the views and departures that it knows, as a rank does after it has registered again.
    caught_up: bool = False
    # Set once, for good, when it leaves the job.
    departure: pb.Departure | None = None
    # The goodbye that counts if its stream ends without another.
    last_will: pb.Departure | None = None
    # When its lease runs out. Until then it may commit steps, connected or not.
    leased_until: float = -math.inf

    # The wait that it has reported, with any further ones inside; when the longest began; and when the report came.
    wait: pb.Wait | None = None
    waiting_since: float = 0.0
    reported_at: float = 0.0
    # When a survey last asked it in vain, its last answer to any, and when that came.
    asked_at: float = -math.inf
    rank_state: pb.RankState | None = None
    answered_at: float = -math.inf

    @property
    def has_registered(self) -> bool:
        """Whether this master has ever had a hello from it."""
        return bool(self.hello.pid)

    @property
    def process(self) -> str:
        """Its host and pid, for messages."""
        if not self.has_registered:
            return "not registered"
        return f"{printable(self.hello.host, 255)}, pid {self.hello.pid}"

    @property
    def is_silent(self) -> bool:
        """Whether it has left a survey unanswered, and has said nothing of itself since."""
        return self.answered_at < self.asked_at

    @property
    def is_active(self) -> bool:
        """Whether it is connected, and has not left the job."""
        return self.connection is not None and not self.departure

    def loss(self, liveness_timeout: float) -> Loss:
        """Returns the loss that its absence amounts to: a death, or a silence."""
        if self.seems_dead(liveness_timeout):
            return DIED
        silence = format_duration(liveness_timeout)
        return Loss(pb.Departure.LOST, f"has not answered for {silence}: it is frozen or cut off")

    def has_hung_up(self, liveness_timeout: float) -> bool:
        """Whether its stream ended soon after its last message. That of a frozen rank ends after a long silence."""
        return self.dropped_at - self.heard_at < liveness_timeout / 2

    def seems_dead(self, liveness_timeout: float) -> bool:
        """Whether its stream ended as a process's end does, and not after a long silence."""
        if self.port_state is PortState.SILENT and not self.peer_info.behind_proxy:  # a firewall may hide its port
            return self.has_hung_up(liveness_timeout)
        return self.port_state is PortState.REFUSED

    def lost_at(self, liveness_timeout: float, witness_since: float) -> float:
        """Returns when this absent rank counts as lost, if a rank that waits has been connected since that time."""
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
        """Returns when an attempt without connected ranks stops waiting for this one, which may still come back."""
        if self.peer_info.behind_proxy:
            return max(self.dropped_at, started_at) + liveness_timeout
        return self.lost_at(liveness_timeout, started_at)


# Stands for every member that left an elastic job some views ago, so that the job's memory does not grow with losses.
RETIRED = Member(0, departure=pb.Departure(kind=pb.Departure.LOST, cause="was left out when the others regrouped"))
