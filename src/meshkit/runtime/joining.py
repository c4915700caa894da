"""Joins a job: from the settings and the launcher's environment to the communicator of the job's first group.

1. A world of one needs no master, and loads no gRPC.
2. Otherwise the rank finds or starts its master (`launch/locate.py`), and its client sends a `Hello`.
3. Once all ranks have come, the master gives each the addresses of its log2 P neighbours.
4. The ranks gather all addresses among themselves, in the job's first collective. So the master's traffic is a few
   messages for each rank.
"""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any, NamedTuple

from meshkit.collectives.allgather import share_metadata
from meshkit.core.view import View, derive_id
from meshkit.errors import MeshError, PeerLostError
from meshkit.launch import notes, rundir
from meshkit.launch.detect import check_alone
from meshkit.launch.launch import Launch
from meshkit.launch.locate import Discovery, locating
from meshkit.process import forks, interrupts
from meshkit.runtime.communicator import Communicator
from meshkit.settings import DEFAULT_JOIN_TIMEOUT, Settings, duration, read, tidy, unknown_variables
from meshkit.text import printable, warn
from meshkit.v1 import master_pb2 as pb

if TYPE_CHECKING:
    from meshkit.client.client import Client

_XRT_WAIT = "XRT_MESH_CONNECT_WAIT"
_FEWEST_DESCRIPTORS = 12


class Reservation(NamedTuple):
    """The rank and the local rank that a running job keeps free for a process which may enter it later."""

    slot: pb.Slot
    # Its stream holds the slot.
    client: Client


class _LauncherNotes:
    """Tells `meshkit run` what a client learns."""

    def on_secondary_failure(self) -> None:
        notes.tell(notes.Note.SECONDARY_FAILURE)

    def on_given_up(self, pid: int) -> None:
        notes.tell(notes.Note.GIVEN_UP, pid=pid)

    def on_dismissed(self) -> None:
        notes.tell(notes.Note.FINISHED, is_early=None)


def join(
    settings: Settings,
    launch: Launch,
    patience: float | None = None,
    store: Any | None = None,
    slot: pb.Slot | None = None,
) -> Communicator:
    """Joins a job, and returns the communicator of its first group.

    A join on first use waits for slow ranks as its call would: for `patience` seconds. `store` is one of torch's, and
    `slot` that of a reservation.
    """
    joined = join_or_reserve(settings, launch, patience, store, slot)
    assert isinstance(joined, Communicator)
    return joined


def join_or_reserve(
    settings: Settings, launch: Launch, patience: float | None, store: Any | None = None, slot: pb.Slot | None = None
) -> Communicator | Reservation:
    """Does as `join`, but a process that joins only to answer a query stays outside a job that is running."""
    if not launch.rank:  # one rank's warning is enough
        _warn_of_misspelt_variables()
    check_alone(launch, settings)
    takes_a_name = launch.is_named and launch.is_whole and settings.master and not launch.provisional
    if launch.world_size == 1 and not (launch.for_steps or takes_a_name):
        return Communicator(settings, None, View.first(1))
    if settings.sources.get("rank") != "rank" and forks.is_inherited(launch.variables):
        raise MeshError(
            f"this process was started by or forked from the one that is {launch.origin}, and cannot take its place. "
            "Call meshkit in the parent, or give the child MESHKIT_WORLD_SIZE=1 if it is meant to be alone. If the "
            "parent leaves the rank to this process, say so with init(rank=...)"
        )

    _check_descriptors()
    # gRPC is loaded only now.
    from meshkit.client.client import Client
    from meshkit.client.join import Limit, await_formation
    from meshkit.transport.listener import check_network_settings

    check_network_settings(settings)
    # How long to wait for the master, and then for the other ranks.
    reach = gather = Limit(settings.join_timeout or DEFAULT_JOIN_TIMEOUT, "join_timeout")
    if patience is not None and settings.join_timeout is None:
        gather = Limit(patience, "timeout")
    if settings.master is None:  # an embedded master comes when rank 0 does, which may be a slow rank
        reach = gather
    xrt_wait = tidy(os.environ.get(_XRT_WAIT))
    if xrt_wait and launch.embedded_at and settings.join_timeout is None:
        reach = Limit(read(_XRT_WAIT, xrt_wait, duration), _XRT_WAIT)
    is_the_launchers_job = launch.is_whole and launch.one_host and settings.rank is None and settings.world_size is None
    with locating(settings, launch, store) as directions:
        client = Client(settings, _hello(launch, directions, slot), directions.locate, _LauncherNotes())
        try:
            client.start()
            await_formation(client, reach, gather, notes.first_end if is_the_launchers_job else None)
            if client.registration.slot:
                return Reservation(client.registration.slot, client)
            return _enter(client, launch, gather.seconds)
        except BaseException as error:
            client.leave(error)
            raise


def _warn_of_misspelt_variables() -> None:
    for name, meant in unknown_variables().items():
        if meant:
            warn(f"{printable(name, 100)} is no setting, and has no effect: did you mean {meant}?")


def _hello(launch: Launch, directions: Discovery, slot: pb.Slot | None) -> pb.Hello:
    return pb.Hello(
        job=launch.job,
        is_named=launch.is_named,
        launch=directions.launch,
        descent=directions.descent,
        is_self_contained=launch.is_local and launch.is_whole and not launch.is_named,
        rank=-1 if launch.rank is None else launch.rank,
        world_size=launch.world_size,
        origin=launch.origin,
        is_from_run=launch.rank is None and rundir.is_part(),
        slot=slot or pb.Slot(rank=launch.rank, local_rank=launch.local_rank),
        steps=launch.for_steps,
        loop=pb.Loop(total=launch.total) if launch.for_steps else None,
        asks_for_slot=launch.for_query or launch.for_init,
        is_from_init=launch.for_init,
        part=launch.part,
    )


def _enter(client: Client, launch: Launch, timeout: float) -> Communicator:
    """Makes the communicator of a process that has just become a member."""
    settings, connections = client.settings, client.connections
    assert connections is not None
    if connections.rank >= launch.world_size:  # a newcomer, which has been given all addresses
        return Communicator(settings, client, View.of(client.first_view))
    communicator = Communicator(settings, client, View.first(launch.world_size))
    try:
        client.learn_of(_exchange_peer_info(communicator, connections.own, timeout))
        communicator.arrange()
    except PeerLostError:
        if not launch.for_steps:  # steps() finds the group broken, and regroups
            raise
    if launch.local_rank is not None:
        # What the launcher has said must stay true after the join. The hosts' own count fills the gap.
        communicator.local_rank = launch.local_rank
        communicator.local_size = launch.local_world_size or max(communicator.local_size, launch.local_rank + 1)
    return communicator


def _check_descriptors() -> None:
    """Raises if few file descriptors are left. gRPC aborts the process if it runs out of them as it starts."""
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
    """Gathers all ranks' addresses. The call has a sequence of its own, so that the script's calls count from 1."""
    call = communicator.collective("init", "", timeout)
    call.sequence = derive_id(communicator.view.id, "init")
    serialized = communicator.run(call, share_metadata(call, own.SerializeToString()))
    return list(map(pb.PeerInfo.FromString, serialized))
