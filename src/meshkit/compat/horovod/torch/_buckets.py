"""Buckets: the flat buffers in which the gradients of several parameters are reduced at once."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshkit.compat.horovod._arguments import ScaledOp
from meshkit.compat.horovod._job import SetMembership
from meshkit.compat.horovod.common.process_sets import ProcessSet
from meshkit.compat.horovod.torch._background import start_sparse
from meshkit.compat.horovod.torch._compression import Compressor
from meshkit.compat.horovod.torch._handle import Handle
from meshkit.compat.horovod.torch._memory_users import check_counting, count_users
from meshkit.compat.horovod.torch._tensors import TorchCollective

BUCKET_BYTES = 16 << 20
# A prime, so that the lanes follow no axis of a gradient.
_LANES = 1021
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class ReducerOptions(NamedTuple):
    """How an optimizer's gradients are reduced."""

    reduction: ScaledOp
    compression: Compressor
    sparse_as_dense: bool
    # The optimizer takes no dense gradients.
    only_sparse: bool
    process_set: ProcessSet


class GradientBucket:
    """Some parameters whose gradients are reduced in one call.

    They are reduced in a copy, since autograd may still be reading the memory that one of them views. They then take
    over the copy's memory, which is used again only once the script has let go of all of it. A parameter that has had a
    sparse gradient stays out of the copy, and is reduced in a call of its own.
    """

    def __init__(self, named: list[tuple[str, Tensor]], tag: str, options: ReducerOptions) -> None:
        check_counting()
        self.parameters = [parameter for _, parameter in named]
        self._tag = tag
        self._options = options
        self._names = {id(parameter): name for name, parameter in named}
        # By id of the parameter: the number of sparse axes. An embedding's gradient has one.
        self._sparse = dict.fromkeys(self._names, 1) if options.only_sparse else {}
        self._dense = [] if options.only_sparse else self.parameters
        self._flat = torch.empty(0)
        self._views: list[Tensor] = []
        self._own_uses = 0
        self._fingerprint = torch.empty(0)

    def _take_fingerprint(self) -> Tensor:
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        parts = [part for gradient in gradients for part in _fingerprint_of(gradient)]
        return torch.cat(parts) if parts else torch.empty(0)

    def has_changed(self) -> bool:
        """Returns whether a gradient has changed since `start`, even through `.data`, which torch does not count."""
        return not torch.equal(self._take_fingerprint(), self._fingerprint)

    def _allocate(self) -> None:
        """Makes a new flat buffer, unless the last one fits and nobody else uses its memory any more."""
        first = self._dense[0]
        fits = (self._flat.dtype, self._flat.device, len(self._views)) == (first.dtype, first.device, len(self._dense))
        if fits and count_users(self._flat) == self._own_uses:
            return
        sizes = [parameter.numel() for parameter in self._dense]
        self._flat = first.new_empty(sum(sizes))
        parts = self._flat.split_with_sizes(sizes)
        self._views = [part.view(parameter.shape) for part, parameter in zip(parts, self._dense, strict=True)]
        del parts
        self._own_uses = count_users(self._flat)

    def start(self, membership: SetMembership, is_early: bool) -> list[Handle]:
        """Starts the bucket's calls, and returns handles that write their results back.

        If it `is_early`, the script goes on while they are under way.
        """
        with torch.inference_mode(False), torch.no_grad():  # the memory outlives the mode of this step
            if is_early:
                self._fingerprint = self._take_fingerprint()
            if not self._options.sparse_as_dense:
                self._note_sparse_gradients()
            if not self._sparse:
                return [self._start_dense(membership)]
            self._dense = [parameter for parameter in self.parameters if id(parameter) not in self._sparse]
            handles = [self._start_sparse(membership, p) for p in self.parameters if id(p) in self._sparse]
            return [*handles, self._start_dense(membership)] if self._dense else handles

    def _note_sparse_gradients(self) -> None:
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                self._sparse[id(parameter)] = parameter.grad.sparse_dim()

    def _start_sparse(self, membership: SetMembership, parameter: Tensor) -> Handle:
        axes = self._sparse[id(parameter)]
        gradient = parameter.grad
        if gradient is None:
            gradient = parameter.new_empty(0, layout=torch.sparse_coo)
            gradient.sparse_resize_and_clear_(parameter.shape, axes, parameter.ndim - axes)

        def write_back(reduced: Tensor) -> None:
            if parameter.grad is not None or reduced._nnz():
                parameter.grad = reduced

        call = TorchCollective(membership, "allreduce", f"gradient of {self._names[id(parameter)]:.200}")
        sparse = gradient if gradient.is_sparse else gradient.to_sparse(axes)
        return start_sparse(call, sparse, self._options.reduction).then(write_back)

    def _start_dense(self, membership: SetMembership) -> Handle:
        self._allocate()
        for view, parameter in zip(self._views, self._dense, strict=True):
            if (gradient := parameter.grad) is None:
                view.zero_()
            else:
                view.copy_(gradient.to_dense() if gradient.is_sparse else gradient)
        compression, reduction = self._options.compression, self._options.reduction
        compressed, context = compression.compress(self._flat)
        call = TorchCollective(membership, "allreduce", self._tag)

        def finish(_: object) -> None:
            call.finish_reduce_([compressed], reduction)
            self._write_back(compression.decompress(compressed, context))

        return Handle(call.start_reduce_([compressed], reduction), finish)

    @torch.no_grad()
    def _write_back(self, reduced: Tensor) -> None:
        if reduced is not self._flat:
            self._flat.copy_(reduced)
        for view, parameter in zip(self._views, self._dense, strict=True):
            gradient = parameter.grad
            if gradient is None or gradient.is_sparse:
                if gradient is not None or parameter.requires_grad or view.any():
                    parameter.grad = torch.empty_like(parameter).copy_(view)
            elif gradient.is_contiguous() and gradient.nbytes == gradient.untyped_storage().nbytes():
                gradient.set_(view)  # type: ignore[call-overload]
            else:  # its strides, or its position in a larger buffer, matter to someone
                gradient.copy_(view)


