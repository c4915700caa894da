"""Whether the ranks of a host have a core each. Only then may a waiting rank spin."""

from __future__ import annotations

import functools
import math
import operator
import os
import sys
from collections.abc import Collection
from pathlib import Path


def usable_cores() -> Collection[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)


def core_mask() -> bytes:
    cores = usable_cores()
    return sum(1 << core for core in cores).to_bytes(max(cores) // 8 + 1, "little")


def one_each(masks: Collection[bytes]) -> bool:
    union = functools.reduce(operator.or_, (int.from_bytes(mask, "little") for mask in masks))
    return len(masks) <= min(union.bit_count(), _quota())


def _quota() -> float:
    """A container may see every core of its host, and be allowed only a few."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    except (OSError, ValueError):
        return math.inf
