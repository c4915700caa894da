"""Training with Horovod's interface for torch, against one process that has the whole batch."""

import contextlib
import copy
import io
import json
import textwrap

import numpy as np
import pytest

import meshkit
from integration.compat.test_horovod import on_ranks

from harness import BIN

# A Horovod script but for its import. Rank 0 then trains again, alone and without hvd.
SCRIPT = """
    import json
    import torch
    import torch.nn.functional as F
    import meshkit.compat.horovod.torch as hvd

    def train(rank, size, distributed):
        torch.manual_seed(0)
        data = torch.utils.data.TensorDataset(torch.randn(48, 1, 6, 6), torch.randint(4, (48,)))
        sampler = torch.utils.data.DistributedSampler(data, num_replicas=size, rank=rank)
        loader = torch.utils.data.DataLoader(data, batch_size=12 // size, sampler=sampler)
        torch.manual_seed(rank)
        nn = torch.nn
        model = nn.Sequential(nn.Conv2d(1, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(48, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + rank, momentum=0.9, weight_decay=0.01)
        if distributed:
            hvd.broadcast_parameters(model.state_dict(), root_rank=0)
            hvd.broadcast_optimizer_state(optimizer, root_rank=0)
            optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
        else:  # what broadcast_optimizer_state does to an optimizer without state
            for parameter in model.parameters():
                parameter.grad = torch.zeros_like(parameter)
            optimizer.step()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for epoch in range(3):
            sampler.set_epoch(epoch)
            for x, y in loader:
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
            scheduler.step()
        loss = hvd.allreduce(loss.detach(), name="loss") if distributed else loss
        return [loss.item(), *nn.utils.parameters_to_vector(model.parameters()).tolist()]

    hvd.init()
    results = hvd.allgather_object(train(hvd.rank(), hvd.size(), True))
    if hvd.rank() == 0:
        print(json.dumps([train(0, 1, False), *results]))
"""


def check_against_one_process(output, size):
    alone, *ranks = json.loads(output)
    assert ranks == [ranks[0]] * size
    np.testing.assert_allclose(ranks[0], alone, atol=1e-5)


@pytest.mark.parametrize("size", [2, 3])
def test_a_usual_script_ends_with_the_weights_of_one_process(pool, size):
    def rank(hvd, torch):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(textwrap.dedent(SCRIPT), {})
        return output.getvalue()

    check_against_one_process(on_ranks(pool, size, rank)[0], size)


@pytest.mark.heavy
@pytest.mark.timeout(180)
def test_the_same_script_under_a_launcher_warns_of_nothing(lab):
    run = lab.start([BIN / "meshkit", "run", "-n", 3, lab.script(SCRIPT)])
    check_against_one_process(run.succeed(120), 3)
    assert run.stderr == ""


class Twins:
    """A model that trains on this rank's shard, and a copy that trains on all shards without meshkit."""

    def __init__(self, hvd, torch, make_optimizer=None, bucket_bytes=64, **options):
        from meshkit.compat.horovod.torch import _buckets

        self.hvd, self.torch = hvd, torch
        torch.manual_seed(0)
        nn = torch.nn
        self.model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 1))
        self.twin = copy.deepcopy(self.model)
        self.shards = torch.randn(hvd.size(), 6, 4)
        self.shard = self.shards[hvd.rank()]
        make = make_optimizer or (lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
        self.plain = make(self.twin)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_buckets, "BUCKET_BYTES", bucket_bytes)
            self.optimizer = hvd.DistributedOptimizer(make(self.model), self.model.named_parameters(), **options)

    def backward(self, scale=1):
        self.optimizer.zero_grad()
        self.plain.zero_grad()
        self.model(self.shard).square().mean().backward()
        (scale * self.twin(self.shards).square().mean()).backward()

    def train(self, scale=1):
        for _ in range(3):
            self.backward(scale)
            self.optimizer.step()
            self.plain.step()

    def check(self, tolerance=1e-6):
        self.torch.testing.assert_close(self.model.state_dict(), self.twin.state_dict(), atol=tolerance, rtol=0)


