"""How the ranks find or start another embedded master when theirs has died.

The candidates are the first master's address, and then the job's hosts in the order of their first ranks, all with one
port. An epoch counts the master's moves: that of epoch e is at candidate e, counted round and round. So the ranks need
no word from each other to meet. Each host starts a master after giving those ahead of it 2 s. Should several masters
come up, the ranks wait at the first, and only one can get a majority (see `master/resuming.py`).
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from meshkit import addresses
from meshkit.addresses import Address, Endpoint, Locator
from meshkit.client.membership import Membership
from meshkit.client.reachability import ProbeResult, UnreachableError, probe_master
from meshkit.settings import Settings
from meshkit.v1 import master_pb2 as pb

# A host gives each live one ahead of it this long to start the master, and a rank each one ahead of it on its host.
_HOSTS_TURN = 2.0
_RANKS_TURN = 1.0
_MOST_CANDIDATES = 32


class FailoverOrder:
    """The order in which one rank tries the candidates, and when it is its turn to start a master. It does no I/O."""

    def __init__(self, own: int, hosts: Mapping[int, int], can_move: bool) -> None:
        """`hosts` gives each member's, in rank order. A master that cannot move is only restarted where it was."""
        self.epoch = 0
        self._own = own
        self._hosts = dict(hosts)
        self._candidates: list[int | None] = [None]
        if can_move:
            self._candidates += dict.fromkeys(hosts.values())

    def host_at(self, epoch: int) -> int | None:
        """Returns the host of an epoch's master, or None for the first master's address."""
        return self._candidates[epoch % len(self._candidates)]

    def sweep(
        self,
        living: Sequence[int],
        away: float,
        look: Callable[[list[int]], Iterable[ProbeResult]],
        start: Callable[[int], bool],
    ) -> Iterator[int]:
        """Tries each candidate once, and yields the epochs at which a master answers.

        `living` are the members not known to have left, and `away` the seconds that this rank has had no master. `look`
        probes some epochs, and `start` starts a master for one on this host.
        """
        own_host = self._hosts[self._own]
        may_move = len(self._candidates) > 1
        ahead_here = sum(self._hosts.get(other, own_host) == own_host for other in living if other < self._own)
        occupied = {None, self.host_at(self.epoch), *(self._hosts.get(member) for member in living)}
        epochs = [self.epoch + turn for turn in range(len(self._candidates))]
        epochs = [epoch for epoch in epochs if self.host_at(epoch) in occupied][:_MOST_CANDIDATES]
        turn_at = _RANKS_TURN * ahead_here
        for epoch, result in zip(epochs, look(epochs), strict=True):
            host = self.host_at(epoch)
            is_mine = host == own_host or not may_move
            is_own_turn = is_mine and result is ProbeResult.VACANT and away >= turn_at
            has_master = start(epoch) if is_own_turn else result is ProbeResult.MASTER
            if has_master:
                yield epoch
            if host is not None and result is not ProbeResult.SILENT:
                turn_at += _HOSTS_TURN


class MasterSearch:
    """Carries out a FailoverOrder with real sockets and processes. It runs on the stream's thread."""

    def __init__(
        self,
        settings: Settings,
        locate: Locator,
        first: Endpoint,
        membership: Membership,
        peers: Mapping[int, pb.PeerInfo],
    ) -> None:
        """`locate` gives the `first` master's address. On the rank that started that master, it does so again."""
        self._settings = settings
        self._locate = locate
        self._first = first
        self._membership = membership
        self._own = peers[membership.rank]
        in_order = sorted(peers.items())
        hosts = {member: peer.host_id for member, peer in in_order}
        self._order = FailoverOrder(membership.rank, hosts, membership.master_can_move)
        # By host, its first rank.
        self._first_on = {peer.host_id: peer for _, peer in reversed(in_order)}
        # The rest of the sweep that is under way.
        self._found: Iterator[int] = iter(())
        self._answering: dict[int, Endpoint] = {}  # by epoch
        # The epoch of the stream that is being opened.
        self.epoch = 0
        # The rank has waited for a majority at an earlier master of this sweep, so it only looks in on later ones.
        self.no_wait = False

    def greeted(self, epoch: int) -> None:
        self._order.epoch = epoch
        self._found = iter(())

    def next_endpoint(self, disconnected_since: float, has_waited: bool) -> Endpoint:
        """Returns where to dial next. `has_waited` says that the last master was this job's, and had no majority."""
        epoch = next(self._found, None)
        self.no_wait = self.no_wait or has_waited
        if epoch is None:
            if self._order.epoch == 0:
                self._locate(retry=True, formed=True)
            away = time.monotonic() - disconnected_since
            self._found = self._order.sweep(self._membership.living, away, self._probe, self._start)
            self.no_wait = False
            epoch = next(self._found, None)
        if epoch is None:
            raise UnreachableError(f"the master at {self._endpoint(self._order.epoch).addresses[0]} does not answer")
        self.epoch = epoch
        return self._answering.get(epoch) or self._endpoint(epoch)

    def _probe(self, epochs: list[int]) -> Iterator[ProbeResult]:
        """Yields a result for each epoch. All addresses are tried at once, since each silent one takes a second."""
        endpoints = [self._endpoint(epoch) for epoch in epochs]
        targets = [dataclasses.replace(each, addresses=(address,)) for each in endpoints for address in each.addresses]
        pool = ThreadPoolExecutor(len(targets), "meshkit-search")
        run_all = pool.map if len(targets) > 1 else map
        results = run_all(lambda target: probe_master(target, self._settings), targets)
        pool.shutdown(wait=False)
        self._answering = {}
        for epoch, endpoint in zip(epochs, endpoints, strict=True):
            found = {address: next(results) for address in endpoint.addresses}
            if answering := tuple(address for address, result in found.items() if result is ProbeResult.MASTER):
                self._answering[epoch] = dataclasses.replace(endpoint, addresses=answering)
            yield min(found.values(), key=lambda result: result.value)

    def _start(self, epoch: int) -> bool:
        return self._first.start_here is not None and self._first.start_here()

    def _endpoint(self, epoch: int) -> Endpoint:
        host = self._order.host_at(epoch)
        port = self._first.addresses[0].port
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
