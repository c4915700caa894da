"""`watch()`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from meshkit import interrupts
from meshkit.core.eager import eager
from meshkit.settings import Settings
from meshkit.text import describe_exception, warn

if TYPE_CHECKING:
    from meshkit.watching.watcher import Watcher

_watchers: dict[int, Watcher] = {}  # by pid, since a forked child may become a rank of its own


@eager
def watch() -> None:
    """Explains hangs and failures in the script's own torch.distributed calls, on NCCL or Gloo.

    Call it on every rank, before or after `init_process_group`. It returns at once, makes no collective call, and never
    ends the job or raises into it. Calling it again changes nothing.
    """
    try:
        # gRPC is loaded only now.
        from meshkit.watching.watcher import Watcher

        if os.getpid() not in _watchers:
            _watchers[os.getpid()] = Watcher(Settings.load({}))
    except Exception as error:
        interrupts.reraise_interrupt(error)
        warn(f"this process is not watched: {describe_exception(error)}")


def wake_watcher() -> None:
    if watcher := _watchers.get(os.getpid()):
        watcher.wake()
