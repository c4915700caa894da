"""Every user of the walker finds the same leaves, in every kind of container."""

import argparse
import collections
import dataclasses
import functools
import random
import types

import numpy as np
import pytest

import meshkit
from meshkit.compat.xla import hosts
from meshkit.elastic.refilling import children_of, homes_for, rebuilt, refilled, ties_in
from meshkit.values import digests, pytree, repeats
from meshkit.values.codec.encode import encode
from meshkit.values.rows import map_rows

from samples import Encoding, Options, Output, Point, Table

pytest.importorskip("torch")


@dataclasses.dataclass
class Pair:
    first: object
    second: object


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenPair:
    first: object
    second: object


class Pack:
    def __init__(self, items, label):
        self.items, self.label = items, label


@functools.cache
def registered_class():
    import torch

    torch.utils._pytree.register_pytree_node(Pack, lambda pack: (pack.items, pack.label), Pack)
    return Pack


KINDS = {
    "list": lambda a, b: [a, b],
    "tuple": lambda a, b: (a, b),
    "named tuple": Point,
    "deque": lambda a, b: collections.deque([a, b], 5),
    "dict": lambda a, b: {"z": a, 1: b},
    "OrderedDict": lambda a, b: collections.OrderedDict(z=a, a=b),
    "defaultdict": lambda a, b: collections.defaultdict(list, z=a, a=b),
    "UserDict": lambda a, b: Encoding({"z": a, "a": b}),
    "wrapper": lambda a, b: Table(z=a, a=b),
    "its own __dict__": lambda a, b: Options(z=a, a=b),
    "items as attributes": lambda a, b: Output((a, b)),
    "dataclass": Pair,
    "frozen dataclass": FrozenPair,
    "SimpleNamespace": lambda a, b: types.SimpleNamespace(z=a, a=b),
    "Namespace": lambda a, b: argparse.Namespace(z=a, a=b),
    "registered": lambda a, b: registered_class()([a, b], "static"),
}


def generate(kind, seed, kinds):
    """Returns a value with one kind on top and some below, and its arrays. Each is filled with its own number."""
    dice, arrays = random.Random(seed), []

    def make(kind, depth):
        if depth == 3 or (depth and dice.random() < 0.4):
            arrays.append(np.full(3, len(arrays) + 1.0))
            return arrays[-1]
        return KINDS[kind](*(make(dice.choice(kinds), depth + 1) for _ in range(2)))

    return make(kind, 0), arrays


def met_by(walk):
    """Returns the sorted numbers of the leaves that `walk` gives its function."""
    met = []
    walk(lambda leaf: met.append(leaf[0]) or leaf)
    return sorted(met)


def numbers_in(value):
    return sorted(leaf[0] for leaf in pytree.leaves(value).values())


@pytest.mark.parametrize("kind", KINDS)
def test_all_users_agree_on_the_leaves(kind):
    def check(group, value, arrays):
        wanted, paths = [array[0] for array in arrays], pytree.leaves(value)
        assert numbers_in(value) == wanted
        for to_reduce in (False, True):
            assert sorted(block.array[0] for block in encode(value, 1 << 20, False, to_reduce).blocks) == wanted
        assert met_by(lambda meet: pytree.map_leaves(value, lambda path, leaf: meet(leaf))) == wanted
        assert met_by(lambda meet: rebuilt(value, "", lambda path, leaf: meet(leaf))) == wanted
        assert {path for path, leaf in digests.digest_leaves(value).items() if "array" in leaf.kind} == set(paths)
        for result in (group.broadcast(value), group.all_reduce(value)):
            assert type(result) is type(value) and numbers_in(result) == wanted
        assert numbers_in(meshkit.SUM([value, value])) == [2 * number for number in wanted]
        assert group.all_reduce_(value) is value is hosts._on_cpu(value)
        changed = group.broadcast(value)
        list(pytree.leaves(changed).values())[-1][-1] = 0
        assert repeats.first_difference([value, changed], np.array([0]), np.array([1]), None, "") == 0

    # Where rows are joined, a list's items are the rows. Their own leaves count when they are compared.
    columns = [each for each in KINDS if each not in ("list", "deque")]
    with meshkit.connect(world_size=1) as group:
        for seed in range(8):
            check(group, *generate(kind, seed, list(KINDS)))
            if kind in columns:
                value, arrays = generate(kind, seed, columns)
                wanted = [array[0] for array in arrays]
                assert met_by(lambda meet, value=value: map_rows(value, "", lambda leaf, path: meet(leaf))) == wanted
                assert numbers_in(group.gather_rows(value, [2, 0, 1])) == wanted
                assert numbers_in(meshkit.CONCAT([value, value])) == wanted


@pytest.mark.parametrize("kind", KINDS)
def test_steps_fills_what_can_be_changed_in_place(kind):
    donor, own = {"x": KINDS[kind](1, [2])}, {"x": KINDS[kind](0, inner := [0])}
    arrived, held = rebuilt(donor, "", lambda path, leaf: leaf), own["x"]
    homes = homes_for(arrived, own, ties_in(donor))
    ((_, path, value),) = children_of(arrived, "")
    result = refilled(value, path, homes)
    assert digests.digest_leaves(result) == digests.digest_leaves(donor["x"]) and inner == [2]
    assert (result is held) == (kind not in ("tuple", "named tuple", "frozen dataclass"))


def test_a_digest_covers_a_dataclasses_state_dict_and_its_other_attributes():
    @dataclasses.dataclass
    class Sized:
        width: int

    class Net(Sized):
        def state_dict(self):
            return {"weight": self.weight}

    for kind in (Sized, Net):
        one, other = kind(2), kind(2)
        one.weight, other.weight = np.zeros(2), np.ones(2)
        assert digests.digest_leaves(one) != digests.digest_leaves(other)
