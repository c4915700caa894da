"""However a script ends, its peers learn the truth, and the exit itself ends."""

import sys

import numpy as np
import pytest

import meshkit

from harness import free_port, heavy


def scripts(lab, text, size=2, **variables):
    """As a launcher would start them, since what matters is how the interpreter itself ends."""
    script = lab.script("import os, sys, meshkit\nrank = int(os.environ['RANK'])\n" + text)
    place = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [lab.start([sys.executable, script], RANK=rank, **place, **variables) for rank in range(size)]


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("threading.Thread(target=threading.Event().wait).start(); {}['key']", "raised KeyError: 'key'"),
        *heavy(("ThreadPoolExecutor().submit(threading.Event().wait); {}['key']", "raised KeyError: 'key'")),
        ("sys.exit('why')", "exited after call 1"),
        ("try: {}['key']\n    finally: meshkit.shutdown()", "raised KeyError: 'key'"),
        ("try: {}['key']\n    except KeyError: meshkit.shutdown(); sys.exit(1)", "raised KeyError: 'key'"),
        *heavy(("try: {}['key']\n    except KeyError: pass\n    finally: meshkit.shutdown()", "finished after call 1")),
        ("with meshkit.init(): sys.exit('why')", "exited with 'why'"),
        *heavy(("code.InteractiveInterpreter().runsource('1 / 0')", "exited after call 1")),
    ],
    ids=[
        "beside a thread",
        "beside a busy pool",
        "sys.exit",
        "shutdown in a finally",
        "shutdown in an except",
        "shutdown behind an except",
        "sys.exit within a group",
        "an exception that was handled",
    ],
)
def test_the_peers_learn_how_a_script_ended(lab, ending, words):
    text = "import code, threading\nfrom concurrent.futures import ThreadPoolExecutor\nmeshkit.barrier()\n"
    waiter, leaver = scripts(lab, f"{text}if rank:\n    {ending}\nelse:\n    meshkit.barrier()")
    assert waiter.wait(20) == 1
    assert f"pid {leaver.pid}) {words}" in waiter.stderr


def test_spawn_knows_why_a_rank_exited(lab):
    def work(rank):
        meshkit.barrier()
        if rank:
            sys.exit(0)
        with pytest.raises(meshkit.PeerLostError) as raised:
            meshkit.barrier()
        return str(raised.value)

    assert "finished after call 1" in meshkit.spawn(work, nprocs=2)[0]


def test_verbs_work_in_exit_handlers_whenever_they_were_registered(lab):
    text = """import atexit
atexit.register(lambda: print(meshkit.new_group([0, 1]).all_reduce(1), meshkit.all_gather(rank)))
meshkit.barrier()
atexit.register(lambda: print(meshkit.all_reduce(2)))"""
    assert [(rank.succeed(), rank.stderr) for rank in scripts(lab, text)] == [("4\n2 [0, 1]\n", "")] * 2


def test_shutdown_in_a_handled_exception_finishes_what_was_started(lab, flags):
    def work(rank):
        meshkit.init()
        if rank == 1:
            flags.wait("started")
        future = meshkit.all_reduce_(np.ones(100_000), async_op=True)
        flags.set("started")
        try:
            next(iter([]))
        except StopIteration:
            meshkit.shutdown()
        return future.result(0)[0]

    assert [(rank.value(), rank.stderr) for rank in lab.ranks(work, 2)] == [(2, "")] * 2


def test_an_exit_does_not_wait_for_ever_for_a_peer_that_never_comes(lab, flags):
    def work(rank):
        from meshkit.client import client

        client._EXIT_PATIENCE = 0.01
        meshkit.barrier()
        if rank == 1:
            flags.wait("gone")
        future = meshkit.all_reduce_(np.ones(1_000_000), async_op=True)
        return rank and future.result()

    leaver, late = lab.ranks(work, 2)
    assert leaver.wait() == 1
    assert "left while its all_reduce_() at " in leaver.stderr
    flags.set("gone")
    assert "left while its all_reduce_() at " in str(late.error(meshkit.PeerLostError))


@pytest.mark.parametrize("imports_first", [False, *heavy(True)])
def test_a_child_forked_before_the_first_call_does_not_take_the_rank(lab, imports_first):
    script = lab.script(f"""
        import os, sys
        if {imports_first}:
            import meshkit
        if not os.fork():
            import meshkit
            assert meshkit.rank() == int(os.environ["RANK"])
            try:
                meshkit.barrier()
            except meshkit.MeshError as error:
                sys.exit("forked from the one that is RANK=" not in str(error))
            sys.exit(2)
        assert os.wait()[1] == 0
        import meshkit
        print(meshkit.all_gather(os.getpid())[meshkit.rank()] == os.getpid())
    """)
    assert lab.start([sys.executable, "-m", "meshkit", "run", "-n", 2, script]).succeed().count("True") == 2


def test_children_that_a_script_forks_as_its_ranks_may_join(lab):
    script = lab.script("""
        import multiprocessing, os, meshkit
        children = []
        for rank in range(2):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            children.append(multiprocessing.get_context("fork").Process(target=lambda: print(meshkit.all_reduce(1))))
            children[-1].start()
    """)
    started = lab.start([sys.executable, script], MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
    assert (started.succeed().count("2"), started.stderr) == (2, "")
