"""The meshkit backend in fresh processes: joining, losses and exits."""

import gc
import os
import signal
import sys
from datetime import timedelta
from importlib.metadata import version

import psutil
import pytest
from packaging.version import Version

import meshkit
from meshkit.addresses import Address, is_free

from harness import BIN, free_port, until

RESTARTING_SCRIPT = """
    import os, sys
    import torch, torch.distributed as dist
    import meshkit, meshkit.compat.torch

    for _ in range(2):
        dist.init_process_group("meshkit")
        value = torch.ones(1)
        dist.all_reduce(value)
        total = meshkit.all_reduce(1)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dist.get_rank() == 1:
            os._exit(1)
        dist.barrier()
        dist.destroy_process_group()
    sys.stdout.write(f"{value.item()} {total}\\n")
"""


def join(*args, **kwargs):
    import torch
    import torch.distributed as dist

    import meshkit.compat.torch  # noqa: F401

    dist.init_process_group(*args, **kwargs)
    return torch, dist


@pytest.mark.heavy
@pytest.mark.timeout(300)
def test_under_torchrun_across_a_restart_and_beside_the_default_group(lab):
    command = [BIN / "torchrun", "--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    torchrun = lab.start([*command, f"--master-port={free_port()}", lab.script(RESTARTING_SCRIPT)])
    assert torchrun.succeed(240).splitlines() == ["2.0 2"] * 2


@pytest.mark.skipif(Version(version("torch")) < Version("2.14"), reason="torch looks for the entry point from 2.14")
def test_it_needs_no_import(lab):
    def rank(number):
        import torch
        import torch.distributed as dist

        assert "meshkit.compat.torch" not in sys.modules
        dist.init_process_group("meshkit")
        dist.all_reduce(value := torch.ones(1))
        dist.monitored_barrier()
        dist.destroy_process_group()
        return value.item()

    assert lab.values(rank, 2, PYTHONHASHSEED=0) == [2, 2]  # with that variable, a rank is a fresh process


def test_a_killed_rank_is_named_in_ddp_and_in_any_source(lab, flags):
    def rank(number):
        torch, dist = join("meshkit")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        loss, pending = model(torch.ones(2)).sum(), dist.irecv(torch.ones(1))
        dist.barrier()
        flags.set(number)
        if number == 1:
            flags.wait(0)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(meshkit.PeerLostError, match=r"rank 1 \(") as raised:
            pending.wait()
        assert raised.value.ranks == [1]
        loss.backward()

    survivor, victim = lab.ranks(rank, 2)
    assert "PeerLostError: all_reduce_() cannot complete: rank 1" in str(survivor.error(RuntimeError))
    assert (survivor.wait(), victim.wait()) == (1, -signal.SIGKILL)


def test_on_a_file_store_beside_gloo_it_is_silent_and_stays_on_loopback(lab, flags):
    def rank(number):
        torch, dist = join("gloo", f"file://{flags._directory}/store", rank=number, world_size=2)
        group, value = dist.new_group(backend="meshkit"), torch.ones(300_000)
        flags.set(number)
        flags.wait("looked")
        if number == 0:  # and exits with both under way
            dist.isend(value.clone(), 1, group)
            dist.all_reduce(value, group=group, async_op=True)
            return None
        dist.all_reduce(value, group=group)
        total = value.sum().item()
        dist.recv(value, 0, group)
        return total, value.sum().item()

    ranks = [lab.call(rank, number, GLOO_SOCKET_IFNAME="lo") for number in range(2)]
    flags.wait(0, 1)
    (master,) = lab.embedded_masters()
    listeners = [c.laddr.ip for c in master.net_connections() if c.status == psutil.CONN_LISTEN]
    flags.set("looked")
    assert listeners and all(ip.endswith("127.0.0.1") for ip in listeners)
    assert [(r.value(), r.stdout, r.stderr) for r in ranks] == [(None, "", ""), ((600_000, 300_000), "", "")]
    until(lambda: not lab.living(), "the master to exit")


def test_a_timeout_names_the_absent_rank_and_an_exception_reaches_a_subgroup(lab, flags):
    def rank(number):
        _, dist = join("meshkit")
        hasty, patient = dist.new_group(timeout=timedelta(seconds=0.3)), dist.new_group()
        try:
            dist.barrier()
            if number == 1:
                flags.wait("timed out")
                raise ValueError("a bad batch")
            with pytest.raises(meshkit.MeshTimeoutError, match=r"(?s)backend_jobs.py:\d+ for rank 1.*in wait"):
                dist.barrier(hasty)
            flags.set("timed out")
            dist.barrier(patient)
        finally:
            dist.destroy_process_group()

    waiter, failer = lab.ranks(rank, 2)
    assert "raised ValueError: a bad batch" in str(waiter.error(meshkit.PeerLostError))
    assert (waiter.wait(), failer.wait()) == (1, 1)


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["meshkit", "gloo"])
def test_a_destroyed_groups_store_is_gone_at_once(lab, backend):
    """Or the next `init_process_group` of a faster rank would meet rank 0's old one."""

    def rank(number):
        gc.disable()
        _, dist = join(backend)
        meshkit.barrier()
        dist.destroy_process_group()
        meshkit.barrier()
        return is_free(Address("127.0.0.1", int(os.environ["MASTER_PORT"])))

    assert lab.values(rank, 2, GLOO_SOCKET_IFNAME="lo") == [True, True]
