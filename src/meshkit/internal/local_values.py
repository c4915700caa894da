"""The checks and reductions that adapters apply to values on one rank, by the rules that the verbs follow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from meshkit.values import aliasing, integers
from meshkit.values.blocks import as_block
from meshkit.values.ops import as_op


def sharing_memory(buffers: Sequence[Any]) -> set[int]:
    """Returns the indices of the buffers that share memory with another, but for the first of each such set."""
    return {tie.buffer for tie in aliasing.ties(buffers) if tie.buffer != tie.first}


def reduce_here(op: str, values: Sequence[Any]) -> Any:
    """Reduces values that are all at hand, as a verb would the ranks'."""
    return as_op(op)(values)


def check_scaling(buffer: Any, factor: float) -> None:
    """Raises if an array or tensor of integers cannot hold its multiple. Bools are let through."""
    block = as_block(buffer)
    if block and block.array.dtype.kind in "iu":
        integers.check_scaling(block.array, factor)
