"""`Rollback`: undoes what an unfinished try at a step or a task has done to the state, or raises."""

from __future__ import annotations

from typing import Any

from meshkit.elastic.copies import ArrayCopies, TensorCopies
from meshkit.elastic.kinds import Kind
from meshkit.elastic.snapshot import Snapshot
from meshkit.errors import MeshError
from meshkit.text import printable


class Rollback:
    def __init__(self, state: Any) -> None:
        self._state = state
        self._known: dict[type, Kind] = {}
        self._arrays, self._tensors = ArrayCopies(), TensorCopies()
        self._snapshot: Snapshot | None = None
        # Each tensor that is no result of others, with its `requires_grad` and its gradient.
        self._leaves: list[tuple[Any, bool, Any]] = []
        self._blocks = 0
        self._is_learning = False

    def begin(self, is_task: bool) -> None:
        """Takes a snapshot, for the start of a try."""
        snapshot = self._snapshot = Snapshot(self._state, self._known)
        budget = self._arrays.take(snapshot.arrays)
        self._is_learning = not is_task and not self._blocks
        self._leaves = [(tensor, tensor.requires_grad, tensor.grad) for tensor in snapshot.tensors if tensor.is_leaf]
        if snapshot.tensors:
            pending = [gradient for _, _, gradient in self._leaves if gradient is not None]
            self._tensors.take(snapshot.tensors, pending, budget if is_task or self._is_learning else None)
        self._blocks += not is_task

    def keep(self) -> None:
        """Lets go of the snapshot, for a try that counts."""
        if self._is_learning:
            self._tensors.learn()
        self._tensors.release()
        self._snapshot, self._leaves = None, []

    def undo(self) -> None:
        """Puts the state back as it was when the try began."""
        snapshot = self._snapshot
        assert snapshot is not None
        self._blocks -= self._is_learning
        self._is_learning = False
        snapshot.restore_containers()
        lost = self._arrays.restore()
        if snapshot.tensors:
            lost += self._tensors.restore()
        for tensor, requires_grad, gradient in self._leaves:
            if not tensor.is_leaf:
                tensor.detach_()
            tensor.requires_grad, tensor.grad = requires_grad, gradient
        if lost:
            raise _refusal(snapshot.path_of(lost[0]), "it is too large to keep a copy of")
        if lost := snapshot.restore_objects():
            raise _refusal(snapshot.path_of(lost[0]), "it has no state_dict() and load_state_dict() that restore it")
        self.keep()


def _refusal(path: str, reason: str) -> MeshError:
    return MeshError(
        f"{printable(path, 200)} was changed by a try that did not finish, and cannot be put back, because {reason}. "
        "Change it only under `if step.committed`, and outside step.retry()"
    )
