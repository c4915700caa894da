"""A seeded soak: each round kills, freezes or cuts off a random rank or the master, at a random moment.

Every call must return the right value or raise the right error, and the survivors must shrink and go on.
Each rank is a host of its own, as a network namespace; on shared memory all are one host. Ranks are
forked from a process that has NumPy loaded, which makes a round cheap.
"""

import argparse
import collections
import ctypes
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import meshkit

from harness import Lab
from network import Network

LIVENESS = 2
PATIENCE = 30
MOST_RANKS = 4
CALLS_AFTERWARDS = 5


def make_call(group, dice):
    """One random call, checked. Every rank's dice fall alike."""
    rank, size = group.rank(), group.world_size()
    length, salt, root = dice.choice([1, 3000, 200_000]), dice.randrange(1000), dice.randrange(size)
    parts = [np.arange(length) * (r + 1) + salt for r in range(size)]
    match dice.randrange(6):
        case 0:
            got, wanted = group.mesh_reduce(f"sum {salt}", parts[rank], meshkit.SUM), sum(parts)
        case 1:
            got, wanted = group.mesh_reduce("join", parts[rank], np.concatenate), np.concatenate(parts)
        case 2:
            got, wanted = group.all_reduce_(parts[rank].copy(), op="max"), parts[-1]
        case 3:
            got, wanted = group.broadcast(parts[rank], root=root), parts[root]
        case 4:
            got, wanted = group.all_to_all([parts[rank] + to for to in range(size)]), [part + rank for part in parts]
        case _:
            got, wanted = group.reduce_scatter(parts[rank]), np.array_split(sum(parts), size)[rank]
    assert np.array_equal(got, wanted), "WRONG RESULT"


def be_a_rank(pipe, namespace, seed, may_shrink, stop, settings):
    with open(f"/run/netns/{namespace}") as handle:
        assert ctypes.CDLL(None).setns(handle.fileno(), 0) == 0
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        group, dice = meshkit.connect(**settings), random.Random(seed)
        pipe.send("joined")
        try:
            while not group.all_reduce(stop.value):
                make_call(group, dice)
            pipe.send(("finished",))
        except meshkit.PeerLostError as error:
            if not may_shrink:
                pipe.send(("lost", error.ranks, str(error)))
                return
            group, dice = group.shrink(), random.Random(seed)
            for _ in range(CALLS_AFTERWARDS):
                make_call(group, dice)
            pipe.send(("shrunk", error.ranks, group.all_gather(settings["rank"]), str(error)))
    except BaseException:
        pipe.send(("unexpected", traceback.format_exc()))


class Soak:
    def __init__(self, lab, network):
        self._lab = lab
        self._head, *self._hosts = [network.host() for _ in range(MOST_RANKS + 1)]
        self._context = multiprocessing.get_context("fork")
        self._master = None

    def _start_master(self):
        flags = ("--host", self._head.address, "--liveness-timeout", LIVENESS)
        self._master = self._lab.master(*flags, port=20000, prefix=self._head.prefix)

    def play(self, seed):
        """Returns what the round was. Raises AssertionError if it went wrong."""
        dice = random.Random(seed)
        transport, size = dice.choice(["shm", "tcp", "relay"]), dice.randint(2, MOST_RANKS)
        victim = dice.choice([*range(size), "master"])
        fault = dice.choice(
            ["kill", "freeze", "cut"] if transport != "shm" or victim == "master" else ["kill", "freeze"]
        )
        hosts = self._hosts[:1] * size if transport == "shm" else self._hosts[:size]
        if self._master is None:
            self._start_master()
        settings = {"master": self._master.address, "job": f"round {seed}", "world_size": size}
        settings |= {"liveness_timeout": LIVENESS, "transport": "relay" if transport == "relay" else "auto"}
        stop = self._context.RawValue("i", 0)
        pipes, ranks = [], []
        try:
            for rank, host in enumerate(hosts):
                near, far = self._context.Pipe()
                arguments = (far, host.namespace, seed, victim != "master", stop, {**settings, "rank": rank})
                ranks.append(self._context.Process(target=be_a_rank, args=arguments))
                ranks[-1].start()
                pipes.append(near)
            assert (joined := [self._hear(pipe) for pipe in pipes]) == ["joined"] * size, joined
            time.sleep(dice.uniform(0, 0.2))
            target = (self._master.pid, self._head) if victim == "master" else (ranks[victim].pid, hosts[victim])
            self._strike(fault, *target)
            if victim == "master":
                self._check_master_loss(dice, fault, transport, pipes, stop)
            else:
                survivors = [rank for rank in range(size) if rank != victim]
                for rank in survivors:
                    report = self._hear(pipes[rank])
                    assert report[:3] == ("shrunk", [victim], survivors), f"rank {rank}: {report}"
        except AssertionError as error:
            raise AssertionError(f"round {seed} ({fault} {victim} of {size} on {transport}): {error}") from None
        finally:
            for process in ranks:
                process.kill()
                process.join()
            if fault == "cut":
                (self._head if victim == "master" else hosts[victim]).filter_input()
            if victim == "master":
                self._master.kill()
                self._master = None
        return transport, fault, "master" if victim == "master" else "rank"

    def _check_master_loss(self, dice, fault, transport, pipes, stop):
        returns = dice.random() < 0.5
        time.sleep(dice.uniform(0, 0.3) if returns else LIVENESS + 1)
        if returns and fault == "kill":
            self._master.wait()
            self._start_master()
        elif returns:
            self._master.signal(signal.SIGCONT) if fault == "freeze" else self._head.filter_input()
        stop.value = 1
        for rank, pipe in enumerate(pipes):
            report = self._hear(pipe)
            # The relay may run out of patience even with a master that returns. It must then blame no rank.
            excused = transport == "relay" and report[:2] == ("lost", []) and "needs the master" in report[2]
            assert report == ("finished",) or excused, f"rank {rank}: {report}"

    @staticmethod
    def _strike(fault, pid, host):
        host.cut_off() if fault == "cut" else os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)

    @staticmethod
    def _hear(pipe):
        assert pipe.poll(PATIENCE), "HANG"
        return pipe.recv()


def soak(seeds):
    """Returns how many rounds of each kind went well, and the failures."""
    tally, failures = collections.Counter(), []
    with tempfile.TemporaryDirectory() as directory, Network(Path(directory)) as network, Lab(Path(directory)) as lab:
        rounds = Soak(lab, network)
        for seed in seeds:
            try:
                tally[rounds.play(seed)] += 1
            except AssertionError as failure:
                failures.append(str(failure))
                print(failure, flush=True)
    return tally, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--lanes", type=int, default=3, help="rounds at once; most of a round is waiting")
    arguments = parser.parse_args()
    if reason := Network.why_not():
        return f"cannot run: {reason}"
    meshkit.Group  # noqa: B018 (loads all but gRPC, which must not be forked)
    seeds = range(arguments.first, arguments.first + arguments.rounds)
    with ProcessPoolExecutor(arguments.lanes, multiprocessing.get_context("fork")) as lanes:
        results = list(lanes.map(soak, [seeds[lane :: arguments.lanes] for lane in range(arguments.lanes)]))
    tally, failures = sum((t for t, _ in results), collections.Counter()), [f for _, some in results for f in some]
    for kind, count in sorted(tally.items()):
        print(*kind, count)
    print(f"{tally.total()} rounds went well, {len(failures)} did not")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
