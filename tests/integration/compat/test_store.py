"""torch's Store interface, on the master."""

import gc
import os
import resource
import signal
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest

from meshkit import ConfigError
from meshkit.master.services.store_database import FILE_NAME, Stores

import proxies
from harness import BIN, free_port, until


@pytest.fixture
def connect():
    from meshkit.compat.torch import Store

    stores = []

    def connect(master, job="job", **settings):
        stores.append(Store(master.address, job, timeout=timedelta(seconds=20), **settings))
        return stores[-1]

    yield connect
    for store in stores:
        store.close()


def test_it_answers_as_a_tcp_store_does_also_through_torchs_prefix_store(lab, connect):
    import torch.distributed as dist

    def transcript(store):
        store.set("text", "é"), store.set("bytes", b"\0\xff"), store.multi_set(["a", "b"], [b"1", b""])
        store.append("log", "x"), store.append("log", b"y"), store.wait(["a", "b"])
        answers = [
            store.get("text"),
            store.multi_get(["bytes", "b", "log"]),
            store.check(["a"]),
            store.check(["a", "z"]),
        ]
        answers += [store.add("n", 5), store.add("n", -7), store.get("n"), store.add("a", 1)]
        answers += [store.compare_set("c", *pair) for pair in [("old", "1"), ("", "2"), ("1", "3"), ("2", "4")]]
        answers += [store.delete_key("c"), store.delete_key("c"), store.has_extended_api()]
        with pytest.raises(dist.DistStoreError, match=r"timeout.*absent"):
            store.wait(["a", "absent"], timedelta(seconds=0.05))
        return answers

    ours, theirs = connect(lab.master()), dist.TCPStore("127.0.0.1", free_port(), is_master=True)
    assert transcript(ours) == transcript(theirs)
    assert transcript(dist.PrefixStore("p", ours)) == transcript(dist.PrefixStore("p", theirs))
    assert sorted(ours.list_keys()) == sorted(key.removeprefix("/") for key in theirs.list_keys())
    assert dist.PrefixStore("p", ours).num_keys() == ours.num_keys() == 12


def test_queues_answer_as_a_tcp_stores_do(lab, connect):
    import torch.distributed as dist

    def transcript(store):
        store.queue_push("q", "first"), store.queue_push("other", b""), store.queue_push("q", b"\0"), store.wait(["q"])
        answers = [store.check(["q"]), store.queue_len("q"), store.delete_key("q"), store.queue_pop("q")]
        answers += [store.queue_pop("q", block=False), store.queue_len("q"), store.check(["q"]), store.num_keys()]
        store.set("q", "a value is no item"), store.set_timeout(timedelta(seconds=0.05))
        with pytest.raises(dist.QueueEmptyError):
            store.queue_pop("q", block=False)
        with pytest.raises(dist.DistStoreError, match="wait timeout"):
            store.queue_pop("empty")
        return [*answers, store.queue_pop("other"), store.get("q")]

    ours, theirs = connect(lab.master()), dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    assert transcript(ours) == transcript(theirs)


def test_each_item_is_popped_once_through_a_crash_and_gives_back_its_room(lab, connect):
    import torch.distributed as dist

    flags = ("--state-dir", lab.directory / "state", "--store-quota", "4KiB")
    master = lab.master(*flags)
    store, items = connect(master), [b"%1000d" % number for number in range(12)]
    with pytest.raises(dist.DistStoreError, match="the store is full"):
        for item in items:
            store.queue_push("q", item)
    master.kill()
    lab.master(*flags, port=master.port)
    assert [store.queue_pop("q") for _ in range(store.queue_len("q"))] == items[:3]
    with ThreadPoolExecutor(3) as threads:
        popped = [threads.submit(store.queue_pop, "q") for _ in items]
        for item in items:
            store.queue_push("q", item)
            until(lambda: not store.queue_len("q"))
        assert sorted(pop.result() for pop in popped) == items


