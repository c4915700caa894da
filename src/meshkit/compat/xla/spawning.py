"""`xmp.spawn`."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from meshkit import settings
from meshkit.compat.xla.installing import Ordinal
from meshkit.errors import ConfigError
from meshkit.launch import rundir, spawning

# What makes the ranks of `meshkit.spawn` a job of one host.
_ONE_HOST = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", rundir.VARIABLE)
_AS_BEFORE = ("MASTER_ADDR", "MASTER_PORT", "MESHKIT_TOKEN", "MESHKIT_JOB")


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Runs `fn(ordinal, *args)` for each of this host's ordinals. With `nprocs=1`, it runs here.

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
    if count == 1:
        if hosts > 1:
            os.environ.update(_variables(0, 1, host or 0, hosts))
        fn(host or 0, *args)
        return
    outer = {name: os.environ[name] for name in _AS_BEFORE if name in os.environ}
    spawning.spawn(_run, (count, host or 0, hosts, outer, fn, *args), count)


def _number(parse: Callable[[str], int], *names: str) -> int | None:
    given = (name for name in names if settings.tidy(os.environ.get(name)))
    return next((settings.read(name, os.environ[name], parse) for name in given), None)


def _variables(local: int, count: int, host: int, hosts: int) -> dict[str, str]:
    return {
        "XRT_SHARD_ORDINAL": str(host * count + local),
        "XRT_SHARD_LOCAL_ORDINAL": str(local),
        "XRT_SHARD_WORLD_SIZE": str(hosts * count),
        "XRT_HOST_ORDINAL": str(host),
        "XRT_HOST_WORLD_SIZE": str(hosts),
    }


def _run(
    local: int, count: int, host: int, hosts: int, outer: dict[str, str], fn: Callable[..., Any], *args: Any
) -> None:
    if hosts > 1:
        for name in _ONE_HOST + _AS_BEFORE:
            os.environ.pop(name, None)
        os.environ.update(outer)
    os.environ.update(_variables(local, count, host, hosts))
    spawning.expose_script_classes(fn)
    fn(host * count + local, *args)
