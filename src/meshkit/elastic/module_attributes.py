"""Sends a newcomer the attributes that a loop has changed in its modules, such as a temperature.

They are in no state_dict(). Only what has changed travels, since the script sets the rest on every rank, and may set it
to the rank's own GPU. A module's changes travel all together or not at all, so that a cache never arrives without its
length.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from meshkit.elastic import kinds, torch_state
from meshkit.elastic.copies import version_of
from meshkit.values import pytree, tensors
from meshkit.values.containers import ATOMS

_DEPTH = 4

# By a module's path and an attribute's name: the value, and whether it was changed in place.
Changes = dict[str, dict[str, tuple[Any, bool]]]


class _Original(NamedTuple):
    """An attribute as it was when the loop began."""

    value: Any
    leaves: list[Any]
    # The version counters of its tensors.
    versions: list[int]

    @classmethod
    def of(cls, value: Any) -> _Original:
        leaves = _flattened(value)
        versions = [version_of(leaf) for leaf in leaves if tensors.is_tensor(leaf) and _can_travel(leaf)]
        return cls(value, leaves, versions)

    def differs_from(self, value: Any) -> bool:
        now = _Original.of(value)
        is_alike = len(now.leaves) == len(self.leaves) and now.versions == self.versions
        return not (is_alike and all(map(_is_same, now.leaves, self.leaves)))


# For an attribute that the loop has added. It differs from any value that can travel.
_ABSENT = _Original(..., [...], [])


class ModuleAttributes:
    """The attributes of a state's modules as they were when the loop began."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self._originals = {
            (path, name): _Original.of(value) for path, _, held in self._modules() for name, value in held.items()
        }

    def changes(self) -> Changes:
        """Returns the attributes that have changed since then, in the modules all of whose changes can travel."""
        found = {}
        for path, _, held in self._modules():
            originals = {name: self._originals.get((path, name), _ABSENT) for name in held}
            changed = {name: value for name, value in held.items() if originals[name].differs_from(value)}
            if changed and all(_can_travel(leaf) for value in changed.values() for leaf in _flattened(value)):
                found[path] = {name: (value, value is originals[name].value) for name, value in changed.items()}
        return found

    def apply(self, changes: Changes) -> None:
        """Makes another rank's changes here, in place where that rank has made them so."""
        if not changes:
            return
        for path, module, held in self._modules():
            for name, (value, is_in_place) in changes.get(path, {}).items():
                was_filled = is_in_place and _fill(held.get(name), value)
                if not was_filled:
                    setattr(module, name, value)

    def _modules(self) -> list[tuple[str, Any, dict[str, Any]]]:
        """Returns each module's path, itself, and the attributes and buffers that its state_dict() lacks."""
        modules = torch_state.modules_in(self._state)
        if not modules:
            return []
        torchs_own = vars(tensors.torch().nn.Module())
        skipped = (*kinds.data_parallel_classes(), tensors.torch().jit.ScriptModule)
        found = []
        for path, module in modules:
            if not isinstance(module, skipped):
                attributes = {name: value for name, value in vars(module).items() if name not in torchs_own}
                unsaved = module._non_persistent_buffers_set.intersection(module._buffers)
                found.append((path, module, attributes | {name: module._buffers[name] for name in unsaved}))
        return found


def _flattened(value: Any, depth: int = _DEPTH) -> list[Any]:
    """Returns the lengths, keys and leaves of nested lists, tuples and dicts, as one list.

    It enters no other container, unlike `pytree`: an object such as a module's configuration must stay the rank's own.
    """
    if type(value) not in (list, tuple, dict) or not depth:
        return [value]
    children = [*value, *value.values()] if type(value) is dict else value
    return [len(value), *(leaf for child in children for leaf in _flattened(child, depth - 1))]


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) in ATOMS and type(one) is type(other) and one == other)


def _can_travel(leaf: Any) -> bool:
    """Returns whether a leaf would arrive as it is. A parameter would be untied, and a result lose its graph."""
    if tensors.is_tensor(leaf):
        return type(leaf) is tensors.torch().Tensor and pytree.is_plain_buffer(leaf) and not leaf.requires_grad
    return type(leaf) in ATOMS or isinstance(leaf, np.number)


def _fill(own: Any, value: Any) -> bool:
    """Gives a tensor, a list or a dict the contents of another. Returns False if it cannot."""
    if type(own) is not type(value):
        return False
    if type(own) is list:
        own[:] = value
    elif type(own) is dict:
        own.clear()
        own.update(value)
    elif tensors.is_tensor(own) and (own.shape, own.dtype) == (value.shape, value.dtype):
        own.copy_(value)
    else:
        return False
    return True
