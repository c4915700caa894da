"""All-gather: small values in the opening round, and the rest round the ring, each byte once over each link."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from meshkit.algorithms import streams
from meshkit.algorithms.executor import pump
from meshkit.collectives.opening import open_call
from meshkit.collectives.payloads import Incoming, Outgoing, is_bare
from meshkit.collectives.team import Team
from meshkit.values.memory import Array


def barrier(team: Team) -> None:
    open_call(team, "", None)


def all_gather(
    team: Team, value: Any, terms: str = "", place: Callable[[list[Incoming]], None] | None = None
) -> list[Any]:
    """`place` may choose where blocks arrive. That is each receiver's own affair, unseen by the others."""
    shipment = None if type(value) is float or is_bare(value) else Outgoing(team, value, team.inline_limit)
    envelopes = open_call(team, terms, shipment.envelope if shipment else value)
    if tuple not in map(type, envelopes):
        return envelopes
    shipment = shipment or Outgoing(team, value, team.inline_limit)
    parcels = share_headers(team, shipment, envelopes)
    if place and any(parcel.blobs is None for parcel in parcels):
        place(parcels)
    _share_blocks(team, shipment, parcels)
    return [parcel.open() for parcel in parcels]


def share_headers(team: Team, shipment: Outgoing, envelopes: Sequence[Any]) -> list[Incoming]:
    """Afterwards every rank can sketch every rank's value."""
    parcels = [
        Incoming.own(team, shipment) if rank == team.rank else Incoming(team, rank, envelope)
        for rank, envelope in enumerate(envelopes)
    ]
    if shipment.header or any(parcel.header for parcel in parcels):
        _round_the_ring(team, streams.outgoing(shipment.header, team.tuning), [p.header for p in parcels])
        for parcel in parcels:
            parcel.header_arrived()
    return parcels


def _share_blocks(team: Team, shipment: Outgoing, parcels: list[Incoming]) -> None:
    own = parcels[team.rank]
    if team.size == 1:
        own.copy_from(shipment)
        return
    copies = own.make_room_for_copy(shipment)
    rooms = [[] if parcel is own else parcel.make_room() for parcel in parcels]
    if copies or any(rooms):
        _round_the_ring(team, streams.outgoing(shipment.arrays, team.tuning, copies), rooms)


def _round_the_ring(team: Team, own: Iterator[memoryview], rooms: Sequence[Sequence[Array]]) -> None:
    if team.size > 1:
        senders = [team.ring[team.position - step] for step in range(1, team.size)]
        pieces = (streams.incoming(rooms[sender], team.tuning, sender != team.next) for sender in senders)
        pump(team.lane, team.next, own, team.previous, itertools.chain.from_iterable(pieces))
