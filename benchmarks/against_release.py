"""A healthy step under a standalone master, and a join of 4,096 ranks, beside the same at another commit.

    python benchmarks/against_release.py [COMMIT]

The step is the cheapest that there can be: one all-reduce of 1 KiB between two ranks, each on a core of its own.
The jobs of the two commits alternate. A step's time is that of the fastest round, and a join's is the median.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "145922d"
JOBS, JOINS, ROUNDS, STEPS_IN_A_ROUND = 7, 5, 40, 1024
MOST = {"step": 1.10, "join": 1.25}


def step_seconds() -> float:
    from harness import Lab

    def rank(number: int) -> float:
        import numpy as np

        import meshkit

        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[number]])
        gradient, times = np.zeros(256, "f4"), []
        for step in meshkit.steps({"weights": np.zeros(256, "f4")}, total=ROUNDS * STEPS_IN_A_ROUND):
            with step:
                meshkit.all_reduce_(gradient)
            if step.number % STEPS_IN_A_ROUND == 0:
                times.append(time.perf_counter())
        return float(np.diff(times).min()) / STEPS_IN_A_ROUND

    with tempfile.TemporaryDirectory() as directory, Lab(Path(directory)) as lab:
        ranks = lab.ranks(rank, 2, MESHKIT_MASTER=lab.master().address, MESHKIT_JOB="steps")
        return max(each.value(60) for each in ranks)


def join_seconds() -> float:
    import asyncio

    from scale import join

    from harness import Lab

    with tempfile.TemporaryDirectory() as directory, Lab(Path(directory)) as lab:
        return asyncio.run(join(lab, 4096))[0]


def measured(tree: Path, what: str) -> float:
    """Each commit has its own test harness, and its own simulated ranks."""
    variables = {**os.environ, "PYTHONPATH": str(tree / "src"), "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, __file__, str(tree), what], env=variables, timeout=300)
    return float(json.loads(output))


def compare(commit: str) -> bool:
    all_met = True
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
        print(f"| | {commit} | Now | Ratio |\n|---|---|---|---|")
        for what, count, pick in (("step", JOBS, min), ("join", JOINS, statistics.median)):
            pairs = [(measured(Path(folder), what), measured(ROOT, what)) for _ in range(count)]
            before, now = map(pick, zip(*pairs, strict=True))
            all_met &= now <= MOST[what] * before
            verdict = "" if now <= MOST[what] * before else f" (misses {MOST[what]})"
            print(f"| {what} | {before:.3g} s | {now:.3g} s | {now / before:.2f}{verdict} |", flush=True)
    return all_met


if __name__ == "__main__":
    if len(sys.argv) == 3:
        sys.path[:1] = [f"{sys.argv[1]}/benchmarks", f"{sys.argv[1]}/tests"]
        print({"step": step_seconds, "join": join_seconds}[sys.argv[2]]())
    else:
        sys.exit(not compare(sys.argv[1] if sys.argv[1:] else RELEASE))
