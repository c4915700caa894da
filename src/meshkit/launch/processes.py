"""Runs the ranks of one host as child processes, and sees to it that none is left."""

from __future__ import annotations

import contextlib
import math
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import NamedTuple

from meshkit import addresses
from meshkit.addresses import Address
from meshkit.launch import rundir
from meshkit.launch.locate import DERIVED_PORTS, derived_port
from meshkit.transport.cores import core_count

_POLL = 0.01
# After a failure, the others get this long to raise their own errors, and then to obey SIGTERM.
_GRACE = 3.0
# After the user's signal they may want to save their work.
_SIGNAL_GRACE = 30.0
# On Linux each rank starts through this, so that it dies even with a launcher that is killed outright.
_DIE_WITH_PARENT = (
    "import ctypes, os, signal, sys; ctypes.CDLL(None).prctl(1, signal.SIGKILL); "
    "signal.signal(signal.SIGPIPE, signal.SIG_DFL); "
    "os.getppid() == int(sys.argv[1]) and os.execv(sys.argv[2], sys.argv[2:])"
)
_OUTER_LAUNCHERS = ("MESHKIT_RANK", "MESHKIT_WORLD_SIZE", "TORCHELASTIC_", "GROUP_RANK", "NODE_RANK", rundir.RESPAWNS)


class Failure(NamedTuple):
    rank: int
    # Negative for a signal.
    status: int

    def __str__(self) -> str:
        return f"rank {self.rank} {_how_it_ended(self.status)}"


def _how_it_ended(status: int) -> str:
    return (
        f"exited with code {status}" if status >= 0 else f"was killed by signal {-status} ({signal.strsignal(-status)})"
    )


def _choose_port() -> int:
    """A MASTER_PORT that is free, as is the master's port that follows from it."""
    ports, host = random.Random().sample(DERIVED_PORTS, 1000), addresses.loopback_host()
    return next(p for p in ports if all(addresses.is_free(Address(host, q)) for q in (p, derived_port(p))))


