"""A thread that looks at the script a few times a second, and tells the master when it waits."""

from __future__ import annotations

import contextlib
import importlib
import queue
import sys
import threading
import time

from meshkit.process import exits
from meshkit.settings import Settings
from meshkit.text import WarningSchedule, describe_ending, describe_exception, format_duration, printable, warn
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.torch import loader_workers, p2p_hooks, torch_stacks
from meshkit.watching.torch.master_finder import EXIT_PATIENCE, Inbox, MasterFinder
from meshkit.watching.torch.observer import ObservedThread, Observer
from meshkit.watching.torch.recorder import c10d

_INTERVAL = 0.25
# After so long without a master, a waiting rank speaks for itself, and a refusal is passed on.
_MASTER_PATIENCE = 3.0


class Watcher:
    """The thread that `watch()` starts. In a DataLoader's worker it only answers its rank's questions."""

    def __init__(self, settings: Settings, is_forked: bool) -> None:
        self._settings = settings
        self._script = ObservedThread()
        self._observer = Observer(self._script, settings.stall_warning)
        self._inbox = Inbox()
        self._finder = MasterFinder(settings, self._inbox, self._script, is_forked)
        # What the master was last told: the wait, whether torch had taken the process for a rank, and if it starved.
        self._reported_wait: pb.Wait | None = None
        self._reported_flags = (False, False)
        # For the warnings that this rank prints itself while it has no master.
        self._warnings = WarningSchedule(settings.stall_warning)
        self._has_torch = False
        self._warned_of: set[str] = set()
        # Set as the script ends: its exception, or else how it ends.
        self._ending: tuple[BaseException | None, str] | None = None
        self._thread = threading.Thread(target=self._run, name="meshkit-watch", daemon=True)
        if not is_forked:  # most such children are about to run another program, or to load data
            _prepare_torch()
            self._inbox.put(None)
        exits.register(self, uses_grpc=False)
        self._thread.start()

    def leave_at_exit(self, error: BaseException | None, how: str) -> None:
        exits.unregister(self)
        self._ending = (error, how)
        self._inbox.put(None)
        self._thread.join(3 * EXIT_PATIENCE)

    def wake(self) -> None:
        self._inbox.put(None)

    def disown(self) -> None:
        """Does nothing. A forked child gets a watcher of its own, and the client looks after itself."""

    # ---- On the watcher's thread ----

    def _run(self) -> None:
        goodbye = None
        try:
            while self._ending is None:
                request = None
                with contextlib.suppress(queue.Empty):
                    request = self._inbox.get(timeout=_INTERVAL)
                if loader_workers.is_worker() and self._ending is None:
                    exits.unregister(self)
                    loader_workers.serve(self._script)
                if self._connect() and self._ending is None:
                    self._look(request)
                # The script may hang as it tidies up, so its exception is told at once.
                if error := exits.uncaught():
                    self._ending = (error, "")
            goodbye = self._goodbye(*self._ending)
        except Exception as error:
            warn(f"this process is not watched any more: {describe_exception(error)}")
            goodbye = pb.FromRank(departure=pb.Departure(cause="is not watched any more"))
        finally:
            self._finder.close(goodbye)

    def _connect(self) -> bool:
        """Keeps the connection up to date. Returns whether this is one of several ranks, as far as is known by now."""
        if not self._has_torch and "torch" in sys.modules:
            importlib.import_module("torch")  # waits, if the script is just importing it
            self._has_torch = _prepare_torch()
        if not self._has_torch:
            return False
        was_rank = self._finder.is_torchs_rank
        self._finder.update(torch_stacks.joining_in(torch_stacks.stack_from(self._script.frame())))
        if self._finder.is_torchs_rank and not was_rank:  # a child of multiprocessing has only now become one
            exits.hook_multiprocessing()
        return self._finder.world_size > 1

    def _look(self, request: pb.StateRequest | None) -> None:
        """Looks at the script, and tells the master if it has asked or if the rank's wait has changed."""
        finder, client, observer = self._finder, self._finder.client, self._observer
        wait = observer.look(finder.rank, finder.world_size)
        if request and request.with_recorded:
            observer.read_entries(at_any_cost=request.thorough)
        for trouble in observer.troubles:
            self._warn_once(f"watch() {trouble}. It will explain a hang there by the ranks' stacks alone")
        for unseen in torch_stacks.unseen_waits():
            self._warn_once(f"with this release of torch, watch() may miss a hang in {unseen}. Upgrade meshkit")
        flags = (finder.is_torchs_rank, observer.is_starved)
        has_changed = _differ(wait, self._reported_wait) or flags != self._reported_flags
        if client and (request or has_changed):
            state = observer.state(wait)
            state.is_torchs_rank = finder.is_torchs_rank
            client.send(pb.FromRank(rank_state=state))
        self._reported_wait = wait
        self._reported_flags = flags
        if client is None:
            self._warn_without_master(wait, finder.outage_reason)
        elif client.disconnected_since is not None and time.monotonic() > client.disconnected_since + _MASTER_PATIENCE:
            if client.refusal:
                self._warn_once(f"the master does not watch this job: {printable(client.refusal)}")
            self._warn_without_master(wait, client.outage_reason)
        if wait is None:
            self._warnings = WarningSchedule(self._settings.stall_warning)

    def _warn_without_master(self, wait: pb.Wait | None, outage_reason: str) -> None:
        if wait and not wait.is_unsure and self._warnings.is_due(wait.seconds):
            warn(
                f"rank {self._finder.rank} of {self._finder.world_size} waited {format_duration(wait.seconds)} "
                f"in {wait.call} at {self._observer.state(wait).wait.site}. The master cannot say who is missing: "
                f"{outage_reason}"
            )

    def _warn_once(self, text: str) -> None:
        """Prints a warning once for the whole job, all of whose ranks would say the same."""
        if self._finder.rank == 0 and text not in self._warned_of:
            self._warned_of.add(text)
            warn(text)

    def _goodbye(self, error: BaseException | None, how: str) -> pb.FromRank | None:
        """Sends the rank's last state, and returns its departure. None if it has no master."""
        client = self._finder.client
        if client is None or not client.greeted.wait(0 if client.refusal else EXIT_PATIENCE):
            return None
        departure = pb.Departure(cause=how)
        if isinstance(error, SystemExit) and isinstance(error.__context__, Exception):  # as under torch's spawn
            error = error.__context__
        if error is not None:
            departure.kind, departure.cause = pb.Departure.FAILED, describe_ending(error)
            departure.secondary = torch_stacks.may_follow_from_a_peer(error)
            # A launcher may be about to stop this process, so what takes no time goes first.
            client.send(pb.FromRank(departure=departure))
            client.send(pb.FromRank(rank_state=self._observer.state(None, error)))
        self._observer.look(self._finder.rank, self._finder.world_size)
        self._observer.read_entries(at_any_cost=True)
        client.send(pb.FromRank(rank_state=self._observer.state(None, error)))
        return pb.FromRank(departure=departure)


def _prepare_torch() -> bool:
    """Hooks torch.distributed if the script has loaded it, and returns whether it has."""
    module = c10d()
    if not hasattr(module, "init_process_group"):
        return False
    p2p_hooks.wrap(module.ProcessGroup, module.Work)
    return True


def _differ(wait: pb.Wait | None, told: pb.Wait | None) -> bool:
    """Whether `wait` is another than the one that the master was told. A younger one is a new call."""
    if wait is None or told is None:
        return wait is not told
    return (wait.call, wait.parties) != (told.call, told.parties) or wait.seconds < told.seconds
