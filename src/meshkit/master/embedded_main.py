"""The main function of an embedded master's process, which `meshkit.launch.master_process` starts.

Its configuration comes as JSON on stdin, so that the secret is on no command line. It answers with
one line on stdout, the port or why it cannot listen, and then lets go of all that it inherited.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import json
import os
import signal
import socket
import struct
import sys
import threading
import time
from typing import Any

from meshkit import protocol
from meshkit.addresses import Address
from meshkit.errors import ConfigError
from meshkit.process import grpc_setup

# The master exits if no rank comes within the first time, and so long after its last job as the second says.
_FIRST_RANK_TIMEOUT = 20.0
_LINGER = 1.0


def main(request: dict[str, Any]) -> None:
    """Serves for as long as there is a job, and no longer than the launcher's run directory exists, if it has one."""
    if os.fork():  # detaches it from the rank that has started it
        os._exit(0)
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # a scheduler may send its warning to every process of the job
        signal.signal(number, signal.SIG_IGN)
    if directory := request["run_directory"]:
        with contextlib.suppress(OSError):  # the launcher waits for this lock to go
            fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_SH)
    with grpc_setup.quiet_grpc():
        from meshkit.master.listening import MasterConfig
        from meshkit.master.server import Server

    config = MasterConfig(**request["config"], has_stores=False)
    server = Server(config)
    busy_at = time.monotonic()
    # A scheduler ends a job by sending this to all its processes. The master stays for as long as the ranks do.
    terminated: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: terminated.append(number))

    def should_stop() -> bool:
        nonlocal busy_at
        if terminated:
            if server.master.is_idle:
                return True
            terminated.clear()
            server.postmortems.on_sigterm(server.clock())
        if server.master.should_make_way or (directory and not os.path.isdir(directory)):
            return True
        if not server.master.is_idle:
            busy_at = time.monotonic()
        return time.monotonic() > busy_at + (_LINGER if server.outboxes.opened else _FIRST_RANK_TIMEOUT)

    def announce(address: Address) -> None:
        if sys.platform == "linux":
            _show_beacon({"host": address.host, "port": address.port, "secret": config.secret})
        _answer({"port": address.port})

    try:
        asyncio.run(server.run(announce, should_stop))
    except ConfigError as error:
        _answer({"error": str(error)})


def _answer(answer: dict[str, object]) -> None:
    """Writes the one line that the starting rank waits for, and lets go of the standard streams."""
    print(json.dumps(answer), flush=True)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(nowhere, descriptor)
    os.close(nowhere)


def _show_beacon(directions: dict[str, object]) -> None:
    """Opens an abstract Unix socket on which this user's `meshkit status` learns how to dial. It leaves no file."""
    beacon = socket.socket(socket.AF_UNIX)
    beacon.bind(f"\0{protocol.BEACON_PREFIX}{os.getpid()}-{directions['port']}")
    beacon.listen()

    def serve() -> None:
        while True:
            try:
                with beacon.accept()[0] as visitor:
                    _, user, _ = struct.unpack("iII", visitor.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                    if user in (0, os.getuid()):
                        visitor.sendall(json.dumps(directions).encode())
            except OSError:
                time.sleep(0.1)

    threading.Thread(target=serve, daemon=True).start()
