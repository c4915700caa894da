"""From settings and the launcher's environment to a group."""

from __future__ import annotations

import os
from typing import Any

from meshkit.communicator import Calls, derive_id
from meshkit.group import Group, LocalPlace
from meshkit.launch import rundir
from meshkit.launch.detect import Launch
from meshkit.launch.locate import locating
from meshkit.settings import DEFAULT_JOIN_TIMEOUT, Settings, duration, read, tidy, unknown_variables
from meshkit.text import printable, warn
from meshkit.transport.listener import check_network_settings
from meshkit.v1 import master_pb2 as pb

_ROOT_GROUP = derive_id("job")
_XRT_WAIT = "XRT_MESH_CONNECT_WAIT"


def join(settings: Settings, launch: Launch, patience: float | None = None, store: Any | None = None) -> Group:
    """A join on first use waits for slow ranks as its call would: for `patience` seconds. `store` is one of torch's."""
    for name, meant in unknown_variables().items() if not launch.rank else ():
        if meant:
            warn(f"{printable(name, 100)} is no setting, and has no effect: did you mean {meant}?")
    if launch.world_size == 1:
        return Group(Calls(settings, None, _ROOT_GROUP, [0]), owns_job=True)

    # gRPC is loaded only now.
    from meshkit.client.client import Client
    from meshkit.client.join import Limit, await_formation

    check_network_settings(settings)
    reach = gather = Limit(settings.join_timeout or DEFAULT_JOIN_TIMEOUT, "join_timeout")
    if patience is not None and settings.join_timeout is None:
        gather = Limit(patience, "timeout")
    if settings.master is None:  # an embedded master comes when rank 0 does, which may be a slow rank
        reach = gather
    if launch.embedded_at and settings.join_timeout is None and (wait := tidy(os.environ.get(_XRT_WAIT))):
        reach = Limit(read(_XRT_WAIT, wait, duration), _XRT_WAIT)
    rank = -1 if launch.rank is None else launch.rank
    hello = pb.Hello(job=launch.job, rank=rank, world_size=launch.world_size, origin=launch.origin)
    is_the_launchers_job = launch.one_host and settings.rank is None and settings.world_size is None
    with locating(settings, launch, store) as locate:
        session = Client(settings, hello, locate, rundir.note_bystander)
        try:
            connections = await_formation(session, reach, gather, rundir.first_end if is_the_launchers_job else None)
            calls = Calls(settings, session, _ROOT_GROUP, range(launch.world_size))
            calls.exchange_cards(gather.seconds)
        except BaseException as error:
            session.leave(error)
            raise
    if launch.local_rank is None:
        return Group(calls, True)
    # What the launcher has said must stay true after the join. The hosts' own count fills the gap.
    here = sum(peer_info.host_id == connections.peer_info.host_id for peer_info in connections.peers.values())
    local_size = launch.local_world_size or max(here, launch.local_rank + 1)
    return Group(calls, True, LocalPlace(launch.local_rank, local_size))
