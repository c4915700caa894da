"""The group behind `hvd`, and the order of its calls.

Horovod can start any collective in the background, and meshkit only those in place. The rest run on a thread
of the adapter's, and while that has work, later calls queue behind it.
"""

from __future__ import annotations

import collections
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from meshkit import Group

T = TypeVar("T")


class Job:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.local_ranks: list[int] = group.all_gather(group.local_rank(), tag="hvd.init")
        self._lock = threading.Lock()
        # A call stays here until it has ended. The thread lives only while there is one.
        self._backlog: collections.deque[tuple[Callable[[Group], Any], Future[Any]]] = collections.deque()
        self._thread: threading.Thread | None = None

    def idle_group(self) -> Group:
        """The group, once the adapter's thread has done with it."""
        if self._thread:
            self._thread.join()
        return self.group

    def finish(self) -> None:
        if sys.exc_info()[1] is None:  # a failing rank must not wait for peers that wait for it
            self.idle_group()

    def has_backlog(self) -> bool:
        return bool(self._backlog)

    def start(self, call: Callable[[Group], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._backlog.append((call, future))
            if len(self._backlog) == 1:
                # A daemon, since an executor's thread would keep a failed script alive while it waits for peers.
                self._thread = threading.Thread(target=self._work_off, name="meshkit-horovod", daemon=True)
                self._thread.start()
        return future

    def _work_off(self) -> None:
        while True:
            call, future = self._backlog[0]
            try:
                future.set_result(call(self.group))
            except BaseException as error:
                future.set_exception(error)
            with self._lock:
                self._backlog.popleft()
                if not self._backlog:
                    return
