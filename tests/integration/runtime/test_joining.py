"""Finding the master and forming a job."""

import itertools
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import meshkit
from meshkit.launch.locate import derived_port

import proxies
from harness import BIN, free_port, heavy, until

PROXY_VARIABLES = ("http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY", "HTTPS_PROXY", "all_proxy")


def gather_ranks(rank):
    return meshkit.all_gather(rank)


@pytest.mark.parametrize("standalone", [False, True])
def test_proxies_are_bypassed_and_the_environment_is_left_alone(lab, standalone):
    def work(rank):
        before = dict(os.environ)
        return meshkit.mesh_reduce("x", rank, sum), dict(os.environ) == before

    with proxies.Server(proxies.answer_http) as proxy:
        variables = dict.fromkeys(PROXY_VARIABLES, f"http://{proxy.address}")
        variables |= {
            "GRPC_ADDRESS_HTTP_PROXY": proxy.address,
            "GRPC_ADDRESS_HTTP_PROXY_ENABLED_ADDRESSES": "127.0.0.0/8",
        }
        assert lab.values(work, 2, master=standalone and lab.master(**variables), **variables) == [(1, True)] * 2
        assert proxy.connections == []


def test_a_proxy_is_used_on_request(lab):
    master = lab.master()
    with proxies.Server(proxies.http_proxy_to(master.port)) as proxy:
        variables = {"grpc_proxy": f"http://{proxy.address}", "MESHKIT_USE_PROXY": "on"}
        assert lab.values(gather_ranks, 2, master=master, **variables) == [[0, 1]] * 2
        assert len(proxy.connections) == 2


def test_an_alias_that_leads_to_a_forwarder(lab):
    master = lab.master("--host", "localhost")
    assert master.address.startswith("localhost:")
    with proxies.Server(proxies.forward_to(master.port)) as forwarder:
        names = [master.address, f"127.0.0.1:{master.port}", f"tcp://localhost:{forwarder.port}/"]
        ranks = [lab.call(gather_ranks, r, MESHKIT_MASTER=name, RANK=r, WORLD_SIZE=3) for r, name in enumerate(names)]
        assert [rank.value() for rank in ranks] == [[0, 1, 2]] * 3


@pytest.mark.parametrize("handle", [proxies.answer_http, *heavy(proxies.stay_silent)])
def test_a_foreign_listener_is_reported_by_the_master_and_by_every_rank(lab, handle):
    port = free_port()
    with proxies.Server(handle, derived_port(port)) as squatter:
        master = lab.start([BIN / "meshkit-master", "--port", squatter.port])
        assert master.wait() == 1
        assert f"cannot listen on {squatter.address}: Address already in use" in master.stderr
        for rank in lab.ranks(lambda _: meshkit.init(), 2, MASTER_PORT=port):
            error = rank.error(meshkit.JoinError)
            assert f"{squatter.address} is not a meshkit master" in str(error)
            assert not isinstance(error, TimeoutError), "it waited for its join_timeout"


def test_a_second_master_on_the_port_fails_and_the_first_keeps_its_ranks(lab):
    master = lab.master()
    early = lab.ranks(gather_ranks, 2, master=master, only=[0])
    second = lab.start([BIN / "meshkit-master", "--port", master.port])
    assert (second.wait(), second.stdout) == (1, "")
    assert second.stderr == (
        f"meshkit-master: cannot listen on {master.address}: Address already in use. "
        "Stop what holds the port, or choose another\n"
    )
    assert [rank.value() for rank in early + lab.ranks(gather_ranks, 2, master=master, only=[1])] == [[0, 1]] * 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_master_cleanly(lab, number):
    master = lab.master()
    with ThreadPoolExecutor(2) as threads:
        groups = list(threads.map(lambda rank: meshkit.connect(master.address, rank=rank, world_size=2), range(2)))
    master.signal(number)
    assert master.wait(5) == 0
    assert [line.split(" ", 2)[2] for line in master.stderr.splitlines()] == [
        "job 'default': attempt 1 formed, with 2 ranks"
    ]
    for group in groups:
        group.close()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-message-size", "1kb"], "expected a size from 64 KiB"),
        (["--port", "http"], "expected a port"),
        (["--token-file", "/dev/null"], "readable file"),
    ],
)
def test_the_master_refuses_bad_flags(lab, flags, words):
    master = lab.start([BIN / "meshkit-master", *flags])
    assert master.wait() != 0
    assert words in master.stderr


