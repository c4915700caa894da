"""Records a running job's calls, as a trace that Perfetto opens."""

from __future__ import annotations

import argparse
import contextlib
import os
import queue
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from meshkit import protocol
from meshkit import settings as parsers
from meshkit.cli import finding
from meshkit.cli.arguments import typed
from meshkit.errors import ConfigError, MeshError
from meshkit.settings import Settings
from meshkit.text import format_duration, indented, printable
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.chrome_trace import Trace

_RunningJob = tuple[finding.FoundMaster, pb.JobStatus]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    finding.add_arguments(parser)
    parser.add_argument("--job", metavar="NAME", help="the job, if there are several")
    parser.add_argument("--seconds", type=typed(_seconds), default=10.0, metavar="N", help="default: 10")
    parser.add_argument("--output", default="meshkit-trace.json", metavar="FILE", help="default: %(default)s")


def main(arguments: argparse.Namespace) -> int:
    settings = finding.settings_of(arguments)
    jobs = _choose(finding.ask_for_jobs(settings, arguments, False, finding.WHAT_IS_SEEN), arguments.job)
    with _replacing(Path(arguments.output)) as file:
        trace = _record(jobs, settings, arguments.seconds)
        trace.write(file)
    print(
        f"{printable(arguments.output)} has {trace.calls:,} calls of {trace.size} ranks, on one clock to within "
        f"{format_duration(trace.clock_error)}. Open it at https://ui.perfetto.dev{indented(trace.notes)}",
        file=sys.stderr,
    )
    return 0


def _seconds(text: str) -> float:
    seconds = parsers.duration(text)
    if seconds > protocol.LONGEST_TRACE:
        raise ValueError(f"expected at most {protocol.LONGEST_TRACE:g} s")
    return seconds


def _choose(found: list[finding.FoundMaster], name: str | None) -> list[_RunningJob]:
    """Returns the one job to trace, or raises.

    A script that is watched and also calls meshkit is two jobs, and both count.
    """
    running = [(master, job) for master in found for job in master.jobs if job.id]
    if not running:
        raise MeshError(f"no job{finding.called(name)} is running. {finding.WHAT_IS_SEEN}")
    names = sorted({job.job.removesuffix(protocol.WATCHED_SUFFIX) for _, job in running})
    if len(names) > 1:
        raise ConfigError(f"{len(names)} jobs are running. Choose one with --job:{indented([*map(printable, names)])}")
    # The watched job and the other are of the same processes, or else of two launches.
    processes: dict[int, set[tuple[str, int]]] = {}
    for _, job in running:
        for rank in job.ranks:
            if rank.pid:
                processes.setdefault(rank.rank, set()).add((rank.host, rank.pid))
    if any(len(claimants) > 1 for claimants in processes.values()):
        raise ConfigError(f"several jobs are{finding.called(names[0])}. Give each a MESHKIT_JOB of its own")
    return running


def _record(jobs: list[_RunningJob], settings: Settings, seconds: float) -> Trace:
    """Records the jobs at the same time. If they have two masters, both are on this host, and so have one clock."""
    from meshkit.client.queries import fetch_trace

    answers: queue.SimpleQueue[tuple[str, list[pb.TracePart]] | Exception] = queue.SimpleQueue()

    def fetch(master: finding.FoundMaster, job: pb.JobStatus) -> None:
        try:
            answers.put((job.job, fetch_trace(master.endpoint, settings, master.secret, job.id, seconds)))
        except Exception as error:
            answers.put(error)

    for running in jobs:  # on daemon threads, since an executor's would hold up an interrupt until the trace is over
        threading.Thread(target=fetch, args=running, daemon=True).start()
    trace = Trace()
    for _ in jobs:
        answer = answers.get()
        if isinstance(answer, Exception):
            raise answer
        trace.add(*answer)
    return trace


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    """Opens a file for this user alone, which replaces `path` once it is whole. A pipe is just opened."""
    try:
        if path.exists() and not path.is_file():
            with path.open("w") as file:
                yield file
            return
        target = path.resolve()
        descriptor, draft = tempfile.mkstemp(prefix=".draft-", dir=target.parent)
        try:
            with open(descriptor, "w") as file:
                yield file
            os.replace(draft, target)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        if isinstance(error, MeshError):
            raise
        raise ConfigError(f"cannot write {printable(str(path))}: {error.strerror}. Choose another --output") from None
