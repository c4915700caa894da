"""Real jobs of the manual's torch script that meet fault after fault at random, and must end as one process does.

| Job | Hosts | Master | What it is for |
|---|---|---|---|
| one host | one | embedded | shared memory, and a master that any rank starts again |
| hosts | namespaces | standalone | whole hosts, partitions, reset links and restarts |
| steady | namespaces | standalone | one rank and the master are spared; their memory and descriptors must stay flat |
| moving | namespaces | embedded | the master's host is lost or cut off, again and again. Then a new job begins |
| launchers | namespaces | standalone | a `meshkit run` on each host, which replaces its ranks; whole hosts |

Only a rank that was struck may end early. After each round the job must be whole again, and make progress.
"""

import argparse
import collections
import contextlib
import ctypes
import faulthandler
import gc
import mmap
import multiprocessing
import os
import pickle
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
import torch
import torch._dynamo  # the optimizer imports it

import meshkit
import meshkit.client.client  # or each newcomer would spend most of its life on this
from meshkit.elastic import step_loop, transfer
from meshkit.runtime.communicator import Communicator

import torch_training
import training
from harness import BIN, Lab, free_port, until
from network import Network

LIVENESS, PATIENCE, BALLAST, EVERY = 3, 60, 200_000, 4
# Of a process, from the end of the first fifth of its job's faults to the last.
MOST_GROWTH, MOST_DESCRIPTORS = 4 << 20, 4
_FORK = multiprocessing.get_context("fork")

_ANYWHERE = {"kill": 6, "two at once": 4, "in the vote": 4, "in regrouping": 4, "as donor": 2, "as newcomer": 2}
_ANYWHERE |= {"in a backward pass": 4, "in a task": 3, "break": 2, "exit": 2, "pause": 1, "freeze": 0.5}
FAULTS = {
    "one host": _ANYWHERE | {"rank 0": 3, "master": 1, "master and rank 0": 1},
    "hosts": _ANYWHERE | {"rank 0": 3, "master": 1, "reset": 2, "host": 0.7, "partition": 0.7},
    "steady": {name: weight for name, weight in _ANYWHERE.items() if name != "as donor"} | {"reset": 2},
    "moving": {"master's host": 3, "master's processes": 3, "master cut off": 3, "master": 2, "kill": 1, "reset": 1},
    "launchers": {"kill": 2, "break": 1, "exit": 1, "freeze": 1, "host": 2},
}
SHARES = {"one host": 0.38, "hosts": 0.28, "steady": 0.28, "moving": 0.05, "launchers": 0.01}
_TRAPS = {"in the vote": (step_loop.StepLoop, "conclude"), "in regrouping": (Communicator, "agree_on_next_view")}
_TRAPS |= {"in a backward pass": (torch.Tensor, "backward")}
_TRAPS |= {"in a task": (torch_training.Training, "evaluate_and_save")}
_TRAPS |= {"as donor": (transfer, "send"), "as newcomer": (transfer, "receive"), "reset": None}
_LEAVERS = ["break", "exit"]


class Shared(ctypes.Structure):
    """What a rank shows, and what it is told."""

    _fields_ = [(name, ctypes.c_long) for name in ("step", "rank", "size", "trap", "stop", "leaves", "seed", "pid")]


def set_trap(shared, number, owner, name):
    """Once it is armed, the process dies at a random moment of that function."""
    function = getattr(owner, name)

    def trapped(*arguments):
        if shared.trap == number:
            longest = {"conclude": 3e-4, "backward": 4e-3, "evaluate_and_save": 4e-3}.get(name, 2e-2)
            signal.setitimer(signal.ITIMER_REAL, random.Random().uniform(1e-5, longest))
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
    try:
        pipe.send(train(shared))
    except BaseException:
        pipe.send(traceback.format_exc())
    meshkit.shutdown()


