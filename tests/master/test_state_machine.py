"""The master without I/O: seeded random histories against its invariants, and its reports at scale."""

import dataclasses
import itertools
import random

import pytest

from meshkit import protocol
from meshkit.master import attempt, departures, job_status
from meshkit.master.effects import CloseStream, PortState, ProbePort, SendMessage
from meshkit.master.state_machine import Master
from meshkit.protocol import RankSet, pack_ranks
from meshkit.v1 import master_pb2 as pb

LIVENESS, TICK = 5.0, 0.25


@dataclasses.dataclass(eq=False)
class Rank:
    """Behaves as a session does, and remembers what it was told."""

    job: str
    rank: int
    size: int
    joiner: int
    fate: str = "alive"  # or killed, frozen, left, refused
    was_frozen: bool = False
    connection: int | None = None
    formed: pb.Formed | None = None
    members: tuple = ()
    group: int = 1
    wait: pb.Wait | None = None
    memory: list = dataclasses.field(default_factory=list)


class World:
    def __init__(self, seed=0):
        self.random = random.Random(seed)
        self.now = 0.0
        self.ranks = []
        self.by_connection = {}
        self._numbers = itertools.count(1)
        self.survivors = {}  # attempt, group: the list that was given out
        self.findings = []
        self.aborts = 0
        self.messages = 0
        self.restart()

    def restart(self):
        self.master = Master(1 << 20, random_bytes=self.random.randbytes)
        for rank in self.by_connection.values():
            rank.connection = None
        self.by_connection = {}

    def launch(self, job, size):
        ranks = [Rank(job, rank, size, next(self._numbers)) for rank in range(size)]
        self.ranks += ranks
        return ranks

    def connect(self, rank):
        rank.connection = next(self._numbers)
        self.by_connection[rank.connection] = rank
        hello = pb.Hello(
            job=rank.job, is_named=True, rank=rank.rank, world_size=rank.size,
            join_id=rank.joiner, process=rank.joiner,
            host=rank.job, pid=rank.joiner, liveness_timeout=LIVENESS, max_message_size=1 << 20,
        )  # fmt: skip
        if rank.formed:
            hello.resume.CopyFrom(
                pb.Resume(attempt=rank.formed.attempt, number=rank.formed.number, peer_info=self.peer_info(rank))
            )
        self.send(rank, hello=hello)
        for message in rank.memory:
            self.send(rank, **message)
        self.send(rank, **{"wait": rank.wait} if rank.wait else {"resumed": pb.Nothing()})

    def peer_info(self, rank):
        return pb.PeerInfo(host=rank.job, addresses=["there"], port=rank.joiner)

    def disconnect(self, rank):
        if connection := rank.connection:
            rank.connection = None
            del self.by_connection[connection]
            self.master.dropped(connection, self.now)

    def send(self, rank, **body):
        if rank.connection:
            self.messages += 1
            self.master.receive(rank.connection, "there", pb.FromRank(**body), self.now)
            self.deliver()

    def start_waiting(self, rank, regroup=False):
        members = pack_ranks(rank.members)
        rank.wait = pb.Wait(
            group=rank.group, members=members, parties=members, sequence=rank.group + regroup, number=1,
            changes_view=regroup, call="barrier()", site="train.py:1",
        )  # fmt: skip
        self.send(rank, wait=rank.wait)

    def advance(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            for rank in self.ranks:
                if rank.fate == "alive":
                    self.send(rank, heartbeat=pb.Nothing()) if rank.connection else self.connect(rank)
            self.master.tick(self.now)
            self.deliver()

    def deliver(self):
        effects, self.master.effects[:] = list(self.master.effects), []
        for effect in effects:
            if isinstance(effect, ProbePort):
                rank = next(rank for rank in self.ranks if rank.joiner == effect.port)
                self.master.port_probed(
                    effect.attempt,
                    effect.rank,
                    PortState.OPEN if rank.fate in ("alive", "frozen") else PortState.REFUSED,
                )
            elif isinstance(effect, SendMessage) and (rank := self.by_connection.get(effect.connection)):
                self.messages += 1
                self.handle(rank, effect.message)

    def peers(self, rank):
        return {r.rank: r for r in self.ranks if r.formed and r.formed.attempt == rank.formed.attempt}

    def handle(self, rank, message):
        match message.WhichOneof("body"):
            case "listen":
                self.send(rank, peer_info=self.peer_info(rank))
            case "formed":
                assert message.formed.rank == rank.rank
                assert all(peer_info.host == rank.job for peer_info in message.formed.peers), "jobs never mix"
                assert [peer_info.rank for peer_info in message.formed.peers] == protocol.neighbours(
                    rank.rank, rank.size
                )
                rank.formed, rank.members = message.formed, tuple(range(rank.size))
            case "refusal":
                assert message.refusal.expelled and rank.was_frozen, message
                rank.fate = "refused"
                self.disconnect(rank)
            case "departure":
                self.hear_abort(rank, message.departure)
            case "next_view":
                self.regroup(rank, message.next_view)
            case "state_request" if rank.fate == "alive":
                stack = [f"load.py:{rank.rank % 2} in read"]
                self.send(rank, rank_state=pb.RankState(sequence=message.state_request.sequence, stack=stack))
            case "stall_report":
                self.findings.append(message.stall_report.text)

    def hear_abort(self, rank, departure):
        self.aborts += 1
        assert rank.wait and protocol.blocks(departure, rank.wait), "an abort answers a wait"
        for number in departure.blamed:
            blamed = self.peers(rank)[number]
            assert blamed.fate != "alive" or blamed.was_frozen, "no sound rank is blamed"
        own = pb.Departure(
            rank=rank.rank, group=rank.group, kind=departure.kind or pb.Departure.FAILED, blamed=departure.blamed
        )
        rank.memory += [{"departure": departure}, {"departure": own}]
        self.send(rank, departure=own)
        self.start_waiting(rank, regroup=True)

    def regroup(self, rank, next_view):
        survivors = tuple(RankSet(next_view.survivors))
        holders = self.survivors.setdefault((rank.formed.attempt, next_view.group), {})
        # A list that only the dead remember may be replaced. Ranks that live all get the same one.
        assert all(
            theirs == survivors
            for holder, theirs in holders.items()
            if holder.fate == "alive" and not holder.was_frozen
        )
        holders[rank] = survivors
        sound = {
            n
            for n, peer in self.peers(rank).items()
            if n in rank.members and peer.fate == "alive" and not peer.was_frozen
        }
        assert sound <= set(survivors) <= set(rank.members), "no sound rank is left out"
        assert rank.rank in survivors, "a rank that was given up stays out"
        rank.memory.append({"next_view": next_view})
        rank.members, rank.group, rank.wait = survivors, hash((rank.group, survivors)) % (1 << 60), None
        self.send(rank, resumed=pb.Nothing())

    def do_something(self):
        alive = [rank for rank in self.ranks if rank.fate == "alive" and rank.formed]
        action = self.random.choices(
            ["launch", "wait", "reset", "kill", "freeze", "thaw", "leave", "restart", "time"],
            [1, 8, 3, 1, 1, 1, 1, 1, 8],
        )[0]
        if action == "launch" or not alive:
            for rank in self.random.sample(
                ranks := self.launch(f"job {len(self.ranks)}", self.random.randint(2, 7)), len(ranks)
            ):
                self.connect(rank)
                if self.random.random() < 0.2:
                    self.disconnect(rank)
            return
        rank = self.random.choice(alive)
        if action == "wait" and not rank.wait:
            self.start_waiting(rank)
        elif action in ("reset", "kill", "freeze", "leave"):
            if action == "leave":
                self.send(rank, departure=pb.Departure(rank=rank.rank, blamed=[rank.rank], cause="finished"))
            rank.fate = {"reset": "alive", "kill": "killed", "freeze": "frozen", "leave": "left"}[action]
            rank.was_frozen = action == "freeze" or rank.was_frozen
            self.disconnect(rank)
        elif action == "thaw":
            for frozen in [rank for rank in self.ranks if rank.fate == "frozen"][:1]:
                frozen.fate = "alive"
        elif action == "restart":
            self.restart()
        else:
            self.advance(self.random.choice([TICK, TICK, 1, 2 * LIVENESS]))


@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 1000), marks=[pytest.mark.heavy, pytest.mark.timeout(600)])]
)
def test_random_histories_keep_the_invariants_and_leave_nobody_waiting_for_the_dead(seeds):
    aborts = regroupings = 0
    for seed in seeds:
        print("seed", seed)
        world = World(seed)
        for _ in range(80):
            world.do_something()
        for _ in range(8):
            for rank in world.ranks:
                if rank.fate == "alive" and rank.formed and not rank.wait:
                    world.start_waiting(rank)
            world.advance(LIVENESS + 2)
        for rank in world.ranks:
            if rank.fate == "alive":
                assert all(world.peers(rank)[member].fate == "alive" for member in rank.members)
                assert not (rank.wait and rank.wait.changes_view)
        for rank in world.ranks:
            rank.fate = "killed"
            world.disconnect(rank)
        world.advance(LIVENESS + 2)
        assert world.master.is_idle and not world.master._registry.streams and not world.master._registry.welcomes
        aborts, regroupings = aborts + world.aborts, regroupings + len(world.survivors)
    assert aborts > len(seeds) < regroupings


