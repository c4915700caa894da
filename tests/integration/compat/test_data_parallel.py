"""The wrapper without losses: its gradients against plain torch's on the whole batch, and what it refuses."""

import copy
import io

import numpy as np
import pytest

import meshkit
from meshkit import ConfigError, MeshError, MismatchError, PayloadError, PeerLostError

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from meshkit.compat.torch import DistributedDataParallel, StepLoader  # noqa: E402

from torch_training import flat, make_dataset, make_net  # noqa: E402

INPUTS = make_dataset()[:6][0]
# Every parameter has a bucket of its own.
TINY = {"bucket_cap_mb": 1e-6}


class Routed(torch.nn.Module):
    """Each rank's rows take a way of their own. No row uses the last layer."""

    def __init__(self):
        super().__init__()
        self.layers = make_net(layers=4)[::2]

    def forward(self, x, rank):
        return self.layers[0](self.layers[1 + rank](x))


class Tied(torch.nn.Module):
    """On rank 1 a gradient grows after its bucket has been started."""

    def __init__(self):
        super().__init__()
        self.layers = make_net(layers=3)[::2]
        self.layers[1].weight = self.layers[0].weight

    def forward(self, x, rank):
        x = self.layers[1](self.layers[0](x))
        for _ in range(1 + rank):
            x = checkpoint(self.layers[2], x, use_reentrant=True)
        return {"rows": [x]}


def loss_of(output):
    return (output["rows"][0] if isinstance(output, dict) else output).square().mean()


def gradients(net):
    return [None if parameter.grad is None else parameter.grad.numpy() for parameter in net.parameters()]


def assert_gradients(net, reference):
    for own, expected in zip(gradients(net), gradients(reference), strict=True):
        assert (own is None) == (expected is None)
        if own is not None:
            np.testing.assert_allclose(own, expected, rtol=0, atol=1e-12)


def check_ways_of_their_own(rank):
    for kind in (Routed, Tied):
        reference, model = kind(), DistributedDataParallel(kind(), **TINY)
        for _ in range(2):  # the second pass adds to the first
            loss_of(model(INPUTS[rank::2], rank)).backward()
            for each in range(2):
                (loss_of(reference(INPUTS[each::2], each)) / 2).backward()
            assert_gradients(model, reference)


def check_the_first_broadcast_and_copies(rank):
    model, reference = DistributedDataParallel(make_net(seed=rank)), make_net()
    loss_of(reference(INPUTS)).backward()
    loss_of(model(INPUTS[rank::2])).backward()
    with torch.no_grad():
        for _ in range(3 * rank):
            model(INPUTS)
    if rank:  # nor is this a call
        torch.autograd.grad(model(rows := INPUTS.clone().requires_grad_()).sum(), rows)
    torch.save(model, file := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        twin.zero_grad()
        loss_of(twin(INPUTS[rank::2])).backward()
        assert_gradients(twin, reference)
    assert_gradients(model, reference)
    assert list(model.state_dict()) == [f"module.{name}" for name in reference.state_dict()]


def check_two_wrappers_in_one_pass(rank):
    references, models = [Routed(), Routed()], [DistributedDataParallel(Routed(), **TINY) for _ in range(2)]
    loss_of(models[1](models[0](INPUTS[rank::2], rank), 1 - rank)).backward()
    for each in range(2):
        (loss_of(references[1](references[0](INPUTS[each::2], each), 1 - each)) / 2).backward()
    for model, reference in zip(models, references, strict=True):
        assert_gradients(model, reference)


def check_a_pass_after_one_that_raised(rank):
    model, reference = DistributedDataParallel(make_net(), **TINY), make_net()
    hook = model.module[0].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError) as kept:
        loss_of(model(INPUTS)).backward()
    hook.remove(), model.zero_grad()
    loss_of(model(INPUTS[rank::2])).backward()
    loss_of(reference(INPUTS)).backward()
    assert_gradients(model, reference)
    del kept


def check_buffers(rank):
    net = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8)).double()
    net.register_buffer("expanded", torch.tensor([float(rank)]).expand(3, 4))
    model = DistributedDataParallel(net)
    first, second = loss_of(model(INPUTS[rank::2])), loss_of(model(INPUTS[rank::2]))
    first.backward(), second.backward()
    torch.testing.assert_close(net[0].running_mean, 0.19 * INPUTS[::2].mean(0))
    assert not net.expanded.any()


def check_no_sync(rank):
    model, reference = DistributedDataParallel(make_net(), **TINY), make_net()
    with model.no_sync():
        loss_of(model(INPUTS[rank::2])).backward()
    loss_of(reference(INPUTS[rank::2])).backward()
    assert_gradients(model, reference)
    model.module[2].requires_grad_(False)  # what it has got so far must still be averaged
    (0 * loss_of(model(INPUTS))).backward()
    reference.zero_grad()
    loss_of(reference(INPUTS)).backward()
    assert_gradients(model, reference)


def check_ranks_that_disagree(rank):
    model = DistributedDataParallel(make_net())
    model.module[2 * rank].requires_grad_(False)
    with pytest.raises(MismatchError, match="gradients of"):
        loss_of(model(INPUTS)).backward()


def test_the_gradients_outside_steps_are_those_of_the_whole_batch(lab):
    checks = [check_ways_of_their_own, check_the_first_broadcast_and_copies, check_two_wrappers_in_one_pass]
    checks += [check_a_pass_after_one_that_raised, check_buffers, check_no_sync, check_ranks_that_disagree]
    lab.values(lambda rank: torch.optim and [check(rank) for check in checks], 2)


