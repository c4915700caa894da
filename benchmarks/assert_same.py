"""How fast assert_same hashes a state dict of 400 MB, beside one plain pass of SHA-256 over the same memory."""

from __future__ import annotations

import hashlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import meshkit

from contest import use_test_harness

use_test_harness()
from harness import Lab  # noqa: E402

TARGET = 2.0


def speeds(rank: int) -> list[float]:
    """GB/s on this rank."""
    shapes = [(1024, 1024), (1024, 4096), (1024,), (256, 256)] * 19
    state = {f"layer{index}": np.full(shape, index, np.float32) for index, shape in enumerate(shapes)}

    def speed(call: Callable[[], object]) -> float:
        meshkit.barrier()
        started = time.perf_counter()
        call()
        return sum(array.nbytes for array in state.values()) / 1e9 / (time.perf_counter() - started)

    calls = (lambda: meshkit.assert_same(state), lambda: [hashlib.sha256(array).digest() for array in state.values()])
    return [statistics.median(each) for each in zip(*([*map(speed, calls)] for _ in range(7)), strict=True)]


def main() -> int:
    print("| Ranks on this host | assert_same, on each | SHA-256, on each |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory, Lab(Path(directory)) as lab:
        results = {size: lab.values(speeds, size)[0] for size in (1, 2)}
    for size, (own, plain) in results.items():
        print(f"| {size} | {own:.2f} GB/s ({'target' if own >= TARGET else 'MISSES'} {TARGET:g}) | {plain:.2f} GB/s |")
    return 0 if all(own >= TARGET for own, _ in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
