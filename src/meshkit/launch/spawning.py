"""`meshkit.spawn`, and the program that each of its ranks runs."""

from __future__ import annotations

import contextlib
import io
import json
import marshal
import os
import pickle
import sys
import traceback
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from meshkit import settings
from meshkit.errors import ConfigError, MeshError, PayloadError
from meshkit.launch.processes import LocalRanks
from meshkit.launch.supervisor import RankFailure
from meshkit.process import exits
from meshkit.text import describe_exception
from meshkit.transport.cores import core_count

T = TypeVar("T")

_BOOTSTRAP = (
    "import json, sys; directory = sys.argv[1]; sys.path[:], sys.argv[:] = json.loads(sys.argv[2]); "
    "from meshkit.launch.spawning import run_rank; run_rank(directory)"
)


def pickle_task(task: object) -> bytes:
    """Pickles a function and its arguments, with the file names in its code.

    cloudpickle drops those, and then neither a traceback nor a stall could name a line. The process that loads this
    runs the same Python, so marshal can carry code whole.
    """
    buffer = io.BytesIO()
    pickler = cloudpickle.Pickler(buffer)
    usual = pickler.reducer_override

    def reduce(value: object) -> object:
        return (marshal.loads, (marshal.dumps(value),)) if isinstance(value, types.CodeType) else usual(value)

    pickler.reducer_override = reduce
    pickler.dump(task)
    return buffer.getvalue()


def spawn(fn: Callable[..., T], args: Iterable[Any] = (), nprocs: int | None = None) -> list[T]:
    """Runs `fn(rank, *args)` in `nprocs` fresh processes on this host, and returns the results in rank order.

    `fn` may come from a notebook or be a lambda, and the script needs no `__main__` guard.
    `nprocs` defaults to the number of cores that may be used. If a rank fails, the others are stopped, and a MeshError
    is raised with that rank's traceback in its text and its exception as the cause.
    """
    count = core_count() if nprocs is None else settings.read("nprocs", nprocs, settings.rank_count)
    if not callable(fn):
        raise ConfigError(f"spawn takes a function, not {fn!r:.100}")
    if not isinstance(args, Iterable):
        raise ConfigError(f"args must be a tuple of arguments, not {args!r:.100}. The number of ranks is nprocs=")
    try:
        task = pickle_task((fn, tuple(args)))
    except Exception as error:
        raise PayloadError(f"the function or its arguments cannot be pickled: {describe_exception(error)}") from error
    with LocalRanks(count) as ranks:
        directory = Path(ranks.directory)
        (directory / "task").write_bytes(task)
        ranks.start([sys.executable, "-c", _BOOTSTRAP, ranks.directory, json.dumps([sys.path, sys.argv], default=str)])
        if failure := ranks.wait():
            _raise_failure(directory, failure)
        return [_result(directory / f"result-{rank}") for rank in range(count)]


def _result(file: Path) -> Any:
    # A rank that called sys.exit(0) has returned nothing.
    return pickle.loads(file.read_bytes()) if file.exists() else None


def _raise_failure(directory: Path, failure: RankFailure) -> None:
    report = directory / f"traceback-{failure.rank}"
    if not report.exists():
        raise MeshError(str(failure), [failure.rank])
    cause = None
    with contextlib.suppress(Exception):  # not every exception can be pickled
        cause = pickle.loads((directory / f"exception-{failure.rank}").read_bytes())
    raise MeshError(f"rank {failure.rank} failed:\n{report.read_text().rstrip()}", [failure.rank]) from cause


def expose_script_classes(fn: object) -> None:
    """Puts the script's classes, which came by value, into `__main__`, where the codec looks for them."""
    for value in list(getattr(fn, "__globals__", {}).values()):
        if isinstance(value, type) and value.__module__ == "__main__":
            setattr(sys.modules["__main__"], value.__name__, value)


def run_rank(directory: str) -> None:
    """Runs the task in one rank's process, and leaves its result or its exception in `directory`."""
    rank = int(os.environ["RANK"])
    try:
        fn, args = pickle.loads(Path(directory, "task").read_bytes())
        expose_script_classes(fn)
        Path(directory, f"result-{rank}").write_bytes(cloudpickle.dumps(fn(rank, *args)))
    except (Exception, KeyboardInterrupt) as error:
        Path(directory, f"traceback-{rank}").write_text(traceback.format_exc(), errors="backslashreplace")
        with contextlib.suppress(Exception):
            Path(directory, f"exception-{rank}").write_bytes(cloudpickle.dumps(error))
        exits.note_ending(error)
        sys.exit(1)  # the parent prints it
    except SystemExit as error:
        exits.note_ending(error)
        raise
    exits.note_ending(None)
