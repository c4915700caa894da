"""meshkit.watch() names the late rank in every usual wait, with the real recorder of several releases of torch."""

import re
import shutil
import sys

import pytest

import meshkit

from .test_watching import GLOO, WARNING, warnings
from environments import environment, with_torch
from harness import free_port, until

# In each part rank 2 is late, until the test lets it go on.
SCRIPT = """
    import os, pathlib, sys, time
    import torch
    import torch.distributed as dist
    import torch.distributed._functional_collectives as functional
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank, x = int(os.environ["RANK"]), torch.ones(4)

    def meet(name):
        pathlib.Path(f"{name}-{rank}").touch()
        while not all(os.path.exists(f"{name}-{other}") for other in range(3)):
            time.sleep(0.01)

    def be_late(part):
        while rank == 2 and not os.path.exists(part):
            time.sleep(0.01)

    def healthy():
        if rank < 2:  # torch 2.16 notes this one as pending for ever
            unheeded = dist.isend(x, 1) if rank == 0 else dist.recv(torch.ones(4), 0)
        until = time.monotonic() + WARNING + 1
        while True:  # always at the same line, but never in the same call
            stop = torch.tensor(float(time.monotonic() > until))
            time.sleep(0.05 * (rank == 2))
            dist.all_reduce(stop)
            if stop:
                break
        time.sleep(WARNING + 1)

    def constructor():
        be_late("constructor")
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))  # constructor

    def backward():
        loss = model(x).sum()
        be_late("backward")
        loss.backward()  # backward

    def collective():
        be_late("collective")
        dist.all_reduce(x, async_op=True).wait()  # collective

    def funcol():
        be_late("funcol")
        functional.all_reduce(x, "sum", dist.group.WORLD) + 1  # funcol

    def chain():
        be_late("chain")
        if rank < 2:
            dist.irecv(x, rank + 1).wait()  # chain
        if rank > 0:
            dist.isend(x, rank - 1).wait()

    def batch():
        be_late("batch")
        peers = [peer for peer in (rank - 1, rank + 1) if 0 <= peer < 3]
        calls = [dist.P2POp(verb, torch.ones(4), peer) for peer in peers for verb in (dist.isend, dist.irecv)]
        for work in dist.batch_isend_irecv(calls):
            work.wait()  # batch

    def subgroup():
        be_late("subgroup")
        if rank:
            dist.isend(x, 2, group=pair).wait() if rank == 1 else dist.recv(x, group=pair)  # subgroup

    def pipeline():
        be_late("pipeline")
        step()

    def step():
        schedule.step(*[torch.ones(6, 4)] * (rank == 0), target=torch.ones(6, 4))  # pipeline

    def making():
        be_late("making")
        dist.new_group([0, 1, 2])  # making

    meet("imported")
    dist.init_process_group("gloo")
    pair = dist.new_group([1, 2])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    stage = PipelineStage(torch.nn.Linear(4, 4), rank, 3, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 3, loss_fn=torch.nn.functional.mse_loss)
    step()
    pathlib.Path("release").write_text(torch.__version__)
    for part in sys.argv[1:]:
        meet(f"before {part}")
        globals()[part]()
    meet("done")
    dist.destroy_process_group()
""".replace("WARNING", str(WARNING))

ALL = r"(2 of 3 ranks|ranks 0, 1) waited .* in "
PARTS = {
    "constructor": ALL + r"(all_gather \(call|DistributedDataParallel's constructor)",
    "backward": ALL + r"(all_reduce \(call|backward)",
    "collective": ALL + r"(all_reduce \(call|wait)",
    "funcol": ALL + r"(all_reduce \(call|wait_tensor)",
    "chain": "rank 1 waited .* in recv",
    "batch": "rank 1 waited .* in send",
    "subgroup": "rank 1 waited .* in send",
    "pipeline": "rank 1 waited .* in (send|recv)",
    "making": "ranks 0, 1 waited .* in new_group",
}


def python_with(release):
    if release == "installed":
        return sys.executable
    if release == "newest":
        return environment("torch-newest", "torch") / "python"
    if not shutil.which("micromamba"):
        pytest.skip("older releases of torch are installed with micromamba")
    return with_torch(release) / "python"


def hangs(ranks):
    return [text for text in warnings(*ranks) if " waited " in text]


