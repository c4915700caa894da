"""Makes the process groups that `init_process_group` and `new_group` ask for."""

from __future__ import annotations

import dataclasses
import functools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from meshkit import internal
from meshkit.compat.torch import lifetime
from meshkit.compat.torch.process_group import NAME, ProcessGroup
from meshkit.compat.torch.store import Store as MasterStore
from meshkit.errors import ConfigError
from meshkit.group import Group
from meshkit.settings import Settings


def register() -> None:
    """Registers the backend with torch. It is also the target of the entry point, and may be called again."""
    internal.look_past(torch.__file__)
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
    # Newer torch hooks its flight recorder into every backend that is not listed here, and fails on a Python group.
    vars(dist.distributed_c10d).get("_FR_SELF_RECORDING_BACKENDS", set()).add(NAME)
    if torch.__version__.startswith("2.3."):
        _guard_functional_all_to_all()


@functools.cache  # the guard lasts for as long as the result does
def _guard_functional_all_to_all() -> object:
    """Gives a clear error for a call that torch 2.3 does not pass on to a Python group."""
    operator = torch.ops._c10d_functional.all_to_all_single.default

    def checked(value: torch.Tensor, output_sizes: list[int], input_sizes: list[int], group_name: Any) -> Any:
        if isinstance(dist.distributed_c10d._resolve_process_group(group_name), ProcessGroup):  # type: ignore[attr-defined]
            raise ConfigError(
                "on the meshkit backend the functional all_to_all_single needs torch 2.4 or later, and this is "
                f"{torch.__version__}. Upgrade torch, or call dist.all_to_all_single"
            )
        usual = torch._C.DispatchKey.CompositeExplicitAutograd
        return operator._op_dk(usual, value, output_sizes, input_sizes, group_name)

    library: Any = torch.library.Library("_c10d_functional", "IMPL")  # type: ignore[no-untyped-call]
    library.impl(operator, checked, "CPU")
    return library


def _create(request: Any, options: object) -> ProcessGroup:
    """Makes a process group for torch.

    torch drops the backends of all other devices for it, and does not say that there were any. So under
    "cpu:meshkit,cuda:nccl" a CUDA tensor comes to this group too, and is refused there.
    """
    lifetime.check_layout()
    if options is not None:
        raise ConfigError("the meshkit backend takes no pg_options: its settings are the MESHKIT_* variables")
    ranks = list(request.global_ranks_in_group)
    default = dist.group.WORLD
    # meshkit numbers a subgroup in ascending order, so one in any other order is a job of its own.
    if ranks and ranks == sorted(ranks) and isinstance(default, ProcessGroup):
        group = default.group.new_group(ranks)
    else:
        group = _join_through(request.store, request.group_rank, request.group_size, request.timeout)
    return ProcessGroup(request.store, group, request.timeout)


def _join_through(store: Store, rank: int, size: int, timeout: timedelta) -> Group:
    """Joins a job apart from the script's default group, so that neither's calls or end disturb the other."""
    inner: Any = store
    while isinstance(inner, PrefixStore):
        inner = inner.underlying_store
    # A store on a master brings that master, so none need be started.
    stores_own = inner._settings if isinstance(inner, MasterStore) else None
    settings = Settings.load({"rank": rank, "world_size": size}, keeping=stores_own)
    settings = dataclasses.replace(settings, join_timeout=settings.join_timeout or timeout.total_seconds())
    return internal.join_through_store(store, inner.host if isinstance(inner, TCPStore) else None, settings)
