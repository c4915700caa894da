"""Large values made of Python objects. As a rank's program, it prints how much memory one gather of one takes."""

from __future__ import annotations

import ctypes
import dataclasses
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


@dataclasses.dataclass
class Prediction:
    example: int
    score: float
    label: str


def scores(rank: int, count: int) -> list[float]:
    return np.random.default_rng(rank).random(count).tolist()


def labels(rank: int, count: int, length: int = 8) -> list[str]:
    return random.Random(rank).choices([f"label {number:0{length - 6}}" for number in range(20)], k=count)


def small_tensors(rank: int) -> list[Any]:
    import torch

    return [torch.full([8], score) for score in scores(rank, 5000)]


OBJECTS: dict[str, Callable[[int], list[Any]]] = {
    "100,000 tuples": lambda rank: [(i, f"doc-{rank}-{i}", score) for i, score in enumerate(scores(rank, 100_000))],
    "100,000 NumPy scalars": lambda rank: list(np.float32(scores(rank, 100_000))),
    "50,000 dicts": lambda rank: [
        {"id": i, "score": score, "label": label}
        for i, (score, label) in enumerate(zip(scores(rank, 50_000), labels(rank, 50_000), strict=True))
    ],
    "20,000 small arrays": lambda rank: [np.full(4 + i % 9, s, np.float32) for i, s in enumerate(scores(rank, 20_000))],
    "5,000 small tensors": small_tensors,
    "200,000 floats": lambda rank: scores(rank, 200_000),
    "200,000 strings": lambda rank: [f"the answer to question {i} of shard {rank}" for i in range(200_000)],
    "200,000 dataclasses": lambda rank: list(
        map(Prediction, range(200_000), scores(rank, 200_000), labels(rank, 200_000))
    ),
    "1,000,000 repeated labels": lambda rank: labels(rank, 1_000_000, length=204),
}


def sample(value: list[Any]) -> str:
    return repr((len(value), value[::997], value[-1]))


def main(name: str, library: str) -> None:
    from mpi4py import MPI

    import meshkit

    def memory(field: str) -> int:
        return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) << 10

    gather = meshkit.all_gather if library == "meshkit" else MPI.COMM_WORLD.allgather
    value = OBJECTS[name](MPI.COMM_WORLD.rank)
    gather(value[:100]), gather(bytes(8 << 20))  # so that the links' own memory has been touched
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory("VmRSS:")
    gather(value)
    peak = MPI.COMM_WORLD.allreduce(memory("VmHWM:") - before, MPI.MAX)
    if MPI.COMM_WORLD.rank == 0:
        print(peak)


if __name__ == "__main__":
    main(*sys.argv[1:])
