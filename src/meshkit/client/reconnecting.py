"""A stream to the master that a background thread opens again whenever it ends."""

from __future__ import annotations

import abc
import math
import random
import threading
import time

from meshkit.access.tokens import secret_of
from meshkit.addresses import Endpoint, Locator
from meshkit.client.authentication import AccessError
from meshkit.client.master_stream import MasterConnection, MasterStream
from meshkit.client.reachability import SilentListenerError, UnreachableError
from meshkit.errors import JoinError, MeshError
from meshkit.process import exits
from meshkit.settings import Settings
from meshkit.text import describe_exception, printable, warn
from meshkit.v1 import master_pb2 as pb

_FIRST_RETRY = 0.02
_LONGEST_RETRY = 0.5
_GOODBYE_TIMEOUT = 0.4
_THREAD_TIMEOUT = 0.2
_MANY_STREAMS = 8
# An embedded master that refuses may be the last job's, which is about to make way.
_REFUSAL_PATIENCE = 3.0


class ReconnectingClient(abc.ABC):
    """The base class of all that keep a stream to the master: ranks, watchers, stores and torchrun's agents.

    A subclass says how each stream opens, and handles its messages. Those methods run on the background thread.
    """

    def __init__(self, settings: Settings, locate: Locator) -> None:
        self.settings = settings
        self.message_limit = settings.max_message_size
        # The background thread writes the next four, and then sets this event.
        self.changed = threading.Event()
        # Set if it has given up for good.
        self.fatal: MeshError | None = None
        # True once the first search for the master is over. On rank 0, that search starts it.
        self.has_searched = False
        # Since when there is no master, and why.
        self.disconnected_since: float | None = time.monotonic()
        self.outage_reason = "the master has not answered yet"
        # This is a forked child, whose copy of the stream is not its own.
        self.is_disowned = False
        self._secret = secret_of(settings)
        self._locate = locate
        self._leaver: exits.Leaver | None = None
        self._stream_in_use: MasterStream | None = None
        self._stopped = threading.Event()
        self._streams = 0
        # Since when the master has refused the secret, and how many times in a row something silent has listened.
        self._refused_since = math.inf
        self._silences = 0
        self._thread = threading.Thread(target=self._run, name="meshkit-stream", daemon=True)

    def start(self, leaver: exits.Leaver | None = None) -> None:
        """Starts the thread. `leaver` is told of the process's exit and of forks, in this object's place."""
        self._leaver = leaver
        exits.register(leaver or self)
        self._thread.start()

    def send(self, message: pb.FromRank) -> None:
        """Sends a message, which is lost if the master is away. What matters is sent again on the next stream."""
        stream = self._stream_in_use
        if stream and not self.is_disowned:
            stream.send(message)

    def stop_reconnecting(self) -> None:
        """Makes the stream that is open the last one."""
        self._stopped.set()

    def hang_up(self, goodbye: pb.FromRank | None = None) -> None:
        """Ends the stream for good, after giving a `goodbye` a moment to arrive."""
        stream = self._stream_in_use
        self.stop_reconnecting()
        exits.unregister(self._leaver or self)
        self._leaver = None
        if stream is None or self.is_disowned:
            return
        if goodbye and self.disconnected_since is None:
            stream.send(goodbye)
            stream.finish()
            stream.ended.wait(_GOODBYE_TIMEOUT)
        stream.cancel()
        if threading.current_thread() is not self._thread:
            self._thread.join(_THREAD_TIMEOUT)

    def leave_at_exit(self, error: BaseException | None, how: str) -> None:
        self.hang_up()

    def disown(self) -> None:
        """Falls silent in a forked child, where no other thread exists and any lock may be held."""
        self.is_disowned = True
        self.fatal = MeshError(exits.FORKED)
        self._stopped = threading.Event()
        self._stopped.set()
        if self._stream_in_use:
            self._stream_in_use.connection.release_in_child()

    # ---- For subclasses ----

    @property
    @abc.abstractmethod
    def _is_established(self) -> bool:
        """Whether a master has accepted this client. Until then a wrong answer is fatal, and afterwards an outage."""

    @abc.abstractmethod
    def _opening(self, connection: MasterConnection) -> pb.FromRank:
        """Returns the first message for a new stream."""

    @abc.abstractmethod
    def _handle(self, stream: MasterStream, message: pb.ToRank) -> None:
        """Takes each of the master's messages, other than a ping or a refusal."""

    def _find_master(self, retry: bool) -> Endpoint | None:
        return self._locate(retry=retry, formed=self._is_established)

    def _on_refusal(self, refusal: pb.Refusal) -> bool:
        """Takes a refusal, and returns whether it is fatal. Otherwise it is one more outage."""
        return True

    def _on_outage(self) -> None:
        """Notes that a stream has ended, or that none could be opened. `outage_reason` says why."""
        self.changed.set()

    # ---- The background thread ----

    def _run(self) -> None:
        jitter = random.Random()
        pause = _FIRST_RETRY
        retry = False
        while not self._stopped.is_set() and not self.fatal:
            self._run_one_stream(retry)
            retry = self.disconnected_since is not None
            if not retry:  # a master had greeted it
                self.disconnected_since = time.monotonic()
                pause = _FIRST_RETRY
            self._on_outage()
            self._stopped.wait(pause * jitter.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_RETRY)

    def _run_one_stream(self, retry: bool) -> None:
        """Finds the master, opens a stream and reads it to its end. Sets `outage_reason`, and perhaps `fatal`."""
        was_established = self._is_established
        endpoint = None
        try:
            endpoint = self._find_master(retry)
            self.has_searched = True
            if endpoint is None:
                raise UnreachableError("rank 0 has not started the master yet")
            connection = MasterConnection(endpoint, self.settings, self._secret)
            self._read_stream(MasterStream(connection, self.settings, self._opening(connection)))
        except (UnreachableError, JoinError) as error:
            if self._is_hopeless(error, endpoint) and not was_established:
                self.fatal = JoinError(str(error))
            self.outage_reason = str(error)
        except Exception as error:
            self.outage_reason = describe_exception(error)
            if not was_established:
                self.fatal = error if isinstance(error, MeshError) else JoinError(self.outage_reason)

    def _is_hopeless(self, error: Exception, endpoint: Endpoint | None) -> bool:
        """Counts a failure to reach the master, and returns whether a first connection can never succeed."""
        is_embedded = endpoint is not None and endpoint.start_here is not None
        if isinstance(error, AccessError):
            self._refused_since = min(self._refused_since, time.monotonic())
            return not is_embedded or time.monotonic() >= self._refused_since + _REFUSAL_PATIENCE
        self._refused_since = math.inf
        self._silences = self._silences + 1 if isinstance(error, SilentListenerError) else 0
        if endpoint and endpoint.provisional:
            return False
        # Where the user has said that a master runs, what is silent is more likely frozen or busy than a stranger.
        return isinstance(error, JoinError) or (is_embedded and self._silences > 1)

    def _read_stream(self, stream: MasterStream) -> None:
        self._stream_in_use = stream
        try:
            if self._stopped.is_set():
                return
            for message in stream.incoming():
                if message.HasField("ping"):
                    stream.send(pb.FromRank(heartbeat=pb.Nothing()))
                    continue
                if message.HasField("refusal"):
                    reason = printable(message.refusal.reason, 4000)
                    if not message.refusal.is_temporary and self._on_refusal(message.refusal):
                        self.fatal = JoinError(reason, message.refusal.ranks)
                    raise UnreachableError(reason)
                if message.HasField("greeting"):
                    self._on_greeting(stream, message.greeting)
                self._handle(stream, message)
            raise UnreachableError(f"the master at {stream.connection.address} has stopped")
        finally:
            self._stream_in_use = None
            stream.close()

    def _on_greeting(self, stream: MasterStream, greeting: pb.Greeting) -> None:
        self.message_limit = min(self.message_limit, greeting.max_message_size)
        self.disconnected_since = None
        self._streams += 1
        if self._streams == _MANY_STREAMS and stream.runs_through_a_proxy():
            warn(
                f"the proxy at {stream.connection.address} keeps cutting the stream to the master, which slows the "
                "relay and the naming of failures. Lift its limits: in nginx, client_max_body_size and the timeouts"
            )
