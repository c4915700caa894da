"""What the account of waiting costs: a watched rank that makes 1,000 calls a second, and a master of 1,024 ranks."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import functools
import os
import random
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

import psutil

from meshkit.access.tokens import secret_of
from meshkit.settings import Settings
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.sampling.sampler import REPORT_INTERVAL

from contest import format_time, use_test_harness

use_test_harness()
from crowd import Crowd  # noqa: E402
from harness import BIN, Lab  # noqa: E402

MOST_WATCHER, MOST_GIL, MOST_MASTER = 0.01, 0.02, 0.1
RATE, STRAGGLER = 1000, 5


def watchers_time() -> float:
    """The processor time of all threads but the script's and torch's, so gRPC's own count too."""
    seconds = 0.0
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if int(task.name) != os.getpid() and not (task / "comm").read_text().startswith(("pt_", "gloo")):
                seconds += int((task / "schedstat").read_text().split()[0]) / 1e9
    return seconds


def call_often(seconds: float) -> tuple[float, float, float]:
    """Calls a second, the watcher's share of a core, and its longest piece of work, as a bound for the GIL."""
    import torch
    import torch.distributed as dist

    import meshkit
    from meshkit.watching.sampling.sampler import Sampler
    from meshkit.watching.torch.watcher import Watcher

    pieces = [0.0]

    def timed(work: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(work)
        def wrapper(*arguments: object) -> object:
            started = time.thread_time()
            result = work(*arguments)
            pieces.append(time.thread_time() - started)
            return result

        return wrapper

    for owner, name in [(Watcher, "_look"), (Sampler, "_look"), (Sampler, "_check_progress"), (Sampler, "_report")]:
        setattr(owner, name, timed(getattr(owner, name)))
    meshkit.watch()
    dist.init_process_group("gloo")
    tensor = torch.zeros(1)

    def call_for(seconds: float) -> int:
        started, count = time.perf_counter(), 0
        while not tensor.item():
            count += 1
            time.sleep(max(started + count / RATE - time.perf_counter(), 0))
            dist.all_reduce(tensor.fill_(time.perf_counter() > started + seconds))
        tensor.zero_()
        return count

    call_for(1.3 * REPORT_INTERVAL)  # until the recorder is full, and the sampler knows its cost
    pieces[:], used = [0.0], watchers_time()
    result = call_for(seconds) / seconds, (watchers_time() - used) / seconds, max(pieces)
    dist.destroy_process_group()
    return result


def watcher_cost(lab: Lab, seconds: float) -> bool:
    results = lab.values(lambda rank: call_often(seconds), 2, deadline=600, GLOO_SOCKET_IFNAME="lo")
    rate, share, longest = map(max, zip(*results, strict=True))
    print(
        f"At {rate:,.0f} calls a second the watcher uses {share:.2%} of a core, and holds the GIL for at most "
        f"{format_time(longest)}. The targets: {MOST_WATCHER:.0%} and {format_time(MOST_GIL)}."
    )
    return share < MOST_WATCHER and longest < MOST_GIL


def timings(rank: int, seconds: float) -> pb.FromRank:
    """As large as a rank's can be."""
    count, is_slow = round(4 * seconds), rank == STRAGGLER
    waited = [0.25 * (random.uniform(0.02, 0.06) + 0.2 * (not is_slow)) for _ in range(count)]
    told = pb.Timings(seconds=[0.25] * count, waited=waited, calls=[250] * count)
    told.locations.add(frame="train.py:31 in load_batch", seconds=seconds * (0.1 + 0.2 * is_slow))
    for line in range(23):
        library = "torch/nn/modules/linear.py in forward" * (line > 10)
        told.locations.add(frame=f"models/transformer.py:{line % 11} in forward", library=library, seconds=seconds / 20)
    return pb.FromRank(timings=told)


async def master_cost(lab: Lab, size: int, seconds: float) -> bool:
    master = lab.master("--http-port", 0)
    crowd, process = Crowd(master.address, size), psutil.Process(master.pid)
    await crowd.join()

    async def send(rank: int, interval: float, message: Callable[[int, float], pb.FromRank], end: float) -> None:
        due, covered = time.monotonic() + random.uniform(0, interval), 360.0  # so the account is full from the start
        while due < end:
            await asyncio.sleep(due - time.monotonic())
            await crowd.streams[rank].write(message(rank, covered))
            due, covered = due + interval, interval

    async def share_of_a_core(interval: float, message: Callable[[int, float], pb.FromRank], settling: float) -> float:
        end = time.monotonic() + settling + seconds
        sending = asyncio.gather(*(send(rank, interval, message, end) for rank in range(size)))
        await asyncio.sleep(settling)
        used = sum(process.cpu_times()[:2])
        await sending
        return (sum(process.cpu_times()[:2]) - used) / seconds

    idle = await share_of_a_core(Settings().liveness_timeout / 8, lambda *_: pb.FromRank(heartbeat=pb.Nothing()), 1)
    share = await share_of_a_core(REPORT_INTERVAL, timings, REPORT_INTERVAL + 1)
    answering = asyncio.ensure_future(crowd.answer_probes())
    text = await asyncio.to_thread(lab.start([BIN / "meshkit", "status", "--master", master.address]).succeed)
    assert f"rank {STRAGGLER} (node0) came last throughout, mostly at train.py:31 in load_batch" in text, text
    costs = []
    for path in ("metrics", ""):
        request = urllib.request.Request(master.page + path)
        request.add_header("Authorization", f"Bearer {secret_of(Settings()).key}")
        used = sum(process.cpu_times()[:2])
        await asyncio.to_thread(urllib.request.build_opener(urllib.request.ProxyHandler({})).open, request)
        costs.append(format_time(sum(process.cpu_times()[:2]) - used))
    answering.cancel()
    print(
        f"With {size:,} ranks reporting, the master uses {share:.1%} of a core, where heartbeats alone take "
        f"{idle:.1%}. It has {process.memory_info().rss / 1e6:.0f} MB. The target: {MOST_MASTER:.0%}. "
        f"The metrics take it {costs[0]}, and the page {costs[1]}."
    )
    return share < MOST_MASTER


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="for each measurement")
    parser.add_argument("--ranks", type=int, default=1024, help="simulated")
    parser.add_argument("--only", choices=["watcher", "master"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, Lab(Path(directory)) as lab:
        met = [
            arguments.only == "master" or watcher_cost(lab, arguments.seconds),
            arguments.only == "watcher" or asyncio.run(master_cost(lab, arguments.ranks, arguments.seconds)),
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
