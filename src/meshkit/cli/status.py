"""Shows a master's jobs, who is waiting for whom, and what the waiting costs."""

from __future__ import annotations

import argparse
import json
import sys
import time
import urllib.parse

from meshkit import addresses
from meshkit.access.tokens import secret_of
from meshkit.addresses import Address, Endpoint
from meshkit.cli import masters
from meshkit.errors import JoinError, MeshError
from meshkit.settings import Settings
from meshkit.text import format_duration, name_ranks, printable, printable_lines, ranks_by
from meshkit.v1 import master_pb2 as pb
from meshkit.watching import reports

_WATCH_INTERVAL = 2.0
# A larger job is shown as groups of ranks that are alike.
_MOST_ROWS = 32
_HINT = f"{masters.WHAT_IS_SEEN}. For one that has failed, add --last"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    masters.add_arguments(parser)
    parser.add_argument("--job", metavar="NAME", help="show only the jobs of this name")
    parser.add_argument("--json", action="store_true", help="print every rank, as JSON")
    when = parser.add_mutually_exclusive_group()
    when.add_argument("--watch", action="store_true", help="look again every two seconds")
    when.add_argument("--last", action="store_true", help="show the report of the last job that failed")
    parser.add_argument("--stacks", action="store_true", help="add each rank's Python stack")


def main(arguments: argparse.Namespace) -> int:
    settings = masters.settings_of(arguments)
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
    found = masters.ask_for_jobs(settings, arguments, arguments.stacks, _HINT)
    jobs = [job for master in found for job in master.jobs]
    if arguments.json:
        return json.dumps({"jobs": list(map(reports.as_dict, jobs))}, indent=None if arguments.watch else 2)
    sections = list(map(_show, jobs)) or [f"no jobs{masters.called(arguments.job)}. {_HINT}"]
    for master in found:
        if master.page_link:
            link = _as_seen_from_here(master.page_link, master.endpoint.addresses[0].host)
            sections.append(f"the status page: {printable(link)}")
    return "\n\n".join(sections)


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
        from meshkit.client.queries import fetch_last_report

        endpoint = Endpoint((settings.master,), settings.tls, "Only this host's reports are seen")
        try:
            if data := fetch_last_report(endpoint, settings, secret_of(settings), arguments.job):
                found.append(reports.decode(data, f"the report from {settings.master}"))
        except JoinError as error:
            print(f"meshkit status: {error}", file=sys.stderr)
    if not found:
        where = f"in {printable(str(folder))}" if folder else "here, since report_dir is none"
        whose = f" of a job{masters.called(arguments.job)}" if arguments.job else ""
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
    late = f", arrives last, by {format_duration(rank.late_by)} a call" if rank.late_by else ""
    return rank.state + call + links + late
