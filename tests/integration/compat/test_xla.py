"""`meshkit.compat.xla` without torch_xla."""

import io
import os
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import meshkit
import meshkit.compat.xla as xm
from meshkit import world

from harness import free_port


@pytest.fixture
def run(pool):
    """Calls `body(rank)` with a default group that XRT's variables describe: hosts of two ranks each."""

    def run(size, body):
        def on_rank(group):
            rank = group.rank()
            variables = {
                "XRT_SHARD_ORDINAL": rank,
                "XRT_SHARD_LOCAL_ORDINAL": rank % 2,
                "XRT_SHARD_WORLD_SIZE": size,
                "MESHKIT_MASTER": group._communicator.settings.master,
                "MESHKIT_JOB": group.broadcast(os.urandom(8).hex()),
            }
            with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
                try:
                    return body(rank)
                finally:
                    meshkit.shutdown()

        return pool.run(size, on_rank, reuse=True)

    return run


def test_gradients_of_different_parameters_are_never_added(run):
    def body(rank):
        weights = [torch.ones(1, requires_grad=True) for _ in range(2)]
        weights[rank % 2].backward()
        with pytest.raises(meshkit.MismatchError, match="gradients of the parameters in use"):
            xm.optimizer_step(torch.optim.SGD(weights, 1))
        return [weight.item() for weight in weights]

    assert run(2, body) == [[1, 1]] * 2


def test_ordinals_rendezvous_and_mesh_reduce(run):
    def body(rank):
        local, everywhere = io.StringIO(), io.StringIO()
        xm.master_print("a", 1, fd=local, local=True)
        xm.master_print("b", fd=everywhere)
        assert (local.getvalue(), everywhere.getvalue()) == ("" if rank % 2 else "a 1\n", "" if rank else "b\n")
        assert (xm.get_ordinal(9), xm.get_local_ordinal(9), xm.xrt_world_size(9)) == (rank, rank % 2, 4)
        assert (xm.is_master_ordinal(), xm.is_master_ordinal(local=False)) == (rank % 2 == 0, rank == 0)
        assert world._process.default is None, "the queries must not join"

        assert xm.rendezvous("", bytes([rank])) == xm.xla_rendezvous(bytes([rank])) == [b"\0", b"\1", b"\2", b"\3"]
        if rank % 2:
            assert xm.rendezvous("odd", str(rank), replicas=[1, 3]) == [b"1", b"3"]
        assert xm.mesh_reduce("rows", np.arange(rank), np.concatenate).tolist() == [0, 0, 1, 0, 1, 2]
        assert xm.mesh_reduce("mean", np.full(2, rank), np.mean) == 1.5
        return xm.do_on_ordinals(lambda a, b: a + b["x"].item(), (rank, {"x": torch.ones(1)}), ordinals=(1, 2))

    assert run(4, body) == [None, 2, 3, None]


def test_each_hosts_master_saves(run, tmp_path):
    def body(rank):
        state = torch.nn.BatchNorm1d(2).state_dict()
        xm.save(state, tmp_path / f"host-{rank}")
        xm.save(state, tmp_path / f"global-{rank}", global_master=True)
        xm.save(state, tmp_path / f"all-{rank}", master_only=False)

    run(4, body)
    assert sorted(os.listdir(tmp_path)) == ["all-0", "all-1", "all-2", "all-3", "global-0", "host-0", "host-2"]
    saved = torch.load(tmp_path / "host-2")
    assert saved["weight"].tolist() == [1, 1] and saved._metadata


def test_reductions(run):
    def body(rank):
        own = torch.tensor([rank + 4, 12])
        expected = {"sum": [22, 48], "mul": [840, 12**4], "and": [4, 12], "or": [7, 12], "min": [4, 12], "max": [7, 12]}
        for kind, values in expected.items():
            assert xm.all_reduce(kind, own).tolist() == values
            assert xm.reduce_scatter(kind, own.repeat(2), 2.0, 0, 4).tolist() == [2 * values[rank % 2]]
        assert own.tolist() == [rank + 4, 12]
        assert xm.all_reduce(xm.REDUCE_AND, torch.tensor([rank > 0, True])).tolist() == [False, True]

        listed = (torch.ones(2), torch.nn.Parameter(torch.tensor(float(rank))))
        assert xm.all_reduce(xm.REDUCE_SUM, listed, scale=0.25, groups=[[3, 0], [1, 2]]) is listed
        assert [value.tolist() for value in listed] == [[0.5, 0.5], 0.75]

        grid, output = torch.arange(8.0).view(2, 4), [torch.empty(2, 2)]
        assert xm.reduce_scatter("sum", [grid], 0.5, -1, 2, [[3, 0], [1, 2]], output) is output
        assert torch.equal(output[0], grid[:, :2] if rank in (3, 1) else grid[:, 2:])

    run(4, body)


