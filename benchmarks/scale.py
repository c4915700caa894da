"""Thousands of simulated ranks join one master. They share this machine's cores with it."""

from __future__ import annotations

import asyncio
import sys
import tempfile
from pathlib import Path

import psutil

from contest import use_test_harness

use_test_harness()
from crowd import Crowd  # noqa: E402
from harness import Lab, peak_memory  # noqa: E402


async def join(lab: Lab, size: int) -> tuple[float, float, float]:
    """Seconds to join, the master's processor seconds for that, and its peak memory in MB."""
    master = lab.master()
    process, crowd = psutil.Process(master.pid), Crowd(master.address, size)
    before = sum(process.cpu_times()[:2])
    seconds = await crowd.join()
    figures = seconds, sum(process.cpu_times()[:2]) - before, peak_memory(master.pid) / 1e6
    await crowd.leave()
    master.kill()
    return figures


async def main(lab: Lab) -> bool:
    print("| Ranks | Join | The master's CPU time | The master's memory |\n|---|---|---|---|")
    medians = {}
    for size in (410, 4096):
        runs = [await join(lab, size) for _ in range(3)]
        medians[size] = seconds, work, memory = [sorted(column)[1] for column in zip(*runs, strict=True)]
        print(f"| {size:,} | {seconds:.1f} s | {work:.2f} s | {memory:.0f} MB |", flush=True)
    growth = medians[4096][1] / medians[410][1]
    print(f"\nTen times the ranks cost {growth:.1f} times the work. The targets: 10 s, 300 MB, 12 times.")
    return seconds < 10 and memory < 300 and growth <= 12


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, Lab(Path(directory)) as lab:
        sys.exit(0 if asyncio.run(main(lab)) else 1)
