"""A torchrun agent's side of the master. `master/services/torchrun_rounds.py` has the other side."""

from __future__ import annotations

import secrets
import socket
from typing import Any

from meshkit import addresses
from meshkit.client.hello import user_name
from meshkit.client.master_stream import MasterConnection, MasterStream
from meshkit.client.reconnecting import ReconnectingClient
from meshkit.settings import Settings
from meshkit.v1 import master_pb2 as pb


class AgentClient(ReconnectingClient):
    """Sends the agent's whole `state` on every change and every new stream, and keeps the master's last answer."""

    def __init__(self, given: Settings, fields: dict[str, Any]) -> None:
        assert given.master is not None
        super().__init__(given, addresses.served_at(given.master, given.tls))
        self.state = pb.Agent(user=user_name(), node=secrets.randbits(64), **fields)
        self.round_status = pb.RoundStatus()
        self.master_host = given.master.host
        self._given_host = self.state.host
        self.start()

    @property
    def _is_established(self) -> bool:
        return self.state.HasField("round")

    def _opening(self, connection: MasterConnection) -> pb.FromRank:
        self.state.host = self._given_host or connection.own_host or socket.getfqdn()
        self.master_host = connection.dialled.host
        return pb.FromRank(agent=self.state)

    def _handle(self, stream: MasterStream, message: pb.ToRank) -> None:
        if message.HasField("greeting"):  # the state may have changed since the opening was made
            self.tell()
        elif message.HasField("round_status"):
            self.round_status = message.round_status
        self.changed.set()

    def tell(self) -> None:
        """Sends `state` to the master."""
        self.send(pb.FromRank(agent=self.state))

    def close(self) -> None:
        self.state.closed = True
        self.hang_up(pb.FromRank(agent=self.state))
