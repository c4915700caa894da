"""NCCL, or through the host? Pure functions, so that all ranks reach the same answer from the same offers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from meshkit.text import name_ranks, printable, ranks_by

# Below this the host is about as fast, and logging a loss opens no second communicator beside DDP's.
SMALLEST_FOR_AUTO = 256 << 10


class Proposal(NamedTuple):
    """A rank's entry in the opening round, when NCCL might make the call."""

    # A digest of the arguments, dtypes, shapes and ties. None for a verb whose ranks are free to pass unlike values.
    fingerprint: bytes | None
    gpu: int
    # Why NCCL cannot serve this rank, if it cannot.
    obstacle: str | None
    # The rank has nccl=on.
    insists: bool
    # Where values may differ, a rank with a small one offers too, since another's may be large.
    wants: bool = True
    # What the verb itself must know of each rank.
    detail: Any = None


class Fallback(NamedTuple):
    """The call goes through the host. With a reason, that deserves a warning, or an error if a rank insists."""

    reason: str | None = None
    ranks: Sequence[int] = ()


def wants_nccl(setting: str, nbytes: int) -> bool:
    return setting == "on" or (setting == "auto" and nbytes >= SMALLEST_FOR_AUTO)


def fallback(offers: Sequence[Proposal | None]) -> Fallback | None:
    """None means NCCL."""
    made = [offer for offer in offers if offer]
    if silent := [rank for rank, offer in enumerate(offers) if offer is None]:
        if made[0].fingerprint is None:
            return Fallback()
        cure = "put the tensors on a GPU, with the same shapes and the same nccl setting, on every rank"
        return Fallback(f"only some ranks have CUDA tensors for NCCL, and not {name_ranks(silent)}: {cure}", silent)
    if len({offer.fingerprint for offer in made}) > 1 or not any(offer.wants for offer in made):
        return Fallback()  # the host's algorithm says how they differ
    obstacles = ranks_by((rank, offer.obstacle) for rank, offer in enumerate(made) if offer.obstacle)
    for obstacle, ranks in obstacles.items():
        return Fallback(f"on {name_ranks(ranks)}, {printable(str(obstacle), 500)}", ranks)
    return None
