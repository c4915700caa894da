"""Ranks that leave a loop, are stuck in it or are lost with its state, and what `meshkit run` makes of them."""

import contextlib
import os
import random
import signal

import numpy as np
import pytest

import meshkit
from meshkit.elastic import transfer

from harness import BIN, free_port, heavy, until
from training import train, undisturbed


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run(lab, body, *flags, **variables):
    """Runs two ranks of a script, in which `once(name)` is true in only one call of all processes."""
    head = """
import os, pathlib, signal, sys, time, meshkit, training

def once(name):
    try:
        return not pathlib.Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False

def say(text):
    sys.stdout.write(f"{text}\\n")

"""
    script = lab.script(head + lab.script(body, "body.py").read_text(), f"script-{free_port()}.py")
    return lab.start([BIN / "meshkit", "run", "-n", 2, *flags, script], **variables)


def test_a_rank_that_breaks_alone_has_left_the_job_and_the_others_go_on_without_waiting_for_its_end(lab, flags):
    def leaver():
        for step in meshkit.steps({"n": 0}, total=6):
            with step:
                meshkit.barrier()
            if step.committed and step.number == 2:
                break
        with pytest.raises(meshkit.MeshError, match="has left the job"):
            meshkit.all_reduce(1)
        flags.wait("finished")

    def stayer():
        sizes = []
        for step in meshkit.steps({"n": 0}, total=6):
            with step:
                meshkit.barrier()
            if step.committed:
                sizes.append(meshkit.world_size())
        total = meshkit.all_reduce(1)
        flags.set("finished")
        return sizes, total

    assert lab.values(lambda rank: stayer() if rank else leaver(), 3) == [None, *[([3, 3, 3, 2, 2, 2], 2)] * 2]


@pytest.mark.parametrize("standalone", [False, *heavy(True)])
def test_a_rank_that_has_raised_does_not_bring_its_next_trial_into_the_job_that_it_left(lab, flags, standalone):
    def trial(rank, rate):
        state = {"total": 0}
        for step in meshkit.steps(state, total=6):
            with step:
                if (rate, step.number) == (1, 2) and rank == 1:
                    raise ValueError("diverged")
                if (rate, step.number) == (1, 3):
                    flags.wait("rank 1 waits")
                mean = meshkit.all_reduce(float(rate), op="mean")
            if step.committed:
                state["total"] += mean
        return state["total"]

    def work(rank):
        totals = {}
        for rate in (1, 10):
            with contextlib.suppress(ValueError):
                totals[rate] = trial(rank, rate)
            meshkit.shutdown()
        return totals

    survivor, leaver = lab.ranks(work, 2, master=lab.master() if standalone else None, MESHKIT_STALL_WARNING=1)
    until(lambda: "only a new process can enter it" in leaver.stderr)
    flags.set("rank 1 waits")
    assert (survivor.value(), leaver.value()) == ({1: 6, 10: 60}, {10: 60})


def test_ranks_that_all_break_stay_one_job(lab):
    def work(rank):
        for step in meshkit.steps({}):
            with step:
                pass
            if step.number == 1:
                break
        return meshkit.all_gather(rank)

    assert lab.values(work, 2) == [[0, 1]] * 2


@pytest.mark.parametrize("victim", [0, *heavy(2)])
def test_a_task_is_tried_again_until_it_has_finished_on_all_survivors(lab, victim):
    def work(rank):
        tries, results = [], []

        def evaluate(step, samples):
            tries.append(meshkit.world_size())
            part = meshkit.all_reduce(sum(step.share(samples)))
            if rank == victim:
                die()  # behind its last call, so only the vote can tell
            return part

        def after(step):
            if step.committed and step.number == 1:
                results.append(step.retry(evaluate, step, samples=range(10)))

        return train(4, after=after)[0], tries, results

    survivors = [process for rank, process in enumerate(lab.ranks(work, 3)) if rank != victim]
    assert [process.value() for process in survivors] == [(undisturbed(4), [3, 2], [45])] * 2


def test_an_update_behind_a_step_that_did_not_commit_is_undone(lab):
    def work(rank):
        state = {"sum": np.zeros(1), "steps": []}
        for step in meshkit.steps(state, total=3):
            with step:
                if rank == 1 and step.number == 1:
                    die()
                meshkit.barrier()
            state["sum"] += 1
            state["steps"].append(step.number)
        return state["sum"].item(), state["steps"]

    assert lab.ranks(work, 2)[0].value() == (3, [0, 1, 2])


