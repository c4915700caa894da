"""Times meshkit and its peers in turn, inside the same processes, so that all meet the same machine."""

from __future__ import annotations

import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

ROUNDS = 11
_ROUND_SECONDS = 0.03
# Each run has another, since the master of the run before may linger.
_PORTS = itertools.cycle(range(29600, 29700))
Times = dict[str, dict[str, float]]


@dataclass
class Entrant:
    call: Callable[[], Any]
    # Gets the result of one call, made just after `reset`.
    is_right: Callable[[Any], bool]
    reset: Callable[[], object] = lambda: None


def contest(entrants: Mapping[str, Entrant], rounds: int = ROUNDS) -> dict[str, dict[str, float]]:
    """Seconds for one call on the slowest rank: the median, lowest and highest of some interleaved rounds."""
    from mpi4py import MPI

    def timed(call: Callable[[], Any], repeats: int) -> float:
        MPI.COMM_WORLD.Barrier()
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        return MPI.COMM_WORLD.allreduce((time.perf_counter() - started) / repeats, MPI.MAX)

    repeats = {}
    for name, entrant in entrants.items():
        entrant.reset()
        if not entrant.is_right(entrant.call()):
            raise AssertionError(f"{name} gave a wrong result")
        once = timed(entrant.call, 1)
        once = timed(entrant.call, 20) if once < 1e-3 else once
        repeats[name] = max(1, int(_ROUND_SECONDS / once))
    times: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(rounds):
        for name, entrant in entrants.items():
            entrant.reset()
            if repeats[name] > 1:  # the entrant before has left the caches cold
                timed(entrant.call, 1 + repeats[name] // 4)
            times[name].append(timed(entrant.call, repeats[name]))
    return {name: {"median": statistics.median(t), "low": min(t), "high": max(t)} for name, t in times.items()}


def medians(calls: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """For calls that are long enough to time singly. They take turns, after one round that does not count."""
    import meshkit

    def timed(call: Callable[[], object]) -> float:
        meshkit.barrier()
        started = time.perf_counter()
        call()
        return float(meshkit.all_reduce(time.perf_counter() - started, op="max"))

    times = [[timed(call) for call in calls.values()] for _ in range(1 + rounds)]
    return dict(zip(calls, map(statistics.median, zip(*times[1:], strict=True)), strict=True))


def mpiexec(ranks: int, transport: str, mpi: str = "openmpi") -> tuple[list[str], dict[str, str]]:
    """The launcher's command, which ends with a Python, and its variables, with all libraries on one transport.

    Gloo has no shared memory, so it uses loopback TCP either way. Other MPIs get environments of their own.
    """
    from meshkit.addresses import Address, is_free

    port = next(port for port in _PORTS if is_free(Address("127.0.0.1", port)))
    if mpi == "openmpi":
        folder = Path(sys.executable).parent
        flags = ["--oversubscribe", "--bind-to", "none", "--mca", "pml", "ob1", "--mca", "btl_tcp_if_include", "lo"]
        flags += ["--mca", "btl", "self,tcp" if transport == "tcp" else "self,sm"]
    else:
        use_test_harness()
        from environments import environment

        folder, flags = environment(f"bench-{mpi}", mpi, "mpi4py"), ["-host", "localhost"]
    return [str(folder / "mpiexec"), *flags, "-n", str(ranks), str(folder / "python")], {
        "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "I_MPI_FABRICS": "shm",
        "I_MPI_PIN": "0",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "MESHKIT_TRANSPORT": "tcp" if transport == "tcp" else "auto",
    }


def under_mpiexec(
    ranks: int, transport: str, script: Path, *arguments: str, mpi: str = "openmpi", **more: str
) -> list[str]:
    """Runs a script with `more` variables, and returns its lines of output."""
    launcher, variables = mpiexec(ranks, transport, mpi)
    command = [*launcher, str(script), *arguments]
    done = subprocess.run(command, env=os.environ | variables | more, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout.splitlines()


def measure(ranks: int, transport: str, libraries: str, cases: list[tuple[str, int]], **more: str) -> list[Times]:
    """Runs those of `cases.py`."""
    arguments = [f"{verb}:{size}" for verb, size in cases]
    lines = under_mpiexec(ranks, transport, Path(__file__).with_name("cases.py"), libraries, *arguments, **more)
    return [json.loads(line)["times"] for line in lines]


def best(times: Times, library: str) -> dict[str, float]:
    """mpi4py has two ways to gather objects, and the faster one counts."""
    return min((t for name, t in times.items() if name.startswith(library)), key=lambda t: t["median"])


def verdict(ratio: float, least: float) -> str:
    return f"{ratio:.3g}" + ("" if not least else f" (target {least:g})" if ratio >= least else f" (MISSES {least:g})")


def use_test_harness() -> None:
    """Some benchmarks start processes and networks the way the tests do."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # its ranks cannot import this module


def format_time(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} us" if seconds < 9.995e-4 else f"{seconds * 1e3:.4g} ms"
