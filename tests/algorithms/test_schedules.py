"""Every schedule, run on symbols over links that hold nothing: each contribution counts once, and none deadlocks."""

import collections
import operator
import random

import pytest

from meshkit.algorithms import schedules, tuning
from meshkit.algorithms.schedules import Reduce, Round, Send
from meshkit.core.topology import BEFORE, INSTEAD, Topology
from meshkit.values.arithmetic import ReductionOrder

from harness import heavy

parts = operator.attrgetter("sends", "receives", "copies")


@pytest.fixture(params=[[*range(1, 19), 31, 32, 33], *heavy(range(1, 65))], ids=["few ranks", "all sizes"])
def sizes(request):
    return request.param


def contribution(rank, chunk):
    """Seven bits for each rank, so that a sum counts each one's. The rest says which chunk it is."""
    return chunk, 1 << 7 * rank


def total(size, chunk):
    return chunk, sum(1 << 7 * rank for rank in range(size))


class Rank:
    """Keeps the executor's rules. A step's memory is read when it is sent, and not before."""

    def __init__(self, number, schedule, in_place, preset):
        self.number, self._rounds, self._in_place = number, collections.deque(schedule), in_place
        self.result = {number: contribution(number, number)} if preset else {}
        self.finals = collections.Counter()
        self.sends, self.receives = {}, {}

    def read(self, chunk, from_input):
        if from_input and not (self._in_place and chunk in self.result):
            return contribution(self.number, chunk)
        return self.result[chunk]

    def next_round(self):
        """Returns the peers that it may now have something for, or from."""
        while self._rounds and not any(self.sends.values()) and not any(self.receives.values()):
            sends, receives, copies = parts(self._rounds.popleft())
            self.result.update({chunk: self.read(chunk, True) for chunks in copies for chunk in chunks})
            self.sends, self.receives = (collections.defaultdict(collections.deque) for _ in range(2))
            forwarded_from, written_by = {}, {}
            for step in sends:
                self.sends[step.peer].append(step)
            for step in receives:
                self.receives[step.peer].append(step)
                assert all(forwarded_from.setdefault(to, step.peer) == step.peer for to in step.forward), "a race"
                assert all(written_by.setdefault(chunk, step.peer) == step.peer for chunk in step.chunks), "a race"
            if sends or receives:
                return [(self.number, peer) for peer in self.sends] + [(peer, self.number) for peer in self.receives]
        return []

    def receive(self, step, values):
        for chunk, value in zip(step.chunks, values, strict=True):
            if isinstance(step, Reduce):
                own = self.read(chunk, step.from_input)
                assert own[0] == value[0] and not self.finals[chunk]
                value = (own[0], own[1] + value[1])
                self.finals[chunk] += step.final
            self.result[chunk] = value
        for peer in step.forward:
            self.sends[peer].append(Send(peer, step.chunks, False))


def run(plan, topologies, in_place=False, preset=False):
    ranks = [Rank(topology.rank, plan(topology), in_place, preset) for topology in topologies]
    links = [link for rank in ranks for link in rank.next_round()]
    while links:
        source, target = links.pop()
        sender, receiver = ranks[source], ranks[target]
        while sender.sends.get(target) and receiver.receives.get(source):
            send, receive = sender.sends[target].popleft(), receiver.receives[source].popleft()
            receiver.receive(receive, [sender.read(chunk, send.from_input) for chunk in send.chunks])
            links += [(target, peer) for peer in receive.forward] + sender.next_round() + receiver.next_round()
    assert not any(any(rank.sends.values()) or any(rank.receives.values()) for rank in ranks), "a deadlock"
    return ranks


def layouts(size):
    """One host; and uneven hosts whose ranks are numbered in any order."""
    dice = random.Random(size)
    for hosts in ([0] * size, [int(dice.paretovariate(1)) for _ in range(size)]):
        yield [Topology(rank, hosts) for rank in range(size)]


def assert_reduced(ranks, chunks_of):
    for rank in ranks:
        assert all(rank.result[chunk] == total(len(ranks), chunk) for chunk in chunks_of(rank.number))
    finals = sum((rank.finals for rank in ranks), collections.Counter())
    assert finals == {chunk: 1 for rank in ranks for chunk in chunks_of(rank.number)}, "a mean divides once"


@pytest.mark.parametrize("plan", [schedules.ring_all_reduce, schedules.halving_all_reduce])
@pytest.mark.parametrize("in_place", [False, True])
def test_all_reduce(plan, in_place, sizes):
    assert plan(Topology(0, [0])) == ()
    for size in sizes[1:]:
        for topologies in layouts(size):
            assert_reduced(run(plan, topologies, in_place), lambda rank, size=size: range(size))


@pytest.mark.parametrize("in_place", [False, True])
def test_hierarchical_all_reduce(in_place, sizes):
    for size in sizes[1:]:
        for topologies in [list(layouts(size))[1], [Topology(rank, range(size)) for rank in range(size)]]:
            if (hosts := topologies[0].host_count) > 1:
                ranks = run(schedules.hierarchical_all_reduce, topologies, in_place)
                assert_reduced(ranks, lambda rank, hosts=hosts: range(hosts))


def test_reduce_scatter(sizes):
    assert schedules.ring_reduce_scatter(Topology(0, [0])) == ()
    for size in sizes[1:]:
        for topologies in layouts(size):
            assert_reduced(run(schedules.ring_reduce_scatter, topologies), lambda rank: [rank])


