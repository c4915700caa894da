"""Makes the process groups that `init_process_group` and `new_group` ask for, and ends them at exit."""

from __future__ import annotations

import atexit
import dataclasses
import functools
import os
import secrets
import sys
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from meshkit.compat.torch.process_group import NAME, ProcessGroup
from meshkit.compat.torch.store import Store as MasterStore
from meshkit.errors import ConfigError
from meshkit.group import Group
from meshkit.joining import join
from meshkit.launch.detect import Launch, detect
from meshkit.settings import Settings
from meshkit.transport.listener import host_id

_living: list[weakref.ref[ProcessGroup]] = []


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])


def _create(request: Any, options: object) -> ProcessGroup:
    if options is not None:
        raise ConfigError("the meshkit backend takes no pg_options: its settings are the MESHKIT_* variables")
    ranks, default = list(request.global_ranks_in_group), dist.group.WORLD
    # meshkit numbers a subgroup in ascending order, so one in any other order is a job of its own.
    if ranks and ranks == sorted(ranks) and isinstance(default, ProcessGroup):
        group = default.group.new_group(ranks)
    else:
        group = _join_through(request.store, request.group_rank, request.group_size, request.timeout)
    process_group = ProcessGroup(request.store, group, request.timeout)
    _end_at_exit(os.getpid())
    _living[:] = [*(ref for ref in _living if ref()), weakref.ref(process_group)]
    return process_group


def _join_through(store: Store, rank: int, size: int, timeout: timedelta) -> Group:
    """A job apart from the script's default group, so that neither's calls or end disturb the other."""
    inner: Any = store
    while isinstance(inner, PrefixStore):
        inner = inner.underlying_store
    # A store on a master brings that master, so none need be started.
    stores_own = inner._client.settings if isinstance(inner, MasterStore) else None
    settings = Settings.load({"rank": rank, "world_size": size}, keeping=stores_own)
    settings = dataclasses.replace(settings, join_timeout=settings.join_timeout or timeout.total_seconds())
    # The first proposal stands. One left by an attempt before a restart serves as well, since all ranks read the same.
    name = store.compare_set("meshkit/job", "", secrets.token_hex(6)).decode()
    launch = detect(settings)
    launch = dataclasses.replace(launch, job=f"{settings.job or 'torch'}-{name}", origin="init_process_group")
    return join(settings, launch if settings.master else _placed(launch, store, inner), store=store)


def _placed(launch: Launch, store: Store, inner: Store) -> Launch:
    """Adds what the store knows about hosts, so that the master of a one-host job listens on loopback only."""
    if isinstance(inner, TCPStore):
        return dataclasses.replace(launch, host=inner.host)
    if launch.local_world_size is None:
        own = str(host_id())
        store.set(f"meshkit/host/{launch.rank}", own)
        if all(store.get(f"meshkit/host/{rank}").decode() == own for rank in range(launch.world_size)):
            return dataclasses.replace(launch, local_world_size=launch.world_size)
    return launch


@functools.cache
def _end_at_exit(pid: int) -> None:
    """Registered after the first join, so that it runs before the job is left."""

    def end_all() -> None:
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        for ref in reversed(_living if os.getpid() == pid else []):
            if process_group := ref():
                process_group.end(uncaught)

    atexit.register(end_all)
