"""Calls of two ranks on one host, beside the same calls at another commit: `against_commit.py COMMIT`.

The two cannot share a process, so their jobs alternate. Each time is the fastest round of all jobs.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import meshkit

from contest import format_time

ROOT = Path(__file__).parents[1]
JOBS, ROUNDS, ROUND_SECONDS = 7, 9, 0.02
# The most that a time may be over the other commit's: the noise of one run, and what checking integers may cost.
NOISE, FOR_INTEGERS = 1.15, 1.5


def with_negatives(array: np.ndarray) -> np.ndarray:
    array[:: 1 << 16] = -1
    return array


def cases(group: meshkit.Group) -> dict[str, Callable[[], object]]:
    tiny, medium, large = (np.zeros(size // 4, "f4") for size in (8, 1 << 20, 64 << 20))
    several, many = [np.zeros(100, "f4") for _ in range(10)], [np.zeros(5000, "f4") for _ in range(200)]
    strided, counts = np.zeros(200, "f4")[::2], np.zeros(16 << 20, "i4")
    signed = np.zeros(16 << 20, "i4")
    metrics = {f"metric {number}": 0.5 for number in range(10)}
    records = [{"id": number, "text": f"row {number}", "score": number / 7} for number in range(10_000)]
    return {
        "barrier": group.barrier,
        "all_reduce, one float": lambda: group.all_reduce(0.5),
        "all_reduce, a dict of 10 floats": lambda: group.all_reduce(metrics),
        "all_reduce, a tuple of 10 arrays": lambda: group.all_reduce(tuple(several)),
        "all_reduce, 1 MiB": lambda: group.all_reduce(medium),
        "all_reduce_, 8 B": lambda: group.all_reduce_(tiny),
        "all_reduce_, 8 B, async": lambda: group.all_reduce_(tiny, async_op=True).result(),
        "all_reduce_, strided": lambda: group.all_reduce_(strided),
        "all_reduce_, 10 arrays": lambda: group.all_reduce_(several),
        "all_reduce_, 200 arrays": lambda: group.all_reduce_(many),
        "all_reduce_, 1 MiB": lambda: group.all_reduce_(medium),
        "all_reduce_, 64 MiB": lambda: group.all_reduce_(large),
        "all_reduce_, 64 MiB of integers": lambda: group.all_reduce_(counts),
        "all_reduce_, 64 MiB of signed integers": lambda: group.all_reduce_(with_negatives(signed)),
        "all_gather, a small object": lambda: group.all_gather({"name": "rank", "rows": [1, 2, 3]}),
        "mesh_reduce, a small object": lambda: group.mesh_reduce("", ("rank", 1), list),
        "all_gather, 10,000 records": lambda: group.all_gather(records),
    }


def measure() -> None:
    group, fastest = meshkit.init(), {}

    def timed(call: Callable[[], object], count: int) -> float:
        group.barrier()
        started = time.perf_counter()
        for _ in range(count):
            call()
        return group.all_reduce((time.perf_counter() - started) / count, op="max")

    for name, call in cases(group).items():
        count = 1 + int(ROUND_SECONDS / min(timed(call, 1) for _ in range(3)))
        fastest[name] = min(timed(call, count) for _ in range(ROUNDS))
    if group.rank() == 0:
        print(json.dumps(fastest))


def job(source: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "meshkit", "run", "-n", "2", __file__]
    variables = {**os.environ, "PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
    output = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout
    return json.loads(output[output.index("{") :])


def compare(commit: str) -> bool:
    """Returns whether every call is fast enough."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
        pairs = [(job(Path(folder, "src")), job(ROOT / "src")) for _ in range(JOBS)]
    print(f"| Call | {commit} | Now | Ratio |\n|---|---|---|---|")
    all_met = True
    for name in pairs[0][0]:
        before, now = (min(pair[side][name] for pair in pairs) for side in (0, 1))
        most = FOR_INTEGERS if name.endswith("integers") else NOISE
        all_met &= now <= most * before
        verdict = "" if now <= most * before else f" (misses {most})"
        print(f"| {name} | {format_time(before)} | {format_time(now)} | {now / before:.2f}{verdict} |")
    return all_met


if __name__ == "__main__":
    sys.exit(measure() if "RANK" in os.environ else not compare(sys.argv[1] if sys.argv[1:] else "HEAD"))
