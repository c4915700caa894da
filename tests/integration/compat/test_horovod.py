"""Horovod's collectives for torch. torch is imported only inside the ranks."""

import contextlib
import inspect
import re
import uuid

import pytest

import meshkit


def on_ranks(pool, size, function):
    """Calls `function(hvd, torch)` between `hvd.init()` and `hvd.shutdown()`."""
    job = uuid.uuid4().hex

    def rank(group):
        import torch

        import meshkit.compat.horovod.torch as hvd

        meshkit.init(str(group._communicator.settings.master), rank=group.rank(), world_size=size, job=job)
        with contextlib.ExitStack() as stack:
            stack.callback(meshkit.shutdown)
            hvd.init()
            stack.callback(hvd.shutdown)
            return function(hvd, torch)

    return pool.run(size, rank, reuse=True)


def test_allreduce_averages_by_default_and_takes_every_op(pool):
    def rank(hvd, torch):
        x = torch.tensor([1.0, 2.0]) * (hvd.rank() + 1)
        for keywords, expected in [
            ({}, [2, 4]),
            ({"average": False}, [6, 12]),
            ({"op": hvd.Sum, "prescale_factor": 0.5, "postscale_factor": 10}, [30, 60]),
            ({"op": hvd.Min}, [1, 2]),
            ({"op": hvd.Max}, [3, 6]),
            ({"op": hvd.Product}, [6, 48]),
        ]:
            assert hvd.allreduce(x, **keywords).tolist() == expected
            assert hvd.synchronize(hvd.allreduce_async(x, **keywords)).tolist() == expected
            y, z = x.clone(), x.clone()
            assert hvd.allreduce_(y, **keywords) is y
            handle = hvd.allreduce_async_(z, name="z", **keywords)
            assert hvd.synchronize(handle) is hvd.synchronize(handle) is z
            assert y.tolist() == z.tolist() == expected
        assert x.tolist() == [hvd.rank() + 1, 2 * hvd.rank() + 2]

    on_ranks(pool, 3, rank)


def test_grouped_allreduce_keeps_each_dtype(pool):
    def rank(hvd, torch):
        def mine():
            r = hvd.rank()
            return [torch.full((70_000,), r + 0.0), torch.tensor([r, -3 * r, 2**60 + 1]), torch.tensor(r).bfloat16()]

        for results in (
            hvd.grouped_allreduce(mine()),
            hvd.grouped_allreduce_(mine()),
            hvd.synchronize(hvd.grouped_allreduce_async(mine())),
            hvd.synchronize(hvd.grouped_allreduce_async_(mine())),
        ):
            assert [t.dtype for t in results] == [torch.float32, torch.int64, torch.bfloat16]
            assert [t.tolist() for t in results] == [[0.5] * 70_000, [0, -1, 2**60 + 1], 0.5]
        compressed = hvd.allreduce(torch.tensor(0.1), compression=hvd.Compression.fp16)
        assert compressed.dtype == torch.float32 and compressed.item() == torch.tensor(0.1).half().item()

    on_ranks(pool, 2, rank)


def test_allgather_is_ragged(pool):
    def rank(hvd, torch):
        rows, number = torch.full((hvd.rank(), 2), hvd.rank()), torch.tensor(hvd.rank())
        expected = [[[1, 1], [2, 2], [2, 2]], [0, 1, 2]]
        assert hvd.allgather(rows).tolist() == hvd.synchronize(hvd.allgather_async(rows)).tolist() == expected[0]
        assert [t.tolist() for t in hvd.grouped_allgather([rows, number])] == expected
        assert [t.tolist() for t in hvd.synchronize(hvd.grouped_allgather_async([rows, number]))] == expected

    on_ranks(pool, 3, rank)


