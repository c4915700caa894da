"""Opening links: the handshake, dials that are called off, and crowds. All in one process, on loopback."""

import asyncio
import contextlib
import resource
import socket
import types

import pytest

from meshkit.settings import Settings
from meshkit.transport.connections import ConnectionManager
from meshkit.transport.handshake import Answerer, Dialler, HandshakeError, Purpose
from meshkit.transport.listener import Listener
from meshkit.v1 import master_pb2 as pb


@pytest.mark.parametrize(
    ("secret", "target", "certificate"), [(b"old attempt", 1, b""), (b"secret", 2, b""), (b"secret", 1, b"another")]
)
def test_the_handshake_rejects_another_attempt_rank_or_certificate(secret, target, certificate):
    async def shake():
        near, far = socket.socketpair()
        with near, far:
            near.setblocking(False), far.setblocking(False)
            dialling = asyncio.create_task(Dialler(near, secret, Purpose(7, 0, 0, target)).greet())
            with pytest.raises(HandshakeError):
                await Answerer(far, b"secret", certificate).read_purpose(own_rank=1)
            dialling.cancel()
            await asyncio.wait([dialling])

    asyncio.run(shake())


def manager(rank, peers=(), **settings):
    settings = Settings(**settings)
    formed = pb.Formed(rank=rank, secret=b"secret", peers=peers)
    post = asyncio.get_running_loop().call_soon
    absent_master = types.SimpleNamespace(send_packet=lambda peer, packet: None)  # a slow dial asks through it
    return ConnectionManager(Listener(settings, False, None), formed, settings, absent_master, post, print)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_root_accepts_a_thousand_peers_at_once(transport):
    async def crowd():
        root = manager(0, transport=transport)
        others = manager(1, [root.own], transport=transport)
        groups = range(1, 1001)
        for group in groups:
            others.dial(others.links_of(group), (0, 0))
        await until(lambda: all(others.links_of(group).senders for group in groups))
        assert others.transports() == [{"auto": "shm", "tcp": "tcp"}[transport]]
        await until(lambda: all(root.links_of(group).receivers for group in groups))
        await others.close(), await root.close()

    with contextlib.ExitStack() as stack:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        asyncio.run(crowd())


def test_a_dial_that_is_called_off_says_nothing_about_the_peer():
    async def dial_twice():
        with socket.create_server(("127.0.0.1", 0)) as silent:
            silent.setblocking(False)
            dialler = manager(0, [pb.PeerInfo(rank=1, host_id=1)])  # of another host
            dialler._addresses = lambda peer: [silent.getsockname()]
            for group in (1, 2):
                links = dialler.links_of(group)
                dialler.dial(links, (0, 1))
                connection, _ = await asyncio.wait_for(asyncio.get_running_loop().sock_accept(silent), 10)
                dialler.close_group(group)
                with connection:
                    while await asyncio.get_running_loop().sock_recv(connection, 1000):
                        pass
                assert not links.senders
            await dialler.close()

    asyncio.run(dial_twice())
