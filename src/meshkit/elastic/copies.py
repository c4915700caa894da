"""Keeps what arrays and tensors hold at the start of a try, to put it back or to tell that it has changed.

Each gets the first of these that applies:

1. A *copy* at each try, if it is small, or a block has been seen to write to it.
2. If it is a tensor, and the try is not thorough: its version counter and a *sample* of its elements. The sample is
   for writes through `.data`, which torch does not count. So a model's weights cost a healthy step next to nothing.
3. A copy in the host's memory, while the budget lasts.
4. A *checksum* of all its bytes.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from meshkit.values import digests, tensors

SMALL, BUDGET = 16 << 10, 256 << 20
_SAMPLES = 16
# A prime, so that the lanes of a checksum follow no axis of a tensor.
_LANES = 1021


def sample_of(tensor: Any) -> Any:
    """Returns a view of a few elements of a dense tensor, along a line from its first element towards its last."""
    if tensor.numel() <= _SAMPLES:
        return tensor
    if tensor.is_contiguous():
        return tensor.as_strided((_SAMPLES,), ((tensor.numel() - 1) // (_SAMPLES - 1),))
    count = min(_SAMPLES, max(tensor.shape))
    steps = [(length - 1) // (count - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided((count,), (sum(steps),))


def _words(tensor: Any) -> Any:
    """Returns a tensor's bits as a flat tensor of integers, in which a NaN equals itself."""
    torch = tensors.torch()
    numbers = tensor.resolve_conj().resolve_neg()
    numbers = torch.view_as_real(numbers) if numbers.is_complex() else numbers
    return numbers.view(getattr(torch, f"int{8 * numbers.element_size()}")).reshape(-1)


def _is_equal(tensor: Any, copy: Any) -> bool:
    if tensor.shape != copy.shape or not tensors.is_dense(tensor):
        return False
    return bool(tensors.torch().equal(_words(tensor).to(copy.device), _words(copy)))


def _checksum(tensor: Any) -> Any:
    """Sums a tensor's bits by rows and by columns, on its own device."""
    words = _words(tensor)
    rest = len(words) % _LANES
    table = words[rest:].view(-1, _LANES)
    return tensors.torch().cat([words[:rest], table.sum(0, dtype=words.dtype), table.sum(1, dtype=words.dtype)])


class _Kept:
    """What is kept of one tensor. It serves try after try, while the tensor stays in the same memory."""

    __slots__ = ("alias", "checksum", "copy", "is_dense", "is_whole", "source", "spare", "tensor", "version")

    def __init__(self, tensor: Any, is_copied: bool) -> None:
        # The alias keeps the memory that the tensor has now, should the script assign to `.data`.
        self.tensor, self.alias = tensor, tensor.data
        self.is_dense = tensors.is_dense(tensor)
        self.is_whole = is_copied or not self.is_dense or tensor.nbytes <= SMALL
        self.source = self.alias if self.is_whole else sample_of(self.alias)
        self.spare = self.source.clone()
        self.version = 0
        self.copy: Any = None
        self.checksum: Any = None

    def is_in_place(self) -> bool:
        tensor, alias = self.tensor, self.alias
        return (
            self.is_dense and tensor.dtype is alias.dtype and tensor.device == alias.device and tensor.is_set_to(alias)
        )

    def was_written(self) -> bool:
        if self.is_whole or self.copy is not None:
            return not _is_equal(self.alias, self.spare if self.is_whole else self.copy)
        if not _is_equal(self.source, self.spare):
            return True
        if self.checksum is not None:
            return not _is_equal(_checksum(self.alias), self.checksum)
        return _version(self.tensor) != self.version

    def restore(self) -> bool:
        if not self.is_dense:
            self.tensor.data = self.spare
            return True
        if not self.is_in_place():
            self.tensor.data = self.alias
        if not self.was_written():
            return True
        if not self.is_whole and self.copy is None:
            return False
        self.alias.copy_(self.spare if self.is_whole else self.copy)
        return True


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else tensor._version  # type: ignore[no-any-return]


