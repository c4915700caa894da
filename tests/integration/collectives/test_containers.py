"""Containers of the user's own classes, through the verbs that look inside them."""

import collections
import itertools
import types

import numpy as np
import pytest

import meshkit

from samples import (
    Batch,
    Box,
    Encoding,
    Labelled,
    Ledger,
    Options,
    Output,
    Percent,
    Point,
    Spaced,
    Table,
    Tally,
    Turned,
    assert_same,
)

MAPPINGS = {
    "attributes too": lambda array: Output(array),
    "its own __dict__": lambda array: Options(loss=array),
    "a wrapper": lambda array: Table(loss=array),
    "a UserDict": lambda array: Encoding({"loss": array}),
    "one that adds up": lambda array: Ledger(loss=array),
    "a defaultdict": lambda array: collections.defaultdict(list, loss=array),
}


@pytest.mark.parametrize("kind", MAPPINGS)
@pytest.mark.parametrize("rows", [2, 2000])
def test_mappings_keep_their_class_and_the_callers_is_not_touched(pool, kind, rows):
    make = MAPPINGS[kind]

    def check(group):
        rank, ramp = group.rank(), np.arange(2.0 * rows)
        mine, shard = make(ramp * (rank + 1)), make(ramp[rank::2])
        for result, wanted in [
            (group.all_reduce(mine), ramp * 3),
            (meshkit.SUM([mine, mine]), ramp * 2 * (rank + 1)),
            (group.reduce_scatter(mine), np.split(ramp * 3, 2)[rank]),
            (group.mesh_reduce("", mine, meshkit.CONCAT), np.concatenate([ramp, ramp * 2])),
            (group.gather_rows(shard, range(rank, 2 * rows, 2)), ramp),
            (group.broadcast(mine, root=1), ramp * 2),
        ]:
            assert type(result) is type(mine)
            assert_same(result["loss"], wanted)
            assert not hasattr(mine, "loss") or result.loss is result["loss"]
        assert_same([mine["loss"], shard["loss"]], [ramp * (rank + 1), ramp[rank::2]])

    pool.run(2, check, reuse=True, tiny=True)


def test_no_method_of_a_container_runs_on_its_result(pool):
    def check(group):
        box, spaced = Box[list](np.ones(2)), Spaced(a=np.ones(2))
        shares = group.reduce_scatter([box, spaced, collections.ChainMap({}, {"a": np.ones(2)})])
        assert_same([box.item, spaced["a"]], [np.ones(2)] * 2)
        assert_same(shares, [Box(np.full(1, 2.0)), {"a": np.full(1, 2.0)}, {"a": np.full(1, 2.0)}])
        return group.all_reduce(Percent(a=1))["a"]

    assert pool.run(2, check) == [200, 200]


def test_a_rank_that_cannot_rebuild_a_value_leaves_nobody_on_the_ring(pool):
    def check(group):
        only_here = type("OnlyHere", (dict,), {}) if group.rank() else dict
        with pytest.raises(meshkit.MeshError, match="OnlyHere is not loaded here") as raised:
            group.all_reduce(only_here(a=np.ones(100_000)))
        return type(raised.value), group.all_reduce(1)

    assert pool.run(2, check) == [(meshkit.PayloadError, 2)] * 2


def test_sets_and_dicts_among_the_attributes_are_equal_in_any_order(pool):
    def check(group):
        colliding = [0, 8, 16][:: 1 - 2 * group.rank()]
        labelled = Labelled(np.ones(20_000))
        labelled.names, labelled.codes = set(colliding), dict.fromkeys(colliding, "label")
        return list(labelled.names), group.all_reduce(labelled).hits[0]

    (first_order, first), (second_order, second) = pool.run(2, check)
    assert (first_order != second_order, first, second) == (True, 2, 2)


def test_an_async_call_takes_the_arrays_that_its_list_holds_at_the_time(pool, flags):
    def check(group):
        arrays, bucket, futures = [np.ones(2) for _ in range(4)], [], []
        if group.rank():
            flags.wait("queued")
        for array in arrays:
            bucket.append(array)
            futures.append(group.all_reduce_(bucket, async_op=True))
            bucket.clear()
        flags.set("queued")
        return all(future.result() is bucket for future in futures), np.sum(arrays)

    assert pool.run(2, check) == [(True, 16)] * 2


