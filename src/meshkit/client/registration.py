"""A rank's stream to its master: the hello that opens it each time, and what a refusal means.

Before the job has formed, the hello asks to join. Afterwards it carries a Resume, from which a master that has
restarted can rebuild the job. If the master refuses a member, the job goes on as it does without a master, unless the
refusal says that the job has given this rank up.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from meshkit.addresses import Endpoint, Locator
from meshkit.client.failover import MasterSearch
from meshkit.client.hello import complete_hello, earlier_attempts, process_age
from meshkit.client.lease import lease_clock
from meshkit.client.master_stream import MasterConnection, MasterStream
from meshkit.client.membership import Membership
from meshkit.client.reconnecting import ReconnectingClient
from meshkit.settings import Settings
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb

# The bytes of a message that wrap a relayed packet.
_PACKET_OVERHEAD = 64


class LauncherListener(Protocol):
    """What the process's launcher may want to know. Any thread may call it."""

    def on_secondary_failure(self) -> None:
        """Notes that a call has failed through another rank's fault."""

    def on_given_up(self, pid: int) -> None:
        """Notes that the job has given up a process on this host, which may be this one."""

    def on_dismissed(self) -> None:
        """Notes that the job has finished without this spare."""


class Registration(ReconnectingClient):
    """Keeps one rank registered with whichever master its job has."""

    def __init__(
        self,
        settings: Settings,
        hello: pb.Hello,
        locate: Locator,
        launcher: LauncherListener,
        membership: Membership,
        on_message: Callable[[MasterStream, pb.ToRank], None],
        on_outage: Callable[[str], None],
    ) -> None:
        """The two callbacks run on the stream's thread. `on_outage` is given the reason."""
        super().__init__(settings, locate)
        self.hello = complete_hello(hello, settings)
        # Where it last found the master.
        self.endpoint: Endpoint | None = None
        # It has waited to enter a running job.
        self.is_spare = False
        # That job has finished without it.
        self.is_dismissed = False
        # The ranks that a running job keeps free for this process, if it has only asked for those.
        self.slot: pb.Slot | None = None
        # The job that it has founded replaces one that has lost all its ranks.
        self.follows_a_loss = False
        self._launcher = launcher
        self._membership = membership
        self._pass_message = on_message
        self._pass_outage = on_outage
        # Set for an embedded master once all peers are known. The stream's thread owns it from then on.
        self._search: MasterSearch | None = None
        # The last master kept this rank waiting for a majority, and then ended its stream in good order.
        self._has_waited = False

    @property
    def attempt(self) -> bytes:
        """The key of the attempt that the rank is a member of."""
        return self.hello.resume.attempt

    @property
    def first_rank(self) -> int:
        """The rank that the process had at its start. It stays the same when the view changes."""
        return self.hello.slot.rank

    @property
    def may_be_newcomer(self) -> bool:
        return self.hello.steps or self.hello.asks_for_slot

    @property
    def awaits_peers(self) -> bool:
        """Whether it needs all peers' addresses, to find or start another embedded master."""
        return self.hello.embedded and self._search is None

    def enable_failover(self, peers: Mapping[int, pb.PeerInfo]) -> None:
        assert self.endpoint is not None
        self._search = MasterSearch(self.settings, self._locate, self.endpoint, self._membership, peers)

    def on_formed(self, formed: pb.Formed, own: pb.PeerInfo, several_hosts: bool) -> None:
        """Turns the hello into that of a member."""
        self.message_limit = min(self.message_limit, formed.max_message_size)
        earlier_attempts.append(formed.attempt)
        if formed.follows_a_loss:
            self.follows_a_loss = True
        hello = pb.Hello()
        hello.CopyFrom(self.hello)  # the stream's thread may be reading the old one
        hello.rank = formed.rank
        hello.slot.CopyFrom(formed.slot)
        hello.resume.CopyFrom(
            pb.Resume(
                attempt=formed.attempt,
                number=formed.number,
                launch=formed.launch,
                peer_info=own,
                several_hosts=several_hosts,
            )
        )
        self.hello = hello

    # ---- For the relay ----

    @property
    def max_packet_size(self) -> int:
        return self.message_limit - _PACKET_OVERHEAD

    def send_packet(self, peer: int, packet: bytes) -> None:
        self.send(pb.FromRank(packet=pb.Packet(peer=peer, payload=packet)))

    # ---- On the stream's thread ----

    @property
    def _is_established(self) -> bool:
        return self.hello.HasField("resume")

    def _find_master(self, retry: bool) -> Endpoint | None:
        if self._search is None:
            return super()._find_master(retry)
        has_waited, self._has_waited = self._has_waited, False
        return self._search.next_endpoint(self.disconnected_since or time.monotonic(), has_waited)

    def _opening(self, connection: MasterConnection) -> pb.FromRank:
        self.endpoint = connection.endpoint
        self.hello.embedded = connection.endpoint.start_here is not None
        opening = pb.FromRank(hello=self.hello)
        hello = opening.hello
        hello.process_age = process_age()
        hello.was_spare = self.is_spare
        if self.slot:
            hello.slot.CopyFrom(self.slot)
        if hello.HasField("resume"):
            self._update_resume(hello)
        return opening

    def _update_resume(self, hello: pb.Hello) -> None:
        membership = self._membership
        if membership.has_looped:
            hello.steps = True
        hello.resume.view.CopyFrom(membership.view)
        lease_left = membership.lease.seconds_left(lease_clock()) if membership.lease else -math.inf
        if lease_left > -math.inf:
            hello.resume.lease_left = lease_left
        if self._search:
            hello.resume.epoch = self._search.epoch
            hello.resume.no_wait = self._search.no_wait

    def _read_stream(self, stream: MasterStream) -> None:
        try:
            super()._read_stream(stream)
        finally:
            self._has_waited = stream.acknowledged

    def _handle(self, stream: MasterStream, message: pb.ToRank) -> None:
        if self._search and message.HasField("greeting"):
            self._search.greeted(message.greeting.epoch)
        self._pass_message(stream, message)

    def _on_refusal(self, refusal: pb.Refusal) -> bool:
        self.is_dismissed = refusal.dismissed
        if refusal.start_anew and not self.slot:
            self.is_spare = False
            self.follows_a_loss = True
            return False
        if refusal.expelled and self._membership.has_looped:
            self._launcher.on_given_up(os.getpid())
        if refusal.dismissed:
            self.outage_reason = printable(refusal.reason)
        return refusal.expelled or not self._is_established

    def _on_outage(self) -> None:
        self._pass_outage(self.outage_reason)
