"""The processes that want to enter a running job. They have no rank, and the job owes them nothing.

Such a process is a *candidate* until the job has shown a sign of life since it came. Only then is it a spare. If the
job finishes, its spares end. If it loses all its ranks, they start it anew.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from meshkit.master.effects import refuse
from meshkit.master.member import RECONNECT_GRACE, Member
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb

if TYPE_CHECKING:
    from meshkit.master.attempt import Attempt

_IS_SPARE = (
    "the job is running, and this process is a spare. "
    "It is admitted between two steps of the job's first loop, if max_size leaves room"
)
_IS_CANDIDATE = (
    "a job of this name has ranks that do not answer. "
    "This process takes their place, or starts the job anew, once they count as lost (liveness_timeout)"
)
# In seconds: the most from a process's start to its steps(), and how exactly its age is known.
_LONGEST_START = 600.0
_AGE_ERROR = 0.02


class Completion(NamedTuple):
    """The record that an elastic job has begun to finish, made when its first member does.

    From then on a process that comes may be a late spare, or may belong to the next launch of that name. A master that
    has restarted cannot place a spare that started before it, and takes that one for the next launch.
    """

    launch: str
    started_at: float
    at: float
    # The members of the last view: their processes, which may join anew, and their slots, which needed no replacement.
    processes: frozenset[int]
    slots: frozenset[int]
    # The hello of any one of them.
    hello: pb.Hello
    commands: list[int]

    @classmethod
    def of(cls, attempt: Attempt, now: float) -> Completion:
        sound = [m.hello for m in attempt.in_view if not m.departure or m.departure.kind == pb.Departure.FINISHED]
        slots = frozenset(hello.slot.rank for hello in sound if hello.slot.HasField("rank"))
        known = next((hello for hello in sound if hello.pid), pb.Hello())
        processes = frozenset(hello.process for hello in sound)
        return cls(attempt.launch, attempt.started_at, now, processes, slots, known, _commands_of(attempt.members))

    def has_missed(self, hello: pb.Hello, now: float) -> bool:
        """Whether a process was started as a spare while the job ran, and has arrived too late for it."""
        if hello.launch not in ("", self.launch) or hello.process in self.processes or hello.rank in self.slots:
            return False
        if _runs_something_else(hello, self.commands) or (self.hello.pid and _incompatibility(hello, self.hello)):
            return False
        began_at = now - hello.process_age
        return now < self.at + _LONGEST_START and self.started_at < began_at < self.at - _AGE_ERROR


def dismissal(job: str, has_finished: bool) -> pb.ToRank:
    """Returns the refusal that tells a spare to exit, or to start the job anew."""
    reason = "has finished without this spare" if has_finished else "has lost all its ranks, and so its state"
    refusal = pb.Refusal(reason=f"job '{printable(job)}' {reason}", dismissed=has_finished, start_anew=not has_finished)
    return pb.ToRank(refusal=refusal)


class _SpareStage(enum.Enum):
    """How far a process has got on its way into the job."""

    CANDIDATE = enum.auto()
    # It has only asked for its slot, and holds that for as long as its stream lasts.
    HOLDS_SLOT = enum.auto()
    OPENS_PORT = enum.auto()
    READY = enum.auto()
    REFUSED = enum.auto()


class Spares:
    """One attempt's candidates and spares."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._stages: dict[Member, _SpareStage] = {}  # in order of arrival
        self._chosen: list[Member] = []

    def __contains__(self, member: Member) -> bool:
        return member in self._stages

    @property
    def ready(self) -> list[Member]:
        """The spares that can be admitted now."""
        return self._at(_SpareStage.READY)

    def includes(self, peer: pb.PeerInfo) -> bool:
        process = (peer.host_id, peer.pid, peer.port)
        return any((m.peer_info.host_id, m.peer_info.pid, m.peer_info.port) == process for m in self.ready)

    def add(self, member: Member, now: float) -> None:
        """Takes in a candidate. Raises ValueError for a process that could never be admitted."""
        attempt = self._attempt
        if attempt.is_movable:
            raise ValueError(
                "its job is running on several hosts, where newcomers need a standalone master. "
                "Start `meshkit-master`, and set MESHKIT_MASTER for the whole job"
            )
        member.registered_at = now
        self._stages[member] = _SpareStage.CANDIDATE
        attempt.ping(now)

    def remove(self, member: Member) -> None:
        del self._stages[member]

    def choose(self, newcomers: list[Member]) -> None:
        """Notes the spares that the view which is being made admits."""
        self._chosen = newcomers

    def take(self) -> list[Member]:
        """Removes the chosen spares, and returns them."""
        taken, self._chosen = self._chosen, []
        for member in taken:
            self.remove(member)
        return taken

    def dismiss(self) -> None:
        """Tells the spares how their job has ended. Candidates come again, and find its name free."""
        attempt = self._attempt
        has_finished = attempt.elastic is not None and attempt.elastic.completion is not None
        for member, stage in self._stages.items():
            if stage in (_SpareStage.OPENS_PORT, _SpareStage.READY) or member.hello.was_spare:
                attempt.send(member, dismissal(attempt.job, has_finished))

    def receive(self, member: Member, message: pb.FromRank) -> None:
        stage = self._stages[member]
        if message.HasField("peer_info") and stage is _SpareStage.OPENS_PORT:
            member.peer_info = message.peer_info
            self._stages[member] = _SpareStage.READY
        elif message.HasField("stall_query"):
            text = _IS_CANDIDATE if stage is _SpareStage.CANDIDATE else _IS_SPARE
            self._attempt.send(
                member, pb.ToRank(stall_report=pb.StallReport(text=text, final=message.stall_query.final))
            )

    def tick(self, now: float) -> None:
        for candidate in self._at(_SpareStage.CANDIDATE):
            try:
                self._review(candidate, now)
            except ValueError as error:
                assert candidate.connection is not None
                self._stages[candidate] = _SpareStage.REFUSED
                self._attempt.effects.append(refuse(candidate.connection, f"the master refused this process: {error}"))

    def _at(self, wanted: _SpareStage) -> list[Member]:
        return [member for member, stage in self._stages.items() if stage is wanted]

    def _review(self, candidate: Member, now: float) -> None:
        """Makes a candidate a spare once the job has shown that it lives. Raises ValueError if it does not fit."""
        attempt, hello = self._attempt, candidate.hello
        members = [member for member in attempt.in_view if not member.departure]
        rivals = [member for member in members if _may_have_rank(member, hello)]
        for rival in rivals:
            # A replacement may be quicker than the end of the process that it replaces.
            if rival.is_active and rival.heard_at > candidate.registered_at + RECONNECT_GRACE:
                raise ValueError(
                    f"it claims to be rank {hello.rank} of job '{printable(attempt.job)}', and that is "
                    f"{rival.process}, which is running. Give another launch a MESHKIT_JOB of its own. "
                    "To add a process to this job, give it MESHKIT_WORLD_SIZE and no rank"
                )
        if rivals or not any(member.is_active and member.heard_at > candidate.registered_at for member in members):
            attempt.ping(now)
            return
        if incompatibility := _incompatibility(hello, next(member.hello for member in members if member.is_active)):
            raise ValueError(incompatibility)
        _check_replacement(hello, attempt.members)
        _check_addition(hello, attempt, members)
        if _runs_something_else(hello, _commands_of(attempt.members)):
            raise ValueError(
                f"a job called '{printable(attempt.job)}' is running already (rank {members[0].rank} is "
                f"{members[0].process}), with another script, other arguments or another user, or the script has been "
                "edited. Give this launch another MESHKIT_JOB, or to add it to that job, start it as its ranks were"
            )
        others = [other.hello for other in [*members, *self._stages] if other is not candidate]
        hello.slot.CopyFrom(_free_slot(hello, others))
        if hello.steps:
            self._stages[candidate] = _SpareStage.OPENS_PORT
            attempt.send(candidate, pb.ToRank(listen=pb.Listen(several_hosts=attempt.several_hosts, as_spare=True)))
        else:
            self._stages[candidate] = _SpareStage.HOLDS_SLOT
            attempt.send(candidate, pb.ToRank(slot=hello.slot))


