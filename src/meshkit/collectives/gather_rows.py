"""`gather_rows`: joins the ranks' rows, puts them in the order of their indices, and drops the repeats."""

from __future__ import annotations

import functools
import numbers
from typing import Any

import numpy as np

from meshkit.collectives.allgather import all_gather
from meshkit.collectives.concat import ConcatBuffers
from meshkit.collectives.from_gpu import await_current_stream
from meshkit.core.call import Call, Steps
from meshkit.errors import ConfigError, MismatchError, PayloadError
from meshkit.text import name_ranks, printable
from meshkit.values import libraries, pytree, rows, tensors
from meshkit.values.memory import Array
from meshkit.values.pytree import Parts
from meshkit.values.repeats import first_difference
from meshkit.values.rows import concatenate, map_rows


def gather_rows(call: Call, data: Any, index: Any, total: int | None, pad_value: Any, repeats: str) -> Steps[Any]:
    _check_arguments(total, pad_value, repeats)
    if isinstance(pad_value, np.generic):
        pad_value = pad_value.item()
    if tensors.is_tensor(index) and index.is_cuda:
        yield from await_current_stream(call)
    ids = _checked_index(index)
    map_rows(data, "", functools.partial(_check_rows, len(ids)))

    arguments = f"total={total}"
    if pad_value is not None:
        arguments += f", pad_value={pad_value}"
    if repeats == "first":
        arguments += ", repeats=first"
    buffers = ConcatBuffers()
    shards = yield from all_gather(call, (data, ids), arguments, buffers.assign_to_leaves)

    indices = [their_ids for _, their_ids in shards]
    all_ids = _joined_index(indices)
    # A rank without rows need not have the others' structure. If no rank has any, the result is rank 0's value.
    values = [value if len(their_ids) else [] for value, their_ids in shards] if len(all_ids) else [shards[0][0]]
    renumbered: set[int] = set()
    joined = buffers.join(values, functools.partial(_concatenate, pad_value, renumbered))

    present, first_seen, groups = np.unique(all_ids, return_index=True, return_inverse=True)
    if total is not None:
        _check_coverage(present, int(total), has_enough=len(all_ids) >= total)
    # A sampler makes the shards equal with fewer rows than there are ranks, and `total` has shown that none is missing.
    most_unchecked = 0 if total is None else call.topology.size - 1
    if repeats == "same" and len(all_ids) - len(present) > most_unchecked:
        _refuse_different_repeats(joined, all_ids, first_seen[groups], list(map(len, indices)), pad_value)
    is_in_order = np.array_equal(first_seen, np.arange(len(all_ids)))

    def select(leaf: Any, path: str) -> Any:
        chosen = leaf if is_in_order else rows.take(leaf, first_seen, path)
        return chosen.reset_index(drop=True) if id(leaf) in renumbered else chosen

    return joined if is_in_order and not renumbered else map_rows(joined, "", select)


def _check_arguments(total: Any, pad_value: Any, repeats: Any) -> None:
    if type(repeats) is not str or repeats not in ("same", "first"):
        raise ConfigError(f'repeats must be "same" or "first", not {repeats!r:.100}')
    if total is not None and (not isinstance(total, (int, np.integer)) or total < 0):
        raise ConfigError(f"total must be a number of rows, or None, not {total!r:.100}")
    if pad_value is not None and not isinstance(pad_value, (numbers.Real, np.bool_)):
        raise ConfigError(f"pad_value must be a number, or None, not {pad_value!r:.100}")


def _check_rows(count: int, leaf: Any, path: str) -> None:
    """Raises unless the leaf is dense and has `count` rows."""
    if tensors.is_sparse(leaf):
        raise PayloadError(f"value{printable(path, 200)} is {pytree.describe(leaf)}: convert it with to_dense()")
    if len(leaf) != count:
        message = f"value{printable(path, 200)} has {len(leaf)} rows, and index has {count}"
        if isinstance(leaf, list) and leaf and pytree.spec_of(leaf[0]):
            message += ". A list's items are its rows: pass columns as a tuple or a dict, and concatenate batches"
        raise PayloadError(message)


