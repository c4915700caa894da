"""`hvd.SyncBatchNorm`, which normalizes by the statistics of the global batch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from meshkit.compat.horovod._arguments import Sum
from meshkit.compat.horovod._basics import size
from meshkit.compat.horovod.common.exceptions import UsageError
from meshkit.compat.horovod.torch._blocking import allreduce


class SyncBatchNorm(_BatchNorm):
    """Batch normalization by the statistics of all ranks' batches together. They may differ in size, or be empty."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2 or input.shape[1] != self.num_features:
            raise UsageError(f"expected an input of shape (batch, {self.num_features}, ...), not {tuple(input.shape)}")

    def forward(self, input: Tensor) -> Tensor:
        if (not self.training and self.running_mean is not None) or size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _moments(x)
        if self.training and self.track_running_stats:
            self._track(mean, variance * count / (count - 1).clamp(min=1))
        scale = (variance + self.eps).rsqrt()
        if self.weight is not None:
            scale = scale * self.weight
        shift = -mean * scale if self.bias is None else self.bias - mean * scale
        shape = (-1, *[1] * (x.ndim - 2))
        return torch.addcmul(shift.to(x.dtype).view(shape), x, scale.to(x.dtype).view(shape)).to(input.dtype)

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        weight = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, new in ((self.running_mean, mean), (self.running_var, variance)):
            running.lerp_(new.to(running.dtype), weight)


def _moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each channel's count, mean and variance over all ranks. Autograd carries gradients back through the sum.

    Sums let a rank in `join()` take part with zeros. They are in float64, where the variance survives the subtraction.
    """
    axes = [0, *range(2, x.ndim)]
    count = x.numel() // x.shape[1]
    if count:
        variance, mean = torch.var_mean(x, axes, correction=0)
    else:
        variance = mean = x.sum(axes)  # zeros that are part of the graph
    mean = mean.double()
    own = torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * count
    total, sums, squares = allreduce(own, name="SyncBatchNorm", op=Sum)
    total = total.detach().clamp(min=1)
    mean = sums / total
    return total, mean, (squares / total - mean.square()).clamp(min=0)
