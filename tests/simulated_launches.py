"""Seeded histories of several launches on one master: names, newcomers, leases, partitions and restarts.

Launches have equal or different names, or none. Each is whole, with an identity, or is made of pods that share only a
name. Processes are replaced at any moment, also those that still live. All the rest is as in `simulated_steps`.
The checks:

- No mixing: every value carries the mark of its launch, and a call returns no other.
- No fork: while one attempt commits, no rank of another under its name could. An attempt that has been overtaken never
  commits again, unless a restart has made the master forget that.
- No loss in silence: no whole launch ends well without having trained.
- No hang, and no refusal without a rival.
"""

import collections
import dataclasses

from meshkit.elastic.progress import LoopArguments

import simulated_steps
import simulation
from simulated_steps import STANDALONE, STEPS

PATIENCE = 150.0


@dataclasses.dataclass(eq=False)
class Launch:
    name: str | None
    # Pods have none.
    identity: str
    hosts: list[int]

    @property
    def key(self):
        """What makes processes one job."""
        return self.name or self.identity


class Rank(simulated_steps.Rank):
    def __init__(self, world, launch, rank, host):
        super().__init__(world, rank, host)
        self.launch, self.started_at, self.refusal = launch, world.now, None

    @property
    def posts(self):
        return self.world.posts_by_attempt[self.formed and self.formed.attempt]

    def hello(self):
        opening = super().hello()
        hello = opening.hello
        # Launches that nobody has named all have torchrun's usual port.
        hello.job, hello.is_named = self.launch.name or "127.0.0.1:29500", bool(self.launch.name)
        hello.launch, hello.process_age = self.launch.identity, self.world.now - self.started_at
        return opening

    def handle(self, message):
        if message.refusal.start_anew:
            self.is_spare = False
            self.world.disconnect(self)
            return
        if message.HasField("refusal") and not self.formed:
            self.refusal = message.refusal
            self.world.check_refusal(self)
        super().handle(message)

    def _sum(self, value):
        marked = yield self._gather("all_reduce", (self.launch, value))
        launches = {launch for launch, _ in marked}
        assert len({launch.key for launch in launches}) == 1, "TWO LAUNCHES IN ONE CALL"
        assert len({launch for launch in launches if launch.identity}) <= 1, "TWO LAUNCHES IN ONE CALL"
        return sum(value for _, value in marked)


