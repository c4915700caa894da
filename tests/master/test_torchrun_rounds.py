"""The rounds that the master forms of torchrun's agents, without I/O."""

import pytest

from meshkit.master.effects import SendMessage
from meshkit.master.state_machine import Master
from meshkit.v1 import master_pb2 as pb


class Agents:
    """The master's side alone."""

    def __init__(self, least, most, last_call=5):
        self._template = {"run": "run", "min_nodes": least, "max_nodes": most, "last_call": last_call}
        self.states, self.statuses, self.now = {}, {}, 0.0
        self.restart()

    def restart(self):
        self.master = Master(1 << 20)

    def tell(self, node, **changes):
        state = self.states.setdefault(node, pb.Agent(node=node, waiting=True, **self._template))
        for name, value in changes.items():
            setattr(state, name, value)
        self.master.receive(node, "", pb.FromRank(agent=state), self.now)

    def advance(self, seconds):
        for _ in range(round(seconds * 4)):
            self.now += 0.25
            self.master.tick(self.now)
            effects, self.master.effects[:] = list(self.master.effects), []
            for node, message in (effect for effect in effects if isinstance(effect, SendMessage)):
                status = self.statuses[node] = message.round_status
                if status.round.id not in (0, self.states[node].round.id):
                    self.states[node].round.CopyFrom(status.round)
                    self.tell(node, waiting=False)

    def ranks(self):
        return {node: (s.round.rank, s.round.size) for node, s in self.states.items() if not s.waiting}

    def changes(self, *nodes):
        return [self.statuses[node].changes for node in nodes]


def test_a_round_waits_for_the_least_then_for_the_last_call_and_spares_disturb_nothing():
    agents = Agents(2, 3)
    agents.tell(1), agents.advance(20), agents.tell(2), agents.advance(4)
    assert agents.ranks() == {}
    agents.advance(2)
    assert agents.ranks() == {1: (0, 2), 2: (1, 2)}
    agents.tell(3), agents.tell(4), agents.advance(1)
    assert agents.changes(1, 2) == [1, 1]
    agents.tell(2, waiting=True), agents.tell(1, waiting=True), agents.advance(1)
    assert (agents.ranks(), agents.changes(1, 2, 3)) == ({1: (0, 3), 2: (1, 3), 3: (2, 3)}, [0, 0, 0])
    assert "spare" in agents.statuses[4].reason
    agents.tell(1, closed=True), agents.advance(1)
    assert (agents.statuses[4].closed, agents.changes(2, 3)) == (True, [0, 0])


@pytest.mark.parametrize(("least", "changes"), [(1, [1]), (2, [0])])
def test_a_lost_node_restarts_the_rest_only_if_they_are_enough(least, changes):
    agents = Agents(least, 2)
    agents.tell(1), agents.tell(2), agents.advance(1)
    agents.master.dropped(1, agents.now), agents.advance(5)
    assert agents.changes(2) == changes


def test_a_restarted_master_forms_no_round_behind_the_running_nodes_backs():
    agents = Agents(1, 2)
    agents.tell(1), agents.tell(2), agents.advance(1)
    rounds = [state.round.id for state in agents.states.values()]
    agents.restart()
    agents.tell(1, waiting=True), agents.advance(2), agents.tell(2), agents.advance(10)
    assert ([state.round.id for state in agents.states.values()], agents.changes(2)) == (rounds, [1])
    agents.tell(2, waiting=True), agents.advance(1)
    assert agents.ranks() == {1: (0, 2), 2: (1, 2)}


@pytest.mark.parametrize("has_restarted", [False, True])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_node_that_comes_back_stops_its_workers_and_is_a_late_node(is_replaced, has_restarted):
    agents, healthy = Agents(1, 2), [1, 3] if is_replaced else [1]
    agents.tell(1), agents.tell(2), agents.advance(1)
    agents.master.dropped(2, agents.now), agents.advance(5)
    for node in reversed(healthy):
        agents.tell(node, waiting=True)
    agents.advance(1)
    if has_restarted:
        agents.restart()
    for node in [2, *healthy]:
        agents.tell(node)
    agents.advance(5)
    assert (agents.changes(2), set(agents.changes(*healthy))) == ([1], {0})
    agents.tell(2, waiting=True), agents.advance(1)
    assert set(agents.changes(*healthy)) == {0 if is_replaced else 1}
    agents.tell(2, closed=True), agents.advance(1)
    assert (agents.statuses[1].closed, set(agents.changes(*healthy))) == (False, {0})


def test_a_node_that_comes_back_to_its_own_round_disturbs_nobody():
    agents = Agents(2, 2)
    agents.tell(1), agents.tell(2), agents.advance(1)
    agents.master.dropped(2, agents.now), agents.advance(5), agents.tell(2), agents.advance(1)
    assert agents.changes(1, 2) == [0, 0]


def test_a_node_that_comes_back_after_its_job_has_ended_does_not_run_it_again():
    agents = Agents(1, 2)
    agents.tell(1), agents.tell(2), agents.advance(1)
    agents.master.dropped(2, agents.now), agents.advance(5), agents.tell(1, waiting=True), agents.advance(1)
    agents.tell(1, closed=True), agents.advance(1), agents.tell(2), agents.advance(1)
    assert (agents.changes(2), agents.statuses[2].closed) == ([1], True)
    agents.tell(2, waiting=True), agents.advance(10)
    assert (agents.statuses[2].closed, agents.master.runs.by_name) == (True, {})


def test_a_second_launch_of_one_node_is_told_who_has_its_id():
    agents = Agents(1, 1)
    agents.tell(1, host="node-a"), agents.advance(1), agents.tell(2)
    assert "--rdzv-id=run is running already, on node-a" in agents.master.effects[-1].message.refusal.reason


def test_an_agent_with_other_bounds_is_refused_and_an_ended_run_is_forgotten():
    agents = Agents(1, 1)
    agents.tell(1), agents.advance(1), agents.tell(2, max_nodes=2)
    assert "Give each job its own --rdzv-id" in agents.master.effects[-1].message.refusal.reason
    agents.tell(1, closed=True), agents.advance(1)
    assert agents.master.runs.by_name == {}
