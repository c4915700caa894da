"""Gathering for CONCAT. Shards arrive straight in the joined result, so joining copies nothing."""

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


class ConcatBuffers:
    """Gives each shard a view of the joined result to arrive in, and later recognises those views."""

    def __init__(self) -> None:
        self._planned: dict[int, tuple[Any, list[Any]]] = {}  # by id of the first view

    def place_leaves(self, payloads: list[Incoming]) -> None:
        # What cannot be planned arrives in memory of its own, and joining it then says what is wrong.
        with interrupts.suppress(Exception):
            if any(payload.placeholders for payload in payloads):
                join({payload.sender: payload.open(skeleton=True) for payload in payloads}, "", self._plan)

    def place_whole(self, payloads: list[Incoming]) -> None:
        with interrupts.suppress(Exception):
            if {len(payload.placeholders) for payload in payloads} == {1}:
                self._plan({payload.sender: payload.open(skeleton=True) for payload in payloads}, "")

    def _plan(self, parts: Parts, path: str) -> None:
        placeholders = list(parts.values())
        if not all(isinstance(placeholder, Placeholder) and placeholder.spec.shape for placeholder in placeholders):
            return
        kind, dtype, itemsize, (_, *row) = placeholders[0].spec
        if any(
            placeholder.spec != (kind, dtype, itemsize, (placeholder.spec.shape[0], *row))
            for placeholder in placeholders
        ):
            return
        bounds = [0, *itertools.accumulate(placeholder.spec.shape[0] for placeholder in placeholders)]
        whole = allocate(Spec(kind, dtype, itemsize, (bounds[-1], *row)))
        views = []
        for placeholder, (start, stop) in zip(placeholders, itertools.pairwise(bounds), strict=True):
            views.append(whole.origin[start:stop])
            placeholder.assign(views[-1], whole.array[start:stop])
        self._planned[id(views[0])] = (whole.origin, views)

    def joined(self, nodes: Sequence[Any]) -> Any | None:
        whole, views = self._planned.get(id(nodes[0]), (None, []))
        return whole if list(map(id, views)) == list(map(id, nodes)) else None

    def join(self, values: list[Any], otherwise: pytree.Visit = concatenate) -> Any:
        def join_arrays(parts: Parts, path: str) -> Any:
            whole = self.joined(list(parts.values()))
            return otherwise(parts, path) if whole is None else whole

        return join(dict(enumerate(values)), "", join_arrays)


def gather_for(call: Call, data: Any, fn: Any) -> tuple[Steps[list[Any]], Callable[[list[Any]], Any]]:
    """The steps that gather the values for `fn`; and `fn`, or a function that gives its result for less."""
    if fn is CONCAT:
        placement = ConcatBuffers()
        return all_gather(call, data, "", placement.place_leaves), placement.join
    if not callable(fn):
        message = f"fn must be a function of the list of values, or an operation such as SUM, not {fn!r:.100}"
        return refuse_call(call, ConfigError(message)), fn
    if _only_concatenates(fn, data):
        placement = ConcatBuffers()
        finish = FunctionGuard(lambda values: fn(values) if (whole := placement.joined(values)) is None else whole)
        call.on_graph = finish.on_graph
        return all_gather(call, data, "", placement.place_whole), finish
    finish = FunctionGuard(fn)
    call.on_graph = finish.on_graph
    return all_gather(call, data), finish


def _only_concatenates(fn: Any, data: Any) -> bool:
    if fn is np.concatenate:  # it would also convert to native byte order, and repack records
        return type(data) is np.ndarray and data.dtype.isnative and data.dtype.names is None
    return tensors.is_tensor(data) and fn is sys.modules["torch"].cat
