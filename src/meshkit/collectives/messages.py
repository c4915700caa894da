"""`send` and `recv`: messages matched by source and tag, in order, on links apart from the collectives'."""

from __future__ import annotations

import collections
from typing import Any

from meshkit.collectives import rooted
from meshkit.collectives.opening import error_from, report_of
from meshkit.collectives.payloads import Incoming, Outgoing, copy_of
from meshkit.collectives.team import Team, garbled
from meshkit.errors import ConfigError, MeshError, PayloadError
from meshkit.text import describe_call, describe_exception
from meshkit.transport.channel import Lane


class Mailbox:
    # Absent in a group of one.
    lane: Lane

    def __init__(self, team: Team) -> None:
        self._team = team
        # Messages that arrived ahead of their `recv`, each with its sender's failure if it is no value.
        self._early: dict[tuple[int, str], collections.deque[tuple[Incoming, Any]]] = {}

    def send(self, target: int, tag: str, value: Any) -> None:
        team, failure = self._team, None
        try:
            shipment = Outgoing(team, value, team.tuning.inline)
        except Exception as error:  # the receiver is told, so that it does not wait
            failure, shipment = error, Outgoing(team, None, 0)
        report = report_of(failure) if failure else None
        if target != team.rank:
            rooted.send(team, self.lane, target, (tag, report), shipment)
        elif failure is None:
            self._keep(tag, copy_of(team, shipment), None)
        if failure:
            reason = failure if isinstance(failure, MeshError) else describe_exception(failure)
            raise PayloadError(f"{describe_call('send', tag)} failed: {reason}", [team.rank]) from None

    def holds(self, source: int, tag: str) -> bool:
        return (source, tag) in self._early

    def fetch(self, source: int) -> None:
        """Takes the next message from `source` off its link, whatever its tag."""
        if source == self._team.rank:
            raise ConfigError("this rank has sent itself no such message, so recv would wait for ever")
        label, parcel = rooted.receive(self._team, self.lane, source)
        if type(label) is not tuple or len(label) != 2 or type(label[0]) is not str:
            raise garbled(source, "its message has no tag")
        self._keep(label[0], parcel, label[1])

    def take(self, source: int, tag: str) -> Any:
        waiting = self._early[source, tag]
        parcel, report = waiting.popleft()
        if not waiting:
            del self._early[source, tag]
        if report is not None:
            raise error_from(report, [source], describe_call("send", tag))
        return parcel.open()

    def _keep(self, tag: str, parcel: Incoming, report: Any) -> None:
        self._early.setdefault((parcel.sender, tag), collections.deque()).append((parcel, report))