def _checked_index(index: Any) -> Array | list[str]:
    """Returns a rank's index as a list of strings, or as an array of 64-bit integers."""
    positions = np.asarray(index.detach().cpu() if tensors.is_tensor(index) else index)
    if positions.ndim == 1 and positions.size and positions.dtype.kind in "OUT":
        items = index if isinstance(index, (list, tuple)) else positions.tolist()
        if all(isinstance(item, str) for item in items):
            return list(map(str.__str__, items))  # without any subclass
        positions = np.asarray(items)
    if positions.ndim == 1 and positions.dtype.kind in "fO" and _are_unsigned(index):
        positions = np.array(list(index), np.uint64)  # NumPy makes floats of small and large ones together
    if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
        raise PayloadError("index must be a flat list, array or tensor of integers or of strings, one for each row")
    is_large = positions.size and int(positions.max()) >= 1 << 63
    return positions.astype(np.uint64 if is_large else np.int64)


def _are_unsigned(index: Any) -> bool:
    return all(isinstance(item, (int, np.integer)) and 0 <= int(item) < 1 << 64 for item in index)


def _joined_index(indices: list[Any]) -> Array:
    """Returns all ranks' indices in one array, with a dtype that sorts them rightly."""
    has_strings = {rank: type(index) is list for rank, index in enumerate(indices) if len(index)}
    if len(set(has_strings.values())) > 1:
        raise pytree.disagreement(
            {rank: "strings" if own else "integers" for rank, own in has_strings.items()}, "'s index"
        )
    if any(has_strings.values()):
        return np.array([name for index in indices for name in index], object)
    if all(index.dtype == np.int64 for index in indices):
        return np.concatenate(indices)
    has_negative = any((index < 0).any() for index in indices)
    return np.concatenate([index.astype(object if has_negative else np.uint64) for index in indices])


def _concatenate(pad_value: Any, renumbered: set[int], parts: Parts, path: str) -> Any:
    """Joins the ranks' parts of one leaf.

    A DataFrame whose labels only count each shard's rows is added to `renumbered`: they are to count the result's.
    """
    nodes = list(parts.values())
    whole = concatenate(parts, path) if pad_value is None else rows.concatenate_padded(parts, path, pad_value)
    if libraries.of(whole) == "pandas" and not any(map(libraries.module("pandas").has_own_labels, nodes)):
        renumbered.add(id(whole))
    return whole


def _refuse_different_repeats(joined: Any, ids: Array, kept: Array, counts: list[int], pad_value: Any) -> None:
    """Raises if a row that is to be dropped is no copy of the one that is kept.

    `kept` has, for each row, the position of the one that stands for it. `counts` are the ranks' numbers of rows.
    """
    (dropped,) = (kept != np.arange(len(kept))).nonzero()

    def compare(leaf: Any, path: str) -> Any:
        pair = first_difference(leaf, kept[dropped], dropped, pad_value, path)
        if pair is None:
            return leaf
        positions = [kept[dropped[pair]], dropped[pair]]
        ranks = set(np.searchsorted(np.cumsum(counts), positions, side="right").tolist())
        raise MismatchError(
            f"gather_rows would drop {len(dropped):,} of {len(ids):,} rows because their index repeats, but they are "
            f"no copies: in value{printable(path, 200)}, the rows of {name_ranks(ranks)} with the index "
            f"{printable(repr(ids[positions].tolist()[0]), 100)} differ. Give each row its own position in the whole "
            "data set, or its own id. If they are one example that may come out differently, pass total= for the rows "
            'that a sampler repeats, or repeats="first" for any',
            ranks,
        )

    map_rows(joined, "", compare)


def _check_coverage(present: Array, total: int, has_enough: bool) -> None:
    """Raises unless the sorted indices that are `present` cover exactly `total` rows."""
    hint = "Does the sampler or the loader drop its last batch?"
    if has_enough:
        hint = "Others came twice. Does index count within a rank's shard, or does the sampler's seed differ by rank?"
    if len(present) and isinstance(present[0], str):
        if len(present) != total:
            found = f"the ranks have {len(present)} different ids, and total= announces {total}"
            raise MismatchError(f"{found}. {hint}" if len(present) < total else found)
        return
    outside = present[(present < 0) | (present >= total)]
    if len(outside):
        raise MismatchError(f"index {outside[0]} is outside the {total} rows that total= announces")
    if len(present) < total:
        first = np.setdiff1d(np.arange(min(total, len(present) + 8)), present)[:8].tolist()
        missing = f"{'row' if len(first) == 1 else 'rows'} {', '.join(map(str, first))}"
        raise MismatchError(
            f"{total - len(present)} of {total} rows came from no rank, starting with {missing}. " + hint
        )
