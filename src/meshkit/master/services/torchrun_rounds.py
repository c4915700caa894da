"""torchrun's rendezvous: groups the agents of a run into rounds. Like the rest, it is soft state without I/O.

An agent is *running* in its round, or *waiting* for the next. A round forms once nobody runs, so the running
ones are first told that the membership has changed. A run ends with its last agent, and its id is free again.

An agent that comes back from a round that is over is *stale*. It alone is told to stop its workers, and then it is a
late node like any other.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable

from meshkit.master.bounded_dict import BoundedDict
from meshkit.master.effects import Effect, LogEvent, SendMessage
from meshkit.text import printable
from meshkit.v1 import master_pb2 as pb

# An agent does nothing else, so one that lives is back well within this time after a reset or a restart.
_RECONNECT_GRACE = 3.0
_ROUNDS_KEPT = 64


class _RoundOutcome(enum.Enum):
    """What has become of a round that is over."""

    REPLACED = enum.auto()
    # Its job has ended, and another may have the run's id by now.
    CLOSED = enum.auto()


@dataclasses.dataclass
class _Node:
    """What the master knows of one agent."""

    agent: pb.Agent
    connection: int | None
    arrived_at: float
    connected_at: float
    dropped_at: float = math.inf
    # Its round as the master knows it, which may be news to the agent.
    round: pb.Round | None = None
    waiting: bool = True
    closed: bool = False
    is_stale: bool = False
    # The last message that it was sent on its stream.
    told: pb.RoundStatus | None = None


class Runs:
    """All the runs of a master."""

    def __init__(self, effects: list[Effect], random_bytes: Callable[[int], bytes]) -> None:
        self.by_name: dict[str, Run] = {}
        self._by_connection: dict[int, Run] = {}
        self._effects = effects
        self._random_bytes = random_bytes
        self._outcomes = BoundedDict[int, _RoundOutcome]()  # by round

    def knows(self, connection: int) -> bool:
        return connection in self._by_connection

    def report(self, connection: int, agent: pb.Agent, now: float) -> None:
        """Takes an agent's state. Raises ValueError for an agent that cannot be part of its run."""
        if not 0 < agent.min_nodes <= agent.max_nodes:
            raise ValueError(f"--nnodes={agent.min_nodes}:{agent.max_nodes} allows no round")
        if connection not in self._by_connection and self._outcomes.get(agent.round.id) is _RoundOutcome.CLOSED:
            self._effects.append(
                SendMessage(connection, pb.ToRank(round_status=pb.RoundStatus(changes=1, closed=True)))
            )
            return
        if connection not in self._by_connection:
            if agent.run not in self.by_name:
                self.by_name[agent.run] = Run(agent, now, self._effects, self._random_bytes, self._outcomes)
            self._by_connection[connection] = self.by_name[agent.run]
        self._by_connection[connection].report(connection, agent, now)

    def dropped(self, connection: int, now: float) -> None:
        if run := self._by_connection.pop(connection, None):
            run.dropped(connection, now)

    def tick(self, now: float) -> None:
        for run in list(self.by_name.values()):
            run.tick(now)
            if not run.nodes:
                del self.by_name[run.name]


