"""Several trainings in one script, as in a sweep or a cross-validation. Ranks that are in different ones must raise."""

import contextlib

import numpy as np
import pytest

import meshkit

from harness import heavy
from training import train

torch = pytest.importorskip("torch")

from torch.utils.data import ConcatDataset, Subset, TensorDataset, random_split  # noqa: E402

from meshkit.compat.torch import StepLoader  # noqa: E402


@pytest.mark.parametrize("skipper", [0, *heavy(1)])
def test_a_script_that_ends_after_fewer_loops_fails_the_others(lab, skipper):
    def work(rank):
        for trial in range(3):
            if (rank, trial) != (skipper, 1):
                train(2)

    for rank, process in enumerate(lab.ranks(work, 3)):
        if rank != skipper:
            error = str(process.error(meshkit.MismatchError))
            assert (
                error.startswith(f"rank {skipper} ")
                and "after loop 2 of steps(), and others have begun loop 3" in error
            )


def test_a_rank_may_end_after_one_loop_if_the_others_shrink_before_the_next(lab):
    def work(rank):
        train(2)
        if rank:
            meshkit.shrink()
            train(2)
            return meshkit.world_size()

    assert lab.values(work, 3) == [None, 2, 2]


def test_the_next_training_of_a_rank_that_has_raised_in_a_step_names_that_exception(lab):
    def work(rank):
        with contextlib.suppress(ZeroDivisionError):
            train(2, lambda step: 1 / rank)
        train(2)

    leaver, survivor = lab.ranks(work, 2)
    assert "because this rank raised ZeroDivisionError" in str(leaver.error(meshkit.MeshError))
    assert survivor.wait() == 0, survivor.stderr


def noise(seed):
    return torch.randn(40, 3, generator=torch.Generator().manual_seed(seed))


class Augmented:
    """Equal on all ranks, but for what each read draws from a generator of its own."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index + np.random.default_rng().normal()


UNLIKE = {
    "tensors": lambda rank: TensorDataset(noise(0), noise(rank)),
    "leave one out": lambda rank: Subset(Augmented(), [index for index in range(40) if index != 21 + rank]),
    "split": lambda rank: random_split(Augmented(), [30, 10], torch.Generator().manual_seed(rank))[0],
    "joined": lambda rank: ConcatDataset([Augmented(), Subset(noise(rank), torch.arange(20))]),
    "dicts": lambda rank: [{"x": row, "label": 1} for row in noise(rank)],
    "array": lambda rank: noise(rank).numpy(),
    "files": lambda rank: sorted((f"/data/{index}.jpg" for index in range(40)), reverse=bool(rank)),
}
ALIKE = {
    "rounding": lambda rank: TensorDataset(noise(0) * (1 + 1e-6 * rank)),
    "augmented": lambda rank: Subset(Augmented(), range(30) if rank else torch.arange(30)),
    "folders": lambda rank: [{"path": f"/tmp/rank{rank}/{index}", "x": index} for index in range(40)],
}


def commits(dataset):
    """Returns how many of two steps commit, and whether the datasets are then found to differ."""
    loader, committed = StepLoader(dataset, 4), 0
    try:
        for step in meshkit.steps({}, total=2):
            with step:
                loader[step]
            committed += step.committed
    except meshkit.MismatchError as error:
        return committed, "StepLoader has another dataset on rank 1" in str(error)
    finally:
        meshkit.shutdown()
    return committed, False


def test_loaders_whose_datasets_differ_raise_before_the_first_commit(lab):
    def work(rank):
        assert torch.utils  # so that the rank is forked with that imported
        return {name: commits(make(rank)) for name, make in (UNLIKE | ALIKE).items()}

    assert lab.values(work, 2) == [dict.fromkeys(UNLIKE, (0, True)) | dict.fromkeys(ALIKE, (2, False))] * 2


@pytest.mark.heavy
def test_hugging_face_datasets_are_compared_by_their_rows_before_any_transform(lab):
    def work(rank):
        import datasets

        table = datasets.Dataset.from_dict({"ids": [[index, 0] for index in range(40)], "text": ["same"] * 40})
        noisy = table.shuffle(seed=0).with_transform(
            lambda rows: {"x": np.random.default_rng().random(len(rows["ids"]))}
        )
        return commits(table.train_test_split(seed=rank)["train"].with_format("torch")), commits(noisy)

    assert lab.values(work, 2) == [((0, True), (2, False))] * 2
