"""Hosts that are some milliseconds apart: batches, several flows, and what becomes of a flow that fails."""

import contextlib
import hashlib
import random
import resource

import numpy as np
import pytest
import trustme

import meshkit
from integration.collectives.test_verbs import DTYPES, REFERENCES, random_program

from harness import heavy, until

LENGTH = 3_000_000


@pytest.fixture
def far(lab, network):
    """Starts a rank on each of so many hosts."""

    def start(work, size, **variables):
        hosts = [network.host() for _ in range(size)]
        slow = stack.enter_context(network.delay(hosts, 0.005))
        return hosts, lab.ranks(work, size, prefixes=[host.prefix for host in hosts], **slow, **variables)

    with contextlib.ExitStack() as stack:
        yield start


def ring_link(group):
    return group._communicator.scope.channel.senders[group._communicator.topology.next]


def sums(group):
    """Returns a digest of sums whose bits depend on the order, of arrays of every kind of window."""
    draw = np.random.default_rng(group.rank()).normal
    arrays = [draw(size=length).astype("f4") for length in (LENGTH, 300_000, 100_000, 20_000, 5, 7, 700_000)]
    arrays += [draw(size=LENGTH).astype("f2"), draw(size=(2000, 600)).T]
    results = [*group.reduce_scatter(arrays), *group.all_reduce_(arrays)]
    return hashlib.sha256(b"".join(each.tobytes() for each in results)).hexdigest()


@pytest.mark.parametrize("size", [2, *heavy(3, 5)])
def test_a_long_link_opens_flows_for_bulk_data_only_and_changes_no_bit(lab, network, far, size):
    def work(rank):
        group = meshkit.init()
        for _ in range(20):
            group.all_reduce_(np.ones(8000))
        few = {len(link.flows) for link in group._communicator.scope.channel.senders.values()}
        group.broadcast_(np.ones(100_000))
        return sums(group), few, len(ring_link(group).flows), group._communicator.scope.rounds.round_trip

    hosts, ranks = far(work, size)
    digests, few, many, round_trips = zip(*[rank.value() for rank in ranks], strict=True)
    assert (few, many) == (({1},) * size, (8,) * size)
    assert len(set(round_trips)) == 1 and round_trips[0] >= 0.01
    near = {"prefixes": [host.prefix for host in hosts], "MASTER_ADDR": hosts[0].address, "MESHKIT_INTERFACE": "eth0"}
    assert tuple(lab.values(lambda rank: sums(meshkit.init()), size, **near)) == digests


@pytest.mark.heavy
@pytest.mark.parametrize("size", [2, 3])
def test_random_programs_match_numpy(far, size):
    def work(rank):
        dice = random.Random(0)
        for _ in range(12):
            layout = [(dice.choice(DTYPES), (int(10 ** dice.uniform(2, 6)),)) for _ in range(dice.randint(1, 4))]
            random_program(size, layout, dice.choice(list(REFERENCES)), dice.randrange(size))(meshkit.init())

    for rank in far(work, size)[1]:
        rank.value(110)


def test_a_broadcast_in_the_opening_round_changes_no_buffer_if_the_ranks_disagree(far):
    def work(rank):
        for length in (100_000, 100_000):
            assert (meshkit.broadcast_(np.full(length, rank + 1.0), root=1) == 2).all()
        assert meshkit.init()._plans.broadcast_(np.ones(100_000), 1)
        array = np.full(100_000, rank + 1.0)
        with pytest.raises(meshkit.MismatchError):
            meshkit.broadcast_(array[: -1 if rank == 2 else None], root=1)
        return set(array), meshkit.broadcast(array, root=1).sum()

    assert [rank.value() for rank in far(work, 3)[1]] == [({rank + 1}, 200_000) for rank in range(3)]


@pytest.mark.parametrize("fate", ["reject with tcp reset", *heavy("drop")])
def test_one_flow_that_is_reset_or_stalls_is_a_fault_of_its_link(far, fate):
    def work(rank):
        group = meshkit.init()
        group.barrier()
        while group.all_reduce(len(ring_link(group).flows), op="min") < 8:
            group.all_reduce_(np.ones(LENGTH))
        if rank == 0:
            print(ring_link(group).flows[1].getsockname()[1], flush=True)
        with pytest.raises(meshkit.PeerLostError) as raised:
            while True:
                assert (group.all_reduce_(np.ones(LENGTH)) == 2).all()
        return sorted(raised.value.ranks)

    hosts, ranks = far(work, 2, MESHKIT_LIVENESS_TIMEOUT=4)
    until(lambda: ranks[0].stdout.endswith("\n"))
    hosts[1].filter_input(f"tcp sport {ranks[0].stdout.strip()} {fate}")
    assert [rank.value() for rank in ranks] == [[0, 1]] * 2


@pytest.mark.heavy
@pytest.mark.parametrize("limited", [0, 1])
def test_flows_leave_a_process_its_descriptors(far, limited):
    def work(rank):
        if rank == limited:
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        for _ in range(3):
            assert (meshkit.all_reduce_(np.ones(LENGTH)) == 2).all()
        return len(ring_link(meshkit.init()).flows)

    assert [rank.value() for rank in far(work, 2)[1]] == [1, 1]


@pytest.mark.heavy
def test_further_flows_have_tls_too_and_use_the_port_range(lab, far):
    authority, pem = trustme.CA(), lab.directory / "rank.pem"
    authority.issue_cert("10.77.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca := lab.directory / "ca.pem")

    def work(rank):
        for _ in range(3):
            assert (meshkit.all_reduce_(np.ones(LENGTH)) == 2).all()
        return [(flow.version(), flow.getpeername()[1]) for flow in ring_link(meshkit.init()).flows.values()]

    tls = {"MESHKIT_TLS_CERT": pem, "MESHKIT_TLS_KEY": pem, "MESHKIT_TLS_CA": ca}
    _, ranks = far(work, 2, MESHKIT_PORT_RANGE="7000-7000", **tls)
    assert [rank.value() for rank in ranks] == [[("TLSv1.3", 7000)] * 8] * 2
