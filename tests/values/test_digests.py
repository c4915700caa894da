"""Digests are equal exactly where values are, whatever the process, the order of keys or the layout of memory."""

import argparse
import collections
import copy
import dataclasses
import datetime
import itertools
import random
import re
import sys
import threading

import numpy as np
import pytest

from meshkit import PayloadError
from meshkit.values import digests


def digest(value):
    return digests.digest_of(digests.digest_leaves(value))


@dataclasses.dataclass
class Config:
    rate: float


class Plain:
    def __init__(self, x):
        self.x = x


def assert_all_differ_and_copies_do_not(values):
    for one, other in itertools.combinations(values, 2):
        assert digest(one) != digest(other), (one, other)
    for value in values:
        assert digest(value) == digest(copy.deepcopy(value)), value


def test_values_that_differ_in_any_way_have_different_digests():
    grid, pair = np.arange(6.0).reshape(2, 3), collections.namedtuple("Pair", "a b")
    assert_all_differ_and_copies_do_not([
        None, 0, False, 0.0, -0.0, float("nan"), 10**5000, 1j, 2j, "", b"", "a", "\ud800", b"a", [], (), {}, set(),
        [1, 2], [2, 1], (1, 2), [[1], 2], {1, 2}, {1, 3}, {"a": 1, "b": 2}, {"a": 2, "b": 1}, {1: 0}, {"1": 0},
        list(range(100)), list(range(100))[::-1], pair(1, 2), collections.deque([1]), collections.deque([2]),
        grid, grid.T, grid[::-1], grid.reshape(3, 2), grid.view("i8"), np.zeros(0), np.zeros((0, 1)), np.float32(0),
        np.ma.masked_equal(grid, 1), np.ma.masked_equal(grid, 2), np.array([1], object), np.array([2], object),
        np.array(["2020"], "M8[D]"), Config(1.0), Config(2.0), Plain(1), Plain(2), argparse.Namespace(x=1), int, len,
        re.compile("a"), re.compile("b"), np.add, np.negative, np.longdouble(1), np.longdouble(-1), np.clongdouble(1j),
        np.clongdouble(2j), np.array([(1, 2)], "u1,f8"), np.array([(1, 3)], "u1,f8"),
        datetime.date(2020, 1, 2), random.Random(0), random.Random(1), *map(np.random.default_rng, (0, 1)),
    ])  # fmt: skip


def test_tensors_modules_and_optimizers():
    import torch

    models = [torch.nn.Linear(2, 2) for _ in range(2)]
    optimizers = [torch.optim.Adam(models[0].parameters(), rate) for rate in (0.1, 0.2)]
    x = torch.eye(2)
    tensors = [x, x.bfloat16(), x.half(), x.flip(0), x.to_sparse(), x.flip(0).to_sparse(), x[0, 0], x.dtype]
    assert_all_differ_and_copies_do_not([*tensors, *models, *optimizers, *(model.state_dict() for model in models)])
    assert digest(torch.nn.Parameter(x)) == digest(x)
    with pytest.raises(PayloadError, match=r"cannot compare value\['w'\]: it is .*meta"):
        digest({"w": torch.empty(1, device="meta")})


def test_frames():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": [1, 2], "b": ["x", "y"]})
    assert_all_differ_and_copies_do_not([frame, frame[::-1], frame.assign(b=["x", "z"]), frame[["b", "a"]], frame.a])


def test_arrow_data_counts_by_its_rows_and_a_difference_names_its_column():
    import pyarrow as pa

    rows = {"text": ["a", None, "ccc", "dd"], "ids": [[1], [], None, [2, 3]], "flag": [True, None, False, True]}
    table = pa.table(rows)
    same = [table.slice(0, 3), table.take([0, 1, 2]), pa.concat_tables([table.slice(0, 1), table.slice(1, 2)])]
    first, *others = map(digests.digest_leaves, same)
    assert others == [first] * 2
    changed = digests.digest_leaves(pa.table(rows | {"ids": [[1], [], [], []]}).slice(0, 3))
    assert [path for path in first if first[path] != changed[path]] == [" (column 1, 'ids')"]


def test_large_arrays_notice_one_bit_and_swapped_pieces_but_not_their_layout():
    array = np.random.default_rng(0).integers(0, 256, (3, digests._PIECE), "u1")
    flipped = array.copy()
    flipped[-1, -1] ^= 1
    assert len({digest(array), digest(array[[1, 0, 2]]), digest(flipped)}) == 3
    assert digest(array) == digest(np.asfortranarray(array))


@pytest.mark.parametrize("dtype", [np.longdouble, np.clongdouble, np.dtype("u1,f8,(2,)g", align=True)])
def test_every_byte_counts_but_padding(dtype):
    original = np.ones(1, dtype)
    for index in range(original.nbytes):
        changed = np.frombuffer(bytearray(original.view("u1").tobytes()), dtype)
        changed.view("u1")[index] ^= 1
        with np.errstate(invalid="ignore"):
            assert (digest(changed) == digest(original)) == bool(changed == original), index


def test_modules_and_a_dicts_views():
    assert len(set(map(digest, [re, sys, {1: 2}.values(), {1: 3}.values(), {1: 2}.items(), {1: 3}.items()]))) == 6


def test_the_order_of_keys_and_the_sharing_of_strings_do_not_count(lab):
    text = "a long string " * 10
    assert digest({"a": 1, "b": 2}) == digest(collections.OrderedDict(b=2, a=1))
    assert digest([text] * 100) == digest([text[:1] + text[1:] for _ in range(100)])
    code = "from meshkit.values.digests import *; print(digest_of(digest_leaves({frozenset('abc'): set('defgh')})))"
    runs = [lab.start([sys.executable, "-c", code], PYTHONHASHSEED=seed) for seed in (1, 2)]
    assert runs[0].succeed() == runs[1].succeed()


def test_what_cannot_be_compared_is_refused_with_its_path():
    loop = []
    loop.append(loop)
    for value, words in [
        ({"a": [threading.Lock()]}, r"value\['a'\]\[0\]: TypeError: cannot pickle"),
        (loop, "contains itself"),
        ((x for x in loop), r"Pass list\(...\) of it"),
        ({float("nan"): 1, float("nan"): 2}, "print alike"),
    ]:
        with pytest.raises(PayloadError, match=words):
            digest(value)
