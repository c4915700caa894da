"""Signs that a process which takes itself for a world of one has siblings. Such scripts may be right, so it warns."""

from __future__ import annotations

import functools
import json
import os
import sys

from meshkit import interrupts
from meshkit.launch import ordinals
from meshkit.launch.launch import Launch
from meshkit.launch.variables import text
from meshkit.text import warn

_RANKS = ("PMIX_RANK", "ALPS_APP_PE", "MP_CHILD", "OMPI_MCA_orte_ess_vpid")


def sign_of_siblings(launch: Launch, makes_a_call: bool) -> str | None:
    """A script's workers, such as a DataLoader's, may well ask for the rank. So for those only a call counts."""
    if not launch.provisional:
        return None
    # These also come with a launcher that meshkit knows, and that has said that there is only one rank.
    if not launch.detected and (name := next(filter(text, _RANKS), None)):
        return f"{name} is set"
    for name in ("TF_CONFIG", "CLUSTER_SPEC"):
        if _cluster_size(os.environ.get(name, "")) > 1:
            return f"{name} lists several tasks"
    if "," in (text("TPU_WORKER_HOSTNAMES") or "") or ordinals.xla_has_other_processes():
        return "this is one host of a TPU pod"
    multiprocessing = sys.modules.get("multiprocessing")
    if makes_a_call and multiprocessing and multiprocessing.parent_process():
        return "multiprocessing has started it"
    return None


def _cluster_size(config: str) -> int:
    with interrupts.suppress(ValueError, LookupError, TypeError, AttributeError):
        return sum(map(len, json.loads(config)["cluster"].values()))
    return 0


def describe_doubt(sign: str) -> str:
    return (
        f"this process acts as a world of one, but {sign}, so it may be one of several. Give each its place with "
        "init(rank=..., world_size=...) or MESHKIT_RANK and MESHKIT_WORLD_SIZE, and set MASTER_ADDR and MASTER_PORT. "
        "Or set MESHKIT_WORLD_SIZE=1"
    )


def warn_of_siblings(launch: Launch, makes_a_call: bool) -> None:
    if sign := sign_of_siblings(launch, makes_a_call):
        _warn_once(os.getpid(), sign)


@functools.cache
def _warn_once(pid: int, sign: str) -> None:
    warn(describe_doubt(sign))
