"""Real torchrun agents, with meshkit as their rendezvous. Their rounds are also checked without I/O."""

import os
import signal
import time

import psutil
import pytest
import trustme

from meshkit.master.effects import SendMessage
from meshkit.master.state_machine import Master
from meshkit.v1 import master_pb2 as pb

from harness import BIN, until

# It reduces until a file tells it to stop, and leaves a file for each round that it gets going in.
WORKER = """
    import os, pathlib, sys, time, meshkit
    job = sys.argv[1]
    while not meshkit.all_reduce(os.path.exists(f"stop-{job}")):
        pathlib.Path(f"going-{job}-{meshkit.rank()}-of-{meshkit.world_size()}-{os.getpid()}").touch()
        if meshkit.rank() == 0 and os.path.exists(f"crash-{job}"):
            os.remove(f"crash-{job}")
            sys.exit(3)
        time.sleep(0.05)
"""


class Cluster:
    def __init__(self, lab):
        self.lab, self.master, self._script = lab, lab.master(), lab.script(WORKER)

    def agent(self, job, nodes, *flags, run=None):
        flags += ("--rdzv-backend=meshkit", f"--rdzv-endpoint={self.master.address}", f"--rdzv-id={run or job}")
        return self.lab.start(
            [BIN / "torchrun", f"--nnodes={nodes}", "--rdzv-conf=last_call_timeout=0", *flags, self._script, job]
        )

    def workers(self, job, size):
        return len(list(self.lab.directory.glob(f"going-{job}-*-of-{size}-*")))

    def await_workers(self, job, size, count=None):
        until(lambda: self.workers(job, size) >= (count or size), f"{size} workers of {job}", deadline=90)

    def finish(self, job, *agents):
        (self.lab.directory / f"stop-{job}").touch()
        for agent in agents:
            agent.succeed()


@pytest.fixture
def cluster(lab):
    return Cluster(lab)


@pytest.mark.heavy
def test_a_job_outlives_another_and_a_master_restart_and_run_ids_are_reused(cluster, lab):
    short, long = cluster.agent("short", 1), [cluster.agent("long", 2), cluster.agent("long", 2)]
    cluster.await_workers("short", 1), cluster.await_workers("long", 2)
    cluster.finish("short", short)
    again = cluster.agent("again", 1, run="short")
    cluster.await_workers("again", 1)
    cluster.master.kill()
    time.sleep(1)
    cluster.master = lab.master(port=cluster.master.port)
    time.sleep(4)
    cluster.finish("long", *long), cluster.finish("again", again)
    assert (cluster.workers("long", 2), cluster.workers("again", 1)) == (2, 1), "no worker was restarted"
    assert not any("Traceback" in agent.stderr for agent in (*long, again))


@pytest.mark.heavy
def test_an_elastic_job_takes_in_a_late_node_restarts_and_loses_its_first_node(cluster, lab):
    first = cluster.agent("job", "1:2", "--max-restarts=3")
    cluster.await_workers("job", 1)
    late = cluster.agent("job", "1:2", "--max-restarts=3")
    cluster.await_workers("job", 2)
    (lab.directory / "crash-job").touch()
    cluster.await_workers("job", 2, count=4)
    workers = [child.pid for child in psutil.Process(first.pid).children()]
    assert any(lab.directory.glob(f"going-job-0-of-2-{workers[0]}")), "the first node stays node 0"
    first.kill(), os.kill(workers[0], signal.SIGKILL)
    cluster.await_workers("job", 1, count=2)
    cluster.finish("job", late)


def test_the_token_and_the_tls_settings_of_the_rendezvous_reach_the_workers(lab):
    authority, ca, pair = trustme.CA(), lab.directory / "ca", lab.directory / "pair"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pair)
    master = lab.master("--tls-cert", pair, "--tls-key", pair, MESHKIT_TOKEN="hunter2")
    options = ["--rdzv-backend=meshkit", f"--rdzv-endpoint=localhost:{master.port}", "--rdzv-id=run"]
    options += [f"--rdzv-conf=token=hunter2,tls_ca={ca},join_timeout=20", "--nproc-per-node=2"]
    lab.start([BIN / "torchrun", *options, lab.script("import meshkit; assert meshkit.all_reduce(1) == 2")]).succeed()
    assert "formed, with 2 ranks" in master.stderr


class Agents:
    """The master's side alone."""

    def __init__(self, least, most, last_call=5):
        self._template = {"run": "run", "min_nodes": least, "max_nodes": most, "last_call": last_call}
        self.states, self.rolls, self.now = {}, {}, 0.0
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
                roll = self.rolls[node] = message.round_status
                if roll.round.id not in (0, self.states[node].round.id):
                    self.states[node].round.CopyFrom(roll.round)
                    self.tell(node, waiting=False)

    def places(self):
        return {node: (s.round.rank, s.round.size) for node, s in self.states.items() if not s.waiting}

    def changes(self, *nodes):
        return [self.rolls[node].changes for node in nodes]


def test_a_round_waits_for_the_least_then_for_the_last_call_and_spares_disturb_nothing():
    agents = Agents(2, 3)
    agents.tell(1), agents.advance(20), agents.tell(2), agents.advance(4)
    assert agents.places() == {}
    agents.advance(2)
    assert agents.places() == {1: (0, 2), 2: (1, 2)}
    agents.tell(3), agents.tell(4), agents.advance(1)
    assert agents.changes(1, 2) == [1, 1]
    agents.tell(2, waiting=True), agents.tell(1, waiting=True), agents.advance(1)
    assert (agents.places(), agents.changes(1, 2, 3)) == ({1: (0, 3), 2: (1, 3), 3: (2, 3)}, [0, 0, 0])
    assert "spare" in agents.rolls[4].reason
    agents.tell(1, closed=True), agents.advance(1)
    assert (agents.rolls[4].closed, agents.changes(2, 3)) == (True, [0, 0])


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
    assert agents.places() == {1: (0, 2), 2: (1, 2)}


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
    assert (agents.rolls[1].closed, set(agents.changes(*healthy))) == (False, {0})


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
    assert (agents.changes(2), agents.rolls[2].closed) == ([1], True)
    agents.tell(2, waiting=True), agents.advance(10)
    assert (agents.rolls[2].closed, agents.master.runs.by_name) == (True, {})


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
