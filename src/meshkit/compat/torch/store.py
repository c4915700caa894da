"""A `torch.distributed.Store` on the master, and the `meshkit://HOST:PORT` init method that makes one."""

from __future__ import annotations

import contextlib
import secrets
import sys
import threading
import time
import urllib.parse
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from meshkit import internal
from meshkit.compat.torch import lifetime
from meshkit.errors import ConfigError, MeshError
from meshkit.settings import Settings
from meshkit.v1.master_pb2 import StoreReply, StoreRequest

__all__ = ["Store"]

Value = bytes | str
_Base: Any = dist.Store  # type: ignore[attr-defined]
_StoreError = getattr(dist, "DistStoreError", RuntimeError)  # from torch 2.2
_QueueEmptyError = getattr(dist, "QueueEmptyError", _StoreError)  # from torch 2.8
# torch gives no word when it lets go of a store.
_LOOK_EVERY = 0.25


def _bytes(value: Value) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


@contextlib.contextmanager
def _as_torchs_errors() -> Iterator[None]:
    try:
        yield
    except MeshError as error:
        raise _StoreError(str(error)) from error


def _seconds(timeout: timedelta) -> float:
    return timeout.total_seconds() or float("inf")  # to torch, zero means no limit


class Store(_Base):  # type: ignore[misc]
    """A store on a master, which behaves as a TCPStore does. All clients that give the same `job` share its keys.

    The keys are freed once the last client has been gone for the master's liveness timeout.
    `settings` are those of `meshkit.init`.
    """

    # Whether it writes its keys again to a master that has restarted without them.
    _rewrites = False

    def __init__(
        self, master: str | None, job: str, *, timeout: timedelta = timedelta(minutes=5), **settings: Any
    ) -> None:
        lifetime.check_layout()
        super().__init__()
        given = Settings.load({"master": master, "job": job, **settings})
        if given.master is None or given.job is None:
            raise ConfigError("a Store needs a master, as HOST:PORT or in MESHKIT_MASTER, and a job name")
        self.set_timeout(timeout)
        self._settings = given
        self._client = internal.open_store(given, given.job, self._rewrites)
        try:
            self.check([])
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Lets go of the keys. So does dropping the store, once no `PrefixStore` or process group uses it either."""
        self._client.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or "_client" not in vars(self):  # at the exit, the modules may have been emptied
            return
        if self._client.is_closed:
            lifetime.keep_if_held(self)
        elif lifetime.is_held(self):
            weakref.finalize(self, self._client.close).atexit = False
            threading.Thread(target=self._outlast_torch, name="meshkit-store", daemon=True).start()
        else:
            self.close()

    def _outlast_torch(self) -> None:
        """Keeps this object alive, from a thread's frame, until torch lets go of it."""
        while lifetime.is_held(self):
            time.sleep(_LOOK_EVERY)

    def _call(
        self,
        verb: StoreRequest.Verb,
        keys: Sequence[str],
        *values: Value,
        amount: int = 0,
        timeout: timedelta | None = None,
    ) -> StoreReply:
        request = StoreRequest(verb=verb, keys=keys, values=map(_bytes, values), amount=amount)
        with _as_torchs_errors():
            return self._client.call(request, _seconds(self.timeout if timeout is None else timeout))

    def set(self, key: str, value: Value) -> None:
        self._call(StoreRequest.SET, [key], value)

    def multi_set(self, keys: Sequence[str], values: Sequence[Value]) -> None:
        self._call(StoreRequest.SET, keys, *values)

    def get(self, key: str) -> bytes:
        return self._call(StoreRequest.GET, [key]).values[0]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return list(self._call(StoreRequest.GET, keys).values)

    def add(self, key: str, amount: int) -> int:
        return int(self._call(StoreRequest.ADD, [key], amount=amount).values[0])

    def append(self, key: str, value: Value) -> None:
        self._call(StoreRequest.APPEND, [key], value)

    def compare_set(self, key: str, expected_value: Value, desired_value: Value) -> bytes:
        return self._call(StoreRequest.COMPARE_SET, [key], expected_value, desired_value).values[0]

    def check(self, keys: Sequence[str]) -> bool:
        return not self._call(StoreRequest.CHECK, keys).missing

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._call(StoreRequest.WAIT, keys, timeout=timeout)

    def delete_key(self, key: str) -> bool:
        return not self._call(StoreRequest.DELETE, [key]).missing

    def list_keys(self) -> list[str]:
        return [key.decode() for key in self._call(StoreRequest.LIST, []).values]

    def num_keys(self) -> int:
        return len(self.list_keys())

    def queue_push(self, key: str, value: Value) -> None:
        self._call(StoreRequest.QUEUE_PUSH, [key], value)

    def queue_pop(self, key: str, block: bool = True) -> bytes:
        if block:
            with _as_torchs_errors():
                return self._client.pop(key, _seconds(self.timeout))
        reply = self._call(StoreRequest.QUEUE_POP, [key])
        if reply.missing:
            raise _QueueEmptyError(f"queue is empty: {key!r:.200}")
        return reply.values[0]

    def queue_len(self, key: str) -> int:
        return int(self._call(StoreRequest.QUEUE_LEN, [key]).values[0])

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> Store:
        return self  # threads can share it, since a call that waits holds up no other

    # torch's C++ side looks for these two under its own names.
    deleteKey, getNumKeys = delete_key, num_keys


def from_url(url: str, timeout: timedelta = timedelta(minutes=5), **_: Any) -> Iterator[tuple[Store, int, int]]:
    """Yields the store, the rank and the world size for `init_process_group(init_method="meshkit://...")`.

    The ranks first join as any job does. That checks them, and gives each attempt keys of its own.
    """
    parts = urllib.parse.urlsplit(url)
    query = dict(urllib.parse.parse_qsl(parts.query))
    if unknown := query.keys() - {"rank", "world_size", "job"}:
        raise ConfigError(f"a meshkit:// URL takes rank, world_size and job, not {', '.join(sorted(unknown))}")
    joining: dict[str, Any] = {name: value for name, value in query.items() if value != "-1"}
    with internal.connect_as_launched(parts.netloc, join_timeout=timeout, **joining) as group:
        name = group.broadcast(f"init_method/{secrets.token_hex(16)}", tag="store")
        store = Store(parts.netloc, name, timeout=timeout)
        group.barrier("store")
    yield store, group.rank(), group.world_size()