def _may_have_rank(member: Member, hello: pb.Hello) -> bool:
    """Whether a member has the rank that a process claims, or is unknown to this master and so may have it."""
    if hello.rank < 0 or hello.was_spare or member.hello.process == hello.process:
        return False
    slot = member.hello.slot
    return not member.has_registered or (slot.HasField("rank") and slot.rank == hello.rank)


def _incompatibility(spare: pb.Hello, member: pb.Hello) -> str:
    """Returns why a process cannot be meant for a member's job, or "" if it can."""
    hint = "Start a newcomer as the job's own ranks were, or give another job its own MESHKIT_JOB"
    if spare.world_size != member.world_size:
        return f"its world size is {spare.world_size}, and the running job was started with {member.world_size}. {hint}"
    own, jobs = (hello.loop.total if hello.loop.HasField("total") else None for hello in (spare, member))
    if spare.HasField("loop") and member.HasField("loop") and own != jobs:
        return f"its steps() has total={own}, and the running job's has total={jobs}. {hint}"
    if spare.max_message_size != member.max_message_size:
        return "a newcomer needs the running job's max_message_size"
    return ""


def _commands_of(members: Iterable[Member]) -> list[int]:
    """Returns the digests of the commands of all the members, past and present, that this master has met."""
    return [member.hello.command for member in members if member.hello.pid]


