"""Runs the ranks of one host as child processes, and sees to it that none is left."""

from __future__ import annotations

import contextlib
import math
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, NamedTuple

from meshkit import addresses
from meshkit.addresses import Address
from meshkit.launch import notes, rundir
from meshkit.launch.locate import DERIVED_PORTS, derived_port
from meshkit.launch.notes import Note
from meshkit.launch.supervisor import RankFailure, RankProcess, Supervisor, how_it_ended
from meshkit.process import forks, procfs
from meshkit.transport.cores import core_count

_POLL = 0.01
# After a failure, the others get this long to raise their own errors, and then to obey SIGTERM.
_GRACE = 3.0
# After the user's signal they may want to save their work.
_SIGNAL_GRACE = 30.0
# Ranks that wait for nobody get this long to tell their master so, for its report.
_LAST_WORDS = 0.5
# On Linux each rank starts through this, so that it dies even with a launcher that is killed outright.
_DIE_WITH_PARENT = (
    "import ctypes, os, signal, sys; ctypes.CDLL(None).prctl(1, signal.SIGKILL); "
    "signal.signal(signal.SIGPIPE, signal.SIG_DFL); "
    "os.getppid() == int(sys.argv[1]) and os.execv(sys.argv[2], sys.argv[2:])"
)
_OUTER_LAUNCHERS = {"MESHKIT_RANK", "GROUP_RANK", "NODE_RANK", "RANK", "WORLD_SIZE"}
_OUTER_LAUNCHERS |= {rundir.RESPAWNS, rundir.IS_PART, forks.HOLDER_VARIABLE}


class _Child(NamedTuple):
    """A running rank's process, and the launcher's end of its socket for notes."""

    popen: subprocess.Popen[bytes]
    notes: socket.socket


def choose_port() -> int:
    """Returns a MASTER_PORT that is free, as is the master's port that follows from it."""
    host = addresses.loopback_host()

    def is_free(port: int) -> bool:
        return addresses.is_free(Address(host, port))

    # The script's own generator is left alone.
    candidates = random.Random().sample(DERIVED_PORTS, 1000)
    return next(port for port in candidates if is_free(port) and is_free(derived_port(port)))


