"""Gradients that are *pending*: those that a block finds when it begins, because nothing has cleared them.

If they are the same on every rank, they are state like any other. If each rank has its own, as when a script
accumulates over several steps and reduces in the last, they cannot outlive a change of members. The rules:

1. A vote carries a checksum of the gradients, in the first steps and in a script that adds to pending ones.
2. After a loss, and on a newcomer, pending gradients are *in doubt* unless the last commit's checksums agreed.
3. Those in doubt are overwritten with NaN. A block that clears them is none the worse, and any other raises.

meshkit's DistributedDataParallel reduces its parameters' gradients before each vote, so those are left out.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from meshkit.elastic import copies, kinds
from meshkit.values import tensors

# For so many blocks a script is watched, before it is taken not to accumulate.
_PROBATION = 8


class PendingGradients:
    def __init__(self, start: int | None) -> None:
        """Only the founder has a `start`. All get its gradients."""
        # The step at whose start all ranks are known to have the same gradients.
        self.equal_at = start
        # The members that made the last commit, if this rank was one.
        self._contributors: Collection[int] | None = None
        # Those of the present block.
        self.members: Collection[int] = ()
        self._blocks = self._blocks_that_cleared = 0
        self._accumulates = self._have_agreed = self._have_differed = False
        self._versions: list[tuple[Any, int]] = []
        self._in_doubt: list[Any] = []

    @property
    def need_copies(self) -> bool:
        """Whether a block may be expected to write to pending gradients, and not just to drop them."""
        return self._accumulates or self._blocks_that_cleared < _PROBATION

    def begin(self, step: int, leaves: Sequence[Any], modules: Iterable[Any]) -> None:
        """For the start of a block. `leaves` are the tensors that have a gradient."""
        self._in_doubt = []
        is_whole = self._contributors is not None and (
            self.members is self._contributors or set(self.members).issuperset(self._contributors)
        )
        if not is_whole and self.equal_at != step:
            self._in_doubt = [leaf for leaf in _unreduced(leaves, modules) if _numbers(leaf.grad).any()]
            for leaf in self._in_doubt:
                _numbers(leaf.grad).fill_(math.nan)
        self._versions = [(leaf.grad, copies.version_of(leaf.grad)) for leaf in leaves]

    def first_in_doubt(self) -> Any:
        """Returns a tensor whose gradient was in doubt, and that the block has not cleared; or None."""
        for leaf in self._in_doubt:
            if leaf.grad is not None:
                spoilt = _numbers(leaf.grad).isnan()
                if spoilt.any() if leaf.grad.is_sparse else spoilt.all():
                    return leaf
        return None

    def checksum(self, leaves: Sequence[Any], modules: Iterable[Any]) -> int | None:
        """For the vote on a block that has run to its end. Returns None if there is nothing to compare."""
        self._blocks += 1
        if any(copies.version_of(gradient) != version for gradient, version in self._versions):
            self._accumulates = True
        self._blocks_that_cleared += bool(self._versions)
        self._versions = []
        if not (self._accumulates or self._blocks <= _PROBATION):
            return None
        gradients = [leaf.grad for leaf in _unreduced(leaves, modules)]
        return _checksum(gradients) if gradients else None

    def compare(self, step: int, checksums: Sequence[int | None]) -> None:
        """For the result of a step's vote."""
        if len(checksums) > 1:
            are_equal = None not in checksums and len(set(checksums)) == 1
            self._have_agreed |= are_equal
            self._have_differed |= len(set(checksums) - {None}) > 1
        else:  # a rank that is alone can only go by what it has seen in company
            are_equal = self._have_agreed and not self._have_differed
        if are_equal:
            self.equal_at = step + 1

    def learn(self, claims: Sequence[tuple[bool, int | None]]) -> None:
        """For the start of a view. Each member says whether it holds the state, and gives its `equal_at`."""
        # A founder's word counts only while nobody has got any further.
        steps = [step for holds, step in claims if holds] or [step for _, step in claims]
        self.equal_at = max((step for step in steps if step is not None), default=None)

    def commit(self) -> None:
        self._contributors = self.members


def _unreduced(leaves: Sequence[Any], modules: Iterable[Any]) -> list[Any]:
    """Returns the trained tensors whose gradients only the script reduces."""
    wrapper = kinds.loaded_classes("meshkit.compat.torch.data_parallel.DistributedDataParallel")
    wrappers: list[Any] = [module for module in modules if isinstance(module, wrapper)]
    reduced = {id(parameter) for module in wrappers for parameter in module.parameters()}
    return [leaf for leaf in leaves if leaf.requires_grad and leaf.grad is not None and id(leaf) not in reduced]


def _numbers(gradient: Any) -> Any:
    if not tensors.is_sparse(gradient):
        return gradient.detach()
    return gradient._values() if gradient.is_sparse else gradient.detach().values()


def _checksum(gradients: Sequence[Any]) -> int:
    """Adds up the gradients' bits. The result does not depend on the order of the state's keys."""
    torch, sums = tensors.torch(), []
    for gradient in gradients:
        words = copies.words_of(_numbers(gradient.coalesce() if gradient.is_sparse else gradient))
        sums.append(words.sum(dtype=torch.promote_types(words.dtype, torch.int32)).to(gradients[0].device))
    return int(torch.stack(sums).sum())
