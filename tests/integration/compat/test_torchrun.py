"""Real torchrun agents, with meshkit as their rendezvous."""

import json
import os
import signal
import time

import psutil
import pytest
import trustme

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

    def runs(self):
        status = self.lab.start([BIN / "meshkit", "status", "--json", "--master", self.master.address])
        return sum(job["stage"] == "torchrun" for job in json.loads(status.succeed())["jobs"])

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
    time.sleep(1)  # the outage
    cluster.master = lab.master(port=cluster.master.port)
    until(lambda: cluster.runs() == 2, "the agents to register again")
    time.sleep(4)  # past the grace, after which the master would give up an agent that it misses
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


@pytest.mark.heavy
def test_the_token_and_the_tls_settings_of_the_rendezvous_reach_the_workers(lab):
    authority, ca, pair = trustme.CA(), lab.directory / "ca", lab.directory / "pair"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pair)
    master = lab.master("--tls-cert", pair, "--tls-key", pair, MESHKIT_TOKEN="hunter2")
    options = ["--rdzv-backend=meshkit", f"--rdzv-endpoint=localhost:{master.port}", "--rdzv-id=run"]
    options += [f"--rdzv-conf=token=hunter2,tls_ca={ca},join_timeout=20", "--nproc-per-node=2"]
    lab.start([BIN / "torchrun", *options, lab.script("import meshkit; assert meshkit.all_reduce(1) == 2")]).succeed()
    assert "formed, with 2 ranks" in master.stderr