def test_broadcasts_and_objects(pool):
    def rank(hvd, torch):
        x, y, z = (torch.full((2,), hvd.rank()) for _ in range(3))
        assert hvd.broadcast(x, 1).tolist() == hvd.synchronize(hvd.broadcast_async(x, 1)).tolist() == [1, 1]
        assert hvd.broadcast_(y, 2) is y and hvd.synchronize(hvd.broadcast_async_(z, root_rank=2)) is z
        assert [x.tolist(), y.tolist(), z.tolist()] == [[hvd.rank()] * 2, [2, 2], [2, 2]]
        assert hvd.broadcast_object({"epoch": hvd.rank() + 5}) == {"epoch": 5}
        assert hvd.allgather_object((hvd.rank(),) * hvd.rank()) == [(), (1,), (2, 2)]
        hvd.barrier()

    on_ranks(pool, 3, rank)


def test_alltoall(pool):
    def rank(hvd, torch):
        x = torch.arange(4) + 10 * hvd.rank()
        splits = [[1, 3], [4, 0]][hvd.rank()]
        pairs = [hvd.alltoall(x, splits), hvd.synchronize(hvd.alltoall_async(x, torch.tensor(splits)))]
        return hvd.alltoall(x).tolist(), *([part.tolist() for part in pair] for pair in pairs)

    first, second = [[0, 10, 11, 12, 13], [1, 4]], [[1, 2, 3], [3, 0]]
    assert on_ranks(pool, 2, rank) == [([0, 1, 10, 11], first, first), ([2, 3, 12, 13], second, second)]


def test_reducescatter_gives_low_ranks_the_odd_rows(pool):
    def rank(hvd, torch):
        x = torch.arange(3.0) + 2 * hvd.rank()
        scaled = {"op": hvd.Sum, "prescale_factor": 2, "postscale_factor": 5}
        average, total = [([1, 2], [20, 40]), ([3], [60])][hvd.rank()]
        assert hvd.reducescatter(x).tolist() == hvd.synchronize(hvd.reducescatter_async(x)).tolist() == average
        assert [t.tolist() for t in hvd.grouped_reducescatter([x, x.long()], **scaled)] == [total, total]
        shares = hvd.synchronize(hvd.grouped_reducescatter_async([x, x.long()]))
        assert [(t.tolist(), t.dtype) for t in shares] == [(average, torch.float32), (average, torch.int64)]
        assert x.tolist() == [2 * hvd.rank() + n for n in range(3)]

    on_ranks(pool, 2, rank)


def test_gradients_follow_horovod(pool):
    def rank(hvd, torch):
        def gradient(call, rows=2):
            x = torch.ones(rows, requires_grad=True)
            y = call(x)
            (y * (torch.arange(len(y)) + 1) * (1 + 2 * hvd.rank())).sum().backward()
            return x.grad.tolist()

        with pytest.raises(meshkit.ConfigError, match=r"hvd\.Max has no gradient"):
            gradient(lambda x: hvd.allreduce(x, op=hvd.Max))
        return [
            gradient(lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16)),
            gradient(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=3)),
            gradient(hvd.allgather, rows=1 + hvd.rank()),
            gradient(lambda x: hvd.broadcast(x, 1)),
            gradient(lambda x: hvd.alltoall(x, [[0, 2], [1, 1]][hvd.rank()])[0]),
            gradient(hvd.reducescatter, rows=3),
            gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum), rows=3),
        ]

    assert on_ranks(pool, 2, rank) == [
        [[2, 4], [12, 24], [2], [0, 0], [3, 6], [1, 2, 3], [2, 4, 6]],
        [[2, 4], [12, 24], [4, 6], [2, 4], [1, 9], [1, 2, 3], [2, 4, 6]],
    ]


