"""Waits for a job to form, and says why while it does not."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable
from typing import NamedTuple

from meshkit.client.client import Client
from meshkit.errors import JoinError, MeshTimeoutError
from meshkit.process import interrupts, stacks
from meshkit.text import format_duration, printable, warn
from meshkit.v1 import master_pb2 as pb

_ANSWER_TIMEOUT = 1.0
_JOIN_EARLY = "With meshkit.init() at the top of the script, a rank is watched from the start"


class Limit(NamedTuple):
    seconds: float
    setting: str


class JoinTimeoutError(JoinError, MeshTimeoutError):
    """Both, so that either `except` clause catches it."""


def await_formation(
    client: Client, reach: Limit, gather: Limit, first_end: Callable[[], tuple[int, str] | None] | None
) -> None:
    """Returns once the process is a member, or has been given a slot in a running job.

    `reach` bounds the wait for a master, and `gather` the wait for the other ranks.
    `first_end` gives a rank whose process the launcher has seen end, and how.
    """
    started, site = time.monotonic(), stacks.call_site()
    warn_after = client.settings.stall_warning
    gave_up_at = report = None
    # After init(), a replacement could not come in.
    advice = "" if client.may_be_newcomer else f". {_JOIN_EARLY}"
    while True:
        if client.connections or client.slot:
            return
        if client.is_dismissed:
            warn(f"{client.outage_reason}, which therefore ends")
            client.launcher.on_dismissed()
            raise SystemExit(0)
        if client.fatal:
            raise client.fatal
        # To leave sooner could leave a master behind that is still starting.
        if first_end and client.has_searched and not client.is_spare and (end := first_end()):
            rank, how = end
            client.launcher.on_secondary_failure()
            raise JoinError(f"the job cannot form: rank {rank} {how} before it joined{advice}", [rank])
        now = time.monotonic()
        waited, disconnected_since = now - started, client.disconnected_since
        heading = f"at {site} after {format_duration(waited)}"

        overdue = waited >= gather.seconds and not client.is_spare
        if overdue or (disconnected_since is not None and now - disconnected_since >= reach.seconds):
            if gave_up_at is None:
                gave_up_at = now
                client.ask_who_is_missing(final=True)
            if disconnected_since is not None or (report and report.final) or now > gave_up_at + _ANSWER_TIMEOUT:
                reason = _explain(report, client) if report else client.outage_reason
                raise JoinTimeoutError(
                    f"gave up joining {heading} ({(gather if overdue else reach).setting}): {reason}",
                    report.missing if report else (),
                )
        elif report:
            late = f". A rank joins at its first call, so it may be slow, or have ended without one{advice}"
            warn(f"still joining {heading}: {_explain(report, client)}{late if _is_unexplained(report) else ''}")
        elif waited >= warn_after:
            warn_after *= 2
            if disconnected_since is None:
                client.ask_who_is_missing(final=False)
            else:
                warn(f"still joining {heading}: {client.outage_reason}")
        report = None
        with interrupts.suppress(queue.Empty):
            report = client.join_news.get(timeout=0.1)


def _is_unexplained(report: pb.StallReport) -> bool:
    return bool(report.missing) and not report.is_explained


def _explain(report: pb.StallReport, client: Client) -> str:
    """The master cannot tell a rank that has not started from one that cannot reach it."""
    text = printable(report.text, 4000)
    if _is_unexplained(report) and client.endpoint and client.endpoint.port_advice:
        text += f". A rank that runs on another host may be unable to reach the master. {client.endpoint.port_advice}"
    return text
