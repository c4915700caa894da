"""TensorFlow's forms of the calls that move no tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from meshkit.compat.horovod import _basics, _join
from meshkit.compat.horovod._job import job
from meshkit.compat.horovod.common.exceptions import UnsupportedError, UsageError
from meshkit.compat.horovod.common.process_sets import ProcessSet, global_process_set
from meshkit.compat.horovod.tensorflow._bridge import NO_SESSIONS, on_arrays, untraced

T = TypeVar("T")


def _when_run(function: Callable[[], int]) -> Any:
    """Returns a scalar tensor for which a graph calls `function` each time it runs."""
    return tf.ensure_shape(on_arrays(lambda: [function()], [], [tf.int32])[0], [])


def _ranks_of(process_set_id: int) -> tuple[int, ...]:
    for ranks, (number, _) in job().process_sets.items():
        if number == process_set_id:
            return ranks
    raise UsageError(f"no process set has the id {process_set_id!r:.100}. Give it to hvd.add_process_set() first")


@untraced
def join() -> Any:
    """Gives zeros to the other ranks' reductions until they have called it too. Returns the last rank to do so."""
    return _when_run(lambda: _join.join(np.zeros))


@untraced
def rank_op(name: str | None = None) -> Any:
    """Returns `rank` as a tensor, which a graph computes each time it runs."""
    return _when_run(_basics.rank)


@untraced
def local_rank_op(name: str | None = None) -> Any:
    """Returns `local_rank` as a tensor, which a graph computes each time it runs."""
    return _when_run(_basics.local_rank)


@untraced
def local_size_op(name: str | None = None) -> Any:
    """Returns `local_size` as a tensor, which a graph computes each time it runs."""
    return _when_run(_basics.local_size)


@untraced
def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """Returns a process set's `size` as a tensor, which a graph computes each time it runs."""
    return _when_run(lambda: len(_ranks_of(process_set_id)))


@untraced
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """Returns a process set's `included` as a tensor of 1 or 0, which a graph computes each time it runs."""
    return _when_run(lambda: _basics.rank() in _ranks_of(process_set_id))


@untraced
def broadcast_object(
    obj: T,
    root_rank: int = 0,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Returns a copy of the root's object."""
    if session is not None:
        raise UnsupportedError(NO_SESSIONS)
    return _basics.broadcast_object(obj, root_rank, name, process_set)


@untraced
def allgather_object(
    obj: Any, session: object = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Returns every rank's object, in rank order."""
    if session is not None:
        raise UnsupportedError(NO_SESSIONS)
    return _basics.allgather_object(obj, name, process_set)
