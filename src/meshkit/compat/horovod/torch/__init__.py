"""`import meshkit.compat.horovod.torch as hvd`, in place of `horovod.torch`."""

import torch as _torch

from meshkit import internal as _internal
from meshkit.compat.horovod import _arguments, _basics
from meshkit.compat.horovod._basics import *  # noqa: F403
from meshkit.compat.horovod.torch import elastic
from meshkit.compat.horovod.torch._background import (
    allgather_async,
    allreduce_async,
    allreduce_async_,
    alltoall_async,
    broadcast_async,
    broadcast_async_,
    grouped_allgather_async,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter_async,
    reducescatter_async,
    sparse_allreduce_async,
)
from meshkit.compat.horovod.torch._blocking import (
    allgather,
    allreduce,
    allreduce_,
    alltoall,
    broadcast,
    broadcast_,
    grouped_allgather,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_reducescatter,
    reducescatter,
)
from meshkit.compat.horovod.torch._broadcasts import broadcast_optimizer_state, broadcast_parameters
from meshkit.compat.horovod.torch._compression import Compression
from meshkit.compat.horovod.torch._handle import poll, synchronize
from meshkit.compat.horovod.torch._optimizer import DistributedOptimizer
from meshkit.compat.horovod.torch._sync_batch_norm import SyncBatchNorm
from meshkit.compat.horovod.torch._tensors import join

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "SyncBatchNorm",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "cuda_built",
    "elastic",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "join",
    "nccl_built",
    "poll",
    "reducescatter",
    "reducescatter_async",
    "sparse_allreduce_async",
    "synchronize",
]
__all__ += _basics.__all__

_internal.look_past(_torch.__file__)


def cuda_built(verbose: bool = False) -> bool:
    """Whether torch was built with CUDA."""
    return _torch.version.cuda is not None


def nccl_built(verbose: bool = False) -> bool:
    """Whether torch brings NCCL, which meshkit then uses for CUDA tensors."""
    return cuda_built() and _torch.distributed.is_available() and _torch.distributed.is_nccl_available()


def __getattr__(name: str) -> object:
    raise _arguments.no_attribute(__name__, name, {})
