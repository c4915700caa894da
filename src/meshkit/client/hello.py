"""What a process says of itself in its hello to the master."""

from __future__ import annotations

import collections
import functools
import os
import pwd
import secrets
import socket
import sys
import time
from pathlib import Path

from meshkit.process import interrupts, procfs
from meshkit.protocol import short_digest
from meshkit.settings import Settings
from meshkit.transport.listener import host_id
from meshkit.v1 import master_pb2 as pb

# The keys of the last attempts that this process has been a member of.
earlier_attempts: collections.deque[bytes] = collections.deque(maxlen=16)


def complete_hello(hello: pb.Hello, settings: Settings) -> pb.Hello:
    """Adds the process's identity and limits to a hello, and returns it."""
    hello.MergeFrom(
        pb.Hello(
            user=user_name(),
            command=_command_digest(),
            join_id=secrets.randbits(64),
            host=socket.gethostname(),
            host_id=host_id(),
            pid=os.getpid(),
            process=_process_key(os.getpid()),
            earlier_attempts=earlier_attempts.copy(),
            liveness_timeout=settings.liveness_timeout,
            max_message_size=settings.max_message_size,
        )
    )
    return hello


def user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # as in many containers
        return f"uid {os.geteuid()}"


def _command_digest() -> int:
    """Returns a digest of who runs what. It has the script's text and not its path, which may differ between hosts."""
    try:
        script = Path(sys.argv[0]).read_bytes()
    except (OSError, IndexError):  # as with `python -c`
        script = b""
    command = ascii([user_name(), *sys.argv[1:]]).encode()
    return short_digest(command + script)


def process_age() -> float:
    """Returns the seconds since this process began, or 0 where the system does not tell."""
    status = None
    with interrupts.suppress(OSError):  # the script may have run out of descriptors for a moment
        status = procfs.stat(os.getpid())
    return time.clock_gettime(time.CLOCK_BOOTTIME) - status.started if status else 0.0


@functools.cache
def _process_key(pid: int) -> int:
    """Returns a random id for this process. A pid would not do: it can come again, and anybody can see it."""
    return secrets.randbits(64) or 1
