"""Flushes torch_xla's lazy graph, if the script uses one."""

from __future__ import annotations

import sys


def flush() -> None:
    """Runs what is pending. Else each tensor read would run it anew, and other devices could wait for this one."""
    torch_xla = sys.modules.get("torch_xla")
    # To start the runtime would forbid a later spawn. Old releases cannot be asked, and have no `sync`.
    if torch_xla and getattr(torch_xla._XLAC, "_xla_runtime_is_initialized", lambda: True)():
        (getattr(torch_xla, "sync", None) or torch_xla.core.xla_model.mark_step)()
