"""Guards *pending* gradients: those that a block finds when it begins, because nothing has cleared them.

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
_BLOCKS_WATCHED = 8


class PendingGradients:
    """What one rank knows about whether its pending gradients are the same as the others'."""

    def __init__(self, start: int | None) -> None:
        """`start` is None on any rank but the founder, whose gradients all the others get."""
        # The step at whose start all ranks are known to have the same gradients.
        self.equal_at = start
        # The members that made the last commit, if this rank was one.
        self._contributors: Collection[int] | None = None
        # The members during the present block.
        self.members: Collection[int] = ()
        # The blocks that have run to their end, and how many of those began with pending gradients.
        self._blocks = 0
        self._blocks_with_pending = 0
        # Whether a block has been seen to write to a pending gradient.
        self._accumulates = False
        # Whether the checksums of some vote were all equal, and whether those of some vote differed.
        self._have_agreed = False
        self._have_differed = False
        # The present block's pending gradients, each with its version counter.
        self._versions: list[tuple[Any, int]] = []
        self._in_doubt: list[Any] = []

    @property
    def need_copies(self) -> bool:
        """Whether a block may be expected to write to pending gradients, and not just to drop them."""
        return self._accumulates or self._blocks_with_pending < _BLOCKS_WATCHED

    def begin(self, step: int, leaves: Sequence[Any], modules: Iterable[Any]) -> None:
        """Applies rules 2 and 3 as a block begins. `leaves` are the tensors that have a gradient."""
        self._in_doubt = []
        has_all_contributors = self._contributors is not None and (
            self.members is self._contributors or set(self.members).issuperset(self._contributors)
        )
        if not has_all_contributors and self.equal_at != step:
            self._in_doubt = [leaf for leaf in _unreduced(leaves, modules) if _values_of(leaf.grad).any()]
            for leaf in self._in_doubt:
                _values_of(leaf.grad).fill_(math.nan)
        self._versions = [(leaf.grad, copies.version_of(leaf.grad)) for leaf in leaves]

    def first_in_doubt(self) -> Any:
        """Returns a tensor whose gradient was in doubt, and that the block has not cleared; or None."""
        for leaf in self._in_doubt:
            if leaf.grad is not None:
                is_nan = _values_of(leaf.grad).isnan()
                # A sum of sparse gradients has further values, beside the NaNs.
                is_still_there = is_nan.any() if leaf.grad.is_sparse else is_nan.all()
                if is_still_there:
                    return leaf
        return None

    def checksum(self, leaves: Sequence[Any], modules: Iterable[Any]) -> int | None:
        """Returns the checksum for the vote on a block that has run to its end, or None if none is due."""
        self._blocks += 1
        if any(copies.version_of(gradient) != version for gradient, version in self._versions):
            self._accumulates = True
        if self._versions:
            self._blocks_with_pending += 1
        self._versions = []
        if not (self._accumulates or self._blocks <= _BLOCKS_WATCHED):
            return None
        gradients = [leaf.grad for leaf in _unreduced(leaves, modules)]
        return _checksum(gradients) if gradients else None

    def compare(self, step: int, checksums: Sequence[int | None]) -> None:
        """Takes note of the ranks' checksums in a step's vote."""
        if len(checksums) > 1:
            are_equal = None not in checksums and len(set(checksums)) == 1
            if are_equal:
                self._have_agreed = True
            elif len(set(checksums) - {None}) > 1:
                self._have_differed = True
        else:  # a rank that is alone can only go by what it has seen in company
            are_equal = self._have_agreed and not self._have_differed
        if are_equal:
            self.equal_at = step + 1

    def merge_claims(self, claims: Sequence[tuple[bool, int | None]]) -> None:
        """Sets `equal_at` as a view begins. A claim is whether a member holds the state, and its own `equal_at`."""
        # A founder's word counts only while nobody has got any further.
        steps = [step for holds, step in claims if holds] or [step for _, step in claims]
        self.equal_at = max((step for step in steps if step is not None), default=None)

    def commit(self) -> None:
        """Takes note that the present block has committed."""
        self._contributors = self.members


def _unreduced(leaves: Sequence[Any], modules: Iterable[Any]) -> list[Any]:
    """Returns the trained tensors whose gradients only the script reduces."""
    wrapper = kinds.data_parallel_classes()
    wrappers: list[Any] = [module for module in modules if isinstance(module, wrapper)]
    reduced = {id(parameter) for module in wrappers for parameter in module.parameters()}
    return [leaf for leaf in leaves if leaf.requires_grad and leaf.grad is not None and id(leaf) not in reduced]


def _values_of(gradient: Any) -> Any:
    """Returns the dense tensor that holds a gradient's numbers."""
    if not tensors.is_sparse(gradient):
        return gradient.detach()
    return gradient._values() if gradient.is_sparse else gradient.detach().values()


def _checksum(gradients: Sequence[Any]) -> int:
    """Returns the sum of the gradients' bits, which does not depend on the order of the state's keys."""
    torch = tensors.torch()
    sums = []
    for gradient in gradients:
        words = copies.words_of(_values_of(gradient.coalesce() if gradient.is_sparse else gradient))
        sums.append(words.sum(dtype=torch.promote_types(words.dtype, torch.int32)).to(gradients[0].device))
    return int(torch.stack(sums).sum())
