"""`hvd.join()`: a rank that has run out of data adds nothing to the others' reductions, until all have run out."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import meshkit
from meshkit import Group, internal
from meshkit.compat.horovod._collective import keyed
from meshkit.compat.horovod._job import job
from meshkit.compat.horovod.common.exceptions import HorovodErrors, MismatchError

# Takes what `Collective.describe` returns.
Zeros = Callable[..., Any]
# Seconds by which another group's worker may be later in seeing a failure.
_LAG = 1.0


def join(zeros: Zeros) -> int:
    """Stands in for this rank in all its groups' reductions, until all ranks do. Returns the last rank to call it.

    If a reduction fails, this raises its error once the others have called it too, or have left.
    """
    stand_in = functools.partial(_stand_in, zeros=zeros, since=time.monotonic())
    with HorovodErrors():
        # The next reduction may come on any of this rank's groups.
        tasks = {each: internal.start(each.group, functools.partial(stand_in, each.group)) for each in job().subgroups}
        try:
            last = stand_in(job().group)
        except meshkit.PeerLostError:
            # The others may have left because a reduction on another group failed, and then that is the news.
            for task in tasks.values():
                error = task.exception() if internal.wait(task, _LAG) else None
                if error and not isinstance(error, meshkit.PeerLostError):
                    raise error from None
            raise
        for membership, task in tasks.items():
            try:
                task.result()
            except meshkit.PeerLostError as error:
                if not error.peer_has_finished:
                    raise
                # Every rank has just been heard from. So one has freed an optimizer that is still garbage here.
                job().subgroups.discard(membership)
    return last


def _stand_in(group: Group, zeros: Zeros, since: float) -> int:
    """Answers one group's reductions with neutral values, until all its ranks do. Returns the last one to come."""
    while True:
        try:
            notes = internal.stand_in(group, lambda: time.monotonic() - since)
        except meshkit.MismatchError as error:
            cause = "this rank is in hvd.join(), which takes part only in allreduce, and only of dense tensors"
            raise MismatchError(f"{cause}, but {error}", error.ranks) from None
        # A rank that stands in says how long it has waited, and any other describes its reduction.
        call = next((note for note in notes if not isinstance(note, float)), None)
        if call is None:
            return notes.index(min(notes))  # waits can be compared between hosts, and times of day cannot
        tag, op, keys, arrays = call
        try:
            buffers = keyed(keys, [_neutral(zeros(*array), op) for array in arrays])
        except Exception as error:  # such as a lack of memory. The others are in the call already
            internal.abort(group, error)
            raise
        group.all_reduce_(buffers, op=op, tag=tag)


def _neutral(zeros: Any, op: str) -> Any:
    """Fills an array or tensor of zeros with the number that the operation ignores, and returns it."""
    if op == "prod":
        zeros[...] = 1
    elif op in ("min", "max"):
        dtype = str(zeros.dtype).removeprefix("torch.")
        lowest, highest = -math.inf, math.inf
        if dtype == "bool":
            lowest, highest = False, True
        elif dtype.startswith(("int", "uint")):
            lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        zeros[...] = highest if op == "min" else lowest
    return zeros
