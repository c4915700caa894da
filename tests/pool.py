"""Long-lived rank processes, for the many tests that need a group and do no harm to its processes."""

import itertools
import traceback
import warnings
from multiprocessing.connection import Client, Listener

import cloudpickle

import meshkit
from meshkit.launch.spawning import pickle_task

from harness import DEADLINE


def use_tiny_sizes():
    """Every boundary of every algorithm then lies within a few hundred elements."""
    from meshkit.algorithms import tuning
    from meshkit.transport import relay, shm

    tiny = tuning.Tuning(
        inline=96,
        inline_total=576,
        merge_above=64,
        most_on_board=4,
        board_total=768,
        segment=128,
        segments_in_flight=2,
        window=2048,
        fuse_below=64,
        halve_up_to=768,
    )
    before = (tuning.choose, shm.CAPACITY, shm.STRIDE, relay.WINDOW)
    tuning.choose, shm.CAPACITY, shm.STRIDE, relay.WINDOW = (lambda *_: tiny), 448, 192, 30_000

    def restore():
        tuning.choose, shm.CAPACITY, shm.STRIDE, relay.WINDOW = before

    return restore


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
                    restore = use_tiny_sizes() if joining.pop("tiny", False) else None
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
