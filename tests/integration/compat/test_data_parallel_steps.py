"""A script with the wrapper and the loader, through losses and arrivals, against the same script on one process."""

import itertools
import os
import signal

import numpy as np
import pytest

import meshkit
from meshkit.core.group_state import GroupState

import gpus
from harness import Lab, free_port, heavy, until

torch = pytest.importorskip("torch")

from meshkit.compat.torch import DistributedDataParallel, StepLoader  # noqa: E402

import torch_training  # noqa: E402
from torch_training import assert_close, flat, make_dataset, make_net  # noqa: E402

cross_entropy = torch.nn.functional.cross_entropy
TOTAL, EVERY = 4, 3


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_call(number, moment):
    """As the process opens, or as it completes, its so-manieth call."""
    method, count = getattr(GroupState, moment), itertools.count(1)

    def counted(state, call):
        if next(count) == number:
            die()
        method(state, call)

    setattr(GroupState, moment, counted)


def run_with_deaths(lab, deaths, min_size):
    """Three ranks. `deaths` has the call at which a first rank dies. Returns the results, and how many died."""
    variables, saved = {"MASTER_PORT": free_port()}, lab.directory / "saved.pt"

    def work(rank, is_first=True):
        assert torch.optim  # so that the rank is forked with that imported
        if is_first and rank in deaths:
            die_at_call(*deaths[rank])
        return torch_training.train(TOTAL, EVERY, path=saved, seed=rank, min_size=min_size)

    ranks, dead = dict(enumerate(lab.ranks(work, 3, **variables))), set()

    def has_ended():
        for number, rank in list(ranks.items()):
            if rank.popen.poll() == -signal.SIGKILL:
                dead.add(number)
                del ranks[number]
                if min_size == 3 or number == 0:  # rank 0 may not have passed on its state
                    (ranks[number],) = lab.ranks(lambda rank: work(rank, False), 3, only=[number], **variables)
        return not any(rank.running for number, rank in ranks.items() if number not in dead | deaths.keys())

    until(has_ended, "the job's end")
    # A replacement that comes too late has no result.
    results = [rank.value() for number, rank in ranks.items() if number not in deaths]
    for number in deaths.keys() - dead:
        if ranks[number].wait() == -signal.SIGKILL:
            dead.add(number)
    return results, len(dead), flat(torch.load(saved).values())


@pytest.fixture(scope="module")
def oracles(tmp_path_factory):
    """One process's result; its weights at the checkpoint; and the result of three undisturbed ranks."""
    with Lab(tmp_path_factory.mktemp("oracles")) as lab:
        alone = lab.call(lambda: torch.optim and [torch_training.undisturbed(n, EVERY) for n in (TOTAL, EVERY)])
        (three, *_), _, _ = run_with_deaths(lab, {}, 3)
        at_the_end, at_the_checkpoint = alone.value()
    assert_close(three, at_the_end)
    return at_the_end, at_the_checkpoint[0], three


def check_deaths(directory, oracles, deaths, min_size):
    """Returns whether all the deaths took place."""
    directory.mkdir()
    with Lab(directory) as lab:
        results, dead, saved = run_with_deaths(lab, deaths, min_size)
    at_the_end, at_the_checkpoint, three = oracles
    np.testing.assert_allclose(saved, at_the_checkpoint[: len(saved)], rtol=0, atol=1e-9)
    for result in results:
        assert_close(result, at_the_end)
        assert np.array_equal(result[0], results[0][0])
        if min_size == 3:  # all but the score, since a task does not wait for replacements
            assert np.array_equal(result[0][:-1], three[0][:-1])
    return dead == len(deaths)


@pytest.mark.parametrize(("victim", "call", "min_size"), [(1, 9, 1), *heavy((0, 16, 3))])
def test_a_loss_in_a_backward_pass_leaves_the_result_of_one_process(tmp_path, oracles, victim, call, min_size):
    assert check_deaths(tmp_path / "job", oracles, {victim: (call, "open")}, min_size)


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("min_size", "moment"), [(3, "open"), (1, "complete")])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_loss_at_every_call(tmp_path, oracles, victim, min_size, moment):
    for call in itertools.count(1):
        if not check_deaths(tmp_path / str(call), oracles, {victim: (call, moment)}, min_size):
            break
    assert call > 6 * TOTAL


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize("survivor", [0, 2])
def test_a_second_loss_at_every_call_of_a_replacements_arrival(tmp_path, oracles, survivor):
    """One of the two is the donor."""
    for call in range(16, 34):
        assert check_deaths(tmp_path / str(call), oracles, {1: (16, "open"), survivor: (call, "open")}, 3)


def test_a_world_of_one_with_workers_equals_plain_torch(lab, oracles):
    result = lab.call(lambda: torch.optim and torch_training.train(TOTAL, EVERY, workers=1)).value()
    assert np.array_equal(result[0], oracles[0][0])


# ---- What scripts do around the backward pass ----


