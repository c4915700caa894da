"""A formed job does not depend on its master, or on any one connection to it."""

import os
import signal
import time

import numpy as np
import pytest

import meshkit

import proxies
from .test_faults import await_waits
from harness import heavy, until


def counting(flags, size):
    """Each rank reduces until told to stop, and checks that every value was counted once."""

    def work(rank):
        for step in range(10**9):
            stop = flags.is_set("stop")
            total = meshkit.all_reduce({"data": np.full(200_000, step + rank), "stop": stop})
            assert (total["data"] == size * step + sum(range(size))).all()
            if total["stop"]:
                return meshkit.new_group(range(size)).all_to_all([rank] * size)
            for name in ("started", "again", "once more"):
                if name == "started" or flags.is_set(f"want {name}"):
                    flags.set(f"{name} {rank}")
        return None

    return work


def await_progress(flags, name, size):
    flags.set(f"want {name}")
    flags.wait(*(f"{name} {rank}" for rank in range(size)))


@pytest.mark.parametrize("number", [signal.SIGKILL, *heavy(signal.SIGSTOP)])
def test_a_job_carries_on_without_its_master_and_opens_new_links(lab, flags, number):
    master = lab.master()
    ranks = lab.ranks(counting(flags, 4), 4, master=master, MESHKIT_LIVENESS_TIMEOUT=1)
    await_progress(flags, "started", 4)
    master.signal(number)
    time.sleep(2)
    await_progress(flags, "again", 4)
    flags.set("stop")
    assert [(rank.value(), rank.stderr) for rank in ranks] == [([0, 1, 2, 3], "")] * 4


@pytest.mark.parametrize(
    ("transport", "embedded"), [("auto", True), *heavy(("relay", False), ("auto", False), ("relay", True))]
)
def test_ranks_register_with_a_restarted_master_which_then_finds_a_frozen_rank(lab, flags, transport, embedded):
    master = None if embedded else lab.master()
    ranks = lab.ranks(counting(flags, 3), 3, master=master, MESHKIT_TRANSPORT=transport, MESHKIT_LIVENESS_TIMEOUT=4)
    await_progress(flags, "started", 3)
    if embedded:
        (first,) = lab.embedded_masters()
        first.kill()

        def all_have_returned():
            assert [rank.stderr for rank in ranks] == [""] * 3
            return any(len(p.net_connections("tcp")) >= 4 for p in lab.embedded_masters() if p != first)

        until(all_have_returned, "a new master")
    else:
        master.kill()
        master = lab.master("--liveness-timeout", 4, port=master.port)
        until(lambda: "registering again" in master.stderr)
    await_progress(flags, "again", 3)
    ranks[2].signal(signal.SIGSTOP)  # only a master can tell this from a slow rank
    for rank in ranks[:2]:
        assert rank.error(meshkit.PeerLostError).ranks == [2]


def test_a_frozen_master_holds_its_pause_against_nobody(lab, flags):
    def work(rank):
        meshkit.barrier()
        flags.set(rank)
        if rank == 0:
            flags.wait("thawed")
            time.sleep(2.5)
        return meshkit.all_reduce(1)

    master = lab.master("--liveness-timeout", 2)
    ranks = lab.ranks(work, 3, master=master, MESHKIT_LIVENESS_TIMEOUT=2)
    flags.wait(0, 1, 2)
    await_waits(lab, master, [1, 2], "all_reduce()")
    master.signal(signal.SIGSTOP)
    time.sleep(3)  # for longer than the liveness_timeout, as rank 0 is late afterwards
    master.signal(signal.SIGCONT)
    flags.set("thawed")
    assert [rank.value() for rank in ranks] == [3] * 3


@pytest.mark.parametrize("transport", ["auto", *heavy("tcp")])
@pytest.mark.parametrize(("fault", "words"), [("killed", "is gone"), ("raises", "raised OSError: disk full")])
def test_without_a_master_survivors_still_agree_on_the_culprit(lab, flags, transport, fault, words):
    def work(rank):
        meshkit.barrier()
        flags.set(rank)
        flags.wait("master is gone")
        if rank == 2 and fault == "raises":
            raise OSError("disk full")
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        meshkit.all_reduce(np.ones(100_000))

    master = lab.master()
    ranks = lab.ranks(work, 6, master=master, MESHKIT_TRANSPORT=transport)
    flags.wait(*range(6))
    master.kill()
    flags.set("master is gone")
    for rank in ranks[:2] + ranks[3:]:
        error = rank.error(meshkit.PeerLostError)
        assert (error.ranks, f"pid {ranks[2].pid}) {words}" in str(error)) == ([2], True), str(error)


