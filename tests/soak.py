"""Real jobs under steps() that meet fault after fault, each at a random moment, and must end with the exact result.

| Job | Hosts | Master | What it is for |
|---|---|---|---|
| one host | one | embedded | shared memory, and a master that any rank starts again |
| hosts | namespaces | standalone | whole hosts, partitions, reset links and restarts |
| steady | namespaces | standalone | one rank and the master are spared; their memory and descriptors must stay flat |
| moving | namespaces | embedded | the master's host is lost or cut off, again and again. Then a new job begins |

Only a rank that was struck may end early. After each round the job must be whole again, and make progress.
"""

import argparse
import collections
import contextlib
import ctypes
import faulthandler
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
import psutil

import meshkit
import meshkit.client.client  # or each newcomer would spend most of its life on this
from meshkit.elastic import loop, transfer

import training
from harness import Lab, free_port, until
from network import Network

LIVENESS, PATIENCE, BALLAST = 3, 60, 200_000
# Of a process, from the end of the first fifth of its job's faults to the last.
MOST_GROWTH, MOST_DESCRIPTORS = 4 << 20, 4
_FORK = multiprocessing.get_context("fork")

_ANYWHERE = {"kill": 6, "two at once": 4, "in the vote": 4, "in regrouping": 4, "as donor": 2, "as newcomer": 2}
_ANYWHERE |= {"pause": 1, "freeze": 0.5}
FAULTS = {
    "one host": _ANYWHERE | {"rank 0": 3, "master": 1, "master and rank 0": 1},
    "hosts": _ANYWHERE | {"rank 0": 3, "master": 1, "reset": 2, "host": 0.7, "partition": 0.7},
    "steady": {name: weight for name, weight in _ANYWHERE.items() if name != "as donor"} | {"reset": 2},
    "moving": {"master's host": 3, "master's processes": 3, "master cut off": 3, "master": 2, "kill": 1, "reset": 1},
}
SHARES = {"one host": 0.38, "hosts": 0.28, "steady": 0.28, "moving": 0.06}
_TRAPS = {"in the vote": (loop._Loop, "conclude"), "in regrouping": (loop._Loop, "_regroup")}
_TRAPS |= {"as donor": (transfer, "give"), "as newcomer": (transfer, "take"), "reset": None}


class Shared(ctypes.Structure):
    """What a rank shows, and what it is told."""

    _fields_ = [(name, ctypes.c_long) for name in ("step", "rank", "size", "trap", "stop")]


def set_trap(shared, number, owner, name):
    """Once it is armed, the process dies at a random moment of that function."""
    function = getattr(owner, name)

    def trapped(*arguments):
        if shared.trap == number:
            signal.setitimer(signal.ITIMER_REAL, random.Random().uniform(1e-5, 3e-4 if name == "conclude" else 2e-2))
        return function(*arguments)

    setattr(owner, name, trapped)