def test_a_store_lives_exactly_as_long_as_it_or_a_prefix_store_over_it(lab):
    import torch.distributed as dist

    from meshkit.compat.torch import Store

    master, before = lab.master(), set(threading.enumerate())
    Store(master.address, "dropped")
    store = Store(master.address, "wrapped")
    store.cycle, prefixed = store, dist.PrefixStore("p", store)
    del store
    gc.collect()
    assert prefixed.add("n", 2) == 2
    del prefixed.underlying_store.cycle, prefixed
    until(lambda: set(threading.enumerate()) <= before, "the stores' threads to end")


def test_a_get_waits_holds_up_no_other_call_and_sees_only_its_own_job(lab, connect):
    master = lab.master()
    store, other_job = connect(master), connect(master, "other")
    with ThreadPoolExecutor(1) as thread:
        value = thread.submit(store.get, "late")
        other_job.set("late", "theirs")
        assert store.add("meanwhile", 1) == 1
        assert not value.done()
        connect(master).set("late", "ours")
        assert value.result(2) == b"ours"


def test_values_pass_the_message_limit_and_stop_at_the_quota(lab, connect):
    import torch.distributed as dist

    store = connect(lab.master("--max-message-size", "64KiB", "--store-quota", "8MiB"))
    value = os.urandom(5_602_816)
    store.set("large", value)
    with pytest.raises(dist.DistStoreError, match=r"the store is full.*--store-quota"):
        store.multi_set(["small", "second"], [b"1", value])
    with pytest.raises(dist.DistStoreError, match="more than a store may hold"):
        store.set("huge", value * 2)
    with pytest.raises(dist.DistStoreError, match="holds no number"):
        store.add("large", 1)
    assert (store.list_keys(), store.get("large") == value) == (["large"], True)
    store.delete_key("large"), store.set("second", value)


def test_keys_are_freed_with_their_job(lab, connect):
    master = lab.master("--liveness-timeout", 1, "--state-dir", lab.directory)
    first, keeper = connect(master), connect(master, "kept")
    first.set("key", "1"), keeper.set("key", "1")
    journal = lab.directory / f"{FILE_NAME}-wal"
    written = journal.stat().st_size
    first.close()
    until(lambda: journal.stat().st_size > written, "the master to free it", 10)  # to ask would be to keep the store
    assert (connect(master).num_keys(), keeper.num_keys()) == (0, 1)


def test_add_counts_once_through_resets_and_crashes(lab, connect):
    flags = ("--state-dir", lab.directory / "state")
    master = lab.master(*flags)
    with proxies.Server(proxies.forward_to(master.port)) as forwarder, ThreadPoolExecutor(3) as threads:
        stores, done = [connect(forwarder) for _ in range(3)], []

        def count(store):
            seen = []
            while not done:
                seen.append(store.add("counter", 1))
            return seen

        counters = [threads.submit(count, store) for store in stores]
        for fault in ["reset", "crash", "reset", "reset", "crash", "reset"]:
            reached = stores[0].add("counter", 0)
            until(lambda reached=reached: stores[0].add("counter", 0) > reached + 20)
            if fault == "crash":
                master.kill()
                master = lab.master(*flags, port=master.port)
            else:
                forwarder.reset_connections()
        done.append(True)
        seen = sorted(number for counter in counters for number in counter.result())
        assert seen == list(range(1, stores[0].add("counter", 0) + 1))


def test_a_store_whose_keys_were_lost_says_so(lab, connect):
    import torch.distributed as dist

    master = lab.master()
    store = connect(master)
    store.set("key", "value")
    master.kill()
    master = lab.master(port=master.port)
    assert connect(master).num_keys() == 0
    with pytest.raises(dist.DistStoreError, match=r"were lost.*--state-dir"):
        store.check(["key"])


# A file as format 1 wrote it. Every later release must open it.
FORMAT_1 = """
    CREATE TABLE stores (epoch INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, size INTEGER NOT NULL DEFAULT 0);
    CREATE TABLE entries (epoch INTEGER NOT NULL REFERENCES stores ON DELETE CASCADE, key TEXT NOT NULL,
        value BLOB NOT NULL, PRIMARY KEY (epoch, key));
    CREATE TABLE receipts (epoch INTEGER NOT NULL REFERENCES stores ON DELETE CASCADE, client TEXT NOT NULL,
        sequence INTEGER NOT NULL, reply BLOB NOT NULL, PRIMARY KEY (epoch, client));
    INSERT INTO stores VALUES (7, 'job', 37);
    INSERT INTO entries VALUES (7, 'key', X'6869');
    PRAGMA user_version = 1;
"""