def test_a_loss_in_a_backward_pass_is_raised_by_it_and_leaves_nothing_unread(lab):
    def work(rank):
        model, reference = DistributedDataParallel(make_net(), **TINY), make_net()
        loss = loss_of(model(INPUTS))
        if rank:
            return meshkit.shutdown()
        with pytest.raises(PeerLostError):
            loss.backward()
        meshkit.shrink(), model.zero_grad()
        loss_of(model(INPUTS)).backward(), loss_of(reference(INPUTS)).backward()
        return assert_gradients(model, reference)

    survivor, _ = lab.ranks(lambda rank: torch.optim and work(rank), 2)
    assert (survivor.value(), survivor.stderr) == (None, "")


def with_two_batches(model, step):
    loss_of(model(step.share(INPUTS))).add(loss_of(model(step.share(INPUTS[:3])))).backward()


def with_a_seed_for_each_rank(model, step):
    loss_of(model(StepLoader(make_dataset(), 4, shuffle=True, seed=meshkit.rank())[step][0])).backward()


def with_a_model_outside_the_state(model, step):
    loss_of(DistributedDataParallel(make_net(seed=meshkit.rank()), init_sync=False)(INPUTS)).backward()


def with_one_rank_under_no_sync(model, step):
    model.require_backward_grad_sync = meshkit.rank() == 0
    loss_of(model(INPUTS)).backward()


@pytest.mark.parametrize(
    ("block", "kind", "words"),
    [
        (with_two_batches, ConfigError, "batches of 3 and 6 samples"),
        (with_a_seed_for_each_rank, MismatchError, "seed=1"),
        (with_a_model_outside_the_state, MismatchError, "put the model in the state"),
        (with_one_rank_under_no_sync, MismatchError, "left by no_sync"),
    ],
)
def test_a_step_with_no_one_right_gradient_raises_on_every_rank(lab, block, kind, words):
    def work(rank):
        model = DistributedDataParallel(make_net())
        for step in meshkit.steps({"model": model}, total=1):
            with step:
                block(model, step)

    for rank in lab.ranks(lambda rank: torch.optim and work(rank), 2):
        assert words in str(rank.error(kind))


def test_batches_that_every_size_divides_need_no_weights(lab):
    def work(rank):
        model, reference = DistributedDataParallel(make_net()), make_net()
        with torch.no_grad():  # a trial, which joins nothing
            model(INPUTS) if rank else None
        for step in meshkit.steps({"model": model}, total=1):
            with step:
                (loss_of(model(step.share(INPUTS))) + loss_of(model(step.share(INPUTS[:2])))).backward()
        (loss_of(reference(INPUTS)) + loss_of(reference(INPUTS[:2]))).backward()
        assert_gradients(model, reference)

    lab.values(lambda rank: torch.optim and work(rank), 2)


def test_buffers_are_rank_0s_at_a_commit_with_no_backward_pass(lab):
    def work(rank):
        model = DistributedDataParallel(torch.nn.BatchNorm1d(8).double())
        for step in meshkit.steps({"model": model, "loader": StepLoader([1], 1)}, total=2):
            with step, torch.no_grad():
                model.train(step.number == 0)
                for _ in range(1 + rank if model.training else rank):
                    model(INPUTS[rank::2])
        torch.testing.assert_close(model.module.running_mean, 0.1 * INPUTS[::2].mean(0))

    lab.values(lambda rank: torch.optim and work(rank), 2)


def test_no_sync_between_two_steps_raises():
    model = DistributedDataParallel(make_net())
    for step in meshkit.steps({"model": model}, total=1):
        with step:
            pass
        with model.no_sync(), pytest.raises(MeshError, match="move them into `with step:`"):
            loss_of(model(INPUTS)).backward()


@pytest.mark.heavy
@pytest.mark.timeout(600)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_inside_and_outside_the_wrapper(lab, backend):
    def work(rank):
        reference = make_net()
        loss_of(reference(INPUTS[:5])).backward()
        outside = torch.compile(DistributedDataParallel(make_net(), **TINY), backend=backend)
        inside = DistributedDataParallel(torch.compile(make_net(), backend=backend), **TINY)
        for step in meshkit.steps({"outside": outside, "inside": inside}, total=3):
            with step:
                for model in (outside, inside):
                    model.zero_grad()
                    loss_of(model(step.share(INPUTS[:5]))).backward()
                    assert_gradients(model, reference)
        return torch._dynamo.utils.counters["stats"]["unique_graphs"], flat(outside.parameters())

    ranks = lab.ranks(work, 2, TORCHINDUCTOR_CACHE_DIR=lab.directory / "cache")
    assert all(1 <= rank.value(500)[0] <= 2 and rank.stderr == "" for rank in ranks), ranks[0].stderr


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: DistributedDataParallel(torch.nn.SyncBatchNorm(3)), "module is a SyncBatchNorm"),
        (lambda: DistributedDataParallel(torch.nn.LazyLinear(3)), "module.weight has no shape yet"),
        (lambda: DistributedDataParallel(DistributedDataParallel(make_net())), "wrap the plain module"),
        (lambda: DistributedDataParallel(make_net(), process_group=object()), "leave out process_group"),
        (lambda: DistributedDataParallel(make_net(), [0, 1]), "several devices"),
    ],
)
def test_what_cannot_follow_the_ranks_is_refused(make, words):
    with pytest.raises(ConfigError, match=words):
        make()


def test_a_sparse_gradient_is_refused(lab):
    def work(rank):
        DistributedDataParallel(torch.nn.Embedding(4, 2, sparse=True))(torch.tensor([rank])).sum().backward()

    for rank in lab.ranks(lambda rank: torch.optim and work(rank), 2):
        assert "the gradient of weight is sparse" in str(rank.error(PayloadError))
