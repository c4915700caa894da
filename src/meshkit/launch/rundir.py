"""The directory that `meshkit run` and `spawn` share with their ranks, for as long as the launch lasts."""

from __future__ import annotations

import contextlib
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
    """None under any other launcher, also one that runs inside ours."""
    directory = os.environ.get(VARIABLE)
    return directory if directory and "TORCHELASTIC_RUN_ID" not in os.environ else None


def is_part() -> bool:
    return bool(run_directory()) and IS_PART in os.environ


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
