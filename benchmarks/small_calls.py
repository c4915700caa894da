"""Calls on one host, beside each MPI that can be installed here."""

from __future__ import annotations

import platform
import statistics
import sys

from meshkit.text import format_size

from contest import best, format_time, measure, verdict

KIB, MIB = 1 << 10, 1 << 20
MPIS = {"openmpi": "Open MPI", "mpich": "MPICH", **({"impi_rt": "Intel MPI"} if platform.machine() == "x86_64" else {})}
# The least that the time of Open MPI, and that of the fastest MPI, should be over meshkit's.
TARGETS = {
    ("all_reduce_", 8): (0.4, 0.4),
    ("all_reduce_", 8 * KIB): (1, 0.5),
    ("all_reduce_", 128 * KIB): (1.2, 0.6),
    ("all_reduce_", MIB): (1.2, 0.8),
    ("all_reduce_", 8 * MIB): (1.3, 1.3),
    ("all_reduce_", 64 * MIB): (3, 3),
    ("one_float", 0): (1, 1),
    ("ten_floats", 0): (0.7, 0.7),
    ("barrier", 0): (0.25, 0.25),
}
TITLES = {"one_float": "mesh_reduce, one float", "ten_floats": "mesh_reduce, SUM of a dict of 10 floats"}


def title(verb: str, size: int) -> str:
    return TITLES.get(verb, verb) + (f", {format_size(size)}" if size else "")


def check_against_mpis() -> bool:
    """Each MPI has a run of its own, so each ratio is to meshkit's time in that run."""
    runs = [measure(2, "shm", "meshkit,mpi", list(TARGETS), mpi=mpi) for mpi in MPIS]
    print(
        "\n| 2 ranks | meshkit |", *(f"{name} |" for name in MPIS.values()), "Open MPI / meshkit | Fastest / meshkit |"
    )
    print("|---" * (4 + len(MPIS)) + "|")
    all_met = True
    for (case, targets), *results in zip(TARGETS.items(), *runs, strict=True):
        ours, theirs = ([best(times, library)["median"] for times in results] for library in ("meshkit", "mpi"))
        ratios = [their / our for their, our in zip(theirs, ours, strict=True)]
        judged = list(zip((ratios[0], min(ratios)), targets, strict=True))
        all_met &= all(ratio >= least for ratio, least in judged)
        cells = [title(*case), *map(format_time, [statistics.median(ours), *theirs]), *(verdict(*j) for j in judged)]
        print(f"| {' | '.join(cells)} |", flush=True)
    return all_met


if __name__ == "__main__":
    sys.exit(0 if check_against_mpis() else 1)
