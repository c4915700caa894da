"""Calls in the background: messages, failures that nobody reads, timeouts, and cycles of waits."""

import concurrent.futures
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from unittest import mock

import numpy as np
import pytest

import meshkit

import samples
from harness import heavy


@pytest.mark.parametrize("transport", ["auto", "tcp", "relay"])
@pytest.mark.parametrize("size", [1, 3])
def test_messages_cross_in_any_order_beside_collectives(pool, size, transport):
    def check(group):
        rank, tags = group.rank(), ["a", "b", "a"]

        def value(source, target, index):
            return {"index": index, "data": np.full([0, 20_000, 3][index], 10 * source + target)}

        pairs = [(peer, index) for peer in range(size) for index in range(3)]
        early = [(peer, index, group.irecv(peer, tag=tags[index])) for peer, index in pairs if index != 1]
        sends = [group.isend(value(rank, peer, index), peer, tag=tags[index]) for peer, index in pairs]
        total = group.all_reduce_(np.ones(1000), async_op=True)
        assert group.all_gather(rank) == list(range(size))
        for peer in range(size):
            samples.assert_same(group.recv(peer, tag="b"), value(peer, rank, 1))
        for peer, index, future in reversed(early):
            samples.assert_same(future.result(), value(peer, rank, index))
        assert not concurrent.futures.wait(sends, 30).not_done
        return [future.result() for future in sends], total.result()[0]

    assert pool.run(size, check, transport=transport, tiny=True) == [([None] * 3 * size, size)] * size


def test_isend_takes_its_containers_as_they_are_and_tells_of_what_it_cannot_send(pool):
    def check(group):
        if group.rank() == 1:
            with pytest.raises(meshkit.PayloadError, match=r"failed on rank 0.*value\[1\]"):
                group.irecv(0, tag="bad").result()
            return group.recv(0)
        items = [1]
        sent = group.isend(items, 1)
        items.append(samples.Opaque(1))
        assert isinstance(group.isend(items, 1, tag="bad").exception(), meshkit.PayloadError)
        with pytest.raises(meshkit.ConfigError, match="sent itself no such message"):
            group.irecv(0).result()
        return sent.result()

    assert pool.run(2, check) == [None, [1]]


def test_a_receive_that_times_out_takes_nothing_and_breaks_nothing(pool):
    def check(group):
        if group.rank() == 0:
            group.barrier()
            group.send("other", 1, tag="other")
            group.barrier()
            return [group.send(value, 1) for value in ("first", "second")]
        patient, hasty = group.irecv(0), group.irecv(0, timeout=0.05)
        assert isinstance(hasty.exception(), meshkit.MeshTimeoutError)
        group.barrier()
        for _ in range(2):
            with pytest.raises(meshkit.MeshTimeoutError, match="for rank 0") as raised:
                group.recv(0, tag="never", timeout=0.05)
        group.barrier()
        return raised.value.ranks, patient.result(), group.recv(0), group.recv(0, tag="other")

    assert pool.run(2, check)[1] == ([0], "first", "second", "other")


def test_ranks_that_poll_each_other_are_in_no_cycle_and_learn_of_a_death(lab):
    def work(rank):
        with pytest.raises(meshkit.MeshTimeoutError):
            meshkit.init().recv(1 - rank, timeout=2)
        meshkit.barrier()
        while rank == 0:
            with pytest.raises(meshkit.MeshTimeoutError):
                meshkit.recv(1, timeout=0.01)
        raise ValueError("a bad batch")

    assert "raised ValueError: a bad batch" in str(lab.ranks(work, 2)[0].error(meshkit.PeerLostError))


@pytest.mark.parametrize("readers", [(), (0,)])
def test_an_unread_failure_fails_the_next_blocking_call_on_every_rank(pool, readers):
    def check(group):
        future = group.all_reduce_(np.ones(2 + group.rank()), tag="grads", async_op=True)
        if group.rank() in readers:
            future.exception()
        with pytest.raises(meshkit.MismatchError, match=r"all_reduce_\('grads'\) at .*test_async.py.*\n  rank .*shape"):
            group.barrier()
        group.isend(samples.Opaque(1), group.rank()).add_done_callback(lambda failed: failed.exception())
        concurrent.futures.wait([group.isend(samples.Opaque(1), group.rank())])
        with pytest.raises(meshkit.PayloadError, match="nobody has read the failure of the async isend"):
            group.send(1, group.rank())
        return group.all_reduce(1)

    assert pool.run(2, check) == [2, 2]


