"""The rules by which one rank commits steps and changes views. They do no I/O.

Each method of `StepProgress` is a coroutine, which yields requests and is sent their results. A *view* is the job's
list of members, and the *founder* is rank 0 or the process that replaces it. The rules:

1. A rank votes when it has finished a step's block, and commits the step if it finishes the vote. That needs every
   member's vote, so all have finished the block.
2. After a failure it asks for the next view, and says how many steps it has committed. The view has the most that any
   survivor has, or any rank that has said goodbye. A rank that is one behind has by rule 1 finished the block, and
   commits too.
3. Each view begins with an all-gather of the ranks' statuses. Whoever lacks the latest step gets the state from one who
   has it, and counts as having none from the first byte to the last. If nobody has it, it comes from the founder.
4. Newcomers come in only after a vote in which some rank has asked for that, or after a failure. They never come in a
   view that commits a step, since the members may leave the loop on that commit.
5. A failure at the end of a loop may find some ranks in the next one already. Until they have gathered statuses there,
   their commits are those of the loop before. The statuses tell the loops apart.
6. Or it may find them in a shrink() after the loop, so they have committed its last step. This rank is then
   *overtaken*: it leaves the loop in the old view, to meet the loss where they did.
7. The script learns of a commit only while the rank has its lease. If one rank's is running out, all wait for a renewal
   after the same vote, so that none is left in a call whose `timeout` could pass.
8. A rank ends the loop with one more vote. If the others are in a further step instead, that vote fails, and the master
   lets the rank go.
9. A task of step.retry() is finished as a step is committed, by rules 1, 2 and 7.

When a request fails, a PeerLostError is thrown into the coroutine. One from a change of view is final, and from any
other the coroutine recovers.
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

# A vote is one float, since that is gathered fastest. It has the step's number above three flags, with which a rank
# asks all to change the view, to renew their leases, or to end the loop.
_REGROUP, _RENEW, _END = 1, 2, 4
_VOTES_PER_STEP = 8
# A float holds every vote up to this step's exactly.
LAST_STEP = 1 << 49


class CallFailedError(PeerLostError):
    """A timeout or a mismatch, treated as a loss: a rank that is stuck or has left the loop may have caused it."""

    def __init__(self, error: MeshError) -> None:
        super().__init__(str(error), error.ranks)
        self.error = error


class LoopArguments(NamedTuple):
    """The arguments of `steps()` that all ranks must have alike."""

    total: int | None
    min_size: int
    max_size: int

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items())


class RankStatus(NamedTuple):
    """What a rank tells the others at the start of a view."""

    # The number of the next step, if the rank holds the job's state.
    step: int | None
    # Its `start`, if it is the founder and the job's state is yet to be passed on.
    start: int | None
    host: Hashable
    # How many loops it has been through before.
    loop: int
    arguments: LoopArguments


# ---- The requests ----


@dataclasses.dataclass(slots=True)  # every step makes one, and a NamedTuple takes twice as long
class Vote:
    """Gathers every rank's vote, at the end of a step or of a task. Its result is the list of the values."""

    value: float
    is_for_task: bool = False


class GatherStatus(NamedTuple):
    """Gathers every rank's status. Its result is the list of those."""

    status: RankStatus


class Transfer(NamedTuple):
    """Sends the state from one rank to others. Its result is why this rank could not take it, or an empty string."""

    donor: int
    receivers: list[int]


class GatherErrors(NamedTuple):
    """Gathers every rank's result of a `Transfer`. Its result is the list of those."""

    error_text: str


class Regroup(NamedTuple):
    """Enters the next view. Its result is that view, and this process's rank in it."""

    request: pb.Regrouping
    cause: PeerLostError | None


class AwaitLease(NamedTuple):
    """Waits until this rank has a lease, if its job needs one. With `must_renew`, until it has a new one."""

    must_renew: bool


Request = Vote | GatherStatus | Transfer | GatherErrors | Regroup | AwaitLease
# A coroutine that yields requests, and returns a T.
Requests = Generator[Request, Any, T]
_AWAIT_LEASE, _AWAIT_NEW_LEASE = AwaitLease(False), AwaitLease(True)


