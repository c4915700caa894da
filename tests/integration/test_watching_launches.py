"""meshkit.watch() covers the ranks that a script or a trainer starts, and says what a library is doing."""

import json
import re
import sys
from pathlib import Path

import pytest

import meshkit

from .test_access import on_two_hosts
from .test_watching import GLOO, warnings
from environments import environment
from harness import QUICK_IMPORTS, free_port, heavy, until

# Rank 1 is late, or raises. Its first argument says how it starts its ranks.
LAUNCHING = """
    import os, subprocess, sys, time
    # top
    import torch, torch.distributed as dist

    def be_late():
        while sys.argv[2] == "raises" and not os.path.exists("go on"):
            time.sleep(0.01)
        1 / 0 if sys.argv[2] == "raises" else time.sleep(100)

    def main(rank, **how):
        dist.init_process_group("gloo", rank=rank, world_size=2, **how)
        be_late() if rank else dist.barrier()

    def by_file(rank):
        main(rank, init_method=f"file://{os.path.abspath('store')}")

    if __name__ == "__main__":
        how = sys.argv[1]
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=os.environ["FREE_PORT"])
        if "RANK" in os.environ:
            main(int(os.environ["RANK"]))
        elif how == "itself":
            subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "RANK": "1", "WORLD_SIZE": "2"})
            main(0)
        elif how == "os.fork":
            main(int(os.fork() == 0))
        elif how == "file":
            torch.multiprocessing.spawn(by_file, nprocs=2)
        else:
            torch.multiprocessing.start_processes(main, nprocs=2, start_method=how)
"""
WATCH = ["-m", "meshkit", "watch"]


def warning(job, pattern, deadline=60):
    """A busy machine may draw others before it, as the ranks start."""
    found = until(lambda: re.search(pattern, "".join(warnings(job))) or not job.running, pattern, deadline)
    assert found is not True and "not been heard from" not in warnings(job)[-1], job.stderr


def launch(lab, how, fault, by_command=True):
    script = lab.script(LAUNCHING if by_command else LAUNCHING.replace("# top", "import meshkit; meshkit.watch()"))
    return lab.start([sys.executable, *WATCH * by_command, script, how, fault], **GLOO, FREE_PORT=free_port())


@pytest.mark.parametrize(
    ("how", "by_command"),
    [
        ("fork", True),
        *heavy(*((how, True) for how in ("spawn", "forkserver", "file", "itself", "os.fork"))),
        *heavy(("spawn", False), ("itself", False)),
    ],
)
def test_the_ranks_that_a_script_starts_are_watched(lab, how, by_command):
    job = launch(lab, how, "hangs", by_command)
    warning(job, r"1 of 2 ranks waited .* in barrier .* for rank 1:\n  rank 1 .* in be_late")


@pytest.mark.heavy
@pytest.mark.parametrize("how", ["spawn", "fork"])
def test_the_exception_of_such_a_rank_is_reported(lab, how):
    job = launch(lab, how, "raises")
    warning(job, "in be_late")
    (lab.directory / "go on").touch()
    assert job.wait() == 1
    until(lambda: not lab.living())
    (report,) = lab.reports()
    assert re.match(r"rank 1 .* raised ZeroDivisionError", report["first_cause"]["text"])


def test_a_child_that_is_no_rank_notices_nothing_and_keeps_its_own_sitecustomize(lab):
    child = "import json, sys; print(json.dumps([sys.path, sorted(sys.modules), getattr(sys, 'customised', 0)]))"
    script = lab.script(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])")
    (lab.directory / "own").mkdir()
    (lab.directory / "own/sitecustomize.py").write_text("import sys; sys.customised = 1")
    usual = ":".join(folder for folder in lab.environment["PYTHONPATH"].split(":") if folder != str(QUICK_IMPORTS))
    for customised, path in enumerate([usual, f"{usual}:own"]):
        plain, watched = (lab.start([sys.executable, *run, script], PYTHONPATH=path) for run in ([], WATCH))
        assert (watched.succeed(), watched.stderr) == (plain.succeed(), "")
        assert json.loads(watched.stdout)[2] == customised


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("other.py", ""),
        ("meshkit/README.md", ""),
        ("meshkit/__init__.py", "meshkit: this process is not watched: ImportError('broken')\n"),
    ],
)
def test_a_child_that_cannot_be_watched_says_so_unless_it_has_no_meshkit(lab, file, words):
    (lab.directory / "torch.py").touch()
    (lab.directory / file).parent.mkdir(exist_ok=True)
    (lab.directory / file).write_text("raise ImportError('broken')")
    startup = Path(meshkit.__file__).parent / "watching/torch/startup"
    code = "import contextlib\nwith contextlib.suppress(ImportError): import sitecustomize\nimport torch"
    child = lab.start([sys.executable, "-S", "-c", code], PYTHONPATH=startup)
    assert (child.wait(), child.stderr) == (0, words)


