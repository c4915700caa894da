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
    def __init__(self) -> None:
        # The garbage collector may close a call's steps on a thread that is in here.
        self._lock = threading.RLock()
        self._users = 0
        self._scripts = self._own = 0.0

    @contextlib.contextmanager
    def shortened(self) -> Iterator[None]:
        """An interval that the script sets meanwhile stays."""
        with self._lock:
            if not self._users:
                self._scripts = sys.getswitchinterval()
                sys.setswitchinterval(min(self._scripts, _SHORT))
                self._own = sys.getswitchinterval()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users and sys.getswitchinterval() == self._own:
                    sys.setswitchinterval(self._scripts + _ROUNDING)


short_switch_interval = _SwitchInterval().shortened
