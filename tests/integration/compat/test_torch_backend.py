"""torch.distributed's calls on the meshkit backend, in the pool's warm processes."""

import contextlib
import functools
import gc
import io
import operator
import os
import signal
import threading
import time
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import meshkit

from harness import until

Op = dist.ReduceOp


def torch_from(version):
    return torch.__version__ >= version


def use_current_names():
    """Older torch calls these `*_tensor`, so this file can run on it too."""
    from torch.distributed import _functional_collectives as functional

    if not torch_from("2.13"):
        dist.all_gather_single, dist.reduce_scatter_single = dist.all_gather_into_tensor, dist.reduce_scatter_tensor
        functional.all_gather_single = functional.all_gather_tensor
        functional.reduce_scatter_single = functional.reduce_scatter_tensor


@pytest.fixture
def run(pool, tmp_path):
    """Calls `body(rank)` on every rank of a default process group."""

    def run(size, body, **variables):
        file = tmp_path / f"store-{len(list(tmp_path.iterdir()))}"

        def on_rank(group):
            import meshkit.compat.torch  # noqa: F401

            use_current_names()
            master = str(group._communicator.settings.master)
            with mock.patch.dict(os.environ, MESHKIT_MASTER=master, GLOO_SOCKET_IFNAME="lo", **variables):
                dist.init_process_group("meshkit", f"file://{file}", timedelta(seconds=40), size, group.rank())
                try:
                    return body(group.rank())
                finally:
                    dist.destroy_process_group()

        return pool.run(size, on_rank, reuse=True)

    return run


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def numbers(rank, count, dtype=torch.float32):
    return ((torch.arange(count) * (rank + 3) + rank) % 5 + 1).to(dtype)


# ---- Collectives ----