class LocalRanks:
    """The ranks of one launch on this host. As a context manager, it ends all of them on the way out.

    It does the I/O for a `Supervisor`. Each rank leads a process group, so that its own children end with it.
    """

    def __init__(
        self,
        count: int,
        respawns: int = 0,
        is_part: bool = False,
        liveness_timeout: float = math.inf,
        announce: Callable[[str], None] = lambda news: None,
    ) -> None:
        """`respawns` is the number of replacements allowed.

        `is_part` says that these are only some of a named job's ranks.
        """
        self.directory = rundir.make()
        self._count = count
        self._is_part = is_part
        self._announce = announce
        self._supervisor = Supervisor(count, respawns, is_part, liveness_timeout)
        self._replaces = False
        self._port = choose_port()
        self._running: dict[RankProcess, _Child] = {}
        # The first process that has ended before the job began, and that nothing replaces.
        self._first_end: RankProcess | None = None
        self._command: Sequence[str] = ()
        self._environment: dict[str, str] = {}

    def __enter__(self) -> LocalRanks:
        return self

    def start(self, command: Sequence[str]) -> None:
        """Starts all ranks, each with `command` and its own variables."""
        shared = {name: value for name, value in os.environ.items() if not _is_outer_launchers(name)}
        shared.setdefault("OMP_NUM_THREADS", str(max(1, core_count() // self._count)))
        shared |= {rundir.VARIABLE: self.directory, "LOCAL_WORLD_SIZE": str(self._count)}
        if self._is_part:
            shared[rundir.IS_PART] = "1"
        else:
            shared.pop("MESHKIT_WORLD_SIZE", None)
            shared |= {"MASTER_ADDR": addresses.loopback_host(), "MASTER_PORT": str(self._port)}
            shared["WORLD_SIZE"] = str(self._count)
        if self._supervisor.budget:
            shared[rundir.RESPAWNS] = "1"
        if sys.platform == "linux":
            command = [sys.executable, "-I", "-S", "-c", _DIE_WITH_PARENT, str(os.getpid()), *command]
        self._command = command
        self._environment = shared
        for local_rank in range(self._count):
            self._start_rank(local_rank, is_numbered=not self._is_part)

    def wait(self, keep_going: bool = False) -> RankFailure | None:
        """Waits for the ranks, and returns the failure that caused the others.

        Unless `keep_going`, the first failure ends the remaining ranks.
        """
        supervisor = self._supervisor
        dead_end = None
        while not dead_end and self._poll() and (keep_going or not supervisor.first_failure()):
            dead_end = supervisor.dead_end()
        if dead_end:
            return self._end(supervisor.first_failure() or supervisor.final_failure(), dead_end)
        self._wait_at_most(_GRACE)
        return self._end(supervisor.first_failure(), None)

    def wait_and_respawn(self) -> RankFailure | None:
        """Replaces ranks for as long as the budget lasts. Returns why the job has failed, if it has."""
        supervisor = self._supervisor
        self._replaces = True
        dead_end = None
        while not (supervisor.is_over() or dead_end):
            self._poll()
            self._kill_the_given_up()
            dead_end = supervisor.dead_end()
        return self._end(supervisor.final_failure(), dead_end)

    def pass_on(self, number: int) -> None:
        """Sends a signal to each rank, but not to its children, which the signal could end."""
        for process in list(self._running):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def stop(self, number: int, grace: float = _SIGNAL_GRACE) -> None:
        """Sends a signal to each rank and its children, and waits up to `grace` seconds. None is replaced any more."""
        self._supervisor.budget = 0
        self._announce = lambda news: None
        for process in self._running:
            _signal_group(process, number)
        self._wait_at_most(grace)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if isinstance(error, KeyboardInterrupt):
                self.stop(signal.SIGINT)
        finally:
            for process, child in self._running.items():
                _signal_group(process, signal.SIGKILL)
                child.popen.wait()
                child.notes.close()
            rundir.remove(self.directory, patience=_GRACE)

    def _end(self, failure: RankFailure | None, dead_end: str | None) -> RankFailure | None:
        if dead_end:
            self._announce(f"the job cannot go on: {dead_end}, and no replacement is left (--respawn)")
            time.sleep(_LAST_WORDS)
        self.stop(signal.SIGTERM, _GRACE if failure else _POLL)  # without one, only spares and the given up are left
        return failure

    def _start_rank(self, local_rank: int, is_numbered: bool) -> None:
        own_end, ranks_end, socket_description = notes.make_pair()
        variables = {"LOCAL_RANK": str(local_rank), notes.VARIABLE: socket_description}
        if not self._is_part:
            variables["RANK"] = str(local_rank)
        with ranks_end:
            popen = subprocess.Popen(
                self._command,
                env=self._environment | variables,
                stdin=None if local_rank == 0 else subprocess.DEVNULL,
                start_new_session=True,
                pass_fds=[ranks_end.fileno()],
            )
        process = RankProcess(local_rank, popen.pid, is_numbered)
        self._running[process] = _Child(popen, own_end)
        self._supervisor.started(process)
        self._tell_of_first_end([process])

    def _poll(self) -> bool:
        """Waits a moment, and deals with the notes and the ends that have come. Returns whether any rank still runs."""
        time.sleep(_POLL)
        # A process's last notes come before its end, and another's may bear on it.
        ended = [process for process, child in self._running.items() if child.popen.poll() is not None]
        for process, child in self._running.items():
            for note, fields in notes.receive(child.notes):
                self._on_note(process, note, fields)
        for process in ended:
            child = self._running.pop(process)
            child.notes.close()
            _signal_group(process, signal.SIGKILL)
            self._on_end(process, child.popen.returncode)
        return bool(self._running)

    def _on_note(self, process: RankProcess, note: Note, fields: dict[str, Any]) -> None:
        """Passes a note to the supervisor, and announces what has changed by it."""
        supervisor = self._supervisor
        attempt_before = supervisor.attempt
        given_up_before = self._given_up()
        supervisor.on_note(process, note, fields, time.monotonic())
        if attempt_before and attempt_before != supervisor.attempt and not supervisor.is_finished:
            self._announce("the job has lost all its ranks, and starts anew from what its script gives")
        for other in self._given_up() - given_up_before:
            if self._running[other].popen.poll() is None:
                self._announce(
                    f"the job has given up {other.name}, which is frozen, cut off, or too slow for `timeout`"
                )

    def _given_up(self) -> set[RankProcess]:
        return {process for process in self._running if Note.GIVEN_UP in process.notes}

    def _on_end(self, process: RankProcess, status: int) -> None:
        supervisor = self._supervisor
        if supervisor.on_end(process, status):
            self._announce(f"{process.name} {how_it_ended(status)}, and is replaced")
            self._start_rank(process.local_rank, is_numbered=process.is_numbered and not supervisor.has_begun_steps)
        elif not supervisor.has_begun_steps:
            if self._first_end is None:
                self._first_end = process
                self._tell_of_first_end(list(self._running))
        elif status and self._replaces and not supervisor.is_over():
            why = "the job's first loop of steps() is over" if supervisor.is_finished else "--respawn has none left"
            self._announce(f"{process.name} {how_it_ended(status)}, and gets no replacement: {why}")

    def _tell_of_first_end(self, processes: list[RankProcess]) -> None:
        """Tells ranks that the job cannot form, if a process has ended before it began."""
        if ended := self._first_end:
            for process in processes:
                how = how_it_ended(ended.status or 0)
                notes.send(self._running[process].notes.fileno(), Note.ENDED, rank=ended.local_rank, how=how)

    def _kill_the_given_up(self) -> None:
        now = time.monotonic()
        for process in self._running:
            # Polls are counted, and not seconds, since a scheduler that suspends the job stops this process too.
            self._supervisor.on_stopped(process, _POLL if _is_stopped(process) else None, now)
            if now >= process.kill_at and not process.is_killed:
                process.is_killed = True
                self._announce(f"the job has given up {process.name}, which has not ended by itself, and is killed")
                _signal_group(process, signal.SIGKILL)

    def _wait_at_most(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._running and time.monotonic() < until:
            self._poll()


def _is_outer_launchers(name: str) -> bool:
    """Returns whether a variable describes this process's own rank, and so must not reach its children."""
    return name in _OUTER_LAUNCHERS or name.startswith("TORCHELASTIC_")


def _is_stopped(process: RankProcess) -> bool:
    status = procfs.stat(process.pid)
    return status is not None and status.state == "T"


def _signal_group(process: RankProcess, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
