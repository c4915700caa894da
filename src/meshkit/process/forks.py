"""A rank's child has its parent's variables, but is not the rank that they describe.

The *holder* of a rank is the first process that imports meshkit with that rank's variables, or that asks for its rank
under them. A forked child finds the holder in its copy of this module, and any other child in a variable. A shell or
another wrapper that only starts the script holds nothing.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

HOLDER_VARIABLE = "_MESHKIT_HOLDER"
# Matches the name of every variable that gives a process its rank, or tells which launcher has.
RANK_VARIABLE = re.compile(
    r"\w*(RANK|RANKID|PROCID|ORDINAL|_INDEX|_SIZE|_NUM_(TASKS|NODES|WORKER)|_RUN_(ID|DIRECTORY))"
    r"|PMI_ID|SM_HOSTS|SM_CURRENT_HOST"
)
_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags of a process


def _entries(variables: Mapping[str, str], names: Sequence[str]) -> set[str]:
    """Some variables, each as one word."""
    return {f"{name}={os.fsencode(variables[name]).hex()}" for name in names if name in variables}


def _own_entries() -> set[str]:
    return _entries(os.environ, [name for name in os.environ if RANK_VARIABLE.fullmatch(name)])


def _entries_of_live_holder() -> set[str]:
    """What another process on this host has said that it holds."""
    host, _, rest = os.environ.get(HOLDER_VARIABLE, "").partition(" ")
    pid, _, entries = rest.partition(" ")
    if host != os.uname().nodename or not pid.isdecimal() or int(pid) == os.getpid():
        return set()
    try:
        os.kill(int(pid), 0)
    except (ProcessLookupError, PermissionError):
        return set()
    return set(entries.split())


def _hold() -> None:
    global _holder, _held
    _holder, _held = os.getpid(), _own_entries()
    if _held:
        os.environ[HOLDER_VARIABLE] = " ".join([os.uname().nodename, str(_holder), *sorted(_held)])


_held_by_parent = _entries_of_live_holder()
_holder, _held = 0, set[str]()
_hold()


def is_inherited(names: Sequence[str]) -> bool:
    """Whether the variables that give this process a rank are another process's. It may have set them itself."""
    own = _entries(os.environ, names)
    if not own:
        return False
    held = [_held_by_parent, _held if _holder != os.getpid() else set()]
    # These children are known as such even if the parent has never imported meshkit.
    started_with = lineage(os.getpid())
    if started_with and _holder == os.getpid() and _is_forked():
        held.append(_entries(started_with[0], names))
    elif is_multiprocessing_child() and len(started_with) > 1:
        held.append(_entries(started_with[0], names) & _entries(started_with[1], names))
    return any(own <= entries for entries in held)


def hold(names: Sequence[str]) -> None:
    """Notes that this process takes itself for the rank that those variables give it."""
    is_known = _holder == os.getpid() and _entries(os.environ, names) <= _held
    if not (is_known or is_inherited(names)):
        _hold()


def is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


def _is_forked() -> bool:
    with contextlib.suppress(FileNotFoundError, PermissionError):
        return bool(int(process_facts(os.getpid())[6]) & _FORKED_WITHOUT_EXEC)
    return False


def process_facts(pid: int) -> list[bytes]:
    """The fields of Linux's /proc/PID/stat that follow the program's name, from the state on."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


@functools.cache
def ancestry(pid: int) -> dict[int, dict[str, str]]:
    """By pid, the variables with which a process was started, then its parent's, for as far up as they can be read."""
    found = {}
    with contextlib.suppress(FileNotFoundError, PermissionError, ProcessLookupError):
        while pid:
            entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
            found[pid] = dict(entry.partition("=")[::2] for entry in entries)
            pid = int(process_facts(pid)[1])
    return found


def lineage(pid: int) -> list[dict[str, str]]:
    """The variables of `ancestry`, in order."""
    return list(ancestry(pid).values())
