"""Serves the stores: who holds each, when it is freed, and the requests that wait for keys."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import logging
import sqlite3
import time
from collections.abc import AsyncIterator

from google.protobuf.message import DecodeError

from meshkit.errors import ConfigError
from meshkit.master.services.store_database import Stores
from meshkit.protocol import STORE_READS, STORE_WAITS
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb

_log = logging.getLogger("meshkit.master")

_LONGEST_WAIT = 60.0
# Room in a request for keys, beside values that fill the quota.
_REQUEST_SLACK = 1 << 20


def _storage_failure(error: Exception, name: str) -> str:
    """Logs a failure of the database, and returns its text. Jobs that need no store are served all the same."""
    text = f"the master's storage has failed ({error}): check the disk of its --state-dir"
    _log.error("store '%s': %s", printable(name, 200), text, extra={"event": "storage_failed", "job": name})
    return text


class StoreService:
    """Keeps each store for as long as a client holds it, and for `grace` seconds more, to ride out an outage."""

    def __init__(self, stores: Stores, grace: float, most_stores: int) -> None:
        self.stores = stores
        self._grace = grace
        self._most_stores = most_stores
        self._held: dict[int, str] = {}  # by connection
        self._holders: collections.Counter[str] = collections.Counter()
        self._unheld_since = dict.fromkeys(stores.epochs, 0.0)
        self._waiters: dict[tuple[str, str], set[asyncio.Event]] = {}  # by store and key

    def hold(self, connection: int, hold: pb.StoreHold, now: float) -> pb.ToRank:
        """Lets a stream hold a store, which is made if need be. Returns the answer or the refusal."""
        name, epochs = hold.name, self.stores.epochs
        try:
            self.stores.open()
        except (OSError, sqlite3.Error, ConfigError) as error:
            return pb.ToRank(refusal=pb.Refusal(reason=_storage_failure(error, name)))
        if len(epochs) > len(self._holders) + len(self._unheld_since):  # the file could not be opened until now
            self._unheld_since = dict.fromkeys(epochs, now)
        if hold.epoch and epochs.get(name) != hold.epoch:
            reason = (
                f"the keys of the store '{printable(name, 200)}' were lost: the master restarted, or did not hear "
                "from the job for too long. Start meshkit-master with --state-dir to keep them across restarts"
            )
            return pb.ToRank(refusal=pb.Refusal(reason=reason))
        if name not in epochs:
            if len(epochs) >= self._most_stores:
                reason = f"the master has {len(epochs)} stores, which is its limit. Raise its --max-jobs"
                return pb.ToRank(refusal=pb.Refusal(reason=reason))
            try:
                self.stores.create(name)
            except sqlite3.Error as error:
                return pb.ToRank(refusal=pb.Refusal(reason=_storage_failure(error, name)))
        self._held[connection] = name
        self._holders[name] += 1
        self._unheld_since.pop(name, None)
        return pb.ToRank(hold=pb.StoreHold(name=name, epoch=epochs[name], quota=self.stores.quota))

    def dropped(self, connection: int, now: float) -> None:
        if (name := self._held.pop(connection, None)) is not None:
            self._holders[name] -= 1
            if not self._holders[name]:
                del self._holders[name]
                self._unheld_since[name] = now

    def tick(self, now: float) -> None:
        for name, since in list(self._unheld_since.items()):
            if now < since + self._grace:
                break  # they are in order of time
            del self._unheld_since[name]
            try:
                self.stores.free(name)
            except sqlite3.Error as error:
                _storage_failure(error, name)
                self._unheld_since[name] = now

    async def answer(self, chunks: AsyncIterator[bytes]) -> pb.StoreReply:
        """Reads one request and returns its reply, after waiting for its keys if it asks for that."""
        data = bytearray()
        async for chunk in chunks:
            data += chunk
            if len(data) > self.stores.quota + _REQUEST_SLACK:
                return pb.StoreReply(error="the request is larger than a store may be")
        try:
            request = pb.StoreRequest.FromString(bytes(data))
        except DecodeError:
            return pb.StoreReply(error="the request is malformed")
        waits = request.verb in STORE_WAITS
        until = time.monotonic() + min(_LONGEST_WAIT, request.seconds)
        try:
            reply = self.stores.answer(request)
            while waits and reply.missing and time.monotonic() < until:
                await self._key_or_deadline((request.name, reply.missing[0]), until)
                reply = self.stores.answer(request)
        except sqlite3.Error as error:
            return pb.StoreReply(error=_storage_failure(error, request.name))
        if request.verb not in STORE_READS:
            for key in request.keys:
                for waiter in self._waiters.get((request.name, key), ()):
                    waiter.set()
        return reply

    async def _key_or_deadline(self, entry: tuple[str, str], until: float) -> None:
        waiter = asyncio.Event()
        self._waiters.setdefault(entry, set()).add(waiter)
        try:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(waiter.wait(), until - time.monotonic())
        finally:
            self._waiters[entry].discard(waiter)
            if not self._waiters[entry]:
                del self._waiters[entry]
