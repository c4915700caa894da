"""A rank dies, raises, leaves, freezes or is merely slow. The others say which, and why."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import meshkit

from harness import BIN, heavy, hold_the_gil, until

TRANSPORTS = ["auto", "tcp", "relay"]
HOST = os.uname().nodename


def statuses(lab, master):
    """Returns what the master knows of each rank that it has, by rank."""
    jobs = json.loads(lab.start([BIN / "meshkit", "status", "--json", "--master", master.address]).succeed())["jobs"]
    return {rank["rank"]: rank for job in jobs for rank in job["ranks"]}


def await_waits(lab, master, ranks, call):
    """Returns once those ranks have told the master that they wait in a call."""

    def all_wait():
        known = statuses(lab, master)
        return all(rank in known and (known[rank]["state"], known[rank]["call"]) == ("waiting", call) for rank in ranks)

    until(all_wait, f"ranks {ranks} to wait in {call}")


def assert_blamed(survivors, culprit, number, words):
    """The words show how the failure was found: by the process's end, by its goodbye, or by its silence."""
    for survivor in survivors:
        error = survivor.error(meshkit.PeerLostError)
        assert error.ranks == [number], str(error)
        assert f"rank {number} ({HOST}, pid {culprit.pid}) {words}" in str(error)


@pytest.mark.parametrize("transport", ["auto", "tcp", *heavy("relay")])
def test_a_rank_killed_in_mid_ring_is_named_by_all(lab, flags, transport):
    def work(rank):
        array = np.ones(2_000_000)
        while True:
            assert meshkit.mesh_reduce("ring", array, meshkit.SUM)[-1] == 5
            flags.set(rank)

    ranks = lab.ranks(work, 5, MESHKIT_TRANSPORT=transport)
    flags.wait(*range(5))
    victim = ranks.pop(3)
    victim.kill()
    assert_blamed(ranks, victim, 3, "is gone")
    assert "mesh_reduce('ring')" in str(ranks[0].error(meshkit.PeerLostError))
    assert len(ranks[0].stderr.splitlines()) < 25


def test_a_death_is_reported_while_a_third_rank_is_slow(lab, flags):
    def work(rank):
        meshkit.barrier()
        flags.set(rank)
        flags.wait("never" if rank == 1 else "late" if rank != 0 else 0)
        meshkit.barrier()

    ranks = lab.ranks(work, 4)
    flags.wait(*range(4))
    ranks[1].kill()
    assert_blamed(ranks[:1], ranks[1], 1, "is gone")
    ranks[0].wait()
    flags.set("late")
    assert_blamed(ranks[2:], ranks[1], 1, "is gone")


@pytest.mark.parametrize("transport", ["auto", *heavy("tcp", "relay")])
def test_the_others_get_the_exceptions_own_text(lab, transport):
    def work(rank):
        meshkit.barrier()
        if rank == 2:
            raise ValueError("label 7 is\nout of \x1b[31mrange")
        meshkit.mesh_reduce("loss", 1.0, sum)

    ranks = lab.ranks(work, 4, MESHKIT_TRANSPORT=transport)
    culprit = ranks.pop(2)
    assert_blamed(ranks, culprit, 2, r"raised ValueError: label 7 is\nout of \x1b[31mrange")


def test_closing_in_a_finally_tells_the_others_why(lab):
    def work(rank):
        group = meshkit.init()
        try:
            if rank == 1:
                raise KeyError("shard")
            group.all_reduce(np.ones(1_000_000))
        finally:
            group.close()
            meshkit.shutdown()

    ranks = lab.ranks(work, 3)
    culprit = ranks.pop(1)
    assert_blamed(ranks, culprit, 1, "raised KeyError: 'shard'")
    assert [rank.wait(5) for rank in (*ranks, culprit)] == [1, 1, 1]


