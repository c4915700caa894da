"""Tokens, listeners, and bytes that no peer would send."""

import contextlib
import random
import socket
import struct

import grpc
import msgpack
import numpy as np
import psutil
import pytest
import trustme

import meshkit
from meshkit import protocol
from meshkit.launch.locate import derived_port
from meshkit.v1 import master_pb2 as pb

from harness import BIN, free_port, peak_memory
from samples import frame, opening_frame


def steady(flags):
    def work(rank):
        while not meshkit.all_reduce(flags.is_set("stop")):
            assert meshkit.new_group([0, 1]).all_reduce(np.ones(10_000))[0] == 2
            flags.set(rank)

    return work


def listeners(processes):
    return [c.laddr for p in processes for c in p.net_connections("tcp") if c.status == psutil.CONN_LISTEN]


def test_a_local_job_listens_on_loopback_only_and_shows_no_token(lab, flags):
    ranks = lab.ranks(steady(flags), 2, MESHKIT_TOKEN="hunter2")
    flags.wait(0, 1)
    assert [address.ip.removeprefix("::ffff:") for address in listeners(lab.living())] == ["127.0.0.1"] * 3
    assert not any("hunter2" in " ".join(process.cmdline()) for process in lab.living())
    assert "hunter2" not in lab.start([BIN / "meshkit", "status", "--json", "--stacks"]).succeed()
    flags.set("stop")
    assert [rank.value() for rank in ranks] == [None] * 2


@pytest.mark.parametrize("token", [None, "wrong"])
def test_a_wrong_token_is_refused(lab, token):
    (lab.directory / "token").write_text("\ufeffhünter2\r\n")
    (lab.directory / "token").chmod(0o600)
    master = lab.master("--token-file", lab.directory / "token")
    with pytest.raises(meshkit.JoinError, match="token is wrong or missing"):
        meshkit.connect(master.address, rank=0, world_size=2, token=token)
    status = lab.start([BIN / "meshkit", "status", "--master", master.address], MESHKIT_TOKEN=token)
    assert (status.wait(), "token is wrong" in status.stderr) == (1, True)
    assert lab.values(lambda rank: meshkit.all_reduce(1), 2, master=master, MESHKIT_TOKEN="hünter2") == [2, 2]
    assert "hünter2" not in master.stdout + master.stderr


def test_an_embedded_master_without_a_token_admits_only_its_own_job(lab, flags):
    port = free_port()
    lab.ranks(steady(flags), 2, MASTER_PORT=port)
    flags.wait(0, 1)
    with pytest.raises(meshkit.JoinError, match="embedded master of another job"):
        meshkit.connect(f"127.0.0.1:{derived_port(port)}", rank=0, world_size=2, job="guest")


def test_tls_mistakes_are_explained(lab):
    authority, ca, other, pair = trustme.CA(), *(lab.directory / name for name in ("ca", "other", "pair"))
    authority.cert_pem.write_to_path(ca), trustme.CA().cert_pem.write_to_path(other)
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pair)
    secure, plain = lab.master("--tls-cert", pair, "--tls-key", pair), lab.master()
    for address, options, words in [
        (f"localhost:{secure.port}", {"tls_ca": other}, "is not trusted"),
        (secure.address, {"tls_ca": ca}, "dial a name that the certificate lists"),
        (secure.address, {"join_timeout": 0.5}, "set MESHKIT_TLS_CA"),
        (plain.address, {"tls_ca": ca}, "does not speak TLS"),
        (plain.address, {"tls_cert": ca, "tls_key": ca}, "not a PEM certificate and its key"),
    ]:
        with pytest.raises(meshkit.MeshError, match=words):
            meshkit.connect(address, rank=0, world_size=2, **options)


