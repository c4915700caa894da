"""How a rank introduces itself to the master, and what it makes of the answer and of its peers' versions."""

from __future__ import annotations

import os
import secrets
import socket
import time
from collections.abc import Iterable
from pathlib import Path

from meshkit import protocol
from meshkit.errors import JoinError
from meshkit.settings import Settings
from meshkit.text import printable
from meshkit.transport.listener import host_id
from meshkit.v1 import master_pb2 as pb
from meshkit.version import __version__


def complete_hello(hello: pb.Hello, settings: Settings) -> pb.Hello:
    hello.MergeFrom(
        pb.Hello(
            protocol=protocol.CONTROL_VERSIONS[0],
            newest_protocol=protocol.CONTROL_VERSIONS[-1],
            data_protocol=protocol.DATA_VERSION,
            version=__version__,
            joiner=secrets.randbits(64),
            host=socket.gethostname(),
            host_id=host_id(),
            pid=os.getpid(),
            liveness_timeout=settings.liveness_timeout,
            max_message_size=settings.max_message_size,
        )
    )
    return hello


def process_age() -> float:
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):
        return 0.0


def is_expulsion(refusal: pb.Refusal) -> bool:
    """A master of protocol 1 says so only in words."""
    return refusal.expelled or " is stale: the job gave it up" in refusal.reason


def check_peers(own: int, peers: Iterable[pb.PeerInfo]) -> None:
    """A master of protocol 1 forms a job without comparing its ranks' data protocols."""
    for peer in peers:
        if peer.data_protocol != protocol.DATA_VERSION:
            raise JoinError(
                f"rank {own} runs meshkit {__version__}, and rank {peer.rank} ({printable(peer.host, 255)}, pid "
                f"{peer.pid}) runs {printable(peer.version, 50) or '0.1.0'}. These cannot talk to each other: "
                "give all ranks the same release",
                [own, peer.rank],
            )
