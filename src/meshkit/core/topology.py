"""Which ranks of a group share a host, and who talks to whom on a ring, in doubling steps and in the opening round."""

from __future__ import annotations

import enum
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from meshkit.protocol import neighbours


class Place(enum.Enum):
    """Where what arrives belongs, beside what a rank holds. Merged in this way, the parts are in the ring's order."""

    BEFORE = enum.auto()
    AFTER = enum.auto()
    INSTEAD = enum.auto()


BEFORE, AFTER, INSTEAD = Place


class Exchange(NamedTuple):
    """A step of the opening round: a rank sends all that it holds, or receives, or both."""

    target: int | None
    source: int | None
    place: Place = AFTER


class Topology:
    """As one rank sees it. `hosts` gives each rank's."""

    def __init__(self, rank: int, hosts: Sequence[Hashable]) -> None:
        self.rank, self.size, self.hosts = rank, len(hosts), hosts
        by_host: dict[Hashable, list[int]] = {}
        for other, host in enumerate(hosts):
            by_host.setdefault(host, []).append(other)
        # The ranks of each host. The first is its leader.
        self.teams, self.team = list(by_host.values()), by_host[hosts[rank]]
        self.host_count = len(by_host)
        # It enters each host once.
        self.ring = [other for team in self.teams for other in team]
        self._position = self.ring.index(rank)
        self.next, self.previous = self.behind(-1), self.behind(1)
        # At each step: whom to send to, whom to hear from, and for how many ranks.
        self.doubling_steps = [
            (ahead, (2 * rank - ahead) % self.size, min(1 << step, self.size - (1 << step)))
            for step, ahead in enumerate(neighbours(rank, self.size))
        ]

    def behind(self, steps: int) -> int:
        """The rank so many steps back along the ring."""
        return self.ring[(self._position - steps) % self.size]

    def local_ranks(self) -> list[int]:
        return self.team

    @functools.cached_property
    def opening(self) -> list[Exchange]:
        """Up a tree to the host's leader, recursive doubling among the leaders, and down again.

        Every rank thus merges the same parts in the same order, and a reduction has the same bits everywhere.
        """
        teams = self.teams if self.host_count > 1 else [[rank] for rank in self.ring]
        parent, children = binomial_tree(self.team if self.host_count > 1 else [self.rank], self.rank)
        across: list[Exchange] = []
        if parent is None:
            # Doubling takes a power of two, so the first few leaders each stand in for the next one too.
            leaders = [team[0] for team in teams]
            paired = _paired(len(leaders))
            if (index := leaders.index(self.rank)) < paired and index % 2:
                parent = leaders[index - 1]
            else:
                children += leaders[index + 1 : min(index + 2, paired)]
                across = _doubling(leaders[:paired:2] + leaders[paired:], self.rank)
        if parent is not None:
            across = [Exchange(parent, parent, INSTEAD)]
        return [*(Exchange(None, child) for child in children), *across, *(Exchange(c, None) for c in children[::-1])]

    @functools.cached_property
    def merge_order(self) -> tuple[tuple[int, int], ...]:
        """The order in which `opening` merges: in each pair, the second rank's part goes into the first's."""
        teams = self.teams if self.host_count > 1 else [[rank] for rank in self.ring]
        leaders = [team[0] for team in teams]
        paired = _paired(len(leaders))
        pairs = [pair for team in teams for pair in _neighbours_first(team)]
        pairs += zip(leaders[:paired:2], leaders[1:paired:2], strict=True)
        return (*pairs, *_neighbours_first(leaders[:paired:2] + leaders[paired:]))


def _paired(leaders: int) -> int:
    """Returns how many of the leaders pair up, so that a power of two is left."""
    return 2 * (leaders - (1 << leaders.bit_length() - 1))


def _doubling(ranks: list[int], rank: int) -> list[Exchange]:
    index = ranks.index(rank)
    distances = [1 << step for step in range(len(ranks).bit_length() - 1)]
    return [Exchange(ranks[index ^ far], ranks[index ^ far], BEFORE if index & far else AFTER) for far in distances]


def binomial_tree(ranks: Sequence[int], rank: int) -> tuple[int | None, list[int]]:
    """A rank's parent, and its children from the smallest subtree up. The first of the ranks is the root."""
    index = ranks.index(rank)
    span = index & -index or len(ranks)
    distances = [1 << step for step in range((span - 1).bit_length())]
    return ranks[index - span] if index else None, [ranks[index + far] for far in distances if index + far < len(ranks)]


def _neighbours_first(ranks: Sequence[int]) -> list[tuple[int, int]]:
    """Returns the pairs that merge along a binomial tree: those at distance 1, then 2, 4 and so on."""
    distances = [1 << step for step in range((len(ranks) - 1).bit_length())]
    return [(ranks[at], ranks[at + far]) for far in distances for at in range(0, len(ranks) - far, 2 * far)]
