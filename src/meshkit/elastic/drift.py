"""Notices ranks that have drifted apart, as when a script depends on something that is not in the state.

Now and then a vote carries each rank's `Fingerprint`, of its state, of the batches that it has given to `share()`, and
of its loaders' datasets. Unlike processors may round differently, so floats are compared with a tolerance. Modules'
buffers and the numbers in lists are left out, since each rank may keep its own statistics.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshkit.elastic import kinds
from meshkit.elastic.copies import sample_of
from meshkit.elastic.refilling import children_of
from meshkit.elastic.snapshot import StateSnapshot
from meshkit.errors import MismatchError
from meshkit.text import name_ranks, printable
from meshkit.values import tensors

# So many elements are read of each buffer, and so many items of each batch, down to this depth.
_SAMPLES = 64
_SAMPLES_OF_A_BATCH = 8
_DEPTH = 3
# The most steps between two checks.
_LONGEST_GAP = 1024
# The relative difference that floats may have, by the bytes of an element. Narrower floats have the first.
_TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-6}
# Of a text, only the end after its last slash is compared, since a file may have another folder on each rank.
_END_OF_TEXT = slice(-8, None)
_BATCH_HINT = (
    "Work the batch out from step.number, or put the generator that draws it into the state, or use "
    "meshkit.compat.torch.StepLoader"
)


class BatchSample(NamedTuple):
    """What is kept of a sequence that was given to `share()`."""

    length: int
    # A list, or for a tensor a tensor, which is read only if it is needed: that makes the host wait for its GPU.
    sample: Any


class Fingerprint(NamedTuple):
    """What the ranks compare."""

    # For each parameter and array, the sum of a few elements. The state's keys may be in any order, so they are sorted.
    sums: list[float]
    # The state's plain numbers, by path.
    numbers: dict[str, float]
    # For each batch, its length and then its sample.
    batches: list[list[Any]]
    # Whether the try before, at the same step, had other batches.
    differs_from_last_try: bool
    # For each dataset that a loader has read from, a sample.
    datasets: list[list[Any]]


def is_due(commits: int) -> bool:
    """Returns whether to check after so many commits in one view. Most drifts begin with a view, so checks thin out."""
    is_power_of_two = commits & (commits - 1) == 0
    return is_power_of_two or commits % _LONGEST_GAP == 0


def batch_of(whole: Any) -> BatchSample:
    """Returns the sample of a batch."""
    is_dense = tensors.is_tensor(whole) and tensors.is_dense(whole)
    return BatchSample(len(whole), sample_of(whole.detach()).clone() if is_dense else _sample(whole, _DEPTH))


class DriftCheck:
    """One comparison of the ranks. It is made as a block begins, before that can change the state."""

    def __init__(self, state: Any, snapshot: StateSnapshot) -> None:
        parameter = kinds.loaded_classes("torch.nn.Parameter")
        found = [array for array in snapshot.arrays if array.dtype.kind in "fiu"]
        found += [each for each in snapshot.tensors if isinstance(each, parameter) and tensors.is_dense(each)]
        ordered = sorted(((_sum_of(each), each) for each in found), key=lambda pair: pair[0])
        self._sums = [number for number, _ in ordered]
        self._buffers = [each for _, each in ordered]
        self._numbers = dict(_numbers_in(state, "", _DEPTH))
        self._snapshot = snapshot
        self._datasets: list[list[Any]] = []

    def note_dataset(self, parts: Sequence[Any]) -> None:
        """Adds a sample of a dataset, which is given as its arrays, tensors, lists and numbers."""
        self._datasets.append([each for part in parts for each in _sample(part, _DEPTH)])

    def fingerprint(self, batches: Sequence[BatchSample], before: Sequence[BatchSample]) -> tuple[Any, ...]:
        """Returns this rank's `Fingerprint` as a plain tuple. `before` are the batches of the last try at this step."""
        now = list(map(_as_list, batches))
        # A batch may grow and shrink with the job, so only those of one length are compared.
        differs_from_last_try = any(
            new[0] == old[0] and not _are_alike(new, old) for new, old in zip(now, map(_as_list, before), strict=False)
        )
        return tuple(Fingerprint(self._sums, self._numbers, now, differs_from_last_try, self._datasets))

    def compare(self, step: int, everyones: Sequence[Sequence[Any]]) -> None:
        """Raises on every rank if some rank's fingerprint differs from the first's."""
        fingerprints = list(itertools.starmap(Fingerprint, everyones))
        _compare_batches(step, fingerprints)
        _compare_datasets(step, fingerprints)
        self._compare_buffers([each.sums for each in fingerprints])
        _compare_numbers([each.numbers for each in fingerprints])

    def _compare_buffers(self, sums: list[list[float]]) -> None:
        """Raises if the ranks' sums differ by more than the narrowest float among the buffers explains."""
        if len(set(map(len, sums))) > 1:  # a rank's own caches, such as rank 0's best model, are not compared
            return
        widths = [each.itemsize for each in self._buffers if _is_float(each)]
        loosest = _TOLERANCES.get(min(widths, default=8), _TOLERANCES[2])
        table = np.array(sums, float)
        differs = ~np.isclose(table, table[0], rtol=loosest, atol=loosest**2)
        if differs.any():
            # A drift may change the order of the sums, so this path is only an example.
            path = self._snapshot.path_of(self._buffers[differs.any(0).argmax()])
            ranks = np.flatnonzero(differs.any(1)).tolist()
            raise MismatchError(
                f"the state of {name_ranks(ranks)} has drifted from that of rank 0, as in {printable(path, 200)}. "
                "Every rank must make the same update: reduce the gradients, as DistributedDataParallel does, and put "
                "the optimizer, the scheduler and all else that an update depends on into the state",
                ranks,
            )


