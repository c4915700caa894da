"""meshkit's DistributedDataParallel under steps(), on the CPU: a healthy step, and a kill.

The healthy step is beside torch's DDP on Gloo, in the same two processes and in turn. The kill is beside torchft's DDP,
and beside torch's under `torchrun --max-restarts` with a checkpoint at every step. Each has three ranks, and its
default timeouts.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from contest import format_time, use_test_harness, verdict
from elastic import SIZE, install_torchft, start_lighthouse, torchft_manager

use_test_harness()
from harness import BIN, Flags, Lab, free_port, until  # noqa: E402

MOST_FOR_A_STEP, LEAST_FOR_A_KILL = 1.05, 15
WARM_UP, KILLED_AT = 10, 30

# ---- A healthy step ----


def wide_layers() -> tuple[nn.Module, torch.Tensor]:
    layers = [(nn.Linear(1024, 1024), nn.LayerNorm(1024), nn.Tanh()) for _ in range(6)]
    return nn.Sequential(*itertools.chain(*layers)), torch.randn(16, 1024)


def transformer() -> tuple[nn.Module, torch.Tensor]:
    layers = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(8)]
    return nn.Sequential(*layers), torch.randn(8, 32, 128)


def convolutions() -> tuple[nn.Module, torch.Tensor]:
    layers = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(20)]
    return nn.Sequential(*itertools.chain(*layers)), torch.randn(8, 32, 16, 16)


MODELS = {"Wide layers": wide_layers, "A transformer": transformer, "Convolutions and batch norm": convolutions}


def time_steps(rank: int, name: str, rounds: int) -> dict[str, list[float]]:
    import meshkit
    from meshkit.compat.torch import DistributedDataParallel

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net, batch = MODELS[name]()
    own, theirs = DistributedDataParallel(net), nn.parallel.DistributedDataParallel(copy.deepcopy(net))
    optimizers = {model: torch.optim.AdamW(model.parameters(), 1e-5) for model in (own, theirs)}
    steps = meshkit.steps({"model": own, "optimizer": optimizers[own]})

    def with_meshkit() -> None:
        with next(steps) as step:
            own(step.share(batch)).square().mean().backward()
        assert step.committed
        optimizers[own].step()
        optimizers[own].zero_grad()

    def with_gloo() -> None:
        theirs(batch.chunk(2)[rank]).square().mean().backward()
        optimizers[theirs].step()
        optimizers[theirs].zero_grad()

    entrants, times = [with_meshkit, with_gloo], {"with_meshkit": [], "with_gloo": []}
    for _ in range(WARM_UP + rounds):
        entrants.reverse()
        for entrant in entrants:
            dist.barrier()
            started = time.perf_counter()
            entrant()
            times[entrant.__name__].append(time.perf_counter() - started)
    steps.close()
    torch.testing.assert_close(list(own.parameters()), list(theirs.parameters()), rtol=0, atol=1e-6)
    dist.destroy_process_group()
    return {name: each[WARM_UP:] for name, each in times.items()}


def check_healthy_steps(rounds: int) -> bool:
    print("| A healthy step | meshkit | torch's DDP on Gloo | meshkit / torch |\n|---|---|---|---|")
    is_met = True
    for name in MODELS:
        with tempfile.TemporaryDirectory() as directory, Lab(Path(directory)) as lab:
            ranks = lab.values(lambda rank, name=name: time_steps(rank, name, rounds), 2, 900, GLOO_SOCKET_IFNAME="lo")
        own, theirs = (statistics.median(map(max, ranks[0][key], ranks[1][key])) for key in ranks[0])
        is_met &= (meets := own / theirs <= MOST_FOR_A_STEP)
        ratio = f"{own / theirs:.2f} ({'at most' if meets else 'MISSES'} {MOST_FOR_A_STEP})"
        print(f"| {name} | {format_time(own)} | {format_time(theirs)} | {ratio} |", flush=True)
    return is_met


# ---- A kill. Each of these trains, and yields the number of each step that has counted. ----

Backward = Callable[[nn.Module], None]


def under_meshkit(net: nn.Module, optimizer: torch.optim.Optimizer, backward: Backward) -> Iterator[int]:
    import meshkit
    from meshkit.compat.torch import DistributedDataParallel

    model = DistributedDataParallel(net)
    for step in meshkit.steps({"model": model, "optimizer": optimizer}):
        with step:
            backward(model)
        if step.committed:
            optimizer.step()
            optimizer.zero_grad()
            yield step.number


def under_torchft(net: nn.Module, optimizer: torch.optim.Optimizer, backward: Backward) -> Iterator[int]:
    import torchft

    def load(saved: list[dict]) -> None:
        net.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])

    rank = int(os.environ["RANK"])
    manager, _store = torchft_manager(rank, load, lambda: [net.state_dict(), optimizer.state_dict()])
    model, wrapped = torchft.DistributedDataParallel(manager, net), torchft.Optimizer(manager, optimizer)
    flags = Flags(Path.cwd())
    flags.set(f"started {rank}")
    flags.wait(*(f"started {other}" for other in range(SIZE)))  # or two would go on without the third
    while True:
        before = manager.current_step()
        wrapped.zero_grad()
        backward(model)
        wrapped.step()
        if manager.current_step() > before:
            yield manager.current_step()


def under_torchrun(net: nn.Module, optimizer: torch.optim.Optimizer, backward: Backward) -> Iterator[int]:
    # The agent's store outlives a restart, and would give the new ranks the addresses of the old.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    start, checkpoint = 0, Path("checkpoint.pt")
    if checkpoint.exists():
        start, weights, moments = torch.load(checkpoint)
        net.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    model = nn.parallel.DistributedDataParallel(net)
    for number in itertools.count(start):
        backward(model)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            torch.save((number + 1, net.state_dict(), optimizer.state_dict()), "draft.pt")
            Path("draft.pt").replace(checkpoint)
        yield number


LIBRARIES = {"meshkit": under_meshkit, "torchft": under_torchft, "torchrun": under_torchrun}


def be_a_rank(library: str) -> None:
    """The last rank dies once all have finished a step, so the next can count only when the job has recovered."""
    flags, rank = Flags(Path.cwd()), int(os.environ["RANK"])
    torch.manual_seed(0)
    net, batch = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), torch.randn(16, 256)
    optimizer = torch.optim.AdamW(net.parameters())
    for number in LIBRARIES[library](net, optimizer, lambda model: model(batch).square().mean().backward()):
        if flags.is_set("killed"):
            if rank == 0 and not flags.is_set("recovered"):
                flags.set("recovered")
        elif number == KILLED_AT:
            flags.set(f"ready {rank}")
            if rank == SIZE - 1:
                flags.wait(*(f"ready {other}" for other in range(SIZE)))
                flags.set("killed")
                os.kill(os.getpid(), signal.SIGKILL)


def time_a_kill(library: str) -> float:
    with tempfile.TemporaryDirectory() as directory, Lab(Path(directory)) as lab:
        script, loopback = [Path(__file__).resolve(), "--rank-under", library], {"GLOO_SOCKET_IFNAME": "lo"}
        if library == "meshkit":
            started = [lab.start([BIN / "meshkit", "run", "-n", SIZE, "--respawn", 1, *script])]
        elif library == "torchrun":
            options = ["--nproc-per-node", SIZE, "--max-restarts", 1, "--master-port", free_port()]
            started = [lab.start([BIN / "torchrun", "--master-addr", "127.0.0.1", *options, *script], **loopback)]
        else:
            variables = start_lighthouse(lab)
            started = [lab.start([sys.executable, *script], RANK=rank, **variables) for rank in range(SIZE)]
        until(lambda: lab.flags.is_set("recovered") or not started[0].running, f"{library} to recover", 600)
        assert started[0].running, started[0].stderr
        return lab.flags.wait("recovered") - lab.flags.wait("killed")


def check_kills(kills: int) -> bool:
    install_torchft()
    rounds = [{library: time_a_kill(library) for library in LIBRARIES} for _ in range(kills)]
    own, is_met = statistics.median(each["meshkit"] for each in rounds), True
    print("\n| From a kill to the next commit | Median | Range | Over meshkit's |\n|---|---|---|---|")
    for library in LIBRARIES:
        times, least = [each[library] for each in rounds], 0 if library == "meshkit" else LEAST_FOR_A_KILL
        median, spread = statistics.median(times), f"{min(times):.3g} to {max(times):.3g} s"
        print(f"| {library} | {median:.3g} s | {spread} | {verdict(median / own, least)} |")
        is_met &= median / own >= least
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="healthy steps of each model, or 0 for none")
    parser.add_argument("--kills", type=int, default=3, help="for each library, or 0 for none")
    parser.add_argument("--rank-under", choices=list(LIBRARIES), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank_under:
        be_a_rank(arguments.rank_under)
    is_fast = not arguments.rounds or check_healthy_steps(arguments.rounds)
    recovers = not arguments.kills or check_kills(arguments.kills)
    return 0 if is_fast and recovers else 1


if __name__ == "__main__":
    sys.exit(main())
