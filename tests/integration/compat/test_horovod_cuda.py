"""Horovod's calls on CUDA tensors take the NCCL path: on the stand-ins, and where marked `gpu`, on real GPUs."""

import time

import pytest

import meshkit
from integration.test_nccl import launches

import gpus
from harness import until


def test_cuda_tensors_go_through_nccl(lab, either):
    def work(rank):
        torch = gpus.attach()
        import meshkit.compat.horovod.torch as hvd

        hvd.init()
        splits = [[2, 0], [1, 1]][rank]
        for call, expected in [
            (hvd.allreduce, [1.5, 3]),
            (lambda x: hvd.synchronize(hvd.allreduce_async_(x, op=hvd.Sum)), [3, 6]),
            (lambda x: hvd.broadcast(x, 1), [2, 4]),
            (lambda x: hvd.broadcast_parameters({"x": x}, 0) or x, [1, 2]),
            (hvd.allgather, [1, 2, 2, 4]),
            (lambda x: hvd.synchronize(hvd.allgather_async(x[: rank + 1])), [1, 2, 4]),
            (hvd.alltoall, [[1, 2], [2, 4]][rank]),
            (lambda x: hvd.synchronize(hvd.alltoall_async(x, splits))[0], [[1, 2, 2], [4]][rank]),
            (lambda x: hvd.synchronize(hvd.reducescatter_async(x, postscale_factor=2)), [3 * (rank + 1)]),
        ]:
            before, x = launches(meshkit.init()), torch.tensor([1.0, 2.0]).cuda()
            gpus.keep_busy(0.01)
            result = call(x.mul_(rank + 1))
            assert (result.is_cuda, result.tolist(), launches(meshkit.init())) == (True, expected, before + 1)
        return hvd.allgather_object(rank)

    assert lab.values(work, 2, MESHKIT_NCCL="on", **either) == [[0, 1]] * 2


def optimizer_for(torch, hvd, count):
    """Each weight fills a bucket."""
    from meshkit.compat.horovod.torch import _buckets

    _buckets.BUCKET_BYTES = 1
    weights = [torch.zeros(4).cuda().requires_grad_() for _ in range(count)]
    return weights, hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1, foreach=False))


def test_a_call_between_backward_and_step_may_come_before_or_after_the_buckets(lab, either):
    def work(rank):
        torch = gpus.attach()
        import meshkit.compat.horovod.torch as hvd

        hvd.init()
        weights, optimizer = optimizer_for(torch, hvd, 3)
        metric = torch.full([4], rank + 1.0).cuda()
        for step in range(12):
            optimizer.zero_grad()
            sum((weight * metric).sum() for weight in weights).backward()
            time.sleep(0.001 * (step % 4) * rank)
            assert hvd.allreduce(metric).tolist() == [1.5] * 4
            optimizer.step()
        return [weight.detach().tolist() for weight in weights]

    assert lab.values(work, 2, MESHKIT_NCCL="on", MESHKIT_TIMEOUT=20, **either) == [[[-18] * 4] * 3] * 2


def test_a_joined_rank_gives_zeros_through_nccl(lab, either):
    def work(rank):
        torch = gpus.attach()
        import meshkit.compat.horovod.torch as hvd

        hvd.init()
        weights, optimizer = optimizer_for(torch, hvd, 3)
        for _ in range(1 + 2 * rank):
            optimizer.zero_grad()
            sum(weight.sum() for weight in weights).backward()
            optimizer.step()
        hvd.join()
        return [weight.detach().tolist()[0] for weight in weights], launches(optimizer._reducer._membership.group)

    assert lab.values(work, 2, MESHKIT_NCCL="on", MESHKIT_TIMEOUT=20, **either) == [([-1] * 3, 9), ([-2] * 3, 9)]


@pytest.mark.heavy
def test_the_optimizers_buckets_are_reduced_while_the_backward_pass_runs(lab, either):
    def work(rank):
        torch = gpus.attach()
        import meshkit.compat.horovod.torch as hvd

        hvd.init()
        weights, optimizer = optimizer_for(torch, hvd, 3)
        buckets = optimizer._reducer._membership.group
        for seconds in (0.001, 1):  # CUDA waits for all kernels when it loads a new one
            optimizer.zero_grad()
            before, first = launches(buckets), weights[0] * (rank + 1)
            first.register_hook(lambda _, seconds=seconds: gpus.keep_busy(seconds))
            (first + weights[1] + weights[2]).sum().backward()
            until(lambda before=before: launches(buckets) >= before + 2)
            is_busy = not torch.cuda.current_stream().query()
            optimizer.step()
        return is_busy, [weight.detach().tolist()[0] for weight in weights]

    assert lab.values(work, 2, MESHKIT_NCCL="on", **either) == [(True, [-3, -2, -2])] * 2
