"""How a rank introduces itself to the master."""

from __future__ import annotations

import functools
import os
import pwd
import secrets
import socket
import time

from meshkit.process import procfs
from meshkit.settings import Settings
from meshkit.transport.listener import host_id
from meshkit.v1 import master_pb2 as pb


def complete_hello(hello: pb.Hello, settings: Settings) -> pb.Hello:
    hello.MergeFrom(
        pb.Hello(
            user=user_name(),
            joiner=secrets.randbits(64),
            host=socket.gethostname(),
            host_id=host_id(),
            pid=os.getpid(),
            process=_process_key(os.getpid()),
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


def process_age() -> float:
    status = procfs.stat(os.getpid())
    return time.clock_gettime(time.CLOCK_BOOTTIME) - status.started if status else 0.0


@functools.cache
def _process_key(pid: int) -> int:
    """A pid may come again, as in a container that is restarted, and anybody can see it."""
    return secrets.randbits(64) or 1
