"""Carries out a rank's search for an embedded master. It runs on the stream's thread."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from meshkit import addresses
from meshkit.addresses import Address, Endpoint, Locator
from meshkit.client.failover import FailoverOrder, ProbeResult
from meshkit.client.master_stream import UnreachableError, sight
from meshkit.client.membership import Membership
from meshkit.settings import Settings
from meshkit.v1 import master_pb2 as pb


class Search:
    def __init__(
        self,
        settings: Settings,
        locate: Locator,
        first: Endpoint,
        membership: Membership,
        peers: Mapping[int, pb.PeerInfo],
    ) -> None:
        """`locate` gives the `first` master's address. On the rank that started that master, it does so again."""
        self._settings, self._locate, self._first, self._membership = settings, locate, first, membership
        self._own, in_order = peers[membership.rank], sorted(peers.items())
        hosts = {member: peer.host_id for member, peer in in_order}
        self.succession = FailoverOrder(membership.rank, hosts, membership.master_can_move)
        self._first_on = {peer.host_id: peer for _, peer in reversed(in_order)}
        self._found: Iterator[int] = iter(())
        self._answering: dict[int, Endpoint] = {}  # by epoch
        # For the stream that is being opened: its epoch, and whether an earlier one of the sweep has had its wait.
        self.epoch, self.peeks = 0, False

    def greeted(self, epoch: int) -> None:
        self.succession.epoch, self._found = epoch, iter(())

    def next_endpoint(self, disconnected_since: float, has_waited: bool) -> Endpoint:
        """`has_waited` says that the last master kept this rank, and was not merely some other job's."""
        epoch, self.peeks = next(self._found, None), self.peeks or has_waited
        if epoch is None:
            if self.succession.epoch == 0:
                self._locate(retry=True, formed=True)
            away = time.monotonic() - disconnected_since
            self._found, self.peeks = (
                self.succession.sweep(self._membership.living, away, self._look, self._start),
                False,
            )
            epoch = next(self._found, None)
        if epoch is None:
            raise UnreachableError(
                f"the master at {self._endpoint(self.succession.epoch).addresses[0]} does not answer"
            )
        self.epoch = epoch
        return self._answering.get(epoch) or self._endpoint(epoch)

    def _look(self, epochs: list[int]) -> Iterator[ProbeResult]:
        """At all addresses at once, since each silent one takes a second."""
        places = [self._endpoint(epoch) for epoch in epochs]
        targets = [dataclasses.replace(place, addresses=(one,)) for place in places for one in place.addresses]
        pool = ThreadPoolExecutor(len(targets), "meshkit-search")
        sightings = (pool.map if len(targets) > 1 else map)(lambda target: sight(target, self._settings), targets)
        pool.shutdown(wait=False)
        self._answering = {}
        for epoch, place in zip(epochs, places, strict=True):
            found = {address: next(sightings) for address in place.addresses}
            if answering := tuple(address for address, sighting in found.items() if sighting is ProbeResult.MASTER):
                self._answering[epoch] = dataclasses.replace(place, addresses=answering)
            yield min(found.values(), key=lambda sighting: sighting.value)

    def _start(self, epoch: int) -> bool:
        return self._first.start_here is not None and self._first.start_here()

    def _endpoint(self, epoch: int) -> Endpoint:
        host, port = self.succession.host_at(epoch), self._first.addresses[0].port
        if host is None:
            return self._first
        peer = self._first_on[host]
        if self._first.tls:  # a certificate is for the name
            names = [peer.host]
        elif host == self._own.host_id:
            names = [addresses.loopback_host()]
        else:
            names = [
                name for name in peer.addresses if not (name in self._own.addresses or addresses.is_loopback(name))
            ]
        return dataclasses.replace(self._first, addresses=tuple(Address(name, port) for name in names or [peer.host]))
