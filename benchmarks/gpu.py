"""all_reduce_ beside torch.distributed's NCCL backend, on one rank for each GPU. The target: within 5% from 16 MiB up.

With one GPU, two ranks share it over NCCL's sockets, which says little about real hardware.
"""

from __future__ import annotations

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

import meshkit
from meshkit.text import format_size

from contest import ROUNDS, format_time, use_test_harness

SIZES = [1 << 20, 16 << 20, 64 << 20, 256 << 20, 1 << 30]
CALLS = 10


def measure(rank: int) -> dict[int, list[float]]:
    if torch.cuda.device_count() == 1:
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl")
    ranks, medians = meshkit.init(nccl="on").world_size(), {}
    for size in SIZES:
        tensor, times = torch.empty(size // 4, device="cuda"), {meshkit.all_reduce_: [], dist.all_reduce: []}
        for call in times:
            call(tensor.fill_(1))
            assert (tensor == ranks).all()
        for call, rounds in list(times.items()) * ROUNDS:
            tensor.zero_()
            torch.cuda.synchronize()
            meshkit.barrier()
            started = time.perf_counter()
            for _ in range(CALLS):
                call(tensor)
            torch.cuda.synchronize()
            rounds.append(meshkit.all_reduce((time.perf_counter() - started) / CALLS, op="max"))
        medians[size] = [statistics.median(rounds) for rounds in times.values()]
    dist.destroy_process_group()
    return medians


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU and a CUDA build of torch")
    if torch.cuda.device_count() == 1:
        use_test_harness()
        from gpus import ONE_REAL_GPU

        os.environ.update({name: str(value) for name, value in ONE_REAL_GPU.items()})
    results = meshkit.spawn(measure, nprocs=max(2, torch.cuda.device_count()))[0]
    print(torch.cuda.get_device_name())
    print("| Size | meshkit | torch.distributed | Its time over ours |\n|---|---|---|---|")
    for size, (ours, theirs) in results.items():
        print(f"| {format_size(size)} | {format_time(ours)} | {format_time(theirs)} | {theirs / ours:.3f} |")
    sys.exit(any(ours > 1.05 * theirs for size, (ours, theirs) in results.items() if size >= 16 << 20))
