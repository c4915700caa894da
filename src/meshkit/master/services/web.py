"""The read-only status page and the Prometheus metrics. It needs the `service` extra."""

from __future__ import annotations

import collections
import importlib.resources
import logging
import ssl
from collections.abc import Awaitable, Callable, Iterator, Sized

import jinja2
import prometheus_client
from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from meshkit import addresses
from meshkit.addresses import Address
from meshkit.errors import ConfigError
from meshkit.master import job_status
from meshkit.master.server import Server
from meshkit.master.services.page_access import PageAccess
from meshkit.text import format_duration, name_ranks, printable, ranks_by
from meshkit.v1 import master_pb2 as pb
from meshkit.version import __version__
from meshkit.watching import reports
from meshkit.watching.analysis import lateness_chart

_STATES = ("running", "busy", "waiting", "absent", "finished", "failed", "lost")
_MOST_FAILED = 5
_MOST_STACKS = 6
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
}
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class _Metrics(Collector):
    """Collects the master's metrics whenever Prometheus asks."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def collect(self) -> Iterator[Metric]:
        server = self._server
        master = server.master
        jobs = GaugeMetricFamily("meshkit_jobs", "Jobs, by stage.", labels=["stage"])
        stages: dict[str, Sized] = {
            "joining": master.lobby.rendezvous,
            "running": master.attempts,
            "watched": master.watched,
            "torchrun": master.runs.by_name,
        }
        for stage, found in stages.items():
            jobs.add_metric([stage], len(found))
        yield jobs
        members = [member for job in master.jobs for member in job.listed]
        states = collections.Counter(map(job_status.state_of, members))
        ranks = GaugeMetricFamily("meshkit_ranks", "Ranks of running jobs, by state.", labels=["state"])
        for state in _STATES:
            ranks.add_metric([state], states[state])
        yield ranks
        now = server.clock()
        longest = max((now - member.waiting_since for member in members if member.wait), default=0)
        yield GaugeMetricFamily("meshkit_longest_wait_seconds", "The longest wait now going on.", longest)
        yield GaugeMetricFamily("meshkit_connections", "Open streams.", len(server.outboxes))
        stored = server.store_service.stores.size if server.store_service else 0
        yield GaugeMetricFamily("meshkit_stored_bytes", "Keys and values in all stores.", stored)
        yield CounterMetricFamily("meshkit_relayed_bytes", "Passed on between ranks.", server.outboxes.relayed_bytes)
        events = CounterMetricFamily("meshkit_events", "What the log reports, by kind.", labels=["event"])
        for event, count in server.events.items():
            events.add_metric([event], count)
        yield events
        yield from self._waiting(now)

    def _waiting(self, now: float) -> Iterator[Metric]:
        """Yields what waiting costs each job. Of the ranks only a straggler has a series, so large jobs add no more."""
        of_job = ["job", "id"]
        shares = GaugeMetricFamily(
            "meshkit_waiting_ratio", "The share of the last minute in which a job's typical rank waited.", labels=of_job
        )
        costs = GaugeMetricFamily(
            "meshkit_straggler_cost_ratio",
            "The share of the last minute that a job has lost to one rank.",
            labels=[*of_job, "rank", "host"],
        )
        for job in self._server.master.jobs:
            if waiting := job.account.waiting(job.members, now):
                labels = [printable(job.job), str(job.id)]
                shares.add_metric(labels, waiting.share)
                if straggler := waiting.straggler:
                    host = printable(job.members[straggler.rank].hello.host, 255)
                    costs.add_metric([*labels, str(straggler.rank), host], straggler.cost)
        yield shares
        yield costs


def _grouped_stacks(job: pb.JobStatus) -> list[tuple[tuple[str, ...], list[int]]]:
    """Returns a job's distinct stacks, each with its ranks. Those of awaited ranks come first, and then the rarest."""
    groups = ranks_by((rank.rank, tuple(rank.stack)) for rank in job.ranks if rank.stack)
    awaited = {rank.rank for rank in job.ranks if rank.awaited}
    return sorted(groups.items(), key=lambda group: (awaited.isdisjoint(group[1]), len(group[1])))[:_MOST_STACKS]


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Whether a record belongs in the log. Bytes that are not HTTP get their answer, and need no traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


async def serve(server: Server, address: Address) -> tuple[web.AppRunner, str]:
    """Starts serving the page and the metrics. Returns what must be cleaned up, and the page's URL."""
    config = server.config
    local = addresses.is_loopback(address.host)
    access = PageAccess(config.secret)
    source = importlib.resources.files("meshkit.master.services").joinpath("page.html").read_text()
    pages = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters.update(printable=printable, duration=format_duration, ranks=name_ranks, stacks=_grouped_stacks)
    template = pages.from_string(source)
    registry = prometheus_client.CollectorRegistry()
    registry.register(_Metrics(server))
    prometheus_client.ProcessCollector(registry=registry)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if local and not addresses.is_loopback(request.url.host or ""):  # another site, rebound to this machine
            raise web.HTTPForbidden(text="open this page as localhost")
        access.check(request)
        response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    async def page(request: web.Request) -> web.Response:
        jobs = await server.status(with_stacks=True)
        recent = server.postmortems.recent()[:_MOST_FAILED]
        failed = [(reports.time_of(report), reports.as_status(report), report["first_cause"]) for report in recent]
        pictures = {job.id: lateness_chart.lateness_of(job, server.clock()) for job in server.master.jobs}
        text = template.render(jobs=jobs, pictures=pictures, failed=failed, version=__version__)
        return web.Response(text=text, content_type="text/html")

    async def metrics(request: web.Request) -> web.Response:
        headers = {"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus_client.generate_latest(registry), headers=headers)

    application = web.Application(middlewares=[guard])
    application.add_routes([web.get("/", page), web.get("/metrics", metrics)])
    tls = None
    if config.tls_cert and not local:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(config.tls_cert, config.tls_key)
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        await web.TCPSite(runner, address.host, address.port, ssl_context=tls).start()
    except OSError as error:
        await runner.cleanup()
        raise ConfigError(f"cannot serve the page on {address}: {error.strerror}. Choose another --http-port") from None
    url = f"http{'s' if tls else ''}://{Address(address.host, runner.addresses[0][1])}/"
    server.page_link = lambda: url + access.link_query()
    return runner, url
