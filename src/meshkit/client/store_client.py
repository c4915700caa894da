"""A client of one key-value store on the master. It rides out outages, and makes each change exactly once."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time

from meshkit.addresses import Locator
from meshkit.client.master_stream import MasterConnection, MasterStream
from meshkit.client.reachability import UnreachableError
from meshkit.client.reconnecting import ReconnectingClient
from meshkit.errors import MeshError, MeshTimeoutError, PayloadError
from meshkit.protocol import STORE_READS, STORE_WAITS
from meshkit.settings import Settings
from meshkit.text import WarningSchedule, format_duration, format_size, printable, warn
from meshkit.v1 import master_pb2 as pb

# A long wait is made of short ones, so that a warning can come in between.
_LONGEST_POLL = 5.0
_RETRY_INTERVAL = 0.05


class StoreClient(ReconnectingClient):
    """Holds a store open with a lasting stream, and makes each request on a stream of its own.

    With `rewrite`, it answers the loss of the store by making its own changes again, as every client then must. That
    suits only a small store whose changes can be made in any order.
    """

    def __init__(self, settings: Settings, locate: Locator, name: str, rewrite: bool = False) -> None:
        super().__init__(settings, locate)
        self._name = name
        # This client's id and the number of its last change, by which the master recognises a retry.
        self._client = secrets.randbits(64)
        self._sequence = 0
        # The master's last answer, and the stream on which it came.
        self._hold = pb.StoreHold()
        self._holding: MasterStream | None = None
        # One change at a time, so that the master need remember only each client's last.
        self._change_lock = threading.Lock()
        # With `rewrite`: all its changes, and the epoch of the store that has them.
        self._changes: list[pb.StoreRequest] | None = [] if rewrite else None
        self._rewritten_for = 0
        self.start()

    @property
    def _is_established(self) -> bool:
        return bool(self._hold.epoch)

    def _opening(self, connection: MasterConnection) -> pb.FromRank:
        # Given an epoch, the master refuses rather than make an empty store in place of a lost one.
        return pb.FromRank(hold=pb.StoreHold(name=self._name, epoch=self._hold.epoch if self._changes is None else 0))

    def _handle(self, stream: MasterStream, message: pb.ToRank) -> None:
        if message.HasField("hold"):
            if message.hold.epoch != self._rewritten_for:
                for change in list(self._changes or ()):
                    change.epoch = message.hold.epoch
                    stream.connection.call_store(change, self.message_limit)
            self._rewritten_for = message.hold.epoch
            self._hold = message.hold
            self._holding = stream

    def close(self) -> None:
        self.hang_up()

    @property
    def is_closed(self) -> bool:
        return self._stopped.is_set()

    def pop(self, key: str, timeout: float) -> bytes:
        """Waits for the queue's next item. The wait is a request of its own, or it would hold up other changes."""
        started = time.monotonic()
        while True:
            reply = self.call(pb.StoreRequest(verb=pb.StoreRequest.QUEUE_POP, keys=[key]), timeout)
            if not reply.missing:
                return reply.values[0]
            self._ask(pb.StoreRequest(verb=pb.StoreRequest.QUEUE_WAIT, keys=[key]), timeout, started)

    def call(self, request: pb.StoreRequest, timeout: float) -> pb.StoreReply:
        """Makes a request, and returns its reply. `timeout` bounds the wait for keys, and for a master that is away."""
        if request.verb in STORE_READS:
            return self._ask(request, timeout, time.monotonic())
        with self._change_lock:
            request.client = self._client
            self._sequence += 1
            request.sequence = self._sequence
            reply = self._ask(request, timeout, time.monotonic())
            if self._changes is not None:
                self._changes.append(request)
            return reply

    def _ask(self, request: pb.StoreRequest, timeout: float, started: float) -> pb.StoreReply:
        """Repeats a request until it has an answer, with its keys if it waits for them."""
        request.name = self._name
        waits = request.verb in STORE_WAITS
        warnings = WarningSchedule(self.settings.stall_warning)
        while True:
            if self.fatal or self.is_closed:
                raise MeshError(str(self.fatal or "this store has been closed"))
            waited = time.monotonic() - started
            request.seconds = max(0, min(_LONGEST_POLL, timeout - waited, warnings.next_at - waited))
            reply = self._try_once(request)
            if reply and reply.error:
                raise PayloadError(printable(reply.error))
            if reply and not (waits and reply.missing):
                return reply
            awaited = (
                f"the keys {printable(', '.join(reply.missing), 300)}" if reply else f"its master: {self.outage_reason}"
            )
            waited = time.monotonic() - started
            # A master that has never answered may still be starting.
            may_give_up = reply or self._is_established or waited >= self.settings.liveness_timeout
            if waited >= timeout and may_give_up:
                raise MeshTimeoutError(f"wait timeout: the store waited {format_duration(waited)} for {awaited}")
            if warnings.is_due(waited):
                warn(f"the store has waited {format_duration(waited)} for {awaited}")
            if reply is None:
                time.sleep(_RETRY_INTERVAL)

    def _try_once(self, request: pb.StoreRequest) -> pb.StoreReply | None:
        """Returns the master's reply, or None if it is away or has lost the store."""
        stream = self._holding
        if stream is None or stream is not self._stream_in_use:
            return None
        request.epoch = self._hold.epoch
        size = sum(map(len, request.values))
        if size > self._hold.quota:
            raise PayloadError(
                f"{format_size(size)} is more than a store may hold ({format_size(self._hold.quota)}). "
                "Send it with a collective, or raise the master's --store-quota"
            )
        with contextlib.suppress(UnreachableError):
            reply = stream.connection.call_store(request, self.message_limit)
            return None if reply.lost else reply  # the next stream's answer tells which
        return None