@pytest.mark.parametrize("transport", ["auto", *heavy("tcp", "relay")])
def test_a_rank_with_fewer_batches_is_named_and_the_rest_go_on(lab, transport):
    def work(rank):
        totals, lost = [], None
        while len(totals) < (9 if rank == 2 else 10):
            try:
                totals.append(meshkit.mesh_reduce("step", 1, sum))
            except meshkit.PeerLostError as error:
                lost = str(error)
                meshkit.shrink()
        return totals, lost

    *others, short = lab.ranks(work, 3, MESHKIT_TRANSPORT=transport)
    for rank in others:
        totals, message = rank.value()
        assert totals == [3] * 9 + [2]
        assert f"rank 2 ({HOST}, pid {short.pid}) exited after call 9, and this is call 10" in message


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("closes_group", [False, *heavy(True)])
def test_rank_0_may_exit_while_another_still_reads(lab, flags, transport, closes_group):
    def work(rank):
        from meshkit.algorithms import pieces

        group = meshkit.new_group(range(4)) if closes_group else meshkit.init()
        if rank == 2:  # the last but one of the pipeline, so that rank 3 reports a wait
            incoming = pieces.incoming

            def slowly(arrays, *rest):
                if arrays:
                    flags.wait("rank 0 is gone")
                    time.sleep(1)
                return incoming(arrays, *rest)

            pieces.incoming = slowly
        return int(group.broadcast(np.arange(5000)).sum())

    ranks = lab.ranks(work, 4, MESHKIT_TRANSPORT=transport)
    ranks[0].succeed()
    flags.set("rank 0 is gone")
    assert [(rank.value(), rank.stderr) for rank in ranks] == [(12497500, "")] * 4


@pytest.mark.parametrize("runs", [3, pytest.param(200, marks=[pytest.mark.heavy, pytest.mark.timeout(900)])])
def test_no_run_ends_in_an_error_without_a_shutdown_call(lab, runs):
    def work(rank):
        if rank == 3:
            from meshkit.algorithms.executor import Executor

            run = Executor.run
            Executor.run = lambda *arguments: time.sleep(0.1) or run(*arguments)
        return int(meshkit.mesh_reduce("last", np.full(10_000, rank), np.concatenate).sum())

    for run in range(runs):
        ranks = lab.ranks(work, 4, MESHKIT_TRANSPORT=TRANSPORTS[run % 3])
        assert [(rank.value(), rank.stderr) for rank in ranks] == [(60_000, "")] * 4


def test_a_rank_may_work_on_past_every_timeout(lab):
    def work(rank):
        meshkit.init(liveness_timeout=1, timeout=2, stall_warning=1)
        meshkit.barrier()
        time.sleep(4 * (rank == 1))

    for rank in lab.ranks(work, 3):
        assert rank.value() is None
        assert all("still joining" in line for line in rank.stderr.splitlines())  # a start may take over a second


def test_a_rank_that_is_deep_in_a_library_is_named_with_its_own_line(lab):
    def work(rank):
        meshkit.init(stall_warning=0.5)
        if rank:
            subprocess.run(["sleep", "60"], check=True)
        meshkit.barrier()

    ranks = lab.ranks(work, 2)
    place = r"at subprocess.py:\d+ in \w+, called from \S*test_faults.py:\d+ in work"
    until(lambda: re.search(place, ranks[0].stderr))


