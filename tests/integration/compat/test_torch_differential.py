"""The same training scripts on Gloo and on meshkit end with the same weights and the same logged metrics."""

import os
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from environments import environment
from harness import free_port

BACKENDS = ("gloo", "meshkit")
heavy = pytest.mark.heavy


@pytest.fixture
def compare(pool, tmp_path):
    """Calls `job(rank, folder)` on each backend's default group. It returns its weights and what it has logged."""

    def compare(size, job, deadline=60, **tolerance):
        def on_rank(group):
            import meshkit.compat.torch  # noqa: F401

            outcomes, master = [], str(group._communicator.settings.master)
            for backend in BACKENDS:
                store = f"file://{tmp_path}/{backend}-store"
                with mock.patch.dict(os.environ, MESHKIT_MASTER=master, GLOO_SOCKET_IFNAME="lo"):
                    dist.init_process_group(backend, store, timedelta(seconds=deadline), size, group.rank())
                    try:
                        torch.manual_seed(0)
                        outcomes.append(job(group.rank(), tmp_path / backend))
                        dist.barrier()
                    finally:
                        dist.destroy_process_group()
            return outcomes

        for on_gloo, on_meshkit in pool.run(size, on_rank, reuse=True, deadline=deadline):
            weights, losses = on_gloo
            assert weights and len(set(losses)) > 1
            torch.testing.assert_close(on_meshkit, on_gloo, **{"rtol": 1e-5, "atol": 1e-6, **tolerance})

    return compare


def train(model, rank, steps=4, optimizer=None, accumulate=False):
    """Returns the losses. Each rank has rows of its own."""
    batches, losses = torch.Generator().manual_seed(rank), []
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        for context in (model.no_sync, nullcontext) if accumulate else (nullcontext,):
            with context():
                loss = model(torch.randn(8, 12, generator=batches)).sub(1).square().mean()
                loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def weights_of(model):
    state = model.state_dict().items()
    return {name: value.full_tensor() if hasattr(value, "full_tensor") else value.clone() for name, value in state}


# ---- DDP ----


def network(rank, unused=False):
    torch.manual_seed(rank)  # DDP must make the ranks alike
    model = nn.Sequential(nn.Linear(12, 48), nn.BatchNorm1d(48), nn.Tanh(), nn.Linear(48, 48), nn.Linear(48, 6))
    if unused:
        model[0].spare = nn.Linear(2, 2)
    return model


def compiled(model, backend):
    if backend is None:
        return model
    torch.compiler.reset()
    return torch.compile(model, backend=backend)


def compiler(*names):
    return pytest.mark.parametrize(
        "backend", [None, *(pytest.param(name, marks=[heavy, pytest.mark.timeout(900)]) for name in names)]
    )


@compiler("aot_eager", "inductor")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bucket_cap_mb": 0.002, "gradient_as_bucket_view": True},
        {"find_unused_parameters": True, "broadcast_buffers": False},
        {"static_graph": True},
    ],
    ids=lambda options: "-".join(options) or "defaults",
)
def test_ddps_options(compare, options, backend):
    if backend and "bucket_cap_mb" in options:
        options = {**options, "bucket_cap_mb": 1}  # the compiler takes no less

    def job(rank, _):
        model = network(rank, unused="find_unused_parameters" in options)
        wrapped = compiled(DistributedDataParallel(model, **options), backend)
        losses = train(wrapped, rank, accumulate="static_graph" not in options)
        return weights_of(model), losses

    compare(3, job, deadline=600 if backend else 60)


@compiler("aot_eager")
@pytest.mark.parametrize("by_initial_size", [True, False])
def test_ddps_join_with_uneven_inputs(compare, by_initial_size, backend):
    def job(rank, _):
        wrapped = DistributedDataParallel(model := network(rank))
        with wrapped.join(divide_by_initial_world_size=by_initial_size):
            losses = train(compiled(wrapped, backend), rank, steps=2 + 2 * rank)
        return weights_of(model), losses

    compare(3, job, deadline=600 if backend else 60)


def test_ddps_join_that_stops_at_the_first_rank_to_finish(compare):
    def job(rank, _):
        wrapped = DistributedDataParallel(model := network(rank))
        losses = train(wrapped, rank, steps=2)
        with pytest.raises(RuntimeError, match="exhausted"), wrapped.join(throw_on_early_termination=True):
            train(wrapped, rank, steps=1 + rank)
        return weights_of(model), losses

    compare(3, job)


@pytest.mark.parametrize("hook", ["allreduce_hook", "fp16_compress_hook", "powerSGD_hook"])
def test_ddps_hooks(compare, hook):
    def job(rank, _):
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

        wrapped = DistributedDataParallel(model := network(rank))
        if hook == "powerSGD_hook":
            state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2)
            wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        else:
            wrapped.register_comm_hook(None, getattr(default_hooks, hook))
        losses = train(wrapped, rank)
        return weights_of(model), losses

    compare(2, job)  # two terms, so that even 16-bit sums have one answer


@heavy
def test_the_zero_optimizer(compare):
    def job(rank, _):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        wrapped = DistributedDataParallel(model := network(rank))
        optimizer = ZeroRedundancyOptimizer(wrapped.parameters(), torch.optim.SGD, lr=0.05, momentum=0.9)
        losses = train(wrapped, rank, optimizer=optimizer)
        optimizer.consolidate_state_dict()
        return weights_of(model), losses

    compare(3, job)


# ---- Sharded models ----


