"""A thread that looks at the script a few times a second, and tells the master when it waits."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import queue
import sys
import threading
import time

from meshkit import exits, forks
from meshkit.client.sampler import ScriptThread
from meshkit.client.watcher import Inbox, WatcherClient
from meshkit.errors import ConfigError
from meshkit.launch.channels import torch_distributed
from meshkit.launch.detect import detect
from meshkit.launch.launch import Launch
from meshkit.launch.locate import locating
from meshkit.protocol import DEFAULT_JOB, WATCHED_SUFFIX
from meshkit.settings import Settings
from meshkit.text import describe_ending, describe_exception, format_duration, printable, warn
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.observer import Observer, Subject
from meshkit.watching.sampled_calls import TorchCalls

_INTERVAL = 0.25
# How long an exit may wait for a master that is only starting, and for each thread.
_EXIT_PATIENCE = 2.0
# After so long without a master, a waiting rank speaks for itself, and a refusal is passed on.
_MASTER_PATIENCE = 3.0


class Watcher:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._observer = settings, Observer(Subject(), settings.stall_warning)
        # Where the master is must not depend on how far a rank has got when its watcher looks. So this is noted now.
        self._is_early, self._launch = torch_distributed() is None, None
        with contextlib.suppress(ConfigError):  # torch.distributed may yet settle it
            launch = detect(settings)
            # A DataLoader's worker may run the top of the script again, with its parent's variables.
            if not forks.is_inherited(launch.variables):
                self._launch = launch
        self._client: WatcherClient | None = None
        self._script = ScriptThread()
        self._locating = contextlib.ExitStack()
        self._inbox = Inbox()
        self._inbox.put(None)
        self._told: pb.Wait | None = None
        self._unaided_after = settings.stall_warning
        self._said: set[str] = set()
        self._ending: tuple[BaseException | None, str] | None = None
        self._thread = threading.Thread(target=self._run, name="meshkit-watch", daemon=True)
        exits.register(self, uses_grpc=False)
        self._thread.start()

    def leave_at_exit(self, error: BaseException | None, how: str) -> None:
        exits.unregister(self)
        self._ending = (error, how)
        self._inbox.put(None)
        self._thread.join(3 * _EXIT_PATIENCE)

    def wake(self) -> None:
        self._inbox.put(None)

    def disown(self) -> None:
        """A forked child has no watcher's thread, and the client looks after itself."""

    # ---- On the watcher's thread ----

    def _run(self) -> None:
        goodbye = None
        try:
            while self._ending is None:
                probe = None
                with contextlib.suppress(queue.Empty):
                    probe = self._inbox.get(timeout=_INTERVAL)
                if self._connect() and self._ending is None:
                    self._look(probe)
                # The script may hang as it tidies up, so its exception is told at once.
                if error := exits.uncaught():
                    self._ending = (error, "")
            goodbye = self._goodbye(*self._ending)
        except Exception as error:
            warn(f"this process is not watched any more: {describe_exception(error)}")
            goodbye = pb.FromRank(departure=pb.Departure(cause="is not watched any more"))
        finally:
            self._disconnect(goodbye)

    def _connect(self) -> bool:
        """Returns whether this is one of several ranks, as far as is known by now."""
        if "torch" not in sys.modules:
            return False
        importlib.import_module("torch")  # waits, if the script is just importing it
        if (place := _place_in_torch()) and place != (self._launch and (self._launch.rank, self._launch.world_size)):
            self._disconnect(pb.FromRank(departure=pb.Departure(cause="has taken another rank")))
            self._launch = dataclasses.replace(detect(self._settings), rank=place[0], world_size=place[1])
            self._is_early = False
        if self._client is None and self._launch and self._launch.world_size > 1 and self._launch.rank is not None:
            try:
                self._client = self._open(self._launch)
            except ConfigError:
                if not self._is_early:
                    raise
                self._launch = None  # only torch's store can say where the master is
        return self._client is not None

    def _open(self, launch: Launch) -> WatcherClient:
        job, is_identified = launch.job + WATCHED_SUFFIX, launch.job != DEFAULT_JOB
        settings = dataclasses.replace(self._settings, job=job if is_identified else None)
        launch = dataclasses.replace(launch, job=job, embedded_at=None)
        directions = self._locating.enter_context(locating(settings, launch, early=self._is_early))
        hello = pb.Hello(job=job, rank=launch.rank, world_size=launch.world_size, origin=launch.origin)
        hello.launch = directions.launch
        return WatcherClient(settings, hello, directions.locate, self._inbox, self._script, TorchCalls())

    def _disconnect(self, goodbye: pb.FromRank | None) -> None:
        client, self._client, self._told = self._client, None, None
        if client:
            client.close(goodbye, _EXIT_PATIENCE)
        self._locating.close()

    def _look(self, probe: pb.Probe | None) -> None:
        client, observer = self._client, self._observer
        assert client and self._launch
        if client.fatal:
            raise client.fatal
        if client.greeted.is_set():
            self._locating.close()
        wait = observer.look(self._launch.world_size)
        if probe and probe.sequence:
            observer.read_entries(at_any_cost=probe.thorough)
        if observer.trouble:
            cure = "It will explain a hang by the ranks' stacks alone"
            self._say_once(f"watch() cannot read this torch's flight recorder ({observer.trouble}). {cure}")
        if probe or _differ(wait, self._told):
            client.send(pb.FromRank(rank_state=observer.state(wait)))
        self._told = wait
        if client.away_since is not None and time.monotonic() > client.away_since + _MASTER_PATIENCE:
            self._do_without_master(client, wait)
        if wait is None:
            self._unaided_after = self._settings.stall_warning

    def _do_without_master(self, client: WatcherClient, wait: pb.Wait | None) -> None:
        assert self._launch is not None
        if client.refusal:
            self._say_once(f"the master does not watch this job: {printable(client.refusal)}")
        if wait and wait.seconds >= self._unaided_after:
            self._unaided_after = 2 * wait.seconds
            warn(
                f"rank {self._launch.rank} waited {format_duration(wait.seconds)} in {wait.call} at "
                f"{self._observer.state(wait).wait.site}. The master cannot say who is missing: {client.trouble}"
            )

    def _say_once(self, text: str) -> None:
        """For the whole job, all of whose ranks would say the same."""
        if self._launch and self._launch.rank == 0 and text not in self._said:
            self._said.add(text)
            warn(text)

    def _goodbye(self, error: BaseException | None, how: str) -> pb.FromRank | None:
        client = self._client
        if client is None or self._launch is None or not client.greeted.wait(0 if client.refusal else _EXIT_PATIENCE):
            return None
        departure = pb.Departure(cause=how)
        if isinstance(error, SystemExit) and isinstance(error.__context__, Exception):  # as under torch's spawn
            error = error.__context__
        if error is not None:
            departure.kind, departure.cause = pb.Departure.FAILED, describe_ending(error)
            departure.secondary = _is_from_communication(error)
            # A launcher may be about to stop this process, so what takes no time goes first.
            client.send(pb.FromRank(departure=departure))
            client.send(pb.FromRank(rank_state=self._observer.state(None, error)))
        self._observer.look(self._launch.world_size)
        self._observer.read_entries(at_any_cost=True)
        client.send(pb.FromRank(rank_state=self._observer.state(None, error)))
        return pb.FromRank(departure=departure)


def _place_in_torch() -> tuple[int, int] | None:
    module = torch_distributed()
    world = module and module.group.WORLD  # read once, since the script may destroy it at any moment
    return None if world is None else (world.rank(), world.size())


def _differ(wait: pb.Wait | None, told: pb.Wait | None) -> bool:
    if wait is None or told is None:
        return wait is not told
    return (wait.call, wait.parties) != (told.call, told.parties) or wait.seconds < told.seconds


def _is_from_communication(error: BaseException) -> bool:
    """Gloo raises plain RuntimeErrors, which name a file of its own."""
    names = {kind.__name__ for kind in type(error).__mro__}
    text = describe_exception(error)
    return bool(names & {"DistError", "PeerLostError"}) or (type(error) is RuntimeError and "/gloo/transport/" in text)
