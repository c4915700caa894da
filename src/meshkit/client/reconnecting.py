"""A stream to the master that a background thread keeps open, whatever happens to the master."""

from __future__ import annotations

import abc
import random
import threading
import time

from meshkit.addresses import Locator
from meshkit.client import exits
from meshkit.client.stream import Channel, MasterStream, SilentListenerError, UnreachableError
from meshkit.errors import JoinError, MeshError
from meshkit.settings import Settings
from meshkit.text import describe_exception, printable
from meshkit.v1 import master_pb2 as pb

_FIRST_RETRY, _LONGEST_RETRY = 0.02, 0.5
_GOODBYE_TIMEOUT = 0.4
_THREAD_TIMEOUT = 0.2


class ReconnectingClient(abc.ABC):
    def __init__(self, settings: Settings, locate: Locator) -> None:
        self.settings = settings
        # Written by the background thread, which then sets `changed`.
        self.changed = threading.Event()
        self.fatal: MeshError | None = None
        # True once the first search for the master is over. On rank 0, that search starts it.
        self.has_searched = False
        self.trouble = "the master has not answered yet"
        self.away_since: float | None = time.monotonic()
        self.message_limit = settings.max_message_size
        self._locate = locate
        self._line: MasterStream | None = None
        self._over = threading.Event()
        self._disowned = False
        self._runner = threading.Thread(target=self._run, name="meshkit-session", daemon=True)

    @property
    @abc.abstractmethod
    def _established(self) -> bool:
        """Until then a wrong answer at the master's address is final. Afterwards it is one more outage."""

    @abc.abstractmethod
    def _opening(self, channel: Channel) -> pb.FromRank:
        """The first message on each new stream."""

    @abc.abstractmethod
    def _handle(self, line: MasterStream, message: pb.ToRank) -> None: ...

    def send(self, message: pb.FromRank) -> None:
        """Lost if the master is away. What must not be lost is sent again on the next stream."""
        line = self._line
        if line and not self._disowned:
            line.send(message)

    def leave(self, error: BaseException | None) -> None:
        self._hang_up(None)

    def disown(self) -> None:
        """In a forked child, where no other thread exists and any lock may be held."""
        self._disowned, self.fatal = True, MeshError(exits.FORKED)
        self._over = threading.Event()
        self._over.set()
        if self._line:
            self._line.channel.release_in_child()

    def _start(self) -> None:
        exits.register(self)
        self._runner.start()

    def _hang_up(self, last_words: pb.FromRank | None) -> bool:
        """Returns whether the master got the last words."""
        if self._over.is_set():
            return False
        line = self._line
        self._over.set()
        exits.unregister(self)
        if line is None:
            return False
        if last_words and self.away_since is None:
            line.send(last_words)
            line.finish()
            line.ended.wait(_GOODBYE_TIMEOUT)
        line.cancel()
        if threading.current_thread() is not self._runner:
            self._runner.join(_THREAD_TIMEOUT)
        return line.acknowledged

    def _announce_change(self) -> None:
        self.changed.set()

    def _run(self) -> None:
        jitter = random.Random()
        pause, retry, silences = _FIRST_RETRY, False, 0
        while not self._over.is_set() and not self.fatal:
            established, endpoint = self._established, None
            try:
                endpoint = self._locate(retry=retry, formed=established)
                self.has_searched = True
                if endpoint is None:
                    raise UnreachableError("rank 0 has not started the master yet")
                channel = Channel(endpoint, self.settings)
                self._attend(MasterStream(channel, self.settings, self._opening(channel)))
            except (UnreachableError, JoinError) as error:
                silences = silences + 1 if isinstance(error, SilentListenerError) else 0
                final = isinstance(error, JoinError) or silences > 1
                if final and not established and not (endpoint and endpoint.provisional):
                    self.fatal = JoinError(str(error))
                self.trouble = str(error)
            except Exception as error:
                self.trouble = describe_exception(error)
                if not established:
                    self.fatal = error if isinstance(error, MeshError) else JoinError(self.trouble)
            retry = self.away_since is not None
            if not retry:
                self.away_since, pause = time.monotonic(), _FIRST_RETRY
            self._announce_change()
            self._over.wait(pause * jitter.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_RETRY)

    def _attend(self, line: MasterStream) -> None:
        self._line = line
        try:
            if self._over.is_set():
                return
            for message in line.incoming():
                if message.HasField("greeting"):
                    self.message_limit = min(self.message_limit, message.greeting.max_message_size)
                    self.away_since = None
                elif message.HasField("refusal"):
                    self.fatal = JoinError(printable(message.refusal.reason, 4000), message.refusal.ranks)
                self._handle(line, message)
            raise UnreachableError(f"the master at {line.channel.address} has stopped")
        finally:
            self._line = None
            line.close()
