"""`import meshkit.compat.horovod.keras as hvd`, in place of `horovod.keras` or `horovod.tensorflow.keras`."""

import tensorflow as _tf

import meshkit as _meshkit
from meshkit.compat.horovod import _arguments, _basics
from meshkit.compat.horovod._basics import *  # noqa: F403
from meshkit.compat.horovod.keras import callbacks
from meshkit.compat.horovod.keras._optimizer import DistributedOptimizer, PartialDistributedOptimizer, load_model
from meshkit.compat.horovod.keras._verbs import allgather, allreduce, broadcast, reducescatter
from meshkit.compat.horovod.tensorflow import Compression, cuda_built, nccl_built

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "allgather",
    "allreduce",
    "broadcast",
    "callbacks",
    "cuda_built",
    "load_model",
    "nccl_built",
    "reducescatter",
]
__all__ += _basics.__all__

if (_backend := _tf.keras.backend.backend()) != "tensorflow":
    raise _meshkit.ConfigError(
        f"this adapter needs Keras on TensorFlow, not on {_backend}. Set KERAS_BACKEND=tensorflow"
    )

_LEFT_OUT = {"broadcast_global_variables": "Use hvd.callbacks.BroadcastGlobalVariablesCallback"}


def __getattr__(name: str) -> object:
    raise _arguments.no_attribute(__name__, name, _LEFT_OUT)