def test_the_calls_that_move_data_follow_the_listed_order(run):
    def body(rank):
        groups, own = [[3, 0], [1, 2]], torch.tensor([[10 * rank, 10 * rank + 1]])
        mine = groups[rank in (1, 2)]
        assert xm.all_gather(own[0, 0]).tolist() == [0, 10, 20, 30]
        assert xm.all_gather(own, 1, groups).tolist() == [[10 * r + i for r in mine for i in range(2)]]
        assert [value.shape for value in xm.all_gather([own, own.T], pin_layout=False)] == [(4, 2), (8, 1)]
        assert xm.all_to_all(own, 1, 0, 2, groups).tolist() == [[10 * r + mine.index(rank)] for r in mine]
        assert xm.collective_permute(own, [[1, 0], [2, 1], [3, 3]]).tolist() == [
            [[10, 11], [20, 21], [0, 0], [30, 31]][rank]
        ]
        everywhere, grouped = own.clone(), own.clone()
        assert xm.collective_broadcast([everywhere], 2) is None
        xm.collective_broadcast([grouped], 3, groups)
        assert (everywhere.tolist(), grouped.tolist()) == ([[20, 21]], [[30, 31]] if 3 in mine else [[0, 0]])
        with pytest.raises(meshkit.MismatchError, match="rank 1 has"):
            xm.all_gather(torch.ones(rank))
        with pytest.raises(meshkit.MismatchError, match="pairs"):
            xm.collective_permute(own, [[rank, 0]])

    run(4, body)


def test_training_ends_with_the_weights_of_one_process(run):
    def body(rank):
        def build(seed):
            torch.manual_seed(seed)
            model = torch.nn.Linear(3, 2)
            model.register_buffer("offset", torch.randn(2))
            model.unused = torch.nn.Parameter(torch.randn(1))
            return model, torch.optim.SGD(model.parameters(), lr=0.1)

        (alone, plain), rows, (model, optimizer) = build(0), torch.randn(4, 3), build(rank)
        xm.broadcast_master_param(model)
        for _ in range(3):
            alone(rows).square().mean().backward()
            plain.step()
            model(rows.chunk(2)[rank]).square().mean().backward()
            assert xm.optimizer_step(optimizer, barrier=True, optimizer_args={"closure": lambda: 7}) == 7
            alone.zero_grad(), model.zero_grad()
        torch.testing.assert_close(model.state_dict(), alone.state_dict())

        model.bias.grad = torch.ones(2)
        xm.reduce_gradients(optimizer, groups=[[0], [1]])
        assert model.bias.grad.tolist() == [0.5, 0.5]

    run(2, body)


SPAWNING_SCRIPT = """
    import dataclasses, sys
    import meshkit.compat.xla as xm

    @dataclasses.dataclass
    class Place:
        ordinal: int
        local: int

    def main(index, word):
        places = xm.mesh_reduce("places", Place(index, xm.get_local_ordinal()), list)
        assert xm.get_ordinal() == index and "torch" not in sys.modules
        xm.master_print(word, xm.xrt_world_size(), [(p.ordinal, p.local) for p in places], local=True)

    xm.spawn(main, args=("of",))
"""


@pytest.mark.heavy
def test_spawn_counts_devices_and_hosts_from_xrts_variables(lab):
    command = [sys.executable, lab.script(SPAWNING_SCRIPT)]
    mesh = {"XRT_MESH_SERVICE_ADDRESS": f"localhost:{free_port()}", "XRT_SHARD_WORLD_SIZE": 2, "TPU_NUM_DEVICES": 2}
    inline, one_host = lab.start(command), lab.start(command, CPU_NUM_DEVICES=2)
    hosts = [lab.start(command, XRT_HOST_ORDINAL=host, **mesh) for host in range(2)]
    assert inline.succeed() == "of 1 [(0, 0)]\n"
    assert one_host.succeed() == "of 2 [(0, 0), (1, 1)]\n"
    assert [host.succeed() for host in hosts] == ["of 4 [(0, 0), (1, 1), (2, 0), (3, 1)]\n"] * 2


def test_spawn_under_a_launcher_makes_one_world_of_all_its_processes_ordinals(lab):
    launcher = lab.start(
        [sys.executable, "-m", "meshkit", "run", "-n", 2, lab.script(SPAWNING_SCRIPT)], CPU_NUM_DEVICES=2
    )
    assert launcher.succeed() == "of 4 [(0, 0), (1, 1), (2, 2), (3, 3)]\n"


def test_xrts_connect_wait_bounds_the_wait_for_ordinal_0(lab):
    mesh = {"XRT_MESH_SERVICE_ADDRESS": f"localhost:{free_port()}", "XRT_MESH_CONNECT_WAIT": 0.2}
    rank = lab.call(lambda: xm.rendezvous("start"), XRT_SHARD_ORDINAL=1, XRT_SHARD_WORLD_SIZE=2, **mesh)
    assert "gave up joining" in str(rank.error(meshkit.JoinError))


def test_no_collective_cuts_a_graph_or_wraps_an_integer_in_silence(run):
    def body(rank):
        weight, large = torch.ones(2, requires_grad=True), torch.tensor([2**30], dtype=torch.int32)

        def in_place(x):
            xm.collective_broadcast([x])
            return x

        for call in (
            lambda x: xm.all_reduce("sum", x),
            lambda x: xm.all_reduce("sum", [x])[0],
            lambda x: xm.all_gather([x])[0],
            lambda x: xm.reduce_scatter("sum", x, 1, 0, 2),
            lambda x: xm.all_to_all(x, 0, 0, 2),
            lambda x: xm.collective_permute(x, [[0, 1]]),
            lambda x: xm.mesh_reduce("tag", x, sum),
            in_place,
        ):
            with pytest.raises(meshkit.PayloadError, match="no gradient flows"):
                (weight.sum() + call(weight * 2).sum()).backward()
        assert xm.all_reduce("sum", large).item() == -(2**31)  # as in torch_xla
        for reduce_type, value, scale in [("mul", large, 1), ("sum", large, 2), ("sum", large // 2, 4)]:
            with pytest.raises(meshkit.PayloadError, match="int32 cannot hold"):
                xm.all_reduce(reduce_type, value, scale)

    run(2, body)
