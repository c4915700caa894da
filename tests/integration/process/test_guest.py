"""meshkit leaves its host process as it found it."""

import asyncio
import atexit
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import meshkit

from harness import BIN, heavy, until


def test_importing_starts_nothing_and_loads_nothing(lab):
    script = lab.script("""
        import os, sys
        before = os.listdir("/proc/self/fd"), dict(os.environ)
        import meshkit
        assert (os.listdir("/proc/self/fd"), dict(os.environ)) == before
        assert len(os.listdir("/proc/self/task")) == 1
        assert not {"torch", "grpc", "numpy"} & set(sys.modules)
        assert all(getattr(meshkit, name) for name in meshkit.__all__) and dir(meshkit) == sorted(meshkit.__all__)
        assert not {"torch", "grpc"} & set(sys.modules)
    """)
    lab.start([sys.executable, script], BATCH_SIZE=8, LORA_RANK=4, UV_INDEX="x").succeed()


@pytest.mark.parametrize("fate", ["up", "killed", "frozen"])
def test_every_way_of_exiting_is_prompt_and_quiet(lab, flags, fate):
    def work(rank):
        from meshkit.process import exits

        leave_all = exits._leave_all
        exits._leave_all = lambda: leave_all() or flags.set(f"left {rank}")  # the rest of the exit is Python's
        meshkit.barrier()
        flags.set(rank)
        flags.wait(f"exit {rank}")
        if rank == 1:
            sys.exit(3)
        if rank == 2:
            raise ValueError("the script's own")

    master = lab.master()
    ranks = lab.ranks(work, 3, master=master)
    flags.wait(0, 1, 2)
    if fate != "up":
        master.signal(signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
    for number, code in enumerate([0, 3, 1]):
        flags.set(f"exit {number}")
        assert ranks[number].wait(10) == code
        assert flags.wait(f"left {number}") - ranks[number].ended_at < 1
    assert ranks[0].stderr == ranks[1].stderr == ""
    assert ranks[2].stderr.startswith("Traceback") and ranks[2].stderr.endswith("ValueError: the script's own\n")


def test_an_exit_waits_for_async_calls(lab, flags):
    def work(rank):
        meshkit.barrier()
        if rank:
            flags.wait("exiting")
        atexit.register(flags.set, "exiting")
        future = meshkit.all_reduce_(np.ones(1_000_000), async_op=True)
        return rank and future.result()[0]

    assert lab.values(work, 2) == [0, 2]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("epochs", [2, *heavy(100)])
def test_data_loaders_and_subprocesses_while_heartbeats_flow(lab, epochs):
    def work(rank):
        import warnings

        from torch.utils.data import DataLoader

        warnings.filterwarnings("ignore", "This DataLoader will create")
        meshkit.init(liveness_timeout=2)
        for _ in range(epochs):
            total = sum(DataLoader(range(8), num_workers=4, multiprocessing_context="fork"))
            for _ in range(10):  # gRPC's fork handlers abort one in forty
                subprocess.run(["true"], preexec_fn=os.getpid, check=True)
            assert meshkit.all_reduce(total).item() == 56

    assert [(rank.value(60 + 2 * epochs), rank.stderr) for rank in lab.ranks(work, 2)] == [(None, "")] * 2


@pytest.mark.heavy
@pytest.mark.parametrize("forks", [40, *heavy(200)])
def test_many_forks_are_silent_and_harmless(lab, forks):
    """It needs no torch, so that it also runs with the oldest and the newest grpcio."""

    def work(rank):
        meshkit.init(liveness_timeout=2)
        for _ in range(forks):
            os.waitpid(os.fork() or os._exit(0), 0)
            assert meshkit.all_reduce(1) == 2

    ranks = lab.ranks(work, 2, MESHKIT_TRANSPORT="relay", PYTHONWARNINGS="ignore:This process")
    assert [(rank.value(), rank.stderr) for rank in ranks] == [(None, "")] * 2


@pytest.mark.parametrize("used_before", ["before the join", *heavy("never", "after the join")])
def test_the_scripts_own_grpc_works_in_a_forked_child(lab, used_before):
    address, method = lab.master().address, "/meshkit.v1.Master/Attend"

    def use_grpc():
        import grpc

        with grpc.insecure_channel(address) as channel:
            assert len(list(channel.unary_stream(method)(b"", timeout=10))) == 1  # a refusal
            with pytest.raises(grpc.RpcError):
                channel.unary_unary("/no/method")(b"", timeout=10)

        async def read_to_the_end():
            async with grpc.aio.insecure_channel(address) as channel:
                call = channel.stream_stream(method)(iter([b""]))
                await call.read()
                assert await call.read() is grpc.aio.EOF and await call.code() is grpc.StatusCode.OK

        return read_to_the_end

    def work(rank):
        if used_before == "before the join":
            use_grpc()
        meshkit.barrier()
        if used_before == "after the join":
            use_grpc()
        child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(use_grpc()()), daemon=True)
        child.start()
        child.join(20)
        return meshkit.all_gather(child.exitcode)

    assert lab.values(work, 2, PYTHONWARNINGS="ignore") == [[0, 0]] * 2


