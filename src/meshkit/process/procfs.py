"""Reads what Linux's /proc says about processes and threads. Elsewhere, nothing is known about any."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import NamedTuple

# Not OSError as a whole, which would also swallow a signal handler's TimeoutError.
UNREADABLE = (FileNotFoundError, PermissionError, ProcessLookupError)
_PF_FORKNOEXEC = 0x40


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that meshkit uses."""

    # "R" if it is running or could be, "T" if a signal has stopped it, and so on.
    state: str
    parent: int
    # Whether it has run no `exec` since its fork.
    is_forked: bool
    # The seconds from the system's boot to its start.
    started: float


def stat(pid: int, thread: int | None = None) -> Stat | None:
    """Returns the status of a process, or of its thread with the given native id. None if it cannot be read."""
    path = f"/proc/{pid}/stat" if thread is None else f"/proc/{pid}/task/{thread}/stat"
    try:
        with open(path, "rb", buffering=0) as file:
            line = file.read(4096)
    except UNREADABLE:
        return None
    # These follow the program's name, which may itself hold spaces and parentheses.
    fields = line.rpartition(b")")[2].split()
    return Stat(
        state=fields[0].decode(),
        parent=int(fields[1]),
        is_forked=bool(int(fields[6]) & _PF_FORKNOEXEC),
        started=int(fields[19]) / os.sysconf("SC_CLK_TCK"),
    )


@functools.cache
def ancestry(pid: int) -> dict[int, dict[str, str]]:
    """Returns, by pid, the variables with which a process was started, then its parent's, as far up as can be read."""
    found = {}
    while pid:
        try:
            entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
        except UNREADABLE:
            break
        found[pid] = {name: value for name, _, value in (entry.partition("=") for entry in entries)}
        status = stat(pid)
        pid = status.parent if status else 0
    return found


def initial_environments() -> list[dict[str, str]]:
    """Returns the variables with which this process was started, then its parent's, and so on."""
    return list(ancestry(os.getpid()).values())