def test_without_a_master_a_slow_rank_is_still_waited_for_and_not_in_silence(lab, flags):
    def work(rank):
        meshkit.init(liveness_timeout=1, stall_warning=1)
        flags.set(rank)
        flags.wait("master is gone" if rank == 0 else "warned twice")
        return meshkit.new_group([0, 1]).all_reduce(1)

    master = lab.master()
    ranks = lab.ranks(work, 2, master=master)
    flags.wait(0, 1)
    master.kill()
    flags.set("master is gone")
    until(lambda: ranks[0].stderr.count("The master cannot say") >= 2, "a wait of twice the liveness_timeout")
    flags.set("warned twice")
    assert [rank.value() for rank in ranks] == [2, 2]
    assert f"for data from rank 1 ({os.uname().nodename}, pid {ranks[1].pid})" in ranks[0].stderr


def test_what_needs_the_master_raises_after_the_liveness_timeout(lab, flags):
    master = lab.master()
    ranks = lab.ranks(counting(flags, 3), 3, master=master, MESHKIT_TRANSPORT="relay", MESHKIT_LIVENESS_TIMEOUT=2)
    await_progress(flags, "started", 3)
    killed_at = master.kill()
    for rank in ranks:
        error = rank.error(meshkit.PeerLostError)
        assert (error.ranks, "needs the master, which has been lost" in str(error)) == ([], True)
        assert rank.ended_at - killed_at > 1.9, "it gave up early"


def test_shrink_waits_for_a_master_that_is_restarting(lab, flags):
    def work(rank):
        meshkit.barrier()
        flags.set(rank)
        flags.wait("never" if rank == 1 else "master is gone")
        try:
            meshkit.barrier()
        except meshkit.PeerLostError:
            flags.set(f"shrinking {rank}")
            return meshkit.shrink().all_gather(rank)

    master = lab.master()
    ranks = lab.ranks(work, 3, master=master)
    flags.wait(0, 1, 2)
    master.kill(), ranks[1].kill()
    flags.set("master is gone")
    flags.wait("shrinking 0", "shrinking 2")
    lab.master(port=master.port)
    assert [ranks[0].value(10), ranks[2].value(10)] == [[0, 2]] * 2


def test_resets_in_mid_call_lose_and_repeat_nothing(lab, flags):
    master = lab.master()
    with proxies.Server(proxies.forward_to(master.port)) as forwarder:
        ranks = lab.ranks(counting(flags, 3), 3, master=forwarder, MESHKIT_TRANSPORT="relay")
        await_progress(flags, "started", 3)
        for name in ("again", "once more"):
            connections = len(forwarder.connections)
            forwarder.reset_connections()
            until(lambda connections=connections: len(forwarder.connections) >= connections + 6)
            await_progress(flags, name, 3)
        flags.set("stop")
        assert [rank.value() for rank in ranks] == [[0, 1, 2]] * 3


@pytest.mark.parametrize(("forget_after", "idle"), [(1.5, 4), pytest.param(5, 30, marks=pytest.mark.heavy)])
def test_an_idle_connection_to_the_master_is_kept_alive(lab, forget_after, idle):
    def work(rank):
        meshkit.barrier()
        time.sleep(idle)
        return meshkit.all_reduce(np.ones(100_000))[0]

    with proxies.Server(proxies.forward_to(lab.master().port, forget_after)) as nat:
        variables = {"MESHKIT_TRANSPORT": "relay", "MESHKIT_LIVENESS_TIMEOUT": 2 * forget_after}
        assert lab.values(work, 2, master=nat, **variables) == [2, 2]
        assert len(nat.connections) == 4  # for each rank, a look at the port and the connection itself


def test_an_embedded_master_ends_soon_after_its_ranks_are_killed(lab, flags):
    shared_files = set(os.listdir("/dev/shm"))
    ranks = lab.ranks(counting(flags, 3), 3)
    await_progress(flags, "started", 3)
    (master,) = lab.embedded_masters()
    assert os.getsid(master.pid) != os.getsid(0)
    assert [os.readlink(f"/proc/{master.pid}/fd/{n}") for n in range(3)] == ["/dev/null"] * 3
    for rank in ranks:
        rank.signal(signal.SIGKILL)
    until(lambda: not lab.living(), "the master to exit", deadline=5)
    assert not [name for name in set(os.listdir("/dev/shm")) - shared_files if "meshkit" in name]
