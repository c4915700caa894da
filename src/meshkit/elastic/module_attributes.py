"""`ModuleAttributes`: what a loop has changed in its modules beside their state_dict(), such as a temperature.

Only what has changed travels, since the script sets the rest on every rank, and may set it to the rank's own GPU.
A module's changes travel all together or not at all, so that a cache never arrives without its length.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from meshkit.elastic import kinds, torch_state
from meshkit.elastic.copies import version_of
from meshkit.elastic.kinds import ATOMS
from meshkit.values import pytree, tensors

_DEPTH = 4
_WRAPPER = "meshkit.compat.torch.data_parallel.DistributedDataParallel"


class _Original(NamedTuple):
    """An attribute as it was when the loop began."""

    value: Any
    leaves: list[Any]
    # How often its tensors had been written to.
    versions: list[int]

    @classmethod
    def of(cls, value: Any) -> _Original:
        leaves = _leaves(value)
        return cls(
            value, leaves, [version_of(leaf) for leaf in leaves if tensors.is_tensor(leaf) and _can_travel(leaf)]
        )

    def differs_from(self, value: Any) -> bool:
        now = _Original.of(value)
        is_alike = len(now.leaves) == len(self.leaves) and now.versions == self.versions
        return not (is_alike and all(map(_is_same, now.leaves, self.leaves)))


_ABSENT = _Original(..., [...], [])


class ModuleAttributes:
    def __init__(self, state: Any) -> None:
        self._state = state
        self._originals = {
            (path, name): _Original.of(value) for path, _, held in self._modules() for name, value in held.items()
        }

    def changes(self) -> dict[str, dict[str, tuple[Any, bool]]]:
        """Returns by a module's path and an attribute's name the value, and whether that was changed in place."""
        found = {}
        for path, _, held in self._modules():
            originals = {name: self._originals.get((path, name), _ABSENT) for name in held}
            changed = {name: value for name, value in held.items() if originals[name].differs_from(value)}
            if changed and all(_can_travel(leaf) for value in changed.values() for leaf in _leaves(value)):
                found[path] = {name: (value, value is originals[name].value) for name, value in changed.items()}
        return found

    def apply(self, changes: dict[str, dict[str, tuple[Any, bool]]]) -> None:
        for path, module, held in self._modules() if changes else []:
            for name, (value, is_in_place) in changes.get(path, {}).items():
                if not (is_in_place and _fill(held.get(name), value)):
                    setattr(module, name, value)

    def _modules(self) -> list[tuple[str, Any, dict[str, Any]]]:
        """Returns each module's path, itself, and the attributes and buffers that its state_dict() lacks."""
        if not (modules := torch_state.modules_in(self._state)):
            return []
        torchs_own, wrapper = vars(tensors.torch().nn.Module()), kinds.loaded_classes(_WRAPPER)
        found = []
        for path, module in modules:
            if not isinstance(module, (*wrapper, tensors.torch().jit.ScriptModule)):
                attributes = {name: value for name, value in vars(module).items() if name not in torchs_own}
                unsaved = module._non_persistent_buffers_set.intersection(module._buffers)
                found.append((path, module, attributes | {name: module._buffers[name] for name in unsaved}))
        return found


def _leaves(value: Any, depth: int = _DEPTH) -> list[Any]:
    if type(value) not in (list, tuple, dict) or not depth:
        return [value]
    children = [*value, *value.values()] if type(value) is dict else value
    return [len(value), *(leaf for child in children for leaf in _leaves(child, depth - 1))]


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) in ATOMS and type(one) is type(other) and one == other)


def _can_travel(leaf: Any) -> bool:
    """A parameter would arrive as a copy, and part of a graph without the graph."""
    if tensors.is_tensor(leaf):
        return type(leaf) is tensors.torch().Tensor and pytree.is_plain_buffer(leaf) and not leaf.requires_grad
    return type(leaf) in ATOMS or isinstance(leaf, np.number)


def _fill(own: Any, value: Any) -> bool:
    """Returns whether it has given a tensor, a list or a dict the contents of another."""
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
