"""A call: one use of a verb on one rank, from the script's line to its result or error.

The rules:

1. A verb's logic is a generator, its *steps*. The steps move what they can without blocking, and yield what they
   wait for. So any thread can take up a call that is waiting, and one thread can drive many calls.
2. Nothing that belongs to a thread, such as `np.errstate` or a CUDA device guard, may span a `yield`.
3. Steps use the links only between `try_open()` and `complete()`. These move the call through its three phases, and
   the phase alone decides what a failure does to the group. `group_state.py` has the rules for that.
4. Calls that are numbered together form a *sequence*: a group's collectives, or one rank's sends to another.
5. Steps know their group through `call.scope`. They do not know which thread drives them, or what else is queued.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import math
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from meshkit.core.scope import Scope
from meshkit.core.waiting import Latch
from meshkit.process import stacks
from meshkit.process.interrupts import Handling
from meshkit.text import describe_call
from meshkit.transport.link import Waitable
from meshkit.v1 import master_pb2 as pb

T = TypeVar("T")

# Steps that yield an empty sequence wait for nothing. They offer the rest of the call to the group's worker.
Steps = Generator[Sequence[Waitable], None, T]
Context = Callable[[], contextlib.AbstractContextManager[Any]]


class CallKind(enum.Enum):
    COLLECTIVE = enum.auto()
    SEND = enum.auto()
    RECEIVE = enum.auto()
    # An adapter's function. It is queued among the collectives, and makes calls of its own.
    TASK = enum.auto()
    # The agreement on a group's next members, for `shrink()` and `steps()`.
    VIEW_CHANGE = enum.auto()

    __hash__ = object.__hash__  # an enum's own is Python code, and slow


class Phase(enum.Enum):
    """How far a call has come."""

    # It has no number, and no peer knows of it.
    PREPARING = enum.auto()
    # It has a number, and its peers depend on it.
    OPEN = enum.auto()
    # It has moved all that its peers expect of it. What remains concerns this rank alone.
    COMPLETE = enum.auto()


class TimeoutMode(enum.Enum):
    """What a call's deadline means. All but the first are for a receive, which can time out without harm."""

    BREAKS_GROUP = enum.auto()
    FAILS_ALONE = enum.auto()
    # It fails alone, and the script may be using that to poll. Such a wait is no part of a deadlock.
    POLLS = enum.auto()
    # It fails alone, and its time counts only from when somebody waits for it.
    FROM_FIRST_WAIT = enum.auto()


# Looking a member up in its enum takes as long as a small function does.
PREPARING, OPEN, COMPLETE = Phase
COLLECTIVE, SEND, RECEIVE, TASK, VIEW_CHANGE = CallKind
_INSIDE = Handling.INSIDE

# The sequence of a receive that takes a message from any of several sources.
ANY_SOURCE = 0


def no_steps() -> Steps[None]:
    yield from ()


# Marks a call that has not been given its steps yet.
NO_STEPS = no_steps()


class PendingResult(Protocol):
    """What the worker needs of an async call's Future."""

    def resolve(self) -> None: ...
    def has_callbacks(self) -> bool: ...


@dataclasses.dataclass(slots=True)
class Queued:
    """The further state of a call that has been handed to the group's worker."""

    # Set once the call is done.
    latch: Latch = dataclasses.field(default_factory=Latch)
    # An async call has one, until it is resolved.
    future: PendingResult | None = None
    # The worker has put the call into a backlog.
    admitted: bool = False
    # The worker is inside the call's steps, or inside its future's callbacks.
    on_stack: bool = False
    # A thread waits for the call, or has waited.
    awaited: bool = True
    # Its future has gone to torch's C++, where a thread may wait for it unseen.
    exported: bool = False


# Stands in for a call that its caller's thread drives. Nothing writes to it.
NOT_QUEUED = Queued()


class GpuState(NamedTuple):
    """The further state of a call in a process that uses CUDA."""

    # What the worker must enter to queue kernels as the caller's thread would, and how that thread captures it.
    context: Context = contextlib.nullcontext
    capture_context: Callable[[], Context] | None = None
    # An async call's side streams, by GPU.
    streams: Mapping[int, Any] | None = None
    # It may begin while earlier calls are in flight.
    may_overlap: bool = False
    # Its kernels have been launched, and it needs no more of the links on which calls open.
    in_flight: bool = False


