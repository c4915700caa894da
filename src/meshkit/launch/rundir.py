"""The directory that `meshkit run` and `spawn` share with their ranks, for as long as the launch lasts."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from meshkit import interrupts

VARIABLE = "_MESHKIT_RUN_DIRECTORY"
# Set if the launcher replaces ranks that fail.
RESPAWNS = "_MESHKIT_RESPAWNS"


def run_directory() -> str | None:
    """None under any other launcher, also one that runs inside ours."""
    directory = os.environ.get(VARIABLE)
    return directory if directory and "TORCHELASTIC_RUN_ID" not in os.environ else None


def make() -> str:
    """Makes a directory whose name no other launch has, on any host."""
    return tempfile.mkdtemp(prefix=f"meshkit-{secrets.token_hex(4)}-")


def launch_key() -> str | None:
    directory = run_directory()
    return directory and os.path.basename(directory)


def remove(directory: str, patience: float) -> None:
    """An embedded master ends when the directory does. It holds a lock on that, by which it is waited for."""
    until = time.monotonic() + patience
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
        shutil.rmtree(directory, ignore_errors=True)
        while time.monotonic() < until:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.01)


def note_bystander() -> None:
    """Tells the launcher that if this rank fails, it is because another did. It may well exit first."""
    if directory := run_directory():
        with contextlib.suppress(OSError):
            _bystander_file(directory, os.environ.get("RANK", "")).touch()


def is_bystander(directory: str, rank: int) -> bool:
    return _bystander_file(directory, str(rank)).exists()


def note_end(directory: str, rank: int, how: str) -> None:
    """Tells the ranks that have yet to join. The master knows nothing of a rank that never did."""
    with contextlib.suppress(OSError), open(_ends_file(directory, os.getpid()), "a") as file:
        file.write(f"{rank} {how}\n")


def note_members(view: int, pids: Sequence[int]) -> None:
    """Tells the launcher which of its processes are in the job under steps(). The others are spares, or stale."""
    if directory := run_directory():
        with interrupts.suppress(OSError), open(_members_file(directory, os.getppid()), "a") as file:
            file.write(f"{view} {' '.join(map(str, pids))}\n")


def last_members(directory: str) -> set[int] | None:
    """Their pids. None if the job has not begun steps()."""
    try:
        lines = _members_file(directory, os.getpid()).read_text().split("\n")[:-1]
        return set(max([*map(int, line.split())] for line in lines)[1:])
    except (OSError, ValueError):
        return None


def note_given_up(pids: Iterable[int]) -> None:
    """Tells the launcher which processes the job has lost. One that is frozen would never end, nor be replaced."""
    if directory := run_directory():
        for pid in pids:
            with interrupts.suppress(OSError):
                _given_up_file(directory, os.getppid(), pid).touch()


def take_given_up(directory: str, pid: int) -> bool:
    """Whether there was such a note. It is removed."""
    try:
        _given_up_file(directory, os.getpid(), pid).unlink()
    except OSError:
        return False
    return True


def first_end() -> tuple[int, str] | None:
    """The first rank whose process has ended, and how."""
    if directory := run_directory():
        with interrupts.suppress(OSError, ValueError):
            line, _ = _ends_file(directory, os.getppid()).read_text().split("\n", 1)
            rank, how = line.split(" ", 1)
            return int(rank), how
    return None


def _ends_file(directory: str, launcher: int) -> Path:
    """By the launcher's pid, because a rank's own children may form a job of their own."""
    return Path(directory, f"ends-{launcher}")


def _members_file(directory: str, launcher: int) -> Path:
    return Path(directory, f"members-{launcher}")


def _given_up_file(directory: str, launcher: int, pid: int) -> Path:
    return Path(directory, f"given-up-{launcher}-{pid}")


def _bystander_file(directory: str, rank: str) -> Path:
    return Path(directory, f"bystander-{rank}")
