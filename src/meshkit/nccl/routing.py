"""Decides whether a call runs on NCCL or falls back to the host.

These are pure functions, so all ranks reach the same answer from the same proposals.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from meshkit.text import name_ranks, printable, ranks_by

# Below this the host is about as fast, and logging a loss opens no second communicator beside DDP's.
SMALLEST_FOR_AUTO = 256 << 10


class Proposal(NamedTuple):
    """A rank's proposal to make a call on NCCL, which it sends in the opening round."""

    # A digest of the arguments, dtypes, shapes and ties. None for a verb whose ranks are free to pass unlike values.
    fingerprint: bytes | None
    gpu: int
    # Why NCCL cannot serve this rank, if it cannot.
    obstacle: str | None
    # Whether the rank has nccl=on.
    insists: bool
    # Whether its own value is large enough. Where values may differ it proposes anyway, since another's may be.
    wants: bool = True
    # What the verb itself must know of each rank.
    detail: Any = None


class Fallback(NamedTuple):
    """The decision to make a call through the host. A `reason` draws a warning, or an error if a rank insists."""

    reason: str | None = None
    ranks: Sequence[int] = ()


def wants_nccl(setting: str, nbytes: int) -> bool:
    """Returns whether the `nccl` setting asks for NCCL for a value of this size."""
    return setting == "on" or (setting == "auto" and nbytes >= SMALLEST_FOR_AUTO)


def fallback(proposals: Sequence[Proposal | None]) -> Fallback | None:
    """Returns why the call goes through the host, or None if it runs on NCCL. Some rank must have proposed that."""
    made = [proposal for proposal in proposals if proposal]
    absent = [rank for rank, proposal in enumerate(proposals) if proposal is None]
    if absent:
        if made[0].fingerprint is None:
            return Fallback()
        hint = "put the tensors on a GPU, with the same shapes and the same nccl setting, on every rank"
        return Fallback(f"only some ranks have CUDA tensors for NCCL, and not {name_ranks(absent)}: {hint}", absent)
    if len({proposal.fingerprint for proposal in made}) > 1:
        return Fallback()  # the host's algorithm says how they differ
    if not any(proposal.wants for proposal in made):
        return Fallback()
    obstacles = ranks_by((rank, proposal.obstacle) for rank, proposal in enumerate(made) if proposal.obstacle)
    if not obstacles:
        return None
    obstacle, ranks = next(iter(obstacles.items()))
    return Fallback(f"on {name_ranks(ranks)}, {printable(str(obstacle), 500)}", ranks)
