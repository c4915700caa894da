"""`xmp.spawn`, which starts a process for each of this host's ordinals."""

from __future__ import annotations

import dataclasses
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from meshkit import settings, world
from meshkit.compat.xla.installing import Ordinal
from meshkit.errors import ConfigError
from meshkit.launch import rundir, spawning
from meshkit.launch.detect import detect
from meshkit.launch.launch import Launch

# What `meshkit.spawn` changes to make its ranks a job of one host.
_ONE_HOST = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", rundir.VARIABLE)
_AS_BEFORE = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_")


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Runs `fn(ordinal, *args)` for each of this host's ordinals. With `nprocs=1`, it runs here.

    Under a launcher, the ordinals of all its processes are one world.
    Where the script has imported torch_xla, that starts them, so that each has its device.
    """
    if not join:
        raise ConfigError("spawn always waits for its ranks: in place of join=False, call it on a thread")
    if "torch_xla" in sys.modules:
        real = importlib.import_module("torch_xla.distributed.xla_multiprocessing")
        real.spawn(Ordinal(fn, installs=False), tuple(args), nprocs, join, daemon, start_method)
        return
    count = _number(settings.rank_count, "TPU_NUM_DEVICES", "GPU_NUM_DEVICES", "CPU_NUM_DEVICES") or 1
    count = count if nprocs is None else settings.read("nprocs", nprocs, settings.rank_count)
    # Before the spawn, XRT's shards are hosts.
    hosts = _number(settings.rank_count, "XRT_HOST_WORLD_SIZE", "XRT_SHARD_WORLD_SIZE") or 1
    host = _number(settings.rank_number, "XRT_HOST_ORDINAL", "XRT_SHARD_ORDINAL")
    if hosts > 1 and host is None:
        raise ConfigError(f"XRT's variables say that there are {hosts} hosts, but XRT_HOST_ORDINAL is not set")
    outer = None if hosts > 1 else _outer_launch()
    if outer:
        host, hosts = outer.rank, outer.world_size
    if count == 1:
        if hosts > 1 and not outer:
            os.environ.update(_variables(0, 1, host or 0, hosts))
        fn(host or 0, *args)
        return
    before = {name: value for name, value in os.environ.items() if name.startswith(_AS_BEFORE)}
    spawning.spawn(_run, (count, host or 0, hosts, before, outer, fn, *args), count)


def _outer_launch() -> Launch | None:
    """Returns the launch of a launcher that has started several processes like this one, if there is one."""
    given = settings.Settings.load({})
    if not (given.world_size or detect(dataclasses.replace(given, master=None)).world_size > 1):
        return None
    launch = detect(given)
    launch = dataclasses.replace(launch, rank=world.rank()) if launch.rank is None else launch
    return launch if launch.world_size > 1 else None


def _variables_of(launch: Launch) -> dict[str, str]:
    """Returns the variables that describe a launch to a process."""
    values = {
        "RANK": launch.rank,
        "WORLD_SIZE": launch.world_size,
        "LOCAL_RANK": launch.local_rank,
        "LOCAL_WORLD_SIZE": launch.local_world_size,
        "MASTER_ADDR": launch.host,
        # The ordinals cannot see the outer launcher's identity. Its port they have already.
        "MESHKIT_JOB": launch.job if launch.identity else None,
        "MESHKIT_MASTER": launch.served_at,
    }
    return {name: str(value) for name, value in values.items() if value is not None}


def _number(parse: Callable[[str], int], *names: str) -> int | None:
    """Returns the number in the first of the named variables that is set."""
    given = (name for name in names if settings.tidy(os.environ.get(name)))
    return next((settings.read(name, os.environ[name], parse) for name in given), None)


def _variables(local: int, count: int, host: int, hosts: int) -> dict[str, str]:
    """Returns XRT's variables for ordinal `local` of the `count` on one of several hosts."""
    return {
        "XRT_SHARD_ORDINAL": str(host * count + local),
        "XRT_SHARD_LOCAL_ORDINAL": str(local),
        "XRT_SHARD_WORLD_SIZE": str(hosts * count),
        "XRT_HOST_ORDINAL": str(host),
        "XRT_HOST_WORLD_SIZE": str(hosts),
    }


def _run(
    local: int,
    count: int,
    host: int,
    hosts: int,
    before: dict[str, str],
    outer: Launch | None,
    fn: Callable[..., Any],
    *args: Any,
) -> None:
    """Runs `fn` in one ordinal's process, with the variables that make it a rank of the whole world."""
    if hosts > 1:
        for name in _ONE_HOST + _AS_BEFORE:
            os.environ.pop(name, None)
        os.environ.update(before | (_variables_of(outer.split(local, count)) if outer else {}))
    os.environ.update(_variables(local, count, host, hosts))
    spawning.expose_script_classes(fn)
    fn(host * count + local, *args)