@pytest.mark.parametrize(("drift", "steps"), [(1e-3, 1), (1e-12, 5)])
def test_replicas_that_drift_apart_raise_but_rounding_does_not(lab, drift, steps):
    def work(rank):
        state, done = dict(list({"same": np.ones(3), "weights": np.full(999, 2.0)}.items())[:: rank or -1]), 0
        with contextlib.nullcontext() if steps == 5 else pytest.raises(meshkit.MismatchError, match="'weights'"):
            for step in meshkit.steps(state, total=5):
                with step:
                    pass
                if step.committed:
                    state["weights"] += drift * rank
                    done += 1
        return done

    assert lab.values(work, 2) == [steps] * 2


def test_the_rank_that_does_not_come_within_the_timeout_is_the_loss(lab, flags):
    def work(rank):
        def inside(step):
            if rank == 1 and step.number == 2:
                flags.wait("finished")

        result = train(5, inside)[0]
        flags.set("finished")
        return result

    ranks = lab.ranks(work, 3, MESHKIT_TIMEOUT=2)
    assert [ranks[0].value(), ranks[2].value()] == [undisturbed(5)] * 2
    assert "did not come within" in str(ranks[1].error(meshkit.MeshError))


@pytest.mark.parametrize("is_replaced", [True, *heavy(False)])
def test_the_first_state_is_only_ever_rank_0s(lab, flags, is_replaced):
    def work(rank, is_first=True):
        if rank == 0 and is_first:
            transfer.send = lambda *_: die()
        return train(2, salt=rank)[0]

    port, patience = free_port(), {} if is_replaced else {"MESHKIT_JOIN_TIMEOUT": 5}
    founder, other = lab.ranks(work, 2, MASTER_PORT=port, **patience)
    assert founder.wait() == -signal.SIGKILL
    if is_replaced:
        (replacement,) = lab.ranks(lambda rank: work(rank, False), 2, only=[0], MASTER_PORT=port)
        assert [replacement.value(), other.value()] == [undisturbed(2)] * 2
    else:
        assert "rank 0" in str(other.error(meshkit.MeshError))


def test_run_replaces_a_rank_that_exits_with_0_in_mid_job(lab):
    body = """
    def after(step):
        if step.number == 2 and once("left"):
            sys.exit(0)

    say(training.train(6, after=after, min_size=2)[0])
    """
    launcher = run(lab, body, "--respawn", 1)
    assert launcher.succeed() == f"{undisturbed(6)}\n" * 2
    assert "exited with code 0, and is replaced" in launcher.stderr


def test_run_fails_if_signal_handlers_end_all_ranks_with_0_in_mid_step(lab):
    body = """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    for step in meshkit.steps({}, total=6):
        with step:
            if step.number == 2:
                signal.raise_signal(signal.SIGTERM)
    """
    launcher = run(lab, body, "--respawn", 1)
    assert launcher.wait() == 1, launcher.stderr


@pytest.mark.heavy
def test_a_replacement_may_call_init_first_and_keeps_its_keywords(lab):
    body = """
    group = meshkit.init(max_payload_size=100_000)
    assert group.rank() == int(os.environ["RANK"])

    def inside(step):
        if step.number == 2 and once("died"):
            os._exit(3)

    result = training.train(5, inside, min_size=2)[0]
    try:
        group.all_gather(bytes(200_000))
    except meshkit.PayloadError:
        say((result, group.all_reduce(1)))
    """
    assert run(lab, body, "--respawn", 1).succeed() == f"{(undisturbed(5), 2)}\n" * 2


@pytest.mark.heavy
def test_run_refuses_a_script_whose_replacements_would_wait_in_init_process_group(lab):
    body = """
    import torch.distributed
    torch.distributed.init_process_group("gloo")
    training.train(3)
    """
    launcher = run(lab, body, "--respawn", 50)
    assert launcher.wait() == 1
    assert "Remove the call" in launcher.stderr and "is replaced" not in launcher.stderr


@pytest.mark.heavy
def test_run_fails_if_the_last_save_outlasts_the_timeout(lab):
    body = "training.train(3, after=lambda step: step.number == 2 and meshkit.rank() == 0 and time.sleep(60))"
    launcher = run(lab, body, "--respawn", 3, MESHKIT_TIMEOUT=2)
    assert launcher.wait() != 0
    assert "too slow for `timeout`" in launcher.stderr


