"""Works out which rank a watched process is, and keeps it connected to its job's master.

All ranks must come to the same master, however far each has got when its watcher looks:

- A process whose launcher has given it a rank meets the others where that launcher's variables say.
- A process that learns its rank later, as Lightning's first one does, goes by MASTER_ADDR and MASTER_PORT if torch
  does. The ranks that it starts itself have the same variables, and so meet it there.
- Otherwise, and if watching began after init_process_group, rank 0 puts the master's address into torch's store.
"""

from __future__ import annotations

import contextlib
import dataclasses
import queue
import secrets
import threading
import weakref
from datetime import timedelta
from typing import Any

# Importing this runs a program. On the watcher's thread, a DataLoader's worker that is forked at that moment would
# inherit the program's pipes, and the import would last until that worker ends. So the script's thread does it, here.
import ifaddr  # noqa: F401

from meshkit import addresses
from meshkit.access.tokens import secret_of
from meshkit.addresses import Locator
from meshkit.client.hello import complete_hello, process_age
from meshkit.client.master_stream import MasterConnection, MasterStream
from meshkit.client.reconnecting import ReconnectingClient
from meshkit.errors import ConfigError
from meshkit.launch.detect import detect, with_rendezvous_address
from meshkit.launch.key_value import TorchStore
from meshkit.launch.launch import Launch
from meshkit.launch.locate import locating
from meshkit.launch.rundir import run_directory
from meshkit.process import forks
from meshkit.protocol import DEFAULT_JOB, WATCHED_SUFFIX
from meshkit.settings import Settings
from meshkit.text import printable_lines, warn
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.sampling.sampler import SampledCalls, Sampler
from meshkit.watching.sampling.script_thread import ScriptThread
from meshkit.watching.torch.recorder import c10d
from meshkit.watching.torch.torch_calls import TorchCalls
from meshkit.watching.torch.torch_stacks import Joining

# How long an exit may wait for a master that is only starting, and for each thread.
EXIT_PATIENCE = 2.0
_STORE_TIMEOUT = timedelta(seconds=30)
_PASSWORD = "meshkit/watch/password"

# The master's requests for the rank's state. A greeting comes as an empty one, and None only wakes the reader.
Inbox = queue.SimpleQueue[pb.StateRequest | None]


class WatcherClient(ReconnectingClient):
    """A watcher's stream to the master. Whatever goes wrong with it, the script hears no more than a warning."""

    def __init__(
        self,
        settings: Settings,
        hello: pb.Hello,
        locate: Locator,
        inbox: Inbox,
        script: ScriptThread,
        calls: SampledCalls,
    ) -> None:
        super().__init__(settings, locate)
        self._sampler = Sampler(script, calls, self.send)
        self._hello = complete_hello(hello, settings)
        self._inbox = inbox
        self.greeted = threading.Event()
        # Why the master will not have this watcher. It may yet, once an earlier launch has ended.
        self.refusal = ""
        self.start()

    @property
    def _is_established(self) -> bool:
        return self.greeted.is_set()

    def _opening(self, connection: MasterConnection) -> pb.FromRank:
        self._hello.process_age = process_age()
        return pb.FromRank(watcher=pb.Watcher(hello=self._hello, stall_warning=self.settings.stall_warning))

    def _on_refusal(self, refusal: pb.Refusal) -> bool:
        self.refusal = refusal.reason
        return False

    def _handle(self, stream: MasterStream, message: pb.ToRank) -> None:
        self._sampler.handle(message)
        if message.HasField("stall_report"):
            warn(printable_lines(message.stall_report.text))
        elif message.HasField("state_request"):
            self._inbox.put(message.state_request)
        elif message.HasField("greeting"):
            self.refusal = ""
            self.greeted.set()
            self._inbox.put(pb.StateRequest())

    def leave_at_exit(self, error: BaseException | None, how: str) -> None:
        """Does nothing, since the watcher has a goodbye to send, and then closes this itself."""

    def close(self, goodbye: pb.FromRank | None, patience: float) -> None:
        self._sampler.stop()
        self.hang_up(goodbye)
        self._thread.join(patience)  # a thread that is inside torch when Python ends aborts the process


