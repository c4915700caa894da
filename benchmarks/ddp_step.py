"""One DDP training step on the meshkit backend, beside the same step on Gloo. The model has 100 MB of gradients."""

from __future__ import annotations

import argparse
import copy
import json
import sys
from pathlib import Path

from contest import Entrant, contest, format_time, under_mpiexec

TARGET = 1.2
LAYERS, WIDTH = 24, 1024


def on_rank(batch: int) -> None:
    import torch
    import torch.distributed as dist
    from mpi4py import MPI

    import meshkit.compat.torch  # noqa: F401

    rank = MPI.COMM_WORLD.rank
    dist.init_process_group("meshkit", rank=rank, world_size=MPI.COMM_WORLD.size)
    torch.manual_seed(0)
    layers = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.LayerNorm(WIDTH), torch.nn.Tanh()) for _ in range(LAYERS)]
    original = torch.nn.Sequential(*(module for layer in layers for module in layer))
    inputs = torch.randn(MPI.COMM_WORLD.size, batch, WIDTH)
    reference = copy.deepcopy(original)
    reference(inputs).square().mean().backward()
    expected = reference[0].weight.grad
    del reference

    def entrant(group: dist.ProcessGroup | None) -> Entrant:
        model = copy.deepcopy(original)
        wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=group) if group else model
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            wrapped(inputs[rank]).square().mean().backward()
            optimizer.step()
            return model[0].weight.grad

        return Entrant(step, lambda got: not group or (got - expected).norm() < 1e-3 * expected.norm())

    groups = {"meshkit": dist.group.WORLD, "gloo": dist.new_group(backend="gloo"), "alone": None}
    times = contest({name: entrant(group) for name, group in groups.items()}, rounds=15)
    if rank == 0:
        print(json.dumps(times))
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch", type=int, nargs="+", default=[8], help="rows on each rank")
    parser.add_argument("--transport", choices=["shm", "tcp"], default="shm")
    parser.add_argument("--on-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.on_rank:
        on_rank(arguments.batch[0])
        return 0
    print("| Batch | meshkit | Gloo | Without DDP | Gloo / meshkit |\n" + "|---" * 5 + "|")
    all_met = True
    for batch in arguments.batch:
        lines = under_mpiexec(arguments.ranks, arguments.transport, Path(__file__), "--on-rank", f"--batch={batch}")
        times = json.loads(lines[-1])
        cells = [f"{format_time(t['median'])} ±{(t['high'] - t['low']) / 2 / t['median']:.0%}" for t in times.values()]
        ratio = times["gloo"]["median"] / times["meshkit"]["median"]
        all_met &= ratio >= TARGET
        print(f"| {batch} | {' | '.join(cells)} | {ratio:.3g} ({'target' if ratio >= TARGET else 'MISSES'} {TARGET}) |")
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