@pytest.mark.parametrize("count", [6, 60_000])
def test_reductions_give_what_gloo_gives(run, count):
    def body(rank):
        gloo = dist.new_group(backend="gloo")
        floats = [(op, torch.float32) for op in (Op.SUM, Op.AVG, Op.PRODUCT, Op.MIN, Op.MAX)]
        integers = [(op, torch.int32) for op in (Op.SUM, Op.BAND, Op.BOR, Op.BXOR)]
        for op, dtype in [*floats, *integers, (Op.SUM, torch.bfloat16), (Op.SUM, torch.complex64)]:
            expected = numbers(rank, count, dtype)
            dist.all_reduce(expected, op, gloo)
            everywhere, on_root, own = (numbers(rank, count, dtype) for _ in range(3))
            dist.all_reduce(everywhere, op)
            dist.reduce(on_root, 1, op)
            torch.testing.assert_close(everywhere, expected)
            torch.testing.assert_close(on_root, expected if rank == 1 else own)
            share, listed_share = torch.empty(2, count // 3, dtype=dtype)
            dist.reduce_scatter_single(share, own, op)
            dist.reduce_scatter(listed_share, list(own.chunk(3)), op)
            torch.testing.assert_close([share, listed_share], [expected.chunk(3)[rank]] * 2)

    run(3, body)


def test_the_average_of_integers_is_rounded_toward_zero(run):
    def body(rank):
        for dtype in (torch.int8, torch.int64):
            own = torch.tensor([1, -1, 3], dtype=dtype) * (rank + 2) ** 2
            everywhere, on_root, share = own.clone(), own.clone(), own[:1].clone()
            dist.all_reduce(everywhere, Op.AVG)
            dist.reduce(on_root, 1, Op.AVG)
            dist.reduce_scatter_single(share, own, Op.AVG)
            expected = torch.tensor([9, -9, 29], dtype=dtype)
            same([everywhere, on_root, share], [expected, expected if rank == 1 else own, expected[rank : rank + 1]])
        with pytest.raises(meshkit.MismatchError):
            dist.all_reduce(own, Op.AVG if rank else Op.SUM)

    run(3, body)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_several_tensors_in_a_call_and_one_tensor_twice_give_what_gloo_gives(run):
    def body(rank):
        def outcomes(group):
            summed, least, told, own = ([numbers(rank + n, 4) for n in (0, 5)] for _ in range(4))
            gathered, options = [list(torch.empty(4, 4)) for _ in own], dist.BroadcastOptions()
            options.rootRank = options.rootTensor = 1
            group.allreduce(summed).wait()
            group.allreduce(least, Op.MIN).wait()
            group.broadcast(told, options).wait()
            group.allgather(gathered, own).wait()
            twice, other = numbers(rank, 5), numbers(rank + 1, 5)
            listed = [twice, twice if rank else other, twice[1:3]]
            dist.all_reduce_coalesced(listed, group=group)
            return summed, least, told, gathered, listed

        same(outcomes(dist.group.WORLD), outcomes(dist.new_group(backend="gloo")))

    run(2, body)


def test_a_tensors_graph_and_attributes_stay_at_home_without_a_warning(run):
    def body(rank):
        leaf, said = torch.ones(2, requires_grad=True), io.StringIO()
        dense, sparse = leaf.sigmoid(), (leaf * 2).to_sparse()
        dense.lock = sparse.lock = threading.Lock()
        rooms, expected = list(torch.empty(2, 2)), dense.detach().clone()
        with contextlib.redirect_stderr(said):
            dist.all_gather(rooms, dense)
            dist.all_gather_single(torch.empty(4), dense)
            dist.gather(dense, rooms if rank == 0 else None)
            dist.all_to_all(rooms, [dense, dense])
            dist.send(dense, 1) if rank == 0 else dist.recv(dense, 0)
            dist.all_reduce(sparse)
            dist.all_reduce(dense)
        same([rooms, dense.data, sparse.detach().to_dense()], [[expected] * 2, expected * 2, torch.full((2,), 4.0)])
        dense.sum().backward()  # as on Gloo, autograd has seen no change
        return said.getvalue()

    assert run(2, body) == ["", ""]


def test_a_work_lives_exactly_as_long_as_torch_holds_it(run):
    def body(rank):
        work = dist.all_reduce(torch.ones(1), async_op=True)
        future, alive, held = work.get_future(), weakref.ref(work), work.boxed()
        work.wait()
        assert future.value()[0].item() == 2
        del work
        gc.collect()
        assert dist.Work.unbox(held).result()[0].item() == 2
        del held
        dist.barrier(async_op=True).wait()
        return alive() is None

    assert run(2, body) == [True, True]


def test_bools_sparse_tensors_and_uneven_shares(run):
    def body(rank):
        for op, expected in [(Op.SUM, [1, 1, 0]), (Op.PRODUCT, [0, 1, 0]), (Op.BXOR, [1, 1, 0])]:
            flags = torch.tensor([rank == 0, True, False])
            dist.all_reduce(flags, op)
            same(flags, torch.tensor(expected).bool())
        sparse = torch.eye(3)[rank].add(torch.eye(3)[0]).to_sparse()
        dist.all_reduce(sparse)
        same(sparse.to_dense(), torch.tensor([4.0, 1, 1]))
        share = torch.empty(rank)
        dist.reduce_scatter(share, [torch.full((n,), rank + 1.0) for n in range(3)])
        same(share, torch.full((rank,), 6.0))

    run(3, body)


@pytest.mark.parametrize("count", [4, 40_000])
@pytest.mark.parametrize("async_op", [False, True])
def test_the_calls_that_move_data(run, count, async_op):
    def body(rank):
        values = [numbers(r, count) for r in range(3)]
        own, told, scattered = values[rank], values[rank].clone(), torch.empty(count)
        listed, gathered, exchanged = (list(torch.empty(3, count)) for _ in range(3))
        stacked, strided, flat = torch.empty(3, count), torch.empty(count, 3).T, torch.empty(3 * count)
        uneven = torch.empty(3 * rank, 2)
        rows = torch.arange(6.0).view(3, 2) + 10 * rank
        works = [
            dist.broadcast(told, 2, async_op=async_op),
            dist.all_gather(listed, own, async_op=async_op),
            dist.all_gather_single(stacked, own, async_op=async_op),
            dist.all_gather_single(strided, own, async_op=async_op),
            dist.gather(own, gathered if rank == 1 else None, 1, async_op=async_op),
            dist.scatter(scattered, values if rank == 2 else None, 2, async_op=async_op),
            dist.all_to_all(exchanged, [own + r for r in range(3)], async_op=async_op),
            dist.all_to_all_single(flat, torch.cat([own + r for r in range(3)]), async_op=async_op),
            dist.all_to_all_single(uneven, rows, [rank] * 3, [0, 1, 2], async_op=async_op),
            dist.barrier(async_op=async_op),
        ]
        for work in reversed(works) if async_op else ():
            assert work.wait() and work.is_completed() and work.is_success()
        same([told, scattered], [values[2], own])
        same([listed, list(stacked), list(strided)], [values] * 3)
        if rank == 1:
            same(gathered, values)
        same([exchanged, list(flat.chunk(3))], [[value + rank for value in values]] * 2)
        same(uneven, torch.cat([(rows + 10 * (r - rank)).split([0, 1, 2])[rank] for r in range(3)]))

    run(3, body)


def test_gather_into_one_tensor(run):
    def body(rank):
        own, whole = torch.full([2], rank + 1.0), torch.zeros(2, 3).T
        if torch_from("2.14"):
            dist.gather_single(own, whole if rank == 1 else None, 1)
        else:
            dist.group.WORLD.gather_single(whole, own, 1).wait()
        return whole.tolist()

    assert run(3, body) == [[[0, 0]] * 3, [[1, 1], [2, 2], [3, 3]], [[0, 0]] * 3]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_coalesced_calls_objects_and_short_forms(run):
    def body(rank):
        values = [torch.ones(2), torch.ones(3, 1)]
        dist.all_reduce_coalesced(values)
        same(values, [torch.full((2,), 2.0), torch.full((3, 1), 2.0)])
        rooms = [[torch.empty(1), torch.empty(2)] for _ in range(2)]
        dist.all_gather_coalesced(rooms, [numbers(rank, 1), numbers(rank, 2)])
        same(rooms, [[numbers(r, 1), numbers(r, 2)] for r in range(2)])
        wholes = [torch.empty(2), torch.empty(4)]
        with dist._coalescing_manager():
            for whole in wholes:
                dist.all_gather_single(whole, numbers(rank, len(whole) // 2))
        same(wholes, [torch.cat([numbers(r, n) for r in range(2)]) for n in (1, 2)])

        objects = [None, None]
        dist.all_gather_object(objects, {"rank": "x" * rank})
        assert objects == [{"rank": ""}, {"rank": "x"}]

        world, value = dist.group.WORLD, torch.tensor([rank + 2.0])
        world.allreduce(value, Op.PRODUCT).wait()
        world.allreduce([value], op=Op.SUM).wait()
        world.broadcast(value.add_(rank), 1).wait()
        world.monitored_barrier(timedelta(seconds=30))
        assert (value.item(), world.name(), dist.get_backend()) == (13, "meshkit", "meshkit")

    run(2, body)


def test_tensors_of_autograd_inference_mode_and_subclasses(run):
    def body(rank):
        class Labelled(torch.Tensor):
            pass

        weight, labelled = nn.Parameter(torch.full((2,), rank + 1.0)), torch.ones(2).as_subclass(Labelled)
        dist.scatter(weight, [torch.zeros(2), torch.ones(2)] if rank == 0 else None, async_op=True).wait()
        dist.all_reduce(labelled)
        with torch.inference_mode():
            whole = torch.empty(4)
            dist.all_gather_single(whole, weight, async_op=True).wait()
        assert (whole.tolist(), labelled.tolist()) == ([0, 0, 1, 1], [2, 2])

    run(2, body)


def test_a_callback_may_wait_for_a_call_of_its_own(run, flags):
    def body(rank):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        if rank == 1:  # so rank 0's callback runs on the backend's thread
            flags.wait("chained")
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
        if rank == 0:
            flags.set("chained")
        later = torch.ones(2)
        dist.all_reduce(later)
        return future.wait().item(), later.tolist()

    assert run(2, body) == [(4, [2, 2])] * 2


def test_a_wait_that_times_out_can_be_repeated(run, flags):
    def body(rank):
        value = torch.ones(1)
        if rank == 1:
            flags.wait("waited")
        work = dist.all_reduce(value, async_op=True)
        if rank == 0:
            with pytest.raises(meshkit.MeshTimeoutError, match="wait for it again"):
                work.wait(timedelta(milliseconds=20))
            assert not work.is_completed()
            flags.set("waited")
        return work.result()[0].item()

    assert run(2, body) == [2, 2]


def test_subgroups_overlap_and_may_be_in_any_order(run):
    def body(rank):
        sums = []
        for ranks in ([0, 1], [1, 2], [0, 1], [1]):
            group, value = dist.new_group(ranks), torch.tensor(10**rank)
            if rank in ranks:
                dist.all_reduce(value, group=group)
                sums.append(value.item())
                dist.destroy_process_group(group)
        if torch_from("2.13"):
            turned, order = dist.new_group([2, 0, 1], sort_ranks=False), torch.empty(3)
            dist.all_gather_single(order, torch.tensor([float(rank)]), turned)
            assert order.tolist() == [2, 0, 1]
        return sums

    assert run(3, body) == [[11, 11], [11, 110, 11, 10], [110]]


def test_destroying_completes_what_was_started_and_leaves_no_thread(run):
    def body(rank):
        group, value, before = dist.new_group(), torch.ones(100_000), set(threading.enumerate())
        work = dist.all_reduce(value, group=group, async_op=True)
        dist.isend(value.clone(), 1, group) if rank == 0 else dist.recv(value.clone(), 0, group)
        dist.destroy_process_group(group)
        assert work.is_completed() and value.sum() == 200_000
        until(lambda: set(threading.enumerate()) <= before, "the group's threads to end")

    run(2, body)


def test_the_master_of_the_init_method_serves_the_backend_too(pool):
    def body(group):
        import meshkit.compat.torch  # noqa: F401

        master, value = group._communicator.settings.master, torch.ones(1)
        dist.init_process_group("meshkit", f"meshkit://{master}?job=by-url", world_size=2, rank=group.rank())
        try:
            dist.all_reduce(value)
            return value.item(), dist.group.WORLD.group._communicator.settings.master == master
        finally:
            dist.destroy_process_group()

    assert pool.run(2, body) == [(2, True)] * 2


# ---- Point to point ----


@pytest.mark.parametrize("transport", ["auto", "tcp", "relay"])
def test_large_messages_cross_beside_a_collective(run, transport):
    def body(rank):
        rooms, own = torch.zeros(3, 500_000), numbers(rank, 500_000)
        sends = [dist.P2POp(dist.isend, own, peer) for peer in range(3)]
        works = dist.batch_isend_irecv(sends + [dist.P2POp(dist.irecv, rooms[peer], peer) for peer in range(3)])
        dist.barrier()
        for work in works:
            work.wait()
        same(list(rooms), [numbers(r, 500_000) for r in range(3)])
        if rank == 0:
            assert {dist.recv(own), dist.recv(own)} == {1, 2}
        else:
            dist.send(own, 0)

    run(3, body, MESHKIT_TRANSPORT=transport)


def test_a_later_receive_completes_before_an_earlier_one(run):
    def body(rank):
        first, second, third = torch.zeros(3, 1)
        if rank == 0:
            works = [dist.irecv(first, 1, tag=1), dist.irecv(second, 1, tag=1)]
            dist.recv(third, 1, tag=2)
            assert not works[0].is_completed()
            dist.send(third, 1)
            assert all(work.wait() for work in works)
            return first.item(), second.item(), third.item()
        dist.send(torch.tensor([3.0]), 0, tag=2)
        dist.recv(third, 0)
        for value in (1.0, 2.0):
            dist.send(torch.tensor([value]), 0, tag=1)

    assert run(2, body)[0] == (1, 2, 3)


def test_any_source_passes_over_other_tags_and_ranks_that_have_finished(run, flags):
    def body(rank):
        value = torch.zeros(1)
        if rank == 1:
            dist.send(value + 1, 0, tag=5)
        elif rank == 2:
            flags.wait("watched")
            dist.send(value + 2, 0, tag=7)
        else:
            work, client = dist.irecv(value, tag=7), dist.group.WORLD.group._communicator.client
            until(lambda: client.membership.departures, "the news that rank 1 has finished")
            flags.set("watched")
            work.wait()
            heard = [(work._source_rank(), value.item()), (dist.recv(value, tag=5), value.item())]
            with pytest.raises(meshkit.PeerLostError, match="every other rank has finished"):
                dist.recv(value)
            return heard

    assert run(3, body)[0] == [(2, 2), (1, 1)]


# ---- Checks ----


def test_ranks_that_disagree_all_raise_and_name_the_scripts_line(run):
    def body(rank):
        with pytest.raises(meshkit.MismatchError, match=r"\(3,\)"):
            dist.all_reduce(torch.ones(2 + rank))
        with pytest.raises(meshkit.MismatchError, match=r"rank . sent a (int|float)32 tensor"):
            value = torch.ones(1, dtype=[torch.int32, torch.float32][rank])
            dist.all_gather_single(value.repeat(2), value)
        with pytest.raises(meshkit.MismatchError, match=r"rank 1 an? int64 tensor of shape \(2,\)"):
            dist.all_reduce(torch.ones(1 + rank).long(), Op.BOR)
        work = dist.all_reduce(torch.ones(1), async_op=True) if rank else dist.barrier(async_op=True)
        with pytest.raises(RuntimeError, match="MismatchError: the ranks are in different calls"):
            work.get_future().wait()
        return str(work.exception())

    for text in run(2, body):
        assert text.count("test_torch_backend.py:") == 2, text


def test_a_message_that_does_not_fit_names_its_sender(run):
    def body(rank):
        if rank == 2:
            dist.send(torch.ones(3), 1)
        elif rank == 1:
            with pytest.raises(meshkit.MismatchError, match=r"shape \(3,\), where .* shape \(2,\)") as raised:
                dist.recv(torch.ones(2), 2)
            with pytest.raises(meshkit.PeerLostError) as lost:
                dist.recv(torch.ones(2), 2)
            return raised.value.ranks, lost.value.ranks

    assert run(3, body)[1] == ([2], [2])


def test_what_is_left_out_says_so(run):
    def body(rank):
        ones, world = torch.ones(4), dist.group.WORLD
        for text, call in {
            "serves CPU tensors": lambda: dist.all_reduce(ones.to("meta")),
            "no ReduceOp.PREMUL_SUM": lambda: dist.all_reduce(ones, dist._make_nccl_premul_sum(2.0)),
            "BAND is not defined for torch.float32": lambda: dist.all_reduce(ones, Op.BAND),
            "only with ReduceOp.SUM": lambda: dist.all_reduce(ones.to_sparse(), Op.MAX),
            "one tensor from each rank": lambda: world.reduce([ones, ones]),
            "several of one dtype and shape": lambda: world.allreduce([ones, ones[1:]]),
            "no rank 3": lambda: dist.broadcast(ones, 3, async_op=True),
            "no rank -1": lambda: dist.reduce(ones, -1, async_op=True),
            "no rank 4": lambda: dist.gather(ones, None, 4, async_op=True),
            "no rank 5": lambda: dist.scatter(ones, None, 5, async_op=True),
            'is on meta.*new_group\\(backend="meshkit"\\)': lambda: dist.new_group(
                backend="cpu:meshkit,cuda:nccl"
            ).allreduce([ones.to("meta")]),
            "this one is on meta. Move it": lambda: dist.new_group(backend="cuda:meshkit,cpu:gloo").allreduce(
                [ones.to("meta")]
            ),
            "must hold 2 times": lambda: dist.all_gather_single(ones, ones),
            "list of 2 tensors": lambda: dist.all_gather([ones], ones),
            "cannot be split evenly": lambda: dist.all_to_all_single(ones[:3], ones[:3]),
            "add up to the 4 rows": lambda: dist.all_to_all_single(ones, ones, [1, 1], [2, 2]),
            "no rank 2": lambda: world.recv([ones], 2, 0),
            "isend before the irecv": lambda: dist.irecv(ones, rank),
            r"expanded view.*with clone\(\)": lambda: dist.all_reduce(ones[:1].expand(4)),
            "no pg_options": lambda: dist.new_group(pg_options=object()),
        }.items():
            with pytest.raises(meshkit.MeshError, match=text):
                call()
        # By its name, since cloudpickle fails on a function that mentions `torch.ops`.
        gather_out = operator.attrgetter("ops._c10d_functional.all_gather_into_tensor_out")(torch)
        if not torch_from("2.14"):
            with pytest.raises(RuntimeError, match="No backend"):
                gather_out(ones, 2, world.group_name, out=ones.repeat(2))
        dist.all_reduce(ones)
        return ones.tolist()

    assert run(2, body) == [[2] * 4] * 2


# ---- Training ----


class Model(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.embedding = nn.Embedding(50, 64, sparse=sparse)
        self.layers = nn.Sequential(nn.Linear(64, 300), nn.BatchNorm1d(300), nn.Tanh(), nn.Linear(300, 3))
        self.seldom = nn.Linear(3, 3)

    def forward(self, tokens, step):
        output = self.layers(self.embedding(tokens))
        return self.seldom(output) if step % 2 else output


def train(model, rank, steps=5):
    batches, optimizer = torch.Generator().manual_seed(rank), torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.randint(50, (16,), generator=batches), step).sub(1).square().mean().backward()
        optimizer.step()


def test_ddp_ends_with_the_weights_that_gloo_gives(run):
    def body(rank):
        def weights(group, sparse, steps):
            torch.manual_seed(rank)  # DDP must make the ranks alike
            model = Model(sparse)
            wrap = functools.partial(nn.parallel.DistributedDataParallel, bucket_cap_mb=0.02, process_group=group)
            wrapped = wrap(model, find_unused_parameters=True)
            with wrapped.join():
                train(wrapped, rank, steps)
            return dict(model.named_parameters())

        gloo = dist.new_group(backend="gloo")
        for sparse, steps in [(True, 5), (False, 5 + rank)]:
            ours = weights(None, sparse, steps)
            torch.testing.assert_close(ours, weights(gloo, sparse, steps))
        return ours, weights(None, False, 0)

    (first, untrained), *others = run(3, body)
    assert not any(torch.equal(first[name], untrained[name]) for name in first)
    for weights, _ in others:
        same(weights, first)


def test_a_cycle_of_waits_is_found_under_ddp(run):
    def body(rank):
        model, other = nn.parallel.DistributedDataParallel(nn.Linear(2, 2)), dist.new_group()
        loss = model(torch.ones(2)).sum()
        with pytest.raises(RuntimeError, match=r"(?s)wait for each other in different calls.*test_torch_backend.py"):
            loss.backward() if rank else dist.barrier(other)

    run(2, body)


def test_a_backward_pass_that_waits_for_something_else_is_in_no_cycle(run):
    def body(rank):
        value = torch.zeros(1)
        if rank == 1:
            dist.recv(value, 0)
            dist.send(value + 1, 0)
            return None
        prefetch, weight = dist.irecv(value, 1), torch.ones(1, requires_grad=True)
        weight.register_hook(functools.partial(next, map(time.sleep, [2])))  # in no frame of Python's, as in Gloo
        (2 * weight).sum().backward()
        dist.send(torch.ones(1), 1)
        prefetch.wait()
        return value.item()

    assert run(2, body) == [2, None]


def test_the_timeout_of_a_receive_counts_from_the_wait(run):
    def body(rank):
        group, value = dist.new_group(timeout=timedelta(seconds=30)), torch.zeros(1)
        group.set_timeout(timedelta(seconds=0.3))
        standing = dist.irecv(value, 1, group) if rank == 0 else None
        time.sleep(1)
        group.set_timeout(timedelta(seconds=30))
        if rank == 1:
            dist.send(torch.ones(1), 0, group)
            return dist.barrier()
        until(standing.is_completed), standing.wait()
        group.set_timeout(timedelta(seconds=0.3))
        with pytest.raises(meshkit.MeshTimeoutError):
            dist.recv(value, 1, group)
        return dist.barrier() or value.item()

    assert run(2, body) == [1, None]


def test_a_handler_may_save_with_a_collective_and_destroy_the_group_in_mid_call(run, flags):
    def body(rank):
        group, saved, value = dist.new_group(), torch.ones(1), torch.ones(100_000)

        def preempted(*_):
            flags.set("signalled")
            dist.all_reduce(saved)
            dist.destroy_process_group(group)

        with contextlib.ExitStack() as stack:
            stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, preempted))
            if rank == 0:
                waiting = group.group._communicator.queue.reporter
                threading.Thread(target=lambda: until(lambda: waiting.published) and signal.alarm(1)).start()
            else:
                flags.wait("signalled")
            dist.all_reduce(value, group=group)
            if rank == 1:
                signal.raise_signal(signal.SIGALRM)
        return value[-1].item(), saved.item()

    assert run(2, body) == [(2, 2)] * 2


def test_fsdp2_ends_with_the_weights_of_one_process(run):
    def body(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        def fit(model, rows):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(3):
                optimizer.zero_grad()
                model(rows).square().mean().backward()
                optimizer.step()

        def build():
            torch.manual_seed(0)
            return nn.Sequential(nn.Linear(7, 101), nn.Tanh(), nn.Linear(101, 101))

        alone, rows = build(), torch.randn(4, 7)
        fit(alone, rows)
        for shape, names in [((2,), ("shard",)), ((2, 1), ("replicate", "shard"))]:
            sharded, mesh = build(), init_device_mesh("cpu", shape, mesh_dim_names=names)
            for module in (sharded[0], sharded[2], sharded):
                fully_shard(module, mesh=mesh)
            fit(sharded, rows.chunk(2)[rank])
            torch.testing.assert_close([p.full_tensor() for p in sharded.parameters()], list(alone.parameters()))

    run(2, body)


def test_functional_collectives(run):
    def body(rank):
        from torch.distributed import _functional_collectives as functional

        world, own = dist.group.WORLD, torch.tensor([1.0, 2.0]) + 10 * rank
        results = [
            functional.all_reduce(own, "avg", world),
            functional.broadcast(own, 1, world),
            functional.all_gather_single(own, 0, world),
            functional.reduce_scatter_single(own, "sum", 0, world),
            functional.all_to_all_single(own, None, None, world),
        ]
        dist.all_reduce(results[0])  # while it may be pending
        return [result.tolist() for result in results]

    assert run(2, body) == [[[12, 14], [11, 12], [1, 2, 11, 12], [12 + 2 * r], [1 + r, 11 + r]] for r in range(2)]


def test_the_functional_all_to_all_of_torch_2_3_names_the_release_that_it_needs(run):
    def body(rank):
        from torch.distributed._functional_collectives import all_to_all_single

        from meshkit.compat.torch import backend

        own, gloo = torch.full((2,), rank), dist.new_group(backend="gloo")
        old = type(torch.__version__)("2.3.1")
        with mock.patch("torch.__version__", old), mock.patch.object(dist.Backend, "register_backend"):
            backend.register()
        try:
            with pytest.raises(meshkit.ConfigError, match=r"needs torch 2\.4 or later"):
                all_to_all_single(own, None, None, dist.group.WORLD)
            return all_to_all_single(own, None, None, gloo).tolist()
        finally:
            backend._guard_functional_all_to_all()._destroy()
            backend._guard_functional_all_to_all.cache_clear()

    assert run(2, body) == [[0, 1]] * 2
