"""`join()`, process sets and `SyncBatchNorm` for torch, each against one process that has all the data."""

import copy
import gc

import pytest

import meshkit
from integration.compat.test_horovod import on_ranks
from integration.compat.test_horovod_optimizer import Twins


def test_uneven_inputs_with_join(pool):
    def rank(hvd, torch):
        twins, batches = Twins(hvd, torch), [1, 4, 2]
        losses = []
        for _ in range(2):
            for _ in range(batches[hvd.rank()]):
                twins.optimizer.zero_grad()
                loss = twins.model(twins.shard).square().mean()
                loss.backward()
                losses.append(hvd.allreduce(loss.detach(), name="loss"))
                twins.optimizer.step()
            hvd.broadcast_parameters(twins.model.state_dict(), last := hvd.join())
            hvd.broadcast_optimizer_state(twins.optimizer, last)
            assert last == 1

        expected = []
        for step in [*range(4)] * 2:
            twins.plain.zero_grad()
            loss = sum(twins.twin(twins.shards[r]).square().mean() for r in range(3) if step < batches[r]) / 3
            loss.backward()
            twins.plain.step()
            expected += [loss.detach()] * (step < batches[hvd.rank()])
        twins.check()
        torch.testing.assert_close(losses, expected)

    on_ranks(pool, 3, rank)


def test_a_joined_rank_meets_queued_calls_of_any_size_and_on_any_set(pool):
    def rank(hvd, torch):
        pair = hvd.add_process_set([0, 2])
        if hvd.rank() < 2:
            values = [torch.full((length,), 3) for length in (1, 100_000, 2)]
            handles = [hvd.allreduce_async(value, name=str(len(value))) for value in values]
            handles.append(hvd.grouped_allreduce_async([torch.ones(1).bfloat16()] * 600, op=hvd.Sum))
            if pair.included():
                assert hvd.allreduce(torch.tensor(1.0), process_set=pair) == 0.5
            *averages, sums = map(hvd.synchronize, handles)
            assert [each.unique().tolist() for each in (*averages, torch.cat(sums))] == [[2]] * 4
        hvd.join()
        return hvd.allreduce(torch.tensor(1), op=hvd.Sum).item()

    assert on_ranks(pool, 3, rank) == [3] * 3


def test_join_ends_although_one_rank_has_freed_an_optimizer(pool):
    def rank(hvd, torch):
        kept = [Twins(hvd, torch)]
        kept[0].train()
        if hvd.rank():
            kept.clear()
            gc.collect()
        hvd.join()
        group = meshkit.init()
        hvd.init()
        assert meshkit.init() is group

    on_ranks(pool, 2, rank)


def test_a_joined_rank_that_cannot_make_zeros_tells_the_others(pool):
    def rank(hvd, torch):
        from meshkit.compat.horovod import _join

        def zeros(*_):
            raise MemoryError("no room for zeros")

        twins = Twins(hvd, torch)
        if hvd.rank():
            with pytest.raises(meshkit.PeerLostError, match="no room for zeros"):
                twins.train() if hvd.rank() == 1 else hvd.join()
        if hvd.rank() == 1:
            with pytest.raises(meshkit.PeerLostError, match="no room for zeros"):
                hvd.join()
        elif hvd.rank() == 0:
            with pytest.raises(MemoryError):
                _join.join(zeros)
        hvd.init()
        twins.train()

    on_ranks(pool, 3, rank)


def test_join_raises_the_optimizers_failure_and_not_the_leaving_that_follows_it(pool):
    def rank(hvd, torch):
        embedding = torch.nn.Embedding(4, 2, sparse=True)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(embedding.parameters(), lr=1))
        with pytest.raises(hvd.HorovodInternalError, match=["different calls", "only of dense tensors"][hvd.rank()]):
            if hvd.rank():
                hvd.join()
            embedding(torch.tensor([1])).sum().backward()
            optimizer.step()
        hvd.init()

    on_ranks(pool, 2, rank)


def test_other_calls_beside_join_raise_and_init_then_joins_anew(pool):
    def rank(hvd, torch):
        twins = Twins(hvd, torch)
        twins.train()
        with pytest.raises(hvd.HorovodInternalError, match=["different calls", r"in hvd\.join\(\)"][hvd.rank()]):
            hvd.join() if hvd.rank() else hvd.allgather(torch.ones(1))
        hvd.init()
        twins.train()
        twins.check()
        return hvd.size()

    assert on_ranks(pool, 2, rank) == [2, 2]


def test_two_process_sets_train_their_own_models(pool):
    def rank(hvd, torch):
        sets = [hvd.ProcessSet([2, 0]), hvd.ProcessSet([1, 2])]
        hvd.init(process_sets=sets)
        for own, twins in [(own, Twins(hvd, torch, process_set=own)) for own in sets]:
            # Outside the set, the optimizer is a plain one.
            twins.shards = twins.shards[own.ranks if own.included() else [hvd.rank()]]
            twins.train()
            twins.check()

    on_ranks(pool, 3, rank)


