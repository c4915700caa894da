"""Shows a master's jobs, and who is waiting for whom."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import socket
import sys
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from meshkit import addresses, protocol
from meshkit import settings as parsers
from meshkit.addresses import Address, Endpoint
from meshkit.cli.arguments import typed
from meshkit.errors import JoinError, MeshError
from meshkit.settings import Settings
from meshkit.text import format_duration, name_ranks, printable, printable_lines, ranks_by
from meshkit.tokens import Secret, secret_of
from meshkit.v1 import master_pb2 as pb
from meshkit.watching import reports

_WATCH_INTERVAL = 2.0
# A larger job is shown as groups of ranks that are alike.
_MOST_ROWS = 32
_WHAT_IS_SEEN = "A job is seen once it calls meshkit or meshkit.watch(). For one that has failed, add --last"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--master",
        type=typed(addresses.parse_address),
        metavar="HOST:PORT",
        help="default: MESHKIT_MASTER, or else this host's embedded masters",
    )
    parser.add_argument("--token-file", type=typed(parsers.token_file), metavar="FILE", help="the master's secret")
    parser.add_argument("--job", metavar="NAME", help="show only the jobs of this name")
    parser.add_argument("--json", action="store_true", help="print every rank, as JSON")
    when = parser.add_mutually_exclusive_group()
    when.add_argument("--watch", action="store_true", help="look again every two seconds")
    when.add_argument("--last", action="store_true", help="show the report of the last job that failed")
    parser.add_argument("--stacks", action="store_true", help="add each rank's Python stack")


def main(arguments: argparse.Namespace) -> int:
    settings = Settings.load({"master": arguments.master, "token_file": arguments.token_file})
    if arguments.last:
        print(_show_last(settings, arguments))
        return 0
    if not arguments.watch:
        print(_look(settings, arguments))
        return 0
    clear = "\x1b[H\x1b[J" if sys.stdout.isatty() and not arguments.json else ""
    while True:
        try:
            print(clear + _look(settings, arguments), flush=True)
        except JoinError as error:  # the master may be restarting
            print(f"{clear}meshkit status: {error}", file=sys.stderr, flush=True)
        time.sleep(_WATCH_INTERVAL)


def _look(settings: Settings, arguments: argparse.Namespace) -> str:
    from meshkit.client.status import fetch_status

    embedded = [] if settings.master else list(_embedded_masters(settings))
    jobs: list[pb.JobStatus] = []
    footer = ""
    for endpoint, secret in embedded:
        try:
            jobs += fetch_status(endpoint, settings, secret, arguments.stacks).jobs
        except JoinError as error:  # one job's master must not hide the others
            print(f"meshkit status: {error}", file=sys.stderr)
    if not embedded:
        cure = f"Name the master with --master HOST:PORT, or run this on the host of a job's rank 0. {_WHAT_IS_SEEN}"
        address = settings.master or Address(addresses.loopback_host(), addresses.DEFAULT_PORT)
        endpoint = Endpoint((address,), settings.tls, cure)
        jobs, link = fetch_status(endpoint, settings, secret_of(settings), arguments.stacks)
        footer = link and f"\n\nthe status page: {printable(_as_seen_from_here(link, address.host))}"
    jobs = [job for job in jobs if not arguments.job or protocol.is_called(job.job, arguments.job)]
    if arguments.json:
        return json.dumps({"jobs": list(map(reports.as_dict, jobs))}, indent=None if arguments.watch else 2)
    return ("\n\n".join(map(_show, jobs)) or f"no jobs{_called(arguments.job)}. {_WHAT_IS_SEEN}") + footer


def _called(job: str | None) -> str:
    return f" called '{printable(job)}'" if job else ""


def _as_seen_from_here(link: str, masters_host: str) -> str:
    """A page that listens on every address does not know which of them this host can reach."""
    parts = urllib.parse.urlsplit(link)
    ip = addresses.as_ip(parts.hostname or "")
    if ip and ip.is_unspecified and parts.port:
        return parts._replace(netloc=str(Address(masters_host, parts.port))).geturl()
    return link


def _show_last(settings: Settings, arguments: argparse.Namespace) -> str:
    """A master that somebody else runs keeps its reports on its own host, so it is asked too."""
    folder = reports.folder(settings.report_dir)
    found = [report] if folder and (report := reports.newest(folder, arguments.job)) else []
    if settings.master:
        from meshkit.client.status import fetch_last_report

        endpoint = Endpoint((settings.master,), settings.tls, "Only this host's reports are seen")
        try:
            if data := fetch_last_report(endpoint, settings, secret_of(settings), arguments.job):
                found.append(reports.decode(data, f"the report from {settings.master}"))
        except JoinError as error:
            print(f"meshkit status: {error}", file=sys.stderr)
    if not found:
        where = f"in {printable(str(folder))}" if folder else "here, since report_dir is none"
        whose = f" of a job{_called(arguments.job)}" if arguments.job else ""
        raise MeshError(
            f"there is no report{whose} {where}. A failed job leaves one on its master's host, usually rank 0's"
        )
    report = max(found, key=reports.time_of)
    if arguments.json:
        return json.dumps(report, indent=2)
    job = reports.as_status(report)
    job.stage += f", failed on {reports.time_of(report).astimezone():%Y-%m-%d at %H:%M:%S %Z}"
    for rank in () if arguments.stacks else job.ranks:
        rank.ClearField("stack")
    return _show(job)


def _embedded_masters(settings: Settings) -> Iterator[tuple[Endpoint, Secret]]:
    sockets = Path("/proc/net/unix")
    listed = sockets.read_text(errors="replace") if sockets.exists() else ""
    for name in sorted(set(re.findall(rf"@({protocol.BEACON_PREFIX}[\d-]+)$", listed, re.MULTILINE))):
        with contextlib.suppress(OSError, ValueError, KeyError), socket.socket(socket.AF_UNIX) as beacon:
            beacon.settimeout(1)
            beacon.connect(f"\0{name}")
            directions = json.loads(beacon.recv(4096))
            local = addresses.is_loopback(directions["host"])
            address = Address(directions["host"] if local else addresses.loopback_host(), directions["port"])
            endpoint = Endpoint((address,), settings.tls and not local, "Its job has just ended")
            yield endpoint, Secret(directions["secret"], "the secret that the master has given")


def _show(job: pb.JobStatus) -> str:
    size = f", {job.world_size} ranks" if job.world_size else ""
    owner = f", owned by {job.owner}" if job.owner else ""
    lines = [printable(f"job '{job.job}', {job.stage}{size}{owner}"), *map(printable_lines, job.conclusions)]
    brief = len(job.ranks) > _MOST_ROWS
    alike = ranks_by((i, (_doing(rank), tuple(rank.stack)) if brief else i) for i, rank in enumerate(job.ranks))
    for indices in list(alike.values())[:_MOST_ROWS]:
        first = job.ranks[indices[0]]
        process = f" ({first.host}, pid {first.pid})" if len(indices) == 1 and first.pid else ""
        lines.append(printable(f"  {name_ranks(job.ranks[i].rank for i in indices)}{process}: {_doing(first)}"))
        lines += [f"      {printable(frame)}" for frame in first.stack]
    return "\n".join(lines + ["  (--json lists every rank)"] * (len(alike) > _MOST_ROWS))


def _doing(rank: pb.RankStatus) -> str:
    call = f"{' in' if rank.state == 'waiting' else ', last call'} {rank.call}" if rank.call else ""
    links = f", over {' and '.join(rank.transports)}" if rank.transports else ""
    return rank.state + call + links + (f", late by {format_duration(rank.late_by)}" if rank.late_by else "")
