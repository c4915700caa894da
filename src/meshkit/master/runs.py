"""torchrun's rendezvous: groups the agents of a run into rounds. Like the rest, it is soft state without I/O.

An agent is *running* in its round, or *waiting* for the next. A round forms once nobody runs, so the running
ones are first told that the membership has changed. A run ends with its last agent, and its id is free again.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from meshkit.master.effects import Effect, Note, Send
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb

# An agent does nothing else, so one that lives is back well within this time after a reset or a restart.
_RECONNECT_GRACE = 3.0


@dataclasses.dataclass
class _Node:
    agent: pb.Agent
    connection: int | None
    arrived_at: float
    connected_at: float
    dropped_at: float = math.inf
    # Its round as the master knows it, which may be news to the agent.
    round: pb.Round | None = None
    waiting: bool = True
    closed: bool = False
    told: pb.Roll | None = None


class Run:
    def __init__(
        self, first: pb.Agent, now: float, effects: list[Effect], random_bytes: Callable[[int], bytes]
    ) -> None:
        self.name, self.nodes = first.run, dict[int, _Node]()
        self._least, self._most, self._last_call = first.min_nodes, first.max_nodes, first.last_call
        self._effects, self._random_bytes = effects, random_bytes
        # If this run began under an earlier master, its other agents are about to register again.
        self._complete_at = now + _RECONNECT_GRACE if first.HasField("round") else now
        self._quorum_at: float | None = None
        self._lost = 0

    def report(self, connection: int, agent: pb.Agent, now: float) -> None:
        """Raises ValueError for an agent that cannot be part of this run."""
        if (agent.min_nodes, agent.max_nodes) != (self._least, self._most):
            raise ValueError(
                f"the run '{printable(self.name)}' has --nnodes={self._least}:{self._most}, and this agent "
                f"{agent.min_nodes}:{agent.max_nodes}. Give each job its own --rdzv-id, and all its nodes one --nnodes"
            )
        node = self.nodes.setdefault(agent.node, _Node(agent, connection, now, now))
        if node.connection != connection:
            node.connection, node.connected_at, node.dropped_at, node.told = connection, now, math.inf, None
        node.agent = agent
        if node.round is None or node.round.id == agent.round.id:  # or else it has yet to hear of its round
            node.round, node.waiting = agent.round if agent.HasField("round") else None, agent.waiting
        if agent.closed:
            del self.nodes[agent.node]
            if node.round and not node.closed:  # whoever comes after this is another job
                for other in self.nodes.values():
                    other.closed = True

    def dropped(self, connection: int, now: float) -> None:
        for node in self.nodes.values():
            if node.connection == connection:
                node.connection, node.dropped_at = None, now

    def tick(self, now: float) -> None:
        self._forget_the_lost(now)
        current = [node for node in self.nodes.values() if not node.closed]
        waiting = [node for node in current if node.waiting and node.connection is not None]
        running = [node for node in current if not node.waiting]
        if running or len(waiting) < self._least or now < self._complete_at:
            self._quorum_at = None
        else:
            self._quorum_at = now if self._quorum_at is None else self._quorum_at
            # When only old members are next_view, there is nobody to wait for.
            if len(waiting) >= self._most or all(n.round for n in waiting) or now >= self._quorum_at + self._last_call:
                running, waiting = self._form(waiting)
        changes, reason = self._changes(running, waiting, now), self._reason(running, waiting)
        for node in self.nodes.values():
            roll = pb.Roll(round=node.round, closed=node.closed)
            if not node.closed:
                roll.changes, roll.reason = changes, reason if node.waiting else ""
            if node.connection is not None and roll != node.told:
                node.told = roll
                self._effects.append(Send(node.connection, pb.ToRank(roll=roll)))

    def _forget_the_lost(self, now: float) -> None:
        connected_since = min((n.connected_at for n in self.nodes.values() if n.connection is not None), default=None)
        for key, node in list(self.nodes.items()):
            # If all were away, the fault was the master's, and the time counts from the first one's return.
            if now > max(node.dropped_at, connected_since or 0) + _RECONNECT_GRACE:
                del self.nodes[key]
                self._lost += connected_since is not None and node.round is not None and not node.closed

    def _changes(self, running: list[_Node], waiting: list[_Node], now: float) -> int:
        """Healthy workers are restarted only for a round that can form."""
        if now < self._complete_at or len(running) + len(waiting) < self._least:
            return 0
        returned = sum(node.round is not None for node in waiting)
        # A member that this master has never seen may just be cut off from it, so its place counts as taken.
        places = max((node.round.size for node in running if node.round), default=0)
        return returned + self._lost + max(0, min(len(waiting) - returned, self._most - places))

    def _reason(self, running: list[_Node], waiting: list[_Node]) -> str:
        if running:
            return f"{len(running)} nodes of the run '{printable(self.name, 200)}' are at work, and this one is a spare"
        return f"{len(waiting)} nodes have joined the run '{printable(self.name, 200)}', which needs {self._least}"

    def _form(self, waiting: list[_Node]) -> tuple[list[_Node], list[_Node]]:
        """Returns the round's nodes, and the spares. Old members come first, and keep their order."""
        waiting.sort(key=lambda node: (node.round is None, node.round.rank if node.round else 0, node.arrived_at))
        chosen, spares = waiting[: self._most], waiting[self._most :]
        key, first = int.from_bytes(self._random_bytes(8), "little"), chosen[0].agent
        for rank, node in enumerate(chosen):
            node.round = pb.Round(id=key, rank=rank, size=len(chosen), host=first.host, port=first.port)
            node.waiting = False
        for node in spares:
            node.round = None
        self._lost, self._quorum_at = 0, None
        self._effects.append(Note("round_formed", self.name, f"a torchrun round formed, with {len(chosen)} nodes"))
        return chosen, spares