def be_a_rank(shared, pipe, namespace, directory, variables):
    with open(f"/run/netns/{namespace}") as handle:
        assert ctypes.CDLL(None).setns(handle.fileno(), 0) == 0
    os.chdir(directory)
    os.dup2(os.open(f"{os.getpid()}.err", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    faulthandler.register(signal.SIGUSR1, 2)
    os.environ.update(variables)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for number, place in enumerate(_TRAPS.values(), 1):
        if place:
            set_trap(shared, number, *place)
    state = training.fresh_state() | {"ballast": np.zeros(BALLAST, int), "stop": False}
    try:
        for step in meshkit.steps(state):
            with step:
                if step.regrouped:
                    meshkit.assert_same(state)
                if shared.trap == len(_TRAPS) and training.reset_links():
                    shared.trap = 0
                time.sleep(0.01)
                own = training.gradient(state["weights"], step.share(training.batch(step.number)))
                total = meshkit.all_reduce({"gradient": own, "stop": shared.stop})
            if step.committed:
                training.apply(state, total["gradient"])
                state["ballast"][step.number % BALLAST] += step.number
                shared.rank, shared.size, shared.step = meshkit.rank(), meshkit.world_size(), step.number
                if total["stop"]:
                    break
        pipe.send((step.number + 1, training.result(state), int(state["ballast"].sum())))
        meshkit.shutdown()
    except BaseException:
        pipe.send(traceback.format_exc())
        meshkit.shutdown()


class Rank:
    def __init__(self, job, number, host, trap=0):
        self.number, self.host, self.shared = number, host, _FORK.RawValue(Shared, -1, -1, 0, trap, 0)
        self.pipe, far = _FORK.Pipe(False)
        variables = {
            name: str(value) for name, value in {**job.lab.environment, **job.variables, "RANK": number}.items()
        }
        arguments = (self.shared, far, host.namespace, job.lab.directory, variables)
        self.process = _FORK.Process(target=be_a_rank, args=arguments)
        self.process.start()
        far.close()

    def signal(self, number):
        os.kill(self.process.pid, number)

    def report(self):
        with contextlib.suppress(EOFError):
            return self.pipe.recv() if self.pipe.poll(PATIENCE) else "HANG"
        return "it has died"

    def end(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Job:
    def __init__(self, lab, hosts, kind, dice):
        self.lab, self.kind, self.dice = lab, kind, dice
        self.head, *self.hosts = hosts
        layout = {"one host": [0] * 4, "moving": [0, 1, 2, 3, 4, 4]}.get(kind, [0, 1, 2, 3, 3])
        self.variables = {"WORLD_SIZE": len(layout), "MESHKIT_LIVENESS_TIMEOUT": LIVENESS, "MESHKIT_REPORT_DIR": "none"}
        self.master = None
        if kind in ("hosts", "steady"):
            self._start_master()
            self.variables |= {"MESHKIT_MASTER": self.master.address, "MESHKIT_JOB": "soak"}
        else:
            address = self.hosts[0].address if kind == "moving" else "127.0.0.1"
            self.variables |= {"MASTER_ADDR": address, "MASTER_PORT": free_port()}
        self.ranks = [Rank(self, number, self.hosts[host]) for number, host in enumerate(layout)]

    def _start_master(self):
        flags = ("--host", self.head.address, "--liveness-timeout", LIVENESS, "--report-dir", "none")
        self.master = self.lab.master(*flags, port=20000, prefix=self.head.prefix)

    def _masters(self):
        """Each embedded one, with its host."""
        by_namespace = {os.stat(f"/run/netns/{host.namespace}").st_ino: host for host in self.hosts}
        found = {}
        for process in self.lab.embedded_masters():
            with contextlib.suppress(OSError, psutil.Error):
                found[process] = by_namespace[os.stat(f"/proc/{process.pid}/ns/net").st_ino]
        return found

    def await_progress(self, ranks=None):
        """Until those ranks, and no others, commit further steps together."""
        ranks = ranks or self.ranks
        then = max(rank.shared.step for rank in ranks)

        def goes_on():
            for rank in ranks:
                assert rank.process.is_alive(), f"A SOUND RANK IS LOST: {rank.report()}"
            return all(rank.shared.step > then + 1 and rank.shared.size == len(ranks) for rank in ranks)

        until(goes_on, "progress: HANG", PATIENCE)

    def _replace(self, victims, trap=0):
        for victim in victims:
            victim.end()
            self.ranks.remove(victim)
            if self.kind != "moving":
                self.ranks.append(Rank(self, victim.number, victim.host, trap))

    def _await_end(self, victim):
        until(lambda: not victim.process.is_alive(), "a rank to end: HANG", PATIENCE)

    def _leave_behind(self, victims, bring_back):
        """The others must go on alone. The victims must then stop, and commit no step of their own."""
        self.await_progress([rank for rank in self.ranks if rank not in victims])
        steps = [victim.shared.step for victim in victims]
        bring_back()
        for victim, step in zip(victims, steps, strict=True):
            assert "PeerLostError" in (report := victim.report()), report
            assert victim.shared.step <= step + 1, "TWO LIVE VERSIONS"
        self._replace(victims)

    def _cut(self, host, is_dead):
        victims = [rank for rank in self.ranks if rank.host is host]
        host.cut_off()
        if not is_dead:
            self._leave_behind(victims, host.filter_input)
            return
        for process in [victim.process for victim in victims] + [m for m, at in self._masters().items() if at is host]:
            process.kill()
        self.await_progress([rank for rank in self.ranks if rank not in victims])
        host.filter_input()
        self._replace(victims)

    def strike(self, fault):
        """Returns the number of faults."""
        dice, trap = self.dice, list(_TRAPS).index(fault) + 1 if fault in _TRAPS else 0
        in_order = sorted(self.ranks, key=lambda rank: rank.shared.rank)
        victim, second = dice.sample(in_order[self.kind == "steady" :], 2)
        time.sleep(dice.uniform(0, 0.02))
        match fault:
            case "kill" | "rank 0":
                self._replace([victim if fault == "kill" else in_order[0]])
            case "two at once":
                second.signal(signal.SIGKILL)
                self._replace([victim, second])
                return 2
            case "in the vote":
                victim.shared.trap = trap
                self._await_end(victim)
                self._replace([victim])
            case "in regrouping":
                second.shared.trap = trap
                self._replace([victim])
                self._await_end(second)
                self._replace([second])
                return 2
            case "as donor" | "as newcomer":
                return self._strike_transfer(victim, trap, fault == "as donor")
            case "pause" | "freeze":
                victim.signal(signal.SIGSTOP)
                if fault == "freeze":
                    self._leave_behind([victim], lambda: victim.signal(signal.SIGCONT))
                else:
                    time.sleep(dice.uniform(0, LIVENESS / 4))
                    victim.signal(signal.SIGCONT)
            case "reset":
                victim = dice.choice(
                    [rank for rank in self.ranks if rank.host is not self.hosts[3 + (not self.master)]]
                )
                victim.shared.trap = trap
                self.await_progress()
                victim.shared.trap = 0
            case "host" | "partition":
                self._cut(victim.host, fault == "host")
            case "master" if self.master:
                self.master.kill()
                self._start_master()
            case "master" | "master and rank 0":
                self._await_master()[0].kill()
                self._replace(in_order[: fault != "master"])
                return 1 + (fault != "master")
            case "master's processes":
                master, host = self._await_master()
                master.kill()
                self._replace([rank for rank in self.ranks if rank.host is host])
            case "master's host" | "master cut off":
                self._cut(self._await_master()[1], fault == "master's host")
        return 1

    def _strike_transfer(self, victim, trap, strikes_donor):
        holders = [rank for rank in self.ranks if rank is not victim]
        for holder in holders if strikes_donor else ():
            holder.shared.trap = trap
        self._replace([victim], 0 if strikes_donor else trap)
        until(lambda: not all(rank.process.is_alive() for rank in self.ranks), "a death in the transfer: HANG")
        for holder in holders:
            holder.shared.trap = 0
        time.sleep(0.1)  # the next donor may have met its trap too
        dead = [rank for rank in self.ranks if not rank.process.is_alive()]
        assert all(rank.process.exitcode == -signal.SIGALRM for rank in dead), [rank.report() for rank in dead]
        self._replace(dead)
        return 1 + len(dead)

    def _await_master(self):
        """The embedded master that every rank attends, and its host."""

        def attended():
            for process, host in self._masters().items():
                with contextlib.suppress(OSError):
                    if self._serves_all(process):
                        return process, host
            return None

        return until(attended, "a master: HANG", PATIENCE)

    def _serves_all(self, process):
        """It watches the port of each rank that it has greeted."""
        table = Path(f"/proc/{process.pid}/net")
        own = {os.readlink(link) for link in Path(f"/proc/{process.pid}/fd").iterdir() if link.exists()}
        rows = [line.split() for name in ("tcp", "tcp6") for line in (table / name).read_text().splitlines()[1:]]
        return sum(row[3] == "01" and f"socket:[{row[9]}]" in own for row in rows) >= 2 * len(self.ranks)

    def can_go_on(self):
        """Whether a majority would be left without any one host."""
        return self.kind != "moving" or len(self.ranks) > 4

    def usage(self):
        first = min(self.ranks, key=lambda rank: rank.shared.rank)
        time.sleep(1.5)  # for the watches on the ports of the lost to end
        processes = {"rank": psutil.Process(first.process.pid), "master": psutil.Process(self.master.pid)}
        return {name: (process.memory_info().rss, process.num_fds()) for name, process in processes.items()}

    def finish(self):
        self.ranks[0].shared.stop = 1
        reports = [rank.report() for rank in self.ranks]
        count = reports[0][0] if isinstance(reports[0], tuple) else 0
        exact = (count, training.undisturbed(count), sum(range(count)))
        assert reports == [exact] * len(reports), f"WRONG RESULT: {reports}"
        return count

    def describe(self):
        """What the master and the ranks have said, and where the ranks are now."""
        texts = (
            [f"The master (exit code {self.master.popen.poll()}):\n{self.master.stderr[-2000:]}"] if self.master else []
        )
        for rank in self.ranks:
            if rank.process.is_alive():
                rank.signal(signal.SIGUSR1)
                time.sleep(0.5)
            said, shown = (self.lab.directory / f"{rank.process.pid}.err").read_text(), rank.shared
            texts.append(
                f"Rank {shown.rank} of {shown.size}, at step {shown.step}, trap {shown.trap}:\n{said[-10_000:]}"
            )
        return "\n".join(texts)

    def close(self):
        for rank in self.ranks:
            rank.end()
        for host in self.hosts:
            host.filter_input()
        self.lab.close()


def run_job(lab, hosts, kind, dice, wanted, tally):
    job, faults, fault, before = Job(lab, hosts, kind, dice), 0, "the start", None
    try:
        job.await_progress()
        while faults < wanted and job.can_go_on():
            (fault,) = dice.choices(list(FAULTS[kind]), list(FAULTS[kind].values()))
            faults += (count := job.strike(fault))
            tally[kind, fault] += count
            job.await_progress()
            if faults % 100 < count:
                print(f"{kind}: {faults} faults so far", flush=True)
            if kind == "steady" and not before and faults >= wanted / 5:
                before = job.usage()
        for name, (memory, descriptors) in job.usage().items() if before else ():
            print(f"{name}: {before[name][0] / 2**20:.1f} MiB and {before[name][1]} descriptors, ", end="")
            print(f"and after {faults} faults {memory / 2**20:.1f} MiB and {descriptors}", flush=True)
            assert memory < before[name][0] + MOST_GROWTH and descriptors <= before[name][1] + MOST_DESCRIPTORS, "LEAK"
        tally["steps", "committed"] += job.finish()
        return faults
    except AssertionError as error:
        raise AssertionError(f"{kind}, after {faults} faults, in '{fault}': {error}\n{job.describe()}") from None
    finally:
        job.close()


def soak(kind, wanted, seed):
    """Returns how many faults of each kind were met, and what went wrong."""
    tally, dice = collections.Counter(), random.Random(f"{kind} {seed}")
    with tempfile.TemporaryDirectory() as directory, Network(Path(directory)) as network, Lab(Path(directory)) as lab:
        hosts = [network.host() for _ in range(6)]
        try:
            while wanted > 0:
                wanted -= run_job(lab, hosts, kind, dice, wanted, tally)
        except AssertionError as failure:
            print(failure, flush=True)
            return tally, [str(failure)]
    return tally, []


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=list(FAULTS), help="one kind of job")
    arguments = parser.parse_args()
    if reason := Network.why_not():
        return f"cannot run: {reason}"
    shares = {arguments.only: 1} if arguments.only else SHARES
    wanted, started = [max(1, round(arguments.faults * share)) for share in shares.values()], time.monotonic()
    with ProcessPoolExecutor(len(shares), _FORK) as lanes:
        results = list(lanes.map(soak, shares, wanted, [arguments.seed] * len(shares)))
    tally, failures = sum((t for t, _ in results), collections.Counter()), [f for _, some in results for f in some]
    steps = tally.pop(("steps", "committed"), 0)
    for (kind, fault), count in sorted(tally.items()):
        print(f"{kind}: {fault}: {count}")
    print(
        f"{tally.total()} faults and {steps} steps in {time.monotonic() - started:.0f} s; {len(failures)} jobs failed"
    )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
