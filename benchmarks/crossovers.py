"""Measures the crossovers behind the table in meshkit.algorithms.tuning: one all-reduce, by each algorithm."""

from __future__ import annotations

import os
import statistics
import time

import numpy as np

import meshkit
from meshkit.algorithms import tuning
from meshkit.text import format_size

from contest import format_time

SIZES = [4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 2 << 20, 8 << 20]
ALGORITHMS = {
    "opening round": {"inline": 256 << 10, "inline_total": 4 << 20},
    "halving": {"inline": 0, "slots_total": 0, "halve_up_to": 1 << 30},
    "ring": {"inline": 0, "slots_total": 0, "halve_up_to": 0},
}


def measure(rank: int) -> dict[str, list[float]]:
    everyone = range(meshkit.init().world_size())
    usual, groups = tuning.choose, {}
    for name, changes in ALGORITHMS.items():
        tuning.choose = lambda *facts, changes=changes: usual(*facts)._replace(**changes)
        groups[name] = meshkit.new_group(everyone)
    times: dict[str, dict[int, list[float]]] = {name: {} for name in groups}
    for size in SIZES * 7:
        array, repeats = np.zeros(size // 4, np.float32), max(2, min(40, (8 << 20) // size))
        for name, group in groups.items():
            if size <= (ALGORITHMS[name]["inline"] or size):
                group.all_reduce_(array)
                started = time.perf_counter()
                for _ in range(repeats):
                    group.all_reduce_(array)
                times[name].setdefault(size, []).append((time.perf_counter() - started) / repeats)
    return {name: [statistics.median(rounds) for rounds in by_size.values()] for name, by_size in times.items()}


if __name__ == "__main__":
    print("| Ranks | Link | Algorithm |", *(f"{format_size(size)} |" for size in SIZES))
    print("|---" * (3 + len(SIZES)) + "|")
    for ranks, transport in [(2, "auto"), (2, "tcp"), (8, "auto"), (8, "tcp")]:
        os.environ["MESHKIT_TRANSPORT"] = transport
        for name, medians in meshkit.spawn(measure, nprocs=ranks)[0].items():
            if ranks > 3 or name != "halving":
                print(f"| {ranks} | {transport} | {name} |", *(f"{format_time(t)} |" for t in medians), flush=True)
