"""Keeps the ranks' copies of a module equal in all but their gradients."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch

from meshkit import internal
from meshkit.errors import MismatchError
from meshkit.group import Group

# How many of a parameter's numbers are compared. Unlike processors may round an optimizer's step differently.
_SAMPLE = 8
_TOLERANCE = 1e-2


class Buffers:
    """A module's buffers, which follow rank 0's. A forward pass may change them, as batch norm's does."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._named_buffers = NamedTensors(module, "buffers")

    def watch(self) -> None:
        """Notes that a forward pass begins.

        If it writes to the buffers, and no backward pass follows, they are sent before the vote.
        """
        now = internal.current_try()
        if now and now.is_open and self not in now.deferred:
            buffers = self._named_buffers.current().values()
            versions = [(buffer, buffer._version) for buffer in buffers if not buffer.is_inference()]
            now.deferred[self] = functools.partial(self._send_if_changed, versions)

    def _send_if_changed(self, versions: list[tuple[torch.Tensor, int]]) -> None:
        if any(buffer._version != version for buffer, version in versions):
            self.send("buffers that a forward pass has changed")

    def send(self, tag: str = "buffers") -> None:
        """Gives every rank the buffers of rank 0."""
        broadcast(internal.default_group(), self._named_buffers.current(), tag)
        if now := internal.current_try():
            now.deferred.pop(self, None)


def broadcast(group: Group, tensors: Mapping[str, torch.Tensor], tag: str) -> None:
    """Gives every rank the values of rank 0."""
    if group.world_size() == 1:
        return
    by_device: dict[torch.device, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        # Autograd must not see a write, since a graph that is still to be used may have saved the tensor.
        by_device.setdefault(tensor.device, {})[name] = _without_repeats(tensor.data)
    for alike in by_device.values():
        group.broadcast_(alike, tag=tag)


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view with each of the tensor's elements once, since an expanded view cannot be written to."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def check_equal(group: Group, parameters: Mapping[str, torch.Tensor]) -> None:
    """Raises on every rank if a sample of the parameters shows that some rank has another model."""
    own = np.zeros(len(parameters))
    for index, parameter in enumerate(parameters.values()):
        sample = parameter.detach().reshape(-1)[:: parameter.numel() // _SAMPLE + 1]
        own[index] = sum(map(abs, sample.tolist()))
    everyones = np.stack(group.all_gather(own, tag="comparison of the parameters"))
    differs = ~np.isclose(everyones, everyones[0], _TOLERANCE, _TOLERANCE**2, equal_nan=True)
    if differs.any():
        raise MismatchError(
            f"the ranks have different values for the parameter {list(parameters)[differs.any(0).argmax()]}. Under "
            "steps(), put the model in the state. Elsewhere, make the first forward pass through the wrapper",
            np.flatnonzero(differs.any(1)).tolist(),
        )


class NamedTensors:
    """A module's parameters or buffers by name, at a cost that each step can bear.

    To name the tensors takes much longer than to see that they are still the same ones.
    """

    def __init__(self, module: torch.nn.Module, kind: Literal["parameters", "buffers"]) -> None:
        self._module = module
        self._kind = kind
        self._found: list[torch.Tensor | None] = []
        self._named: dict[str, torch.Tensor] = {}

    def current(self) -> dict[str, torch.Tensor]:
        """Returns the tensors by name. It is the same dict for as long as the module has the same tensors."""
        modules: list[Any] = [self._module]
        seen = {id(None), id(self._module)}
        for module in modules:
            for child in module._modules.values():
                if id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)
        tables = map(operator.attrgetter(f"_{self._kind}"), modules)
        found = [tensor for table in tables for tensor in table.values()]
        if len(found) != len(self._found) or not all(map(operator.is_, found, self._found)):
            self._named = dict(getattr(self._module, f"named_{self._kind}")())
            self._found = found  # last, so that an interrupted update is made again
        return self._named
