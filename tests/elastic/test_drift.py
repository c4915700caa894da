"""What the ranks' fingerprints tell apart, and what they let pass."""

import dataclasses
import math

import numpy as np
import pytest
import torch

import meshkit
from meshkit.elastic import drift
from meshkit.elastic.snapshot import SnapshotCache, StateSnapshot


@dataclasses.dataclass
class Counters:
    seen: int


def compare(*ranks):
    """Each rank is a state, the batches of this try, and those of the try before."""
    checks = [drift.DriftCheck(state, StateSnapshot(state, SnapshotCache({}, {}))) for state, _, _ in ranks]
    prints = [
        check.fingerprint(list(map(drift.batch_of, now)), list(map(drift.batch_of, before)))
        for check, (_, now, before) in zip(checks, ranks, strict=True)
    ]
    checks[0].compare(7, meshkit.all_gather(prints)[0])


FORMS = {
    "list": list,
    "array": np.array,
    "floats": lambda order: np.array(order, "f2"),
    "tensor": torch.tensor,
    "images": lambda order: torch.tensor(order).bfloat16().view(-1, 1, 1).repeat(1, 5, 5),
    "paths": lambda order: [f"/data/{index}.jpg" for index in order],
    "texts": lambda order: np.array([str(index) for index in order]),
    "pairs": lambda order: [(torch.full([3], index), object()) for index in order],
    "large indices": lambda order: np.array(order) + 10**9,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_batches_in_another_order_raise_between_ranks_and_between_tries(form):
    one, other = (np.random.default_rng(seed).permutation(64).tolist() for seed in (0, 1))
    compare(({}, [form(one)], [form(one)]), ({}, [form(one)], []))
    with pytest.raises(meshkit.MismatchError, match="another batch on rank 1 than on rank 0"):
        compare(({}, [form(one)], []), ({}, [form(other)], []))
    with pytest.raises(meshkit.MismatchError, match="step 7 has come again"):
        compare(({}, [form(one)], [form(other)]))


def test_batches_may_differ_in_rounding_in_folders_and_with_the_size_of_the_job():
    numbers = np.array([1.0, math.nan, math.inf, 0.0])
    compare(({}, [numbers, ["/a/images/1234.jpg"]], []), ({}, [numbers * 1.00001, ["/b/images/1234.jpg"]], []))
    compare(({}, [range(8)], [range(12)]))


def test_a_batch_is_noted_before_the_script_changes_its_part():
    whole = torch.arange(4.0)
    batch = drift.batch_of(whole)
    whole[:2] = 9
    assert batch.sample.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("make", "path"),
    [(lambda n: {"seen": n}, "['seen']"), (lambda n: {"a": {"b": np.float32(n)}}, "['a']['b']"),
     (lambda n: {"counters": Counters(n)}, "['counters'].seen")],
)  # fmt: skip
def test_numbers_that_differ_raise_with_their_path(make, path):
    compare((make(3), [], []), (make(3), [], []))
    with pytest.raises(meshkit.MismatchError) as raised:
        compare((make(3), [], []), (make(3), [], []), (make(4), [], []))
    assert f"state{path} is 4" in str(raised.value) and list(raised.value.ranks) == [2]


def test_a_rank_may_keep_a_log_and_keys_of_its_own():
    compare(({"log": [0.1], "best": 3}, [], []), ({"log": [0.2]}, [], []))
