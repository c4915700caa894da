"""Where a rank looks for an embedded master that has gone, and when it starts the next one itself. It does no I/O.

The places are the first master's address, and then the job's hosts in the order of their first ranks, all with one
port. The master of epoch e is at place e, counted round and round. So ranks need no word from each other to meet.
Should several masters come up, the ranks wait at the first, and only one can get a majority.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

# A host gives each live one ahead of it this long to start the master, and a rank each one ahead of it on its host.
_HOSTS_TURN, _RANKS_TURN = 2.0, 1.0
_MOST_PLACES = 32


class ProbeResult(enum.Enum):
    """The most telling comes first."""

    MASTER = enum.auto()
    # The host lives, and nothing listens on the port.
    VACANT = enum.auto()
    SILENT = enum.auto()


class FailoverOrder:
    def __init__(self, own: int, hosts: Mapping[int, int], can_move: bool) -> None:
        """`hosts` gives each member's, in rank order. Unless it `can_move`, a master is only started again in place."""
        self.epoch = 0
        self._own, self._hosts = own, dict(hosts)
        self._places: list[int | None] = [None, *(dict.fromkeys(hosts.values()) if can_move else ())]

    def host_at(self, epoch: int) -> int | None:
        """None for the first master's address."""
        return self._places[epoch % len(self._places)]

    def sweep(
        self,
        living: Sequence[int],
        away: float,
        look: Callable[[list[int]], Iterable[ProbeResult]],
        start: Callable[[int], bool],
    ) -> Iterator[int]:
        """The epochs at which a master answers, in order. `look` and `start` take epochs too.

        `living` are the members not known to have left, and `away` the seconds that this rank has had no master.
        """
        own_host, may_move = self._hosts[self._own], len(self._places) > 1
        ahead_here = sum(self._hosts.get(other, own_host) == own_host for other in living if other < self._own)
        occupied = {None, self.host_at(self.epoch), *(self._hosts.get(member) for member in living)}
        epochs = [self.epoch + turn for turn in range(len(self._places))]
        epochs = [epoch for epoch in epochs if self.host_at(epoch) in occupied][:_MOST_PLACES]
        turn_at = _RANKS_TURN * ahead_here
        for epoch, sighting in zip(epochs, look(epochs), strict=True):
            host = self.host_at(epoch)
            is_mine = host == own_host or not may_move
            if sighting is ProbeResult.MASTER or (
                is_mine and sighting is ProbeResult.VACANT and away >= turn_at and start(epoch)
            ):
                yield epoch
            if host is not None and sighting is not ProbeResult.SILENT:
                turn_at += _HOSTS_TURN
