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
from meshkit.cli import finding
from meshkit.errors import JoinError, MeshError
from meshkit.settings import Settings
from meshkit.text import format_duration, name_ranks, printable, printable_lines
from meshkit.v1 import master_pb2 as pb
from meshkit.watching import reports

_WATCH_INTERVAL = 2.0
# A larger job is shown as groups of ranks that are alike.
_MAX_ROWS = 32
_HINT = f"{finding.WHAT_IS_SEEN}. For one that has failed, add --last"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    finding.add_arguments(parser)
    parser.add_argument("--job", metavar="NAME", help="show only the jobs of this name")
    parser.add_argument("--json", action="store_true", help="print every rank, as JSON")
    when = parser.add_mutually_exclusive_group()
    when.add_argument("--watch", action="store_true", help="look again every two seconds")
    when.add_argument("--last", action="store_true", help="show the report of the last job that failed")
    parser.add_argument("--stacks", action="store_true", help="add each rank's Python stack")


def main(arguments: argparse.Namespace) -> int:
    settings = finding.settings_of(arguments)
    if arguments.last:
        print(_show_last(settings, arguments))
        return 0
    if not arguments.watch:
        print(_show_running(settings, arguments))
        return 0
    clear = "\x1b[H\x1b[J" if sys.stdout.isatty() and not arguments.json else ""
    while True:
        try:
            print(clear + _show_running(settings, arguments), flush=True)
        except JoinError as error:  # the master may be restarting
            print(f"{clear}meshkit status: {error}", file=sys.stderr, flush=True)
        time.sleep(_WATCH_INTERVAL)


def _show_running(settings: Settings, arguments: argparse.Namespace) -> str:
    """Returns the text or the JSON for the jobs that are running now."""
    found = finding.ask_for_jobs(settings, arguments, arguments.stacks, _HINT)
    jobs = [job for master in found for job in master.jobs]
    if arguments.json:
        return json.dumps({"jobs": list(map(reports.as_dict, jobs))}, indent=None if arguments.watch else 2)
    sections = list(map(_show_job, jobs)) or [f"no jobs{finding.called(arguments.job)}. {_HINT}"]
    for master in found:
        if master.page_link:
            link = _as_seen_from_here(master.page_link, master.endpoint.addresses[0].host)
            sections.append(f"the status page: {printable(link)}")
    return "\n\n".join(sections)


def _as_seen_from_here(link: str, master_host: str) -> str:
    """Returns the page's link, with the master's host in place of a wildcard address."""
    parts = urllib.parse.urlsplit(link)
    ip = addresses.as_ip(parts.hostname or "")
    if ip and ip.is_unspecified and parts.port:
        return parts._replace(netloc=str(Address(master_host, parts.port))).geturl()
    return link


def _show_last(settings: Settings, arguments: argparse.Namespace) -> str:
    """Returns the text or the JSON for the newest report of a failed job.

    A standalone master keeps its reports on its own host, so it is asked too.
    """
    folder = reports.folder(settings.report_dir)
    local = reports.newest(folder, arguments.job) if folder else None
    found = [local] if local else []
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
        whose = f" of a job{finding.called(arguments.job)}" if arguments.job else ""
        raise MeshError(
            f"there is no report{whose} {where}. A failed job leaves one on its master's host, usually rank 0's"
        )
    report = max(found, key=reports.time_of)
    if arguments.json:
        return json.dumps(report, indent=2)
    job = reports.as_status(report)
    job.stage += f", failed on {reports.time_of(report).astimezone():%Y-%m-%d at %H:%M:%S %Z}"
    if not arguments.stacks:
        for rank in job.ranks:
            rank.ClearField("stack")
    return _show_job(job)


def _show_job(job: pb.JobStatus) -> str:
    size = f", {job.world_size} rank{'s' if job.world_size > 1 else ''}" if job.world_size else ""
    owner = f", owned by {job.owner}" if job.owner else ""
    lines = [printable(f"job '{job.job}', {job.stage}{size}{owner}"), *map(printable_lines, job.conclusions)]
    rows = _rows_of(job)
    for ranks in rows[:_MAX_ROWS]:
        first = ranks[0]
        process = f" ({first.host}, pid {first.pid})" if len(ranks) == 1 and first.pid else ""
        who = "no rank yet" if first.rank < 0 else name_ranks(rank.rank for rank in ranks)
        lines.append(printable(f"  {who}{process}: {_describe_rank(first)}"))
        lines += [f"      {printable(frame)}" for frame in first.stack]
    if len(rows) > _MAX_ROWS:
        lines.append("  (--json lists every rank)")
    return "\n".join(lines)


def _rows_of(job: pb.JobStatus) -> list[list[pb.RankStatus]]:
    """Returns the ranks of each row. In a large job, those with the same state and stack share one."""
    if len(job.ranks) <= _MAX_ROWS:
        return [[rank] for rank in job.ranks]
    alike: dict[tuple[str, ...], list[pb.RankStatus]] = {}
    for rank in job.ranks:
        alike.setdefault((_describe_rank(rank), *rank.stack), []).append(rank)
    return list(alike.values())


def _describe_rank(rank: pb.RankStatus) -> str:
    text = rank.state
    if rank.call:
        text += f" in {rank.call}" if rank.state == "waiting" else f", last call {rank.call}"
    if rank.transports:
        text += f", over {' and '.join(rank.transports)}"
    if rank.late_by:
        text += f", arrives last, by {format_duration(rank.late_by)} a call"
    return text