def test_options(pool):
    def rank(hvd, torch):
        for options, scale, tolerance in [
            ({}, 1, 1e-6),
            ({"op": hvd.Sum}, hvd.size(), 1e-6),
            ({"num_groups": 2, "gradient_predivide_factor": 4}, 1, 1e-6),
            ({"compression": hvd.Compression.fp16}, 1, 1e-3),
        ]:
            twins = Twins(hvd, torch, **options)
            twins.train(scale)
            twins.check(tolerance)
        assert isinstance(twins.optimizer, torch.optim.SGD)
        with pytest.raises(AssertionError):  # float16 did travel
            twins.check(1e-7)

    on_ranks(pool, 3, rank)


def test_buckets_are_reduced_during_the_backward_pass(pool, flags):
    def rank(hvd, torch):
        twins = Twins(hvd, torch)
        hidden = twins.model[:2](twins.shard)

        def half_way(gradient):
            [[handle], *_] = twins.optimizer._reducer._started
            assert twins.model[0].weight.grad is None
            seen.append(handle._future.result(timeout=30)[0].tolist())

        seen = []
        hidden.register_hook(half_way)
        twins.model[2:](hidden).sum().backward()
        twins.optimizer.step()
        return seen

    first, second = on_ranks(pool, 2, rank)
    assert first and first == second


def test_backward_passes_per_step(pool):
    def rank(hvd, torch):
        twins = Twins(hvd, torch, backward_passes_per_step=3)
        for passes in (3, 3, 2):  # an epoch's last step often has fewer
            twins.optimizer.zero_grad(set_to_none=False)
            twins.plain.zero_grad()
            for part in twins.shard.chunk(passes):
                (twins.model(part).square().mean() / passes).backward()
            twins.twin(twins.shards).square().mean().backward()
            twins.optimizer.step()
            twins.plain.step()
        twins.check()
        twins.optimizer.set_backward_passes_per_step(1)
        twins.backward()
        with pytest.raises(ValueError, match="Raise backward_passes_per_step"):
            twins.model(twins.shard).sum().backward()

    on_ranks(pool, 2, rank)


def test_clipping_between_synchronize_and_step(pool):
    def rank(hvd, torch):
        twins = Twins(hvd, torch, op=hvd.Sum)
        for _ in range(2):
            twins.backward(scale=2)
            twins.optimizer.synchronize()
            for model in (twins.model, twins.twin):
                assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
            with twins.optimizer.skip_synchronize():
                twins.optimizer.step()
            twins.plain.step()
        twins.check()

    on_ranks(pool, 2, rank)


def test_a_closure_is_reduced_and_step_hooks_run_once(pool):
    def rank(hvd, torch):
        twins, calls = Twins(hvd, torch), []
        twins.optimizer.load_state_dict(twins.optimizer.state_dict())
        twins.optimizer.register_step_post_hook(lambda *_: calls.append(1))
        for _ in range(2):
            assert twins.optimizer.step(lambda: twins.backward() or "loss") == "loss"
            twins.plain.step()
        twins.check()
        assert len(calls) == 2

    on_ranks(pool, 2, rank)


