"""Lets a rank ask its DataLoader's workers where they are. Each listens on a socket of Linux's that has no file."""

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
from meshkit.watching.sampling.sampler import ScriptThread

# Well within the time that the master gives a rank to answer.
_PATIENCE = 0.3
_FETCH = os.path.join("torch", "utils", "data", "_utils", "fetch.py")
_LOOP = os.path.join("torch", "utils", "data", "_utils", "worker.py")
_IDLE = b"idle"


def is_worker() -> bool:
    return sys.platform == "linux" and _number() is not None


def serve(script: ScriptThread) -> NoReturn:
    """In a worker, answers until the process ends."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.settimeout(None)
        listener.bind(_address(os.getpid()))
        listener.listen()
        while True:
            with listener.accept()[0] as asker, contextlib.suppress(OSError):
                if _credentials(asker)[1] == os.geteuid():
                    asker.send(_whereabouts(frames_of(script.frame())), socket.MSG_NOSIGNAL)


def busy_workers() -> list[str]:
    """In a rank, a phrase for each of its workers that is not waiting for work."""
    # `active_children` would also reap them, behind the script's back.
    pids = [child.pid for child in list(sys.modules["multiprocessing.process"]._children)]
    asked, phrases, deadline = {}, [], time.monotonic() + _PATIENCE
    with contextlib.ExitStack() as sockets:
        for pid in sorted(filter(None, pids)) if sys.platform == "linux" else ():
            link = sockets.enter_context(socket.socket(socket.AF_UNIX))
            link.setblocking(False)
            if not link.connect_ex(_address(pid)) and _credentials(link)[0] == pid:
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
    """Where the code is that the script has called. A frame of the standard library says less than its caller."""
    inside = list(itertools.takewhile(lambda frame: not frame.is_the_users, frames))
    telling = [frame for frame in inside if frame.is_installed] or inside[-1:]
    return f"inside {telling[0]}" if telling else ""


def _whereabouts(stack: Sequence[Frame]) -> bytes:
    # Further out, a forked worker has its parent's frames.
    frames = list(itertools.takewhile(lambda frame: not frame.path.endswith(_LOOP), stack))
    own = [str(frame) for frame in frames if frame.is_the_users]
    if not own and not any(frame.path.endswith(_FETCH) for frame in frames):
        return _IDLE
    place = ", ".join(filter(None, ["at " + ", called from ".join(own[:2]) if own else "", innermost_library(frames)]))
    return f"worker {_number()} (pid {os.getpid()}) is {place}".encode()


def _number() -> int | None:
    ask = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return int(info.id) if ask and (info := ask()) else None


def _address(pid: int) -> str:
    """Containers may share these names and their pids. The key is known only to a process and its children."""
    key = bytes(sys.modules["multiprocessing"].current_process().authkey)
    return f"\0meshkit-worker-{hashlib.sha256(key + str(pid).encode()).hexdigest()[:32]}"


def _credentials(link: socket.socket) -> tuple[int, ...]:
    """The pid and the user at the other end."""
    return struct.unpack("iI", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 8))
