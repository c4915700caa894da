"""How adapters join a job, and what they may ask of a group or change in it."""

from __future__ import annotations

import dataclasses
import os
import secrets
from typing import Any

from meshkit.group import Group, close_group, communicator_of
from meshkit.launch import rundir
from meshkit.launch.detect import detect
from meshkit.launch.launch import Launch
from meshkit.runtime.joining import join
from meshkit.settings import Settings


def connect_as_launched(master: str, **keywords: Any) -> Group:
    """Does as `connect`, for a rank and a size that are the launcher's own and so do not make the job span launches."""
    settings = Settings.load({"master": master, **keywords})
    return Group(join(settings, detect(settings)), owns_job=True)


def join_through_store(store: Any, host: str | None, settings: Settings) -> Group:
    """Joins a job of its own for the ranks that share one of torch's stores. `host` serves that, if it is a server."""
    # The first proposal stands. One left by an attempt before a restart serves as well, since all ranks read the same.
    name = store.compare_set("meshkit/job", "", secrets.token_hex(6)).decode()
    launch = dataclasses.replace(detect(settings), job=f"{settings.job or 'torch'}-{name}", origin="init_process_group")
    if not settings.master:
        launch = _with_hosts(launch, store, host)
    return Group(join(settings, launch, store=store), owns_job=True)


def _with_hosts(launch: Launch, store: Any, host: str | None) -> Launch:
    """Adds what the store knows about hosts, so that the master of a one-host job listens on loopback only."""
    from meshkit.transport.listener import host_id

    if host is not None:
        return dataclasses.replace(launch, host=host)
    if launch.local_world_size is None:
        own = str(host_id())
        store.set(f"meshkit/host/{launch.rank}", own)
        if all(store.get(f"meshkit/host/{rank}").decode() == own for rank in range(launch.world_size)):
            return dataclasses.replace(launch, local_world_size=launch.world_size)
    return launch


def expects_newcomers() -> bool:
    """Returns whether lost ranks are replaced: under `meshkit run --respawn`, or if Horovod's variable says so."""
    return rundir.RESPAWNS in os.environ or os.environ.get("HOROVOD_ELASTIC") == "1"


def init_keywords(group: Group) -> dict[str, Any]:
    """Returns the settings that the script gave as keywords, and that the environment therefore lacks."""
    settings = communicator_of(group).settings
    return {name: getattr(settings, name) for name, source in settings.sources.items() if source == name}


def act_as_process_group(group: Group) -> None:
    """Gives a group torch's rules: any thread may call at any time, and a message concerns only its two ends."""
    communicator = communicator_of(group)
    communicator.queue.shared_by_threads = True
    communicator.state.independent_messages = True


def view_id(group: Group) -> object:
    """Returns a value that changes, on all members, whenever the members do."""
    return communicator_of(group).view.id


def default_timeout(group: Group) -> float:
    return communicator_of(group).settings.timeout


def is_broken(group: Group) -> bool:
    """Returns whether a failure has broken the group, even if it has been closed since."""
    return communicator_of(group).state.was_broken


def abort(group: Group, error: BaseException) -> None:
    """Closes the group without waiting for its calls, and tells the other members why."""
    close_group(group, error)