@pytest.mark.parametrize("size", [1, 2])
def test_an_unread_failure_is_reported_at_exit_and_fails_the_process(lab, size):
    def work(rank):
        sys.left_open = open(f"unflushed-{rank}", "w")  # noqa: SIM115
        sys.left_open.write("kept")
        meshkit.all_reduce_(np.ones(2, int), op="mean", async_op=True)
        meshkit.irecv((rank + 1) % size)  # one that is never answered is no failure

    for number, rank in enumerate(lab.ranks(work, size)):
        assert (rank.wait(), (lab.directory / f"unflushed-{number}").read_text()) == (1, "kept")
        assert rank.stderr.startswith("meshkit: nobody has read the failure of the async all_reduce_() at ")
        assert "has another dtype" in rank.stderr and rank.stderr.count("\n") == 1


def test_the_exit_status_tells_whether_a_failure_was_ever_read(lab):
    def work(ending):
        def fail():
            with meshkit.connect(world_size=1) as group:
                return group.all_reduce_(np.ones(2, int), op="mean", async_op=True)

        if ending == "in a forked child":
            child = multiprocessing.get_context("fork").Process(target=fail)
            child.start(), child.join()
            sys.exit(10 + child.exitcode)
        future = fail()
        if ending == "read after the close":
            assert future.exception()

    endings = {"never read": 1, "read after the close": 0, "in a forked child": 11}
    ranks = [lab.call(work, ending) for ending in endings]
    assert [rank.wait() for rank in ranks] == list(endings.values())


def test_a_job_that_goes_on_after_a_loss_need_not_read_what_failed_with_it(lab):
    def work(rank):
        subgroup = meshkit.new_group([0, 1])
        meshkit.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        concurrent.futures.wait([subgroup.all_reduce_(np.ones(2), async_op=True), meshkit.irecv(1)])
        return meshkit.shrink().world_size()

    assert lab.ranks(work, 2, master=lab.master())[0].value() == 1


def test_receives_that_wait_cost_a_message_nothing_and_still_end(pool):
    def check(group):
        from meshkit.core.driver import Driver

        tags = [f"layer {number}" for number in range(300)]
        if group.rank() == 1:
            for tag in tags[100:120]:
                group.recv(0)
                group.send(tag, 0, tag=tag)
            group.recv(0)
            for tag in tags[:100]:
                group.send(tag, 0, tag=tag)
            return group.close()
        futures = [group.irecv(1, tag=tag) for tag in tags]
        expiring, own = group.irecv(1, tag="late", timeout=0.05), [group.irecv(0, tag=tag) for tag in "ab"]
        concurrent.futures.wait([expiring])
        assert isinstance(expiring.exception(), meshkit.MeshTimeoutError) and "irecv('late')" in str(
            expiring.exception()
        )
        with mock.patch.object(Driver, "advance", autospec=True, side_effect=Driver.advance) as advance:
            for future in futures[100:120]:
                group.send(None, 1)
                concurrent.futures.wait([future])  # unseen by meshkit, so that only its message can wake it
        for tag, future in zip("ba", own[::-1], strict=True):
            group.isend(tag, 0, tag=tag).result()
            concurrent.futures.wait([future])
        group.send(None, 1)
        concurrent.futures.wait(futures)
        assert [future.result() for future in futures[:120] + own] == [*tags[:120], "a", "b"]
        assert {type(future.exception()) for future in futures[120:]} == {meshkit.PeerLostError}
        return advance.call_count

    assert pool.run(2, lambda world: check(world.new_group([0, 1])))[0] < 20 * 10


