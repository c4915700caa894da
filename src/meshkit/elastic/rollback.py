"""`Rollback`: undoes what an unfinished try at a step or a task has done to the state, or raises."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

from meshkit.elastic.copies import ArrayCopies, TensorCopies
from meshkit.elastic.pending_gradients import PendingGradients
from meshkit.elastic.snapshot import SnapshotCache, StateSnapshot
from meshkit.errors import MeshError
from meshkit.text import printable

_IS_LEAF = operator.attrgetter("is_leaf")
_AUTOGRAD = operator.attrgetter("requires_grad", "grad")
_NO_SNAPSHOT = StateSnapshot((), SnapshotCache({}, {}))


class Rollback:
    """Saves and restores a state. A try begins with `begin_block` or `begin_task`, and ends with `keep` or `undo`."""

    def __init__(self, state: Any, start: int | None) -> None:
        """`start` is None on any rank but the founder."""
        self.gradients = PendingGradients(start)
        self._state = state
        self._has_committed = False
        # Whether the latest try is at a step's block, and not at a task.
        self._is_block = False
        self.close()

    def close(self) -> None:
        """Frees all copies."""
        self._cache = SnapshotCache({}, {})
        # The latest try's snapshot. It serves the next one too, while the state keeps its structure.
        self.snapshot = _NO_SNAPSHOT
        self._arrays = ArrayCopies()
        self._drop_tensors()
        # The snapshot of a block that has been undone, until a later try at its step commits.
        self._undone: StateSnapshot | None = None

    def _drop_tensors(self) -> None:
        self._tensors = TensorCopies()
        # Pending gradients are in one of these two. They are apart from the rest, since most steps bring new ones.
        self._copied_gradients = TensorCopies(copies_all=True)
        self._checked_gradients = TensorCopies()
        # The state's leaf tensors, in autograd's sense, and for each its `requires_grad` and its gradient.
        self._leaves: list[Any] = []
        self._autograd: list[tuple[bool, Any]] = []

    def begin_block(self, step: int, members: Collection[int]) -> None:
        self._is_block = True
        self.gradients.members = members
        if self._take_snapshot().tensors:
            pairs = zip(self._leaves, self._autograd, strict=True)
            pending = [leaf for leaf, (_, gradient) in pairs if gradient is not None]
            self.gradients.begin(step, pending, self.snapshot.torch_objects)
            # The first block shows which large tensors this script's blocks write to.
            self._copy_tensors(is_thorough=not self._has_committed)

    def begin_task(self) -> None:
        self._is_block = False
        if self._take_snapshot().tensors:
            self._copy_tensors(is_thorough=True)

    def _take_snapshot(self) -> StateSnapshot:
        """Brings the snapshot and the arrays' copies up to date, and returns the snapshot."""
        is_current = self.snapshot is not _NO_SNAPSHOT and self.snapshot.refresh() and self._arrays.take()
        if not is_current:
            had_tensors = bool(self.snapshot.tensors)
            self.snapshot = _NO_SNAPSHOT  # frees the old one, which may hold large copies, before the new one is made
            self.snapshot = StateSnapshot(self._state, self._cache)
            self._arrays.arrange(self.snapshot.arrays)
            self._arrays.take()
            if had_tensors and not self.snapshot.tensors:
                self._drop_tensors()
        snapshot = self.snapshot
        if snapshot.tensors:
            self._leaves = list(filter(_IS_LEAF, snapshot.tensors))
            self._autograd = list(map(_AUTOGRAD, self._leaves))
        return snapshot

    def _copy_tensors(self, is_thorough: bool) -> None:
        pending = [gradient for _, gradient in self._autograd if gradient is not None]
        are_copied = self.gradients.need_copies or not self._is_block
        self._tensors.take(self.snapshot.tensors, self._arrays.budget, is_thorough)
        self._copied_gradients.take(pending if are_copied else [], 0, False)
        self._checked_gradients.take([] if are_copied else pending, 0, False)

    def finish_block(self) -> int | None:
        """Raises if a block that has run to its end must not commit. Returns the gradients' checksum for the vote."""
        if self._undone:
            _check_iterables_have_moved(self._undone)
        if not self._leaves:
            return None
        leaf = self.gradients.first_in_doubt()
        if leaf is not None:
            raise MeshError(
                f"{printable(self.snapshot.path_of(leaf), 200)} has a gradient from an earlier step that is not known "
                "to be the same on every rank, so it cannot be carried over a change of members. Accumulate within "
                "one step, or use meshkit.compat.torch.DistributedDataParallel"
            )
        return self.gradients.checksum(self._leaves, self.snapshot.torch_objects)

    def keep(self) -> None:
        """Ends a try that counts."""
        if self._is_block:
            self._has_committed, self._undone = True, None
            self.gradients.commit()
        if self.snapshot.tensors:
            if self._is_block:
                self._tensors.note_writes()
            self._release()

    def undo(self) -> None:
        """Puts the state back as it was when the try began. Raises MeshError for a part that cannot be put back."""
        snapshot = self.snapshot
        snapshot.restore_containers()
        lost = (
            self._arrays.restore()
            + self._tensors.restore()
            + self._copied_gradients.restore()
            + self._checked_gradients.restore()
        )
        for tensor, (requires_grad, gradient) in zip(self._leaves, self._autograd, strict=True):
            if not tensor.is_leaf:
                tensor.detach_()
            tensor.requires_grad = requires_grad
            tensor.grad = gradient
        if lost:
            owner = next((tensor for tensor in self._leaves if tensor.grad is lost[0]), None)
            path = snapshot.path_of(lost[0]) if owner is None else snapshot.path_of(owner) + ".grad"
            raise _refusal(path, "it is too large to keep a copy of, or has changed its shape")
        lost = snapshot.restore_objects()
        if lost:
            raise _refusal(snapshot.path_of(lost[0]), "it has no state_dict() and load_state_dict() that do so")
        if self._is_block:
            self._undone = snapshot
        self._release()

    def _release(self) -> None:
        self._tensors.release()
        self._leaves = []
        self._autograd = []


def _check_iterables_have_moved(undone: StateSnapshot) -> None:
    loader = undone.first_unmoved_iterable()
    if loader is not None:
        raise MeshError(
            f"{printable(undone.path_of(loader), 200)} was put back for a step that came again, and has not "
            "moved since, so the script reads from an iterator that was not. Call iter() on it again "
            "`if step.regrouped`, or use meshkit.compat.torch.StepLoader"
        )


def _refusal(path: str, reason: str) -> MeshError:
    return MeshError(
        f"{printable(path, 200)} may have been changed by a try that did not finish, and cannot be put back, because "
        f"{reason}. Change it only under `if step.committed`, and outside step.retry()"
    )
