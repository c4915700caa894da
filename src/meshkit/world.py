"""The default group, and the module-level functions that act on it."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from meshkit.errors import ConfigError
from meshkit.group import Group
from meshkit.joining import join
from meshkit.launch.detect import Launch, detect
from meshkit.settings import Settings

P = ParamSpec("P")
T = TypeVar("T")

_lock = threading.RLock()
_default: Group | None = None
_joined_with: tuple[Settings, Launch] | None = None
# Stands in while no launcher is in sight. It is never the default, since a launcher may yet appear.
_alone: tuple[Settings, Group] | None = None


def _configure(master: str | None, arguments: dict[str, Any]) -> tuple[Settings, Launch]:
    settings = Settings.load({"master": master, **arguments})
    return settings, detect(settings)


def connect(
    master: str | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    job: str | None = None,
    **settings: Any,
) -> Group:
    """Joins a job and returns a free-standing group. Several can live in one process."""
    return join(*_configure(master, {"rank": rank, "world_size": world_size, "job": job, **settings}), patient=False)


def init(
    master: str | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    job: str | None = None,
    **settings: Any,
) -> Group:
    """Joins now, and not on first use. Returns the default group. Calling it again changes nothing."""
    with _lock:
        wanted, launch = _configure(master, {"rank": rank, "world_size": world_size, "job": job, **settings})
        if _default is not None and _default._is_open():
            _check_unchanged(wanted)
            return _default
        return _adopt(wanted, launch, patient=False)


def _check_unchanged(wanted: Settings) -> None:
    assert _joined_with is not None
    settings, launch = _joined_with
    in_force = {**vars(settings), "rank": launch.rank, "world_size": launch.world_size, "job": launch.job}
    for name, source in wanted.sources.items():
        if source == name and getattr(wanted, name) != in_force[name]:
            raise ConfigError(
                f"meshkit has already joined with another {name}. "
                "Call init() before the first verb, or shutdown() first, or connect() for a second group"
            )


def _adopt(settings: Settings, launch: Launch, patient: bool) -> Group:
    global _default, _joined_with, _alone
    if launch.detected:
        _default, _joined_with, _alone = join(settings, launch, patient), (settings, launch), None
        return _default
    _default = None
    if _alone is None or _alone[0] != settings or not _alone[1]._is_open():
        _alone = (settings, join(settings, launch, patient))
    return _alone[1]


def _current() -> tuple[Settings, Launch]:
    """What the environment says now, under the keywords of an `init` that found no launcher."""
    settings = Settings.load({}, keeping=_alone[0] if _alone else None)
    return settings, detect(settings)


def default_group() -> Group:
    with _lock:
        return _default or _adopt(*_current(), patient=True)


def shutdown() -> None:
    """Leaves the job. It is optional, since an exiting process leaves by itself. A later call joins anew."""
    global _default, _alone
    with _lock:
        groups = [_default, _alone and _alone[1]]
        _default = _alone = None
    for group in filter(None, groups):
        group.close()


def shrink(*, tag: str = "", timeout: float | None = None) -> Group:
    """After a loss, makes a densely numbered group of the survivors the default, and returns it."""
    global _default
    group = default_group()
    if group is not _default:
        return group
    _default = group.shrink(tag=tag, timeout=timeout)
    return _default


def _query(name: str) -> int:
    """The launcher's answer needs no join."""
    known: int | None = None if _default else getattr(_current()[1], name)
    return int(getattr(default_group(), name)()) if known is None else known


def rank() -> int:
    """This process's number within the default group."""
    return _query("rank")


def world_size() -> int:
    """The number of ranks in the default group."""
    return _query("world_size")


def local_rank() -> int:
    """This process's number among the ranks on its host."""
    return _query("local_rank")


def local_world_size() -> int:
    """The number of ranks on this host."""
    return _query("local_world_size")


def _on_default(method: Callable[Concatenate[Group, P], T]) -> Callable[P, T]:
    @functools.wraps(method)
    def function(*args: P.args, **kwargs: P.kwargs) -> T:
        return method(_default or default_group(), *args, **kwargs)

    signature = inspect.signature(method)
    function.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])  # type: ignore[attr-defined]
    function.__module__, function.__qualname__ = __name__, method.__name__
    return function


mesh_reduce = _on_default(Group.mesh_reduce)
gather_rows = _on_default(Group.gather_rows)
rendezvous = _on_default(Group.rendezvous)
barrier = _on_default(Group.barrier)
all_gather = _on_default(Group.all_gather)
gather = _on_default(Group.gather)
broadcast = _on_default(Group.broadcast)
scatter = _on_default(Group.scatter)
all_to_all = _on_default(Group.all_to_all)
send = _on_default(Group.send)
recv = _on_default(Group.recv)
all_reduce = _on_default(Group.all_reduce)
reduce = _on_default(Group.reduce)
reduce_scatter = _on_default(Group.reduce_scatter)
# Overloads do not survive the wrapper.
all_reduce_: Callable[..., Any] = _on_default(Group.all_reduce_)
broadcast_: Callable[..., Any] = _on_default(Group.broadcast_)
new_group = _on_default(Group.new_group)
