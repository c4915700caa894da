"""The real torch_xla on the CPU, where four ordinals are threads of one process, with libraries that call it."""

import sysconfig
import textwrap

import pytest

from environments import environment
from harness import free_port, until

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]

PREAMBLE = """
import os, sys, threading
import numpy as np, torch, torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
import meshkit, meshkit.compat.xla as compat

def steady_xlas_own_collectives(turn=threading.Lock(), together=threading.Barrier(4)):
    # On the CPU they meet only if every ordinal runs one and the same compiled program. So each gets a graph
    # to itself, and the ordinals take turns to launch it: all but the first find it in the cache.
    # XLA also aborts if one is 15 s late, so they start together, and do nothing else until all have launched.
    def steadied(collective):
        def call(*args, **kwargs):
            torch_xla.sync(wait=True)
            result = collective(*args, **kwargs)
            together.wait(240)
            with turn:
                torch_xla._XLAC._xla_step_marker(str(torch_xla.device()), [], wait=False)  # `sync` may block
            together.wait(240)
            torch_xla.sync()
            torch.ones(1, device=torch_xla.device()).add(1).cpu()  # waits for this ordinal's device
            return result
        return call

    for name in ("all_reduce", "reduce_scatter", "all_to_all", "collective_permute"):
        setattr(xm, name, steadied(getattr(xm, name)))

def report(*values):
    os.write(1, (" ".join(map(str, ["result", xr.global_ordinal(), *values])) + "\\n").encode())
"""


@pytest.fixture(scope="module")
def python():
    return environment("xla", "torch==2.9.0", "torch_xla==2.9.0", "accelerate", "lightning", "transformers") / "python"


@pytest.fixture
def start(lab, python):
    def start(text, *arguments, **variables):
        script = lab.script(PREAMBLE + textwrap.dedent(text))
        device = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": 4, "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}
        device["XLA_THREAD_POOL_SIZE"] = 8  # a collective takes a thread for each ordinal, however few the cores
        device["TPU_SKIP_MDS_QUERY"] = 1  # or torch_xla may ask a cloud's metadata server about TPUs
        return lab.start([python, script, *arguments], **{**device, **variables})

    return start


def results(process):
    """What each ordinal reported."""
    lines = sorted(
        line.split(maxsplit=2)[1:] for line in process.succeed(300).splitlines() if line.startswith("result")
    )
    assert [ordinal for ordinal, _ in lines] == list("0123"), process.stderr
    return [text for _, text in lines]


def test_numpy_values_fail_in_torch_xla_and_pass_after_install(lab, start):
    script = """
        def main(index):
            count = 400_000 * index if sys.argv[1] == "installed" else 1
            rows = xm.mesh_reduce("rows", np.full(count, index), np.concatenate)
            mean = xm.mesh_reduce("mean", np.float32(index), np.mean)
            pair = xm.rendezvous("pair", b"%d" % index, [index % 2, index % 2 + 2])
            report(rows.sum(), mean, b"".join(pair).decode(), meshkit.rank() == index, meshkit.all_reduce(1))

        if __name__ == "__main__":
            originals = (xm.mesh_reduce, xm.rendezvous)
            compat.install(), compat.install()
            if sys.argv[1] == "undone":
                compat.uninstall()
                assert (xm.mesh_reduce, xm.rendezvous) == originals
                steady_xlas_own_collectives()
            torch_xla.launch(main, start_method="fork" if sys.argv[1] == "undone" else "spawn")
    """
    undone = start(script, "undone")
    assert undone.wait(300) == 1 and "Weights only load failed" in undone.stderr
    assert results(start(script, "installed")) == ["5600000 1.5 02 True 4", "5600000 1.5 13 True 4"] * 2
    until(lambda: not lab.living(), "the master to exit")


def test_xla_tensors_are_accepted_and_the_graph_is_flushed(start):
    script = """
        def is_pending(tensor):
            return "aten::" in torch_xla._XLAC._get_xla_tensors_text([tensor])

        def main(index):
            own = torch.ones(2, device=torch_xla.device()) * index
            for call in (lambda: xm.rendezvous("flush"), lambda: xm.mesh_reduce("flush", 0, sum)):
                bystander = own.sin()
                assert is_pending(bystander)
                call()
                assert not is_pending(bystander)
            joined = xm.mesh_reduce("nested", {"x": [own]}, lambda all: torch.cat([one["x"][0] for one in all]))
            compat.save({"own": own}, "saved.pt")
            xm.rendezvous("saved")
            report(joined.device, joined.int().tolist(), torch.load("saved.pt")["own"].device)

        if __name__ == "__main__":
            compat.install()
            xmp.spawn(main, start_method="fork")
    """
    assert results(start(script)) == ["cpu [0, 0, 1, 1, 2, 2, 3, 3] cpu"] * 4


