"""Generated states, with the donor's own as the oracle for what a newcomer ends up with."""

import collections
import dataclasses
import pickle
import random

import numpy as np
import pytest

from meshkit.elastic.refilling import children_of, homes_for, rebuilt, refilled, ties_in

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Candidate:
    score: int


MAKERS = [
    list,
    tuple,
    lambda items: Pair(*items[:2]) if len(items) > 1 else Candidate(len(items)),
    lambda items: dict(zip("abc", items, strict=False)),
    lambda items: collections.defaultdict([int, list][len(items) % 2], enumerate(items)),
    lambda items: collections.deque(items, len(items) + 1),
    lambda items: collections.Counter(range(len(items))),
    lambda items: set(range(len(items))),
]


def generate(dice):
    made = []

    def value(depth):
        if made and dice.random() < 0.25:
            return dice.choice(made)
        if depth == 0 or dice.random() < 0.2:
            return dice.randrange(5)
        made.append(dice.choice(MAKERS)([value(depth - 1) for _ in range(dice.randrange(4))]))
        return made[-1]

    return {key: value(3) for key in "xyz"}


def apart(state):
    """A copy in which nothing is shared, as the codec makes it."""
    return rebuilt(state, "", lambda path, leaf: pickle.loads(pickle.dumps(leaf)), every_leaf=True)


def received(donor, own):
    homes = homes_for(arrived := apart(donor), own, ties_in(donor))
    return {key: refilled(value, path, homes) for key, path, value in children_of(arrived, "")}


def test_values_arrive_whatever_the_newcomer_had():
    for seed in range(500):
        dice = random.Random(seed)
        donor, own = generate(dice), generate(dice)
        state = received(donor, own)
        assert repr(state) == repr(donor), seed
        assert ties_in(state).keys() <= ties_in(donor).keys(), seed


def test_sharing_arrives_and_a_newcomer_that_is_built_alike_keeps_its_containers():
    for seed in range(500):
        donor, own = generate(random.Random(seed)), generate(random.Random(seed))
        state = received(donor, own)
        assert ties_in(state) == ties_in(received(donor, {})) == ties_in(donor), seed
        assert all(state[key] is own[key] for key in own if isinstance(own[key], list | dict | set)), seed


class History(list):
    pass


WHOLE = {
    "list subclass": lambda number: History([number]),
    "masked array": lambda number: np.ma.array([1, 2], mask=[number, 0]),
    "object array": lambda number: np.array([number, None]),
    "bytearray": lambda number: bytearray(number),
}


@pytest.mark.parametrize("kind", WHOLE)
def test_what_travels_whole_is_filled_in_place_too(kind):
    own = {"x": WHOLE[kind](0)}
    assert received({"x": WHOLE[kind](1)}, own)["x"] is own["x"]
    assert repr(own["x"]) == repr(WHOLE[kind](1))
