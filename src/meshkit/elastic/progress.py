"""One rank's way through the steps of a job. It does no I/O: it yields requests, and is sent their results.

The rules:

1. A rank votes when it has finished a step's block, and commits the step if it finishes the vote. That needs every
   member's vote, so all have finished the block.
2. After a failure it asks for the next view, and says how many steps it has committed. The view has the most that any
   survivor has, or any rank that has said goodbye. A rank that is one behind has by rule 1 finished the block, and
   commits too.
3. The first thing in each view is to compare standings. Whoever lacks the latest step gets the state from one who has
   it, and counts as having none from the first byte to the last.
4. Newcomers come in only after a vote in which some rank has asked for that, or after a failure.
5. A failure at the end of a loop may find some ranks in the next one already. Until they have compared standings there,
   their commits are those of the loop before. The standings tell the loops apart.
6. Or it may find them in a shrink() behind the loop, so they have committed its last step. This rank then leaves the
   loop in the old view, to meet the loss where they did.
7. The script learns of a commit only while the rank has its lease. If one rank's is running out, all wait for a renewal
   behind the same vote, so that none is left in a call whose `timeout` could pass.

A PeerLostError is thrown into the generator. One from a change of view is final, and all others are absorbed.
"""

from __future__ import annotations

from collections.abc import Generator, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from meshkit.errors import MeshError, MismatchError, PeerLostError
from meshkit.protocol import RankSet
from meshkit.text import name_ranks, odd_ones, printable_lines, ranks_by
from meshkit.v1 import master_pb2 as pb

T = TypeVar("T")

# A ballot is a step's number, and below that two bits for what the rank asks of all.
_REGROUP, _RENEW, _BALLOTS_PER_STEP = 1, 2, 4
# A float holds every ballot up to this step's.
LAST_STEP = 1 << 50


class Terms(NamedTuple):
    total: int | None
    min_size: int
    max_size: int

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items())


class Standing(NamedTuple):
    # The number of the next step, if the rank holds the job's state.
    step: int | None
    # Otherwise: its `start`, if it has a whole state of its own.
    start: int | None
    host: Hashable
    # How many loops it has been through before.
    loop: int
    terms: Terms


class Vote(NamedTuple):
    """Gathers every rank's ballot."""

    ballot: float


class Compare(NamedTuple):
    """Gathers every rank's standing."""

    standing: Standing


class Transfer(NamedTuple):
    """Moves the state. With `aside`, this rank's own stays whole until all has arrived."""

    donor: int
    receivers: list[int]
    aside: bool


class Confirm(NamedTuple):
    """Gathers why each rank could not take the state, or an empty string."""

    complaint: str


class Regroup(NamedTuple):
    """Enters the next view. Its result is that view, and this rank's place in it."""

    request: pb.Regrouping
    cause: PeerLostError | None


class AwaitLease(NamedTuple):
    """Waits until this rank has a lease, if its job needs one. With `must_renew`, until it has a new one."""

    must_renew: bool


Request = Vote | Compare | Transfer | Confirm | Regroup | AwaitLease
Course = Generator[Request, Any, T]