def test_the_state_directory_has_a_format_and_one_owner(lab, connect):
    def refusal():
        master = lab.start([BIN / "meshkit-master", "--port", 0, "--state-dir", lab.directory])
        assert master.wait() == 1
        return master.stderr

    with closing(sqlite3.connect(lab.directory / FILE_NAME)) as database:
        database.executescript(FORMAT_1)
    master = lab.master("--state-dir", lab.directory)
    store = connect(master)
    store.queue_push("key", "item")
    assert (store.get("key"), store.queue_pop("key")) == (b"hi", b"item")
    assert "another master uses it" in refusal()
    master.signal(signal.SIGTERM), master.succeed()
    whole = (lab.directory / FILE_NAME).read_bytes()
    for page in range(4096, len(whole), 4096):
        (lab.directory / FILE_NAME).write_bytes(whole[:page] + b"\xff" * 4096 + whole[page + 4096 :])
        with pytest.raises(ConfigError, match=r"(damaged|malformed); choose another --state-dir"):
            Stores(lab.directory, 1000, 1000)
    (lab.directory / FILE_NAME).write_bytes(whole)
    with closing(sqlite3.connect(lab.directory / FILE_NAME)) as database:
        database.execute("PRAGMA user_version = 2")
    assert "has format 2, and this release reads format 1" in refusal()
    (lab.directory / FILE_NAME).write_text("something else entirely" * 100)
    assert "choose another --state-dir" in refusal()


def test_a_disk_that_takes_no_more_fails_only_the_stores_and_only_meanwhile(lab, connect):
    master = lab.master("--state-dir", lab.directory, "--liveness-timeout", 1)
    kept, expiring = connect(master, "kept"), connect(master, "expiring")
    kept.set("key", "value")
    # A limit on the size of files stands in for a full disk. The log stays below it.
    written = (lab.directory / f"{FILE_NAME}-wal").stat().st_size
    _, most = resource.prlimit(master.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(master.pid, resource.RLIMIT_FSIZE, (written, most))
    for change in (lambda: kept.set("key", "other"), lambda: connect(master, "new")):
        with pytest.raises(RuntimeError, match="the master's storage has failed"):
            change()
    expiring.close()
    until(lambda: "store 'expiring'" in master.stderr)
    assert kept.get("key") == b"value"
    resource.prlimit(master.pid, resource.RLIMIT_FSIZE, (most, most))
    assert (kept.add("count", 1), "Traceback" in master.stderr) == (1, False)


def test_the_init_method_gives_each_attempt_fresh_keys(lab):
    def work(rank, url):
        import torch
        import torch.distributed as dist

        import meshkit.compat.torch  # noqa: F401

        totals = []
        for backend in ("gloo", "gloo", "meshkit"):
            dist.init_process_group(backend, init_method=url, rank=rank, world_size=2)
            dist.all_reduce(total := torch.tensor([rank + 1]), group=dist.new_group([0, 1]))
            totals.append(total.item())
            dist.destroy_process_group()
        until(lambda: threading.active_count() == 1, "the threads of the groups and their stores to end")
        return totals

    url = f"meshkit://{lab.master().address}"
    ranks = [lab.call(work, rank, url, GLOO_SOCKET_IFNAME="lo") for rank in range(2)]
    assert [(rank.value(), rank.stderr) for rank in ranks] == [([3, 3, 3], "")] * 2


def test_a_store_that_lives_until_the_exit_prints_nothing(lab):
    def work(address):
        from meshkit.compat.torch import Store

        # It is then freed late, after the modules that its finalizer uses.
        sys.modules["__main__"].store = Store(address, "job")

    rank = lab.call(work, lab.master().address, PYTHONHASHSEED=0)
    assert (rank.succeed(), rank.stderr) == ("", "")
