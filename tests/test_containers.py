"""Containers of the user's own classes, through the verbs that look inside them."""

import collections

import numpy as np
import pytest

import meshkit
from meshkit.codec.encode import encode

from samples import Batch, Encoding, Options, Output, Table, Tally, assert_same

MAPPINGS = {
    "attributes too": lambda array: Output(array),
    "its own __dict__": lambda array: Options(loss=array),
    "a wrapper": lambda array: Table(loss=array),
    "a UserDict": lambda array: Encoding({"loss": array}),
    "a ChainMap": lambda array: collections.ChainMap({"loss": array}),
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


def test_an_item_that_is_an_attribute_too_travels_once():
    assert len(encode(Output(np.ones(9)), 1 << 20, False).blocks) == 1
    with meshkit.connect(world_size=1) as group:
        options = group.broadcast(Options(lr=1))
    options.lr = 2
    assert options == {"lr": 2}


def test_no_result_holds_one_ranks_attribute_beside_everybodys_fields(pool):
    def check(group):
        rank = group.rank()
        tally = Tally(10 * rank, 10)
        assert (tally.accuracy, group.all_reduce(tally).accuracy, tally.accuracy) == (rank, 0.5, rank)

        batch, counted, weighted = Batch(np.ones(2), None), Encoding({"a": [1]}, rank), Table(a=np.ones(2))
        if rank:
            batch.size = 2
        weighted.weights = np.ones(2)
        for value, words in [
            (batch, "size: it is an attribute, and not a field"),
            (counted, "sequences: it is an attribute, and not a key"),
            (weighted, "weights: it is an attribute, and not a key"),
        ]:
            for fn in (meshkit.SUM, meshkit.CONCAT):
                with pytest.raises(meshkit.PayloadError, match=words):
                    group.mesh_reduce("", {"inside": value}, fn)
        return group.all_reduce(1)

    assert pool.run(2, check) == [2, 2]


def test_what_torchs_functions_return_keeps_its_names(pool):
    def check(group):
        import torch

        best = torch.tensor([[1.0, 5.0 * group.rank()]]).topk(1)
        joined = group.mesh_reduce("", best, meshkit.CONCAT)
        return joined.values.tolist(), joined.indices.tolist(), type(group.broadcast(best)) is type(best)

    assert pool.run(2, check) == [([[1], [5]], [[0], [1]], True)] * 2


def test_gather_rows_warns_of_indices_that_count_within_each_shard(lab):
    def work(rank):
        meshkit.gather_rows(["a", "b"], [[0, 1], [2, 0]][rank])
        return meshkit.gather_rows([rank] * (2 + rank), range(2 + rank))

    ranks = lab.ranks(work, 2)
    assert [(rank.value(), rank.stderr.count("every rank's index is 0, 1, 2")) for rank in ranks] == [
        ([0, 0, 1], 1),
        ([0, 0, 1], 0),
    ]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda group: group.all_reduce_(iter([np.ones(1)])), r"Make it a list\(\.\.\.\)$"),
        (lambda group: group.broadcast_({"a": np.ones(1)}.values()), r"Make it a list\(\.\.\.\)$"),
        (lambda group: group.broadcast(collections.defaultdict(lambda: 0)), "default_factory is not a class"),
        (lambda group: group.all_reduce([np.datetime64(1, "s")]), r"cannot take the sum of value\[0\], a date"),
        (lambda group: group.gather_rows({1, 2}, [0, 1]), "of type set. Only lists, and arrays and tensors"),
    ],
)
def test_near_misses_are_told_their_cure(call, words):
    with meshkit.connect(world_size=1) as group, pytest.raises(meshkit.PayloadError) as raised:
        call(group)
    raised.match(words)
    assert str(raised.value).count("cannot") <= 1