def test_an_unread_failure_is_not_forgotten_for_a_later_loss(lab):
    def work(rank):
        meshkit.barrier()
        if rank == 1:
            meshkit.recv(0, tag="die")
            raise ValueError("a bad batch")
        concurrent.futures.wait([meshkit.isend(samples.Opaque(1), 0)])
        standing, read, _ = meshkit.irecv(1, tag="a"), meshkit.irecv(1), meshkit.isend(None, 1, tag="die")
        concurrent.futures.wait([standing])
        print(type(read.exception()).__name__)

    first, _ = lab.ranks(work, 2)
    assert (first.wait(), first.stdout) == (1, "PeerLostError\n")
    assert first.stderr.startswith("meshkit: nobody has read the failure of the async isend")
    assert "later ones" not in first.stderr


def test_a_message_with_a_rank_that_has_finished_fails_alone(lab):
    def work(rank):
        meshkit.barrier()
        if rank == 1:
            meshkit.send(meshkit.recv(0) + 1, 0)
        if rank == 0:
            concurrent.futures.wait([meshkit.irecv(2, tag="stop")])
            with pytest.raises(meshkit.PeerLostError, match=r"rank 2 .* exited after message 0"):
                meshkit.recv(2)
            for _ in range(2):
                with pytest.raises(meshkit.PeerLostError, match=r"send\(\) cannot complete: rank 2 .* exited"):
                    meshkit.send("stop", 2)
            meshkit.send(1, 1)
            return meshkit.recv(1)

    ranks = lab.ranks(work, 3)
    assert [(rank.value(), rank.stderr) for rank in ranks] == [(2, ""), (None, ""), (None, "")]


@pytest.mark.parametrize("verb", ["barrier", "async", "send", "recv"])
def test_a_timeout_covers_the_wait_for_earlier_calls(pool, flags, verb):
    def check(group):
        if group.rank() == 1:
            flags.wait("timed out")
            return group.all_reduce_(np.ones(4)).tolist() if verb == "recv" else None
        earlier = group.all_reduce_(np.ones(4), tag="", async_op=True)
        with pytest.raises(
            meshkit.MeshTimeoutError, match=r"(?s)0.2 s has passed.*all_reduce_\(\).*for rank 1"
        ) as raised:
            {
                "barrier": lambda: group.barrier(timeout=0.2),
                "async": lambda: group.broadcast_(np.ones(1), timeout=0.2, async_op=True).result(),
                "send": lambda: group.send(1, 1, timeout=0.2),
                "recv": lambda: group.recv(1, timeout=0.2),
            }[verb]()
        flags.set("timed out")
        return raised.value.ranks, type(earlier.exception())

    assert pool.run(2, check)[0] == ([1], type(None) if verb == "recv" else meshkit.MeshTimeoutError)


def test_a_callback_may_make_calls_of_its_own_and_wait_for_them(pool, flags):
    def check(group):
        seen, peer = [], 1 - group.rank()

        def again(future):
            incoming = group.irecv(peer)
            group.send(group.all_reduce_(future.result(), async_op=True).result()[0], peer)
            seen.append((incoming.result(), group.all_gather("inner")))

        if group.rank() == 1:
            flags.wait("chained")
        group.all_reduce_(np.ones(1), async_op=True).add_done_callback(again)
        flags.set("chained")
        return group.all_gather("outer"), seen

    assert pool.run(2, check) == [(["outer"] * 2, [(4, ["inner"] * 2)])] * 2


def after_async_calls_and_beside_an_idle_pool(rank):
    meshkit.all_reduce_(np.ones(4), async_op=True).result()
    threading.Thread(target=threading.Event().wait, daemon=True).start()  # as a library's
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        threads.submit(meshkit.barrier).result()
        meshkit.recv(1 - rank)


def between_futures_of_two_groups(rank):
    groups = [meshkit.new_group([0, 1]) for _ in range(2)]
    meshkit.irecv(1 - rank, tag="control")
    groups[rank].all_reduce_(np.ones(4), async_op=True).result()


def in_a_thread_that_is_joined(rank):
    meshkit.init()
    errors = []
    thread = threading.Thread(target=lambda: errors.append(meshkit.irecv(1 - rank).exception()))
    thread.start(), thread.join()
    raise errors[0]


