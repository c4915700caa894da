"""From settings and the launcher's environment to a group."""

from __future__ import annotations

import math
import os
from typing import Any

from meshkit.calls import Calls, derive_id
from meshkit.group import Group, LocalPlace
from meshkit.launch.detect import Launch
from meshkit.launch.locate import locator_for
from meshkit.launch.rundir import note_bystander
from meshkit.links.listener import check_network_settings
from meshkit.settings import DEFAULT_JOIN_TIMEOUT, Settings, duration, read, tidy
from meshkit.v1 import master_pb2 as pb

_ROOT_GROUP = derive_id("job")
_XRT_WAIT = "XRT_MESH_CONNECT_WAIT"


def join(settings: Settings, launch: Launch, patient: bool, store: Any | None = None) -> Group:
    """A `patient` join, as on first use, waits for slow ranks as any call does. `store` is one of torch's."""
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
    if launch.embedded_at and settings.join_timeout is None and (wait := tidy(os.environ.get(_XRT_WAIT))):
        reach_timeout = read(_XRT_WAIT, wait, duration)
    rank = -1 if launch.rank is None else launch.rank
    hello = pb.Hello(job=launch.job, rank=rank, world_size=launch.world_size, origin=launch.origin)
    session = Session(settings, hello, locator_for(settings, launch, store), note_bystander)
    try:
        switchboard = await_formation(session, reach_timeout, gather_timeout)
        calls = Calls(settings, session, _ROOT_GROUP, range(launch.world_size))
        calls.exchange_cards(gather_timeout)
    except BaseException as error:
        session.leave(error)
        raise
    if launch.local_rank is None:
        return Group(calls, True)
    # What the launcher has said must stay true after the join. The hosts' own count fills the gap.
    here = sum(card.host_id == switchboard.card.host_id for card in switchboard.cards.values())
    local_size = launch.local_world_size or max(here, launch.local_rank + 1)
    return Group(calls, True, LocalPlace(launch.local_rank, local_size))
