"""The gRPC shell: feeds the state machine with streams and time, and carries out its effects."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import dataclasses
import gc
import itertools
import logging
import sys
import time
import urllib.parse
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc

from meshkit import addresses, protocol
from meshkit.access import proofs
from meshkit.addresses import Address
from meshkit.errors import ConfigError
from meshkit.master import job_status, ports
from meshkit.master.admission import Admission, admit
from meshkit.master.effects import EVENTS, CloseStream, LogEvent, ProbePort, SendMessage, WatchPort
from meshkit.master.state_machine import DEFAULT_MAX_JOBS, Master
from meshkit.process import grpc_setup
from meshkit.settings import MIN_MESSAGE_SIZE
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb
from meshkit.watching import reports
from meshkit.watching.analysis.postmortem import Postmortems
from meshkit.watching.analysis.trace_collector import Traces

if TYPE_CHECKING:
    from meshkit.master.services.store_service import StoreService

    _Context = grpc.aio.ServicerContext[pb.FromRank, pb.ToRank]

_log = logging.getLogger("meshkit.master")

_TICK = 0.05
_PROBE_TIMEOUT = 0.4
# For a stream's proofs. A crowd of joiners may keep either end busy.
_AUTH_TIMEOUT = 30.0
# A master that is told to stop gives ranks that were told the same this long to end, so that it can report on them.
_LAST_LOOK = 0.5
# Relayed bytes beyond this are dropped; their senders send them again.
_RELAY_BACKLOG = 48 << 20
_PENDING_STREAMS = 1 << 20
DEFAULT_STORE_QUOTA = 256 << 20
# All stores together may hold this many times what one may.
_FULL_STORES = 8
_NO_STORES = "it is the embedded master of one job, and a store needs a meshkit-master"
_CLIENT_HAS_GONE = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


@dataclasses.dataclass(frozen=True)
class Config:
    host: str
    port: int
    max_message_size: int
    liveness_timeout: float
    # Empty to let in whoever can reach the port.
    secret: str = dataclasses.field(repr=False)
    # For an embedded master: what else admits the ranks of its launch, and the job and the launch that it serves.
    ticket: str = dataclasses.field(default="", repr=False)
    only_job: str | None = None
    only_launch: str | None = None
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
    from meshkit.master.services.store_database import Stores
    from meshkit.master.services.store_service import StoreService

    stores = Stores(config.state_dir, config.store_quota, _FULL_STORES * config.store_quota)
    return StoreService(stores, config.liveness_timeout, config.max_jobs)


class Server:
    def __init__(self, config: Config) -> None:
        self.master = Master(
            config.max_message_size,
            config.only_job,
            config.max_jobs,
            only_launch=config.only_launch,
            liveness_timeout=config.liveness_timeout,
            may_have_predecessor=config.port != 0,  # no job can be waiting for a port that is only now being picked
        )
        self.store_service = _open_stores(config) if config.has_stores else None
        self.streams_served = self.relayed_bytes = 0
        self.events: collections.Counter[str] = collections.Counter(dict.fromkeys(EVENTS, 0))
        self.config = config
        # Makes a link that opens the status page, if one is served.
        self.page_link: Callable[[], str] | None = None
        self.clock = _Clock()
        self._outboxes: dict[int, asyncio.Queue[pb.ToRank | None]] = {}
        self._stream_numbers = itertools.count()
        self._relay_backlog = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._watches: set[WatchPort] = set()
        self.postmortems = Postmortems(self.master, self._file_report)
        self._traces = Traces(self.master, self._carry_out_effects)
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
        with grpc_setup.quiet_grpc():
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
                self._note(LogEvent("report_written", job, f"it has failed, and its report is {printable(str(path))}"))
        except OSError as error:
            self._note(LogEvent("report_failed", job, f"its report cannot be written: {printable(str(error))}"))

    def _note(self, note: LogEvent) -> None:
        self.events[note.event] += 1
        subject = f"job '{printable(note.job)}': " if note.job else ""
        _log.info("%s%s", subject, note.text, extra={"event": note.event, "job": note.job})

    def _options(self) -> list[tuple[str, int | str]]:
        return [
            *grpc_setup.grpc_options(self.config.max_message_size, self.config.liveness_timeout),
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
        attend: grpc.RpcMethodHandler[Any, Any] = grpc.stream_stream_rpc_method_handler(
            self._attend, pb.FromRank.FromString, pb.ToRank.SerializeToString
        )
        return grpc.method_handlers_generic_handler(protocol.SERVICE, {"Attend": attend})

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

    async def _attend(self, _: object, context: _Context) -> None:
        source, task = _source_of(context.peer()), asyncio.current_task()
        assert task is not None
        deadline = asyncio.get_running_loop().call_later(_AUTH_TIMEOUT, task.cancel)
        with contextlib.suppress(*_CLIENT_HAS_GONE):
            try:
                admitted = await self._authenticate(source, context)
            finally:
                deadline.cancel()
            if isinstance(admitted, pb.Refusal):
                await context.write(pb.ToRank(refusal=admitted))
                return
            admission, opening = admitted
            match opening.WhichOneof("body"):
                case "chunk":
                    await self._answer_store(opening.chunk, context)
                case "status_request":
                    await self._answer_status(opening.status_request, context)
                case "report_request":
                    await self._answer_report(opening.report_request, context)
                case "trace_request":
                    await self._traces.answer(opening.trace_request, context.write)
                case _:
                    await self._serve_stream(source, admission, opening, context)

    async def _authenticate(self, source: str, context: _Context) -> tuple[Admission, pb.FromRank] | pb.Refusal:
        request = (await _read(context) or pb.FromRank()).auth_request
        admission = admit(request, self.config.secret, self.config.ticket)
        if isinstance(admission, pb.Refusal):
            if admission.access:
                self.master.refused(source, request, self.clock())
            return admission
        await context.write(admission.challenge(self.master.greeting().greeting))
        opening = admission.opening((await _read(context) or pb.FromRank()).auth_response)
        return opening if isinstance(opening, pb.Refusal) else (admission, opening)

    async def _serve_stream(self, source: str, admission: Admission, opening: pb.FromRank, context: _Context) -> None:
        if self.connections >= self.config.max_connections:
            reason = (
                f"the master refused this process: it has {self.connections} connections, which is its limit. "
                "Try later, or raise its --max-connections"
            )
            await context.write(pb.ToRank(refusal=pb.Refusal(reason=reason)))
            return
        self.streams_served += 1
        connection = next(self._stream_numbers)
        outbox = self._outboxes[connection] = asyncio.Queue()
        reader = self._start(self._listen(connection, source, admission.by_ticket, opening, context))
        try:
            while (message := await outbox.get()) is not None:
                self._relay_backlog -= _relayed_bytes(message)
                if admission.greets and message.HasField("greeting"):
                    continue
                await context.write(
                    self._with_link_secret(message, admission) if message.HasField("formed") else message
                )
                if message.HasField("refusal"):
                    break
        finally:
            reader.cancel()
            del self._outboxes[connection]
            while not outbox.empty():
                self._relay_backlog -= _relayed_bytes(outbox.get_nowait())
            self._traces.dropped(connection)
            self.master.dropped(connection, self.clock())
            if self.store_service:
                self.store_service.dropped(connection, self.clock())
            self._carry_out_effects()

    def _with_link_secret(self, welcome: pb.ToRank, admission: Admission) -> pb.ToRank:
        """The secret follows from the master's own, so a master that is started again can give it to newcomers."""
        message = pb.ToRank(formed=welcome.formed)
        message.formed.secret = admission.session.mask(proofs.sign(self.config.secret, "links", welcome.formed.attempt))
        return message

    async def _listen(
        self, connection: int, source: str, by_ticket: bool, opening: pb.FromRank, context: _Context
    ) -> None:
        outbox = self._outboxes[connection]
        try:
            if opening.HasField("hold"):
                if self.store_service is None:
                    outbox.put_nowait(pb.ToRank(refusal=pb.Refusal(reason=_NO_STORES)))
                    return
                outbox.put_nowait(self.master.greeting())
                outbox.put_nowait(self.store_service.hold(connection, opening.hold, self.clock()))
                while await _read(context) is not None:
                    pass  # a heartbeat
                return
            message: pb.FromRank | None = opening
            while message is not None:
                if message.HasField("trace_part"):
                    self._traces.receive(connection, message.trace_part)
                self.master.receive(connection, source, message, self.clock(), by_ticket)
                self._carry_out_effects()
                message = await _read(context)
        finally:
            outbox.put_nowait(None)

    async def _answer_store(self, first: bytes, context: _Context) -> None:
        async def chunks() -> AsyncIterator[bytes]:
            yield first
            while (message := await _read(context)) is not None:
                yield message.chunk

        if self.store_service is None:
            await context.write(pb.ToRank(refusal=pb.Refusal(reason=_NO_STORES)))
        else:
            await _write_in_chunks((await self.store_service.answer(chunks())).SerializeToString(), context)

    async def _answer_status(self, request: pb.StatusRequest, context: _Context) -> None:
        for job in await self.report(request.stacks):
            for part in job_status.in_parts(job):
                await context.write(pb.ToRank(job_status=part))
        if self.page_link:
            await context.write(pb.ToRank(page_link=self.page_link()))

    async def _answer_report(self, request: pb.ReportRequest, context: _Context) -> None:
        matches = (report for report in self.postmortems.recent() if reports.is_about(report, request.job))
        if report := next(matches, None):
            await _write_in_chunks(reports.encode(report), context)

    async def report(self, with_stacks: bool) -> list[pb.JobStatus]:
        asked_at = self.clock()
        asked = job_status.probe_everyone(self.master, asked_at)
        surveys = [watched.survey(asked_at) for watched in self.master.watched.values()]
        self._carry_out_effects()
        while any(survey.awaits_answers(self.clock()) for survey in surveys) or (
            self.clock() < asked_at + _PROBE_TIMEOUT and any(m.answered_at < asked_at for m in asked)
        ):
            await asyncio.sleep(0.01)
        return job_status.report(self.master, with_stacks, self.clock())

    def _carry_out_effects(self) -> None:
        for effect in self.master.effects:
            match effect:
                case SendMessage(connection, message) if connection in self._outboxes:
                    size = _relayed_bytes(message)
                    if not size or self._relay_backlog + size <= _RELAY_BACKLOG:
                        self._relay_backlog += size
                        self.relayed_bytes += size
                        self._outboxes[connection].put_nowait(message)
                case CloseStream(connection) if connection in self._outboxes:
                    self._outboxes[connection].put_nowait(None)
                case ProbePort():
                    self._start(self._probe_port(effect))
                case WatchPort() if effect not in self._watches:
                    self._watches.add(effect)
                    self._start(self._watch_port(effect))
                case LogEvent():
                    self._note(effect)
        self.master.effects.clear()

    async def _probe_port(self, probe: ProbePort) -> None:
        self.master.port_probed(probe.attempt, probe.rank, await ports.probe(probe))

    async def _watch_port(self, watch: WatchPort) -> None:
        try:
            if await ports.sees_end(
                watch, lambda: self.master.is_watching(watch), self.clock, self.config.liveness_timeout
            ):
                self.master.port_closed(watch)
        finally:
            self._watches.discard(watch)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # the loop itself holds tasks weakly
        task.add_done_callback(self._tasks.discard)
        return task


async def _read(context: _Context) -> pb.FromRank | None:
    """None at the end of the stream, or for bytes that are no message."""
    try:
        message = await context.read()
    except Exception:
        return None
    return message if isinstance(message, pb.FromRank) else None


async def _write_in_chunks(data: bytes, context: _Context) -> None:
    """The client's own limit may be the smallest that there is."""
    for chunk in protocol.chunks(data, MIN_MESSAGE_SIZE):
        await context.write(pb.ToRank(chunk=chunk))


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
