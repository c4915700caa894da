"""Describes the master's jobs as JobStatus messages, for `meshkit status` and the status page."""

from __future__ import annotations

from collections.abc import Iterator

from meshkit.master.attempt import Attempt
from meshkit.master.job import Hang, RunningJob
from meshkit.master.member import Member
from meshkit.master.regrouping import ElasticState
from meshkit.master.services.torchrun_rounds import Run
from meshkit.master.state_machine import Master
from meshkit.master.wording import list_members
from meshkit.protocol import LOSSES
from meshkit.settings import MIN_MESSAGE_SIZE
from meshkit.text import format_duration, indented, printable
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.analysis.stragglers import STALE_AFTER, WaitingSummary

_NO_WAIT = "no rank waits in a call of meshkit's. torch's own calls are seen only with meshkit.watch()"
_NO_WATCHED_WAIT = "no rank is seen to wait in torch.distributed now, and too few calls have been seen to say more"
_SPARES_SHOWN = 4


def report(master: Master, with_stacks: bool, now: float) -> list[pb.JobStatus]:
    """Returns the status of every job: torchrun's runs, those that are joining, and those that are running."""
    jobs = [_run_status(run) for run in master.runs.by_name.values()]
    for rendezvous in master.lobby.rendezvous.values():
        ranks = [rank_status(member, "joining", False, 0) for member in rendezvous.joiners.values()]
        conclusions = [rendezvous.stall_report().text]
        jobs.append(
            pb.JobStatus(
                job=rendezvous.job,
                owner=rendezvous.first.hello.user,
                stage="joining",
                world_size=rendezvous.world_size,
                conclusions=conclusions,
                ranks=ranks,
            )
        )
    return jobs + [_job_status(job, with_stacks, now) for job in master.jobs]


def _job_status(job: RunningJob, with_stacks: bool, now: float) -> pb.JobStatus:
    waiting = job.account.waiting(job.members, now)
    hangs = job.hangs(now)
    lateness = waiting.late_by if waiting else {}
    shown = job.in_view if isinstance(job, Attempt) and job.elastic else job.members
    ranks = [rank_status(m, state_of(m), with_stacks, lateness.get(m.rank, 0)) for m in shown]
    awaited = {rank for hang in hangs for rank in hang.awaited}
    for rank in ranks:
        rank.awaited = rank.rank in awaited
    status = pb.JobStatus(job=job.job, owner=job.owner, stage=job.stage, world_size=len(ranks), ranks=ranks)
    status.id = job.id
    if waiting:
        status.waiting.CopyFrom(waiting.as_status())
    if isinstance(job, Attempt) and job.elastic:
        _add_steps(status, job, job.elastic)
    status.conclusions.extend(_conclusions(job, hangs, waiting, now))
    return status


def _add_steps(status: pb.JobStatus, attempt: Attempt, elastic: ElasticState) -> None:
    """Adds an elastic job's view, step and spares."""
    view, spares = attempt.views.last, elastic.spares.ready
    sources: list[pb.NextView | pb.RankState] = [view]
    sources += [member.rank_state for member in attempt.in_view if member.rank_state]
    step = max((source.step for source in sources if source.HasField("step")), default=None)
    status.elastic.CopyFrom(pb.ElasticStatus(view=view.number, step=step, spares=len(spares), changes=elastic.changes))
    when = "before the first step" if step is None else f"at step {step:,}"
    changes = indented(list(elastic.changes))
    status.conclusions.append(f"in view {view.number}, {when}, with {_describe_spares(spares)}{changes}")


def _describe_spares(spares: list[Member]) -> str:
    if not spares:
        return "no spares"
    processes = [spare.process for spare in spares[:_SPARES_SHOWN]]
    if len(spares) > _SPARES_SHOWN:
        processes.append("...")
    noun = "spare" if len(spares) == 1 else "spares"
    return f"{len(spares)} {noun} ({'; '.join(processes)})"


def _run_status(run: Run) -> pb.JobStatus:
    waiting = sum(node.waiting for node in run.nodes.values())
    text = f"{len(run.nodes) - waiting} nodes are at work, and {waiting} wait for a round"
    owner = next((node.agent.user for node in run.nodes.values()), "")
    return pb.JobStatus(job=run.name, owner=owner, stage="torchrun", conclusions=[text])


def _conclusions(job: RunningJob, hangs: list[Hang], waiting: WaitingSummary | None, now: float) -> list[str]:
    failure = job.first_failure(now)
    conclusions = [f"first failure: {job.explain(failure.departure).text}"] if failure else []
    conclusions += [hang.text for hang in hangs]
    quiet_for = 0 if job.account.last_call_at is None else now - job.account.last_call_at
    is_stale = quiet_for >= STALE_AFTER
    if is_stale and not hangs:
        heading = f"the job's last call was seen {format_duration(quiet_for)} ago"
        conclusions.append(f"{heading}:{list_members(job.listed, job.describe)}")
    elif not (waiting or hangs):
        is_watched = not isinstance(job, Attempt)
        conclusions.append(f"{_NO_WATCHED_WAIT}:{list_members(job.listed, job.describe)}" if is_watched else _NO_WAIT)
    if waiting:
        conclusions.append(waiting.describe(job.members, is_stale))
    return conclusions


def state_of(member: Member) -> str:
    """Returns the word for a rank's state, as status, reports and metrics show it."""
    if member.departure:
        kind = member.departure.kind
        return "lost" if kind in LOSSES else pb.Departure.Kind.Name(kind).lower()
    if member.connection is None:
        return "absent"
    if member.wait:
        return "waiting"
    return "busy" if member.is_silent else "running"


def rank_status(member: Member, state: str, with_stack: bool, late_by: float) -> pb.RankStatus:
    rank_state = member.rank_state or pb.RankState()
    return pb.RankStatus(
        rank=member.rank,
        host=printable(member.hello.host, 255),
        pid=member.hello.pid,
        state=state,
        call=printable(member.wait.call if member.wait else rank_state.last_call, 200),
        stack=[printable(frame, 300) for frame in rank_state.stack[:20]] if with_stack else [],
        transports=[printable(name, 10) for name in rank_state.transports[:5]],
        late_by=late_by,
    )


def in_parts(job: pb.JobStatus) -> Iterator[pb.JobStatus]:
    """Splits a job's status so that each part fits the smallest message limit."""
    part = pb.JobStatus(job=job.job, stage=job.stage, world_size=job.world_size, conclusions=job.conclusions)
    part.owner, part.id = job.owner, job.id
    if job.HasField("waiting"):
        part.waiting.CopyFrom(job.waiting)
    if job.HasField("elastic"):
        part.elastic.CopyFrom(job.elastic)
    size = part.ByteSize()
    for rank in job.ranks:
        if size > MIN_MESSAGE_SIZE // 2:
            yield part
            part, size = pb.JobStatus(continued=True), 0
        part.ranks.append(rank)
        size += rank.ByteSize() + 4
    yield part
