"""Works out from the settings and the environment which rank this process is, and of what launch."""

from __future__ import annotations

import dataclasses
import json
import os

from meshkit.addresses import Address, parse_host, parse_port
from meshkit.errors import ConfigError
from meshkit.launch import rundir
from meshkit.launch.launch import Launch
from meshkit.launch.nesting import innermost
from meshkit.launch.sources import Sources, started_xla_runtime
from meshkit.launch.variables import count_in, rank_in, text, variable
from meshkit.process import forks, interrupts
from meshkit.protocol import DEFAULT_JOB
from meshkit.settings import Settings

_UNSUPPORTED_RANK_VARIABLES = ("PMIX_RANK", "ALPS_APP_PE", "MP_CHILD", "OMPI_MCA_orte_ess_vpid")


def detect(settings: Settings) -> Launch:
    """Returns this process's launch. Settings beat the launcher.

    A half-set environment raises ConfigError, and is never taken for a world of one.
    """
    if rundir.is_part() and settings.rank is None and settings.sources.get("world_size") == "MESHKIT_WORLD_SIZE":
        return _part_of_a_job(settings)
    sources = Sources(settings)
    is_settled = settings.world_size == 1 or None not in (settings.rank, settings.world_size)
    launch = innermost(sources, must_be_clear=not is_settled) if sources else None
    is_size_meant = bool(settings.world_size or rundir.run_directory())
    if launch and launch.world_size == 1 and sources.missing and not is_size_meant:
        launch = None  # a world of one must not hide a launcher that is only half there
    launch = _overridden(launch, settings) if launch else _without_launcher(settings, sources.missing)
    launch = dataclasses.replace(launch, job=settings.job or launch.job, is_named=_is_named(settings))
    if launch.rank is not None and launch.rank >= launch.world_size:
        raise ConfigError(f"there is no rank {launch.rank} in a world of {launch.world_size} ({launch.origin})")
    if launch.world_size == 1:
        provisional = not (is_size_meant or text("TORCHELASTIC_RUN_ID"))
        return dataclasses.replace(launch, rank=0, local_rank=0, local_world_size=1, provisional=provisional)
    return with_rendezvous_address(launch, settings)


def with_rendezvous_address(launch: Launch, settings: Settings) -> Launch:
    """Adds where MASTER_ADDR and MASTER_PORT say that the ranks meet, and the job's name, which follows from that."""
    host, port = variable("MASTER_ADDR", parse_host), variable("MASTER_PORT", parse_port)
    if host and host != launch.host:
        launch = dataclasses.replace(launch, host=host, on_host=None)
    # An embedded master has a port to itself. Only on a shared one need the host tell jobs apart.
    parts = [launch.identity] if launch.identity else []
    if port:
        parts.append(str(Address(host, port)) if host and settings.master and not launch.key else f"port-{port}")
    name = "@".join(parts)
    return dataclasses.replace(launch, job=settings.job or name or DEFAULT_JOB, torch_port=port)


def _part_of_a_job(settings: Settings) -> Launch:
    """Returns the launch of a `meshkit run` that is one of several in its job. Whatever started that has no say."""
    assert settings.world_size is not None
    if settings.world_size == 1 and forks.is_inherited(["LOCAL_RANK"]):  # a rank's child that is meant to be alone
        return Launch(0, 1, _given(settings), local_rank=0, local_world_size=1)
    local_rank = rank_in("LOCAL_RANK")
    local_size = count_in("LOCAL_WORLD_SIZE")
    return Launch(
        rank=None,
        world_size=settings.world_size,
        origin=_given(settings),
        local_rank=local_rank,
        local_world_size=local_size,
        variables=("LOCAL_RANK", rundir.VARIABLE),
        job=settings.job or DEFAULT_JOB,
        is_named=_is_named(settings),
        part=rundir.launch_key() if (local_size or 0) >= settings.world_size else None,
    )


def _is_named(settings: Settings) -> bool:
    return settings.job not in (None, DEFAULT_JOB)