def formed_job(size):
    world = World()
    ranks = world.launch("job", size)
    for rank in ranks:
        world.connect(rank)
    assert all(rank.formed for rank in ranks)
    return world, ranks


def test_a_jobs_messages_grow_in_step_with_its_size():
    def messages(size):
        world, ranks = formed_job(size)
        for rank in ranks:
            world.send(rank, departure=pb.Departure(rank=rank.rank))
        return world.messages

    assert messages(2000) == 10 * messages(200)


def test_the_warning_and_the_status_stay_short_at_a_thousand_ranks():
    world, ranks = formed_job(1000)
    for rank in ranks[:600]:
        world.start_waiting(rank)
    world.advance(30)
    for rank in ranks[:600]:
        world.send(rank, stall_query=pb.StallQuery(sequence=1))
    world.advance(1)
    (warning,) = world.findings
    assert warning.startswith("600 of 1000 ranks waited 30 s in barrier() at train.py:1 for ranks 600-999:\n")
    assert len(warning.splitlines()) == 3 and len(warning) < 500
    assert "and 192 more (rank 600 is job, pid 601): at load.py:0 in read" in warning
    parts = list(job_status.in_parts(*job_status.report(world.master, True, world.now)))
    assert sum(len(part.ranks) for part in parts) == 1000
    assert max(part.ByteSize() for part in parts) < 64 << 10


