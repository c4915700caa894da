"""meshkit.watch() on real Gloo: each fault is named, and a healthy job hears nothing."""

import contextlib
import json
import re
import sys
import time

import psutil
import pytest

import meshkit

import gpus
from .test_service import Elements, fetch
from harness import BIN, free_port, until

WARNING = 2
GLOO = {"GLOO_SOCKET_IFNAME": "lo", "MESHKIT_STALL_WARNING": WARNING, "MESHKIT_TOKEN": "of this test"}
HOSTILE = "<b>\x1b[2J\nmeshkit: forged"

# Unchanged in the sense that it knows nothing of meshkit. Rank 2 is at fault.
SCRIPT = """
    import datetime, os, pathlib, signal, sys, time
    import torch
    import torch.distributed as dist

    fault, rank = sys.argv[1], int(os.environ["RANK"])

    def load_batch():
        time.sleep(100)

    def begin():
        dist.barrier()
        while fault in ("frozen", "killed", "other shape") and not os.path.exists("all are watched"):
            time.sleep(0.01)
        if rank == 0:
            pathlib.Path("began").write_text(repr(time.monotonic()))

    pathlib.Path(f"imported-{rank}").touch()  # on a busy machine, that alone could be worth a warning
    while not all(os.path.exists(f"imported-{other}") for other in range(4)):
        time.sleep(0.01)
    if fault == "before init" and rank == 2:
        pathlib.Path("began").write_text(repr(time.monotonic()))
        load_batch()
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=4 if fault == "timeout" else 100))
    pair = dist.new_group([0, 2], group_desc="pair")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)) if fault == "backward" else None
    x = torch.ones(4)
    begin()
    if fault == "backward":
        loss = model(x).sum()
        load_batch() if rank == 2 else loss.backward()
    elif fault == "subgroup" and rank == 0:
        dist.all_reduce(x, group=pair)
    elif fault == "message" and rank == 0:
        dist.recv(x, src=2)
    elif fault == "message" or (fault == "subgroup" and rank == 2):
        load_batch()
    elif rank == 2:
        time.sleep(0.3)
        if fault == "frozen":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "raised":
            raise ValueError("label 7 is out of range")
        elif fault == "tidying":
            try:
                raise ValueError("label 7 is out of range")
            finally:
                load_batch()
        elif fault == "other verb":
            dist.broadcast(x, src=0)
        elif fault == "other shape":
            dist.all_reduce(torch.ones(4096))
        load_batch()
    dist.all_reduce(x)
    dist.barrier()
"""


def line_of(text):
    return next(number for number, line in enumerate(SCRIPT.split("\n"), 1) if text in line)


SLOW = (
    rf"rank 2 \(.*, pid \d+\): at train.py:{line_of('sleep(100)')} in load_batch, called from train.py:\d+ in <module>"
)
ALL_REDUCE = rf"all_reduce \(call 2 of the default group\) at train.py:{line_of('dist.all_reduce(x)')}"
WAITED = rf"3 of 4 ranks waited [\d.]+ s in {ALL_REDUCE} for rank 2:\n  "
HANGS = {
    "slow": WAITED + SLOW,
    "frozen": WAITED + r"rank 2 \(.*\): does not answer",
    "tidying": WAITED + SLOW + ", while handling ValueError: label 7 is out of range",
    "backward": rf"3 of 4 ranks .* all_reduce \(call \d+ of the default group\) at train.py:{line_of('loss.backward')} "
    rf"for rank 2:\n  {SLOW}",
    "subgroup": rf"1 of 2 ranks .* all_reduce \(call 1 of the group 'pair' of ranks 0, 2\) .* for rank 2:\n  {SLOW}\n"
    r"also, 2 of 4 ranks waited .* for ranks 0, 2\n",
    "message": rf"rank 0 waited [\d.]+ s in recv at train.py:{line_of('dist.recv')} for rank 2:\n  {SLOW}",
    "before init": rf"ranks 0, 1, 3 waited [\d.]+ s in init_process_group at train.py:\d+ without rank 2:\n  {SLOW}",
    "other verb": r"4 of 4 ranks .*, where the ranks' calls differ:\n  ranks 0, 1, 3: all_reduce of Float\[4\] at .*\n"
    rf"  rank 2: broadcast of Float\[4\] at train.py:{line_of('dist.broadcast')}",
}


