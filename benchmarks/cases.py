"""The program that each rank of the speed benchmark runs. Its arguments: libraries, then cases as `verb:bytes`."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

import meshkit

from contest import ROUNDS, Entrant, contest
from objects import OBJECTS, sample

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
TOTAL = SIZE * (SIZE + 1) // 2
Entrants = dict[str, Entrant]
LIBRARIES = sys.argv[1].split(",")
if "gloo" in LIBRARIES:  # the other MPIs' environments have no torch
    import torch
    import torch.distributed as dist


def as_tensor(array: Any) -> Any:
    return torch.from_numpy(array) if "gloo" in LIBRARIES else None


def floats(size: int, multiple_of: int = 1) -> Any:
    return np.full(-(-size // (4 * multiple_of)) * multiple_of, RANK + 1, np.float32)


def gathers(value: Any, fn: Callable[[list[Any]], Any], is_right: Callable[[Any], bool]) -> Entrants:
    """The peers' way to a mesh_reduce: gather the objects, then call the function."""

    def on_gloo() -> Any:
        values = [None] * SIZE
        dist.all_gather_object(values, value)
        return fn(values)

    large = pkl5.Intracomm(WORLD)
    return {
        "meshkit": Entrant(lambda: meshkit.mesh_reduce("bench", value, fn), is_right),
        "gloo": Entrant(on_gloo, is_right),
        "mpi": Entrant(lambda: fn(WORLD.allgather(value)), is_right),
        "mpi pkl5": Entrant(lambda: fn(large.allgather(value)), is_right),
    }


def is_joined(result: Any) -> bool:
    return bool((result.reshape(SIZE, -1) == np.arange(1, SIZE + 1)[:, None]).all())


def one_float(size: int) -> Entrants:
    return gathers(RANK + 1.0, sum, lambda result: result == TOTAL)


def ten_floats(size: int) -> Entrants:
    def add_up(dicts: list[dict[str, float]]) -> dict[str, float]:
        total = dicts[0]
        for other in dicts[1:]:
            total = {name: number + other[name] for name, number in total.items()}
        return total

    metrics = {f"metric_{number}": RANK + 1.0 for number in range(10)}
    entrants = gathers(metrics, add_up, lambda result: result == dict.fromkeys(metrics, TOTAL))
    entrants["meshkit"].call = lambda: meshkit.mesh_reduce("bench", metrics, meshkit.SUM)
    return entrants


def barrier(size: int) -> Entrants:
    return {"meshkit": Entrant(meshkit.barrier, lambda _: True), "mpi": Entrant(WORLD.Barrier, lambda _: True)}


def concatenate(size: int) -> Entrants:
    return gathers(floats(size), np.concatenate, is_joined)


def opaque_lambda(size: int) -> Entrants:
    return gathers(floats(size), lambda values: np.concatenate(values), is_joined)


def python_objects(name: str) -> Entrants:
    value, sent = OBJECTS[name](RANK), [sample(OBJECTS[name](rank)) for rank in range(SIZE)]
    entrants = gathers(value, list, lambda values: list(map(sample, values)) == sent)
    return {library: entrants[library] for library in ("meshkit", "mpi")}


def in_place(arrays: list[Any], expected: int, calls: dict[str, Callable[[], Any]]) -> Entrants:
    def reset() -> None:
        for array in arrays:
            array.fill(RANK + 1)

    def is_right(_: Any) -> bool:
        return all((array == expected).all() for array in arrays)

    return {name: Entrant(call, is_right, reset) for name, call in calls.items()}


def all_reduce_(size: int) -> Entrants:
    array = floats(size)
    tensor = as_tensor(array)
    calls = {
        "meshkit": lambda: meshkit.all_reduce_(array),
        "gloo": lambda: dist.all_reduce(tensor),
        "mpi": lambda: WORLD.Allreduce(MPI.IN_PLACE, array),
    }
    return in_place([array], TOTAL, calls)


