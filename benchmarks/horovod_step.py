"""A training step with Horovod's `DistributedOptimizer` on meshkit, beside DistributedDataParallel on Gloo."""

from __future__ import annotations

import copy
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from contest import Entrant, contest, format_time, under_mpiexec

RANKS = 2
ROUNDS = 15


def cases() -> dict[str, tuple[Any, tuple[int, ...]]]:
    """Each model, and the shape of one rank's batch. Batches are small, or arithmetic would hide the difference."""
    from torch import nn

    def perceptron(width: int, depth: int) -> nn.Module:
        return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))

    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True, norm_first=True)
    return {
        "Small perceptron": (perceptron(128, 3), (32, 128)),
        "Transformer encoder": (nn.TransformerEncoder(layer, 6, enable_nested_tensor=False), (2, 16, 256)),
        "Wide perceptron": (perceptron(2048, 4), (8, 2048)),
    }


def entrants(model: Any, shape: tuple[int, ...]) -> dict[str, Entrant]:
    import torch

    import meshkit.compat.horovod.torch as hvd

    batches = torch.randn(hvd.size(), *shape)

    def stepper(network: Any, batch: Any, wrap: Callable[[Any], Any] = lambda plain: plain) -> Callable[[], Any]:
        optimizer = wrap(torch.optim.SGD(network.parameters(), lr=0.01))

        def step() -> Any:
            optimizer.zero_grad()
            network(batch).square().mean().backward()
            optimizer.step()
            return network

        return step

    alone = stepper(copy.deepcopy(model), batches.flatten(0, 1))()

    def is_right(network: Any) -> bool:
        pairs = zip(network.parameters(), alone.parameters(), strict=True)
        return all((p.grad - q.grad).norm() <= 1e-3 * q.grad.norm() for p, q in pairs)

    def ddp(**options: Any) -> Entrant:
        network = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model), **options)
        return Entrant(stepper(network, batches[hvd.rank()]), is_right)

    own = copy.deepcopy(model)
    step = stepper(own, batches[hvd.rank()], lambda plain: hvd.DistributedOptimizer(plain, own.named_parameters()))
    return {"meshkit": Entrant(step, is_right), "ddp": ddp(), "ddp views": ddp(gradient_as_bucket_view=True)}


def run_rank() -> None:
    import torch

    import meshkit.compat.horovod.torch as hvd

    hvd.init()
    torch.distributed.init_process_group("gloo", rank=hvd.rank(), world_size=hvd.size())
    torch.manual_seed(0)
    for name, (model, shape) in cases().items():
        times = contest(entrants(model, shape), ROUNDS)
        if hvd.rank() == 0:
            print(json.dumps([name, sum(p.numel() for p in model.parameters()), times]), flush=True)
    torch.distributed.destroy_process_group()


def main() -> int:
    print("| Model | Parameters | Link | meshkit | DDP on Gloo | DDP / meshkit |")
    print("|---" * 6 + "|")
    all_met = True
    for transport in ("shm", "tcp"):
        for name, count, times in map(json.loads, under_mpiexec(RANKS, transport, Path(__file__))):
            own, peer = times["meshkit"]["median"], min(times[key]["median"] for key in ("ddp", "ddp views"))
            all_met &= own <= peer
            ratio = f"{peer / own:.2f}{'' if own <= peer else ' (MISSES 1)'}"
            print(f"| {name} | {count:,} | {transport} | {format_time(own)} | {format_time(peer)} | {ratio} |")
    return 0 if all_met else 1


if __name__ == "__main__":
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        run_rank()
    else:
        sys.exit(main())
