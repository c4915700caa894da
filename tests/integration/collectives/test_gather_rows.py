"""`gather_rows` against one process, and what it does with rows whose index repeats."""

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
