"""Seeded histories of calls, deaths, delays, restarts and shrinks, with no I/O and no clock.

The master, and each rank's group state, driver, wait reporter, membership and watchdog, are the real ones. The
streams, the links and the scripts are simulated: a collective is each rank's posting of a value to all the others.
"""

import argparse
import collections
import importlib
import itertools
import math
import os
import random
import sys
import time
import types
from concurrent.futures import ProcessPoolExecutor

from meshkit.client import actions as client
from meshkit.client.membership import Membership
from meshkit.client.watchdog import TICK, Watchdog
from meshkit.collectives.view_change import change_view
from meshkit.core.call import COLLECTIVE, RECEIVE, SEND, VIEW_CHANGE, Call, TimeoutMode, ViewChange
from meshkit.core.driver import Driver, WaitReporter
from meshkit.core.group_state import GroupState
from meshkit.core.topology import Topology
from meshkit.core.view import View, derive_id
from meshkit.core.waiting import any_ready
from meshkit.errors import JoinError, MeshError, MeshTimeoutError
from meshkit.master import effects as master
from meshkit.master.state_machine import Master
from meshkit.process.stacks import Site
from meshkit.settings import Settings
from meshkit.transport.link import LinkPath, Until
from meshkit.v1 import master_pb2 as pb

LIVENESS = 3.0
SETTINGS = Settings(liveness_timeout=LIVENESS, stall_warning=2.0)
# After the last fault, every rank that lives must have ended by this time.
PATIENCE = 60.0
# What the master knows of a rank's calls may be this old.
ANSWER_TIME = 0.5


class Stream:
    """Ordered both ways. What is on its way when it breaks is lost."""

    def __init__(self, number):
        self.number, self.up, self.down = number, collections.deque(), collections.deque()
        self.is_greeted = False


class Group:
    """A rank's side of one view. To its calls it is the work queue."""

    def __init__(self, rank, view):
        self.state = GroupState(view, rank.id, announce=rank.membership.leave_group)
        self.reporter = WaitReporter(self.state, lambda waits: rank.watchdog.set_waits(view.id, waits))
        self.driver = Driver(self.state, self.reporter, refuse=None)
        self.topology = Topology(view.members.index(rank.id), view.members)
        self.scope = types.SimpleNamespace(turns=self, state=self.state, topology=self.topology)
        self.complete = self.state.complete

    def begin(self, call):
        self.state.open(call)
        return True

    def call(self, kind, sequence, verb, peers=()):
        call = (
            ViewChange(self.scope, sequence, verb, "", None)
            if kind is VIEW_CHANGE
            else Call(self.scope, sequence, verb, "", kind)
        )
        call.peers, call.site, call.can_refuse = peers, Site("train.py", 1), False
        return call


