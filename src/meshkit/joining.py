"""From settings and the launcher's environment to a group."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from meshkit import forks, interrupts
from meshkit.collectives.allgather import share_facts
from meshkit.communicator import Communicator
from meshkit.core.view import View, derive_id
from meshkit.errors import MeshError, PeerLostError
from meshkit.group import Group, LocalPlace
from meshkit.launch import rundir
from meshkit.launch.launch import Launch
from meshkit.launch.locate import locating
from meshkit.settings import DEFAULT_JOIN_TIMEOUT, Settings, duration, read, tidy, unknown_variables
from meshkit.text import printable, warn
from meshkit.v1 import master_pb2 as pb

_XRT_WAIT = "XRT_MESH_CONNECT_WAIT"
_FEWEST_DESCRIPTORS = 12


def join(settings: Settings, launch: Launch, patience: float | None = None, store: Any | None = None) -> Group:
    """A join on first use waits for slow ranks as its call would: for `patience` seconds. `store` is one of torch's."""
    for name, meant in unknown_variables().items() if not launch.rank else ():
        if meant:
            warn(f"{printable(name, 100)} is no setting, and has no effect: did you mean {meant}?")
    if launch.world_size == 1 and not launch.for_steps:
        return Group(Communicator(settings, None, View.first(1)), owns_job=True)
    if settings.sources.get("rank") != "rank" and forks.is_parents_identity(launch.origin):
        raise MeshError(
            f"this process was forked from the one that is {launch.origin}, and cannot take its place. Call meshkit in "
            "the parent. If the parent leaves the rank to this process, say so with init(rank=...)"
        )
    # An only child may well stand in for its parent, so this is no error.
    if settings.sources.get("rank") != "rank" and forks.is_workers_inheritance(launch.origin):
        warn(
            f"this multiprocessing worker joins as its parent's rank ({launch.origin}), and so would any other worker "
            "of that parent. Give each its own with init(rank=..., world_size=...), or set up torch.distributed first"
        )

    _check_descriptors()
    # gRPC is loaded only now.
    from meshkit.client.client import Client
    from meshkit.client.hello import check_peers
    from meshkit.client.join import Limit, await_formation
    from meshkit.transport.listener import check_network_settings

    check_network_settings(settings)
    reach = gather = Limit(settings.join_timeout or DEFAULT_JOIN_TIMEOUT, "join_timeout")
    if patience is not None and settings.join_timeout is None:
        gather = Limit(patience, "timeout")
    if settings.master is None:  # an embedded master comes when rank 0 does, which may be a slow rank
        reach = gather
    if launch.embedded_at and settings.join_timeout is None and (wait := tidy(os.environ.get(_XRT_WAIT))):
        reach = Limit(read(_XRT_WAIT, wait, duration), _XRT_WAIT)
    rank = -1 if launch.rank is None else launch.rank
    hello = pb.Hello(
        job=launch.job, rank=rank, world_size=launch.world_size, origin=launch.origin, steps=launch.for_steps
    )
    is_the_launchers_job = launch.one_host and settings.rank is None and settings.world_size is None
    with locating(settings, launch, store) as locate:
        client = Client(settings, hello, locate, rundir.note_bystander)
        try:
            client.start()
            connections = await_formation(client, reach, gather, rundir.first_end if is_the_launchers_job else None)
            check_peers(connections.rank, connections.peers.values())
            if connections.rank >= launch.world_size:  # a newcomer, which has been given all addresses
                return Group(Communicator(settings, client, View.of(client.first_view)), True)
            communicator = Communicator(settings, client, View.first(launch.world_size))
            with contextlib.suppress(*[PeerLostError] * launch.for_steps):  # steps() finds the group broken
                client.learn_of(_exchange_peer_info(communicator, connections.own, gather.seconds))
                communicator.arrange()
            return Group(communicator, True, _local_place(launch, len(communicator.topology.local_ranks())))
        except BaseException as error:
            client.leave(error)
            raise


def _check_descriptors() -> None:
    """gRPC aborts the process if it runs out of them as it starts."""
    try:
        with contextlib.ExitStack() as held:
            for _ in range(_FEWEST_DESCRIPTORS):
                held.enter_context(open(os.devnull))
    except OSError as error:
        interrupts.reraise_interrupt(error)
        raise MeshError(
            f"this rank cannot join: {error.strerror}. Close what the script has leaked, or raise `ulimit -n`"
        ) from None


def _exchange_peer_info(communicator: Communicator, own: pb.PeerInfo, timeout: float) -> list[pb.PeerInfo]:
    """The job's first collective. It has a sequence of its own, so that the script's calls count from 1."""
    call = communicator.collective("init", "", timeout)
    call.sequence = derive_id(communicator.view.id, "init")
    return list(map(pb.PeerInfo.FromString, communicator.queue.run(call, share_facts(call, own.SerializeToString()))))


def _local_place(launch: Launch, ranks_here: int) -> LocalPlace | None:
    """What the launcher has said must stay true after the join. The hosts' own count fills the gap."""
    if launch.local_rank is None:
        return None
    return LocalPlace(launch.local_rank, launch.local_world_size or max(ranks_here, launch.local_rank + 1))
