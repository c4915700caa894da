"""What the verbs make of unusual containers, in a world of one."""

import collections

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import meshkit
from meshkit.values.codec.encode import encode

from samples import (
    Options,
    Output,
)


def test_an_item_that_is_an_attribute_too_travels_once():
    assert len(encode(Output(np.ones(9)), 1 << 20, False).blocks) == 1
    with meshkit.connect(world_size=1) as group:
        options = group.broadcast(Options(lr=1))
    options.lr = 2
    assert options == {"lr": 2}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda group: group.all_reduce_(iter([np.ones(1)])), r"Make it a list\(\.\.\.\)$"),
        (lambda group: group.broadcast_({"a": np.ones(1)}.values()), r"Make it a list\(\.\.\.\)$"),
        (lambda group: group.all_reduce_({float("nan"): np.ones(1), float("nan"): np.ones(1)}), "keys .* print alike"),
        (lambda group: group.all_reduce_(sliding_window_view(np.ones(9), 3, writeable=True)), "overlaps itself"),
        (lambda group: group.broadcast(collections.defaultdict(lambda: 0)), "default_factory is not a class"),
        (lambda group: group.all_reduce([np.datetime64(1, "s")]), r"cannot take the sum of value\[0\], a date"),
        (lambda group: group.gather_rows({1, 2}, [0, 1]), "of type set, which has no rows. Lists, tuples of strings"),
    ],
)
def test_near_misses_are_told_what_to_do(call, words):
    with meshkit.connect(world_size=1) as group, pytest.raises(meshkit.PayloadError) as raised:
        call(group)
    raised.match(words)
    assert str(raised.value).count("cannot") <= 1


@pytest.mark.parametrize("leaf", [np.ones(1000), np.ones(0), [], 1.5])
def test_the_in_place_verbs_refuse_a_huge_value_without_walking_it(leaf):
    value = [[[[leaf] * 1000] * 1000] * 1000] * 1000
    with meshkit.connect(world_size=1, max_payload_size=10_000) as group:
        for verb in (group.all_reduce_, group.broadcast_, lambda x: group.all_reduce_(x, async_op=True).result()):
            with pytest.raises(
                meshkit.PayloadError, match="changes only" if type(leaf) is float else "max_payload_size"
            ):
                verb(value)