class Rank:
    def __init__(self, world, number):
        self.world, self.id = world, number
        self.fate = "alive"  # or frozen, killed, left
        # Whether it has been killed or frozen; and the views that it has broken for a reason of its own.
        self.has_failed, self.gave_up_in = False, set()
        # The departure that has ended its last call, if one has.
        self.abort_reason = None
        # When it was last frozen or without a master.
        self.unheard_at = -math.inf
        self.effects = []
        self.membership = Membership(self.effects, world.now)
        self.membership.rank = number
        self.watchdog = Watchdog(self.membership, SETTINGS, lambda peer: True, self.effects)
        self.stream = self.formed = self.group = self.call = None
        self.wakes_at = self.redials_at = self.frozen_at = 0.0
        self.script = self._script()
        self.closed = set()
        # The calls that it has come to, by sequence and number. A kill takes back a value on its way, but not this.
        self.came_to = set()

    @property
    def posts(self):
        return self.world.posts

    # ---- The script ----

    def _script(self):
        """Yields a call, or a time to compute for. Every rank's dice for a view fall alike."""
        world, view = self.world, View.first(len(self.world.ranks))
        while True:
            self.group, dice = Group(self, view), random.Random(world.seed ^ view.id)
            try:
                for step in range(dice.randint(1, 4)):
                    yield from self._step(view, step, dice)
                return
            except MeshError as error:
                world.check_culprit(self, view, error)
            if not self.group.state.error:
                self.gave_up_in.add(view.id)
            call = self.group.call(VIEW_CHANGE, derive_id(view.id, "next view"), "shrink")
            call.steps = change_view(call, self.membership.next_views)
            successor = yield call
            world.check_view(self, view, successor)
            self.group.state.close()
            self.closed.add(view.id)
            view = successor

    def _step(self, view, step, dice):
        world, group, own = self.world, self.group, self.group.topology.rank
        source, target = dice.randrange(len(view.members)), dice.randrange(len(view.members))
        has_message, has_timeout, crosses = dice.random() < 0.3, dice.random() < 0.1, dice.random() < 0.1
        if world.is_stormy and world.random.random() < 0.25:
            yield world.random.choice([TICK, 1, 2.5])
        if world.is_stormy and world.random.random() < 0.02:
            self.gave_up_in.add(view.id)
            if world.random.random() < 0.5:
                raise ValueError("a bad batch")
            group.state.interrupt(group.call(COLLECTIVE, 0, "barrier"), KeyboardInterrupt())
            self.abort_reason = None  # one that came for an earlier call, which then completed
        if has_message and source != target and own in (source, target):
            sequence = group.state.messages(source, target)
            if crosses and world.is_stormy and own == source:
                world.cycles[view.id].update([self.id, view.members[target]])
                yield self._receive(group.state.messages(target, source), target)
            if own == source:
                call = group.call(SEND, sequence, "send", [target])
                call.steps = self._post(call, step, [view.members[target]], [])
                yield call
            else:
                while (received := (yield from self._poll(sequence, source, has_timeout and not crosses))) is None:
                    pass
                assert received == step, "WRONG RESULT"
        call = group.call(COLLECTIVE, group.state.collectives, "all_gather")
        call.steps = self._post(call, (view.id, step), view.members, view.members)
        if has_timeout and world.is_stormy:
            call.timeout, call.deadline = 1, world.now + 1
        assert (yield call) == [(view.id, step)] * len(view.members), "WRONG RESULT"

    def _poll(self, sequence, source, has_timeout):
        call = self._receive(sequence, source)
        if has_timeout:
            call.timeout, call.deadline, call.timeout_mode = 0.5, self.world.now + 0.5, TimeoutMode.POLLS
        try:
            return (yield call)
        except MeshTimeoutError:
            if self.group.state.error:
                raise
            return None

    def _receive(self, sequence, source):
        call, state = self.group.call(RECEIVE, sequence, "recv", [source]), self.group.state

        def steps():
            self.group.begin(call)
            number = state.completed.get(sequence, 0) + 1
            value = yield from self._await(state.view, sequence, number, state.view.members[source])
            state.completed[sequence] = number
            return value

        call.steps, call.timeout_mode = steps(), TimeoutMode.FAILS_ALONE
        return call

    def _post(self, call, value, targets, sources):
        self.group.begin(call)
        world, view, values = self.world, self.group.state.view, []
        self.came_to.add((call.sequence, call.number))
        for target in targets:
            delay = world.random.choice([0, 0, 0, 0, TICK, 1]) if world.is_stormy and target != self.id else 0
            self.posts[call.sequence, call.number, self.id, target] = (value, world.now + delay)
        for source in sources:
            values.append((yield from self._await(view, call.sequence, call.number, source)))
        return values

    def _await(self, view, sequence, number, source):
        world, peer, key = self.world, self.world.ranks[source], (sequence, number, source, self.id)

        def outlook():
            if key in world.posts:
                return None if world.posts[key][1] <= world.now else LinkPath.DIRECT
            return LinkPath.CLOSED if peer.fate in ("killed", "left") or view.id in peer.closed else LinkPath.DIRECT

        while path := outlook():
            yield (Until(lambda path=path: outlook() is not path, source, path),)
        return world.posts[key][0]

    # ---- What the work queue and the client's shell do ----

    def run(self):
        now = self.world.now
        while self.fate == "alive" and now >= self.wakes_at:
            if call := self.call:
                driver = self.group.driver
                driver.apply_aborts()
                if not call.done:
                    driver.end_if_refused(call)
                if not call.done and (not call.blocked_on or any_ready(call.blocked_on)):
                    driver.advance(call)
                if not call.done:
                    self.group.reporter.threatened = self.membership.threatens(self.group.state.view)
                    self.group.reporter.report([call], [(call, call)] if now >= call.deadline else [], now)
                    break
                self.group.reporter.withdraw_all()
            self._resume(call)
        if self.fate == "alive":
            self.settle()

    def _resume(self, call):
        try:
            wanted = self.script.throw(call.error) if call and call.error else self.script.send(call and call.result)
        except StopIteration:
            self.leave(None)
        except (MeshError, ValueError) as error:
            assert isinstance(error, ValueError) or self.has_failed or self.world.had_long_outage, error
            self.leave(error)
        else:
            self.call = wanted if isinstance(wanted, Call) else None
            self.wakes_at = 0 if self.call else self.world.now + wanted

    def settle(self):
        world, entered = self.world, None
        if self.call and self.group.reporter.is_stuck and not self.call.polls:
            waits = [{wait.sequence: wait.number} for wait in self.watchdog.waits]
            entered = self.membership.with_closed_groups([self.group.state.entered(), *waits])
        self.watchdog.tick(world.now, entered)
        self._carry_out()

    def _carry_out(self):
        world = self.world
        effects, self.effects[:] = list(self.effects), []
        for effect in effects:
            match effect:
                case client.SendToMaster(message) if self.stream and self.stream.is_greeted:
                    self.stream.up.append(message)
                case client.Gossip(departure):
                    world.gossip(self, departure)
                case client.ProbePeer(peer, _):
                    self.watchdog.on_probe(peer, world.ranks[peer].fate in ("alive", "frozen"), world.now)
                case client.AbortWait(wait, departure):
                    self._note_abort(wait, departure)
                    wait.group.aborts.append((wait, departure))

    def _note_abort(self, wait, departure):
        self.abort_reason = departure
        if departure.kind == pb.Departure.TIMED_OUT and departure.rank == self.id:
            posts = {m: self.posts.get((wait.sequence, wait.number, m, self.id)) for m in wait.parties}
            late = {member for member, post in posts.items() if post is None or post[1] >= wait.call.deadline}
            # The master names all those of which it has no word. If all have come, it names all that do not wait.
            unheard = {member for member in posts if self.world.ranks[member].unheard_at >= wait.since}
            unheard |= {m for m, post in posts.items() if post and post[1] >= wait.call.deadline - ANSWER_TIME}
            have_all_come = all((wait.sequence, wait.number) in self.world.ranks[m].came_to for m in posts)
            may_be_named = set(posts) - {self.id} if have_all_come else late | unheard
            self.world.may_blame[wait.group.view.id] |= may_be_named if late else set()

    def leave(self, error):
        self._carry_out()
        goodbye = self.membership.goodbye([self.group.state.completed], error, "finished")
        self.fate = "left"
        if self.membership.expelled:
            self.world.disconnect(self)
        elif self.stream and self.stream.is_greeted:
            self.stream.up += [pb.FromRank(departure=goodbye), None]
        else:
            self.world.disconnect(self)
            for departure in [*self.membership.first_own_failure(), goodbye]:
                self.world.gossip(self, departure)

    def hello(self):
        versions = {"process": self.id + 1, "max_message_size": 1 << 20}
        size = len(self.world.ranks)
        hello = pb.Hello(rank=self.id, world_size=size, join_id=self.id + 1, liveness_timeout=LIVENESS, **versions)
        if self.formed:
            hello.resume.CopyFrom(pb.Resume(attempt=self.formed.attempt, peer_info=self.peer_info()))
        return pb.FromRank(hello=hello)

    def peer_info(self):
        return pb.PeerInfo(addresses=["there"])

    def handle(self, message):
        match message.WhichOneof("body"):
            case "greeting":
                self.stream.is_greeted = True
                self.membership.connected()
                self.watchdog.connected()
            case "listen":
                self.stream.up.append(pb.FromRank(peer_info=self.peer_info()))
            case "formed":
                self.formed = message.formed
            case "refusal":
                if message.refusal.expelled:
                    assert self.has_failed, "WRONG CULPRIT: a sound rank was expelled"
                    self.membership.expelled = JoinError(message.refusal.reason, message.refusal.ranks)
                self.world.disconnect(self)
            case "state_request":
                entered = self.group.state.entered().get(message.state_request.sequence, 0) if self.group else 0
                state = pb.RankState(sequence=message.state_request.sequence, entered=entered)
                self.stream.up.append(pb.FromRank(rank_state=state))
            case "stall_report":
                self.watchdog.on_stall_report(message.stall_report)
            case "departure":
                self.membership.on_departure(message.departure)
            case "next_view":
                self.membership.on_next_view(message.next_view)
                # The worst moment: some ranks have the view, and others do not.
                self.world.restart_is_due |= self.world.is_stormy and self.world.random.random() < 0.15