def test_misuse_is_never_silent(pool):
    def rank(hvd, torch):
        twins = Twins(hvd, torch)
        optimizer, parameters = twins.optimizer, list(twins.model.parameters())
        twins.backward()
        with pytest.raises(AssertionError, match=r"zero_grad\(\) came after backward"):
            optimizer.zero_grad()
        with pytest.raises(ValueError, match=r"Call synchronize\(\) first"), optimizer.skip_synchronize():
            optimizer.step()
        torch.nn.utils.clip_grad_norm_(parameters, 0.01)
        with pytest.raises(ValueError, match="changed after backward"):
            optimizer.step()

        optimizer.zero_grad()
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(twins.model(twins.shard).sum()).backward()
        with pytest.raises(ValueError, match="changed after backward"):
            scaler.step(optimizer)

        twins.backward()
        optimizer.synchronize()
        with pytest.warns(UserWarning, match="skip_synchronize"):
            optimizer.step()

        def wrap(kind=torch.optim.SGD, **options):
            return hvd.DistributedOptimizer(kind(parameters), **options)

        for call, words in [
            (lambda: wrap(op=hvd.Adasum), "no Adasum"),
            (lambda: wrap(process_set=hvd.ProcessSet([hvd.rank()])), "has not been added"),
            (lambda: hvd.broadcast_optimizer_state(torch.optim.LBFGS(parameters), 0), "LBFGS"),
            (lambda: wrap(op=hvd.Sum, gradient_predivide_factor=2), "only with op=hvd.Average"),
            (lambda: wrap(backward_passes_per_step=0), "from 1 up"),
            (lambda: wrap(named_parameters=parameters), "must be pairs"),
            (lambda: wrap(named_parameters=[("a", p) for p in parameters]), "repeats a name"),
            (lambda: wrap(named_parameters=[("a", parameters[0])]), "lacks some"),
            (lambda: wrap(torch.optim.LBFGS), "LBFGS"),
            (lambda: hvd.DistributedOptimizer(optimizer), "only once"),
            (lambda: copy.deepcopy(optimizer), "state_dict"),
        ]:
            with pytest.raises(ValueError, match=words):
                call()

    on_ranks(pool, 2, rank)


def test_parameters_may_freeze_and_thaw_within_a_step(pool):
    def rank(hvd, torch):
        always, sometimes = weights = [torch.nn.Parameter(torch.zeros(())) for _ in range(2)]
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, 1))
        (always + sometimes.requires_grad_(False)).backward()
        sometimes.requires_grad_().backward()
        optimizer.step()
        assert weights == [-1, -1]

        optimizer.zero_grad()
        (always + sometimes if hvd.rank() else always).backward()
        sometimes.requires_grad_(False)
        optimizer.step()
        assert weights == [-2, -1.5]

    on_ranks(pool, 2, rank)


def test_an_earlier_scheduler_still_rules_after_rank_0_resumes(pool):
    def rank(hvd, torch):
        plain = torch.optim.SGD([torch.nn.Parameter(torch.zeros(()))], 1)
        scheduler, optimizer = torch.optim.lr_scheduler.StepLR(plain, 1, 0.5), hvd.DistributedOptimizer(plain)
        if hvd.rank() == 0:
            optimizer.load_state_dict(optimizer.state_dict())
        hvd.broadcast_optimizer_state(optimizer, 0)
        scheduler.step()
        assert optimizer.param_groups[0]["lr"] == 0.5

    on_ranks(pool, 2, rank)


def test_a_scaler_cannot_decide_by_one_ranks_gradients_for_a_fused_optimizer(pool):
    def rank(hvd, torch):
        weight, scaler = torch.nn.Parameter(torch.zeros(1)), torch.amp.GradScaler("cpu")
        optimizer = hvd.DistributedOptimizer(torch.optim.Adam([weight], 1, fused=True))
        scaler.scale(weight.sum()).backward()
        with pytest.raises(ValueError, match="changed after backward"):
            scaler.step(optimizer)
        scaler.update()

        optimizer.zero_grad()
        scaler.scale(weight.sum()).backward()
        optimizer.synchronize()
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        assert weight.item() == pytest.approx(-1)

    on_ranks(pool, 2, rank)


def test_ranks_that_use_different_parameters_stay_in_step(pool):
    def rank(hvd, torch):
        twins = Twins(hvd, torch)
        (twins.model if hvd.rank() else twins.model[:1])(twins.shard).sum().backward()
        assert hvd.allreduce(torch.tensor(1.0), name="between", op=hvd.Sum) == 2
        twins.optimizer.step()
        ((twins.twin[:1](twins.shards[0]).sum() + twins.twin(twins.shards[1]).sum()) / 2).backward()
        twins.plain.step()
        twins.check()

    on_ranks(pool, 2, rank)