def train(shared):
    """Only the first rank 0 has the right weights to begin with."""
    job, size = torch_training.Training(seed=shared.seed), int(os.environ["SOAK_SIZE"])
    job.state["ballast"] = np.zeros(BALLAST, int)
    for step in meshkit.steps(job.state):
        with step:
            if step.regrouped:
                meshkit.assert_same([job.model.state_dict(), job.state["gradients"]])
            if shared.trap == len(_TRAPS) and training.reset_links():
                shared.trap = 0
            time.sleep(0.01 if meshkit.world_size() == size else 0.1)  # a newcomer needs the cores
            indices, stops = zip(*meshkit.all_gather((job.work(step), shared.stop)), strict=True)
        if step.committed:
            job.apply([index for part in indices for index in part])
            job.state["ballast"][step.number % BALLAST] += step.number
            if step.number % EVERY == EVERY - 1:
                step.retry(job.evaluate_and_save, "saved.pt")
            shared.rank, shared.size, shared.step = meshkit.rank(), meshkit.world_size(), step.number
            if shared.leaves == _LEAVERS.index("exit") + 1:
                sys.exit()
            if any(stops) or shared.leaves:
                break
    meshkit.barrier()
    return step.number + 1, job.result(), int(job.state["ballast"].sum())


def oracle(count):
    """In a process of its own, since none that has used meshkit can fork ranks."""
    with ProcessPoolExecutor(1, _FORK, lambda: os.environ.update(MESHKIT_WORLD_SIZE="1")) as alone:
        return alone.submit(torch_training.undisturbed, count, EVERY).result()


class Rank:
    def __init__(self, job, number, host, seed, trap=0):
        self.number, self.host, self.shared = number, host, _FORK.RawValue(Shared, -1, -1, 0, trap, 0, 0, seed)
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
        self.variables["SOAK_SIZE"] = len(layout)
        self.master = None
        if kind in ("hosts", "steady"):
            self._start_master()
            self.variables |= {"MESHKIT_MASTER": self.master.address, "MESHKIT_JOB": "soak"}
        else:
            address = self.hosts[0].address if kind == "moving" else "127.0.0.1"
            self.variables |= {"MASTER_ADDR": address, "MASTER_PORT": free_port()}
        self.ranks = [Rank(self, number, self.hosts[host], number) for number, host in enumerate(layout)]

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
                self.ranks.append(Rank(self, victim.number, victim.host, 1, trap))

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
            case "break" | "exit":
                victim.shared.leaves = _LEAVERS.index(fault) + 1
                report = victim.report()
                assert ("has left the job" if fault == "break" else "SystemExit") in report, report
                self._replace([victim])
            case "in the vote" | "in a backward pass" | "in a task":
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
        return check_results([rank.report() for rank in self.ranks])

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


def be_a_launched_rank(directory):
    """It shows itself, and leaves its result, in files that are named for its process."""
    stem = Path(directory, str(os.getpid()))
    stem.with_suffix(".draft").write_bytes(Shared(step=-1, rank=-1, seed=int(os.environ["SOAK_SEED"]), pid=os.getpid()))
    shared = mapped(stem.with_suffix(".draft").rename(stem.with_suffix(".shared")))
    stem.with_suffix(".result").write_bytes(pickle.dumps(train(shared)))


def mapped(file):
    with file.open("r+b") as opened:
        return Shared.from_buffer(mmap.mmap(opened.fileno(), 0))


