"""Tells a rank from its children, which inherit the variables that describe the rank.

The *holder* of a rank is the first process that imports meshkit with that rank's variables, or that asks for its rank
under them. A forked child finds the holder in its copy of this module, and any other child in a variable. A shell or
another wrapper that only starts the script holds nothing.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence

from meshkit.process import procfs

HOLDER_VARIABLE = "_MESHKIT_HOLDER"
# Matches the name of every variable that gives a process its rank, or tells which launcher has.
# It matches nothing else, so that a process which is no rank keeps its environment as it is.
RANK_VARIABLE = re.compile(
    r"(MESHKIT_|LOCAL_)?(RANK|WORLD_SIZE)|NODE_RANK|TORCHELASTIC_RUN_ID|_MESHKIT_RUN_DIRECTORY"
    r"|(HOROVOD|PMI|JSM_NAMESPACE|(OMPI|MV2|MVP)_COMM_WORLD)_(RANK|SIZE)|PMI_ID|PALS_RANKID"
    r"|SLURM_(PROCID|STEP_NUM_TASKS)|FLUX_(TASK_RANK|JOB_SIZE)|XRT_SHARD_(ORDINAL|WORLD_SIZE)|DMLC_NUM_WORKER"
    r"|JOB_COMPLETION_INDEX|LWS_(WORKER_INDEX|GROUP_SIZE)|AWS_BATCH_JOB_(NODE_INDEX|NUM_NODES)|SM_(HOSTS|CURRENT_HOST)"
)


def is_inherited(names: Sequence[str]) -> bool:
    """Returns whether the named variables describe another process's rank. This one may have set them anew."""
    own = _entries(os.environ, names)
    if not own:
        return False
    is_holder = _holder == os.getpid()
    held_by_others = [_held_by_parent] if is_holder else [_held_by_parent, _held]
    # These two kinds of child are known as such even if the parent has never imported meshkit.
    started_with = procfs.initial_environments()
    if started_with and is_holder and _is_forked():
        held_by_others.append(_entries(started_with[0], names))
    elif is_multiprocessing_child() and len(started_with) > 1:
        held_by_others.append(_entries(started_with[0], names) & _entries(started_with[1], names))
    return any(own <= entries for entries in held_by_others)


def hold(names: Sequence[str]) -> None:
    """Notes that this process takes itself for the rank that the named variables give it."""
    is_held_already = _holder == os.getpid() and _entries(os.environ, names) <= _held
    if not (is_held_already or is_inherited(names)):
        _become_holder()


def is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


def _is_forked() -> bool:
    status = procfs.stat(os.getpid())
    return status is not None and status.is_forked


def _entries(variables: Mapping[str, str], names: Sequence[str]) -> set[str]:
    """Returns those of the named variables that are set, each as `NAME=hex`, which has no spaces."""
    return {f"{name}={os.fsencode(variables[name]).hex()}" for name in names if name in variables}


def _entries_of_live_holder() -> set[str]:
    """Returns what the holder in `HOLDER_VARIABLE` holds, if that is another live process on this host."""
    host, _, rest = os.environ.get(HOLDER_VARIABLE, "").partition(" ")
    pid, _, entries = rest.partition(" ")
    if host != os.uname().nodename or not pid.isdecimal() or int(pid) == os.getpid():
        return set()
    try:
        os.kill(int(pid), 0)
    except (ProcessLookupError, PermissionError):
        return set()
    return set(entries.split())


def _become_holder() -> None:
    global _holder, _held
    _holder = os.getpid()
    _held = _entries(os.environ, [name for name in os.environ if RANK_VARIABLE.fullmatch(name)])
    if _held:
        os.environ[HOLDER_VARIABLE] = " ".join([os.uname().nodename, str(_holder), *sorted(_held)])


_held_by_parent = _entries_of_live_holder()
# The holder's pid and its entries. In a forked child they are still the parent's.
_holder = 0
_held: set[str] = set()
_become_holder()