@pytest.mark.heavy
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("release", ["2.6", "2.10", "installed", "newest"])
def test_every_usual_wait_leads_to_the_late_rank(lab, release):
    command = [python_with(release), "-m", "meshkit", "watch", lab.script(SCRIPT, "train.py"), "healthy", *PARTS]
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 3}
    ranks = [lab.start(command, RANK=rank, **place, **GLOO) for rank in range(3)]
    until(lambda: (lab.directory / "before healthy-0").exists() or not ranks[0].running, deadline=120)
    seen = hangs(ranks)  # a busy machine may be slow to set up
    for part, heading in PARTS.items():
        until(lambda: len(hangs(ranks)) > len(seen) or not ranks[0].running, f"a warning in {part}")  # noqa: B023
        new = [text for text in hangs(ranks) if text not in seen]
        assert len(new) == 1, [rank.stderr for rank in ranks]
        line = next(number for number, text in enumerate(SCRIPT.split("\n"), 1) if text.endswith(f"# {part}"))
        late = rf"rank 2:\n  rank 2 .*: at train.py:\d+ in be_late, called from train.py:\d+ in {part}"
        assert re.match(rf"meshkit: {heading}.* at train.py:{line} (for|without) {late}", new[0])
        seen += new
        (lab.directory / part).touch()
    assert [rank.wait() for rank in ranks] == [0] * 3 and lab.reports() == []
    has_recorder = tuple(map(int, (lab.directory / "release").read_text().split(".")[:2])) >= (2, 8)
    assert ("(call " in "".join(seen)) == has_recorder
    notices = [text for text in warnings(*ranks) if text not in seen]
    assert ["flight recorder for gloo (this release has none)" in text for text in notices] == [True][has_recorder:]


@pytest.mark.heavy
@pytest.mark.timeout(1200)
def test_it_says_so_if_it_comes_too_late_to_turn_the_recorder_on(lab):
    script = """
        import time, torch.distributed as dist, meshkit
        dist.init_process_group("gloo")
        meshkit.watch()
        dist.barrier(), dist.barrier()
        time.sleep(100) if dist.get_rank() else dist.barrier()
    """
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    ranks = [lab.start([python_with("2.10"), lab.script(script)], RANK=rank, **place, **GLOO) for rank in range(2)]
    until(lambda: hangs(ranks))
    notice, hang = warnings(*ranks)
    assert "if watch() comes after init_process_group" in notice
    assert re.match(r"meshkit: rank 0 waited .* in barrier at script.py:6 without rank 1:", hang)


@pytest.mark.heavy
def test_what_is_wrapped_works_as_before_in_subclasses_and_under_compile_and_keeps_nothing_alive(lab):
    def work(rank):
        import datetime
        import weakref

        import torch
        import torch.distributed as dist

        meshkit.watch()
        dist.init_process_group("gloo")

        class Own(dist.Work):
            def wait(self, timeout=None):
                return "own"

        def trade(x):
            room = torch.empty_like(x)
            for pending in [dist.isend(x * 2, 1 - rank), dist.irecv(room, 1 - rank)]:
                pending.wait(timeout=datetime.timedelta(seconds=60))
            dist.all_reduce(room, async_op=True).wait()
            return room + 1

        assert Own().wait() == "own"
        assert torch.compile(trade, backend="eager")(torch.full([2], rank + 1.0)).tolist() == [7, 7]
        pair, x = dist.new_group([0, 1]), torch.ones(1)
        dist.send(x, 1, group=pair) if rank == 0 else dist.recv(x, group=pair)
        dist.barrier()
        dist.destroy_process_group(pair)
        gone = [weakref.ref(pair), weakref.ref(x)]
        del pair, x
        until(lambda: not any(each() is not None for each in gone), "the group and the tensor to be freed")

    ranks = lab.ranks(work, 2, **{**GLOO, "MESHKIT_STALL_WARNING": 60})
    assert [(rank.value(), rank.stderr) for rank in ranks] == [(None, "")] * 2


@pytest.mark.heavy
def test_on_meshkits_own_backend_a_hang_is_told_once_and_no_recorder_is_missed(lab):
    def work(rank):
        import time

        import torch.distributed as dist

        import meshkit.compat.torch

        meshkit.watch()
        dist.init_process_group("meshkit")
        dist.barrier(), dist.barrier()
        time.sleep(WARNING + 1.5 if rank else 0)
        dist.barrier()

    ranks = lab.ranks(work, 2, **GLOO)
    assert [rank.value() for rank in ranks] == [None] * 2
    assert [" in barrier" in text for text in warnings(*ranks) if "init_process_group" not in text] == [True]