class World:
    def __init__(self, seed):
        self.seed, self.random, self.now = seed, random.Random(seed), 1.0
        self.ranks = []
        self.ranks += [Rank(self, number) for number in range(self.random.randint(2, 5))]
        # By sequence, number, source and target: a value, and when it arrives.
        self.posts = {}
        self.is_stormy = self.restart_is_due = self.had_long_outage = False
        self.may_blame = collections.defaultdict(set)  # by view: the ranks that a timeout may name
        self.cycles = collections.defaultdict(set)  # by view: the ranks that receive from each other
        self.tally = collections.Counter()
        self._views = collections.defaultdict(dict)  # by group: what each rank was given
        self._streams, self._numbers = {}, itertools.count()
        self._master, self._master_returns_at = None, 0.0

    def play(self):
        while not all(rank.formed for rank in self.ranks):
            self._tick(runs=False)
        calm_at = self.now + self.random.choice([2, 5, 10])
        while any(rank.fate == "alive" for rank in self.ranks):
            self.is_stormy = self.now < calm_at
            assert self.now < calm_at + PATIENCE, "HANG"
            if self.is_stormy and self.random.random() < 0.3:
                self._strike()
            self._tick(runs=True)
        return self.tally

    # ---- The checks ----

    def check_culprit(self, rank, view, error):
        """Each rank that is blamed has itself done what the abort reason says, in this view."""
        self.tally[type(error).__name__] += 1
        abort_reason, rank.abort_reason = rank.abort_reason, None
        blamed = [self.ranks[view.members[number]] for number in error.ranks]
        if abort_reason is None:
            is_right = not blamed and view.id in rank.gave_up_in
        else:
            is_right = self._is_true(abort_reason, rank, blamed, view)
        assert is_right, f"WRONG CULPRIT: {error}"

    def _is_true(self, abort_reason, rank, blamed, view):
        def is_closed(other):
            return other.fate in ("killed", "left") or view.id in other.closed

        kinds, cycle = pb.Departure, self.cycles[view.id]
        match abort_reason.kind:
            case kinds.DIED:
                return blamed and all(other.fate in ("killed", "left") for other in blamed)
            case kinds.LOST:
                return blamed and all(other.has_failed or other.fate == "left" for other in blamed)
            case kinds.FINISHED | kinds.FAILED:
                return blamed and all(view.id in other.gave_up_in or is_closed(other) for other in blamed)
            case kinds.DEADLOCKED:
                return cycle and {other.id for other in blamed} & cycle
            case kinds.TIMED_OUT:
                # The first rank to time out is checked, and the others repeat its reason.
                return {other.id for other in blamed} <= self.may_blame[view.id]
            case kinds.DISCONNECTED:
                was_expelled = [other.has_failed for other in blamed] == [True]
                return was_expelled or (self.had_long_outage and (not blamed or any(map(is_closed, blamed))))
        return False

    def check_view(self, rank, old, new):
        self.tally["views"] += 1
        for other, members in self._views[old.id].items():
            # A list that only those who are gone have heard of cannot be known to a master that has restarted.
            is_gone = other.fate != "alive" or other.has_failed or rank.has_failed
            assert members == new.members or (is_gone and self.tally["restarts"]), "SECOND LIST OF SURVIVORS"
        self._views[old.id][rank] = new.members
        sound = [n for n in old.members if self.ranks[n].fate == "alive" and not self.ranks[n].has_failed]
        assert rank.has_failed or set(sound) <= set(new.members), "SECOND LIST OF SURVIVORS: a sound rank is left out"

    # ---- The faults ----

    def _strike(self):
        rank = self.random.choice(self.ranks)
        fault = self.random.choices(["kill", "freeze", "reset", "restart"], [2, 1, 2, 1])[0]
        if fault == "restart":
            self._restart()
        elif rank.fate == "alive":
            self.tally[fault] += 1
            rank.has_failed |= fault != "reset"
            if fault == "freeze":
                rank.fate, rank.frozen_at = "frozen", self.now
                rank.thaws_at = self.now + self.random.choice([1, 2 * LIVENESS, math.inf])
                return
            self.disconnect(rank)
            if fault == "kill":
                rank.fate = "killed"
                for key in [key for key, (_, at) in self.posts.items() if key[2] == rank.id and at > self.now]:
                    del self.posts[key]

    def _restart(self):
        self.tally["restarts"] += 1
        self.restart_is_due, self._master = False, None
        self._master_returns_at = self.now + self.random.choice([0, 0, 0, 1, 2 * LIVENESS])
        for rank in self.ranks:
            self.disconnect(rank)

    def disconnect(self, rank):
        if stream := rank.stream:
            rank.stream, rank.redials_at = None, self.now + self.random.choice([0, TICK, 2 * TICK])
            del self._streams[stream.number]
            if rank.fate != "frozen":
                rank.membership.disconnected("simulated", self.now)
            if self._master:
                self._master.dropped(stream.number, self.now)

    def gossip(self, sender, departure):
        for rank in self.ranks:
            if rank is not sender and rank.fate == "alive":
                rank.membership.on_gossip(departure)

    # ---- Time ----

    def _tick(self, runs):
        self.now += TICK
        if self._master is None and self.now >= self._master_returns_at:
            self._master = Master(1 << 20, random_bytes=self.random.randbytes)
        for rank in self.random.sample(self.ranks, len(self.ranks)):
            if rank.fate == "frozen" and self.now >= rank.thaws_at:
                rank.fate = "alive"
                if rank.stream is None:
                    rank.membership.disconnected("simulated", self.now)
            elif rank.fate == "frozen" and self.now >= rank.frozen_at + LIVENESS:  # it has not answered the pings
                self.disconnect(rank)
            if rank.fate != "alive" or rank.membership.disconnected_since is not None:
                rank.unheard_at = self.now
            if rank.fate == "alive":
                disconnected_since = rank.membership.disconnected_since
                self.had_long_outage |= disconnected_since is not None and self.now >= disconnected_since + 1.5
                self._serve(rank, runs)
            if self.restart_is_due:
                self._restart()
        if self._master:
            for stream, rank in list(self._streams.values()):
                # While the storm lasts, the master's tick comes between any two messages.
                while stream.up and rank.stream is stream:
                    if (message := stream.up.popleft()) is None:
                        self.disconnect(rank)
                    else:
                        self._master.receive(stream.number, "there", message, self.now)
                    if self.is_stormy and self.random.random() < 0.3:
                        self._master.tick(self.now)
            self._master.tick(self.now)
            self._carry_out()

    def _serve(self, rank, runs):
        if rank.stream is None and self._master and self.now >= rank.redials_at and not rank.membership.expelled:
            rank.stream = stream = Stream(next(self._numbers))
            self._streams[stream.number] = (stream, rank)
            stream.up.append(rank.hello())
        elif stream := rank.stream:
            stream.up.append(_HEARTBEAT)
            while stream.down and rank.stream is stream:
                rank.handle(stream.down.popleft())
        if runs:
            rank.run()

    def _carry_out(self):
        for effect in self._master.effects:
            if isinstance(effect, master.SendMessage) and effect.connection in self._streams:
                self._streams[effect.connection][0].down.append(effect.message)
            elif isinstance(effect, master.ProbePort):
                listens = self.ranks[effect.rank].fate in ("alive", "frozen")
                state = master.PortState.OPEN if listens else master.PortState.REFUSED
                self._master.port_probed(effect.attempt, effect.rank, state)
        self._master.effects.clear()


_HEARTBEAT = pb.FromRank(heartbeat=pb.Nothing())


def play(seeds, world=World):
    """Returns what happened, and a line for each history that went wrong."""
    tally, failures = collections.Counter(), []
    for seed in seeds:
        try:
            tally += world(seed).play()
        except AssertionError as failure:
            failures.append(f"seed {seed}: {failure}")
    return tally, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histories", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--of", choices=["steps", "launches"], help="the histories of simulated_steps or the like")
    arguments = parser.parse_args()
    seeds, lanes, started = range(arguments.first, arguments.first + arguments.histories), os.cpu_count(), time.time()
    kind = importlib.import_module(f"simulated_{arguments.of}").play if arguments.of else play
    with ProcessPoolExecutor(lanes) as pool:
        results = list(pool.map(kind, [seeds[lane::lanes] for lane in range(lanes)]))
    failures = [failure for _, some in results for failure in some]
    print(*failures[:20], dict(sum((tally for tally, _ in results), collections.Counter())), sep="\n")
    print(
        f"{len(seeds) - len(failures)} histories went well, {len(failures)} did not, in {time.time() - started:.0f} s"
    )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