def test_a_warning_says_whose_line_it_gives_if_the_waiters_differ():
    world, ranks = formed_job(3)
    world.start_waiting(ranks[1])
    world.advance(1)
    world.start_waiting(ranks[0])
    ranks[0].wait.site = "save.py:7"
    world.send(ranks[0], wait=ranks[0].wait)
    world.advance(29)
    world.send(ranks[1], stall_query=pb.StallQuery(sequence=1))
    world.advance(1)
    (warning,) = world.findings
    assert warning.startswith("2 of 3 ranks waited 30 s in barrier() at train.py:1 (that is rank 1's line) for rank 2")


def test_the_earliest_of_two_causes_is_named():
    world, (waiter, killed, raiser) = formed_job(3)
    killed.fate = "killed"
    world.disconnect(killed)
    world.advance(TICK)
    raiser.fate = "left"  # as when the death breaks its other library first
    world.send(raiser, departure=pb.Departure(rank=2, blamed=[2], kind=pb.Departure.FAILED))
    world.start_waiting(waiter)
    world.advance(2)
    assert list(waiter.memory[0]["departure"].blamed) == [1]


@pytest.mark.parametrize("has_left", [True, False])
def test_a_rank_that_times_out_first_is_not_missing_for_the_next(has_left):
    world, (first, second, absent) = formed_job(3)
    absent.fate = "frozen"  # so that the test says when it answers
    world.start_waiting(first)
    world.start_waiting(second)
    if has_left:
        world.send(first, departure=pb.Departure(rank=0, kind=pb.Departure.TIMED_OUT, blamed=[2]))
    world.send(second, stall_query=pb.StallQuery(final=True, sequence=1))
    world.send(first, resumed=pb.Nothing())
    world.send(absent, rank_state=pb.RankState(sequence=1))
    world.advance(TICK)
    if has_left:
        assert (world.findings, second.memory[0]["departure"].blamed) == ([], [2])
    else:
        assert [" for rank 2:" in finding for finding in world.findings] == [True]