class StepProgress:
    """How far one rank has come in one loop of `steps()`."""

    def __init__(
        self,
        arguments: LoopArguments,
        start: int | None,
        host: Hashable,
        rank: int,
        size: int,
        before: StepProgress | None = None,
    ) -> None:
        """`start` is None on any rank but the founder. `before` is this rank's previous loop in the job."""
        self.arguments = arguments
        self.rank = rank
        self.size = size
        # The number of the next step, once this rank holds the job's state.
        self.step: int | None = None
        # Whether this is the process's first step, or the view has changed since the last began.
        self.has_regrouped: bool = before.has_regrouped if before else True
        self._loop: int = before._loop + 1 if before else 0
        self._position_before: tuple[int | None, int] = before._position if before else (None, 0)
        # The tasks that have finished since the last commit.
        self._tasks = 0
        self._start = start
        self._is_founder = start is not None
        self._host = host
        # Only the first loop admits newcomers, since they would take a later one for the first.
        self._admits = before is None
        # Whether all members of this view are known to hold the state.
        self._is_in_sync = False
        # Whether no member of this view has the state, or is the founder.
        self._lacks_state = False
        # Whether a rank has asked for a new view in the last vote.
        self._is_asked_to_regroup = False
        # Whether other ranks are beyond this loop already. See rules 5 and 6.
        self._is_overtaken = False
        # Whether the script has left the loop early.
        self._wants_to_end = False

    @property
    def commits(self) -> int | None:
        """The number of the first step that this rank does not know to have committed on all ranks."""
        return self._position[0]

    @property
    def _position(self) -> tuple[int | None, int]:
        """The next step, and the number of tasks that have finished since the last commit."""
        return self._position_before if self.step is None else (self.step, self._tasks)

    @property
    def is_done(self) -> bool:
        """Whether this rank makes no further step."""
        has_all = self.arguments.total is not None and self.step is not None and self.step >= self.arguments.total
        return has_all or self._wants_to_end

    @property
    def can_grow(self) -> bool:
        """Whether the job would admit a newcomer."""
        return self._admits and self.size < self.arguments.max_size

    # ---- Between steps ----

    def is_ready(self) -> bool:
        """Returns whether the next step can begin at once, so that `prepare` need not run."""
        total, min_size, _ = self.arguments
        return (
            self._is_in_sync
            and self.size >= min_size
            and not (self._is_asked_to_regroup or self._is_overtaken or self._wants_to_end)
            and (total is None or self.step < total)  # type: ignore[operator]
        )

    def prepare(self) -> Requests[bool]:
        """Gets all ranks ready for the next step, and returns whether there is one."""
        while not self._is_overtaken:
            if self.is_ready():
                return True
            if self._needs_next_view():
                yield from self._regroup(None)
                continue
            try:
                if not self._is_in_sync:
                    yield from self._synchronize()
                else:
                    # A rank that left after the last commit could take the only word of that commit with it.
                    votes = yield Vote(self._vote_with(_END))
                    self._tally(votes, _END)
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
        """Ends the loop for a script that has left it early. Raises PeerLostError if the others go on without it."""
        self._wants_to_end = True
        try:
            return (yield from self.prepare())
        finally:
            self._wants_to_end = False  # if all have left, all may take the loop up again

    def _needs_next_view(self) -> bool:
        """Returns whether the view must change before the next step. Raises PeerLostError if no view could help."""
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
        """Ends a step's block, which `failure` may have cut short. Returns whether the step commits."""
        assert self.step is not None
        cause = failure
        flags = 0
        if cause is None:
            own_flags = (_REGROUP if asks_to_regroup else 0) | (_RENEW if lease_is_short else 0)
            try:
                votes = yield Vote(self._vote_with(own_flags))
                flags = self._tally(votes)
            except PeerLostError as error:
                cause = error
        if cause is not None:
            commits = yield from self._recover((self.step + 1, 0), cause, has_voted=failure is None)
            if not commits:
                return False
        self.step += 1
        self._tasks = 0
        self._is_asked_to_regroup = flags & _REGROUP != 0
        yield _AWAIT_NEW_LEASE if flags & _RENEW else _AWAIT_LEASE
        return True

    def conclude_task(self, failure: PeerLostError | None, lease_is_short: bool) -> Requests[bool]:
        """Ends a try at a task, which `failure` may have cut short. Returns whether the task has finished on all."""
        assert self.step is not None
        cause = failure
        flags = 0
        if cause is None:
            try:
                votes = yield Vote(self._vote_with(_RENEW if lease_is_short else 0), is_for_task=True)
                flags = self._tally(votes)
            except PeerLostError as error:
                cause = error
        has_finished = True
        if cause is not None:
            has_finished = yield from self._recover((self.step, self._tasks + 1), cause, has_voted=failure is None)
        if has_finished:
            self._tasks += 1
        elif self._is_overtaken:
            raise PeerLostError("step.retry() cannot go on, because another rank has called shrink()")
        yield _AWAIT_NEW_LEASE if flags & _RENEW else _AWAIT_LEASE
        return has_finished

    def _recover(self, target: tuple[int, int], cause: PeerLostError, has_voted: bool) -> Requests[bool]:
        """Regroups after a try has failed here. Returns whether another survivor had committed it already.

        By rule 2, this rank must then commit it too. `target` is the position that the try leads to if it counts.
        """
        is_for_task = target[1] > 0
        view = yield from self._regroup(cause, admits=not is_for_task)
        reached: tuple[int | None, int]
        if view.is_elastic:
            reached = (view.step, view.tasks)
        elif has_voted:  # by rule 6, ranks that have called shrink() have finished the vote
            reached = target
        else:
            reached = self._position
        # For a block only the step is compared, since a newcomer has not counted the tasks before its first step.
        if reached == self._position or (not is_for_task and reached[0] == self.step):
            return False
        if not has_voted or reached != target:
            raise MeshError(f"the ranks are out of step: this one is in step {self.step}, and another at {view.step}")
        return True

    def _vote_with(self, flags: int) -> float:
        return float(_VOTES_PER_STEP * self.step + flags)  # type: ignore[operator]

    def _tally(self, votes: Sequence[float], end_flag: int = 0) -> int:
        """Returns the flags that any rank has set. `end_flag` is `_END` if this rank has voted to end the loop."""
        assert self.step is not None
        plain = _VOTES_PER_STEP * self.step
        if votes.count(float(plain + end_flag)) == len(votes):
            return end_flag
        flags = end_flag
        for vote in set(votes):
            if not plain <= vote < plain + _VOTES_PER_STEP:
                groups = ranks_by((rank, int(each // _VOTES_PER_STEP)) for rank, each in enumerate(votes))
                raise _disagreement("the ranks are in different steps", groups)
            if int(vote) & _END != end_flag:
                raise PeerLostError("some ranks have left the loop, and others have not")
            flags |= int(vote) - plain
        return flags

    # ---- A new view ----

    def _regroup(self, cause: PeerLostError | None, admits: bool = True) -> Requests[pb.NextView]:
        """Asks the master for the next view, enters it, and returns it. Unless it `admits`, no newcomer comes in."""
        step, tasks = self._position
        request = pb.Regrouping(step=step, tasks=tasks, loop=self._loop, failed=cause is not None)
        request.needs_founder = self._lacks_state
        request.is_leaving = admits and self.is_done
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
        self.size = len(RankSet(view.survivors))
        self.has_regrouped = True
        self._is_in_sync = self._is_asked_to_regroup = self._lacks_state = False
        if view.mismatch:
            raise mismatch if isinstance(mismatch, MismatchError) else MismatchError(printable_lines(view.mismatch))
        return view

    def _synchronize(self) -> Requests[None]:
        """Begins a view by rule 3: finds out who holds the state, and has it sent to all the others."""
        own = RankStatus(self.step, self._start, self._host, self._loop, self.arguments)
        statuses: list[RankStatus] = yield GatherStatus(own)
        loops = ranks_by(enumerate(status.loop + 1 for status in statuses))
        if len(loops) > 1:
            self._is_overtaken = self._loop + 1 < max(loops)
            if self._is_overtaken and not self.is_done:
                raise _disagreement("the ranks are in different loops", {f"loop {n}": at for n, at in loops.items()})
            return
        self._position_before = (None, 0)
        step, holders = _latest_state(statuses)
        if not holders:
            self._lacks_state = True
            return
        is_start = statuses[holders[0]].step is None
        self._check_arguments(statuses, holders[0], is_start)
        error_text = ""
        for donor, receivers in _assign_donors(statuses, holders).items():
            if self.rank in receivers:
                self.step = self._start = None
            if self.rank == donor or self.rank in receivers:
                error_text = yield Transfer(donor, receivers)
        if not error_text:
            self.step = step
            self._start = None
        elif not is_start:  # a newcomer's mistake must not end a running job
            raise MismatchError(error_text, [self.rank])
        if len(holders) < len(statuses):
            everyones: list[str] = yield GatherErrors(error_text)
            errors = {rank: text for rank, text in enumerate(everyones) if text}
            if errors:
                raise MismatchError(f"on {name_ranks(errors)}, {next(iter(errors.values()))}", errors)
        self._is_in_sync = True

    def _check_arguments(self, statuses: Sequence[RankStatus], holder: int, is_start: bool) -> None:
        """Raises if the arguments of `steps()` differ: on all ranks at the start, and later only on the newcomer."""
        if is_start:
            groups = ranks_by(enumerate(status.arguments for status in statuses))
            if len(groups) > 1:
                raise _disagreement("the ranks disagree about the arguments of steps()", groups)
        if self.arguments != statuses[holder].arguments:
            raise MismatchError(
                f"steps() has {self.arguments} here, and {statuses[holder].arguments} in the job", [self.rank]
            )


def _latest_state(statuses: Sequence[RankStatus]) -> tuple[int | None, list[int]]:
    """Returns the latest step and the ranks that hold its state. If none holds any, that is the founder's `start`."""
    steps = [status.step for status in statuses if status.step is not None]
    if steps:
        latest = max(steps)
        return latest, [rank for rank, status in enumerate(statuses) if status.step == latest]
    for rank, status in enumerate(statuses):
        if status.start is not None:
            return status.start, [rank]
    return None, []


def _assign_donors(statuses: Sequence[RankStatus], holders: list[int]) -> dict[int, list[int]]:
    """Returns each donor's receivers. A host is served from within if it can be, and else the holders take turns."""
    donors = {statuses[rank].host: rank for rank in holders}
    receivers: dict[int, list[int]] = {}
    for rank in sorted(set(range(len(statuses))).difference(holders)):
        donor = donors.setdefault(statuses[rank].host, holders[len(donors) % len(holders)])
        receivers.setdefault(donor, []).append(rank)
    return receivers


def _disagreement(heading: str, groups: dict[Any, list[int]]) -> MismatchError:
    claims = "; ".join(f"{claim} on {name_ranks(ranks)}" for claim, ranks in groups.items())
    return MismatchError(f"{heading}: {claims}", odd_ones(list(groups.values())))