def _compare_batches(step: int, fingerprints: list[Fingerprint]) -> None:
    """Raises if `share()` has got other batches than on rank 0, or than in the last try at this step."""
    if ranks := [rank for rank, each in enumerate(fingerprints) if each.differs_from_last_try]:
        raise MismatchError(
            f"step {step} has come again after a loss, but on {name_ranks(ranks)} share() has got another batch than "
            f"the first time, so samples would be lost. {_BATCH_HINT}",
            ranks,
        )
    if ranks := _unlike_the_first([each.batches for each in fingerprints]):
        raise MismatchError(
            f"in step {step}, share() has got another batch on {name_ranks(ranks)} than on rank 0, so the parts would "
            f"not make up one batch. {_BATCH_HINT}",
            ranks,
        )


def _compare_datasets(step: int, fingerprints: list[Fingerprint]) -> None:
    """Raises if a loader has another dataset than on rank 0."""
    if ranks := _unlike_the_first([each.datasets for each in fingerprints]):
        raise MismatchError(
            f"in step {step}, StepLoader has another dataset on {name_ranks(ranks)} than on rank 0, so the parts would "
            "not make up one batch. Give every rank the whole dataset, in the same fold or trial. Set a seed right "
            "before you generate, shuffle or split it, since training moves the ranks' global generators apart",
            ranks,
        )


def _unlike_the_first(samples: list[list[list[Any]]]) -> list[int]:
    """Takes each rank's list of samples, and returns the ranks that have one which differs from rank 0's."""
    if len(set(map(len, samples))) > 1:  # nothing tells which belong together
        return []
    return [rank for rank, own in enumerate(samples) if not all(map(_are_alike, own, samples[0]))]


def _compare_numbers(numbers: list[dict[str, float]]) -> None:
    """Raises if a number in the state differs from rank 0's."""
    for path, first in numbers[0].items():
        if ranks := [rank for rank, own in enumerate(numbers) if not _is_close(own.get(path, first), first)]:
            raise MismatchError(
                f"the state of {name_ranks(ranks)} has drifted from that of rank 0: state{printable(path, 200)} is "
                f"{numbers[ranks[0]][path]} on rank {ranks[0]}, and {first} on rank 0. Set it to the same on every "
                "rank, as from the result of all_reduce(), or keep it out of the state",
                ranks,
            )


def _is_close(one: Any, other: Any) -> bool:
    if type(one) is float and type(other) is float:
        is_nan = math.isnan(one) and math.isnan(other)
        return is_nan or math.isclose(one, other, rel_tol=_TOLERANCES[2], abs_tol=_TOLERANCES[8])
    return bool(one == other)


def _are_alike(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(_is_close, these, those))


def _is_float(buffer: Any) -> bool:
    return bool(buffer.is_floating_point() if tensors.is_tensor(buffer) else buffer.dtype.kind == "f")


def _sum_of(buffer: Any) -> float:
    """Returns the sum of the magnitudes of a few finite elements of an array or a tensor."""
    if tensors.is_tensor(buffer):
        sample = buffer.detach().reshape(-1)[:: buffer.numel() // _SAMPLES + 1].tolist()
    else:
        sample = buffer.flat[:: buffer.size // _SAMPLES + 1].tolist()
    return float(sum(abs(number) for number in sample if abs(number) < np.inf))


def _numbers_in(node: Any, path: str, depth: int) -> Iterator[tuple[str, float]]:
    """Yields the numbers that the state, its small dicts and its plain objects hold, with their paths."""
    if type(node) in (bool, int, float) or isinstance(node, np.floating | np.integer):
        yield path, node.item() if isinstance(node, np.generic) else node
        return
    is_small_dict = isinstance(node, dict) and len(node) <= _SAMPLES
    if depth and (not path or is_small_dict or not isinstance(node, Collection)):
        for _, where, child in children_of(node, path):
            yield from _numbers_in(child, where, depth - 1)


def _as_list(batch: BatchSample) -> list[Any]:
    """Returns a batch's length, followed by its sample."""
    sample = _sample(batch.sample, 1) if tensors.is_tensor(batch.sample) else batch.sample
    return [batch.length, *sample]


def _sample(value: Any, depth: int) -> list[Any]:
    """Returns a few of the numbers and texts in a batch. Samples of other kinds, such as images, count for nothing."""
    if type(value) in (bool, int, float):
        return [value]
    if isinstance(value, str):
        return [str(value.rpartition("/")[2][_END_OF_TEXT])]
    if isinstance(value, np.ndarray | np.generic) and depth:
        items = value.flat[:: value.size // (2 * _SAMPLES_OF_A_BATCH) + 1].tolist()
        if value.dtype.kind in "biu" or value.dtype in (np.float32, np.float64):
            return items
    elif tensors.is_tensor(value) and tensors.is_dense(value) and depth:
        items = sample_of(value.detach()).reshape(-1).tolist()
    elif isinstance(value, list | tuple | range) and depth:
        items = list(value[:: len(value) // _SAMPLES_OF_A_BATCH + 1])
    elif type(value) is dict and depth:
        items = [value[key] for key in sorted(key for key in value if type(key) is str)[:_SAMPLES]]
    else:
        return []
    return [each for item in items for each in _sample(item, depth - 1)]