def test_one_waiters_closed_link_does_not_abort_another():
    world, (sound, cut_off, ahead) = formed_job(3)
    members = pack_ranks(range(3))
    cut_off.wait = pb.Wait(group=1, members=members, parties=members, sequence=1, number=1, closed_peer=ahead.rank)
    world.send(cut_off, wait=cut_off.wait)
    world.start_waiting(sound)
    world.send(ahead, departure=pb.Departure(rank=ahead.rank, group=1, kind=pb.Departure.FAILED, completed={1: 1}))
    world.advance(1)
    assert [rank.memory[0]["departure"].rank for rank in (cut_off, sound)] == [ahead.rank, cut_off.rank]


def test_a_tick_looks_at_no_departure_unless_something_has_happened(monkeypatch):
    world, ranks = formed_job(512)
    for group in range(100, 108):
        for rank in ranks:
            world.send(rank, departure=pb.Departure(rank=rank.rank, group=group))
    looks = []
    for module in (attempt, departures):
        monkeypatch.setattr(module, "blocks", lambda *pair: looks.append(pair) or protocol.blocks(*pair))
    for rank in ranks[1:]:
        world.start_waiting(rank)
    world.advance(1)
    assert looks == []
    ranks[0].fate = "left"
    world.send(ranks[0], departure=pb.Departure(rank=0, blamed=[0]))
    world.master.tick(world.now)
    assert (len(world.master.effects), len(looks)) == (511, 1)


def test_a_join_that_times_out_blames_only_those_that_never_came():
    world = World()
    early, late, crashed, _ = world.launch("job", 4)
    for rank in (early, late, crashed):
        world.connect(rank)
    world.send(early, stall_query=pb.StallQuery(final=True))
    world.disconnect(early), world.disconnect(crashed)
    world.send(late, stall_query=pb.StallQuery(final=True))
    assert world.findings[-1].endswith("; rank 0 gave up waiting; waiting for ranks 2, 3")
    world.disconnect(late)
    world.now += 60
    world.connect(next_launch := world.launch("job", 4)[3])
    world.send(next_launch, stall_query=pb.StallQuery(final=True))
    assert world.findings[-1].endswith("job 'job'; waiting for ranks 0-2")


@pytest.mark.parametrize("first_ends", [True, False])
def test_a_process_that_joins_anew_may_overtake_the_end_of_its_first_stream(first_ends):
    def answer(connection, join_id, now):
        hello = pb.Hello(job="a", world_size=2, join_id=join_id, process=7)
        hello.max_message_size, hello.liveness_timeout = 1 << 20, LIVENESS
        master.receive(connection, "there", pb.FromRank(hello=hello), now)
        return master.effects[-1]

    master = Master(1 << 20)
    answer(1, join_id=1, now=0)
    assert answer(2, join_id=2, now=10) == CloseStream(2)
    if first_ends:
        master.dropped(1, 11)
        assert answer(3, join_id=2, now=15).message.HasField("greeting")
    else:
        assert "both claim rank 0" in answer(3, join_id=2, now=15).message.refusal.reason