@pytest.mark.parametrize("stride", [5, *heavy(1)])
def test_every_start_order_joins_promptly(lab, flags, stride):
    """The 24 orders run one after another in three processes, each order on a port of its own."""
    orders = list(itertools.permutations(["master", 0, 1, 2]))[::stride]
    ports = [free_port() for _ in orders]

    def work(rank):
        for index, port in enumerate(ports):
            flags.wait(f"{index}-{rank}")
            with meshkit.connect(f"127.0.0.1:{port}", rank=rank, world_size=3) as group:
                assert group.all_gather(rank) == [0, 1, 2]
            flags.set(f"{index}-{rank}-done")

    ranks = [lab.call(work, rank) for rank in range(3)]
    for index, order in enumerate(orders):
        for arrival in order:
            if arrival == "master":
                master = lab.master(port=ports[index])
            else:
                flags.set(f"{index}-{arrival}")
                time.sleep(0.03)
        complete_at = time.monotonic()
        joined_at = flags.wait(*(f"{index}-{rank}-done" for rank in range(3)))
        assert index == 0 or joined_at - complete_at < 2  # the first also waits for Python to start
        master.kill()
    assert [rank.value() for rank in ranks] == [None] * 3


@pytest.mark.parametrize("delay", [3, pytest.param(60, marks=pytest.mark.heavy)])
def test_a_late_master_and_a_late_rank_are_named_and_waited_for(lab, delay):
    port = free_port()
    variables = {"MESHKIT_MASTER": f"127.0.0.1:{port}", "MESHKIT_STALL_WARNING": 0.5}
    early = lab.ranks(gather_ranks, 4, only=[0, 1], **variables, MASTER_PORT=1)
    until(lambda: all("nothing is listening" in rank.stderr for rank in early))
    time.sleep(delay)
    late = lab.ranks(gather_ranks, 4, only=[2, 3], **variables, MASTER_PORT=1)
    until(lambda: all("nothing is listening" in rank.stderr for rank in late))
    lab.master(port=port)
    listening_at = time.monotonic()
    assert all(rank.value() == [0, 1, 2, 3] and rank.ended_at - listening_at < 2 for rank in early + late)


def test_one_rank_warns_of_who_is_absent_and_all_say_so_at_the_deadline(lab):
    def work(rank):
        meshkit.init(stall_warning=1, join_timeout=4)

    ranks = lab.ranks(work, 5, master=lab.master(), only=[1, 2])
    until(lambda: any("still joining" in r.stderr and "2 of 5 ranks" in r.stderr for r in ranks))
    assert sum("still joining" in rank.stderr for rank in ranks) == 1
    first = min(ranks, key=lambda rank: rank.ended_at).error(meshkit.MeshTimeoutError)
    assert isinstance(first, meshkit.JoinError)
    assert "waiting for ranks 0, 3, 4" in str(first)