class TensorCopies:
    """The contents of the state's tensors at the start of the latest try."""

    def __init__(self) -> None:
        self._kept: dict[int, _Kept] = {}
        self._sampled: list[_Kept] = []
        # By id, the large tensors that blocks write to.
        self._written: set[int] = set()

    def take(self, found: Iterable[Any], always: Iterable[Any], budget: int | None) -> None:
        """Those in `always` are copied whatever their size. With a `budget`, the try is thorough."""
        torch, before = tensors.torch(), self._kept
        kept = self._kept = {}
        # Copies of whole tensors on one GPU are made by one kernel, if no sample is among them.
        batches: dict[Any, tuple[list[Any], list[Any]]] = {}
        sampled = self._sampled = []
        self._written &= before.keys()
        with torch.inference_mode(False), torch.no_grad():
            for group, is_copied in ((always, True), (found, False)):
                for tensor in group:
                    key = id(tensor)
                    if key in kept:
                        continue
                    entry, wants_copy = before.get(key), is_copied or key in self._written
                    if entry is None or (wants_copy and not entry.is_whole) or not entry.is_in_place():
                        entry = _Kept(tensor, wants_copy)
                    else:
                        batch = batches.setdefault(entry.is_whole and tensor.dtype, ([], []))
                        batch[0].append(entry.spare)
                        batch[1].append(entry.source)
                    kept[key] = entry
                    if not entry.is_whole:
                        entry.version, entry.copy, entry.checksum = _version(tensor), None, None
                        sampled.append(entry)
            for spares, sources in batches.values():
                torch._foreach_copy_(spares, sources)
            if budget is not None:
                self._take_thoroughly(budget)

    def _take_thoroughly(self, budget: int) -> None:
        for entry in self._sampled:
            if entry.alias.nbytes <= budget:
                budget -= entry.alias.nbytes
                entry.copy = entry.alias.to("cpu", copy=True)
            else:
                entry.checksum = _checksum(entry.alias)

    def was_written(self, tensor: Any) -> bool:
        return self._kept[id(tensor)].was_written()

    def learn(self) -> None:
        """Notes the large tensors that a thorough try at a block has written to, to copy them from now on."""
        self._written.update(id(entry.tensor) for entry in self._sampled if entry.was_written())

    def release(self) -> None:
        """Frees the copies of a thorough try."""
        for entry in self._sampled:
            entry.copy = entry.checksum = None

    def restore(self) -> list[Any]:
        """Returns the tensors that have changed, and of which there is no copy."""
        # Only in this mode can every tensor be written to.
        with tensors.torch().inference_mode():
            pending = [entry for entry in self._kept.values() if not entry.restore()]
            # One that shares its memory with another may be right by now.
            return [entry.tensor for entry in pending if entry.was_written()]


class ArrayCopies:
    """The contents of the state's NumPy arrays at the start of the latest try. They have no version counter."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._checksums: list[tuple[Any, object]] = []

    def take(self, found: Iterable[Any]) -> int:
        """Returns what is left of the budget."""
        before, self._copies, self._checksums, budget = self._copies, {}, [], BUDGET
        for array in found:
            if _is_constant(array):
                continue
            if array.nbytes > max(budget, SMALL):
                self._checksums.append((array, digests.digest_leaves(array)))
                continue
            budget -= array.nbytes
            _, copy = before.pop(id(array), (None, None))
            if copy is None or (copy.shape, copy.dtype) != (array.shape, array.dtype):
                copy = np.empty_like(array, subok=False)
            np.copyto(copy, array)
            self._copies[id(array)] = array, copy
        return budget

    def restore(self) -> list[Any]:
        """Returns the arrays that have changed, and cannot be put back."""
        lost = []
        for array, copy in self._copies.values():
            fits = (copy.shape, copy.dtype) == (array.shape, array.dtype)
            if fits and array.flags.writeable:
                np.copyto(array, copy)
            elif not fits or array.tobytes() != copy.tobytes():
                lost.append(array)
        return lost + [array for array, checksum in self._checksums if digests.digest_leaves(array) != checksum]


def _is_constant(array: Any) -> bool:
    """Whether an array is read-only, and no view of one that is not."""
    return not array.flags.writeable and (not isinstance(array.base, np.ndarray) or _is_constant(array.base))