def scaled_and_clipped(model, optimizer, state, step, x, y):
    """Step 1 overflows on the rank that has the batch's first sample."""
    overflow = float("inf") if step.number == 1 and meshkit.rank() == 0 else 1.0
    state["scaler"].scale(cross_entropy(model(x), y) * overflow).backward()
    state["scaler"].unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def accumulated_within_a_step(model, optimizer, state, step, x, y):
    *first, last = zip(x.split(2), y.split(2), strict=True)  # the ranks have unequal numbers of them
    for inputs, labels in first:
        with model.no_sync():
            loss = cross_entropy(model(inputs), labels, reduction="sum") / len(x)
        loss.backward()
    (cross_entropy(model(last[0]), last[1], reduction="sum") / len(x)).backward()


def accumulated_across_steps(model, optimizer, state, step, x, y):
    model.require_backward_grad_sync = step.number % 3 == 2
    cross_entropy(model(x), y).backward()


def unfrozen_later(model, optimizer, state, step, x, y):
    model.module[2].requires_grad_(step.number >= 2)
    cross_entropy(model(x), y).backward()


def with_a_gradient_penalty(model, optimizer, state, step, x, y):
    output = model(x.requires_grad_())
    (slopes,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    (cross_entropy(output, y) + slopes.square().sum(1).mean()).backward()


def train_with(block, after=lambda step: None, **options):
    model = DistributedDataParallel(make_net(), bucket_cap_mb=1e-4)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=block is scaled_and_clipped)
    loader = StepLoader(make_dataset(), 11, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "scaler": scaler}
    for step in meshkit.steps(state, total=6, **options):
        with step:
            block(model, optimizer, state, step, *loader[step][:2])
            after(step)
        if step.committed and (block is not accumulated_across_steps or step.number % 3 == 2):
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return flat(model.parameters()), scaler.get_scale()


BLOCKS = [scaled_and_clipped]
BLOCKS += heavy(accumulated_across_steps, accumulated_within_a_step, unfrozen_later, with_a_gradient_penalty)


@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_gives_the_result_of_one_process_through_a_loss_and_an_arrival(lab, block):
    def work(rank, dies=True):
        assert torch.optim
        return train_with(block, lambda step: dies and (rank, step.number) == (0, 4) and die(), min_size=3)

    variables, alone = {"MASTER_PORT": free_port()}, lab.call(lambda: torch.optim and train_with(block))
    victim, *ranks = lab.ranks(work, 3, **variables)
    assert victim.wait() == -signal.SIGKILL, victim.stderr
    ranks += lab.ranks(lambda rank: work(rank, False), 3, only=[0], **variables)
    for rank in ranks:
        assert_close(rank.value(), alone.value())
        assert "nobody has read" not in rank.stderr


@pytest.mark.heavy
def test_batch_norm_and_autocast_end_as_in_an_undisturbed_run(lab):
    def work(rank, dies):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8))
        model, loader = DistributedDataParallel(net), StepLoader(make_dataset(), 9)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in meshkit.steps({"model": model, "optimizer": optimizer}, total=4, min_size=2):
            with step:
                x, y, _ = loader[step]
                with torch.autocast("cpu", torch.bfloat16):
                    loss = cross_entropy(model(x.float()), y)
                if dies and (rank, step.number) == (0, 2):
                    die()
                loss.backward()
            if step.committed:
                optimizer.step()
                optimizer.zero_grad()
        return {name: tensor.tolist() for name, tensor in model.state_dict().items()}

    expected, variables = lab.values(lambda rank: work(rank, False), 2), {"MASTER_PORT": free_port()}
    victim, survivor = lab.ranks(lambda rank: work(rank, True), 2, **variables)
    assert victim.wait() == -signal.SIGKILL, victim.stderr
    (replacement,) = lab.ranks(lambda rank: work(rank, False), 2, only=[0], **variables)
    assert survivor.value() == replacement.value() == expected[0] == expected[1]
    assert expected[0]["module.1.num_batches_tracked"] == 4


@pytest.mark.heavy
def test_gradients_on_a_gpu_go_through_nccl_in_each_view(lab, either):
    def work(rank):
        gpus.attach()
        net, dataset = make_net(), make_dataset()
        for layer in net[::2]:
            layer.weight, layer.bias = (torch.nn.Parameter(each.detach().cuda()) for each in (layer.weight, layer.bias))
        model, gradients = DistributedDataParallel(net, bucket_cap_mb=1e-4), []
        for step in meshkit.steps({"model": model}, total=3):
            with step:
                model.zero_grad()
                loss = model(step.share(dataset[: 7 - 3 * step.number][0]).cuda()).square().mean()
                if (rank, step.number) == (0, 1):
                    net[0].weight.register_hook(lambda _: die())
                loss.backward()
            if step.committed:
                gradients.append(flat(parameter.grad.cpu() for parameter in net.parameters()))
        return gradients, gpus.is_real() or gpus.words().count("launch") >= 3 * 3

    _, *survivors = lab.ranks(work, 3, MESHKIT_NCCL="on", **either)
    net, inputs = make_net(), make_dataset()[:][0]
    expected = [flat(torch.autograd.grad(net(inputs[:n]).square().mean(), net.parameters())) for n in (7, 4, 1)]
    for survivor in survivors:
        gradients, has_used_nccl = survivor.value()
        np.testing.assert_allclose(gradients, expected, rtol=0, atol=1e-9)
        assert has_used_nccl