def at_shutdown(rank):
    groups = [meshkit.new_group([0, 1]) for _ in range(2)]
    future = groups[rank].all_reduce_(np.ones(4), async_op=True)
    meshkit.shutdown()
    future.result()


@pytest.mark.parametrize(
    "work",
    [
        after_async_calls_and_beside_an_idle_pool,
        between_futures_of_two_groups,
        *heavy(in_a_thread_that_is_joined, at_shutdown),
    ],
)
def test_a_cycle_of_waits_is_found(lab, work):
    for rank in lab.ranks(work, 2):
        assert "the ranks wait for each other in different calls" in str(rank.error(meshkit.MismatchError, 20))


def test_an_exit_that_waits_for_an_async_call_is_found_in_a_cycle(lab):
    def work(rank):
        meshkit.barrier()
        if rank == 0:
            meshkit.isend(np.ones(2_000_000), 1)
            sys.exit("loss is NaN")
        meshkit.barrier()

    first, second = lab.ranks(work, 2)
    assert "wait for each other in different calls" in str(second.error(meshkit.MismatchError, 20))
    assert first.wait() == 1


def test_a_daemon_thread_of_the_script_may_still_end_a_wait(lab):
    def work(rank):
        def produce():
            time.sleep(2)
            meshkit.isend("batch", 1)

        meshkit.barrier()
        if rank == 1:
            return meshkit.send(meshkit.recv(0), 0)
        threading.Thread(target=produce, daemon=True).start()
        return meshkit.recv(1)

    assert lab.values(work, 2) == ["batch", None]


def test_a_rank_that_computes_beside_its_async_call_is_in_no_cycle(lab):
    def work(rank):
        first, second = meshkit.new_group([0, 1]), meshkit.new_group([0, 1])
        if rank == 0:
            future = first.all_reduce_(np.ones(1), async_op=True)
            time.sleep(2)
            second.barrier()
            return future.result()[0]
        second.barrier()
        return first.all_reduce_(np.ones(1))[0]

    assert lab.values(work, 2) == [2, 2]


def test_a_cycle_is_found_after_a_librarys_thread_has_taken_the_ident_of_one_that_made_calls(lab):
    def work(rank):
        import queue

        groups = [meshkit.init(), meshkit.new_group([0, 1])]
        caller = threading.Thread(target=meshkit.barrier)
        caller.start(), caller.join()
        for _ in range(5):
            threading.Thread(target=queue.Queue().get, daemon=True).start()
        groups[rank].barrier(timeout=20)

    for rank in lab.ranks(work, 2):
        assert "wait for each other" in str(rank.error(meshkit.MismatchError))


def test_a_callback_that_is_added_behind_later_calls_may_make_no_untagged_collective(pool):
    def check(world):
        heard = []
        with world.new_group([0, 1]) as group:
            first, second = (group.all_reduce_(np.ones(1), async_op=True) for _ in range(2))
            first.add_done_callback(lambda future: heard.append(future.result()[0]))
            second.add_done_callback(lambda _: heard.append(group.all_reduce(5.0)))
            group.barrier()
            assert heard == [2, 10]
            world.barrier()
            first.add_done_callback(lambda _: heard.append(group.all_reduce(5.0)))
            with pytest.raises(meshkit.MeshError, match="added after later async calls"):
                group.barrier()
        return heard

    assert pool.run(2, check) == [[2, 10]] * 2


def test_receives_that_wait_are_served_from_within_callbacks_in_any_order(pool):
    def check(group):
        dice, tags = random.Random(0), list(map(str, range(60)))
        order = dice.sample(tags, len(tags))
        if group.rank():
            group.barrier()
            for tag in order:
                group.send(tag, 0, tag=tag)
            return None
        futures = {tag: group.irecv(1, tag=tag) for tag in tags}
        for tag in tags[::4]:
            later = futures[dice.choice(order[order.index(tag) :])]
            futures[tag].add_done_callback(lambda _, later=later: later.result())
        group.barrier()
        concurrent.futures.wait(futures.values())
        return [future.result() for future in futures.values()] == tags

    assert pool.run(2, check) == [True, None]
