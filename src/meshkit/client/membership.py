"""What a rank of a formed job knows of its members and its master. It does no I/O.

Membership is soft state: all that a restarted master must know is what its ranks remember here.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Mapping

from meshkit.client.effects import Effect, Gossip, Tell
from meshkit.core.view import View
from meshkit.errors import MeshError
from meshkit.protocol import MOST_SEQUENCES, WHOLE_JOB
from meshkit.text import describe_ending
from meshkit.v1 import master_pb2 as pb


class Membership:
    def __init__(self, effects: list[Effect], now: float) -> None:
        self.rank = -1
        # The control protocol of the master at hand; or since when there is none, and why.
        self.protocol = 1
        self.away_since: float | None = now
        self.trouble = ""
        # Set if the job has given this rank up.
        self.expelled: MeshError | None = None
        # Those that this rank has heard of, first causes first.
        self.departures: list[pb.Departure] = []
        self.next_views: dict[int, pb.NextView] = {}
        self._own_departures: collections.deque[pb.Departure] = collections.deque(maxlen=64)
        self._effects = effects

    def connected(self, protocol: int) -> None:
        self.protocol, self.away_since = protocol, None
        # Views go first: a master that heard only that this rank has closed the group could make another.
        self._effects += [Tell(pb.FromRank(next_view=view)) for view in self.next_views.values()]
        self._effects += [Tell(pb.FromRank(departure=known)) for known in [*self.departures, *self._own_departures]]

    def disconnected(self, trouble: str, now: float) -> None:
        self.trouble = trouble
        if self.away_since is None:
            self.away_since = now

    def on_next_view(self, view: pb.NextView) -> None:
        self.next_views.setdefault(view.group, view)

    def on_verdict(self, departure: pb.Departure) -> None:
        if departure not in self.departures:
            self.departures.append(departure)

    def on_gossip(self, departure: pb.Departure) -> None:
        if departure not in self.departures:
            known = any(d.group == departure.group and d.kind != pb.Departure.FINISHED for d in self.departures)
            self.departures.append(departure)
            self._effects.append(Tell(pb.FromRank(departure=departure)))
            if not known and departure.kind != pb.Departure.FINISHED:
                self._effects.append(Gossip(departure))

    def leave_group(self, departure: pb.Departure) -> None:
        self._own_departures.append(departure)
        if departure.kind == pb.Departure.FINISHED:  # its own failure there repeats the first cause
            self.departures = [heard for heard in self.departures if heard.group != departure.group]
        self._effects.append(Tell(pb.FromRank(departure=departure)))
        if self.away_since is not None and departure.kind != pb.Departure.FINISHED:
            self._effects.append(Gossip(departure))

    def threatens(self, view: View) -> bool:
        """Whether even a new wait in the group may be hopeless."""
        left = [departure.rank for departure in self.departures if departure.group in (WHOLE_JOB, view.id)]
        return bool(self.expelled or view.ranks_of(left))

    def with_closed_groups(self, tables: Iterable[Mapping[int, int]]) -> dict[int, int]:
        """Counts of calls by sequence. A slower rank may still be in the last call of a closed group."""
        counts: dict[int, int] = {}
        for table in [*tables, *(departure.completed for departure in reversed(self._own_departures))]:
            for sequence, number in table.items():
                counts[sequence] = max(number, counts.get(sequence, 0))
        return counts

    def goodbye(self, completed: Iterable[Mapping[int, int]], error: BaseException | None, how: str) -> pb.Departure:
        counts = dict(itertools.islice(self.with_closed_groups(completed).items(), MOST_SEQUENCES))
        goodbye = pb.Departure(rank=self.rank, group=WHOLE_JOB, blamed=[self.rank], completed=counts, cause=how)
        if error is not None:
            goodbye.kind, goodbye.cause = pb.Departure.FAILED, describe_ending(error)
        return goodbye

    def first_own_failure(self) -> list[pb.Departure]:
        return [departure for departure in self._own_departures if departure.kind != pb.Departure.FINISHED][:1]
