"""A backward pass that reaches a verb's result raises, and nothing else about that result has changed."""

import copy
import gc
import io
import pickle
import warnings
import weakref

import numpy as np
import pytest

import meshkit
from integration.compat.test_horovod import on_ranks

from samples import Opaque

CURES = r"differentiable=True.* or detach\(\)"


def by_message(group, x):
    incoming = group.irecv(1 - group.rank())
    group.send(x, 1 - group.rank())
    return incoming.result()


VERBS = {
    "all_gather": lambda group, x: group.all_gather(x)[1],
    "all_gather of a dict": lambda group, x: group.all_gather({"x": [x] * 40})[0]["x"][39],
    "gather": lambda group, x: [group.gather(x, root=root) for root in (0, 1)][group.rank()][0],
    "broadcast": lambda group, x: group.broadcast(x if group.rank() else None, root=1),
    "scatter": lambda group, x: group.scatter([x, x]),
    "all_to_all": lambda group, x: group.all_to_all([x, x])[0],
    "recv": by_message,
    "all_reduce": lambda group, x: group.all_reduce(x),
    "all_reduce of a scalar": lambda group, x: group.all_reduce(x.sum(), op="mean"),
    "all_reduce of a dict": lambda group, x: group.all_reduce({"x": x, "n": 1})["x"],
    "all_reduce of a tuple": lambda group, x: group.all_reduce((x, x.sum()))[1],
    "reduce": lambda group, x: [group.reduce(x, root=root) for root in (0, 1)][group.rank()],
    "reduce_scatter": lambda group, x: group.reduce_scatter(x),
    "mesh_reduce with SUM": lambda group, x: group.mesh_reduce("", x, meshkit.SUM),
    "mesh_reduce with CONCAT": lambda group, x: group.mesh_reduce("", x, meshkit.CONCAT),
    "mesh_reduce with a function": lambda group, x: group.mesh_reduce("", x, lambda xs: {"x": xs[0] * xs[1]})["x"],
    "gather_rows": lambda group, x: group.gather_rows(x, range(group.rank(), 2 * len(x), 2)),
    "SUM of a list": lambda group, x: meshkit.SUM([x, x]),
    "all_reduce_": lambda group, x: group.all_reduce_(x * 1),
    "all_reduce_ of a view": lambda group, x: group.all_reduce_([(x * 1)[:1]])[0],
    "broadcast_": lambda group, x: group.broadcast_({"x": x * 1}, async_op=True).result()["x"],
}


@pytest.mark.parametrize("length", [2, 300])
def test_every_verb_raises_in_the_backward_pass_unless_there_was_no_graph(pool, length):
    def check(group):
        import torch

        from integration.test_graphs import VERBS

        weight = torch.ones(length, requires_grad=True)
        for name, verb in [*VERBS.items(), ("torch.cat", lambda group, x: group.mesh_reduce("", x, torch.cat))]:
            with torch.no_grad():
                assert not verb(group, weight * 1).requires_grad, name
            (weight.sum() + verb(group, weight.detach()).sum()).backward()
            for x in (weight, weight * 2):
                with pytest.raises(meshkit.PayloadError, match=CURES):
                    (weight.sum() + verb(group, x).sum()).backward()
            with pytest.raises(meshkit.PayloadError, match=CURES):
                torch.autograd.grad(weight.sum() + verb(group, weight * 2).sum(), weight)
        for is_async in (False, True):
            view = (weight * 1).split(1)[0]
            outcome = group.broadcast_(view, async_op=is_async)
            with pytest.raises(RuntimeError, match=f"{CURES}|modified inplace"):
                (outcome.result() if is_async else outcome).sum().backward()

    pool.run(2, check, tiny=True, reuse=True)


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
    with pytest.raises(meshkit.PayloadError, match=CURES):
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
    with pytest.raises(meshkit.PayloadError, match=CURES):
        gathered.sum().backward()


def test_a_pickle_cuts_no_graph_in_silence():
    import torch

    weight = torch.ones(2, requires_grad=True)
    with meshkit.connect(world_size=1, allow_pickle=True) as group:
        _, output, leaf = group.broadcast([Opaque(1), weight * 2, weight])
    assert leaf.is_leaf and leaf.requires_grad
    with pytest.raises(meshkit.PayloadError, match=CURES):
        (weight * output).sum().backward()


def test_horovods_forms_without_a_gradient_raise_and_its_objects_keep_requires_grad(pool):
    def rank(hvd, torch):
        weight = torch.ones(2, requires_grad=True)
        for call in (
            hvd.allreduce_,
            lambda x: hvd.broadcast_(x, 0),
            lambda x: hvd.synchronize(hvd.allreduce_async(x)),
            lambda x: hvd.synchronize(hvd.allreduce_async_(x)),
            lambda x: hvd.synchronize(hvd.allgather_async(x)),
            lambda x: hvd.synchronize(hvd.broadcast_async(x, 0)),
            lambda x: hvd.synchronize(hvd.alltoall_async(x))[0],
            lambda x: hvd.synchronize(hvd.reducescatter_async(x)),
            lambda x: hvd.sparse_allreduce_async(x.to_sparse())().to_dense(),
        ):
            with pytest.raises(meshkit.PayloadError, match=CURES):
                (weight.sum() + call(weight * 2).sum()).backward()
        value = [weight, weight * 2, weight.detach(), torch.nn.Parameter(weight)]
        wanted = [(type(each), each.requires_grad, each.is_leaf) for each in pickle.loads(pickle.dumps(value))]
        with torch.no_grad():
            results = [hvd.broadcast_object(value), *hvd.allgather_object(value)]
        for result in results:
            assert [(type(each), each.requires_grad, each.is_leaf) for each in result] == wanted
            sum(result).sum().backward()

    on_ranks(pool, 2, rank)
