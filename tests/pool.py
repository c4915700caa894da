"""Long-lived rank processes, for the many tests that need a group and do no harm to its processes."""

import itertools
import random
import traceback
import warnings
from multiprocessing.connection import Client, Listener

import cloudpickle
import pytest

import meshkit
from meshkit.launch.spawning import pickle_task

from harness import DEADLINE


def use_tiny_sizes(form):
    """Every boundary of every algorithm then lies within a few hundred elements. Returns what undoes that.

    With the form "flows", TCP links are like long ones between hosts, whose flows keep up or not at random.
    With "portable", shared memory is as on a processor whose stores keep no order.
    """
    from meshkit.algorithms import tuning
    from meshkit.transport import connections, relay, shm, socket_link, tcp

    tiny = tuning.Tuning(
        inline=96,
        inline_total=576,
        merge_above=64,
        most_sharing_slots=4,
        slots_total=768,
        segment=128,
        segments_in_flight=2,
        window=2048,
        batch=3000 if form == "flows" else 0,
        fuse_below=64,
        halve_up_to=768,
    )
    patch, dice = pytest.MonkeyPatch(), random.Random(0)
    patch.setattr(tuning, "choose", lambda *_: tiny)
    patch.setattr(shm, "CAPACITY", 448), patch.setattr(shm, "STRIDE", 192), patch.setattr(relay, "WINDOW", 30_000)
    if form == "portable":
        patch.setattr(shm, "STORES_KEEP_ORDER", False)
    if form == "flows":
        patch.setattr(socket_link, "STRIPE", 1500), patch.setattr(socket_link, "MOST_FLOWS", 3)
        patch.setattr(tcp, "queued_bytes", lambda connection: dice.randrange(3000))
        patch.setattr(connections.ConnectionManager, "_crosses_a_network", lambda *_: True)
        patch.setattr(tuning.Tuning, "broadcast_limit", lambda *_: 700)
    return patch.undo


def serve(address):
    warnings.filterwarnings("error", category=DeprecationWarning, module="meshkit")
    group, restore = None, None
    with Client(address) as connection:
        while True:
            try:
                function, joining = cloudpickle.loads(connection.recv_bytes())
            except EOFError:
                return
            try:
                if joining:
                    if group:
                        group.close()
                    if restore:
                        restore()
                    restore = use_tiny_sizes(form) if (form := joining.pop("tiny", False)) else None
                    group = meshkit.connect(**joining)
                answer = (function(group), None, group._communicator.state.error is None)
            except BaseException:
                answer = (None, traceback.format_exc(), False)
            connection.send_bytes(cloudpickle.dumps(answer))


class Pool:
    def __init__(self, lab):
        self._lab = lab
        self._master = lab.master()
        self._listener = Listener(family="AF_UNIX")
        self._workers = []
        self._jobs = itertools.count()
        self._joined_as = None

    def run(self, size, function, reuse=False, each=None, deadline=DEADLINE, **settings):
        """Calls `function(group)` on every rank of a fresh job, or with `reuse`, of the last if it is alike and whole.

        `each` gives some ranks settings of their own.
        """
        started = [self._lab.call(serve, self._listener.address) for _ in range(size - len(self._workers))]
        self._workers += [self._listener.accept() for _ in started]
        fresh = not (reuse and self._joined_as == (size, settings))
        self._joined_as = None
        job = {"master": self._master.address, "job": f"job-{next(self._jobs)}", "world_size": size, **settings}
        for rank, worker in enumerate(self._workers[:size]):
            joining = {**job, "rank": rank, **(each or {}).get(rank, {})} if fresh else None
            worker.send_bytes(pickle_task((function, joining)))
        answers = []
        for rank, worker in enumerate(self._workers[:size]):
            failed = any(failure for _, failure, _ in answers)
            if not worker.poll(1 if failed else deadline):
                self.close()
                answers.append((None, f"rank {rank} hangs", False))
                break
            answers.append(cloudpickle.loads(worker.recv_bytes()))
        failures = [f"---- rank {rank}\n{failure}" for rank, (_, failure, _) in enumerate(answers) if failure]
        assert not failures, "\n".join(failures)
        if not each and all(whole for _, _, whole in answers):
            self._joined_as = (size, settings)
        return [value for value, _, _ in answers]

    def close(self):
        for worker in self._workers:
            worker.close()
        self._workers = []