def test_autograd_notices_a_change_in_place(pool):
    def check(group):
        import torch

        for change in (group.all_reduce_, lambda x: group.broadcast_(x, root=0)):
            weight, x = torch.ones(2, requires_grad=True), torch.ones(2)
            loss = (weight * x).sum()
            change(x)
            if group.rank():
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    loss.backward()
        with torch.inference_mode():
            frozen = torch.ones(2)
        return group.all_reduce_(frozen).tolist()

    assert pool.run(2, check) == [[2, 2]] * 2


def test_sparse_tensors_are_refused_where_they_cannot_go(pool):
    def check(group):
        import torch

        sparse = torch.eye(2).to_sparse()
        for call in (group.all_reduce, lambda value: group.gather_rows(value, [0, 2])):
            with pytest.raises(meshkit.PayloadError, match="to_dense"):
                call(sparse)
        return list(group.mesh_reduce("", sparse, meshkit.CONCAT).shape)

    assert pool.run(2, check) == [[4, 2]] * 2


def test_no_result_holds_one_ranks_attribute_beside_everybodys_fields(pool):
    def check(group):
        rank = group.rank()
        tally = Tally(10 * rank, 10)
        assert (tally.accuracy, group.all_reduce(tally).accuracy, tally.accuracy) == (rank, 0.5, rank)

        extras = [2, "ab"[rank], [None, 5][rank], {"n": rank}, np.ones(2), np.ones(()), [np.ones(2)]]
        for extra, fn in itertools.product(extras, (meshkit.SUM, meshkit.CONCAT)):
            for value in (Batch(np.ones(2), None), Table(a=np.ones(2)), Percent(a=np.ones(2))):
                value.extra = extra
                with pytest.raises(meshkit.PayloadError, match=r"value\[0\].extra: it is an attribute, and not a"):
                    group.mesh_reduce("", (value,), fn)
        with pytest.raises(meshkit.PayloadError, match="_sequences"):
            group.all_reduce(Encoding({"a": 1}, rank))
        assert group.all_reduce([Point, Turned][rank](x=1, y=2)) == Point(2, 4)
        return group.all_reduce(1)

    assert pool.run(2, check) == [2, 2]


def test_what_torchs_functions_return_keeps_its_names(pool):
    def check(group):
        import torch

        best = torch.tensor([[1.0, 5.0 * group.rank()]]).topk(1)
        joined = group.mesh_reduce("", best, meshkit.CONCAT)
        return joined.values.tolist(), joined.indices.tolist(), type(group.broadcast(best)) is type(best)

    assert pool.run(2, check) == [([[1], [5]], [[0], [1]], True)] * 2


def test_dataclasses_and_registered_classes_are_changed_in_place(pool):
    pytest.importorskip("torch", minversion="2.2")

    def check(group):
        from values.test_pytree import registered_class

        rank, Pack = group.rank(), registered_class()
        value = Labelled({"pack": Pack([np.ones(2)], "static"), "queue": collections.deque([np.full(2, rank + 1.0)])})
        assert group.all_reduce_(value) is value
        assert_same([value.hits["pack"].items[0], value.hits["queue"][0]], [np.full(2, 2.0), np.full(2, 3.0)])
        with pytest.raises(meshkit.MismatchError, match="static fields"):
            group.all_reduce_(Pack([np.ones(2)], rank))
        with pytest.raises(meshkit.MismatchError):
            group.all_reduce_([Point, Turned][rank](x=np.ones(1), y=np.zeros(1)))
        value.hidden = np.ones(2)
        with pytest.raises(meshkit.PayloadError, match=r"value\.hidden: it is an attribute"):
            group.broadcast_(value)

    pool.run(2, check, reuse=True)


def test_the_order_in_which_a_namespace_got_its_fields_does_not_count(pool):
    def work(group):
        names = "ab" if group.rank() else "ba"
        value = types.SimpleNamespace(**{name: np.full(2, float(ord(name))) for name in names})
        group.all_reduce_(value)
        return (value.a / group.world_size()).tolist(), (value.b / group.world_size()).tolist()

    assert pool.run(2, work) == [([97, 97], [98, 98])] * 2