class LocalRanks:
    """A context manager. Each rank leads a process group, so that its own children end with it."""

    def __init__(self, count: int) -> None:
        self.directory = rundir.make()
        self._count = count
        self._port = _choose_port()
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._failures: list[Failure] = []
        self._command: Sequence[str] = ()
        self._environment: dict[str, str] = {}

    def __enter__(self) -> LocalRanks:
        return self

    def start(self, command: Sequence[str], respawns: bool = False) -> None:
        shared = {name: value for name, value in os.environ.items() if not name.startswith(_OUTER_LAUNCHERS)}
        shared.setdefault("OMP_NUM_THREADS", str(max(1, core_count() // self._count)))
        shared |= {
            rundir.VARIABLE: self.directory,
            "MASTER_ADDR": addresses.loopback_host(),
            "MASTER_PORT": str(self._port),
            "WORLD_SIZE": str(self._count),
            "LOCAL_WORLD_SIZE": str(self._count),
        }
        if respawns:
            shared[rundir.RESPAWNS] = "1"
        if sys.platform == "linux":
            command = [sys.executable, "-I", "-S", "-c", _DIE_WITH_PARENT, str(os.getpid()), *command]
        self._command, self._environment = command, shared
        for rank in range(self._count):
            self._start_rank(rank)

    def _start_rank(self, rank: int) -> None:
        self._running[rank] = subprocess.Popen(
            self._command,
            env=self._environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdin=None if rank == 0 else subprocess.DEVNULL,
            start_new_session=True,
        )
        rundir.take_given_up(self.directory, self._running[rank].pid)  # about an earlier process with that pid

    def wait_and_respawn(self, budget: int, announce: Callable[[str], None]) -> Failure | None:
        """Replaces ranks that fail, `budget` times in all. Under steps(), the job is those of its last view."""
        failures: dict[int, Failure] = {}  # by pid, of those that have not been replaced
        replaced: dict[int, Failure] = {}
        deadlines: dict[subprocess.Popen[bytes], float] = {}
        members = None
        while self._running and (members is None or members & {child.pid for child in self._running.values()}):
            time.sleep(_POLL)
            if budget:
                self._kill_the_given_up(deadlines, announce)
            for rank, child in self._ended():
                members = rundir.last_members(self.directory)
                goes_on = members is None or members & {other.pid for other in self._running.values()}
                if child.returncode and budget and goes_on:
                    budget -= 1
                    replaced[child.pid] = Failure(rank, child.returncode)
                    announce(f"{replaced[child.pid]}, and is replaced")
                    self._start_rank(rank)
                    continue
                if child.returncode:
                    failures[child.pid] = Failure(rank, child.returncode)
                    if members and goes_on:
                        announce(f"{failures[child.pid]}, and --respawn has no replacement left")
                    elif members and budget and child.pid in members:
                        announce(f"{failures[child.pid]}, and is not replaced, since no other rank has the state")
                if members is None:
                    rundir.note_end(self.directory, rank, _how_it_ended(child.returncode))
        self.stop(signal.SIGTERM, _POLL)  # spares, and ranks that were given up
        found = failures if members is None else {p: f for p, f in (replaced | failures).items() if p in members}
        causes = [failure for failure in found.values() if not rundir.is_bystander(self.directory, failure.rank)]
        return next(iter(causes or found.values()), None)

    def _kill_the_given_up(
        self, deadlines: dict[subprocess.Popen[bytes], float], announce: Callable[[str], None]
    ) -> None:
        now = time.monotonic()
        for rank, child in self._running.items():
            if rundir.take_given_up(self.directory, child.pid):
                deadlines.setdefault(child, now + _GRACE)
            if now >= deadlines.get(child, math.inf):
                deadlines[child] = math.inf
                announce(f"the job has given up rank {rank}, which has not ended by itself, and is therefore killed")
                _signal_group(child, signal.SIGKILL)

    def wait(self, keep_going: bool = False) -> Failure | None:
        """Returns the failure that caused the others. Unless `keep_going`, it ends the remaining ranks."""
        while self._reap() and (keep_going or not self._failures):
            time.sleep(_POLL)
        self._wait_at_most(_GRACE)
        own_failures = list(self._failures)
        self.stop(signal.SIGTERM, _GRACE)
        causes = [failure for failure in own_failures if not rundir.is_bystander(self.directory, failure.rank)]
        return next(iter(causes or own_failures), None)

    def pass_on(self, number: int) -> None:
        """To each rank alone, since the signal could end its children."""
        for child in list(self._running.values()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, number)

    def stop(self, number: int, grace: float = _SIGNAL_GRACE) -> None:
        for child in self._running.values():
            _signal_group(child, number)
        self._wait_at_most(grace)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if isinstance(error, KeyboardInterrupt):
                self.stop(signal.SIGINT)
        finally:
            for child in self._running.values():
                _signal_group(child, signal.SIGKILL)
                child.wait()
            rundir.remove(self.directory, patience=_GRACE)

    def _reap(self) -> bool:
        """Returns whether any rank still runs."""
        for rank, child in self._ended():
            if rundir.last_members(self.directory) is None:  # to a newcomer, an end says nothing
                rundir.note_end(self.directory, rank, _how_it_ended(child.returncode))
            if child.returncode:
                self._failures.append(Failure(rank, child.returncode))
        return bool(self._running)

    def _ended(self) -> list[tuple[int, subprocess.Popen[bytes]]]:
        ended = [(rank, child) for rank, child in self._running.items() if child.poll() is not None]
        for rank, child in ended:
            del self._running[rank]
            _signal_group(child, signal.SIGKILL)
        return ended

    def _wait_at_most(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._reap() and time.monotonic() < until:
            time.sleep(_POLL)


def _signal_group(child: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, number)
