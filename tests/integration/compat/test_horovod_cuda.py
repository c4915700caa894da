"""Horovod's calls on CUDA tensors take the NCCL path: on the stand-ins, and where marked `gpu`, on a real one."""

import os

from integration.test_nccl import either, stand_in, stand_in_library  # noqa: F401

import gpus


def test_cuda_tensors_go_through_nccl(lab, either):  # noqa: F811
    def work(rank):
        torch = gpus.attach()
        import meshkit.compat.horovod.torch as hvd

        is_real = "STAND_IN_DIRECTORY" not in os.environ

        def step(x):
            weight = torch.zeros(2).to("cuda:0").requires_grad_()
            optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1, foreach=False))
            if is_real:
                (weight * x).sum().backward()
            else:  # the stand-in does not reach into autograd
                weight.grad = x
            optimizer.step()
            return weight.detach()

        hvd.init()
        for call, expected in [
            (hvd.allreduce, [1.5, 3]),
            (lambda x: hvd.synchronize(hvd.allreduce_async_(x, op=hvd.Sum)), [3, 6]),
            (lambda x: hvd.broadcast(x, 1), [2, 4]),
            (lambda x: hvd.broadcast_parameters({"x": x}, 0) or x, [1, 2]),
            (hvd.allgather, [1, 2, 2, 4]),
            (lambda x: hvd.synchronize(hvd.reducescatter_async(x)), [1.5 * (rank + 1)]),
            (step, [-1.5, -3]),
        ]:
            before = 0 if is_real else gpus.events().count("group")
            result = call((torch.tensor([1.0, 2.0]) * (rank + 1)).to("cuda:0"))
            assert result.cpu().tolist() == expected
            assert result.is_cuda if is_real else gpus.events().count("group") > before
        return hvd.allgather_object(rank)

    assert lab.values(work, 2, deadline=100, MESHKIT_NCCL="on", **either) == [[0, 1]] * 2