@pytest.mark.parametrize(
    ("claims", "words"),
    [([(0, 4), (1, 4), (1, 4)], "both claim rank 1"), ([(0, 3), (1, 4)], "disagree about the world size")],
)
def test_a_repeated_rank_or_another_size_fails_all_and_names_both(lab, flags, claims, words):
    def work(name):
        import meshkit.client.client

        flags.set(name)
        flags.wait("latecomer-go" if name == "latecomer" else "latecomer")
        meshkit.init()

    master = lab.master()
    late = lab.call(work, "latecomer", MESHKIT_MASTER=master.address, RANK=2, WORLD_SIZE=4)
    ranks = [lab.call(work, i, MESHKIT_MASTER=master.address, RANK=r, WORLD_SIZE=n) for i, (r, n) in enumerate(claims)]
    started_at = flags.wait("latecomer", *range(len(claims)))
    until(lambda: "join failed" in master.stderr)
    flags.set("latecomer-go")
    for rank in [*ranks, late]:
        message = str(rank.error(meshkit.JoinError))
        assert words in message
        for culprit, (number, size) in zip(ranks[-2:], claims[-2:], strict=True):
            assert f"pid {culprit.pid}; RANK={number}, WORLD_SIZE={size}" in message
    assert min(rank.ended_at for rank in ranks) - started_at < 2
    corrected = [lab.call(gather_ranks, r, MESHKIT_MASTER=master.address, RANK=r, WORLD_SIZE=2) for r in range(2)]
    assert [rank.value() for rank in corrected] == [[0, 1]] * 2


def test_jobs_with_equal_tags_never_mix_and_the_master_can_hand_out_ranks(lab):
    master = lab.master()

    def member(job):
        with meshkit.connect(master.address, world_size=3, job=job) as group:
            return group.rank(), group.mesh_reduce("same tag", job, "".join)

    with ThreadPoolExecutor(9) as threads:
        results = sorted(threads.map(member, "abc" * 3))
    assert results == [(rank, job * 3) for rank in range(3) for job in "abc"]


def test_one_job_at_a_time_goes_without_a_name(lab):
    master = lab.master()

    def join(rank):
        return meshkit.connect(master.address, rank=rank, world_size=2)

    with ThreadPoolExecutor(2) as threads:
        first = list(threads.map(join, range(2)))
        for refused in [threads.submit(join, rank) for rank in range(2)]:
            assert "Name this one with MESHKIT_JOB" in str(refused.exception())
        assert list(threads.map(lambda group: group.all_reduce(1), first)) == [2, 2]
        for group in first:
            group.close()
        for group in list(threads.map(join, range(2))):
            group.close()


def test_a_job_outlives_another_on_the_same_port(lab, flags):
    def work(rank):
        meshkit.barrier()
        flags.set(rank)
        flags.wait("short job over")
        return meshkit.new_group([0, 1]).all_reduce(1)

    port = free_port()
    long = lab.ranks(work, 2, MASTER_PORT=port)
    flags.wait(0, 1)
    assert lab.values(gather_ranks, 3, MASTER_PORT=port) == [[0, 1, 2]] * 3
    flags.set("short job over")
    assert [rank.value() for rank in long] == [2, 2]


@pytest.mark.parametrize("present", [0, 1])
@pytest.mark.parametrize("given_as", ["keyword", *heavy("variable")])
def test_the_first_calls_timeout_bounds_its_join(lab, present, given_as):
    def work(rank):
        meshkit.all_reduce(1, timeout="0.5s" if given_as == "keyword" else None)

    (rank,) = lab.ranks(work, 2, only=[present], MESHKIT_TIMEOUT=0.5 if given_as == "variable" else None)
    assert re.search(r"gave up joining at \S*test_joining.py:\d+ .* \(timeout\)", str(rank.error(TimeoutError)))


def test_a_call_that_could_not_join_is_not_skipped_in_silence(lab, flags):
    def work(rank):
        if rank == 0:
            with pytest.raises(meshkit.MeshTimeoutError):
                meshkit.all_gather("first", timeout=0.2)
            with pytest.raises(meshkit.JoinError, match=r"only init\(\) tries again. The cause: gave up"):
                meshkit.all_gather("second")
            flags.set("gave up")
            meshkit.init()
        flags.wait("gave up")
        return meshkit.all_gather("first")

    assert lab.values(work, 2) == [["first"] * 2] * 2


def test_lightnings_child_is_told_why_rank_0_does_not_come(lab):
    variables = {"LOCAL_RANK": 1, "NODE_RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}
    child = lab.call(lambda: meshkit.barrier(timeout=1), MASTER_PORT=free_port(), **variables)
    assert "call meshkit only once fit() has begun" in str(child.error(meshkit.JoinError))
