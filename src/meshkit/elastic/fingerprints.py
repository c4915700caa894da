"""Notices replicas that have drifted apart, as when a script updates them from something that is not in the state.

A *fingerprint* sums a few elements of a parameter or an array. Unlike processors may round an update differently, so
fingerprints are compared with a tolerance. Modules' buffers are left out, since each rank may keep its own statistics.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from meshkit.elastic import kinds
from meshkit.elastic.snapshot import Snapshot
from meshkit.errors import MismatchError
from meshkit.text import name_ranks, printable
from meshkit.values import tensors

_SAMPLES = 64
# By the bytes of an element. Narrower floats have the first.
_TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-6}


def is_due(commits: int) -> bool:
    """After so many commits in one view. Replicas that drift do so from a view's start, so the checks thin out."""
    return commits > 0 and commits & (commits - 1) == 0


class Fingerprints:
    def __init__(self, snapshot: Snapshot) -> None:
        parameter = kinds.loaded_classes("torch.nn.Parameter")
        found = [array for array in snapshot.arrays if array.dtype.kind in "fiu"]
        found += [each for each in snapshot.tensors if isinstance(each, parameter) and tensors.is_dense(each)]
        # The order of the state's keys may differ between ranks, so it must not count.
        ordered = sorted(((_fingerprint(each), each) for each in found), key=lambda pair: pair[0])
        self.numbers = [number for number, _ in ordered]
        self._snapshot, self._owners = snapshot, [each for _, each in ordered]

    def check(self, everyones: Sequence[Sequence[float]]) -> None:
        """Raises on every rank if some rank's differ from the first's."""
        if len(set(map(len, everyones))) > 1:  # a rank's own caches, such as rank 0's best model, are not compared
            return
        widths = [each.itemsize for each in self._owners if _is_float(each)]
        loosest = _TOLERANCES.get(min(widths, default=8), _TOLERANCES[2])
        table = np.array(everyones, float)
        differs = ~np.isclose(table, table[0], loosest, loosest**2)
        if differs.any():
            # A drift may change the order, and so this is only an example.
            path = self._snapshot.path_of(self._owners[differs.any(0).argmax()])
            ranks = np.flatnonzero(differs.any(1)).tolist()
            raise MismatchError(
                f"the state of {name_ranks(ranks)} has drifted from that of rank 0, as in {printable(path, 200)}. "
                "Every rank must make the same update: reduce the gradients, as DistributedDataParallel does, and put "
                "the optimizer, the scheduler and all else that an update depends on into the state",
                ranks,
            )


def _is_float(buffer: Any) -> bool:
    return bool(buffer.is_floating_point() if tensors.is_tensor(buffer) else buffer.dtype.kind == "f")


def _fingerprint(buffer: Any) -> float:
    if tensors.is_tensor(buffer):
        sample = buffer.detach().reshape(-1)[:: buffer.numel() // _SAMPLES + 1].tolist()
    else:
        sample = buffer.flat[:: buffer.size // _SAMPLES + 1].tolist()
    return float(sum(abs(number) for number in sample if abs(number) < np.inf))
