"""Decides which of a launcher's processes to replace or to kill, when the launch is over, and whether it has failed.

It does no I/O. Under steps() it follows the job by its ranks' notes. The rules:

1. A process is replaced if it fails, or ends while its loop goes on. Not once the job's loop is over, and not if
   steps() has refused the script.
2. A process that the job has given up, or that has been stopped for `liveness_timeout`, is killed.
3. The launch ends as soon as the job needs a process that will not be started.
4. It has succeeded if the members that had the last commit have, and no rank has raised behind a commit.
"""

from __future__ import annotations

import dataclasses
import math
import signal
import socket
from typing import Any, NamedTuple

from meshkit.launch.notes import Note

# A process that has been given up gets this long to raise its own error.
_GRACE = 3.0


class Failure(NamedTuple):
    # The process's place in the launch.
    rank: int
    # Negative for a signal.
    status: int
    # For people.
    text: str

    def __str__(self) -> str:
        return self.text


def how_it_ended(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


@dataclasses.dataclass(eq=False)
class Process:
    slot: int
    pid: int
    # False for a replacement, and for a rank that the master hands out: only the job can number those.
    is_numbered: bool
    # Its id in the job, once it has begun steps().
    member: int | None = None
    notes: set[Note] = dataclasses.field(default_factory=set)
    # Whether its script has ended its last loop before that ran out of steps. None until a loop has ended.
    has_left_early: bool | None = None
    status: int | None = None
    kill_at: float = math.inf
    is_killed: bool = False
    stopped_for: float = 0.0

    @property
    def name(self) -> str:
        """As the job's errors, its status and its report have it."""
        process = f"{socket.gethostname()}, pid {self.pid}"
        if self.member is not None:
            return f"rank {self.member} ({process})"
        return f"rank {self.slot}" if self.is_numbered else f"local rank {self.slot} ({process})"

    @property
    def is_in_the_job(self) -> bool:
        """Whether it is a member, or may yet become one."""
        return self.status is None and not self.notes & {Note.LEFT, Note.GIVEN_UP}

    def failure(self, circumstance: str = "") -> Failure:
        return Failure(self.slot, self.status or 1, f"{self.name} {how_it_ended(self.status or 0)}{circumstance}")


class Supervisor:
    def __init__(self, count: int, budget: int, is_part: bool, liveness_timeout: float) -> None:
        """`budget` counts the replacements. `is_part` if the job has other ranks than this launch's `count`."""
        self.budget = budget
        self._count, self._is_part, self._liveness_timeout = count, is_part, liveness_timeout
        self._running: dict[int, Process] = {}  # by pid
        # Those that have ended, in order. Of those that have been replaced, only the ones that may decide the result.
        self._ended: list[Process] = []
        # The job's last view: its attempt and its number; its members on this host; whether there are others.
        self._view, self._members, self._has_other_members = ("", -1), set[int](), False
        self._waits: dict[str, Any] | None = None
        self.is_finished = False

    @property
    def attempt(self) -> str:
        return self._view[0]

    @property
    def has_begun_steps(self) -> bool:
        return bool(self.attempt)

    # ---- Events ----

    def started(self, process: Process) -> None:
        self._running[process.pid] = process

    def on_note(self, process: Process, note: Note, fields: dict[str, Any], now: float) -> None:
        match note:
            case Note.VIEW:
                self._on_view(process, **fields)
            case Note.GIVEN_UP:
                if other := self._running.get(fields["pid"]):
                    other.notes.add(note)
                    other.kill_at = min(other.kill_at, now + _GRACE)
            case Note.WAITS:
                self._waits = fields
            case Note.FINISHED:
                self.is_finished, process.has_left_early = True, fields["is_early"]
            case _:
                process.notes.add(note)

    def _on_view(self, process: Process, job: str, number: int, member: int, pids: list[int] | None, size: int) -> None:
        process.member = member
        if job != self._view[0] or number > self._view[1]:
            self._view, self._waits, self._members = (job, number), None, set()
        if (job, number) == self._view:
            self._members.update([process.pid] if pids is None else pids)
            self._has_other_members = pids is not None and size > len(pids)

    def on_stopped(self, process: Process, seconds: float | None, now: float) -> None:
        """A process has been stopped for so many further seconds, or with None is not."""
        process.stopped_for = 0 if seconds is None else process.stopped_for + seconds
        if process.stopped_for >= self._liveness_timeout and self.has_begun_steps:
            process.notes.add(Note.GIVEN_UP)
            process.kill_at = min(process.kill_at, now)

    def on_end(self, process: Process, status: int) -> bool:
        """Returns whether the process is to be replaced."""
        process.status = status
        del self._running[process.pid]
        self._ended = [each for each in self._ended if self._counts(each) or not self._is_replaced(each)]
        self._ended.append(process)
        members = [each for each in self._ended if each.pid in self._members]
        # Ranks that all exit in the block have finished too.
        if members and len(members) == len(self._members) and not self._has_other_members:
            self.is_finished |= not any(each.status for each in members) and self._waits is None
        is_wanted = (status != 0 or process.member is not None) and not (self.is_finished or self._is_refused())
        if is_wanted and self.budget:
            self.budget -= 1
            return True
        return False

    # ---- Decisions ----

    def is_over(self) -> bool:
        """Whether all that still runs is a spare, or has been given up."""
        if self.is_finished:
            return not any(p.member is not None and Note.GIVEN_UP not in p.notes for p in self._running.values())
        return not self._running or self._is_refused()

    def dead_end(self) -> str | None:
        """Why the job cannot go on, if it waits for a process that this launch will not start."""
        if not self.has_begun_steps or self.is_finished or self._is_part or self._has_other_members:
            return None
        present = [process for process in self._running.values() if process.is_in_the_job]
        leaving = [process for process in self._running.values() if not process.is_in_the_job]
        available = present + leaving[: self.budget]
        if not any(process.pid in self._members for process in present):
            is_possible = len(available) == self._count or not present
            return None if is_possible else "it has lost all its ranks, and too few are left to start it again"
        if self._waits and len(available) < self._waits["at_least"]:
            return f"it is down to {len(available)} of the {self._waits['at_least']} ranks that min_size asks for"
        if self._waits and self._waits["for_founder"] and all(process.slot for process in available):
            return "it has no state without its rank 0"
        return None

    def first_failure(self) -> Failure | None:
        """The failure that has caused the others, among all the processes that have ended and not been replaced."""
        return self._cause([process for process in self._ended if process.status and not self._is_replaced(process)])

    def verdict(self) -> Failure | None:
        """Why a launch that replaces its ranks has failed, by rule 4."""
        if raised := next((process for process in self._ended if Note.RAISED in process.notes), None):
            return raised.failure(" behind a commit, so its work there may be undone")
        if not self.has_begun_steps:
            return self.first_failure()
        failure = self._cause([process for process in self._ended if process.status and process.pid in self._members])
        given_up = [
            each for each in self._running.values() if Note.GIVEN_UP in each.notes and each.pid in self._members
        ]
        if given_up and not failure:
            text = f"{given_up[0].name} was given up behind the last commit, so its work there may be undone"
            return Failure(given_up[0].slot, 1, text)
        ways = {process.has_left_early: process for process in self._ended if process.pid in self._members}
        if not failure and True in ways and False in ways:  # the others have kept their ranks, and count on it
            return ways[True].failure(" behind the last commit, so its work behind the loop may be undone")
        if failure or self.is_finished:
            return failure
        # The job is not known to have finished, so whatever ended last has left work undone.
        last = [process for process in self._ended if not self._is_replaced(process)]
        return self._cause([process for process in last if process.status]) or last[-1].failure(" before the job's end")

    def _is_refused(self) -> bool:
        return not self.has_begun_steps and any(each.status and Note.REFUSED in each.notes for each in self._ended)

    def _counts(self, process: Process) -> bool:
        return process.pid in self._members or Note.RAISED in process.notes

    def _is_replaced(self, process: Process) -> bool:
        later = self._ended[self._ended.index(process) + 1 :]
        return any(other.slot == process.slot for other in [*later, *self._running.values()])

    @staticmethod
    def _cause(failed: list[Process]) -> Failure | None:
        causes = [process for process in failed if Note.BYSTANDER not in process.notes]
        return next((process.failure() for process in causes or failed), None)
