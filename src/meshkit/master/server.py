"""The gRPC shell: feeds the state machine with streams and time, and carries out its effects."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import dataclasses
import gc
import hmac
import itertools
import logging
import math
import sys
import time
import urllib.parse
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc

from meshkit import addresses, protocol
from meshkit.addresses import Address
from meshkit.diagnose import reports
from meshkit.errors import ConfigError
from meshkit.master import status
from meshkit.master.effects import EVENTS, Close, Note, PortState, ProbePort, Send, WatchPort
from meshkit.master.postmortem import Postmortems
from meshkit.master.state import DEFAULT_MAX_JOBS, Master
from meshkit.settings import MIN_MESSAGE_SIZE
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb

if TYPE_CHECKING:
    from meshkit.master.store_service import StoreService

_log = logging.getLogger("meshkit.master")

_TICK = 0.05
_PORT_PROBE_TIMEOUT = 0.5
_PROBE_TIMEOUT = 0.4
# A dying process closes its connections a moment before its port.
_CLOSING_TIME, _BETWEEN_LOOKS = 0.5, 0.01
# A master that is told to stop gives ranks that were told the same this long to end, so that it can report on them.
_LAST_LOOK = 0.5
# Relayed bytes beyond this are dropped; their senders send them again.
_RELAY_BACKLOG = 48 << 20
_PENDING_STREAMS = 1 << 20
DEFAULT_STORE_QUOTA = 256 << 20
# All stores together may hold this many times what one may.
_FULL_STORES = 8


@dataclasses.dataclass(frozen=True)
class Config:
    host: str
    port: int
    max_message_size: int
    liveness_timeout: float
    token: str | None = dataclasses.field(default=None, repr=False)
    only_job: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    state_dir: str | None = None
    # As the setting.
    report_dir: str | None = None
    store_quota: int = DEFAULT_STORE_QUOTA
    max_jobs: int = DEFAULT_MAX_JOBS
    max_connections: int = 65536
    # An embedded master has none, and so also runs on a Python that was built without SQLite.
    has_stores: bool = True


class _Clock:
    """Time that stands still while this process is frozen, so that its own pause is held against no rank."""

    def __init__(self) -> None:
        self._now, self._read_at = 0.0, time.monotonic()

    def __call__(self) -> float:
        read_at = time.monotonic()
        self._now += min(read_at - self._read_at, 5 * _TICK)
        self._read_at = read_at
        return self._now


def _open_stores(config: Config) -> StoreService:
    from meshkit.master.store import Stores
    from meshkit.master.store_service import StoreService

    stores = Stores(config.state_dir, config.store_quota, _FULL_STORES * config.store_quota)
    return StoreService(stores, config.liveness_timeout, config.max_jobs)


class Server:
    def __init__(self, config: Config) -> None:
        self.master = Master(
            config.max_message_size,
            config.only_job,
            config.max_jobs,
            liveness_timeout=config.liveness_timeout,
            may_have_predecessor=config.port != 0,  # no job can be waiting for a port that is only now being picked
        )
        self.store_service = _open_stores(config) if config.has_stores else None
        self.streams_served = self.relayed_bytes = 0
        self.events: collections.Counter[str] = collections.Counter(dict.fromkeys(EVENTS, 0))
        self.config = config
        self.clock = _Clock()
        self._outboxes: dict[int, asyncio.Queue[pb.ToRank | None]] = {}
        self._stream_numbers = itertools.count()
        self._relay_backlog = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._watches: set[WatchPort] = set()
        self.postmortems = Postmortems(self.master, self._file_report)
        # A disk may be slow, and reports must be written in order.
        self._writer = ThreadPoolExecutor(1, "meshkit-reports")

    @property
    def connections(self) -> int:
        return len(self._outboxes)

    async def run(
        self,
        announce: Callable[[Address], None],
        should_stop: Callable[[], bool],
        add_services: Callable[[grpc.aio.Server], None] = lambda server: None,
    ) -> None:
        """Serves until `should_stop` says so. Raises ConfigError if it cannot listen."""
        _raise_descriptor_limit()
        # With the default threshold, a crowd of joiners makes the collector walk all of them again and again.
        gc.freeze()
        gc.set_threshold(20_000, 2, 2)
        with protocol.quiet_grpc():
            server = grpc.aio.server(handlers=[self._handlers()], options=self._options())
            add_services(server)
            port = self._bind(server)
            await server.start()
        try:
            announce(Address(self.config.host, port))
            while not should_stop():
                await self._tick()
            leave_at = self.clock() + _LAST_LOOK
            while self.clock() < leave_at and any(job.connected and job.is_troubled for job in self.master.jobs):
                await self._tick()
            self.postmortems.tick(self.clock())
        finally:
            self._writer.shutdown()
            for outbox in self._outboxes.values():
                outbox.put_nowait(None)
            await server.stop(grace=0.5)
            if self.store_service:
                self.store_service.stores.close()

    async def _tick(self) -> None:
        await asyncio.sleep(_TICK)
        self.master.tick(self.clock())
        self.postmortems.tick(self.clock())
        if self.store_service:
            self.store_service.tick(self.clock())
        self._carry_out_effects()

    def _file_report(self, name: str, job: str, report: reports.Report | None) -> None:
        if folder := reports.folder(self.config.report_dir):
            self._writer.submit(self._write_report, folder / name, job, report)

    def _write_report(self, path: Path, job: str, report: reports.Report | None) -> None:
        try:
            if report is None:
                path.unlink(missing_ok=True)
            elif reports.write(path, report):
                self._note(Note("report_written", job, f"it has failed, and its report is {printable(str(path))}"))
        except OSError as error:
            self._note(Note("report_failed", job, f"its report cannot be written: {printable(str(error))}"))

    def _note(self, note: Note) -> None:
        self.events[note.event] += 1
        _log.info("job '%s': %s", printable(note.job), note.text, extra={"event": note.event, "job": note.job})

    def _options(self) -> list[tuple[str, int | str]]:
        return [
            *protocol.grpc_options(self.config.max_message_size, self.config.liveness_timeout),
            # By default a second server shares the port in silence, and gets half the ranks.
            ("grpc.so_reuseport", 0),
            # A connection with no call on it is nobody's.
            ("grpc.max_connection_idle_ms", 60_000),
            # Ranks choose their own ping interval.
            ("grpc.http2.max_ping_strikes", 0),
            ("grpc.server.max_pending_requests", _PENDING_STREAMS),
            ("grpc.server.max_pending_requests_hard_limit", _PENDING_STREAMS),
        ]

    def _handlers(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Attend": grpc.stream_stream_rpc_method_handler(
                self._attend, pb.FromRank.FromString, pb.ToRank.SerializeToString
            ),
            "Store": grpc.stream_stream_rpc_method_handler(
                self._store, pb.Chunk.FromString, pb.Chunk.SerializeToString
            ),
            "Status": grpc.unary_stream_rpc_method_handler(
                self._status, pb.StatusRequest.FromString, pb.JobStatus.SerializeToString
            ),
            "LastReport": grpc.unary_stream_rpc_method_handler(
                self._last_report, pb.Nothing.FromString, pb.Chunk.SerializeToString
            ),
        }
        return grpc.method_handlers_generic_handler(protocol.SERVICE, methods)

    def _bind(self, server: grpc.aio.Server) -> int:
        config = self.config
        wanted = Address(config.host, config.port)
        try:
            hosts = [address.host for address in addresses.resolve(wanted)]
        except OSError as error:
            raise ConfigError(f"cannot listen on {wanted}: the name does not resolve ({error})") from None
        hosts = [host for host in hosts if addresses.can_bind(host)]
        if not hosts:
            raise ConfigError(
                f"cannot listen on {wanted}: that is not an address of this machine. "
                "Listen on 0.0.0.0, and give the name to the ranks alone"
            )
        port = config.port
        for host in hosts:
            target = Address(host, port)
            try:
                # gRPC does not say why a bind fails, and is content with one family of a wildcard.
                addresses.try_bind(target)
                if config.tls_cert and config.tls_key:
                    pair = (Path(config.tls_key).read_bytes(), Path(config.tls_cert).read_bytes())
                    port = server.add_secure_port(str(target), grpc.ssl_server_credentials([pair]))
                else:
                    port = server.add_insecure_port(str(target))
            except OSError as error:
                raise ConfigError(
                    f"cannot listen on {target}: {error.strerror}. Stop what holds the port, or choose another"
                ) from None
            except RuntimeError:
                cause = "the port was just taken" + (", or the TLS files are no pair" if config.tls_cert else "")
                raise ConfigError(f"cannot listen on {target}: {cause}") from None
        return port

    async def _authenticate(self, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        if self.config.token:
            metadata: Any = context.invocation_metadata() or ()
            offered = dict(metadata).get(protocol.TOKEN_KEY)
            if not (isinstance(offered, bytes) and hmac.compare_digest(offered, self.config.token.encode())):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing token")

    async def _attend(self, messages: AsyncIterator[pb.FromRank], context: grpc.aio.ServicerContext[Any, Any]) -> None:
        await self._authenticate(context)
        if self.connections >= self.config.max_connections:
            reason = (
                f"it has {self.connections} connections, which is its limit. Try later, or raise its --max-connections"
            )
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
        self.streams_served += 1
        connection = next(self._stream_numbers)
        outbox = self._outboxes[connection] = asyncio.Queue()
        reader = self._start(self._read(connection, _source_of(context.peer()), messages, outbox))
        try:
            while (message := await outbox.get()) is not None:
                self._relay_backlog -= _relayed_bytes(message)
                await context.write(message)
                if message.HasField("refusal"):
                    break
        except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            pass  # the rank went away in mid-write
        finally:
            reader.cancel()
            del self._outboxes[connection]
            while not outbox.empty():
                self._relay_backlog -= _relayed_bytes(outbox.get_nowait())
            self.master.dropped(connection, self.clock())
            if self.store_service:
                self.store_service.dropped(connection, self.clock())
            self._carry_out_effects()

    async def _read(
        self,
        connection: int,
        source: str,
        messages: AsyncIterator[pb.FromRank],
        outbox: asyncio.Queue[pb.ToRank | None],
    ) -> None:
        try:
            while True:
                try:
                    message = await anext(messages)
                except Exception:  # the end of the stream, or bytes that are no message
                    return
                if self.store_service and self.store_service.holds(connection):
                    continue  # a heartbeat
                if message.HasField("hold") and self.store_service:
                    outbox.put_nowait(self.master.greeting())
                    outbox.put_nowait(self.store_service.hold(connection, message.hold, self.clock()))
                    continue
                self.master.receive(connection, source, message, self.clock())
                self._carry_out_effects()
        finally:
            outbox.put_nowait(None)

    async def _store(self, chunks: AsyncIterator[pb.Chunk], context: grpc.aio.ServicerContext[Any, Any]) -> None:
        await self._authenticate(context)
        if self.store_service is None:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "an embedded master has no stores")
        reply = await self.store_service.answer(chunks)
        # The client's own limit may be the smallest that there is.
        for chunk in protocol.chunks(reply.SerializeToString(), MIN_MESSAGE_SIZE):
            await context.write(chunk)

    async def _status(self, request: pb.StatusRequest, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        await self._authenticate(context)
        for job in await self.report(request.stacks):
            for part in status.in_parts(job):
                await context.write(part)

    async def _last_report(self, request: pb.Nothing, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        await self._authenticate(context)
        for report in self.postmortems.recent()[:1]:
            for chunk in protocol.chunks(reports.encode(report), MIN_MESSAGE_SIZE):
                await context.write(chunk)

    async def report(self, with_stacks: bool) -> list[pb.JobStatus]:
        asked_at = self.clock()
        asked = status.probe_everyone(self.master, asked_at)
        surveys = [watched.survey(asked_at) for watched in self.master.watched.values()]
        self._carry_out_effects()
        while any(survey.awaits_answers(self.clock()) for survey in surveys) or (
            self.clock() < asked_at + _PROBE_TIMEOUT and any(m.located_at < asked_at for m in asked)
        ):
            await asyncio.sleep(0.01)
        return status.report(self.master, with_stacks, self.clock())

    def _carry_out_effects(self) -> None:
        for effect in self.master.effects:
            match effect:
                case Send(connection, message) if connection in self._outboxes:
                    size = _relayed_bytes(message)
                    if not size or self._relay_backlog + size <= _RELAY_BACKLOG:
                        self._relay_backlog += size
                        self.relayed_bytes += size
                        self._outboxes[connection].put_nowait(message)
                case Close(connection) if connection in self._outboxes:
                    self._outboxes[connection].put_nowait(None)
                case ProbePort():
                    self._start(self._probe_port(effect))
                case WatchPort() if effect not in self._watches:
                    self._watches.add(effect)
                    self._start(self._watch_port(effect))
                case Note():
                    self._note(effect)
        self.master.effects.clear()

    async def _probe_port(self, probe: ProbePort) -> None:
        try:
            _, writer = await asyncio.wait_for(asyncio.open_connection(probe.host, probe.port), _PORT_PROBE_TIMEOUT)
        except ConnectionRefusedError:
            port_state = PortState.REFUSED
        except (OSError, OverflowError, asyncio.TimeoutError):
            port_state = PortState.SILENT
        else:
            writer.close()
            port_state = PortState.OPEN
        self.master.port_probed(probe.attempt, probe.rank, port_state)

    async def _watch_port(self, watch: WatchPort) -> None:
        ended_at = -math.inf  # in good order, as a crowded listener may end it too
        try:
            while self.master.is_watching(watch):
                try:
                    opening = asyncio.open_connection(watch.host, watch.port)
                    reader, writer = await asyncio.wait_for(opening, self.config.liveness_timeout)
                    with contextlib.closing(writer):
                        if await self._outlasts(watch, reader):
                            ended_at = self.clock()
                except ConnectionRefusedError:
                    if self.clock() < ended_at + _CLOSING_TIME:
                        self.master.port_closed(watch)
                    return
                except ConnectionError:
                    pass
                except (OSError, OverflowError, asyncio.TimeoutError):
                    return
                await asyncio.sleep(_BETWEEN_LOOKS if self.clock() < ended_at + _CLOSING_TIME else _CLOSING_TIME)
        finally:
            self._watches.discard(watch)

    async def _outlasts(self, watch: WatchPort, reader: asyncio.StreamReader) -> bool:
        """Whether the connection ends in good order while the watch is still wanted."""
        while self.master.is_watching(watch):
            with contextlib.suppress(asyncio.TimeoutError):
                return not await asyncio.wait_for(reader.read(1), 1)
        return False

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # the loop itself holds tasks weakly
        task.add_done_callback(self._tasks.discard)
        return task


def _relayed_bytes(message: pb.ToRank | None) -> int:
    return message.packet.ByteSize() if message is not None and message.HasField("packet") else 0


def _source_of(peer: str) -> str:
    """The IP address in gRPC's 'ipv4:1.2.3.4:5' or 'ipv6:%5B::1%5D:5'."""
    return urllib.parse.unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")


def _raise_descriptor_limit() -> None:
    """Each rank costs one descriptor, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        with contextlib.suppress(ValueError, OSError):
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
