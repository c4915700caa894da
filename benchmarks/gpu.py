"""all_reduce_ beside torch.distributed's NCCL backend, on one rank for each GPU.

The target: within 5% from 16 MiB up, for async calls that are queued back to back. Blocking calls are shown too. They
return when the work is done, so torch's are each followed by a wait for the stream.

With one GPU, two ranks share it over NCCL's sockets. That says little about real hardware, so there is no verdict.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import meshkit
from meshkit.text import format_size

from contest import ROUNDS, format_time, use_test_harness

SIZES = [16 << 20, 64 << 20, 1 << 20, 256 << 20, 1 << 30]  # the most telling first, in case time runs out
TARGET, TARGET_FROM = 1.05, 16 << 20
_FEWEST_CALLS, _MOST_CALLS, _FEWEST_ROUNDS, _ROUND_SECONDS = 3, 100, 3, 0.1


def meshkit_async(tensor: torch.Tensor, calls: int) -> None:
    for future in [meshkit.all_reduce_(tensor, async_op=True) for _ in range(calls)]:
        future.result()


def torch_async(tensor: torch.Tensor, calls: int) -> None:
    for work in [dist.all_reduce(tensor, async_op=True) for _ in range(calls)]:
        work.wait()


def meshkit_blocking(tensor: torch.Tensor, calls: int) -> None:
    for _ in range(calls):
        meshkit.all_reduce_(tensor)


def torch_blocking(tensor: torch.Tensor, calls: int) -> None:
    for _ in range(calls):
        dist.all_reduce(tensor)
        torch.cuda.current_stream().synchronize()


ENTRANTS = (meshkit_async, torch_async, meshkit_blocking, torch_blocking)


def timed(entrant: Callable[[torch.Tensor, int], None], tensor: torch.Tensor, calls: int) -> float:
    """Seconds for one call, on the slowest rank."""
    torch.cuda.synchronize()
    meshkit.barrier()
    started = time.perf_counter()
    entrant(tensor, calls)
    torch.cuda.synchronize()
    return meshkit.all_reduce((time.perf_counter() - started) / calls, op="max")


def measure(rank: int, seconds: float) -> bool:
    """Prints a row for each size that fits into the time. Returns False if the target is missed."""
    end, show = time.monotonic() + seconds, functools.partial(print, flush=True) if rank == 0 else lambda _: None
    use_test_harness()
    import gpus

    gpus.attach()
    dist.init_process_group("nccl")
    ranks, verdicts, expected = meshkit.init(nccl="on").world_size(), [], 0.0
    show(f"{ranks} ranks on {torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
    is_judged = torch.cuda.device_count() >= ranks
    if not is_judged:
        show("The ranks share a GPU, so these times are not judged against the target.")
    show("| Size | Async: meshkit | torch | Ratio | Blocking: meshkit | torch | Ratio |\n" + "|---" * 7 + "|")
    for size in SIZES:
        left = meshkit.all_reduce(end - time.monotonic(), op="min")
        if expected * size * len(ENTRANTS) * (2 + _FEWEST_CALLS * _FEWEST_ROUNDS) > left:
            show(f"| {format_size(size)} | left out, for lack of time |")
            continue
        tensor = torch.ones(size // 4).cuda()
        for entrant in ENTRANTS:
            timed(entrant, tensor.fill_(1), 1)
            if not (tensor == ranks).all():
                raise AssertionError(f"{entrant.__name__} gave a wrong result")
        once = max(timed(entrant, tensor.zero_(), 1) for entrant in ENTRANTS)
        calls = min(max(_FEWEST_CALLS, int(_ROUND_SECONDS / once)), _MOST_CALLS)
        rounds = min(max(_FEWEST_ROUNDS, int(left / len(SIZES) / (once * calls * len(ENTRANTS)))), ROUNDS)
        times = zip(*([timed(entrant, tensor, calls) for entrant in ENTRANTS] for _ in range(rounds)), strict=True)
        medians = list(map(statistics.median, times))
        cells: list[Any] = [format_size(size)]
        for ours, theirs in (medians[:2], medians[2:]):
            cells += [format_time(ours), format_time(theirs), f"{ours / theirs:.3f}"]
        if size >= TARGET_FROM:
            expected = max(medians) / size
        if size >= TARGET_FROM and is_judged:
            verdicts.append(medians[0] <= TARGET * medians[1])
            cells[3] += f" ({'target' if verdicts[-1] else 'misses'} {TARGET})"
        show(f"| {' | '.join(cells)} |")
    dist.destroy_process_group()
    return not is_judged or (bool(verdicts) and all(verdicts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="about how long it may take")
    seconds = parser.parse_args().seconds
    if not torch.cuda.device_count():
        sys.exit("this benchmark needs a GPU and a CUDA build of torch")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    sys.exit(not meshkit.spawn(measure, (seconds,), nprocs=max(2, torch.cuda.device_count()))[0])
