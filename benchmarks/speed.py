"""meshkit beside Gloo and Open MPI: the targets, then a sweep of sizes that draws docs/speed.png."""

from __future__ import annotations

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

from meshkit.text import format_size

from contest import best, format_time, measure, under_mpiexec, verdict
from objects import OBJECTS
from small_calls import check_against_mpis

HERE = Path(__file__).parent
MIB = 1 << 20
SWEEP_SIZES = [8, 512, 8 << 10, 128 << 10, MIB, 8 * MIB, 64 * MIB]
SWEEP_VERBS = ["concatenate", "all_reduce_", "broadcast_", "reduce_scatter", "all_to_all"]
SETUPS = [(2, "shm"), (4, "shm"), (2, "tcp"), (4, "tcp")]
TITLES = {
    "one_float": "mesh_reduce, one float",
    "concatenate": "mesh_reduce, np.concatenate",
    "opaque_lambda": "mesh_reduce, opaque lambda",
    "float16": "all_reduce_, float16",
    "bfloat16": "all_reduce_, bfloat16",
    "resnet": "all_reduce_, 200 tensors of a ResNet-50",
}
ALL = "meshkit,gloo,mpi"


class Target(NamedTuple):
    """The least that each peer's time over meshkit's should be. Zero asks only for a report."""

    verb: str
    size: int
    ranks: int
    transport: str
    gloo: float
    mpi: float


TARGETS = [
    Target("one_float", 8, 2, "shm", 100, 0.33),
    Target("concatenate", 5_602_816, 2, "shm", 2.5, 2.5),
    Target("concatenate", 64 * MIB, 2, "shm", 1.7, 1.7),
    Target("opaque_lambda", 5_602_816, 2, "shm", 0, 1.2),
    Target("opaque_lambda", 64 * MIB, 2, "shm", 0, 0),
    Target("all_reduce_", MIB, 2, "shm", 5, 0.8),
    Target("all_reduce_", 64 * MIB, 2, "shm", 2.5, 1.3),
    Target("float16", 32 * MIB, 2, "shm", 2, 0),
    Target("bfloat16", 32 * MIB, 2, "shm", 2, 0),
    Target("resnet", 0, 2, "shm", 3, 1.3),
    Target("all_reduce_", 64 * MIB, 4, "shm", 1.5, 1.1),
    *(Target(verb, size, 4, "shm", 0, 1) for verb in ("all_to_all", "broadcast_") for size in (8 * MIB, 64 * MIB)),
    *(
        Target(verb, size, ranks, "tcp", 1, 0.9)
        for ranks in (2, 4)
        for verb in ("all_reduce_", "concatenate")
        for size in (MIB, 8 * MIB, 64 * MIB)
    ),
]


def check_targets(only: str) -> bool:
    print("| Case | Ranks | Link | meshkit | Gloo | Open MPI | Gloo / meshkit | Open MPI / meshkit |")
    print("|---" * 8 + "|")
    all_met = True
    for ranks, transport in SETUPS:
        targets = [
            t for t in TARGETS if (t.ranks, t.transport) == (ranks, transport) and only in f"{t.verb} {transport}"
        ]
        results = measure(ranks, transport, ALL, [(t.verb, t.size) for t in targets]) if targets else []
        for target, times in zip(targets, results, strict=True):
            size = f", {format_size(target.size)}" if target.size > 8 else ""
            cells = [TITLES.get(target.verb, target.verb) + size, str(ranks), transport]
            found = {library: best(times, library) for library in ("meshkit", "gloo", "mpi") if library in times}
            for t in map(found.get, ("meshkit", "gloo", "mpi")):
                cells.append(f"{format_time(t['median'])} ±{(t['high'] - t['low']) / 2 / t['median']:.0%}" if t else "")
            for library, least in (("gloo", target.gloo), ("mpi", target.mpi)):
                ratio = found[library]["median"] / found["meshkit"]["median"] if library in found else 0
                all_met &= ratio >= least
                cells.append(verdict(ratio, least) if ratio else "")
            print(f"| {' | '.join(cells)} |", flush=True)
    return all_met


def check_objects(only: str) -> bool:
    """Each must reach 0.8 of the speed of mpi4py's `allgather`, and their geometric mean 1.2."""
    names = [name for name in OBJECTS if only in f"{name} objects"]
    if not names:
        return True
    print("\n| Gathering, 2 ranks | meshkit | mpi4py | mpi4py / meshkit | Peak memory, meshkit / mpi4py |")
    print("|---" * 5 + "|")
    ratios, all_met = [], True
    for name, times in zip(names, measure(2, "shm", ALL, [(name, 0) for name in names]), strict=True):
        ours, theirs = times["meshkit"]["median"], times["mpi"]["median"]
        peak, their_peak = (
            int(under_mpiexec(2, "shm", HERE / "objects.py", name, way)[0]) for way in ("meshkit", "mpi")
        )
        ratios.append(theirs / ours)
        fast, lean = ratios[-1] >= 0.8, peak <= 1.25 * their_peak
        all_met &= fast and lean
        cells = [name, format_time(ours), format_time(theirs), f"{ratios[-1]:.3g}{'' if fast else ' (MISSES 0.8)'}"]
        cells.append(f"{format_size(peak)} / {format_size(their_peak)}{'' if lean else ' (MISSES 1.25 times)'}")
        print(f"| {' | '.join(cells)} |", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(f"Geometric mean: {mean:.3g} ({'target' if mean >= 1.2 else 'MISSES'} 1.2)")
    return all_met and mean >= 1.2


def sweep(picture: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(15, 10), layout="constrained")
    grid: Any = figure.subplots(len(SETUPS), len(SWEEP_VERBS), sharex=True, sharey=True)
    for row, (ranks, transport) in zip(grid, SETUPS, strict=True):
        results = iter(measure(ranks, transport, ALL, [(verb, size) for verb in SWEEP_VERBS for size in SWEEP_SIZES]))
        row[0].set_ylabel(f"{ranks} ranks, {'shared memory' if transport == 'shm' else 'TCP'}\nseconds a call")
        for axes, verb in zip(row, SWEEP_VERBS, strict=True):
            series = [next(results) for _ in SWEEP_SIZES]
            for library, label in (("meshkit", "meshkit"), ("gloo", "Gloo"), ("mpi", "Open MPI")):
                points = [best(times, library) for times in series]
                axes.loglog(SWEEP_SIZES, [t["median"] for t in points], marker=".", label=label)
                axes.fill_between(SWEEP_SIZES, [t["low"] for t in points], [t["high"] for t in points], alpha=0.2)
                print(ranks, transport, verb, label, *(format_time(t["median"]) for t in points), sep="\t", flush=True)
            axes.grid(alpha=0.3)
            axes.set_xticks(SWEEP_SIZES[::2], map(format_size, SWEEP_SIZES[::2]))
    for axes, verb in zip(grid[0], SWEEP_VERBS, strict=True):
        axes.set_title(TITLES.get(verb, verb))
    grid[0][0].legend()
    figure.supxlabel("bytes on each rank (lower is faster; bands span the rounds)")
    figure.savefig(picture, dpi=80)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="?", const="", metavar="WORD", help="only the targets (that match WORD)")
    arguments = parser.parse_args()
    all_met = check_targets(arguments.targets or "") & check_objects(arguments.targets or "")
    if not arguments.targets:
        all_met &= check_against_mpis()
    if arguments.targets is None:
        sweep(HERE.parent / "docs" / "speed.png")
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
