"""In real processes: what a lost step leaves behind in the state, and what of the state reaches another rank."""

import itertools
import os
import random
import signal
import types

import numpy as np
import pytest

import meshkit

from harness import free_port


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def accumulate(flags, is_doomed, is_local=False, min_size=1):
    """Takes an optimizer's step for every three of the loop's. It thaws one layer, and puts another to rest."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh(), torch.nn.Linear(2, 1)).double()
    model[0].requires_grad_(False)
    scale = torch.ones(1, dtype=torch.float64, requires_grad=True)  # only the optimizer has it
    optimizer = torch.optim.SGD([*model.parameters(), scale], 0.1)
    state = {"model": model, "optimizer": optimizer, "tokens": 0, "evaluations": []}

    def reduce(weight):
        gradients = [each.grad for each in optimizer.param_groups[0]["params"] if each.grad is not None]
        meshkit.all_reduce_([gradient.mul_(weight) for gradient in gradients])

    def evaluate():
        state["evaluations"].append(model.training)
        model.eval()
        meshkit.barrier()
        model.training = True

    for step in meshkit.steps(state, total=6, min_size=min_size):
        with step:
            rows = torch.randn(6, 2, generator=torch.Generator().manual_seed(step.number), dtype=torch.float64)
            state["tokens"] += len(rows)
            (scale * model(step.share(rows))).square().mean().backward()
            if is_doomed and step.number == 4:
                flags.set("dead"), die()
            if not is_local or step.number % 3 == 2:
                reduce(1 / meshkit.world_size())
        if step.committed and step.number % 3 == 2:
            optimizer.step(), optimizer.zero_grad(), model.requires_grad_()
            step.retry(evaluate)
    weights = torch.cat([each.detach().flatten() for each in optimizer.param_groups[0]["params"]]).numpy()
    return weights, state["tokens"], state["evaluations"]


def test_pending_gradients_and_a_thawed_layer_outlive_a_loss_and_reach_a_newcomer(lab, flags):
    pytest.importorskip("torch")
    port = free_port()

    def work(is_doomed, min_size):
        import torch.optim  # noqa: F401  # so that the rank is forked from a process that has it loaded

        return accumulate(flags, is_doomed, min_size=min_size)

    survivor, _ = lab.ranks(lambda rank: work(rank == 1, 2), 2, MASTER_PORT=port)
    alone = lab.call(work, False, 1)
    flags.wait("dead")
    (newcomer,) = lab.ranks(lambda rank: work(False, 2), 2, only=[1], MASTER_PORT=port)
    for rank in (survivor, newcomer):
        np.testing.assert_allclose(rank.value()[0], alone.value()[0], rtol=1e-9)
        assert rank.value()[1:] == (36, [True, True])


@pytest.mark.heavy
def test_gradients_that_a_lost_rank_alone_had_make_the_survivor_raise(lab, flags):
    pytest.importorskip("torch")
    survivor, _ = lab.ranks(lambda rank: accumulate(flags, rank == 1, is_local=True), 2)
    assert "has a gradient from an earlier step" in str(survivor.error(meshkit.MeshError))


def test_an_interrupted_task_puts_swapped_weights_back_and_modes_are_rank_0s(lab):
    def work(rank):
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(100, 100), torch.nn.Dropout())
        model[1].train(rank != 0)

        def evaluate():
            own = model[0].weight.detach().clone()
            model[0].weight.data.zero_()
            rank == 0 and die()
            meshkit.barrier()
            model[0].weight.data.copy_(own)

        for step in meshkit.steps({"model": model}, total=1):
            with step:
                before = model[0].weight.tolist()
            step.retry(evaluate)
        return model[0].weight.tolist() == before, model[0].training, model[1].training

    assert lab.ranks(work, 2)[1].value() == (True, True, False)


class Layer:
    def __init__(self, weights):
        self.weights, self.updates = weights, 0


class Pickled:
    def __init__(self, number):
        self.number = number

    def __getstate__(self):
        return (self.number,)

    def __setstate__(self, state):
        (self.number,) = state


def test_objects_and_generators_that_the_script_holds_by_name_are_filled_in_place(lab):
    def work(rank):
        weights, numpy, python = np.full(2, rank + 1.0), np.random.default_rng(rank), random.Random(rank)
        layer, pickled = Layer(weights), Pickled(rank)
        layer.updates = rank
        state = {"weights": weights, "layers": [layer], "numpy": numpy, "python": python, "pickled": pickled}
        for step in meshkit.steps(state, total=2):
            with step:
                pass
            weights += 1
        return layer.weights.tolist(), layer.updates, pickled.number, numpy.random(), python.random()

    wanted = ([3, 3], 0, 0, np.random.default_rng(0).random(), random.Random(0).random())
    assert lab.values(work, 2, MESHKIT_ALLOW_PICKLE="on") == [wanted] * 2


def test_what_cannot_be_filled_in_place_must_be_equal_already(lab):
    def work(rank):
        return next(meshkit.steps({"same": itertools.repeat(1), "other": iter(range(rank, 3))}))

    for rank in lab.ranks(work, 2, MESHKIT_ALLOW_PICKLE="on"):
        assert "state['other'] differs from the job's" in str(rank.error(meshkit.MismatchError))


def test_parameters_that_are_tied_on_one_rank_only_are_refused(lab):
    def work(rank):
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        if rank == 0:
            model[1].weight = model[0].weight
        next(meshkit.steps({"model": model}))

    for rank in lab.ranks(work, 2):
        assert "state['model'].1.weight is a parameter of its own here" in str(rank.error(meshkit.MismatchError))


def test_what_is_sharded_or_tied_to_a_process_group_is_refused_at_the_start(lab):
    def work():
        import torch
        import torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.optim import ZeroRedundancyOptimizer

        import meshkit.compat.horovod.torch as hvd

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        wrapped = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        sharded = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)))
        holder = types.SimpleNamespace(net=wrapped, state_dict=dict, load_state_dict=print)
        cases = [
            (torch.nn.Sequential(wrapped), r"\.0, of type DistributedDataParallel, .* Use meshkit.compat.torch.Dis"),
            (holder, r"\.net, of type DistributedDataParallel"),
            (sharded, ", of type FSDPLinear, is sharded"),
            ([sharded.weight], r"\[0\], of type DTensor, is sharded"),
            (torch.optim.SGD(sharded.parameters()), r"\.param_groups\[0\]\['params'\]\[0\], of type DTensor"),
            (ZeroRedundancyOptimizer(wrapped.parameters(), torch.optim.SGD), ".* Use the plain optimizer"),
            (torch.nn.SyncBatchNorm(2), ".* Use BatchNorm"),
            (torch.nn.LazyLinear(2), r"\.weight, .* has no shape yet"),
        ]
        for thing, words in cases:
            with pytest.raises(meshkit.ConfigError, match=r"state\['x'\]" + words):
                meshkit.steps({"x": thing})
        hvd.init()
        with pytest.raises(ValueError, match=r"state\['model'\], of type DistributedDataParallel"):
            hvd.elastic.run(print)(hvd.elastic.TorchState(wrapped))
        dist.destroy_process_group()

    pytest.importorskip("torch", "2.6")
    lab.call(work, GLOO_SOCKET_IFNAME="lo").value()
