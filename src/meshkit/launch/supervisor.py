"""Decides which of a launcher's processes to replace or to kill, when the launch is over, and whether it has failed.

It does no I/O. Under steps() it follows the job by its ranks' notes. The rules:

1. A process is replaced if it fails, or ends while its loop goes on. Not once the job's loop is over, and not if
   steps() has refused the script.
2. A process that the job has given up, or that has been stopped for `liveness_timeout`, is killed.
3. The launch ends as soon as the job needs a process that will not be started.
4. It has succeeded if the members that had the last commit have, and no rank has raised after a commit.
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


class RankFailure(NamedTuple):
    """The end of a process that has failed the launch."""

    # The process's local rank.
    rank: int
    # Its exit status, which is negative for a signal.
    status: int
    # For people.
    text: str

    def __str__(self) -> str:
        return self.text


def how_it_ended(status: int) -> str:
    """Describes an exit status, as the end of a sentence about a process."""
    if status >= 0:
        return f"exited with code {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


@dataclasses.dataclass(eq=False)
class RankProcess:
    """What the supervisor knows about one process."""

    local_rank: int
    pid: int
    # False for a replacement, and for a rank that the master hands out: only the job can number those.
    is_numbered: bool
    # Its id in the job, once it has begun steps().
    member: int | None = None
    notes: set[Note] = dataclasses.field(default_factory=set)
    # Whether its script has ended its last loop before that ran out of steps. None until a loop has ended.
    has_left_early: bool | None = None
    # Its exit status, once it has ended.
    status: int | None = None
    kill_at: float = math.inf
    is_killed: bool = False
    # The seconds for which a signal has kept it stopped.
    stopped_for: float = 0.0

    @property
    def name(self) -> str:
        """The name that the job's errors, its status and its report have for it."""
        process = f"{socket.gethostname()}, pid {self.pid}"
        if self.member is not None:
            return f"rank {self.member} ({process})"
        return f"rank {self.local_rank}" if self.is_numbered else f"local rank {self.local_rank} ({process})"

    @property
    def is_in_the_job(self) -> bool:
        """Whether it is a member, or may yet become one."""
        return self.status is None and not self.notes & {Note.LEFT, Note.GIVEN_UP}

    def failure(self, circumstance: str = "") -> RankFailure:
        return RankFailure(
            self.local_rank, self.status or 1, f"{self.name} {how_it_ended(self.status or 0)}{circumstance}"
        )