class Progress:
    def __init__(
        self, terms: Terms, start: int | None, host: Hashable, rank: int, size: int, before: Progress | None = None
    ) -> None:
        """A newcomer has no `start`. `before` is this rank's last loop in the job."""
        self.terms, self.rank, self.size = terms, rank, size
        # The number of the next step, once this rank holds the job's state.
        self.step: int | None = None
        # Whether the view has changed since the last step began.
        self.has_regrouped: bool = before.has_regrouped if before else start is None
        self._loop: int = before._loop + 1 if before else 0
        self._step_before: int | None = before.step if before else None
        # A newcomer would take a later loop for the first.
        self._start, self._host, self._admits = start, host, before is None
        self._is_in_sync = self._is_asked_to_regroup = self._is_overtaken = False

    @property
    def commits(self) -> int | None:
        """The step up to which this rank knows all to have committed."""
        return self._step_before if self.step is None else self.step

    @property
    def is_done(self) -> bool:
        return self.terms.total is not None and self.step is not None and self.step >= self.terms.total

    @property
    def has_room(self) -> bool:
        return self._admits and self.size < self.terms.max_size

    def prepare(self) -> Course[bool]:
        """Returns whether there is another step, once all ranks are ready for it."""
        while not self._is_overtaken:
            is_short = self._is_in_sync and self.size < self.terms.min_size and not self.is_done
            if is_short and not self._admits:
                raise PeerLostError(
                    f"the job is down to {self.size} of the {self.terms.min_size} ranks that min_size asks for, "
                    "and only its first steps() admits newcomers. Use one loop, and count epochs from step.number"
                )
            if is_short or (self._is_asked_to_regroup and not self.is_done):
                yield from self._regroup(None)
                if self._is_overtaken:
                    break
            try:
                if not self._is_in_sync:
                    yield from self._synchronise()
                elif self.is_done:
                    # A rank that left after the last commit could take the only word of that commit with it.
                    yield from self._vote(0)
                    return False
                else:
                    return True
            except PeerLostError as error:
                cause = error
            else:
                continue
            yield from self._regroup(cause)
        if not self.is_done:
            raise PeerLostError("steps() cannot go on, because another rank is outside it and has called shrink()")
        return False

    def conclude(self, failure: PeerLostError | None, asks_to_regroup: bool, lease_is_short: bool) -> Course[bool]:
        """For the end of a step's block, which `failure` may have cut short. Returns whether the step commits."""
        assert self.step is not None
        cause = failure
        if cause is None:
            try:
                wishes = yield from self._vote(_REGROUP * asks_to_regroup + _RENEW * lease_is_short)
            except PeerLostError as error:
                cause = error
            else:
                self.step += 1
                self._is_asked_to_regroup = bool(wishes & _REGROUP)
                yield AwaitLease(bool(wishes & _RENEW))
                return True
        has_committed = yield from self._recover(cause, has_finished_block=failure is None)
        if has_committed:
            self.step += 1
            yield AwaitLease(False)
        return has_committed

    def _recover(self, cause: PeerLostError, has_finished_block: bool) -> Course[bool]:
        """Enters the next view, and returns whether the step has committed all the same, by rules 2 and 6."""
        assert self.step is not None
        view = yield from self._regroup(cause)
        if not view.is_elastic:
            return has_finished_block
        if view.step == self.step:
            return False
        if not has_finished_block or view.step != self.step + 1:
            raise MeshError(f"the ranks are out of step: this one is in step {self.step}, and another at {view.step}")
        return True

    def _vote(self, wishes: int) -> Course[int]:
        """Returns all that any rank wishes."""
        assert self.step is not None
        plain = _BALLOTS_PER_STEP * self.step
        ballots = yield Vote(float(plain + wishes))
        for ballot in set(ballots):
            if not plain <= ballot < plain + _BALLOTS_PER_STEP:
                groups = ranks_by((rank, int(each // _BALLOTS_PER_STEP)) for rank, each in enumerate(ballots))
                raise _disagreement("the ranks are in different steps", groups)
            wishes |= int(ballot) - plain
        return wishes

    def _regroup(self, cause: PeerLostError | None) -> Course[pb.NextView]:
        request = pb.Regrouping(step=self.commits, can_found=self._start is not None, failed=cause is not None)
        request.at_least = 0 if cause else self.terms.min_size
        request.at_most = self.terms.max_size if self._admits and not self.is_done else 0
        entered: tuple[pb.NextView, int] = yield Regroup(request, cause)
        view, self.rank = entered
        if not view.is_elastic:
            self._is_overtaken = True
            return view
        self.size, self.has_regrouped = len(RankSet(view.survivors)), True
        self._is_in_sync = self._is_asked_to_regroup = False
        if view.mismatch:
            raise MismatchError(printable_lines(view.mismatch))
        return view

    def _synchronise(self) -> Course[None]:
        standings: list[Standing] = yield Compare(Standing(self.step, self._start, self._host, self._loop, self.terms))
        if len(loops := ranks_by(enumerate(standing.loop + 1 for standing in standings))) > 1:
            self._is_overtaken = self._loop + 1 < max(loops)
            if self._is_overtaken and not self.is_done:
                raise _disagreement("the ranks are in different loops", {f"loop {n}": at for n, at in loops.items()})
            return
        self._step_before = None
        steps = [standing.step for standing in standings]
        is_start = steps.count(None) == len(steps)
        if is_start:
            holders = [rank for rank, standing in enumerate(standings) if standing.start is not None][:1]
            if not holders:
                raise PeerLostError("no rank holds the job's state")
            step = standings[holders[0]].start
        else:
            step = max(step for step in steps if step is not None)
            holders = [rank for rank, own in enumerate(steps) if own == step]
        self._check_terms(standings, holders[0], is_start)
        complaint = ""
        for donor, receivers in _pair_up(standings, holders).items():
            if self.rank == donor or self.rank in receivers:
                # At the start there is one holder. Were it lost half way, no rank would have a whole state.
                aside = is_start and self.rank == receivers[0] and self._start is not None
                if self.rank != donor and not aside:
                    self.step = self._start = None
                complaint = yield Transfer(donor, receivers, aside)
        if complaint and not is_start:
            raise MismatchError(complaint, [self.rank])
        if not complaint:
            self.step, self._start = step, None
        if len(holders) < len(standings):
            complaints = {rank: text for rank, text in enumerate((yield Confirm(complaint))) if text}
            if complaints:
                raise MismatchError(f"on {name_ranks(complaints)}, {next(iter(complaints.values()))}", complaints)
        self._is_in_sync = True

    def _check_terms(self, standings: Sequence[Standing], holder: int, is_start: bool) -> None:
        """A newcomer's mistake must not end a running job."""
        if is_start and len(groups := ranks_by(enumerate(standing.terms for standing in standings))) > 1:
            raise _disagreement("the ranks disagree about the arguments of steps()", groups)
        if self.terms != standings[holder].terms:
            raise MismatchError(f"steps() has {self.terms} here, and {standings[holder].terms} in the job", [self.rank])


def _pair_up(standings: Sequence[Standing], holders: list[int]) -> dict[int, list[int]]:
    """Each donor's receivers. A host is served from within if it can be, and otherwise the holders take turns."""
    donors = {standings[rank].host: rank for rank in holders}
    receivers: dict[int, list[int]] = {}
    for rank in sorted(set(range(len(standings))).difference(holders)):
        donor = donors.setdefault(standings[rank].host, holders[len(donors) % len(holders)])
        receivers.setdefault(donor, []).append(rank)
    return receivers


def _disagreement(heading: str, groups: dict[Any, list[int]]) -> MismatchError:
    claims = "; ".join(f"{claim} on {name_ranks(ranks)}" for claim, ranks in groups.items())
    return MismatchError(f"{heading}: {claims}", odd_ones(list(groups.values())))
