"""`assert_same` names the ranks and the parts that differ."""

import threading

import numpy as np
import pytest

import meshkit


def failure(group, value, kind=meshkit.MismatchError):
    with pytest.raises(kind) as raised:
        group.assert_same(value, tag="weights")
    assert group.all_reduce(1) == group.world_size()
    return str(raised.value), raised.value.ranks


def test_all_raise_one_error_that_names_the_minority_and_the_leaves(pool):
    def work(group):
        state = {"embedding": np.arange(1e6), "head": {"bias": np.arange(3.0), "step": 7}}
        assert group.assert_same(state) is None
        if group.rank() == 2:
            state["head"] = {"bias": np.arange(3.0)[::-1], "step": 7.0, "\x1b[2J": 0}
        return failure(group, state)

    # The limit would stop the value itself from travelling.
    ((message, ranks),) = {(text, tuple(ranks)) for text, ranks in pool.run(4, work, max_payload_size=1000)}
    assert ranks == (2,)
    assert message.splitlines() == [
        "assert_same('weights') failed: the value on rank 2 is not that of the others. 3 parts differ:",
        "  value['head']['bias']: a float64 array of shape (3,), with other bits on rank 2 than on ranks 0, 1, 3",
        "  value['head']['step']: a value of type int on ranks 0, 1, 3; a value of type float on rank 2",
        r"  value['head']['\x1b[2J']: missing on ranks 0, 1, 3; a value of type int on rank 2",
    ]


def test_a_tie_names_everyone_and_many_differences_stay_short(pool):
    def work(group):
        return failure(group, {f"layer{i}": np.full(2, group.rank() % 2) for i in range(3000)})

    for message, ranks in pool.run(4, work, reuse=True):
        assert (ranks, len(message.splitlines())) == ([0, 1, 2, 3], 6)
        assert "2 different values. 3,000 parts differ, first of all:\n  value['layer0']" in message


def test_a_value_that_one_rank_cannot_hash_fails_everywhere(pool):
    def work(group):
        return failure(group, [threading.Lock() if group.rank() else 0], meshkit.PayloadError)

    for message, ranks in pool.run(2, work, reuse=True):
        assert (ranks, "cannot compare value[0]" in message) == ([1], True)


def test_a_world_of_one_agrees_with_itself():
    with meshkit.connect() as group:
        assert group.assert_same({"w": np.ones(3)}) is None
