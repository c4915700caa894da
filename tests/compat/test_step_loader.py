"""Which samples each rank gets at each step, whatever the size and wherever the loader was before."""

import collections
import dataclasses
import random
import types

import numpy as np
import pytest

from meshkit import ConfigError
from meshkit.elastic import tries
from meshkit.elastic.step import Step

torch = pytest.importorskip("torch")

from meshkit.compat.torch import StepLoader  # noqa: E402


@pytest.fixture(autouse=True)
def no_try_is_left(monkeypatch):
    monkeypatch.setattr(tries, "_latest", None)


def at(number, rank=0, size=1):
    sharding = tries.Sharding(rank, size, range(1, size + 1), lambda: False)
    return Step(types.SimpleNamespace(sharding=sharding, note_dataset=lambda parts: None), number, False)


def whole(loader, number, size):
    return torch.cat([loader[at(number, rank, size)] for rank in range(size)]).tolist()


@pytest.mark.parametrize("drop_last", [False, True])
def test_without_shuffling_the_batches_are_those_of_torchs_loader(drop_last):
    loader = StepLoader(range(10), 4, drop_last=drop_last)
    expected = [batch.tolist() for batch in torch.utils.data.DataLoader(range(10), 4, drop_last=drop_last)]
    assert len(loader) == len(expected)
    assert [whole(loader, number, 3) for number in range(2 * len(loader))] == 2 * expected


def test_each_epoch_has_every_sample_once_in_an_order_of_its_own():
    def epoch(number, seed, size):
        loader = StepLoader(range(30), 7, shuffle=True, seed=seed)
        return [index for step in range(5 * number, 5 * number + 5) for index in whole(loader, step, size)]

    orders = [epoch(0, 0, 1), epoch(1, 0, 1), epoch(0, 1, 1)]
    assert all(sorted(order) == list(range(30)) for order in orders)
    assert len({tuple(order) for order in [*orders, range(30)]}) == 4
    assert epoch(1, 0, 4) == orders[1]


class Augmented:
    offset = 0

    def __len__(self):
        return 9

    def __getitem__(self, index):
        draws = [torch.rand(()).item(), np.random.rand(), random.random()] if index % 3 else [0.0] * 3
        return torch.tensor([self.offset + index, *draws])


def test_what_samples_draw_depends_on_the_step_alone_and_leaves_the_scripts_generators_be():
    def draws():
        return torch.rand(()).item(), np.random.rand(), random.random()

    def seed():
        torch.manual_seed(5), np.random.seed(5), random.seed(5)

    expected = [whole(StepLoader(Augmented(), 3), number, 1) for number in range(4)]
    assert len({draw for batch in expected for _, *row in batch for draw in row}) == 1 + 4 * 2 * 3
    seed()
    undisturbed = draws()
    seed()
    loader = StepLoader(Augmented(), 3)
    assert [whole(loader, number, 3) for number in (3, 0, 1, 1)] == [expected[number] for number in (3, 0, 1, 1)]
    assert draws() == undisturbed


@pytest.mark.heavy
def test_workers_follow_a_jump_and_a_change_of_size(lab):
    def prepare(_):
        torch.utils.data.get_worker_info().dataset.offset = 100

    def work():
        assert torch.optim  # so that the process is forked with that imported
        plain, loader = StepLoader(Augmented(), 4), StepLoader(Augmented(), 4, num_workers=2, worker_init_fn=prepare)
        plain.dataset.offset = 100
        for place in [(0, 0, 1), (1, 0, 1), (1, 0, 1), (2, 1, 2), (3, 1, 2), (4, 0, 2), (50, 2, 3)]:
            assert torch.equal(loader[at(*place)], plain[at(*place)])

    lab.call(work).value()


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Padded:
    by_time: torch.Tensor
    tokens: int
    language: str


def test_an_empty_share_has_the_form_of_any_other():
    sample = {"image": torch.ones(1, 2, dtype=torch.uint8), "name": "a", "pair": Pair(1.5, [3])}
    batch = StepLoader([sample], 1)[at(0, 1, 2)]
    assert (batch["image"].shape, batch["image"].dtype, batch["name"]) == ((0, 1, 2), torch.uint8, [])
    assert (batch["pair"].first.shape, [each.shape for each in batch["pair"].second]) == ((0,), [(0,)])

    def pad(rows):
        return Padded(torch.nn.utils.rnn.pad_sequence(rows), sum(map(len, rows)), "en")

    batch = StepLoader([torch.ones(5)], 1, collate_fn=pad)[at(0, 1, 2)]
    assert (batch.by_time.shape, batch.tokens, batch.language) == ((5, 0), 0, "en")
    with pytest.raises(ConfigError, match=r"batch\['rows'\] is a set, which has no empty form"):
        StepLoader([1], 1, collate_fn=lambda rows: {"rows": set(rows)})[at(0, 1, 2)]


def with_a_dataset_that_grows():
    loader = StepLoader(rows := [1, 2], 1)
    rows.append(3)
    loader[at(0)]


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda: StepLoader(iter([1]), 1), "a dataset that it can index"),
        (lambda: StepLoader([1], 1, sampler=[0]), "in place of sampler"),
        (lambda: StepLoader([1], 1, in_order=False), "leave out in_order"),
        (lambda: StepLoader([1], 0), "batch_size must be"),
        (lambda: StepLoader([1], 2, drop_last=True), "make no batch"),
        (lambda: StepLoader([1], 1)[0], "0 is no step"),
        (lambda: StepLoader([1], 1)[[at(0), at(1)][0]], "is over"),
        (lambda: list(StepLoader([1], 1)), "no position of its own"),
        (with_a_dataset_that_grows, "had 2 samples and has 3"),
    ],
)
def test_misuse_is_refused(misuse, words):
    with pytest.raises(ConfigError, match=words):
        misuse()
