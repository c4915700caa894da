"""A watcher's stream to the master. Whatever goes wrong with it, the script hears no more than a warning."""

from __future__ import annotations

import queue
import threading

from meshkit.addresses import Locator
from meshkit.client.hello import complete_hello, process_age
from meshkit.client.master_stream import MasterConnection, MasterStream
from meshkit.client.reconnecting import ReconnectingClient
from meshkit.settings import Settings
from meshkit.text import printable_lines, warn
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.sampling.sampler import Calls, Sampler, ScriptThread

# The master's probes. A greeting comes as an empty one, and None only wakes the reader.
Inbox = queue.SimpleQueue[pb.Probe | None]


class WatcherClient(ReconnectingClient):
    def __init__(
        self, settings: Settings, hello: pb.Hello, locate: Locator, inbox: Inbox, script: ScriptThread, calls: Calls
    ) -> None:
        super().__init__(settings, locate)
        self.sampler = Sampler(script, calls, self.send)
        self._hello, self._inbox = complete_hello(hello, settings), inbox
        self.greeted = threading.Event()
        # Why the master will not have this watcher. It may yet, once an earlier launch has ended.
        self.refusal = ""
        self._start()

    @property
    def _established(self) -> bool:
        return self.greeted.is_set()

    def _opening(self, connection: MasterConnection) -> pb.FromRank:
        self._hello.process_age = process_age()
        return pb.FromRank(watcher=pb.Watcher(hello=self._hello, stall_warning=self.settings.stall_warning))

    def _is_final(self, refusal: pb.Refusal) -> bool:
        self.refusal = refusal.reason
        return False

    def _handle(self, stream: MasterStream, message: pb.ToRank) -> None:
        if message.HasField("stall_report"):
            warn(printable_lines(message.stall_report.text))
        elif message.HasField("probe"):
            self._inbox.put(message.probe)
        elif message.HasField("greeting"):
            self.refusal = ""
            self.greeted.set()
            self._inbox.put(pb.Probe())

    def leave_at_exit(self, error: BaseException | None, how: str) -> None:
        """The watcher has last words, and closes this itself."""

    def close(self, last_words: pb.FromRank | None, patience: float) -> None:
        self._hang_up(last_words)
        self._runner.join(patience)  # a thread that is inside torch when Python ends aborts the process