def test_stray_bytes_on_any_port_disturb_nothing(lab, flags):
    master = lab.master()
    ranks = lab.ranks(steady(flags), 2, master=master)
    flags.wait(0, 1)
    noise = random.Random(0)
    doors = [(socket.AF_INET, ("127.0.0.1", address.port)) for address in listeners(lab.living())]
    for process in lab.living():
        names = {c.laddr for c in process.net_connections("unix") if c.laddr.startswith("@meshkit")}
        doors += [(socket.AF_UNIX, "\0" + name[1:]) for name in names]
    assert len(doors) == 5
    with contextlib.ExitStack() as open_connections:
        for family, door in doors:
            for data in [b"GET / HTTP/1.1\r\n\r\n", b"meshkit\1" + bytes(200), noise.randbytes(50_000), *[b""] * 150]:
                stray = open_connections.enter_context(socket.socket(family))
                stray.connect(door)
                with contextlib.suppress(OSError):
                    stray.sendall(data)
        with grpc.insecure_channel(master.address, [("grpc.enable_http_proxy", 0)]) as channel:
            attend = channel.stream_stream(f"/{protocol.SERVICE}/Attend")
            for data in (b"", b"\xff" * 9, pb.FromRank(wait=pb.Wait(closed_peer=99)).SerializeToString()):
                with contextlib.suppress(grpc.RpcError):
                    assert all(pb.ToRank.FromString(reply).HasField("refusal") for reply in attend(iter([data]), 10))
        (flags._directory / "flag-0").unlink()
        flags.wait(0)
    flags.set("stop")
    assert [(rank.value(), rank.stderr) for rank in ranks] == [(None, "")] * 2
    assert "Traceback" not in master.stderr


SIGNATURE = (2, "all_gather", "", "")
# An entry for the opening round, if any; further bytes for the link; and what the error says.
BAD_BYTES = {
    "absurd array": ((SIGNATURE, (b"", [(0, "<f8", 8, (1 << 57,))], None)), b"", "more than max_payload_size"),
    "absurd header": ((SIGNATURE, (1 << 60, 1)), b"", "more than max_payload_size"),
    "negative shape": ((SIGNATURE, (b"", [(0, "<f8", 8, (-1,))], None)), b"", "envelope is malformed"),
    "data of another call": ((SIGNATURE, (b"", [(0, "<f8", 8, (8,))], None)), bytes(64), "not the data of call 2"),
    "no entry": (("nonsense",), b"", "entry is malformed"),
    "no entries": (None, frame("nonsense"), "frame is malformed"),
    "absurd frame length": (None, struct.pack("<Q", 1 << 60).ljust(64, b"\0"), "a frame of 1,152,921,504,606,846,976"),
    "truncated": (None, struct.pack("<Q", 5000).ljust(128, b"\0"), "is gone"),
}
IN_SLOTS = [(case, "auto") for case, (entry, _, _) in BAD_BYTES.items() if entry]


@pytest.mark.parametrize(("case", "transport"), [*IN_SLOTS, *((case, "tcp") for case in BAD_BYTES)])
def test_a_peer_that_breaks_the_protocol_is_named_and_nothing_large_is_allocated(lab, flags, transport, case):
    entry, data, words = BAD_BYTES[case]

    def work(rank):
        group = meshkit.init()
        group.barrier()
        if rank == 1:
            flags.wait("joined")
            scope = group._communicator.scope
            if shared_slots := scope.rounds.shared_slots:
                shared_slots.put_entry(msgpack.packb(entry))
                shared_slots.meet(0, 0)
            scope.channel.sender(0).write(
                memoryview((opening_frame(*entry) if entry and not shared_slots else b"") + data)
            )
            if case != "truncated":
                flags.wait("done")
            psutil.Process().kill()
        flags.set("joined")
        try:
            group.all_gather("text")
        except meshkit.MeshError as error:
            flags.set("done")
            return error, peak_memory()

    error, peak = lab.ranks(work, 2, MESHKIT_TRANSPORT=transport)[0].value()
    assert (error.ranks, words in str(error), peak < 150 << 20) == ([1], True, True), str(error)
