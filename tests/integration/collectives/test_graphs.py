"""A backward pass that reaches a verb's result raises, and nothing else about that result has changed."""

import pickle

import pytest

import meshkit
from integration.compat.test_horovod import on_ranks

HINTS = r"differentiable=True.* or detach\(\)"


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

        from integration.collectives.test_graphs import VERBS

        weight = torch.ones(length, requires_grad=True)
        for name, verb in [*VERBS.items(), ("torch.cat", lambda group, x: group.mesh_reduce("", x, torch.cat))]:
            with torch.no_grad():
                assert not verb(group, weight * 1).requires_grad, name
            (weight.sum() + verb(group, weight.detach()).sum()).backward()
            for x in (weight, weight * 2):
                with pytest.raises(meshkit.PayloadError, match=HINTS):
                    (weight.sum() + verb(group, x).sum()).backward()
            with pytest.raises(meshkit.PayloadError, match=HINTS):
                torch.autograd.grad(weight.sum() + verb(group, weight * 2).sum(), weight)
        for is_async in (False, True):
            view = (weight * 1).split(1)[0]
            outcome = group.broadcast_(view, async_op=is_async)
            with pytest.raises(RuntimeError, match=f"{HINTS}|modified inplace"):
                (outcome.result() if is_async else outcome).sum().backward()

    pool.run(2, check, tiny=True, reuse=True)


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
            with pytest.raises(meshkit.PayloadError, match=HINTS):
                (weight.sum() + call(weight * 2).sum()).backward()
        value = [weight, weight * 2, weight.detach(), torch.nn.Parameter(weight)]
        wanted = [(type(each), each.requires_grad, each.is_leaf) for each in pickle.loads(pickle.dumps(value))]
        with torch.no_grad():
            results = [hvd.broadcast_object(value), *hvd.allgather_object(value)]
        for result in results:
            assert [(type(each), each.requires_grad, each.is_leaf) for each in result] == wanted
            sum(result).sum().backward()

    on_ranks(pool, 2, rank)