def test_the_adapter_has_torch_xlas_signatures_and_results(start):
    script = """
        import inspect

        def calls(m, own):
            groups = [[3, 0], [1, 2]]
            yield m.all_reduce("sum", own(), 0.5)
            yield m.all_reduce("max", own(), groups=groups)
            yield from m.all_reduce("mul", [own(), own() + 1], groups=groups)
            yield m.all_gather(own(), 1, groups)
            yield m.reduce_scatter("sum", own(), 0.5, 1, 2, groups, pin_layout=False)
            yield m.all_to_all(own(), 1, 0, 2, groups, pin_layout=False)
            yield m.collective_permute(own(), [[1, 0], [2, 1], [3, 3]])
            told = [own()]
            m.collective_broadcast(told, 3, groups)
            yield told[0]

        def main(index):
            def own():
                return (torch.arange(8.0).view(2, 4) + 10 * index).to(torch_xla.device())

            compared = 0
            for ours, theirs in zip(calls(compat, own), calls(xm, own), strict=True):
                torch_xla.sync()
                assert ours.device == theirs.device and torch.equal(ours.cpu(), theirs.cpu()), (compared, ours, theirs)
                compared += 1
            report(compared, compat.get_ordinal() == index, compat.get_local_ordinal() == index)

        if __name__ == "__main__":
            for name in compat.__all__:
                ours, theirs = getattr(compat, name), getattr(xmp if name == "spawn" else xm, name, None)
                if callable(theirs):
                    wanted = list(inspect.signature(theirs).parameters)
                    assert list(inspect.signature(ours).parameters)[: len(wanted)] == wanted, name
                elif theirs is not None:
                    assert ours == theirs, name
            steady_xlas_own_collectives()
            compat.spawn(main, start_method="fork")
    """
    assert results(start(script)) == ["9 True True"] * 4


def test_an_ordinal_that_raises_is_named_by_the_others(start):
    script = """
        def main(index):
            if index == 2:
                raise ValueError("a bad batch")
            try:
                xm.rendezvous("step")
            except meshkit.PeerLostError as error:
                report(error.ranks, "ValueError: a bad batch" in str(error))

        if __name__ == "__main__":
            compat.install()
            xmp.spawn(main, start_method="fork")
    """
    process = start(script)
    assert process.wait(300) == 1 and "ValueError: a bad batch" in process.stderr
    assert sorted(process.stdout.splitlines()) == [f"result {ordinal} [2] True" for ordinal in (0, 1, 3)]


def test_without_install_each_ordinal_has_a_default_group(start):
    script = """
        def main(index):
            report(meshkit.all_gather(index), meshkit.local_world_size())

        if __name__ == "__main__":
            assert meshkit.world_size() == 1
            xmp.spawn(main, start_method="fork")
    """
    assert results(start(script)) == ["[0, 1, 2, 3] 4"] * 4


def test_accelerate(start):
    script = """
        from accelerate import Accelerator
        from accelerate.utils import broadcast, broadcast_object_list

        def main(index):
            accelerator = Accelerator()
            accelerator.wait_for_everyone()
            objects = broadcast_object_list([np.arange(index + 1)], from_process=2)
            tensor = broadcast(torch.tensor([index], device=torch_xla.device()), from_process=3)
            report(accelerator.distributed_type.value, objects[0].tolist(), tensor.item())

        if __name__ == "__main__":
            compat.install()
            xmp.spawn(main, start_method="fork")
    """
    assert results(start(script)) == ["XLA [0, 1, 2] 3"] * 4


def test_install_changes_no_result_under_spmd(start):
    """Two processes have ranks, as two hosts would, and each holds the whole tensor."""
    script = """
        import torch_xla.distributed.spmd as xs

        xr.use_spmd()
        whole = torch.arange(8.0).to(torch_xla.device())
        xs.mark_sharding(whole, xs.Mesh(np.arange(4), (4,), ("data",)), ("data",))
        before = xm.mesh_reduce("rows", whole, torch.cat).tolist(), xm.rendezvous("meet", b"x")
        compat.install()
        after = xm.mesh_reduce("rows", whole, torch.cat).tolist(), xm.rendezvous("meet", b"x")
        print(before == after, after[0], meshkit.all_reduce(1))
    """
    place = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    hosts = [start(script, RANK=rank, **place) for rank in range(2)]
    assert [host.succeed(300) for host in hosts] == [f"True {[*map(float, range(8))]} 2\n"] * 2


def test_transformers(start):
    script = """
        from transformers import BertConfig, BertModel
        from transformers.trainer_pt_utils import nested_xla_mesh_reduce

        def main(index):
            ragged = torch.full([index, 2], index, device=torch_xla.device())
            joined = nested_xla_mesh_reduce(({"logits": ragged}, [ragged.sum()]), "eval")
            output = xm.mesh_reduce("output", model(torch.ones(index + 1, 3).long()), meshkit.CONCAT)
            report(joined[0]["logits"][:, 0].tolist(), joined[1][0].tolist(), list(output.pooler_output.shape))

        if __name__ == "__main__":
            model = BertModel(BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1))
            compat.install()
            xmp.spawn(main, start_method="fork")
    """
    assert results(start(script)) == ["[1, 2, 2, 3, 3, 3] [0, 2, 8, 18] [10, 4]"] * 4


def test_lightning(start):
    script = """
        import lightning
        from lightning.fabric.accelerators import XLAAccelerator

        # Lightning counts TPU chips, and knows no other XLA device.
        XLAAccelerator.auto_device_count = staticmethod(lambda: 4)

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, rows):
                return self.layer(rows).square().mean()

            def on_train_epoch_end(self):
                self.log("rank", float(self.global_rank), sync_dist=True)

            def on_train_end(self):
                weights = xm.mesh_reduce("weights", self.layer.weight.detach().cpu().numpy(), np.unique)
                calls = sum(meshkit.init()._communicator.state.completed.values())
                report(self.trainer.callback_metrics["rank"].item(), len(weights), calls > 2)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)

        if __name__ == "__main__":
            compat.install()
            steady_xlas_own_collectives()
            quiet = dict(logger=False, enable_progress_bar=False, enable_checkpointing=False)
            trainer = lightning.Trainer(accelerator="tpu", devices=4, max_epochs=1, **quiet)
            trainer.fit(Model(), torch.utils.data.DataLoader(torch.arange(16.0).view(16, 1), batch_size=2))
    """
    assert results(start(script)) == ["1.5 1 True"] * 4
