"""A small `dist.all_reduce` on the meshkit backend, beside Gloo and a Python backend that does nothing."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from contest import Entrant, contest, format_time, under_mpiexec

AT_MOST = 3


def on_rank(count: int) -> None:
    import torch
    import torch._dynamo  # any script with one of torch's optimizers has it, and meshkit must then keep it out
    import torch.distributed as dist
    from mpi4py import MPI

    import meshkit.compat.torch  # noqa: F401

    class Done(dist.Work):
        def wait(self, timeout: object = None) -> bool:
            return True

    class Idle(dist.ProcessGroup):
        def allreduce(self, tensors: Any, options: Any) -> Done:
            return Done()

    size = MPI.COMM_WORLD.size
    dist.Backend.register_backend("idle", lambda _, rank, size, __: Idle(rank, size), devices=["cpu"])
    dist.init_process_group("meshkit", rank=MPI.COMM_WORLD.rank, world_size=size)

    def entrant(backend: str) -> Entrant:
        group, value = dist.new_group(backend=backend), torch.ones(count)
        expected = 1 if backend == "idle" else size
        return Entrant(
            lambda: dist.all_reduce(value, group=group), lambda _: value.eq(expected).all(), lambda: value.fill_(1)
        )

    times = contest({backend: entrant(backend) for backend in ("meshkit", "idle", "gloo")}, rounds=15)
    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps(times))
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--count", type=int, default=2, help="float32 elements")
    parser.add_argument("--on-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.on_rank:
        on_rank(arguments.count)
        return 0
    lines = under_mpiexec(arguments.ranks, "shm", Path(__file__), "--on-rank", f"--count={arguments.count}")
    medians = {name: times["median"] for name, times in json.loads(lines[-1]).items()}
    ratio = medians["meshkit"] / medians["idle"]
    verdict = f"{ratio:.3g} ({'target' if ratio <= AT_MOST else 'MISSES'} at most {AT_MOST})"
    print("| meshkit | Doing nothing | Gloo | meshkit / doing nothing |\n" + "|---" * 4 + "|")
    print(f"| {' | '.join(map(format_time, medians.values()))} | {verdict} |")
    return 0 if ratio <= AT_MOST else 1


if __name__ == "__main__":
    sys.exit(main())
