"""The state of one group on one rank, as a machine without I/O.

    usable --- a failure in an open call, an interrupt, a verdict, shrink() ---> broken
       |                                                                           |
       +------------------------- close(), or a fork ---> closed <-----------------+

The rules:

1. A call is numbered as it opens. All parties number the calls of a sequence alike.
2. Before a collective opens, its failure is told to the peers in the opening round. The group stays usable.
3. While a call is open, any failure breaks the group, whatever its class. A verb that has found something on
   which all ranks agree, such as a mismatch, therefore completes the call before it raises.
4. Once a call is complete, its failures are this rank's own affair.
5. An interrupt cannot wait for the opening round, so before a call is complete it breaks the group too.
6. A verdict ends a wait, and breaks the group. But a receive that times out has taken nothing, and fails alone, as
   does a message whose other end has finished.
7. The first cause stands. It is announced once, with the calls that this rank had completed, so that those can
   still complete on its peers. A broken group refuses every call but a change of view, and a closed one that too.
8. A collective that the ranks give to NCCL moves on to a sequence of its own, in which it stays open until its
   closing round. So later collectives can open meanwhile, and each sequence still completes in order.

Only the thread that has the group's turn opens and completes calls. Any thread may break or close the group.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshkit.core.call import ANY_SOURCE, COMPLETE, OPEN, RECEIVE, SEND, VIEW_CHANGE, Call
from meshkit.core.instrumentation import Timeline
from meshkit.core.view import View, derive_id
from meshkit.errors import MeshError, MeshTimeoutError, MismatchError, PeerLostError
from meshkit.protocol import MOST_SEQUENCES
from meshkit.text import describe_exception, name_ranks, printable, printable_lines
from meshkit.transport.link import LinkPath
from meshkit.v1 import master_pb2 as pb

_Departure = pb.Departure
_ERRORS: dict[int, type[MeshError]] = {_Departure.TIMED_OUT: MeshTimeoutError, _Departure.DEADLOCKED: MismatchError}
# The causes of these kinds are whole sentences. The others' complete one about the blamed rank.
NAMES_ITS_RANKS = (_Departure.TIMED_OUT, _Departure.DEADLOCKED, _Departure.DISCONNECTED)
_all_calls = itertools.count(1)


class Wait(NamedTuple):
    """A call that makes no progress. Ranks here are members' ids."""

    group: GroupState
    # The call that a verdict ends, and the one that is stuck. They differ where the first waits for its turn.
    call: Call
    stuck: Call
    sequence: int
    number: int
    since: float
    # Whom it waits for most directly, by what path, and whether to send.
    peer: int
    path: LinkPath
    sending: bool = False
    overdue: bool = False

    @property
    def parties(self) -> Sequence[int]:
        """The ranks that make the calls of the sequence."""
        return [self.group.own, self.peer] if self.stuck.peers else self.group.view.members

    @property
    def members(self) -> Sequence[int]:
        """The ranks whose failure ends the wait."""
        return self.parties if self.group.independent_messages else self.group.view.members