def test_every_collective_keeps_to_its_process_set(pool):
    def rank(hvd, torch):
        pair, x = hvd.ProcessSet([1, 2]), torch.tensor([1.0, 2.0], requires_grad=True)
        assert (pair.process_set_id, pair.size(), pair.rank()) == (None, None, None)
        with pytest.raises(ValueError, match="has not been added"):
            hvd.barrier(pair)
        assert hvd.add_process_set(pair) is pair
        assert (pair.process_set_id, pair.size(), hvd.global_process_set.ranks) == (1, 2, [0, 1, 2])
        if pair.included():
            own, y = pair.rank(), x * hvd.rank()
            for name, arguments, expected, gradient in [
                ("allreduce", [], [1.5, 3], 1),
                ("allgather", [], [1, 2, 2, 4], 1),
                ("broadcast", [2], [2, 4], own),
                ("alltoall", [], [[1, 2], [2, 4]][own], 1),
                ("reducescatter", [], [[1.5], [3]][own], 1),
            ]:
                result = getattr(hvd, name)(y, *arguments, process_set=pair)
                later = hvd.synchronize(getattr(hvd, f"{name}_async")(y, *arguments, process_set=pair))
                assert result.tolist() == (later[0] if name == "alltoall" else later).tolist() == expected
                assert torch.autograd.grad(result.sum(), y)[0].tolist() == [gradient] * 2
            assert hvd.broadcast_object(hvd.rank(), 2, process_set=pair) == 2
            with pytest.raises(ValueError, match=r"one of the ranks \[1, 2\]"):
                hvd.broadcast(x, 0, process_set=pair)
        else:
            with pytest.raises(ValueError, match="rank 0 is not in"):
                hvd.allreduce(x, process_set=pair)
        for ranks, words in [([1, 2], "added already"), ([0, 3], "from 0 to 2"), ([1, 1], "different"), (1, "a list")]:
            with pytest.raises(ValueError, match=words):
                hvd.add_process_set(ranks)
        with pytest.raises(hvd.HorovodInternalError, match=r"rank 2 gave \[1\]"):
            hvd.add_process_set([hvd.rank() // 2])
        assert [hvd.remove_process_set(each) for each in (pair, pair, hvd.global_process_set)] == [True, False, False]
        if hvd.add_process_set(pair).included():
            assert hvd.allgather_object(hvd.rank(), process_set=pair) == [1, 2]

    on_ranks(pool, 3, rank)


@pytest.mark.parametrize(
    ("shape", "rows", "options"),
    [
        ((3, 4, 2), [1, 4, 2], {}),
        ((3,), [3, 0, 1], {"momentum": None, "affine": False}),
        ((3, 2), [2, 2, 2], {"track_running_stats": False}),
    ],
)
def test_sync_batch_norm(pool, shape, rows, options):
    def rank(hvd, torch):
        torch.manual_seed(0)
        plain = (torch.nn.BatchNorm2d if len(shape) == 3 else torch.nn.BatchNorm1d)(3, **options)
        for parameter in plain.parameters():
            torch.nn.init.normal_(parameter)
        synced = hvd.SyncBatchNorm(3, **options)
        synced.load_state_dict(copy.deepcopy(plain.state_dict()))
        own = slice(sum(rows[: hvd.rank()]), sum(rows[: hvd.rank() + 1]))

        def step(layer, x, weights):
            y = layer(x := x.clone().requires_grad_())
            return y, *torch.autograd.grad((y * weights).sum(), [x, *layer.parameters()])

        for training in (True, True, False):
            x, weights = 20 + 3 * torch.randn(sum(rows), *shape), torch.randn(sum(rows), *shape)
            y, gradient, *others = step(plain.train(training), x, weights)
            found = step(synced.train(training), x[own], weights[own])
            found = [*found[:2], *(hvd.allreduce(each, op=hvd.Sum) for each in found[2:])]
            torch.testing.assert_close(found, [y[own], gradient[own], *others], atol=1e-4, rtol=1e-4)
            torch.testing.assert_close(synced.state_dict(), plain.state_dict())
        assert synced.train()(x.bfloat16()).dtype == torch.bfloat16

        if hvd.rank():
            torch.testing.assert_close(step(synced, x, weights)[1], step(plain.train(), x, weights)[1])
        hvd.join()

    on_ranks(pool, 3, rank)


def test_a_rank_in_join_changes_no_minimum_maximum_or_product(pool):
    def rank(hvd, torch):
        if hvd.rank() == 0:
            for op in (hvd.Min, hvd.Max, hvd.Product):
                values = [torch.tensor([5, -5], dtype=dtype) for dtype in (torch.int8, torch.bfloat16, torch.int64)]
                values += [torch.tensor([True, False])] * (op is not hvd.Product)
                torch.testing.assert_close(hvd.grouped_allreduce(values, op=op), values)
        hvd.join()

    on_ranks(pool, 2, rank)
