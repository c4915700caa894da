"""The calls that torch_xla makes between hosts, and those that ask who this ordinal is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TextIO, TypeVar

import meshkit
from meshkit import internal
from meshkit.compat.xla import graph
from meshkit.internal import is_tensor, torch

T = TypeVar("T")


def get_ordinal(defval: int = 0) -> int:
    """Returns this rank, or `defval` where there is no launcher."""
    return meshkit.rank() if internal.has_launcher() else defval


def get_local_ordinal(defval: int = 0) -> int:
    """Returns this rank's number on its host, or `defval` where there is no launcher."""
    return meshkit.local_rank() if internal.has_launcher() else defval


def xrt_world_size(defval: int = 1) -> int:
    """Returns the number of ranks, or `defval` where there is no launcher."""
    return meshkit.world_size() if internal.has_launcher() else defval


def is_master_ordinal(local: bool = True) -> bool:
    """Returns whether this is the first rank of its host, or with `local=False`, of all."""
    return (meshkit.local_rank() if local else meshkit.rank()) == 0


def master_print(*args: object, fd: TextIO | None = None, local: bool = False, flush: bool = False) -> None:
    """Prints on rank 0, or with `local`, on the first rank of each host."""
    if is_master_ordinal(local):
        print(*args, file=fd, flush=flush)


def rendezvous(tag: str | None, payload: bytes | str = b"", replicas: Iterable[int] | None = ()) -> list[bytes]:
    """Returns every rank's payload, in rank order. With `replicas`, only those ranks call."""
    graph.flush()
    return meshkit.rendezvous(tag or "", payload, replicas)


def xla_rendezvous(payload: bytes = b"", ordinals: Iterable[int] | None = None, tag: str | None = None) -> list[bytes]:
    """Does `rendezvous`, with its arguments in another order."""
    return rendezvous(tag, payload, ordinals)


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], T]) -> T:
    """Returns `reduce_fn([data of rank 0, data of rank 1, ...])`, with tensors on the CPU."""
    graph.flush()
    result: T = meshkit.mesh_reduce(tag, data, reduce_fn)
    return result


def do_on_ordinals(target: Callable[..., T], data: Sequence[Any] = (), ordinals: Iterable[int] = (0,)) -> T | None:
    """Returns `target(*data)` on the given ranks, with tensors on the CPU. The others wait for them, and get None."""
    graph.flush()
    result = target(*_on_cpu(data)) if meshkit.rank() in ordinals else None
    rendezvous("do_on_ordinals")
    return result


def save(data: Any, file_or_path: Any, master_only: bool = True, global_master: bool = False) -> None:
    """Calls `torch.save` on the first rank of each host, or with `global_master`, of all. Nobody waits for it."""
    graph.flush()
    if not master_only or is_master_ordinal(local=not global_master):
        torch().save(_on_cpu(data), file_or_path)


def _on_cpu(value: Any) -> Any:
    moved: dict[int, Any] = {}  # by id, so that a tensor listed twice stays one

    def move(path: str, leaf: Any) -> Any:
        if not is_tensor(leaf) or leaf.is_cpu:
            return leaf
        if id(leaf) not in moved:
            moved[id(leaf)] = leaf.detach().cpu()
        return moved[id(leaf)]

    return internal.map_leaves(value, move)