def test_a_forked_child_raises_on_any_verb_and_its_exit_says_nothing(lab):
    script = lab.script("""
        import os, sys, meshkit
        group = meshkit.init()
        send, new_group = lambda: group.send(1, 0), lambda: group.new_group([0, 1])
        for call in (meshkit.barrier, meshkit.init, meshkit.shrink, send, new_group):
            if not os.fork():
                try:
                    call()
                except meshkit.MeshError as error:
                    assert meshkit.world_size() == 2
                    group.close()
                    sys.exit(0 if "forked" in str(error) else 1)
                sys.exit(2)
            assert os.wait()[1] == 0
            assert meshkit.all_reduce(1) == 2
    """)
    launcher = lab.start([BIN / "meshkit", "run", "-n", 2, script], PYTHONWARNINGS="ignore:This process")
    assert (launcher.succeed(), launcher.stderr) == ("", "")


@pytest.mark.parametrize("transport", ["auto", *heavy("tcp", "relay")])
def test_a_forked_child_does_not_hide_its_parents_death(lab, flags, transport):
    def work(rank):
        meshkit.barrier()
        if rank and not os.fork():
            flags.set("forked")
            flags.wait("never")
        flags.wait("never") if rank else meshkit.barrier()

    survivor, victim = lab.ranks(work, 2, MESHKIT_TRANSPORT=transport)
    flags.wait("forked")
    killed_at = victim.kill()
    assert survivor.error(meshkit.PeerLostError).ranks == [1]
    assert survivor.ended_at - killed_at < 2


@pytest.mark.parametrize("transport", ["auto", *heavy("tcp", "relay")])
def test_shutdown_and_dropped_groups_leave_no_descriptor_thread_or_mapping(lab, transport):
    def work(rank):
        def resources():
            with open("/proc/self/maps") as maps:
                mappings = maps.read().count("meshkit-link")
            return psutil.Process().num_fds(), threading.active_count(), mappings

        def use(group):
            group.all_reduce_(np.ones(100_000), async_op=True).result()
            group.send(rank, 1 - rank), group.recv(1 - rank)
            group.barrier()

        def settles_at(limits):
            until(
                lambda: all(n <= limit for n, limit in zip(resources(), limits, strict=True)),
                f"{resources()} <= {limits}",
                5,
            )

        gc.disable()
        use(meshkit.init()), meshkit.shutdown()  # gRPC keeps a few descriptors from its first use on
        until(lambda: resources()[1:] == (1, 0) and not psutil.Process().net_connections(), "the first job's end", 5)
        before = resources()
        for _ in range(3):
            use(meshkit.init()), meshkit.shutdown()
            use(meshkit.connect())
        settles_at(before)
        use(meshkit.init())
        joined = resources()
        for _ in range(20):
            use(meshkit.new_group([0, 1]))
        meshkit.barrier()
        settles_at(joined)
        meshkit.barrier()

    lab.values(work, 2, master=lab.master(), MESHKIT_TRANSPORT=transport)


@pytest.mark.parametrize("transport", ["auto", "tcp", "relay"])
def test_a_waiting_rank_sleeps(pool, transport):
    def share_of_a_core(group):
        group.barrier()
        started = time.process_time()
        time.sleep(group.rank())
        group.barrier()
        return time.process_time() - started

    assert pool.run(2, share_of_a_core, transport=transport)[0] < 0.2


def test_joining_leaves_the_random_generators_alone(lab):
    def work(rank):
        import random

        random.seed(1), np.random.seed(1)
        meshkit.init(port_range="20000-28000")
        return random.random(), np.random.random()

    assert lab.values(work, 2) == [(0.13436424411240122, 0.417022004702574)] * 2


def test_an_interactive_interpreter_survives_errors_and_joins_again(lab):
    typed = lab.script("""
        import meshkit
        meshkit.barrier(str(meshkit.rank()))
        meshkit.shutdown()
        print("total", meshkit.all_reduce(1))
        print("spawned", meshkit.spawn(lambda rank: meshkit.all_reduce(rank), nprocs=2) if meshkit.rank() else [1, 1])
    """)
    master = lab.master()
    shell = ["sh", "-c", f'exec "$0" -qi < {typed}', sys.executable]
    for process in [lab.start(shell, MESHKIT_MASTER=master.address, RANK=rank, WORLD_SIZE=2) for rank in range(2)]:
        assert process.succeed() == "total 2\nspawned [1, 1]\n"
        assert process.stderr.count("Traceback") == process.stderr.count("MismatchError") == 1


@pytest.mark.parametrize("calls", [5_000, pytest.param(100_000, marks=pytest.mark.heavy)])
def test_many_calls_leave_memory_flat(lab, calls):
    def work(rank):
        def batch(count):
            for step in range(count):
                meshkit.mesh_reduce("fixed", 1.0, sum), meshkit.mesh_reduce(f"step {step}", np.ones(2), meshkit.SUM)
            return sys.getallocatedblocks(), psutil.Process().memory_info().rss

        (blocks, size), (later_blocks, later_size) = batch(5000), batch(calls)
        return later_blocks - blocks, later_size - size

    assert all(blocks < 500 and size < 4 << 20 for blocks, size in lab.values(work, 2, deadline=100))