class MasterFinder:
    """Opens and replaces a watcher's client. The script's thread makes it, and the watcher's uses it."""

    def __init__(self, settings: Settings, inbox: Inbox, script: ScriptThread, is_forked: bool) -> None:
        self._settings = settings
        self._inbox = inbox
        self._script = script
        self.client: WatcherClient | None = None
        self.rank, self.world_size = 0, 1
        # Why there is no client, although this is one of several ranks.
        self.outage_reason = ""
        # Whether torch takes the process for that rank too. It may be one that only starts the ranks.
        self.is_torchs_rank = False
        world = _default_group()
        # A forked child sees its parent's default group, which is not its own.
        self._parents_group = weakref.ref(world) if world and is_forked else lambda: None
        # Watching began before init_process_group; and the master is found by variables, and not through torch's store.
        self._began_early = self._is_early = is_forked or world is None
        self._launch: Launch | None = None
        # This rank must put the launch's password into torch's store, or take it from there.
        self._owes_password = self._needs_password = False
        self._locating = contextlib.ExitStack()
        if not is_forked:
            with contextlib.suppress(ConfigError):  # torch.distributed may yet settle it
                launch = detect(settings)
                if launch.rank is not None and not forks.is_inherited(launch.variables):
                    self._launch = launch
                    self.rank, self.world_size = launch.rank, launch.world_size

    def update(self, joining: Joining | None) -> None:
        """Follows the process's rank, and connects once it knows where. Raises if the process cannot be watched.

        It is called a few times a second once torch is imported. `joining` is set while that is in init_process_group.
        """
        world = _default_group()
        if world is self._parents_group():
            world = None
        if world:
            self._take_rank(world.rank(), world.size(), world, joining)
        elif joining:
            self._take_rank(joining.rank, joining.world_size, world, joining)
        if self.client and self.client.fatal:
            self._on_refusal(self.client.fatal)
        if self.client and self.client.greeted.is_set():
            self._locating.close()
        if world and self._launch and (self._owes_password or self._needs_password):
            self._pass_password(self._launch)
        if self.client is None and self._launch and self.world_size > 1 and not self._needs_password:
            try:
                self._open(self._launch)
            except ConfigError as error:
                if world and not self._is_early:
                    raise
                self._launch = None
                self.outage_reason = str(error)
                if world or joining:
                    self._began_early = False  # only torch's store can say where the master is

    def close(self, goodbye: pb.FromRank | None) -> None:
        client, self.client = self.client, None
        self._owes_password = self._needs_password = False
        if client:
            client.close(goodbye, EXIT_PATIENCE)
        self._locating.close()

    def _take_rank(self, rank: int, world_size: int, world: Any, joining: Joining | None) -> None:
        """Adopts the rank that torch has for this process, which beats the launcher's."""
        self.is_torchs_rank = True
        if (rank, world_size) != (self.rank, self.world_size):
            self.close(pb.FromRank(departure=pb.Departure(cause="has taken another rank")))
            self._launch = None
            self.rank, self.world_size = rank, world_size
        if self._launch is None and world_size > 1:
            self._launch = self._launch_in_torch(world, joining)

    def _launch_in_torch(self, world: Any, joining: Joining | None) -> Launch | None:
        """Returns the launch of a process whose rank only torch knows, or None if the ranks cannot meet yet."""
        origin = f"torch.distributed's rank {self.rank} of {self.world_size}"
        launch = with_rendezvous_address(Launch(self.rank, self.world_size, origin), self._settings)
        if world:
            by_variables = launch.torch_port == getattr(_bare_store(), "port", 0)
        else:
            by_variables = bool(joining and joining.by_variables)
        self._is_early = self._began_early and by_variables and launch.host is not None
        if self._is_early:
            return dataclasses.replace(launch, is_named=self._settings.job is not None)
        if world:
            return dataclasses.replace(detect(self._settings), rank=self.rank, world_size=self.world_size)
        self.outage_reason = "the ranks can find each other only through torch's store, which they do not share yet"
        return None

    def _open(self, launch: Launch) -> None:
        if self.rank == 0 and self._may_need_password(launch):
            self._launch = launch = dataclasses.replace(launch, password=secrets.token_hex())
            self._owes_password = True
        job = launch.job + WATCHED_SUFFIX
        is_identified = launch.job != DEFAULT_JOB
        settings = dataclasses.replace(self._settings, job=job if is_identified else None)
        launch = dataclasses.replace(launch, job=job, embedded_at=None, is_whole=True)
        store = None if self._is_early or run_directory() or _default_group() is None else _own_store()
        directions = self._locating.enter_context(locating(settings, launch, store, early=self._is_early))
        hello = pb.Hello(job=job, rank=self.rank, world_size=self.world_size, origin=launch.origin)
        hello.launch = directions.launch
        self.client = WatcherClient(settings, hello, directions.locate, self._inbox, self._script, TorchCalls())

    # ---- Hosts that share no secret ----

    def _may_need_password(self, launch: Launch) -> bool:
        """Whether other hosts may need a ticket for which the launcher has made no password. Rank 0 then makes one."""
        is_local = launch.one_host or launch.host is None or addresses.is_loopback(launch.host)
        is_embedded = not (self._settings.master or launch.served_at)
        return self._is_early and is_embedded and not (is_local or launch.password) and secret_of(self._settings).is_own

    def _on_refusal(self, error: Exception) -> None:
        if self._launch is None or not self._may_need_password(self._launch):
            raise error
        self.close(None)
        self._needs_password, self.outage_reason = True, str(error)

    def _pass_password(self, launch: Launch) -> None:
        store = TorchStore(_own_store())
        if self._owes_password:
            store.set(_PASSWORD, launch.password or "")
        else:  # without one, the next refusal is final
            self._launch = dataclasses.replace(launch, password=store.get(_PASSWORD) or secrets.token_hex())
        self._owes_password = self._needs_password = False


def _default_group() -> Any:
    """Returns torch's default group, or None. Callers read it once, since the script may destroy it at any moment."""
    members = getattr(c10d(), "GroupMember", None)
    return members and members.WORLD


def _bare_store() -> Any:
    """Returns the default group's store, without the prefixes around it."""
    store = c10d()._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def _own_store() -> Any:
    """Returns a new client of the default group's store. One serves a thread at a time, and the script's may hang."""
    store = _bare_store()
    return type(store)(store.host, store.port, timeout=_STORE_TIMEOUT) if hasattr(store, "port") else store
