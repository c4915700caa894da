"""Has a group's ranks agree whether a call runs on NCCL, and starts their communicator on first need."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from meshkit.algorithms.executor import protocol_error
from meshkit.collectives.allgather import share_metadata
from meshkit.collectives.opening import exchange_proposals
from meshkit.core.call import Call, Steps
from meshkit.core.driver import WaitReporter
from meshkit.errors import ConfigError
from meshkit.nccl import preflight, routing
from meshkit.nccl.binding import Library, NcclError, torchs_library
from meshkit.nccl.handle import BlockingNcclHandle, NcclHandle
from meshkit.nccl.launch_order import LaunchOrder
from meshkit.nccl.nccl_communicator import NcclCommunicator, explain
from meshkit.nccl.rank_info import own_info
from meshkit.nccl.routing import Fallback, Proposal
from meshkit.text import indented, warn
from meshkit.transport.channel import Channel
from meshkit.values import tensors


class Agreement:
    """One group's use of NCCL. Either all its ranks have a communicator, or none has."""

    def __init__(self, closing: Channel, reporter: WaitReporter) -> None:
        # The links for the closing rounds.
        self._closing = closing
        self._reporter = reporter
        self.communicator: NcclCommunicator | None = None
        self._order: LaunchOrder | None = None
        # The preflight's fatal findings, by the GPUs that the ranks had then.
        self._refusals: dict[tuple[int, ...], Fallback] = {}
        self._warned: set[str] = set()

    def close(self, wait: bool) -> None:
        self._leave_order()
        if self.communicator:
            self.communicator.close(wait)

    def _leave_order(self) -> None:
        order, self._order = self._order, None
        if order:
            order.leave()

    def reach(self, call: Call, own: Proposal) -> Steps[list[Any] | None]:
        """Opens a call with a proposal for NCCL. Returns each rank's `detail` if the call is to run there.

        Otherwise it returns None, and the call is to be opened again, and made through the host.
        """
        bodies = yield from exchange_proposals(call, own._replace(obstacle=self._obstacle(own)))
        proposals = _read_proposals(bodies)
        fallback = routing.fallback(proposals)
        if fallback is None and self.communicator is None:
            fallback = yield from self._connect(call, tuple(proposal.gpu for proposal in proposals if proposal))
        if fallback:
            self._fall_back(call, proposals, fallback)
            return None
        return [proposal.detail for proposal in proposals if proposal]

    def _obstacle(self, own: Proposal) -> str | None:
        """Returns why this rank cannot use NCCL for its proposal, or None if it can."""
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
        """Falls back to the host, for a rank that made no proposal in a call where others did."""
        proposals = _read_proposals(bodies)
        self._fall_back(call, proposals, routing.fallback(proposals) or Fallback())

    def _fall_back(self, call: Call, proposals: Sequence[Proposal | None], fallback: Fallback) -> None:
        """Prepares the call to be made through the host. Raises ConfigError if a rank forbids that."""
        if fallback.reason:
            if any(proposal and proposal.insists for proposal in proposals):
                call.complete()
                raise ConfigError(f"{call} cannot use NCCL, which nccl=on demands: {fallback.reason}", fallback.ranks)
            self._warn_once(call, fallback.reason, f"{call} goes through the host and not NCCL, which is slower: ")
        call.reopen()

    def _warn_once(self, call: Call, text: str, heading: str) -> None:
        if call.topology.rank == 0 and text not in self._warned:
            self._warned.add(text)
            warn(heading + text)

    def _connect(self, call: Call, gpus: tuple[int, ...]) -> Steps[Fallback | None]:
        """Runs the preflight, and makes the communicator. Returns a fallback if there is to be none for now."""
        if gpus in self._refusals:
            return self._refusals[gpus]
        library = torchs_library()
        gpu = gpus[call.topology.rank]
        if self._order is None or self._order.gpu != gpu:
            self._leave_order()
            self._order = LaunchOrder(gpu)
        order = self._order
        own = own_info(gpu, tensors.torch().cuda.get_device_properties(gpu), library.version())
        everyone = yield from share_metadata(call, (own, order.may_join()))
        found = preflight.findings([info for info, _ in everyone])
        fatal = [finding for finding in found if finding.fatal]
        if fatal:
            self._leave_order()
            reason = fatal[0].text + indented([finding.text for finding in fatal[1:]])
            self._refusals[gpus] = Fallback(reason, sorted({rank for finding in fatal for rank in finding.ranks}))
            return self._refusals[gpus]
        if not all(may_join for _, may_join in everyone):
            # Only this once: the group stays in the GPU's order, so the other group proposes early no more.
            return Fallback()
        for finding in found:
            self._warn_once(call, finding.text, "before starting NCCL: ")
        unique_id = yield from self._share_unique_id(call, library)
        handle_class = BlockingNcclHandle if preflight.must_block(own) else NcclHandle
        closing = dataclasses.replace(call.scope, channel=self._closing)
        self.communicator = NcclCommunicator(handle_class(library, gpu), order, unique_id, closing, self._reporter)
        return None

    def _share_unique_id(self, call: Call, library: Library) -> Steps[bytes]:
        """Returns a new unique id of rank 0's. Raises ConfigError on every rank if that cannot make one."""
        unique_id = failure = None
        if call.topology.rank == 0:
            try:
                unique_id = library.unique_id()
            except NcclError as error:
                failure = str(explain(error, 0))
        everyones = yield from share_metadata(call, (unique_id, failure))
        unique_id, failure = everyones[0]
        if failure:
            self._leave_order()
            call.complete()
            raise ConfigError(failure, [0])
        return bytes(unique_id)


def _read_proposals(bodies: Sequence[Any]) -> list[Proposal | None]:
    proposals: list[Proposal | None] = []
    for rank, body in enumerate(bodies):
        if body is not None and (not isinstance(body, tuple) or len(body) != len(Proposal._fields)):
            raise protocol_error(rank, "its proposal is malformed")
        proposals.append(None if body is None else Proposal(*body))
    return proposals
