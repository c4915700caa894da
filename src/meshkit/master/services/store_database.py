"""Key-value stores in SQLite: in memory, or in a file that outlives the master."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import secrets
import sqlite3
from collections.abc import Iterable
from pathlib import Path

from meshkit.errors import ConfigError
from meshkit.protocol import STORE_READS
from meshkit.text import format_size, printable
from meshkit.v1 import master_pb2 as pb

FORMAT = 1
FILE_NAME = "stores.sqlite3"
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE stores (epoch INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, size INTEGER NOT NULL DEFAULT 0);
    CREATE TABLE entries (
        epoch INTEGER NOT NULL REFERENCES stores ON DELETE CASCADE, key TEXT NOT NULL, value BLOB NOT NULL,
        PRIMARY KEY (epoch, key)
    );
    CREATE TABLE receipts (
        epoch INTEGER NOT NULL REFERENCES stores ON DELETE CASCADE, client TEXT NOT NULL,
        sequence INTEGER NOT NULL, reply BLOB NOT NULL,
        PRIMARY KEY (epoch, client)
    );
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
# This needs no new format: a release without queues ignores the table, and frees its rows with their store.
_QUEUES = """
    BEGIN;
    CREATE TABLE IF NOT EXISTS items (
        place INTEGER PRIMARY KEY, epoch INTEGER NOT NULL REFERENCES stores ON DELETE CASCADE,
        key TEXT NOT NULL, value BLOB NOT NULL
    );
    CREATE INDEX IF NOT EXISTS items_by_queue ON items (epoch, key);
    COMMIT;
"""
# What an entry costs beside its key and value, so that empty ones count too.
_ENTRY_SIZE = 32
_Verb = pb.StoreRequest


class _RefusedError(Exception):
    """Raised for a request that cannot be met. It rolls back the request's transaction."""


def _lock(directory: str) -> int:
    """Locks the directory against other masters, and returns the descriptor that holds the lock."""
    Path(directory).mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise ConfigError(f"cannot keep state in {directory}: another master uses it") from None
    return descriptor


def _open(path: str) -> sqlite3.Connection:
    """Opens a database.

    It writes nothing to one that is in order, so that stores can be read while the disk is full.
    """
    database = sqlite3.connect(path, timeout=0)
    try:
        _prepare(database, path)
    except BaseException:
        database.close()
        raise
    return database


def _prepare(database: sqlite3.Connection, path: str) -> None:
    database.execute("PRAGMA locking_mode = EXCLUSIVE")
    (found,) = database.execute("PRAGMA user_version").fetchone()
    if found == 0:
        database.execute("PRAGMA auto_vacuum = FULL")
    for setting in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        database.execute(f"PRAGMA {setting}")
    if found == 0:
        database.executescript(_SCHEMA)
    elif found != FORMAT:
        raise ConfigError(f"{path} has format {found}, and this release reads format {FORMAT}: upgrade meshkit")
    if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
        raise sqlite3.DatabaseError(f"{FILE_NAME} is damaged")
    database.executescript(_QUEUES)


