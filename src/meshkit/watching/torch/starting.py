"""`watch()`, which starts a watcher in this process and arranges for one in each of its children."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

from meshkit.process import interrupts
from meshkit.process.no_compile import no_compile
from meshkit.settings import Settings
from meshkit.text import describe_exception, warn

if TYPE_CHECKING:
    from meshkit.watching.torch.watcher import Watcher

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_watchers: dict[int, Watcher] = {}  # by pid, since a forked child may become a rank of its own


@no_compile
def watch() -> None:
    """Explains hangs and failures in the script's own torch.distributed calls, on NCCL or Gloo.

    Call it on every rank, or before the script starts its ranks, and best before `init_process_group`. It returns at
    once, makes no collective call, and never ends the job or raises into it. Calling it again changes nothing.
    """
    _start(is_forked=False)


def wake_watcher() -> None:
    if watcher := _watchers.get(os.getpid()):
        watcher.wake()


def _start(is_forked: bool) -> None:
    try:
        # gRPC is loaded only now.
        from meshkit.watching.torch import recorder
        from meshkit.watching.torch.watcher import Watcher

        if os.getpid() not in _watchers:
            if not is_forked:
                recorder.turn_on()
            _watchers[os.getpid()] = Watcher(Settings.load({}), is_forked)
            _watch_children()
    except Exception as error:
        interrupts.reraise_interrupt(error)
        warn(f"this process is not watched: {describe_exception(error)}")


@functools.cache
def _watch_children() -> None:
    """Has forked children and new Python processes watched too. Any may become a rank or a DataLoader's worker.

    Such a child has the watching thread, but contacts nobody unless it becomes a rank.
    """
    os.register_at_fork(after_in_child=functools.partial(_start, is_forked=True))
    path = os.environ.get("PYTHONPATH", "")
    if _STARTUP not in path.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, path]))