def test_a_joiner_that_missed_its_welcome_gets_it_again():
    world, ranks = formed_job(3)
    welcome, ranks[1].formed = ranks[1].formed, None
    world.disconnect(ranks[1])
    world.connect(ranks[1])
    assert ranks[1].formed == welcome


def refusals(master):
    messages = [effect.message for effect in master.effects if isinstance(effect, SendMessage)]
    return [message.refusal.reason for message in messages if message.HasField("refusal")]


def test_a_death_that_a_waiter_has_seen_aborts_all_waiters_in_the_next_tick():
    world, (witness, other, killed) = formed_job(3)
    killed.fate = "killed"
    world.disconnect(killed)
    world.start_waiting(other)
    members = pack_ranks(range(3))
    witness.wait = pb.Wait(group=1, members=members, parties=members, sequence=1, number=1)
    witness.wait.closed_peer, witness.wait.peer_is_gone = killed.rank, True
    world.send(witness, wait=witness.wait)
    world.advance(TICK)
    reasons = [rank.memory[0]["departure"] for rank in (witness, other)]
    assert [(reason.kind, reason.blamed) for reason in reasons] == [(pb.Departure.DIED, [2])] * 2


def test_a_rank_that_has_left_the_loop_keeps_its_stream_when_its_last_timings_come():
    master, limits = Master(1 << 20), {"liveness_timeout": LIVENESS, "max_message_size": 1 << 20}
    for rank in range(2):
        hello = pb.Hello(job="a", rank=rank, world_size=2, join_id=rank + 1, pid=rank + 1, steps=True, **limits)
        master.receive(rank, "there", pb.FromRank(hello=hello), 0)
    for rank in range(2):
        master.receive(rank, "there", pb.FromRank(peer_info=pb.PeerInfo()), 0)
    (job,) = master.jobs
    for rank in range(2):
        wait = pb.Wait(group=job.views.last.id, members=pack_ranks([0, 1]), parties=pack_ranks([0, 1]))
        wait.changes_view = True
        wait.regrouping.CopyFrom(pb.Regrouping(step=5, at_most=2, is_leaving=rank == 1))
        master.receive(rank, "there", pb.FromRank(wait=wait), 1)
    master.tick(1)
    assert list(RankSet(job.views.last.survivors)) == [0]
    master.receive(1, "there", pb.FromRank(timings=pb.Timings(seconds=[1], waited=[0], calls=[1])), 2)
    assert (refusals(master), job.connected) == ([], 2)


def test_a_watcher_whose_rank_is_outside_its_world_is_refused():
    master = Master(1 << 20)
    hello = pb.Hello(job="a", rank=5, world_size=2, liveness_timeout=LIVENESS, max_message_size=1 << 20)
    hello.resume.view.next_member_id = 6
    master.receive(0, "there", pb.FromRank(watcher=pb.Watcher(hello=hello, stall_warning=1)), 0)
    assert (len(refusals(master)), master.jobs) == (1, [])


def test_a_frozen_rank_is_lost_one_liveness_timeout_after_it_was_last_heard():
    world, (waiter, frozen) = formed_job(2)
    world.advance(TICK)
    frozen.fate, frozen.was_frozen = "frozen", True
    world.start_waiting(waiter)
    world.advance(LIVENESS - 2)
    world.disconnect(frozen)  # it has not answered the pings
    world.advance(2 - TICK)
    assert waiter.memory == []
    world.advance(TICK)
    assert (waiter.memory[0]["departure"].kind, waiter.memory[0]["departure"].blamed) == (pb.Departure.LOST, [1])
