"""Starts an embedded master. It is a process of its own, so that it outlives rank 0 and does not share its GIL."""

from __future__ import annotations

import json
import os
import subprocess
import sys

from meshkit.addresses import Address
from meshkit.errors import JoinError
from meshkit.launch.rundir import run_directory
from meshkit.settings import Settings
from meshkit.text import printable

_START_TIMEOUT = 120
# The master imports from where this process does, whatever its own environment would say.
_BOOTSTRAP = (
    "import json, sys; request = json.load(sys.stdin); sys.path[:] = request['path']; "
    "from meshkit.master.embedded_main import main; main(request)"
)


class CannotListenError(JoinError):
    """The master has started, but its port is taken or forbidden."""


def start_master(address: Address, access: dict[str, str | None], tls: bool, settings: Settings) -> int:
    """Starts a master, and returns its port once it listens.

    `access` has the fields of its configuration that say whom it admits.
    """
    request = {
        "path": [os.path.abspath(entry) for entry in sys.path],
        "run_directory": run_directory(),
        "config": {
            "host": address.host,
            "port": address.port,
            "max_message_size": settings.max_message_size,
            "liveness_timeout": settings.liveness_timeout,
            "report_dir": settings.report_dir,
            **access,
            "tls_cert": settings.tls_cert if tls else None,
            "tls_key": settings.tls_key if tls else None,
        },
    }
    try:
        # This child forks the master and exits. The master answers, and then closes its output.
        started = subprocess.run(
            [sys.executable, "-c", _BOOTSTRAP, "meshkit-embedded-master"],
            input=json.dumps(request),
            capture_output=True,
            text=True,
            errors="replace",
            cwd=os.sep,
            start_new_session=True,
            timeout=_START_TIMEOUT,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise JoinError(f"the embedded master did not start: {error}") from None
    try:
        answer = json.loads(started.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        reason = printable(started.stderr.strip().rpartition("\n")[2])
        raise JoinError(
            f"the embedded master did not start: {reason}. Run meshkit-master yourself, and set MESHKIT_MASTER"
        ) from None
    if "error" in answer:
        raise CannotListenError(f"the embedded master {answer['error']}")
    return int(answer["port"])
