"""Connecting while the event loop is held up, or the attempt is called off, at each of the loop's first turns."""

import asyncio
import socket
import time

import pytest

from meshkit.transport import dialling


async def started(coroutine, turns):
    task = asyncio.ensure_future(coroutine)
    for _ in range(turns):
        await asyncio.sleep(0)
    return task


@pytest.mark.parametrize("listens", [False, True])
def test_a_probe_is_right_although_its_timer_runs_out_while_the_loop_stands_still(listens):
    async def probe(address, turns):
        task = await started(dialling.probe([address], 0.005), turns)
        time.sleep(0.01)  # as when the script holds the GIL
        return await task

    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        assert [asyncio.run(probe(port.getsockname(), turns)) for turns in range(8)] == [listens] * 8


def test_no_cancellation_is_swallowed():
    async def is_swallowed(address, turns):
        task = await started(dialling.connect(address, 5), turns)
        was_pending = task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result().close()
        return was_pending and not task.cancelled()

    with socket.create_server(("127.0.0.1", 0)) as port:
        assert not any(asyncio.run(is_swallowed(port.getsockname(), turns)) for turns in range(12))
