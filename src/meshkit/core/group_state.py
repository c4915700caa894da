"""The state of one group on one rank, as a machine without I/O.

    usable --- a failure in an open call, an interrupt, an abort, shrink() ---> broken
       |                                                                          |
       +--- close(), leaving the job, being dropped, a fork ---> closed <---------+

The rules:

1. A call is numbered as it opens. All parties number the calls of a sequence alike.
2. Before a collective opens, its failure is told to the peers in the opening round. The group stays usable.
3. While a call is open, any failure breaks the group, whatever its class. A verb that has found something on
   which all ranks agree, such as a mismatch of shapes, therefore completes the call before it raises.
4. Once a call is complete, its failures concern this rank alone. But ranks that have found themselves in different
   calls break the group themselves, since no later call could be trusted.
5. An interrupt, which is an exception from a signal handler, cannot wait for the opening round. So before a call is
   complete it breaks the group too.
6. An abort ends a wait, and breaks the group. Its reason is a `Departure`: the news that a rank will make no more
   calls, and why. But a receive that times out has taken nothing, and fails alone, as does a message whose other
   end has finished.
7. The first cause stands. A group that breaks announces this rank's own departure once. That passes on the blame and
   the cause that it was given, so all ranks blame the same one. It also lists the calls that this rank had completed,
   so that those can still complete on its peers.
8. A broken group refuses every call but a change of view, and a closed group refuses that too.
9. A collective that the ranks give to NCCL moves on to a sequence of its own, in which it stays open until its
   closing round. So later collectives can open meanwhile, and each sequence still completes in order.

Only the thread that has the group's turn opens and completes calls. Any thread may break or close the group.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshkit.core.call import ANY_SOURCE, COMPLETE, OPEN, RECEIVE, SEND, VIEW_CHANGE, Call, TimeoutMode
from meshkit.core.instrumentation import Timeline
from meshkit.core.view import View, derive_id
from meshkit.errors import MeshError, MeshTimeoutError, MismatchError, PeerLostError
from meshkit.protocol import MOST_SEQUENCES
from meshkit.text import describe_exception, name_ranks, printable, printable_lines
from meshkit.transport.link import LinkPath
from meshkit.v1 import master_pb2 as pb

_Departure = pb.Departure
# Every other kind of departure raises PeerLostError.
_ERRORS: dict[int, type[MeshError]] = {_Departure.TIMED_OUT: MeshTimeoutError, _Departure.DEADLOCKED: MismatchError}
# The causes of these kinds are whole sentences. The others' complete a sentence about the blamed rank.
NAMES_ITS_RANKS = (_Departure.TIMED_OUT, _Departure.DEADLOCKED, _Departure.DISCONNECTED)
_all_calls = itertools.count(1)


class Wait(NamedTuple):
    """A call that makes no progress, as the watchdog is told of it. Ranks here are members' ids."""

    group: GroupState
    # The call that an abort ends, and the one that is stuck. They differ where the first is queued behind the second.
    call: Call
    stuck: Call
    sequence: int
    number: int
    since: float
    # Whom it waits for most directly, by what path, and whether it waits to send.
    peer: int
    path: LinkPath
    sending: bool = False
    # Its deadline has passed.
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
    """Whether a group is usable, broken or closed on this rank, and how far each of its sequences has come."""

    def __init__(
        self,
        view: View,
        own: int,
        describe: Callable[[int], str] = str,
        announce: Callable[[pb.Departure], None] = lambda departure: None,
        advise: Callable[[], str] = str,
    ) -> None:
        """`own` is this rank's id. `describe` gives a member's host and process, and `advise` a hint for a loss."""
        self.view = view
        self.own = own
        self._describe = describe
        self._announce = announce
        self._advise = advise
        # The sequence of the collectives, and that of those which have moved on to NCCL.
        self.collectives = derive_id(view.id, "collectives")
        self.launches = derive_id(view.id, "launches")
        # By sequence: the number of the last call that is complete, and of the last that was opened.
        self.completed: dict[int, int] = {}
        self.opened: dict[int, int] = {}
        # The last call that was opened: its number among all groups' calls, its verb and its tag.
        self.last_call = (0, "", "")
        # The seconds for which the script has waited in its calls.
        self.waited = 0.0
        # It is there only during `meshkit trace`.
        self.timeline: Timeline | None = None
        # The waits that are to end, each with its reason. The client adds to it, and the driver applies them.
        self.aborts: collections.deque[tuple[Wait, pb.Departure]] = collections.deque()
        # Why the group is broken or closed. It is None while the group is usable.
        self.error: MeshError | None = None
        self.was_broken = False
        self.closed = False
        self._is_leaving = False
        self._unannounced: pb.Departure | None = None
        # With this a message concerns only its two ends, as on Gloo, and a lost peer fails only the messages with it.
        self.independent_messages = False
        # The sequences of sends whose receiver is gone, in a group that is still usable.
        self._lost_sequences: dict[int, MeshError] = {}

    def messages(self, source: int, target: int) -> int:
        """Returns the sequence of the messages from one rank of the group to another."""
        return self.collectives ^ (1 + source * len(self.view.members) + target)

    def entered(self) -> dict[int, int]:
        """Returns, by sequence, the number of the last call that this rank has entered."""
        return {**self.completed, **self.opened}

    def refusal(self, call: Call | None = None) -> MeshError | None:
        """Returns the error for a call that cannot be made or cannot go on, or None if it can."""
        if self.closed:
            assert self.error is not None
            return MeshError(str(self.error), self.error.ranks)
        if self.error is None or (call and call.kind is VIEW_CHANGE):
            lost = self._lost_sequences.get(call.sequence) if call else None
            return lost.reworded(str(lost)) if lost else None
        message = f"this group is broken, and must be replaced by shrink() or by joining anew. The cause: {self.error}"
        return self.error.reworded(str(self.error) if self._is_leaving else message)

    def name(self, members: Sequence[int]) -> str:
        """Returns the words for some members in a message. A single one is given with its host and process."""
        if len(members) != 1:
            return name_ranks(members)
        member, ranks = members[0], self.view.ranks_of(members)
        if ranks and ranks[0] != member:
            return f"rank {ranks[0]} of this group (rank {member} of the job; {self._describe(member)})"
        return f"rank {member} ({self._describe(member)})"

    # ---- A call's phases ----

    def open(self, call: Call) -> None:
        call.phase = OPEN
        self.last_call = (next(_all_calls), call.verb, call.tag)
        if call.kind is not RECEIVE:  # messages are counted as they come off the link, whichever receive they are for
            call.number = self.opened[call.sequence] = self.completed.get(call.sequence, 0) + 1
        if self.timeline:
            self.timeline.open(call)

    def move_to_launches(self, call: Call) -> None:
        """Moves an open collective on to the sequence of those that run on NCCL."""
        self.completed[call.sequence] = call.number
        call.sequence = launches = self.launches
        call.number = self.opened[launches] = self.opened.get(launches, 0) + 1

    def complete(self, call: Call) -> None:
        if call.number:
            self.completed[call.sequence] = call.number
        if self.timeline and call.phase is OPEN:  # what reads messages off a link never opens
            self.timeline.complete(call)
        call.phase = COMPLETE

    # ---- A call's failures ----

    def fail(self, call: Call, error: BaseException) -> None:
        """Records that the call's own steps have raised."""
        if call.phase is OPEN:
            cause = f"gave up in {call}: {describe_exception(error)}"
            self.give_up(error if isinstance(error, MeshError) else MeshError(f"this rank {cause}"), cause)

    def interrupt(self, call: Call, error: BaseException) -> None:
        """Records that an exception from outside the steps has ended the call."""
        if call.phase is not COMPLETE:
            cause = f"was interrupted in {call} by {describe_exception(error)}"
            self.give_up(MeshError(f"this rank {cause}"), cause)
        self._flush()  # the interrupt may have come between a break and its announcement

    def abort(self, wait: Wait, reason: pb.Departure) -> MeshError | None:
        """Applies an abort. Returns the error that ends the waiting call, or None if the call goes on."""
        call, kind, cause = wait.call, reason.kind, reason.cause
        has_finished = kind == _Departure.FINISHED
        if has_finished and call.sequence == ANY_SOURCE and wait.stuck.kind is RECEIVE:  # another source may yet send
            call.peers = [rank for rank in call.peers if self.view.members[rank] != reason.rank]
            return None
        if has_finished:
            what = "message" if wait.stuck.peers else "call"
            cause += f" after {what} {reason.completed.get(wait.sequence, 0)}, and this is {what} {wait.number}"
            kind = _Departure.FAILED
        error = self._error_for(call, kind, reason.blamed, cause)
        if isinstance(error, PeerLostError):
            error.peer_has_finished = has_finished

        is_own_timeout = wait.overdue and kind == _Departure.TIMED_OUT and reason.rank == self.own
        if is_own_timeout and call.timeout_mode is not TimeoutMode.BREAKS_GROUP:
            return error
        fails_alone = wait.stuck.peers and (has_finished or self.independent_messages) and kind not in NAMES_ITS_RANKS
        if not fails_alone:
            self._break(error, kind, reason.blamed, cause)
        elif call.kind is SEND:
            self._lost_sequences[wait.sequence] = error
        return error

    def _error_for(self, call: Call, kind: pb.Departure.Kind, blamed: Sequence[int], cause: str) -> MeshError:
        text = printable_lines(cause) if kind in NAMES_ITS_RANKS else f"{self.name(blamed)} {printable(cause, 2000)}"
        if kind not in _ERRORS:
            text += self._advise()
        return _ERRORS.get(kind, PeerLostError)(f"{call} cannot complete: {text}", self.view.ranks_of(blamed))

    # ---- Breaking and closing ----

    def give_up(self, error: MeshError, cause: str) -> None:
        """Breaks the group for a reason of this rank's own. `cause` completes a sentence about the rank."""
        self._break(error, _Departure.FAILED, [self.own], cause)

    def leave_early(self, cause: str) -> None:
        """Breaks a group that is about to be closed. A call that fails in between is not advised to shrink."""
        self._is_leaving = True
        self.give_up(MeshError(f"this rank {cause}"), cause)

    def move_on(self, failure: MeshError | None) -> None:
        """Breaks the view of `steps()`, which is about to ask for the next."""
        cause = f"gave up the step: {describe_exception(failure)}" if failure else "has turned to the next view"
        self._break(MeshError("the job is regrouping"), _Departure.FAILED, [self.own], cause, moves_on=not failure)

    def close(self, why: str = "this group has been closed", cause: str = "closed the group") -> None:
        """Closes the group, and announces that this rank has finished with it. The peers read `cause`."""
        if not self.closed:
            self._announce(self._departure(_Departure.FINISHED, [self.own], cause))
            self.end(MeshError(why))

    def end(self, error: MeshError) -> None:
        """Closes the group without an announcement: the rank's goodbye speaks for it, or this is a forked child."""
        if not self.closed:
            self.error = error
            self.closed = True

    def _break(
        self, error: MeshError, kind: pb.Departure.Kind, blamed: Sequence[int], cause: str, moves_on: bool = False
    ) -> None:
        departure = self._departure(kind, blamed, cause)
        departure.moves_on = moves_on
        if self.error is None:
            # No function is called between these, so no signal handler and no other thread comes in between.
            self._unannounced = departure
            self.error = error
            self.was_broken = True
        self._flush()

    def _flush(self) -> None:
        if departure := self._unannounced:
            self._announce(departure)
            self._unannounced = None

    def _departure(self, kind: pb.Departure.Kind, blamed: Sequence[int], cause: str) -> pb.Departure:
        completed = dict(itertools.islice(self.completed.copy().items(), MOST_SEQUENCES))
        return _Departure(rank=self.own, group=self.view.id, completed=completed, kind=kind, blamed=blamed, cause=cause)
