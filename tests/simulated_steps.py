"""Seeded histories of a job under steps(): votes, arrivals, resets, partitions, and masters that restart and move.

Each rank's progress and search for a master are the real ones, as is all that `simulation` runs. A transfer of state
is a posting that takes time. The checks:

- No split verdict: ranks that enter one view agree on the try that it ends.
- No lost or repeated step: each begins with the state that an undisturbed job has there.
- No task of step.retry() counts as finished on one survivor and not on another, and ranks that leave cost nothing.
- Never two live versions: see `check_one_version`.
- No hang, but see `_waits_aloud`; and no sound rank is lost unless the network was cut or ranks could not talk.
"""

import collections
import dataclasses
import itertools
import math
import random

from meshkit import protocol
from meshkit.client import actions as client
from meshkit.client.failover import FailoverOrder, ProbeResult
from meshkit.client.lease import Lease
from meshkit.client.watchdog import TICK
from meshkit.collectives.view_change import change_view
from meshkit.core.call import COLLECTIVE, VIEW_CHANGE
from meshkit.core.view import View, derive_id, first_view
from meshkit.elastic.progress import (
    AwaitLease,
    CallFailedError,
    GatherErrors,
    GatherStatus,
    LoopArguments,
    Regroup,
    StepProgress,
    Transfer,
    Vote,
)
from meshkit.errors import JoinError, MeshError, MismatchError, PeerLostError
from meshkit.master import effects as master
from meshkit.master.state_machine import Master
from meshkit.transport.link import LinkPath, Until
from meshkit.v1 import master_pb2 as pb

import simulation
from simulation import LIVENESS, Group

STEPS, BATCH, JOIN_TIMEOUT, PATIENCE = 12, 7, 10.0, 120.0
STANDALONE = "standalone"  # as a host


def expected(step):
    return [sum(range(number * BATCH, (number + 1) * BATCH)) for number in range(step)]


class Server:
    """A master's process."""

    def __init__(self, world, host, is_first=False):
        options = {"liveness_timeout": LIVENESS, "may_have_predecessor": not is_first}
        self.host, self.master = host, Master(1 << 20, random_bytes=world.random.randbytes, **options)
        self.streams, self.watches = {}, set()
        # Its clock stands still while it is frozen.
        self.now, self.thaws_at, self.is_alive = 0.0, 0.0, True


class Stream(simulation.Stream):
    def __init__(self, number, rank, server):
        super().__init__(number)
        self.rank, self.server = rank, server
        # Since when nothing has got through, and after how long each end then gives up.
        self.silent_since, self.patience = None, [rank.world.random.uniform(0.75, 1) * LIVENESS for _ in "ab"]


