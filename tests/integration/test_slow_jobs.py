"""Real jobs with injected delays: who is named, where, at what cost, and where that is shown."""

import ctypes
import itertools
import json
import os
import re
import shutil
import sys
import time

import numpy as np
import pytest

import meshkit

import gpus
from .test_service import MARKUP, Elements, browse, fetch
from .test_watching_launches import JOBS
from .test_watching_waits import python_with
from environments import environment
from harness import free_port, heavy, until

STATUS = [sys.executable, "-m", "meshkit", "status", "--json", "--master"]


def for_torch():
    return {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}


def spin(seconds):
    """As pure Python does, without letting go of the GIL."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def keep_the_gil(seconds):
    """To the process's other threads this is `spin`. But it needs no core, so other load delays it far less."""
    nap, end = ctypes.PyDLL(None).usleep, time.perf_counter() + seconds
    while time.perf_counter() < end:
        nap(1000)


def communication(kind):
    """Returns a function that ends a step, and says whether any rank was told to stop."""
    if kind == "verbs":
        return meshkit.all_reduce
    if kind == "async verbs":

        def end_step(stop):
            meshkit.all_reduce_(total := np.array([float(stop)]), async_op=True).result()
            return total[0]

        return end_step
    return torchs_communication(kind)


def torchs_communication(kind):
    import torch
    import torch.distributed as dist

    if "backend" in kind:
        import meshkit.compat.torch
    else:
        import meshkit

        meshkit.watch()
    device = "cuda" if "nccl" in kind and gpus.attach() else "cpu"
    dist.init_process_group("meshkit" if "backend" in kind else "nccl" if "nccl" in kind else "gloo")
    if "ddp" in kind:
        layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))).to(device)
        model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.02)

    def end_step(stop):
        total = torch.tensor([float(stop)], device=device)
        if "ddp" in kind:
            model.zero_grad()
            (model(torch.ones(64, device=device)).sum() * total).backward()
            return layers[-1].bias.grad[0].item()
        work = dist.all_reduce(total, async_op="async" in kind)
        work and work.wait()
        return total.item()

    return end_step


def start_job(lab, kind, size, delay, step=0.1, work=time.sleep, **options):
    """`delay(rank, number)` is a step's extra time. Each rank returns when its steps began, and their true delays."""
    flags = lab.flags

    def load_batch(seconds):
        work(seconds)

    def forward():
        work(0.8 * step)

    def train(rank):
        end_step, steps = communication(kind), []
        for number in itertools.count():
            began, extra = time.monotonic(), delay(rank, number)
            load_batch(0.2 * step + extra)
            forward()
            steps.append((began, extra))
            if end_step(flags.is_set("stop")):
                return steps
            if number == 2:
                flags.set("running")

    ranks = lab.ranks(train, size, **for_torch(), **options)
    flags.wait("running")
    return ranks


def waiting(lab, master):
    jobs = json.loads(lab.start([*STATUS, master.address]).succeed())["jobs"]
    (job,) = jobs or [{"conclusions": []}]
    print(*job["conclusions"])
    return job.get("waiting", {"seconds": 0, "straggler": None})


def until_seen(lab, master, condition, pause=1.0):
    def look():
        time.sleep(pause)  # each look takes the processor from the job
        return condition(seen := waiting(lab, master)) and seen

    return until(look, deadline=100)


def share_lost(ranks, flags, seconds):
    """Ends the job. Returns the share of that last time which has gone to the injected delays."""
    flags.set("stop")
    steps = np.array([rank.value() for rank in ranks])
    began, extra = steps[0, :, 0], steps[:, :, 1].max(axis=0)
    recent = began[:-1] > began[-1] - seconds
    return extra[:-1][recent].sum() / (seconds if recent.all() else np.diff(began)[recent].sum())


KINDS = ["verbs", *heavy("async verbs", "watched", "watched async", "watched ddp", "backend", "backend ddp")]


@pytest.mark.parametrize("kind", KINDS)
def test_a_slow_rank_is_named_with_its_function_and_its_cost(lab, flags, kind):
    master = lab.master()
    ranks = start_job(lab, kind, 3, lambda rank, number: 0.06 * (rank == 1), master=master)
    seen = until_seen(lab, master, lambda seen: seen["seconds"] > (3 if kind == "verbs" else 12))
    assert (seen["straggler"]["rank"], seen["straggler"]["place"].endswith(" in load_batch")) == (1, True)
    assert seen["straggler"]["cost"] == pytest.approx(share_lost(ranks, flags, seen["seconds"]), rel=0.2)
    assert [rank.stderr for rank in ranks if "meshkit" in rank.stderr] == []


