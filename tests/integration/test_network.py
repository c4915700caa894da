"""Several hosts, as network namespaces that each test makes for itself."""

import os
import socket
import sys
import time

import numpy as np
import psutil
import pytest
import trustme

import meshkit

from harness import heavy, transports, until

BIG = 300_000


def reduce_and_report(rank):
    group = meshkit.init()
    assert (group.all_reduce(np.full(BIG, rank + 1.0)) == sum(range(group.world_size() + 1))).all()
    assert group.all_to_all([rank] * group.world_size()) == list(range(group.world_size()))
    return transports(group)


def on(lab, hosts, work, **options):
    """One rank for each entry of `hosts`. Without a master, rank 0 starts one."""
    if "master" not in options:
        options.setdefault("MASTER_ADDR", hosts[0].address)
    return lab.ranks(work, len(hosts), prefixes=[host.prefix for host in hosts], **options)


def master_on(lab, host, *flags):
    return lab.master("--host", host.address, *flags, prefix=host.prefix)


def assert_direct(ranks, kinds=frozenset(["tcp"])):
    assert [(rank.value(), rank.stderr) for rank in ranks] == [(kinds, "")] * len(ranks)


def test_the_master_by_short_name_full_name_address_and_alias(lab, network):
    head, worker = network.host("head"), network.host()
    for host in (head, worker):
        host.set_hosts_file(f"{head.address} head.cluster.test head scheduler")
    master = lab.master("--host", "head.cluster.test", prefix=head.prefix)
    ranks = [
        lab.call(
            reduce_and_report,
            rank,
            prefix=worker.prefix,
            MESHKIT_MASTER=f"{name}:{master.port}",
            MESHKIT_JOB="job",
            RANK=rank,
            WORLD_SIZE=4,
        )
        for rank, name in enumerate(["head", "head.cluster.test", head.address, "scheduler"])
    ]
    assert_direct(ranks, {"shm"})


@pytest.mark.parametrize(
    ("name", "words"), [("elsewhere", "not an address of this machine"), ("unknown", "does not resolve")]
)
def test_a_name_that_cannot_be_listened_on_is_explained(lab, network, name, words):
    head, other = network.host(), network.host()
    head.set_hosts_file(f"{other.address} elsewhere")
    master = lab.start([sys.executable.rpartition("/")[0] + "/meshkit-master", "--host", name], prefix=head.prefix)
    assert (master.wait(), words in master.stderr) == (1, True)