@pytest.mark.parametrize("seconds", [3, pytest.param(60, marks=pytest.mark.heavy)])
def test_a_slow_rank_is_named_once_with_its_line_and_waited_for(lab, flags, seconds):
    def evaluate():
        flags.wait("status seen")  # by then it is later than `liveness_timeout`
        time.sleep(seconds - 3)

    def work(rank):
        meshkit.init(liveness_timeout=2, stall_warning=2)
        meshkit.barrier("epoch 1")
        if rank == 5:
            evaluate()
        return meshkit.mesh_reduce("eval_preds", 1, sum)

    ranks = lab.ranks(work, 6)
    heading = r"^meshkit: 5 of 6 ranks waited ([\d.]+) s in mesh_reduce\('eval_preds'\) at .* for rank 5:\n"
    # On a busy machine, joining may take long enough for a warning of its own.
    warning = until(lambda: "".join(rank.stderr for rank in ranks if re.search(heading, rank.stderr, re.M)))
    place = rf"rank 5 \({HOST}, pid {ranks[5].pid}\): at .*; last call: barrier\('epoch 1'\)"
    assert re.search(place, warning)

    jobs = json.loads(lab.start([BIN / "meshkit", "status", "--json", "--stacks"]).succeed())["jobs"]
    job = next(job for job in jobs if job["ranks"] and job["ranks"][-1]["pid"] == ranks[5].pid)
    assert re.search(place, job["conclusions"][0])
    assert [rank["state"] for rank in job["ranks"]] == ["waiting"] * 5 + ["running"]
    assert any(re.search(r"test_faults.py:\d+ in evaluate", frame) for frame in job["ranks"][5]["stack"])
    assert re.search(place, lab.start([BIN / "meshkit", "status"]).succeed())
    flags.set("status seen")
    assert [rank.value(seconds + 30) for rank in ranks] == [6] * 6
    waited = sorted(map(float, re.findall(heading, "".join(rank.stderr for rank in ranks), re.M)))
    assert waited[0] >= 2
    assert all(later > 1.5 * earlier for earlier, later in itertools.pairwise(waited)), "each warning comes once"


@pytest.mark.parametrize("timeout", [0.2, *heavy(1.5)])
def test_a_deadline_is_obeyed_and_names_the_absent_rank(lab, flags, timeout):
    def work(rank):
        meshkit.barrier()
        if rank == 2:
            flags.wait("over")
        flags.set(rank)
        meshkit.barrier("sync", timeout=timeout if rank < 2 else None)

    ranks = lab.ranks(work, 4)
    for rank in ranks[0], ranks[1], ranks[3]:
        error = rank.error(meshkit.MeshTimeoutError)
        assert isinstance(error, TimeoutError)
        assert error.ranks == [2], str(error)
        assert f"the timeout of {timeout} s has passed" in str(error)
        assert f"rank 2 ({HOST}, pid {ranks[2].pid}): at " in str(error)
    assert timeout <= max(r.ended_at for r in ranks[:2]) - min(flags.wait(0), flags.wait(1)), "it gave up early"
    flags.set("over")


@pytest.mark.parametrize("transport", ["auto", *heavy("tcp", "relay")])
def test_holding_the_gil_evicts_nobody(lab, transport):
    def work(rank):
        meshkit.init(liveness_timeout=1, stall_warning=2)
        if rank == 0:  # the one that started the master
            hold_the_gil(5)
        return meshkit.new_group([0, 1, 2]).all_reduce(np.ones(100_000))[0]

    ranks = lab.ranks(work, 3, MESHKIT_TRANSPORT=transport)
    assert [rank.value() for rank in ranks] == [3] * 3
    assert "holds the GIL" in ranks[1].stderr + ranks[2].stderr


@pytest.mark.heavy
def test_the_fastest_pings_do_not_upset_a_default_master(lab):
    def work(rank):
        from meshkit.client import master_stream as line

        opened, open_line = [], line.MasterStream.__init__
        line.MasterStream.__init__ = lambda *arguments: opened.append(open_line(*arguments))
        meshkit.init(liveness_timeout=1)
        hold_the_gil(6 * rank)  # 24 intervals, with no heartbeat in between
        meshkit.barrier()
        return len(opened)

    assert lab.values(work, 2, master=lab.master()) == [1, 1]