class GroupState:
    def __init__(
        self,
        view: View,
        own: int,
        describe: Callable[[int], str] = str,
        announce: Callable[[pb.Departure], None] = lambda departure: None,
        advise: Callable[[], str] = str,
    ) -> None:
        """`own` is this rank's id. `describe` gives a member's host and process, and `advise` a cure for a loss."""
        self.view, self.own = view, own
        self._describe, self._announce, self._advise = describe, announce, advise
        self.collectives = derive_id(view.id, "collectives")
        self.launches = derive_id(view.id, "launches")
        # By sequence: the calls that are complete, and the number of the last that was opened.
        self.completed: dict[int, int] = {}
        self.opened: dict[int, int] = {}
        self.last_call = (0, "", "")  # its place among all groups' calls, verb and tag
        # Seconds for which the script has waited in its calls.
        self.waited = 0.0
        # Only during `meshkit trace`.
        self.timeline: Timeline | None = None
        # Why the group is broken or closed.
        self.error: MeshError | None = None
        self.closed = self.was_broken = self._is_leaving = False
        self._unannounced: pb.Departure | None = None
        # As on Gloo, a message then concerns only its two ends, and a lost peer fails only the messages with it.
        self.independent_messages = False
        self._lost_sequences: dict[int, MeshError] = {}

    def messages(self, source: int, target: int) -> int:
        """The sequence of the messages between two ranks of the group."""
        return self.collectives ^ (1 + source * len(self.view.members) + target)

    def entered(self) -> dict[int, int]:
        return {**self.completed, **self.opened}

    def refusal(self, call: Call | None = None) -> MeshError | None:
        """Why the call cannot be made, or go on."""
        if self.closed:
            assert self.error is not None
            return MeshError(str(self.error), self.error.ranks)
        if self.error is None or (call and call.kind is VIEW_CHANGE):
            lost = self._lost_sequences.get(call.sequence) if call else None
            return lost and lost.reworded(str(lost))
        message = f"this group is broken, and must be replaced by shrink() or by joining anew. The cause: {self.error}"
        return self.error.reworded(str(self.error) if self._is_leaving else message)

    # ---- A call's course ----

    def open(self, call: Call) -> None:
        call.phase = OPEN
        self.last_call = (next(_all_calls), call.verb, call.tag)
        if call.kind is not RECEIVE:  # messages are counted as they come off the link, whichever receive they are for
            call.number = self.opened[call.sequence] = self.completed.get(call.sequence, 0) + 1
        if self.timeline:
            self.timeline.open(call)

    def move_to_launches(self, call: Call) -> None:
        self.completed[call.sequence] = call.number
        call.sequence = launches = self.launches
        call.number = self.opened[launches] = self.opened.get(launches, 0) + 1

    def complete(self, call: Call) -> None:
        if call.number:
            self.completed[call.sequence] = call.number
        if self.timeline and call.phase is OPEN:  # what reads messages off a link never opens
            self.timeline.complete(call)
        call.phase = COMPLETE

    def fail(self, call: Call, error: BaseException) -> None:
        """The call's own steps have raised."""
        if call.phase is OPEN:
            cause = f"gave up in {call}: {describe_exception(error)}"
            self.give_up(error if isinstance(error, MeshError) else MeshError(f"this rank {cause}"), cause)

    def interrupt(self, call: Call, error: BaseException) -> None:
        if call.phase is not COMPLETE:
            cause = f"was interrupted in {call} by {describe_exception(error)}"
            self.give_up(MeshError(f"this rank {cause}"), cause)
        self._flush()  # the interrupt may have come between a break and its announcement

    def judge(self, wait: Wait, verdict: pb.Departure) -> MeshError | None:
        """Returns the error that ends the call, or None if it goes on."""
        call, kind, cause = wait.call, verdict.kind, verdict.cause
        if kind == _Departure.FINISHED and call.sequence == ANY_SOURCE and wait.stuck.kind is RECEIVE:
            call.peers = [rank for rank in call.peers if self.view.members[rank] != verdict.rank]
            return None
        is_independent = self.independent_messages or kind == _Departure.FINISHED
        if kind == _Departure.FINISHED:
            call.unanswered = wait.stuck.kind is RECEIVE
            what = "message" if wait.stuck.peers else "call"
            cause += f" after {what} {verdict.completed.get(wait.sequence, 0)}, and this is {what} {wait.number}"
            kind = _Departure.FAILED
        named = kind in NAMES_ITS_RANKS
        text = printable_lines(cause) if named else f"{self.name(verdict.blamed)} {printable(cause, 2000)}"
        text += "" if kind in _ERRORS else self._advise()
        error = _ERRORS.get(kind, PeerLostError)(f"{call} cannot complete: {text}", self.view.ranks_of(verdict.blamed))
        if isinstance(error, PeerLostError):
            error.peer_has_finished = verdict.kind == _Departure.FINISHED
        if call.may_expire and wait.overdue and kind == _Departure.TIMED_OUT and verdict.rank == self.own:
            return error
        if named or not (is_independent and wait.stuck.peers):
            self._break(error, kind, verdict.blamed, cause)
        elif call.kind is SEND:
            self._lost_sequences[wait.sequence] = error
        return error

    # ---- Ending ----

    def give_up(self, error: MeshError, cause: str) -> None:
        """Breaks the group for a reason of this rank's own. `cause` completes a sentence about the rank."""
        self._break(error, _Departure.FAILED, [self.own], cause)

    def leave_early(self, cause: str) -> None:
        """Breaks a group that is about to be closed. A call that fails in between is not advised to shrink."""
        self._is_leaving = True
        self.give_up(MeshError(f"this rank {cause}"), cause)

    def move_on(self, failure: MeshError | None) -> None:
        """Breaks the view of steps(), which is about to ask for the next."""
        cause = f"gave up the step: {describe_exception(failure)}" if failure else "has turned to the next view"
        self._break(MeshError("the job is regrouping"), _Departure.FAILED, [self.own], cause, moves_on=not failure)

    def close(self, why: str = "this group has been closed") -> None:
        if not self.closed:
            self._announce(self._departure(_Departure.FINISHED, [self.own], "closed the group"))
            self.end(MeshError(why))

    def end(self, error: MeshError) -> None:
        """Closes the group without a word, where the rank's goodbye speaks for it, or it is no rank."""
        if not self.closed:
            self.error, self.closed = error, True

    def name(self, members: Sequence[int]) -> str:
        if len(members) != 1:
            return name_ranks(members)
        member, here = members[0], self.view.ranks_of(members)
        if here and here[0] != member:
            return f"rank {here[0]} of this group (rank {member} of the job; {self._describe(member)})"
        return f"rank {member} ({self._describe(member)})"

    def _break(
        self, error: MeshError, kind: pb.Departure.Kind, blamed: Sequence[int], cause: str, moves_on: bool = False
    ) -> None:
        departure = self._departure(kind, blamed, cause)
        departure.moves_on = moves_on
        if self.error is None:
            self._unannounced, self.error, self.was_broken = departure, error, True
        self._flush()

    def _flush(self) -> None:
        if departure := self._unannounced:
            self._announce(departure)
            self._unannounced = None

    def _departure(self, kind: pb.Departure.Kind, blamed: Sequence[int], cause: str) -> pb.Departure:
        completed = dict(itertools.islice(self.completed.copy().items(), MOST_SEQUENCES))
        return _Departure(rank=self.own, group=self.view.id, completed=completed, kind=kind, blamed=blamed, cause=cause)
