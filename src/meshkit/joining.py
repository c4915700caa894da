"""From settings and the launcher's environment to a group."""

from __future__ import annotations

import math

from meshkit.calls import Calls, derive_id
from meshkit.group import Group, LocalPlace
from meshkit.launch.detect import Launch
from meshkit.launch.locate import locator_for
from meshkit.launch.rundir import note_bystander
from meshkit.links.listener import check_network_settings
from meshkit.settings import DEFAULT_JOIN_TIMEOUT, Settings
from meshkit.v1 import master_pb2 as pb

_ROOT_GROUP = derive_id("job")


def join(settings: Settings, launch: Launch, patient: bool) -> Group:
    """A `patient` join, as on first use, waits for slow ranks as any call does."""
    if launch.world_size == 1:
        return Group(Calls(settings, None, _ROOT_GROUP, [0]), owns_job=True)

    # gRPC is loaded only now.
    from meshkit.session.join import await_formation
    from meshkit.session.session import Session

    check_network_settings(settings)
    reach_timeout = settings.join_timeout or DEFAULT_JOIN_TIMEOUT
    gather_timeout = math.inf if patient and settings.join_timeout is None else reach_timeout
    if settings.master is None:  # an embedded master comes when rank 0 does, which may be a slow rank
        reach_timeout = gather_timeout
    rank = -1 if launch.rank is None else launch.rank
    hello = pb.Hello(job=launch.job, rank=rank, world_size=launch.world_size, origin=launch.origin)
    session = Session(settings, hello, locator_for(settings, launch), note_bystander)
    try:
        await_formation(session, reach_timeout, gather_timeout)
        calls = Calls(settings, session, _ROOT_GROUP, range(launch.world_size))
        calls.exchange_cards(gather_timeout)
    except BaseException as error:
        session.leave(error)
        raise
    known = launch.local_rank is not None and launch.local_world_size is not None
    return Group(calls, True, LocalPlace(launch.local_rank or 0, launch.local_world_size or 0) if known else None)
