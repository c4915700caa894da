"""Treats torch_xla as a launcher.

It sets no rank in a variable, and may run several ranks as threads of one process.
"""

from __future__ import annotations

import dataclasses
import os
import sys
import zlib
from typing import Any

from meshkit import addresses
from meshkit.launch.detect import detect
from meshkit.launch.launch import Launch
from meshkit.launch.sources import started_xla_runtime
from meshkit.launch.variables import rank_in, text, variable
from meshkit.settings import Settings


def _runtime() -> Any | None:
    """Returns torch_xla's runtime, once its spawn has set up replicas."""
    runtime = started_xla_runtime()
    return runtime if runtime and sys.modules["torch_xla"]._XLAC._xla_get_replication_devices_count() else None


def thread_ordinal() -> int | None:
    """Returns the calling thread's ordinal, if this process has several."""
    runtime = _runtime()
    return runtime.global_ordinal() if runtime and runtime.addressable_device_count() > 1 else None


def detect_with_ordinals(settings: Settings) -> Launch:
    """Returns this thread's launch: `detect`, but under torch_xla the ranks are its ordinals.

    The settings may still give the rank, and a launcher further out may still say where the master is.
    """
    runtime = _runtime()
    if runtime is None or settings.rank is not None or settings.world_size:
        return detect(settings)
    rank, size = runtime.global_ordinal(), runtime.global_device_count()
    if size == 1:
        return dataclasses.replace(detect(settings), provisional=False, variables=())
    local_rank, local_size = runtime.local_ordinal(), runtime.local_device_count()
    origin = f"torch_xla's ordinal {rank} of {size}"
    # A runtime that knows only this host's devices may be one of several, each under a rank of another launcher.
    if local_size == size and detect(dataclasses.replace(settings, master=None)).world_size not in (1, size):
        outer = detect(settings).split(rank, size)
        return dataclasses.replace(outer, origin=f"{origin} under {outer.origin}")
    launch = detect(dataclasses.replace(settings, rank=rank, world_size=size))
    launch = dataclasses.replace(launch, origin=origin, local_rank=local_rank, local_world_size=local_size)
    launch = dataclasses.replace(launch, is_whole=True, is_local=launch.one_host)
    if not launch.one_host:
        launch, identity = _on_a_pod(launch)
    else:
        identity = f"xla-{os.getpid() if runtime.addressable_device_count() == size else os.getppid()}"
    if launch.identity or launch.torch_port or not identity:
        return launch
    return dataclasses.replace(launch, identity=identity, job=settings.job or identity)


def _on_a_pod(launch: Launch) -> tuple[Launch, str | None]:
    """Returns the launch with the master's host, and the pod's identity.

    Any host may have ordinal 0. But all list the pod's processes in one order, and know their own index in it.
    """
    listed, task = text("TPU_PROCESS_ADDRESSES"), rank_in("CLOUD_TPU_TASK_ID")
    first = variable("TPU_PROCESS_ADDRESSES", lambda each: addresses.parse_address(each.partition(",")[0]))
    if listed is None or first is None or task is None:
        return launch, None
    named = text("MASTER_ADDR")
    if named is None or named == first.host or addresses.is_loopback(named):  # as scripts set it for one host
        launch = dataclasses.replace(launch, host=first.host, on_host=task == 0)
    return launch, f"tpu-{zlib.crc32(listed.encode()):08x}"
