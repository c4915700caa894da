"""Decides which jobs have failed, and what their reports say. It does no I/O.

A master may be killed along with its job, so a report is filed at the first failure, and again as the job ends. If the
job succeeds after all, as after `shrink()`, the report is withdrawn. Under steps() losses are routine, so there the
report waits until no rank is left.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from datetime import datetime, timezone

from meshkit.master import job_status
from meshkit.master.job import FailureSnapshot, RunningJob
from meshkit.master.member import Member
from meshkit.master.state_machine import Master
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb
from meshkit.watching import reports
from meshkit.watching.analysis.hangs import describe_recorded

# Processes that end within this time of each other were ended together.
_TOGETHER = 1.0
_STOPPED = "the job ended while ranks were waiting, as when it is cancelled or NCCL's watchdog times out"
_ALL_VANISHED = (
    "all ranks ended without a word, and rank {} ({}) was the first. Either the job was stopped, or that rank was "
    "killed or crashed, and its launcher then stopped the others"
)
_STOPPED_AFTER_A_LOSS = (
    "{}. The other ranks went on, and then all ended without a word, as when their launcher stops them for that. "
    "`meshkit run` lets them go on with --respawn or --keep-going"
)


@dataclasses.dataclass
class _FiledReport:
    """The file that a job's report has been given."""

    name: str
    time: datetime
    # As they were when it was last written: the first cause, and whether any rank was connected.
    state: tuple[str, bool] | None = None


class Postmortems:
    """Looks at a master's jobs on every tick, and files or withdraws their reports."""

    def __init__(self, master: Master, file: Callable[[str, str, reports.Report | None], None]) -> None:
        """`file` is given a file's name, the job's, and the report, or None to withdraw it."""
        self._master = master
        self._file = file
        self._filed: dict[RunningJob, _FiledReport] = {}
        self._recent: dict[str, reports.Report] = {}  # by file name
        self._sigterm_at = -math.inf

    def recent(self) -> list[reports.Report]:
        """Returns the reports that this master has filed, the newest first."""
        return [self._recent[name] for name in sorted(self._recent, reverse=True)]

    def on_sigterm(self, now: float) -> None:
        """Notes that an embedded master has got SIGTERM, which a scheduler sends to all of a job's processes."""
        self._sigterm_at = now
        for job in self._master.jobs:
            if job.is_troubled:
                job.take_snapshot(now)

    def tick(self, now: float) -> None:
        for job in self._master.take_ended_jobs():
            self._update(job, now, has_ended=True)
            self._filed.pop(job, None)
        for job in self._master.jobs:
            self._update(job, now, has_ended=False)

    def _update(self, job: RunningJob, now: float, has_ended: bool) -> None:
        cause = self._first_cause(job, job.snapshot, now) if job.snapshot else None
        if cause is None or job.snapshot is None:
            if withdrawn := self._filed.pop(job, None):
                self._recent.pop(withdrawn.name, None)
                self._file(withdrawn.name, job.job, None)
            return
        if job not in self._filed:
            if job.may_recover and not has_ended and self._sigterm_at == -math.inf:
                return
            time = datetime.now(timezone.utc)
            self._filed[job] = _FiledReport(reports.name_for(time), time)
        filed = self._filed[job]
        state = (cause[0], bool(job.connected))
        if filed.state != state or has_ended:
            filed.state = state
            self._recent[filed.name] = report = _report(job, job.snapshot, cause, filed.time, now)
            if len(self._recent) > reports.MOST_KEPT:
                del self._recent[min(self._recent)]
            self._file(filed.name, job.job, report)

    def _first_cause(self, job: RunningJob, snapshot: FailureSnapshot, now: float) -> tuple[str, list[int]] | None:
        """Returns why a job has failed and the ranks at fault, or None if it has not failed."""
        if all(member.departure and member.departure.kind == pb.Departure.FINISHED for member in job.listed):
            return None  # the script has caught whatever went wrong
        if root_cause := job.root_cause():
            return root_cause
        first = job.first_failure(now)
        is_silent = first is None or first.departure.kind in (pb.Departure.LOST, pb.Departure.DIED)
        failed_at = first.at if first else now
        have_all_vanished = all(_vanished_by(member, failed_at + _TOGETHER) for member in job.in_view)
        loss = job.loss_shortly_before(failed_at)
        if loss and have_all_vanished:
            return _STOPPED_AFTER_A_LOSS.format(loss.text), loss.awaited
        if is_silent and self._sigterm_at > -math.inf and failed_at > self._sigterm_at - _TOGETHER:
            return ("the job was sent SIGTERM while ranks were waiting", snapshot.awaited) if snapshot.waits else None
        if first is None:
            return None
        text, at_fault = job.explain(first.departure)
        if first.departure.secondary and loss:  # the job had regrouped, but its script could not go on
            return f"{loss.text}. Then {text}", loss.awaited
        stopped = [m.departure for m in job.listed if m.departure and m.departure.kind == pb.Departure.STOPPED]
        if stopped and first.departure.kind != pb.Departure.STOPPED:  # the job would have got over the first failure
            return f"{text}. Then {job.explain(stopped[0]).text}", at_fault
        if not is_silent:
            return text, at_fault
        earliest = job.members[next(iter(first.departure.blamed), first.departure.rank)]
        has_ended = [member.departure or _vanished_by(member, first.at + _TOGETHER) for member in job.listed]
        # Among ranks that are stopped together it is chance who goes first, so the hang says more.
        if snapshot.hangs and earliest.rank not in snapshot.awaited and all(has_ended):
            who = "" if have_all_vanished else f". Rank {earliest.rank} ({earliest.process}) ended without a word"
            return _STOPPED + who, snapshot.awaited
        if have_all_vanished:
            text = _ALL_VANISHED.format(earliest.rank, earliest.process)
        return text, at_fault


def _vanished_by(member: Member, time: float) -> bool:
    """Returns whether a rank had ended without a word by then. Under steps() its closed port makes a departure."""
    is_silent = not member.departure or (member.has_ended and member.departure.kind == pb.Departure.DIED)
    return member.has_registered and member.connection is None and is_silent and member.dropped_at <= time


def _report(
    job: RunningJob, snapshot: FailureSnapshot, cause: tuple[str, list[int]], time: datetime, now: float
) -> reports.Report:
    vanished, awaited = set(job.vanished(now)), set(snapshot.awaited)
    conclusions = [f"first failure: {cause[0]}", *(hang.text for hang in snapshot.hangs)]
    summary = pb.JobStatus(job=job.job, stage=job.stage, world_size=len(job.listed), conclusions=conclusions)
    summary.owner = job.owner
    details = []
    for member in job.listed:
        rank = job_status.rank_status(member, "lost" if member in vanished else job_status.state_of(member), True, 0)
        rank.awaited = member.rank in awaited
        if wait := snapshot.waits.get(member.rank):
            rank.call = printable(wait.call, 200)
        summary.ranks.append(rank)
        lost = member.loss(job.liveness).cause if member in vanished else ""
        ending = printable(member.departure.cause) if member.departure else lost
        last_calls = _last_calls(member) or ([rank.call] if rank.call else [])
        details.append(reports.RankDetails(last_calls, ending))
    return reports.make(summary, time, *cause, details)


def _last_calls(member: Member) -> list[str]:
    """Returns a watched rank's last few calls in its last few groups."""
    recorded = member.rank_state.recorded[-4:] if member.rank_state else ()
    return [
        f"{describe_recorded(call.verb, call.tensors)} (call {call.number:,} of {printable(group.group, 200)})"
        for group in recorded
        for call in group.calls[-4:]
    ]
