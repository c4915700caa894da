"""Starts an embedded master. It is a process of its own, so that it outlives rank 0 and does not share its GIL."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading

from meshkit.addresses import Address
from meshkit.errors import JoinError
from meshkit.launch.rundir import run_directory
from meshkit.settings import Settings
from meshkit.text import printable

_START_TIMEOUT = 120
# The master imports from where this process does, whatever its own environment would say.
_BOOTSTRAP = (
    "import json, sys; request = json.loads(sys.stdin.readline()); sys.path[:] = request['path']; "
    "from meshkit.master.embedded_main import main; main(request)"
)
# A process that another thread forks during Popen, such as a DataLoader's worker, would inherit the child's ends of the
# pipes. They would then stay open, and hold up the start, for as long as that process lives.
_no_forks = threading.RLock()
os.register_at_fork(before=_no_forks.acquire, after_in_parent=_no_forks.release, after_in_child=_no_forks.release)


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
        output, errors = _run_bootstrap(json.dumps(request))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise JoinError(f"the embedded master did not start: {error}") from None
    try:
        answer = json.loads(output.splitlines()[-1])
    except (IndexError, ValueError):
        reason = printable(errors.strip().rpartition("\n")[2])
        raise JoinError(
            f"the embedded master did not start: {reason}. Run meshkit-master yourself, and set MESHKIT_MASTER"
        ) from None
    if "error" in answer:
        raise CannotListenError(f"the embedded master {answer['error']}")
    return int(answer["port"])


def _run_bootstrap(request: str) -> tuple[str, str]:
    """Runs a child that forks the master and exits. Returns its output and errors, once the master has closed them."""
    with _no_forks:
        child = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, "meshkit-embedded-master"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            cwd=os.sep,
            start_new_session=True,
        )
    with child:
        try:
            return child.communicate(request + "\n", _START_TIMEOUT)
        except BaseException:
            child.kill()
            raise