def test_async_calls_do_not_wait_for_peers_and_keep_their_order(pool, flags):
    def rank(hvd, torch):
        x = torch.tensor([1.0, 3.0]) * (hvd.rank() + 1)
        if hvd.rank() == 1:
            flags.wait("started")
        starts = [hvd.allreduce_async, hvd.allgather_async, hvd.allreduce_async, hvd.reducescatter_async]
        handles = [start(x) for start in starts] + [hvd.broadcast_async(x, 1)]
        if hvd.rank() == 0:
            assert not any(map(hvd.poll, handles))
            flags.set("started")
        assert hvd.allreduce(x, op=hvd.Max).tolist() == [2, 6]
        assert all(map(hvd.poll, handles))
        return [hvd.synchronize(handle).tolist() for handle in handles]

    assert on_ranks(pool, 2, rank) == [[[1.5, 4.5], [1, 3, 2, 6], [1.5, 4.5], [share], [2, 6]] for share in (1.5, 4.5)]


def test_mismatches_raise_on_every_rank_and_leave_the_job_usable(pool):
    def rank(hvd, torch):
        odd = hvd.rank() == 2
        shape = torch.zeros((3, 2) if odd else (3, 4))
        dtype = torch.zeros(3, dtype=torch.float64 if odd else torch.float32)
        for call in (
            hvd.allreduce,
            hvd.allreduce_,
            hvd.allgather,
            hvd.alltoall,
            hvd.reducescatter,
            lambda x: hvd.broadcast(x, 0),
            lambda x: hvd.broadcast_parameters({"weight": x}, 0),
            lambda x: hvd.broadcast_optimizer_state(torch.optim.SGD([x], lr=1), 0),
            lambda x: hvd.synchronize(hvd.allreduce_async(x)),
            lambda x: hvd.synchronize(hvd.allgather_async(x)),
        ):
            for x, word in ((shape, "shape"), (dtype, "float64|dtypes")):
                with pytest.raises(meshkit.MismatchError, match=word) as caught:
                    call(x)
                assert caught.value.ranks == [2] and isinstance(caught.value, hvd.HorovodInternalError)
                assert "test_horovod.py:" in str(caught.value)
        for call in (hvd.broadcast, hvd.broadcast_, hvd.broadcast_object, hvd.broadcast_parameters):
            with pytest.raises(meshkit.MismatchError, match="root=1"):
                call(torch.zeros(2, 2), int(odd))
        with pytest.raises(meshkit.PayloadError, match="rank 2: splits must be 3 lengths"):
            hvd.alltoall(torch.zeros(3), [1, 1, 5 if odd else 1])
        with pytest.raises(ValueError, match="4 rows do not divide"):
            hvd.alltoall(torch.zeros(4))
        return hvd.allreduce(torch.tensor(1), op=hvd.Sum).item()

    assert on_ranks(pool, 3, rank) == [3, 3, 3]


def test_a_cycle_of_waits_is_found_behind_a_handle(pool):
    def rank(hvd, torch):
        other = meshkit.new_group([0, 1])
        with pytest.raises(meshkit.MismatchError, match="wait for each other in different calls"):
            hvd.synchronize(hvd.allgather_async(torch.ones(1))) if hvd.rank() else other.barrier()

    on_ranks(pool, 2, rank)


def test_names_in_another_order_raise(pool):
    def rank(hvd, torch):
        handles = [hvd.allreduce_async(torch.ones(1), name=name) for name in ("ab", "ba")[hvd.rank()]]
        for handle in handles:
            with pytest.raises(meshkit.MismatchError, match="same order"):
                hvd.synchronize(handle)

    on_ranks(pool, 2, rank)


def test_a_name_cannot_be_used_again_while_it_is_in_flight(pool, flags):
    def rank(hvd, torch):
        x = torch.ones(1)
        if hvd.rank():
            flags.wait("refused")
        handles = [hvd.allreduce_async(x, name="x"), hvd.allgather_async(x, name="x")]
        if hvd.rank() == 0:
            for call in (hvd.allreduce_async, hvd.allreduce, hvd.allgather_async):
                with pytest.raises(ValueError, match="named 'x' is still under way"):
                    call(x, name="x")
            flags.set("refused")
        return [hvd.synchronize(handle).tolist() for handle in handles], hvd.allreduce(x, name="x").tolist()

    assert on_ranks(pool, 2, rank) == [([[1], [1, 1]], [1])] * 2