def test_torchrun_in_the_scripts_place_is_answered_with_the_right_order(lab):
    command = lab.start([sys.executable, *WATCH, "torchrun", "--nproc-per-node", "2", "train.py"])
    hint = "meshkit watch: torchrun comes first: torchrun ... -m meshkit watch train.py\n"
    assert (command.wait(), command.stderr) == (1, hint)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("places", "by_arguments", "words"),
    [
        *(
            ([(0, 2), (2, 4), (3, 4)], by_arguments, r"world size\..*\n  rank 0 .* size 2\n  ranks 2, 3 .* size 4\n$")
            for by_arguments in (False, True)
        ),
        ([(0, 2), (1, 2), (2, 3)], False, r"world size\..*\n  ranks 0, 1 .* size 2\n  rank 2 .* size 3\n$"),
        ([(0, 3), (1, 3), (1, 3)], False, r"claim rank 1, and none claims rank 2.*\n  rank 1: .* and .*pid \d+\n$"),
    ],
)
def test_ranks_that_disagree_about_their_places_are_told_just_that(lab, places, by_arguments, words):
    script = """
        import sys, time, torch.distributed as dist
        dist.init_process_group("gloo", **dict(zip(["rank", "world_size"], map(int, sys.argv[1:]))))
        dist.barrier()
        time.sleep(100)
    """
    command = [sys.executable, *WATCH, lab.script(script)]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [
        lab.start([*command, rank, size], **meeting, **GLOO)
        if by_arguments
        else lab.start(command, RANK=rank, WORLD_SIZE=size, **meeting, **GLOO)
        for rank, size in places
    ]
    until(lambda: any(re.search(words, text) for text in warnings(*ranks)), words)


@pytest.mark.heavy
def test_a_rank_that_can_reach_no_master_before_its_group_exists_speaks_for_itself(lab):
    def work():
        import torch.distributed as dist

        meshkit.watch()
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{free_port()}", rank=0, world_size=2)

    rank = lab.call(work, **GLOO)
    warning(rank, r"rank 0 of 2 waited .* in init_process_group at .* cannot say who is missing: .* torch's store")


@pytest.mark.heavy
def test_watching_can_begin_while_the_script_hangs_in_torchs_store(lab):
    def work(rank):
        import time

        import torch.distributed as dist

        dist.init_process_group("gloo")
        meshkit.watch()
        time.sleep(100) if rank else dist.new_group([0, 1])

    warning(lab.ranks(work, 2, **GLOO)[0], r"rank 0 waited .* in new_group .* without rank 1:\n  rank 1 .* in work")


@pytest.mark.heavy
def test_hosts_that_share_no_home_need_no_setting_without_torchrun_either(lab, network):
    def work(rank):
        import time

        import torch.distributed as dist

        meshkit.watch()
        dist.init_process_group("gloo")
        time.sleep(100) if rank else dist.barrier()

    common = {"WORLD_SIZE": 2, "GLOO_SOCKET_IFNAME": "eth0", "MESHKIT_STALL_WARNING": 2}
    _, (first, second) = on_two_hosts(lab, network, work, lambda rank: {"RANK": rank, **common})
    warning(first, r"in barrier .* for rank 1:\n  rank 1 .* in work")
    assert "not watched" not in second.stderr


DATA = """
    import os, sys, time
    import torch

    class Data(torch.utils.data.Dataset):
        def __init__(self, is_late):
            self.is_late = is_late

        def __len__(self):
            return 64

        def __getitem__(self, index):
            if self.is_late and index >= 16:
                time.sleep(200)
            return {"x": torch.ones(4)}

    def data():
        return Data(os.environ.get("LOCAL_RANK") == "1")
"""
STUCK = r"for rank 1:\n  rank 1 .*, waiting for a DataLoader, whose worker \d .* is at script.py:14 in __getitem__"


