"""A call: everything about one use of a verb, from the script's line to its outcome.

A verb's logic is a generator, its *steps*. It moves what it can without blocking, and yields what it waits for.
So a call that is waiting can be taken up by any thread, and one thread can drive many. Nothing that belongs to a
thread, such as `np.errstate` or a CUDA device guard, may therefore span a `yield`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import math
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from meshkit.process import stacks
from meshkit.process.interrupts import Handling
from meshkit.text import describe_call
from meshkit.transport.link import Waitable

if TYPE_CHECKING:
    from meshkit.algorithms.tuning import Tuning
    from meshkit.collectives.rounds import Rounds
    from meshkit.core.future import CallFuture, Latch
    from meshkit.core.topology import Topology
    from meshkit.core.work_queue import WorkQueue
    from meshkit.settings import Settings
    from meshkit.transport.channel import Channel
    from meshkit.v1 import master_pb2 as pb

T = TypeVar("T")

# To yield nothing to wait for is to offer the rest of the call to the group's worker.
Steps = Generator[Sequence[Waitable], None, T]
Context = Callable[[], contextlib.AbstractContextManager[Any]]


class CallKind(enum.Enum):
    COLLECTIVE = enum.auto()
    SEND = enum.auto()
    RECEIVE = enum.auto()
    # An adapter's function. It takes its place among the collectives, and makes calls of its own.
    TASK = enum.auto()
    VIEW_CHANGE = enum.auto()

    __hash__ = object.__hash__  # an enum's own is Python code


class Phase(enum.Enum):
    # It has no number, and no peer knows of it.
    PREPARING = enum.auto()
    OPEN = enum.auto()
    # It has moved all that its peers expect of it. What remains is this rank's own affair.
    COMPLETE = enum.auto()


# Looking a member up in its enum takes as long as a small function does.
PREPARING, OPEN, COMPLETE = Phase
COLLECTIVE, SEND, RECEIVE, TASK, VIEW_CHANGE = CallKind

_INSIDE = Handling.INSIDE

# In place of a sequence, for a receive that takes a message from any of several.
ANY_SOURCE = 0


def no_steps() -> Steps[None]:
    yield from ()


NO_STEPS = no_steps()


@dataclasses.dataclass(frozen=True, slots=True)
class Scope:
    """What the calls on one channel of a group share."""

    queue: WorkQueue
    topology: Topology
    tuning: Tuning
    settings: Settings
    channel: Channel
    rounds: Rounds
    # More than a frame of the opening round can take.
    largest_frame: int
    # Hears the others' offers, in a call in which this rank made none.
    on_proposals: Callable[[Call, Sequence[Any]], None]


class Call:
    """What a prompt call touches is set in `__init__`. The rest has defaults here, which cost it nothing."""

    # What the steps last yielded.
    blocked_on: Sequence[Waitable] = ()
    timeout = deadline = math.inf
    site: stacks.Site | None = None
    # A message's other end: one rank, or for a receive from any source, those that may still send.
    peers: Sequence[int] = ()
    # Whether it can time out without harm, as a receive can; and whether the script may be using that to poll.
    may_expire = polls = False
    # Its timeout counts only from when it is awaited.
    timed_from_wait = False
    # Is told the size of whatever moves in pieces.
    meter: Callable[[int], None] | None = None

    # Whether a signal handler makes it, or could have made it.
    handling = Handling.NO_HANDLER
    # What becomes of the tensors that arrive and required grad, if not what is usual for the verb.
    on_graph: Callable[[Any, bool], Any] | None = None

    # Its caller's thread is waiting in it, and touches nothing.
    parked = False
    # While that is for earlier collectives: the empty task that stands in line for it.
    gate: Call | None = None
    # What the worker must enter to act as the caller's thread would, and how that thread gets it.
    context: Context = contextlib.nullcontext
    capture_context: Callable[[], Context] | None = None
    # An async call on CUDA tensors: its side streams, by GPU; and whether it may begin while others are in flight.
    streams: Mapping[int, Any] | None = None
    may_overlap = False
    # Its work has been launched on a GPU, and it needs no more of the links on which calls open.
    in_flight = False
    # The worker has put it into a backlog; and is now inside its steps or its future's callbacks.
    admitted = on_stack = False
    # A thread waits for it, or has.
    awaited = True
    # Its future has gone to torch's C++, where a thread may wait for it unseen.
    exported = False
    # A receive whose source has finished without sending. That is a failure only to one who waits for it.
    unanswered = False
    # What a change of view under steps() asks for.
    regrouping: pb.Regrouping | None = None
    latch: Latch
    future: CallFuture[Any] | None = None

    def __init__(self, scope: Scope, sequence: int, verb: str, tag: Any, kind: CallKind = COLLECTIVE) -> None:
        self.scope = scope
        self.topology = scope.topology
        self.sequence = sequence
        self.verb = verb
        self.tag = tag
        self.kind = kind
        self.phase = PREPARING
        self.number = 0
        # Whether its peers still expect an opening round of it.
        self.can_refuse = True
        # Its steps. If its tag or its timeout is wrong, they are those that fail for that.
        self.steps: Steps[Any] = NO_STEPS
        # Since when they have made no progress.
        self.since: float | None = None
        # Whether its caller's own thread drives it; and the call that this thread was in, as under a signal handler.
        self.inline = True
        self.outer: Call | None = None
        self.thread = 0
        self.done = False
        self.result: Any = None
        self.error: BaseException | None = None

    def __str__(self) -> str:
        return describe_call(self.verb, self.tag)

    @property
    def backlog(self) -> Hashable:
        """Calls with the same backlog must be made in order."""
        if self.kind is RECEIVE:
            return self.sequence, self.tag
        return self.sequence if self.kind is SEND else COLLECTIVE

    @property
    def may_cross(self) -> bool:
        """Whether it is a signal handler's call without a tag, and so could pair with a call of the script's loop."""
        return self.handling is _INSIDE and not self.tag

    def where(self) -> str:
        """The script's line. Until the call leaves its caller's thread, that thread's stack has it."""
        self.site = self.site or stacks.call_site()
        return str(self.site)

    def restart_clock(self, now: float) -> None:
        if self.timed_from_wait and not (self.awaited or self.exported):
            self.deadline = now + self.timeout

    def reopen(self) -> None:
        """Says that all ranks are to go through the opening round again, in which a failure can thus still be told."""
        self.can_refuse = True

    def complete(self) -> None:
        """Says that the call is over for the links on every rank, so that nothing raised later breaks the group."""
        self.scope.queue.complete(self)