def torchrun(lab, *arguments, **variables):
    launcher = [BIN / "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 4]
    return lab.start([*launcher, "-m", "meshkit", "watch", *arguments], **{**GLOO, **variables})


def status(lab):
    """Of this lab's master alone, since other tests have theirs on this host. Empty until it listens."""
    for master in lab.embedded_masters():
        with contextlib.suppress(psutil.Error):
            for port in {each.laddr.port for each in master.net_connections("tcp") if each.status == "LISTEN"}:
                command = lab.start([BIN / "meshkit", "status", "--master", f"127.0.0.1:{port}"], **GLOO)
                command.wait()
                return command.stdout
    return ""


def begin_once_watched(lab, job):
    """A rank that stops before its watcher has connected is only listed as not heard from."""
    until(lambda: not job.running or len(re.findall(r"^  rank .*pid.*: (running|waiting)", status(lab), re.M)) == 4)
    (lab.directory / "all are watched").touch()


def last(lab):
    return lab.start([BIN / "meshkit", "status", "--last"]).succeed()


def warnings(*processes):
    return [
        text
        for process in processes
        for text in re.findall(r"^meshkit: .*\n(?:(?:  r|also).*\n)*", process.stderr, re.M)
    ]


@pytest.mark.heavy
@pytest.mark.parametrize("fault", HANGS)
def test_under_torchrun_a_hang_is_named_in_time(lab, fault):
    job = torchrun(lab, lab.script(SCRIPT, "train.py"), fault)
    if fault == "frozen":
        begin_once_watched(lab, job)
    until(lambda: warnings(job) or not job.running, "a warning")
    waited = time.monotonic() - float((lab.directory / "began").read_text())
    assert len(warnings(job)) == 1, job.stderr
    assert re.search(HANGS[fault], warnings(job)[0])
    assert WARNING - 0.5 < waited < WARNING + 3
    assert re.search(HANGS[fault], status(lab))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raised", r"rank 2 \(.*\) raised ValueError: label 7 is out of range"),
        ("killed", r"rank 2 \(.*\) (is gone|was the first)"),
        ("other shape", r"differ in call 2 of the default group:[^$]*rank 2: all_reduce of Float\[4096\] at train.py"),
        ("timeout", rf"rank \d .* raised RuntimeError: .*\n{WAITED}{SLOW}"),
    ],
)
def test_under_torchrun_a_failure_is_named_and_reported(lab, fault, cause):
    # After Gloo's abort, the witnesses would race with torchrun's SIGTERM.
    patience = 5 if fault == "other shape" else None
    job = torchrun(lab, lab.script(SCRIPT, "train.py"), fault, PET_MONITOR_INTERVAL=patience)
    begin_once_watched(lab, job)
    assert job.wait() == 1
    assert re.search(f"^first failure: .*{cause}", last(lab), re.M)
    (report,) = lab.reports()
    assert 2 in report["first_cause"]["ranks"]
    assert fault == "other shape" or len(report["first_cause"]["ranks"]) == 1  # Gloo aborts some of the witnesses
    until(lambda: not lab.living(), "the master to end")


@pytest.mark.heavy
def test_a_schedulers_sigterm_before_the_first_warning_leaves_a_report(lab):
    job = torchrun(lab, lab.script(SCRIPT, "train.py"), "slow", MESHKIT_STALL_WARNING=60)
    until((lab.directory / "began").exists)
    time.sleep(3)  # to ask the master whether it knows would be to tell it
    for process in lab.living():
        process.terminate()
    until(lambda: not job.running and not lab.living())
    text = last(lab)
    assert re.search(f"the job was sent SIGTERM while ranks were waiting\n{WAITED}{SLOW}", text)
    assert warnings(job) == []


def gloo(rank):
    import torch.distributed as dist

    meshkit.watch()
    dist.init_process_group("gloo")
    return dist


@pytest.mark.heavy
def test_a_healthy_job_hears_nothing_and_outlives_its_master_and_then_a_hang_is_named(lab, flags):
    def work(rank):
        import torch

        dist, x = gloo(rank), torch.ones(1)
        pair = dist.new_group([0, 1])
        for step in range(2100):
            dist.all_reduce(x, op=dist.ReduceOp.MAX)
            if step % 700 == 0 and rank < 2:
                dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
                time.sleep(0.4 * rank)
                dist.broadcast(x, 0, group=pair)
        flags.set(f"halfway-{rank}")
        pending = dist.barrier(async_op=True) if rank == 0 else None
        busy_until = time.monotonic() + WARNING + 1
        while time.monotonic() < busy_until:  # rank 0 computes, with a call that the others have yet to make
            sum(range(200_000 if rank == 0 else 0)), time.sleep(0.02)
        pending.wait() if pending else dist.barrier()
        flags.set(f"healthy-{rank}")
        if rank == 1:
            flags.wait("go on")
        dist.all_reduce(x)
        dist.destroy_process_group()
        return x.item()

    ranks = lab.ranks(work, 3, **GLOO)
    flags.wait(*(f"halfway-{rank}" for rank in range(3)))
    until(lambda: f"pid {ranks[0].pid}" in status(lab))
    for master in lab.embedded_masters():
        master.kill()
    flags.wait(*(f"healthy-{rank}" for rank in range(3)))
    assert [rank.stderr for rank in ranks] == [""] * 3
    (warning,) = until(lambda: warnings(*ranks))
    assert re.match(
        r"meshkit: 2 of 3 ranks waited .* in all_reduce \(call 2,102 of the default group\) .* rank 1:", warning
    )
    flags.set("go on")
    assert [rank.value() for rank in ranks] == [3] * 3
    until(lambda: not lab.living(), "the master to end")
    assert not (lab.directory / "state").exists()


