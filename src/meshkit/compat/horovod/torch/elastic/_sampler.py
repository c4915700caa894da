"""`hvd.elastic.ElasticSampler`, a sampler that follows changes of members."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sized

import torch

from meshkit.compat.horovod._basics import rank, size


class ElasticSampler(torch.utils.data.Sampler[int]):
    """Deals out what is left of an epoch to the ranks that there are now. It belongs in the state.

    So that all ranks have as many, the first samples are repeated at the end.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Begins an epoch, with all samples, in its own order."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Notes that every rank has used so many more samples."""
        self.processed_num += batch_size * size()

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Leaves out the samples that have been recorded."""
        self._first = self.processed_num

    def __len__(self) -> int:
        left = max(0, len(self.dataset) - self._first)
        return (left + size() - 1) // size()

    def __iter__(self) -> Iterator[int]:
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        left = order[self._first :]
        return iter([left[(rank() + turn * size()) % len(left)] for turn in range(len(self))])
