"""steps() beside torchft on the CPU: a healthy step, and a kill. And what a newcomer's 1 GiB of state costs.

Each library has three processes, its default timeouts, and a step that is one all-reduce of 1 KiB.
torchft gets an environment of its own, since it needs other releases of some packages.
"""

from __future__ import annotations

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from contest import format_time, use_test_harness, verdict

use_test_harness()
from harness import ROOT, Flags, Lab, free_port, peak_memory  # noqa: E402

SIZE, KILLS, STATE = 3, 3, 1 << 30
TORCHFT = ROOT / "build/torchft"
_OPENTELEMETRY = [f"opentelemetry-{part}==1.39.0" for part in ("api", "sdk", "exporter-otlp-proto-http")]


def measure(rank: int, flags: Flags, count: int, step: Callable[[], bool]) -> tuple[float, float]:
    """A healthy step's time, and that from the last rank's death to the next commit."""
    times = []
    while len(times) < count:
        started = time.perf_counter()
        if step():
            times.append(time.perf_counter() - started)
    if rank == SIZE - 1:
        flags.set("killed")
        os.kill(os.getpid(), signal.SIGKILL)
    while not step():
        pass
    return statistics.median(times[count // 4 :]), time.monotonic() - flags.wait("killed")


def with_meshkit(rank: int, flags: Flags) -> tuple[float, float]:
    import meshkit

    gradient = np.ones(256, np.float32)
    steps = meshkit.steps({"weights": np.zeros(256, np.float32)})

    def step() -> bool:
        with next(steps) as current:
            meshkit.all_reduce_(gradient, op="mean")
        return current.committed

    return measure(rank, flags, 20_000, step)


def install_torchft() -> None:
    if not TORCHFT.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", TORCHFT]
        subprocess.run([*install, *_OPENTELEMETRY], check=True)
        subprocess.run([*install, "--upgrade", "--no-deps", "torchft==0.2.0"], check=True)


def start_lighthouse(lab: Lab) -> dict[str, str]:
    """Returns the variables for its replicas."""
    address = f"127.0.0.1:{free_port()}"
    variables = {"PYTHONPATH": f"{TORCHFT}{os.pathsep}{lab.environment['PYTHONPATH']}"}
    command = [sys.executable, TORCHFT / "bin/torchft_lighthouse", "--bind", address, "--min_replicas", SIZE - 1]
    lab.start(command, **variables)
    return variables | {"GLOO_SOCKET_IFNAME": "lo", "TORCHFT_LIGHTHOUSE": f"http://{address}"}


def torchft_manager(rank: int, load: Callable[[Any], object], save: Callable[[], Any]) -> tuple[Any, Any]:
    """Returns a replica's manager, and the store that must be kept for it."""
    import torch
    from torchft import Manager, ProcessGroupGloo

    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    place = {"rank": 0, "world_size": 1, "store_addr": "127.0.0.1", "store_port": store.port, "hostname": "127.0.0.1"}
    return Manager(ProcessGroupGloo(), load, save, 1, replica_id=str(rank), **place), store


def with_torchft(rank: int, flags: Flags) -> tuple[float, float]:
    import torch

    gradient, state = torch.ones(256), {"weights": torch.zeros(256)}
    manager, _store = torchft_manager(rank, state.update, lambda: state)

    def step() -> bool:
        manager.start_quorum()
        manager.allreduce(gradient).wait()
        return manager.should_commit() and (flags.is_set("killed") or manager.num_participants() == SIZE)

    def all_in_step() -> bool:  # a replica that came late has counted fewer steps
        return step() and (flags.is_set("killed") or manager.current_step() > 20)

    return measure(rank, flags, 200, all_in_step)


def contest(library: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as directory, Lab(Path(directory)) as lab:
        flags = lab.flags
        if library == "meshkit":
            ranks = lab.ranks(lambda rank: with_meshkit(rank, flags), SIZE)
        else:
            variables = start_lighthouse(lab)
            ranks = [lab.call(with_torchft, rank, flags, **variables) for rank in range(SIZE)]
        healthy, recovery = zip(*(rank.value(200) for rank in ranks[:-1]), strict=True)
        return max(healthy), max(recovery)


def give_state(rank: int, flags: Flags, is_newcomer: bool = False) -> tuple[float, float, int]:
    """From the end of the step before the newcomer to the start of its first; a broadcast; and further memory."""
    import meshkit

    state = {f"layer {index}": np.full(STATE // 64 // 4, 1.0 + is_newcomer, np.float32) for index in range(64)}
    transfer, ended, before = 0.0, 0.0, 0
    for step in meshkit.steps(state):
        if step.number > 0 and meshkit.world_size() == 2:
            transfer = time.perf_counter() - ended
            break
        with step:
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.05)
        if step.committed and not before:
            before = peak_memory()  # it includes the copies for a rollback
            flags.set("alone")
        ended = time.perf_counter()
    memory = peak_memory() - before
    meshkit.assert_same(state)
    started = time.perf_counter()
    meshkit.broadcast_(state)
    meshkit.barrier()
    return transfer, time.perf_counter() - started, memory


def newcomer() -> tuple[float, float, int]:
    with tempfile.TemporaryDirectory() as directory, Lab(Path(directory)) as lab:
        flags, port = lab.flags, free_port()
        donor, _ = lab.ranks(lambda rank: give_state(rank, flags), 2, MASTER_PORT=port)
        flags.wait("alone")
        lab.ranks(lambda rank: give_state(0, flags, True), 2, only=[1], MASTER_PORT=port)
        return donor.value(200)


def main() -> int:
    install_torchft()
    rounds = [[contest(library) for library in ("meshkit", "torchft")] for _ in range(KILLS)]
    print("| | meshkit | torchft | torchft / meshkit |\n|---|---|---|---|")
    is_met = True
    for index, (name, target) in enumerate([("A healthy step", 50), ("From a kill to the next commit", 15)]):
        own, theirs = (statistics.median(each[library][index] for each in rounds) for library in (0, 1))
        print(f"| {name} | {format_time(own)} | {format_time(theirs)} | {verdict(theirs / own, target)} |")
        is_met &= theirs / own >= target
    transfers, broadcasts, memories = zip(*(newcomer() for _ in range(KILLS)), strict=True)
    transfer, broadcast, memory = statistics.median(transfers), statistics.median(broadcasts), max(memories) / 2**20
    print(
        f"\n1 GiB for a newcomer: {format_time(transfer)}, {transfer / broadcast:.2f} times a broadcast_ (at most 1.5)"
    )
    print(f"Further memory on the donor: {memory:.1f} MiB (at most 64)")
    return 0 if is_met and transfer <= 1.5 * broadcast and memory <= 64 else 1


if __name__ == "__main__":
    sys.exit(main())