class Run:
    """The agents under one --rdzv-id."""

    def __init__(
        self,
        first: pb.Agent,
        now: float,
        effects: list[Effect],
        random_bytes: Callable[[int], bytes],
        outcomes: BoundedDict[int, _RoundOutcome],
    ) -> None:
        self.name = first.run
        self.nodes: dict[int, _Node] = {}
        self._min_nodes, self._max_nodes = first.min_nodes, first.max_nodes
        # How long a round that has its least number of nodes waits for more.
        self._last_call = first.last_call
        self._effects = effects
        self._random_bytes = random_bytes
        # If this run began under an earlier master, its other agents are about to register again.
        self._complete_at = now + _RECONNECT_GRACE if first.HasField("round") else now
        self._quorum_at: float | None = None
        # The last round, and those before it that this master knows of.
        self._round = pb.Round()
        self._earlier: list[int] = []
        self._outcomes = outcomes
        # This master has formed a round, so no node can bring a later one.
        self._has_formed = False
        # The nodes of the last round that have been given up.
        self._lost: set[int] = set()

    def report(self, connection: int, agent: pb.Agent, now: float) -> None:
        """Takes an agent's state. Raises ValueError for an agent that cannot be part of this run."""
        if (agent.min_nodes, agent.max_nodes) != (self._min_nodes, self._max_nodes):
            raise ValueError(
                f"the run '{printable(self.name)}' has --nnodes={self._min_nodes}:{self._max_nodes}, and this agent "
                f"{agent.min_nodes}:{agent.max_nodes}. Give each job its own --rdzv-id, and all its nodes one --nnodes"
            )
        holder = next((node for node in self.nodes.values() if node.connection is not None and not node.closed), None)
        if self._max_nodes == 1 and holder and agent.node not in self.nodes and not agent.HasField("round"):
            raise ValueError(
                f"a job with --rdzv-id={printable(self.name)} is running already, on {printable(holder.agent.host)}. "
                "Give this launch another"
            )
        node = self.nodes.setdefault(agent.node, _Node(agent, connection, now, now))
        if node.connection != connection:
            node.connection = connection
            node.connected_at, node.dropped_at = now, math.inf
            node.told = None
        node.agent = agent
        # A node whose round is another has yet to hear of it.
        if not node.closed and (node.round is None or node.round.id == agent.round.id):
            self._assign_round(node)
        if agent.closed:
            del self.nodes[agent.node]
            if node.round and not node.closed:  # whoever comes after this is another job
                self._close()

    def _assign_round(self, node: _Node) -> None:
        """Believes what a node says of its round, unless a later one is known."""
        agent = node.agent
        if agent.round.number > self._round.number and agent.round.id not in self._outcomes and not self._has_formed:
            self._begin(agent.round)
        is_current = agent.HasField("round") and agent.round.id == self._round.id
        node.round = agent.round if is_current else None
        node.waiting = agent.waiting
        node.is_stale = not (is_current or agent.waiting)
        self._lost.discard(agent.node)

    def _begin(self, later: pb.Round) -> None:
        if self._round.id:
            self._outcomes.remember(self._round.id, _RoundOutcome.REPLACED)
            self._earlier = [*self._earlier[-_ROUNDS_KEPT:], self._round.id]
        self._round = later
        self._lost.clear()
        for node in self.nodes.values():
            if node.round and node.round.id != later.id and not node.closed:
                node.round = None
                node.is_stale = not node.waiting

    def _close(self) -> None:
        for key in [*self._earlier, self._round.id]:
            self._outcomes.remember(key, _RoundOutcome.CLOSED)
        self._round = pb.Round()
        self._earlier = []
        self._has_formed = False
        self._lost.clear()
        for node in self.nodes.values():
            node.closed = True

    def dropped(self, connection: int, now: float) -> None:
        for node in self.nodes.values():
            if node.connection == connection:
                node.connection, node.dropped_at = None, now

    def tick(self, now: float) -> None:
        self._forget_the_lost(now)
        current = [node for node in self.nodes.values() if not (node.closed or node.is_stale)]
        waiting = [node for node in current if node.waiting and node.connection is not None]
        running = [node for node in current if not node.waiting]
        if running or len(waiting) < self._min_nodes or now < self._complete_at:
            self._quorum_at = None
        else:
            if self._quorum_at is None:
                self._quorum_at = now
            # When only old members are there, there is nobody to wait for.
            if (
                len(waiting) >= self._max_nodes
                or all(n.round for n in waiting)
                or now >= self._quorum_at + self._last_call
            ):
                running, waiting = self._form(waiting)
        changes = self._changes(running, waiting, now)
        reason = self._reason(running, waiting)
        for node in self.nodes.values():
            status = pb.RoundStatus(round=node.round, closed=node.closed)
            if node.is_stale:
                status.changes = 1
            elif not node.closed:
                status.changes = changes
                status.reason = reason if node.waiting else ""
            if node.connection is not None and status != node.told:
                node.told = status
                self._effects.append(SendMessage(node.connection, pb.ToRank(round_status=status)))

    def _forget_the_lost(self, now: float) -> None:
        connected_since = min((n.connected_at for n in self.nodes.values() if n.connection is not None), default=None)
        for key, node in list(self.nodes.items()):
            # If all were away, the fault was the master's, and the time counts from the first one's return.
            if now > max(node.dropped_at, connected_since or 0) + _RECONNECT_GRACE:
                del self.nodes[key]
                if connected_since is not None and node.round and not node.closed:
                    self._lost.add(key)

    def _changes(self, running: list[_Node], waiting: list[_Node], now: float) -> int:
        """Returns how many nodes the next round would gain or lose.

        It is 0 unless that round can form, since any other number restarts healthy workers.
        """
        if now < self._complete_at or len(running) + len(waiting) < self._min_nodes:
            return 0
        returned = sum(node.round is not None for node in waiting)
        # A member that this master has never seen may just be cut off from it, so it still counts.
        taken = max((node.round.size for node in running if node.round), default=0)
        return returned + len(self._lost) + max(0, min(len(waiting) - returned, self._max_nodes - taken))

    def _reason(self, running: list[_Node], waiting: list[_Node]) -> str:
        if running:
            return f"{len(running)} nodes of the run '{printable(self.name, 200)}' are at work, and this one is a spare"
        return f"{len(waiting)} nodes have joined the run '{printable(self.name, 200)}', which needs {self._min_nodes}"

    def _form(self, waiting: list[_Node]) -> tuple[list[_Node], list[_Node]]:
        """Forms a round, and returns its nodes and the spares. Old members come first, and keep their order."""
        waiting.sort(key=lambda node: (node.round is None, node.round.rank if node.round else 0, node.arrived_at))
        chosen, spares = waiting[: self._max_nodes], waiting[self._max_nodes :]
        key = int.from_bytes(self._random_bytes(8), "little")
        first = chosen[0].agent
        number = 1 + max(self._round.number, *(node.agent.round.number for node in chosen))
        self._begin(pb.Round(id=key, number=number, size=len(chosen), host=first.host, port=first.port))
        for rank, node in enumerate(chosen):
            node.round, node.waiting = pb.Round(rank=rank), False
            node.round.MergeFrom(self._round)
        self._has_formed = True
        self._quorum_at = None
        self._effects.append(LogEvent("round_formed", self.name, f"a torchrun round formed, with {len(chosen)} nodes"))
        return chosen, spares
