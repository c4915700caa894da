"""Reads a rank's part of a batch from a dataset, in the rank's own process or in a worker of its loader."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import hashlib
import random
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch

from meshkit.errors import ConfigError


class Request(NamedTuple):
    """What one rank reads for one step."""

    step: int
    # The indices of this rank's samples, and the position of the first of them in the step's batch.
    indices: list[int]
    offset: int


class Batches:
    """A dataset of collated batches, by `Request`.

    What a sample draws from the global generators of torch, NumPy and Python depends only on the seed, the step and its
    position in the batch. So it is the same on whichever rank or worker reads it, and when the step comes again.
    """

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], seed: int) -> None:
        # `__setattr__` would pass these on to the dataset. `_draws` says that it has used a global generator.
        vars(self).update(_source=dataset, _collate=collate, _seed=seed, _draws=False)

    # A `worker_init_fn` is given this as the worker's dataset.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._source, name, value)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, request: Request) -> Any:
        # To seed takes longer than to read many a sample, so it waits for the first sign that it is needed.
        if not self._draws:
            with _generators_kept() as have_drawn:
                batch = self._read(request, lambda *_: None)
                if not have_drawn():
                    return batch
            vars(self)["_draws"] = True
        with _generators_kept():
            return self._read(request, lambda *position: _seed_generators(self._seed, request.step, *position))

    def _read(self, request: Request, seed: Callable[..., None]) -> Any:
        """Reads and collates a batch, and calls `seed` before each part. An empty one gets its form from sample 0."""
        indices = request.indices or [0]
        samples = []
        read_many = getattr(self._source, "__getitems__", None)
        if read_many and not self._draws:
            samples = read_many(indices)
        else:
            for position, index in enumerate(indices, request.offset):
                seed("sample", position)
                samples.append(read_many([index])[0] if read_many else self._source[index])
        seed("collation", request.offset)
        if request.indices:
            return self._collate(samples)
        batch_of_one = self._collate(copy.deepcopy(samples))
        batch_of_two = self._collate([*samples, *copy.deepcopy(samples)])
        return _emptied(batch_of_one, batch_of_two, "")


def _seed_generators(*key: object) -> None:
    number = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=12).digest(), "little")
    torch.default_generator.manual_seed(number & 0xFFFFFFFF)
    np.random.seed(number >> 32 & 0xFFFFFFFF)
    random.seed(number >> 64)


@contextlib.contextmanager
def _generators_kept() -> Iterator[Callable[[], bool]]:
    """Puts the global generators back afterwards. Yields a function that says whether any has been drawn from."""
    of_torch, of_numpy, of_python = torch.get_rng_state(), np.random.get_state(), random.getstate()

    def have_drawn() -> bool:
        return not (
            torch.equal(torch.get_rng_state(), of_torch)
            and all(map(np.array_equal, np.random.get_state(), of_numpy))
            and random.getstate() == of_python
        )

    try:
        yield have_drawn
    finally:
        torch.set_rng_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_python)


def _emptied(one: Any, two: Any, path: str) -> Any:
    """Returns a batch of no samples. Batches of one and of two show which axes and lists count the samples."""
    if isinstance(one, torch.Tensor | np.ndarray) and one.ndim:
        return one[tuple(slice(max(2 * a - b, 0)) for a, b in zip(one.shape, two.shape, strict=True))]
    if isinstance(one, list | tuple):
        if len(one) != len(two):
            return one[:0]
        items = [_emptied(*pair, f"{path}[{index}]") for index, pair in enumerate(zip(one, two, strict=True))]
        return getattr(one, "_make", type(one))(items)
    if isinstance(one, MutableMapping):
        one.update({key: _emptied(one[key], two[key], f"{path}[{key!r}]") for key in one})
        return one
    if dataclasses.is_dataclass(one) and not isinstance(one, type):
        names = [field.name for field in dataclasses.fields(one) if field.init]
        fields = {name: _emptied(getattr(one, name), getattr(two, name), f"{path}.{name}") for name in names}
        return dataclasses.replace(one, **fields)
    if one is None or (isinstance(one, str | int | float | torch.Tensor) and one == two):
        return one
    if isinstance(one, int | torch.Tensor) and two == 2 * one:  # a count
        return 0 * one
    raise ConfigError(
        f"this rank's share of the batch is empty, and batch{path} is a {type(one).__name__}, which has no empty form. "
        "Have collate_fn return tensors, lists and dicts, or pass drop_last=True and a batch_size of at least max_size"
    )
