"""Thousands of simulated ranks in one process: each has its own connection and speaks the real protocol."""

import asyncio
import functools
import os
import random
import resource
import time

from meshkit import protocol
from meshkit.access.tokens import secret_of
from meshkit.addresses import Endpoint
from meshkit.client.authentication import Authentication
from meshkit.process import grpc_setup
from meshkit.protocol import pack_ranks
from meshkit.settings import Settings
from meshkit.v1 import master_pb2 as pb

with grpc_setup.quiet_grpc():
    import grpc


async def open_stream(stream, opening):
    """Proves the user's own secret."""
    authentication = Authentication(_own_secret(), Endpoint((), False, ""), "the master", opening)
    await stream.write(authentication.request())
    await stream.write(authentication.respond(await stream.read()))


@functools.cache
def _own_secret():
    return secret_of(Settings())


class Crowd:
    def __init__(self, address, size, job="crowd"):
        self._address, self.size, self._job = address, size, job
        self.streams, self._channels = {}, []
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))

    async def join(self):
        """Returns the seconds until every rank was in the formed job."""
        started = time.perf_counter()
        await asyncio.gather(*map(self._join, range(self.size)))
        return time.perf_counter() - started

    async def _join(self, rank):
        hello = pb.Hello(
            job=self._job, is_named=True, process=random.getrandbits(64),
            rank=rank, world_size=self.size, join_id=random.getrandbits(64),
            host=f"node{rank // 8}", host_id=rank // 8, pid=os.getpid(), liveness_timeout=60, max_message_size=1 << 20,
        )  # fmt: skip
        peer_info = pb.PeerInfo(host=hello.host, host_id=hello.host_id, pid=hello.pid, addresses=["simulated"], port=1)
        while True:
            options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
            channel = grpc.aio.insecure_channel(f"ipv4:{self._address}", options)
            attend = f"/{protocol.SERVICE}/Attend"
            stream = channel.stream_stream(attend, pb.FromRank.SerializeToString, pb.ToRank.FromString)()
            try:
                await open_stream(stream, pb.FromRank(hello=hello))
                while not (message := await stream.read()).HasField("formed"):
                    assert not message.HasField("refusal"), message
                    if message.HasField("listen"):
                        await stream.write(pb.FromRank(peer_info=peer_info))
            except (grpc.aio.AioRpcError, asyncio.InvalidStateError):  # as a session does
                await channel.close()
                await asyncio.sleep(random.uniform(0.1, 0.5))
            else:
                self.streams[rank] = stream
                self._channels.append(channel)
                return

    async def wait_in_a_barrier(self, ranks):
        everyone = pack_ranks(range(self.size))
        wait = pb.Wait(
            group=1, members=everyone, parties=everyone, sequence=1, number=1, call="barrier()", site="a.py:1"
        )
        await asyncio.gather(*(self.streams[rank].write(pb.FromRank(wait=wait)) for rank in ranks))

    async def answer_probes(self):
        async def answer(stream):
            while (message := await stream.read()) != grpc.aio.EOF:
                if message.HasField("state_request"):
                    await stream.write(pb.FromRank(rank_state=pb.RankState(stack=["train.py:88 in step"])))

        await asyncio.gather(*map(answer, self.streams.values()))

    async def leave(self):
        async def leave(rank, stream):
            await stream.write(pb.FromRank(departure=pb.Departure(rank=rank, blamed=[rank], cause="finished")))
            await stream.done_writing()
            await stream.code()

        await asyncio.gather(*(leave(*item) for item in self.streams.items()))
        await asyncio.gather(*(channel.close() for channel in self._channels))
