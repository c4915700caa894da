"""The reports of failed jobs, as they are stored, and `meshkit status --json`. docs/watching.md has the format.

The fields are written out here, and not left to protobuf's JSON mapping. That writes 64-bit numbers as text and leaves
out zeros, and it would tie a stored format to messages that may change with any release.
"""

from __future__ import annotations

import json
import os
import re
import secrets
import tempfile
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from meshkit.errors import MeshError
from meshkit.protocol import is_called
from meshkit.settings import NO_FOLDER
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb
from meshkit.version import __version__

# Fields may be added to a format. Any other change makes a new one.
FORMAT = 1
MOST_KEPT = 20
_NAME = re.compile(r"report-\d{8}-\d{6}-\d{6}-[0-9a-f]{4}\.json")
_RANK_FIELDS = ("rank", "host", "pid", "state", "call", "awaited", "late_by")
_RANK_LISTS = ("transports", "stack")

Report = dict[str, Any]


class RankDetails(NamedTuple):
    """What a report says of a rank, beyond its status."""

    last_calls: list[str]
    ending: str


def as_dict(job: pb.JobStatus) -> dict[str, Any]:
    """Returns a job's status in the JSON format."""
    ranks = [
        {name: getattr(rank, name) for name in _RANK_FIELDS} | {name: [*getattr(rank, name)] for name in _RANK_LISTS}
        for rank in job.ranks
    ]
    result = {
        "job": job.job,
        "owner": job.owner,
        "stage": job.stage,
        "world_size": job.world_size,
        "conclusions": list(job.conclusions),
        "ranks": ranks,
    }
    if job.HasField("elastic"):
        result["elastic"] = _elastic(job.elastic)
    if job.HasField("waiting"):
        result["waiting"] = _waiting(job.waiting)
    return result


def _elastic(status: pb.ElasticStatus) -> dict[str, Any]:
    step = status.step if status.HasField("step") else None
    return {"view": status.view, "step": step, "spares": status.spares, "changes": list(status.changes)}


def _waiting(status: pb.WaitingStatus) -> dict[str, Any]:
    straggler = {"rank": status.straggler, "cost": status.cost, "place": status.location}
    named = straggler if status.HasField("straggler") else None
    return {"seconds": status.seconds, "share": status.share, "straggler": named}


def as_status(report: Report) -> pb.JobStatus:
    """Returns the job's status that a report holds, for showing it as a running job's is shown."""
    return pb.JobStatus(
        **{name: report[name] for name in ("job", "stage", "world_size", "conclusions")},
        owner=report.get("owner", ""),
        ranks=[pb.RankStatus(**{name: rank[name] for name in _RANK_FIELDS + _RANK_LISTS}) for rank in report["ranks"]],
    )


def make(job: pb.JobStatus, time: datetime, cause: str, at_fault: list[int], details: Sequence[RankDetails]) -> Report:
    """Returns a report. `details` has an entry for each rank of `job`."""
    report: Report = {
        "format": FORMAT,
        "meshkit": __version__,
        "time": time.isoformat(timespec="microseconds"),
        "first_cause": {"text": cause, "ranks": at_fault},
        **as_dict(job),
    }
    for rank, more in zip(report["ranks"], details, strict=True):
        rank.update(more._asdict())
    return report


def time_of(report: Report) -> datetime:
    return datetime.fromisoformat(report["time"])


def is_about(report: Report, job: str | None) -> bool:
    """Whether a report is of the job with that name. Without a name, any job will do."""
    return not job or is_called(report["job"], job)


def encode(report: Report) -> bytes:
    return json.dumps(report, indent=1).encode() + b"\n"


def decode(data: bytes, origin: str) -> Report:
    """Reads and checks a report. `origin` names it in errors."""
    try:
        report: Report = json.loads(data)
        if report["format"] > FORMAT:
            raise MeshError(f"{origin} has format {report['format']}, and this is meshkit {__version__}: upgrade it")
        as_status(report)
        if time_of(report).tzinfo is None:
            raise ValueError("its time has no zone")
    except (ValueError, LookupError, TypeError) as error:
        raise MeshError(
            f"{origin} is damaged ({printable(repr(error), 200)}). Delete it to see the one before"
        ) from None
    return report


# ---- The folder ----


def folder(setting: str | None) -> Path | None:
    """Returns the folder of reports for a value of `report_dir`, or None if there are to be none."""
    if setting is not None:
        return None if setting == NO_FOLDER else Path(setting)
    state = os.environ.get("XDG_STATE_HOME", "")
    state = state if os.path.isabs(state) else os.path.expanduser("~/.local/state")
    return Path(state, "meshkit") if os.path.isabs(state) else None  # a user may have no home


def name_for(time: datetime) -> str:
    """Returns a new file name. Names sort by time."""
    return f"report-{time:%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}.json"


def write(path: Path, report: Report) -> bool:
    """Writes a report atomically, for this user alone, and deletes the oldest. Returns whether the file is new."""
    is_new = not path.exists()
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(prefix=".draft-", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(encode(report))
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    for old in _reports_in(path.parent)[:-MOST_KEPT]:
        old.unlink(missing_ok=True)
    return is_new


def newest(directory: Path, job: str | None = None) -> Report | None:
    """Returns the newest report in a folder, of the job with that name if one is given."""
    try:
        paths = _reports_in(directory) if directory.is_dir() else []
        for path in reversed(paths):
            try:
                data = path.read_bytes()
            except FileNotFoundError:  # a master has just withdrawn it, or made way for a newer one
                continue
            report = decode(data, printable(str(path)))
            if is_about(report, job):
                return report
    except OSError as error:
        raise MeshError(f"cannot read the reports: {printable(str(error))}") from None
    return None


def _reports_in(directory: Path) -> list[Path]:
    """Returns the reports that this user can read, the oldest first. The folder may hold other files too."""
    named = (path for path in directory.iterdir() if _NAME.fullmatch(path.name))
    return sorted(path for path in named if os.access(path, os.R_OK))
