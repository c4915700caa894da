"""One rank's membership of one job."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from google.protobuf.message import DecodeError

from meshkit import protocol
from meshkit.addresses import Locator
from meshkit.client import exits, stacks
from meshkit.client.reconnecting import ReconnectingClient
from meshkit.client.record import CallRecord
from meshkit.client.stream import Channel, MasterStream
from meshkit.settings import Settings
from meshkit.text import describe_exception, printable
from meshkit.transport.connections import ConnectionManager
from meshkit.transport.listener import Listener, host_id
from meshkit.v1 import master_pb2 as pb
from meshkit.version import __version__

_GOSSIP_TIMEOUT = 0.15
_PACKET_OVERHEAD = 64
# Keeps a message's table of channels under the smallest message limit.
MOST_CHANNELS = 2000


class Client(ReconnectingClient):
    def __init__(self, settings: Settings, hello: pb.Hello, locate: Locator, on_stranded: Callable[[], None]) -> None:
        """Starts to join. `hello` gives the job, rank, world size and origin.

        `on_stranded` is called when a call fails through another rank's fault.
        """
        self.on_stranded = on_stranded
        super().__init__(settings, locate)
        self.records: weakref.WeakSet[CallRecord] = weakref.WeakSet()
        # The group that made the latest call, and the threads that have made any.
        self.active: CallRecord | None = None
        self.thread = threading.get_ident()
        self.shared_by_threads = False

        # Written by the background thread, which then sets `changed` and rings the groups' bells.
        self.connections: ConnectionManager | None = None
        self.finding: pb.Finding | None = None
        self.departures: list[pb.Departure] = []
        self.regroupings: dict[int, pb.NextView] = {}

        self.reported: pb.Wait | None = None
        self.reported_at = -math.inf
        self._own_departures: collections.deque[pb.Departure] = collections.deque(maxlen=64)
        self._hello = _complete(hello, settings)
        self._listener: Listener | None = None
        self._start()

    @property
    def job(self) -> str:
        return self._hello.job

    # ---- To the master ----

    @property
    def max_packet_size(self) -> int:
        return self.message_limit - _PACKET_OVERHEAD

    def send_packet(self, peer: int, packet: bytes) -> None:
        self.send(pb.FromRank(packet=pb.Packet(peer=peer, payload=packet)))

    def report(self, wait: pb.Wait | None) -> None:
        self.reported, self.reported_at = wait, time.monotonic()
        self.send(pb.FromRank(wait=wait) if wait else pb.FromRank(resumed=pb.Nothing()))

    def inquire(self, final: bool) -> None:
        self.send(pb.FromRank(stall_query=pb.StallQuery(final=final)))

    def take_finding(self) -> pb.Finding | None:
        finding, self.finding = self.finding, None
        return finding

    def leave_group(self, departure: pb.Departure) -> None:
        if self._over.is_set():
            return
        self._own_departures.append(departure)
        self.send(pb.FromRank(departure=departure))
        if self.away_since is not None and departure.kind != pb.Departure.FINISHED:
            self._gossip(departure)

    def leave(self, error: BaseException | None) -> None:
        """Says goodbye and frees everything. `error` is the exception that ends this rank, if any."""
        if self._over.is_set():
            return
        if error is None:
            for record in list(self.records):
                record.await_async_calls()
        goodbye = self._goodbye(self.connections.rank, error) if self.connections and not self.fatal else None
        if not self._hang_up(pb.FromRank(departure=goodbye) if goodbye else None) and goodbye:
            failures = [d for d in self._own_departures if d.kind != pb.Departure.FINISHED]
            for departure in [*failures[:1], goodbye]:
                until = time.monotonic() + _GOSSIP_TIMEOUT
                for thread in self._gossip(departure):
                    thread.join(max(0, until - time.monotonic()))
        for record in list(self.records):
            record.end("this group has been shut down")
        if self.connections:
            self.connections.close()
        elif self._listener:
            self._listener.close()

    def disown(self) -> None:
        super().disown()
        for record in list(self.records):
            record.end(exits.FORKED)

    def _goodbye(self, rank: int, error: BaseException | None) -> pb.Departure:
        goodbye = pb.Departure(rank=rank, blamed=[rank], kind=pb.Departure.FINISHED, cause="finished")
        if isinstance(error, SystemExit):
            if error.code:
                goodbye.kind, goodbye.cause = (
                    pb.Departure.FAILED,
                    f"exited with {printable(repr(error.code))}",
                )
        elif error is not None:
            goodbye.kind, goodbye.cause = pb.Departure.FAILED, f"raised {describe_exception(error)}"
        # A slower rank may still be in the last call of a group that this one has closed.
        tables = [
            *(record.completed for record in list(self.records)),
            *(d.completed for d in list(self._own_departures)),
        ]
        counts = [item for table in tables for item in list(table.items())]
        goodbye.completed.update(dict(counts[:MOST_CHANNELS]))
        return goodbye

    # ---- Without a master, departures spread from neighbour to neighbour ----

    def _gossip(self, departure: pb.Departure) -> list[threading.Thread]:
        assert self.connections is not None
        rank, size = self.connections.rank, self._hello.world_size
        ahead = protocol.neighbours(rank, size)
        behind = [(2 * rank - peer) % size for peer in ahead]
        return self.connections.post_notice(ahead + behind, departure.SerializeToString())

    def _on_notice(self, text: bytes) -> None:
        with contextlib.suppress(DecodeError):
            departure = pb.Departure.FromString(text)
            known = any(d.group == departure.group and d.kind != pb.Departure.FINISHED for d in self.departures)
            if departure not in self.departures:
                self.departures.append(departure)
                self.send(pb.FromRank(departure=departure))
                self._announce_change()
                if not known and departure.kind != pb.Departure.FINISHED:
                    self._gossip(departure)

    # ---- The background thread ----

    @property
    def _established(self) -> bool:
        return self.connections is not None

    def _opening(self, channel: Channel) -> pb.FromRank:
        opening = pb.FromRank(hello=self._hello)
        opening.hello.process_age = _process_age()
        return opening

    def _handle(self, line: MasterStream, message: pb.ToRank) -> None:
        match message.WhichOneof("body"):
            case "packet":
                if self.connections:
                    self.connections.on_packet(message.packet.peer, message.packet.payload)
                return
            case "probe":
                line.send(pb.FromRank(rank_state=self._whereabouts(message.probe.channel)))
                return
            case "greeting":
                self._repeat_state(line)
            case "listen":
                line.send(pb.FromRank(peer_info=self._listen(message.listen.several_hosts, line).peer_info))
            case "formed":
                self._take_seat(message.formed)
            case "finding":
                self.finding = message.finding
            case "departure":
                self.departures.append(message.departure)
            case "next_view":
                self.regroupings.setdefault(message.next_view.group, message.next_view)
        self._announce_change()

    def _announce_change(self) -> None:
        super()._announce_change()
        if self.connections:
            self.connections.ring_all()

    def _listen(self, several_hosts: bool, line: MasterStream) -> Listener:
        if self._listener is None or self._listener.several_hosts != several_hosts:
            if self._listener:
                self._listener.close()
            self._listener = Listener(self.settings, several_hosts, line.channel.own_host)
        return self._listener

    def _take_seat(self, formed: pb.Formed) -> None:
        assert self._listener is not None
        self.message_limit = min(self.message_limit, formed.max_message_size)
        self._hello.rank = formed.rank
        self._hello.resume.CopyFrom(
            pb.Resume(attempt=formed.attempt, number=formed.number, peer_info=self._listener.peer_info)
        )
        self.connections = ConnectionManager(self._listener, formed, self.settings, self, self._on_notice)

    def _repeat_state(self, line: MasterStream) -> None:
        """All that a restarted master must know is what its ranks remember. First causes go first."""
        for departure in [*self.departures, *self._own_departures]:
            line.send(pb.FromRank(departure=departure))
        for next_view in list(self.regroupings.values()):
            line.send(pb.FromRank(next_view=next_view))
        self.reported = None  # so that a waiting rank reports again

    def entered(self) -> dict[int, int]:
        return {channel: n for record in list(self.records) for channel, n in record.entered().items()}

    def _whereabouts(self, channel: int) -> pb.RankState:
        calls = {record: record.completed.get(record.collective_channel, 0) for record in list(self.records)}
        busiest = max(calls, key=calls.__getitem__, default=CallRecord(0))
        return pb.RankState(
            group=busiest.group,
            calls=calls.get(busiest, 0),
            waited=busiest.waited,
            transports=self.connections.transports() if self.connections else [],
            channel=channel,
            entered=self.entered().get(channel, 0),
            last_call=self.active.last_call() if self.active else "",
            stack=stacks.stack_of(self.thread) or stacks.stack_of(threading.main_thread().ident or 0),
        )


def _complete(hello: pb.Hello, settings: Settings) -> pb.Hello:
    hello.MergeFrom(
        pb.Hello(
            protocol=protocol.VERSION,
            version=__version__,
            joiner=secrets.randbits(64),
            host=socket.gethostname(),
            host_id=host_id(),
            pid=os.getpid(),
            liveness_timeout=settings.liveness_timeout,
            max_message_size=settings.max_message_size,
        )
    )
    return hello


def _process_age() -> float:
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):
        return 0.0
