"""`mesh_reduce` with a function. For CONCAT, the shards arrive straight in the joined result, so nothing is copied."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from meshkit.collectives.allgather import all_gather
from meshkit.collectives.opening import refuse_call
from meshkit.collectives.payloads import Incoming
from meshkit.core.call import Call, Steps
from meshkit.errors import ConfigError
from meshkit.process import interrupts
from meshkit.values import pytree, tensors
from meshkit.values.blocks import Placeholder, Spec, allocate
from meshkit.values.graphs import FunctionGuard
from meshkit.values.pytree import Parts
from meshkit.values.rows import CONCAT, concatenate, join


def gather_for(call: Call, data: Any, fn: Any) -> tuple[Steps[list[Any]], Callable[[list[Any]], Any]]:
    """Returns the steps that gather the values for `fn`, and the function that makes the result from them."""
    if fn is CONCAT:
        buffers = ConcatBuffers()
        return all_gather(call, data, "", buffers.assign_to_leaves), buffers.join
    if not callable(fn):
        message = f"fn must be a function of the list of values, or an operation such as SUM, not {fn!r:.100}"
        return refuse_call(call, ConfigError(message)), fn
    if _only_concatenates(fn, data):
        buffers = ConcatBuffers()
        finish = FunctionGuard(lambda values: buffers.joined_or(fn, values))
        return all_gather(call, data, "", buffers.assign_to_whole, finish.on_graph), finish
    finish = FunctionGuard(fn)
    return all_gather(call, data, on_graph=finish.on_graph), finish


def _only_concatenates(fn: Any, data: Any) -> bool:
    """Returns whether `fn` is NumPy's or torch's own concatenation, and would do nothing else to such data."""
    if fn is np.concatenate:  # it would also convert to native byte order, and repack records
        return type(data) is np.ndarray and data.dtype.isnative and data.dtype.names is None
    return tensors.is_tensor(data) and fn is sys.modules["torch"].cat


class ConcatBuffers:
    """Gives each shard a view of the joined result as its receive buffer, and later recognises those views.

    A shard that gets none arrives in memory of its own, and joining it then says what is wrong with it.
    """

    def __init__(self) -> None:
        # By the id of the first view: the joined array, and all its views.
        self._joined: dict[int, tuple[Any, list[Any]]] = {}

    def assign_to_leaves(self, payloads: list[Incoming]) -> None:
        """Assigns buffers to all arrays that CONCAT will join."""
        with interrupts.suppress(Exception):
            if any(payload.placeholders for payload in payloads):
                join({payload.sender: payload.open(skeleton=True) for payload in payloads}, "", self._assign)

    def assign_to_whole(self, payloads: list[Incoming]) -> None:
        """Assigns buffers if every rank's value is one array."""
        with interrupts.suppress(Exception):
            if {len(payload.placeholders) for payload in payloads} == {1}:
                self._assign({payload.sender: payload.open(skeleton=True) for payload in payloads}, "")

    def join(self, values: list[Any], otherwise: pytree.Visit = concatenate) -> Any:
        """Joins the values as CONCAT does. `otherwise` joins the arrays that did not arrive joined."""

        def join_arrays(parts: Parts, path: str) -> Any:
            whole = self._whole_of(list(parts.values()))
            return otherwise(parts, path) if whole is None else whole

        return join(dict(enumerate(values)), "", join_arrays)

    def joined_or(self, otherwise: Callable[[list[Any]], Any], shards: list[Any]) -> Any:
        """Returns the array in which the shards have arrived, or `otherwise(shards)` if there is none."""
        whole = self._whole_of(shards)
        return otherwise(shards) if whole is None else whole

    def _assign(self, parts: Parts, path: str) -> None:
        shards = list(parts.values())
        if not all(isinstance(shard, Placeholder) and shard.spec.shape for shard in shards):
            return
        kind, dtype, itemsize, (_, *row) = shards[0].spec
        if any(shard.spec != (kind, dtype, itemsize, (shard.spec.shape[0], *row)) for shard in shards):
            return
        bounds = [0, *itertools.accumulate(shard.spec.shape[0] for shard in shards)]
        whole = allocate(Spec(kind, dtype, itemsize, (bounds[-1], *row)))
        views = []
        for shard, (start, stop) in zip(shards, itertools.pairwise(bounds), strict=True):
            views.append(whole.origin[start:stop])
            shard.assign(views[-1], whole.array[start:stop])
        self._joined[id(views[0])] = (whole.origin, views)

    def _whole_of(self, shards: Sequence[Any]) -> Any | None:
        whole, views = self._joined.get(id(shards[0]), (None, []))
        return whole if list(map(id, views)) == list(map(id, shards)) else None
