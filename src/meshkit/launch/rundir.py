"""The directory that `meshkit run` and `spawn` share with their ranks, for as long as the launch lasts."""

from __future__ import annotations

import fcntl
import os
import secrets
import shutil
import tempfile
import time

VARIABLE = "_MESHKIT_RUN_DIRECTORY"
# Set if the launcher replaces ranks that fail.
RESPAWNS = "_MESHKIT_RESPAWNS"
# Set if its ranks are only one host's part of a named job.
IS_PART = "_MESHKIT_IS_PART"


def run_directory() -> str | None:
    """Returns the directory, or None under any other launcher, also one that runs inside meshkit's."""
    directory = os.environ.get(VARIABLE)
    return directory if directory and "TORCHELASTIC_RUN_ID" not in os.environ else None


def is_part() -> bool:
    """Returns whether this process's `meshkit run` is only one host's part of a named job."""
    return bool(run_directory()) and IS_PART in os.environ


def make() -> str:
    """Makes a directory whose name no other launch has, on any host."""
    return tempfile.mkdtemp(prefix=f"meshkit-{secrets.token_hex(4)}-")


def launch_key() -> str | None:
    """Returns the random name of the launch, if meshkit has started it."""
    directory = run_directory()
    return directory and os.path.basename(directory)


def remove(directory: str, patience: float) -> None:
    """Removes the directory, and waits up to `patience` seconds for an embedded master to end.

    Such a master ends when the directory does, and holds a lock on it until then.
    """
    deadline = time.monotonic() + patience
    try:
        descriptor = os.open(directory, os.O_RDONLY)
    except OSError:
        return
    try:
        shutil.rmtree(directory, ignore_errors=True)
        while _is_locked(descriptor) and time.monotonic() < deadline:
            time.sleep(0.01)
    finally:
        os.close(descriptor)


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # any other error is of a file system that has no locks
        return isinstance(error, BlockingIOError)
    return False
