"""`StepLoader`: a data loader whose position is the step's number."""

from __future__ import annotations

import itertools
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from meshkit import internal
from meshkit.compat.torch.batches import Batches, Request
from meshkit.errors import ConfigError
from meshkit.settings import whole_number

_BY_STEP = "index a StepLoader with a step of meshkit.steps(), as in `x, y = loader[step]`"
_ROWS_COMPARED = 8


class StepLoader:
    """Gives each rank its part of a step's global batch, which depends only on `seed` and the step's number.

    `batch_size` is that of all ranks together. Other keywords are `DataLoader`'s.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not (
            hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        ):
            kind = type(dataset).__name__
            raise ConfigError(f"StepLoader reads samples again, and so needs a dataset that it can index, not a {kind}")
        for name in ("sampler", "batch_sampler", "generator"):
            if options.pop(name, None) is not None:
                raise ConfigError(f"StepLoader chooses the samples itself: use shuffle and seed in place of {name}")
        if not options.get("in_order", True):
            raise ConfigError("StepLoader gives each step its own batch: leave out in_order=False")
        self.dataset = dataset
        self.batch_size = whole_number("batch_size", batch_size, 1)
        seed = whole_number("seed", seed, 0)
        self._sampler = _StepSampler(len(dataset), self.batch_size, seed if shuffle else None, drop_last)
        if not len(self):
            raise ConfigError(f"the dataset's {len(dataset)} samples make no batch of {batch_size}: add samples")
        self._origin = f"StepLoader({len(dataset)} samples, {shuffle=}, {seed=}, {drop_last=})"
        self._contents = _contents_of(dataset)
        # The workers outlive a loss, after which they only start at another position.
        options["persistent_workers"] = options.get("num_workers", 0) > 0
        batches: Any = Batches(dataset, collate_fn or default_collate, seed)
        # With no generator of its own, it would draw from the script's at each such start.
        self._loader = DataLoader(
            batches, None, sampler=self._sampler, collate_fn=_unchanged, generator=torch.Generator(), **options
        )
        self._batches: Iterator[Any] = iter(())
        # The step, rank and world size of the batch that `_batches` gives next.
        self._next: tuple[int, int, int] | None = None

    def __len__(self) -> int:
        """Returns the number of steps in an epoch."""
        return self._sampler.steps

    def state_dict(self) -> dict[str, Any]:
        """Returns nothing to save, since the step's number is the position. So it may be in a state, and need not."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            raise ConfigError("a StepLoader cannot take another loader's position: pass steps() a `start` instead")

    def __iter__(self) -> Iterator[Any]:
        raise ConfigError(f"a StepLoader has no position of its own: {_BY_STEP}")

    @internal.no_compile
    def __getitem__(self, step: internal.Step) -> Any:
        """Returns this rank's part of the step's batch. It has no rows if there are more ranks than samples."""
        now = internal.try_of(step)
        if now is None:
            raise ConfigError(f"{step!r:.100} is no step: {_BY_STEP}")
        if len(self.dataset) != self._sampler.samples:
            raise ConfigError(
                f"the dataset had {self._sampler.samples} samples and has {len(self.dataset)}: keep its size"
            )
        if now is not internal.latest_try():
            raise ConfigError(f"{step!r} is over, and the ranks may have changed since: pass the loop's present step")
        now.share(self._sampler.length_of(step.number), self._origin)
        internal.note_dataset(step, self._contents)
        position = (step.number, now.sharding.rank, now.sharding.size)
        is_next = position == self._next
        self._next = None  # a read that raises leaves the position unknown
        if not is_next:
            self._sampler.start = position
            self._batches = iter(self._loader)
        batch = next(self._batches)
        self._next = (step.number + 1, now.sharding.rank, now.sharding.size)
        return batch


class _StepSampler:
    """An endless series of requests. `start` has the first one's step, and the rank and world size of all."""

    def __init__(self, samples: int, batch_size: int, seed: int | None, drop_last: bool) -> None:
        self.samples = samples
        self._batch_size = batch_size
        self._seed = seed  # None for no shuffling
        self.steps = samples // batch_size if drop_last else (samples + batch_size - 1) // batch_size
        self.start = (0, 0, 1)
        self._shuffled: tuple[int, Any] = (-1, None)  # with its epoch

    def length_of(self, step: int) -> int:
        """Returns the number of samples in a step's global batch."""
        return min(self._batch_size, self.samples - step % self.steps * self._batch_size)

    def __iter__(self) -> Iterator[Request]:
        first, rank, size = self.start
        for step in itertools.count(first):
            epoch, number = divmod(step, self.steps)
            part = internal.part_of(self.length_of(step), rank, size)
            base = number * self._batch_size
            indices = self._indices(epoch)[base + part.start : base + part.stop]
            yield Request(step, list(map(int, indices)), part.start)

    def _indices(self, epoch: int) -> Any:
        if self._seed is None:
            return range(self.samples)
        if self._shuffled[0] != epoch:
            # Unlike a Generator's, this stream is the same in every release of NumPy, and so on every host.
            shuffler = np.random.RandomState(np.random.PCG64([self._seed, epoch]))
            self._shuffled = epoch, shuffler.permutation(self.samples)
        return self._shuffled[1]


def _contents_of(dataset: Any) -> list[Any]:
    """Returns what shows of a dataset without a read, since a read may augment the sample differently on each rank."""
    if isinstance(dataset, Subset):
        # Two folds may differ in one index, which a sample of them would miss.
        indices = np.array(list(map(int, dataset.indices)), "<i8")
        return [zlib.crc32(indices.data), *_contents_of(dataset.dataset)]
    if isinstance(dataset, ConcatDataset):
        return [part for each in dataset.datasets for part in _contents_of(each)]
    if isinstance(dataset, TensorDataset):
        return list(dataset.tensors)
    if type(dataset) is getattr(sys.modules.get("datasets"), "Dataset", None):
        # Hugging Face's. In this format it applies no transform, and decodes no image.
        return list(dataset.with_format("arrow")[:: len(dataset) // _ROWS_COMPARED + 1].to_pylist())
    return [dataset] if type(dataset) in (list, tuple, range, np.ndarray, torch.Tensor) else []


def _unchanged(batch: Any) -> Any:
    return batch
