"""`import meshkit.compat.horovod.keras as hvd`, in place of `horovod.keras` or `horovod.tensorflow.keras`."""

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
from meshkit.compat.horovod.keras import callbacks
from meshkit.compat.horovod.keras._optimizer import DistributedOptimizer, load_model
from meshkit.compat.horovod.keras._verbs import Compression, allgather, allreduce, broadcast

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
    "allgather_object",
    "allreduce",
    "barrier",
    "broadcast",
    "broadcast_object",
    "callbacks",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "load_model",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "rocm_built",
    "shutdown",
    "size",
]

# TensorFlow's tensors travel through host memory, so no GPU library takes part either.
mpi_built = mpi_enabled = mpi_threads_supported = gloo_built = gloo_enabled = _basics.absent
nccl_built = cuda_built = ddl_built = ccl_built = rocm_built = _basics.absent

_LEFT_OUT = {
    "broadcast_global_variables": "Use hvd.callbacks.BroadcastGlobalVariablesCallback",
    "reducescatter": "Use meshkit.reduce_scatter on a NumPy array",
    "PartialDistributedOptimizer": "Give the local layers a plain optimizer of their own",
    "DistributedGradientTape": "Use a plain tape, and apply its gradients with a DistributedOptimizer",
}


def __getattr__(name: str) -> object:
    raise _arguments.no_attribute(__name__, name, _LEFT_OUT)