def test_sparse_allreduce_equals_the_dense_one(pool):
    def rank(hvd, torch):
        torch.manual_seed(hvd.rank())
        x = torch.randn(5, 3) * (torch.rand(5, 1) < 0.4 * hvd.rank())  # rank 0 has no entries
        for axes, op in ((1, hvd.Average), (2, hvd.Sum)):
            result = hvd.sparse_allreduce_async(x.to_sparse(axes), "x", op)()
            assert result.sparse_dim() == axes
            torch.testing.assert_close(result.to_dense(), hvd.allreduce(x, op=op))
        with pytest.raises(hvd.HorovodInternalError, match=r"of shape \(3, 2\)"):
            hvd.sparse_allreduce_async(torch.ones(2 + hvd.rank(), 2).to_sparse(1))()

    on_ranks(pool, 2, rank)


def test_deferred_work_keeps_the_mode_in_which_it_was_started(pool):
    def rank(hvd, torch):
        def start():
            x, scaled = torch.ones(2), {"op": hvd.Sum, "prescale_factor": 2, "postscale_factor": 3}
            return [hvd.allreduce_async(x, **scaled), hvd.reducescatter_async(x, **scaled), hvd.allgather_async(x)]

        for inference in (True, False):
            with torch.inference_mode(inference):
                handles = start()
            with torch.inference_mode(not inference):
                results = list(map(hvd.synchronize, handles))
            assert [each.tolist() for each in results] == [[12, 12], [12], [1] * 4]
            assert [each.is_inference() for each in results] == [inference] * 3

    on_ranks(pool, 2, rank)


def test_errors_name_the_scripts_line(pool):
    def rank(hvd, torch):
        for start in (hvd.allreduce_async, hvd.allgather_async, hvd.alltoall_async, hvd.reducescatter_async):
            handle, line = start(torch.ones(2, 1 + hvd.rank())), inspect.currentframe().f_lineno
            with pytest.raises(hvd.HorovodInternalError) as caught:
                hvd.synchronize(handle)
            assert re.findall(r"\w+\.py:\d+", str(caught.value)) == [f"test_horovod.py:{line}"]
        y = hvd.allreduce(torch.ones(2, requires_grad=True))
        with pytest.raises(hvd.HorovodInternalError) as caught:
            y.sum().backward() if hvd.rank() else hvd.broadcast(y, 0)
        assert str(caught.value).count(f"test_horovod.py:{caught.tb.tb_lineno}") == 3

    on_ranks(pool, 2, rank)


def test_tensors_with_graphs_and_attributes_draw_no_warning_and_no_refusal(lab):
    def work(rank):
        import torch

        import meshkit.compat.horovod.torch as hvd

        hvd.init()
        weight = torch.nn.Parameter(torch.ones(2, 2))
        optimizer = hvd.DistributedOptimizer(torch.optim.Adam([weight]))
        y = weight * 2
        assert len(hvd.allgather_object({"y": y})) == 2
        y.owner = weight.owner = lambda: "cannot be sent"
        for call in (hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter, lambda x: hvd.broadcast(x, 0)):
            call(y), call(weight)
        for start in (hvd.allreduce_async, hvd.allgather_async, hvd.alltoall_async, hvd.reducescatter_async):
            hvd.synchronize(start(y))
        hvd.sparse_allreduce_async(y.to_sparse())()
        hvd.SyncBatchNorm(2)(y).sum().backward()
        optimizer.step()
        optimizer.state[weight]["exp_avg"].owner = y.owner
        hvd.broadcast_parameters([("weight", weight)], 0)
        hvd.broadcast_optimizer_state(optimizer, 0)

    for rank in lab.ranks(work, 2):
        rank.value()
        assert rank.stderr == ""


