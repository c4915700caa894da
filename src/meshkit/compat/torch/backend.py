"""Makes the process groups that `init_process_group` and `new_group` ask for."""

from __future__ import annotations

import dataclasses
import functools
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from meshkit import internal
from meshkit.compat.torch.process_group import NAME, ProcessGroup
from meshkit.compat.torch.store import Store as MasterStore
from meshkit.errors import ConfigError
from meshkit.group import Group
from meshkit.settings import Settings


def register() -> None:
    """The target of the entry point too. Repeatable."""
    internal.look_past(torch.__file__)
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
    # Newer torch hooks its flight recorder into every backend that is not listed here, and fails on a Python group.
    vars(dist.distributed_c10d).get("_FR_SELF_RECORDING_BACKENDS", set()).add(NAME)
    if torch.__version__.startswith("2.3."):
        _guard_functional_all_to_all()


@functools.cache  # the guard lasts for as long as the result does
def _guard_functional_all_to_all() -> object:
    """torch 2.3 does not pass this call on to a Python group, and says only that the CPU has no backend."""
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
    # torch tells a creator nothing of the other devices, and would drop their backends for the group that it returns.
    _check_alone(sys._getframe(1).f_locals["backend_config"].get_device_backend_map())
    if options is not None:
        raise ConfigError("the meshkit backend takes no pg_options: its settings are the MESHKIT_* variables")
    ranks, default = list(request.global_ranks_in_group), dist.group.WORLD
    # meshkit numbers a subgroup in ascending order, so one in any other order is a job of its own.
    if ranks and ranks == sorted(ranks) and isinstance(default, ProcessGroup):
        group = default.group.new_group(ranks)
    else:
        group = _join_through(request.store, request.group_rank, request.group_size, request.timeout)
    return ProcessGroup(request.store, group, request.timeout)


def _check_alone(backends: dict[str, str]) -> None:
    if backends != {"cpu": NAME}:
        asked = ",".join(f"{device}:{backend}" for device, backend in backends.items())
        raise ConfigError(
            f'the meshkit backend serves CPU tensors and cannot share a group with another, as "{asked}" asks. '
            'Start with init_process_group("nccl"), and make a new_group(backend="meshkit") for the CPU tensors'
        )


def _join_through(store: Store, rank: int, size: int, timeout: timedelta) -> Group:
    """A job apart from the script's default group, so that neither's calls or end disturb the other."""
    inner: Any = store
    while isinstance(inner, PrefixStore):
        inner = inner.underlying_store
    # A store on a master brings that master, so none need be started.
    stores_own = inner._settings if isinstance(inner, MasterStore) else None
    settings = Settings.load({"rank": rank, "world_size": size}, keeping=stores_own)
    settings = dataclasses.replace(settings, join_timeout=settings.join_timeout or timeout.total_seconds())
    return internal.join_through_store(store, inner.host if isinstance(inner, TCPStore) else None, settings)
