"""The groups that one rank has open in one job, and what the client does to all of them at once."""

from __future__ import annotations

import math
import time

from meshkit.client.membership import Membership
from meshkit.core import threads
from meshkit.core.group_state import GroupState, Wait
from meshkit.core.work_queue import WorkQueue
from meshkit.errors import MeshError, PeerLostError
from meshkit.text import describe_call
from meshkit.v1 import master_pb2 as pb

# A process that uses less than this share of a core is not computing.
_IDLE_SHARE = 0.1
_OF_AN_OLD_VIEW = (
    "this group is of an earlier view: under steps() the job has regrouped since. "
    "Make it again with new_group() if step.regrouped"
)


class OpenGroups:
    """The groups' work queues. The thread that makes a group adds its queue, so that an exit cannot miss it."""

    def __init__(self) -> None:
        self.queues: dict[int, WorkQueue] = {}  # by group
        # Set once the rank has left: what its calls raise.
        self.end_reason: MeshError | None = None
        self.start_measuring_cpu()

    def all(self) -> list[WorkQueue]:
        """Returns a copy of the queues, since other threads add and remove them."""
        return list(self.queues.values())

    def add(self, work: WorkQueue) -> None:
        self.queues[work.state.view.id] = work
        if self.end_reason:
            work.state.end(self.end_reason)

    # ---- What the master is told ----

    def entered(self) -> list[dict[int, int]]:
        """Returns for each group how many calls it has begun, by sequence."""
        return [work.state.entered() for work in self.all()]

    def completed(self) -> list[dict[int, int]]:
        """Returns for each group how many calls it has completed, by sequence."""
        return [work.state.completed.copy() for work in self.all()]

    def last_call(self) -> str:
        _, verb, tag = max((work.state.last_call for work in self.all()), default=(0.0, "", ""))
        return describe_call(verb, tag) if verb else ""

    def start_measuring_cpu(self) -> None:
        """Begins the time over which `is_rank_blocked` judges whether the process computes."""
        self._measured_since = time.monotonic()
        self._cpu_time = time.process_time()

    def is_rank_blocked(self) -> bool:
        """Whether no thread can make another call until a wait ends. Only such a rank can be part of a deadlock."""
        is_idle = time.process_time() - self._cpu_time < _IDLE_SHARE * (time.monotonic() - self._measured_since)
        queues = self.all()
        torch_waits = is_idle and any(work.has_exported_calls() for work in queues)
        return all(work.is_stuck() for work in queues) and threads.all_waiting(torch_waits)

    # ---- What the groups are told ----

    def wake_affected(self, membership: Membership) -> None:
        """Wakes the groups that a departure threatens, and those whose next view has come."""
        for group, work in list(self.queues.items()):
            if not work.reporter.threatened and membership.threatens(work.state.view):
                work.reporter.threatened = True
                work.wakeup.wake()
            elif group in membership.next_views:
                work.wakeup.wake()

    def abort(self, wait: Wait, departure: pb.Departure) -> None:
        """Hands a departure to the thread that drives the waiting call, which then makes the call raise."""
        if work := self.queues.get(wait.group.view.id):
            work.state.aborts.append((wait, departure))
            work.wakeup.wake()

    # ---- Closing ----

    def drain(self, patience: float = math.inf) -> None:
        """Waits for the async calls of each group, for up to `patience` seconds."""
        for work in self.all():
            work.drain(patience)

    def close_all_but(self, job: GroupState, failure: PeerLostError | None) -> None:
        """Breaks the job's own group, and closes the others. Without a failure, async calls are finished first."""
        queues = self.all()
        if failure is None:
            self.drain()
        job.move_on(failure)
        for work in queues:
            if work.state is not job:
                work.state.close(_OF_AN_OLD_VIEW)
            if failure:  # the step's async calls have failed with it
                work.drain()
                work.unread.clear()
            if work.state is not job:
                work.stop(wait=True)

    def end(self, reason: MeshError) -> None:
        """Makes every call raise, also in groups that are made later. The first reason counts."""
        self.end_reason = self.end_reason or reason
        for work in self.all():
            work.state.end(self.end_reason)

    def disown(self, reason: MeshError) -> None:
        self.end_reason = reason
        for work in self.all():
            work.disown(reason)
