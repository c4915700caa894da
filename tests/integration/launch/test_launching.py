"""A script needs no service, whatever starts it."""

import os
import runpy
import signal
import sys
import time

import pytest

import meshkit

from harness import BIN, free_port, heavy, until

REPORT = """
    import sys, meshkit
    ranks = meshkit.mesh_reduce("ranks", meshkit.rank(), list)
    sys.stdout.write(f"{meshkit.rank()} {ranks} {meshkit.local_rank()}/{meshkit.local_world_size()} {sys.argv[1:]}\\n")
"""
BESIDE_TORCH = """
    import sys, torch, torch.distributed as dist, meshkit
    if "first" in sys.argv:
        meshkit.init()
    dist.init_process_group("gloo")
    ones = torch.ones(1)
    dist.all_reduce(ones)
    sys.stdout.write(f"{meshkit.mesh_reduce('sum', ones, sum).item()}\\n")
    dist.destroy_process_group()
"""
SLEEP = """
    import os, pathlib, subprocess, sys, time, meshkit
    meshkit.barrier()
    subprocess.Popen([sys.executable, "-c", "import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(99)"])
    try:
        pathlib.Path(f"flag-ready{meshkit.rank()}").write_text("0")
        while True:
            time.sleep(0.1)  # Python misses a signal that comes just as a sleep begins, until that ends
    except KeyboardInterrupt:
        os.write(1, b"interrupted\\n")
"""


def lines(process):
    return sorted(process.succeed().splitlines())


def run(lab, size, text, *arguments, flags=(), **variables):
    command = [BIN / "meshkit", "run", "-n", size, *flags, lab.script(text), *arguments]
    # A shell starts its background jobs, which a test run may be, with SIGINT ignored.
    return lab.start(command, prefix=["env", "--default-signal=INT"], **variables)


def test_plain_python_is_a_world_of_one(lab):
    text = REPORT + "    assert 'grpc' not in sys.modules"
    assert lines(lab.start([sys.executable, lab.script(text)])) == ["0 [0] 0/1 []"]


def test_meshkit_run_is_silent_and_leaves_nothing(lab):
    launcher = run(lab, 3, REPORT, "-n", "a b", TMPDIR=lab.directory)
    assert lines(launcher) == [f"{rank} [0, 1, 2] {rank}/3 ['-n', 'a b']" for rank in range(3)]
    assert (launcher.stderr, lab.living(), list(lab.directory.glob("meshkit-*"))) == ("", [], [])


def test_meshkit_run_uses_a_master_that_is_named(lab):
    master = lab.master()
    assert len(lines(run(lab, 2, REPORT, MESHKIT_MASTER=master.address))) == 2
    assert "formed, with 2 ranks" in master.stderr


@pytest.mark.heavy
def test_meshkit_run_gives_the_first_failures_code_even_if_a_secondary_one_comes_sooner(lab):
    launcher = run(lab, 3, """
        import atexit, sys, time, meshkit
        if meshkit.rank() == 1:
            atexit.register(time.sleep, 2)  # after the goodbye
        meshkit.barrier()
        if meshkit.rank() == 1:
            sys.exit(7)
        meshkit.barrier() if meshkit.rank() == 0 else time.sleep(99)
    """)  # fmt: skip
    assert launcher.wait() == 7
    assert launcher.stderr.endswith("meshkit run: rank 1 exited with code 7\n")
    assert lab.living() == []


@pytest.mark.parametrize(("leaver", "code", "flags"), [(0, 0, []), *heavy((1, 0, []), (1, 7, ["--keep-going"]))])
def test_a_rank_that_ends_before_its_first_call_is_named(lab, leaver, code, flags):
    script = f"import sys, meshkit; sys.exit({code}) if meshkit.rank() == {leaver} else meshkit.all_reduce(1)"
    launcher = run(lab, 3, script, flags=flags)
    assert launcher.wait() == (code or 1)
    assert launcher.stderr.count(f"the job cannot form: rank {leaver} exited with code {code} before it joined") == 2
    assert lab.living() == []


def test_a_ranks_own_children_form_a_job_whatever_became_of_its_siblings(lab):
    script = f"""
        import os, pathlib, psutil, subprocess, sys, time
        pathlib.Path(os.environ["RANK"]).touch()
        if os.environ["RANK"] == "0":
            while not os.path.exists("1") or len(psutil.Process().parent().children()) > 1:
                time.sleep(0.01)
            command = [sys.executable, "-c", "import meshkit; assert meshkit.all_reduce(1) == 2"]
            inner = [subprocess.Popen(command, env=dict(os.environ, RANK=r, MASTER_PORT="{free_port()}")) for r in "01"]
            print([process.wait() for process in inner])
    """
    assert lines(run(lab, 2, script)) == ["[0, 0]"]


