"""`xmp.spawn`, which starts a process for each of this host's ordinals."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import meshkit
from meshkit import internal, settings
from meshkit.compat.xla.installing import Ordinal
from meshkit.errors import ConfigError

# `meshkit.spawn` changes these too, and the ordinals of several hosts need them as they were.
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
    outer = None if hosts > 1 else internal.outer_launch()
    if outer:
        host, hosts = outer.rank, outer.world_size
    if count == 1:
        if hosts > 1 and not outer:
            os.environ.update(_variables(0, 1, host or 0, hosts))
        fn(host or 0, *args)
        return
    before = {name: value for name, value in os.environ.items() if name.startswith(_AS_BEFORE)}
    meshkit.spawn(_run, (count, host or 0, hosts, before, outer, fn, *args), count)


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
    outer: internal.Launch | None,
    fn: Callable[..., Any],
    *args: Any,
) -> None:
    """Runs `fn` in one ordinal's process, with the variables that make it a rank of the whole world."""
    if hosts > 1:
        for name in internal.ONE_HOST_VARIABLES + _AS_BEFORE:
            os.environ.pop(name, None)
        os.environ.update(before | (internal.variables_of(outer.split(local, count)) if outer else {}))
    os.environ.update(_variables(local, count, host, hosts))
    internal.expose_script_classes(fn)
    fn(host * count + local, *args)
