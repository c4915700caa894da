"""Gathering for CONCAT, and `gather_rows`. Shards arrive straight in the joined result, so joining copies nothing."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from meshkit import interrupts
from meshkit.collectives.allgather import all_gather, gather_in_full
from meshkit.collectives.opening import open_briefly, refuse_call
from meshkit.collectives.payloads import Incoming
from meshkit.core.call import Call, Steps
from meshkit.errors import ConfigError, MismatchError, PayloadError
from meshkit.text import name_ranks, printable, warn
from meshkit.values import pytree, tensors
from meshkit.values.blocks import Slot, Spec, allocate
from meshkit.values.concat import CONCAT, concatenate, join, map_rows
from meshkit.values.pytree import Parts


class _Placement:
    """Gives each shard a view of the joined result to arrive in, and later recognises those views."""

    def __init__(self) -> None:
        self._planned: dict[int, tuple[Any, list[Any]]] = {}  # by id of the first view

    def place_leaves(self, payloads: list[Incoming]) -> None:
        # What cannot be planned arrives in memory of its own, and joining it then says what is wrong.
        with interrupts.suppress(Exception):
            if any(payload.slots for payload in payloads):
                join({payload.sender: payload.open(sketch=True) for payload in payloads}, "", self._plan)

    def place_whole(self, payloads: list[Incoming]) -> None:
        with interrupts.suppress(Exception):
            if {len(payload.slots) for payload in payloads} == {1}:
                self._plan({payload.sender: payload.open(sketch=True) for payload in payloads}, "")

    def _plan(self, parts: Parts, path: str) -> None:
        slots = list(parts.values())
        if not all(isinstance(slot, Slot) and slot.spec.shape for slot in slots):
            return
        kind, dtype, itemsize, (_, *row) = slots[0].spec
        if any(slot.spec != (kind, dtype, itemsize, (slot.spec.shape[0], *row)) for slot in slots):
            return
        bounds = [0, *itertools.accumulate(slot.spec.shape[0] for slot in slots)]
        whole = allocate(Spec(kind, dtype, itemsize, (bounds[-1], *row)))
        views = []
        for slot, (start, stop) in zip(slots, itertools.pairwise(bounds), strict=True):
            views.append(whole.origin[start:stop])
            slot.place(views[-1], whole.array[start:stop])
        self._planned[id(views[0])] = (whole.origin, views)

    def joined(self, nodes: Sequence[Any]) -> Any | None:
        whole, views = self._planned.get(id(nodes[0]), (None, []))
        return whole if list(map(id, views)) == list(map(id, nodes)) else None

    def join(self, values: list[Any]) -> Any:
        def join_arrays(parts: Parts, path: str) -> Any:
            whole = self.joined(list(parts.values()))
            return concatenate(parts, path) if whole is None else whole

        return join(dict(enumerate(values)), "", join_arrays)


def gather_for(call: Call, data: Any, fn: Any) -> tuple[Steps[list[Any]], Callable[[list[Any]], Any]]:
    """The steps that gather the values for `fn`; and `fn`, or a function that gives its result for less."""
    if type(data) is float and callable(fn):
        return open_briefly(call, "", data, gather_in_full), fn
    if fn is CONCAT:
        placement = _Placement()
        return all_gather(call, data, "", placement.place_leaves), placement.join
    if _only_concatenates(fn, data):
        placement = _Placement()
        steps = all_gather(call, data, "", placement.place_whole)
        return steps, lambda values: fn(values) if (whole := placement.joined(values)) is None else whole
    if not callable(fn):
        message = f"fn must be a function of the list of values, or an operation such as SUM, not {fn!r:.100}"
        return refuse_call(call, ConfigError(message)), fn
    return all_gather(call, data), fn


def _only_concatenates(fn: Any, data: Any) -> bool:
    if fn is np.concatenate:  # it would also convert to native byte order, and repack records
        return type(data) is np.ndarray and data.dtype.isnative and data.dtype.names is None
    return tensors.is_tensor(data) and fn is sys.modules["torch"].cat


def gather_rows(call: Call, data: Any, index: Any, total: int | None) -> Steps[Any]:
    if total is not None and (not isinstance(total, (int, np.integer)) or total < 0):
        raise ConfigError(f"total must be a number of rows, or None, not {total!r:.100}")
    positions = np.asarray(index.cpu() if tensors.is_tensor(index) else index)
    if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
        raise PayloadError("index must be a flat list, array or tensor of integers, one for each row")

    def check(rows: Any, path: str) -> None:
        if tensors.is_sparse(rows):
            raise PayloadError(f"value{printable(path, 200)} is {pytree.describe(rows)}: convert it with to_dense()")
        if len(rows) != len(positions):
            raise PayloadError(f"value{printable(path, 200)} has {len(rows)} rows, and index has {len(positions)}")

    map_rows(data, "", check)
    placement = _Placement()
    shards = yield from all_gather(call, (data, positions.astype(np.int64)), f"total={total}", placement.place_leaves)
    if call.topology.rank == 0 and _all_count_from_zero([shard[1] for shard in shards]):
        warn(
            f"in gather_rows at {call.where()} every rank's index is 0, 1, 2, ..., so all but one rank's rows are "
            "dropped as repeats. Give each row its position in the whole data set"
        )
    if not any(len(shard[1]) for shard in shards):
        shards = shards[:1]
    rows, all_positions = placement.join(
        [(shard[0] if len(shard[1]) or len(shards) == 1 else [], shard[1]) for shard in shards]
    )
    present, first_seen = np.unique(all_positions, return_index=True)
    if total is not None:
        _check_coverage(present, int(total))
    if np.array_equal(first_seen, np.arange(len(all_positions))):
        return rows

    def select(leaf: Any, path: str) -> Any:
        if isinstance(leaf, list):
            return [leaf[row] for row in first_seen.tolist()]
        return leaf[tensors.torch().from_numpy(first_seen) if tensors.is_tensor(leaf) else first_seen]

    return map_rows(rows, "", select)


def _all_count_from_zero(indices: list[Any]) -> bool:
    """No sampler pads like that. They are positions within the shards."""
    longer = [index for index in indices if len(index) > 1]
    return len(longer) > 1 and all(index[0] == 0 and np.array_equal(index, np.arange(len(index))) for index in longer)


def _check_coverage(present: Any, total: int) -> None:
    outside = present[(present < 0) | (present >= total)]
    if len(outside):
        raise MismatchError(f"index {outside[0]} is outside the {total} rows that total= announces")
    if len(present) < total:
        first = np.setdiff1d(np.arange(min(total, len(present) + 8)), present)[:8].tolist()
        rows = name_ranks(first).replace("rank", "row")
        raise MismatchError(
            f"{total - len(present)} of {total} rows came from no rank, starting with {rows}. "
            "Does the sampler or the loader drop its last batch?"
        )
