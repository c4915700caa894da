"""Lets a rank that has run out of data take part in the others' reductions, for Horovod's `join()`.

Such a rank cannot know the others' next reduction. It refuses it, which every rank hears in the opening round.
The others then describe the call and make it again. So a call pays nothing while all ranks have data.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from meshkit.collectives.allgather import share_metadata
from meshkit.collectives.opening import refuse_call
from meshkit.core.call import PREPARING, Call, Steps
from meshkit.errors import OutOfDataError, PayloadError
from meshkit.group import Group, communicator_of
from meshkit.process.no_compile import no_compile

_INQUIRY = "inquiry of a rank without data"


@no_compile
def all_reduce_with_stand_ins(
    group: Group, value: Any, op: str, tag: str, describe: Callable[[], Any], async_op: bool
) -> Any:
    """Does as `all_reduce_`. Ranks that are in `stand_in` are given `describe()`, and must then make the same call."""
    communicator = communicator_of(group)
    call = communicator.collective("all_reduce_", tag, None)
    all_reduce_ = communicator.backend_for(call, value).all_reduce_

    def steps(call: Call, value: Any, op: str) -> Steps[Any]:
        with contextlib.suppress(OutOfDataError):
            return (yield from all_reduce_(call, value, op))
        verb, tag = call.verb, call.tag
        yield from share_metadata(_as_next_call(call, _INQUIRY, ""), describe())
        call.complete()
        return (yield from all_reduce_(_as_next_call(call, verb, tag), value, op))

    return communicator.run_in_place(call, steps, value, op, async_op, group)


def stand_in(group: Group, note: Callable[[], Any]) -> list[Any]:
    """Meets the others' `all_reduce_with_stand_ins` or `stand_in`. Returns each rank's description or note."""
    communicator = communicator_of(group)
    call = communicator.collective("all_reduce_", "", None)

    def steps() -> Steps[list[Any]]:
        with contextlib.suppress(PayloadError):
            yield from refuse_call(call, OutOfDataError("it has run out of data"))
        return (yield from share_metadata(_as_next_call(call, _INQUIRY, ""), note()))

    return communicator.run(call, steps())


def _as_next_call(call: Call, verb: str, tag: str) -> Call:
    """Makes a complete call go on under the next number, ahead of the async calls that are queued behind it."""
    call.phase = PREPARING
    call.verb, call.tag = verb, tag
    call.reopen()
    return call
