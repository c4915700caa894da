"""The distributed part of `torch_xla.core.xla_model`: `import meshkit.compat.xla as xm`.

It needs no torch_xla. With it, `install()` makes its own `mesh_reduce` and `rendezvous` these.
"""

from __future__ import annotations

import typing as _typing

from meshkit.compat.xla.collectives import (
    REDUCE_AND,
    REDUCE_MAX,
    REDUCE_MIN,
    REDUCE_MUL,
    REDUCE_OR,
    REDUCE_SUM,
    all_gather,
    all_reduce,
    all_to_all,
    broadcast_master_param,
    collective_broadcast,
    collective_permute,
    optimizer_step,
    reduce_gradients,
    reduce_scatter,
)
from meshkit.compat.xla.hosts import (
    do_on_ordinals,
    get_local_ordinal,
    get_ordinal,
    is_master_ordinal,
    master_print,
    mesh_reduce,
    rendezvous,
    save,
    xla_rendezvous,
    xrt_world_size,
)
from meshkit.compat.xla.installing import install, uninstall
from meshkit.compat.xla.xmp import spawn

__all__ = [
    "REDUCE_AND",
    "REDUCE_MAX",
    "REDUCE_MIN",
    "REDUCE_MUL",
    "REDUCE_OR",
    "REDUCE_SUM",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast_master_param",
    "collective_broadcast",
    "collective_permute",
    "do_on_ordinals",
    "get_local_ordinal",
    "get_ordinal",
    "install",
    "is_master_ordinal",
    "master_print",
    "mesh_reduce",
    "optimizer_step",
    "reduce_gradients",
    "reduce_scatter",
    "rendezvous",
    "save",
    "spawn",
    "uninstall",
    "xla_rendezvous",
    "xrt_world_size",
]

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise AttributeError(
            f"meshkit.compat.xla has no {name!r}: it is only the distributed part of xla_model. "
            "Take devices, graphs and the rest from torch_xla itself"
        )
