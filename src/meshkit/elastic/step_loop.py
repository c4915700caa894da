"""`StepLoop`: runs one loop of `steps()`. It carries out the requests of `StepProgress` on the default group.

It also brackets each try with the `Rollback`, and tells `meshkit run` how the job is doing.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from meshkit.client.lease import lease_clock
from meshkit.client.membership import Membership
from meshkit.core.view import View
from meshkit.elastic import drift, omissions, transfer
from meshkit.elastic import progress as requests
from meshkit.elastic.module_attributes import ModuleAttributes
from meshkit.elastic.progress import CallFailedError, LoopArguments, RankStatus, Requests, StepProgress
from meshkit.elastic.rollback import Rollback
from meshkit.elastic.step import Step
from meshkit.elastic.tries import Sharding
from meshkit.errors import ConfigError, MeshError, MeshTimeoutError, MismatchError, PeerLostError
from meshkit.group import Group, close_group, communicator_of, gather_metadata, replace_communicator, subgroup_of
from meshkit.launch import notes
from meshkit.launch.notes import Note
from meshkit.process import interrupts
from meshkit.process.exits import as_failure
from meshkit.process.no_compile import no_compile
from meshkit.protocol import RankSet
from meshkit.runtime.communicator import Communicator
from meshkit.settings import DEFAULT_JOIN_TIMEOUT
from meshkit.text import warn
from meshkit.v1 import master_pb2 as pb

_HAS_LEFT = (
    "this rank has left the loop of steps() while others went on, and so it has left the job. "
    "Leave the loop at the same step on every rank, or make no call after it"
)
# For each job that this process is in, the progress of its latest loop.
_last_loops: weakref.WeakKeyDictionary[Membership, StepProgress] = weakref.WeakKeyDictionary()


class StepLoop:
    """One rank's loop. In a world of one it has no client, and every try counts."""

    def __init__(
        self, group: Group, state: transfer.State, total: int | None, start: int, min_size: int, max_size: int | None
    ) -> None:
        self.group = group
        self.state = state
        self.client = communicator_of(group).client
        self.membership = membership = self.client.membership if self.client else Membership([], 0)
        if membership.is_looping:
            raise ConfigError("steps() is running already, and a job has one such loop at a time")
        launch_size = self.client.launch_size if self.client else 1
        arguments = LoopArguments(total, min_size, max_size or launch_size)
        if group.world_size() > arguments.max_size:
            raise ConfigError(f"max_size={max_size} is less than the job's {group.world_size()} ranks")
        if min_size > (arguments.max_size if self.client else 1):
            raise ConfigError(f"min_size={min_size} cannot be reached by a job that is launched with {launch_size}")
        before = _last_loops.get(membership)
        host = self.client.own.host_id if self.client else 0
        self.is_newcomer = before is None and membership.rank >= launch_size
        # Only the process that its script took for rank 0 is sure to have read the checkpoint.
        first_rank = self.client.registration.first_rank if self.client and self.is_newcomer else group.rank()
        founders_start = start if first_rank == 0 else None
        self._progress = StepProgress(arguments, founders_start, host, group.rank(), group.world_size(), before)
        _last_loops[membership] = self._progress
        # The last step that the script has been given, and whether there will be no other.
        self.step: Step | None = None
        self._is_over = False
        self._attributes = ModuleAttributes(state)
        self._rollback = Rollback(state, founders_start)
        self._omissions = omissions.OmissionCheck(state, lambda: membership.step if membership.is_looping else None)
        self.sharding = self._own_sharding()
        # Set when a block has been undone. The script may yet update the state as if it had committed, so whatever it
        # does until the next step is undone too.
        self._must_undo_again = False
        # The gradients' checksum, for the vote on the block that has just ended.
        self._checksum: int | None = None
        # The first step of this view, and the check for drift that the next vote carries, if one is due.
        self._first_in_view: int | None = None
        self._drift_check: drift.DriftCheck | None = None
        self.compares_numbers = True
        # What share() has been given in this try at a step; and in the try before, if that did not commit.
        self._batches: tuple[drift.BatchSample, ...] = ()
        self._batches_before: tuple[drift.BatchSample, ...] = ()
        if not membership.has_looped:
            membership.first_loop = pb.Loop(total=total, max_size=arguments.max_size)
        membership.loops += 1
        if self.client:
            self.client.begin_steps()
            self._note_members()

    def _own_sharding(self) -> Sharding:
        progress, membership = self._progress, self.membership
        sizes = range(progress.arguments.min_size, progress.arguments.max_size + 1)
        return Sharding(progress.rank, progress.size, sizes, lambda: membership.is_looping, self._omissions.is_left_out)

    # ---- For `StepIterator` ----

    @no_compile
    def next_step(self) -> Step | None:
        """Returns the next step once all ranks are ready for it, or None if the loop is over."""
        progress, membership = self._progress, self.membership
        if self._is_over:
            return None
        if membership.is_looping and self.step and self.step._committed is None:
            error = MeshError(f"step {self.step.number} has had no vote: put its work in `with step:`")
            self.leave(error)
            raise error
        if self._must_undo_again:
            self._must_undo_again = False
            self._run_or_leave(self._rollback.undo)
        membership.is_looping = True
        # `is_ready` saves a healthy step the cost of a coroutine.
        has_next = progress.is_ready() or self._drive(progress.prepare())
        if not has_next:
            self._is_over = True
            membership.is_looping = False
            self._rollback.close()
            self._omissions.close()
            notes.tell(Note.FINISHED, is_early=False)
            return None
        assert progress.step is not None
        self.step = step = Step(self, progress.step, progress.has_regrouped)
        if step.regrouped or self._first_in_view is None:
            self._first_in_view = step.number
            progress.has_regrouped = False
        membership.step = step.number
        return step

    @no_compile
    def end(self) -> None:
        """Ends the loop for a script that has left it early.

        It warns of a failure and does not raise, since Python would only print an exception from a closing generator.
        """
        was_looping = self.membership.is_looping
        self.membership.is_looping = False
        self.step = None
        self._rollback.close()
        self._omissions.close()
        if not (was_looping and self.client and communicator_of(self.group).is_open):
            return
        # An exception ends the loop in the same way as a `break`, and is known only once it has ended the script.
        self.client.on_uncaught = lambda: notes.tell(Note.RAISED)
        try:
            self._drive(self._progress.end(), may_be_let_go=True)
        except MeshError as error:
            if not self.client.is_retired:
                warn(f"this rank has left the job at the end of its loop: {error}")
        else:
            notes.tell(Note.FINISHED, is_early=True)

    # ---- For `Step` ----

    @no_compile
    def begin_block(self, step: int) -> None:
        """Records the state as a step's block begins, so that the block can be undone."""
        self.membership.is_in_step = True
        if not self.client:
            return
        try:
            self._rollback.begin_block(step, communicator_of(self.group).view.members)
            if drift.is_due(step - (self._first_in_view or 0)) or step + 1 == self._progress.arguments.total:
                self._drift_check = drift.DriftCheck(
                    self.state if self.compares_numbers else {}, self._rollback.snapshot
                )
        except BaseException as error:
            self.leave(error)
            raise

    @no_compile
    def begin_task(self) -> None:
        """Records the state as a try at a task begins, so that the try can be undone."""
        self.membership.is_in_step = True
        if self.client:
            self._run_or_leave(self._rollback.begin_task)

    @no_compile
    def note_batch(self, whole: Any) -> None:
        """Keeps a sample of a batch that was given to `share()`, to compare it with the other ranks'."""
        if self.client:
            self._batches += (drift.batch_of(whole),)

    def note_dataset(self, parts: Sequence[Any]) -> None:
        """Has a loader's dataset compared with the other ranks', if a check is due in this step."""
        if self._drift_check:
            self._drift_check.note_dataset(parts)

    def recover_or_leave(self, error: BaseException) -> PeerLostError | None:
        """Returns an exception from a try as a failure that the job can recover from.

        For any other exception it returns None, and this rank leaves the job.
        """
        if self.client and isinstance(error, PeerLostError):
            return error
        if self.client and isinstance(error, (MeshTimeoutError, MismatchError)):
            return CallFailedError(error)
        if self.step and self.step._committed and as_failure(error):
            notes.tell(Note.RAISED)
        elif isinstance(error, SystemExit) and interrupts.is_from_a_handler(error):
            notes.tell(Note.LEFT)  # whatever its exit code, the script has not come to its end
        self.leave(error)
        return None

    @no_compile
    def conclude(self, failure: PeerLostError | None) -> bool:
        """Ends a step's block. Returns whether the step has committed."""
        membership, progress, rollback = self.membership, self._progress, self._rollback
        try:
            self._checksum = None if failure else rollback.finish_block()
        except BaseException as error:
            self.leave(error)
            raise
        asks_to_regroup = (membership.spares > 0 and progress.can_grow) or membership.must_regroup
        if self._drive(progress.conclude(failure, asks_to_regroup, self._lease_is_short())):
            self._batches = self._batches_before = ()
            self._run_or_leave(rollback.keep)
            return True
        # A try that was cut short may not have got to all its batches.
        self._batches_before = self._batches + self._batches_before[len(self._batches) :]
        self._batches = ()
        self._run_or_leave(rollback.undo)
        self._run_or_leave(rollback.begin_task)
        self._must_undo_again = True
        return False

    @no_compile
    def conclude_task(self, failure: PeerLostError | None) -> bool:
        """Ends a try at a task. Returns whether it has finished on all."""
        has_finished = self._drive(self._progress.conclude_task(failure, self._lease_is_short()))
        self._run_or_leave(self._rollback.keep if has_finished else self._rollback.undo)
        return has_finished

    def _lease_is_short(self) -> bool:
        lease = self.membership.lease
        return lease is not None and lease.is_short(lease_clock())

    def _run_or_leave(self, action: Callable[[], None]) -> None:
        """Calls a method of the rollback, and leaves the job if that raises.

        A rank whose state may be wrong must neither train on it nor pass it on.
        """
        try:
            action()
        except BaseException as error:
            self.leave(error)
            raise

    def leave(self, error: BaseException) -> None:
        """Leaves the job because of an exception, so that the others do not wait even if the script catches it."""
        self._mark_outside_step()
        self._is_over = True
        self.membership.is_looping = False
        self._omissions.close()
        if self.client:
            self.client.leave(as_failure(error))

    # ---- The requests of `StepProgress` ----

    def _mark_outside_step(self) -> None:
        self.membership.is_in_step = False
        self.membership.next_step = self._progress.commits or 0

    def _drive(self, coroutine: Requests[bool], may_be_let_go: bool = False) -> bool:
        """Runs a coroutine of `StepProgress` to its end, and returns its result. If it raises, this rank leaves."""
        self.membership.is_in_step = True
        try:
            request = next(coroutine)
            while True:
                try:
                    result = _HANDLERS[type(request)](self, request)
                except PeerLostError as error:
                    request = coroutine.throw(error)
                except (MeshTimeoutError, MismatchError) as error:
                    if isinstance(request, requests.Regroup):
                        raise
                    request = coroutine.throw(CallFailedError(error))
                else:
                    request = coroutine.send(result)
        except StopIteration as end:
            self._mark_outside_step()
            return bool(end.value)
        except BaseException as error:
            if may_be_let_go and self._is_let_go():
                self._retire()
            else:
                self.leave(error)
            raise

    def _is_let_go(self) -> bool:
        """Returns whether the master has answered that the others go on without this rank."""
        answer = self.membership.next_views.get(communicator_of(self.group).view.id)
        return answer is not None and self.membership.rank not in RankSet(answer.survivors)

    def _retire(self) -> None:
        """Leaves the job in good order, for a rank that has left the loop while the others go on."""
        assert self.client is not None
        self._mark_outside_step()
        self._is_over = True
        self.client.retire(MeshError(_HAS_LEFT))
        notes.tell(Note.LEFT)
        rank, step = self.sharding.rank, self._progress.step
        warn(f"rank {rank} has left the loop before step {step}, and the others go on without it")

    def _vote(self, vote: requests.Vote) -> Sequence[float]:
        """Gathers the votes, together with the gradients' checksums and the fingerprints where those are due."""
        if vote.is_for_task:
            return gather_metadata(self.group, "end of step.retry", vote.value)
        checksum, self._checksum = self._checksum, None
        check, self._drift_check = self._drift_check, None
        if checksum is None and check is None:  # a bare float is gathered fastest
            entries = gather_metadata(self.group, "end of step", vote.value)
            if len(entries) > 1 and tuple not in map(type, entries):
                return entries
        else:
            fingerprint = check.fingerprint(self._batches, self._batches_before) if check else None
            entries = gather_metadata(self.group, "end of step", (vote.value, checksum, fingerprint))
        triples = [entry if type(entry) is tuple else (entry, None, None) for entry in entries]
        votes, checksums, fingerprints = zip(*triples, strict=True)
        assert self._progress.step is not None
        self._rollback.gradients.compare(self._progress.step, checksums)
        if check and None not in fingerprints:
            check.compare(self._progress.step, fingerprints)
        return votes

    def _await_lease(self, request: requests.AwaitLease) -> None:
        if self.membership.lease and self.client:
            self.client.await_lease(request.must_renew)

    def _gather_errors(self, request: requests.GatherErrors) -> list[str]:
        return gather_metadata(self.group, "steps", request.error_text)

    def _gather_status(self, request: requests.GatherStatus) -> list[RankStatus]:
        """Gathers the ranks' statuses, and with them what each knows of its pending gradients."""
        own = request.status
        if self.client and self.client.lacks_peers:
            raise PeerLostError("a rank was lost before this one had its address")
        gradients = self._rollback.gradients
        # As plain tuples, which the codec takes without a reference to a class.
        own_entry = (own.step, own.start, own.host, own.loop, tuple(own.arguments), gradients.equal_at)
        entries = gather_metadata(self.group, "steps", own_entry)
        statuses = [
            RankStatus(step, start, host, loop, LoopArguments(*arguments))
            for step, start, host, loop, arguments, _ in entries
        ]
        gradients.merge_claims(
            [(status.step is not None, entry[-1]) for status, entry in zip(statuses, entries, strict=True)]
        )
        is_founding = own.start is not None and all(status.step is None for status in statuses)
        if (
            is_founding
            and self.client
            and not own.loop
            and (self.is_newcomer or self.client.registration.follows_a_loss)
        ):
            self.client.registration.follows_a_loss = False
            warn(f"no rank has the job's state any more, so it starts anew at step {own.start:,}, from this script's")
        return statuses

    def _transfer(self, request: requests.Transfer) -> str:
        """Sends or receives the state, in a subgroup unless all ranks take part."""
        donor, receivers = request
        group = self.group
        ranks = sorted([donor, *receivers])
        part = group if len(ranks) == group.world_size() else subgroup_of(group, tuple(ranks), "state")
        try:
            if group.rank() != donor:
                return transfer.receive(part, self.state, self._attributes, ranks.index(donor))
            obstacle = transfer.send(part, self.state, self._attributes)
            if obstacle and self._progress.step is not None:
                warn(f"no newcomer can come in, because this rank {obstacle}")
            return ""
        finally:
            if part is not group:
                close_group(part, None)

    def _regroup(self, regroup: requests.Regroup) -> tuple[pb.NextView, int]:
        """Agrees on the next view with the master, and moves the default group to it."""
        request, cause = regroup
        old = communicator_of(self.group)
        assert self.client is not None
        request.lacks_peers = self.client.lacks_peers
        request.timeout = old.settings.timeout if old.settings.timeout < math.inf else 0
        timeout = None if cause else old.settings.join_timeout or DEFAULT_JOIN_TIMEOUT
        if request.needs_founder or self._progress.size < request.at_least:
            notes.tell(Note.WAITS, at_least=request.at_least, for_founder=request.needs_founder)
        self.client.close_subgroups(old.state, cause)
        try:
            old.agree_on_next_view("", timeout, request)
        except MeshError as error:
            raise error from cause
        view = self.membership.view
        if not view.is_elastic:  # it is kept for this rank's own shrink()
            return view, self.group.rank()
        if view.mismatch:  # it is a bug in the script, and replacements would only meet it again
            notes.tell(Note.FINISHED, is_early=None)
        replace_communicator(self.group, Communicator(old.settings, self.client, View.of(view)))
        old.close()
        # Whoever is lost after the last commit may have had work to do there, and so still counts for the launcher.
        if not request.is_leaving:
            self._note_members()
        self.sharding = self.sharding._replace(rank=self.group.rank(), size=self.group.world_size())
        return view, self.group.rank()

    def _note_members(self) -> None:
        """Tells `meshkit run` the view, and which of this host's processes are in it."""
        assert self.client is not None and self.client.connections is not None
        view = communicator_of(self.group).view
        peers = self.client.connections.peers
        host = self.client.own.host_id
        pids = [peers[member].pid for member in view.members if member in peers and peers[member].host_id == host]
        notes.tell(
            Note.VIEW,
            job=self.client.registration.attempt.hex(),
            number=view.number,
            member=self.membership.rank,
            pids=None if self.client.lacks_peers else pids,
            size=len(view.members),
        )


_HANDLERS: dict[type, Callable[[StepLoop, Any], Any]] = {
    requests.Vote: StepLoop._vote,
    requests.AwaitLease: StepLoop._await_lease,
    requests.GatherStatus: StepLoop._gather_status,
    requests.Transfer: StepLoop._transfer,
    requests.GatherErrors: StepLoop._gather_errors,
    requests.Regroup: StepLoop._regroup,
}