def test_own_names_resolve_to_loopback_and_the_endpoint_is_an_alias(lab, network):
    hosts = [network.host("alpha"), network.host("beta")]
    hosts[0].set_hosts_file("127.0.1.1 alpha rendezvous")
    hosts[1].set_hosts_file(f"127.0.1.1 beta\n{hosts[0].address} rendezvous")

    def work(rank):
        kinds = reduce_and_report(rank)
        masters = [
            p.pid for p in psutil.process_iter(["cmdline"]) if "meshkit-embedded-master" in (p.info["cmdline"] or ())
        ]
        ours = [pid for pid in masters if psutil.Process(pid).environ().get("MASTER_ADDR") == "rendezvous"]
        meshkit.barrier()
        return kinds, len(ours), meshkit.local_rank(), meshkit.local_world_size()

    ranks = on(lab, [*hosts, *hosts], work, MASTER_ADDR="rendezvous")
    assert [rank.value() for rank in ranks] == [({"shm", "tcp"}, 1, rank // 2, 2) for rank in range(4)]


def test_hosts_with_one_unresolvable_name_and_a_resolver_that_never_answers(lab, network, flags):
    hosts = [network.host("container"), network.host("container")]

    def work(rank):
        import meshkit.client.client  # noqa: F401

        with socket.socket(type=socket.SOCK_DGRAM) as resolver:
            resolver.bind(("127.0.0.1", 53))
            flags.set(rank)
            flags.wait(0, 1)
            return reduce_and_report(rank)

    ranks = on(lab, hosts, work, master=master_on(lab, hosts[0]))
    assert_direct(ranks)
    assert max(rank.ended_at for rank in ranks) - flags.wait(0, 1) < 2


def test_ipv6_only_and_ipv4_only(lab, network):
    assert_direct(on(lab, [network.host(ipv6=True), network.host(ipv6=True)], reduce_and_report))
    hosts = [network.host(), network.host()]
    for host in hosts:
        host.run("sysctl", "-qw", "net.ipv6.conf.all.disable_ipv6=1")
    assert_direct(on(lab, hosts, reduce_and_report))


def test_decoy_bridges_and_differently_named_links(lab, network):
    hosts = [network.host(link=link, decoy="172.17.0.1/16") for link in ("ens5", "ib0", "bond1")]
    assert_direct(on(lab, hosts, reduce_and_report))


def test_a_wrong_peer_at_an_advertised_address_is_rejected(lab, network):
    """Rank 1's best address is, on the network, rank 2's; and all three have the same port."""
    hosts = [network.host(), network.host(), network.host()]
    hosts[2].ip("address", "add", "10.77.0.99/24", "dev", "eth0")

    def work(rank):
        from meshkit import addresses

        own = addresses.own_addresses
        addresses.own_addresses = lambda *_: ["10.77.0.99", *own()] if rank == 1 else [own()[0]]
        from meshkit.transport import listener

        start = listener.Listener.__init__
        listener.Listener.__init__ = lambda self, settings, several, _: start(self, settings, several, None)
        return reduce_and_report(rank)

    assert_direct(on(lab, hosts, work, MESHKIT_PORT_RANGE="40000-40000"))


@pytest.mark.heavy
def test_a_name_that_is_missing_then_wrong_then_right(lab, network):
    head, worker, dead = network.host(), network.host(), network.host()
    dead.cut_off()
    master = master_on(lab, head)
    variables = {"MESHKIT_MASTER": f"service:{master.port}", "MESHKIT_STALL_WARNING": 0.5}
    ranks = on(lab, [worker, worker], reduce_and_report, **variables)
    until(lambda: all("the name service does not resolve" in rank.stderr for rank in ranks))
    worker.set_hosts_file(f"{dead.address} service")
    until(lambda: any("cannot be reached" in rank.stderr for rank in ranks))
    worker.set_hosts_file(f"{head.address} service")
    changed_at = time.monotonic()
    assert all(rank.value() == {"shm"} and rank.ended_at - changed_at < 2.5 for rank in ranks)


@pytest.mark.parametrize("verdict", ["drop", *heavy("reject with tcp reset")])
def test_blocked_ranks_use_the_relay_under_the_message_limit_with_one_warning(lab, network, verdict):
    head, *hosts = network.host(), network.host(), network.host()
    for host, other in (hosts, hosts[::-1]):
        host.filter_input(f"ip saddr {other.address} meta l4proto tcp {verdict}")
    ranks = on(lab, hosts, reduce_and_report, master=master_on(lab, head, "--max-message-size", "64KiB"))
    assert [rank.value() for rank in ranks] == [{"relay"}] * 2
    (warning,) = (ranks[0].stderr + ranks[1].stderr).splitlines()
    assert f"rank 0 ({hosts[0].name}, pid {ranks[0].pid}" in warning
    assert f"rank 1 ({hosts[1].name}, pid {ranks[1].pid}" in warning


@pytest.mark.heavy
def test_a_middlebox_that_accepts_and_swallows_is_no_busy_peer(lab, network):
    hosts = [network.host(), network.host()]
    hosts[1].filter_input("tcp dport 40000 tcp flags & psh == psh drop")
    ranks = on(lab, hosts, reduce_and_report, MESHKIT_PORT_RANGE=40000)
    assert [rank.value() for rank in ranks] == [{"relay"}, {"tcp"}]


def test_a_port_range_gets_through_a_firewall(lab, network):
    head, *hosts = network.host(), network.host(), network.host()
    for host in hosts:
        host.filter_input("iifname eth0 tcp flags == syn tcp dport != 40000-40001 drop")
    master = master_on(lab, head)
    assert_direct(
        on(lab, hosts * 2, reduce_and_report, master=master, MESHKIT_PORT_RANGE="40000-40001"), {"tcp", "shm"}
    )
    crowded = on(lab, hosts[:1] * 2, reduce_and_report, master=master, MESHKIT_PORT_RANGE=40000)
    loser = until(lambda: next((rank for rank in crowded if not rank.running), None))
    assert "no port is free in port_range 40000-40000" in str(loser.error(meshkit.ConfigError))


@pytest.mark.parametrize("interface", ["fast*", *heavy("fast0", "10.88.0.0/24")])
def test_the_interface_setting_chooses_the_network(lab, network, interface):
    hosts = [network.host(), network.host()]
    hosts[0].ip("link", "add", "name", "fast0", "type", "veth", "peer", "name", "fast0", "netns", hosts[1].namespace)
    for number, host in enumerate(hosts, 1):
        host.ip("address", "add", f"10.88.0.{number}/24", "dev", "fast0")
        host.ip("link", "set", "fast0", "up")
    assert_direct(on(lab, hosts, reduce_and_report, MESHKIT_INTERFACE=interface))
    assert all(host.bytes_sent() < BIG for host in hosts)


@pytest.mark.parametrize("verb", ["all_reduce", *heavy("all_gather", "broadcast")])
def test_a_ring_enters_each_host_once_however_ranks_are_numbered(lab, network, verb):
    hosts, size = [network.host(), network.host()], 16 << 20

    def work(rank):
        getattr(meshkit, verb)(np.ones(size, "u1"))

    assert [rank.value() for rank in on(lab, hosts * 2, work)] == [None] * 4
    ideal = size * {"all_reduce": 2 * 3 / 4, "all_gather": 3, "broadcast": 1}[verb]
    assert ideal < hosts[0].bytes_sent() < 1.05 * ideal


def forever(flags):
    def work(rank):
        while True:
            assert meshkit.all_reduce(np.ones(BIG))[-1] == meshkit.world_size()
            flags.set(rank)

    return work


def test_a_rank_that_is_cut_off_is_named_within_the_liveness_limit(lab, network, flags):
    hosts = [network.host() for _ in range(3)]
    ranks = on(lab, hosts, forever(flags), MESHKIT_LIVENESS_TIMEOUT=3)
    flags.wait(0, 1, 2)
    hosts[1].cut_off()
    cut_at = time.monotonic()
    for rank in ranks[0], ranks[2]:
        error = rank.error(meshkit.PeerLostError)
        assert f"rank 1 ({hosts[1].name}, pid {ranks[1].pid}) has not answered for 3 s" in str(error)
        assert rank.ended_at - cut_at < 5
    ranks[1].error(meshkit.PeerLostError)


def test_a_host_that_is_lost_with_the_master_is_noticed_while_data_to_it_is_unacknowledged(lab, network, flags):
    def work(rank):
        meshkit.send(None, 0) if rank else meshkit.recv(1)
        flags.set(rank)
        flags.wait("cut off" if rank else "never")
        meshkit.send(np.ones(5_000_000), 0)

    hosts = [network.host(), network.host()]
    ranks = on(lab, hosts, work, MESHKIT_LIVENESS_TIMEOUT=3)
    flags.wait(0, 1)
    hosts[0].cut_off()
    flags.set("cut off")
    assert ranks[1].error(meshkit.PeerLostError).ranks == [0, 1]
    assert ranks[1].ended_at - flags.wait("cut off") < 5


def test_a_rank_killed_behind_a_firewall_is_named_within_two_seconds(lab, network, flags):
    head, *hosts = network.host(), network.host(), network.host()
    for host in hosts:
        host.filter_input("iifname eth0 tcp flags == syn drop")
    ranks = on(lab, hosts, forever(flags), master=master_on(lab, head), MESHKIT_TRANSPORT="relay")
    flags.wait(0, 1)
    killed_at = ranks[1].kill()
    assert ranks[0].error(meshkit.PeerLostError).ranks == [1]
    assert ranks[0].ended_at - killed_at < 2


def test_a_broken_link_between_live_ranks_blames_the_network(lab, network, flags):
    head, *hosts = network.host(), network.host(), network.host()
    ranks = on(lab, hosts, forever(flags), master=master_on(lab, head), MESHKIT_LIVENESS_TIMEOUT=2)
    flags.wait(0, 1)
    for host, other in (hosts, hosts[::-1]):
        host.filter_input(f"ip saddr {other.address} drop")
    for rank in ranks:
        error = rank.error(meshkit.PeerLostError)
        assert (error.ranks, "broke, although both still run" in str(error)) == ([0, 1], True), str(error)


def test_a_partition_from_the_master_alone_ends_nothing(lab, network, flags):
    def work(rank):
        meshkit.barrier()
        flags.set(rank)
        if rank:
            flags.wait("healed")
            time.sleep(3)
        return meshkit.all_reduce(1)

    head, *hosts = network.host(), network.host(), network.host()
    ranks = on(lab, hosts, work, master=master_on(lab, head, "--liveness-timeout", 3), MESHKIT_LIVENESS_TIMEOUT=3)
    flags.wait(0, 1)
    head.cut_off()
    time.sleep(5)
    head.filter_input()
    flags.set("healed")
    assert [rank.value() for rank in ranks] == [2, 2]


@pytest.mark.heavy
def test_idle_links_outlast_a_firewall_that_forgets(lab, network):
    hosts = [network.host(), network.host()]
    hosts[1].filter_input("ct state invalid drop")
    hosts[1].run(
        "sysctl",
        "-qw",
        "net.netfilter.nf_conntrack_tcp_timeout_established=3",
        "net.netfilter.nf_conntrack_tcp_loose=0",
    )

    def work(rank):
        reduce_and_report(rank)
        time.sleep(6)
        return reduce_and_report(rank)

    assert_direct(on(lab, hosts, work, MESHKIT_LIVENESS_TIMEOUT=4))


@pytest.mark.parametrize("length", [16 << 20, *heavy(256 << 20)])
@pytest.mark.parametrize("options", [*heavy("size=1m"), "ro"])
def test_dev_shm_is_not_needed(lab, network, options, length):
    def work(rank):
        array = np.ones(length, "u1")
        assert meshkit.all_reduce_(array).min() == 2
        return transports(meshkit.init())

    host = network.host()
    host.prefix = [*host.prefix, "sh", "-c", f'mount -t tmpfs -o {options} none /dev/shm && exec "$@"', "-"]
    assert_direct(on(lab, [host, host], work, MASTER_ADDR="127.0.0.1"), {"shm"})


def test_a_python_without_memfd_create_shares_memory_all_the_same(lab):
    def work(rank):
        vars(os).pop("memfd_create", None)
        return reduce_and_report(rank)

    assert_direct(lab.ranks(work, 2), {"shm"})


def test_containers_that_share_a_network_but_not_a_name_link_directly(lab, network):
    host = network.host()
    renamed = [[*host.prefix, "sh", "-c", f'hostname box{rank} && exec "$@"', "-"] for rank in range(2)]
    assert_direct(lab.ranks(reduce_and_report, 2, prefixes=renamed), {"shm"})


def test_without_shared_memory_a_socket_serves(lab):
    def work(rank):
        from meshkit.transport import shm

        shm._CLOSE_ON_EXEC = 1 << 20  # the kernel refuses the call, as a sandbox's would
        return reduce_and_report(rank)

    assert_direct(lab.ranks(work, 3), {"unix"})


@pytest.mark.heavy
def test_sixty_four_ranks_need_few_sockets(lab, network):
    def work(rank):
        assert meshkit.all_reduce(np.ones(BIG))[0] == len(meshkit.all_gather(np.ones(9000))) == 64
        return len(psutil.Process().net_connections("tcp")), meshkit.barrier()

    host = network.host()
    host.run("sysctl", "-qw", "net.ipv4.ip_local_port_range=50000 50400")
    ranks = on(lab, [host] * 64, work, MASTER_ADDR="127.0.0.1", MESHKIT_TRANSPORT="tcp")
    # At each of 6 distances: a link ahead, one from behind, and the way back to the opening round's partner.
    assert max(rank.value(110)[0] for rank in ranks) <= 3 * 6 + 2  # with the listener and the master


SECRET = b"the quick brown fox"


def sniff(flags):
    """Runs in the switch, and counts the packets that show the secret."""
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as wire:
        wire.settimeout(0.1)
        flags.set("sniffing")
        seen = 0
        while True:
            try:
                seen += SECRET in wire.recv(1 << 16)
            except TimeoutError:
                if flags.is_set("done"):
                    return seen


@pytest.mark.parametrize(
    ("mode", "kind"), [("plain", "tcp"), ("embedded", "tls"), *heavy(("standalone", "tls"), ("ca only", "relay"))]
)
def test_with_tls_no_data_and_no_token_crosses_hosts_in_the_clear(lab, network, flags, mode, kind):
    hosts = [network.host(), network.host()]
    authority = trustme.CA()
    issued = authority.issue_cert(hosts[0].address)
    ca, cert, key = (lab.directory / name for name in ("ca.pem", "cert.pem", "key.pem"))
    (
        authority.cert_pem.write_to_path(ca),
        issued.cert_chain_pems[0].write_to_path(cert),
        issued.private_key_pem.write_to_path(key),
    )
    options = {"MESHKIT_TOKEN": SECRET.decode()}
    if mode != "plain":
        options["MESHKIT_TLS_CA"] = ca
    if kind == "tls":
        options |= {"MESHKIT_TLS_CERT": cert, "MESHKIT_TLS_KEY": key}
    if mode in ("standalone", "ca only"):
        flags_of_master = ("--host", hosts[0].address, "--tls-cert", cert, "--tls-key", key)
        options["master"] = lab.master(*flags_of_master, prefix=hosts[0].prefix, MESHKIT_TOKEN=SECRET.decode())

    def work(rank):
        assert meshkit.all_gather(SECRET) == [SECRET] * 2
        assert meshkit.all_gather(SECRET * 500_000) == [SECRET * 500_000] * 2
        return reduce_and_report(rank)

    sniffer = lab.call(sniff, flags, prefix=["ip", "netns", "exec", network.switch])
    flags.wait("sniffing")
    assert [rank.value() for rank in on(lab, hosts, work, **options)] == [{kind}] * 2
    flags.set("done")
    assert (sniffer.value() > 0) == (mode == "plain")