class Call:
    """One use of a verb.

    Making a call is on the hot path. So `__init__` sets only what every prompt call touches, and the other fields have
    their defaults in the class.
    """

    # What the steps last yielded.
    blocked_on: Sequence[Waitable] = ()
    # The seconds allowed, and when they end on the monotonic clock.
    timeout = math.inf
    deadline = math.inf
    timeout_mode = TimeoutMode.BREAKS_GROUP
    # The script's line. It is looked up only when needed.
    site: stacks.Site | None = None
    # The other end of a message: one rank, or for a receive from any source, those that may still send.
    peers: Sequence[int] = ()
    # Whether a signal handler is making the call, or could have made it.
    handling = Handling.NO_HANDLER
    # The caller's thread is waiting in the call, and touches nothing. A signal handler may then give it to the worker.
    parked = False
    # While the caller waits for earlier async collectives: the empty task that is queued behind them.
    gate: Call | None = None
    # With the setting `progress`, it is told the size of each piece that moves.
    meter: Callable[[int], None] | None = None
    queued = NOT_QUEUED
    gpu = GpuState()

    def __init__(self, scope: Scope, sequence: int, verb: str, tag: Any, kind: CallKind = COLLECTIVE) -> None:
        self.scope = scope
        self.topology = scope.topology
        self.verb = verb
        self.tag = tag
        self.kind = kind
        self.sequence = sequence
        # Its number in the sequence, counted from 1 as it opens.
        self.number = 0
        self.phase = PREPARING
        # Whether its peers still expect an opening round of it, in which it could tell them of a failure.
        self.can_refuse = True
        self.steps: Steps[Any] = NO_STEPS
        # Since when the steps have made no progress.
        self.since: float | None = None
        # The caller's thread, and whether that thread drives the call itself.
        self.thread = 0
        self.inline = True
        # The call that the thread was already in, as it is under a signal handler.
        self.outer: Call | None = None
        self.done = False
        self.result: Any = None
        self.error: BaseException | None = None

    def __str__(self) -> str:
        return describe_call(self.verb, self.tag)

    # ---- For the steps. `scope.turns` is the group's `WorkQueue`. ----

    def try_open(self) -> bool:
        """Gives the call its number and the group's links. If they are taken, the steps must `yield ()` and retry."""
        return self.scope.turns.begin(self)

    def reopen(self) -> None:
        """Records that all ranks will go through the opening round again, so a failure can still be told there."""
        self.can_refuse = True

    def complete(self) -> None:
        """Records that this rank has sent and received all of the call, so nothing raised later breaks the group."""
        self.scope.turns.complete(self)

    def where(self) -> str:
        """Returns the script's line. The first use must be on the caller's thread, whose stack has that line."""
        self.site = self.site or stacks.call_site()
        return str(self.site)

    @property
    def is_untagged_in_handler(self) -> bool:
        """Whether this is a signal handler's call without a tag, which could pair with a call of the script's loop."""
        return self.handling is _INSIDE and not self.tag

    # ---- For the queue ----

    @property
    def backlog(self) -> Hashable:
        """The key of the worker's backlog for this call. Calls with the same key must be made in order."""
        if self.kind is RECEIVE:
            return self.sequence, self.tag
        return self.sequence if self.kind is SEND else COLLECTIVE

    @property
    def polls(self) -> bool:
        return self.timeout_mode is TimeoutMode.POLLS

    def restart_clock(self, now: float) -> None:
        """Moves the deadline of a call whose time has not begun to count."""
        if self.timeout_mode is TimeoutMode.FROM_FIRST_WAIT and not (self.queued.awaited or self.queued.exported):
            self.deadline = now + self.timeout


class ViewChange(Call):
    """The call that asks the master for a group's next view. Under `steps()`, `regrouping` says what it asks for."""

    def __init__(self, scope: Scope, sequence: int, verb: str, tag: str, regrouping: pb.Regrouping | None) -> None:
        super().__init__(scope, sequence, verb, tag, VIEW_CHANGE)
        self.regrouping = regrouping