def test_a_loss_in_a_call_outside_the_block_says_where_the_call_belongs(lab):
    def work(rank):
        train(3, after=lambda step: die() if rank else meshkit.barrier())

    assert "make this call in `with step:`" in str(lab.ranks(work, 2)[0].error(meshkit.PeerLostError))


def test_run_replaces_nobody_when_the_ranks_disagree(lab):
    body = """
    for step in meshkit.steps({}, total=3):
        with step:
            meshkit.barrier(tag=str(meshkit.rank()))
    """
    launcher = run(lab, body, "--respawn", 50)
    assert launcher.wait() == 1
    assert "MismatchError" in launcher.stderr and "is replaced" not in launcher.stderr


def test_generators_reach_the_other_ranks_in_place_and_without_pickle(lab):
    def draws(rank):
        import torch

        python, legacy, own = random.Random(rank), np.random.RandomState(rank), torch.Generator().manual_seed(rank)
        modern = [np.random.Generator(bits(rank)) for bits in (np.random.PCG64, np.random.MT19937, np.random.Philox)]
        list(map(np.random.Generator.random, modern)), python.gauss(0, 1), legacy.normal()
        for step in meshkit.steps({"python": python, "numpy": [legacy, *modern], "torch": own}, total=1):
            with step:
                pass
        numbers = [python.gauss(0, 1), legacy.normal(), torch.rand(1, generator=own).item()]
        return numbers + [each.random() for each in modern + modern[0].spawn(1)]

    assert lab.values(draws, 2) == [draws(0)] * 2


def test_a_batch_that_is_drawn_outside_the_state_raises_when_its_step_comes_again(lab):
    def work(rank):
        outside, state = np.random.default_rng(0), {"inside": np.random.default_rng(0)}
        for step in meshkit.steps(state, total=5):
            with step:
                step.share(state["inside"].permutation(99))
                step.share((outside if step.number > 1 else state["inside"]).permutation(99))
                meshkit.barrier()
                if rank == step.number and rank:
                    die()

    error = lab.ranks(work, 3)[0].error(meshkit.MismatchError)
    assert "step 2 has come again after a loss, but on rank 0 share() has got another batch" in str(error)


def test_run_starts_a_job_anew_that_has_lost_all_its_ranks(lab):
    body = """
    def inside(step):
        if step.number == 2 and once(f"died-{os.environ['RANK']}"):
            meshkit.barrier()
            os._exit(3)

    say(training.train(4, inside, min_size=2)[0])
    """
    launcher = run(lab, body, "--respawn", 2)
    assert launcher.succeed() == f"{undisturbed(4)}\n" * 2
    assert "starts anew" in launcher.stderr


@pytest.mark.parametrize(("fault", "at"), [("raise OSError('full')", 1), *heavy(("os.kill(os.getpid(), 9)", 3))])
def test_run_fails_if_work_behind_a_commit_may_be_undone(lab, fault, at):
    body = f"""
    def after(step):
        if step.committed and step.number == {at} and once("failed"):
            {fault}

    training.train(4, after=after)
    """
    launcher = run(lab, body, "--respawn", 3)
    assert launcher.wait() != 0
    assert launcher.stderr.splitlines()[-1].startswith("meshkit run: the job failed, since rank ")


@pytest.mark.heavy
def test_run_kills_and_replaces_a_stuck_rank(lab):
    body = """
    def inside(step):
        if step.number == 2 and once("stuck"):
            time.sleep(1000)

    say(training.train(4, inside, min_size=2)[0])
    """
    assert run(lab, body, "--respawn", 1, MESHKIT_TIMEOUT=2).succeed() == f"{undisturbed(4)}\n" * 2


@pytest.mark.heavy
def test_launchers_are_parts_of_one_job_and_a_new_one_takes_the_place_of_a_lost_host(lab, flags):
    body = """
    def inside(step):
        if step.number == 3 and os.environ["HOST"] == "lost":
            pathlib.Path("flag-held").write_text("0")
            time.sleep(1000)

    say(training.train(6, inside, min_size=4)[0])
    """
    job = {"MESHKIT_MASTER": lab.master().address, "MESHKIT_JOB": "training", "MESHKIT_WORLD_SIZE": 4}
    kept, lost = (run(lab, body, "--respawn", 1, HOST=host, **job) for host in ("kept", "lost"))
    flags.wait("held")
    os.kill(lost.pid, signal.SIGTERM)
    assert lost.wait() == 128 + signal.SIGTERM, lost.stderr
    added = run(lab, body, "--respawn", 1, HOST="added", **job)
    assert [kept.succeed(), added.succeed()] == [f"{undisturbed(6)}\n" * 2] * 2