def test_meshkit_run_reports_a_signal_and_a_missing_script(lab):
    launcher = run(lab, 2, "import os, meshkit; meshkit.rank() and os.kill(os.getpid(), 9)")
    assert (launcher.wait(), launcher.stderr) == (137, "meshkit run: rank 1 was killed by signal 9 (Killed)\n")
    launcher = lab.start([BIN / "meshkit", "run", "-n", 2, "nothing.py"])
    assert (launcher.wait(), launcher.stderr) == (
        1,
        "meshkit run: there is no file 'nothing.py'. For a module, add -m\n",
    )
    launcher = lab.start([BIN / "meshkit", "run", "-np", 2, "python", "script.py"])
    assert (launcher.wait(), launcher.stderr) == (1, "meshkit run: there is no file 'python'. Give only the script\n")


def test_a_misspelt_variable_gets_one_warning_and_others_none(lab):
    others = {"MESHKIT_MASTER_PORT": "tcp://10.0.0.1:1", "MESHKIT_SERVICE_HOST": "10.0.0.1", "MESHKIT_MY_OWN": 1}
    launcher = run(lab, 2, REPORT, MESHKIT_TIMOUT=5, **others)
    launcher.succeed()
    assert (
        launcher.stderr == "meshkit: MESHKIT_TIMOUT is no setting, and has no effect: did you mean MESHKIT_TIMEOUT?\n"
    )


@pytest.mark.parametrize(("number", "output"), [(signal.SIGINT, "interrupted\n" * 2), *heavy((signal.SIGTERM, ""))])
def test_meshkit_run_passes_signals_on_and_leaves_no_grandchild(lab, flags, number, output):
    launcher = run(lab, 2, SLEEP)
    until(lambda: flags.is_set("ready0") and flags.is_set("ready1"))
    launcher.signal(number)
    assert (launcher.wait(), launcher.stdout) == (128 + number, output)
    until(lambda: not lab.living(), deadline=1)


def test_meshkit_run_passes_on_a_schedulers_warnings_and_goes_on(lab, flags):
    launcher = run(lab, 2, """
        import pathlib, signal, meshkit
        warnings = {signal.SIGUSR1, signal.SIGUSR2}
        heard = set()
        for number in warnings:
            signal.signal(number, lambda number, frame: heard.add(number))
        meshkit.barrier()
        pathlib.Path(f"flag-ready{meshkit.rank()}").write_text("0")
        while meshkit.all_reduce(len(heard)) < 4:
            pass
    """)  # fmt: skip
    flags.wait("ready0", "ready1")
    for master in lab.embedded_masters():
        master.send_signal(signal.SIGUSR1)
    launcher.signal(signal.SIGUSR1), launcher.signal(signal.SIGUSR2)
    assert (launcher.succeed(), launcher.stderr) == ("", "")


def test_a_python_without_sqlite_runs_a_job(lab):
    (lab.directory / "sqlite3.py").write_text("raise ModuleNotFoundError('_sqlite3')")
    path = f"{lab.directory}:{lab.environment['PYTHONPATH']}"
    assert len(lines(run(lab, 2, REPORT, PYTHONPATH=path))) == 2


def test_a_multiprocessing_child_is_no_world_of_one_but_may_ask_for_its_rank(lab):
    script = lab.script("""
        import multiprocessing, meshkit
        for work in (meshkit.rank, meshkit.barrier):
            child = multiprocessing.get_context("fork").Process(target=work)
            child.start(), child.join()
            print(child.exitcode)
    """)
    for launcher in ([sys.executable], [BIN / "meshkit", "run", "-n", 1]):
        job = lab.start([*launcher, script])
        assert (job.succeed(), job.stderr.count("but multiprocessing has started it")) == ("0\n1\n", 1)


def test_ranks_and_master_end_with_a_launcher_that_is_killed(lab, flags):
    launcher = run(lab, 2, "\n".join(line for line in SLEEP.splitlines() if "Popen" not in line), TMPDIR=lab.directory)
    until(lambda: flags.is_set("ready0") and flags.is_set("ready1"))
    launcher.kill()
    until(lambda: not lab.living(), deadline=5)


def test_spawn_runs_closures_and_the_scripts_own_classes_without_a_guard(lab):
    script = lab.script("""
        import dataclasses, meshkit

        @dataclasses.dataclass
        class Score:
            value: int

        def work(rank, base):
            return meshkit.broadcast(Score(base) if rank == 1 else None, root=1), meshkit.all_reduce(rank + offset)

        offset = 10
        assert meshkit.spawn(work, (5,), nprocs=3) == [(Score(5), 33)] * 3
        assert meshkit.spawn(lambda rank: meshkit.world_size(), nprocs=1) == [1]
    """)
    process = lab.start([sys.executable, script])
    assert (process.succeed(), process.stderr, lab.living()) == ("", "", [])


def test_spawn_says_where_the_number_of_ranks_goes():
    with pytest.raises(meshkit.ConfigError, match="The number of ranks is nprocs="):
        meshkit.spawn(print, 2)


def test_spawn_raises_the_first_cause():
    def work(rank):
        meshkit.barrier()
        if rank == 2:
            raise KeyError("no such split")
        meshkit.barrier()

    with pytest.raises(
        meshkit.MeshError, match=r"(?s)rank 2 failed:.*test_launching.py.*in work.*KeyError: 'no such split'"
    ) as caught:
        meshkit.spawn(work, nprocs=3)
    assert (caught.value.ranks, type(caught.value.__cause__)) == ([2], KeyError)


