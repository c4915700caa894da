"""A stream to the master that a background thread keeps open, whatever happens to the master."""

from __future__ import annotations

import abc
import math
import random
import threading
import time

from meshkit.access.tokens import secret_of
from meshkit.addresses import Endpoint, Locator
from meshkit.client.authentication import AccessError
from meshkit.client.master_stream import MasterConnection, MasterStream, SilentListenerError, UnreachableError
from meshkit.errors import JoinError, MeshError
from meshkit.process import exits
from meshkit.settings import Settings
from meshkit.text import describe_exception, printable, warn
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.sampling.sampler import Sampler

_FIRST_RETRY, _LONGEST_RETRY = 0.02, 0.5
_GOODBYE_TIMEOUT = 0.4
_THREAD_TIMEOUT = 0.2
_MANY_STREAMS = 8
# An embedded master that refuses may be the last job's, which is about to make way.
_REFUSAL_PATIENCE = 3.0


class ReconnectingClient(abc.ABC):
    # Only a rank has one.
    sampler: Sampler | None = None

    def __init__(self, settings: Settings, locate: Locator) -> None:
        self.settings, self._secret = settings, secret_of(settings)
        # Written by the background thread, which then sets `changed`.
        self.changed = threading.Event()
        self.fatal: MeshError | None = None
        # True once the first search for the master is over. On rank 0, that search starts it.
        self.has_searched = False
        self.outage_reason = "the master has not answered yet"
        self.disconnected_since: float | None = time.monotonic()
        self.message_limit = settings.max_message_size
        self._locate = locate
        self._stream_in_use: MasterStream | None = None
        self._over = threading.Event()
        self._disowned = False
        self._streams = 0
        self._runner = threading.Thread(target=self._run, name="meshkit-stream", daemon=True)

    @property
    @abc.abstractmethod
    def _established(self) -> bool:
        """Until then a wrong answer at the master's address is final. Afterwards it is one more outage."""

    @abc.abstractmethod
    def _opening(self, connection: MasterConnection) -> pb.FromRank:
        """The first message on each new stream."""

    @abc.abstractmethod
    def _handle(self, stream: MasterStream, message: pb.ToRank) -> None: ...

    def send(self, message: pb.FromRank) -> None:
        """Lost if the master is away. What must not be lost is sent again on the next stream."""
        stream = self._stream_in_use
        if stream and not self._disowned:
            stream.send(message)

    def _find(self, retry: bool) -> Endpoint | None:
        return self._locate(retry=retry, formed=self._established)

    def _is_final(self, refusal: pb.Refusal) -> bool:
        """Otherwise the refusal is one more outage."""
        return True

    def _on_outage(self) -> None:
        """A stream has ended, or none could be opened. `trouble` says why."""
        self.changed.set()

    def leave_at_exit(self, error: BaseException | None, how: str) -> None:
        self._hang_up(None)

    def disown(self) -> None:
        """In a forked child, where no other thread exists and any lock may be held."""
        self._disowned, self.fatal = True, MeshError(exits.FORKED)
        self._over = threading.Event()
        self._over.set()
        if self._stream_in_use:
            self._stream_in_use.connection.release_in_child()

    def _start(self) -> None:
        exits.register(self)
        self._runner.start()

    def _stop_sampling(self) -> None:
        if self.sampler and not self._disowned:
            self.sampler.stop()

    def _hang_up(self, last_words: pb.FromRank | None) -> None:
        self._stop_sampling()
        stream = self._stream_in_use
        self._over.set()
        exits.unregister(self)
        if stream is None or self._disowned:
            return
        if last_words and self.disconnected_since is None:
            stream.send(last_words)
            stream.finish()
            stream.ended.wait(_GOODBYE_TIMEOUT)
        stream.cancel()
        if threading.current_thread() is not self._runner:
            self._runner.join(_THREAD_TIMEOUT)

    def _run(self) -> None:
        jitter = random.Random()
        pause, retry, silences, refused_since = _FIRST_RETRY, False, 0, math.inf
        while not self._over.is_set() and not self.fatal:
            established, endpoint = self._established, None
            try:
                endpoint = self._find(retry)
                self.has_searched = True
                if endpoint is None:
                    raise UnreachableError("rank 0 has not started the master yet")
                connection = MasterConnection(endpoint, self.settings, self._secret)
                self._attend(MasterStream(connection, self.settings, self._opening(connection)))
            except AccessError as error:
                refused_since = min(refused_since, time.monotonic())
                patience = _REFUSAL_PATIENCE if endpoint and endpoint.start_here else 0
                if not established and time.monotonic() >= refused_since + patience:
                    self.fatal = JoinError(str(error))
                self.outage_reason = str(error)
            except (UnreachableError, JoinError) as error:
                refused_since = math.inf
                silences = silences + 1 if isinstance(error, SilentListenerError) else 0
                # Where the user has said that a master runs, it is more likely frozen or busy than a stranger.
                is_taken = silences > 1 and endpoint is not None and endpoint.start_here is not None
                final = isinstance(error, JoinError) or is_taken
                if final and not established and not (endpoint and endpoint.provisional):
                    self.fatal = JoinError(str(error))
                self.outage_reason = str(error)
            except Exception as error:
                self.outage_reason = describe_exception(error)
                if not established:
                    self.fatal = error if isinstance(error, MeshError) else JoinError(self.outage_reason)
            retry = self.disconnected_since is not None
            if not retry:
                self.disconnected_since, pause = time.monotonic(), _FIRST_RETRY
            self._on_outage()
            self._over.wait(pause * jitter.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_RETRY)

    def _count_stream(self, stream: MasterStream) -> None:
        self._streams += 1
        if self._streams == _MANY_STREAMS and stream.runs_through_a_proxy():
            warn(
                f"the proxy at {stream.connection.address} keeps cutting the stream to the master, which slows the "
                "relay and the naming of failures. Lift its limits: in nginx, client_max_body_size and the timeouts"
            )

    def _attend(self, stream: MasterStream) -> None:
        self._stream_in_use = stream
        try:
            if self._over.is_set():
                return
            for message in stream.incoming():
                if message.HasField("greeting"):
                    self.message_limit = min(self.message_limit, message.greeting.max_message_size)
                    self.disconnected_since = None
                    self._count_stream(stream)
                elif message.HasField("ping"):
                    stream.send(pb.FromRank(heartbeat=pb.Nothing()))
                    continue
                elif message.HasField("refusal"):
                    reason = printable(message.refusal.reason, 4000)
                    if not message.refusal.is_temporary and self._is_final(message.refusal):
                        self.fatal = JoinError(reason, message.refusal.ranks)
                    raise UnreachableError(reason)
                if self.sampler:
                    self.sampler.handle(message)
                self._handle(stream, message)
            raise UnreachableError(f"the master at {stream.connection.address} has stopped")
        finally:
            self._stream_in_use = None
            stream.close()
