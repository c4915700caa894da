"""Signs that a process which has found no other ranks is one of several. Alone, it would sum only itself."""

from __future__ import annotations

import json
import os

from meshkit.errors import ConfigError
from meshkit.launch import ordinals
from meshkit.launch.launch import Launch
from meshkit.launch.variables import count_in, rank_in, text
from meshkit.process import forks, interrupts
from meshkit.settings import Settings

_RANKS = ("PMIX_RANK", "ALPS_APP_PE", "MP_CHILD", "OMPI_MCA_orte_ess_vpid")


def check_alone(launch: Launch, settings: Settings) -> None:
    """Raises ConfigError for a world of one that may have siblings, unless the user has asked for it."""
    if launch.world_size == 1 and settings.world_size != 1 and (sign := _sign_of_siblings(launch)):
        raise ConfigError(
            f"this process knows of no other ranks, but {sign}, so it may be one of several. Give each its place with "
            "init(rank=..., world_size=...) or MESHKIT_RANK and MESHKIT_WORLD_SIZE, and set MASTER_ADDR and "
            "MASTER_PORT. On one host, meshkit.spawn needs none of that. If it is meant to be alone, set "
            "MESHKIT_WORLD_SIZE=1"
        )


def _sign_of_siblings(launch: Launch) -> str | None:
    # What a launcher has said of its parent does not hold for a worker.
    if forks.is_multiprocessing_child() and (not launch.detected or forks.is_inherited(launch.variables)):
        return "multiprocessing has started it"
    if not launch.provisional:
        return None
    # These also come with a launcher that meshkit knows, and that has said that there is only one rank.
    if not launch.detected:
        if name := next(filter(text, _RANKS), None):
            return f"{name} is set"
        if rank_in("NODE_RANK"):
            return "NODE_RANK says that this is not the first node"
        if (count_in("LOCAL_WORLD_SIZE") or 1) > 1:
            return "LOCAL_WORLD_SIZE counts several"
    for name in ("TF_CONFIG", "CLUSTER_SPEC"):
        if _cluster_size(os.environ.get(name, "")) > 1:
            return f"{name} lists several tasks"
    if "," in (text("TPU_WORKER_HOSTNAMES") or "") or ordinals.xla_has_other_processes():
        return "this is one host of a TPU pod"
    return None


def _cluster_size(config: str) -> int:
    with interrupts.suppress(ValueError, LookupError, TypeError, AttributeError):
        return sum(map(len, json.loads(config)["cluster"].values()))
    return 0
