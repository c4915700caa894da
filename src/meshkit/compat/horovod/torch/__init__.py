"""`import meshkit.compat.horovod.torch as hvd`, in place of `horovod.torch`."""

import torch as _torch

from meshkit.compat.horovod import _arguments, _basics
from meshkit.compat.horovod._arguments import Adasum, Average, Max, Min, Product, Sum
from meshkit.compat.horovod._basics import (
    allgather_object,
    barrier,
    broadcast_object,
    cross_rank,
    cross_size,
    init,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)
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
    poll,
    reducescatter_async,
    synchronize,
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
from meshkit.compat.horovod.torch._compression import Compression
from meshkit.compat.horovod.torch._optimizer import DistributedOptimizer
from meshkit.compat.horovod.torch._state import broadcast_optimizer_state, broadcast_parameters

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DistributedOptimizer",
    "Max",
    "Min",
    "Product",
    "Sum",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "poll",
    "rank",
    "reducescatter",
    "reducescatter_async",
    "rocm_built",
    "shutdown",
    "size",
    "synchronize",
]

mpi_built = mpi_enabled = mpi_threads_supported = _basics.absent
gloo_built = gloo_enabled = ddl_built = ccl_built = rocm_built = _basics.absent


def cuda_built(verbose: bool = False) -> bool:
    """Whether torch was built with CUDA."""
    return _torch.version.cuda is not None


def nccl_built(verbose: bool = False) -> bool:
    """Whether torch brings NCCL, which meshkit then uses for CUDA tensors."""
    return cuda_built() and _torch.distributed.is_available() and _torch.distributed.is_nccl_available()


_LEFT_OUT = {
    "SyncBatchNorm": "Use plain BatchNorm, or GroupNorm where a rank's batch is too small for that",
    "sparse_allreduce_async": "Convert the tensor with to_dense(), and use allreduce_async",
}


def __getattr__(name: str) -> object:
    raise _arguments.no_attribute(__name__, name, _LEFT_OUT)
