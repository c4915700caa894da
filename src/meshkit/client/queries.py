"""The requests that the commands make of a master: its status, a report, or a trace."""

from __future__ import annotations

from typing import NamedTuple

from meshkit.access.tokens import Secret
from meshkit.addresses import Endpoint
from meshkit.client.master_stream import MasterConnection
from meshkit.client.reachability import UnreachableError
from meshkit.errors import JoinError
from meshkit.settings import Settings
from meshkit.v1 import master_pb2 as pb

_TIMEOUT = 10.0


class MasterStatus(NamedTuple):
    """A master's answer to `meshkit status`."""

    jobs: list[pb.JobStatus]
    # Empty if the master serves no page.
    page_link: str


def fetch_status(endpoint: Endpoint, settings: Settings, secret: Secret, with_stacks: bool) -> MasterStatus:
    jobs: list[pb.JobStatus] = []
    answer = _ask(endpoint, settings, secret, pb.FromRank(status_request=pb.StatusRequest(stacks=with_stacks)))
    for part in (message.job_status for message in answer if message.HasField("job_status")):
        if part.continued and jobs:
            jobs[-1].ranks.extend(part.ranks)
        else:
            jobs.append(part)
    return MasterStatus(jobs, "".join(message.page_link for message in answer))


def fetch_last_report(endpoint: Endpoint, settings: Settings, secret: Secret, job: str | None) -> bytes:
    """Returns the JSON of the master's last report of a failed job, or no bytes if it has none."""
    answer = _ask(endpoint, settings, secret, pb.FromRank(report_request=pb.ReportRequest(job=job)))
    return b"".join(message.chunk for message in answer)


def fetch_trace(endpoint: Endpoint, settings: Settings, secret: Secret, job: int, seconds: float) -> list[pb.TracePart]:
    """Records a trace of the job with that id. It needs no timeout, since a silent master ends the stream."""
    question = pb.FromRank(trace_request=pb.TraceRequest(id=job, seconds=seconds))
    return [message.trace_part for message in _ask(endpoint, settings, secret, question, None)]


def _ask(
    endpoint: Endpoint, settings: Settings, secret: Secret, question: pb.FromRank, timeout: float | None = _TIMEOUT
) -> list[pb.ToRank]:
    try:
        connection = MasterConnection(endpoint, settings, secret)
        with connection.grpc:
            return connection.ask(question, timeout=timeout)
    except UnreachableError as error:
        raise JoinError(str(error)) from None
