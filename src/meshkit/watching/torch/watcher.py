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
from meshkit.text import describe_ending, describe_exception, format_duration, printable, warn
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.torch import loader_workers, p2p_hooks, torch_stacks
from meshkit.watching.torch.master_finder import EXIT_PATIENCE, Connection
from meshkit.watching.torch.observer import Observer, Subject
from meshkit.watching.torch.recorder import c10d
from meshkit.watching.torch.watcher_client import Inbox

_INTERVAL = 0.25
# After so long without a master, a waiting rank speaks for itself, and a refusal is passed on.
_MASTER_PATIENCE = 3.0


class Watcher:
    def __init__(self, settings: Settings, is_forked: bool) -> None:
        self._settings, self._subject = settings, Subject()
        self._observer = Observer(self._subject, settings.stall_warning)
        self._inbox = Inbox()
        self._connection = Connection(settings, self._inbox, self._subject, is_forked)
        # The wait that the master was last told, and whether torch had taken the process for a rank by then.
        self._told: tuple[pb.Wait | None, bool] = (None, False)
        self._unaided_after = settings.stall_warning
        self._has_torch = False
        self._said: set[str] = set()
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
        """A forked child has a watcher of its own, and the client looks after itself."""

    # ---- On the watcher's thread ----

    def _run(self) -> None:
        goodbye = None
        try:
            while self._ending is None:
                probe = None
                with contextlib.suppress(queue.Empty):
                    probe = self._inbox.get(timeout=_INTERVAL)
                if loader_workers.is_worker() and self._ending is None:
                    exits.unregister(self)
                    loader_workers.serve(self._subject)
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
            self._connection.close(goodbye)

    def _connect(self) -> bool:
        """Returns whether this is one of several ranks, as far as is known by now."""
        if not self._has_torch and "torch" in sys.modules:
            importlib.import_module("torch")  # waits, if the script is just importing it
            self._has_torch = _prepare_torch()
        if not self._has_torch:
            return False
        was_rank = self._connection.is_torchs_rank
        self._connection.update(torch_stacks.joining_in(torch_stacks.stack_from(self._subject.frame())))
        if self._connection.is_torchs_rank and not was_rank:  # a child of multiprocessing has only now become one
            exits.hook_multiprocessing()
        return self._connection.world_size > 1

    def _look(self, probe: pb.Probe | None) -> None:
        connection, client, observer = self._connection, self._connection.client, self._observer
        wait = observer.look(connection.rank, connection.world_size)
        if probe and probe.sequence:
            observer.read_entries(at_any_cost=probe.thorough)
        for trouble in observer.troubles:
            self._say_once(f"watch() {trouble}. It will explain a hang there by the ranks' stacks alone")
        told = (wait, connection.is_torchs_rank)
        if client and (probe or _differ(wait, self._told[0]) or told[1] != self._told[1]):
            state = observer.state(wait)
            state.is_torchs_rank = connection.is_torchs_rank
            client.send(pb.FromRank(rank_state=state))
        self._told = told
        if client is None:
            self._do_without_master(wait, connection.trouble)
        elif client.disconnected_since is not None and time.monotonic() > client.disconnected_since + _MASTER_PATIENCE:
            if client.refusal:
                self._say_once(f"the master does not watch this job: {printable(client.refusal)}")
            self._do_without_master(wait, client.outage_reason)
        if wait is None:
            self._unaided_after = self._settings.stall_warning

    def _do_without_master(self, wait: pb.Wait | None, trouble: str) -> None:
        if wait and not wait.is_unsure and wait.seconds >= self._unaided_after:
            self._unaided_after = 2 * wait.seconds
            warn(
                f"rank {self._connection.rank} of {self._connection.world_size} waited {format_duration(wait.seconds)} "
                f"in {wait.call} at {self._observer.state(wait).wait.site}. The master cannot say who is missing: "
                f"{trouble}"
            )

    def _say_once(self, text: str) -> None:
        """For the whole job, all of whose ranks would say the same."""
        if self._connection.rank == 0 and text not in self._said:
            self._said.add(text)
            warn(text)

    def _goodbye(self, error: BaseException | None, how: str) -> pb.FromRank | None:
        client = self._connection.client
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
        self._observer.look(self._connection.rank, self._connection.world_size)
        self._observer.read_entries(at_any_cost=True)
        client.send(pb.FromRank(rank_state=self._observer.state(None, error)))
        return pb.FromRank(departure=departure)


def _prepare_torch() -> bool:
    """Returns whether the script has loaded torch.distributed."""
    module = c10d()
    if not hasattr(module, "init_process_group"):
        return False
    p2p_hooks.wrap(module.ProcessGroup, module.Work)
    return True


def _differ(wait: pb.Wait | None, told: pb.Wait | None) -> bool:
    if wait is None or told is None:
        return wait is not told
    return (wait.call, wait.parties) != (told.call, told.parties) or wait.seconds < told.seconds
