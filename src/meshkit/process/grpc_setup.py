"""How meshkit configures gRPC, at both ends, without changing it for the script."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


def grpc_options(max_message_size: int, liveness_timeout: float) -> list[tuple[str, int | str]]:
    """Returns the limits and pings for either end, with which a silent connection ends within `liveness_timeout`."""
    interval = int(liveness_timeout * 250)  # a quarter of it, in ms
    patience = int(liveness_timeout * 750)
    return [
        ("grpc.max_send_message_length", max_message_size),
        ("grpc.max_receive_message_length", max_message_size),
        ("grpc.keepalive_time_ms", interval),
        ("grpc.keepalive_timeout_ms", patience),
        # Without this one, an unanswered ping is given a minute whatever the keepalive timeout says.
        ("grpc.http2.ping_timeout_ms", patience),
        ("grpc.http2.max_pings_without_data", 0),
    ]


@contextlib.contextmanager
def quiet_grpc() -> Iterator[None]:
    """Sets the variables that gRPC reads as it starts, and removes them again. It has no other way to set them.

    Its log repeats what our errors say. While the GIL is held, older releases answer pings only from the backup
    poller, which by default runs every 5 s. For its fork handlers, see `grpc_forks`.
    """
    wanted = {"GRPC_VERBOSITY": "NONE", "GRPC_CLIENT_CHANNEL_BACKUP_POLL_INTERVAL_MS": "100"}
    wanted["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
