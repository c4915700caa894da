"""Lets an adapter start several ranks under each process of another launcher."""

from __future__ import annotations

import dataclasses

from meshkit import world
from meshkit.launch import rundir
from meshkit.launch.detect import detect
from meshkit.launch.launch import Launch
from meshkit.settings import Settings

# What `meshkit.spawn` changes to make its ranks a job of one host.
ONE_HOST_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", rundir.VARIABLE)


def outer_launch() -> Launch | None:
    """Returns the launch of a launcher that has started several processes like this one, if there is one."""
    given = Settings.load({})
    if not (given.world_size or detect(dataclasses.replace(given, master=None)).world_size > 1):
        return None
    launch = detect(given)
    launch = dataclasses.replace(launch, rank=world.rank()) if launch.rank is None else launch
    return launch if launch.world_size > 1 else None


def variables_of(launch: Launch) -> dict[str, str]:
    """Returns the variables that describe a launch to a process."""
    values = {
        "RANK": launch.rank,
        "WORLD_SIZE": launch.world_size,
        "LOCAL_RANK": launch.local_rank,
        "LOCAL_WORLD_SIZE": launch.local_world_size,
        "MASTER_ADDR": launch.host,
        # The ordinals cannot see the outer launcher's identity. Its port they have already.
        "MESHKIT_JOB": launch.job if launch.identity else None,
        "MESHKIT_MASTER": launch.served_at,
    }
    return {name: str(value) for name, value in values.items() if value is not None}