@pytest.mark.heavy
@pytest.mark.timeout(200)
@pytest.mark.parametrize(
    ("kind", "step", "work"),
    [
        ("verbs", 0.1, time.sleep),
        ("verbs", 0.1, keep_the_gil),
        ("watched ddp", 0.2, time.sleep),
        ("watched", 0.1, keep_the_gil),
    ],
)
def test_a_rank_that_becomes_a_tenth_slower_is_named_within_a_minute(lab, flags, kind, step, work):
    master, size = lab.master(), 2 if work is keep_the_gil else 4
    onset = round(20 / step)

    def delay(rank, number):
        if number == onset:
            flags.set("onset")
        return step / 10 * (rank == 1 and number >= onset)

    ranks = start_job(lab, kind, size, delay, step, work, master=master)
    time.sleep(flags.wait("onset") + 58 - time.monotonic())
    seen = waiting(lab, master)
    assert (seen["straggler"]["rank"], seen["straggler"]["place"].split()[-1]) == (
        1,
        work.__name__.replace("sleep", "load_batch"),
    )
    assert seen["straggler"]["cost"] == pytest.approx(share_lost(ranks, flags, 58), rel=0.2)


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["verbs", "watched ddp"])
def test_a_delay_that_rotates_is_no_one_ranks(lab, flags, kind):
    master = lab.master()
    ranks = start_job(lab, kind, 4, lambda rank, number: 0.05 * (rank == number % 4), master=master)
    seen = until_seen(lab, master, lambda seen: seen["seconds"] > 20, pause=5)
    assert (seen["straggler"], seen["share"] > share_lost(ranks, flags, 20) / 2) == (None, True)


def quick_master(lab, *flags):
    """It warns after 20 s in place of five minutes."""
    program = (
        "import sys; from meshkit.watching.analysis import stragglers as s; s.WARNING_WINDOW, s._WARNING_PART = 20, 1;"
        "from meshkit.cli.master import main; sys.exit(main())"
    )
    master = lab.start([sys.executable, "-c", program, "--port", 0, *flags])
    master.address = until(lambda: master.stdout.endswith("\n") and master.stdout).split()[2]
    return master


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["verbs", "watched"])
def test_one_warning_is_printed_for_the_whole_job(lab, flags, kind):
    master = quick_master(lab)
    ranks = start_job(lab, kind, 3, lambda rank, number: 0.04 * (rank == 2), master=master)
    until(lambda: "meshkit" in ranks[0].stderr)
    time.sleep(8)
    share_lost(ranks, flags, 1)
    (warning,) = [line for rank in ranks for line in rank.stderr.splitlines() if "meshkit" in line]
    assert re.fullmatch(r"meshkit: waiting cost [23]\d% of the last 20 s; rank 2 .* in load_batch", warning)
    assert warning.removeprefix("meshkit: ") in master.stderr


@pytest.mark.heavy
@pytest.mark.parametrize(("seed", "kind"), [*enumerate(["verbs", "watched ddp", "backend ddp", "watched async"])])
def test_uneven_work_and_checkpoints_draw_no_warning(lab, flags, seed, kind):
    def delay(rank, number):
        return np.random.default_rng([seed, rank, number]).uniform(0, 0.06) + 1.5 * (rank == 0 and number % 50 == 49)

    master = quick_master(lab)
    ranks = start_job(lab, kind, 4, delay, master=master)
    until_seen(lab, master, lambda seen: seen["seconds"] > 32, pause=5)
    share_lost(ranks, flags, 1)
    assert [rank.stderr for rank in ranks if "meshkit" in rank.stderr] == []


def test_the_metrics_have_the_job_as_a_label(lab, flags):
    from prometheus_client.parser import text_string_to_metric_families

    def series():
        families = text_string_to_metric_families(fetch(master.page + "metrics"))
        return {s.name: s for family in families for s in family.samples if "job" in s.labels}

    master = lab.master("--http-port", 0)
    ranks = start_job(lab, "verbs", 2, lambda rank, number: 0.1 * rank, master=master, MESHKIT_JOB=MARKUP)
    until_seen(lab, master, lambda seen: seen["straggler"])
    share, cost = (series()[f"meshkit_{name}_ratio"] for name in ("waiting", "straggler_cost"))
    assert cost.labels == {**share.labels, "job": ascii(MARKUP)[1:-1], "rank": "1", "host": os.uname().nodename}
    assert [share.value, cost.value] == pytest.approx([0.5, 0.5], rel=0.2)
    share_lost(ranks, flags, 1)
    until(lambda: not series())


