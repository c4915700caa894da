"""What an algorithm knows of its group, and of the call in hand."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import msgpack

from meshkit.algorithms import tuning
from meshkit.errors import MeshError, PeerLostError
from meshkit.protocol import neighbours
from meshkit.settings import Settings
from meshkit.transport.channel import Lane
from meshkit.values.encode import Encoded, encode


class OutOfStepError(Exception):
    """Wraps an error after which the group cannot go on.

    A bare PayloadError or MismatchError promises that every rank has ended the call at the same point.
    """

    def __init__(self, error: MeshError, known_to_all: bool = False) -> None:
        self.error, self.known_to_all = error, known_to_all


def garbled(peer: int, what: str) -> OutOfStepError:
    message = f"rank {peer} broke the protocol: {what}. Do all ranks run the same meshkit?"
    return OutOfStepError(PeerLostError(message, [peer]))


class Team:
    # Absent in a group of one.
    lane: Lane

    def __init__(self, rank: int, size: int, settings: Settings, call_site: Callable[[], str]) -> None:
        self.rank, self.size, self.settings = rank, size, settings
        self.call_site = call_site
        # Number, verb and tag of the call in hand, and whether its opening round has begun.
        self.number, self.verb, self.tag = 0, "", ""
        self.opened = False
        # Hears of the others' offers, in a call in which this rank made none.
        self.on_offers: Callable[[Sequence[Any]], None] = lambda offers: None
        self.pack: Callable[[Any], bytes] = msgpack.Packer().pack
        # The opening round: at each step, whom to send to, whom to hear from, and how many entries.
        self.steps = [
            (ahead, (2 * rank - ahead) % size, min(1 << step, size - (1 << step)))
            for step, ahead in enumerate(neighbours(rank, size))
        ]
        self.arrange(range(size), shared_memory=False)

    def arrange(self, hosts: Sequence[Hashable], shared_memory: bool) -> None:
        """Orders the ring so that it enters each host once. `hosts` gives each rank's."""
        first_rank_on: dict[Hashable, int] = {}
        for rank, host in enumerate(hosts):
            first_rank_on.setdefault(host, rank)
        self.ring = sorted(range(self.size), key=lambda rank: first_rank_on[hosts[rank]])
        self.position = self.ring.index(self.rank)
        self.next = self.ring[(self.position + 1) % self.size]
        self.previous = self.ring[self.position - 1]
        self.tuning = tuning.choose(len(first_rank_on), shared_memory)
        self.inline_limit = self.tuning.inline_limit(self.size)

    @contextlib.contextmanager
    def own_business(self) -> Iterator[None]:
        """For what meshkit itself has to exchange, to which the user's limits do not apply."""
        settings, self.settings = self.settings, Settings()
        try:
            yield
        finally:
            self.settings = settings

    def encode(self, value: Any) -> Encoded:
        return encode(value, self.settings.max_payload_size, self.settings.allow_pickle)
