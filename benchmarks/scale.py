"""Thousands of simulated ranks join one master. They share this machine's cores with it."""

from __future__ import annotations

import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from contest import use_test_harness

use_test_harness()
from crowd import Crowd  # noqa: E402
from harness import BIN, Lab, peak_memory  # noqa: E402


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


async def status_seconds(lab: Lab, size: int) -> float:
    """The whole command, from its start to its exit, while all ranks but one wait."""
    master = lab.master()
    crowd = Crowd(master.address, size)
    await crowd.join()
    await crowd.wait_in_a_barrier(range(size - 1))
    answering, times = asyncio.create_task(crowd.answer_probes()), []
    for _ in range(5):
        started = time.perf_counter()
        await asyncio.to_thread(lab.start([BIN / "meshkit", "status", "--master", master.address]).succeed)
        times.append(time.perf_counter() - started)
    answering.cancel()
    master.kill()
    return statistics.median(times)


async def memory_over_short_jobs(lab: Lab) -> list[float]:
    """The master's memory in MB after each 2,500 jobs of two ranks."""
    master, sizes = lab.master(), []

    async def short_job(number: int) -> None:
        crowd = Crowd(master.address, 2, f"job {number}")
        await crowd.join()
        await crowd.leave()

    for first in range(0, 10_000, 20):
        await asyncio.gather(*map(short_job, range(first, first + 20)))
        if (first + 20) % 2500 == 0:
            sizes.append(psutil.Process(master.pid).memory_info().rss / 1e6)
    return sizes


async def main(lab: Lab) -> bool:
    print("| Ranks | Join | The master's CPU time | The master's memory |\n|---|---|---|---|")
    medians = {}
    for size in (410, 4096):
        runs = [await join(lab, size) for _ in range(3)]
        medians[size] = seconds, work, memory = [sorted(column)[1] for column in zip(*runs, strict=True)]
        print(f"| {size:,} | {seconds:.1f} s | {work:.2f} s | {memory:.0f} MB |", flush=True)
    growth = medians[4096][1] / medians[410][1]
    print(f"\nTen times the ranks cost {growth:.1f} times the work. The targets: 10 s, 300 MB, 12 times.")
    answer = await status_seconds(lab, 1024)
    print(f"meshkit status takes {answer:.2f} s for 1,024 ranks. The target: 1 s.", flush=True)
    sizes = await memory_over_short_jobs(lab)
    print(f"After each 2,500 of 10,000 short jobs the master has {', '.join(f'{size:.1f}' for size in sizes)} MB.")
    return seconds < 10 and memory < 300 and growth <= 12 and answer < 1 and sizes[-1] < sizes[1] + 2


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, Lab(Path(directory)) as lab:
        sys.exit(0 if asyncio.run(main(lab)) else 1)