def torchrun(lab, script, *arguments, flags=()):
    flags = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), *flags]
    return lab.start([BIN / "torchrun", *flags, script, *arguments], GLOO_SOCKET_IFNAME="lo")


@pytest.mark.heavy
def test_torchrun_beside_the_scripts_own_process_group(lab):
    assert lines(torchrun(lab, lab.script(BESIDE_TORCH))) == ["4.0", "4.0"]
    until(lambda: not lab.living(), deadline=5)


@pytest.mark.heavy
def test_torchrun_restarts_past_the_old_attempts_keys(lab):
    script = lab.script("""
        import os, sys, psutil, meshkit
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        total = meshkit.all_reduce(attempt + 1)
        if attempt == 0:  # the next attempt finds the address of a master that is gone
            port = meshkit.init()._communicator.client._stream.connection.address.port
            for held in psutil.net_connections("tcp") if meshkit.rank() == 0 else ():
                if held.laddr.port == port and held.status == psutil.CONN_LISTEN:
                    os.kill(held.pid, 9)
            os._exit(meshkit.rank() == 0)
        sys.stdout.write(f"{total}\\n")
    """)
    assert lines(torchrun(lab, script, flags=["--max-restarts", 1])) == ["4", "4"]


@pytest.mark.parametrize("order", ["first", "second"])
def test_hand_set_variables_beside_the_scripts_own_process_group(lab, order):
    script = lab.script(BESIDE_TORCH)

    def work(rank):
        import torch  # noqa: F401 (so that the rank is forked from a process that has it already)

        sys.argv.append(order)
        runpy.run_path(str(script))

    ranks = lab.ranks(work, 2, MASTER_ADDR="localhost", GLOO_SOCKET_IFNAME="lo")
    assert [rank.succeed() for rank in ranks] == ["4.0\n"] * 2


def test_the_scripts_own_process_group_beats_variables_that_count_pods(lab):
    def work(rank):
        import torch.distributed as dist

        dist.init_process_group("gloo", rank=rank, world_size=4)
        return meshkit.rank(), meshkit.all_gather(rank)

    place = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [lab.call(work, rank, RANK=rank // 2, **place) for rank in range(4)]
    assert [rank.value() for rank in ranks] == [(rank, [0, 1, 2, 3]) for rank in range(4)]


def test_a_process_group_alone_is_launcher_enough(lab):
    def work(rank, port):
        import torch.distributed as dist

        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        return meshkit.all_gather(meshkit.rank()), dist.barrier()

    port = free_port()
    ranks = [lab.call(work, rank, port, GLOO_SOCKET_IFNAME="lo") for rank in range(2)]
    assert [rank.value()[0] for rank in ranks] == [[0, 1]] * 2


def test_init_and_shutdown_are_repeatable(lab):
    def work(rank):
        totals = []
        for step in range(4):
            group = meshkit.init(liveness_timeout=20)
            assert meshkit.init() is group is meshkit.init(liveness_timeout="20s")
            totals.append(meshkit.all_reduce(step))
            try:
                meshkit.init(transport="tcp")
            except meshkit.ConfigError as error:
                totals.append("already joined" in str(error))
            meshkit.shutdown()
            meshkit.shutdown()
            time.sleep(1.1 * (step == 1))  # as long as the embedded master lingers
        return totals

    assert lab.values(work, 2) == [[0, True, 2, True, 4, True, 6, True]] * 2


def test_multiprocessing_children_say_goodbye(lab):
    script = lab.script("""
        import multiprocessing, sys, meshkit

        def work(rank):
            meshkit.init(sys.argv[1], rank=rank, world_size=2)
            if rank:
                raise ValueError("bad batch")
            meshkit.barrier()

        children = [multiprocessing.get_context("fork").Process(target=work, args=(rank,)) for rank in range(2)]
        [child.start() for child in children], [child.join() for child in children]
    """)
    parent = lab.start([sys.executable, script, lab.master().address])
    parent.succeed()
    assert f"rank 1 ({os.uname().nodename}, pid " in parent.stderr
    assert ") raised ValueError: bad batch" in parent.stderr


@pytest.mark.parametrize(("own_rank", "errors"), [(False, 1), (True, 0)])
def test_a_spawned_worker_has_its_parents_rank_only_if_the_script_says_so(lab, own_rank, errors):
    script = lab.script(f"""
        import multiprocessing, os, meshkit
        def work():
            assert meshkit.init(rank=int(os.environ["RANK"]) if {own_rank} else None).all_reduce(1) == 2
        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=work)
            worker.start(), worker.join()
            raise SystemExit(worker.exitcode)
    """)
    place = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for pod in [lab.start([sys.executable, script], RANK=rank, **place) for rank in range(2)]:
        assert (pod.wait(), pod.stderr.count("cannot take its place")) == (errors, errors)
