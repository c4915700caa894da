"""Blocks the script until its job has formed, and says why while it has not."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable
from typing import NamedTuple

from meshkit.client.client import Client
from meshkit.client.registration import Registration
from meshkit.errors import JoinError, MeshTimeoutError
from meshkit.process import interrupts, stacks
from meshkit.text import WarningSchedule, format_duration, printable, warn
from meshkit.v1 import master_pb2 as pb

# How long a rank that gives up waits for the master to say who is missing.
_ANSWER_TIMEOUT = 1.0
_POLL_INTERVAL = 0.1
_JOIN_EARLY = "With meshkit.init() at the top of the script, a rank is watched from the start"


class Limit(NamedTuple):
    """A time limit, with the name of the setting that gave it."""

    seconds: float
    setting: str


class JoinTimeoutError(JoinError, MeshTimeoutError):
    """A join that has timed out. It is both kinds of error, so that either `except` clause catches it."""


def await_formation(
    client: Client, reach: Limit, gather: Limit, first_end: Callable[[], tuple[int, str] | None] | None
) -> None:
    """Returns once the process is a member, or has been given a slot in a running job.

    `reach` bounds the wait for a master, and `gather` the wait for the other ranks.
    `first_end` gives a rank whose process the launcher has seen end, and how.
    """
    registration = client.registration
    started = time.monotonic()
    site = stacks.call_site()
    warnings = WarningSchedule(client.settings.stall_warning)
    gave_up_at: float | None = None
    report: pb.StallReport | None = None
    # After init(), a replacement could not come in.
    advice = "" if registration.may_be_newcomer else f". {_JOIN_EARLY}"
    while not (client.connections or registration.slot):
        _raise_if_hopeless(client, first_end, advice)
        now = time.monotonic()
        waited = now - started
        disconnected_since = registration.disconnected_since
        is_connected = disconnected_since is None
        heading = f"at {site} after {format_duration(waited)}"
        lacks_ranks = waited >= gather.seconds and not registration.is_spare
        lacks_master = disconnected_since is not None and now - disconnected_since >= reach.seconds
        if lacks_ranks or lacks_master:
            if gave_up_at is None:
                gave_up_at = now
                _ask_who_is_missing(registration, final=True)
            if not is_connected or (report and report.final) or now > gave_up_at + _ANSWER_TIMEOUT:
                limit = gather if lacks_ranks else reach
                reason = _explain(report, registration) if report else registration.outage_reason
                missing = report.missing if report else ()
                raise JoinTimeoutError(f"gave up joining {heading} ({limit.setting}): {reason}", missing)
        elif report:
            text = f"still joining {heading}: {_explain(report, registration)}"
            if _is_unexplained(report):
                text += f". A rank joins at its first call, so it may be slow, or have ended without one{advice}"
            warn(text)
        elif warnings.is_due(waited):
            if is_connected:
                _ask_who_is_missing(registration, final=False)
            else:
                warn(f"still joining {heading}: {registration.outage_reason}")
        report = None
        with interrupts.suppress(queue.Empty):
            report = client.join_news.get(timeout=_POLL_INTERVAL)


def _raise_if_hopeless(client: Client, first_end: Callable[[], tuple[int, str] | None] | None, advice: str) -> None:
    registration = client.registration
    if registration.is_dismissed:
        warn(f"{registration.outage_reason}, which therefore ends")
        client.launcher.on_dismissed()
        raise SystemExit(0)
    if registration.fatal:
        raise registration.fatal
    # To leave before the search is over could leave a master behind that is still starting.
    if first_end is None or registration.is_spare or not registration.has_searched:
        return
    if ended := first_end():
        rank, how = ended
        client.launcher.on_secondary_failure()
        raise JoinError(f"the job cannot form: rank {rank} {how} before it joined{advice}", [rank])


def _ask_who_is_missing(registration: Registration, final: bool) -> None:
    registration.send(pb.FromRank(stall_query=pb.StallQuery(final=final)))


def _is_unexplained(report: pb.StallReport) -> bool:
    return bool(report.missing) and not report.is_explained


def _explain(report: pb.StallReport, registration: Registration) -> str:
    """Returns the master's report, with a hint on firewalls. It cannot tell a rank that is late from one blocked."""
    text = printable(report.text, 4000)
    endpoint = registration.endpoint
    if _is_unexplained(report) and endpoint and endpoint.port_advice:
        text += f". A rank that runs on another host may be unable to reach the master. {endpoint.port_advice}"
    return text
