"""torch_xla as a launcher. It sets no variables, and may run several ranks as threads of one process."""

from __future__ import annotations

import dataclasses
import os
import sys
from typing import Any

from meshkit.launch.detect import Launch, detect
from meshkit.settings import Settings


def _runtime() -> Any | None:
    """Only once its spawn has set up replicas. To ask earlier would start the runtime, and so forbid the spawn."""
    runtime = sys.modules.get("torch_xla.runtime")
    native = getattr(sys.modules.get("torch_xla"), "_XLAC", None)
    if runtime and native and native._xla_runtime_is_initialized() and native._xla_get_replication_devices_count():
        return runtime
    return None


def thread_ordinal() -> int | None:
    """The calling thread's ordinal, if this process has several."""
    runtime = _runtime()
    return runtime.global_ordinal() if runtime and runtime.addressable_device_count() > 1 else None


def detect_with_ordinals(settings: Settings) -> Launch:
    """Ranks are ordinals, unless the settings give them. A launcher further out still says where rank 0 is."""
    runtime = _runtime()
    if runtime is None or runtime.global_device_count() == 1 or settings.rank is not None or settings.world_size:
        return detect(settings)
    rank, size = runtime.global_ordinal(), runtime.global_device_count()
    launch = detect(dataclasses.replace(settings, rank=rank, world_size=size))
    launch = dataclasses.replace(
        launch,
        origin=f"torch_xla's ordinal {rank} of {size}",
        local_rank=runtime.local_ordinal(),
        local_world_size=runtime.local_device_count(),
    )
    if launch.identity or not launch.one_host:
        return launch
    identity = f"xla-{os.getpid() if runtime.addressable_device_count() == size else os.getppid()}"
    return dataclasses.replace(launch, identity=identity, job=settings.job or identity)