def _runs_something_else(hello: pb.Hello, commands: list[int]) -> bool:
    """Whether a process that has only its name in common with a job differs from ranks that all ran one command.

    Arguments may be meant to differ between ranks. A job of one rank cannot show that, but `meshkit run` gives all
    its ranks the same.
    """
    is_uniform = len(set(commands)) == 1 and (len(commands) > 1 or hello.is_from_run)
    return is_uniform and not hello.launch and hello.rank < 0 and hello.command != commands[0]


def _check_replacement(hello: pb.Hello, members: Iterable[Member]) -> None:
    """Raises ValueError for a process of the job's own launch that does not run what the rank it replaces did.

    Its script may have been edited since. Or it belongs to a second launch, which was given the same MASTER_PORT.
    """
    if not (hello.launch or hello.HasField("descent")) or hello.rank < 0:
        return
    for member in members:
        theirs = member.hello
        if theirs.pid and theirs.slot.rank == hello.rank and theirs.command != hello.command:
            raise ValueError(
                f"its job is running, and rank {hello.rank} of that ({member.process}) was started by another command "
                "or user, or before an edit to the script. Start a replacement in the same way, from the same script. "
                "For a new launch, end the old ranks first, or choose another MASTER_PORT"
            )


def _check_addition(hello: pb.Hello, attempt: Attempt, living: list[Member]) -> None:
    """Raises ValueError for a launch that could be a job by itself, and for which the running one has no room."""
    is_enough = hello.part or (hello.world_size == 1 and not hello.launch)
    is_its_own = hello.was_spare or (hello.part and any(m.hello.part == hello.part for m in attempt.members))
    if is_enough and not is_its_own and any(0 < member.hello.loop.max_size <= len(living) for member in living):
        raise ValueError(
            f"a job called '{printable(attempt.job)}' is running already (rank {living[0].rank} is "
            f"{living[0].process}), and its max_size leaves no room. Give this launch another MESHKIT_JOB"
        )


def _free_slot(hello: pb.Hello, others: list[pb.Hello]) -> pb.Slot:
    """Returns the lowest rank, and the lowest local rank on its host, that no other has. A process keeps any it has."""
    rank = _lowest_free(other.slot.rank for other in others if other.slot.HasField("rank"))
    here = [o.slot.local_rank for o in others if o.host_id == hello.host_id and o.slot.HasField("local_rank")]
    local_rank = _lowest_free(here)
    slot = pb.Slot(rank=rank, local_rank=local_rank)
    slot.MergeFrom(hello.slot)
    slot.local_world_size = max([slot.local_rank, *here]) + 1
    return slot


def _lowest_free(numbers: Iterable[int]) -> int:
    taken = set(numbers)
    return next(number for number in itertools.count() if number not in taken)