def test_parameters_that_are_frozen_unfrozen_or_added_later(pool):
    def rank(hvd, torch):
        def without_the_first_layer(model):
            model[2].requires_grad_(False)
            return torch.optim.AdamW(model[2:].parameters(), lr=0.01)

        twins = Twins(hvd, torch, without_the_first_layer)
        twins.train()
        for model, optimizer in ((twins.model, twins.optimizer), (twins.twin, twins.plain)):
            model[2].requires_grad_(True)
            model[4].requires_grad_(False)
            optimizer.add_param_group({"params": model[0].parameters()})
        twins.train()
        twins.check(1e-5)

    on_ranks(pool, 2, rank)


def test_gradients_that_view_shared_memory(pool):
    def rank(hvd, torch):
        a, b = (torch.zeros(5 << 20, requires_grad=True) for _ in range(2))  # a bucket each
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([a, b], lr=1), backward_passes_per_step=2)
        for _ in range(2):
            (torch.cat([a, b]) * (hvd.rank() + 1)).sum().backward()
        optimizer.step()
        return [bool((p == -3).all()) for p in (a, b)]

    assert on_ranks(pool, 2, rank) == [[True, True]] * 2


def test_gradients_that_the_script_keeps_are_not_overwritten(pool):
    def rank(hvd, torch):
        twins, kept, expected, places = Twins(hvd, torch), [], [], []
        for keeps in (False, False, True, True, False):
            twins.backward()
            twins.optimizer.step()
            twins.plain.step()
            places.append(twins.model[0].weight.grad.data_ptr())
            if keeps:
                kept.append(twins.model[0].weight.grad.detach())
                expected.append(twins.twin[0].weight.grad)
        torch.testing.assert_close(kept, expected)
        assert places[0] == places[1] == places[2] != places[3]

    on_ranks(pool, 2, rank)


@pytest.mark.parametrize(
    ("kind", "as_dense"),
    [("SGD", False), ("SGD", True), ("Adagrad", False), ("SparseAdam", False), ("SparseAdam", True)],
)
def test_sparse_gradients(pool, kind, as_dense):
    def rank(hvd, torch):
        torch.manual_seed(0)
        layers = [torch.nn.Embedding(6, 2, sparse=True), torch.nn.Linear(2, 2)]
        model = torch.nn.Sequential(*layers[: 1 if kind == "SparseAdam" else 2])
        twin = copy.deepcopy(model)
        plain, optimizer = (getattr(torch.optim, kind)(each.parameters(), 0.1) for each in (twin, model))
        optimizer = hvd.DistributedOptimizer(optimizer, sparse_as_dense=as_dense)
        for rows in ([[0, 2], [2, 2, 3]], [[], [1]], [[4], [0]]):
            optimizer.zero_grad()
            plain.zero_grad()
            if rows[hvd.rank()]:
                model(torch.tensor(rows[hvd.rank()])).square().sum().backward()
            (twin(torch.tensor(rows[0] + rows[1])).square().sum() / 2).backward()
            optimizer.step()
            plain.step()
            assert model[0].weight.grad.is_sparse == (kind == "SparseAdam" or not as_dense)
        torch.testing.assert_close(model.state_dict(), twin.state_dict())

    on_ranks(pool, 2, rank)


def test_an_optimizer_without_state_is_left_as_horovod_leaves_it(pool):
    def rank(hvd, torch):
        table = torch.nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse=True)
        weight, frozen = torch.nn.Parameter(torch.ones(1)), torch.nn.Parameter(torch.ones(1), requires_grad=False)
        adam = hvd.DistributedOptimizer(torch.optim.AdamW([weight, frozen], 0.5 + hvd.rank(), weight_decay=1))
        hvd.broadcast_optimizer_state(adam, 0)
        assert (weight.item(), weight.grad.item(), adam.state[weight]["step"], frozen.grad) == (0.5, 0, 1, None)
        for optimizer in (torch.optim.SparseAdam(table.parameters()), torch.optim.SGD(table.parameters(), 1, 0.9)):
            hvd.broadcast_optimizer_state(optimizer, 0, table)
            assert table.weight.grad.is_sparse and optimizer.state[table.weight]

    on_ranks(pool, 2, rank)


