"""The one table that chooses algorithms and sizes. docs/performance.md has the measurements behind it.

A choice may depend only on facts that all ranks of the group share.
"""

from __future__ import annotations

from typing import NamedTuple


class Tuning(NamedTuple):
    # A value up to this size travels in the opening round: O(log P) steps in place of a ring's O(P).
    inline: int
    # There every rank gets every value, so the sum of all of them is bounded too.
    inline_total: int
    # The most that one step of a ring moves before passing it on. A multiple of ALIGN.
    segment: int
    # The segments of each rank's chunk in a reduction, so that one travels while another is added.
    segments_in_flight: int
    # The most memory that a reduction stages at a time.
    window: int
    # Blocks under this size are packed together.
    fuse_below: int
    # Up to this size a window is reduced by halving and doubling. It saves steps, but unlike the ring
    # it sends across hosts from every rank.
    halve_up_to: int

    def prefers_halving(self, size: int, window: int) -> bool:
        return size > 3 and window <= self.halve_up_to  # up to three ranks, the ring takes no more steps

    def inline_limit(self, size: int) -> int:
        return min(self.inline, self.inline_total // size)


SHARED_MEMORY = Tuning(
    inline=64 << 10,
    inline_total=256 << 10,
    segment=512 << 10,
    segments_in_flight=1,
    window=16 << 20,
    fuse_below=64 << 10,
    halve_up_to=256 << 10,
)
NETWORK = SHARED_MEMORY._replace(segments_in_flight=2, halve_up_to=1 << 20)
# Socket buffers take up the cache, so windows are small. And with one host, halving crosses no network.
LOCAL_SOCKETS = SHARED_MEMORY._replace(window=1 << 20, halve_up_to=1 << 20)


def choose(hosts: int, shared_memory: bool) -> Tuning:
    return NETWORK if hosts > 1 else SHARED_MEMORY if shared_memory else LOCAL_SOCKETS
