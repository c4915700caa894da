"""Who belongs to a job: launches on one master, names, leases, and children of ranks."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest

import meshkit

import rivals
from harness import BIN, free_port, heavy, until
from network import Network


def trainer(flags, who, **arguments):
    """Commits until told to stop. Returns whose state it has trained, its first step and its GPU."""

    def work(rank=None):
        gpu, state, first = meshkit.local_rank(), {"owner": who}, None
        for step in meshkit.steps(state, **arguments):
            with step:
                time.sleep(0.01)
                stop = meshkit.all_reduce(flags.is_set("stop"))
            if step.committed:
                first = step.number if first is None else first
                flags.set(f"{who}-{gpu}"), flags.set(who)
                if stop:
                    return state["owner"], first, gpu

    return work


def pods(lab, master, work, count, **variables):
    common = {"MESHKIT_MASTER": master.address, "MESHKIT_JOB": "training", "MESHKIT_WORLD_SIZE": 2}
    return [lab.call(work, **common | variables) for _ in range(count)]


@pytest.mark.heavy
@pytest.mark.parametrize("is_watched", [False, True])
def test_two_users_torchrun_with_one_port_run_side_by_side_on_a_teams_master(lab, network, flags, is_watched):
    head, *hosts = (network.host() for _ in range(3))
    lab.master("--host", "0.0.0.0", port=29870, prefix=head.prefix, MESHKIT_TOKEN="team")
    text = """
        import os, pathlib, socket, time, meshkit
        if os.environ["WATCHED"] == "True":
            import torch
            meshkit.watch()
        # Each launch's first rank is a different one, and comes before the other launch's second.
        if os.environ["RANK"] != os.environ["FIRST"]:
            while not pathlib.Path("flag-go").exists():
                time.sleep(0.01)
        assert meshkit.all_gather(socket.gethostname()) == [socket.gethostname()] * 2
    """
    command = [BIN / "torchrun", "--nproc-per-node=2", "--master-port=29500", lab.script(text)]
    team = {"MESHKIT_MASTER": head.address, "MESHKIT_TOKEN": "team", "WATCHED": is_watched}
    jobs = [lab.start(command, prefix=host.prefix, FIRST=number, **team) for number, host in enumerate(hosts)]

    def stages():
        status = lab.start([BIN / "meshkit", "status", "--json"], prefix=head.prefix, **team).succeed()
        return sorted((job["stage"], len(job["ranks"])) for job in json.loads(status)["jobs"])

    until(lambda: stages() == [("joining", 1)] * 2 + [("watched", 2)] * 2 * is_watched)
    flags.set("go")
    assert [job.wait() for job in jobs] == [0, 0]


@pytest.mark.parametrize("has_steps", [True, *heavy(False)])
def test_a_second_launch_under_a_name_is_told_who_holds_it_and_runs_once_that_has_ended(lab, flags, has_steps):
    def plain(rank):
        while not meshkit.all_reduce(flags.is_set("stop")):
            flags.set("first")
            time.sleep(0.01)

    def launch(work, number):
        srun = {"SLURM_JOB_ID": number, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "MESHKIT_JOB": "training"}
        return [
            lab.call(work, r, SLURM_PROCID=r, SLURM_LOCALID=r, MESHKIT_MASTER=master.address, **srun) for r in (0, 1)
        ]

    master = lab.master()
    first = launch(trainer(flags, "first", max_size=4) if has_steps else plain, 1)
    flags.wait("first")
    for rank in launch(trainer(flags, "second", max_size=4), 2):
        message = str(rank.error(meshkit.JoinError))
        assert "'training' is running already" in message and "slurm-1.0" in message
        assert any(f"pid {holder.pid}" in message for holder in first)
    flags.set("stop")
    assert [rank.wait() for rank in first] == [0, 0]
    assert [rank.value() for rank in launch(trainer(flags, "third"), 3)] == [("third", 0, 0), ("third", 0, 1)]


def test_a_process_that_claims_a_live_members_rank_is_no_spare(lab, flags):
    port = free_port()
    first = lab.ranks(trainer(flags, "first", max_size=4), 2, MASTER_PORT=port, LOCAL_RANK=0)
    flags.wait("first")
    for number, rank in enumerate(lab.ranks(trainer(flags, "second", max_size=4), 2, MASTER_PORT=port, LOCAL_RANK=0)):
        assert f"claims to be rank {number}" in str(error := rank.error(meshkit.JoinError))
        assert f"pid {first[number].pid}" in str(error)


def test_a_relaunch_by_hand_with_another_command_does_not_enter_what_is_left_of_the_job(lab, flags):
    def other(rank):
        sys.argv.append("--lr=0.5")
        return trainer(flags, "second")()

    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    first = [lab.call(trainer(flags, "first"), RANK=rank, LOCAL_RANK=rank, **place) for rank in (0, 1)]
    flags.wait("first-0", "first-1")
    first[1].kill()
    assert "started by another command" in str(lab.call(other, 1, RANK=1, **place).error(meshkit.JoinError))
    replacement = lab.call(trainer(flags, "third"), RANK=1, **place)
    flags.wait("third")
    flags.set("stop")
    assert replacement.value()[0] == "first"


@pytest.mark.heavy
def test_a_part_with_other_arguments_is_no_spare_of_the_job_that_has_its_name(lab, flags):
    def other():
        sys.argv.append("--lr=0.5")
        return trainer(flags, "second")()

    master = lab.master()
    first = pods(lab, master, trainer(flags, "first"), 2)
    flags.wait("first-0", "first-1")
    assert "with another script, other arguments" in str(pods(lab, master, other, 1)[0].error(meshkit.JoinError))
    first[1].kill()
    assert "with another script, other arguments" in str(pods(lab, master, other, 1)[0].error(meshkit.JoinError))
    (replacement,) = pods(lab, master, trainer(flags, "third"), 1)
    flags.wait("third")
    flags.set("stop")
    assert replacement.value()[0] == "first"


def test_launchers_with_different_arguments_never_form_a_job(lab):
    job = {"MESHKIT_MASTER": lab.master().address, "MESHKIT_JOB": "sweep", "MESHKIT_WORLD_SIZE": 2}
    script = lab.script("import meshkit; meshkit.barrier()")
    for part in [lab.start([BIN / "meshkit", "run", "-n", 1, script, rate], **job) for rate in (0.03, 0.1)]:
        assert part.wait() == 1 and "different scripts or arguments" in part.stderr


@pytest.mark.heavy
def test_a_replacement_does_not_bring_an_edited_script_into_the_job(lab):
    script = lab.script("""
        import os, meshkit
        for step in meshkit.steps({}, total=4, min_size=2):
            with step:
                if step.number == 2 and meshkit.rank() == 1 and not os.path.exists("edited"):
                    open("edited", "w"), print("rate = 0.1", file=open(__file__, "a"), flush=True), os._exit(1)
    """)
    launcher = lab.start([BIN / "meshkit", "run", "-n", 2, "--respawn", 1, script])
    assert launcher.wait() == 1 and "before an edit to the script" in launcher.stderr


def test_the_parts_of_two_users_never_form_a_job(lab):
    def work(user):
        from meshkit.client import hello

        hello.user_name = lambda: user
        return meshkit.all_gather(user)

    master = lab.master()
    parts = [
        part for user in ("first-user", "second-user") for part in pods(lab, master, lambda user=user: work(user), 1)
    ]
    for part in parts:
        assert "both give the name 'training'" in str(part.error(meshkit.JoinError))


def test_the_workers_of_two_scripts_on_one_port_never_form_a_job(lab):
    def script(rank):
        def worker():
            with pytest.raises(meshkit.JoinError, match="by different users or parent"):
                meshkit.init(rank=rank, world_size=2)

        multiprocessing.current_process().authkey = os.urandom(32)  # the lab's processes are forks of one
        (process := multiprocessing.get_context("fork").Process(target=worker)).start()
        process.join()
        return process.exitcode

    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    assert [parent.value() for parent in [lab.call(script, rank, **place) for rank in (0, 1)]] == [0, 0]


def test_a_worker_that_is_given_another_job_does_not_stay_in_the_last(lab):
    def work(rank):
        meshkit.init()
        os.environ["MESHKIT_JOB"] = "next"
        with pytest.raises(meshkit.ConfigError, match="already joined with another MESHKIT_JOB"):
            meshkit.init()
        meshkit.shutdown()
        return meshkit.init().all_reduce(1)

    assert lab.values(work, 2, master=lab.master()) == [2, 2]


@pytest.mark.heavy
def test_a_job_without_steps_that_has_lost_its_name_ends_when_it_comes_back(lab, flags):
    def work(who):
        while True:
            meshkit.barrier()
            flags.set(who)
            time.sleep(0.01)

    master, patience = lab.master("--liveness-timeout", 2), {"MESHKIT_LIVENESS_TIMEOUT": 2}
    old = pods(lab, master, lambda: work("old"), 2, **patience)
    flags.wait("old")
    for rank in old:
        os.kill(rank.pid, signal.SIGSTOP)
    pods(lab, master, lambda: work("new"), 2, **patience)
    flags.wait("new")
    for rank in old:
        os.kill(rank.pid, signal.SIGCONT)
    assert any("has started anew" in str(error) for error in [rank.error(meshkit.MeshError) for rank in old])


def test_neither_a_world_of_one_nor_a_loop_of_another_length_runs_under_a_held_name(lab, flags, tmp_path):
    master = lab.master()
    pods(lab, master, trainer(flags, "first", total=10**6), 2)
    flags.wait("first")
    (alone,) = pods(lab, master, trainer(flags, "second", total=10**6), 1, MESHKIT_WORLD_SIZE=1)
    (longer,) = pods(lab, master, trainer(flags, "second", total=10**7), 1)
    named = {"MESHKIT_MASTER": master.address, "MESHKIT_JOB": "training"}
    (script := tmp_path / "one.py").write_text("import meshkit; meshkit.barrier()")
    launcher = lab.start([BIN / "meshkit", "run", "-n", "1", script], **named)
    assert "its world size is 1" in str(alone.error(meshkit.JoinError))
    assert "total=10000000, and the running job's has total=1000000" in str(longer.error(meshkit.JoinError))
    assert launcher.wait() == 1 and "'training' is running already" in launcher.stderr


@pytest.mark.heavy
def test_ranks_wait_for_a_standalone_master_that_is_frozen(lab):
    master = lab.master()
    os.kill(master.pid, signal.SIGSTOP)
    ranks = pods(lab, master, lambda: meshkit.all_reduce(1), 2, MESHKIT_STALL_WARNING=12)
    until(lambda: all("is frozen or busy" in rank.stderr for rank in ranks))
    os.kill(master.pid, signal.SIGCONT)
    assert [rank.value() for rank in ranks] == [2, 2]


def test_newcomers_that_ask_for_their_gpu_first_get_free_ones_and_enter_the_running_job(lab, flags):
    master = lab.master()
    founders = pods(lab, master, trainer(flags, "old", max_size=4), 2)
    flags.wait("old-0", "old-1")
    founders[0].kill()
    newcomers = pods(lab, master, trainer(flags, "new", max_size=4), 2)
    flags.wait("new-2")
    until(lambda: flags.is_set("new-0") or flags.is_set("new-1"))
    flags.set("stop")
    owners, firsts, gpus = zip(*(rank.value() for rank in [founders[1], *newcomers]), strict=True)
    assert (set(owners), min(firsts[1:]) > 0, sorted(gpus)) == ({"old"}, True, [0, 1, 2])


def test_without_its_master_a_job_pauses_says_why_and_goes_on_although_its_calls_have_a_timeout(lab, flags):
    master = lab.master("--liveness-timeout", 1)
    ranks = pods(lab, master, trainer(flags, "job"), 2, MESHKIT_LIVENESS_TIMEOUT=1, MESHKIT_TIMEOUT=1.5)
    flags.wait("job")
    killed_at = master.kill()
    until(lambda: all("has paused" in rank.stderr for rank in ranks))
    assert flags.wait("job") < killed_at + 1.5
    assert "only under a lease from its master, and gets none: nothing is listening" in ranks[0].stderr
    lab.master("--liveness-timeout", 1, port=master.port)
    flags.set("stop")
    assert [rank.value()[:2] for rank in ranks] == [("job", 0)] * 2
    assert all(rank.stderr.endswith("has a lease again, and goes on\n") for rank in ranks)


@pytest.mark.parametrize("restarts", [False, *heavy(True)])
def test_a_relaunch_starts_once_the_silent_jobs_lease_is_out_and_the_old_ranks_raise(lab, flags, restarts):
    master, short = lab.master("--liveness-timeout", 2), {"MESHKIT_LIVENESS_TIMEOUT": 2}
    old = pods(lab, master, trainer(flags, "old"), 2, **short)
    flags.wait("old")
    silent_at = max(rank.signal(signal.SIGSTOP) for rank in old)
    if restarts:
        master.kill()
        lab.master("--liveness-timeout", 2, port=master.port)
    new = pods(lab, master, trainer(flags, "new"), 2, **short)
    assert flags.wait("new") > silent_at + 1.4  # the lease was renewed at most half a second before
    for rank in old:
        rank.signal(signal.SIGCONT)
    assert all("has started anew" in str(rank.error(meshkit.PeerLostError)) for rank in old)
    flags.set("stop")
    assert [rank.value()[:2] for rank in new] == [("new", 0)] * 2


@pytest.mark.parametrize("seeds", [[0, 3], *heavy([1, 2])], ids=str)
def test_random_rounds_of_rival_launches(seeds):
    if reason := Network.why_not():
        pytest.skip(reason)
    tally, failures = rivals.play(seeds)
    assert (failures, tally["commits"] > 0, tally["cut and replace"] > 0) == ([], True, True)


CHILD = """
    import multiprocessing, os, subprocess, sys
    import meshkit

    def helper():
        try:
            print(meshkit.rank(), meshkit.all_reduce(1000, timeout=5))
        except meshkit.MeshError as error:
            print(meshkit.rank(), error)

    if __name__ == "__main__":
        if sys.argv[1] == "helper":
            sys.exit(helper())
        if os.environ["PLACE"] == "0":
            subprocess.run([sys.executable, __file__, "helper"], env={**os.environ})
            subprocess.run(f"{sys.executable} {__file__} helper; true", shell=True)
            for method in ("fork", "spawn"):
                child = multiprocessing.get_context(method).Process(target=helper)
                child.start(), child.join()
        print(meshkit.all_reduce(1))
