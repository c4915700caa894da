"""Agreeing on a group's next view. The master is the arbiter, and the call's wait is the request."""

from __future__ import annotations

from collections.abc import Mapping

from meshkit.core.call import Call, Steps
from meshkit.core.view import View
from meshkit.errors import MeshError, PeerLostError
from meshkit.protocol import RankSet
from meshkit.transport.link import LinkPath, Until
from meshkit.v1 import master_pb2 as pb


def change_view(call: Call, decided: Mapping[int, pb.NextView] | None) -> Steps[View]:
    """Breaks the group, if it is whole, and waits until every live member has asked the same.

    The master's decisions appear in `decided`, by group. A world of one has none.
    """
    state = call.scope.queue.state
    view = state.view
    state.give_up(MeshError("this group has been shrunk"), "has called shrink()")
    if decided is None:
        return view.next(view.members)
    while not call.scope.queue.begin(call):
        yield ()
    while view.id not in decided:
        yield (Until(lambda: view.id in decided, state.own, LinkPath.RELAYED),)
    survivors = RankSet(decided[view.id].survivors)
    if state.own not in survivors:
        raise PeerLostError("the other ranks have regrouped without this one", [call.topology.rank])
    return view.next(survivors)
