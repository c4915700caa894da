"""Importing this registers the MXNet KVStore `dist_meshkit`. See docs/migrating/mxnet.md."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

import meshkit
from meshkit import internal

__all__: list[str] = []

# Checked first, since importing MXNet in these roles starts ps-lite and never returns.
if (_role := os.environ.get("DMLC_ROLE")) in ("scheduler", "server"):
    raise meshkit.ConfigError(
        f"DMLC_ROLE is {_role}, but dist_meshkit has only workers. "
        "Run meshkit-master in the scheduler's place, and start no servers"
    )

import mxnet

_SPARSE = "Use dense parameters and gradients, as with sparse_grad=False"
_NO_SERVERS = "It has no servers to hold values: use broadcast and pushpull"
_LOCAL_UPDATES = "Each worker updates its own weights: pass update_on_kvstore=False, and use the Trainer's states"


def _left_out(name: str, hint: str) -> Callable[..., NoReturn]:
    """Returns a method that raises, and says what to use instead."""

    def method(*arguments: Any, **keywords: Any) -> NoReturn:
        raise meshkit.ConfigError(f"the KVStore dist_meshkit has no {name}. {hint}")

    return method


def _dense_arrays(value: Any) -> list[Any]:
    """Returns a value's arrays, or raises. A value is one array, or a list with one for each device."""
    arrays = list(value) if isinstance(value, (list, tuple)) else [value]
    if not arrays or not all(isinstance(array, mxnet.nd.NDArray) for array in arrays):
        raise meshkit.PayloadError(f"expected an NDArray or a list of them, not {value!r:.100}")
    if any(array.stype != "default" for array in arrays):
        raise meshkit.PayloadError(f"the KVStore dist_meshkit takes no sparse arrays. {_SPARSE}")
    return arrays


def _by_key(key: Any, value: Any, out: Any) -> Iterator[tuple[str, list[Any], list[Any]]]:
    """Yields a tag, the arrays and the outputs for each key."""
    keys, values, outs = (key, value, out) if isinstance(key, (list, tuple)) else ([key], [value], [out])
    if not len(keys) == len(values) == len(outs):
        raise meshkit.ConfigError(f"there are {len(keys)} keys, but {len(values)} values and {len(outs)} outputs")
    for one_key, one_value, one_out in zip(keys, values, outs, strict=True):
        yield f"key {one_key}", _dense_arrays(one_value), _dense_arrays(one_out)


def _store(result: Any, outs: list[Any], tag: str) -> None:
    for out in outs:
        if out.shape != result.shape:  # assignment would broadcast
            raise meshkit.PayloadError(f"{tag} has the shape {result.shape}, but its `out` has {out.shape}")
        out[slice(None) if out.ndim else ()] = result


# MXNet files a store under its class's name, and Gluon drops one whose name lacks "dist".
@mxnet.kvstore.KVStoreBase.register
class dist_meshkit(mxnet.kvstore.KVStoreBase):  # type: ignore[misc]
    """A KVStore on meshkit's default group. Its calls finish before they return, so `priority` has nothing to order."""

    def __init__(self) -> None:
        self._group = meshkit.init()

    @property
    def type(self) -> str:
        return "dist_meshkit"

    @property
    def rank(self) -> int:
        return self._group.rank()

    @property
    def num_workers(self) -> int:
        return self._group.world_size()

    @staticmethod
    def is_capable(capability: str) -> bool:
        if capability.lower() != mxnet.kvstore.KVStoreBase.OPTIMIZER:
            raise meshkit.ConfigError(f"a KVStore has no capability named {capability!r}")
        return False

    def broadcast(self, key: Any, value: Any, out: Any, priority: int = 0) -> None:
        """Writes worker 0's value to `out` on every worker."""
        for tag, values, outs in _by_key(key, value, out):
            _store(self._group.broadcast_(values[0].asnumpy(), tag=tag), outs, tag)

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        """Writes the sum over all devices and workers to `out`, or else to `value`."""
        for tag, values, outs in _by_key(key, value, value if out is None else out):
            first, *others = (array.asnumpy() for array in values)
            op = internal.WRAPPING_SUM if first.dtype.kind in "iu" else "sum"  # as in MXNet's own stores
            _store(self._group.all_reduce_(np.asarray(sum(others, first)), op=op, tag=tag), outs, tag)

    # Module calls this, and gives no way to reach the weights that worker 0's should replace.
    init = _left_out("init", f"{_NO_SERVERS}, and a Gluon Trainer in place of a Module")
    push = _left_out("push", _NO_SERVERS)
    pull = _left_out("pull", _NO_SERVERS)
    row_sparse_pull = _left_out("row_sparse_pull", _SPARSE)
    set_optimizer = _left_out("set_optimizer", _LOCAL_UPDATES)
    save_optimizer_states = _left_out("save_optimizer_states", _LOCAL_UPDATES)
    load_optimizer_states = _left_out("load_optimizer_states", _LOCAL_UPDATES)
    set_gradient_compression = _left_out("gradient compression", "Leave out compression_params")