def _fingerprint_of(gradient: Tensor) -> list[Tensor]:
    """Returns a checksum of a gradient's bits, for which it is read once. A small one is its own.

    Its words are added up in many lanes. An even number of changes of sign cancels out in one, so a sample goes along.
    """
    numbers = gradient.detach()._values() if gradient.is_sparse else gradient.detach()
    if numbers.is_complex():
        numbers = torch.view_as_real(numbers.resolve_conj())
    words = numbers.view(_WORDS[numbers.element_size()]).reshape(-1)
    if len(words) <= 2 * _LANES:
        return [words]
    rest = len(words) % _LANES
    sums = words[rest:].view(-1, _LANES).sum(0, dtype=words.dtype)
    return [words[:rest], sums, words[:: len(words) // _LANES]]


def into_buckets(named: Sequence[tuple[str, Tensor]], options: ReducerOptions) -> list[GradientBucket]:
    """Divides named parameters into buckets. The last parameters come first, as their gradients tend to."""
    runs: list[list[tuple[str, Tensor]]] = []
    filling: dict[object, tuple[list[tuple[str, Tensor]], int]] = {}
    for name, parameter in reversed(named):
        kind = (parameter.dtype, parameter.device)
        run, filled = filling.get(kind, ([], BUCKET_BYTES))
        if filled >= BUCKET_BYTES:
            run, filled = [], 0
            runs.append(run)
        run.append((name, parameter))
        filling[kind] = (run, filled + parameter.nbytes)
    # A flat buffer hides names and shapes, so they are compared through the tag.
    layout = hashlib.sha256(repr([(name, p.shape, p.dtype) for name, p in named]).encode()).hexdigest()[:8]
    return [
        GradientBucket(run, f"gradients from {run[0][0]:.200} (names, shapes and dtypes: #{layout})", options)
        for run in runs
    ]
