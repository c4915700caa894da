"""Keeps the contents of arrays and tensors at the start of a try, to put them back or to tell that they have changed.

Each gets the first of these that applies:

1. A copy, if it is small.
2. Its version counter and a *sample* of its elements, if it is a tensor that no block has been seen to write to, and
   the try is not *thorough*. So a model's weights cost a healthy step next to nothing. The sample is for writes through
   `.data`, which torch does not count.
3. A copy in the host's memory, while the budget lasts.
4. A checksum of all its bytes.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np

from meshkit.values import digests, tensors

# In bytes: the most that is always copied of one buffer, and the most that is copied of all larger ones together.
SMALL = 16 << 10
BUDGET = 256 << 20
_SAMPLES = 16
# A prime, so that the lanes of a checksum follow no axis of a tensor.
_LANES = 1021
_VERSION = operator.attrgetter("_version")


def sample_of(tensor: Any) -> Any:
    """Returns a view of a few elements of a dense tensor, along a line from its first element towards its last."""
    if tensor.numel() <= _SAMPLES:
        return tensor
    if tensor.is_contiguous():
        return tensor.as_strided((_SAMPLES,), ((tensor.numel() - 1) // (_SAMPLES - 1),))
    count = min(_SAMPLES, max(tensor.shape))
    steps = [(length - 1) // (count - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided((count,), (sum(steps),))


def words_of(tensor: Any) -> Any:
    """Returns a tensor's bits as a flat tensor of integers, in which a NaN equals itself."""
    torch = tensors.torch()
    numbers = tensor.resolve_conj().resolve_neg()
    numbers = torch.view_as_real(numbers) if numbers.is_complex() else numbers
    return numbers.reshape(-1).view(getattr(torch, f"int{8 * numbers.element_size()}"))


def _is_equal(tensor: Any, copy: Any) -> bool:
    """Returns whether two tensors have the same bits."""
    return bool(tensors.torch().equal(words_of(tensor).to(copy.device), words_of(copy)))


def _checksum_of(tensor: Any) -> Any:
    """Returns the sums of a tensor's bits by rows and by columns, computed on its own device."""
    words = words_of(tensor)
    rest = len(words) % _LANES
    table = words[rest:].view(-1, _LANES)
    return tensors.torch().cat([words[:rest], table.sum(0, dtype=words.dtype), table.sum(1, dtype=words.dtype)])


class _KeptTensor:
    """What is kept of one tensor. It serves try after try, while the tensor stays in the same memory."""

    def __init__(self, tensor: Any, is_copied: bool) -> None:
        self.tensor = tensor
        # The alias keeps the memory that the tensor has now, should the script assign to `.data`.
        self.alias = tensor.data
        self.is_dense = tensors.is_dense(tensor)
        # Whether all of the tensor is saved, and not just a sample.
        self.is_whole = is_copied or not self.is_dense or tensor.nbytes <= SMALL
        # `saved` holds what `source` held when the try began.
        self.source = self.alias if self.is_whole else sample_of(self.alias)
        self.saved = self.source.clone()
        self.version = version_of(tensor)
        # A large tensor may have one of these too, for one try only.
        self.copy: Any = None
        self.checksum: Any = None

    def is_in_place(self) -> bool:
        """Returns whether the tensor is still in the memory that it had."""
        tensor, alias = self.tensor, self.alias
        return bool(self.is_dense and tensor.dtype is alias.dtype and tensor.is_set_to(alias))

    def was_written(self) -> bool:
        if self.is_whole or self.copy is not None:
            return not _is_equal(self.alias, self.saved if self.is_whole else self.copy)
        if not _is_equal(self.source, self.saved):
            return True
        if self.checksum is not None:
            return not _is_equal(_checksum_of(self.alias), self.checksum)
        return version_of(self.tensor) != self.version

    def restore(self) -> bool:
        """Puts the tensor back if it can, and returns whether the tensor is as it was."""
        if not self.is_dense:
            if self.tensor.is_sparse or version_of(self.tensor) != self.version:
                self.tensor.copy_(self.saved)
            return True
        if not self.is_in_place():
            self.tensor.data = self.alias
        if not self.was_written():
            return True
        if not self.is_whole and self.copy is None:
            return False
        with tensors.torch().inference_mode():  # only then can every tensor be written to
            self.alias.copy_(self.saved if self.is_whole else self.copy)
        return True


