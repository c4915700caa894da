"""Shortens Python's switch interval while a worker moves bulk data.

Each system call and each sum gives up the GIL. Beside a script that is busy in Python, the worker would get it back
only after the interval, 5 ms by default, and so move about 100 MB a second.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

_SHORT = 0.00002
# Python cuts an interval down to whole microseconds.
_ROUNDING = 1e-7


class _SwitchInterval:
    """Counts the transfers that need the short interval, and restores the script's after the last."""

    def __init__(self) -> None:
        # The garbage collector may close a call's steps on a thread that is in here.
        self._lock = threading.RLock()
        self._users = 0
        self._original = 0.0
        self._shortened = 0.0

    @contextlib.contextmanager
    def shortened(self) -> Iterator[None]:
        """Shortens the interval for the length of a block. One that the script sets meanwhile stays."""
        with self._lock:
            if not self._users:
                self._original = sys.getswitchinterval()
                sys.setswitchinterval(min(self._original, _SHORT))
                self._shortened = sys.getswitchinterval()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users and sys.getswitchinterval() == self._shortened:
                    sys.setswitchinterval(self._original + _ROUNDING)


short_switch_interval = _SwitchInterval().shortened
