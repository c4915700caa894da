"""Tokens, listeners, and bytes that no peer would send."""

import contextlib
import random
import socket
import struct
import threading
import tracemalloc

import grpc
import msgpack
import numpy as np
import psutil
import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

import meshkit
from meshkit import protocol
from meshkit.collectives import allgather as gathering
from meshkit.collectives import inplace, reducing, rooted
from meshkit.collectives.team import OutOfStepError, Team
from meshkit.launch.locate import derived_port
from meshkit.settings import Settings
from meshkit.transport.handshake import Answerer, Dialler, HandshakeError, Purpose
from meshkit.transport.link import LinkClosedError, ReceiveLink, SendLink
from meshkit.v1 import master_pb2 as pb

from harness import BIN, free_port, peak_memory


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
            for data in (b"", b"\xff" * 9, pb.FromRank(wait=pb.Wait(closed=99)).SerializeToString()):
                with contextlib.suppress(grpc.RpcError):
                    assert all(pb.ToRank.FromString(reply).HasField("refusal") for reply in attend(iter([data]), 10))
        (flags._directory / "flag-0").unlink()
        flags.wait(0)
    flags.set("stop")
    assert [(rank.value(), rank.stderr) for rank in ranks] == [(None, "")] * 2
    assert "Traceback" not in master.stderr


@pytest.mark.parametrize(
    ("secret", "target", "certificate"), [(b"old attempt", 1, b""), (b"secret", 2, b""), (b"secret", 1, b"another")]
)
def test_the_handshake_rejects_another_attempt_rank_or_certificate(secret, target, certificate):
    near, far = socket.socketpair()

    def dial():
        with near, contextlib.suppress(OSError):
            Dialler(near, secret, Purpose(7, 0, 0, target)).greet()

    threading.Thread(target=dial).start()
    with far, pytest.raises(HandshakeError):
        Answerer(far, b"secret", certificate).read_purpose(own_rank=1)


def frame(*entries):
    body = msgpack.packb(entries)
    return (struct.pack("<Q", len(body)) + body).ljust(64, b"\0")


SIGNATURE = (1, "all_gather", "", "")
BAD_BYTES = {
    "absurd frame length": (
        struct.pack("<Q", 1 << 60).ljust(64, b"\0"),
        "announced a frame of 1,152,921,504,606,846,976",
    ),
    "absurd array": (frame((SIGNATURE, (b"", [(0, "<f8", 8, (1 << 57,))], None))), "more than max_payload_size"),
    "absurd header": (frame((SIGNATURE, (1 << 60, 1))), "more than max_payload_size"),
    "negative shape": (frame((SIGNATURE, (b"", [(0, "<f8", 8, (-1,))], None))), "envelope is malformed"),
    "no entry": (frame("nonsense"), "frame is malformed"),
    "truncated": (struct.pack("<Q", 5000).ljust(128, b"\0"), "is gone"),
}


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("case", BAD_BYTES)
def test_a_peer_that_breaks_the_protocol_is_named_and_nothing_large_is_allocated(lab, flags, transport, case):
    data, words = BAD_BYTES[case]

    def work(rank):
        group = meshkit.init()
        if rank == 1:
            flags.wait("joined")
            group._calls.team.lane.outlet(0).write(memoryview(data))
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


class Tape(ReceiveLink, SendLink):
    """Stands for a peer: plays some bytes, a few at a time, and swallows what it is sent."""

    spins, meter = 0, None

    def __init__(self, data, step):
        super().__init__(1)
        self._data, self._step = memoryview(data), step
        self.outlets = self.inlets = {1: self}

    def read_into(self, piece):
        count = min(len(piece), len(self._data), self._step)
        if not count:
            raise LinkClosedError(1)
        piece[:count], self._data = self._data[:count], self._data[count:]
        return count

    def write(self, piece):
        return len(piece)

    def await_verdict(self, peer):
        raise meshkit.PeerLostError("the tape has ended", [peer])

    def outlet(self, *_):
        return self

    ready = close = inlet = wait = wait_for_frame = outlet


VERBS = {
    "all_gather": ("", lambda team: gathering.all_gather(team, np.ones(3))),
    "all_reduce": ("op=sum", lambda team: reducing.all_reduce(team, np.ones(3), "sum")),
    "all_reduce_": ("op=sum", lambda team: inplace.all_reduce_(team, np.ones(3), "sum")),
    "broadcast": ("root=1", lambda team: rooted.broadcast(team, None, 1)),
    "all_to_all": ("", lambda team: rooted.all_to_all(team, [0, 1])),
}
ONE_BLOCK = msgpack.packb(msgpack.ExtType(0, bytes(4)))
LAYOUT = msgpack.packb([("", (0, "<f8", 8, (3,)))])
atoms = st.sampled_from(
    [None, True, 0, 1, 3, 8, 24, -1, 2**40, 1.5, "", "<f8", "|O", b"", bytes(24), ONE_BLOCK, LAYOUT]
)
junk = st.recursive(atoms, lambda inner: st.lists(inner, max_size=4), max_leaves=8)
specs = st.tuples(st.integers(0, 5) | junk, st.just("<f8") | junk, st.just(8) | junk, st.just([3]) | junk)
envelopes = junk | st.tuples(st.just(ONE_BLOCK) | junk, st.lists(specs, max_size=2), st.just([bytes(24)]) | junk)
envelopes |= st.tuples(st.just(LAYOUT), junk)


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(list(VERBS)),
    envelopes,
    st.none() | st.tuples(junk, junk, junk, junk),
    st.binary(max_size=200),
    st.data(),
)
@settings(max_examples=800)
def test_the_frame_parser_raises_only_meshkits_errors(verb, envelope, odd_signature, rest, data):
    terms, call = VERBS[verb]
    played = bytearray(frame((odd_signature or (1, verb, "", terms), envelope)))
    played += data.draw(st.sampled_from([b"", frame(None, envelope), frame(((0, "", None, None), envelope))])) + rest
    for position in data.draw(st.lists(st.integers(0, len(played) - 1), max_size=2)):
        played[position] = data.draw(st.integers(0, 255))
    team = Team(0, 2, Settings(max_payload_size=1 << 20), lambda: "here")
    team.number, team.verb, team.lane = 1, verb, Tape(played, data.draw(st.sampled_from([1, 7, 1000])))
    tracemalloc.start()
    try:
        with contextlib.suppress(meshkit.MeshError, OutOfStepError):
            call(team)
        assert tracemalloc.get_traced_memory()[1] < 80 << 20
    finally:
        tracemalloc.stop()
