"""Compares and prints *labels*: the parts of a value that are not combined, such as keys and static fields."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

import numpy as np

from meshkit.values import instances, libraries, tensors
from meshkit.values.blocks import Placeholder
from meshkit.values.libraries import standard


def same_label(one: Any, other: Any) -> bool:
    """Returns whether two labels are equal.

    The order within sets and dicts does not count, and a NaN equals itself. Arrays are data, and so never equal.
    """
    kind = type(one)
    if kind is not type(other) or isinstance(one, (Placeholder, np.ndarray)) or tensors.is_tensor(one):
        return False
    if kind is list or kind is tuple:
        return len(one) == len(other) and all(map(same_label, one, other))
    if kind is dict:
        return one.keys() == other.keys() and all(same_label(item, other[key]) for key, item in one.items())
    if kind is set or kind is frozenset:
        return bool(one == other)
    if (recipe := standard.recipe_for(one)) and standard.recipe_for(other):
        return same_label(list(recipe.take_apart(one)), list(recipe.take_apart(other)))
    if instances.is_data(kind) and not isinstance(one, enum.Enum):
        first, second = instances.take_apart(one, lossless=False), instances.take_apart(other, lossless=False)
        return same_label(tuple(first), tuple(second))
    if libraries.of(one) and hasattr(one, "shape"):
        return False
    return one is other or bool(one == other) or bool(one != one and other != other)


def key_text(key: Any) -> str:
    """Returns `ascii(key)`, but with the items of any set sorted, so that it is the same in every process."""
    if isinstance(key, frozenset):
        return f"frozenset({{{', '.join(sorted(map(key_text, key)))}}})"
    if type(key) in (str, int) or "frozenset(" not in ascii(key):
        return ascii(key)
    if isinstance(key, tuple):
        return f"({', '.join(map(key_text, key))})"
    if not instances.is_data(type(key)) or isinstance(key, (enum.Enum, Mapping)):
        return ascii(key)
    fields = sorted(instances.take_apart(key, lossless=False).attributes.items())
    return f"{type(key).__name__}({', '.join(f'{name}={key_text(item)}' for name, item in fields)})"
