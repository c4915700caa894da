"""A standalone master behind a real nginx, with the settings of the manual or with ones that cut streams."""

import re
import shutil
import socket
import time

import numpy as np
import psutil
import pytest

import meshkit

from harness import ROOT, free_port, hold_the_gil, until

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not on the PATH")]


class Proxied:
    """Stands where a master would, for `lab.ranks`."""

    def __init__(self, lab, idle_timeout=None):
        master, port = lab.master("--liveness-timeout", 2), free_port()
        server = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/service.md").read_text(), re.S)[1]
        server = server.replace("listen 29880", f"listen 127.0.0.1:{port}").replace("127.0.0.1:29870", master.address)
        if idle_timeout:
            server = server.replace(" 24d;", f" {idle_timeout};")
        config = lab.script(f"daemon off; pid nginx.pid; events {{}} http {{ access_log off; {server} }}", "nginx.conf")
        self._nginx = lab.start(["nginx", "-p", lab.directory, "-e", "stderr", "-c", config])
        with socket.socket() as probe:
            until(lambda: probe.connect_ex(("127.0.0.1", port)) == 0, "nginx")
        self.address = f"127.0.0.1:{port}"

    def cut_every_stream(self):
        for worker in psutil.Process(self._nginx.pid).children():
            worker.kill()


@pytest.mark.parametrize("trouble", ["idle", "cut"])
def test_a_rank_that_holds_the_gil_is_not_lost_with_its_stream(lab, flags, trouble):
    def work(rank):
        meshkit.barrier()
        if rank == 1:
            flags.set("busy")
            hold_the_gil(10)
        return meshkit.all_reduce(1)

    proxy = Proxied(lab, idle_timeout="1s" if trouble == "idle" else None)
    ranks = lab.ranks(work, 3, master=proxy, MESHKIT_LIVENESS_TIMEOUT=2)
    flags.wait("busy")
    if trouble == "cut":
        proxy.cut_every_stream()
    assert [rank.value() for rank in ranks] == [3] * 3


def test_a_proxy_that_keeps_cutting_the_stream_draws_one_warning(lab, flags):
    def body(rank):
        meshkit.init()
        flags.wait("warned")

    ranks = lab.ranks(body, 2, master=Proxied(lab, "300ms"))
    until(lambda: all("keeps cutting" in rank.stderr for rank in ranks))
    flags.set("warned")
    assert [(rank.value(), rank.stderr.count("keeps cutting")) for rank in ranks] == [(None, 1)] * 2


def test_a_dead_rank_is_named(lab, flags):
    def work(rank):
        meshkit.init()
        flags.set(rank)
        time.sleep(99) if rank == 1 else meshkit.recv(1)

    waiter, victim = lab.ranks(work, 2, master=Proxied(lab), MESHKIT_LIVENESS_TIMEOUT=2)
    flags.wait(0, 1)
    victim.kill()
    assert waiter.error(meshkit.PeerLostError, deadline=15).ranks == [1]


def test_the_relay_carries_more_than_nginx_allows_by_default(lab):
    def work(rank):
        return meshkit.all_reduce(np.ones(4 << 20)).min()

    assert lab.values(work, 2, master=Proxied(lab), MESHKIT_TRANSPORT="relay") == [2, 2]