def sharded(shape, tensor_parallel=False, fully=True):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = nn.Sequential(nn.Linear(12, 48), nn.Tanh(), nn.Linear(48, 7))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[-len(shape) :])
    if tensor_parallel:
        parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for module in (model[0], model[2], model) if fully else ():
        fully_shard(module, mesh=mesh["outer"] if tensor_parallel else mesh)
    return model


@pytest.mark.parametrize("shape", [(3,), pytest.param((2, 2), marks=heavy)], ids=["sharded", "hybrid"])
def test_fsdp2(compare, shape):
    def job(rank, _):
        losses = train(model := sharded(shape), rank)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        return weights_of(model), [*losses, norm.full_tensor().item()]

    compare(torch.Size(shape).numel(), job)


@compiler("aot_eager", "inductor")
def test_tensor_parallelism(compare, backend):
    def job(rank, _):
        model = sharded((2,), tensor_parallel=True, fully=False)
        losses = train(compiled(model, backend), 0)
        return weights_of(model), losses

    compare(2, job, deadline=600 if backend else 60)


@heavy
def test_tensor_parallelism_within_fsdp2(compare):
    def job(rank, _):
        losses = train(model := sharded((2, 2), tensor_parallel=True), rank // 2)
        return weights_of(model), losses

    compare(4, job)


@heavy
@pytest.mark.parametrize("in_background", [False, True])
def test_a_distributed_checkpoint_is_loaded_into_another_layout(compare, in_background):
    def job(rank, folder):
        import torch.distributed.checkpoint as checkpoint

        losses = train(saved := sharded((2,)), rank)
        if in_background:
            checkpoint.async_save(saved.state_dict(), checkpoint_id=folder).result()
        else:
            checkpoint.save(saved.state_dict(), checkpoint_id=folder)
        loaded = sharded((2,), tensor_parallel=True, fully=False)
        checkpoint.load(loaded.state_dict(), checkpoint_id=folder)
        torch.testing.assert_close(weights_of(loaded), weights_of(saved), rtol=0, atol=0)
        losses += train(loaded, 0)
        return weights_of(loaded), losses

    compare(2, job)


# ---- Frameworks, under torchrun ----

PRELUDE = """
import os, sys
import torch, torch.distributed as dist
import meshkit.compat.torch

BACKEND = sys.argv[1]
torch.manual_seed(0)

def report(model, metrics):
    torch.save((model.state_dict(), metrics), f"{BACKEND}-{os.environ['RANK']}.pt")
"""

LIGHTNING = """
import lightning, torchmetrics
from lightning.pytorch.strategies import DDPStrategy

class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(5, 16), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch, _):
        loss = torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, _):
        scores = self.layers(batch[0])
        self.accuracy(scores, batch[1])
        self.log("accuracy", self.accuracy)
        self.log("val_loss", torch.nn.functional.cross_entropy(scores, batch[1]), sync_dist=True)
        for reduction in ("sum", "max"):
            self.log(reduction, scores.mean(), sync_dist=True, reduce_fx=reduction)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

rows = torch.utils.data.TensorDataset(torch.randn(44, 5), torch.randint(3, (44,)))
batches, model = torch.utils.data.DataLoader(rows, 4), Classifier()
callbacks = lightning.pytorch.callbacks
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy=DDPStrategy(process_group_backend=BACKEND), max_epochs=2, logger=False,
    callbacks=[callbacks.ModelCheckpoint(BACKEND, monitor="val_loss"), callbacks.EarlyStopping("val_loss")],
    enable_progress_bar=False,
)
trainer.fit(model, batches, batches)
assert dist.get_backend() == BACKEND
report(model, dict(trainer.callback_metrics))
"""

TRAINER = """
import transformers

dist.init_process_group(BACKEND)
sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes))
rows = [{"input_ids": torch.randint(50, (8,)), "labels": number % 2} for number in range(37)]
arguments = transformers.TrainingArguments(
    BACKEND, use_cpu=True, num_train_epochs=2, per_device_train_batch_size=4, gradient_accumulation_steps=2,
    optim="sgd", learning_rate=0.1, logging_steps=1, eval_strategy="epoch", save_strategy="epoch", report_to=[],
)
trainer = transformers.Trainer(
    model, arguments, train_dataset=rows, eval_dataset=rows,
    compute_metrics=lambda scored: {"rows": len(scored.label_ids), "score": float(scored.predictions.sum())},
)
trainer.train()
assert dist.get_backend() == BACKEND and trainer.accelerator.num_processes == 2
wanted = ("loss", "grad_norm", "eval_loss", "eval_rows", "eval_score")
history = enumerate(trainer.state.log_history)
report(model, {f"{name} {n}": line[name] for n, line in history for name in wanted if name in line})
"""


@heavy
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("text", [LIGHTNING, TRAINER], ids=["lightning", "transformers"])
def test_a_framework(lab, text):
    tools = environment("trainers", "torch==2.13.0", "lightning", "transformers", "accelerate")
    script = lab.script(PRELUDE + text)
    for backend in BACKENDS:
        launcher = [tools / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        job = lab.start([*launcher, script, backend], GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE=1)
        job.succeed(300)
        assert "meshkit: " not in job.stderr
    on_gloo, on_meshkit = ([torch.load(lab.directory / f"{name}-{rank}.pt") for rank in (0, 1)] for name in BACKENDS)
    torch.testing.assert_close(on_meshkit, on_gloo, rtol=1e-5, atol=1e-6)
    (weights, metrics), (others_weights, _) = on_meshkit
    assert len(metrics) > 5 and all(torch.equal(weights[n], others_weights[n]) for n in weights if "weight" in n)
