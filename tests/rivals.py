"""Random rounds of two or three launches on one master, which start, die, are cut off and are replaced.

The hosts are network namespaces. Every value carries its launch's mark, and every commit is logged. A round is bad if a
call returns another launch's value, if two versions of a job commit by turns, if a process ends well although its loop
has no end, or if the job's name cannot be launched again once all its hosts have fallen silent.
"""

import argparse
import collections
import dataclasses
import json
import os
import random
import sys
import tempfile
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import meshkit

from harness import Lab, until
from network import Network

LIVENESS, SIZE = 2, 2


def train(host, log, mark, has_steps):
    host.enter()
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)

    def note(**entry):
        os.write(descriptor, json.dumps(entry).encode() + b"\n")

    def exchange():
        time.sleep(0.05)
        marks = {tuple(each) for each in meshkit.all_gather(mark)}
        if len({job for job, _ in marks}) > 1 or len({launch for _, launch in marks if launch}) > 1:
            note(mixed=sorted(map(str, marks)))

    while not has_steps:
        exchange()
    meshkit.local_rank()
    state = {"version": uuid.uuid4().hex}
    for step in meshkit.steps(state, max_size=SIZE + 1):
        with step:
            exchange()
            voted_at = time.monotonic()
        if step.committed:
            note(job=mark[0], version=state["version"], step=step.number, between=[voted_at, time.monotonic()])


