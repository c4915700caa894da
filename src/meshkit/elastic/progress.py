"""One rank's way through the steps of a job. It does no I/O: it yields requests, and is sent their results.

The rules:

1. A rank votes when it has finished a step's block, and commits the step if it finishes the vote. That needs every
   member's vote, so all have finished the block.
2. After a failure it asks for the next view, and says how many steps it has committed. The view has the most that any
   survivor has, or any rank that has said goodbye. A rank that is one behind has by rule 1 finished the block, and
   commits too.
3. The first thing in each view is to compare statuses. Whoever lacks the latest step gets the state from one who has
   it, and counts as having none from the first byte to the last. If nobody has it, it comes from the *founder*, which
   is rank 0 or the process that replaces it.
4. Newcomers come in only after a vote in which some rank has asked for that, or after a failure. They never come in a
   view that commits a step, since the members may leave the loop on that commit.
5. A failure at the end of a loop may find some ranks in the next one already. Until they have compared statuses there,
   their commits are those of the loop before. The statuses tell the loops apart.
6. Or it may find them in a shrink() behind the loop, so they have committed its last step. This rank then leaves the
   loop in the old view, to meet the loss where they did.
7. The script learns of a commit only while the rank has its lease. If one rank's is running out, all wait for a renewal
   behind the same vote, so that none is left in a call whose `timeout` could pass.
8. A rank ends the loop with one more vote. If the others are in a further step instead, that vote fails, and the master
   lets the rank go.
9. A task of step.retry() is finished as a step is committed, by rules 1 and 2.

A PeerLostError is thrown into the generator. One from a change of view is final, and all others are absorbed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from meshkit.errors import MeshError, MismatchError, PeerLostError
from meshkit.protocol import RankSet
from meshkit.text import name_ranks, odd_ones, printable_lines, ranks_by
from meshkit.v1 import master_pb2 as pb

T = TypeVar("T")

# A ballot is a step's number, and below that three bits for what the rank asks of all.
_REGROUP, _RENEW, _END, _BALLOTS_PER_STEP = 1, 2, 4, 8
# A float holds every ballot up to this step's.
LAST_STEP = 1 << 49


class CallFailedError(PeerLostError):
    """Stands for a timeout or a mismatch, which a rank that is stuck or has left the loop may have caused."""

    def __init__(self, error: MeshError) -> None:
        super().__init__(str(error), error.ranks)
        self.error = error


class LoopArguments(NamedTuple):
    total: int | None
    min_size: int
    max_size: int

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items())


class RankStatus(NamedTuple):
    # The number of the next step, if the rank holds the job's state.
    step: int | None
    # Otherwise: its `start`, if it is the founder.
    start: int | None
    host: Hashable
    # How many loops it has been through before.
    loop: int
    arguments: LoopArguments


@dataclasses.dataclass(slots=True)  # every step makes one, and a NamedTuple takes twice as long
class Vote:
    """Gathers every rank's ballot, at the end of a step or of a task."""

    ballot: float
    is_for_task: bool = False


class GatherStatus(NamedTuple):
    """Gathers every rank's status."""

    status: RankStatus


class Transfer(NamedTuple):
    """Moves the state."""

    donor: int
    receivers: list[int]


class GatherErrors(NamedTuple):
    """Gathers why each rank could not take the state, or an empty string."""

    complaint: str


class Regroup(NamedTuple):
    """Enters the next view. Its result is that view, and this rank's place in it."""

    request: pb.Regrouping
    cause: PeerLostError | None


class AwaitLease(NamedTuple):
    """Waits until this rank has a lease, if its job needs one. With `must_renew`, until it has a new one."""

    must_renew: bool


Request = Vote | GatherStatus | Transfer | GatherErrors | Regroup | AwaitLease
Requests = Generator[Request, Any, T]
_AWAIT_LEASE, _AWAIT_NEW_LEASE = AwaitLease(False), AwaitLease(True)


