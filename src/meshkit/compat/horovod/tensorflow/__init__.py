"""`import meshkit.compat.horovod.tensorflow as hvd`, in place of `horovod.tensorflow`. It needs TensorFlow 2."""

from meshkit.compat.horovod import _arguments, _basics
from meshkit.compat.horovod._basics import *  # noqa: F403
from meshkit.compat.horovod.tensorflow._bridge import NO_SESSIONS as _NO_SESSIONS
from meshkit.compat.horovod.tensorflow._compression import Compression
from meshkit.compat.horovod.tensorflow._optimizer import DistributedOptimizer
from meshkit.compat.horovod.tensorflow._queries import (  # type: ignore[assignment]
    allgather_object,
    broadcast_object,
    join,
    local_rank_op,
    local_size_op,
    process_set_included_op,
    rank_op,
    size_op,
)
from meshkit.compat.horovod.tensorflow._tape import DistributedGradientTape, PartialDistributedGradientTape
from meshkit.compat.horovod.tensorflow._verbs import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    broadcast_,
    broadcast_variables,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    reducescatter,
)

__all__ = [
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_variables",
    "cuda_built",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "join",
    "local_rank_op",
    "local_size_op",
    "nccl_built",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]
__all__ += _basics.__all__

# TensorFlow's tensors travel through host memory, so no GPU library takes part either.
cuda_built = nccl_built = _basics.absent

_LEFT_OUT = {
    "broadcast_global_variables": f"{_NO_SESSIONS}, with hvd.broadcast_variables",
    "BroadcastGlobalVariablesHook": f"{_NO_SESSIONS}, with hvd.broadcast_variables",
    "broadcast_object_fn": f"{_NO_SESSIONS}, with hvd.broadcast_object",
    "SyncBatchNormalization": "Use plain BatchNormalization, or GroupNormalization where a rank's batch is too small",
}


def __getattr__(name: str) -> object:
    raise _arguments.no_attribute(__name__, name, _LEFT_OUT)