@pytest.mark.heavy
def test_the_page_draws_each_ranks_lateness_over_time(lab, flags):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on the PATH")
    master = lab.master("--http-port", 0)
    start_job(lab, "verbs", 3, lambda rank, number: 0.1 * (rank == 1 and number > 120), master=master)
    until_seen(
        lab,
        master,
        lambda seen: seen["straggler"] and seen["seconds"] > 11 < time.monotonic() - flags.wait("running") - 13,
    )
    rows = {}
    for tag, attributes in Elements(browse(lab, master)).found:
        if tag == "g":
            row = rows[int(attributes["data-rank"])] = []
        elif "fill-opacity" in attributes:
            row.append(float(attributes["fill-opacity"]))
    assert (max(rows[0] + rows[2]) < 0.3, rows[1][0] < 0.3, rows[1][-1]) == (True, True, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["watched nccl", "watched nccl ddp"])
def test_a_straggler_in_real_nccl(lab, flags, kind):
    """NCCL's counters move only ten times a second, so the steps are long."""
    master = lab.start([sys.executable, "-c", "from meshkit.cli.master import main; main()", "--port", 0])
    master.address = until(lambda: master.stdout.endswith("\n") and master.stdout).split()[2]
    ranks = start_job(lab, kind, 2, lambda rank, number: 0.3 * rank, step=0.5, master=master)
    seen = until_seen(lab, master, lambda seen: seen["seconds"] > 15)
    assert (seen["straggler"]["rank"], seen["straggler"]["place"].endswith(" in load_batch")) == (1, True)
    assert seen["straggler"]["cost"] == pytest.approx(share_lost(ranks, flags, seen["seconds"]), rel=0.2)


SLOW_DATA = """
    import os, sys, time
    import torch

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            rank = os.environ.get("LOCAL_RANK", "0")
            open(f"loading-{rank}", "w").close()
            time.sleep(0.12 + 0.08 * (rank == "1"))  # long beside the trainer's own work, even on a loaded machine
            return {"x": torch.ones(4)}

    data = Data
"""


@pytest.mark.heavy
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", JOBS)
def test_a_trainer_whose_loader_is_slow(lab, name, workers):
    python = environment("trainers", "torch==2.13.0", "lightning", "transformers", "accelerate") / "python"
    (text, command), master = JOBS[name], lab.master()
    lab.script(SLOW_DATA + text.replace("num_workers=1", f"num_workers={workers}"))
    variables = {
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": 1,
        "MESHKIT_MASTER": master.address,
        "MESHKIT_JOB": "job",
    }
    lab.start([python, *command.replace("PORT", str(free_port())).split()], **variables)
    until(lambda: len(list(lab.directory.glob("loading-*"))) == 2, "both loaders to start", deadline=600)
    time.sleep(60 if workers else 15)  # the workers' start must have left the account's minute
    until_seen(lab, master, lambda seen: seen["seconds"] > 15, pause=3)
    straggler = waiting(lab, master)["straggler"]
    inside = "" if "spawn" in name else "inside "  # a spawned rank's stack has no line of the script's
    place = f"{inside}torch/utils/data/dataloader.py" if workers else "in __getitem__"
    assert (straggler["rank"], place in straggler["place"]) == (1, True), straggler
    # A worker has rank 0's batch ready, so that rank waits for nearly all of each step, and not for 80 ms of 200.
    assert straggler["cost"] == pytest.approx(1 if workers else 0.4, rel=0.2)


@pytest.mark.heavy
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("release", ["2.6", "2.10", "newest"])
def test_other_releases_of_torch(lab, release):
    script = """
        import time, torch
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        while True:
            time.sleep(0.1 + 0.1 * torch.distributed.get_rank())
            model(torch.ones(4)).sum().backward()
    """
    master = lab.master()
    watch = [python_with(release), "-m", "meshkit", "watch", lab.script(script)]
    variables = {**for_torch(), "MESHKIT_MASTER": master.address, "MESHKIT_JOB": "job", "WORLD_SIZE": 2}
    for rank in range(2):
        lab.start(watch, RANK=rank, **variables)
    straggler = until_seen(lab, master, lambda seen: seen["seconds"] > 8, pause=3)["straggler"]
    assert straggler == {"rank": 1, "cost": pytest.approx(0.5, rel=0.2), "place": "script.py:6 in <module>"}
    trace = lab.start([sys.executable, "-m", "meshkit", "trace", "--seconds", 2, "--master", master.address])
    trace.succeed()
    if release == "2.6":
        assert "flight recorder for gloo cannot be read (this release has none)" in trace.stderr
    else:
        events = json.loads((lab.directory / "meshkit-trace.json").read_text())["traceEvents"]
        lengths = [[e["dur"] / 1e6 for e in events if e["ph"] == "X" and e["pid"] == rank] for rank in range(2)]
        assert -np.diff(list(map(np.median, lengths))) == pytest.approx([0.1], rel=0.1)