def test_what_is_left_out_says_so(pool):
    def rank(hvd, torch):
        x = torch.ones(2)
        for name in ("start_timeline", "stop_timeline"):
            with pytest.raises(AttributeError, match=f"leaves out Horovod's `{name}`"):
                getattr(hvd, name)
        for call, words in (
            (lambda: hvd.allreduce(x, op=hvd.Adasum), "no Adasum"),
            (lambda: hvd.allreduce(x, average=True, op=hvd.Sum), "only one"),
            (lambda: hvd.allreduce(x, op="sum"), "op must be"),
            (lambda: hvd.allreduce(x.to_sparse()), "to_dense"),
            (lambda: hvd.allreduce(1.5), "not float"),
            (lambda: hvd.init([0]), "ProcessSet"),
            (lambda: hvd.init(process_sets=[[0]]), "list of hvd.ProcessSet"),
            (lambda: hvd.sparse_allreduce_async(x), "to_sparse"),
            (lambda: hvd.sparse_allreduce_async(x.to_sparse(), op=hvd.Max), "no sparse values"),
            (lambda: hvd.synchronize(3), "expected the handle"),
            (lambda: hvd.broadcast(x, 1), "root_rank must be"),
            (lambda: hvd.broadcast_parameters({"step": 3}, 0), "broadcast_object"),
            (lambda: hvd.broadcast_parameters(iter([]), 0), "used up"),
            (lambda: hvd.broadcast_parameters([("a", x), ("a", x)], 0), "two parameters"),
        ):
            with pytest.raises(ValueError, match=words) as caught:
                call()
            assert not isinstance(caught.value, hvd.HorovodInternalError)
        with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="HOROVOD_TIMELINE"):
            patch.setenv("HOROVOD_TIMELINE", "timeline.json")
            hvd.init()
        assert all(hasattr(hvd, name) for name in hvd.__all__)
        assert not (hvd.mpi_built() or hvd.gloo_built()) and hvd.nccl_built() <= hvd.cuda_built()

    on_ranks(pool, 1, rank)


@pytest.mark.heavy
def test_horovodruns_variables_and_init_after_shutdown(lab):
    def rank():
        from meshkit.compat.horovod import _basics as hvd  # the same functions, without the wait for torch

        seen = []
        for _ in range(2):
            assert not hvd.is_initialized()
            with pytest.raises(ValueError, match=r"call hvd\.init"):
                hvd.rank()
            hvd.init()
            if hvd.rank() == 0:
                hvd.init()
            places = (hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size())
            seen.append((hvd.allgather_object(hvd.rank()), *places, hvd.is_homogeneous()))
            hvd.shutdown()
        assert seen[0] == seen[1]
        return seen[0]

    launch = {"HOROVOD_SIZE": 3, "HOROVOD_GLOO_RENDEZVOUS_PORT": 4711, "MESHKIT_MASTER": lab.master().address}
    ranks = [
        lab.call(rank, HOROVOD_RANK=number, HOROVOD_LOCAL_RANK=local, HOROVOD_LOCAL_SIZE=of, **launch)
        for number, (local, of) in enumerate([(0, 2), (1, 2), (0, 1)])
    ]
    places = [(0, 2, 0, 2), (1, 2, 0, 1), (0, 1, 1, 2)]
    assert [rank.value() for rank in ranks] == [([0, 1, 2], 3, *place, False) for place in places]


@pytest.mark.heavy
def test_run_starts_ranks_on_this_host(lab):
    def script():
        from meshkit.compat import horovod

        def train(base, scale):
            from meshkit.compat.horovod import _basics as hvd

            hvd.init()
            return hvd.rank(), hvd.allgather_object(base + scale * hvd.local_rank())

        for options in ({"hosts": "localhost:1,other.invalid:1"}, {"min_num_proc": 1}):
            with pytest.raises(NotImplementedError, match=f"does not take {next(iter(options))}"):
                horovod.run(train, num_proc=2, **options)
        return horovod.run(train, (10,), {"scale": 2}, np=2, hosts="localhost:2", use_gloo=True, hostfile=None)

    assert lab.call(script).value() == [(0, [10, 12]), (1, [10, 12])]
