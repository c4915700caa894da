"""The master's gRPC shell: it feeds the state machine with messages and the time, and carries out its effects.

Everything runs on one event loop. Each stream begins with the proofs of `admission`. Its opening message then makes it
either one request with its answer, or a stream that lasts for as long as its process takes part.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import gc
import logging
import time
import urllib.parse
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Any

import grpc

from meshkit import protocol
from meshkit.access import proofs
from meshkit.addresses import Address
from meshkit.master import job_status, listening, ports
from meshkit.master.admission import Admission, admit
from meshkit.master.effects import EVENTS, CloseStream, LogEvent, ProbePort, SendMessage, WatchPort
from meshkit.master.listening import MasterConfig
from meshkit.master.outboxes import Outboxes
from meshkit.master.state_machine import Master
from meshkit.process import grpc_setup
from meshkit.settings import MIN_MESSAGE_SIZE
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb
from meshkit.watching import reports
from meshkit.watching.analysis.postmortem import Postmortems
from meshkit.watching.analysis.report_writer import ReportWriter
from meshkit.watching.analysis.trace_collector import TraceCollector

if TYPE_CHECKING:
    from meshkit.master.services.store_service import StoreService

    _Context = grpc.aio.ServicerContext[pb.FromRank, pb.ToRank]

_log = logging.getLogger("meshkit.master")

_TICK = 0.05
_SURVEY_POLL = 0.01
# The time that a stream has for its proofs. A crowd of joiners may keep either end busy.
_AUTH_TIMEOUT = 30.0
# A master that is told to stop gives ranks that were told the same this long to end, so that it can report on them.
_LAST_LOOK = 0.5

# All stores together may hold this many times what one may.
_FULL_STORES = 8
_NO_STORES = "it is the embedded master of one job, and a store needs a meshkit-master"
_CLIENT_HAS_GONE = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


class _PausableClock:
    """A clock that stands still while this process is frozen, so that its own pause counts against no rank."""

    def __init__(self) -> None:
        self._now = 0.0
        self._read_at = time.monotonic()

    def __call__(self) -> float:
        read_at = time.monotonic()
        self._now += min(read_at - self._read_at, 5 * _TICK)
        self._read_at = read_at
        return self._now


def _open_stores(config: MasterConfig) -> StoreService:
    from meshkit.master.services.store_database import Stores
    from meshkit.master.services.store_service import StoreService

    stores = Stores(config.state_dir, config.store_quota, _FULL_STORES * config.store_quota)
    return StoreService(stores, config.liveness_timeout, config.max_jobs)


class Server:
    """One master process: its state machine, its services, and the gRPC server in front of them."""

    def __init__(self, config: MasterConfig) -> None:
        self.master = Master(
            config.max_message_size,
            config.only_job,
            config.max_jobs,
            only_launch=config.only_launch,
            liveness_timeout=config.liveness_timeout,
            may_have_predecessor=config.port != 0,  # no job can be waiting for a port that is only now being picked
        )
        self.store_service = _open_stores(config) if config.has_stores else None
        self.outboxes = Outboxes()
        self.events: collections.Counter[str] = collections.Counter(dict.fromkeys(EVENTS, 0))
        self.config = config
        # Makes a link that opens the status page, if one is served.
        self.page_link: Callable[[], str] | None = None
        self.clock = _PausableClock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._watches: set[WatchPort] = set()
        self._report_writer = ReportWriter(config.report_dir, self._log_event)
        self.postmortems = Postmortems(self.master, self._report_writer.submit)
        self._traces = TraceCollector(self.master, self.outboxes.put)

    async def run(
        self,
        announce: Callable[[Address], None],
        should_stop: Callable[[], bool],
        add_services: Callable[[grpc.aio.Server], None] = lambda server: None,
    ) -> None:
        """Serves until `should_stop` says so. Raises ConfigError if it cannot listen."""
        listening.raise_descriptor_limit()
        # With the default threshold, a crowd of joiners makes the collector walk all of them again and again.
        gc.freeze()
        gc.set_threshold(20_000, 2, 2)
        with grpc_setup.quiet_grpc():
            server = grpc.aio.server(handlers=[self._handlers()], options=listening.server_options(self.config))
            add_services(server)
            port = listening.bind(server, self.config)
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
            self._report_writer.close()
            self.outboxes.finish_all()
            await server.stop(grace=0.5)
            if self.store_service:
                self.store_service.stores.close()

    async def _tick(self) -> None:
        await asyncio.sleep(_TICK)
        self.master.tick(self.clock())
        self.postmortems.tick(self.clock())
        if self.store_service:
            self.store_service.tick(self.clock())
        self._apply_effects()

    def _log_event(self, entry: LogEvent) -> None:
        self.events[entry.event] += 1
        subject = f"job '{printable(entry.job)}': " if entry.job else ""
        _log.info("%s%s", subject, entry.text, extra={"event": entry.event, "job": entry.job})

    def _handlers(self) -> grpc.GenericRpcHandler:
        attend: grpc.RpcMethodHandler[Any, Any] = grpc.stream_stream_rpc_method_handler(
            self._attend, pb.FromRank.FromString, pb.ToRank.SerializeToString
        )
        return grpc.method_handlers_generic_handler(protocol.SERVICE, {"Attend": attend})

    # ---- Streams ----

    async def _attend(self, _: object, context: _Context) -> None:
        """Serves one stream, from its proofs to its end."""
        source = _source_of(context.peer())
        task = asyncio.current_task()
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
        """Exchanges the proofs, and returns the stream's opening message or why it is refused."""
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
        """Writes a lasting stream's messages, while a task of its own reads."""
        if len(self.outboxes) >= self.config.max_connections:
            reason = (
                f"the master refused this process: it has {len(self.outboxes)} connections, which is its limit. "
                "Try later, or raise its --max-connections"
            )
            await context.write(pb.ToRank(refusal=pb.Refusal(reason=reason)))
            return
        connection = self.outboxes.open()
        reader = self._start_task(self._read_stream(connection, source, admission.by_ticket, opening, context))
        try:
            while (message := await self.outboxes.get(connection)) is not None:
                if admission.greets and message.HasField("greeting"):
                    continue  # the challenge has carried it
                if message.HasField("formed"):
                    message = self._with_link_secret(message, admission)
                await context.write(message)
                if message.HasField("refusal"):
                    break
        finally:
            reader.cancel()
            self.outboxes.close(connection)
            self._traces.dropped(connection)
            self.master.dropped(connection, self.clock())
            if self.store_service:
                self.store_service.dropped(connection, self.clock())
            self._apply_effects()

    def _with_link_secret(self, welcome: pb.ToRank, admission: Admission) -> pb.ToRank:
        """Returns a Formed with the masked secret for the links between ranks.

        That secret is derived from the master's own, so a master that is started again can give it to newcomers.
        """
        message = pb.ToRank(formed=welcome.formed)
        message.formed.secret = admission.session.mask(proofs.sign(self.config.secret, "links", welcome.formed.attempt))
        return message

    async def _read_stream(
        self, connection: int, source: str, by_ticket: bool, opening: pb.FromRank, context: _Context
    ) -> None:
        try:
            if opening.HasField("hold"):
                await self._hold_store(connection, opening.hold, context)
                return
            message: pb.FromRank | None = opening
            while message is not None:
                if message.HasField("trace_part"):
                    self._traces.receive(connection, message.trace_part)
                self.master.receive(connection, source, message, self.clock(), by_ticket)
                self._apply_effects()
                message = await _read(context)
        finally:
            self.outboxes.finish(connection)

    async def _hold_store(self, connection: int, hold: pb.StoreHold, context: _Context) -> None:
        """Keeps a store alive until the stream ends."""
        if self.store_service is None:
            self.outboxes.put(connection, pb.ToRank(refusal=pb.Refusal(reason=_NO_STORES)))
            return
        self.outboxes.put(connection, self.master.greeting())
        self.outboxes.put(connection, self.store_service.hold(connection, hold, self.clock()))
        while await _read(context) is not None:
            pass  # a heartbeat

    # ---- Requests ----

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
        for job in await self.status(request.stacks):
            for part in job_status.in_parts(job):
                await context.write(pb.ToRank(job_status=part))
        if self.page_link:
            await context.write(pb.ToRank(page_link=self.page_link()))

    async def _answer_report(self, request: pb.ReportRequest, context: _Context) -> None:
        matches = (report for report in self.postmortems.recent() if reports.is_about(report, request.job))
        if report := next(matches, None):
            await _write_in_chunks(reports.encode(report), context)

    async def status(self, with_stacks: bool) -> list[pb.JobStatus]:
        """Returns the status of every job, after a survey of its ranks."""
        surveys = [job.survey_for_status(self.clock()) for job in self.master.jobs]
        self._apply_effects()
        while any(survey.is_pending(self.clock()) for survey in surveys):
            await asyncio.sleep(_SURVEY_POLL)
        return job_status.report(self.master, with_stacks, self.clock())

    # ---- Effects ----

    def _apply_effects(self) -> None:
        for effect in self.master.effects:
            match effect:
                case SendMessage(connection, message):
                    self.outboxes.put(connection, message)
                case CloseStream(connection):
                    self.outboxes.finish(connection)
                case ProbePort():
                    self._start_task(self._probe_port(effect))
                case WatchPort() if effect not in self._watches:
                    self._watches.add(effect)
                    self._start_task(self._watch_port(effect))
                case LogEvent():
                    self._log_event(effect)
        self.master.effects.clear()

    async def _probe_port(self, probe: ProbePort) -> None:
        self.master.port_probed(probe.attempt, probe.rank, await ports.probe(probe))

    async def _watch_port(self, watch: WatchPort) -> None:
        is_wanted = functools.partial(self.master.is_watching, watch)
        try:
            if await ports.await_process_end(watch, is_wanted, self.clock, self.config.liveness_timeout):
                self.master.port_closed(watch)
        finally:
            self._watches.discard(watch)

    def _start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # the loop itself holds tasks weakly
        task.add_done_callback(self._tasks.discard)
        return task


async def _read(context: _Context) -> pb.FromRank | None:
    """Returns the next message, or None at the end of the stream and for bytes that are no message."""
    try:
        message = await context.read()
    except Exception:
        return None
    return message if isinstance(message, pb.FromRank) else None


async def _write_in_chunks(data: bytes, context: _Context) -> None:
    """Writes bytes in chunks that fit the smallest message limit, which may be the client's."""
    for chunk in protocol.chunks(data, MIN_MESSAGE_SIZE):
        await context.write(pb.ToRank(chunk=chunk))


def _source_of(peer: str) -> str:
    """Returns the IP address in gRPC's 'ipv4:1.2.3.4:5' or 'ipv6:%5B::1%5D:5'."""
    return urllib.parse.unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
