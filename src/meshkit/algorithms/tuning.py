"""The one table that chooses algorithms and sizes. docs/performance.md has the measurements behind it.

A choice may depend only on what all ranks of the group know alike.
"""

from __future__ import annotations

from typing import NamedTuple

from meshkit.core.topology import Topology

# Up to this many ranks, each may have a link to every other.
_MOST_DIRECT = 32
# The rate, in bytes a second, of all the copies together that data in a frame goes through.
_COPYING = 1e9


class Tuning(NamedTuple):
    """The sizes, in bytes, for one kind of group, and the choices that follow from them."""

    # A value up to this size travels in the opening round: O(log P) steps in place of a ring's O(P).
    inline: int
    # Where every rank gets every value, the sum of all of them is bounded too.
    inline_total: int
    # Up to this sum, a reduction's round in frames gathers the values. Above it, it carries partial sums.
    merge_above: int
    # So many ranks of one host share slots, which takes a socket for each pair of them.
    most_sharing_slots: int
    # The most that a rank reads from shared slots, or from a frame, in one call. No more than twice a slot.
    slots_total: int
    # The most that one step of a ring moves before passing it on. A multiple of ALIGN.
    segment: int
    # The segments of each rank's chunk in a reduction, so that one travels while another is added.
    segments_in_flight: int
    # The most that a reduction cuts into chunks at a time. The bits of a sum depend on it.
    window: int
    # The most that the windows which travel together may have. It keeps a long link, or many flows, full. It also
    # bounds the memory for staging.
    batch: int
    # Blocks under this size are packed together.
    fuse_below: int
    # Up to this size a window is reduced within each host, and among them by halving and doubling. That saves
    # steps, but leaves a host's work to one of its ranks.
    halve_up_to: int

    def broadcast_limit(self, round_trip: float) -> int:
        """Returns the most that a broadcast sends in the opening round, which saves a trip and costs some copies."""
        return max(self.inline, int(min(_COPYING * round_trip, self.slots_total)))

    def prefers_halving(self, size: int, window: int) -> bool:
        """Returns whether a window of so many bytes is reduced by halving and doubling, and not on the ring."""
        return size > 3 and window <= self.halve_up_to  # up to three ranks, the ring takes no more steps

    def prefers_tree(self, topology: Topology, nbytes: float) -> bool:
        """Returns whether a broadcast or a reduction to a root takes a tree, and not a pipeline along the ring.

        A tree's root sends all of the data log P times. A pipeline takes the time of a segment at each hop.
        """
        hops = (topology.host_count if topology.host_count > 1 else topology.size) - 1
        is_small = nbytes <= self.segment
        return topology.size > 3 and (is_small or nbytes * (hops.bit_length() - 1) < self.segment * (hops - 1))

    def sends_narrow_parts(self, topology: Topology) -> bool:
        """Returns whether 16-bit floats go straight to the rank that sums them.

        Otherwise their sums take the ring, in 32 bits. Going straight takes a link to every rank, and each rank of a
        host then sends its share across the network.
        """
        return topology.size <= _MOST_DIRECT and (topology.host_count == 1 or topology.size <= 2 * topology.host_count)

    def all_to_all_at_once(self, size: int) -> bool:
        """Returns whether a rank exchanges with all its peers together. In a large group that would swamp the links."""
        return size <= _MOST_DIRECT

    def inline_limit(self, size: int) -> int:
        """Returns the most that each rank may put into the opening round when all do."""
        return min(self.inline, self.inline_total // size)


SHARED_MEMORY = Tuning(
    inline=64 << 10,
    inline_total=256 << 10,
    merge_above=2 << 10,
    most_sharing_slots=16,
    slots_total=2 << 20,
    segment=512 << 10,
    segments_in_flight=1,
    window=16 << 20,
    batch=0,
    fuse_below=64 << 10,
    halve_up_to=256 << 10,
)
NETWORK = SHARED_MEMORY._replace(segments_in_flight=2, batch=64 << 20, halve_up_to=1 << 20)
# Socket buffers take up the cache, so windows are small. And with one host, halving crosses no network.
LOCAL_SOCKETS = SHARED_MEMORY._replace(window=1 << 20, halve_up_to=1 << 20)


def choose(hosts: int, shared_memory: bool) -> Tuning:
    """Returns the table for a group."""
    if hosts > 1:
        return NETWORK
    return SHARED_MEMORY if shared_memory else LOCAL_SOCKETS