class Supervisor:
    """The state machine for one launch's processes."""

    def __init__(self, count: int, budget: int, is_part: bool, liveness_timeout: float) -> None:
        """`budget` is the number of replacements allowed.

        `is_part` says that the job has other ranks than these `count`.
        """
        self.budget = budget
        self._count = count
        self._is_part = is_part
        self._liveness_timeout = liveness_timeout
        self._running: dict[int, RankProcess] = {}  # by pid
        # Those that have ended, in order. Of those that have been replaced, only the ones that may decide the result.
        self._ended: list[RankProcess] = []
        # The job's last view: its attempt, its number, the pids of its members here, and whether it has others.
        self.attempt = ""
        self._view_number = -1
        self._members: set[int] = set()
        self._has_other_members = False
        # The fields of the note by which the job has said, in this view, that it waits for newcomers.
        self._waits: dict[str, Any] | None = None
        self.is_finished = False

    @property
    def has_begun_steps(self) -> bool:
        return bool(self.attempt)

    # ---- Events ----

    def started(self, process: RankProcess) -> None:
        self._running[process.pid] = process

    def on_note(self, process: RankProcess, note: Note, fields: dict[str, Any], now: float) -> None:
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
                self.is_finished = True
                process.has_left_early = fields["is_early"]
            case _:
                process.notes.add(note)

    def _on_view(
        self, process: RankProcess, job: str, number: int, member: int, pids: list[int] | None, size: int
    ) -> None:
        process.member = member
        if job != self.attempt or number > self._view_number:
            self.attempt = job
            self._view_number = number
            self._members = set()
            self._waits = None
        if number == self._view_number:
            self._members.update([process.pid] if pids is None else pids)
            self._has_other_members = pids is not None and size > len(pids)

    def on_stopped(self, process: RankProcess, seconds: float | None, now: float) -> None:
        """Notes that a process has been stopped for so many further seconds, or with None that it runs."""
        process.stopped_for = 0 if seconds is None else process.stopped_for + seconds
        if process.stopped_for >= self._liveness_timeout and self.has_begun_steps:
            process.notes.add(Note.GIVEN_UP)
            process.kill_at = min(process.kill_at, now)

    def on_end(self, process: RankProcess, status: int) -> bool:
        """Notes a process's exit status. Returns whether the process is to be replaced."""
        process.status = status
        del self._running[process.pid]
        self._ended = [each for each in self._ended if self._counts(each) or not self._is_replaced(each)]
        self._ended.append(process)
        if self._have_all_members_succeeded():  # ranks that all exit in the block have finished too
            self.is_finished = True
        is_wanted = (status != 0 or process.member is not None) and not (self.is_finished or self._is_refused())
        if is_wanted and self.budget:
            self.budget -= 1
            return True
        return False

    # ---- Decisions ----

    def is_over(self) -> bool:
        """Returns whether the launch can end, because each process that still runs is a spare or has been given up."""
        if self.is_finished:
            return not any(p.member is not None and Note.GIVEN_UP not in p.notes for p in self._running.values())
        return not self._running or self._is_refused()

    def dead_end(self) -> str | None:
        """Returns why the job cannot go on, if it waits for a process that this launch will not start."""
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
        if self._waits and self._waits["for_founder"] and all(process.local_rank != 0 for process in available):
            return "it has no state without its rank 0"
        return None

    def first_failure(self) -> RankFailure | None:
        """Returns the failure that has caused the others, among the processes that have not been replaced."""
        return self._cause([process for process in self._ended_for_good() if process.status])

    def final_failure(self) -> RankFailure | None:
        """Returns why a launch that replaces its ranks has failed, by rule 4. None means that it has succeeded."""
        for process in self._ended:
            if Note.RAISED in process.notes:
                return process.failure(" after a commit, so its work there may be undone")
        if not self.has_begun_steps:
            return self.first_failure()
        members = self._ended_members()
        if failure := self._cause([process for process in members if process.status]):
            return failure
        for process in self._running.values():
            if Note.GIVEN_UP in process.notes and process.pid in self._members:
                text = f"{process.name} was given up after the last commit, so its work there may be undone"
                return RankFailure(process.local_rank, 1, text)
        early = [process for process in members if process.has_left_early]
        # Those that have run out of steps have kept their ranks, and count on the others.
        if early and any(process.has_left_early is False for process in members):
            return early[-1].failure(" after the last commit, so its work after the loop may be undone")
        if self.is_finished:
            return None
        # The job is not known to have finished, so whatever ended last has left work undone.
        return self.first_failure() or self._ended_for_good()[-1].failure(" before the job's end")

    def _ended_members(self) -> list[RankProcess]:
        return [process for process in self._ended if process.pid in self._members]

    def _ended_for_good(self) -> list[RankProcess]:
        return [process for process in self._ended if not self._is_replaced(process)]

    def _have_all_members_succeeded(self) -> bool:
        ended = self._ended_members()
        if not ended or len(ended) != len(self._members) or self._has_other_members:
            return False
        return self._waits is None and all(each.status == 0 and Note.LEFT not in each.notes for each in ended)

    def _is_refused(self) -> bool:
        """Returns whether steps() has refused the script, as it would every replacement's."""
        return not self.has_begun_steps and any(each.status and Note.REFUSED in each.notes for each in self._ended)

    def _counts(self, process: RankProcess) -> bool:
        """Returns whether a process may decide the launch's result, even after it has been replaced."""
        return process.pid in self._members or Note.RAISED in process.notes

    def _is_replaced(self, process: RankProcess) -> bool:
        later = self._ended[self._ended.index(process) + 1 :]
        return any(other.local_rank == process.local_rank for other in [*later, *self._running.values()])

    @staticmethod
    def _cause(failed: list[RankProcess]) -> RankFailure | None:
        """Returns the first failure that is not secondary, or else the first."""
        causes = [process for process in failed if Note.SECONDARY_FAILURE not in process.notes]
        return next((process.failure() for process in causes or failed), None)