def _given(settings: Settings) -> str:
    """Describes the rank and the size that the settings give, for messages."""
    names = [name for name in ("rank", "world_size") if name in settings.sources]
    return ", ".join(f"{settings.sources[name]}={getattr(settings, name)}" for name in names)


def _given_variables(settings: Settings) -> tuple[str, ...]:
    """Returns the names of the variables from which the settings have the rank and the size."""
    sources = (settings.sources.get(name, name) for name in ("rank", "world_size"))
    return tuple(source for source in sources if source.startswith("MESHKIT_"))


def _overridden(launch: Launch, settings: Settings) -> Launch:
    """Returns the launcher's launch, with the rank and the size that the settings give in place of its own."""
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


def _without_launcher(settings: Settings, missing: str | None) -> Launch:
    """Returns the launch that the settings alone describe. `missing` is what a half-set launcher lacks."""
    if settings.world_size is not None and (settings.rank is not None or settings.master or settings.world_size == 1):
        return Launch(settings.rank, settings.world_size, _given(settings), variables=_given_variables(settings))
    if settings.world_size is not None:
        missing = f"{settings.sources['world_size']} is set, but MESHKIT_RANK is not"
    elif not missing and (settings.rank is not None or settings.master):
        source = settings.sources["master" if settings.rank is None else "rank"]
        missing = f"{source} is set, but MESHKIT_WORLD_SIZE is not"
    elif not missing and rank_in("LOCAL_RANK"):
        missing = "LOCAL_RANK is set, but RANK is not"
    if missing:
        raise ConfigError(
            f"{missing}, so this process may be one of several. Set it, or set MESHKIT_WORLD_SIZE=1 to run alone"
        )
    return Launch(0, 1, "no launcher", detected=False)


# ---- Signs that a process which has found no other ranks is one of several ----


def check_alone(launch: Launch, settings: Settings) -> None:
    """Raises ConfigError for a world of one that may have siblings, unless the user has asked for it.

    Each sibling would otherwise sum only its own values.
    """
    if launch.world_size > 1 or settings.world_size == 1:
        return
    if sign := _sign_of_siblings(launch):
        raise ConfigError(
            f"this process knows of no other ranks, but {sign}, so it may be one of several. Give each its rank with "
            "init(rank=..., world_size=...) or MESHKIT_RANK and MESHKIT_WORLD_SIZE, and set MASTER_ADDR and "
            "MASTER_PORT. On one host, meshkit.spawn needs none of that. If it is meant to be alone, set "
            "MESHKIT_WORLD_SIZE=1"
        )


def _sign_of_siblings(launch: Launch) -> str | None:
    """Describes what suggests that there are other processes like this one, if anything does."""
    # What a launcher has said of its parent does not hold for a worker.
    if forks.is_multiprocessing_child() and (not launch.detected or forks.is_inherited(launch.variables)):
        return "multiprocessing has started it"
    if not launch.provisional:
        return None
    # These also come with a launcher that meshkit knows, and that has said that there is only one rank.
    if not launch.detected:
        if name := next(filter(text, _UNSUPPORTED_RANK_VARIABLES), None):
            return f"{name} is set"
        if rank_in("NODE_RANK"):
            return "NODE_RANK says that this is not the first node"
        if (count_in("LOCAL_WORLD_SIZE") or 1) > 1:
            return "LOCAL_WORLD_SIZE counts several"
    for name in ("TF_CONFIG", "CLUSTER_SPEC"):
        if _cluster_size(os.environ.get(name, "")) > 1:
            return f"{name} lists several tasks"
    xla = started_xla_runtime()
    if "," in (text("TPU_WORKER_HOSTNAMES") or "") or (xla and xla.process_count() > 1):
        return "this is one host of a TPU pod"
    return None


def _cluster_size(config: str) -> int:
    """Returns the number of tasks in a cluster's description for TensorFlow, or 0 if it is none."""
    with interrupts.suppress(ValueError, LookupError, TypeError, AttributeError):
        return sum(map(len, json.loads(config)["cluster"].values()))
    return 0
