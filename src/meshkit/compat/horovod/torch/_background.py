"""The collectives that return a handle, with `poll` and `synchronize`. An input must not change until then."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from torch import Tensor

from meshkit import Group, internal
from meshkit.compat.horovod._arguments import Average, ReduceOp, reduction_of, tag_of
from meshkit.compat.horovod._basics import job, size
from meshkit.compat.horovod.torch import _verbs

Tensors = Sequence[Tensor]

_only = operator.itemgetter(0)


class Handle:
    """A call under way, and what then remains to do on the caller's thread."""

    def __init__(self, future: Future[Any], finish: Callable[[Any], Any] = lambda result: result) -> None:
        self._future, self._finish = future, finish
        self._finished: list[Any] = []

    def is_done(self) -> bool:
        return self._future.done()

    def result(self) -> Any:
        if not self._finished:  # finishing twice would scale twice
            self._finished.append(self._finish(self._future.result()))
        return self._finished[0]

    def then(self, finish: Callable[[Any], Any]) -> Handle:
        return Handle(self._future, lambda result: finish(self._finish(result)))


def poll(handle: Handle) -> bool:
    """Whether `synchronize` would return without waiting."""
    return handle.is_done()


def synchronize(handle: Handle) -> Any:
    """Waits for the call, and returns its result or raises its error."""
    return handle.result()


def _start(inputs: Tensors, call: Callable[[Group], Any]) -> Handle:
    group = job().group
    return Handle(internal.start(group, lambda: call(group), tensors=inputs))


def grouped_allreduce_async_(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """Starts `grouped_allreduce_`."""
    reduction = reduction_of(average, op, prescale_factor, postscale_factor)
    results, buffers, ranks = list(tensors), _verbs.detached(tensors), size()

    def finish(_: object) -> list[Tensor]:
        _verbs.after_reducing(buffers, reduction, ranks)
        return results

    operation = _verbs.before_reducing(buffers, reduction)
    return Handle(job().group.all_reduce_(buffers, op=operation, tag=tag_of(name), async_op=True), finish)


def grouped_allreduce_async(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """Starts `grouped_allreduce`."""
    return grouped_allreduce_async_(_verbs.copies(tensors), average, name, op, prescale_factor, postscale_factor)


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """Starts `allreduce_`."""
    return grouped_allreduce_async_([tensor], average, name, op, prescale_factor, postscale_factor).then(_only)


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """Starts `allreduce`."""
    return grouped_allreduce_async([tensor], average, name, op, prescale_factor, postscale_factor).then(_only)


def broadcast_async_(tensor: Tensor, root_rank: int, name: str | None = None) -> Handle:
    """Starts `broadcast_`."""
    future = job().group.broadcast_(_verbs.detached([tensor]), root=root_rank, tag=tag_of(name), async_op=True)
    return Handle(future, lambda _: tensor)


def broadcast_async(tensor: Tensor, root_rank: int, name: str | None = None) -> Handle:
    """Starts `broadcast`."""
    return broadcast_async_(_verbs.copies([tensor])[0], root_rank, name)


def grouped_allgather_async(tensors: Tensors, name: str | None = None) -> Handle:
    """Starts `grouped_allgather`."""
    inputs = _verbs.detached(tensors)
    return _start(inputs, lambda group: [whole for whole, _ in _verbs.gather(group, inputs, tag_of(name))])


def allgather_async(tensor: Tensor, name: str | None = None) -> Handle:
    """Starts `allgather`."""
    return grouped_allgather_async([tensor], name).then(_only)


def alltoall_async(tensor: Tensor, splits: _verbs.Splits = None, name: str | None = None) -> Handle:
    """Starts `alltoall`. The result is always the pair of the tensor and the number of rows from each rank."""
    [rows] = _verbs.detached([tensor])
    handle = _start([rows], lambda group: _verbs.exchange(group, rows, splits, tag_of(name)))
    return handle.then(lambda joined: (joined[0], _verbs.like_splits(joined[1], splits)))


def grouped_reducescatter_async(
    tensors: Tensors,
    name: str | None = None,
    op: ReduceOp = Average,
    *,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """Starts `grouped_reducescatter`."""
    reduction, inputs = reduction_of(None, op, prescale_factor, postscale_factor), _verbs.detached(tensors)
    return _start(inputs, lambda group: _verbs.reduce_scatter(group, inputs, reduction, tag_of(name)))


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: ReduceOp = Average,
    *,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """Starts `reducescatter`."""
    return grouped_reducescatter_async(
        [tensor], name, op, prescale_factor=prescale_factor, postscale_factor=postscale_factor
    ).then(_only)
