"""Buckets: the flat buffers in which the gradients of several parameters are summed at once."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import torch

from meshkit.errors import PayloadError
from meshkit.group import Group

Parameters = Mapping[str, torch.Tensor]  # by name

# The first to be ready is small, so that the links are busy early.
_FIRST_BUCKET = 1 << 20


class Bucket:
    """A flat buffer for some parameters' gradients.

    It holds copies, so a sum that fails halfway changes no gradient.
    """

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        first = next(iter(parameters.values()))
        sizes = [parameter.numel() for parameter in parameters.values()]
        self._flat = first.new_empty(sum(sizes))
        pieces = zip(parameters.items(), self._flat.split(sizes), strict=True)  # type: ignore[no-untyped-call]
        self._views = {name: piece.view(parameter.shape) for (name, parameter), piece in pieces}
        # Ranks that have frozen different layers of one size must not add them up.
        digest = zlib.crc32(repr([(name, tuple(view.shape)) for name, view in self._views.items()]).encode())
        self._label = f"gradients of {next(iter(parameters))[:200]} and {len(sizes) - 1} more (#{digest:08x})"
        self._streams: set[Any] = set()
        self._sum: Future[Any] | None = None

    def note_stream(self) -> None:
        """Notes the current CUDA stream, for `start` to wait for.

        A parameter's hook runs on the one that wrote its gradient.
        """
        if self._flat.is_cuda:
            self._streams.add(torch.cuda.current_stream(self._flat.device))

    @torch.no_grad()
    def start(self, group: Group, weight: float) -> None:
        """Starts the sum of all ranks' weighted gradients."""
        if self._sum:  # of a backward pass that has raised
            self._sum.exception()
        while self._streams:
            stream = self._streams.pop()
            own = torch.cuda.current_stream(self._flat.device)
            if stream != own:
                own.wait_event(stream.record_event())
        for name, view in self._views.items():
            gradient = self.parameters[name].grad
            if gradient is not None and gradient.layout is not torch.strided:
                raise PayloadError(f"the gradient of {name} is sparse, and cannot be summed: pass sparse=False")
            if gradient is None or not weight:  # the mean loss of an empty share is NaN
                view.zero_()
            else:
                torch.mul(gradient, weight, out=view)
        self._sum = group.all_reduce_(self._flat, tag=self._label, async_op=True)

    def wait(self) -> BaseException | None:
        """Waits for the sum, and returns its error if it has one."""
        assert self._sum is not None
        error = self._sum.exception()
        self._sum = None
        return error

    @torch.no_grad()
    def write_back(self, has_gradient: Mapping[str, int]) -> None:
        """Writes the sums to the gradients.

        A parameter for which no rank has one gets none, so the optimizer passes it by.
        """
        gradients, sums = [], []
        for name, parameter in self.parameters.items():
            if not has_gradient[name]:
                parameter.grad = None
                continue
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            gradients.append(parameter.grad)
            sums.append(self._views[name])
        if gradients:
            torch._foreach_copy_(gradients, sums)


def fill_buckets(parameters: Parameters, capacity: float) -> list[Bucket]:
    """Returns buckets in the order in which a backward pass usually finishes them.

    That order is never learnt from a pass, since a newcomer has seen none.
    """
    full: list[dict[str, torch.Tensor]] = []
    filling: dict[object, tuple[dict[str, torch.Tensor], int]] = {}
    for name, parameter in reversed(list(parameters.items())):
        kind = parameter.device, parameter.dtype
        members, size = filling.pop(kind, ({}, 0))
        members[name] = parameter
        size += parameter.nbytes
        if size >= (capacity if full else min(capacity, _FIRST_BUCKET)):
            full.append(members)
        else:
            filling[kind] = members, size
    partly_filled = [members for members, _ in filling.values()]
    return [Bucket(members) for members in full + partly_filled]
