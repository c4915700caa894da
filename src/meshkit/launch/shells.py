"""Tells whether a process was started by hand, from the shell that `srun --pty bash` gives."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from meshkit.launch.variables import text
from meshkit.process import procfs

_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID")
_SHELLS = {"sh", "ash", "bash", "csh", "dash", "fish", "ksh", "tcsh", "zsh"}
_INTERACTIVE_FLAGS = {"-i", "-l", "-il", "-li", "--login", "--noprofile", "--norc"}


def is_under_slurms_shell() -> bool:
    """Only a step's first task gets the terminal. If it is a shell that waits for commands, the others have ended.

    The variables do not tell, since `srun --pty python train.py` has the same, and a further srun hands them on.
    """
    if not text("SLURM_PTY_PORT") or text("SLURM_PROCID") != "0":
        return False
    return any(
        all(started_with.get(name) == os.environ.get(name) for name in _STEP) and _is_interactive_shell(pid)
        for pid, started_with in procfs.ancestry(os.getpid()).items()
    )


def _is_interactive_shell(pid: int) -> bool:
    with contextlib.suppress(FileNotFoundError, PermissionError, ProcessLookupError):
        program, *arguments = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).removesuffix("\0").split("\0")
        is_shell = os.path.basename(program).removeprefix("-") in _SHELLS
        reads_terminal = os.readlink(f"/proc/{pid}/fd/0").startswith("/dev/pts/")
        return is_shell and reads_terminal and _INTERACTIVE_FLAGS.issuperset(arguments)
    return False