def test_launches_that_are_each_enough_for_a_job_do_not_share_one(lab, flags):
    body = """
    while meshkit.local_rank() and not os.path.exists("both wait"):
        time.sleep(0.01)
    for step in meshkit.steps({}):
        with step:
            assert meshkit.all_gather(os.getppid()) == [os.getppid()] * 2
            is_over = meshkit.all_reduce(os.path.exists("over"), op="max")
            time.sleep(0.02)
        if step.committed and is_over:
            break
    """
    job = {"MESHKIT_MASTER": lab.master().address, "MESHKIT_JOB": "job", "MESHKIT_WORLD_SIZE": 2}
    launchers = [run(lab, body, MESHKIT_STALL_WARNING=0.2, **job) for _ in range(2)]
    until(lambda: all("still joining" in launcher.stderr for launcher in launchers), "rank 0 of each launch to wait")
    (lab.directory / "both wait").touch()
    until(lambda: not all(launcher.running for launcher in launchers))
    refused, running = sorted(launchers, key=lambda launcher: launcher.running)
    (lab.directory / "over").touch()
    running.succeed()
    assert refused.wait() == 1 and "a job called 'job' is running already" in refused.stderr


def test_run_refuses_a_larger_world_that_it_cannot_find(lab):
    launcher = run(lab, "say(meshkit.all_reduce(1))", MESHKIT_JOB="job", MESHKIT_WORLD_SIZE=4)
    assert launcher.wait() != 0 and not launcher.stdout
    assert "only with MESHKIT_MASTER set" in launcher.stderr


def test_a_replacement_in_a_named_job_may_call_init_first(lab):
    def work(rank, is_first=True):
        meshkit.init()
        return train(5, lambda step: is_first and rank and step.number == 2 and die(), min_size=2)[0]

    master = lab.master()
    survivor, lost = lab.ranks(work, 2, master)
    lost.wait()
    (replacement,) = lab.ranks(lambda rank: work(rank, False), 2, master, only=[1])
    assert survivor.value() == replacement.value() == undisturbed(5)


def test_the_report_names_the_exception_that_began_the_end(lab):
    def work(rank):
        def inside(step):
            if rank == 1 and step.number == 1:
                raise ZeroDivisionError("the true cause")

        train(4, inside, min_size=2)

    for rank in lab.ranks(work, 2, MESHKIT_JOIN_TIMEOUT=4):
        assert rank.wait() != 0
    until(lab.reports, "a report")
    last = lab.start([BIN / "meshkit", "status", "--last"])
    last.wait()
    assert "ZeroDivisionError: the true cause" in last.stdout.split("  rank 0")[0]


@pytest.mark.parametrize("fault", ["killed", *heavy("raises in the block", "raises after a commit", "shrink")])
def test_the_report_blames_the_rank_for_whose_failure_the_launcher_has_stopped_the_others(lab, fault):
    body = """
        fault, is_victim = os.environ["FAULT"], meshkit.rank() == 1
        if fault == "shrink":
            meshkit.barrier()
            is_victim and os.kill(os.getpid(), signal.SIGKILL)
            meshkit.shrink()
            time.sleep(100)
        for step in meshkit.steps({}):
            is_due = is_victim and step.number == 2
            with step:
                time.sleep(0.05)
                is_due and fault == "killed" and os.kill(os.getpid(), signal.SIGKILL)
                is_due and fault == "raises in the block" and 1 / 0
            is_due and 1 / 0
    """
    assert run(lab, body, FAULT=fault).wait() != 0
    until(lambda: not lab.living(), "all to end")
    (report,) = lab.reports()
    cause = report["first_cause"]
    assert cause["ranks"] == [1] and cause["text"].startswith("rank 1 ") and "The other ranks went on" in cause["text"]
    assert ("ZeroDivisionError" in cause["text"]) == fault.startswith("raises")


def test_the_report_blames_a_killed_rank_for_the_errors_of_calls_outside_the_block(lab):
    def work(rank):
        for step in meshkit.steps({}, total=3):
            with step:
                pass
            rank == 1 and die()
            meshkit.barrier()

    for rank in lab.ranks(work, 3):
        assert rank.wait() != 0
    until(lambda: not lab.living(), "all to end")
    (report,) = lab.reports()
    assert (report["first_cause"]["ranks"], report["first_cause"]["text"][:7]) == ([1], "rank 1 ")
    assert "holds the GIL" not in str(report["conclusions"])
