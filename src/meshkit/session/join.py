"""Waits for a job to form, and says why while it does not."""

from __future__ import annotations

import time

from meshkit.errors import JoinError, MeshTimeoutError
from meshkit.links.switchboard import Switchboard
from meshkit.session.session import Session
from meshkit.text import format_duration, printable, warn

_ANSWER_TIMEOUT = 1.0


class JoinTimeoutError(JoinError, MeshTimeoutError):
    """Both, so that either `except` clause catches it."""


def await_formation(session: Session, reach_timeout: float, gather_timeout: float) -> Switchboard:
    """`reach_timeout` bounds the wait for a master, and `gather_timeout` the wait for the other ranks."""
    started = time.monotonic()
    warn_after = session.settings.stall_warning
    gave_up_at = None
    while True:
        session.changed.clear()
        if session.switchboard:
            return session.switchboard
        if session.fatal:
            raise session.fatal
        now = time.monotonic()
        waited, away_since = now - started, session.away_since
        finding = session.take_finding()
        heading = f"after {format_duration(waited)}"

        if waited >= gather_timeout or (away_since is not None and now - away_since >= reach_timeout):
            if gave_up_at is None:
                gave_up_at = now
                session.inquire(final=True)
            if away_since is not None or (finding and finding.final) or now > gave_up_at + _ANSWER_TIMEOUT:
                reason = printable(finding.text, 4000) if finding else session.trouble
                raise JoinTimeoutError(
                    f"gave up joining {heading} (join_timeout): {reason}", finding.missing if finding else ()
                )
        elif finding:
            warn(f"still joining {heading}: {printable(finding.text, 4000)}")
        elif waited >= warn_after:
            warn_after *= 2
            if away_since is None:
                session.inquire(final=False)
            else:
                warn(f"still joining {heading}: {session.trouble}")
        session.changed.wait(0.1)