def short_floats(size: int, dtype: Any) -> Entrants:
    tensor = torch.empty(size // 2, dtype=dtype)
    calls = {"meshkit": lambda: meshkit.all_reduce_(tensor), "gloo": lambda: dist.all_reduce(tensor)}
    return {
        name: Entrant(call, lambda _: bool((tensor == TOTAL).all()), lambda: tensor.fill_(RANK + 1))
        for name, call in calls.items()
    }


def float16(size: int) -> Entrants:
    return short_floats(size, torch.float16)


def bfloat16(size: int) -> Entrants:
    return short_floats(size, torch.bfloat16)


def broadcast_(size: int) -> Entrants:
    array = floats(size)
    tensor = as_tensor(array)
    calls = {
        "meshkit": lambda: meshkit.broadcast_(array),
        "gloo": lambda: dist.broadcast(tensor, 0),
        "mpi": lambda: WORLD.Bcast(array),
    }
    return in_place([array], 1, calls)


def into_fresh(count: int, fill: Callable[[Any], object]) -> Callable[[], Any]:
    """meshkit returns new memory, so the peers get new memory too."""

    def call() -> Any:
        result = np.empty(count, np.float32)
        fill(result)
        return result

    return call


def reduce_scatter(size: int) -> Entrants:
    array = floats(size, SIZE)
    tensor, count = as_tensor(array), len(array) // SIZE
    calls = {
        "meshkit": lambda: meshkit.reduce_scatter(array),
        "gloo": into_fresh(count, lambda out: dist.reduce_scatter_single(torch.from_numpy(out), tensor)),
        "mpi": into_fresh(count, lambda out: WORLD.Reduce_scatter_block(array, out)),
    }
    return {name: Entrant(call, lambda result: bool((result == TOTAL).all())) for name, call in calls.items()}


def all_to_all(size: int) -> Entrants:
    array = floats(size, SIZE)
    tensor, parts = as_tensor(array), np.split(array, SIZE)
    calls = {
        "meshkit": lambda: meshkit.all_to_all(parts),
        "gloo": into_fresh(len(array), lambda out: dist.all_to_all_single(torch.from_numpy(out), tensor)),
        "mpi": into_fresh(len(array), lambda out: WORLD.Alltoall(array, out)),
    }
    return {name: Entrant(call, lambda result: is_joined(np.asarray(result))) for name, call in calls.items()}


def resnet_sizes() -> list[int]:
    """The 161 parameters of a ResNet-50, then running statistics of its batch norms, to make 200."""
    sizes, norms, channels = [64 * 3 * 7 * 7], [64], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            sizes += [channels * width, width * width * 9, width * 4 * width] + [channels * 4 * width] * (block == 0)
            norms += [width, width, 4 * width] + [4 * width] * (block == 0)
            channels = 4 * width
    return [*sizes, *norms, *norms, 2048 * 1000, 1000, *norms][:200]


def resnet(size: int) -> Entrants:
    arrays = [floats(4 * count) for count in resnet_sizes()]
    tensors = [torch.from_numpy(array) for array in arrays]
    calls = {
        "meshkit": lambda: meshkit.all_reduce_(tensors),
        "gloo": lambda: [dist.all_reduce(tensor) for tensor in tensors],
        "mpi": lambda: [WORLD.Allreduce(MPI.IN_PLACE, array) for array in arrays],
    }
    return in_place(arrays, TOTAL, calls)


CASES = [one_float, concatenate, opaque_lambda, all_reduce_, broadcast_, reduce_scatter, all_to_all, resnet]
CASES += [ten_floats, barrier, float16, bfloat16]


def main() -> None:
    meshkit.init()
    if "gloo" in LIBRARIES:
        dist.init_process_group("gloo", rank=RANK, world_size=SIZE)
    for case in sys.argv[2:]:
        verb, _, size = case.partition(":")
        makers = {make.__name__: make for make in CASES}
        entrants = python_objects(verb) if verb in OBJECTS else makers[verb](int(size))
        entrants = {name: entrant for name, entrant in entrants.items() if name.split()[0] in LIBRARIES}
        times = contest(entrants, rounds=5 if int(size) * SIZE > 200 << 20 else ROUNDS)
        if RANK == 0:
            print(json.dumps({"verb": verb, "bytes": int(size), "times": times}), flush=True)
    if "gloo" in LIBRARIES:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
