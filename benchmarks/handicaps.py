"""What an all-reduce of two ranks loses with the portable form of shared memory, and beside busy Python."""

from __future__ import annotations

import functools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import meshkit
from meshkit.transport import shm

from contest import format_time, medians, use_test_harness, verdict

use_test_harness()
from harness import Lab  # noqa: E402

Row = tuple[str, float, float, float]


def portable(rank: int) -> list[Row]:
    usual, rows = meshkit.init(), []
    usual.all_reduce_(np.zeros(1 << 20))
    shm.STORES_KEEP_ORDER = False
    forced = usual.new_group([0, 1])
    for mebibytes in (8, 64):
        array = np.zeros(mebibytes << 18, "f4")
        calls = {str(group is usual): functools.partial(group.all_reduce_, array) for group in (forced, usual)}
        slow, fast = medians(calls, 21).values()
        rows.append((f"Portable shared memory, {mebibytes} MiB", slow, fast, 0.7))
    return rows


def beside_busy_python(rank: int) -> list[Row]:
    array = np.zeros(16 << 20, "f4")

    def beside(pause: float) -> None:
        future = meshkit.all_reduce_(array, async_op=True)
        while not future.done():
            time.sleep(pause) if pause else sum(number * number for number in range(1000))

    slow, fast = medians({"busy": lambda: beside(0), "asleep": lambda: beside(0.002)}).values()
    return [("Async on TCP beside busy Python, 64 MiB", slow, fast, 0.5)]


def main(lab: Lab) -> bool:
    rows = lab.values(portable, 2, 300)[0] + lab.values(beside_busy_python, 2, 300, MESHKIT_TRANSPORT="tcp")[0]
    print("| all_reduce_ | With the handicap | Without | Without / with |\n" + "|---" * 4 + "|")
    for title, slow, fast, least in rows:
        print(f"| {title} | {format_time(slow)} | {format_time(fast)} | {verdict(fast / slow, least)} |")
    return all(fast / slow >= least for _, slow, fast, least in rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, Lab(Path(directory)) as lab:
        sys.exit(0 if main(lab) else 1)
