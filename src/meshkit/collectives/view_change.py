"""The steps of `shrink()`: agreeing on a group's next view.

The master decides. The call sends nothing itself: its wait is reported like any other, and that is the request.
"""

from __future__ import annotations

from collections.abc import Mapping

from meshkit.core.call import Call, Steps
from meshkit.core.view import View
from meshkit.errors import MeshError, PeerLostError
from meshkit.protocol import RankSet
from meshkit.transport.link import LinkPath, Until
from meshkit.v1 import master_pb2 as pb


def change_view(call: Call, decided: Mapping[int, pb.NextView] | None) -> Steps[View]:
    """Breaks the group, if it is still usable, and waits until every live member has asked the same.

    The master's decisions appear in `decided`, by group. A world of one has none.
    """
    state = call.scope.state
    view = state.view
    state.give_up(MeshError("this group has been shrunk"), "has called shrink()")
    if decided is None:
        return view.next(view.members)
    while not call.try_open():
        yield ()
    while view.id not in decided:
        yield (Until(lambda: view.id in decided, state.own, LinkPath.RELAYED),)
    survivors = RankSet(decided[view.id].survivors)
    if state.own not in survivors:
        raise PeerLostError("the other ranks have regrouped without this one", [call.topology.rank])
    return view.next(survivors)
