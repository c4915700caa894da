"""Puts meshkit behind the real torch_xla's `mesh_reduce` and `rendezvous`."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import meshkit
from meshkit.compat.xla import graph, hosts
from meshkit.errors import ConfigError

T = TypeVar("T")

_lock = threading.Lock()
# By module and attribute.
_originals: dict[tuple[Any, str], Any] = {}


def install() -> None:
    """Replaces `xm.mesh_reduce` and `xm.rendezvous`, here and in the workers that torch_xla spawns. Repeatable."""
    try:
        model = importlib.import_module("torch_xla.core.xla_model")
        pjrt = importlib.import_module("torch_xla._internal.pjrt")
    except ImportError as error:
        raise ConfigError(
            f"install() needs torch_xla 2.1 or later ({error}). Without it, use `import meshkit.compat.xla as xm`"
        ) from error
    with _lock:
        if _originals:
            return
        run_multiprocess = pjrt.run_multiprocess

        def run_installed(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return run_multiprocess(Ordinal(fn, installs=True), *args, **kwargs)

        for module, name, replacement in [
            (model, "mesh_reduce", _mesh_reduce),
            (model, "rendezvous", _rendezvous),
            (pjrt, "run_multiprocess", run_installed),  # every way to spawn leads here
        ]:
            _originals[module, name] = getattr(module, name)
            setattr(module, name, replacement)


def _under_spmd() -> bool:
    """Returns whether torch_xla is in SPMD mode, where every host holds each whole tensor and is a world of one."""
    return bool(importlib.import_module("torch_xla.runtime").is_spmd())


def _mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], T]) -> T:
    if not _under_spmd():
        return hosts.mesh_reduce(tag, data, reduce_fn)
    graph.flush()
    with meshkit.connect(world_size=1) as alone:
        return alone.mesh_reduce(tag, data, reduce_fn)


def _rendezvous(tag: str | None, payload: bytes | str = b"", replicas: Iterable[int] | None = ()) -> list[bytes]:
    if not _under_spmd():
        return hosts.rendezvous(tag, payload, replicas)
    graph.flush()
    with meshkit.connect(world_size=1) as alone:
        return alone.rendezvous(tag or "", payload)


def uninstall() -> None:
    """Undoes `install()` in this process. Repeatable."""
    with _lock:
        while _originals:
            (module, name), original = _originals.popitem()
            setattr(module, name, original)


class Ordinal:
    """Wraps the function that each ordinal's thread runs.

    It joins first, and leaves at its end, since the exit is too late.
    """

    def __init__(self, fn: Callable[..., Any], installs: bool) -> None:
        self._fn = fn
        self._installs = installs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._installs:
            install()
        meshkit.init()  # before anything can fail: the others would wait for ever for an ordinal that never joins
        if not self._installs:  # meshkit's spawn, whose index counts the ordinals under every rank of a launcher
            args = (meshkit.rank(), *args[1:])
        try:
            return self._fn(*args, **kwargs)
        finally:
            meshkit.shutdown()