@pytest.mark.parametrize("transport", ["auto", *heavy("tcp", "relay")])
def test_a_frozen_rank_is_named_and_is_stale_when_it_thaws(lab, flags, transport):
    def work(rank):
        while True:
            assert meshkit.all_reduce(np.ones(50_000))[0] == 3
            flags.set(rank)

    def again(rank):
        meshkit.barrier()
        flags.set(f"again-{rank}")
        flags.wait("thawed one is gone")
        return meshkit.all_gather(os.getpid())

    master = lab.master("--liveness-timeout", 2)
    ranks = lab.ranks(work, 3, master=master, MESHKIT_TRANSPORT=transport, MESHKIT_LIVENESS_TIMEOUT=2)
    flags.wait(0, 1, 2)
    frozen = ranks.pop(1)
    frozen_at = frozen.signal(signal.SIGSTOP)
    assert_blamed(ranks, frozen, 1, "has not answered for 2 s")
    assert min(rank.ended_at for rank in ranks) - frozen_at > 1.5

    restarted = lab.ranks(again, 3, master=master)
    flags.wait("again-0", "again-1", "again-2")
    frozen.signal(signal.SIGCONT)
    assert "rank 1 is stale" in str(frozen.error(meshkit.PeerLostError))
    flags.set("thawed one is gone")
    assert [rank.value() for rank in restarted] == [[rank.pid for rank in restarted]] * 3
    assert "attempt 2 formed" in master.stderr


def crossed_groups(rank):
    pairs = [[0, 1], [1, 2], [0, 2]]
    first, second = meshkit.new_group(pairs[rank]), meshkit.new_group(pairs[rank - 1])
    first.barrier("first"), second.barrier("second")


def crossed_replicas(rank):
    meshkit.rendezvous("who", replicas=[[0, 1], [], []][rank])


def crossed_messages(rank):
    meshkit.barrier() if rank == 2 else meshkit.recv(rank + 1)


def crossed_sends(rank):
    meshkit.send(np.ones(5_000_000), (rank + 1) % 3)


@pytest.mark.parametrize("work", [crossed_groups, crossed_messages, *heavy(crossed_replicas, crossed_sends)])
def test_a_cycle_of_waits_ends_in_an_error(lab, work):
    ranks = lab.ranks(work, 3)
    errors = [rank.error(meshkit.MeshError) for rank in ranks]
    deadlocked = [error for error in errors if isinstance(error, meshkit.MismatchError)]
    assert len(deadlocked) >= 2
    assert all("the ranks wait for each other in different calls" in str(error) for error in errors)
    assert len(re.findall(r"\n  ranks? [\d, ]+: \w+\(.*\) at .*test_faults.py:\d+", str(deadlocked[0]))) >= 2


def test_a_wait_that_another_thread_will_end_is_no_cycle(lab):
    def work(rank):
        first, second = meshkit.new_group([0, 1]), meshkit.new_group([0, 1])
        if rank == 0:
            threading.Timer(3, first.barrier).start()
        else:
            first.barrier()
        second.barrier()

    assert lab.values(work, 2) == [None] * 2


def test_a_rank_that_finishes_breaks_only_the_calls_that_need_it(lab):
    def work(rank):
        meshkit.barrier()
        if rank == 2:
            return None
        time.sleep(1.5 * rank)
        total = meshkit.new_group([0, 1]).all_reduce(1)
        time.sleep(1.5 * rank)
        return total, meshkit.send("hello", 0) if rank else meshkit.recv(1)

    assert lab.values(work, 3) == [(2, "hello"), (2, None), None]


def test_a_subgroup_that_is_left_by_an_exception_says_which(lab):
    def work(rank):
        with meshkit.new_group([0, 1]) as pair:
            return pair.barrier() if rank == 0 else {}["key"]

    survivor, culprit = lab.ranks(work, 2)
    assert_blamed([survivor], culprit, 1, "raised KeyError: 'key'")


def test_ranks_in_errors_are_counted_within_the_group(lab):
    def work(rank):
        meshkit.barrier()
        if rank == 1:
            meshkit.new_group([1, 2]).barrier()
        sys.exit(0)

    error = lab.ranks(work, 3)[1].error(meshkit.PeerLostError)
    assert error.ranks == [1]
    assert "rank 1 of this group (rank 2 of the job; " in str(error)