@pytest.mark.parametrize(
    ("plan", "chunk_for"),
    [
        (schedules.ring_all_gather, lambda source, target: source),
        (schedules.doubling_all_gather, lambda source, target: source),
        (schedules.pairwise_all_to_all, lambda source, target: target),
        (schedules.direct_all_to_all, lambda source, target: target),
    ],
)
def test_every_rank_gets_its_chunk_from_every_other(plan, chunk_for, sizes):
    for size in sizes:
        for topologies in layouts(size):
            for rank in run(plan, topologies, preset=plan is schedules.doubling_all_gather):
                rank.result.pop(rank.number, None)
                others = [other for other in range(size) if other != rank.number]
                assert rank.result == {other: contribution(other, chunk_for(other, rank.number)) for other in others}


@pytest.mark.parametrize("size", [*range(1, 19), 31, 32, 33, *heavy(*range(19, 31), *range(34, 65))])
def test_the_rooted_schedules_from_every_root(size):
    for topologies in layouts(size):
        for root in range(size):

            def results(plan, topologies=topologies, root=root):
                return [rank.result for rank in run(lambda topology: plan(topology, root), topologies)]

            def off_the_root(result_of, root=root):
                return [{} if rank == root else result_of(rank) for rank in range(size)]

            assert results(schedules.pipeline_broadcast) == off_the_root(lambda _, r=root: {0: contribution(r, 0)})
            assert results(schedules.direct_scatter) == off_the_root(lambda to, r=root: {r: contribution(r, to)})
            gathered = results(schedules.direct_gather)
            assert gathered.pop(root) == {rank: contribution(rank, root) for rank in range(size) if rank != root}
            assert not any(gathered)
            with_trees = size < 20 or root == size // 3
            assert not with_trees or results(schedules.tree_broadcast) == results(schedules.pipeline_broadcast)
            for plan in [schedules.pipeline_reduce, schedules.tree_reduce][: 1 + with_trees] if size > 1 else ():
                reduced = run(lambda topology, plan=plan, root=root: plan(topology, root), topologies)
                assert_reduced(reduced, lambda rank, root=root: [0] * (rank == root))


def open_round(topologies):
    """For each rank: how its result was merged, and how many network steps lie in sequence before it has that."""
    hosts, links = topologies[0].hosts, collections.defaultdict(collections.deque)

    def rank_of(topology):
        held, steps = topology.rank, 0
        for target, source, place in topology.opening:
            if target is not None:
                links[topology.rank, target].append((held, steps + (hosts[target] != hosts[topology.rank])))
            while source is not None and not links[source, topology.rank]:
                yield
            if source is not None:
                arrived, their_steps = links[source, topology.rank].popleft()
                held = arrived if place is INSTEAD else (arrived, held) if place is BEFORE else (held, arrived)
                steps = max(steps, their_steps)
        results[topology.rank] = held, steps

    results, ranks = {}, list(map(rank_of, topologies))
    for _ in range(40):
        ranks = [rank for rank in ranks if next(rank, True) is None]
    assert not ranks and not any(links.values())
    return list(results.values())


def flattened(merged):
    return [merged] if isinstance(merged, int) else [*flattened(merged[0]), *flattened(merged[1])]


def test_the_opening_round_merges_all_ranks_alike_everywhere_in_the_rings_order(sizes):
    for size in sizes:
        for topologies in layouts(size):
            (merged,) = {merged for merged, _ in open_round(topologies)}
            assert flattened(merged) == topologies[0].ring
            assert (
                ReductionOrder(topologies[0].merge_order).fold(lambda first, second: (first, second), range(size))
                == merged
            )


def test_ordered_all_reduce(sizes):
    def plan(topology):
        return schedules.ordered_all_reduce(topology.rank, topology.merge_order)

    for size in sizes[1:]:
        for topologies in layouts(size):
            assert_reduced(run(plan, topologies, in_place=size % 2), lambda rank: [0])


def test_1024_ranks_on_128_hosts_take_few_network_steps():
    hosts = [rank // 8 for rank in range(1024)]
    topologies = [Topology(rank, hosts) for rank in range(1024)]
    # A barrier and a small all-reduce are the opening round alone.
    assert max(steps for _, steps in open_round(topologies)) == 7
    assert max(len(topology.opening) for topology in topologies) == 13
    assert {t.rank % 8 for t in topologies for to, _, _ in t.opening if to and hosts[to] != hosts[t.rank]} == {0}
    assert tuning.NETWORK.prefers_tree(topologies[0], 65 << 10)
    root = 77
    parents = {t.rank: schedules.tree_broadcast(t, root)[0].receives[0].peer for t in topologies if t.rank != root}

    def steps_to(rank):
        return 0 if rank == root else steps_to(parents[rank]) + (hosts[rank] != hosts[parents[rank]])

    assert max(map(steps_to, range(1024))) == 7


def test_a_ring_enters_each_host_once(sizes):
    for size in sizes[1:]:
        topologies = list(layouts(size))[1]
        crossings = sum(topology.hosts[topology.rank] != topology.hosts[topology.next] for topology in topologies)
        assert crossings == (topologies[0].host_count if topologies[0].host_count > 1 else 0)


def test_the_checker_finds_a_deadlock_and_a_contribution_that_counts_twice():
    topologies = [Topology(rank, [0, 0]) for rank in range(2)]

    def send_first(topology):
        sends, receives, _ = parts(*schedules.ring_all_gather(topology))
        return Round(sends), Round(receives=receives)

    def twice(topology):
        sends, (own,), _ = parts(*schedules.ring_reduce_scatter(topology))
        return Round(sends, (own._replace(final=False),)), Round(sends, (own._replace(from_input=False),))

    with pytest.raises(AssertionError, match="a deadlock"):
        run(send_first, topologies)
    with pytest.raises(AssertionError):
        assert_reduced(run(twice, topologies), lambda rank: [rank])