class StepProgress:
    def __init__(
        self,
        arguments: LoopArguments,
        start: int | None,
        host: Hashable,
        rank: int,
        size: int,
        before: StepProgress | None = None,
    ) -> None:
        """Only the founder has a `start`. `before` is this rank's last loop in the job."""
        self.arguments, self.rank, self.size = arguments, rank, size
        # The number of the next step, once this rank holds the job's state.
        self.step: int | None = None
        # Whether this is the process's first step, or the view has changed since the last began.
        self.has_regrouped: bool = before.has_regrouped if before else True
        self._loop: int = before._loop + 1 if before else 0
        self._position_before: tuple[int | None, int] = before._position if before else (None, 0)
        # The tasks that have finished since the last commit.
        self._tasks = 0
        # A newcomer would take a later loop for the first.
        self._start, self._host, self._admits = start, host, before is None
        self._is_founder = start is not None
        self._is_in_sync = self._is_asked_to_regroup = self._is_overtaken = self._lacks_state = False
        self._wants_to_end = False

    @property
    def commits(self) -> int | None:
        """The step up to which this rank knows all to have committed."""
        return self._position[0]

    @property
    def _position(self) -> tuple[int | None, int]:
        return self._position_before if self.step is None else (self.step, self._tasks)

    @property
    def is_done(self) -> bool:
        """Whether this rank makes no further step."""
        has_all = self.arguments.total is not None and self.step is not None and self.step >= self.arguments.total
        return has_all or self._wants_to_end

    @property
    def has_room(self) -> bool:
        return self._admits and self.size < self.arguments.max_size

    # ---- Between steps ----

    def is_ready(self) -> bool:
        """Whether the next step can begin as it is, so that there is nothing to prepare."""
        total, min_size, _ = self.arguments
        return (
            self._is_in_sync
            and self.size >= min_size
            and not (self._is_asked_to_regroup or self._is_overtaken or self._wants_to_end)
            and (total is None or self.step < total)  # type: ignore[operator]
        )

    def prepare(self) -> Requests[bool]:
        """Returns whether there is another step, once all ranks are ready for it."""
        while not self._is_overtaken:
            if self.is_ready():
                return True
            if self._needs_next_view():
                yield from self._regroup(None)
                continue
            try:
                if not self._is_in_sync:
                    yield from self._synchronise()
                else:
                    # A rank that left after the last commit could take the only word of that commit with it.
                    self._count((yield Vote(self._ballot(_END))), _END)
                    return False
            except PeerLostError as error:
                cause = error
            else:
                continue
            yield from self._regroup(cause)
        if not self.is_done:
            raise PeerLostError("steps() cannot go on, because another rank is outside it and has called shrink()")
        return False

    def end(self) -> Requests[bool]:
        """For a script that has left the loop. Raises PeerLostError if the others go on without it."""
        self._wants_to_end = True
        try:
            return (yield from self.prepare())
        finally:
            self._wants_to_end = False  # if all have left, all may take the loop up again

    def _needs_next_view(self) -> bool:
        """Raises PeerLostError if the job lacks ranks that no view can bring."""
        is_short = self._is_in_sync and self.size < self.arguments.min_size and not self.is_done
        if is_short and not self._admits:
            raise PeerLostError(
                f"the job is down to {self.size} of the {self.arguments.min_size} ranks that min_size asks for, "
                "and only its first steps() admits newcomers. Use one loop, and count epochs from step.number"
            )
        if self._lacks_state and not self._admits:
            raise PeerLostError("rank 0 was lost before it had passed on its state, and a later loop admits nobody")
        if self._lacks_state and self._is_founder:
            raise PeerLostError(
                "every rank that held the job's state was lost while this one received it. Start this process again, "
                "and the job starts anew from what its script gives"
            )
        return is_short or self._lacks_state or (self._is_asked_to_regroup and not self.is_done)

    # ---- The end of a block or a task ----

    def conclude(self, failure: PeerLostError | None, asks_to_regroup: bool, lease_is_short: bool) -> Requests[bool]:
        """For the end of a step's block, which `failure` may have cut short. Returns whether the step commits."""
        assert self.step is not None
        cause, wishes = failure, 0
        if cause is None:
            try:
                wishes = self._count((yield Vote(self._ballot(_REGROUP * asks_to_regroup + _RENEW * lease_is_short))))
            except PeerLostError as error:
                cause = error
        if cause and not (yield from self._have_others_reached((self.step + 1, 0), cause, failure is None)):
            return False
        self.step, self._tasks, self._is_asked_to_regroup = self.step + 1, 0, wishes & _REGROUP != 0
        yield _AWAIT_NEW_LEASE if wishes & _RENEW else _AWAIT_LEASE
        return True

    def conclude_task(self, failure: PeerLostError | None) -> Requests[bool]:
        """For the end of a try at a task behind a commit. Returns whether it has finished on all."""
        assert self.step is not None
        cause = failure
        if cause is None:
            try:
                self._count((yield Vote(self._ballot(0), is_for_task=True)))
            except PeerLostError as error:
                cause = error
        if cause is None or (yield from self._have_others_reached((self.step, self._tasks + 1), cause, not failure)):
            self._tasks += 1
            return True
        if self._is_overtaken:
            raise PeerLostError("step.retry() cannot go on, because another rank has called shrink()")
        yield _AWAIT_LEASE
        return False

    def _have_others_reached(self, target: tuple[int, int], cause: PeerLostError, has_voted: bool) -> Requests[bool]:
        """For a try that has failed here. Enters the next view, and returns whether the try counts after all."""
        is_for_task = target[1] > 0
        view = yield from self._regroup(cause, admits=not is_for_task)
        # By rule 6, ranks that have called shrink() have finished the vote.
        reached = (view.step, view.tasks) if view.is_elastic else target if has_voted else self._position
        # A newcomer has not counted the tasks before its first step.
        if reached == self._position or (not is_for_task and reached[0] == self.step):
            return False
        if not has_voted or reached != target:
            raise MeshError(f"the ranks are out of step: this one is in step {self.step}, and another at {view.step}")
        return True

    def _ballot(self, wishes: int) -> float:
        return float(_BALLOTS_PER_STEP * self.step + wishes)  # type: ignore[operator]

    def _count(self, ballots: Sequence[float], ends: int = 0) -> int:
        """Returns all that any rank wishes. `ends` is whether this rank has voted to end the loop."""
        assert self.step is not None
        plain, wishes = _BALLOTS_PER_STEP * self.step, ends
        if ballots.count(float(plain + ends)) == len(ballots):
            return wishes
        for ballot in set(ballots):
            if not plain <= ballot < plain + _BALLOTS_PER_STEP:
                groups = ranks_by((rank, int(each // _BALLOTS_PER_STEP)) for rank, each in enumerate(ballots))
                raise _disagreement("the ranks are in different steps", groups)
            if int(ballot) & _END != ends:
                raise PeerLostError("some ranks have left the loop, and others have not")
            wishes |= int(ballot) - plain
        return wishes

    # ---- A new view ----

    def _regroup(self, cause: PeerLostError | None, admits: bool = True) -> Requests[pb.NextView]:
        step, tasks = self._position
        request = pb.Regrouping(step=step, tasks=tasks, loop=self._loop, failed=cause is not None)
        request.needs_founder, request.is_leaving = self._lacks_state, admits and self.is_done
        request.at_least = 0 if cause or self._lacks_state else self.arguments.min_size
        request.at_most = self.arguments.max_size if admits and self._admits and not self.is_done else 0
        mismatch = cause.error if isinstance(cause, CallFailedError) else None
        if isinstance(mismatch, MismatchError):
            request.mismatch = str(mismatch)[:4000]
        entered: tuple[pb.NextView, int] = yield Regroup(request, cause)
        view, self.rank = entered
        if not view.is_elastic:
            self._is_overtaken = True
            return view
        self.size, self.has_regrouped = len(RankSet(view.survivors)), True
        self._is_in_sync = self._is_asked_to_regroup = self._lacks_state = False
        if view.mismatch:
            raise mismatch if isinstance(mismatch, MismatchError) else MismatchError(printable_lines(view.mismatch))
        return view

    def _synchronise(self) -> Requests[None]:
        statuses: list[RankStatus] = yield GatherStatus(
            RankStatus(self.step, self._start, self._host, self._loop, self.arguments)
        )
        if len(loops := ranks_by(enumerate(status.loop + 1 for status in statuses))) > 1:
            self._is_overtaken = self._loop + 1 < max(loops)
            if self._is_overtaken and not self.is_done:
                raise _disagreement("the ranks are in different loops", {f"loop {n}": at for n, at in loops.items()})
            return
        self._position_before = (None, 0)
        steps = [status.step for status in statuses]
        is_start = steps.count(None) == len(steps)
        if is_start:
            holders = [rank for rank, status in enumerate(statuses) if status.start is not None][:1]
            if not holders:
                self._lacks_state = True
                return
            step = statuses[holders[0]].start
        else:
            step = max(step for step in steps if step is not None)
            holders = [rank for rank, own in enumerate(steps) if own == step]
        self._check_arguments(statuses, holders[0], is_start)
        complaint = ""
        for donor, receivers in _pair_up(statuses, holders).items():
            if self.rank == donor or self.rank in receivers:
                if self.rank != donor:
                    self.step = self._start = None
                complaint = yield Transfer(donor, receivers)
        if complaint and not is_start:
            raise MismatchError(complaint, [self.rank])
        if not complaint:
            self.step, self._start = step, None
        if len(holders) < len(statuses):
            complaints = {rank: text for rank, text in enumerate((yield GatherErrors(complaint))) if text}
            if complaints:
                raise MismatchError(f"on {name_ranks(complaints)}, {next(iter(complaints.values()))}", complaints)
        self._is_in_sync = True

    def _check_arguments(self, statuses: Sequence[RankStatus], holder: int, is_start: bool) -> None:
        """A newcomer's mistake must not end a running job."""
        if is_start and len(groups := ranks_by(enumerate(status.arguments for status in statuses))) > 1:
            raise _disagreement("the ranks disagree about the arguments of steps()", groups)
        if self.arguments != statuses[holder].arguments:
            raise MismatchError(
                f"steps() has {self.arguments} here, and {statuses[holder].arguments} in the job", [self.rank]
            )


def _pair_up(statuses: Sequence[RankStatus], holders: list[int]) -> dict[int, list[int]]:
    """Each donor's receivers. A host is served from within if it can be, and otherwise the holders take turns."""
    donors = {statuses[rank].host: rank for rank in holders}
    receivers: dict[int, list[int]] = {}
    for rank in sorted(set(range(len(statuses))).difference(holders)):
        donor = donors.setdefault(statuses[rank].host, holders[len(donors) % len(holders)])
        receivers.setdefault(donor, []).append(rank)
    return receivers


def _disagreement(heading: str, groups: dict[Any, list[int]]) -> MismatchError:
    claims = "; ".join(f"{claim} on {name_ranks(ranks)}" for claim, ranks in groups.items())
    return MismatchError(f"{heading}: {claims}", odd_ones(list(groups.values())))
