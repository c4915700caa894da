"""The manual's torch script, in float64 and with layers of equal size, and its oracle: plain torch on one process.

Training forgets an old error, so the result also has the sum of all gradients, and a checksum of who was in which step.
"""

import copy

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import meshkit
from meshkit.compat.torch import DistributedDataParallel, StepLoader

# An epoch has three steps, and the last has two samples, so a third rank's share of it is empty.
SAMPLES, BATCH, WIDTH = 24, 11, 8
# The scores add up over a long run, and must stay small enough for their rounding to be far below 1e-9.
_SCORE_UNIT = 1000


def make_net(seed=0, layers=3):
    torch.manual_seed(seed)
    parts = [part for _ in range(layers) for part in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())]
    return torch.nn.Sequential(*parts[:-1]).double()


def make_dataset():
    dice = torch.Generator().manual_seed(1)
    inputs = torch.randn(SAMPLES, WIDTH, generator=dice, dtype=torch.float64)
    return TensorDataset(inputs, torch.randint(WIDTH, (SAMPLES,), generator=dice), torch.arange(SAMPLES))


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).cpu().numpy()


class Training:
    """A replacement may have another `seed`, so that a state that does not reach it shows."""

    def __init__(self, seed=0, wrap=True, **loader_options):
        self.net, self.dataset = make_net(seed), make_dataset()
        self.model = DistributedDataParallel(self.net, bucket_cap_mb=WIDTH * WIDTH * 8 / 2**20) if wrap else self.net
        self.loader = StepLoader(self.dataset, BATCH, shuffle=True, **loader_options)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.5, weight_decay=0.05)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.999)
        self.state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.state |= {"ema": copy.deepcopy(self.net), "gradients": np.zeros_like(flat(self.net.parameters()))}
        self.state |= {"checksum": 0, "score": 0.0}

    def work(self, step):
        """Returns the indices of this rank's samples."""
        x, y, indices = self.loader[step]
        cross_entropy(self.model(x), y).backward()
        return indices.tolist()

    def apply(self, indices):
        self.state["gradients"] += flat(parameter.grad for parameter in self.net.parameters())
        self.state["checksum"] = hash((self.state["checksum"], *indices))
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        with torch.no_grad():
            for average, parameter in zip(self.state["ema"].parameters(), self.net.parameters(), strict=True):
                average.lerp_(parameter, 0.1)

    def evaluate(self, rank, size):
        """Returns this rank's part of the loss. The ranks make unequal numbers of forward passes."""
        self.model.eval()
        with torch.no_grad():
            batches = [self.dataset[first : first + 5] for first in range(0, SAMPLES, 5)][rank::size]
            loss = sum(cross_entropy(self.model(x), y, reduction="sum").item() for x, y, _ in batches)
        return float(loss)

    def evaluate_and_save(self, path):
        self.state["score"] += meshkit.all_reduce(self.evaluate(meshkit.rank(), meshkit.world_size())) / _SCORE_UNIT
        if path and meshkit.rank() == 0:
            torch.save(self.model.state_dict(), path)
        meshkit.barrier()
        self.model.train()

    def result(self):
        assert self.model.training
        numbers = [flat(self.net.parameters()), flat(self.state["ema"].parameters()), self.state["gradients"]]
        return np.concatenate([*numbers, [self.state["score"]]]), self.state["checksum"]


def train(total, every, inside=lambda step: None, path=None, seed=0, workers=0, **options):
    """Evaluates behind every so many steps."""
    training = Training(seed, num_workers=workers)
    for step in meshkit.steps(training.state, total=total, **options):
        with step:
            inside(step)
            indices = meshkit.all_gather(training.work(step))
        if step.committed:
            training.apply([index for part in indices for index in part])
            if step.number % every == every - 1:
                step.retry(training.evaluate_and_save, path)
    return training.result()


def undisturbed(total, every):
    """For a process that is no rank. It has no wrapper."""
    training = Training(wrap=False)
    for step in meshkit.steps({}, total=total):
        with step:
            indices = training.work(step)
        training.apply(indices)
        if step.number % every == every - 1:
            training.state["score"] += training.evaluate(0, 1) / _SCORE_UNIT
            training.model.train()
    return training.result()


def assert_close(result, expected):
    np.testing.assert_allclose(result[0], expected[0], rtol=0, atol=1e-9)
    assert result[1] == expected[1], "other samples, or in another order"