@dataclasses.dataclass(eq=False)
class Launch:
    kind: str
    name: str | None
    identity: str
    hosts: list
    has_steps: bool
    ranks: list = dataclasses.field(default_factory=list)

    @property
    def mark(self):
        """What makes processes one job, and the launch if it is a whole one."""
        return self.name or self.identity, "" if self.kind == "pods" else self.identity

    def variables(self, rank):
        if self.kind == "pods":
            return {"MESHKIT_WORLD_SIZE": SIZE}
        if self.kind == "srun":
            step = {"SLURM_JOB_ID": self.identity, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": SIZE}
            return step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}
        # Only the host tells these apart, as it does two users' torchrun.
        sizes = {"WORLD_SIZE": SIZE, "LOCAL_WORLD_SIZE": SIZE, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
        return sizes | {"RANK": rank, "LOCAL_RANK": rank, "TORCHELASTIC_RUN_ID": "none"}


class Cluster:
    def __init__(self, lab, network):
        self.lab, self.head = lab, network.host()
        self.hosts = [network.host() for _ in range(4)]
        self.master, self.restarts, self.cut = None, [], set()
        self.restart()

    def restart(self):
        if self.master:
            self.master.kill()
        self.restarts.append(time.monotonic())
        flags = ("--host", "0.0.0.0", "--liveness-timeout", LIVENESS, "--report-dir", "none")
        self.master = self.lab.master(*flags, port=29870, prefix=self.head.prefix, MESHKIT_TOKEN="team")

    def cut_from_master(self, hosts):
        """They still reach each other, so that only the lease can stop them."""
        self.cut = set(hosts)
        self.head.filter_input(*(f"ip saddr {host.address} drop" for host in self.cut))


class Round:
    def __init__(self, cluster, seed):
        self.cluster, self.seed, self.dice = cluster, seed, random.Random(seed)
        self.log = cluster.lab.directory / f"commits-{seed}"
        self.log.touch()
        self.launches, self.tally = [], collections.Counter()

    def play(self):
        """Returns what went wrong."""
        dice = self.dice
        try:
            for host in dice.sample(self.cluster.hosts[:3], dice.randint(2, 3)):
                self._launch(host, dice.choice([f"a{self.seed}"] * 3 + [f"b{self.seed}", None, None]))
                time.sleep(dice.choice([0, 0, 1]))
            for _ in range(dice.randint(2, 3)):
                time.sleep(dice.choice([0.3, 1, 1.5]))
                self._strike()
            self.cluster.cut_from_master([])
            time.sleep(1)
            if dice.random() < 0.2:
                self._relaunch()
            return self._faults()
        except AssertionError as failure:
            return [str(failure)]
        finally:
            for launch in self.launches:
                for rank in launch.ranks:
                    rank.kill()
            self.cluster.cut_from_master([])

    def _launch(self, host, name, has_steps=None):
        dice = self.dice
        kind = dice.choice(["srun", "torchrun", *["pods"] * 2 * bool(name)])
        hosts = [host, host if kind == "torchrun" or has_steps else dice.choice(self.cluster.hosts[:3])]
        identity = f"{self.seed}-{len(self.launches)}"
        launch = Launch(kind, name, identity, hosts, has_steps or kind == "pods" or dice.random() < 0.8)
        self.launches.append(launch)
        for rank, host in enumerate(hosts):
            self._start(launch, rank, host)

    def _start(self, launch, rank, host):
        common = {"MESHKIT_MASTER": self.cluster.head.address, "MESHKIT_TOKEN": "team", "MESHKIT_JOB": launch.name}
        variables = common | launch.variables(rank) | {"MESHKIT_LIVENESS_TIMEOUT": LIVENESS}
        launch.ranks.append(self.cluster.lab.call(train, host, self.log, launch.mark, launch.has_steps, **variables))

    def _strike(self):
        dice, cluster = self.dice, self.cluster
        launch, rank = dice.choice(self.launches), dice.randrange(SIZE)
        fault = dice.choices(["kill", "replace", "cut and replace", "restart"], [1, 2, 3, 1])[0]
        self.tally[fault] += 1
        if fault == "restart":
            cluster.restart()
        elif fault == "cut and replace":
            cluster.cut_from_master(cluster.cut | set(launch.hosts))
            if dice.random() < 0.3:
                cluster.restart()
            if launch.kind != "torchrun":
                for rank in range(SIZE):
                    self._start(launch, rank, cluster.hosts[3])
            time.sleep(dice.choice([0.5, 2, 2.5]) * LIVENESS)
        else:
            if fault == "kill" or dice.random() < 0.7:
                launch.ranks[rank].kill()
            if fault == "replace":
                self._start(launch, rank, launch.hosts[rank])

    def _relaunch(self):
        self.tally["relaunch"] += 1
        self.cluster.cut_from_master(self.cluster.hosts[:3])
        for launch in self.launches:
            for rank in launch.ranks:
                rank.kill()
        before = {entry["version"] for entry in self._commits()}
        self._launch(self.cluster.hosts[3], f"a{self.seed}", has_steps=True)
        until(lambda: {entry["version"] for entry in self._commits()} - before, "the relaunch", 20 * LIVENESS)

    def _entries(self):
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]

    def _commits(self):
        return [entry for entry in self._entries() if "version" in entry]

    def _faults(self):
        faults = [f"one call had values of {entry['mixed']}" for entry in self._entries() if "mixed" in entry]
        by_job = collections.defaultdict(list)
        for commit in self._commits():
            by_job[commit["job"]].append(commit)
        for job, commits in by_job.items():
            versions = len({commit["version"] for commit in commits})
            self.tally.update(commits=len(commits), **{"jobs that started anew": versions > 1})
            if self._forks(commits):
                faults.append(f"two versions of {job} have committed by turns")
        for launch in self.launches:
            for rank in launch.ranks:
                if not rank.running and rank.popen.returncode >= 0:
                    self.tally[type(rank.error(meshkit.MeshError)).__name__] += 1
        return faults[:3]

    def _forks(self, commits):
        """Whether a version has voted for a commit after a later one had committed, under one master."""
        for since, to in zip(self.cluster.restarts, [*self.cluster.restarts[1:], time.monotonic()], strict=True):
            first, last = {}, {}
            for commit in commits:
                voted_at, committed_at = commit["between"]
                if since <= voted_at < to:
                    first.setdefault(commit["version"], committed_at)
                    last[commit["version"]] = voted_at
            if any(first[one] < first[other] < last[one] for one in first for other in first):
                return True
        return False


def play(seeds):
    """Returns what happened, and a line for each fault."""
    tally, failures = collections.Counter(), []
    with (
        tempfile.TemporaryDirectory() as folder,
        Network(Path(folder)) as network,
        Lab(Path(folder), quick=True) as lab,
    ):
        cluster = Cluster(lab, network)
        for seed in seeds:
            each = Round(cluster, seed)
            failures += [f"seed {seed}: {fault}" for fault in each.play()]
            tally += each.tally
    return tally, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--lanes", type=int, default=5, help="clusters side by side, since a round mostly waits")
    arguments = parser.parse_args()
    seeds, lanes, started = range(arguments.first, arguments.first + arguments.rounds), arguments.lanes, time.time()
    with ProcessPoolExecutor(lanes) as pool:
        results = list(pool.map(play, [seeds[lane::lanes] for lane in range(lanes)]))
    failures = [failure for _, some in results for failure in some]
    print(*failures, dict(sum((tally for tally, _ in results), collections.Counter())), sep="\n")
    print(f"{len(seeds)} rounds, with {len(failures)} faults, in {time.time() - started:.0f} s")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
