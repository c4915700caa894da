"""Which ranks of a group share a host, and who talks to whom: on the ring, in doubling steps, in the opening round.

The first rank of each host is its *leader*, and speaks for it on the network.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from meshkit.protocol import neighbours


class MergeSide(enum.Enum):
    """Where the data that arrives goes, relative to what a rank holds. This keeps the parts in the ring's order."""

    BEFORE = enum.auto()
    AFTER = enum.auto()
    INSTEAD = enum.auto()


BEFORE, AFTER, INSTEAD = MergeSide


class Exchange(NamedTuple):
    """One step of the opening round, in which a rank sends all that it holds, or receives, or both."""

    target: int | None
    source: int | None
    side: MergeSide = AFTER


class Topology:
    """The layout of a group on its hosts, as one rank sees it. `hosts` gives each rank's host."""

    def __init__(self, rank: int, hosts: Sequence[Hashable]) -> None:
        self.rank = rank
        self.size = len(hosts)
        self.hosts = hosts
        by_host: dict[Hashable, list[int]] = {}
        for other, host in enumerate(hosts):
            by_host.setdefault(host, []).append(other)
        self.ranks_by_host = list(by_host.values())
        self.local_ranks = by_host[hosts[rank]]
        self.host_count = len(by_host)
        # The ring enters each host once.
        self.ring = [other for ranks in self.ranks_by_host for other in ranks]
        self._position = self.ring.index(rank)
        self.next = self.behind(-1)
        self.previous = self.behind(1)
        # For each step: the rank to send to, the rank to receive from, and how many ranks the message speaks for.
        self.doubling_steps = [
            (ahead, (2 * rank - ahead) % self.size, min(1 << step, self.size - (1 << step)))
            for step, ahead in enumerate(neighbours(rank, self.size))
        ]

    def behind(self, steps: int) -> int:
        """Returns the rank that is so many steps back along the ring."""
        return self.ring[(self._position - steps) % self.size]

    @functools.cached_property
    def opening(self) -> list[Exchange]:
        """This rank's steps in the opening round: up a tree to its leader, doubling among the leaders, and down again.

        Every rank thus merges the same parts in the same order, and a reduction has the same bits everywhere.
        """
        trees = self._trees()
        (own_tree,) = [tree for tree in trees if self.rank in tree]
        parent, children = binomial_tree(own_tree, self.rank)
        across: list[Exchange] = []
        if parent is None:
            # Recursive doubling takes a power of two, so the first few leaders each stand in for the next one too.
            leaders = [tree[0] for tree in trees]
            paired = _paired(len(leaders))
            index = leaders.index(self.rank)
            if index < paired and index % 2:
                parent = leaders[index - 1]
            else:
                if index < paired:
                    children.append(leaders[index + 1])
                across = _doubling(leaders[:paired:2] + leaders[paired:], self.rank)
        if parent is not None:
            across = [Exchange(parent, parent, INSTEAD)]
        up = [Exchange(None, child) for child in children]
        down = [Exchange(child, None) for child in reversed(children)]
        return up + across + down

    @functools.cached_property
    def merge_order(self) -> tuple[tuple[int, int], ...]:
        """The order in which `opening` merges. In each pair, the second rank's part goes into the first's."""
        trees = self._trees()
        leaders = [tree[0] for tree in trees]
        paired = _paired(len(leaders))
        pairs = [pair for tree in trees for pair in _neighbours_first(tree)]
        pairs += zip(leaders[:paired:2], leaders[1:paired:2], strict=True)
        return (*pairs, *_neighbours_first(leaders[:paired:2] + leaders[paired:]))

    def _trees(self) -> list[list[int]]:
        """Returns the ranks of each tree of the opening round. On one host, every rank is a leader."""
        return self.ranks_by_host if self.host_count > 1 else [[rank] for rank in self.ring]


def binomial_tree(ranks: Sequence[int], rank: int) -> tuple[int | None, list[int]]:
    """Returns a rank's parent, and its children from the smallest subtree up. The first of `ranks` is the root."""
    index = ranks.index(rank)
    span = index & -index if index else len(ranks)
    distances = [1 << step for step in range((span - 1).bit_length())]
    parent = ranks[index - span] if index else None
    return parent, [ranks[index + far] for far in distances if index + far < len(ranks)]


def _paired(leaders: int) -> int:
    """Returns how many of the leaders pair up, so that a power of two is left."""
    power_of_two = 1 << (leaders.bit_length() - 1)
    return 2 * (leaders - power_of_two)


def _doubling(ranks: list[int], rank: int) -> list[Exchange]:
    """Returns one rank's steps of recursive doubling among a power of two of ranks."""
    index = ranks.index(rank)
    distances = [1 << step for step in range(len(ranks).bit_length() - 1)]
    return [Exchange(ranks[index ^ far], ranks[index ^ far], BEFORE if index & far else AFTER) for far in distances]


def _neighbours_first(ranks: Sequence[int]) -> list[tuple[int, int]]:
    """Returns the pairs that merge along a binomial tree: those at distance 1, then 2, 4 and so on."""
    distances = [1 << step for step in range((len(ranks) - 1).bit_length())]
    return [(ranks[at], ranks[at + far]) for far in distances for at in range(0, len(ranks) - far, 2 * far)]
