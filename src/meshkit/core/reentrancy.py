"""Lets a signal handler make calls while the thread that it has interrupted is in a call itself.

The interrupted call cannot go on until the handler returns. If it is parked, which means that its thread was only
waiting, the worker finishes it. If it was in the middle of a step, it keeps its group's links, and a call that would
have to wait for those is refused. The calls that a thread is in form a chain, through `Call.outer`.
"""

from __future__ import annotations

import math
from _thread import get_ident
from typing import Protocol, cast

from meshkit.core.call import PREPARING, SEND, Call
from meshkit.core.threads import current
from meshkit.errors import MeshError


class _Queue(Protocol):
    """What is needed here of a `WorkQueue`. An interrupted call may be another group's."""

    def has_turn(self, call: Call) -> bool: ...
    def worker_has(self, call: Call) -> bool: ...
    def hand_over(self, call: Call) -> None: ...


def make_way(interrupted: Call | None, patience: float = math.inf) -> Call | None:
    """Has the workers finish the interrupted calls, for a handler that is about to wait.

    Returns a call that cannot be taken over, if there is one.
    """
    while interrupted:
        if interrupted.parked:
            _give_to_worker(interrupted, patience)
        elif _queue_of(interrupted).has_turn(interrupted):
            return interrupted
        interrupted = interrupted.outer
    return None


def keep_behind(interrupted: Call | None, call: Call) -> MeshError | None:
    """Keeps a handler's call from overtaking an interrupted one that has no number yet.

    Returns the error with which to refuse the call, if that is the only way.
    """
    queue = _queue_of(call)
    while interrupted:
        is_ahead = interrupted.phase is not PREPARING or interrupted.done or queue.worker_has(interrupted)
        if not is_ahead and _queue_of(interrupted) is queue and interrupted.backlog == call.backlog:
            if not interrupted.parked:
                return cannot_overtake(interrupted, call)
            _give_to_worker(interrupted, math.inf)
        interrupted = interrupted.outer
    return None


def check_order(call: Call) -> None:
    """Raises if an async call would overtake one that its thread is in."""
    if refusal := keep_behind(current.get(get_ident()), call):
        raise refusal


def cannot_overtake(interrupted: Call, call: Call) -> MeshError:
    return MeshError(
        f"a signal handler has interrupted {interrupted} while that was busy, and {call} cannot go ahead of it, so "
        "it has not been made. Have the handler set a flag, and make the call after it"
    )


def cannot_wait(interrupted: Call, call: Call) -> MeshError:
    return MeshError(
        f"a signal handler has interrupted {interrupted} while that was busy, so it cannot wait for {call}. "
        "That call has been made, and goes on once the handler returns: wait for it then"
    )


def _give_to_worker(parked: Call, patience: float) -> None:
    # On the worker a send would not wait for the collectives that it is behind, so that wait is finished here.
    if parked.gate and parked.kind is SEND and not parked.gate.queued.latch.wait(patience):
        return
    _queue_of(parked).hand_over(parked)


def _queue_of(call: Call) -> _Queue:
    return cast(_Queue, call.scope.turns)
