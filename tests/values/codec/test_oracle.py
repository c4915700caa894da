"""Generated values against pickle, and generated reductions against plain Python."""

import collections
import dataclasses
import io
import pickle
import random

import numpy as np
import pytest

import meshkit
from meshkit.values.codec import columns

import generated
from generated import Values, described
from harness import heavy


def through_pickle(value):
    """Plain pickle, helped only to name the generated classes."""
    classes, buffer = [*generated.RECORDS, *generated.ENUMS], io.BytesIO()
    pickler = pickle.Pickler(buffer, 5)
    pickler.persistent_id = lambda item: classes.index(item) if isinstance(item, type) and item in classes else None
    pickler.dump(value)
    unpickler = pickle.Unpickler(io.BytesIO(buffer.getvalue()))
    unpickler.persistent_load = classes.__getitem__
    return unpickler.load()


def check_gather(group, seed, with_pickle):
    values = [Values(seed * 100 + rank, with_pickle).value() for rank in range(group.world_size())]
    for got, sent in zip(group.all_gather(values[group.rank()]), values, strict=True):
        assert described(got) == described(through_pickle(sent)), f"seed {seed}"


@pytest.mark.parametrize("chunk", [columns.CHUNK, 50])
@pytest.mark.parametrize("with_pickle", [False, True])
@pytest.mark.parametrize("seeds", [range(60), *heavy(range(60, 200))])
def test_a_value_arrives_as_it_does_through_pickle(monkeypatch, with_pickle, chunk, seeds):
    monkeypatch.setattr(columns, "CHUNK", chunk)
    with meshkit.connect(allow_pickle=with_pickle) as alone:
        for seed in seeds:
            check_gather(alone, seed, with_pickle)


def summands(seed, size):
    """For each rank a value of one structure, with its own order of keys and fields. And last their sum."""
    rng = random.Random(seed)

    def make(depth):
        if not depth or rng.random() < 0.2:
            shape = rng.choice([None, (), (3,), (40, 50)])
            numbers = [rng.randrange(99) for _ in range(size)]
            leaves = [n if shape is None else np.full(shape, n)[()] for n in (*numbers, sum(numbers))]
            return leaves if rng.random() < 0.9 else [None] * (size + 1)
        sort = rng.choice(["list", "dict", "counter", "named", "dataclass"])
        if sort == "counter":
            counters = [collections.Counter(rng.choices(keys, k=5)) for _ in range(size)]
            return [*counters, sum(counters, collections.Counter())]
        count = rng.choice([2, 40]) if sort == "list" and depth == 1 else 2
        children = list(zip(*(make(depth - 1) for _ in range(count)), strict=True))
        if sort == "list":
            return list(map(list, children))
        if sort == "dict":
            names = rng.sample(keys, 2)
            return [dict(rng.sample(list(zip(names, own, strict=True)), 2)) for own in children]
        kinds = generated.RECORDS[0:5:4] if sort == "named" else generated.RECORDS[2:3]
        return [rng.choice(kinds)(precision=own[0], recall=own[1]) for own in children]

    keys = [*generated.LABELS, b"b" * 4096, ("a", "p" * 4096), frozenset("abc"), 3]
    return make(3)


def plain(value):
    if hasattr(value, "_asdict") or dataclasses.is_dataclass(value):
        return {name: plain(getattr(value, name)) for name in ("precision", "recall")}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else described(value)


def check_sum(group, seed):
    *values, total = summands(seed, group.world_size())
    assert plain(group.all_reduce(values[group.rank()])) == plain(meshkit.SUM(values)) == plain(total), f"seed {seed}"


def test_a_reduction_gives_what_plain_python_does():
    for seed in range(100):
        *values, total = summands(seed, 3)
        assert plain(meshkit.SUM(values)) == plain(total)
