"""The checks on a hello that has proved the secret or a ticket: is it well formed, and is it for this master?"""

from __future__ import annotations

from meshkit.master.registry import JobRegistry
from meshkit.master.rendezvous import ANY_RANK, may_be_newcomer
from meshkit.settings import MAX_WORLD_SIZE, MIN_LIVENESS_TIMEOUT, MIN_MESSAGE_SIZE
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.analysis.torch_job import WatchedJob


class Gate:
    """Keeps an embedded master to its own job, and notices when the next job needs its port."""

    def __init__(self, only_job: str | None, only_launch: str | None) -> None:
        self.only_job = only_job
        self._only_launch = only_launch
        self._has_had_a_rank = False
        # Another job has asked for the port since this master's own ranks have gone.
        self.is_port_wanted = False

    def lets_in(self, hello: pb.Hello, has_ranks: bool) -> bool:
        """Returns False for another job's rank that may get the port soon. Raises ValueError for a bad hello."""
        if self.only_job not in (None, hello.job) or self._only_launch not in (None, hello.launch):
            if has_ranks:
                raise ValueError("it is the embedded master of another job. Give this job a MASTER_PORT of its own")
            self.is_port_wanted = self._has_had_a_rank
            return False
        _check_limits(hello)
        self._has_had_a_rank = True
        self.is_port_wanted = False
        return True


def _check_limits(hello: pb.Hello) -> None:
    lowest = 0 if hello.HasField("resume") else ANY_RANK
    member_ids = max(hello.world_size, hello.resume.view.next_member_id)
    if not (hello.world_size and lowest <= hello.rank < member_ids <= MAX_WORLD_SIZE):
        raise ValueError(f"there is no rank {hello.rank} in a world of {hello.world_size}")
    if not (hello.liveness_timeout >= MIN_LIVENESS_TIMEOUT and hello.max_message_size >= MIN_MESSAGE_SIZE):
        raise ValueError("its liveness timeout or message limit is too small")


def check_ticket(opening: pb.FromRank, registry: JobRegistry) -> pb.Refusal | None:
    """Returns why a ticket does not admit this process, or None if it does.

    Others may have read the ticket too, so it admits one process as each rank for as long as the job runs.
    """
    hello = opening.watcher.hello if opening.HasField("watcher") else opening.hello
    if not hello.job or hello.rank < 0:
        return pb.Refusal(reason="the master refused this process: a ticket admits only the ranks of its launch")
    if hello.resume.attempt and opening.HasField("hello"):
        return None  # only a member knows its attempt's id
    is_newcomer = may_be_newcomer(hello) and hello.join_id not in registry.welcomes
    for job in registry.jobs:
        holder = job.members[hello.rank].hello if hello.rank < len(job.members) else None
        is_free = holder is not None and isinstance(job, WatchedJob) and not holder.process
        is_own = holder is not None and holder.process == hello.process != 0
        if is_newcomer or not (is_free or is_own):
            reason = f"this launch's ticket has admitted a rank {hello.rank} already, and its job has not ended"
            return pb.Refusal(reason=reason, is_temporary=True)
    return None
