"""A forked process has its parent's variables, but is not the rank that they describe."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags of a process

# The process that last held these variables as its own: at first, the one that imported meshkit.
_holder, _variables = os.getpid(), dict(os.environ)


def is_parents_identity(origin: str) -> bool:
    """`origin` names the variables that give this process a rank. If it has set them itself, it may have the rank."""
    return _is_from(_variables if os.getpid() != _holder else _inherited_at_import(), origin)


def is_workers_inheritance(origin: str) -> bool:
    """Whether multiprocessing has started this process afresh, and its parent was started as that same rank."""
    multiprocessing = sys.modules.get("multiprocessing")
    if not (multiprocessing and multiprocessing.parent_process()):
        return False
    return [_is_from(variables, origin) for variables in lineage(os.getpid())[:2]] == [True, True]


def _is_from(inherited: dict[str, str], origin: str) -> bool:
    """A place `under` a launcher's rank is the process's own."""
    names = re.findall(r"\b([A-Z][A-Z_]+)=", origin.partition(" under ")[0])
    return bool(names) and all(name in inherited and inherited[name] == os.environ.get(name) for name in names)


def hold_identity(origin: str) -> None:
    """Notes that this process takes itself for that rank."""
    global _holder, _variables
    if (os.getpid(), origin) not in _held and not is_parents_identity(origin):
        _holder, _variables = os.getpid(), dict(os.environ)
        _held.add((_holder, origin))


_held: set[tuple[int, str]] = set()


def _inherited_at_import() -> dict[str, str]:
    """For a child that imports meshkit only after the fork, the variables with which its ancestor was started."""
    with contextlib.suppress(FileNotFoundError, PermissionError), open("/proc/self/stat") as stat:
        if int(stat.read().rpartition(")")[2].split()[6]) & _FORKED_WITHOUT_EXEC:
            return lineage(os.getpid())[0]
    return {}


@functools.cache
def lineage(pid: int) -> list[dict[str, str]]:
    """The variables with which a process was started, then its parent's, for as far up as they can be read."""
    found = []
    with contextlib.suppress(FileNotFoundError, PermissionError, ProcessLookupError):
        while pid:
            entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
            found.append(dict(entry.partition("=")[::2] for entry in entries))
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return found
