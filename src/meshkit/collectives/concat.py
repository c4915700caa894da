"""CONCAT and `gather_rows`. Shards arrive straight in the joined result, so joining copies nothing."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from meshkit.collectives.allgather import all_gather
from meshkit.collectives.payloads import Incoming
from meshkit.collectives.team import Team
from meshkit.errors import ConfigError, MeshError, MismatchError, PayloadError
from meshkit.text import name_ranks, printable, warn
from meshkit.values import pytree, tensors
from meshkit.values.blocks import ARRAY, TENSOR, Slot, Spec, allocate
from meshkit.values.pytree import Parts

_WHAT_HAS_ROWS = (
    "Only lists, and arrays and tensors with a first axis, have rows to join: "
    "convert it, or give mesh_reduce a function of your own"
)


def _rows(node: Any) -> int | None:
    """The length of a leaf that can be joined."""
    if isinstance(node, Slot):
        return node.spec.shape[0] if node.spec.kind in (ARRAY, TENSOR) else None
    if isinstance(node, np.ndarray) or tensors.is_tensor(node):
        return len(node) if node.ndim else None
    return len(node) if isinstance(node, list) else None


def _is_empty(node: Any) -> bool:
    return _rows(node) == 0 or (isinstance(node, (tuple, Mapping)) and not node)


def _join(parts: Parts, path: str, join_arrays: pytree.Visit) -> Any:
    filled = {rank: node for rank, node in parts.items() if not _is_empty(node)}
    nodes = list(filled.values())
    if not nodes:  # the one that says most about dtype and shape
        return max(parts.values(), key=lambda node: len(getattr(node, "shape", ())))
    if all(node is None for node in nodes):
        return None
    if all(isinstance(node, list) for node in nodes):
        return list(itertools.chain.from_iterable(nodes))
    if all(_rows(node) and not isinstance(node, list) for node in nodes):
        return join_arrays(filled, path)
    if any(pytree.is_container(node) for node in nodes) and not any(isinstance(node, list) for node in nodes):
        return pytree.descend(filled, path, lambda children, at: _join(children, at, join_arrays))
    if len(set(map(pytree.describe, nodes))) > 1:
        raise pytree.mismatch(filled, path)
    raise PayloadError(f"cannot join value{printable(path, 200)}: it is {pytree.describe(nodes[0])}. {_WHAT_HAS_ROWS}")


def _concatenate(parts: Parts, path: str) -> Any:
    def form(node: Any) -> object:
        # Strings of any width may be joined.
        dtype = node.dtype.kind if isinstance(node, np.ndarray) and node.dtype.kind in "SU" else node.dtype
        return tensors.is_tensor(node), str(dtype), tuple(node.shape[1:])

    nodes = list(parts.values())
    if len(set(map(form, nodes))) > 1:
        claims = {
            rank: pytree.describe(node).replace(f"shape ({len(node)},", "shape (n,") for rank, node in parts.items()
        }
        raise pytree.disagreement(claims, path, "Shards may differ only in the length of their first axis")
    if tensors.is_tensor(nodes[0]):
        return tensors.torch().cat(nodes)
    if any(type(node).__name__ == "MaskedArray" for node in nodes):
        return np.ma.concatenate(nodes)  # type: ignore[no-untyped-call]
    return np.concatenate(nodes, dtype=None if nodes[0].dtype.kind in "SU" else nodes[0].dtype)


class Concat:
    """Joins arrays and tensors on axis 0, and lists, leaf by leaf through dicts and tuples."""

    def __call__(self, values: Sequence[Any]) -> Any:
        return _join(dict(enumerate(values)), "", _concatenate)

    def __repr__(self) -> str:
        return "meshkit.CONCAT"

    def __reduce__(self) -> str:
        return "CONCAT"


CONCAT = Concat()


class _Placement:
    """Gives each shard a view of the joined result to arrive in, and later recognises those views."""

    def __init__(self) -> None:
        self._planned: dict[int, tuple[Any, list[Any]]] = {}  # by id of the first view

    def place_leaves(self, parcels: list[Incoming]) -> None:
        # What cannot be planned arrives in memory of its own, and joining it then says what is wrong.
        with contextlib.suppress(MeshError):
            if any(parcel.slots for parcel in parcels):
                _join({parcel.sender: parcel.open(sketch=True) for parcel in parcels}, "", self._plan)

    def place_whole(self, parcels: list[Incoming]) -> None:
        with contextlib.suppress(MeshError):
            if all(len(parcel.slots) == 1 for parcel in parcels):
                self._plan({parcel.sender: parcel.open(sketch=True) for parcel in parcels}, "")

    def _plan(self, parts: Parts, path: str) -> None:
        slots = list(parts.values())
        if not all(isinstance(slot, Slot) and slot.spec.shape for slot in slots):
            return
        kind, dtype, itemsize, (_, *row) = slots[0].spec
        if any(slot.spec != (kind, dtype, itemsize, (slot.spec.shape[0], *row)) for slot in slots):
            return
        bounds = [0, *itertools.accumulate(slot.spec.shape[0] for slot in slots)]
        try:
            whole = allocate(Spec(kind, dtype, itemsize, (bounds[-1], *row)))
        except (ValueError, TypeError):
            return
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
            return _concatenate(parts, path) if whole is None else whole

        return _join(dict(enumerate(values)), "", join_arrays)


def gather_for(team: Team, data: Any, fn: Any) -> tuple[Callable[[list[Any]], Any], list[Any]]:
    """Gathers the values for `fn`. Returns them with `fn`, or with a function that gives its result for less."""
    if fn is CONCAT:
        placement = _Placement()
        return placement.join, all_gather(team, data, "", placement.place_leaves)
    if type(data) is not float and _only_concatenates(fn, data):
        placement = _Placement()
        values = all_gather(team, data, "", placement.place_whole)
        whole = placement.joined(values)
        return (fn if whole is None else lambda _: whole), values
    if not callable(fn):
        raise ConfigError(f"fn must be a function of the list of values, or an operation such as SUM, not {fn!r:.100}")
    return fn, all_gather(team, data)


def _only_concatenates(fn: Any, data: Any) -> bool:
    if fn is np.concatenate:  # it would also convert to native byte order, and repack records
        return type(data) is np.ndarray and data.dtype.isnative and data.dtype.names is None
    return tensors.is_tensor(data) and fn is sys.modules["torch"].cat


def gather_rows(team: Team, data: Any, index: Any, total: int | None) -> Any:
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

    _map_rows(data, "", check)
    placement = _Placement()
    shards = all_gather(team, (data, positions.astype(np.int64)), f"total={total}", placement.place_leaves)
    if team.rank == 0 and _all_count_from_zero([shard[1] for shard in shards]):
        warn(
            f"in gather_rows at {team.call_site()} every rank's index is 0, 1, 2, ..., so all but one rank's rows are "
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

    return _map_rows(rows, "", select)


def _all_count_from_zero(indices: list[Any]) -> bool:
    """No sampler pads like that. They are positions within the shards."""
    longer = [index for index in indices if len(index) > 1]
    return len(longer) > 1 and all(index[0] == 0 and np.array_equal(index, np.arange(len(index))) for index in longer)


def _map_rows(node: Any, path: str, change: Callable[[Any, str], Any]) -> Any:
    if _rows(node) is not None:
        return change(node, path)
    if pytree.is_container(node):
        return pytree.descend({0: node}, path, lambda child, at: _map_rows(child[0], at, change))
    if node is not None:
        raise PayloadError(f"value{printable(path, 200)} is {pytree.describe(node)}. {_WHAT_HAS_ROWS}")
    return None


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