class World(simulated_steps.World):
    def __init__(self, seed):
        super().__init__(seed)
        self.mode, self.size, self.rejects = STANDALONE, self.random.randint(2, 3), self.random.random() < 0.2
        self.hosts, self.first_host, self.arguments = [1, 2, 3, 4], STANDALONE, LoopArguments(STEPS, 1, self.size + 1)
        self.servers = {STANDALONE: simulated_steps.Server(self, STANDALONE, is_first=True)}
        self.ranks, self.launches = [], []
        self.posts_by_attempt = collections.defaultdict(dict)
        self._founders = collections.defaultdict(dict)  # by attempt, then by rank
        # By name: the attempts that have committed under it since the master started, in order.
        self._versions = collections.defaultdict(list)

    def play(self):
        for _ in range(self.random.randint(1, 3)):
            self._launch()
        calm_at, rate = self.now + self.random.choice([5, 15, 30]), self.random.choice([0.05, 0.15, 0.3])
        while self.now < calm_at or any(rank.fate == "alive" and rank.formed for rank in self.ranks):
            self.is_stormy = self.now < calm_at
            if self.now >= calm_at + PATIENCE:
                running = [rank for rank in self.ranks if rank.fate == "alive" and rank.formed]
                assert all(map(self._waits_aloud, running)), "HANG"
                break
            if self.now >= calm_at + PATIENCE / 2:
                self._time_joins_out()
            if self.is_stormy and self.random.random() < rate:
                self._strike()
            self._tick()
        self._check_relaunch()
        return self.tally

    def _time_joins_out(self):
        """Ends the processes that are still joining, as `await_formation` does. Only a spare with a master waits on.

        One that has missed its Formed may be in the view of ranks that have had theirs.
        """
        for rank in self.ranks:
            if rank.fate == "alive" and not rank.formed and not (rank.is_spare and rank.stream):
                self._kill(rank)

    def _launch(self, name=None):
        dice = self.random
        name = name or dice.choice(["training", "training", "training", "other", None, None])
        identity = "" if name and dice.random() < 0.4 else f"launch {len(self.launches)}"
        launch = Launch(name, identity, dice.sample(self.hosts, dice.randint(1, 2)))
        self.launches.append(launch)
        self.tally["launches"] += 1
        for rank in range(self.size):
            self._start(launch, rank, launch.hosts[rank % len(launch.hosts)])

    def _start(self, launch, rank, host):
        if host not in self.dead_hosts:
            process = Rank(self, launch, rank if launch.identity else -1, host)
            process.redials_at = self.now + self.random.choice([0, 0, 0.5, 2])

    # ---- What a single job's world decides otherwise ----

    def founders(self, formed):
        return dict(self._founders[formed.attempt])

    def may_run(self, rank):
        return True

    def _carry_out(self, server):
        for effect in server.master.effects:
            message = getattr(effect, "message", None)
            if message and message.HasField("formed") and not message.formed.view.id:
                founders = self._founders[message.formed.attempt]
                founders.update({peer.rank: self.ranks[peer.pid - 1] for peer in message.formed.peers})
        super()._carry_out(server)

    def _kill_master(self, server):
        super()._kill_master(server)
        self._versions.clear()

    def _strike(self):
        dice = self.random
        fault = dice.choices(["launch", "replace", "replace all", "other"], [2, 2, 1.5, 6])[0]
        launch = dice.choice(self.launches)
        if fault == "launch" and len(self.launches) < 6:
            self._launch()
        elif fault == "replace":
            self.tally[fault] += 1
            self._start(launch, dice.randrange(self.size), dice.choice(self.hosts))
        elif fault == "replace all":  # as a scheduler does that has lost touch with the job's hosts
            self.tally[fault] += 1
            until = self.now + dice.choice([2, 4, 8]) * simulation.LIVENESS
            for host in launch.hosts:
                self.cuts.setdefault(frozenset([host, STANDALONE]), (self.now, until))
            for rank in range(self.size):
                self._start(launch, rank, dice.choice([host for host in self.hosts if host not in launch.hosts]))
            if STANDALONE in self.servers and dice.random() < 0.3:  # the same outage may take the master with it
                self._kill_master(self.servers[STANDALONE])
        elif fault == "other":
            super()._strike()

    def _has_a_job(self):
        return False  # so that no process arrives without a launch

    # ---- The checks ----

    def check_one_version(self, rank, view):
        """`note_verdict` looks at what the script sees."""

    def check_verdicts(self, rank):
        view = rank.membership.view
        for (before, _), verdicts in self.verdicts.items():
            if before == (rank.formed.attempt, view.group):
                given = {verdict for other, verdict in verdicts.items() if other.membership.view.id == view.id}
                assert len(given) <= 1, "SPLIT VERDICT"

    def note_verdict(self, rank, view, step, committed):
        attempt, versions = rank.formed.attempt, self._versions[rank.launch.key]
        super().note_verdict(rank, (attempt, view), step, committed)
        if not committed:
            return
        for other in self.ranks:
            if other.launch.key == rank.launch.key and other.is_running and other.formed:
                could_commit = other.membership.lease.allows_commit(self.now) and not other.membership.expelled
                assert other.formed.attempt == attempt or not could_commit, "TWO VERSIONS COMMIT"
        assert attempt not in versions[:-1], "TWO VERSIONS COMMIT: an earlier one has come back"
        if attempt not in versions:
            self.tally["versions that follow another"] += bool(versions)
            versions.append(attempt)

    def check_ending(self, rank, error):
        self.tally["ranks finished"] += error is None
        self.tally["ranks superseded"] += "has started anew" in str(error)

    def check_refusal(self, rank):
        self.tally["dismissals" if rank.refusal.dismissed else "refusals"] += 1
        others = [other for other in self.ranks if other is not rank and other.launch.key == rank.launch.key]
        if rank.refusal.dismissed:
            jobs = [other.formed.launch for other in others if other.outcome == "finished"]
            assert any(rank.launch.identity in ("", job) for job in jobs), "A LAUNCH ENDS WELL UNTRAINED"
        elif not (rank.is_spare or rank.refusal.expelled):
            rivals = [o for o in others if o.launch is not rank.launch or o.launch_rank == rank.launch_rank]
            rivals += [other for other in others if other.launch_rank in rank.refusal.ranks][1:]
            assert rivals, f"REFUSED WITHOUT A RIVAL: {rank.refusal.reason}"

    def _check_relaunch(self):
        """Once all hosts have fallen silent, a launch under any name starts by itself, and finishes."""
        self.is_stormy, self.cuts, self.feuds = False, {}, set()
        self.dead_hosts |= dict.fromkeys(self.hosts, self.now)
        for rank in self.ranks:
            self._kill(rank)
        self.hosts, before = [5, 6], len(self.ranks)
        self._launch("training")
        give_up = self.now + PATIENCE
        while any(rank.fate == "alive" for rank in self.ranks) and self.now < give_up:
            self._tick()
        outcomes = [rank.outcome or rank.refusal for rank in self.ranks[before:]]
        assert outcomes == ["finished"] * self.size, f"THE RELAUNCH FAILS: {outcomes}"


def play(seeds):
    return simulation.play(seeds, World)