def test_the_first_failure_is_named_beside_gloos_error_and_stays_text(lab):
    def work(rank):
        import torch  # noqa: F401

        dist = gloo(rank)
        dist.barrier()
        if rank == 1:
            raise ValueError(HOSTILE)
        dist.barrier()

    survivor, culprit = lab.ranks(work, 2, **GLOO)
    survivor.error(RuntimeError), culprit.error(ValueError)
    cause = f"pid {culprit.pid}) raised ValueError: {ascii(HOSTILE)[1:-1]}"
    (warning,) = warnings(survivor)
    assert warning.startswith("meshkit: the job's first failure: rank 1 ") and cause in warning
    until(lambda: not lab.living())
    assert cause in last(lab).splitlines()[1]
    (report,) = lab.reports()
    assert report["ranks"][1]["stack"][0].endswith(" in work")
    assert report["ranks"][0]["last_calls"] == [f"barrier (call {number} of the default group)" for number in (1, 2)]


@pytest.mark.heavy
@pytest.mark.parametrize("change", ["missing", "changed", "off"])
def test_without_the_recorder_it_says_so_once_and_groups_stacks(lab, change):
    def work(rank):
        import pickle

        import torch

        if change == "missing":
            del torch._C._distributed_c10d._dump_fr_trace
        elif change == "changed":
            torch._C._distributed_c10d._dump_fr_trace = lambda *_: pickle.dumps({"version": "9"})
        dist = gloo(rank)
        time.sleep(100) if rank == 1 else dist.all_reduce(torch.ones(1))

    ranks = lab.ranks(work, 3, **GLOO, TORCH_FR_BUFFER_SIZE=0 if change == "off" else None)
    until(lambda: len(warnings(*ranks)) > 1)
    notice, hang = warnings(*ranks)
    assert "cannot read this torch's flight recorder" in notice
    assert re.match(
        r"meshkit: ranks 0, 2 waited .* in all_reduce at .* without rank 1:\n  rank 1 .*: at .* in work", hang
    )