class LaunchedJob:
    """Two hosts with two ranks each. Its faults are slow, since each replacement imports torch."""

    def __init__(self, lab, hosts, kind, dice):
        self.lab, self.dice, head = lab, dice, hosts[0]
        flags = ("--host", head.address, "--liveness-timeout", 2 * LIVENESS, "--report-dir", "none")
        self.master = lab.master(*flags, port=20000, prefix=head.prefix)
        self.launchers = {host: self._launch(host, 0) for host in hosts[1:3]}
        self.ranks, self._struck = {}, set()  # by pid

    def _launch(self, host, seed):
        variables = {"MESHKIT_MASTER": self.master.address, "MESHKIT_JOB": "soak", "MESHKIT_WORLD_SIZE": 4}
        variables |= {"MESHKIT_LIVENESS_TIMEOUT": 2 * LIVENESS, "SOAK_SEED": seed, "SOAK_SIZE": 4}
        command = [BIN / "meshkit", "run", "-n", 2, "--respawn", 1000, __file__, "--rank-in", self.lab.directory]
        return self.lab.start(command, prefix=host.prefix, **variables)

    def await_progress(self):
        then = max([rank.step for rank in self.ranks.values()], default=0)

        def goes_on():
            for file in self.lab.directory.glob("*.shared"):
                if int(file.stem) not in self._struck | self.ranks.keys():
                    self.ranks[int(file.stem)] = mapped(file)
            assert all(launcher.running for launcher in self.launchers.values()), "A LAUNCHER HAS ENDED"
            assert all(map(psutil.pid_exists, self.ranks)), "A SOUND RANK IS LOST"
            return len(self.ranks) == 4 and all(rank.step > then + 1 and rank.size == 4 for rank in self.ranks.values())

        until(goes_on, "progress: HANG", 2 * PATIENCE)

    def strike(self, fault):
        victims = [self.dice.choice(sorted(self.ranks))]
        time.sleep(self.dice.uniform(0, 0.02))
        if fault in _LEAVERS:
            self.ranks[victims[0]].leaves = _LEAVERS.index(fault) + 1
        elif fault == "host":
            host = self.dice.choice(list(self.launchers))
            victims = [pid for pid in self.ranks if psutil.Process(pid).ppid() == self.launchers[host].pid]
            host.cut_off()
            self.launchers[host].kill()  # its ranks die with it
            others = [rank for pid, rank in self.ranks.items() if pid not in victims]
            until(lambda: all(rank.size == 2 for rank in others), "the other host to go on: HANG", PATIENCE)
            host.filter_input()
            self.launchers[host] = self._launch(host, 1)
        else:
            os.kill(victims[0], signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        self._struck.update(victims)
        self.ranks = {pid: rank for pid, rank in self.ranks.items() if pid not in victims}
        return 1

    def can_go_on(self):
        return True

    def finish(self):
        next(iter(self.ranks.values())).stop = 1
        for launcher in self.launchers.values():
            launcher.succeed()
        return check_results([pickle.loads((self.lab.directory / f"{pid}.result").read_bytes()) for pid in self.ranks])

    def describe(self):
        return "\n".join(process.stderr[-10_000:] for process in (self.master, *self.launchers.values()))

    def close(self):
        self.lab.close()


def check_results(reports):
    """Returns the number of steps."""
    assert all(isinstance(report, tuple) for report in reports), f"NO RESULT: {reports}"
    expected = oracle(count := reports[0][0])
    for steps, result, ballast in reports:
        assert (steps, ballast) == (count, sum(range(count))), f"WRONG RESULT: {reports}"
        assert np.array_equal(result[0], reports[0][1][0]), "THE REPLICAS DIFFER"
        torch_training.assert_close(result, expected)
    return count


def run_job(lab, hosts, kind, dice, wanted, tally):
    job = (LaunchedJob if kind == "launchers" else Job)(lab, hosts, kind, dice)
    faults, fault, before = 0, "the start", None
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
    parser.add_argument("--rank-in", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.rank_in:
        return be_a_launched_rank(arguments.rank_in)
    gc.freeze()  # or each rank would scan, and so copy, all of torch
    if reason := Network.why_not():
        return f"cannot run: {reason}"
    shares = {arguments.only: 1} if arguments.only else SHARES
    if arguments.faults * shares.get("launchers", 1) < 0.5:  # its start alone would outlast the other jobs
        shares = {kind: share for kind, share in shares.items() if kind != "launchers"}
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