class Rank(simulation.Rank):
    def __init__(self, world, launch_rank, host):
        super().__init__(world, launch_rank)
        self.launch_rank, self.host, self.pid = launch_rank, host, len(world.ranks) + 1
        self.watchdog._settings = dataclasses.replace(simulation.SETTINGS, join_timeout=JOIN_TIMEOUT)
        self.watchdog._is_local = lambda peer: self.peers[peer].host == host
        self.peers = {}  # by id
        self.state, self.outcome, self.late_votes, self.warning = None, None, 0, ""
        self.is_spare = self.several_hosts = self.no_wait = False
        self.failover_order, self.found, self.epoch, self.has_waited = None, iter(()), 0, False
        self.renews_at = 0.0
        world.ranks.append(self)

    @property
    def is_running(self):
        return self.fate in ("alive", "frozen")

    # ---- The script ----

    def _script(self):
        world, membership = self.world, self.membership
        self.group, progress = Group(self, View.of(membership.view)), None
        # Only rank 0's script reads the checkpoint.
        is_founder = self.formed.slot.rank == 0
        self.state, start = [] if is_founder else None, 0
        for total in [STEPS // 2, STEPS] if world.seed % 4 == 1 else [STEPS]:
            size, rank = self.group.topology.size, self.group.topology.rank
            own_start = start if (rank == 0 if progress else is_founder) else None
            progress = StepProgress(world.arguments._replace(total=total), own_start, self.host, rank, size, progress)
            membership.loops += 1
            if (yield from self._loop(progress)) == "left":
                return
            start = total
        assert self.state == expected(STEPS), "LOST OR REPEATED STEP"

    def _loop(self, progress):
        world, membership = self.world, self.membership
        while (yield from self._follow(progress.prepare())):
            number, failure, view = progress.step, None, self.group.state.view
            assert self.state == expected(number), "LOST OR REPEATED STEP"
            assert progress.size >= world.arguments.min_size and progress.size <= world.arguments.max_size, "WRONG SIZE"
            membership.is_in_step = True
            try:
                yield world.random.choice([TICK, TICK, 2 * TICK, 4 * TICK])
                share = range(number * BATCH, (number + 1) * BATCH)[progress.rank :: progress.size]
                total = yield from self._sum(sum(share))
            except PeerLostError as error:
                failure = error
            except MismatchError as error:
                failure = CallFailedError(error)
            asks = (membership.spares > 0 and progress.can_grow) or membership.must_regroup
            is_short = bool(membership.lease and membership.lease.is_short(world.now))
            committed = yield from self._follow(progress.conclude(failure, asks, is_short))
            membership.next_step = progress.commits
            world.note_verdict(self, view.id, number, committed)
            world.tally["commits by a view"] += committed and view is not self.group.state.view
            if committed:
                self.state = [*self.state, total]
                for task in range(2 if number % 5 == 4 else 0):
                    yield from self._task(progress, (number, task))
                if world.is_stormy and world.random.random() < 0.01 and not progress.is_done:
                    return (yield from self._leave_loop(progress))

    def _task(self, progress, name):
        has_finished = False
        while not has_finished:
            failure, view, self.membership.is_in_step = None, self.group.state.view, True
            try:
                yield TICK
                assert (yield self._gather("task", name)) == [name] * len(view.members), "SPLIT VERDICT on a task"
            except PeerLostError as error:
                failure = error
            is_short = bool(self.membership.lease and self.membership.lease.is_short(self.world.now))
            has_finished = yield from self._follow(progress.conclude_task(failure, is_short))
            self.world.note_verdict(self, view.id, name, has_finished)
            self.world.tally["tasks tried again"] += not has_finished

    def _leave_loop(self, progress):
        self.has_failed = True  # to the checks, it is as good as lost
        self.world.tally["leavers"] += 1
        yield from self._follow(progress.end())
        self.world.was_unfair = True  # it was the last, and has ended the job
        return "left"

    def _sum(self, value):
        return sum((yield self._gather("all_reduce", value)))

    def _follow(self, coroutine):
        self.membership.is_in_step, result, error = True, None, None
        try:
            while True:
                request = coroutine.throw(error) if error else coroutine.send(result)
                try:
                    result, error = (yield from self._carry_out_request(request)), None
                except PeerLostError as failure:
                    error = failure
                except MismatchError as failure:
                    if isinstance(request, Regroup):
                        raise
                    error = CallFailedError(failure)
        except StopIteration as end:
            self.membership.is_in_step = False
            return end.value

    def _carry_out_request(self, request):
        world, group = self.world, self.group
        match request:
            case Vote(vote, is_for_task):
                votes = yield self._gather("end of task" if is_for_task else "vote", vote)
                world.check_one_version(self, group.state.view.id)
                return votes
            case AwaitLease(must_renew):
                yield from self._await_lease(must_renew)
            case GatherStatus(status):
                world.check_verdicts(self)
                return (yield self._gather("compare", status))
            case GatherErrors(complaint):
                return (yield self._gather("confirm", complaint))
            case Transfer(donor, receivers):
                members, gives = group.state.view.members, donor == group.topology.rank
                assert not gives or self.state is not None, "A TORN STATE IS PASSED ON"
                if not gives:
                    self.state = None
                call = group.call(COLLECTIVE, derive_id(group.state.view.id, f"{donor} to {receivers}"), "transfer")
                ends = ([members[rank] for rank in receivers], []) if gives else ([], [members[donor]])
                call.peers = receivers if gives else [donor]
                call.steps = self._post(call, self.state, *ends)
                self.state = next(iter((yield call)), self.state)
                world.tally["transfers"] += not gives
                return ""
            case Regroup(regrouping, cause):
                old = group.state.view
                group.state.move_on(cause)
                call = group.call(VIEW_CHANGE, derive_id(old.id, "next view"), "steps")
                call.regrouping, call.steps = regrouping, change_view(call, self.membership.next_views)
                if cause is None:
                    call.timeout, call.deadline = JOIN_TIMEOUT, world.now + JOIN_TIMEOUT
                yield call
                self.group = Group(self, View.of(self.membership.view))
                group.state.close()
                self.closed.add(old.id)
                return self.membership.view, self.group.topology.rank

    def _await_lease(self, must_renew):
        world, membership, started = self.world, self.membership, self.world.now
        if membership.lease and (must_renew or not membership.lease.allows_commit(started)):
            self.renews_at = started
            while not membership.lease.allows_commit(world.now, started):
                if membership.expelled:
                    raise PeerLostError(str(membership.expelled))
                if world.now > started + JOIN_TIMEOUT:
                    raise PeerLostError("it gets no lease")
                yield TICK
            world.tally["pauses"] += world.now > started + 1

    def settle(self):
        membership, now = self.membership, self.world.now
        if membership.lease and now >= self.renews_at:
            membership.ask_for_lease(now)
            self.renews_at = now + membership.lease.renewal_interval(now)
        super().settle()

    def _gather(self, verb, value):
        members = self.group.state.view.members
        call = self.group.call(COLLECTIVE, self.group.state.collectives, verb)

        def steps():
            verbs, values = zip(*(yield from self._post(call, (verb, value), members, members)), strict=True)
            if set(verbs) != {verb}:
                raise MismatchError("the ranks are in different calls")
            return list(values)

        call.steps = steps()
        return call

    def _await(self, view, sequence, number, source):
        world, peer, key = self.world, self.peers[source], (sequence, number, source, self.id)

        def outlook():
            if peer is not self and world.is_link_broken(view.id, peer, self):
                return LinkPath.CLOSED
            if not world.connects(peer.host, self.host):
                return LinkPath.DIRECT
            if key in self.posts:
                return None if self.posts[key][1] <= world.now else LinkPath.DIRECT
            return LinkPath.CLOSED if not peer.is_running or view.id in peer.closed else LinkPath.DIRECT

        while path := outlook():
            yield (Until(lambda path=path: outlook() is not path, source, path),)
        return self.posts[key][0]

    def _resume(self, call):
        try:
            wanted = self.script.throw(call.error) if call and call.error else self.script.send(call and call.result)
        except StopIteration:
            self.leave(None)
        except MeshError as error:
            self.leave(error)
        else:
            self.call = None if isinstance(wanted, float) else wanted
            self.wakes_at = 0 if self.call else self.world.now + wanted

    # ---- What the client's shell does ----

    def _carry_out(self):
        world = self.world
        effects, self.effects[:] = list(self.effects), []
        for effect in effects:
            match effect:
                case client.SendToMaster(message) if self.stream and self.stream.is_greeted:
                    self.stream.up.append(message)
                case client.Warn(text):
                    self.warning = text
                case client.Gossip(departure):
                    world.gossip(self, departure)
                case client.ProbePeer(peer, _):
                    self.watchdog.on_probe(peer, world.probe(self.host, self.peers[peer]), world.now)
                case client.AbortWait(wait, departure):
                    wait.group.aborts.append((wait, departure))

    def leave(self, error):
        self.outcome = error or "finished"
        self.world.check_ending(self, error)
        super().leave(error)
        self.world.note_end(self)

    def peer_info(self):
        return pb.PeerInfo(addresses=[str(self.host)], host_id=self.host, pid=self.pid, port=self.pid)

    def hello(self):
        hello = pb.Hello(job="job", rank=self.launch_rank, world_size=self.world.size, join_id=self.pid, pid=self.pid)
        hello.process, hello.is_named = self.pid, True
        hello.liveness_timeout, hello.max_message_size, hello.host_id = LIVENESS, 1 << 20, self.host
        hello.steps, hello.was_spare, hello.embedded = True, self.is_spare, self.world.mode != STANDALONE
        if self.launch_rank >= 0:
            hello.slot.rank = self.launch_rank
        if self.formed:
            resume = pb.Resume(attempt=self.formed.attempt, peer_info=self.peer_info(), view=self.membership.view)
            resume.several_hosts, resume.epoch, resume.no_wait = self.several_hosts, self.epoch, self.no_wait
            resume.launch, lease = self.formed.launch, self.membership.lease
            if lease and lease.seconds_left(self.world.now) > -math.inf:
                resume.lease_left = lease.seconds_left(self.world.now)
            hello.rank = self.id
            hello.slot.CopyFrom(self.formed.slot)
            hello.resume.CopyFrom(resume)
        return pb.FromRank(hello=hello)

    def find_master(self):
        world = self.world
        if self.failover_order is None:
            return world.servers.get(world.first_host)

        def host_at(epoch):
            return self.failover_order.host_at(epoch) or world.first_host

        def start(epoch):
            world.starting.setdefault(self.host, world.now + world.random.choice([TICK, 2 * TICK, 3.0]))
            return False

        def look(epochs):
            return [world.sight(self.host, host_at(epoch)) for epoch in epochs]

        epoch, self.no_wait, self.has_waited = next(self.found, None), self.no_wait or self.has_waited, False
        if epoch is None:
            away = world.now - self.membership.disconnected_since
            self.found, self.no_wait = self.failover_order.sweep(self.membership.living, away, look, start), False
            epoch = next(self.found, None)
        self.epoch = epoch or 0
        return None if epoch is None else world.servers.get(host_at(epoch))

    def handle(self, message):
        world, membership = self.world, self.membership
        match message.WhichOneof("body"):
            case "greeting" if self.failover_order:
                world.tally["moves"] += message.greeting.epoch > self.failover_order.epoch
                self.failover_order.epoch, self.found = message.greeting.epoch, iter(())
                super().handle(message)
            case "listen":
                self.is_spare, self.several_hosts = message.listen.as_spare, message.listen.several_hosts
                super().handle(message)
            case "formed":
                self._take_seat(message.formed)
            case "refusal":
                if message.refusal.expelled or not self.formed:
                    membership.expelled = JoinError(message.refusal.reason, message.refusal.ranks)
                    self.fate = self.fate if self.formed else "left"
                world.disconnect(self)
            case "lease":
                membership.lease.on_answer(message.lease)
            case "spares":
                membership.spares = message.spares
            case "port_query":
                alive = (
                    world.probe(self.host, self.peers[message.port_query]) if message.port_query in self.peers else None
                )
                report = pb.PortReport(rank=message.port_query, open=alive is True, refused=alive is False)
                self.stream.up.append(pb.FromRank(port_report=report))
            case "next_view":
                self._learn_of(message.next_view.newcomers)
                membership.on_next_view(message.next_view)
                if message.next_view.id:
                    world.note_view(message.next_view, self.stream.server)
            case _:
                super().handle(message)

    def _learn_of(self, peers):
        self.peers.update({peer.rank: self.world.ranks[peer.pid - 1] for peer in peers})

    def _take_seat(self, formed):
        world, membership = self.world, self.membership
        self.formed, self.id, membership.rank = formed, formed.rank, formed.rank
        if formed.view.id:
            world.tally["arrivals"] += 1
            membership.view = formed.view
            self._learn_of(formed.peers)
            world.note_view(formed.view, self.stream.server)
        else:
            membership.view, self.peers = first_view(world.size), world.founders(formed)
        membership.lease = Lease() if protocol.needs_lease(self.hello().hello) else None
        membership.master_is_embedded, membership.master_can_move = world.mode != STANDALONE, world.mode == "movable"
        if world.mode != STANDALONE:
            hosts = {member: peer.host for member, peer in sorted(self.peers.items())}
            self.failover_order = FailoverOrder(self.id, hosts, membership.master_can_move)


class World:
    def __init__(self, seed):
        self.seed, self.random, self.now = seed, (dice := random.Random(seed)), 1.0
        self.mode, self.size = dice.choice([STANDALONE, "one host", "movable", "movable"]), dice.randint(2, 7)
        self.hosts = [1] if self.mode == "one host" else list(range(1, dice.randint(2, self.size) + 1))
        self.first_host = STANDALONE if self.mode == STANDALONE else 1
        self.arguments = LoopArguments(STEPS, dice.choice([1, 1, 2]) if self.mode != "movable" else 1, self.size)
        self.ranks = []
        for number in range(self.size):
            Rank(self, number, self.hosts[number * len(self.hosts) // self.size])
        self.servers, self.starting = {self.first_host: Server(self, self.first_host, is_first=True)}, {}
        self.posts, self.tally, self.verdicts = {}, collections.Counter(), collections.defaultdict(dict)
        # Pairs of hosts that are cut apart, with when that began and ends; and whether the firewall rejects.
        self.cuts, self.rejects, self.dead_hosts = {}, self.mode == "movable" and dice.random() < 0.3, {}
        # Links that have ended, by view and pair of ranks; and pairs between which every link does.
        self.broken, self.feuds = set(), set()
        self.is_stormy = self.was_unfair = False
        first = first_view(self.size)
        self._views, self._tip, self._doomed = {first.id: first}, first.id, None
        self._numbers = itertools.count()

    def play(self):
        while not all(rank.formed for rank in self.ranks):
            self._tick()
        calm_at, rate = self.now + self.random.choice([3, 10, 25]), self.random.choice([0.03, 0.1, 0.3])
        while running := [rank for rank in self.ranks if rank.fate == "alive" and rank.formed]:
            self.is_stormy = self.now < calm_at
            if self.now >= calm_at + PATIENCE:
                assert all(map(self._waits_aloud, running)), "HANG"
                break
            if self.is_stormy and self.random.random() < rate:
                self._strike()
            self._tick()
        self.tally["jobs finished"] += any(rank.outcome == "finished" for rank in self.ranks)
        return self.tally

    # ---- The checks ----

    def _waits_aloud(self, rank):
        """Only the master can tell a frozen peer from a slow one, and a standalone master may yet come back."""
        members = protocol.RankSet(rank.membership.view.survivors)
        has_frozen_peer = any(peer.fate == "frozen" and member in members for member, peer in rank.peers.items())
        is_cut_off = self.mode == STANDALONE and not self.connects(rank.host, STANDALONE)
        return has_frozen_peer and is_cut_off and "The master cannot say who is missing" in rank.warning

    def founders(self, formed):
        return dict(enumerate(self.ranks[: self.size]))

    def may_run(self, rank):
        return all(other.formed for other in self.ranks[: self.size])

    def note_verdict(self, rank, view, step, committed):
        self.verdicts[view, step][rank] = committed

    def note_view(self, view, server):
        self.tally["views"] += view.id not in self._views
        self._views[view.id] = view
        if self.is_stormy and self.random.random() < 0.05:  # the worst moment: some ranks have it, and others do not
            self._doomed = server

    def _descends(self, view, ancestor):
        while view in self._views and view != ancestor:
            view = self._views[view].group
        return view == ancestor

    def check_verdicts(self, rank):
        view = rank.membership.view
        for (before, _), verdicts in self.verdicts.items():
            if before == view.group:
                given = {verdict for other, verdict in verdicts.items() if other.membership.view.id == view.id}
                assert len(given) <= 1, "SPLIT VERDICT"

    def check_one_version(self, rank, view):
        """A vote is finished. No rival view may have live ranks, unless one of the two pauses for want of a master."""
        self.tally["votes"] += 1
        if self._descends(self._tip, view):
            return
        rivals = [other for other in self.ranks if other.is_running and other.formed and not other.membership.expelled]
        rivals = [other for other in rivals if self._descends(other.membership.view.id, self._tip)]
        if rivals and not self._descends(view, self._tip):
            assert self.mode != "movable", "TWO LIVE VERSIONS"
            if not self._attends(rank):  # the step that it was in as it thawed, and no further one
                rank.late_votes += 1
                assert rank.late_votes <= 1 and rank.membership.view.is_contested, "TWO LIVE VERSIONS"
                return
            assert not any(map(self._attends, rivals)), "TWO LIVE VERSIONS"
            self.tally["rivals paused"] += 1
        self._tip, rank.late_votes = view, 0

    def _attends(self, rank):
        return bool(rank.stream and rank.stream.is_greeted and rank.stream.number in rank.stream.server.streams)

    def check_ending(self, rank, error):
        if error is None or rank.has_failed or self.was_unfair:
            return
        excuses = ("min_size asks for", "held the job's state was lost", "has the job's state", "rank 0 was lost")
        needs_majority = "more than half" in str(error) or "can be reached" in str(error)
        is_excused = any(words in str(error) for words in excuses) or (needs_majority and self._lacks_majority(rank))
        is_short = len(protocol.RankSet(rank.membership.view.survivors)) < self.arguments.min_size
        is_short |= rank.state is None
        is_excused |= is_short and "for the job to regroup. The master cannot say" in str(error)
        # A master has died while it admitted this newcomer, and the members have gone on without hearing of that.
        others = [other for other in self.ranks if other is not rank]
        views_entered = {view for other in others for view in [*other.closed, other.membership.view.id]}
        is_unknown = rank.id >= self.size and not rank.closed and rank.membership.view.id not in views_entered
        is_excused |= is_unknown and self.tally["restarts"] > 0 and "not in the job's last view" in str(error)
        assert is_excused, f"A SOUND RANK IS LOST: {error}"

    def _lacks_majority(self, rank):
        view = rank.membership.view
        for members in map(protocol.RankSet, [view.survivors, *view.earlier]):
            gone = [member for member in members if member not in rank.peers or rank.peers[member].has_failed]
            gone += [m for m in members if m not in gone and not rank.peers[m].is_running]
            if 2 * len(gone) >= len(members):
                return True
        return False

    # ---- The network ----

    def connects(self, one, other):
        return not (self.dead_hosts.keys() & {one, other} or frozenset([one, other]) in self.cuts)

    def _is_rejected(self, one, other):
        return self.rejects and frozenset([one, other]) in self.cuts

    def probe(self, host, rank):
        return (
            rank.is_running if self.connects(host, rank.host) else False if self._is_rejected(host, rank.host) else None
        )

    def sight(self, host, place):
        if not self.connects(host, place):
            return ProbeResult.VACANT if self._is_rejected(host, place) else ProbeResult.SILENT
        if place not in self.servers:
            return ProbeResult.VACANT
        return ProbeResult.SILENT if self.now < self.servers[place].thaws_at else ProbeResult.MASTER

    def is_link_broken(self, view, source, target):
        pair, hosts = frozenset([source, target]), frozenset([source.host, target.host])
        since = min(self.cuts.get(hosts, (math.inf,))[0], self.dead_hosts.get(source.host, math.inf))
        if pair in self.feuds or self.now >= since + (0 if self._is_rejected(*[*hosts, *hosts][:2]) else LIVENESS):
            self.broken.add((view, pair))
        return (view, pair) in self.broken

    def gossip(self, sender, departure):
        for rank in sender.peers.values():
            if rank is not sender and rank.fate == "alive" and rank.formed and self.connects(sender.host, rank.host):
                rank.membership.on_gossip(departure)

    def disconnect(self, rank):
        """The rank's end of its stream. The master notices if it can."""
        if stream := rank.stream:
            rank.stream, rank.redials_at = None, self.now + self.random.choice([0, TICK, 2 * TICK])
            rank.membership.disconnected("simulated", self.now)
            stream.up.append(None)

    def note_end(self, rank):
        for server in self.servers.values():
            for watch in [watch for watch in server.watches if watch.port == rank.pid]:
                server.watches.remove(watch)
                if self.connects(server.host, rank.host):
                    server.master.port_closed(watch)

    # ---- The faults ----

    def _strike(self):
        dice, several = self.random, len(self.hosts) > 1
        rank, other = dice.choice(self.ranks), dice.choice(self.ranks)
        weights = {"kill": 3, "freeze": 1.5, "stream": 1, "link": 1, "feud": 0.2, "master": 1.5, "frozen master": 0.5}
        weights |= {"host": several, "cut": 2 * several, "arrive": 5 * (self.mode != "movable")}
        fault = dice.choices(list(weights), list(weights.values()))[0]
        self.tally[fault] += 1
        if fault == "arrive":
            hosts = [host for host in self.hosts if host not in self.dead_hosts]
            if hosts and self._has_a_job():
                Rank(self, dice.randrange(self.size), dice.choice(hosts)).is_spare = True
        elif fault == "kill":
            self._kill(rank)
        elif fault == "freeze" and rank.fate == "alive":
            rank.fate, rank.has_failed = "frozen", True
            rank.thaws_at = self.now + dice.choice([1, 2 * LIVENESS, 4 * LIVENESS, math.inf])
        elif fault == "stream" and rank.fate == "alive":
            self.disconnect(rank)
        elif fault == "link" and rank.group:
            self.broken.add((rank.group.state.view.id, frozenset([rank, other])))
            self.was_unfair |= self.tally["link"] > 2
        elif fault == "feud":
            self.feuds.add(frozenset([rank, other]))
            self.was_unfair = True
        elif fault in ("master", "frozen master") and self.servers:
            server = dice.choice(list(self.servers.values()))
            if fault == "master":
                self._kill_master(server)
            else:
                server.thaws_at = self.now + dice.choice([1, 3 * LIVENESS])
                self.was_unfair |= server.thaws_at > self.now + 1
        elif fault == "host":
            self.dead_hosts.setdefault(rank.host, self.now)
            for each in self.ranks:
                if each.host == rank.host:
                    self._kill(each)
            if rank.host in self.servers:
                self._kill_master(self.servers[rank.host])
        elif fault == "cut":
            self._cut()

    def _has_a_job(self):
        return any(rank.is_running and rank.formed for rank in self.ranks)

    def _cut(self):
        """Some hosts from all the others, or just one pair."""
        dice, hosts = self.random, sorted({*self.hosts, self.first_host}, key=str)
        side = dice.sample(hosts, dice.randint(1, len(hosts) - 1))
        pairs = [frozenset([one, other]) for one in side for other in hosts if other not in side]
        until, self.was_unfair = self.now + dice.choice([1, LIVENESS, 1.5 * LIVENESS, 3 * LIVENESS, math.inf]), True
        for pair in pairs if dice.random() < 0.8 else pairs[:1]:
            self.cuts.setdefault(pair, (self.now, until))

    def _kill(self, rank):
        if rank.is_running:
            rank.fate, rank.has_failed = "killed", True
            self.disconnect(rank)
            self.note_end(rank)
            view = rank.group and rank.group.state
            for key in [key for key, (_, at) in rank.posts.items() if at > self.now and key[2] == rank.id]:
                if view and key[0] in view.opened:
                    del rank.posts[key]

    def _kill_master(self, server):
        if self.servers.get(server.host) is server:
            del self.servers[server.host]
            server.is_alive, server.streams = False, {}
            self.was_unfair |= self.tally["master"] + self.tally["restarts"] > 2 and self.mode != "movable"
            if self.mode == STANDALONE:
                self.starting[STANDALONE] = self.now + self.random.choice([0, 0, 1, 2 * LIVENESS])
                self.was_unfair |= self.starting[STANDALONE] > self.now + 1

    # ---- Time ----

    def _tick(self):
        self.now += TICK
        self.cuts = {pair: times for pair, times in self.cuts.items() if self.now < times[1]}
        for host in [host for host, at in self.starting.items() if self.now >= at]:
            del self.starting[host]
            if host not in self.servers and host not in self.dead_hosts:
                self.servers[host] = Server(self, host)
                self.tally["restarts"] += 1
        for rank in self.random.sample(self.ranks, len(self.ranks)):
            if rank.fate == "frozen" and self.now >= rank.thaws_at:
                rank.fate = "alive"
            if rank.fate == "alive":
                self._serve(rank)
            if self._doomed:
                server, self._doomed = self._doomed, None
                for stream in server.streams.values():
                    stream.down.clear()
                self._kill_master(server)
        for server in list(self.servers.values()):
            if self.now >= server.thaws_at:
                self._run_master(server)

    def _has_timed_out(self, stream, end):
        """Whether pings have gone unanswered for so long that this end gives the stream up."""
        rank, server = stream.rank, stream.server
        if self.connects(rank.host, server.host) and rank.fate != "frozen" and self.now >= server.thaws_at:
            stream.silent_since = None
            return False
        stream.silent_since = stream.silent_since or self.now
        return self._is_rejected(rank.host, server.host) or self.now >= stream.silent_since + stream.patience[end]

    def _serve(self, rank):
        if stream := rank.stream:
            is_open = self.connects(rank.host, stream.server.host)
            stream.up.append(pb.FromRank(heartbeat=pb.Nothing()))
            while is_open and stream.down and rank.stream is stream:
                rank.handle(stream.down.popleft())
            if self._has_timed_out(stream, 0) or (is_open and stream.number not in stream.server.streams):
                rank.has_waited = stream.server.is_alive
                self.disconnect(rank)
        elif self.now >= rank.redials_at and not rank.membership.expelled:
            server = rank.find_master()
            if server and self.sight(rank.host, server.host) is ProbeResult.MASTER:
                rank.stream = stream = Stream(next(self._numbers), rank, server)
                server.streams[stream.number] = stream
                stream.up.append(rank.hello())
        if rank.formed and self.may_run(rank):
            rank.run()

    def _run_master(self, server):
        server.now += TICK
        for stream in list(server.streams.values()):
            while stream.up and stream.number in server.streams and self.connects(stream.rank.host, server.host):
                if (message := stream.up.popleft()) is None:
                    self._drop(stream)
                else:
                    server.master.receive(stream.number, str(stream.rank.host), message, server.now)
                if self.is_stormy and self.random.random() < 0.1:
                    server.master.tick(server.now)
                self._carry_out(server)
            if self._has_timed_out(stream, 1):
                self._drop(stream)
        server.master.tick(server.now)
        self._carry_out(server)

    def _drop(self, stream):
        if stream.server.streams.pop(stream.number, None):
            stream.server.master.dropped(stream.number, stream.server.now)

    def _carry_out(self, server):
        while server.master.effects:
            match server.master.effects.pop(0):
                case master.SendMessage(connection, message) if connection in server.streams:
                    server.streams[connection].down.append(message)
                    if message.HasField("refusal"):
                        self._drop(server.streams[connection])
                case master.CloseStream(connection) if connection in server.streams:
                    self._drop(server.streams[connection])
                case master.ProbePort(attempt, rank, _, port):
                    found = self.probe(server.host, self.ranks[port - 1])
                    states = {True: "OPEN", False: "REFUSED", None: "SILENT"}
                    server.master.port_probed(attempt, rank, master.PortState[states[found]])
                case master.WatchPort() as watch:
                    if self.probe(server.host, self.ranks[watch.port - 1]):
                        server.watches.add(watch)
                case master.LogEvent(event):
                    self.tally[event] += event == "master_deposed"


def play(seeds):
    return simulation.play(seeds, World)