def test_models_of_equal_size_but_other_shapes_raise(pool):
    def rank(hvd, torch):
        weight = torch.ones([(2, 3), (3, 2)][hvd.rank()], requires_grad=True)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
        weight.sum().backward()
        with pytest.raises(meshkit.MismatchError, match="shapes and dtypes"):
            optimizer.step()

    on_ranks(pool, 2, rank)


def test_a_dropped_optimizer_lets_go_of_its_parameters(pool):
    def rank(hvd, torch):
        twins = Twins(hvd, torch)
        twins.train()
        twins.optimizer = hvd.DistributedOptimizer(torch.optim.Adam(twins.model.parameters()))
        twins.plain = torch.optim.Adam(twins.twin.parameters())
        twins.train()
        twins.check(1e-5)

    on_ranks(pool, 2, rank)


def test_an_optimizer_outlives_shutdown_and_init(pool):
    def rank(hvd, torch):
        twins = Twins(hvd, torch)
        twins.train()
        settings = meshkit.init()._communicator.settings
        hvd.shutdown()
        meshkit.init(str(settings.master), rank=settings.rank, world_size=2, job=settings.job)
        hvd.init()
        twins.train()
        twins.check()

    on_ranks(pool, 2, rank)


def test_resuming_from_a_checkpoint_that_only_the_root_has(pool):
    def rank(hvd, torch):
        def make():
            torch.manual_seed(hvd.rank())
            model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))
            model[2].weight = model[0].weight
            return model, torch.optim.Adam(model.parameters(), lr=1 + hvd.rank(), betas=(0.5, 0.1 * hvd.rank()))

        model, optimizer = make()
        if hvd.rank() == 1:
            model(torch.randn(4, 2)).square().sum().backward()
            optimizer.step()
        before = hvd.broadcast_object((model.state_dict(), optimizer.state_dict()), 1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1)
        distributed = hvd.DistributedOptimizer(optimizer)
        hvd.broadcast_parameters(model.state_dict(), 1)
        hvd.broadcast_optimizer_state(distributed, 1)
        torch.testing.assert_close(model.state_dict(), before[0])
        torch.testing.assert_close(distributed.state_dict()["state"], before[1]["state"])
        assert scheduler.optimizer.param_groups[0] is distributed.param_groups[0]
        return distributed.param_groups[0]["lr"], distributed.param_groups[0]["betas"], len(distributed.state)

    assert on_ranks(pool, 2, rank) == [(2, (0.5, 0.1), 5)] * 2


def test_a_change_through_data_to_any_gradient_raises(pool):
    def rank(hvd, torch):
        for change in (
            lambda data: data.clamp_(-1, 1),
            lambda data: data.neg_(),
            lambda data: data[3, 501].mul_(1.001),
            lambda data: data[3, 501:503].neg_(),
            lambda data: data[3, 501:503].copy_(data[3, 501:503].flip(0)),
        ):
            model = torch.nn.Linear(1000, 4)
            optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1))
            model(torch.arange(1000.0)[None]).mean().backward()
            change(model.weight.grad.data)
            with pytest.raises(AssertionError, match="the change is lost"):
                optimizer.step()

    on_ranks(pool, 2, rank)


def test_a_sum_is_never_summed_again(pool):
    def rank(hvd, torch):
        weight = torch.nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=hvd.Sum)
        for again in (optimizer.step, optimizer.synchronize, lambda: weight.sum().backward()):
            weight.grad = None
            weight.sum().backward()
            optimizer.synchronize()
            with pytest.raises(AssertionError, match="reduced again"):
                again()
            assert weight.grad.item() == 2
        with optimizer.skip_synchronize():
            optimizer.step()
        assert weight.item() == -2

    on_ranks(pool, 2, rank)
