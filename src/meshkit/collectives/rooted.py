"""Broadcast, gather, scatter and all-to-all, of any values. No large value goes where it is not wanted."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from msgpack import unpackb

from meshkit.algorithms.executor import Piece, exchange, pump
from meshkit.collectives.opening import ENTRY_OVERHEAD, open_call
from meshkit.collectives.payloads import Incoming, Outgoing, copy_of
from meshkit.collectives.reducing import check_rank
from meshkit.collectives.team import Team, garbled
from meshkit.errors import PayloadError
from meshkit.transport.channel import Lane


def along_the_ring(team: Team, root: int, outgoing: Iterable[memoryview], incoming: Iterable[Piece]) -> None:
    """A pipeline from the root: each rank but the last sends the value once."""
    if team.rank != root:
        pump(team.lane, None if team.next == root else team.next, (), team.previous, incoming)
    elif team.size > 1:
        pump(team.lane, team.next, outgoing, None, ())


def broadcast(team: Team, value: Any, root: int) -> Any:
    root = check_rank(team, "root", root)
    shipment = Outgoing(team, value if team.rank == root else None, team.tuning.inline)
    envelope = open_call(team, f"root={root}", shipment.envelope)[root]
    parcel = Incoming.own(team, shipment) if team.rank == root else Incoming(team, root, envelope)
    if parcel.blobs is None:
        along_the_ring(team, root, shipment.pieces(), parcel.pieces(pass_on=team.next != root))
    if team.rank == root:
        parcel.copy_from(shipment)
    elif parcel.blobs is not None:
        parcel.make_room()
    return parcel.open()


def gather(team: Team, value: Any, root: int) -> list[Any] | None:
    root = check_rank(team, "root", root)
    shipment = Outgoing(team, value, team.inline_limit)
    envelopes = open_call(team, f"root={root}", shipment.envelope)
    if team.rank != root:
        _move_rest(team, team.lane, root, shipment, None)
        return None
    parcels = [copy_of(team, shipment) if r == root else Incoming(team, r, envelopes[r]) for r in range(team.size)]
    for parcel in parcels:
        if parcel.sender != root:
            _move_rest(team, team.lane, root, None, parcel)
    return [parcel.open() for parcel in parcels]


def scatter(team: Team, values: Any, root: int) -> Any:
    root = check_rank(team, "root", root)
    shipments = _one_for_each(team, values) if team.rank == root else []
    open_call(team, f"root={root}", None)
    if team.rank != root:
        return receive(team, team.lane, root)[1].open()
    for rank, shipment in enumerate(shipments):
        if rank != root:
            send(team, team.lane, rank, None, shipment)
    return copy_of(team, shipments[root]).open()


def all_to_all(team: Team, values: Any) -> list[Any]:
    """At step s each rank sends to the rank s above it, so that no rank is sent to by two at once."""
    shipments = _one_for_each(team, values)
    open_call(team, "", None)
    parcels = {team.rank: copy_of(team, shipments[team.rank])}
    for step in range(1, team.size):
        target, source = (team.rank + step) % team.size, (team.rank - step) % team.size
        frame = exchange(team.lane, target, team.pack((None, shipments[target].envelope)), source, _limit(team))
        _, parcels[source] = _unwrap(team, source, frame)
        _move_rest(team, team.lane, target, shipments[target], parcels[source])
    return [parcels[rank].open() for rank in range(team.size)]


def _one_for_each(team: Team, values: Any) -> list[Outgoing]:
    has_rows = isinstance(values, Sequence) or len(getattr(values, "shape", ())) > 0
    count = len(values) if has_rows and not isinstance(values, (str, bytes)) else None
    if count != team.size:
        found = f"a {type(values).__name__}" if count is None else f"{count} values"
        raise PayloadError(f"{team.verb} takes a list of {team.size} values, one for each rank, and got {found}")
    return [Outgoing(team, value, team.tuning.inline) for value in values]


# ---- One value from one rank to another: a frame with a label and the envelope, then the rest ----


def send(team: Team, lane: Lane, target: int, label: Any, shipment: Outgoing) -> None:
    exchange(lane, target, team.pack((label, shipment.envelope)), None, 0)
    _move_rest(team, lane, target, shipment, None)


def receive(team: Team, lane: Lane, source: int) -> tuple[Any, Incoming]:
    label, parcel = _unwrap(team, source, exchange(lane, None, b"", source, _limit(team)))
    _move_rest(team, lane, source, None, parcel)
    return label, parcel


def _limit(team: Team) -> int:
    return team.tuning.inline + ENTRY_OVERHEAD


def _unwrap(team: Team, source: int, frame: bytes) -> tuple[Any, Incoming]:
    try:
        label, envelope = unpackb(frame, use_list=False)
    except (ValueError, TypeError):
        raise garbled(source, "its frame is malformed") from None
    return label, Incoming(team, source, envelope)


def _move_rest(team: Team, lane: Lane, target: int, shipment: Outgoing | None, parcel: Incoming | None) -> None:
    """Sends and receives what did not fit the envelopes."""
    sends = shipment is not None and bool(shipment.header or shipment.arrays)
    if sends or parcel:
        outgoing = shipment.pieces() if shipment else ()
        incoming = parcel.pieces(pass_on=False) if parcel else ()
        pump(lane, target if sends else None, outgoing, parcel.sender if parcel else None, incoming)
