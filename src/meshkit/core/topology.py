"""Which ranks of a group share a host, and who talks to whom on a ring and in doubling steps."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from meshkit.protocol import neighbours


class Topology:
    """As one rank sees it. `hosts` gives each rank's."""

    def __init__(self, rank: int, hosts: Sequence[Hashable]) -> None:
        self.rank, self.size, self.hosts = rank, len(hosts), hosts
        first_rank_on: dict[Hashable, int] = {}
        for other, host in enumerate(hosts):
            first_rank_on.setdefault(host, other)
        self.host_count = len(first_rank_on)
        # It enters each host once.
        self.ring = sorted(range(self.size), key=lambda other: first_rank_on[hosts[other]])
        self._position = self.ring.index(rank)
        self.next, self.previous = self.behind(-1), self.behind(1)
        # The opening round: at each step, whom to send to, whom to hear from, and for how many ranks.
        self.doubling_steps = [
            (ahead, (2 * rank - ahead) % self.size, min(1 << step, self.size - (1 << step)))
            for step, ahead in enumerate(neighbours(rank, self.size))
        ]

    def behind(self, steps: int) -> int:
        """The rank so many steps back along the ring."""
        return self.ring[(self._position - steps) % self.size]

    def local_ranks(self) -> list[int]:
        return [other for other, host in enumerate(self.hosts) if host == self.hosts[self.rank]]
