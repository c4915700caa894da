"""What fails in the background becomes an error that names the rank and the cause."""

import contextlib
import errno
import gc
import os
import resource
from unittest import mock

import numpy as np
import pytest

import meshkit

from harness import heavy, until


@contextlib.contextmanager
def descriptors_left(spare):
    gc.collect()  # or a later collection frees the descriptors of a closed job's shared memory
    limits, files = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    with contextlib.suppress(OSError):
        while True:
            files.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(spare):
        os.close(files.pop())
    try:
        yield
    finally:
        for file in files:
            os.close(file)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("verb", "spare"), [("recv", 0), *heavy(("recv", 1), ("recv", 2)), ("send", 0), ("new_group", 0)], ids=str
)
def test_a_rank_without_descriptors_is_named_with_the_cause(pool, verb, spare):
    def check(world):
        group, is_short = world.new_group([0, 1]), world.rank() == 1
        group.barrier(), world.barrier()
        with (
            descriptors_left(spare) if is_short else contextlib.nullcontext(),
            pytest.raises(meshkit.MeshError) as raised,
        ):
            world.barrier()
            if verb == "new_group":
                group = world.new_group([0, 1])
            elif is_short == (verb == "recv"):
                group.recv(1 - world.rank())
            else:
                group.send(1, 1 - world.rank())
            group.barrier()
        world.barrier()
        return str(raised.value)

    for message in pool.run(2, check):
        assert "rank 1 (" in message and "Too many open files" in message


@pytest.mark.parametrize("dial", ["for the slots", "for a message"])
def test_a_rank_that_cannot_accept_says_so_while_it_waits_on_an_open_link(pool, dial):
    def check(world):
        gate = world.new_group([0, 1])
        gate.barrier()
        if dial == "for a message":
            world.barrier()
        with (
            descriptors_left(0) if world.rank() else contextlib.nullcontext(),
            pytest.raises(meshkit.MeshError) as raised,
        ):
            gate.barrier()
            if dial == "for a message" and world.rank() == 0:
                world.send(1, 1)
            world.barrier(), world.barrier()  # the first may end for rank 0, once rank 1 has descriptors again
        return str(raised.value)

    for message in pool.run(2, check):
        assert "rank 1 (" in message and "Too many open files" in message


@pytest.mark.parametrize("place", ["accepting", "the watchdog", "the worker"])
def test_a_bug_in_a_background_thread_is_an_error_on_every_rank(lab, place):
    def work(rank):
        from meshkit.client import watchdog
        from meshkit.core import worker
        from meshkit.transport import shm

        def fail(*_):
            raise MemoryError("planted")

        meshkit.barrier()
        if rank == 1:
            owner, name = {
                "accepting": (shm, "ShmReceiveLink"),
                "the watchdog": (watchdog.Watchdog, "set_waits"),
                "the worker": (worker.Worker, "_wait"),
            }[place]
            setattr(owner, name, fail)
            meshkit.barrier()
            meshkit.irecv(0).result()
        meshkit.barrier()
        if place == "accepting":
            meshkit.send(1, 1)
        meshkit.barrier()

    for rank in lab.ranks(work, 2):
        message = str(rank.error(meshkit.MeshError, 20))
        assert "rank 1 (" in message and "MemoryError: planted" in message


@pytest.mark.parametrize("transport", ["auto", "relay"])
def test_a_late_dial_does_not_revive_a_closed_group(pool, transport):
    def check(world):
        group, connections = world.new_group([0, 1]), world._communicator.client.connections
        if world.rank() == 1:
            group.close()
            until(lambda: group._communicator.view.id in connections._closed_groups)
        world.barrier()
        if world.rank() == 0:
            with pytest.raises(meshkit.PeerLostError, match="closed the group"):
                group.send(np.ones(2_000_000), 1)
        world.barrier()
        return group._communicator.view.id in connections._groups

    assert pool.run(2, check, transport=transport) == [True, False]


def test_a_rank_without_descriptors_for_grpc_says_so_and_is_not_aborted(lab):
    def work(rank):
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 4, 1024))
        meshkit.init()

    (rank,) = lab.ranks(work, 2, only=[1])
    assert "cannot join: Too many open files" in str(rank.error(meshkit.MeshError))


def test_no_bare_os_error_leaves_a_verb(pool):
    def check(world):
        failure = OSError(errno.EMFILE, "Too many open files")
        for target, call in [
            ("meshkit.transport.connections.is_core_for_each", lambda group: group.new_group([0, 1])),
            ("meshkit.collectives.allgather.share_headers", lambda group: group.all_gather([1])),
            ("meshkit.core.waiting.Sleep.block", lambda group: group.recv(1 - group.rank(), tag="never")),
        ]:
            with world.new_group([0, 1]) as group:
                group.barrier()
                with mock.patch(target, side_effect=failure), pytest.raises(meshkit.MeshError, match="open files"):
                    call(group)
                world.barrier()

    pool.run(2, check)
