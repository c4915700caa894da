"""Reads what follows a call's tensors: torch's options object, or the short forms that its own groups accept too."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from meshkit.errors import ConfigError


class CallOptions:
    """A call's operation, root and timeout. A bad root is refused here, so that an async call raises at once."""

    def __init__(
        self, size: int, limit: float, opts: Any = None, op: Any = None, root: Any = None, timeout: Any = None
    ) -> None:
        """`size` is the group's size, and `limit` its timeout. The rest are the call's own arguments."""
        self.op = getattr(opts, "reduceOp", dist.ReduceOp.SUM)
        self.root = getattr(opts, "rootRank", 0)
        self.root_tensor = getattr(opts, "rootTensor", 0)
        self.blocking = not getattr(opts, "asyncOp", True)
        self.timeout = limit
        # The short forms list these in various orders, but each has a type of its own.
        for value in (getattr(opts, "timeout", opts), op, root, timeout):
            if isinstance(value, timedelta):
                self.timeout = value.total_seconds() if value > timedelta(0) else limit
            elif type(value) is int:
                self.root = value
            elif value is not None:
                self.op = value
        checked_rank(self.root, size)


def checked_rank(rank: int, size: int) -> int:
    if not 0 <= rank < size:
        raise ConfigError(f"there is no rank {rank} in this group of {size}")
    return rank