@pytest.mark.heavy
def test_a_standalone_master_shows_the_hang_on_its_page_and_in_its_metrics(lab):
    def work(rank):
        import torch  # noqa: F401

        dist = gloo(rank)
        time.sleep(100) if rank == 1 else dist.barrier()

    master = lab.master("--http-port", 0)
    variables = {**GLOO, "MESHKIT_TOKEN": None, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = lab.ranks(work, 3, master=master, **variables)
    until(lambda: "barrier" in "".join(warnings(*ranks)))
    page, metrics = Elements(fetch(master.page)), fetch(master.page + "metrics")
    assert [each["class"] for _, each in page.found if "title" in each] == ["waiting", "awaited", "waiting"]
    assert re.search(r"2 of 3 ranks waited .* for rank 1:.*rank 1\S+ in work.*ranks 0, 2torch/", page.text, re.S)
    assert 'meshkit_jobs{stage="watched"} 1.0' in metrics and 'meshkit_ranks{state="waiting"} 2.0' in metrics
    assert float(re.search(r"^meshkit_longest_wait_seconds (.*)", metrics, re.M)[1]) > WARNING / 2


@pytest.mark.heavy
def test_each_of_torchruns_restarts_is_watched_afresh(lab):
    script = """
        import os, time, torch.distributed as dist
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
        dist.init_process_group("gloo", f"file://{__file__}.{attempt}", rank=rank, world_size=size)
        if rank == 3 and attempt == "0":
            raise ValueError("once")
        time.sleep(100) if rank == 1 else dist.barrier()
    """
    launcher = [
        BIN / "torchrun",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        4,
        "--max-restarts",
        1,
    ]
    job = lab.start([*launcher, "-m", "meshkit", "watch", lab.script(script)], **GLOO)
    until(lambda: re.search(r"meshkit: 3 of 4 ranks waited .* for rank 1:", job.stderr))
    assert "first failure" not in status(lab)
    assert [report["first_cause"]["ranks"] for report in lab.reports()] == [[3]]


@pytest.mark.heavy
def test_under_torchs_spawn_beside_meshkits_own_calls_and_a_second_process_group(lab):
    script = """
        import time, torch, torch.distributed as dist, meshkit
        meshkit.watch()

        def main(rank):
            for store in ("first", "second"):
                dist.init_process_group("gloo", f"file://{__file__}.{store}", rank=rank, world_size=2)
                if store == "first":
                    assert meshkit.all_gather(rank) == [0, 1]
                    [dist.barrier() for _ in range(5)]
                    time.sleep(2)
                    dist.destroy_process_group()
            list(torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork"))
            time.sleep(100) if rank else dist.barrier()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
    """
    job = lab.start([sys.executable, lab.script(script)], **GLOO)
    until(lambda: warnings(job) or not job.running)
    assert re.search(r"1 of 2 ranks .* barrier \(call 1 of the default group\) .* for rank 1:\n.* in main", job.stderr)


def test_the_command_runs_a_script_as_python_would(lab):
    script = """
        import atexit, json, pickle, signal, sys
        class Own: pass
        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))) is Own))
        handlers = [str(signal.getsignal(number)) for number in range(1, 32)]
        loaded = {"torch", "numpy"} & sys.modules.keys()
        print(json.dumps([__name__, __file__, sys.argv, sys.path[0], handlers, list(loaded)]))
        sys.exit(3)
    """
    lab.script(script, "train.py")
    for how in (["train.py"], ["-m", "train"]):
        plain, watched = (
            lab.start([*run, *how, "--json", "-m"]) for run in ([sys.executable], [BIN / "meshkit", "watch"])
        )
        assert (watched.wait(), watched.stdout, watched.stderr) == (plain.wait(), plain.stdout, "")
        assert (plain.wait(), json.loads(plain.stdout.splitlines()[0])[0]) == (3, "__main__")
    absent = lab.start([BIN / "meshkit", "watch", "absent.py"])
    assert (absent.wait(), "there is no file 'absent.py'" in absent.stderr) == (1, True)


def test_a_bad_setting_draws_a_warning_and_no_exception(lab):
    process = lab.call(lambda: meshkit.watch(), MESHKIT_STALL_WARNING="soon")
    assert (process.value(), "not watched: ConfigError: MESHKIT_STALL_WARNING='soon'" in process.stderr) == (None, True)


@pytest.mark.gpu
def test_a_hang_in_real_nccl(lab, flags):
    def load_batch():
        flags.wait("go on")

    def work(rank):
        import torch.distributed as dist

        torch = gpus.attach()
        meshkit.watch()
        dist.init_process_group("nccl")
        x = torch.ones(4, device="cuda")
        dist.all_reduce(x)
        torch.cuda.synchronize()
        flags.set(f"ready-{rank}")
        if rank == 1:
            load_batch()
        for _ in range(3):  # Python runs ahead, and the first of these is the one to name
            dist.all_reduce(x)
        total = x.sum().item()
        dist.destroy_process_group()
        return total

    ranks = lab.ranks(work, 2, MESHKIT_STALL_WARNING=10)
    began = flags.wait("ready-0", "ready-1")
    (warning,) = until(lambda: warnings(*ranks))
    assert time.monotonic() - began < 10 + 3
    assert re.match(
        r"meshkit: 1 of 2 .* all_reduce \(call 2 of the default group\) .* rank 1:\n.* in load_batch", warning
    )
    flags.set("go on")
    assert [rank.value() for rank in ranks] == [4 * 2**4] * 2


@pytest.mark.gpu
def test_ddps_constructor_and_a_batch_of_messages_in_real_nccl(lab, flags):
    def load(what):
        flags.wait(f"go on with {what}")

    def work(rank):
        import torch.distributed as dist

        torch = gpus.attach()
        meshkit.watch()
        dist.init_process_group("nccl")  # without a device, so that the constructor makes the communicator
        out, room = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")

        def trade():
            batch = [dist.P2POp(dist.isend, out, 1 - rank), dist.P2POp(dist.irecv, room, 1 - rank)]
            for pending in dist.batch_isend_irecv(batch):
                pending.wait()
            return room.sum().item()

        rank == 1 and load("the model")
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).cuda())
        trade()
        time.sleep(8)  # a batch that has completed must not pass for a hang
        flags.set(f"healthy-{rank}")
        rank == 1 and load("the batch")
        total = trade()
        dist.destroy_process_group()
        return total

    ranks = lab.ranks(work, 2, MESHKIT_STALL_WARNING=5)
    until(lambda: re.search(r"waited .* rank 1:\n  rank 1 .* in load", "".join(warnings(*ranks))))
    flags.set("go on with the model")
    flags.wait("healthy-0", "healthy-1")
    assert "batch_isend_irecv" not in "".join(warnings(*ranks))
    until(lambda: re.search(r"in batch_isend_irecv .* for rank 1:\n  rank 1 .* in load", "".join(warnings(*ranks))))
    flags.set("go on with the batch")
    assert [rank.value() for rank in ranks] == [4, 4]
