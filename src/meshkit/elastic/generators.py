"""Turns the random generators of Python, NumPy and torch into plain data and back, so that they need no pickle."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from meshkit.elastic import kinds
from meshkit.values import tensors
from meshkit.values.containers import ATOMS

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
# Each makes a generator in any state, from the name of its bit generator or of its device.
_MAKERS: dict[str, Callable[[str], Any]] = {
    "random": lambda _: random.Random(),
    "numpy": lambda bits: np.random.Generator(getattr(np.random, bits)()),
    "legacy numpy": lambda bits: np.random.RandomState(getattr(np.random, bits)()),
    "torch": lambda device: tensors.torch().Generator(device),
}


def as_data(thing: Any) -> tuple[str, str, Any] | None:
    """Returns a generator's library, variant and state. Returns None for any other object, and for a subclass."""
    kind = type(thing)
    accessor = None if kind in ATOMS else kinds.accessor_of(thing)
    if accessor is None:
        return None
    state = accessor.get(thing)
    if kind is random.Random:
        return "random", "", state
    if kind in kinds.loaded_classes("torch.Generator"):
        return "torch", thing.device.type, state
    if kind is np.random.Generator and state[0]["bit_generator"] in _BIT_GENERATORS:
        return "numpy", state[0]["bit_generator"], state
    if kind is np.random.RandomState and state["bit_generator"] in _BIT_GENERATORS:
        return "legacy numpy", state["bit_generator"], state
    return None


def from_data(library: str, variant: str, state: Any) -> Any:
    """Returns a new generator for what `as_data` has given on another rank."""
    if "numpy" in library and variant not in _BIT_GENERATORS:
        raise ValueError(f"NumPy has no bit generator called {variant!r:.100}")
    generator = _MAKERS[library](variant)
    accessor = kinds.accessor_of(generator)
    assert accessor is not None
    accessor.set(generator, state)
    return generator
