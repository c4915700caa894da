"""Which buffers share memory, against NumPy's exact answer for each pair."""

import itertools
import random
import sys

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from meshkit.values import aliasing


def some_views(seed, base):
    chance, views = random.Random(seed), []
    for _ in range(chance.randint(2, 7)):
        view = base.view(chance.choice(["u1", "u2", "u2", "u4"])).reshape(chance.choice([(4, 6, -1), (24, -1), (-1,)]))
        starts = [chance.randrange(length) for length in view.shape]
        view = view[tuple(slice(at, at + chance.choice([0, 1, 1, 2, 3, 9, 99]), chance.randint(1, 3)) for at in starts)]
        if chance.random() < 0.1:
            view = as_strided(view, (2, *view.shape), (0, *view.strides))
        views.append(chance.choice([view, view, view.T, view[::-1], *views[-1:]]))
    return views


def joined(count, pairs):
    """For each buffer, all that it is joined to."""
    sets = [{index} for index in range(count)]
    for first, second in pairs:
        union = sets[first] | sets[second]
        sets = [union if index in union else each for index, each in enumerate(sets)]
    return sets


def test_ties_are_what_numpy_finds_and_do_not_depend_on_the_address():
    base, elsewhere, tied = np.zeros(96, "u4"), np.zeros(200, "u4")[7:103], 0
    for seed in range(1500):
        views = some_views(seed, base)
        pairs = [
            (a, b) for a, b in itertools.combinations(range(len(views)), 2) if np.shares_memory(views[a], views[b])
        ]
        ties = aliasing.ties(views)
        assert joined(len(views), [tie[:2] for tie in ties]) == joined(len(views), pairs), seed
        assert aliasing.ties(some_views(seed, elsewhere)) == ties
        tied += bool(ties)
    assert 300 < tied < 1200


def test_tensors_and_arrays_are_judged_alike():
    import torch

    base = np.zeros(96, "u4")
    for seed in range(300):
        views = [view for view in some_views(seed, base) if min(view.strides) >= 0]
        signed = [torch.from_numpy(view.view(f"i{view.itemsize}")) for view in views]
        assert aliasing.ties(signed) == aliasing.ties([*views[:1], *signed[1:]]) == aliasing.ties(views), seed


@pytest.mark.parametrize(
    "split",
    [
        lambda n: list(np.ones((4, n)).T),
        lambda n: [np.ones(3)] * n,
        lambda n: [tile for row in np.split(np.ones((16, n)), 4) for tile in np.split(row, n // 4, axis=1)],
        lambda n: (lambda base: [base[start :: n * (1 + start % 2)] for start in range(n)])(np.ones(6 * n)),
        lambda n: (lambda base: [base[start : start + n] for start in range(n)])(np.ones(2 * n)),
    ],
    ids=["columns", "one array", "tiles", "unlike strides", "windows"],
)
def test_the_work_grows_with_the_number_of_buffers_and_not_with_its_square(split):
    def steps_for(buffers):
        steps = itertools.count()
        sys.setprofile(lambda *_: next(steps))
        try:
            aliasing.ties(buffers)
        finally:
            sys.setprofile(None)
        return next(steps)

    assert steps_for(split(800)) < 10 * steps_for(split(100))
