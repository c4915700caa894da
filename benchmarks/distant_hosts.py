"""meshkit beside Gloo on 8 network namespaces of 2 ranks, with 2 ms from each to each other. It needs root."""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from pathlib import Path

import meshkit

from contest import format_time, use_test_harness, verdict
from small_calls import title

use_test_harness()
from harness import Lab  # noqa: E402
from network import Network  # noqa: E402

HOSTS, RANKS_ON_EACH, DELAY, ROUNDS, REPEATS = 8, 2, 0.002, 5, 3
SIZES = [8, 8 << 10, 65 << 10, 1 << 20, 8 << 20]
# The least that Gloo's time over meshkit's should be, where that is not 1.
LEAST = {("broadcast_", 65 << 10): 0.65}
CASES = [("barrier", 0), *((verb, size) for verb in ("broadcast_", "all_reduce_") for size in SIZES)]


def race(rank: int) -> list[list[float]]:
    """For each case, meshkit's time and Gloo's, on the slowest rank."""
    import torch
    import torch.distributed as dist

    size = meshkit.init().world_size()
    dist.init_process_group("gloo")
    calls = {
        "barrier": (lambda _: meshkit.barrier(), lambda _: dist.barrier()),
        "broadcast_": (meshkit.broadcast_, lambda tensor: dist.broadcast(tensor, 0)),
        "all_reduce_": (meshkit.all_reduce_, dist.all_reduce),
    }
    medians = []
    for verb, nbytes in CASES:
        tensor, rounds = torch.empty(nbytes // 4), []
        for call in calls[verb]:
            call(tensor.fill_(rank + 1))
            assert (tensor == (1 if verb == "broadcast_" else size * (size + 1) // 2)).all()
        for call in calls[verb] * ROUNDS:
            tensor.zero_()
            meshkit.barrier()
            started = time.perf_counter()
            for _ in range(REPEATS):
                call(tensor)
            rounds.append(meshkit.all_reduce((time.perf_counter() - started) / REPEATS, op="max"))
        medians.append([statistics.median(rounds[first::2]) for first in (0, 1)])
    dist.destroy_process_group()
    return medians


def main(lab: Lab, network: Network) -> bool:
    hosts = [network.host() for _ in range(HOSTS)]
    with network.delay(hosts, DELAY) as variables:
        prefixes = [host.prefix for host in hosts for _ in range(RANKS_ON_EACH)]
        times = lab.ranks(race, len(prefixes), prefixes=prefixes, **variables)[0].value(600)
    print("| Case | meshkit | Gloo | Gloo / meshkit |\n|---|---|---|---|")
    for case, (ours, gloo) in zip(CASES, times, strict=True):
        ratio = verdict(gloo / ours, LEAST.get(case, 1))
        print(f"| {title(*case)} | {format_time(ours)} | {format_time(gloo)} | {ratio} |")
    return all(gloo / ours >= LEAST.get(case, 1) for case, (ours, gloo) in zip(CASES, times, strict=True))


if __name__ == "__main__":
    if reason := Network.why_not():
        sys.exit(f"cannot run: {reason}")
    with tempfile.TemporaryDirectory() as directory, Network(Path(directory)) as network, Lab(Path(directory)) as lab:
        sys.exit(0 if main(lab, network) else 1)
