"""How a group's ranks agree to make a call on NCCL, and on first need, to start a communicator."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from meshkit.algorithms.executor import garbled
from meshkit.collectives.allgather import share_metadata
from meshkit.collectives.opening import exchange_proposals
from meshkit.core.call import Call, Steps
from meshkit.errors import ConfigError
from meshkit.nccl import preflight, routing
from meshkit.nccl.binding import NcclError, torchs_library
from meshkit.nccl.handle import BlockingNcclHandle, NcclHandle
from meshkit.nccl.launch_order import LaunchOrder
from meshkit.nccl.nccl_communicator import NcclCommunicator, explain
from meshkit.nccl.rank_info import own_info
from meshkit.nccl.routing import Fallback, Proposal
from meshkit.text import indented, warn
from meshkit.transport.channel import Channel
from meshkit.values import tensors


class Agreement:
    """One for each group. Either all its ranks have a communicator, or none has."""

    def __init__(self, closing: Channel) -> None:
        self._closing = closing
        self.communicator: NcclCommunicator | None = None
        self._place: LaunchOrder | None = None
        # What the preflight found, for the ranks' GPUs as they then were.
        self._refusals: dict[tuple[int, ...], Fallback] = {}
        self._warned: set[str] = set()

    def close(self, wait: bool) -> None:
        self._leave_place()
        if self.communicator:
            self.communicator.close(wait)

    def _leave_place(self) -> None:
        if place := self._place:
            self._place = None
            place.leave()

    def reach(self, call: Call, own: Proposal) -> Steps[list[Any] | None]:
        """Returns each rank's detail. After None, the call is to be opened again, and made through the host."""
        offers = _read_offers((yield from exchange_proposals(call, own._replace(obstacle=self._obstacle(own)))))
        fallback = routing.fallback(offers)
        if not (fallback or self.communicator):
            fallback = yield from self._connect(call, tuple(offer.gpu for offer in offers if offer))
        if fallback:
            self._divert(call, offers, fallback)
            return None
        return [offer.detail for offer in offers if offer]

    def _obstacle(self, own: Proposal) -> str | None:
        if own.obstacle:
            return own.obstacle
        if self.communicator and self.communicator.gpu != own.gpu:
            return f"this group uses GPU {self.communicator.gpu}, not GPU {own.gpu}: make a new_group() for each GPU"
        try:
            torchs_library()
        except NcclError as error:
            return str(error)
        return None

    def on_others_proposals(self, call: Call, bodies: Sequence[Any]) -> None:
        """For a rank that made no offer, in a call where others did."""
        offers = _read_offers(bodies)
        self._divert(call, offers, routing.fallback(offers) or Fallback())

    def _divert(self, call: Call, offers: Sequence[Proposal | None], fallback: Fallback) -> None:
        if fallback.reason:
            if any(offer and offer.insists for offer in offers):
                call.complete()
                raise ConfigError(f"{call} cannot use NCCL, which nccl=on demands: {fallback.reason}", fallback.ranks)
            self._warn_once(call, fallback.reason, f"{call} goes through the host and not NCCL, which is slower: ")
        call.reopen()

    def _warn_once(self, call: Call, text: str, heading: str) -> None:
        if call.topology.rank == 0 and text not in self._warned:
            self._warned.add(text)
            warn(heading + text)

    def _connect(self, call: Call, gpus: tuple[int, ...]) -> Steps[Fallback | None]:
        if gpus in self._refusals:
            return self._refusals[gpus]
        library, gpu = torchs_library(), gpus[call.topology.rank]
        if self._place is None or self._place.gpu != gpu:
            self._leave_place()
            self._place = LaunchOrder(gpu)
        place, own = self._place, own_info(gpu, tensors.torch().cuda.get_device_properties(gpu), library.version())
        everyone = yield from share_metadata(call, (own, place.may_join()))
        found = preflight.findings([facts for facts, _ in everyone])
        if fatal := [finding for finding in found if finding.fatal]:
            self._leave_place()
            reason = fatal[0].text + indented([finding.text for finding in fatal[1:]])
            self._refusals[gpus] = Fallback(reason, sorted({rank for finding in fatal for rank in finding.ranks}))
            return self._refusals[gpus]
        if not all(may_join for _, may_join in everyone):
            return Fallback()  # this once: the place is kept, so the other group proposes early no more
        for finding in found:
            self._warn_once(call, finding.text, "before starting NCCL: ")
        unique_id = failure = None
        try:
            unique_id = library.unique_id() if call.topology.rank == 0 else None
        except NcclError as error:
            failure = str(explain(error, 0))
        unique_id, failure = (yield from share_metadata(call, (unique_id, failure)))[0]
        if failure:
            self._leave_place()
            call.complete()
            raise ConfigError(failure, [0])
        handle = (BlockingNcclHandle if preflight.must_block(own) else NcclHandle)(library, gpu)
        closing = dataclasses.replace(call.scope, channel=self._closing)
        self.communicator = NcclCommunicator(handle, place, unique_id, closing)
        return None


def _read_offers(bodies: Sequence[Any]) -> list[Proposal | None]:
    offers: list[Proposal | None] = []
    for rank, body in enumerate(bodies):
        if body is not None and (not isinstance(body, tuple) or len(body) != len(Proposal._fields)):
            raise garbled(rank, "its offer is malformed")
        offers.append(None if body is None else Proposal(*body))
    return offers
