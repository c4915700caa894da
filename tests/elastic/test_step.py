"""steps() and its Step in a world of one."""

from unittest import mock

import numpy as np
import pytest

import meshkit
from meshkit.elastic.tries import part_of

from training import train, undisturbed


def test_alone_it_counts_steps_and_names_each_misuse():
    assert train(5) == (undisturbed(5), [(number, 1, number == 0, True) for number in range(5)])
    for step in meshkit.steps({}, start=7, total=8):
        with pytest.raises(meshkit.MeshError, match="only after its `with` block"):
            _ = step.committed
        with step, pytest.raises(meshkit.ConfigError, match="cannot slice this set"):
            step.share({1})
        with pytest.raises(meshkit.MeshError, match="one `with` block"), step:
            pass
    assert (step.number, step.committed) == (7, True)
    with pytest.raises(meshkit.MeshError, match="step 0 has had no vote"):
        list(meshkit.steps({}, total=2))
    for options, words in [
        ({"state": []}, "must be a dict"),
        ({"state": {"all": [mock.Mock()]}}, r"state\['all'\]\[0\] has a state_dict"),
        ({"total": 1.5}, "total must be a whole number"),
        ({"min_size": 3, "max_size": 2}, "max_size must be a whole number from 3"),
        ({"min_size": 2}, "cannot be reached"),
    ]:
        with pytest.raises(meshkit.ConfigError, match=words):
            next(meshkit.steps(**{"state": {}, **options}))
    meshkit.shutdown()


def test_shares_are_those_of_array_split():
    for size in range(1, 7):
        for length in range(15):
            shares = [[*range(length)][part_of(length, rank, size)] for rank in range(size)]
            assert shares == [part.tolist() for part in np.array_split(np.arange(length), size)]


def test_a_task_is_only_for_the_latest_commit():
    steps = []
    for step in meshkit.steps({}, total=2):
        with step, pytest.raises(meshkit.MeshError, match="under `if step"):
            step.retry(print)
        with pytest.raises(meshkit.MeshError, match="not within another"):
            steps.append(step)
            steps[0].retry(steps[0].retry, print)
        break
