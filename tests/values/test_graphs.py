"""Guarded tensors in a world of one: how they read, and when a backward pass through them raises."""

import copy
import gc
import io
import pickle
import warnings
import weakref

import numpy as np
import pytest

import meshkit

from samples import Opaque

HINTS = r"differentiable=True.* or detach\(\)"


@pytest.fixture
def alone():
    with meshkit.connect(world_size=1) as group:
        yield group


def test_a_logged_loss_reads_as_before_and_keeps_no_graph(alone):
    import torch

    weight, saved = torch.ones(2, requires_grad=True), torch.full([2], 1.5)
    is_alive = weakref.ref(saved)
    loss = (weight * saved).sum()
    total, (gathered,) = alone.all_reduce(loss), alone.all_gather(loss)
    assert alone.mesh_reduce("", loss, lambda xs: (type(xs[0]), xs[0].requires_grad)) == (torch.Tensor, False)
    assert alone.mesh_reduce("", loss, np.mean) == 3
    del loss, saved
    gc.collect()
    assert is_alive() is None
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.save(total, file := io.BytesIO())
        copies = [copy.deepcopy(total), pickle.loads(pickle.dumps(total)), torch.load(io.BytesIO(file.getvalue()))]
        assert [(type(each), each.requires_grad) for each in (*copies, total.detach())] == [(torch.Tensor, False)] * 4
        numbers = [float(total), total.item(), total.numpy(), np.mean([total, gathered]), (total * 2).cpu().numpy() / 2]
        numbers += [torch.stack([total, gathered]).max(0).values.tolist(), torch.tensor([total])[0], int(total)]
        assert numbers == [3] * 8 and (f"{total:.1f}", repr(total)) == ("3.0", "tensor(3.)")
        assert alone.all_reduce(total).item() == alone.all_reduce_(total).item() == 3
    running, log = torch.zeros(()), torch.zeros(3)
    for step in range(3):
        running += total
        log[step] = total
    assert log.numpy().tolist() == [3] * 3
    with pytest.raises(meshkit.PayloadError, match=HINTS):
        (weight.sum() + log.sum()).backward()
    assert running.numpy() == 9 and all(
        not node or node.name().endswith("Grad") for node, _ in running.grad_fn.next_functions
    )


def test_what_a_function_computes_is_guarded_wherever_it_puts_it(alone):
    import torch

    weight, kept, log = torch.ones(2, requires_grad=True), [], torch.zeros(2)

    def fn(values):
        kept.extend([values[0], torch.ones(()), values[0].detach() * 2])
        log[0] += values[0].sum()
        return torch.distributions.Normal(torch.cat(values).mean(), torch.ones(3))

    for _ in range(2):
        normal = alone.mesh_reduce("", weight * 2, fn)
    for derived in (normal.log_prob(torch.zeros(3)), kept[0], log):
        with pytest.raises(meshkit.PayloadError, match="differentiable=True"):
            (weight.sum() + derived.sum()).backward()
    (weight.sum() * kept[1] + kept[2].sum()).backward()
    assert (log.numpy().tolist(), normal.mean.numpy().tolist()) == ([8, 0], [2] * 3)


def test_what_a_function_detaches_or_makes_of_other_values_is_a_constant(alone):
    import torch

    def fn(values):
        (value,) = values
        return value["loss"].detach() + 0, value["count"] + 0, torch.tensor(np.mean([value["loss"]])) + 0

    weight = torch.ones((), requires_grad=True)
    detached, count, through_numpy = alone.mesh_reduce("", {"loss": weight * 2, "count": torch.tensor(3.0)}, fn)
    (weight * detached * count).backward()
    assert weight.grad == 6
    with pytest.raises(meshkit.PayloadError, match="differentiable=True"):
        (weight + through_numpy).backward()


def test_only_what_had_a_graph_is_guarded_and_a_script_may_make_it_a_leaf(alone):
    import torch

    weight = torch.ones(2, requires_grad=True)
    value = {"output": weight * 2, "target": torch.ones(2)}
    for result in (alone.all_gather(value)[0], alone.all_reduce(value), alone.mesh_reduce("", value, list)[0]):
        (weight * result["target"]).double().type_as(result["output"]).sum().backward()
        (weight * result["output"].detach()).sum().backward()
        stage_input = result["output"].requires_grad_()
        stage_input.sum().backward()
        assert type(stage_input) is torch.Tensor and stage_input.grad.tolist() == [1, 1]
    part = weight.sum()
    loss = part + 1
    alone.all_reduce_(part)  # for the log
    loss.backward()
    alone.all_reduce_([weight]), alone.broadcast_(weight[:1])
    weight.sum().backward()


def test_a_parameter_that_is_handed_over_trains_and_one_that_is_gathered_raises(alone):
    import torch

    parameter = torch.nn.Parameter(torch.ones(2))
    alone.broadcast(parameter).sum().backward()
    (gathered,) = alone.all_gather(parameter)
    assert type(gathered) is torch.nn.Parameter
    with pytest.raises(meshkit.PayloadError, match=HINTS):
        gathered.sum().backward()


def test_a_pickle_cuts_no_graph_in_silence():
    import torch

    weight = torch.ones(2, requires_grad=True)
    with meshkit.connect(world_size=1, allow_pickle=True) as group:
        _, output, leaf = group.broadcast([Opaque(1), weight * 2, weight])
    assert leaf.is_leaf and leaf.requires_grad
    with pytest.raises(meshkit.PayloadError, match=HINTS):
        (weight * output).sum().backward()
