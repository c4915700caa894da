"""`gather_rows` against one process, and what it does with rows whose index repeats."""

import dataclasses
import random

import numpy as np
import pytest

import meshkit

from samples import assert_same


def shards_of(sampler, total, size, batch, seed):
    import torch
    from accelerate.data_loader import BatchSamplerShard

    data = torch.utils.data
    if sampler == "torch":
        return [list(data.DistributedSampler(range(total), size, rank, seed=seed)) for rank in range(size)]
    batches = data.BatchSampler(random.Random(seed).sample(range(total), total), batch, drop_last=False)
    return [[row for rows in BatchSamplerShard(batches, size, rank) for row in rows] for rank in range(size)]


@pytest.mark.parametrize("sampler", ["torch", "accelerate"])
def test_a_samplers_shards_give_one_processes_rows_despite_noise(pool, sampler):
    pytest.importorskip("accelerate")
    dice = random.Random(sampler)
    trials = [(dice.randint(20, 120), dice.choice([1, 4, 16])) for _ in range(25)]
    trials = [(total, shards_of(sampler, total, 3, batch, seed)) for seed, (total, batch) in enumerate(trials)]

    def check(group):
        import torch

        noise = torch.Generator().manual_seed(group.rank())
        for seed, (total, shards) in enumerate(trials):
            exact = torch.randn(total, 40, generator=torch.Generator().manual_seed(seed))
            index = shards[group.rank()]
            # Each rank's own rounding, on top of half of that dtype's epsilon, which does not shrink near zero.
            logits = (exact[index] + (torch.rand(len(index), 40, generator=noise) - 0.5) * 2**-7).bfloat16()
            rows = {"logits": logits, "floats": logits.float().numpy(), "scores": logits[:, 0].tolist()}
            rows |= {"records": [{"id": row, "top": each[:3]} for row, each in zip(index, logits, strict=True)]}
            for options in ({"total": total}, {}):
                whole = group.gather_rows(rows, index, **options)
                torch.testing.assert_close(whole["logits"].float(), exact, rtol=2**-7, atol=2**-7)
                assert [record["id"] for record in whole["records"]] == list(range(total))

    pool.run(3, check, reuse=True)


@dataclasses.dataclass
class Prediction:
    label: str
    score: float


def different_rows():
    pd, pa, torch = map(pytest.importorskip, ["pandas", "pyarrow", "torch"])
    return [
        np.array([0.80, 0.81]), np.array([0.001, 0.002], "f4"), np.array([1, 1 + 2**-7], "f4"), np.array([np.nan, 7]),
        np.array([np.inf, 7]), np.array([np.inf, -np.inf]), np.array([256.0, 258.0]), np.array([1j, 2j]),
        np.array([2**62, 2**62 + 1]), np.array([True, False]), np.array(["2020", "2024"], "M8[D]"),
        np.array(["a", "b"]), np.array([(1, 2), (1, 3)], "i4,f4"), np.ma.masked_array([1, 1], [0, 1]),
        np.array([[1e9, 0.1], [1e9, 0.2]], "f4"), torch.tensor([1.0, 1.1]).bfloat16(), torch.tensor([1.0, 1.02]).half(),
        [[1, 2], [1, 2, 3]], [[1, 2], [1, 3]], [0.5, 0.501], [None, 0], [1, 2], ("a", "b"), [{"a": 1}, {"b": 1}],
        [{1}, {2}], [np.ones(2), np.ones(3)], [Prediction("a", 0.5), Prediction("a", 0.6)], [b"a", "a"],
        pd.DataFrame({"a": [1, 1], "b": ["x", "y"]}), pd.Series([0.1, 0.2]), pa.table({"a": [[1], [1, 2]]}),
    ]  # fmt: skip


def test_any_difference_raises_unless_the_first_row_is_asked_for():
    with meshkit.connect(world_size=1) as group:
        for rows in different_rows():
            with pytest.raises(meshkit.MismatchError, match=r"no copies: in value\['x'\].* index 7 differ"):
                group.gather_rows({"x": rows}, [7, 7])
            first = group.gather_rows(rows, [7, 7], repeats="first")
            twice = group.gather_rows(meshkit.CONCAT([first, first]), ["id", "id"])
            assert len(first) == len(twice) == 1
        with pytest.raises(meshkit.ConfigError, match='repeats must be "same" or "first"'):
            group.gather_rows([1], [0], repeats="last")


def test_rounding_and_padding_are_no_difference():
    single = np.float32(0.1)
    with meshkit.connect(world_size=1) as group:
        for rows, options in [
            (np.array([single, np.nextafter(single, 1)]), {}),
            ([float(single), float(np.nextafter(single, 1))], {}),
            (np.array([[1.0, 1e-17], [1.0, -1e-17], [2, 3], [4, 5]]), {}),
            (np.array([[5, -100], [5, 0]]), {"pad_value": -100}),
            (np.array([[0.5, 0], [0.5, 0.7]]), {"pad_value": 0}),
            ([np.ones(2), np.array([1.0, 1, 0])], {"pad_value": 0}),
            (np.array([[[1, 2], [-1, -1]], [[1, 2], [3, 4]]]), {"pad_value": -1}),
        ]:
            index = [0, *range(len(rows) - 1)]
            assert len(group.gather_rows(rows, index, **options)) == len(rows) - 1
        for rows in (
            np.array([0, 3]),
            np.array([[0, 0], [1, 2]]),
            np.array([[1, 0, 3], [1, 2, 3]]),
            np.array([[1.0, 0, 0], [1, 1, 0]]),
            [np.ones(2), np.ones(3)],
        ):
            with pytest.raises(meshkit.MismatchError, match="no copies"):
                group.gather_rows(rows, [0, 0], pad_value=0)


def test_all_ranks_raise_for_one_row_among_many_and_a_samplers_padding_may_differ(pool):
    def check(group):
        rank = group.rank()
        scores = np.where((np.arange(200) == 7) & (rank == 2), 1e6, np.arange(200.0))
        with pytest.raises(meshkit.MismatchError, match=r"drop 400 of 600 .* ranks 0, 2 with the index 7") as raised:
            group.gather_rows(scores, np.arange(200), total=200)
        assert raised.value.ranks == [0, 2]
        assert group.gather_rows([rank, 10 + rank], [rank + 1, 0], total=4) == [10, 0, 1, 2]
        for index, total in [([rank + 1, 0], None), ([min(rank, 1) + 1, 0], 3)]:
            with pytest.raises(meshkit.MismatchError, match="no copies"):
                group.gather_rows([rank, 10 + rank], index, total=total)
        with pytest.raises(meshkit.MismatchError, match="repeats=first"):
            group.gather_rows([rank], [rank], repeats="first" if rank else "same")

    pool.run(3, check, reuse=True)


def test_indices_from_2_to_the_63_sort_rightly(pool):
    def check(group):
        for indices in (
            [np.array([2**64 - 1, 5], "u8"), np.array([2**63, 1], "u8")],
            [[2**63 + 1, 5], [2**63, 1]],
            [np.array([2**64 - 1, 2**63], "u8"), [-1, 3]],
        ):
            own = indices[group.rank()]
            assert_same(group.gather_rows(list(map(int, own)), own), sorted(map(int, [*indices[0], *indices[1]])))

    pool.run(2, check, reuse=True)
