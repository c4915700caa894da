"""Lets a rank ask its DataLoader's workers where they are. Each listens on an abstract Unix socket, on Linux only."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import socket
import struct
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from meshkit.process.stacks import Frame, frames_of
from meshkit.watching.sampling.script_thread import ScriptThread

# How long a rank waits for its workers. It is well within the time that the master gives it to answer.
_PATIENCE = 0.3
_FETCH = os.path.join("torch", "utils", "data", "_utils", "fetch.py")
_LOOP = os.path.join("torch", "utils", "data", "_utils", "worker.py")
_IDLE = b"idle"


def is_worker() -> bool:
    return sys.platform == "linux" and _worker_id() is not None


def serve(script: ScriptThread) -> NoReturn:
    """Answers the rank's questions in a worker, until the process ends."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.settimeout(None)
        listener.bind(_address(os.getpid()))
        listener.listen()
        while True:
            with listener.accept()[0] as asker, contextlib.suppress(OSError):
                if _credentials(asker)[1] == os.geteuid():
                    asker.send(_describe_worker(frames_of(script.frame())), socket.MSG_NOSIGNAL)


def busy_workers() -> list[str]:
    """Returns a phrase for each of this rank's workers that is not waiting for work."""
    if sys.platform != "linux":
        return []
    # The public `active_children` would also reap them, behind the script's back.
    pids = [child.pid for child in list(sys.modules["multiprocessing.process"]._children) if child.pid]
    deadline = time.monotonic() + _PATIENCE
    asked = {}
    phrases = []
    with contextlib.ExitStack() as sockets:
        for pid in sorted(pids):
            link = sockets.enter_context(socket.socket(socket.AF_UNIX))
            link.setblocking(False)
            if link.connect_ex(_address(pid)) == 0 and _credentials(link)[0] == pid:
                asked[pid] = link
        for pid, link in asked.items():
            link.settimeout(max(deadline - time.monotonic(), 0))
            try:
                answer = link.recv(4096)
            except OSError:
                answer = f"worker (pid {pid}) does not answer: it holds the GIL in native code, or is frozen".encode()
            if answer and answer != _IDLE:
                phrases.append(answer.decode(errors="replace"))
    return phrases


def innermost_library(frames: Sequence[Frame]) -> str:
    """Names the library code that the script has called. A package's frame says more than the standard library's."""
    inside = list(itertools.takewhile(lambda frame: not frame.is_the_users, frames))
    telling = [frame for frame in inside if frame.is_installed] or inside[-1:]
    return f"inside {telling[0]}" if telling else ""


def _describe_worker(stack: Sequence[Frame]) -> bytes:
    # Further out, a forked worker has its parent's frames.
    frames = list(itertools.takewhile(lambda frame: not frame.path.endswith(_LOOP), stack))
    own = [str(frame) for frame in frames if frame.is_the_users]
    if not own and not any(frame.path.endswith(_FETCH) for frame in frames):
        return _IDLE
    location = ", ".join(
        filter(None, ["at " + ", called from ".join(own[:2]) if own else "", innermost_library(frames)])
    )
    return f"worker {_worker_id()} (pid {os.getpid()}) is {location}".encode()


def _worker_id() -> int | None:
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    info = get_worker_info() if get_worker_info else None
    return int(info.id) if info else None


def _address(pid: int) -> str:
    """Returns the name of a worker's socket.

    Containers may share both these names and their pids, so it depends on a key that only a process and its children
    know.
    """
    key = bytes(sys.modules["multiprocessing"].current_process().authkey)
    return f"\0meshkit-worker-{hashlib.sha256(key + str(pid).encode()).hexdigest()[:32]}"


def _credentials(link: socket.socket) -> tuple[int, ...]:
    """Returns the pid and the user at a socket's other end."""
    return struct.unpack("iI", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 8))