@pytest.mark.parametrize("phase", ["connect", "barrier", "transfer"])
def test_ctrl_c_interrupts_any_wait_and_the_peers_are_told(lab, flags, phase):
    def work(rank):
        meshkit.barrier()
        if phase == "barrier" and rank == 1:
            flags.wait("interrupted")
        value = np.ones(8_000_000) if phase == "transfer" else 0
        while True:  # so only the signal can end rank 0, in any phase
            meshkit.all_reduce(value, tag="long")
            flags.set(f"moving {rank}")

    master = lab.master()
    ranks = lab.ranks(work, 2, master=master, only=[0] if phase == "connect" else None)
    if phase == "connect":
        until(lambda: statuses(lab, master), "rank 0 to wait for rank 1 to join")
    elif phase == "barrier":
        await_waits(lab, master, [0], "all_reduce('long')")
    else:
        flags.wait("moving 0", "moving 1")
    ranks[0].signal(signal.SIGINT)
    ranks[0].error(KeyboardInterrupt)
    flags.set("interrupted")
    for peer in ranks[1:]:
        assert re.search(
            r"rank 0 \(.*\) (was interrupted in .* by|raised) KeyboardInterrupt", str(peer.error(meshkit.PeerLostError))
        )


@pytest.mark.parametrize("transport", ["auto", *heavy("tcp", "relay")])
def test_other_signals_change_nothing_and_handlers_stay(lab, transport):
    def work(rank):
        seen = []
        for number in (signal.SIGCHLD, signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: seen.append(number))
        before = [signal.getsignal(number) for number in signal.valid_signals()]
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        for _ in range(10):
            assert (meshkit.all_reduce(np.ones(500_000)) == 2).all()
            os.kill(meshkit.all_gather(os.getpid())[1 - rank], signal.SIGCHLD)
        signal.setitimer(signal.ITIMER_REAL, 0)
        return before == [signal.getsignal(number) for number in signal.valid_signals()], set(seen)

    assert lab.values(work, 2, MESHKIT_TRANSPORT=transport) == [(True, {signal.SIGCHLD, signal.SIGALRM})] * 2


@pytest.mark.parametrize("transport", ["auto", *heavy("tcp", "relay")])
def test_survivors_shrink_even_if_a_second_rank_dies_meanwhile(lab, flags, transport):
    def work(rank):
        meshkit.barrier()
        flags.set(rank)
        if rank == 0:
            flags.wait(*range(5))  # a death may also fail the call before it, on a rank that is still in that
            os.kill(os.getpid(), signal.SIGKILL)
        blamed = []
        while True:
            try:
                return meshkit.all_gather(rank), meshkit.rank(), meshkit.all_reduce(np.ones(300_000))[-1], blamed
            except meshkit.PeerLostError as error:
                blamed.append(error.ranks)
            if rank == 3:
                flags.wait("the others shrink")
                os.kill(os.getpid(), signal.SIGKILL)
            meshkit.shrink()

    master = lab.master()
    ranks = lab.ranks(work, 5, master=master, MESHKIT_TRANSPORT=transport)
    await_waits(lab, master, [1, 2, 4], "shrink()")
    flags.set("the others shrink")
    assert [ranks[old].value() for old in (1, 2, 4)] == [([1, 2, 4], new, 3, [[0]]) for new in range(3)]


def test_shrink_after_a_timeout_keeps_every_rank_that_lives(lab, flags):
    def work(rank):
        meshkit.barrier()
        if rank == 1:
            flags.wait("timed out")
        try:
            meshkit.barrier(timeout=0.3)
            meshkit.barrier()
        except meshkit.MeshTimeoutError as error:
            flags.set("timed out")
            return error.ranks, meshkit.shrink().all_gather(rank)

    assert lab.values(work, 2) == [([1], [0, 1])] * 2
