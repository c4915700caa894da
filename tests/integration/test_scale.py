"""One master, and a crowd of simulated ranks."""

import asyncio
import json

import psutil
import pytest

from harness import BIN


@pytest.mark.parametrize("size", [300, pytest.param(2000, marks=pytest.mark.heavy)])
def test_a_crowd_gets_through_a_short_listen_queue(lab, network, size):
    def join(address):
        from crowd import Crowd

        crowd = Crowd(address, size)
        asyncio.run(crowd.join())
        return len(crowd.streams)

    host = network.host()
    host.run("sysctl", "-qw", "net.core.somaxconn=16")
    master = lab.master(prefix=host.prefix)
    assert lab.call(join, master.address, prefix=host.prefix).value(110) == size


@pytest.mark.heavy
def test_with_500_ranks_waiting_status_answers_and_no_thread_is_held(lab, flags):
    def attend(address):
        from crowd import Crowd

        async def run():
            crowd = Crowd(address, 501)
            await crowd.join()
            await crowd.wait_in_a_barrier(range(500))
            flags.set("waiting")
            await crowd.answer_probes()

        asyncio.run(run())

    master = lab.master()
    threads = psutil.Process(master.pid).num_threads()
    lab.call(attend, master.address)
    flags.wait("waiting")
    status = [BIN / "meshkit", "status", "--master", master.address]
    (job,) = json.loads(lab.start([*status, "--json"]).succeed())["jobs"]
    assert job["conclusions"][0].startswith("500 of 501 ranks waited")
    assert len(job["ranks"]) == 501
    assert len(lab.start(status).succeed().splitlines()) < 8
    assert psutil.Process(master.pid).num_threads() <= threads + 8
