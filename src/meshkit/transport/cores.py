"""Counts the cores that a process may use. A waiting rank may spin only if the ranks of its host have one each."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path


def usable_cores() -> Collection[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)


def core_count() -> int:
    """Returns how many cores' worth of time this process may use."""
    return max(1, int(min(len(usable_cores()), quota())))


def core_mask() -> bytes:
    """Returns this process's affinity, with a bit for each core."""
    cores = usable_cores()
    return sum(1 << core for core in cores).to_bytes(max(cores) // 8 + 1, "little")


def is_core_for_each(masks: Collection[bytes]) -> bool:
    """Returns whether processes with these affinities have as many cores between them as there are processes."""
    union = functools.reduce(operator.or_, (int.from_bytes(mask, "little") for mask in masks))
    return len(masks) <= min(union.bit_count(), quota())


def quota(process: Path = Path("/proc/self")) -> float:
    """Returns the lowest CPU limit, in cores, of all the cgroups that hold a process."""
    return min(map(_quota_of, _cpu_cgroups(process)), default=math.inf)


def _cpu_cgroups(process: Path) -> Iterator[Path]:
    try:
        memberships = [line.split(":", 2) for line in (process / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (process / "mountinfo").read_text(errors="replace").splitlines()]
    except (FileNotFoundError, PermissionError):
        return
    for _, controllers, path in memberships:
        for _, _, _, root, top, *_, kind, _, options in mounts:
            in_v1 = kind == "cgroup" and "cpu" in set(controllers.split(",")) & set(options.split(","))
            if in_v1 or (kind == "cgroup2" and not controllers):
                # A container sees only its own part of the tree, and may be told a path outside it.
                below = Path(path).relative_to(root) if Path(path).is_relative_to(root) else Path()
                yield from (top / folder for folder in (below, *below.parents))


def _quota_of(cgroup: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            time, period = " ".join((cgroup / name).read_text() for name in names).split()
            return int(time) / int(period) if time.isdecimal() else math.inf
    return math.inf
