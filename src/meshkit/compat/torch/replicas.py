"""Keeps the ranks' copies of a module equal in all but their gradients."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np
import torch

from meshkit import internal
from meshkit.compat.torch.inventory import Inventory
from meshkit.errors import MismatchError
from meshkit.group import Group

# How many of a parameter's numbers are compared. Unlike processors may round an optimizer's step differently.
_SAMPLE, _TOLERANCE = 8, 1e-2


class Buffers:
    """A module's buffers, which follow rank 0's. A forward pass may change them, as batch norm's does."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._inventory = Inventory(module, "buffers")

    def watch(self) -> None:
        """For a forward pass. If it writes to them, and no backward pass follows, they are sent before the vote."""
        now = internal.current_try()
        if now and now.is_open and self not in now.deferred:
            buffers = self._inventory.take().values()
            versions = [(buffer, buffer._version) for buffer in buffers if not buffer.is_inference()]
            now.deferred[self] = functools.partial(self._send_if_changed, versions)

    def _send_if_changed(self, versions: list[tuple[torch.Tensor, int]]) -> None:
        if any(buffer._version != version for buffer, version in versions):
            self.send("buffers that a forward pass has changed")

    def send(self, tag: str = "buffers") -> None:
        broadcast(internal.default_group(), self._inventory.take(), tag)
        if now := internal.current_try():
            now.deferred.pop(self, None)


def broadcast(group: Group, tensors: Mapping[str, torch.Tensor], tag: str) -> None:
    """Gives every rank the values of rank 0."""
    by_device: dict[torch.device, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items() if group.world_size() > 1 else ():
        # Autograd must not see a write, since a graph that is still to be used may have saved the tensor.
        by_device.setdefault(tensor.device, {})[name] = _without_repeats(tensor.data)
    for alike in by_device.values():
        group.broadcast_(alike, tag=tag)


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded view cannot be written to."""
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
