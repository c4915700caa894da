"""`horovod.run`, which starts the ranks from Python."""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import meshkit
from meshkit.compat.horovod.common.exceptions import UnsupportedError

T = TypeVar("T")

# These choose and tune Horovod's launcher, and change no result.
_WITHOUT_EFFECT = {"disable_cache", "mpi_args", "start_timeout", "use_gloo", "use_mpi", "verbose"}


def run(
    func: Callable[..., T],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    *,
    np: int | None = None,
    hosts: str | None = None,
    **options: Any,
) -> list[T]:
    """Calls `func(*args, **kwargs)` in `num_proc` new processes on this host, and returns the results in rank order."""
    refused = [name for name, value in options.items() if value is not None and name not in _WITHOUT_EFFECT]
    if hosts and {each.split(":")[0] for each in hosts.split(",")} - {"localhost", "127.0.0.1", socket.gethostname()}:
        refused.append(f"hosts={hosts!r:.100}")
    if refused:
        raise UnsupportedError(
            f"meshkit's run() starts a fixed number of ranks on this host, and does not take {', '.join(refused)}. "
            "For more, start the script with a launcher, such as mpirun, srun or torchrun"
        )
    arguments = tuple(args)
    return meshkit.spawn(lambda _: func(*arguments, **kwargs or {}), nprocs=num_proc if np is None else np)