"""


@pytest.mark.parametrize(
    ("rank", "size"), [("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"), *heavy(("MESHKIT_RANK", "MESHKIT_WORLD_SIZE"))]
)
def test_no_child_takes_its_parents_rank_but_a_wrapper_hands_it_on(lab, rank, size):
    wrapper = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
    command = [sys.executable, "-c", wrapper, lab.script(CHILD), "parent"]
    common = {size: 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    parent, peer = [lab.start(command, PLACE=number, **common | {rank: number}) for number in (0, 1)]
    *children, own = parent.succeed().splitlines()
    assert [line.startswith("0 this process was started by or forked from the one that is") for line in children] == [
        True
    ] * 4
    assert (own, peer.succeed()) == ("2", "2\n")


@pytest.mark.heavy
def test_the_processes_of_jax_distributed_are_a_job(lab):
    pytest.importorskip("jax")
    text = """
        import sys, jax, meshkit
        jax.distributed.initialize(sys.argv[1], num_processes=2, process_id=int(sys.argv[2]))
        print(meshkit.all_gather(jax.process_index()), meshkit.rank())
    """
    command = [sys.executable, lab.script(text), f"127.0.0.1:{free_port()}"]
    processes = [lab.start([*command, number], JAX_PLATFORMS="cpu") for number in (0, 1)]
    assert [process.succeed().splitlines()[-1] for process in processes] == ["[0, 1] 0", "[0, 1] 1"]


@pytest.mark.parametrize(("task", "size"), [(["bash", "--norc"], 1), (["bash", "-c", "$COMMAND; true"], 4)])
def test_only_what_is_typed_into_slurms_terminal_is_alone(lab, task, size):
    command = f"{sys.executable} -c 'import meshkit; print(meshkit.world_size())' > {lab.directory}/size"
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4"}
    variables = lab.environment | step | {"SLURM_PTY_PORT": "1", "PMI_RANK": "0", "PMI_SIZE": "4", "PMIX_RANK": "0"}
    keyboard, terminal = os.openpty()
    task = [word.replace("$COMMAND", command) for word in task]
    with subprocess.Popen(task, stdin=terminal, env=variables | {"HISTFILE": ""}, start_new_session=True) as shell:
        os.write(keyboard, f"{command}\nexit\n".encode())
        assert shell.wait(60) == 0
    os.close(keyboard), os.close(terminal)
    assert (lab.directory / "size").read_text() == f"{size}\n"


@pytest.mark.parametrize("rule", ["drop", *heavy("reject with tcp reset")])
def test_a_blocked_port_is_named_on_both_sides(lab, network, rule):
    hosts = [network.host(), network.host()]
    hosts[0].filter_input(f"ip saddr {hosts[1].address} meta l4proto tcp {rule}")
    variables = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": 29500, "MESHKIT_JOIN_TIMEOUT": 3}
    for rank in lab.ranks(lambda _: meshkit.barrier(), 2, prefixes=[host.prefix for host in hosts], **variables):
        message = str(rank.error(meshkit.JoinError))
        assert "Open port 15500 in any firewall, and publish it" in message and "MESHKIT_MASTER" in message


def test_a_master_starts_on_a_full_disk_and_serves_all_but_changes_to_stores(lab, network):
    def use_store(address, changes):
        from meshkit.addresses import served_at
        from meshkit.client.store_client import StoreClient
        from meshkit.settings import Settings
        from meshkit.v1.master_pb2 import StoreRequest

        settings = Settings.load({"master": address})
        store = StoreClient(settings, served_at(settings.master, False), "run")
        if changes:
            store.call(StoreRequest(verb=StoreRequest.SET, keys=["key"], values=[changes]), 9)
        return store.call(StoreRequest(verb=StoreRequest.GET, keys=["key"]), 9).values[0]

    (disk := lab.directory / "disk").mkdir()
    mount = ["unshare", "-m", "sh", "-c", f"mount -t tmpfs -o size=1m test {disk} && echo && exec sleep 999"]
    holder = lab.start(mount)
    until(lambda: holder.stdout)
    there = ["nsenter", "-m", "-t", holder.pid]
    master = lab.master("--state-dir", disk / "used", prefix=there)
    lab.call(use_store, master.address, b"kept").value()
    master.signal(signal.SIGTERM), master.succeed()
    lab.start(["sh", "-c", f"cat /dev/zero > {disk}/filler"], prefix=there).wait()
    used, fresh = (lab.master("--state-dir", disk / name, prefix=there) for name in ("used", "fresh"))
    assert lab.call(use_store, used.address, None).value() == b"kept"
    for master in (used, fresh):
        assert lab.values(lambda _: meshkit.all_reduce(1), 2, master=master) == [2, 2]
        assert "check the disk" in str(lab.call(use_store, master.address, b"new").error(meshkit.MeshError))
    lab.start(["rm", disk / "filler"], prefix=there).succeed()
    assert [lab.call(use_store, master.address, b"new").value() for master in (used, fresh)] == [b"new"] * 2


def test_a_job_that_handles_a_mismatch_and_exits_leaves_no_report(lab):
    text = """
        import sys, meshkit
        try:
            meshkit.barrier(str(meshkit.rank()))
        except meshkit.MismatchError:
            sys.exit(0)
    """
    lab.start([BIN / "meshkit", "run", "-n", 2, lab.script(text)]).succeed()
    assert (lab.embedded_masters(), lab.reports()) == ([], [])


@pytest.mark.heavy
def test_the_report_names_a_lost_majority(lab, flags):
    master = lab.master("--liveness-timeout", 2)
    survivor, frozen = pods(lab, master, trainer(flags, "job"), 2, MESHKIT_LIVENESS_TIMEOUT=2)
    flags.wait("job")
    frozen.signal(signal.SIGSTOP), master.kill()
    lab.master("--liveness-timeout", 2, port=master.port)
    survivor.error(meshkit.PeerLostError)
    cause = until(lab.reports)[0]["first_cause"]["text"]
    assert "frozen or cut off. Then rank" in cause and "only 1 of the last view's 2 ranks can be reached" in cause
