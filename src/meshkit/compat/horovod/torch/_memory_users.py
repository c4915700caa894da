"""Counts the tensors that use some memory, so that a bucket can be filled again without harm.

A script may keep a gradient from an earlier step, and that is a view of its bucket. torch has no public call that tells
of such a view, and a new bucket for each step would cost its page faults each time. So this file uses a private call,
and `check_counting` proves that it works before anything relies on it.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from meshkit.compat.horovod.common.exceptions import UnsupportedError


@functools.cache
def check_counting() -> None:
    """Raises UnsupportedError unless the count follows a trial view as it is made and dropped."""
    whole = torch.empty(2, device="cpu")
    try:
        alone = count_users(whole)
        view = whole.detach()
        is_right = count_users(whole) > alone
        del view
        is_right = is_right and count_users(whole) == alone
    except (AttributeError, TypeError):
        is_right = False
    if not is_right:
        raise UnsupportedError(
            f"with torch {torch.__version__}, meshkit cannot tell whether the script still uses an earlier gradient, "
            "and might overwrite it. Upgrade meshkit, or use an earlier torch"
        )


def count_users(tensor: Tensor) -> int:
    """Returns a count that grows with each tensor that views the same memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