def version_of(tensor: Any) -> int:
    """Returns how often torch has written to a tensor. It keeps no count for one made in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


class TensorCopies:
    """The contents of some tensors at the start of the latest try. With `copies_all`, none counts as large."""

    def __init__(self, copies_all: bool = False) -> None:
        self._copies_all = copies_all
        self._arrange([])
        # The large tensors that blocks write to: by id, and by address, since a state_dict() makes new ones each time.
        self._written: set[int] = set()
        # The large tensors that have a copy or a checksum in this try.
        self._thorough: list[_KeptTensor] = []

    def _arrange(self, entries: list[_KeptTensor]) -> None:
        """Makes the lists with which a try that has the same tensors as the last needs no loop in Python."""
        self._entries = entries
        self._tensors = [entry.tensor for entry in entries]
        self._aliases = [entry.alias for entry in entries]
        self._are_dense = all(entry.is_dense for entry in entries)
        self._sampled = [entry for entry in entries if not entry.is_whole]
        # Those of the sampled ones that have a version counter.
        self._counted = [entry for entry in self._sampled if not entry.tensor.is_inference()]
        self._counted_tensors = [entry.tensor for entry in self._counted]
        self._versions = list(map(_VERSION, self._counted_tensors))
        # On a GPU one kernel copies many tensors, if they are of one dtype and no sample is among them.
        self._batches: dict[Any, tuple[list[Any], list[Any]]] = {}
        for entry in entries:
            if entry.is_dense:
                key = (entry.is_whole, entry.alias.dtype, entry.alias.device)
                saved_copies, sources = self._batches.setdefault(key, ([], []))
                saved_copies.append(entry.saved)
                sources.append(entry.source)

    def take(self, found: list[Any], budget: int, is_thorough: bool) -> None:
        """Records the contents of these tensors. Copies of large ones may take `budget` bytes in all.

        If it `is_thorough`, every large tensor gets a copy or a checksum, and otherwise only those that blocks write
        to.
        """
        if not found:
            if self._entries:
                self._arrange([])
            return
        torch = tensors.torch()
        with torch.inference_mode(False), torch.no_grad():
            are_the_same = (
                self._are_dense
                and len(found) == len(self._tensors)
                and all(map(operator.is_, found, self._tensors))
                and all(map(torch.Tensor.is_set_to, found, self._aliases))
            )
            if are_the_same:
                self._versions = list(map(_VERSION, self._counted_tensors))
                for saved_copies, sources in self._batches.values():
                    torch._foreach_copy_(saved_copies, sources)
            else:
                self._take_other_tensors(found)
            if is_thorough or self._written:
                self._thorough = [entry for entry in self._sampled if is_thorough or self._is_written(entry)]
            for entry in self._thorough:
                if entry.alias.nbytes <= budget:
                    budget -= entry.alias.nbytes
                    entry.copy = entry.alias.to("cpu", copy=True)
                else:
                    entry.checksum = _checksum_of(entry.alias)

    def _take_other_tensors(self, found: list[Any]) -> None:
        """Does `take` when the tensors are not those of the last try. It keeps the entries that still serve."""
        ids = set(map(id, found))
        kept = {id(entry.tensor): entry for entry in self._entries if id(entry.tensor) in ids and entry.is_in_place()}
        self._arrange([])  # so that old and new copies are never in memory together
        if kept:
            entries = kept.values()
            tensors.torch()._foreach_copy_([entry.saved for entry in entries], [entry.source for entry in entries])
        self._arrange([kept.get(id(tensor)) or _KeptTensor(tensor, self._copies_all) for tensor in found])

    def _is_written(self, entry: _KeptTensor) -> bool:
        return id(entry.tensor) in self._written or entry.alias.data_ptr() in self._written

    def note_writes(self) -> None:
        """Notes the large tensors that the block has written to, so that the next try keeps more of them."""
        if not self._sampled:
            self._written = set()
            return
        written = [entry for entry in self._thorough if self._is_written(entry) or entry.was_written()]
        versions = list(map(_VERSION, self._counted_tensors))
        if versions != self._versions:
            written += itertools.compress(self._counted, map(operator.ne, versions, self._versions))
        self._written = {key for entry in written for key in (id(entry.tensor), entry.alias.data_ptr())}

    def release(self) -> None:
        """Frees the large copies that serve one try only."""
        for entry in self._thorough:
            entry.copy = entry.checksum = None
        self._thorough = []

    def restore(self) -> list[Any]:
        """Puts the tensors back. Returns those that have changed, and of which there is no copy."""
        if not self._entries:
            return []
        for entry, version in zip(self._counted, self._versions, strict=True):
            entry.version = version
        with tensors.torch().no_grad():
            pending = [entry for entry in self._entries if not entry.restore()]
            # One that shares its memory with another may be right by now.
            return [entry.tensor for entry in pending if entry.was_written()]


class ArrayCopies:
    """The contents of some NumPy arrays at the start of the latest try. They have no version counter."""

    def __init__(self) -> None:
        # Each array with its copy.
        self._copies: list[tuple[Any, Any]] = []
        self.arrange([])

    def arrange(self, found: list[Any]) -> None:
        """Sets the arrays that are to be kept, and chooses which of them are copied."""
        ids = set(map(id, found))
        saved_copies = {id(array): copy for array, copy in self._copies if id(array) in ids}
        self._copies = []  # so that old and new copies are never in memory together
        self._constant: list[Any] = []
        self._too_large: list[Any] = []
        self._checksums: list[object] = []
        # The bytes that the arrays leave for copies of tensors.
        self.budget = BUDGET
        for array in found:
            if _is_constant(array):
                self._constant.append(array)
            elif array.nbytes > max(self.budget, SMALL):
                self._too_large.append(array)
            else:
                self.budget -= array.nbytes
                copy = saved_copies.pop(id(array), None)
                if copy is None or array.shape != copy.shape or array.dtype != copy.dtype:
                    copy = np.empty_like(array, subok=False)
                self._copies.append((array, copy))

    def take(self) -> bool:
        """Records the arrays' contents. Returns False if one has changed so that `arrange` must be called again."""
        for array, copy in self._copies:
            if array.shape != copy.shape or array.dtype != copy.dtype:
                return False
            copy[...] = array
        if self._too_large:
            self._checksums = list(map(digests.digest_leaves, self._too_large))
        return not self._constant or all(map(_is_constant, self._constant))

    def restore(self) -> list[Any]:
        """Puts the arrays back. Returns those that have changed, and cannot be put back."""
        lost = []
        for array, copy in self._copies:
            fits = (copy.shape, copy.dtype) == (array.shape, array.dtype)
            if fits and array.flags.writeable:
                np.copyto(array, copy)
            elif not fits or array.tobytes() != copy.tobytes():
                lost.append(array)
        pairs = zip(self._too_large, self._checksums, strict=True)
        return lost + [array for array, checksum in pairs if digests.digest_leaves(array) != checksum]


def _is_constant(array: Any) -> bool:
    """Returns whether an array is read-only, and no view of one that is not."""
    return not array.flags.writeable and (not isinstance(array.base, np.ndarray) or _is_constant(array.base))
