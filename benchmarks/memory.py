"""What a call needs beyond its result, what the master needs, and whether time per byte stays flat."""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import meshkit

from contest import use_test_harness

use_test_harness()
from harness import Lab, peak_memory  # noqa: E402

MIB = 1 << 20
RANKS, EACH = 4, 256 * MIB
# The call, and its result's size in units of one rank's value.
CALLS = {
    "mesh_reduce, any function": (lambda a: meshkit.mesh_reduce("", a, len), RANKS),
    "mesh_reduce, CONCAT": (lambda a: meshkit.mesh_reduce("", a, meshkit.CONCAT), RANKS),
    "mesh_reduce, SUM": (lambda a: meshkit.mesh_reduce("", a, meshkit.SUM), 1),
    "all_reduce_": (lambda a: meshkit.all_reduce_(a), 0),
    "all_reduce_, float16": (lambda a: meshkit.all_reduce_(a.view("f2")), 0),
}


def excess(rank: int, name: str) -> int:
    call, result = CALLS[name]
    array = np.ones(EACH // 4, np.float32)
    meshkit.barrier()
    before = peak_memory()
    call(array)
    return peak_memory() - before - result * EACH


def relay_a_gibibyte(rank: int) -> float:
    array = np.full(1024 * MIB, rank, np.uint8)
    meshkit.barrier()
    started = time.perf_counter()
    assert meshkit.broadcast_(array, root=1).min() == 1
    return time.perf_counter() - started


def nanoseconds_per_byte(rank: int) -> dict[int, float]:
    arrays = {size: np.ones(size * MIB // 4, np.float32) for size in (64, 256, 1024)}
    times: dict[int, list[float]] = {size: [] for size in arrays}
    for size, array in list(arrays.items()) * 7:
        meshkit.barrier()
        started = time.perf_counter()
        meshkit.all_reduce_(array)
        times[size].append((time.perf_counter() - started) * 1e9 / array.nbytes)
    return {size: statistics.median(rounds) for size, rounds in times.items()}


def main(lab: Lab) -> bool:
    met = True

    def report(what: str, value: float, limit: float, unit: str) -> None:
        nonlocal met
        met &= value <= limit
        print(f"| {what} | {value:.3g} {unit} | {'' if value <= limit else 'MISSES '}{limit:g} {unit} |", flush=True)

    print("| Case | Measured | At most |\n|---|---|---|")
    master = lab.master()
    os.environ["MESHKIT_MASTER"] = master.address
    for name in CALLS:
        most = max(meshkit.spawn(excess, (name,), RANKS))
        report(f"{name}: beyond the result, {RANKS} ranks of {EACH // MIB} MiB", most / MIB, 64, "MiB")
    report("the master, after those", peak_memory(master.pid) / 1e6, 100, "MB")
    rates = meshkit.spawn(nanoseconds_per_byte, nprocs=2)[0]
    shown = ", ".join(f"{rate:.3f}" for rate in rates.values())
    report(f"all_reduce_, time per byte at 1 GiB over 64 MiB (ns: {shown})", rates[1024] / rates[64], 1.2, "x")
    os.environ["MESHKIT_TRANSPORT"] = "relay"
    seconds = max(meshkit.spawn(relay_a_gibibyte, nprocs=2))
    report(f"the master, after relaying 1 GiB in {seconds:.1f} s", peak_memory(master.pid) / 1e6, 200, "MB")
    return met


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, Lab(Path(directory)) as lab:
        sys.exit(0 if main(lab) else 1)
