"""Rendezvous and collectives for distributed training scripts.

    scores = meshkit.mesh_reduce("scores", my_scores, np.concatenate)

Names are loaded on first use, so that importing meshkit starts no thread and loads no native library.
"""

from __future__ import annotations

import importlib as _importlib
import typing as _typing

from meshkit.errors import (
    ConfigError,
    JoinError,
    MeshError,
    MeshTimeoutError,
    MismatchError,
    PayloadError,
    PeerLostError,
)
from meshkit.process import forks as _forks  # noqa: F401 (it notes which process this is)
from meshkit.version import __version__

if _typing.TYPE_CHECKING:
    from meshkit.elastic.iterator import steps
    from meshkit.group import Group
    from meshkit.launch.spawning import spawn
    from meshkit.values.ops import MAX, MEAN, MIN, PROD, SUM
    from meshkit.values.rows import CONCAT
    from meshkit.watching.torch.starting import watch
    from meshkit.world import (
        all_gather,
        all_reduce,
        all_reduce_,
        all_to_all,
        assert_same,
        barrier,
        broadcast,
        broadcast_,
        connect,
        gather,
        gather_rows,
        init,
        irecv,
        isend,
        local_rank,
        local_world_size,
        mesh_reduce,
        new_group,
        rank,
        recv,
        reduce,
        reduce_scatter,
        rendezvous,
        scatter,
        send,
        shrink,
        shutdown,
        world_size,
    )

__all__ = [
    "CONCAT",
    "MAX",
    "MEAN",
    "MIN",
    "PROD",
    "SUM",
    "ConfigError",
    "Group",
    "JoinError",
    "MeshError",
    "MeshTimeoutError",
    "MismatchError",
    "PayloadError",
    "PeerLostError",
    "__version__",
    "all_gather",
    "all_reduce",
    "all_reduce_",
    "all_to_all",
    "assert_same",
    "barrier",
    "broadcast",
    "broadcast_",
    "connect",
    "gather",
    "gather_rows",
    "init",
    "irecv",
    "isend",
    "local_rank",
    "local_world_size",
    "mesh_reduce",
    "new_group",
    "rank",
    "recv",
    "reduce",
    "reduce_scatter",
    "rendezvous",
    "scatter",
    "send",
    "shrink",
    "shutdown",
    "spawn",
    "steps",
    "watch",
    "world_size",
]

# The module that defines each name. All other names are in `world`.
_HOMES = {
    "CONCAT": "values.rows",
    **dict.fromkeys(["SUM", "MEAN", "MIN", "MAX", "PROD"], "values.ops"),
    "Group": "group",
    "spawn": "launch.spawning",
    "steps": "elastic.iterator",
    "watch": "watching.torch.starting",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'meshkit' has no attribute {name!r}")
        home = _importlib.import_module(f"meshkit.{_HOMES.get(name, 'world')}")
        value = globals()[name] = getattr(home, name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