class Stores:
    """All the stores of one master. Each is known by its epoch, a random number that is new when it starts empty.

    A change and its receipt are one transaction, so a retry is recognised even after a crash. A method that raises
    sqlite3.Error, as on a full disk, has changed nothing.
    """

    def __init__(self, directory: str | None, quota: int, total_quota: int) -> None:
        self.quota = quota
        self._total_quota = total_quota
        self._directory = directory
        self._lock = -1
        self._opened: sqlite3.Connection | None = None
        self.epochs: dict[str, int] = {}
        self.size = 0
        try:
            # The disk may have room again by the time that a store is wanted. Jobs that want none are served meanwhile.
            with contextlib.suppress(sqlite3.OperationalError):
                self.open()
        except (OSError, sqlite3.Error) as error:
            self.close()
            raise ConfigError(f"cannot keep state in {directory}: {error}; choose another --state-dir") from None

    def open(self) -> None:
        """Opens the database, unless that has been done."""
        if self._opened:
            return
        path = ":memory:"
        if self._directory is not None:
            path = os.path.join(self._directory, FILE_NAME)
            try:
                if self._lock < 0:
                    self._lock = _lock(self._directory)
                os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise sqlite3.OperationalError(error.strerror) from None
                raise
        database = _open(path)
        self.epochs.update(database.execute("SELECT name, epoch FROM stores"))
        self.size = database.execute("SELECT coalesce(sum(size), 0) FROM stores").fetchone()[0]
        self._opened = database

    @property
    def _database(self) -> sqlite3.Connection:
        assert self._opened is not None, "a store is held before it is used"
        return self._opened

    def create(self, name: str) -> None:
        epoch = secrets.randbits(62) + 1
        with self._database:
            self._database.execute("INSERT INTO stores (epoch, name) VALUES (?, ?)", (epoch, name))
        self.epochs[name] = epoch

    def free(self, name: str) -> None:
        size = self._size_of(self.epochs[name])
        with self._database:
            self._database.execute("DELETE FROM stores WHERE name = ?", (name,))
        del self.epochs[name]
        self.size -= size

    def close(self) -> None:
        if self._opened:
            self._opened.close()
        if self._lock >= 0:
            os.close(self._lock)
        self._opened, self._lock = None, -1

    def answer(self, request: pb.StoreRequest) -> pb.StoreReply:
        if self.epochs.get(request.name) != request.epoch:
            return pb.StoreReply(lost=True)
        try:
            return self._read(request) if request.verb in STORE_READS else self._change_once(request)
        except _RefusedError as error:
            return pb.StoreReply(error=str(error))
        except (IndexError, ValueError, OverflowError):
            return pb.StoreReply(error="the request is malformed")

    def _read(self, request: pb.StoreRequest) -> pb.StoreReply:
        run, epoch, keys = self._database.execute, request.epoch, request.keys
        match request.verb:
            case _Verb.LIST:
                rows = run("SELECT key FROM entries WHERE epoch = ?", (epoch,))
                return pb.StoreReply(values=[key.encode() for (key,) in rows])
            case _Verb.QUEUE_LEN:
                (length,) = run("SELECT count(*) FROM items WHERE epoch = ? AND key = ?", (epoch, keys[0])).fetchone()
                return pb.StoreReply(values=[b"%d" % length])
            case _Verb.GET:
                missing = self._missing(epoch, keys, "entries")
                values = [] if missing else [self._get(epoch, key) or b"" for key in keys]
                return pb.StoreReply(missing=missing, values=values)
            case _Verb.QUEUE_WAIT:
                return pb.StoreReply(missing=self._missing(epoch, keys, "items"))
        return pb.StoreReply(missing=self._missing(epoch, self._missing(epoch, keys, "entries"), "items"))

    def _missing(self, epoch: int, keys: Iterable[str], table: str) -> list[str]:
        exists = f"SELECT 1 FROM {table} WHERE epoch = ? AND key = ? LIMIT 1"
        return [key for key in keys if not self._database.execute(exists, (epoch, key)).fetchone()]

    def _change_once(self, request: pb.StoreRequest) -> pb.StoreReply:
        """Makes a change, unless the client's last receipt shows that it has been made."""
        database = self._database
        who = (request.epoch, str(request.client))
        last = database.execute("SELECT sequence, reply FROM receipts WHERE epoch = ? AND client = ?", who).fetchone()
        if last and request.sequence <= last[0]:
            return pb.StoreReply.FromString(last[1])
        before = self._size_of(request.epoch)
        with database:
            reply = self._change(request)
            growth = self._size_of(request.epoch) - before
            if growth > 0 and (before + growth > self.quota or self.size + growth > self._total_quota):
                raise _RefusedError(
                    f"the store is full: one may hold {format_size(self.quota)}, and all of this master's "
                    f"{format_size(self._total_quota)}. Delete keys, or raise the master's --store-quota"
                )
            receipt = (*who, request.sequence, reply.SerializeToString())
            database.execute("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?)", receipt)
        self.size += growth
        return reply

    def _change(self, request: pb.StoreRequest) -> pb.StoreReply:
        epoch = request.epoch
        if request.verb == _Verb.SET:
            for key, value in zip(request.keys, request.values, strict=True):
                self._put(epoch, key, value)
            return pb.StoreReply()
        key = request.keys[0]
        current = self._get(epoch, key)
        match request.verb:
            case _Verb.APPEND:
                self._put(epoch, key, (current or b"") + request.values[0])
                return pb.StoreReply()
            case _Verb.ADD:
                try:
                    total = b"%d" % (int(current or 0) + request.amount)
                except ValueError:
                    raise _RefusedError(f"the key {printable(key, 200)} holds no number to add to") from None
                self._put(epoch, key, total)
                return pb.StoreReply(values=[total])
            case _Verb.COMPARE_SET:
                expected, desired = request.values
                if (current or b"") != expected:  # as torch's TCPStore does, a missing key echoes the expectation
                    return pb.StoreReply(values=[expected if current is None else current])
                self._put(epoch, key, desired)
                return pb.StoreReply(values=[desired])
            case _Verb.DELETE:
                self._put(epoch, key, None)
                return pb.StoreReply(missing=[key] if current is None else [])
            case _Verb.QUEUE_PUSH:
                return self._push(epoch, key, request.values[0])
            case _Verb.QUEUE_POP:
                return self._pop(epoch, key)
        raise _RefusedError("the request is malformed")

    def _push(self, epoch: int, key: str, value: bytes) -> pb.StoreReply:
        self._database.execute("INSERT INTO items (epoch, key, value) VALUES (?, ?, ?)", (epoch, key, value))
        self._grow(epoch, _ENTRY_SIZE + len(key) + len(value))
        return pb.StoreReply()

    def _pop(self, epoch: int, key: str) -> pb.StoreReply:
        oldest = "SELECT place, value FROM items WHERE epoch = ? AND key = ? ORDER BY place LIMIT 1"
        if not (row := self._database.execute(oldest, (epoch, key)).fetchone()):
            return pb.StoreReply(missing=[key])
        self._database.execute("DELETE FROM items WHERE place = ?", (row[0],))
        self._grow(epoch, -(_ENTRY_SIZE + len(key) + len(row[1])))
        return pb.StoreReply(values=[row[1]])

    def _size_of(self, epoch: int) -> int:
        return int(self._database.execute("SELECT size FROM stores WHERE epoch = ?", (epoch,)).fetchone()[0])

    def _get(self, epoch: int, key: str) -> bytes | None:
        row = self._database.execute("SELECT value FROM entries WHERE epoch = ? AND key = ?", (epoch, key)).fetchone()
        return bytes(row[0]) if row else None

    def _put(self, epoch: int, key: str, value: bytes | None) -> None:
        """Sets a key, or deletes it if `value` is None."""
        run = self._database.execute
        entry = (epoch, key)
        old = run("SELECT length(value) FROM entries WHERE epoch = ? AND key = ?", entry).fetchone()
        growth = -(_ENTRY_SIZE + len(key) + old[0]) if old else 0
        if value is None:
            run("DELETE FROM entries WHERE epoch = ? AND key = ?", entry)
        else:
            run("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", (*entry, value))
            growth += _ENTRY_SIZE + len(key) + len(value)
        self._grow(epoch, growth)

    def _grow(self, epoch: int, growth: int) -> None:
        self._database.execute("UPDATE stores SET size = size + ? WHERE epoch = ?", (growth, epoch))
