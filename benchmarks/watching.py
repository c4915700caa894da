"""What meshkit.watch() costs a DDP step on Gloo, and how soon a stall among 1,024 simulated ranks is explained."""

from __future__ import annotations

import argparse
import asyncio
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import grpc

from meshkit import protocol
from meshkit.v1 import master_pb2 as pb

from contest import format_time, use_test_harness

use_test_harness()
from crowd import open_stream  # noqa: E402
from harness import BIN, Lab  # noqa: E402

MOST_COST, MOST_SECONDS, MOST_LINES = 0.01, 2.0, 20
STALL_WARNING = 30.0
STEPS = 25


def train(rank: int, rounds: int) -> tuple[list[float], list[float], float]:
    """Seconds for a step in rounds with the watcher's threads paused and running, and the share of a core that it uses.

    Separate jobs differ by more than the cost, so the rounds alternate within one.
    """
    import threading

    import torch
    import torch.distributed as dist

    import meshkit
    from meshkit.watching.sampling.sampler import Sampler
    from meshkit.watching.torch.observer import Observer

    running, look, sleep_until = threading.Event(), Observer.look, Sampler._sleep_until
    Sampler._sleep_until = lambda *arguments: running.wait() and sleep_until(*arguments)
    Observer.look = lambda *arguments: running.wait() and look(*arguments)
    running.set()
    meshkit.watch()
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
    )
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-6), torch.randn(64, 256)

    def steps(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        return (time.perf_counter() - started) / count

    for _ in range(2000):  # a full recorder is the slowest to read
        dist.barrier()
    steps(100)
    clocks = [time.pthread_getcpuclockid(t.ident) for t in threading.enumerate() if t.name.startswith("meshkit")]
    times: dict[bool, list[float]] = {False: [], True: []}
    used = sum(map(time.clock_gettime, clocks))
    for number in range(2 * rounds):
        is_watched = number % 4 in (1, 2)
        running.set() if is_watched else running.clear()
        times[is_watched].append(steps(STEPS))
    running.set()
    share = (sum(map(time.clock_gettime, clocks)) - used) / (STEPS * sum(times[True]))
    dist.destroy_process_group()
    return times[False], times[True], share


def step_cost(lab: Lab, rounds: int) -> bool:
    results = lab.values(lambda rank: train(rank, rounds), 2, deadline=600, GLOO_SOCKET_IFNAME="lo")
    (plain, watched, _), share = results[0], max(share for *_, share in results)
    ratios = [one / other - 1 for one, other in zip(watched, plain, strict=True)]
    error = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
    print(
        f"A DDP step takes {format_time(statistics.median(plain))}, "
        f"and watched {format_time(statistics.median(watched))}: "
        f"{statistics.median(ratios):+.2%} ±{error:.2%}. The watcher's threads use {share:.2%} of a core. "
        f"The target: {MOST_COST:.0%}."
    )
    return share < MOST_COST and statistics.median(ratios) - error < MOST_COST


async def explain(lab: Lab, size: int) -> bool:
    """Every rank has its own connection. Three are absent, at different lines."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    master, absent = lab.master(), {5, size // 2, size - 1}
    warning: asyncio.Future[str] = asyncio.get_running_loop().create_future()
    stalled_at = None

    def state(rank: int) -> pb.FromRank:
        waits = stalled_at is not None and rank not in absent
        frames = [f"train.py:{52 if waits else rank} in {'step' if waits else 'load_batch'}", "train.py:90 in main"]
        told = pb.RankState(stack=["torch/nn/modules/module.py:1775 in _call_impl"] * 18 + frames, own_frames=frames)
        recorded = told.recorded.add(sequence=1, group="the default group", entered=1203 + waits)
        for number in range(1200, recorded.entered + 1):
            recorded.calls.add(number=number, verb="all_reduce", tensors="Float[6553600]")
        if waits:
            told.wait.CopyFrom(pb.Wait(sequence=1, number=1204, site="train.py:52"))
            told.wait.call, told.wait.parties.bounds[:] = "all_reduce (call 1,204 of the default group)", [0, size]
            told.wait.seconds = STALL_WARNING + time.perf_counter() - stalled_at
        return pb.FromRank(rank_state=told)

    async def connect(rank: int) -> tuple[grpc.aio.Channel, grpc.aio.StreamStreamCall]:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        channel = grpc.aio.insecure_channel(f"ipv4:{master.address}", options)
        stream = channel.stream_stream(
            f"/{protocol.SERVICE}/Attend", pb.FromRank.SerializeToString, pb.ToRank.FromString
        )()
        hello = pb.Hello(job="crowd", rank=rank, world_size=size, join_id=rank, host=f"node{rank // 8}")
        hello.pid, hello.liveness_timeout, hello.max_message_size = os.getpid(), 60, 1 << 20
        await open_stream(stream, pb.FromRank(watcher=pb.Watcher(hello=hello, stall_warning=STALL_WARNING)))
        assert (await stream.read()).HasField("greeting")
        return channel, stream

    async def serve(rank: int, stream: grpc.aio.StreamStreamCall) -> None:
        await stream.write(state(rank))
        while (message := await stream.read()) != grpc.aio.EOF:
            if message.HasField("state_request"):
                await stream.write(state(rank))
            elif not warning.done():
                warning.set_result(message.stall_report.text)

    connections = [await connect(rank) for rank in range(size)]
    await asyncio.sleep(1)  # a master lets the ranks of a job that is new to it arrive first
    # The worst case: the master first hears of the waits as the warning falls due.
    stalled_at = time.perf_counter()
    serving = asyncio.gather(*(serve(rank, stream) for rank, (_, stream) in enumerate(connections)))
    text = await asyncio.wait_for(warning, 60)
    seconds, started = time.perf_counter() - stalled_at, time.perf_counter()
    status = await asyncio.to_thread(lab.start([BIN / "meshkit", "status", "--master", master.address]).succeed)
    asked, lines = time.perf_counter() - started, [len(each.splitlines()) for each in (text, status)]
    serving.cancel()
    await asyncio.gather(serving, *(channel.close() for channel, _ in connections), return_exceptions=True)
    assert all(f"{size - 3} of {size} ranks waited" in each and "rank 5 (node0" in each for each in (text, status)), (
        text
    )
    print(
        f"A stall among {size:,} ranks is explained {seconds:.2f} s after it is due, in {lines[0]} lines. "
        f"meshkit status takes {asked:.2f} s and {lines[1]} lines. The targets: {MOST_SECONDS:g} s, {MOST_LINES} lines."
    )
    return max(seconds, asked) < MOST_SECONDS and max(lines) < MOST_LINES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help=f"of {STEPS} steps, with and without")
    parser.add_argument("--ranks", type=int, default=1024, help="simulated")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, Lab(Path(directory)) as lab:
        return 0 if all([step_cost(lab, arguments.rounds), asyncio.run(explain(lab, arguments.ranks))]) else 1


if __name__ == "__main__":
    sys.exit(main())
