"""Works out from the settings and the environment which rank this process is, and of what."""

from __future__ import annotations

import dataclasses

from meshkit.addresses import Address, parse_host, parse_port
from meshkit.errors import ConfigError
from meshkit.launch import rundir
from meshkit.launch.launch import Launch
from meshkit.launch.nesting import innermost
from meshkit.launch.sources import Sources
from meshkit.launch.variables import count_in, rank_in, text, variable
from meshkit.process import forks
from meshkit.protocol import DEFAULT_JOB
from meshkit.settings import Settings


def detect(settings: Settings) -> Launch:
    """Settings beat the launcher. A half-set environment is an error, and never a world of one."""
    if rundir.is_part() and settings.rank is None and settings.sources.get("world_size") == "MESHKIT_WORLD_SIZE":
        return _part_of_a_job(settings)
    sources = Sources(settings)
    is_settled = settings.world_size == 1 or None not in (settings.rank, settings.world_size)
    launch = innermost(sources, must_be_clear=not is_settled) if sources else None
    is_meant = bool(settings.world_size or rundir.run_directory())
    if launch and launch.world_size == 1 and sources.complaint and not is_meant:
        launch = None
    launch = _overridden(launch, settings) if launch else _without_launcher(settings, sources.complaint)
    launch = dataclasses.replace(launch, job=settings.job or launch.job, is_named=_is_named(settings))
    if launch.rank is not None and launch.rank >= launch.world_size:
        raise ConfigError(f"there is no rank {launch.rank} in a world of {launch.world_size} ({launch.origin})")
    if launch.world_size == 1:
        provisional = not (is_meant or text("TORCHELASTIC_RUN_ID"))
        return dataclasses.replace(launch, rank=0, local_rank=0, local_world_size=1, provisional=provisional)
    return with_meeting_place(launch, settings)


def with_meeting_place(launch: Launch, settings: Settings) -> Launch:
    """Adds where MASTER_ADDR and MASTER_PORT say that the ranks meet, and the job's name, which follows from that."""
    host, port = variable("MASTER_ADDR", parse_host), variable("MASTER_PORT", parse_port)
    if host and host != launch.host:
        launch = dataclasses.replace(launch, host=host, on_host=None)
    # An embedded master has a port to itself. Only on a shared one need the host tell jobs apart.
    place = port and (Address(host, port) if host and settings.master and not launch.key else f"port-{port}")
    name = "@".join(str(part) for part in (launch.identity, place) if part)
    return dataclasses.replace(launch, job=settings.job or name or DEFAULT_JOB, torch_port=port)


def _part_of_a_job(settings: Settings) -> Launch:
    """For a rank of a `meshkit run` that is one of several. Whatever started that launcher has no say."""
    assert settings.world_size is not None
    if settings.world_size == 1 and forks.is_inherited(["LOCAL_RANK"]):  # a rank's child that is meant to be alone
        return Launch(0, 1, _given(settings), 0, 1)
    local = rank_in("LOCAL_RANK"), count_in("LOCAL_WORLD_SIZE")
    launch = Launch(None, settings.world_size, _given(settings), *local, variables=("LOCAL_RANK", rundir.VARIABLE))
    part = rundir.launch_key() if (launch.local_world_size or 0) >= launch.world_size else None
    return dataclasses.replace(launch, job=settings.job or DEFAULT_JOB, is_named=_is_named(settings), part=part)


def _is_named(settings: Settings) -> bool:
    return settings.job not in (None, DEFAULT_JOB)


def _given(settings: Settings) -> str:
    names = [name for name in ("rank", "world_size") if name in settings.sources]
    return ", ".join(f"{settings.sources[name]}={getattr(settings, name)}" for name in names)


def _given_variables(settings: Settings) -> tuple[str, ...]:
    sources = (settings.sources.get(name, name) for name in ("rank", "world_size"))
    return tuple(source for source in sources if source.startswith("MESHKIT_"))


def _overridden(launch: Launch, settings: Settings) -> Launch:
    size = settings.world_size or launch.world_size
    rank = settings.rank if settings.rank is not None or size == 1 else launch.rank
    if size > launch.world_size and settings.rank is None and settings.master and _is_named(settings):
        rank = None  # the launch is a part of a job, and its own ranks would collide with those of the other parts
    # These must come out alike on all ranks, so they do not depend on whether the rank is the launcher's.
    is_whole = size == launch.world_size and settings.world_size != 1
    launch = dataclasses.replace(launch, is_whole=is_whole, is_local=launch.one_host and size <= launch.world_size)
    if (rank, size) != (launch.rank, launch.world_size):
        launch = dataclasses.replace(launch, local_rank=None, local_world_size=None, on_host=None)
    if launch.world_size == 1 < size:  # the job is made of several launches, and this one cannot speak for it
        launch = dataclasses.replace(launch, identity=None, domain=None, key=None, password=None, host=None)
    origin = "; ".join(filter(None, [_given(settings), launch.origin]))
    variables = _given_variables(settings) + (launch.variables if settings.rank is None else ())
    return dataclasses.replace(launch, rank=rank, world_size=size, origin=origin, variables=variables)


def _without_launcher(settings: Settings, complaint: str | None) -> Launch:
    if settings.world_size is not None and (settings.rank is not None or settings.master or settings.world_size == 1):
        return Launch(settings.rank, settings.world_size, _given(settings), variables=_given_variables(settings))
    if settings.world_size is not None:
        complaint = f"{settings.sources['world_size']} is set, but MESHKIT_RANK is not"
    elif not complaint and (settings.rank is not None or settings.master):
        complaint = (
            f"{settings.sources['master' if settings.rank is None else 'rank']} is set, but MESHKIT_WORLD_SIZE is not"
        )
    elif not complaint and rank_in("LOCAL_RANK"):
        complaint = "LOCAL_RANK is set, but RANK is not"
    if complaint:
        raise ConfigError(
            f"{complaint}, so this process may be one of several. Set it, or set MESHKIT_WORLD_SIZE=1 to run alone"
        )
    return Launch(0, 1, "no launcher", detected=False)