@pytest.mark.heavy
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_dataloaders_stuck_worker_is_found_and_its_idle_one_is_left_out(lab, method):
    main = f"""
    if __name__ == "__main__":
        torch.distributed.init_process_group("gloo")
        list(torch.utils.data.DataLoader(data(), sampler=[0, 16], num_workers=2, multiprocessing_context={method!r}))
        torch.distributed.barrier()
    """
    job = lab.start([sys.executable, "-m", "meshkit", "run", "-n", 2, *WATCH, lab.script(DATA + main)], **GLOO)
    warning(job, STUCK.replace(r"\d", "1") + r"\n")


LIGHTNING = """
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, index):
            return self.layer(batch["x"]).mean()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(data(), 2, num_workers=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    if __name__ == "__main__":
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        lightning.Trainer(accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=1, **quiet).fit(Net())
"""
TRAINER = """
    import transformers

    class Net(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).mean()}

    settings = dict(use_cpu=True, ddp_backend="gloo", dataloader_num_workers=1, disable_tqdm=True, report_to=[])
    transformers.Trainer(Net(4, 1), transformers.TrainingArguments("out", **settings), train_dataset=data()).train()
"""
ACCELERATE = """
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    model, loader = accelerator.prepare(torch.nn.Linear(4, 1), torch.utils.data.DataLoader(data(), 2, num_workers=1))
    for batch in loader:
        accelerator.backward(model(batch["x"]).mean())
"""
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --master-port PORT"
LAUNCH = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port PORT"
JOBS = {
    "lightning": (LIGHTNING, "-m meshkit watch script.py ddp"),
    "lightning's spawn": (LIGHTNING, "-m meshkit watch script.py ddp_spawn"),
    "transformers": (TRAINER, f"{TORCHRUN} -m meshkit watch script.py"),
    "accelerate": (ACCELERATE, f"-m meshkit watch {LAUNCH} script.py"),
}


@pytest.mark.heavy
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("name", JOBS)
def test_a_trainer_whose_loader_is_stuck(lab, name):
    python = environment("trainers", "torch==2.13.0", "lightning", "transformers", "accelerate") / "python"
    text, command = JOBS[name]
    lab.script(DATA + text)
    job = lab.start([python, *command.replace("PORT", str(free_port())).split()], **GLOO, HF_HUB_OFFLINE=1)
    warning(job, r"1 of 2 ranks waited .* in \w+ \(call .* " + STUCK, deadline=180)


@pytest.mark.heavy
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_and_other_children_that_live_for_a_moment_end_as_they_would_unwatched(lab, method):
    script = f"""
        import multiprocessing, os, subprocess, torch

        if __name__ == "__main__":
            torch.distributed.init_process_group("gloo")
            for _ in range(3):
                batches = iter(torch.utils.data.DataLoader([1, 2], num_workers=1, multiprocessing_context={method!r}))
                (worker,) = multiprocessing.active_children()
                assert len(list(batches)) == 2 and worker.exitcode == 0
            assert not any(subprocess.call(["true"], preexec_fn=os.setsid) for _ in range(100))
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()
    """
    command = [sys.executable, "-m", "meshkit", "run", "-n", 2, *WATCH, lab.script(script)]
    job = lab.start(command, **{**GLOO, "MESHKIT_STALL_WARNING": 60})
    assert (job.wait(100), job.stderr, lab.reports()) == (0, "", [])


@pytest.mark.heavy
def test_a_fork_while_the_watcher_starts_a_program_does_not_hold_it_up(lab):
    """As a DataLoader's worker may be, a child is forked whenever another thread has just made a pipe."""
    script = """
        import os, queue, threading, time
        import meshkit
        from meshkit.watching.torch import starting

        make_pipe, made, done = os.pipe, queue.SimpleQueue(), os.pipe()

        def pipe():
            ends = make_pipe()
            if threading.current_thread() is not threading.main_thread():
                made.put(None)
                time.sleep(0.05)
            return ends

        os.pipe = pipe
        meshkit.watch()
        import torch.distributed
        finder, deadline = starting._watchers[os.getpid()]._finder, time.monotonic() + 20
        while not (finder.client and finder.client.greeted.is_set()) and time.monotonic() < deadline:
            if not made.empty() and not made.get() and os.fork() == 0:
                os.close(done[1])
                os.read(done[0], 1)
                os._exit(0)
            time.sleep(0.01)
        print(time.monotonic() < deadline)
    """
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2, "RANK": 0}
    assert lab.start([sys.executable, lab.script(script)], **place).succeed() == "True\n"
